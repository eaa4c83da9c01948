"""The search state of a store: its background work, and the limit on each owner's concurrent searches."""

import asyncio
import reprlib
from collections import defaultdict
from collections.abc import Callable, Coroutine, Hashable, Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from sqlalchemy import BigInteger, func, literal_column

from threadstore.database.protocol import Database, Transaction
from threadstore.database.statements import bind_parameter
from threadstore.database.tables import threads
from threadstore.errors import CorruptData, InvalidArgument
from threadstore.storage.listing import read_owners
from threadstore.storage.search.embedders import EmbedFunction
from threadstore.storage.search.embedding import Embedder
from threadstore.storage.search.index_state import OutdatedThread, build_outdated_query, find_outdated_threads
from threadstore.storage.search.indexer import index_branches, index_transcripts, update_index
from threadstore.storage.search.planner import prefer_indexes
from threadstore.storage.search.request import SearchRequest
from threadstore.storage.search.searcher import Hit, Search
from threadstore.storage.search.segments import MAX_SEGMENT_ENTRIES
from threadstore.storage.search.vectors import Neighbor, require_extension
from threadstore.telemetry import log_failure
from threadstore.timestamps import get_current_microseconds
from threadstore.validation import MAX_INT64

_MAX_SEARCH_ATTEMPTS = 5
_POLL_SECONDS = 1.0
_MAX_RETRY_SECONDS = 30.0
_IDLE_MICROSECONDS = 1_000_000
"""A thread with a later write is not indexed yet, because its last range would probably change again."""
_EMBEDDING_WAIT_SECONDS = 0.25

_REVISION_LAG = threads.c.revision - func.coalesce(threads.c.search_revision, literal_column("0"))
_SELECT_DUE_THREADS = build_outdated_query(
    (threads.c.updated_at + literal_column("0") <= bind_parameter("cutoff", BigInteger))
    | (literal_column(str(MAX_SEGMENT_ENTRIES)) <= _REVISION_LAG)
)


@dataclass(frozen=True, slots=True)
class SearchStatus:
    """How far the search index is behind."""

    unindexed_thread_count: int
    """The number of threads that the next search would have to index first."""
    unembedded_thread_count: int
    """The number of indexed threads that still need embedding. It is 0 without `Store(embed=)`."""
    embedding_error: Exception | None
    """The error of this process's last attempt to embed, or None if that succeeded."""


class _PeriodicJob:
    """Calls `function` until `stop`, with longer pauses after it has returned False or raised.

    Between calls there is only a timer, so an event loop can close without a pending task.
    """

    def __init__(self, name: str, function: Callable[[], Coroutine[Any, Any, bool]]) -> None:
        self._name = name
        self._function = function
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pending: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._delay = _POLL_SECONDS

    def start(self) -> None:
        """Run on the current event loop, unless the job is on a loop that is still running."""
        if self._loop is None or not self._loop.is_running():
            self._loop = asyncio.get_running_loop()
            self._schedule_call()

    def run_now(self) -> asyncio.Task[None] | None:
        """Start the next call and return its task, unless a call is in progress."""
        if self._loop is not asyncio.get_running_loop() or not isinstance(self._pending, asyncio.TimerHandle):
            return None
        self._pending.cancel()
        return self._create_task()

    async def stop(self) -> None:
        loop, pending, self._loop, self._pending = self._loop, self._pending, None, None
        if loop is None or pending is None:
            return
        if loop is not asyncio.get_running_loop():
            with suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(pending.cancel)
            return
        pending.cancel()
        if isinstance(pending, asyncio.Task):
            await asyncio.wait([pending])

    def _schedule_call(self) -> None:
        # An empty context keeps the job out of the trace of the request that started it.
        self._pending = asyncio.get_running_loop().call_later(
            self._delay, self._create_task, context=Context()
        )

    def _create_task(self) -> asyncio.Task[None] | None:
        if self._loop is not asyncio.get_running_loop():
            return None
        self._pending = asyncio.create_task(self._call_function(), name=self._name, context=Context())
        return self._pending

    async def _call_function(self) -> None:
        try:
            has_succeeded = await self._function()
        except Exception as error:
            has_succeeded = False
            log_failure(self._name, error)
        self._delay = _POLL_SECONDS if has_succeeded else min(2 * self._delay, _MAX_RETRY_SECONDS)
        if self._pending is asyncio.current_task():
            self._schedule_call()


class SearchService:
    """Shared by a store and its scoped stores. In its methods, an `owner` of None means every owner."""

    def __init__(self, database: Database, embed: EmbedFunction | None) -> None:
        if not (embed is None or callable(embed)):
            raise InvalidArgument(
                f"embed must be a function from texts to vectors, not {reprlib.repr(embed)}."
            )
        self._database = database
        self._embedder = None if embed is None else Embedder(database, embed)
        # Two jobs, so that a slow model does not delay indexing.
        self._indexing_job = _PeriodicJob("Background indexing", self._index_due_threads)
        self._embedding_job = _PeriodicJob("Background embedding", self._embed_due_threads)
        self._corrupt_threads: set[OutdatedThread] = set()
        self._slots: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    async def open(self) -> None:
        """Start the background work if there is an embedder. The database must be open."""
        if self._embedder is not None:
            await require_extension(self._database)
            self.start()

    def start(self) -> None:
        self._indexing_job.start()
        if self._embedder is not None:
            self._embedding_job.start()

    async def close(self) -> None:
        await self._embedding_job.stop()
        await self._indexing_job.stop()

    async def search(self, database: Database, request: SearchRequest) -> list[Hit]:
        """Run `request` on `database`, which is the service's own, or one that is bound to a session."""
        # The slots leave connections for other owners' searches, and for turns.
        slot_key = asyncio.get_running_loop(), id(database), request.owner
        slot = self._slots.setdefault(slot_key, asyncio.Semaphore(database.max_concurrency))
        async with slot:
            await _update_scope(database, request)
        neighbors: Sequence[Neighbor] = ()
        if not database.is_bound:
            self.start()
            if self._embedder is not None and request.query.strip():
                # With a fast model, the search then also finds the messages that were only just written.
                if self._embedder.error is None and (task := self._embedding_job.run_now()):
                    await asyncio.wait([task], timeout=_EMBEDDING_WAIT_SECONDS)
                neighbors = await self._embedder.find_neighbors(request, slot)
        async with slot:
            for _ in range(_MAX_SEARCH_ATTEMPTS):
                search = Search(database, request, neighbors)
                hits = await search.find_hits()
                if search.is_index_complete:
                    break
                await _update_scope(database, request)
        return hits

    async def update(self, database: Database, owner: str | None, include_embeddings: bool) -> None:
        """Index and embed everything that is committed. `database` is as for `search`."""
        for listed_owner in await read_owners(database) if owner is None else [owner]:
            with suppress(CorruptData):  # A search of the thread reports it, and so does `verify`.
                await update_index(database, listed_owner, None, include_branches=True)
        if include_embeddings and self._embedder is not None and not database.is_bound:
            await self._embedder.embed_pending_threads(owner)

    async def read_status(self, database: Database, owner: str | None) -> SearchStatus:
        unindexed_count = len(await _find_outdated_threads(database, owner))
        if self._embedder is None:
            return SearchStatus(unindexed_count, 0, None)
        pending_count = sum(owner in (None, row[0]) for row in await self._embedder.find_pending_threads())
        return SearchStatus(unindexed_count, pending_count, self._embedder.error)

    async def _index_due_threads(self) -> bool:
        due_threads = await _find_due_threads(self._database, get_current_microseconds() - _IDLE_MICROSECONDS)
        self._corrupt_threads.intersection_update(due_threads)
        new_threads = [thread for thread in due_threads if thread not in self._corrupt_threads]
        for owner, owner_threads in _group_by_owner(new_threads).items():
            errors = await index_transcripts(self._database, owner, owner_threads)
            errors |= await index_branches(
                self._database, owner, [thread.thread_id for thread in owner_threads]
            )
            for thread in owner_threads:
                if thread.thread_id in errors:
                    self._corrupt_threads.add(thread)
                    log_failure(f"Indexing the thread {thread.thread_id!r}", errors[thread.thread_id])
        return True

    async def _embed_due_threads(self) -> bool:
        return self._embedder is None or await self._embedder.embed_pending_threads(None)


async def _find_due_threads(database: Database, cutoff: int) -> list[OutdatedThread]:
    async def read_threads(transaction: Transaction) -> list[OutdatedThread]:
        async with prefer_indexes(database, transaction):
            rows = await transaction.run_statement(_SELECT_DUE_THREADS, {"cutoff": cutoff})
        return list(map(OutdatedThread._make, rows))

    return await database.read(read_threads)


async def _find_outdated_threads(database: Database, owner: str | None) -> list[OutdatedThread]:
    if owner is None:
        return await _find_due_threads(database, MAX_INT64)
    return await find_outdated_threads(database, owner, None)


def _group_by_owner(outdated_threads: list[OutdatedThread]) -> dict[str, list[OutdatedThread]]:
    groups = defaultdict(list)
    for thread in outdated_threads:
        groups[thread.owner].append(thread)
    return groups


async def _update_scope(database: Database, request: SearchRequest) -> None:
    """Index what the background job has not reached yet, so that a search sees every committed message."""
    if request.owner is not None:
        owners = [request.owner]
    elif request.include_branches:
        owners = await read_owners(database)
    else:
        owners = list(_group_by_owner(await _find_outdated_threads(database, None)))
    for owner in owners:
        await update_index(database, owner, request.thread_id, request.include_branches)
