"""The HTTP protocol of `threadstore serve`, with the limits that apply before a request reaches the app."""

import asyncio
import sys
from contextlib import suppress
from http import HTTPStatus
from typing import override

from starlette.exceptions import HTTPException
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from threadstore.server.errors import build_chat_error_response

MAX_REQUEST_HEAD_BYTES = 64 * 2**10
_MAX_DESCRIPTORS = 65_536
_LINGER_SECONDS = 0.5


def raise_descriptor_limit() -> None:
    """Raise the soft limit on file descriptors, which is often 1,024, toward the hard limit."""
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        if hard_limit == resource.RLIM_INFINITY or hard_limit > _MAX_DESCRIPTORS:
            new_limit = _MAX_DESCRIPTORS
        else:
            new_limit = hard_limit
        if 0 <= soft_limit < new_limit:
            with suppress(ValueError, OSError):  # macOS has a maximum below its hard limit.
                resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


def _get_descriptor_limit() -> int:
    if sys.platform == "win32":
        return _MAX_DESCRIPTORS
    import resource

    soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MAX_DESCRIPTORS if soft_limit == resource.RLIM_INFINITY else soft_limit


class LimitedHttpProtocol(HttpToolsProtocol):
    """Refuses an oversized request head with 431, and a connection near the descriptor limit with 503.

    Without a free descriptor, a server cannot accept a connection even to refuse it.
    """

    _head_byte_count: int | None = 0
    """The bytes received since the previous request ended. None while a body is being received."""
    _is_refused = False

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Each chat request needs a second descriptor for the upstream, and the database needs some.
        if len(self.connections) > _get_descriptor_limit() * 2 // 5:
            detail = "The server has too many open connections for its file descriptor limit. Retry shortly."
            self._refuse_connection(HTTPException(503, detail, {"Retry-After": "1"}))

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        if self._is_refused:
            return
        previous_count = self._head_byte_count
        if previous_count is not None:
            self._head_byte_count = previous_count + len(data)
        super().data_received(data)
        if (self._head_byte_count or 0) > MAX_REQUEST_HEAD_BYTES and not self.transport.is_closing():
            detail = f"The request line and headers exceed {MAX_REQUEST_HEAD_BYTES:,} bytes."
            self._refuse_connection(HTTPException(431, detail))

    @override
    def on_headers_complete(self) -> None:
        self._head_byte_count = None
        super().on_headers_complete()

    @override
    def on_message_complete(self) -> None:
        self._head_byte_count = 0
        super().on_message_complete()

    def _refuse_connection(self, error: HTTPException) -> None:
        self._is_refused = True
        self.connections.discard(self)
        response = build_chat_error_response(error)
        status_line = b"HTTP/1.1 %d %b" % (error.status_code, HTTPStatus(error.status_code).phrase.encode())
        header_lines = [b"%b: %b" % header for header in response.raw_headers]
        self.transport.write(
            b"\r\n".join([status_line, *header_lines, b"connection: close", b"", response.body])
        )
        # Closing with unread input resets the connection, which can discard the response.
        # A new descriptor has the lowest free number, so a high one means that few are left to wait with.
        descriptor = self.transport.get_extra_info("socket").fileno()
        if descriptor < _get_descriptor_limit() * 3 // 5:
            self.loop.call_later(_LINGER_SECONDS, self.transport.close)
        else:
            self.transport.close()
