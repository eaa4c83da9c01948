"""Poll for changes with one statement, and distribute them to the watchers on one event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

from threadstore.database.protocol import Database
from threadstore.storage.changes.log import (
    RETENTION_SECONDS,
    Change,
    Snapshot,
    WatchScope,
    read_changes,
    read_missed_changes,
    record_watch,
)
from threadstore.storage.headers import ThreadKey
from threadstore.storage.periodic import PeriodicTask

_POLL_INTERVAL_SECONDS = 0.1
_MAX_PENDING_CHANGES = 10_000


class Watcher:
    """The changes that one subscriber has not consumed: at most one of each kind for each thread."""

    def __init__(self, database: Database, scope: WatchScope, cursor: int) -> None:
        self.scope = scope
        self.cursor = cursor
        """The feed's cursor when the watcher subscribed."""
        self.missed_cursor: int | None = None
        """If set, the changes from this cursor on must be read from the database."""
        self._database = database
        self._pending: dict[tuple[str, str, str], Change] = {}
        self._changed = asyncio.Event()
        self._is_closed = False

    def add_change(self, change: Change) -> None:
        if self.missed_cursor is None:
            self._pending[change.owner, change.thread, change.kind] = self._merge_change(change)
            if len(self._pending) > _MAX_PENDING_CHANGES:
                self.missed_cursor = min(pending.cursor for pending in self._pending.values())
                self._pending.clear()
            self._changed.set()

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()

    async def take_changes(self) -> list[Change]:
        """Wait for changes, and return them in order. The list is empty once the store has closed."""
        while not self._is_closed:
            self._changed.clear()
            if (cursor := self.missed_cursor) is not None:
                self.missed_cursor = None
                changes = await read_missed_changes(self._database, self.scope, cursor)
            elif self._pending:
                changes, self._pending = list(self._pending.values()), {}
                # Resuming from any of them must yield the others again.
                cursor = min(change.cursor for change in changes)
                changes = [
                    item if item.cursor == cursor else replace(item, cursor=cursor) for item in changes
                ]
            else:
                await self._changed.wait()
                continue
            if changes:
                return changes
        return []

    def _merge_change(self, change: Change) -> Change:
        """Remove the pending change that `change` supersedes, so that the newer one goes last."""
        older = self._pending.pop((change.owner, change.thread, change.kind), None)
        return change if older is None else replace(change, cursor=older.cursor)


class ChangeFeed:
    """Polls while it has watchers. After each poll it passes the expired runs to `on_poll`."""

    def __init__(self, database: Database, on_poll: Callable[[list[tuple[ThreadKey, str]]], None]) -> None:
        self._database = database
        self._on_poll = on_poll
        self._watchers: dict[WatchScope, set[Watcher]] = {}
        self._open_stamps: dict[Watcher, set[int]] = {}
        """For a thread's watcher, the open transactions that began before it did."""
        self._snapshot: Snapshot | None = None
        self._next_record_time = 0.0
        self._start_lock = asyncio.Lock()
        self._is_closed = False
        self._poller = PeriodicTask(
            "poll for changes", _POLL_INTERVAL_SECONDS, self._watchers.__len__, self._poll_changes
        )

    @asynccontextmanager
    async def subscribe(self, scope: WatchScope) -> AsyncIterator[Watcher]:
        """Yield a watcher that receives at least the changes that commit from now on."""
        async with self._start_lock:
            if self._snapshot is None or not self._watchers:
                await self._poller.stop()
                # In this order, the snapshot lists every open transaction that could not see the watch.
                await self._record_watch_if_due()
                self._snapshot = (await read_changes(self._database, None)).snapshot
            watcher = Watcher(self._database, scope, self._snapshot.cursor)
            self._watchers.setdefault(scope, set()).add(watcher)
            if scope[1] is not None and self._snapshot.pending_stamps:
                self._open_stamps[watcher] = set(self._snapshot.pending_stamps)
        try:
            if self._is_closed:
                watcher.close()
            else:
                self._poller.start()
            yield watcher
        finally:
            self._open_stamps.pop(watcher, None)
            self._watchers[scope].remove(watcher)
            if not self._watchers[scope]:
                del self._watchers[scope]

    async def read_cursor(self) -> int:
        """Return a cursor for the present, from which deletions are recorded too."""
        await self._record_watch_if_due()
        return (await read_changes(self._database, None)).snapshot.cursor

    async def close(self) -> None:
        self._is_closed = True
        for watchers in self._watchers.values():
            for watcher in watchers:
                watcher.close()
        await self._poller.stop()

    async def _poll_changes(self) -> None:
        self._snapshot, changes, expired_runs = await read_changes(self._database, self._snapshot)
        for change in changes:
            for scope in ((change.owner, change.thread), (change.owner, None), (None, None)):
                for watcher in self._watchers.get(scope, ()):
                    watcher.add_change(change)
        self._request_rereads(set(self._snapshot.pending_stamps))
        self._on_poll(expired_runs)
        await self._record_watch_if_due()

    def _request_rereads(self, pending_stamps: set[int]) -> None:
        """Make a watcher reread its thread after a transaction that may have deleted it with no record."""
        for watcher, stamps in list(self._open_stamps.items()):
            if not stamps <= pending_stamps:
                owner, thread_id = watcher.scope
                watcher.add_change(Change(owner or "", thread_id or "", 0, "write", min(stamps)))
                stamps &= pending_stamps
                if not stamps:
                    del self._open_stamps[watcher]

    async def _record_watch_if_due(self) -> None:
        if (now := time.monotonic()) >= self._next_record_time:
            await self._database.write(record_watch, repeatable=True)
            self._next_record_time = now + RETENTION_SECONDS / 4
