"""Thread titles and fields, the listing of an owner's threads by activity, and an owner's statistics."""

from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Select,
    Text,
    and_,
    false,
    func,
    literal_column,
    select,
    tuple_,
    union,
    update,
)

from threadstore.database.protocol import Reader, Transaction
from threadstore.database.statements import InList, bind_parameter, build_opaque_limit, match_thread
from threadstore.database.tables import (
    LISTED,
    LISTED_BY_CREATION,
    branches,
    drafts,
    messages,
    metadata,
    superseded,
    threads,
)
from threadstore.errors import CorruptData, InvalidArgument, build_corruption_error
from threadstore.formats.attachments import get_reference_body
from threadstore.formats.text import passages
from threadstore.messages.serialization import Json, compute_version
from threadstore.storage.changes.log import record_change
from threadstore.storage.headers import ThreadKey, lock_header
from threadstore.storage.metadata import decode_or_none
from threadstore.storage.pagination import Cursor, Page, parse_cursor
from threadstore.storage.paths import IS_INACTIVE_LEAF, IS_VISIBLE
from threadstore.storage.search.index_state import mark_title_changed
from threadstore.timestamps import to_datetime
from threadstore.validation import MAX_INT64, validate_limit, validate_period

MAX_TITLE_LENGTH = 10_000
_MAX_PREVIEW_LENGTH = 200
_FILTER_BATCH_SIZE = 500


@dataclass(frozen=True, slots=True)
class ThreadInfo:
    """A thread's title, fields and totals, as `thread.info` and `store.threads` return them."""

    id: str
    title: str | None
    fields: Json
    """Your own JSON about the thread."""
    message_count: int
    tokens: int
    """The estimated token count of the whole transcript."""
    revision: int
    created_at: datetime
    updated_at: datetime
    """When the transcript last changed."""
    forked_from: str | None = None
    """The id of the nearest ancestor that still exists, if the thread is a fork."""
    preview: str | None = None
    """The start of the last message's text, from `threads(include_preview=True)`. None without messages."""


@dataclass(frozen=True, slots=True)
class Stats:
    """The totals of one owner, as `store.stats` returns them."""

    threads: int
    messages: int
    tokens: int
    superseded: int
    """The number of message bodies kept for earlier revisions."""
    drafts: int
    branches: int = 0
    """The number of inactive branches, each of which is the path to an inactive message without children."""
    inactive_messages: int = 0


class _InfoRow(NamedTuple):
    """The columns that a `ThreadInfo` is decoded from. The field names are column names."""

    thread_id: str
    title: str | None
    fields: str | None
    message_count: int
    tokens: int
    revision: int
    created_at: int
    updated_at: int
    forked_from: str | None


_SELECT_ALL_INFO = select(*(threads.c[name] for name in _InfoRow._fields))
_SELECT_INFO = _SELECT_ALL_INFO.where(match_thread(threads))
SELECT_TITLE_AND_FIELDS = select(threads.c.title, threads.c.fields).where(match_thread(threads))
_UPDATE_COLUMN = {
    name: update(threads).where(match_thread(threads)).values({name: bind_parameter("value")})
    for name in ("title", "fields")
}

_SORT_COLUMN_NAMES = ("updated_at", "created_at")
_LAST_BODY = (
    select(messages.c.body)
    .where(messages.c.owner == threads.c.owner, messages.c.thread_id == threads.c.thread_id)
    .order_by(messages.c.position.desc())
    .limit(literal_column("1"))
    .scalar_subquery()
)
_SELECT_LAST_BODIES = select(threads.c.thread_id, _LAST_BODY).where(
    threads.c.owner == bind_parameter("owner"), InList(threads.c.thread_id, bind_parameter("ids"))
)


@cache
def _build_page_query(order_by: str, oldest_first: bool, include_preview: bool) -> Select[Any]:
    """Return the query for the threads after a sort key. A row is an `_InfoRow`, then the preview's body."""
    sort_columns = (threads.c[order_by], threads.c.thread_id)
    sort_key = tuple_(*sort_columns)
    start_key = tuple_(bind_parameter("sort_key", BigInteger), bind_parameter("id", Text))
    bounds: list[Any] = [
        threads.c.updated_at >= bind_parameter("since"),
        threads.c.updated_at < bind_parameter("until"),
    ]
    if order_by == "updated_at":
        # `start_key` includes this bound. With both, SQLite may seek to the start of the period instead.
        del bounds[0 if oldest_first else 1]
        bounds.append(LISTED)
    else:
        # Without statistics, PostgreSQL expects few rows in a range, and sorts them all.
        bounds = [func.coalesce(and_(*bounds), false()), LISTED_BY_CREATION]
    return (
        _SELECT_ALL_INFO.add_columns(*[_LAST_BODY] * include_preview)
        .where(threads.c.owner == bind_parameter("owner"), *bounds)
        .where(sort_key > start_key if oldest_first else sort_key < start_key)
        .order_by(*(column if oldest_first else column.desc() for column in sort_columns))
        .limit(build_opaque_limit("limit"))
    )


_SELECT_OWNERS = union(select(threads.c.owner), select(metadata.c.owner)).order_by("owner")


def _build_count_query(table: Any, *conditions: Any) -> Any:
    return select(func.count()).where(table.c.owner == bind_parameter("owner"), *conditions).scalar_subquery()


_SELECT_STATS = select(
    func.count(),
    func.sum(threads.c.message_count),
    func.sum(threads.c.tokens),
    _build_count_query(superseded, superseded.c.body != literal_column("''")),
    _build_count_query(drafts),
    _build_count_query(branches, IS_INACTIVE_LEAF),
    _build_count_query(branches, IS_VISIBLE),
).where(threads.c.owner == bind_parameter("owner"))


def validate_title(title: str) -> str:
    """Return `title` if both databases can store it. Errors omit its text, which may quote a message."""
    if not isinstance(title, str):
        raise InvalidArgument(f"title must be a string, not {type(title).__name__}.")
    if len(title) > MAX_TITLE_LENGTH:
        raise InvalidArgument(f"title must have at most {MAX_TITLE_LENGTH:,} characters, not {len(title):,}.")
    for index, character in enumerate(title):
        if character == "\0" or "\ud800" <= character <= "\udfff":
            raise InvalidArgument(
                f"title must not contain a NUL character or a lone surrogate, but has {character!r} "
                f"at index {index}."
            )
    return title


def decode_thread_fields(thread_id: str, text: str | None) -> Json:
    fields = {} if text is None else decode_or_none(text)
    if not isinstance(fields, dict):
        raise CorruptData(
            f"The fields of thread {thread_id!r} are corrupt: they are not a JSON object. "
            "Replace them with update(fields=...)."
        )
    return fields


def _build_preview(body: Any) -> str | None:
    """Return the start of a stored message's text on one line. A corrupt message must not fail a listing."""
    if not isinstance(data := decode_or_none(get_reference_body(body)), dict):
        return None
    texts = [
        passage.text if passage.kind in ("text", "result") else f"[{passage.name or passage.text}]"
        for passage in passages(data)
    ]
    words = " ".join(texts).split(maxsplit=_MAX_PREVIEW_LENGTH)[:_MAX_PREVIEW_LENGTH]
    return " ".join(words)[:_MAX_PREVIEW_LENGTH]


def _decode_info(row: Any) -> ThreadInfo:
    thread_id, title, fields, message_count, tokens, revision, created_at, updated_at, forked_from, *body = (
        row
    )
    if isinstance(title, bytes):
        raise build_corruption_error(thread_id, "its title is not text")
    return ThreadInfo(
        thread_id,
        title,
        decode_thread_fields(thread_id, fields),
        message_count,
        tokens,
        revision,
        to_datetime(created_at),
        to_datetime(updated_at),
        forked_from,
        _build_preview(*body) if body else None,
    )


async def read_info(reader: Reader, thread_key: ThreadKey) -> ThreadInfo | None:
    rows = await reader.fetch_rows(_SELECT_INFO, thread_key)
    return _decode_info(rows[0]) if rows else None


async def update_info(
    transaction: Transaction, thread_key: ThreadKey, column_values: dict[str, str | None]
) -> ThreadInfo:
    """Set the `title` or `fields` column of a thread, creating the thread if it does not exist."""
    await lock_header(transaction, thread_key, create=True)
    for name, value in column_values.items():
        await transaction.run_statement(_UPDATE_COLUMN[name], {**thread_key, "value": value})
    if "title" in column_values:
        await mark_title_changed(transaction, thread_key)
    await record_change(transaction, thread_key, "info")
    [row] = await transaction.fetch_rows(_SELECT_INFO, thread_key)
    return _decode_info(row)


async def read_owners(reader: Reader) -> list[str]:
    """Return the sorted names of the owners that have a thread or a metadata entry."""
    return [owner for (owner,) in await reader.run_statement(_SELECT_OWNERS, {})]


async def read_stats(reader: Reader, owner: str) -> Stats:
    [totals] = await reader.run_statement(_SELECT_STATS, {"owner": owner})
    return Stats(*(int(total or 0) for total in totals))


class ThreadQuery:
    """The validated arguments of `store.threads`."""

    def __init__(
        self,
        *,
        limit: int,
        cursor: str | None,
        title: str | None,
        id_contains: str | None,
        fields: Json | None,
        since: datetime | None,
        until: datetime | None,
        oldest_first: bool,
        order_by: str,
        include_preview: bool,
    ) -> None:
        if order_by not in _SORT_COLUMN_NAMES:
            raise InvalidArgument(f"order_by must be 'updated_at' or 'created_at', not {order_by!r:.80}.")
        self._period = validate_period(since, until)
        if not isinstance(fields, dict | None):
            raise InvalidArgument(f"fields must be a dict, not {type(fields).__name__}.")
        compute_version(fields, "The filter on fields")  # Rejects a value that is not JSON.
        self._limit = validate_limit(limit, "limit")
        self._title = "" if title is None else validate_title(title).casefold()
        self._fields = fields or {}
        if not isinstance(id_contains, str | None):
            raise InvalidArgument(f"id_contains must be a string, not {type(id_contains).__name__}.")
        self._id_substring = (id_contains or "").casefold()
        self.has_filters = bool(self._title or self._id_substring or self._fields)
        # A filter may scan every thread, so only its matches have their last message read.
        self._defers_previews = bool(include_preview) and self.has_filters
        self._statement = _build_page_query(
            order_by, bool(oldest_first), bool(include_preview) and not self.has_filters
        )
        self._sort_index = _InfoRow._fields.index(order_by)
        self._direction = "newer" if oldest_first else "older"
        self._start_key = (self._period["since" if oldest_first else "until"], "")
        if order_by == "created_at":
            self._direction += "_created"
            self._start_key = (-MAX_INT64 if oldest_first else MAX_INT64, "")
        if cursor is not None:
            _, sort_key, thread_id = parse_cursor(cursor, self._direction)
            self._start_key = (max if oldest_first else min)(self._start_key, (sort_key, thread_id))

    async def read_page(self, reader: Reader, owner: str) -> Page[ThreadInfo]:
        batch_size = max(self._limit + 1, _FILTER_BATCH_SIZE if self.has_filters else 0)
        matching_rows: list[Any] = []
        sort_key, thread_id = self._start_key
        while True:
            params = {"owner": owner, "sort_key": sort_key, "id": thread_id, "limit": batch_size}
            rows = await reader.fetch_rows(self._statement, params | self._period)
            matching_rows += filter(self._matches_filters, rows)
            if len(matching_rows) > self._limit:
                last_row = matching_rows[self._limit - 1]
                cursor = Cursor(self._direction, last_row[self._sort_index], last_row[0])
                return Page(
                    await self._decode_rows(reader, owner, matching_rows[: self._limit]), cursor.encode()
                )
            if len(rows) < batch_size:
                return Page(await self._decode_rows(reader, owner, matching_rows))
            sort_key, thread_id = rows[-1][self._sort_index], rows[-1][0]

    async def _decode_rows(self, reader: Reader, owner: str, rows: list[Any]) -> list[ThreadInfo]:
        if self._defers_previews and rows:
            params = {"owner": owner, "ids": [row[0] for row in rows]}
            bodies = {row[0]: row[1] for row in await reader.fetch_rows(_SELECT_LAST_BODIES, params)}
            rows = [(*row, bodies.get(row[0])) for row in rows]
        return list(map(_decode_info, rows))

    def _matches_filters(self, row: Any) -> bool:
        # This is not done in SQL, because the two databases fold case and compare JSON differently.
        thread_id, title, fields_json = row[:3]
        if isinstance(title, bytes):
            return True  # `_decode_info` reports the corruption.
        if self._title not in (title or "").casefold() or self._id_substring not in thread_id.casefold():
            return False
        fields = decode_thread_fields(thread_id, fields_json) if self._fields else {}
        return all(
            name in fields
            and fields[name] == value
            and (fields[name] is True) == (value is True)
            and (fields[name] is False) == (value is False)
            for name, value in self._fields.items()
        )
