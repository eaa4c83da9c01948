"""The blocking `Run`, and the wrappers for the methods that start and return runs."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Generator
from datetime import datetime
from typing import TYPE_CHECKING, Any, Concatenate

import threadstore
from threadstore import RunEvent, RunStatus
from threadstore.integrations.blocking.event_loop import run_in_caller_thread
from threadstore.integrations.blocking.proxy import (
    PROXY_CLASSES,
    ProxyAttribute,
    SyncProxy,
    wrap_coroutine_function,
    wrap_live_iterator_method,
    wrap_method,
)

if TYPE_CHECKING:
    pass

if TYPE_CHECKING:
    from threadstore.integrations.blocking import Thread


class Run(SyncProxy[threadstore.Run]):
    """The blocking version of `threadstore.Run`, from `thread.start_run`, `get_run` or `list_runs`.

    A `def` handler runs on a thread of its own. A cancellation cannot interrupt that thread: the run ends at
    once with its partial reply, and the handler's next event or message raises `Conflict`.
    """

    id = ProxyAttribute[str]()
    thread: ProxyAttribute[Thread] = ProxyAttribute()
    idempotency_key = ProxyAttribute[str | None]()
    is_new = ProxyAttribute[bool]()
    skipped_ids = ProxyAttribute[list[str]]()
    status = ProxyAttribute[RunStatus]()
    parent_id = ProxyAttribute[str | None]()
    input_ids = ProxyAttribute[list[str]]()
    leaf_id = ProxyAttribute[str | None]()
    fields = ProxyAttribute[dict[str, Any]]()
    created_at = ProxyAttribute[datetime]()
    finished_at = ProxyAttribute[datetime | None]()
    error_type = ProxyAttribute[str | None]()
    error_message = ProxyAttribute[str | None]()
    exception = ProxyAttribute[BaseException | None]()

    emit_event = wrap_method(threadstore.Run.emit_event)
    append_messages = wrap_method(threadstore.Run.append_messages)
    record_usage = wrap_method(threadstore.Run.record_usage)
    finish = wrap_method(threadstore.Run.finish)
    stream_event_batches = wrap_live_iterator_method(threadstore.Run.stream_event_batches)
    get_status = wrap_method(threadstore.Run.get_status)
    wait = wrap_method(threadstore.Run.wait)
    cancel = wrap_method(threadstore.Run.cancel)

    @functools.wraps(threadstore.Run.set_partial_reply)
    def set_partial_reply(self, get_messages: Callable[[], Any] | None) -> None:
        self._target.set_partial_reply(get_messages)

    @functools.wraps(threadstore.Run.set_partial_usage)
    def set_partial_usage(
        self, get_usage: Callable[[], tuple[Any, str | None] | None], *, estimated_input_tokens: int = 0
    ) -> None:
        self._target.set_partial_usage(get_usage, estimated_input_tokens=estimated_input_tokens)

    @functools.wraps(threadstore.Run.stream_events)
    def stream_events(self, after: int | None = None) -> Generator[RunEvent]:
        for batch in self.stream_event_batches(after):
            yield from batch


PROXY_CLASSES[threadstore.Run] = Run


def wrap_start_method[**P](
    method: Callable[Concatenate[Any, Any, P], Awaitable[threadstore.Run]],
) -> Callable[Concatenate[Any, Callable[[Run], Any], P], Run]:
    """Return a blocking `Thread.start_run`, whose handler may block."""
    call_blocking = wrap_coroutine_function(method)

    @functools.wraps(method)
    def start_run(self: Any, handler: Any, *messages: Any, **options: Any) -> Any:
        async def call_handler(run: threadstore.Run) -> None:
            await run_in_caller_thread(handler, self._wrap_result(run))

        is_blocking = callable(handler) and not inspect.iscoroutinefunction(handler)
        return call_blocking(self, call_handler if is_blocking else handler, *messages, **options)

    return start_run  # type: ignore[return-value]


def wrap_get_method[**P](
    method: Callable[Concatenate[Any, P], Awaitable[threadstore.Run]],
) -> Callable[Concatenate[Any, P], Run]:
    """`wrap_method`, typed to return a blocking `Run`."""
    return wrap_coroutine_function(method)


def wrap_find_method[**P](
    method: Callable[Concatenate[Any, P], Awaitable[threadstore.Run | None]],
) -> Callable[Concatenate[Any, P], Run | None]:
    """`wrap_method`, typed to return a blocking `Run` or None."""
    return wrap_coroutine_function(method)


def wrap_list_method[**P](
    method: Callable[Concatenate[Any, P], Awaitable[list[threadstore.Run]]],
) -> Callable[Concatenate[Any, P], list[Run]]:
    """Return a blocking `Thread.list_runs`."""
    call_blocking = wrap_coroutine_function(method)

    @functools.wraps(method)
    def list_runs(self: Any, *args: Any, **options: Any) -> list[Any]:
        return list(map(self._wrap_result, call_blocking(self, *args, **options)))

    return list_runs  # type: ignore[return-value]
