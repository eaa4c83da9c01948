"""Verify a thread's search index against its messages and checksums, and discard an index that fails."""

from collections.abc import Sequence

from sqlalchemy import BigInteger, delete, func, literal_column, select

from threadstore.concurrency import run_in_thread_if
from threadstore.database.protocol import Rows, Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import messages
from threadstore.database.tables.search import search_segments
from threadstore.formats.attachments import get_reference_body, is_split_body
from threadstore.messages.serialization import has_version
from threadstore.storage.headers import ThreadKey, lock_header, read_header
from threadstore.storage.metadata import decode_or_none
from threadstore.storage.reads import scan_rows
from threadstore.storage.search import index_state
from threadstore.storage.search.fulltext import get_fulltext_index
from threadstore.storage.search.ranges import (
    BRANCHES,
    TITLE_POSITION,
    TRANSCRIPT,
    compute_range_digest,
    tokenize_range,
)
from threadstore.storage.search.segments import (
    MAX_SEGMENT_ENTRIES,
    Segment,
    TermHashCache,
)

_MIN_OFFLOADED_CHARACTERS = 10_000  # Less text is tokenized in a millisecond or two.

# One more row than a range can have, in case the range's bounds are corrupt.
_RANGE_LIMIT = literal_column(str(MAX_SEGMENT_ENTRIES + 1), BigInteger)
_LIMITED_QUERIES = {
    query: query.limit(_RANGE_LIMIT)
    for partition in (TRANSCRIPT, BRANCHES)
    for query in (partition.select_versions, partition.select_bodies)
}
_COUNT_MESSAGES_UP_TO_REVISION = select(func.count()).where(
    match_thread(messages), messages.c.revision <= bind_parameter("revision", BigInteger)
)
_DELETE_SEGMENTS = delete(search_segments).where(match_thread(search_segments))


async def find_index_problem(transaction: Transaction, kind: str, key: ThreadKey) -> str | None:
    """Describe the first problem in a thread's index, or in the owner's total if the thread id is empty.

    An index that is only outdated has no problem.
    """
    if not key["thread_id"]:
        if await index_state.is_owner_total_correct(transaction, key["owner"]):
            return None
        return "the owner's entry count is not the sum of the threads' entry counts"
    header = await read_header(transaction, key)
    state = await index_state.read_state(transaction, key)
    if any(
        type(value) is not int for value in (*state, header.revision, header.rewritten) if value is not None
    ):
        return "its state or the thread's revision contains a value that is not an integer"
    if state.revision > header.revision:
        return f"its revision {state.revision} is later than the thread's revision {header.revision}"
    is_append_only = header.rewritten <= state.revision
    is_first_segment, entry_count, indexed_message_count = True, 0, 0
    async for row in scan_rows(transaction, search_segments, key):
        segment = Segment(*(row[name] for name in Segment._fields))
        if any(type(value) is not bytes for value in segment) or segment.checksum != row["checksum"]:
            return "a segment does not match its checksum"
        if type(row["first_position"]) is not int or type(row["last_position"]) is not int:
            return "a segment's range has a bound that is not an integer"
        partition = BRANCHES if row["first_position"] >= BRANCHES.first else TRANSCRIPT
        if row["number"] == 0:
            query = partition.select_bodies if is_first_segment else partition.select_versions
            bounds = {"first": row["first_position"], "last": row["last_position"]}
            message_rows = await transaction.fetch_rows(_LIMITED_QUERIES[query], {**key, **bounds})
            digest_matches = compute_range_digest(message_rows) == row["digest"]
            changed_position = state.get_changed_position(partition, header)
            is_unchanged = changed_position == partition.last or row["last_position"] < changed_position
            if is_unchanged and not digest_matches:
                return "a segment's digest does not match the messages in its range"
            # The first segment is rebuilt, to detect an index that a different analyzer produced.
            if digest_matches and is_first_segment:
                is_slow = sum(len(str(body)) for *_, body in message_rows) >= _MIN_OFFLOADED_CHARACTERS
                if not await run_in_thread_if(is_slow, _is_segment_reproducible, key, message_rows, segment):
                    return "a segment does not match the text of its messages"
            if partition is TRANSCRIPT:
                indexed_message_count += sum(position != TITLE_POSITION for position, *_ in message_rows)
        is_first_segment = False
        entry_count += segment.entry_count if partition is TRANSCRIPT else 0
        if not await get_fulltext_index(kind).has_document(transaction, row["document"], segment.codes):
            return "a segment is missing from the full-text index"
    if entry_count != state.entries:
        return f"its entry count is {state.entries}, but its segments contain {entry_count} entries"
    if is_append_only:
        params = {**key, "revision": state.revision}
        [(message_count,)] = await transaction.run_statement(_COUNT_MESSAGES_UP_TO_REVISION, params)
        if indexed_message_count < message_count:
            return f"its segments cover only {indexed_message_count} of {message_count} messages"
    return None


def _is_segment_reproducible(key: ThreadKey, message_rows: Rows, segment: Segment) -> bool:
    """Return True if the rows produce `segment`, or if a message is corrupt, which is reported separately."""
    for position, version, *_, body in message_rows:
        if is_split_body(body):
            if decode_or_none(get_reference_body(body)) is None:
                return True
        elif position != TITLE_POSITION and not has_version(body, version):
            return True
    return next(tokenize_range(TermHashCache(), key, message_rows)) == segment


async def discard_index(transaction: Transaction, kind: str, keys: Sequence[ThreadKey]) -> None:
    """Delete the segments of the threads `keys` without trusting their contents, and fix the totals."""
    for key in keys:
        await lock_header(transaction, key)
        await transaction.run_statement(_DELETE_SEGMENTS, key)
        if key["thread_id"]:
            await index_state.delete_state(transaction, key)
    for owner in sorted({key["owner"] for key in keys}):
        await index_state.recompute_owner_total(transaction, owner)
    await get_fulltext_index(kind).rebuild(transaction)
