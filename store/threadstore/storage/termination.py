"""End runs cleanly: the main thread's at SIGTERM, unless it has a handler, and a daemon thread's at exit."""

import asyncio
import atexit
import os
import signal
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from types import FrameType

type ShutdownFunction = Callable[[], Awaitable[None]]

_shutdown_functions: dict[ShutdownFunction, asyncio.AbstractEventLoop] = {}
_exit_functions: dict[ShutdownFunction, asyncio.AbstractEventLoop] = {}
"""Those of other threads, such as the blocking API's, whose loop may still be running at exit."""
_EXIT_POLL_SECONDS = 0.1
if hasattr(os, "register_at_fork"):  # A child inherits the signal handler, but not the runs.
    os.register_at_fork(after_in_child=_shutdown_functions.clear)
    os.register_at_fork(after_in_child=_exit_functions.clear)


def register_shutdown(shut_down: ShutdownFunction) -> None:
    """Delay SIGTERM's default action, or the exit, until `shut_down` has returned on the running loop."""
    if threading.current_thread() is threading.main_thread():
        _shutdown_functions[shut_down] = asyncio.get_running_loop()
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _handle_signal)
    else:
        _exit_functions[shut_down] = asyncio.get_running_loop()


def unregister_shutdown(shut_down: ShutdownFunction) -> None:
    """Undo `register_shutdown`. The last call restores the default action."""
    _exit_functions.pop(shut_down, None)
    is_last = _shutdown_functions.pop(shut_down, None) is not None and not _shutdown_functions
    if is_last and signal.getsignal(signal.SIGTERM) is _handle_signal:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@atexit.register
def _shut_down_at_exit() -> None:
    async def call_function(shut_down: ShutdownFunction) -> None:
        await shut_down()

    loops_by_future = {
        asyncio.run_coroutine_threadsafe(call_function(shut_down), loop): loop
        for shut_down, loop in _exit_functions.copy().items()
        if loop.is_running()
    }
    for future, loop in loops_by_future.items():
        while loop.is_running() and not future.done():
            wait([future], timeout=_EXIT_POLL_SECONDS)


def _handle_signal(signal_number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A second signal ends the process at once.
    if loop := next((loop for loop in _shutdown_functions.values() if loop.is_running()), None):
        asyncio.run_coroutine_threadsafe(_terminate_process(loop), loop)
    else:
        signal.raise_signal(signal.SIGTERM)


async def _terminate_process(running_loop: asyncio.AbstractEventLoop) -> None:
    try:
        await asyncio.gather(
            *(shut_down() for shut_down, loop in _shutdown_functions.items() if loop is running_loop)
        )
    finally:
        signal.raise_signal(signal.SIGTERM)
