"""The ASGI application: the chat endpoint and the HTTP API behind authentication, and the inspector."""

import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from threadstore import Compactor, InvalidArgument, Store, SummaryRequest
from threadstore.server.api import threads_router
from threadstore.server.auth import Owner, TokenAuthenticator, get_scoped_store
from threadstore.server.chat import anthropic
from threadstore.server.chat.adapter import ProtocolAdapter
from threadstore.server.chat.compactors import CompactorSelector, current_summarizer
from threadstore.server.chat.completions import CompletionsAdapter
from threadstore.server.chat.generation import request_text
from threadstore.server.chat.request import DEFAULT_THREAD_HEADER
from threadstore.server.chat.responses.adapter import ResponsesAdapter
from threadstore.server.chat.routes import build_chat_router, close_on_exit
from threadstore.server.chat.upstream import UpstreamClient
from threadstore.server.encoding import MAX_BODY_BYTES
from threadstore.server.errors import convert_error_to_problem
from threadstore.server.inspector import inspector_router
from threadstore.server.lifespan import create_lifespan
from threadstore.server.limits import MAX_STREAMS_PER_OWNER, OwnerLimiter

_ADAPTER_TYPES: dict[str, type[ProtocolAdapter]] = {
    ResponsesAdapter.path: ResponsesAdapter,
    anthropic.AnthropicAdapter.path: anthropic.AnthropicAdapter,
}


def _add_cors_middleware(app: FastAPI, origins: Sequence[str]) -> None:
    if isinstance(origins, str):
        raise InvalidArgument(f"cors_origins must be a list of origins, not the string {origins!r:.80}.")
    for origin in origins:
        if not (isinstance(origin, str) and re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/?#@*\s]+", origin)):
            raise InvalidArgument(
                f"A CORS origin must be `*` or have the form https://HOST[:PORT], not {origin!r:.80}."
            )
    if origins:
        # Credentials are not allowed, so another origin can send its own token but never a user's cookies.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.lower() for origin in origins],
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )


def create_app(
    store: Store,
    *,
    tokens: Mapping[str, Owner] | None = None,
    owner: Callable[..., Any] | None = None,
    upstream: str | None = None,
    upstream_key: str | None = None,
    max_tokens: int = 100_000,
    strategy: str = "evict",
    thread_header: str = DEFAULT_THREAD_HEADER,
    title_model: str | None = None,
    cors_origins: Sequence[str] = (),
    max_body_bytes: int = MAX_BODY_BYTES,
    max_streams_per_owner: int = MAX_STREAMS_PER_OWNER,
) -> FastAPI:
    """Create the chat server: the chat endpoint and the HTTP API under `/v1`, and the inspector at `/`.

    Args:
        store: The store to serve. The application's lifespan opens and closes it.
        tokens: Maps each accepted bearer token to an owner's name, or to `DEFAULT_OWNER`.
        owner: Instead of `tokens`, a FastAPI dependency that returns the caller's name or `DEFAULT_OWNER`,
            or raises an exception. Any other return value gets status 401.
        upstream: The base URL of the model server, including its `/v1`. If None, the routes that call it
            return 404.
        upstream_key: The API key that is sent to `upstream`.
        max_tokens: The token budget of a request that has no `X-Max-Tokens` header.
        strategy: The compaction strategy of a request that has no `X-Strategy` header. Several
            comma-separated names are applied in order.
        thread_header: The header that names the thread of a chat request that has no `X-Thread-Id`.
        title_model: The upstream's model that names each untitled thread after a reply. By default, none.
        cors_origins: The origins whose pages may call the server, or `*` for all. By default, none.
        max_body_bytes: The size limit of a request body. A larger body gets status 413.
        max_streams_per_owner: The limit on one owner's concurrent chat requests and event streams.

    Returns:
        A FastAPI application, to run under any ASGI server.

    Raises:
        InvalidArgument: If not exactly one of `tokens` and `owner` is given, if an argument is invalid, or
            if `strategy` includes `summarize` and `upstream` is None.
    """
    if (tokens is None) == (owner is None):
        raise InvalidArgument("Pass either tokens={TOKEN: OWNER} or owner=DEPENDENCY, and not both.")
    authenticator = TokenAuthenticator(tokens) if owner is None else owner
    upstream_client = None if upstream is None else UpstreamClient(upstream, upstream_key)
    compactor_selector = CompactorSelector(upstream_client, max_tokens, strategy)

    @asynccontextmanager
    async def run_lifespan(app: FastAPI) -> AsyncIterator[None]:
        # Runs finish while the store closes, and need the upstream until then.
        async with close_on_exit(upstream_client), create_lifespan(store)(app):
            yield

    async def select_compactor(
        request: Request, request_owner: Annotated[object, Depends(authenticator)]
    ) -> Compactor:
        # An HTTP API request names no protocol, so its summaries use that of the thread's latest reply.
        async def request_summary(summary_request: SummaryRequest) -> Any:
            assert upstream_client is not None
            thread = get_scoped_store(store, request_owner).thread(request.path_params["thread_id"])
            replies = await thread.page(role="assistant", newest_first=True)
            fields = next((reply.fields for reply in replies if reply.fields.get("model")), {})
            adapter_type = _ADAPTER_TYPES.get(str(fields.get("protocol")), CompletionsAdapter)
            return await request_text(
                upstream_client,
                adapter_type,
                anthropic.DEFAULT_HEADERS if adapter_type is anthropic.AnthropicAdapter else {},
                unquote(request.headers.get("x-model", "")) or fields.get("model"),
                [{"role": "user", "content": summary_request.prompt}],
                summary_request.max_tokens,
            )

        current_summarizer.set(request_summary)
        return compactor_selector.select(request.headers)

    async def handle_http_exception(_: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return convert_error_to_problem(error)

    app = FastAPI(
        title="threadstore",
        version=version("threadstore"),
        lifespan=run_lifespan,
        # FastAPI's documentation pages load their scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        exception_handlers={HTTPException: handle_http_exception},
    )
    app.state.threadstore_limiter = OwnerLimiter(max_streams_per_owner)
    _add_cors_middleware(app, cors_origins)
    chat_router = build_chat_router(
        store, authenticator, compactor_selector, upstream_client, thread_header, title_model, max_body_bytes
    )
    app.include_router(chat_router, prefix="/v1")
    api_router = threads_router(
        store, authenticator, compactor=select_compactor, max_body_bytes=max_body_bytes
    )
    app.include_router(api_router, prefix="/v1")

    @app.get("/health", name="health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    app.include_router(inspector_router())
    return app
