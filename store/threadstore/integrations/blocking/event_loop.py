"""The background event loop behind the blocking API: one per process, on a daemon thread.

`run_on_loop` runs a coroutine on the loop and blocks until it finishes. `run_in_caller_thread` goes in the
other direction: the coroutine uses it to run a blocking callback in the thread that is waiting.
"""

import asyncio
import functools
import inspect
import os
import selectors
import socket
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from queue import SimpleQueue
from typing import Any, NamedTuple, override

from threadstore import InvalidArgument, Unavailable

type _Job = Callable[[], None]


def _create_daemon_thread(job: _Job) -> threading.Thread:
    return threading.Thread(target=job, name="threadstore", daemon=True)


class _ThreadPerJobExecutor(ThreadPoolExecutor):
    """The loop's default executor, which runs each job on a new daemon thread.

    Summarizers run here. In a bounded pool, slow ones would delay other jobs and interpreter shutdown.
    """

    @override
    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()

        def run_job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        _create_daemon_thread(run_job).start()
        return future


class _BackgroundLoop(NamedTuple):
    loop: asyncio.AbstractEventLoop
    selector: selectors.BaseSelector
    thread: threading.Thread


_loops_by_pid: dict[int, _BackgroundLoop] = {}


def _get_background_loop() -> _BackgroundLoop:
    """Return this process's loop, starting it on first use."""
    pid = os.getpid()
    if pid not in _loops_by_pid:
        # Not epoll: a forked child would share the epoll object with its parent.
        selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        loop = asyncio.SelectorEventLoop(selector)
        loop.set_default_executor(_ThreadPerJobExecutor())
        candidate = _BackgroundLoop(loop, selector, _create_daemon_thread(loop.run_forever))
        # setdefault resolves a race without a lock, which a fork could copy in the locked state.
        if _loops_by_pid.setdefault(pid, candidate) is candidate:
            candidate.thread.start()
        else:
            loop.close()
    return _loops_by_pid[pid]


def _release_inherited_sockets() -> None:
    """Replace a forked child's copies of the parent's sockets with an unconnected socket.

    Otherwise the child would send termination messages on the parent's connections when it exits.
    """
    if _loops_by_pid:
        with socket.socket(socket.AF_UNIX) as unconnected:
            for inherited in _loops_by_pid.values():
                for key in inherited.selector.get_map().values():
                    os.dup2(unconnected.fileno(), key.fd, inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_inherited_sockets)


class _WaitingCaller:
    """A thread that is blocked in `run_on_loop`, where it runs the jobs that its task queues."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[_Job | None] = SimpleQueue()
        """None signals that the task has finished."""
        self.task: asyncio.Task[Any] | None = None


_current_caller: ContextVar[_WaitingCaller | None] = ContextVar("threadstore_caller", default=None)


def can_block() -> bool:
    """Return False on the background loop's own thread, and during interpreter shutdown."""
    return not sys.is_finalizing() and threading.get_ident() != _get_background_loop().thread.ident


def run_on_loop[T](function: Callable[[], Awaitable[T]]) -> T:
    """Await `function()` on the background loop and return its result. An interrupt cancels the task.

    Raises:
        InvalidArgument: The caller is on the background loop, where blocking would deadlock.
        Unavailable: The interpreter is shutting down.
    """
    if sys.is_finalizing():
        raise Unavailable("The interpreter is shutting down. Call store.close() before the program exits.")
    if not can_block():
        raise InvalidArgument(
            "This blocking call was made on threadstore's own event loop, where it would deadlock. "
            "Call it from a def function, not an async def, and import compose and InMemory from "
            "threadstore.integrations.blocking. An estimate_tokens or marker function cannot use the store."
        )
    caller = _WaitingCaller()

    async def run_task() -> T:
        caller.task = asyncio.current_task()
        _current_caller.set(caller)
        try:
            return await function()
        finally:
            caller.task = None

    future = asyncio.run_coroutine_threadsafe(run_task(), _get_background_loop().loop)
    future.add_done_callback(lambda _: caller.jobs.put(None))
    try:
        while job := caller.jobs.get():
            job()
    except BaseException:
        future.cancel()
        raise
    return future.result()


async def run_in_caller_thread(function: Callable[..., Any], *args: Any) -> Any:
    """Call the blocking `function(*args)` in the thread that is waiting for the current task.

    `function` therefore sees that thread's local state, such as its web request and database connection.
    An awaitable result is awaited on the loop.
    """
    loop, caller, context = asyncio.get_running_loop(), _current_caller.get(), copy_context()
    future: asyncio.Future[tuple[Any, Exception | None]] = loop.create_future()

    def run_job() -> None:
        outcome: tuple[Any, Exception | None]
        try:
            outcome = context.run(function, *args), None
        except Exception as error:
            outcome = None, error
        loop.call_soon_threadsafe(lambda: None if future.done() else future.set_result(outcome))

    task = asyncio.current_task()
    if caller is not None and task is not None and caller.task is task and not task.cancelling():
        caller.jobs.put(run_job)
    else:
        # No thread is waiting for a background compaction or a canceled call.
        _create_daemon_thread(run_job).start()
    value, error = await future
    if error is not None:
        raise error
    return await value if inspect.isawaitable(value) else value


def wrap_blocking_function(function: Any) -> Any:
    """Return an async function that calls `function` through `run_in_caller_thread`.

    A coroutine function or a non-callable value is returned unchanged, for the async API to validate.
    """
    if not callable(function) or inspect.iscoroutinefunction(function):
        return function

    @functools.wraps(function, updated=())
    async def call_function(*args: Any) -> Any:
        return await run_in_caller_thread(function, *args)

    return call_function
