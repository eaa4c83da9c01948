"""Store the token usage of model calls, one row per call, and sum it by group."""

import reprlib
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cache
from typing import Any, Literal, NamedTuple, get_args

from sqlalchemy import BigInteger, ClauseElement, ColumnElement, delete, func, literal_column, select, tuple_
from sqlalchemy.dialects.postgresql import insert

from threadstore.database.protocol import Database, Reader, Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import threads
from threadstore.database.tables.usage import usage_table
from threadstore.errors import InvalidArgument
from threadstore.formats.tokens import estimate_tokens
from threadstore.messages.serialization import Json
from threadstore.storage.deletion import lock_deletion_marker
from threadstore.storage.headers import ThreadKey
from threadstore.streams.usage import Usage, parse_usage
from threadstore.timestamps import get_current_microseconds
from threadstore.validation import validate_identifier, validate_integer

type UsageGroup = Literal["owner", "thread", "model", "day", "purpose"]

USAGE_GROUPS: tuple[UsageGroup, ...] = get_args(UsageGroup.__value__)
_REPORTED_COLUMNS = ("input_tokens", "cached_input_tokens", "output_tokens")
COUNT_COLUMNS = (*_REPORTED_COLUMNS, "estimated_input_tokens", "estimated_output_tokens")
MAX_CALL_TOKENS = 2**32
"""Far above any real call, and low enough that a sum cannot overflow 64 bits."""

NO_USAGE = Usage(input_tokens=0, output_tokens=0)

_DAY_MICROSECONDS = timedelta(days=1) // timedelta(microseconds=1)
_EPOCH_DAY = date(1970, 1, 1)
_DELETE_BATCH_SIZE = 5000


class UsageRecord(NamedTuple):
    """A row of the usage table, without its thread key."""

    id: str
    created_at: int
    model: str | None
    purpose: str
    input_tokens: int
    cached_input_tokens: int
    output_tokens: int
    estimated_input_tokens: int = 0
    estimated_output_tokens: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class UsageTotal:
    """The summed usage of one group of model calls. A field that is not in `group_by` is None."""

    owner: str | None = None
    thread: str | None = None
    """The thread's id. None also for the calls that belong to no thread."""
    model: str | None = None
    """None also for the calls whose model is unknown."""
    day: date | None = None
    """The day in UTC."""
    purpose: str | None = None
    """`reply`, `summary`, `title`, or another name that was passed to `record_usage`."""
    input_tokens: int
    """The input, including cached tokens."""
    cached_input_tokens: int
    """The part of `input_tokens` that was read from the prompt cache."""
    output_tokens: int
    """The output, including reasoning."""
    estimated_input_tokens: int = 0
    """An estimate of further input, of streams that ended without reporting their usage."""
    estimated_output_tokens: int = 0
    """An estimate of further output, of streams that ended without reporting all of it."""
    call_count: int


_insert = insert(usage_table).values({column: bind_parameter(column.name) for column in usage_table.c})
_INSERT_RECORD = _insert.on_conflict_do_nothing()
_UPSERT_RECORD = _insert.on_conflict_do_update(
    index_elements=usage_table.primary_key,
    set_={name: _insert.excluded[name] for name in ("model", *COUNT_COLUMNS)},
)
# The lock makes a concurrent `delete_all` wait, so that it sees the row that this transaction inserts.
_LOCK_THREAD = (
    select(threads.c.incarnation).where(match_thread(threads)).with_for_update(read=True, key_share=True)
)
_IS_OWNED = usage_table.c.owner == bind_parameter("owner")
_DELETE_OWNER_BATCH: ClauseElement = (
    delete(usage_table)
    .where(
        tuple_(*usage_table.primary_key).in_(
            select(*usage_table.primary_key)
            .where(_IS_OWNED)
            .limit(literal_column(str(_DELETE_BATCH_SIZE)))
            .correlate(None)
        )
    )
    .returning(literal_column("1"))
)
_GROUP_COLUMNS: dict[UsageGroup, ColumnElement[Any]] = {
    "owner": usage_table.c.owner,
    "thread": usage_table.c.thread_id,
    "model": usage_table.c.model,
    "day": usage_table.c.created_at // literal_column(str(_DAY_MICROSECONDS), BigInteger),
    "purpose": usage_table.c.purpose,
}


def create_usage_record(usage: Any, model: str | None = None, purpose: str = "reply") -> UsageRecord:
    """Return the row for one call. `usage` is a `Usage`, or a provider's response or usage object.

    Raises:
        InvalidArgument: `usage` has no valid token counts, or `model` or `purpose` is not an identifier.
    """
    counts, reported_model = parse_usage(usage)
    if counts is None:
        raise InvalidArgument(
            "usage must be a Usage, or a provider's response or usage object that has token counts, "
            f"but this {type(usage).__name__} has none."
        )
    model = reported_model if model is None else model
    return UsageRecord(
        uuid.uuid7().hex,
        get_current_microseconds(),
        None if model is None else validate_identifier(model, "model"),
        validate_identifier(purpose, "purpose"),
        *(
            validate_integer(getattr(counts, name), name, maximum=MAX_CALL_TOKENS)
            for name in _REPORTED_COLUMNS
        ),
    )


def add_output_estimate(record: UsageRecord, messages: Iterable[Json]) -> UsageRecord:
    """Return `record` with an estimate of the tokens of `messages` that its `output_tokens` lacks."""
    output_tokens = sum(map(estimate_tokens, messages))
    return record._replace(estimated_output_tokens=max(0, output_tokens - record.output_tokens))


async def insert_usage(transaction: Transaction, thread_key: ThreadKey, record: UsageRecord) -> None:
    """Insert `record`. Inserting the same record again does nothing."""
    await transaction.run_statement(_INSERT_RECORD, {**thread_key, **record._asdict()})


async def upsert_usage(transaction: Transaction, thread_key: ThreadKey, record: UsageRecord) -> None:
    """Insert `record`, or replace the counts that were estimated when its run was abandoned."""
    await transaction.run_statement(_UPSERT_RECORD, {**thread_key, **record._asdict()})


async def upsert_usage_unless_owner_deleted(
    transaction: Transaction, thread_key: ThreadKey, record: UsageRecord
) -> None:
    """Store the record of a call that was in flight. Only `delete_all` leaves neither thread nor marker."""
    has_thread = bool(await transaction.run_statement(_LOCK_THREAD, thread_key))
    if has_thread or await lock_deletion_marker(transaction, thread_key):
        await upsert_usage(transaction, thread_key, record)


async def delete_owner_usage(database: Database, owner: str) -> None:
    """Delete every usage row of `owner`, in short transactions."""

    async def delete_batch(transaction: Transaction) -> int:
        return len(await transaction.run_statement(_DELETE_OWNER_BATCH, {"owner": owner}))

    while await database.write(delete_batch):
        pass


def validate_groups(group_by: object) -> tuple[UsageGroup, ...]:
    """Return the distinct names in `group_by`, which is one name or an iterable of them."""
    names: list[Any] = [group_by]
    if isinstance(group_by, Iterable) and not isinstance(group_by, str):
        names = list(group_by)
    for name in names:
        if name not in USAGE_GROUPS:
            raise InvalidArgument(
                f"group_by may contain {', '.join(USAGE_GROUPS)}, but contains {reprlib.repr(name)}."
            )
    return tuple(dict.fromkeys(names))


@cache
def _build_totals_query(groups: frozenset[UsageGroup], has_owner: bool, has_thread: bool) -> ClauseElement:
    columns = [column for name, column in _GROUP_COLUMNS.items() if name in groups]
    query = (
        select(func.count(), *(func.sum(usage_table.c[name]) for name in COUNT_COLUMNS), *columns)
        .where(
            usage_table.c.created_at >= bind_parameter("since"),
            usage_table.c.created_at < bind_parameter("until"),
        )
        .group_by(*columns)
    )
    if has_thread:
        query = query.where(usage_table.c.thread_id == bind_parameter("thread_id"))
    return query.where(_IS_OWNED) if has_owner else query


async def read_usage_totals(
    reader: Reader,
    owner: str | None,
    thread_id: str | None,
    groups: tuple[UsageGroup, ...],
    period: dict[str, int],
) -> list[UsageTotal]:
    """Return one total per group, sorted by `groups`. An `owner` or `thread_id` of None selects all."""
    query = _build_totals_query(frozenset(groups), owner is not None, thread_id is not None)
    group_names = [name for name in _GROUP_COLUMNS if name in groups]
    totals = []
    rows = await reader.run_statement(query, {"owner": owner, "thread_id": thread_id, **period})
    for call_count, *values in rows:
        total: dict[str, Any] = dict(zip((*COUNT_COLUMNS, *group_names), values, strict=True))
        total |= {name: int(total[name] or 0) for name in COUNT_COLUMNS}
        if "day" in total:
            total["day"] = _EPOCH_DAY + timedelta(days=int(total["day"]))
        total["thread"] = total.get("thread") or None
        totals.append(UsageTotal(**total, call_count=call_count))
    # The databases differ in collation, and in where they sort NULL.
    return sorted(totals, key=lambda total: [getattr(total, name) or "" for name in groups])
