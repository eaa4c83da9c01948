"""The routes of the model protocols, the list of models, and the server's configuration."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response

from threadstore import InvalidArgument, Store
from threadstore.server.auth import create_store_dependency
from threadstore.server.bodies import open_json_body, require_json_content_type
from threadstore.server.chat import anthropic
from threadstore.server.chat.compactors import CompactorSelector
from threadstore.server.chat.completions import handle_completion
from threadstore.server.chat.handler import TurnHandler
from threadstore.server.chat.request import DEFAULT_THREAD_HEADER, THREAD_MODES, has_thread_id
from threadstore.server.chat.responses.creation import handle_compaction, handle_response
from threadstore.server.chat.responses.routes import create_responses_router
from threadstore.server.chat.upstream import UpstreamClient
from threadstore.server.conversations.routes import create_conversations_router
from threadstore.server.encoding import MAX_BODY_BYTES, build_proxy_response
from threadstore.server.errors import OpenAIRoute
from threadstore.server.limits import create_stream_dependency, get_owner_limiter
from threadstore.validation import validate_identifier, validate_integer

_HEADER_SCHEMAS = {
    "X-Thread-Id": {"type": "string", "minLength": 1},
    "X-Thread-Mode": {"enum": list(THREAD_MODES)},
    "X-Thread-Events": {"enum": ["0", "1"]},
    "X-Thread-Resumable": {"enum": ["0", "1"]},
    "X-Max-Tokens": {"type": "integer", "minimum": 1},
    "X-Strategy": {"type": "string"},
    "Idempotency-Key": {"type": "string"},
}
_MESSAGE_SCHEMA = {"type": "object", "required": ["role"], "properties": {"role": {"type": "string"}}}
_BODY_SCHEMA = {
    "type": "object",
    "required": ["messages"],
    "properties": {"messages": {"type": "array", "minItems": 1, "items": _MESSAGE_SCHEMA}},
}

type RequestParser = Callable[[TurnHandler, Mapping[str, str], Any], Awaitable[Response]]

_MODEL_ROUTES: tuple[tuple[str, str, str, str, RequestParser], ...] = (
    ("/chat/completions", "chat_completions", "chat", "Create a chat completion.", handle_completion),
    ("/responses", "create_response", "responses", "Create a response.", handle_response),
    ("/responses/compact", "compact_input", "responses", "Compact a list of items.", handle_compaction),
    ("/messages", "create_message", "anthropic", "Create an Anthropic message.", anthropic.handle_message),
    ("/messages/count_tokens", "count_tokens", "anthropic", "Count tokens.", anthropic.handle_token_count),
)
"""The path, name, tag, description and parser of each route that calls the upstream."""


class _AnthropicRoute(OpenAIRoute):
    build_error_response = staticmethod(anthropic.AnthropicAdapter.build_error_response)


def _describe_request(path: str) -> dict[str, Any]:
    """Return the OpenAPI description of the headers and the body, which FastAPI does not parse."""
    required_header = "X-Thread-Id" if path == "/chat/completions" else None
    body_schema = {"type": "object"} if path.startswith("/responses") else _BODY_SCHEMA
    return {
        "parameters": [
            {"name": name, "in": "header", "required": name == required_header, "schema": schema}
            for name, schema in _HEADER_SCHEMAS.items()
        ],
        "requestBody": {"required": True, "content": {"application/json": {"schema": body_schema}}},
    }


def create_chat_router(
    store: Store,
    owner: Callable[..., Any],
    *,
    upstream: str | None = None,
    upstream_key: str | None = None,
    max_tokens: int = 100_000,
    strategy: str = "evict",
    thread_header: str = DEFAULT_THREAD_HEADER,
    title_model: str | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
) -> APIRouter:
    """Create the router of the model protocols. Each route accesses only the threads of the request's owner.

    Args:
        store: The store to serve. The application must open and close it.
        owner: A FastAPI dependency that returns the caller's name or `DEFAULT_OWNER`, or raises an
            exception. Any other return value gets status 401.
        upstream: The base URL of the model server, including its `/v1`. If None, the routes that call it
            return 404.
        upstream_key: The API key that is sent to `upstream`.
        max_tokens: The token budget of a request that has no `X-Max-Tokens` header.
        strategy: The compaction strategy of a request that has no `X-Strategy` header.
        thread_header: The header that names the thread of a request that has no `X-Thread-Id`.
        title_model: The upstream's model that names each untitled thread after a reply. By default, none.
        max_body_bytes: The size limit of a request body. A larger body gets status 413.

    Returns:
        A router to pass to `FastAPI.include_router`. Its lifespan closes the connections to `upstream`.

    Raises:
        InvalidArgument: An argument is invalid, or `strategy` includes `summarize` and `upstream` is None.
    """
    upstream_client = None if upstream is None else UpstreamClient(upstream, upstream_key)
    compactor_selector = CompactorSelector(upstream_client, max_tokens, strategy)

    @asynccontextmanager
    async def run_lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with close_on_exit(upstream_client):
            yield

    router = APIRouter(lifespan=run_lifespan)
    router.include_router(
        build_chat_router(
            store, owner, compactor_selector, upstream_client, thread_header, title_model, max_body_bytes
        )
    )
    return router


def close_on_exit(upstream: UpstreamClient | None) -> AbstractAsyncContextManager[object]:
    return nullcontext() if upstream is None else aclosing(upstream)


def build_chat_router(
    store: Store,
    owner: Callable[..., Any],
    compactor_selector: CompactorSelector,
    upstream: UpstreamClient | None,
    thread_header: str,
    title_model: str | None,
    max_body_bytes: int,
) -> APIRouter:
    """Build the router of `create_chat_router` around a selector that the HTTP API can share."""
    validate_integer(max_body_bytes, "max_body_bytes", minimum=1)
    if title_model is not None:
        validate_identifier(title_model, "title_model")
        if upstream is None:
            raise InvalidArgument(f"title_model is {title_model!r}, but titles need an upstream.")
    if not (isinstance(thread_header, str) and re.fullmatch(r"[\w-]+", thread_header, re.ASCII)):
        raise InvalidArgument(f"thread_header must be a header name, not {thread_header!r:.80}.")

    resolve_store = create_store_dependency(store, owner)
    store_dependency = Depends(resolve_store)
    router = APIRouter(route_class=OpenAIRoute)
    router.include_router(create_conversations_router(resolve_store, max_body_bytes))
    router.include_router(create_responses_router(store_dependency))
    stream_dependency = create_stream_dependency(store_dependency)

    def require_upstream() -> UpstreamClient:
        if upstream is None:
            raise HTTPException(404, "This server has no upstream model. Start it with --upstream URL.")
        return upstream

    def add_model_route(path: str, name: str, tag: str, description: str, handle: RequestParser) -> None:
        async def call_model(request: Request, scoped_store: Annotated[Store, store_dependency]) -> Response:
            upstream_client, headers = require_upstream(), request.headers
            if not has_thread_id(headers, thread_header):  # A cross-site form can send neither.
                require_json_content_type(request)
            compactor = compactor_selector.select(headers)
            handler = TurnHandler(
                scoped_store,
                compactor,
                upstream_client,
                thread_header,
                title_model,
                get_owner_limiter(request),
            )
            async with open_json_body(request, scoped_store.owner, max_body_bytes) as body:
                return await handle(handler, headers, body)

        router.add_api_route(
            path,
            call_model,
            methods=["POST"],
            name=name,
            tags=[tag],
            description=description,
            dependencies=[stream_dependency],
            openapi_extra=_describe_request(path),
            route_class_override=_AnthropicRoute if tag == "anthropic" else None,
        )

    for route_definition in _MODEL_ROUTES:
        add_model_route(*route_definition)

    @router.get("/models", tags=["chat"], dependencies=[store_dependency])
    async def list_models(request: Request) -> Response:
        """List the upstream's models."""
        is_anthropic = "anthropic-version" in request.headers
        protocol_headers = anthropic.select_upstream_headers(request.headers) if is_anthropic else {}
        return build_proxy_response(200, *await require_upstream().list_models(protocol_headers))

    @router.get("/config", tags=["chat"], dependencies=[store_dependency])
    async def get_config() -> dict[str, Any]:
        """Return whether the server has an upstream, its default budget and strategy, and its strategies."""
        return {
            "chat": upstream is not None,
            "max_tokens": compactor_selector.default_max_tokens,
            "strategy": compactor_selector.default_strategy,
            "strategies": compactor_selector.available_strategies,
        }

    return router
