"""Destroy the data of runs: with an erase, a deletion or a prune, and when their events expire.

Each function changes the runs before it deletes their events. That waits for a flush that has locked them,
and stops any later flush.
"""

from typing import Any

from sqlalchemy import case, delete, func, literal_column, null, select, update

from threadstore.database.expressions import DatabaseTime
from threadstore.database.protocol import Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables.runs import run_events, runs
from threadstore.storage.changes.log import delete_expired_changes, record_change, record_deletion
from threadstore.storage.headers import ThreadKey
from threadstore.storage.runs.rows import HAS_TOKEN, IS_ACTIVE
from threadstore.timestamps import get_current_microseconds

_EXPIRED_BATCH_SIZE = 100

_ERASE_RUNS = (
    update(runs)
    .where(match_thread(runs), ~runs.c.erased)
    .values(
        erased=literal_column("true"),
        status=case((IS_ACTIVE, literal_column("'cancelled'")), else_=runs.c.status),
        finished_at=func.coalesce(runs.c.finished_at, bind_parameter("now")),
        **dict.fromkeys(("lease_expires_at", "events_expire_at", "error_message", "partial_reply"), null()),
    )
    .returning(runs.c.finished_at)
)
_DELETE_THREAD_RUNS = delete(runs).where(match_thread(runs))
_DELETE_THREAD_EVENTS = delete(run_events).where(match_thread(run_events))
_DELETE_RUN_EVENTS = _DELETE_THREAD_EVENTS.where(run_events.c.token == bind_parameter("token"))
_EXPIRE_EVENTS = update(runs).where(HAS_TOKEN).values(events_expire_at=null())
_select_keys = select(runs.c.owner, runs.c.thread_id, runs.c.token)
_SELECT_RUNS_WITH_EVENTS = _select_keys.where(match_thread(runs), runs.c.events_expire_at.is_not(None))
_LOCK_RUNS_WITH_EXPIRED_EVENTS = (
    _select_keys.where(runs.c.events_expire_at.between(literal_column("0"), DatabaseTime()))
    .order_by(runs.c.events_expire_at)
    .limit(literal_column(str(_EXPIRED_BATCH_SIZE)))
    .with_for_update(skip_locked=True)
)


async def erase_runs(transaction: Transaction, thread_key: ThreadKey) -> None:
    """Cancel a locked thread's runs, and delete their events and partial replies, which may quote text."""
    now = get_current_microseconds()
    if rows := await transaction.run_statement(_ERASE_RUNS, {**thread_key, "now": now}):
        await transaction.run_statement(_DELETE_THREAD_EVENTS, thread_key)
        if any(finished_at == now for (finished_at,) in rows):
            await record_change(transaction, thread_key, "run")


async def delete_runs(transaction: Transaction, thread_key: ThreadKey) -> None:
    """Delete the runs of a locked thread that is being deleted, and tell its watchers."""
    await transaction.run_statement(_DELETE_THREAD_RUNS, thread_key)
    await transaction.run_statement(_DELETE_THREAD_EVENTS, thread_key)
    await record_deletion(transaction, thread_key)


async def delete_ended_events(transaction: Transaction, thread_key: ThreadKey) -> None:
    """Delete the events of a thread's ended runs, which may be copies of messages that were pruned."""
    await _delete_events(transaction, _SELECT_RUNS_WITH_EVENTS, thread_key)


async def delete_expired_rows(transaction: Transaction) -> int:
    """Delete a batch of expired events and changes of any owner. Return 0 if there were none."""
    run_count = await _delete_events(transaction, _LOCK_RUNS_WITH_EXPIRED_EVENTS, {})
    return run_count + await delete_expired_changes(transaction)


async def _delete_events(transaction: Transaction, query: Any, params: Any) -> int:
    rows = await transaction.run_statement(query, params)
    for owner, thread_id, token in rows:
        for statement in (_EXPIRE_EVENTS, _DELETE_RUN_EVENTS):
            await transaction.run_statement(
                statement, {"owner": owner, "thread_id": thread_id, "token": token}
            )
    return len(rows)
