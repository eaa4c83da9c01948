"""The revision up to which each thread is indexed, and the number of entries per thread and per owner.

The indexed revision is a column of the thread's own row. A write therefore marks the index as outdated in its
own commit, with no extra statement, and a search finds outdated threads without reading the others.
"""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    CompoundSelect,
    Table,
    delete,
    exists,
    func,
    literal_column,
    select,
    union_all,
    update,
)
from sqlalchemy.dialects.postgresql import insert

from threadstore.database.protocol import Reader, Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import INDEX_OUTDATED, NEVER_INDEXED, branches, threads
from threadstore.database.tables.search import search_progress, search_segments
from threadstore.storage.headers import ThreadHeader, ThreadKey
from threadstore.storage.paths import IS_VISIBLE
from threadstore.storage.search.planner import match_listed_threads
from threadstore.storage.search.ranges import BRANCHES, IS_BRANCH_SEGMENT, Partition
from threadstore.storage.search.segments import ENTRY_STRUCT
from threadstore.validation import MAX_INT64

INCOMPLETE_REVISION = -1
"""The indexed revision of a thread whose index is missing segments."""
INCOMPLETE_SEQUENCE = -1
"""The `search_branch_position` of a thread whose index of inactive messages is missing segments."""
SEGMENT_ENTRY_COUNT = func.length(search_segments.c.entries, type_=BigInteger) // literal_column(
    str(ENTRY_STRUCT.size), BigInteger
)


class IndexState(NamedTuple):
    """The `search_` columns of a thread's row, then the columns of `search_progress` under their own names.

    The entry counts cover the transcript only.
    """

    revision: int = INCOMPLETE_REVISION
    position: int | None = None
    branch_position: int | None = None
    stamp: int = 0
    entries: int = 0
    counted: int = 0

    def get_changed_position(self, partition: Partition, header: ThreadHeader) -> int:
        """Return a position of `partition` below which the indexed ranges still match their messages."""
        if partition is BRANCHES:
            if self.branch_position is None:
                return partition.last
            return partition.first + max(self.branch_position, 0)
        if header.rewritten <= self.revision:
            return partition.last
        # A repair rewrites a thread without lowering the position.
        if self.revision == INCOMPLETE_REVISION or self.position is None or self.position > partition.last:
            return partition.first
        return self.position


class OutdatedThread(NamedTuple):
    """A thread whose transcript needs indexing. The field names are column names."""

    owner: str
    thread_id: str
    message_count: int
    tokens: int


class ThreadVersion(NamedTuple):
    """The columns of a thread's row that change whenever its indexed rows do."""

    thread_id: str
    incarnation: int
    revision: int
    title: str | None


_SELECT_OWNER_THREADS = select(threads.c.thread_id).where(threads.c.owner == bind_parameter("owner"))
_SELECT_THREAD = select(threads.c.thread_id).where(match_thread(threads))
_IS_OUTDATED = threads.c.search_revision.is_distinct_from(threads.c.revision)
_SELECT_OUTDATED_COLUMNS = select(*(threads.c[name] for name in OutdatedThread._fields))


def build_outdated_query(*conditions: Any) -> CompoundSelect[Any]:
    """Return a query for the `OutdatedThread`s that meet `conditions`. It reads no other thread."""
    query = _SELECT_OUTDATED_COLUMNS.where(*conditions)
    return union_all(query.where(NEVER_INDEXED), query.where(INDEX_OUTDATED))


_SELECT_OUTDATED_THREADS = build_outdated_query(threads.c.owner == bind_parameter("owner"))
_SELECT_THREAD_IF_OUTDATED = _SELECT_OUTDATED_COLUMNS.where(match_thread(threads), _IS_OUTDATED)
_SELECT_OUTDATED_VERSIONS = select(*(threads.c[name] for name in ThreadVersion._fields)).where(
    match_listed_threads(threads), _IS_OUTDATED
)
_CLAIM_OUTDATED_VERSIONS = _SELECT_OUTDATED_VERSIONS.with_for_update(skip_locked=True)

_IS_INCOMPLETE = threads.c.search_revision == literal_column(str(INCOMPLETE_REVISION))
_ENTRY_COUNT = select(search_progress.c.entries).where(match_thread(search_progress)).scalar_subquery()
_SELECT_OWNER_TOTALS = select(
    _ENTRY_COUNT, exists(_SELECT_OWNER_THREADS.where(INDEX_OUTDATED, _IS_INCOMPLETE))
)
_SELECT_THREAD_TOTALS = select(_ENTRY_COUNT, exists(_SELECT_THREAD.where(_IS_INCOMPLETE)))
_SUM_OWNER_TOTALS = select(func.sum(search_progress.c.entries).cast(BigInteger)).where(
    search_progress.c.thread_id == literal_column("''")
)
_SUM_COUNTED_ENTRIES = select(func.coalesce(func.sum(search_progress.c.counted), 0).cast(BigInteger)).where(
    search_progress.c.owner == bind_parameter("owner")
)

_PROGRESS_COLUMNS = IndexState._fields[3:]
_SELECT_PROGRESS = select(*(search_progress.c[name] for name in _PROGRESS_COLUMNS)).where(
    match_thread(search_progress)
)
_INSERT_PROGRESS = insert(search_progress).values(
    {name: bind_parameter(name) for name in ("owner", "thread_id", *_PROGRESS_COLUMNS)}
)
_UPSERT_PROGRESS = _INSERT_PROGRESS.on_conflict_do_update(
    index_elements=["owner", "thread_id"],
    set_={name: _INSERT_PROGRESS.excluded[name] for name in (*_PROGRESS_COLUMNS, "embedded_model")},
)
_INCREMENT_ENTRIES = _INSERT_PROGRESS.on_conflict_do_update(
    index_elements=["owner", "thread_id"],
    set_={"entries": search_progress.c.entries + _INSERT_PROGRESS.excluded.entries},
).returning(search_progress.c.entries)
_DELETE_PROGRESS = (
    delete(search_progress).where(match_thread(search_progress)).returning(search_progress.c.counted)
)

_SELECT_THREAD_STATE = select(
    threads.c.search_revision, threads.c.search_position, threads.c.search_branch_position
).where(match_thread(threads))
_UPDATE_INDEXED_REVISION = (
    update(threads)
    .where(match_thread(threads))
    .values(search_revision=bind_parameter("revision"), search_position=bind_parameter("position"))
)
_UPDATE_BRANCH_POSITION = (
    update(threads).where(match_thread(threads)).values(search_branch_position=bind_parameter("sequence"))
)
_MARK_THREADS_INDEXED = (
    update(threads)
    .where(match_listed_threads(threads))
    .values(search_revision=threads.c.revision, search_position=literal_column(str(MAX_INT64)))
)
_DELETE_LISTED_PROGRESS = (
    delete(search_progress).where(match_listed_threads(search_progress)).returning(search_progress.c.counted)
)
_MARK_INCOMPLETE = (
    update(threads)
    .where(match_thread(threads), threads.c.search_revision.is_not(None))
    .values(search_revision=literal_column(str(INCOMPLETE_REVISION)))
)


_IS_BRANCHED = threads.c.branched > literal_column("0")


def _is_row_of_thread(table: Table) -> ColumnElement[bool]:
    return (table.c.owner == threads.c.owner) & (table.c.thread_id == threads.c.thread_id)


_IS_BRANCH_SEGMENT_OF_THREAD = _is_row_of_thread(search_segments) & IS_BRANCH_SEGMENT
# An import or a repair leaves inactive messages that have no segment and are not marked as changed.
_HAS_OUTDATED_BRANCHES = _IS_BRANCHED & (
    threads.c.search_branch_position.is_not(None)
    | (
        ~exists().where(_IS_BRANCH_SEGMENT_OF_THREAD)
        & exists().where(_is_row_of_thread(branches), IS_VISIBLE)
    )
)
_SELECT_LISTED_OUTDATED_BRANCHES = select(threads.c.thread_id).where(
    match_listed_threads(threads), _HAS_OUTDATED_BRANCHES
)
_SELECT_OWNER_OUTDATED_BRANCHES = _SELECT_OWNER_THREADS.where(_HAS_OUTDATED_BRANCHES)
_BRANCH_TOTALS = (
    func.sum(
        select(func.sum(SEGMENT_ENTRY_COUNT)).where(_IS_BRANCH_SEGMENT_OF_THREAD).scalar_subquery()
    ).cast(BigInteger),
    func.min(threads.c.search_branch_position),
)
_SELECT_OWNER_BRANCH_TOTALS = _SELECT_OWNER_THREADS.where(_IS_BRANCHED).with_only_columns(*_BRANCH_TOTALS)
_SELECT_THREAD_BRANCH_TOTALS = _SELECT_THREAD.where(_IS_BRANCHED).with_only_columns(*_BRANCH_TOTALS)


# The state of one thread


async def find_outdated_threads(reader: Reader, owner: str, thread_id: str | None) -> list[OutdatedThread]:
    """Return the threads that need indexing. A `thread_id` limits the check to that thread."""
    statement = _SELECT_OUTDATED_THREADS if thread_id is None else _SELECT_THREAD_IF_OUTDATED
    rows = await reader.run_statement(statement, {"owner": owner, "thread_id": thread_id})
    return list(map(OutdatedThread._make, rows))


async def find_outdated_branches(reader: Reader, owner: str, thread_ids: list[str] | None) -> list[str]:
    """Return the ids of those of `thread_ids`, or of any thread, whose inactive messages need indexing."""
    statement = _SELECT_OWNER_OUTDATED_BRANCHES if thread_ids is None else _SELECT_LISTED_OUTDATED_BRANCHES
    return [id for (id,) in await reader.run_statement(statement, {"owner": owner, "thread_ids": thread_ids})]


async def read_outdated_versions(
    transaction: Transaction, owner: str, thread_ids: Sequence[str], *, lock: bool = False
) -> list[ThreadVersion]:
    """Return those of the threads that need indexing.

    `lock` omits the threads that are locked. It never waits, so locking many threads cannot deadlock.
    """
    statement = _CLAIM_OUTDATED_VERSIONS if lock else _SELECT_OUTDATED_VERSIONS
    rows = await transaction.fetch_rows(statement, {"owner": owner, "thread_ids": list(thread_ids)})
    return list(map(ThreadVersion._make, rows))


async def mark_title_changed(transaction: Transaction, key: ThreadKey) -> None:
    """Mark the index as outdated, because a new title creates no revision."""
    await transaction.run_statement(_MARK_INCOMPLETE, key)


async def read_state(transaction: Transaction, key: ThreadKey) -> IndexState:
    [(revision, *positions)] = await transaction.run_statement(_SELECT_THREAD_STATE, key) or [(None,) * 3]
    [progress] = await transaction.run_statement(_SELECT_PROGRESS, key) or [()]
    return IndexState(INCOMPLETE_REVISION if revision is None else revision, *positions, *progress)


async def write_state(transaction: Transaction, key: ThreadKey, state: IndexState, revision: int) -> int:
    """Store the entry counts of `state` as of `revision`, with a new stamp, and return that stamp."""
    stamp = _generate_stamp()
    params = {**key, **state._asdict(), "revision": revision, "stamp": stamp}
    await transaction.run_statement(_UPSERT_PROGRESS, params)
    await transaction.run_statement(_UPDATE_INDEXED_REVISION, params)
    return stamp


async def write_branch_state(
    transaction: Transaction, key: ThreadKey, state: IndexState, pending_sequence: int | None
) -> int:
    """Store the lowest sequence number that still needs indexing, with a new stamp, and return that stamp."""
    stamp = _generate_stamp()
    await transaction.run_statement(_UPSERT_PROGRESS, {**key, **state._asdict(), "stamp": stamp})
    await transaction.run_statement(_UPDATE_BRANCH_POSITION, {**key, "sequence": pending_sequence})
    return stamp


async def delete_state(transaction: Transaction, key: ThreadKey) -> int:
    """Mark the index as incomplete, and return how many entries of the thread the owner's total includes."""
    await transaction.run_statement(_UPDATE_INDEXED_REVISION, {**key, **IndexState()._asdict()})
    return sum(counted for (counted,) in await transaction.run_statement(_DELETE_PROGRESS, key))


async def replace_states(transaction: Transaction, owner: str, entry_counts: dict[str, int]) -> None:
    """Mark locked threads as indexed, with these entry counts. The caller must lock no thread afterward."""
    params = {"owner": owner, "thread_ids": list(entry_counts)}
    await transaction.run_statement(_MARK_THREADS_INDEXED, params)
    old_total = sum(count for (count,) in await transaction.run_statement(_DELETE_LISTED_PROGRESS, params))
    rows = [(owner, id, _generate_stamp(), count, count, 0) for id, count in entry_counts.items()]
    await transaction.insert(search_progress, rows)
    await adjust_owner_total(transaction, owner, sum(entry_counts.values()) - old_total)


def _generate_stamp() -> int:
    return secrets.randbits(62)


# The owner's total


async def read_totals(transaction: Transaction, owner: str | None, thread_id: str | None) -> tuple[int, bool]:
    """Return the number of entries in a search's scope, and whether every index in it is complete."""
    if owner is None:
        [(entry_count,)] = await transaction.run_statement(_SUM_OWNER_TOTALS, {})
        return entry_count or 0, True
    statement = _SELECT_OWNER_TOTALS if thread_id is None else _SELECT_THREAD_TOTALS
    params = {"owner": owner, "thread_id": thread_id or ""}
    [(entry_count, is_incomplete)] = await transaction.run_statement(statement, params)
    return entry_count or 0, not is_incomplete


async def read_branch_totals(transaction: Transaction, owner: str, thread_id: str | None) -> tuple[int, bool]:
    """Return the number of inactive messages' entries in a search's scope, and whether none is missing."""
    statement = _SELECT_OWNER_BRANCH_TOTALS if thread_id is None else _SELECT_THREAD_BRANCH_TOTALS
    params = {"owner": owner, "thread_id": thread_id}
    [(entry_count, min_sequence)] = await transaction.run_statement(statement, params)
    return entry_count or 0, min_sequence != INCOMPLETE_SEQUENCE


async def adjust_owner_total(transaction: Transaction, owner: str, delta: int) -> None:
    """Add `delta` to the total. This locks the owner's row, so the caller must lock no thread afterward."""
    if not delta:
        return
    key = ThreadKey(owner=owner, thread_id="")
    params = {**key, **IndexState(entries=delta)._asdict()}
    [(total,)] = await transaction.run_statement(_INCREMENT_ENTRIES, params)
    if not total:
        await transaction.run_statement(_DELETE_PROGRESS, key)


async def is_owner_total_correct(transaction: Transaction, owner: str) -> bool:
    [(expected_total,)] = await transaction.run_statement(_SUM_COUNTED_ENTRIES, {"owner": owner})
    state = await read_state(transaction, ThreadKey(owner=owner, thread_id=""))
    return bool(state.entries == expected_total)


async def recompute_owner_total(transaction: Transaction, owner: str) -> None:
    key = ThreadKey(owner=owner, thread_id="")
    # The row is locked first, so that a concurrent indexer's change is either in the sum or added after it.
    await transaction.run_statement(_UPSERT_PROGRESS, {**key, **IndexState()._asdict()})
    [(total,)] = await transaction.run_statement(_SUM_COUNTED_ENTRIES, key)
    if total:
        await adjust_owner_total(transaction, owner, total)
    else:
        await transaction.run_statement(_DELETE_PROGRESS, key)
