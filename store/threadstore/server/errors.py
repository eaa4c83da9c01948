"""The server's exceptions, and the conversion of errors to responses.

The HTTP API returns problem details (RFC 9457). The chat endpoint adds an `error` member that OpenAI clients
can parse, and passes the upstream's error responses through unchanged.
"""

import errno
import logging
from collections.abc import Callable, Coroutine, Mapping
from http import HTTPStatus
from typing import Any, override

from fastapi import HTTPException as FastAPIHTTPException
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from threadstore import (
    Conflict,
    ContextTooLarge,
    InvalidArgument,
    InvalidMessage,
    NotFound,
    ThreadstoreError,
    Unavailable,
)
from threadstore.concurrency import NonRetryableConflict
from threadstore.messages.serialization import Json
from threadstore.server.encoding import (
    RawHeaders,
    build_json_response,
    build_proxy_response,
    decode_json_object,
    encode_event,
    encode_json_bytes,
)
from threadstore.server.limits import validate_header_sizes

logger = logging.getLogger("threadstore")

PROBLEM_MEDIA_TYPE = "application/problem+json"

_STATUS_BY_ERROR_TYPE = {
    InvalidArgument: 400,
    NotFound: 404,
    Conflict: 409,
    InvalidMessage: 422,
    ContextTooLarge: 422,
    Unavailable: 503,
}
_REASON_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class UpstreamError(Exception):
    """The upstream returned an error. `classify_overflow` reads the `status_code` and `body` attributes."""

    def __init__(
        self, status_code: int, headers: RawHeaders, content: bytes, body: Json | None = None
    ) -> None:
        # An error with status 200 is a stream's event or a response's body.
        cause = (
            "reported an error after accepting the request"
            if status_code == 200
            else f"returned an error with status {status_code}"
        )
        super().__init__(f"The upstream {cause}.")
        self.status_code = status_code
        self.headers = headers
        self.content = content
        self.body = body or decode_json_object(content) or content.decode(errors="replace")


class BadGatewayError(Exception):
    """The upstream was unreachable, timed out, or returned a response that is not a completion."""

    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message)
        self.status = status


class OpenAIRequestError(HTTPException):
    """An invalid request to an OpenAI route. `param` and `code` are members of OpenAI's error object."""

    def __init__(
        self, detail: str, param: str | None, code: str | None = "invalid_value", status: int = 400
    ) -> None:
        super().__init__(status, detail)
        self.param = param
        self.code = code


def build_authentication_error(detail: str) -> HTTPException:
    return FastAPIHTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


def _is_descriptor_exhaustion(error: BaseException | None) -> bool:
    """Return True if `error`, or an exception that led to it, reports that no file descriptor is free."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_descriptor_exhaustion, error.exceptions))
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return True
    return error is not None and _is_descriptor_exhaustion(error.__cause__ or error.__context__)


def translate_descriptor_exhaustion[E: Exception](error: E) -> E | HTTPException:
    """Return status 503 if a lack of file descriptors caused `error`, and otherwise `error` itself."""
    if not _is_descriptor_exhaustion(error):
        return error
    logger.error("A request failed because the process has no free file descriptor. Raise `ulimit -n`.")
    return HTTPException(503, "The server has no free file descriptor. Retry shortly.", {"Retry-After": "1"})


CHAT_ERRORS = (UpstreamError, BadGatewayError, ThreadstoreError, HTTPException)
"""The exceptions that `build_chat_error_response` and `encode_chat_error_event` accept."""


def build_problem_response(
    status: int, detail: str, *, headers: Mapping[str, str] | None = None, **extension_members: Any
) -> Response:
    title = _REASON_PHRASES.get(status, "Error")
    body = {"type": "about:blank", "title": title, "status": status, "detail": detail}
    return build_json_response(body | extension_members, status, headers, PROBLEM_MEDIA_TYPE)


def _get_status_code(error: ThreadstoreError) -> int:
    return next(
        (status for error_type, status in _STATUS_BY_ERROR_TYPE.items() if isinstance(error, error_type)), 500
    )


def convert_error_to_problem(error: ThreadstoreError | HTTPException | RequestValidationError) -> Response:
    """Return the problem details response for `error`. The cause of a database error is only logged."""
    if isinstance(error, HTTPException):
        # An application's dependency can raise FastAPI's subclass, whose detail is any JSON value.
        detail = error.detail if isinstance(error.detail, str) else encode_json_bytes(error.detail).decode()
        return build_problem_response(error.status_code, detail, headers=error.headers)
    if isinstance(error, RequestValidationError):
        details = (f"{' '.join(map(str, item['loc']))}: {item['msg']}." for item in error.errors())
        return build_problem_response(400, " ".join(details), code="InvalidArgument")
    status, detail = _get_status_code(error), str(error)
    if status >= 500:
        # The message can contain the database's host or file path, which only the operator may see.
        logger.error("A request failed: %s", error, exc_info=error)
        detail = "The database cannot serve this request. The server's log has the cause."
    return build_problem_response(status, detail, code=type(error).__name__)


def _find_upstream_error(error: Exception) -> UpstreamError | None:
    """Return `error` if it is an `UpstreamError`, or the one that caused a `ContextTooLarge`."""
    cause = error.__cause__ if isinstance(error, ContextTooLarge) else error
    return cause if isinstance(cause, UpstreamError) else None


def build_chat_error_response(error: Exception) -> Response:
    """Return the upstream's error response, or else problem details with an OpenAI `error` member."""
    if upstream_error := _find_upstream_error(error):
        return build_proxy_response(
            upstream_error.status_code, upstream_error.headers, upstream_error.content
        )
    error = translate_descriptor_exhaustion(error)
    headers: dict[str, str] = {}
    code = param = None
    if isinstance(error, OpenAIRequestError):
        status, detail, code, param = error.status_code, error.detail, error.code, error.param
    elif isinstance(error, BadGatewayError):
        status, detail, code = error.status, str(error), "upstream_failed"
    elif isinstance(error, ContextTooLarge):
        status, detail, code = 400, str(error), "context_length_exceeded"
    elif isinstance(error, NonRetryableConflict):
        # OpenAI clients retry a 409 by default, and the retry would overwrite the concurrent write.
        status, detail, code, headers = 409, str(error), "Conflict", {"X-Should-Retry": "false"}
    else:
        assert isinstance(error, ThreadstoreError | HTTPException | RequestValidationError)
        problem = decode_json_object(bytes(convert_error_to_problem(error).body)) or {}
        status, detail, code = problem["status"], problem["detail"], problem.get("code")
        headers = dict(getattr(error, "headers", None) or {})
    error_type = "server_error" if status >= 500 else "invalid_request_error"
    openai_error = {"message": detail, "type": error_type, "param": param, "code": code}
    return build_problem_response(status, detail, headers=headers, error=openai_error)


class OpenAIRoute(APIRoute):
    """A route that converts errors to responses that OpenAI clients can parse."""

    build_error_response = staticmethod(build_chat_error_response)

    @override
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        base_handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            try:
                validate_header_sizes(request)
                return await base_handler(request)
            except (*CHAT_ERRORS, RequestValidationError) as error:
                return self.build_error_response(error)
            except OSError as error:
                if (translated := translate_descriptor_exhaustion(error)) is error:
                    raise
                return self.build_error_response(translated)

        return handle_request


def encode_chat_error_event(error: Exception) -> bytes:
    """Encode `error` as the last event of a stream whose HTTP status has already been sent."""
    response = build_chat_error_response(error)
    upstream_error = _find_upstream_error(error)
    body = upstream_error.body if upstream_error else decode_json_object(bytes(response.body))
    if not (isinstance(body, dict) and body.get("error")):
        body = {"error": {"message": bytes(response.body).decode(errors="replace") or str(error)}}
    return encode_event({**body, "status": response.status_code})
