"""The rows of runs, and the statements that read them."""

from typing import Any, Literal, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Select, Text, literal_column, select, union_all

from threadstore.database.expressions import DatabaseTime
from threadstore.database.protocol import Reader, Transaction
from threadstore.database.statements import bind_parameter, build_opaque_limit, match_thread
from threadstore.database.tables.runs import runs
from threadstore.storage.headers import ThreadKey
from threadstore.validation import MAX_INT64

type RunStatus = Literal["queued", "running", "completed", "failed", "cancelled", "abandoned"]

ACTIVE_STATUSES = ("queued", "running")


class RunRow(NamedTuple):
    """A run, without its partial reply. The field names are column names, except the last."""

    id: str
    number: int
    token: str
    idempotency_key: str | None
    status: RunStatus
    parent_id: str
    input_ids: str
    leaf_id: str
    created_at: int
    finished_at: int | None = None
    cancel_requested: bool = False
    erased: bool = False
    commit_number: int = 0
    event_count: int = 0
    error_type: str | None = None
    error_message: str | None = None
    fields: str | None = None
    is_expired: bool | None = None
    """True if the run is active and its lease has expired, so that any writer may abandon it."""

    @property
    def is_active(self) -> bool:
        return self.status in ACTIVE_STATUSES


STORED_FIELDS = RunRow._fields[:-1]
IS_ACTIVE = runs.c.lease_expires_at.is_not(None)
IS_EXPIRED = runs.c.lease_expires_at < DatabaseTime()
HAS_TOKEN = runs.c.token == bind_parameter("token")
LEASE_EXPIRY_TIME = DatabaseTime() + bind_parameter("lease_microseconds", BigInteger)


def _build_query(*conditions: ColumnElement[bool]) -> Select[Any]:
    return select(*(runs.c[name] for name in STORED_FIELDS), IS_EXPIRED.label("is_expired")).where(
        *conditions
    )


_SELECT_BY_TOKEN = _build_query(HAS_TOKEN)
_LOCK_BY_TOKEN = _SELECT_BY_TOKEN.with_for_update()
_SELECT_BY_COLUMN = {
    name: _build_query(match_thread(runs), runs.c[name] == bind_parameter(name, Text))
    for name in ("id", "idempotency_key")
}
# The status is redundant, but makes the index of active runs the best one even without statistics.
_SELECT_ACTIVE = _build_query(
    match_thread(runs), IS_ACTIVE, runs.c.status.in_([literal_column(repr(name)) for name in ACTIVE_STATUSES])
)
_SELECT_PAGE = (
    _build_query(match_thread(runs), runs.c.number < bind_parameter("number"))
    .order_by(runs.c.number.desc())
    .limit(build_opaque_limit("limit"))
)
_SELECT_RELATED = union_all(*_SELECT_BY_COLUMN.values(), _SELECT_ACTIVE, select(_SELECT_PAGE.subquery()))


async def _read_rows(reader: Reader, statement: Any, params: Any) -> list[RunRow]:
    return list(map(RunRow._make, await reader.run_statement(statement, params)))


async def read_run(reader: Reader, token: str) -> RunRow | None:
    return next(iter(await _read_rows(reader, _SELECT_BY_TOKEN, {"token": token})), None)


async def lock_run(transaction: Transaction, token: str) -> RunRow | None:
    """Lock a run's row, which excludes a flush of its events. The thread must be locked first."""
    return next(iter(await _read_rows(transaction, _LOCK_BY_TOKEN, {"token": token})), None)


async def find_run(reader: Reader, thread_key: ThreadKey, column_name: str, value: str) -> RunRow | None:
    """Return the run whose `id` or `idempotency_key` is `value`."""
    params = {**thread_key, column_name: value}
    return next(iter(await _read_rows(reader, _SELECT_BY_COLUMN[column_name], params)), None)


async def read_related_runs(
    reader: Reader, thread_key: ThreadKey, run_id: str, idempotency_key: str | None
) -> list[RunRow]:
    """Return the active runs, the newest run, and those with `run_id` or `idempotency_key`, oldest first."""
    params = {**thread_key, "id": run_id, "idempotency_key": idempotency_key, "number": MAX_INT64, "limit": 1}
    return sorted(set(await _read_rows(reader, _SELECT_RELATED, params)), key=lambda row: row.number)


async def read_runs_before(
    reader: Reader, thread_key: ThreadKey, number: int, limit: int, *, active_only: bool
) -> list[RunRow]:
    """Return up to `limit` runs whose number is below `number`, newest first."""
    if not active_only:
        return await _read_rows(reader, _SELECT_PAGE, {**thread_key, "number": number, "limit": limit})
    rows = [row for row in await _read_rows(reader, _SELECT_ACTIVE, thread_key) if row.number < number]
    return sorted(rows, key=lambda row: -row.number)[:limit]
