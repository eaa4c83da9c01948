"""Allow one compaction of a thread at a time, so that concurrent requests share one summarizer call.

An asyncio lock excludes the other tasks of this process, and a lease in the metadata other processes.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

from sqlalchemy import select

from threadstore.compaction.sources import TranscriptSource
from threadstore.concurrency import KeyedLock
from threadstore.database.expressions import DatabaseTime
from threadstore.errors import Conflict, Unavailable
from threadstore.messages.models import generate_id
from threadstore.namespaces import LEASES
from threadstore.storage.headers import ThreadHeader

LEASE_SECONDS = 10.0
"""The time that other processes wait for a holder that has crashed. A live holder renews its lease."""
_INITIAL_POLL_SECONDS = 0.01
_MAX_POLL_SECONDS = 0.25
_SELECT_TIME = select(DatabaseTime())

_compaction_locks = KeyedLock()
_held_locks: ContextVar[tuple[list[asyncio.Lock], ...]] = ContextVar("threadstore_held_locks", default=())
"""The locks of the enclosing compactions. Each is in a list that is emptied when its compaction ends,
because a task that a hook started keeps a copy of the context."""


@asynccontextmanager
async def acquire_compaction_lock(
    source: TranscriptSource, header: ThreadHeader, lock_key: str, *, across_processes: bool
) -> AsyncIterator[None]:
    """Exclude other compactions of `source` that have the same `lock_key`.

    Raises:
        Conflict: A hook or summarizer of the lock's holder made this call, which would deadlock.
    """
    lock = _compaction_locks.get_lock((source.address, lock_key))
    if [lock] in _held_locks.get():
        raise Conflict(
            f"Thread {source.thread_id!r} is being compacted by the call that ran this hook or summarizer, "
            "so another compaction would deadlock. Use peek to read its view."
        )
    needs_lease = across_processes and source.has_atomic_updates
    async with lock:
        held = [lock]
        token = _held_locks.set((*_held_locks.get(), held))
        try:
            async with _acquire_lease(source, header, lock_key) if needs_lease else nullcontext():
                yield
        finally:
            held.clear()
            _held_locks.reset(token)


async def _read_clock_offset(source: TranscriptSource) -> float:
    """Return the seconds to add to `time.monotonic()` for the clock that all holders of a lease share."""
    now = time.time()
    if source.usage_scope is not None:
        database, _ = source.usage_scope
        [(microseconds,)] = await database.run_statement(_SELECT_TIME, {})
        now = float(microseconds) / 10**6
    return now - time.monotonic()


@asynccontextmanager
async def _acquire_lease(
    source: TranscriptSource, header: ThreadHeader, lock_key: str
) -> AsyncIterator[None]:
    """Hold a metadata entry with an expiry. A database lock would hold a transaction for a model call."""
    metadata_key, holder_id = source.build_metadata_key(LEASES, lock_key), generate_id()
    clock_offset = await _read_clock_offset(source)

    def get_time() -> float:
        return time.monotonic() + clock_offset

    def is_held_by_other(lease: Any) -> bool:
        match lease:
            case {"holder": str(other_id), "until": float(expires_at)}:
                return other_id != holder_id and 0 < expires_at - get_time() < 10 * LEASE_SECONDS
        return False

    def claim_if_free(lease: Any) -> Any:
        return (
            lease if is_held_by_other(lease) else {"holder": holder_id, "until": get_time() + LEASE_SECONDS}
        )

    def release_if_held(lease: Any) -> Any:
        return lease if is_held_by_other(lease) else None

    async def claim_lease() -> bool:
        updated = await source.update_metadata(header, {metadata_key: claim_if_free})
        return updated is None or bool(updated[metadata_key].value["holder"] == holder_id)

    async def renew_lease() -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 3)
            with suppress(Unavailable):
                await claim_lease()

    renewal_task = None
    try:
        poll_seconds = _INITIAL_POLL_SECONDS
        while not await claim_lease():
            poll_seconds = min(poll_seconds * 1.5, _MAX_POLL_SECONDS)
            await asyncio.sleep(poll_seconds)
        renewal_task = asyncio.create_task(renew_lease())
        yield
    finally:
        if renewal_task is not None:
            renewal_task.cancel()
        with suppress(Unavailable):
            await source.update_metadata(header, {metadata_key: release_if_held})
