"""Limits on requests, which keep one owner from exhausting or stalling the server."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request

from threadstore import Store
from threadstore.concurrency import KeyedLock
from threadstore.validation import validate_integer

MAX_HEADER_VALUE_BYTES = 16 * 2**10
MAX_MESSAGES_PER_REQUEST = 100_000
MAX_JSON_VALUES = 2_000_000
"""The cost of decoding and validating a body depends on its number of values more than on its size."""
MAX_STREAMS_PER_OWNER = 1000
LARGE_BODY_BYTES = 2**18
"""A smaller body is decoded in a few milliseconds."""

_SCAN_CHUNK_BYTES = 2**17


def validate_header_sizes(request: Request) -> None:
    """Raise status 431 if a header value of `request` exceeds `MAX_HEADER_VALUE_BYTES`."""
    for name, value in request.scope["headers"]:
        if len(value) > MAX_HEADER_VALUE_BYTES:
            raise HTTPException(
                431,
                f"The header {name.decode('latin-1')!r:.80} has {len(value):,} bytes. "
                f"The limit is {MAX_HEADER_VALUE_BYTES:,}.",
            )


def validate_message_count(body: Any) -> None:
    """Raise status 413 if the decoded `body` has more than `MAX_MESSAGES_PER_REQUEST` messages."""
    for name in ("messages", "input") if isinstance(body, dict) else ():
        if isinstance(messages := body.get(name), list) and len(messages) > MAX_MESSAGES_PER_REQUEST:
            raise HTTPException(
                413,
                f"`{name}` has {len(messages):,} entries. The limit is {MAX_MESSAGES_PER_REQUEST:,} "
                "per request.",
            )


async def count_json_values(body: bytes | bytearray) -> int:
    """Count the JSON values in `body` without decoding it. Raise status 413 above `MAX_JSON_VALUES`.

    Each value but the outermost follows a comma or an opening bracket that is outside any string.
    """
    value_count, is_in_string, pending_escape = 0, False, b""
    for start in range(0, len(body), _SCAN_CHUNK_BYTES):
        chunk = pending_escape + body[start : start + _SCAN_CHUNK_BYTES]
        chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        pending_escape = b"\\" if chunk.endswith(b"\\") else b""
        segments = chunk.split(b'"')
        value_count += sum(map(b"".join(segments[is_in_string::2]).count, b",[{"))
        is_in_string ^= len(segments) % 2 == 0
        if value_count > MAX_JSON_VALUES:
            raise HTTPException(413, f"The request body has more than {MAX_JSON_VALUES:,} JSON values.")
        await asyncio.sleep(0)
    return value_count


class OwnerLimiter:
    """Limits the concurrent streams and large requests of each owner in one process."""

    def __init__(self, max_streams_per_owner: int = MAX_STREAMS_PER_OWNER) -> None:
        self._max_stream_count = validate_integer(max_streams_per_owner, "max_streams_per_owner", minimum=1)
        self._stream_counts: Counter[str] = Counter()
        self._large_request_locks = KeyedLock()

    @contextmanager
    def reserve_stream(self, owner: str) -> Iterator[None]:
        """Count one stream of `owner` until the context exits. Raise status 429 at the limit."""
        if self._stream_counts[owner] >= self._max_stream_count:
            raise HTTPException(
                429,
                f"This owner has reached max_streams_per_owner, which is {self._max_stream_count:,}. "
                "Retry when a stream or chat request has ended.",
                {"Retry-After": "1"},
            )
        with self.count_stream(owner):
            yield

    @contextmanager
    def count_stream(self, owner: str) -> Iterator[None]:
        """Count work that an admitted request has started, and that may outlive the request."""
        self._stream_counts[owner] += 1
        try:
            yield
        finally:
            self._stream_counts[owner] -= 1
            if not self._stream_counts[owner]:
                del self._stream_counts[owner]

    def serialize_large_request(self, owner: str, body_size: int) -> AbstractAsyncContextManager[None]:
        """Return a context that, for a large `body_size`, only one request of `owner` is in at a time."""
        return self._large_request_locks.get_lock(owner) if body_size > LARGE_BODY_BYTES else nullcontext()


def get_owner_limiter(request: Request) -> OwnerLimiter:
    """Return the limiter that all routers of the request's application share."""
    state = request.app.state
    if not hasattr(state, "threadstore_limiter"):
        state.threadstore_limiter = OwnerLimiter()
    limiter: OwnerLimiter = state.threadstore_limiter
    return limiter


def create_stream_dependency(store_dependency: Any) -> Any:
    """Return a route dependency that counts a request as a stream until its response has been sent.

    `store_dependency` is the `Depends` that returns the store of the request's owner.
    """

    async def reserve_stream(
        request: Request, store: Annotated[Store, store_dependency]
    ) -> AsyncIterator[None]:
        with get_owner_limiter(request).reserve_stream(store.owner):
            yield

    return Depends(reserve_stream)
