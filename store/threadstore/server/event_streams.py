"""Responses that send a run's events or a watch's changes as server-sent events, and resume them."""

import logging
import re
import reprlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import override
from urllib.parse import quote

from fastapi import Response
from sse_starlette import EventSourceResponse
from sse_starlette.sse import SendTimeoutError
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from threadstore import (
    Change,
    InvalidArgument,
    NotFound,
    RevisionToken,
    Run,
    Store,
    Thread,
    ThreadstoreError,
    Unavailable,
)
from threadstore.server.encoding import PRIVATE_HEADERS, encode_event
from threadstore.server.errors import convert_error_to_problem
from threadstore.validation import MAX_INT64, validate_optional_integer

logger = logging.getLogger("threadstore")

KEEP_ALIVE_SECONDS = 15.0
_SEND_TIMEOUT_SECONDS = 60.0
"""A client that reads nothing for this long is disconnected, and can resume."""
_END_EVENT_ID = "end"
_NUMBER_PATTERN = re.compile("[0-9]{1,18}")


def _parse_event_id(event_id: str, max_count: int = 1) -> list[int]:
    """Return the numbers, at most `max_count`, that dots separate in `event_id`."""
    parts = event_id.split(".", max_count - 1)
    if not all(map(_NUMBER_PATTERN.fullmatch, parts)):
        raise InvalidArgument(
            f"Last-Event-ID must be the id of an event of this stream, not {reprlib.repr(event_id)}."
        )
    return list(map(int, parts))


class _ResumableResponse(EventSourceResponse, ABC):
    """The base class sends the keep-alives, and ends the stream at a disconnect or a shutdown signal."""

    def __init__(self, keep_alive: float, headers: Mapping[str, str] | None) -> None:
        if type(keep_alive) not in (int, float) or not keep_alive > 0:
            raise InvalidArgument(
                f"keep_alive must be a positive number of seconds, not {reprlib.repr(keep_alive)}."
            )
        self._frames: AsyncGenerator[bytes]
        super().__init__(
            self._iterate_frames(),
            headers={**PRIVATE_HEADERS, **(headers or {})},
            ping=keep_alive,
            sep="\n",
            send_timeout=_SEND_TIMEOUT_SECONDS,
        )

    @abstractmethod
    async def _open_frames(self, last_event_id: str) -> AsyncGenerator[bytes] | Response:
        """Return the encoded events after `last_event_id`, which may be empty, or another response."""

    async def _iterate_frames(self) -> AsyncGenerator[bytes]:
        try:
            async with aclosing(self._frames):
                async for frame in self._frames:
                    yield frame
        except Unavailable as error:
            logger.warning("An event stream ended early, and its client can resume it: %s", error)

    @override
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            result = await self._open_frames(Headers(scope=scope).get("last-event-id", ""))
        except ThreadstoreError as error:
            result = convert_error_to_problem(error)
        if isinstance(result, Response):
            result.background = self.background
            await result(scope, receive, send)
            return
        self._frames = result
        with suppress(SendTimeoutError):
            await super().__call__(scope, receive, send)


class RunEventResponse(_ResumableResponse):
    """A run's events as server-sent events, to return from any FastAPI or Starlette route.

    Each event's id is its sequence number, and a request with `Last-Event-ID` resumes after it. The last
    event is named `end`, and has the run's status. A disconnect does not cancel the run.

    Args:
        run: A run, from any process. Its id is sent in the header `X-Run-Id`, percent-encoded.
        after: The sequence number to start after, if the request has no `Last-Event-ID`.
        keep_alive: The number of seconds between two comment lines, which keep proxies from timing out.
        headers: Additional response headers.

    Raises:
        InvalidArgument: An argument is invalid.
    """

    def __init__(
        self,
        run: Run,
        *,
        after: int | None = None,
        keep_alive: float = KEEP_ALIVE_SECONDS,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(run, Run):
            raise InvalidArgument(f"run must be a Run, not {type(run).__name__}.")
        validate_optional_integer(after, "after", minimum=-1, maximum=MAX_INT64 - 1)
        self._run = run
        self._after = after
        super().__init__(keep_alive, {"X-Run-Id": quote(run.id, safe=""), **(headers or {})})

    @override
    async def _open_frames(self, last_event_id: str) -> AsyncGenerator[bytes] | Response:
        if last_event_id == _END_EVENT_ID:
            return Response(status_code=204)  # This status stops an `EventSource` from reconnecting.
        after = _parse_event_id(last_event_id)[0] if last_event_id else self._after
        if self._run.finished_at is not None:
            # Expired events get status 404, which is only possible before the headers are sent.
            async with aclosing(self._run.stream_event_batches(after)) as batches:
                await anext(batches, None)
        return self._encode_events(after)

    async def _encode_events(self, after: int | None) -> AsyncGenerator[bytes]:
        run = self._run
        with suppress(NotFound):  # The events were destroyed meanwhile.
            async with aclosing(run.stream_event_batches(after)) as batches:
                async for batch in batches:
                    yield "".join([f"id: {item.sequence}\ndata: {item.json}\n\n" for item in batch]).encode()
        ending = {
            "status": await run.wait(),
            "leaf_id": run.leaf_id,
            "error_type": run.error_type,
            "error_message": run.error_message,
        }
        yield f"id: {_END_EVENT_ID}\n".encode() + encode_event(ending, "end")


class WatchResponse(_ResumableResponse):
    """The changes of a thread or a store as server-sent events, to return from any FastAPI route.

    A request with `Last-Event-ID` first receives the changes that it missed.

    Args:
        source: A `Thread`, whose stream starts with its current state, or a `Store`, whose stream covers
            its owner's threads and starts with an event named `ready`.
        keep_alive: The number of seconds between two comment lines, which keep proxies from timing out.
        headers: Additional response headers.

    Raises:
        InvalidArgument: An argument is invalid.
    """

    def __init__(
        self,
        source: Thread | Store,
        *,
        keep_alive: float = KEEP_ALIVE_SECONDS,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(source, Thread | Store):
            raise InvalidArgument(f"source must be a Thread or a Store, not {type(source).__name__}.")
        self._source = source
        super().__init__(keep_alive, headers)

    @override
    async def _open_frames(self, last_event_id: str) -> AsyncGenerator[bytes]:
        if isinstance(self._source, Thread):
            return _encode_thread_changes(
                self._source, *_parse_event_id(last_event_id, 3) if last_event_id else ()
            )
        cursor = (
            _parse_event_id(last_event_id)[0] if last_event_id else await self._source.get_change_cursor()
        )
        return _encode_store_changes(self._source, cursor)


def _encode_change(event_id: str, change: Change) -> bytes:
    data = {"thread": change.thread, "revision": int(change.revision), "kind": change.kind}
    return f"id: {event_id}\n".encode() + encode_event(data)


async def _encode_thread_changes(
    thread: Thread, revision: int | None = None, cursor: int | None = None, incarnation: int = 0
) -> AsyncGenerator[bytes]:
    revision = None if revision is None else RevisionToken(revision, incarnation)
    async with aclosing(thread.watch_changes(revision, after=cursor)) as changes:
        async for change in changes:
            # Another kind may have the revision of a write that the client has not received yet.
            if change.kind in ("write", "delete"):
                revision = change.revision
            incarnation = revision.incarnation if isinstance(revision, RevisionToken) else 0
            yield _encode_change(f"{revision or 0}.{change.cursor}.{incarnation}", change)


async def _encode_store_changes(store: Store, cursor: int) -> AsyncGenerator[bytes]:
    # With this id, a client that is disconnected before the first change can resume too.
    yield f"id: {cursor}\n".encode() + encode_event({}, "ready")
    async with aclosing(store.watch_changes(after=cursor)) as changes:
        async for change in changes:
            yield _encode_change(str(change.cursor), change)
