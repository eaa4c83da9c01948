"""A read transaction that serves the per-thread queries of many short threads from shared range scans.

A check that is written for one thread can therefore run on consecutive threads with few statements.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import (
    ClauseElement,
    LargeBinary,
    Select,
    Table,
    Text,
    case,
    func,
    literal_column,
    select,
    tuple_,
)

from threadstore.database.protocol import Rows, Transaction
from threadstore.database.statements import Params, bind_parameter, build_opaque_limit, match_thread
from threadstore.storage.headers import ThreadKey

PREFETCH_ROW_COUNT = 500
MAX_PREFETCHED_ROW_LENGTH = 20_000
"""In characters or bytes. With `PREFETCH_ROW_COUNT`, this limits the memory that prefetched rows use."""

type _KeyPair = tuple[str, str]

_get_key_pair = itemgetter("owner", "thread_id")


class _Projection(NamedTuple):
    """A query for some columns of all of a thread's rows."""

    table: Table
    get_columns: Callable[[Sequence[Any]], Sequence[Any]]
    has_limit: bool


class _PrefetchedRange(NamedTuple):
    """The rows of one table from the key `start` to the key `end`, which is exclusive, or None at the end."""

    start: _KeyPair
    end: _KeyPair | None
    rows_by_key: dict[_KeyPair, Rows | None]
    """None for a thread that has too many rows, or too large a row."""


@cache
def _parse_projection(statement: ClauseElement) -> _Projection | None:
    """Return the projection that `statement` is equivalent to, or None if it is any other statement."""
    if not isinstance(statement, Select):
        return None
    table, *_ = *statement.get_final_froms(), None
    if not isinstance(table, Table) or "thread_id" not in table.c:
        return None
    columns = list(statement.selected_columns)
    # Given one index, `itemgetter` would not return a row.
    if len(columns) < 2 or not all(map(table.c.contains_column, columns)):
        return None
    query = select(*columns).where(match_thread(table))
    has_limit = len(table.primary_key) > 2
    if has_limit:
        query = query.order_by(*list(table.primary_key)[2:]).limit(build_opaque_limit("limit"))
    if not statement.compare(query):
        return None
    column_indexes = [table.c.keys().index(column.key) for column in columns]
    return _Projection(table, itemgetter(*column_indexes), has_limit)


@cache
def _build_range_query(table: Table) -> Select[Any]:
    """Return a query for the rows in a range of threads. The last column is true if values were omitted."""
    unbounded_names = [
        column.key
        for column in table.c
        if isinstance(column.type, Text | LargeBinary) and not column.primary_key
    ]
    zero: Any = literal_column("0")
    row_length = sum((func.coalesce(func.length(table.c[name]), zero) for name in unbounded_names), zero)
    is_small = row_length <= literal_column(str(MAX_PREFETCHED_ROW_LENGTH))
    columns = [case((is_small, column)) if column.key in unbounded_names else column for column in table.c]
    key = tuple_(table.c.owner, table.c.thread_id)
    return (
        select(*columns, ~is_small)
        .where(key >= tuple_(bind_parameter("owner", Text), bind_parameter("thread_id", Text)))
        .where(key <= tuple_(bind_parameter("last_owner", Text), bind_parameter("last_thread_id", Text)))
        .order_by(*table.primary_key)
        .limit(build_opaque_limit("limit"))
    )


class PrefetchingTransaction:
    """Wraps a read transaction. Statements that it cannot serve from prefetched rows run unchanged.

    Args:
        transaction: The read transaction.
        last_key: The last thread to prefetch. Threads should be read in key order.
    """

    def __init__(self, transaction: Transaction, last_key: ThreadKey) -> None:
        self._transaction = transaction
        self._last_key = _get_key_pair(last_key)
        self._ranges: dict[Table, _PrefetchedRange] = {}

    async def run_statement(self, statement: ClauseElement, params: Params) -> Rows:
        rows = await self._read_prefetched_rows(statement, params)
        # Bytes may be text that is not valid UTF-8, for which this method must raise.
        if rows is None or bytes in map(type, chain.from_iterable(rows)):
            return await self._transaction.run_statement(statement, params)
        return rows

    async def fetch_rows(self, statement: ClauseElement, params: Params) -> Rows:
        rows = await self._read_prefetched_rows(statement, params)
        return await self._transaction.fetch_rows(statement, params) if rows is None else rows

    async def insert(self, table: Table, rows: Sequence[tuple[Any, ...]]) -> None:
        raise TypeError(f"A read transaction cannot insert into {table.name}.")

    async def _read_prefetched_rows(self, statement: ClauseElement, params: Params) -> Rows | None:
        if (projection := _parse_projection(statement)) is None:
            return None
        table, get_columns, has_limit = projection
        key = _get_key_pair(params)
        if key > self._last_key:
            return None
        prefetched = self._ranges.get(table)
        if (
            prefetched is None
            or key < prefetched.start
            or (prefetched.end is not None and key >= prefetched.end and key != prefetched.start)
        ):
            prefetched = self._ranges[table] = await self._prefetch_range(table, key)
        if (rows := prefetched.rows_by_key.get(key, ())) is None:
            return None
        return list(map(get_columns, rows[: params["limit"]] if has_limit else rows))

    async def _prefetch_range(self, table: Table, start: _KeyPair) -> _PrefetchedRange:
        params = dict(
            zip(("owner", "thread_id", "last_owner", "last_thread_id"), start + self._last_key, strict=True),
            limit=PREFETCH_ROW_COUNT,
        )
        rows = await self._transaction.fetch_rows(_build_range_query(table), params)
        rows_by_key: dict[_KeyPair, Rows | None] = {}
        for key, group in groupby(rows, itemgetter(0, 1)):
            thread_rows = list(group)
            rows_by_key[key] = None if any(map(itemgetter(-1), thread_rows)) else thread_rows
        if len(rows) < PREFETCH_ROW_COUNT:
            return _PrefetchedRange(start, None, rows_by_key)
        end = rows[-1][0], rows[-1][1]
        rows_by_key[end] = None  # The limit may have cut off some of its rows.
        return _PrefetchedRange(start, end, rows_by_key)
