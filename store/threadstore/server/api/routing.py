"""Routing for the HTTP API: route registration, percent-encoded path ids, and conditional requests."""

import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple, override
from urllib.parse import unquote

import msgspec
from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.routing import Match
from starlette.types import Scope

from threadstore import InvalidMessage, RevisionToken, Store, Thread, ThreadInfo, ThreadstoreError
from threadstore.server.api.query_parameters import StrictQueryRequest
from threadstore.server.api.schemas import ResultWithETag, build_json_schema
from threadstore.server.bodies import open_json_body, require_json_content_type
from threadstore.server.encoding import build_json_response
from threadstore.server.errors import convert_error_to_problem, translate_descriptor_exhaustion
from threadstore.server.etags import evaluate_if_match, format_etag
from threadstore.server.etags import require_revision as require_revision
from threadstore.server.etags import run_conditional_write as run_conditional_write
from threadstore.server.limits import create_stream_dependency, validate_header_sizes

type RouteHandler = Callable[..., Awaitable[Any]]

MAX_PAGE_SIZE = 1000
LimitQuery = Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)]
NonNegativeQuery = Annotated[int | None, Query(ge=0, lt=2**53)]
LeafIdQuery = Annotated[
    str | None, Query(description="Use the path to this message, on any branch, instead of the transcript.")
]

IfMatch = Annotated[int | None, "If-Match"]
"""Marks the handler parameter that receives the revision of the request's If-Match header, or None."""

# Browsers remove the path segments `.` and `..`, even if percent-encoded. These escapes are unambiguous,
# because a literal `@` in an id is sent as `%40`.
_DOT_SEGMENT_ESCAPES = {"@.": ".", "@..": ".."}


def _escape_path_segments(path: str, raw_path: str) -> str:
    """Return the decoded `path` with the slashes, percent signs and newlines inside each segment encoded."""
    segments: list[str] = []
    # Match from the end, because a proxy or a middleware may have rewritten the prefix of the path.
    for raw_segment in reversed(raw_path.split("/")):
        if not path.endswith(suffix := f"/{unquote(raw_segment)}"):
            break
        path = path.removesuffix(suffix)
        # Invalid UTF-8 becomes surrogates, which the store rejects, so two distinct ids never collide.
        segment = _DOT_SEGMENT_ESCAPES.get(raw_segment) or unquote(raw_segment, errors="surrogateescape")
        segments.append(segment.replace("%", "%25").replace("/", "%2F").replace("\n", "%0A"))
    return "/".join([path.replace("%", "%25"), *reversed(segments)])


class ThreadsRoute(APIRoute):
    """A route that accepts any id as a path parameter and converts errors to problem details."""

    @override
    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        # ASGI servers decode the path before routing, which would split an id at its slashes.
        raw_path = (scope.get("raw_path") or b"").partition(b"?")[0].decode("utf-8", "replace")
        if "%" not in raw_path and "@" not in raw_path:
            return super().matches(scope)
        escaped_path = _escape_path_segments(scope["path"], raw_path)
        match, child_scope = super().matches({**scope, "path": escaped_path})
        for name, value in child_scope.get("path_params", {}).items():
            if isinstance(value, str) and name not in scope.get("path_params", {}):
                child_scope["path_params"][name] = unquote(value)
        return match, child_scope

    @override
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        # Errors are handled here so that the including application needs no exception handlers.
        base_handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            request = StrictQueryRequest(request.scope, request.receive)
            try:
                validate_header_sizes(request)
                try:
                    return await base_handler(request)
                except RequestValidationError:
                    request.reject_unknown_parameters()  # A required parameter may be misspelled.
                    raise
            except (ThreadstoreError, HTTPException, RequestValidationError, OSError) as error:
                if isinstance(translated := translate_descriptor_exhaustion(error), OSError):
                    raise
                return convert_error_to_problem(translated)

        return handle_request


class _RequestContext(NamedTuple):
    request: Request
    store: Store
    thread: Thread | None = None
    expected_revision: RevisionToken | None = None


async def _call_with_etag(context: _RequestContext, call: Callable[[], Awaitable[Any]]) -> tuple[Any, str]:
    """Return the result of `call`, and the ETag of its revision."""
    assert context.thread is not None
    # The incarnation is read first, so that the ETag is stale if the thread is re-created during the call.
    token = context.expected_revision or await context.thread.get_revision_token()
    result = await call()
    if isinstance(result, ThreadInfo) and result.id != context.thread.id:
        token = await context.store.thread(result.id).get_revision_token()
    elif not token.incarnation:
        token = await context.thread.get_revision_token()
    # A streamed result has only the header that `build_etag_header` gave it.
    revision = int(result.headers["ETag"].strip('"')) if isinstance(result, Response) else result.revision
    return result, format_etag(RevisionToken(revision, token.incarnation))


@dataclass(frozen=True)
class RouteRegistry:
    """Registers handlers on `router`, and holds the FastAPI dependencies that they share."""

    router: APIRouter
    store: Any
    """The dependency that returns the store, scoped to the request's owner."""
    thread: Any
    """The dependency that returns the thread that the `thread_id` path parameter names."""
    compactor: Any
    """The dependency that returns the request's `Compactor`, or None."""
    max_body_bytes: int

    def add(
        self,
        method: str,
        path: str,
        *,
        status: int = 200,
        name: str = "",
        response_model: type | None = None,
        is_stream: bool = False,
    ) -> Callable[[RouteHandler], RouteHandler]:
        """Return a decorator that registers a handler, as FastAPI's route decorators do.

        The handler's `body` parameter and its result bypass Pydantic, whose JSON conversion is lossy. The
        name of the handler's module is the route's OpenAPI tag. Every route refuses unknown query
        parameters, and every route of a thread evaluates If-Match.

        Args:
            method: The HTTP method.
            path: The path template.
            status: The status code of a successful response.
            name: The prefix of the OpenAPI operation id. The default is the handler's name.
            response_model: The documented result type, for a handler that can return a `Response`. The
                default is the handler's return annotation. A `Response` class documents its media type.
            is_stream: Whether a request counts toward its owner's limit on concurrent streams. The
                handler's return annotation must then be its response class.
        """

        def register_handler(handler: RouteHandler) -> RouteHandler:
            signature = inspect.signature(handler)
            parameters, openapi_extra = dict(signature.parameters), {}
            if body := parameters.get("body"):
                body_dependency = Annotated[
                    Any, Depends(self._create_body_reader(body.annotation), scope="function")
                ]
                parameters["body"] = body.replace(annotation=body_dependency)
                content = {"application/json": {"schema": build_json_schema(body.annotation)}}
                openapi_extra["requestBody"] = {"required": True, "content": content}

            revision_names = [name for name, value in parameters.items() if value.annotation is IfMatch]
            for revision_name in revision_names:
                del parameters[revision_name]
            has_thread = "{thread_id}" in path
            context_dependency = self._thread_context if has_thread else self._store_context
            parameters["_context"] = inspect.Parameter(
                "_context", inspect.Parameter.KEYWORD_ONLY, annotation=Annotated[Any, context_dependency]
            )
            result_type = response_model or signature.return_annotation
            is_response_class = isinstance(result_type, type) and issubclass(result_type, Response)
            has_etag = (
                has_thread and isinstance(result_type, type) and issubclass(result_type, ResultWithETag)
            )

            async def call_handler(_context: _RequestContext, **arguments: Any) -> Response:
                assert isinstance(_context.request, StrictQueryRequest)
                _context.request.reject_unknown_parameters()
                arguments |= dict.fromkeys(revision_names, _context.expected_revision)
                call = functools.partial(handler, **arguments)
                result, etag = await _call_with_etag(_context, call) if has_etag else (await call(), None)
                if result is None:
                    return Response(status_code=status)
                response = result if isinstance(result, Response) else build_json_response(result, status)
                if etag is not None:
                    response.headers["ETag"] = etag
                return response

            functools.update_wrapper(call_handler, handler)
            vars(call_handler)["__signature__"] = signature.replace(parameters=list(parameters.values()))
            self.router.add_api_route(
                path,
                call_handler,
                methods=[method],
                name=name or handler.__name__,
                status_code=status,
                response_model=None if is_response_class else result_type,
                response_class=result_type if is_response_class else JSONResponse,
                dependencies=[create_stream_dependency(self.store)] if is_stream else [],
                tags=[handler.__module__.rpartition(".")[2]],
                openapi_extra=openapi_extra,
            )
            return handler

        return register_handler

    @cached_property
    def _store_context(self) -> Any:
        async def build_context(request: Request, store: Annotated[Store, self.store]) -> _RequestContext:
            return _RequestContext(request, store)

        return Depends(build_context)

    @cached_property
    def _thread_context(self) -> Any:
        async def build_context(
            request: Request,
            store: Annotated[Store, self.store],
            if_match: Annotated[
                str | None, Header(description="The ETag of the revision that this request is based on.")
            ] = None,
        ) -> _RequestContext:
            thread = store.thread(request.path_params["thread_id"])
            return _RequestContext(request, store, thread, await evaluate_if_match(thread, if_match))

        return Depends(build_context)

    def _create_body_reader[T](self, body_type: type[T]) -> Callable[..., AsyncIterator[T]]:
        async def read_body(request: Request, store: Annotated[Store, self.store]) -> AsyncIterator[T]:
            require_json_content_type(request)
            async with open_json_body(request, store.owner, self.max_body_bytes) as value:
                try:
                    body = msgspec.convert(value, body_type)
                except ValueError as error:
                    has_messages = hasattr(body_type, "messages")
                    hint = ' Send {"messages": [{"data": MESSAGE}]}.' if has_messages else ""
                    raise InvalidMessage(
                        f"The request body does not match this route's schema: {error}.{hint}"
                    ) from None
                yield body

        return read_body


def build_etag_header(revision: int) -> dict[str, str]:
    """Return the header that states the revision of a handler's own `Response`. `add` makes it opaque."""
    return {"ETag": f'"{revision}"'}
