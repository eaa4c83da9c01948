"""Read and decode message rows: a whole transcript, one message, the pinned messages, or a table scan."""

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import (
    FromClause,
    Select,
    Table,
    TableClause,
    column,
    func,
    literal_column,
    select,
    tuple_,
    union_all,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from threadstore.concurrency import map_in_batches
from threadstore.database.protocol import Database, Reader, Rows, Transaction
from threadstore.database.statements import UNLIMITED, bind_parameter, build_opaque_limit, match_thread
from threadstore.database.tables import branches, messages, superseded
from threadstore.errors import CorruptData, NotFound, build_count_mismatch_error
from threadstore.formats.attachments import is_split_body
from threadstore.invalidation import observe_thread
from threadstore.messages.models import Message, Origin
from threadstore.messages.serialization import Json, decode_json, decode_object
from threadstore.storage.attachments import fetch_with_media, restore_media
from threadstore.storage.headers import (
    ORIGIN_COLUMNS,
    ThreadAddress,
    ThreadHeader,
    ThreadKey,
    read_earliest_revision,
    read_header,
)
from threadstore.storage.sqlite_batches import BatchLoader, should_load_in_batches
from threadstore.validation import validate_identifier

SCAN_BATCH_SIZE = 100

_MESSAGE_COLUMN_NAMES = ("body", "id", "pinned", "fields", "version", "created_at")
_get_body, _get_id, _get_version = itemgetter(0), itemgetter(1), itemgetter(4)


@dataclass(frozen=True, slots=True)
class ThreadSnapshot:
    """Messages and the state of their thread from one consistent read, as `thread.load_snapshot` returns."""

    messages: list[Message]
    revision: int
    """The thread's revision at the time of the read. 0 if the thread does not exist."""
    incarnation: int
    """A random number that changes if the thread is deleted and created again. 0 if it does not exist."""


class PositionedRow(NamedTuple):
    """A row of `SELECT_POSITIONED_ROWS`. It starts with the message columns and ends with the origin."""

    body: str
    id: str
    pinned: bool
    fields: str | None
    version: str
    created_at: int
    position: int
    role: str
    tokens: int
    incarnation: int
    thread_revision: int


def get_message_columns(table: FromClause) -> list[Any]:
    """Return the columns of `table` that `build_messages` expects, in order."""
    return [table.c[name] for name in _MESSAGE_COLUMN_NAMES]


class _PinnedIndexAlias(TableClause):
    """An alias of the messages table that SQLite must read through the index of pinned messages."""

    inherit_cache = True


@compiles(_PinnedIndexAlias)
def _compile_pinned_index_alias(alias: _PinnedIndexAlias, compiler: SQLCompiler, **options: Any) -> str:
    # After an ANALYZE that sampled only short threads, SQLite would otherwise scan the whole thread.
    hint = " INDEXED BY threadstore_messages_pinned" if compiler.dialect.name == "sqlite" else ""
    return f"{compiler.process(messages, asfrom=True)} AS {alias.name}{hint}"


pinned_messages = _PinnedIndexAlias("pin", *(column(source.name, source.type) for source in messages.c))
SELECT_PINNED = (
    select(*get_message_columns(pinned_messages), *ORIGIN_COLUMNS)
    .where(match_thread(pinned_messages), pinned_messages.c.pinned)
    .order_by(pinned_messages.c.position)
)

SELECT_TRANSCRIPT = (
    select(*get_message_columns(messages))
    .where(match_thread(messages))
    .order_by(messages.c.position)
    .limit(UNLIMITED)
)
_EMPTY: Any = literal_column("''")
WAS_IN_TRANSCRIPT = superseded.c.cause.not_in([literal_column("'inactive'"), literal_column("'replaced'")])


def _build_body_query(table: FromClause) -> Any:
    """Return a subquery for the body in `table` that has the id and version of a superseded row."""
    return (
        select(table.c.body)
        .where(match_thread(table), table.c.id == superseded.c.id)
        .where(table.c.version == superseded.c.version, table.c.body != _EMPTY)
        .limit(literal_column("1"))
        .correlate(superseded)
        .scalar_subquery()
    )


RESOLVED_BODY = func.coalesce(
    func.nullif(superseded.c.body, _EMPTY),
    *map(_build_body_query, (messages, branches, superseded.alias("source"))),
    _EMPTY,
).label("body")
"""The body of a superseded row, from another row if it has none. Empty if its branch was pruned."""
_rows_at_revision = union_all(
    select(*get_message_columns(messages), messages.c.position).where(
        match_thread(messages), messages.c.revision <= bind_parameter("revision")
    ),
    select(RESOLVED_BODY, *get_message_columns(superseded)[1:], superseded.c.position).where(
        match_thread(superseded),
        superseded.c.revision <= bind_parameter("revision"),
        superseded.c.superseded_by > bind_parameter("revision"),
        WAS_IN_TRANSCRIPT,
    ),
).subquery()
_SELECT_TRANSCRIPT_AT_REVISION = select(*get_message_columns(_rows_at_revision)).order_by(
    _rows_at_revision.c.position
)

SELECT_POSITIONED_ROWS = select(
    *get_message_columns(messages), messages.c.position, messages.c.role, messages.c.tokens, *ORIGIN_COLUMNS
).where(match_thread(messages))
_SELECT_MESSAGE = SELECT_POSITIONED_ROWS.where(messages.c.id == bind_parameter("id"))
_SELECT_MESSAGE_ID = select(messages.c.id).where(
    match_thread(messages), messages.c.id == bind_parameter("id")
)
_SELECT_INACTIVE_ID = select(branches.c.id).where(
    match_thread(branches), branches.c.id == bind_parameter("id"), branches.c.hidden_by == literal_column("0")
)
_COUNT_LATER_MESSAGES = select(func.count()).select_from(
    select(messages.c.position)
    .where(match_thread(messages), messages.c.position > bind_parameter("position"))
    .order_by(messages.c.position)
    .subquery()
)


def decode_body(text: str, thread_id: str, message_id: str) -> Json:
    """Parse a stored JSON object. Raise `CorruptData`, naming the message, if `text` is not one."""
    try:
        value = decode_json(text) if type(text) is str and not is_split_body(text) else None
    except ValueError, RecursionError:
        value = None
    if type(value) is not dict:
        reason = "one of its attachments is missing" if is_split_body(text) else "it is not a JSON object"
        raise CorruptData(
            f"Message {message_id!r} of thread {thread_id!r} is corrupt: {reason}. Run `threadstore verify`."
        )
    return value


def decode_bodies(texts: Sequence[str], thread_id: str, message_ids: Iterable[str]) -> list[Json]:
    """Parse many stored JSON objects. `message_ids` is consumed only if the fast decoder fails."""
    with suppress(ValueError, TypeError, RecursionError):
        if set(map(type, texts)) == {str}:
            return list(map(decode_object, texts))
    return list(map(decode_body, texts, repeat(thread_id), message_ids))


def build_messages(rows: Rows, thread_id: str, origin: Origin | None) -> list[Message]:
    """Decode rows that have the columns of `get_message_columns`."""
    bodies = decode_bodies(list(map(_get_body, rows)), thread_id, map(_get_id, rows))
    return [
        Message(
            data,
            message_id,
            bool(pinned),
            {} if fields is None else decode_body(fields, thread_id, message_id),
            version,
            created_at,
            origin,
            False,
            None,
            fields,
        )
        for data, (_, message_id, pinned, fields, version, created_at) in zip(bodies, rows, strict=True)
    ]


def build_partial_transcript(rows: Rows, address: ThreadAddress) -> list[Message]:
    """Decode rows that start with the message columns and end with `ORIGIN_COLUMNS`."""
    if not rows:
        return []
    *_, incarnation, revision = rows[0]
    *_, thread_id = address
    origin = Origin(address, incarnation, revision, whole=False)
    column_count = len(_MESSAGE_COLUMN_NAMES)
    return build_messages([row[:column_count] for row in rows], thread_id, origin)


async def load_transcript(database: Database, thread_key: ThreadKey, revision: int | None) -> list[Message]:
    """Return every message of the transcript at `revision`, or at the latest revision if it is None."""
    address = (database.name, thread_key["owner"], thread_key["thread_id"])

    async def read_thread(
        transaction: Transaction, loader: BatchLoader | None
    ) -> tuple[ThreadHeader, Origin, Rows | None]:
        """The rows are None if the messages went to `loader`."""
        header = await read_header(transaction, thread_key)
        origin = Origin(
            address, header.incarnation, header.revision if revision is None else revision, whole=True
        )
        if loader and origin.revision == header.revision and should_load_in_batches(header):
            await loader.read_batches(transaction, thread_key, origin)
            return header, origin, None
        return header, origin, await read_transcript_rows(transaction, thread_key, header, revision)

    loader = BatchLoader() if database.kind == "sqlite" else None
    header, origin, rows = await database.read(lambda transaction: read_thread(transaction, loader))
    observe_thread(address, header.incarnation, header.erased)
    if rows is None:
        if loader and len(loader.messages) == header.message_count:
            return loader.messages
        header, origin, rows = await database.read(lambda transaction: read_thread(transaction, None))
    return await map_in_batches(
        rows or [], lambda batch, _: build_messages(batch, thread_key["thread_id"], origin)
    )


async def read_transcript_rows(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, revision: int | None
) -> Rows:
    """Return the transcript's rows at `revision`. Raise `NotFound` for a future or pruned revision."""
    thread_id = thread_key["thread_id"]
    if revision is None or revision == header.revision:
        rows = await fetch_with_media(transaction, SELECT_TRANSCRIPT, thread_key)
        if len(rows) != header.message_count:
            raise build_count_mismatch_error(thread_id, header.message_count, len(rows))
        return rows
    if revision > header.revision:
        raise NotFound(f"Thread {thread_id!r} has no revision {revision}. Its latest is {header.revision}.")
    if revision < (earliest_revision := await read_earliest_revision(transaction, thread_key)):
        raise NotFound(
            f"Revision {revision} of thread {thread_id!r} was pruned. Its earliest is {earliest_revision}."
        )
    rows = await fetch_with_media(
        transaction, _SELECT_TRANSCRIPT_AT_REVISION, {**thread_key, "revision": revision}
    )
    if "" in map(_get_version, rows):
        raise NotFound(f"Revision {revision} of thread {thread_id!r} had a branch that was pruned.")
    return rows


async def read_message_row(reader: Reader, thread_key: ThreadKey, message_id: str) -> PositionedRow:
    """Return the row of one message of the transcript, or raise `NotFound`."""
    params = {**thread_key, "id": validate_identifier(message_id, "A message id")}
    rows = await reader.fetch_rows(_SELECT_MESSAGE, params)
    if not rows:
        if await reader.run_statement(_SELECT_INACTIVE_ID, params):
            raise NotFound(
                f"Thread {thread_key['thread_id']!r} has no message {message_id!r} in its transcript. "
                "The message is on an inactive branch: call switch_branch(), or get(include_branches=True)."
            )
        raise build_missing_message_error(thread_key, message_id)
    return PositionedRow._make(rows[0])


async def has_message(reader: Reader, thread_key: ThreadKey, message_id: str) -> bool:
    """Return True if the current transcript contains `message_id`."""
    return bool(await reader.run_statement(_SELECT_MESSAGE_ID, {**thread_key, "id": message_id}))


async def read_message_index(
    reader: Reader, thread_key: ThreadKey, header: ThreadHeader, position: int
) -> int:
    """Return the index of the message at `position`. It counts from the end, where most changes occur."""
    [(later_count,)] = await reader.run_statement(_COUNT_LATER_MESSAGES, {**thread_key, "position": position})
    return header.message_count - 1 - int(later_count)


def build_missing_message_error(thread_key: ThreadKey, message_id: str) -> NotFound:
    return NotFound(f"Thread {thread_key['thread_id']!r} has no message {message_id!r}.")


@cache
def _build_scan_statements(table: Table) -> tuple[Select[Any], Select[Any]]:
    """Return the keyset queries for the first batch and for each later batch of one thread's rows."""
    sort_columns = list(table.primary_key)[2:]
    select_first = (
        select(*table.c[2:])
        .where(match_thread(table))
        .order_by(*sort_columns)
        .limit(build_opaque_limit("limit"))
    )
    last_key = tuple_(*(bind_parameter(sort_column.name, sort_column.type) for sort_column in sort_columns))
    return select_first, select_first.where(tuple_(*sort_columns) > last_key)


async def scan_row_batches(
    transaction: Transaction, table: Table, thread_key: ThreadKey
) -> AsyncIterator[Rows]:
    """Yield a thread's rows of `table` in primary key order, without the `owner` and `thread_id` columns.

    Bodies include their media.
    """
    statement, select_next = _build_scan_statements(table)
    column_names = table.c.keys()[2:]
    last_row: dict[str, Any] = {}
    while rows := await transaction.fetch_rows(
        statement, {**thread_key, **last_row, "limit": SCAN_BATCH_SIZE}
    ):
        yield (
            await restore_media(transaction, thread_key, rows, column_names.index("body"))
            if "body" in column_names
            else rows
        )
        if len(rows) < SCAN_BATCH_SIZE:
            return
        statement, last_row = select_next, dict(zip(column_names, rows[-1], strict=True))


async def scan_rows(
    transaction: Transaction, table: Table, thread_key: ThreadKey
) -> AsyncIterator[dict[str, Any]]:
    """Yield a thread's rows of `table` in primary key order, each as a dict of all columns."""
    column_names = table.c.keys()[2:]
    async for rows in scan_row_batches(transaction, table, thread_key):
        for row in rows:
            yield dict(zip(column_names, row, strict=True), **thread_key)
