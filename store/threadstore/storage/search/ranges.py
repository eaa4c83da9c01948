"""The two partitions of a thread's index, and the ranges of adjacent messages that each is divided into.

The transcript is indexed by position. Inactive messages are indexed by `BRANCH_OFFSET` plus their sequence
number. A thread's title is indexed as a row before its transcript.

Each range stores a digest of its rows, so that after a write only the ranges whose digest has changed are
indexed again.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, CompoundSelect, Select, Table, Text, literal_column, select, union_all
from xxhash import xxh3_64_intdigest

from threadstore.database.protocol import Rows, Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import branches, messages, threads
from threadstore.database.tables.search import search_segments
from threadstore.formats.attachments import get_reference_body
from threadstore.messages.serialization import Json
from threadstore.storage.headers import ThreadKey
from threadstore.storage.paths import IS_VISIBLE
from threadstore.storage.reads import decode_body
from threadstore.storage.search.segments import (
    BRANCH_OFFSET,
    MAX_SEGMENT_ENTRIES,
    TITLE_ROLE,
    IndexedMessage,
    Segment,
    TermHashCache,
    build_segments,
    format_identity,
    format_scope_terms,
)
from threadstore.validation import MAX_INT64

MAX_RANGE_TOKENS = 40_000
TITLE_POSITION = -BRANCH_OFFSET

# Column indexes. A whole thread's rows may be read at once, so they are not wrapped in named tuples.
_POSITION, _VERSION, _TOKENS, _ID, _CREATED_AT = range(5)

_FIRST, _LAST = bind_parameter("first", BigInteger), bind_parameter("last", BigInteger)
_OFFSET = literal_column(str(BRANCH_OFFSET), BigInteger)
IS_BRANCH_SEGMENT = search_segments.c.first_position >= _OFFSET
BRANCH_POSITION = branches.c.sequence + _OFFSET
SELECT_INDEXED_RANGES = select(
    search_segments.c.first_position, search_segments.c.last_position, search_segments.c.digest
).where(
    match_thread(search_segments),
    search_segments.c.first_position.between(_FIRST, _LAST),
    search_segments.c.number == literal_column("0"),
)


class Partition(NamedTuple):
    """The inclusive bounds of a partition's positions, and the queries for the rows of a range in it."""

    first: int
    last: int
    select_versions: Select[Any] | CompoundSelect[Any]
    """Returns (position, version, tokens, id, created_at) rows."""
    select_bodies: Select[Any] | CompoundSelect[Any]
    """Returns (position, version, tokens, id, created_at, role, body) rows."""

    async def read_versions(self, transaction: Transaction, key: ThreadKey, first: int, last: int) -> Rows:
        return await transaction.fetch_rows(self.select_versions, {**key, "first": first, "last": last})


def _get_row_columns(table: Table, position: Any) -> list[Any]:
    names = ("version", "tokens", "id", "created_at", "role", "body")
    return [position, *(table.c[name] for name in names)]


MESSAGE_ROW_COLUMNS = _get_row_columns(messages, messages.c.position)
_TITLE_POSITION = literal_column(str(TITLE_POSITION), BigInteger)
# The title's text is its version too.
TITLE_ROW_COLUMNS = [
    _TITLE_POSITION.label("position"),
    threads.c.title.label("version"),
    literal_column("0", BigInteger),
    threads.c.thread_id.label("id"),
    threads.c.created_at,
    literal_column(f"'{TITLE_ROLE}'", Text),
    threads.c.title,
]
HAS_TITLE = threads.c.title.is_not(None)
_COLUMN_COUNTS = (_CREATED_AT + 1, len(MESSAGE_ROW_COLUMNS))

TRANSCRIPT = Partition(
    -MAX_INT64 - 1,
    BRANCH_OFFSET - 1,
    *(
        union_all(
            select(*MESSAGE_ROW_COLUMNS[:count]).where(
                match_thread(messages), messages.c.position.between(_FIRST, _LAST)
            ),
            select(*TITLE_ROW_COLUMNS[:count]).where(
                match_thread(threads), HAS_TITLE, _TITLE_POSITION.between(_FIRST, _LAST)
            ),
        ).order_by(literal_column("1"))
        for count in _COLUMN_COUNTS
    ),
)
BRANCHES = Partition(
    BRANCH_OFFSET,
    MAX_INT64,
    *(
        select(*_get_row_columns(branches, BRANCH_POSITION)[:count])
        .where(
            match_thread(branches), branches.c.sequence.between(_FIRST - _OFFSET, _LAST - _OFFSET), IS_VISIBLE
        )
        .order_by(branches.c.sequence)
        for count in _COLUMN_COUNTS
    ),
)


class MessageRange(NamedTuple):
    """The messages at the positions from `first` to `last`, inclusive."""

    first: int
    last: int
    digest: int
    min_created_at: int
    max_created_at: int


def compute_range_digest(rows: Rows) -> int:
    """Hash what identifies each of the rows of one of a `Partition`'s queries."""
    text = " ".join([f"{row[_POSITION]} {row[_VERSION]} {row[_ID]} {row[_CREATED_AT]}" for row in rows])
    return xxh3_64_intdigest(text.encode()) >> 1


def build_range(rows: Rows) -> MessageRange:
    # A corrupt row may hold any type.
    times = [row[_CREATED_AT] for row in rows if type(row[_CREATED_AT]) is int] or [0]
    return MessageRange(
        rows[0][_POSITION], rows[-1][_POSITION], compute_range_digest(rows), min(times), max(times)
    )


def tokenize_range(term_codes: TermHashCache, key: ThreadKey, rows: Rows) -> Iterator[Segment]:
    """Yield the segments for the rows of `Partition.select_bodies`.

    Raises:
        CorruptData: A body cannot be decoded. Skipping it would report no match for text that is stored.
    """
    decoded = (
        IndexedMessage(
            position,
            format_identity(id, version, created_at, role),
            role,
            build_title_message(body)
            if position == TITLE_POSITION
            else decode_body(get_reference_body(body), key["thread_id"], id),
        )
        for position, version, _, id, created_at, role, body in rows
    )
    return build_segments(term_codes, format_scope_terms(**key), decoded)


def build_title_message(title: object) -> Json:
    """Return a message whose text is `title`, which is not a string if it is corrupt or was removed."""
    return {"role": "user", "content": title if isinstance(title, str) else ""}


def compare_ranges(indexed_ranges: Rows, version_rows: Rows) -> tuple[list[int], list[Rows]]:
    """Return the first positions of the stale ranges, and the runs of rows outside the valid ranges."""
    positions = [row[_POSITION] for row in version_rows]
    stale_positions, unindexed_runs, run_start = [], [], 0
    for first, last, digest in sorted(map(tuple, indexed_ranges)):
        start, stop = bisect_left(positions, first), bisect_right(positions, last)
        if compute_range_digest(version_rows[start:stop]) == digest:
            unindexed_runs.append(version_rows[run_start:start])
            run_start = stop
        else:
            stale_positions.append(first)
    return stale_positions, [*unindexed_runs, version_rows[run_start:]]


def split_into_ranges(rows: Rows) -> Iterator[MessageRange]:
    start = token_count = 0
    for stop, row in enumerate(rows, 1):
        token_count += row[_TOKENS]
        # A very large message gets its own range, so that editing an adjacent message does not reindex it.
        is_last = stop in (len(rows), start + MAX_SEGMENT_ENTRIES)
        if is_last or token_count + rows[stop][_TOKENS] > MAX_RANGE_TOKENS:
            yield build_range(rows[start:stop])
            start, token_count = stop, 0
