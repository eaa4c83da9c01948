"""Open the stream that an SDK returns, async or blocking, so that an overflow surfaces before any chunk."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
)
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, aclosing
from contextvars import copy_context
from typing import Any

from threadstore.compaction.models import View
from threadstore.compaction.overflow import classify_overflow
from threadstore.concurrency import await_if_needed
from threadstore.errors import InvalidArgument
from threadstore.messages.serialization import Json
from threadstore.streams.endings import find_error
from threadstore.streams.values import get_field, get_string

_EXHAUSTED = sentinel("_EXHAUSTED")
_PREAMBLE_TYPES = frozenset({"response.created", "response.in_progress", "start", "start-step"})


class StreamError(Exception):
    """An error that a provider sent as a chunk, and that its client did not raise. `body` is its JSON."""

    def __init__(self, body: Json) -> None:
        super().__init__(get_string(body, "message") or "The stream reported an error.")
        self.body = body


class _StreamWorker:
    """The thread on which one stream makes its blocking calls. A shared pool would limit open streams."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "threadstore-stream")
        self._context = copy_context()
        self._last_call: Future[Any] | None = None
        self._exit_stack = ExitStack()

    async def run_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._last_call = self._executor.submit(self._context.run, function, *arguments)
        return await asyncio.wrap_future(self._last_call)

    def enter_stream(self, stream: Any) -> Iterator[Any]:
        if isinstance(stream, AbstractContextManager):
            stream = self._exit_stack.enter_context(stream)
        elif hasattr(stream, "close"):
            self._exit_stack.callback(stream.close)
        return iter(_validate_blocking_stream(stream))

    async def aclose(self) -> None:
        is_busy = self._last_call is not None and not self._last_call.done()
        closing = self._executor.submit(self._exit_stack.close)
        self._executor.shutdown(wait=False)
        # A blocking read cannot be interrupted, so a canceled task does not wait for it.
        if not is_busy:
            await asyncio.shield(asyncio.wrap_future(closing))


def _unwrap_stream(response: Any) -> Any:
    """Return the event stream in the result of boto3's `converse_stream`, or else `response`."""
    return response.get("stream", response) if isinstance(response, Mapping) else response


def _validate_blocking_stream(stream: Any) -> Iterable[Any]:
    # A complete response is iterable too, over its keys or fields.
    if not isinstance(stream, Iterable) or isinstance(stream, str | bytes | Mapping) or _is_model(stream):
        raise InvalidArgument(
            f"send must return a blocking or async stream, not {type(stream).__name__}. "
            "Pass stream=True to the client, or use `call`."
        )
    return stream


def _is_model(value: Any) -> bool:
    return hasattr(value, "model_dump")


async def _read_blocking_stream(stream: Any) -> AsyncGenerator[Any]:
    async with aclosing(_StreamWorker()) as worker:
        chunks = await worker.run_function(worker.enter_stream, stream)
        while (chunk := await worker.run_function(next, chunks, _EXHAUSTED)) is not _EXHAUSTED:
            yield chunk


def _is_preamble(chunk: Any) -> bool:
    """Return True if a provider sends `chunk` before the model has accepted the prompt."""
    return get_string(chunk, "type") in _PREAMBLE_TYPES or get_field(chunk, "messageStart") is not None


def _is_recoverable(error: Exception) -> bool:
    overflow = classify_overflow(error)
    return overflow is not None and overflow.shrink_helps


async def _chain_chunks(
    first_chunks: list[Any], chunks: AsyncIterator[Any], error: Exception | None = None
) -> AsyncGenerator[Any]:
    for chunk in first_chunks:
        yield chunk
    if error is not None:
        raise error
    while (chunk := await anext(chunks, _EXHAUSTED)) is not _EXHAUSTED:
        yield chunk


async def _wait_for_output(stream: AsyncIterable[Any]) -> AsyncGenerator[Any]:
    """Return the chunks of `stream` once it has output. Raise an overflow, or an error before any chunk."""
    chunks, first_chunks = aiter(stream), []
    try:
        while (chunk := await anext(chunks, _EXHAUSTED)) is not _EXHAUSTED:
            if (body := find_error(chunk)) is not None and _is_recoverable(error := StreamError(body)):
                raise error
            first_chunks.append(chunk)
            if not _is_preamble(chunk):
                break
    except Exception as error:
        if not first_chunks or _is_recoverable(error):
            raise
        return _chain_chunks(first_chunks, chunks, error)
    return _chain_chunks(first_chunks, chunks)


async def _open_attempt(
    send: Callable[[list[Json]], Any], messages: list[Json], exit_stack: AsyncExitStack
) -> AsyncIterable[Any]:
    stream = _unwrap_stream(await await_if_needed(send(messages)))
    if hasattr(stream, "__aenter__"):
        stream = await exit_stack.enter_async_context(stream)
    elif hasattr(stream, "aclose"):
        exit_stack.push_async_callback(stream.aclose)
    elif isinstance(stream, AsyncIterable) and hasattr(stream, "close"):
        exit_stack.push_async_callback(lambda: await_if_needed(stream.close()))
    chunks = stream
    if not isinstance(stream, AsyncIterable):
        chunks = await exit_stack.enter_async_context(aclosing(_read_blocking_stream(stream)))
    return await exit_stack.enter_async_context(aclosing(await _wait_for_output(chunks)))


async def open_stream(
    send: Callable[[list[Json]], Any],
    view: View,
    recover: Callable[[View, Exception], Awaitable[View]],
    exit_stack: AsyncExitStack,
) -> tuple[View, AsyncIterable[Any]]:
    """Return the view that the provider accepted, and its chunks. Closing `exit_stack` ends the request.

    `recover` returns the view to retry with after an error that precedes the first chunk, or raises.
    """
    while True:
        try:
            async with AsyncExitStack() as attempt_stack:
                chunks = await _open_attempt(send, view.messages, attempt_stack)
                exit_stack.push_async_exit(attempt_stack.pop_all())
                return view, chunks
        except Exception as error:
            view = await recover(view, error)
