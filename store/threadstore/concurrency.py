"""Concurrency primitives: offloading long work from the event loop, per-key locks and optimistic retries."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from threadstore.errors import Conflict

BATCH_SIZE = 500
"""The number of messages that can be validated or encoded in a few milliseconds."""

has_large_input: ContextVar[bool] = ContextVar("has_large_input", default=False)
"""Set by a caller that has measured its messages and found them too large to validate on the event loop."""

_MAX_CONFLICT_ATTEMPTS = 100
"""Each failed attempt is another writer's success, so this many concurrent writers all succeed."""


def _has_running_loop() -> bool:
    """Return False inside a SQLite transaction, which runs on its connection's thread."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def yield_to_event_loop() -> None:
    """Let other tasks run. Unlike `asyncio.sleep(0)`, this is safe inside a SQLite transaction."""
    if _has_running_loop():
        await asyncio.sleep(0)


async def run_in_thread_if[T](is_slow: bool, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`, on a worker thread if `is_slow` and it would otherwise block an event loop."""
    if not (is_slow and _has_running_loop()):
        return function(*arguments)

    def call_function() -> T:
        try:
            return function(*arguments)
        except StopIteration as error:
            # An asyncio future rejects StopIteration, and would never complete.
            raise RuntimeError("A function passed to threadstore raised StopIteration.") from error

    # The loop's default executor may be full of summarizers that are waiting for a model.
    executor = ThreadPoolExecutor(1, "threadstore-worker")
    try:
        return await asyncio.wrap_future(executor.submit(copy_context().run, call_function))
    finally:
        executor.shutdown(wait=False)


async def map_in_batches[A, T](
    items: Sequence[A], function: Callable[[Sequence[A], int], list[T]]
) -> list[T]:
    """Call `function(batch, start_index)` for each batch of `items`, yielding to the loop between batches."""
    results = function(items[:BATCH_SIZE], 0)
    for start in range(BATCH_SIZE, len(items), BATCH_SIZE):
        await asyncio.sleep(0)
        results += function(items[start : start + BATCH_SIZE], start)
    return results


async def await_if_needed(value: Any) -> Any:
    """Return the result of a user's callback, which may be synchronous or asynchronous."""
    return await value if inspect.isawaitable(value) else value


class KeyedLock:
    """One `asyncio.Lock` per key and event loop. A lock exists only while a task references it."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    def get_lock(self, key: Hashable) -> asyncio.Lock:
        """Return the lock for `key`, creating it if necessary."""
        return self._locks.setdefault((asyncio.get_running_loop(), key), asyncio.Lock())

    def find_lock(self, key: Hashable) -> asyncio.Lock | None:
        """Return the lock for `key`, or None if no task holds or awaits it."""
        return self._locks.get((asyncio.get_running_loop(), key)) if self._locks else None


class NonRetryableConflict(Conflict):
    """A conflict that no concurrent writer caused, so that a retry would fail in the same way."""


async def retry_on_conflict[T](
    write: Callable[[], Awaitable[T]],
    get_revision: Callable[[], Awaitable[int]] | None,
    *,
    max_attempts: int | None = _MAX_CONFLICT_ATTEMPTS,
) -> T:
    """Repeat `write`, a read followed by a write that expects the read's revision, until it succeeds.

    `get_revision` is None if only a concurrent writer can cause a conflict.

    Raises:
        NonRetryableConflict: `write` raised it, or failed twice with no change in `get_revision()`.
        Conflict: Each of `max_attempts` lost to a concurrent writer. None allows any number.
    """
    previous_revision = None
    for _ in count() if max_attempts is None else range(max_attempts):
        try:
            return await write()
        except NonRetryableConflict:
            raise
        except Conflict as conflict:
            if get_revision is None:
                continue
            revision = await get_revision()
            if revision == previous_revision:
                raise NonRetryableConflict(str(conflict)) from conflict
            previous_revision = revision
    raise Conflict(
        f"The thread changed during each of {max_attempts} attempts to write to it, "
        f"most recently to revision {previous_revision}. Try again."
    )
