"""Sending of a turn's response. The reply is generated in a run, which does not belong to the connection."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from fastapi import Response
from starlette.types import Receive, Scope, Send

from threadstore import Conflict, NotFound, Run
from threadstore.concurrency import NonRetryableConflict
from threadstore.messages.serialization import Json
from threadstore.server.chat.adapter import ProtocolAdapter
from threadstore.server.encoding import RawHeaders, build_proxy_response, encode_json_bytes
from threadstore.server.errors import CHAT_ERRORS, BadGatewayError

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


def build_id_headers(reply_id: str) -> RawHeaders:
    return [(b"x-message-id", reply_id.encode()), (b"x-run-id", reply_id.encode())]


def build_stopped_run_error(run: Run) -> NonRetryableConflict:
    return NonRetryableConflict(
        f"Run {run.id!r} of thread {run.thread.id!r} was {run.status} before its reply was complete. It was "
        "stopped, or a message of the thread was erased or removed, or the thread was deleted."
    )


class OutputBuffer:
    """What has been generated for one client and not yet sent."""

    def __init__(self) -> None:
        self.headers: RawHeaders = []
        self.is_stream = False
        """True once part of a stream has been written, after which the status is 200."""
        self.is_closed = False
        self.error: Exception | None = None
        self.idle_send: Send | None = None
        """The response's `send`, while it has sent everything and is waiting for more."""
        self._parts: list[bytes] = []
        self._waiter: asyncio.Future[None] | None = None
        self._create_future = asyncio.get_running_loop().create_future

    def write_events(self, content: bytes) -> None:
        if not self.is_closed:
            self.is_stream = True
            self._parts.append(content)
            self._wake_reader()

    async def send_events(self, content: bytes) -> None:
        """Send `content` from the calling task if possible, which saves a task switch for each chunk.

        Unlike `write_events`, this waits for a slow client.
        """
        if self.idle_send is None:
            self.write_events(content)
            return
        try:
            await self.idle_send({"type": "http.response.body", "body": content, "more_body": True})
        except OSError:  # Some ASGI servers report a disconnect this way too.
            self.idle_send = None

    def close(self, content: bytes = b"", error: Exception | None = None) -> None:
        """End the output with `content` or `error`, unless it has ended."""
        if not self.is_closed:
            self.is_closed, self.error = True, error
            self._parts.append(content)
            self._wake_reader()

    async def read_bytes(self, idle_send: Send | None = None) -> bytes:
        """Wait for output or for its end, and return all that is buffered."""
        if not (self._parts or self.is_closed):
            self.idle_send, self._waiter = idle_send, self._create_future()
            await self._waiter
        parts, self._parts = self._parts, []
        return b"".join(parts)

    def _wake_reader(self) -> None:
        self.idle_send = None
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class TurnResponse(Response):
    """Sends an `OutputBuffer`. Its status is decided when the first output or an error arrives.

    Args:
        adapter: Encodes an error.
        output: The output to send.
        produce_output: Runs until the response ends. If it raises, so does the response.
        stop_run: Called if the response ends without a reply, before any error is sent.
    """

    def __init__(
        self,
        adapter: ProtocolAdapter,
        output: OutputBuffer,
        produce_output: Callable[[], Awaitable[None]],
        stop_run: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        super().__init__()
        self._adapter = adapter
        self._output = output
        self._produce_output = produce_output
        self._stop_run = stop_run
        self._is_disconnected = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        output = self._output
        tasks = [asyncio.create_task(self._run_producer()), asyncio.create_task(self._watch_client(receive))]
        has_reply = is_started = False
        try:
            content = await output.read_bytes()
            while not output.is_closed:
                if not is_started:
                    is_started = True
                    await self._send_stream_headers(send)
                await send({"type": "http.response.body", "body": content, "more_body": True})
                content = await output.read_bytes(send)
            has_reply = output.error is None and not self._is_disconnected
        finally:
            output.close()
            for task in tasks:
                task.cancel()
            # A server that shuts down cancels this task, and the partial reply must be stored then too.
            if not has_reply and self._stop_run is not None:
                await self._stop_run()
            await asyncio.wait(tasks)
        if self._is_disconnected:
            return
        if (error := output.error) is not None and not isinstance(error, CHAT_ERRORS):
            raise error
        if output.is_stream:
            if not is_started:
                await self._send_stream_headers(send)
            content += b"" if error is None else self._adapter.encode_error_event(error)
            await send({"type": "http.response.body", "body": content})
        elif error is None:
            await build_proxy_response(200, output.headers, content)(scope, receive, send)
        else:
            await self._adapter.build_error_response(error)(scope, receive, send)

    async def _send_stream_headers(self, send: Send) -> None:
        headers = [*_STREAM_HEADERS, *self._output.headers]
        await send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _run_producer(self) -> None:
        try:
            await self._produce_output()
        except Exception as error:
            self._output.close(error=error)

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._is_disconnected = True
        self._output.close()


def write_replay(adapter: ProtocolAdapter, output: OutputBuffer, chunks: list[Json]) -> None:
    """End `output` with the result of `adapter.replay_reply`."""
    if adapter.request.stream:
        output.write_events(b"".join(map(adapter.encode_chunk, chunks)))
        output.close(adapter.end_of_stream)
    else:
        output.headers.append((b"content-type", b"application/json"))
        output.close(encode_json_bytes(chunks[0]))


def build_follower_response(adapter: ProtocolAdapter, run: Run, after: int | None = None) -> Response:
    """Return the reply of a run that another request started, in any process. A disconnect cancels nothing.

    `after` is the sequence number of the last event that the client has.
    """
    output = OutputBuffer()
    output.headers = build_id_headers(run.id)

    async def follow_run() -> None:
        if adapter.request.stream and run.fields.get("resumable"):
            try:
                async with aclosing(run.stream_event_batches(after)) as batches:
                    async for batch in batches:
                        output.write_events(b"".join(adapter.encode_chunk(event.data) for event in batch))
                        adapter.event_count = batch[-1].sequence + 1
            except NotFound:
                if after is not None or output.is_stream:
                    raise
            if after is not None:
                output.write_events(b"")
                adapter.event_count = max(adapter.event_count, after + 1)
        if (status := await run.wait()) == "failed":
            raise BadGatewayError(f"Run {run.id!r}, which this request follows, failed: {run.error_message}")
        if status != "completed":
            # The first attempt's disconnect may have cancelled the run, so a client should retry.
            raise Conflict(str(build_stopped_run_error(run)))
        if output.is_stream:
            output.close(adapter.end_of_stream)
        else:
            write_replay(adapter, output, await adapter.replay_reply(run))

    return TurnResponse(adapter, output, follow_run)
