"""Incremental indexing: plan on a snapshot, tokenize without a lock, then write under the thread's lock.

`ranges` defines the two partitions of an index. An update reads a partition from its lowest changed position.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import delete, literal_column, select, union_all

from threadstore.concurrency import KeyedLock
from threadstore.database.protocol import Database, Rows, Transaction
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.database.tables import messages, threads
from threadstore.database.tables.search import search_segments
from threadstore.errors import CorruptData
from threadstore.storage.headers import MISSING_HEADER, ThreadKey, lock_header, read_header
from threadstore.storage.search import index_state, vectors
from threadstore.storage.search.fulltext import get_fulltext_index
from threadstore.storage.search.index_state import (
    INCOMPLETE_REVISION,
    INCOMPLETE_SEQUENCE,
    SEGMENT_ENTRY_COUNT,
    OutdatedThread,
)
from threadstore.storage.search.planner import match_listed_threads, prefer_indexes
from threadstore.storage.search.ranges import (
    BRANCHES,
    HAS_TITLE,
    IS_BRANCH_SEGMENT,
    MAX_RANGE_TOKENS,
    MESSAGE_ROW_COLUMNS,
    SELECT_INDEXED_RANGES,
    TITLE_ROW_COLUMNS,
    TRANSCRIPT,
    MessageRange,
    Partition,
    build_range,
    compare_ranges,
    compute_range_digest,
    split_into_ranges,
    tokenize_range,
)
from threadstore.storage.search.segments import (
    MAX_SEGMENT_ENTRIES,
    Segment,
    TermHashCache,
)
from threadstore.validation import MAX_INT64

# These bound the time for which one write holds SQLite's write lock.
_RANGES_PER_WRITE = 8
_SHORT_THREADS_PER_WRITE = 100

_SELECT_LISTED_THREAD_ROWS = union_all(
    select(messages.c.thread_id, *MESSAGE_ROW_COLUMNS).where(match_listed_threads(messages)),
    select(threads.c.thread_id, *TITLE_ROW_COLUMNS).where(match_listed_threads(threads), HAS_TITLE),
)
_SELECT_TITLE = select(threads.c.title).where(match_thread(threads))
_SELECT_LAST_SEGMENT = (
    select(search_segments.c.first_position, search_segments.c.number, SEGMENT_ENTRY_COUNT)
    .where(
        match_thread(search_segments),
        search_segments.c.first_position.between(bind_parameter("first"), bind_parameter("last")),
    )
    .order_by(search_segments.c.first_position.desc(), search_segments.c.number.desc())
    .limit(literal_column("1"))
)
_DELETE_SEGMENTS = delete(search_segments).returning(search_segments.c.document, search_segments.c.codes)
_DELETE_THREAD_SEGMENTS = _DELETE_SEGMENTS.where(match_thread(search_segments))
_DELETE_LISTED_THREAD_SEGMENTS = _DELETE_SEGMENTS.where(
    match_listed_threads(search_segments), ~IS_BRANCH_SEGMENT
)
_DELETE_RANGE_SEGMENTS = _DELETE_THREAD_SEGMENTS.where(
    InList(search_segments.c.first_position, bind_parameter("first_positions"))
).returning(SEGMENT_ENTRY_COUNT)

# Without these locks, concurrent searches would each tokenize the same messages.
_indexing_locks = KeyedLock()


class _NewSegment(NamedTuple):
    key: ThreadKey
    message_range: MessageRange
    number: int
    segment: Segment


class _IndexPlan(NamedTuple):
    """The changes that bring one partition of an index up to `revision`, valid while `stamp` is current."""

    partition: Partition
    incarnation: int
    revision: int
    stamp: int
    title_rows: Rows
    """The result of `_SELECT_TITLE`."""
    stale_positions: list[int]
    """The first position of each indexed range that has changed, or is rebuilt to include new messages."""
    missing_ranges: list[MessageRange]


async def update_index(
    database: Database, owner: str, thread_id: str | None, include_branches: bool = False
) -> None:
    """Index every committed message of one thread, or of all the owner's threads if `thread_id` is None.

    Raises:
        CorruptData: A message cannot be decoded. The other threads are indexed first.
    """
    outdated_threads = await index_state.find_outdated_threads(database, owner, thread_id)
    errors = await index_transcripts(database, owner, outdated_threads)
    if include_branches:
        errors |= await index_branches(database, owner, None if thread_id is None else [thread_id])
    for error in errors.values():
        raise error


async def index_transcripts(
    database: Database, owner: str, outdated_threads: Sequence[OutdatedThread]
) -> dict[str, CorruptData]:
    """Index the transcripts of one owner's threads. Return the error of each corrupt thread, by its id."""
    remaining_ids = dict.fromkeys(thread.thread_id for thread in outdated_threads)
    for batch_ids in _group_short_threads(outdated_threads):
        async with _indexing_locks.get_lock((id(database), owner, None)):
            # After an error the threads are indexed one by one, which finds the corrupt ones.
            with suppress(CorruptData):
                for indexed_id in await _index_short_threads(database, owner, batch_ids):
                    del remaining_ids[indexed_id]
    return await _index_each_thread(database, owner, list(remaining_ids), TRANSCRIPT)


async def index_branches(
    database: Database, owner: str, thread_ids: list[str] | None
) -> dict[str, CorruptData]:
    """Index the inactive messages of `thread_ids`, or of all the owner's threads. Return errors by thread."""
    outdated_ids = await index_state.find_outdated_branches(database, owner, thread_ids)
    return await _index_each_thread(database, owner, outdated_ids, BRANCHES)


async def _index_each_thread(
    database: Database, owner: str, thread_ids: list[str], partition: Partition
) -> dict[str, CorruptData]:
    errors = {}
    for thread_id in thread_ids:
        async with _indexing_locks.get_lock((id(database), owner, thread_id)):
            try:
                while not await _index_thread(
                    database, ThreadKey(owner=owner, thread_id=thread_id), partition
                ):
                    pass
            except CorruptData as error:
                errors[thread_id] = error
    return errors


async def delete_thread_index(transaction: Transaction, kind: str, key: ThreadKey) -> None:
    """Delete a thread's index. The caller must hold the thread's lock, and lock no other thread afterward."""
    documents = await transaction.run_statement(_DELETE_THREAD_SEGMENTS, key)
    await get_fulltext_index(kind).remove_documents(transaction, documents)
    await vectors.delete_thread_vectors(transaction, key)
    counted_entries = await index_state.delete_state(transaction, key)
    await index_state.adjust_owner_total(transaction, key["owner"], -counted_entries)


async def delete_stale_segments(transaction: Transaction, kind: str, key: ThreadKey) -> None:
    """Delete the segments and vectors of the versions that are no longer where they were indexed.

    The caller must hold the thread's lock. The next update reindexes the other messages of those segments.
    """
    await vectors.delete_stale_vectors(transaction, key)
    for partition in (TRANSCRIPT, BRANCHES):
        bounds = {"first": partition.first, "last": partition.last}
        if not (indexed_ranges := await transaction.run_statement(SELECT_INDEXED_RANGES, {**key, **bounds})):
            continue
        version_rows = await partition.read_versions(transaction, key, **bounds)
        stale_positions, _ = compare_ranges(indexed_ranges, version_rows)
        if not stale_positions:
            continue
        state = await index_state.read_state(transaction, key)
        entry_count = await _delete_ranges(transaction, kind, key, stale_positions)
        if partition is TRANSCRIPT:
            state = state._replace(entries=state.entries - entry_count)
            await index_state.write_state(transaction, key, state, INCOMPLETE_REVISION)
        else:
            await index_state.write_branch_state(transaction, key, state, INCOMPLETE_SEQUENCE)


# Indexing one thread


async def _index_thread(database: Database, key: ThreadKey, partition: Partition) -> bool:
    """Return False if a concurrent write invalidated the plan. Ranges that were already written are kept."""
    plan = await database.read(partial(_plan_update, key=key, partition=partition))
    while plan is not None:
        ranges = plan.missing_ranges[:_RANGES_PER_WRITE]
        remaining_ranges = plan.missing_ranges[_RANGES_PER_WRITE:]
        range_rows = await database.read(partial(_read_bodies, key=key, partition=partition, ranges=ranges))
        if list(map(compute_range_digest, range_rows)) != [message_range.digest for message_range in ranges]:
            return False
        range_segments = await asyncio.to_thread(_tokenize_ranges, key, range_rows)
        stamp = await database.write(
            partial(_write_ranges, kind=database.kind, key=key, plan=plan, range_segments=range_segments)
        )
        if stamp is None:
            return False
        if not remaining_ranges:
            break
        plan = plan._replace(stamp=stamp, stale_positions=[], missing_ranges=remaining_ranges)
    return True


async def _plan_update(transaction: Transaction, key: ThreadKey, partition: Partition) -> _IndexPlan | None:
    """Return None if the thread does not exist or the index of its transcript is up to date."""
    header = await read_header(transaction, key)
    state = await index_state.read_state(transaction, key)
    if header is MISSING_HEADER or (partition is TRANSCRIPT and header.revision == state.revision):
        return None
    params = {**key, "first": partition.first, "last": state.get_changed_position(partition, header)}
    # The comparison starts with the range that contains or precedes the lowest change.
    last_segments = await transaction.run_statement(_SELECT_LAST_SEGMENT, params)
    [(start, number, entry_count)] = last_segments or [(partition.first, None, 0)]
    is_open = number == 0 and entry_count < MAX_SEGMENT_ENTRIES
    params |= {"first": start, "last": partition.last}
    indexed_ranges = await transaction.run_statement(SELECT_INDEXED_RANGES, params)
    version_rows = await partition.read_versions(transaction, key, start, partition.last)
    stale_positions, unindexed_runs = compare_ranges(indexed_ranges, version_rows)
    # New messages join the last range while it has room, or each of them would get a segment of its own.
    is_last_valid_range = start not in stale_positions and len(indexed_ranges) == len(stale_positions) + 1
    if is_open and is_last_valid_range and unindexed_runs[-1]:
        stale_positions, unindexed_runs = [*stale_positions, start], [version_rows]
    return _IndexPlan(
        partition=partition,
        incarnation=header.incarnation,
        revision=header.revision,
        stamp=state.stamp,
        stale_positions=stale_positions,
        title_rows=await transaction.fetch_rows(_SELECT_TITLE, key),
        missing_ranges=[message_range for run in unindexed_runs for message_range in split_into_ranges(run)],
    )


async def _read_bodies(
    transaction: Transaction, key: ThreadKey, partition: Partition, ranges: list[MessageRange]
) -> list[Rows]:
    return [
        await transaction.fetch_rows(partition.select_bodies, {**key, "first": first, "last": last})
        for first, last, *_ in ranges
    ]


def _tokenize_ranges(key: ThreadKey, range_rows: list[Rows]) -> list[list[Segment]]:
    term_codes = TermHashCache()
    return [list(tokenize_range(term_codes, key, rows)) for rows in range_rows]


async def _write_ranges(
    transaction: Transaction, kind: str, key: ThreadKey, plan: _IndexPlan, range_segments: list[list[Segment]]
) -> int | None:
    """Store the segments of the plan's first ranges. Return the new stamp, or None if the plan is stale."""
    header = await lock_header(transaction, key)
    state = await index_state.read_state(transaction, key)
    if (header.incarnation, state.stamp) != (plan.incarnation, plan.stamp):
        return None
    if await transaction.fetch_rows(_SELECT_TITLE, key) != plan.title_rows:
        return None
    ranges = plan.missing_ranges[: len(range_segments)]
    # The messages may have been destroyed or edited during tokenization. A prune creates no revision.
    if header.rewritten > plan.revision or plan.partition is BRANCHES:
        for first, last, digest, *_ in ranges:
            if (
                compute_range_digest(await plan.partition.read_versions(transaction, key, first, last))
                != digest
            ):
                return None
    deleted_count = await _delete_ranges(transaction, kind, key, plan.stale_positions)
    new_segments = _assign_segment_numbers(key, ranges, range_segments)
    await _insert_segments(transaction, kind, new_segments)
    is_complete, is_current = len(ranges) == len(plan.missing_ranges), header.revision == plan.revision
    if plan.partition is BRANCHES:
        # After a concurrent write, the stored sequence is still a lower bound on the changes.
        pending_sequence = None if is_current else max(state.branch_position or 0, 0)
        return await index_state.write_branch_state(
            transaction, key, state, pending_sequence if is_complete else INCOMPLETE_SEQUENCE
        )
    entry_count = state.entries - deleted_count + _count_entries(new_segments)
    new_state = state._replace(
        entries=entry_count, counted=entry_count, position=MAX_INT64 if is_current else state.position
    )
    revision = plan.revision if is_complete else INCOMPLETE_REVISION
    stamp = await index_state.write_state(transaction, key, new_state, revision)
    await index_state.adjust_owner_total(transaction, key["owner"], entry_count - state.counted)
    return stamp


# Indexing many short threads


def _group_short_threads(threads: Sequence[OutdatedThread]) -> Iterator[list[str]]:
    """Yield the ids of the threads that fit in one range, in batches that one write can store."""
    batch: list[str] = []
    batch_size_in_ranges = 0.0
    for thread in threads:
        if type(thread.message_count) is type(thread.tokens) is int:  # A corrupt header may hold any type.
            size_in_ranges = max(thread.message_count / MAX_SEGMENT_ENTRIES, thread.tokens / MAX_RANGE_TOKENS)
            if size_in_ranges < 1:
                batch.append(thread.thread_id)
                batch_size_in_ranges += size_in_ranges
        if len(batch) == _SHORT_THREADS_PER_WRITE or batch_size_in_ranges > _RANGES_PER_WRITE - 1:
            yield batch
            batch, batch_size_in_ranges = [], 0
    if batch:
        yield batch


async def _index_short_threads(database: Database, owner: str, thread_ids: list[str]) -> set[str]:
    """Index each thread anew as one range, in one commit. Return the ids, but not a changed or locked one."""

    async def read_threads(transaction: Transaction) -> tuple[list[index_state.ThreadVersion], Rows]:
        async with prefer_indexes(database, transaction):
            versions = await index_state.read_outdated_versions(transaction, owner, thread_ids)
            params = {"owner": owner, "thread_ids": [version.thread_id for version in versions]}
            return versions, await transaction.fetch_rows(_SELECT_LISTED_THREAD_ROWS, params)

    def tokenize_threads() -> dict[str, list[_NewSegment]]:
        rows_by_thread = defaultdict(list)
        for thread_id, *row in rows:
            rows_by_thread[thread_id].append(row)
        segments_by_thread = {}
        for thread_id, thread_rows in rows_by_thread.items():
            thread_rows.sort(key=itemgetter(0))
            if len(thread_rows) <= MAX_SEGMENT_ENTRIES:  # The thread may have grown since it was listed.
                key = ThreadKey(owner=owner, thread_id=thread_id)
                segments_by_thread[thread_id] = _assign_segment_numbers(
                    key, [build_range(thread_rows)], _tokenize_ranges(key, [thread_rows])
                )
        return segments_by_thread

    async def write_segments(transaction: Transaction) -> list[str]:
        fulltext_index = get_fulltext_index(database.kind)
        async with prefer_indexes(database, transaction):
            locked = await index_state.read_outdated_versions(transaction, owner, list(segments), lock=True)
            claimed_ids = sorted(version.thread_id for version in set(locked).intersection(versions))
            params = {"owner": owner, "thread_ids": claimed_ids}
            documents = await transaction.run_statement(_DELETE_LISTED_THREAD_SEGMENTS, params)
            await fulltext_index.remove_documents(transaction, documents)
            await _insert_segments(
                transaction, database.kind, [new for id in claimed_ids for new in segments[id]]
            )
            entry_counts = {id: _count_entries(segments[id]) for id in claimed_ids}
            await index_state.replace_states(transaction, owner, entry_counts)
        return claimed_ids

    versions, rows = await database.read(read_threads)
    indexed_ids = set(thread_ids).difference(version.thread_id for version in versions)
    if segments := await asyncio.to_thread(tokenize_threads):
        indexed_ids.update(await database.write(write_segments))
    return indexed_ids


# Segment rows


def _assign_segment_numbers(
    key: ThreadKey, ranges: list[MessageRange], range_segments: list[list[Segment]]
) -> list[_NewSegment]:
    return [
        _NewSegment(key, message_range, number, segment)
        for message_range, segments in zip(ranges, range_segments, strict=True)
        for number, segment in enumerate(segments)
    ]


def _count_entries(new_segments: list[_NewSegment]) -> int:
    return sum(new_segment.segment.entry_count for new_segment in new_segments)


async def _insert_segments(transaction: Transaction, kind: str, new_segments: list[_NewSegment]) -> None:
    segment_codes = [new_segment.segment.codes for new_segment in new_segments]
    documents = await get_fulltext_index(kind).add_documents(transaction, segment_codes)
    rows = [
        (key["owner"], key["thread_id"], first, number, *range_columns, segment.checksum, document, *segment)
        for (key, (first, *range_columns), number, segment), document in zip(
            new_segments, documents, strict=True
        )
    ]
    if rows:
        await transaction.insert(search_segments, rows)


async def _delete_ranges(
    transaction: Transaction, kind: str, key: ThreadKey, first_positions: list[int]
) -> int:
    """Delete the ranges that start at `first_positions`, and return their number of entries."""
    if not first_positions:
        return 0
    rows = await transaction.run_statement(
        _DELETE_RANGE_SEGMENTS, {**key, "first_positions": first_positions}
    )
    documents = [(document, codes) for document, codes, _ in rows]
    await get_fulltext_index(kind).remove_documents(transaction, documents)
    return sum(entry_count for _, _, entry_count in rows)
