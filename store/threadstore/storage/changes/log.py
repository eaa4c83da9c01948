"""Record changes, and read those that committed between two snapshots.

Timestamps and sequences commit out of order, so each change has a `ChangeStamp`, and a reader remembers
which stamps its previous snapshot could not see.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Text,
    and_,
    delete,
    exists,
    func,
    literal_column,
    select,
    union_all,
)
from sqlalchemy.dialects.postgresql import insert

from threadstore.database.expressions import ChangeSnapshot, ChangeStamp, DatabaseTime, NextChangeStamp
from threadstore.database.protocol import Reader, Rows, Transaction
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.database.tables import threads
from threadstore.database.tables.runs import changes, runs
from threadstore.storage.headers import ThreadKey
from threadstore.validation import MAX_INT64

type ChangeKind = Literal["write", "run", "info", "delete"]
type WatchScope = tuple[str | None, str | None]
"""An owner and a thread id. None matches any."""

RETENTION_SECONDS = 120
"""The lifetime of the record of a deletion, and of the record that a process is watching."""
_EXPIRED_BATCH_SIZE = 100
_EXPIRED_RUN_ROW = -1
_SNAPSHOT_ROW = -2


@dataclass(frozen=True, slots=True)
class Change:
    """A notification that a thread changed. Read the thread to get its content."""

    owner: str
    thread: str
    """The thread's id."""
    revision: int
    """The thread's revision when the change was noticed, or 0 for a deletion."""
    kind: ChangeKind
    """`write` (messages), `run` (a run's status), `info` (title or fields) or `delete`."""
    cursor: int = 0
    """As `after` of `store.watch_changes`, it yields every later change, and possibly this one again."""


class Snapshot(NamedTuple):
    """The stamps that a read could not see: `next_stamp` and above, and `pending_stamps`."""

    next_stamp: int
    pending_stamps: list[int]

    @property
    def cursor(self) -> int:
        return min([self.next_stamp, *self.pending_stamps])


class ChangeBatch(NamedTuple):
    snapshot: Snapshot
    changes: list[Change]
    expired_runs: list[tuple[ThreadKey, str]]
    """The thread and token of each active run whose lease has expired."""


def _build_constant(value: object) -> ColumnElement[Any]:
    return literal_column(repr(value))


_EXPIRY_TIME = DatabaseTime() + _build_constant(RETENTION_SECONDS * 10**6)
_KEY_PARAMETERS = {name: bind_parameter(name, Text) for name in ("owner", "thread_id")}
_WATCH_KEY = {
    "owner": _build_constant(""),
    "thread_id": _build_constant(""),
    "kind": _build_constant("watch"),
}


def _build_upsert(statement: Any) -> Any:
    return statement.on_conflict_do_update(
        index_elements=changes.primary_key,
        set_={name: statement.excluded[name] for name in ("change_stamp", "expires_at")},
    )


_UPSERT_CHANGE = _build_upsert(
    insert(changes).values(**_KEY_PARAMETERS, kind=bind_parameter("kind"), change_stamp=ChangeStamp())
)
_UPSERT_WATCH = _build_upsert(insert(changes).values(**_WATCH_KEY, expires_at=_EXPIRY_TIME))
_IS_WATCHED = exists().where(
    *(changes.c[name] == value for name, value in _WATCH_KEY.items()), changes.c.expires_at > DatabaseTime()
)
_UPSERT_DELETION = _build_upsert(
    insert(changes).from_select(
        changes.c.keys(),
        select(*_KEY_PARAMETERS.values(), _build_constant("delete"), ChangeStamp(), _EXPIRY_TIME).where(
            _IS_WATCHED
        ),
    )
)
_SELECT_STAMP = select(ChangeStamp())
_DELETE_THREAD_CHANGES = delete(changes).where(match_thread(changes))
_DELETE_CHANGE = _DELETE_THREAD_CHANGES.where(changes.c.kind == bind_parameter("kind"))
_LOCK_EXPIRED = (
    select(*changes.primary_key)
    .where(changes.c.expires_at.between(_build_constant(0), DatabaseTime()))
    .order_by(changes.c.expires_at)
    .limit(_build_constant(_EXPIRED_BATCH_SIZE))
    .with_for_update(skip_locked=True)
)

_CURRENT_REVISION = func.coalesce(
    select(threads.c.revision)
    .where(threads.c.owner == changes.c.owner, threads.c.thread_id == changes.c.thread_id)
    .scalar_subquery(),
    _build_constant(0),
)


def _build_change_queries(build_condition: Callable[[Any], Any]) -> list[Any]:
    """Return a query on each stamped table. `build_condition` receives the table's columns."""
    return [
        select(kind, table.c.owner, table.c.thread_id, revision, table.c.change_stamp).where(
            build_condition(table.c)
        )
        for table, kind, revision in (
            (changes, changes.c.kind, _CURRENT_REVISION),
            (threads, _build_constant("write"), threads.c.revision),
        )
    ]


def _build_missed_query(key_names: tuple[str, ...]) -> Any:
    def build_condition(columns: Any) -> Any:
        # The sum hides the stamp's index, through which one owner's read would scan every owner's rows.
        stamp = columns.change_stamp + _build_constant(0) if key_names else columns.change_stamp
        return and_(stamp >= _NEXT_STAMP, *(columns[name] == _KEY_PARAMETERS[name] for name in key_names))

    return union_all(*_build_change_queries(build_condition))


_NEXT_STAMP = bind_parameter("next_stamp", BigInteger)
_SELECT_MISSED: dict[tuple[str, ...], Any] = {
    names: _build_missed_query(names) for names in ((), ("owner",), ("owner", "thread_id"))
}
_SELECT_CHANGES: Any = union_all(
    *_build_change_queries(
        lambda columns: (columns.change_stamp >= _NEXT_STAMP) & (columns.change_stamp < NextChangeStamp())
    ),
    # The range is redundant. Without it, statistics that show many equal stamps make SQLite scan the table.
    *_build_change_queries(
        lambda columns: (
            InList(columns.change_stamp, bind_parameter("pending_stamps"))
            & columns.change_stamp.between(bind_parameter("cursor", BigInteger), _NEXT_STAMP)
        )
    ),
    # These rows have a token or a snapshot in place of a kind, and a negative stamp that identifies them.
    select(runs.c.token, runs.c.owner, runs.c.thread_id, *map(_build_constant, (0, _EXPIRED_RUN_ROW))).where(
        runs.c.lease_expires_at.between(_build_constant(0), DatabaseTime())
    ),
    select(ChangeSnapshot(), *map(_build_constant, ("", "", 0, _SNAPSHOT_ROW))),
)


async def record_change(transaction: Transaction, thread_key: ThreadKey, kind: ChangeKind) -> None:
    """Record a change to a locked thread. An update of the thread's header records a `write` by itself."""
    await transaction.run_statement(_UPSERT_CHANGE, {**thread_key, "kind": kind})


async def read_change_stamp(transaction: Transaction) -> int:
    """Return the stamp for thread rows that this transaction inserts in bulk."""
    [(stamp,)] = await transaction.run_statement(_SELECT_STAMP, {})
    return int(stamp)


async def record_deletion(transaction: Transaction, thread_key: ThreadKey) -> None:
    """Record a deletion only if a process is watching, because a thread's id can contain personal data."""
    await transaction.run_statement(_DELETE_THREAD_CHANGES, thread_key)
    await transaction.run_statement(_UPSERT_DELETION, thread_key)


async def record_watch(transaction: Transaction) -> None:
    """Make every process record its deletions for the next `RETENTION_SECONDS`."""
    await transaction.run_statement(_UPSERT_WATCH, {})


async def delete_expired_changes(transaction: Transaction) -> int:
    """Delete a batch of expired rows, and return their number."""
    rows = await transaction.run_statement(_LOCK_EXPIRED, {})
    for owner, thread_id, kind in rows:
        await transaction.run_statement(
            _DELETE_CHANGE, {"owner": owner, "thread_id": thread_id, "kind": kind}
        )
    return len(rows)


async def read_changes(reader: Reader, previous: Snapshot | None) -> ChangeBatch:
    """Return the changes that the snapshot `previous` could not see, in one statement. None returns none."""
    previous = previous or Snapshot(MAX_INT64, [])
    rows = await reader.run_statement(_SELECT_CHANGES, {**previous._asdict(), "cursor": previous.cursor})
    [snapshot_text] = [text for text, *_, stamp in rows if stamp == _SNAPSHOT_ROW]
    _, next_text, pending_text = snapshot_text.split(":")
    # After a crash or a failover, PostgreSQL reuses the ids that follow its last durable commit. So the
    # snapshot advances only past a stamp that has been read.
    next_stamp = min(int(next_text), max(previous.next_stamp, *(stamp + 1 for *_, stamp in rows)))
    pending_stamps = [int(text) for text in pending_text.split(",") if text and int(text) < next_stamp]
    return ChangeBatch(
        Snapshot(next_stamp, pending_stamps),
        _decode_changes(rows, previous.cursor),
        [
            (ThreadKey(owner=owner, thread_id=thread_id), token)
            for token, owner, thread_id, _, stamp in rows
            if stamp == _EXPIRED_RUN_ROW
        ],
    )


async def read_missed_changes(reader: Reader, scope: WatchScope, cursor: int) -> list[Change]:
    """Return the latest change of each kind to each thread in `scope`, from `cursor` on."""
    key = {name: value for name, value in zip(_KEY_PARAMETERS, scope, strict=True) if value is not None}
    rows = await reader.run_statement(_SELECT_MISSED[tuple(key)], {**key, "next_stamp": cursor})
    return _decode_changes(rows, cursor)


def _decode_changes(rows: Rows, cursor: int) -> list[Change]:
    # Deletions go first, whatever their stamps: a thread that still has other rows was created again.
    ordered_rows = sorted((kind != "delete", stamp, kind, *rest) for kind, *rest, stamp in rows if stamp >= 0)
    return [
        Change(owner, thread_id, revision if has_thread else 0, kind, cursor)
        for has_thread, _, kind, owner, thread_id, revision in ordered_rows
    ]
