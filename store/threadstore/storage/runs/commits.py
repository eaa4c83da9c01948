"""The transactions that advance or end a run: a handler's commit, and the abandonment of an expired lease."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from sqlalchemy import BigInteger, literal_column, null, select, update

from threadstore.database.expressions import DatabaseTime
from threadstore.database.protocol import Transaction
from threadstore.database.statements import bind_parameter
from threadstore.database.tables.runs import run_events, runs
from threadstore.messages.models import ValidatedMessage
from threadstore.storage.changes.log import record_change
from threadstore.storage.headers import ThreadHeader, ThreadKey, lock_header
from threadstore.storage.runs.events import STORED_EVENT_COUNT, EventRange
from threadstore.storage.runs.partial_usage import add_reply_estimate, decode_usage_line
from threadstore.storage.runs.replies import (
    decode_partial_reply,
    list_stored_ids,
    replace_used_ids,
    store_reply,
)
from threadstore.storage.runs.rows import HAS_TOKEN, RunRow, RunStatus, lock_run
from threadstore.storage.usage import (
    UsageRecord,
    insert_usage,
    upsert_usage,
    upsert_usage_unless_owner_deleted,
)
from threadstore.storage.writes import WriteResult
from threadstore.telemetry import logger
from threadstore.timestamps import get_current_microseconds

type Rejection = Literal["deleted", "erased", "abandoned", "ended", "leaf_removed"]


class Ending(NamedTuple):
    status: RunStatus
    error_type: str | None = None
    error_message: str | None = None


class Commit(NamedTuple):
    """What a run's process writes in one transaction."""

    number: int
    leaf_id: str
    batch: Sequence[ValidatedMessage]
    is_partial: bool
    """True if `batch` is an interrupted reply, which no caller is waiting to see stored."""
    usage: UsageRecord | None
    is_usage_registered: bool
    """True if `usage` is of the call in `set_partial_usage`, which is recorded even after a deletion."""
    events: EventRange
    ending: Ending | None
    fields: str | None
    """The JSON of the run's fields."""


class CommitOutcome(NamedTuple):
    row: RunRow | None
    header: ThreadHeader
    result: WriteResult
    rejection: Rejection | None = None
    """Why the commit did not advance the run. Its usage is stored unless the thread was deleted."""


_UPDATE_PROGRESS = (
    update(runs)
    .where(HAS_TOKEN)
    .values({name: bind_parameter(name) for name in ("leaf_id", "commit_number", "fields")})
)
_UPDATE_LEAF = _UPDATE_PROGRESS.values(partial_reply=null())
_ENDING_COLUMNS = ("status", "finished_at", "event_count", "error_type", "error_message")
_END_RUN_WITHOUT_EVENTS = _UPDATE_LEAF.values(
    lease_expires_at=null(), **{name: bind_parameter(name) for name in _ENDING_COLUMNS}
)
_END_RUN = _END_RUN_WITHOUT_EVENTS.values(
    events_expire_at=DatabaseTime() + bind_parameter("retention_microseconds", BigInteger)
)
_SELECT_EVENT_COUNT = select(STORED_EVENT_COUNT).select_from(runs).where(HAS_TOKEN)
_SELECT_PARTIAL_REPLY = select(runs.c.partial_reply, STORED_EVENT_COUNT).where(HAS_TOKEN)
_REQUEST_CANCEL = update(runs).where(HAS_TOKEN).values(cancel_requested=literal_column("true"))


async def apply_commit(
    transaction: Transaction, thread_key: ThreadKey, token: str, commit: Commit, retention_microseconds: int
) -> CommitOutcome | None:
    """Write `commit`, as far as the run still may. Return None if an earlier attempt has committed it."""
    header = await lock_header(transaction, thread_key)
    result = WriteResult(header.revision, [])
    if (row := await lock_run(transaction, token)) is None:
        if commit.usage and commit.is_usage_registered:
            await upsert_usage_unless_owner_deleted(transaction, thread_key, commit.usage)
        return CommitOutcome(None, header, result, "deleted")
    if row.commit_number == commit.number:
        return None
    if commit.usage:
        await upsert_usage(transaction, thread_key, commit.usage)
    rejection = find_rejection(row)
    # A reply that was paid for is stored even without the lease, but never in the transcript.
    is_late_reply = rejection == "abandoned" and not commit.is_partial
    # The leaf differs if a write committed after its task was cancelled, which makes the sample obsolete.
    is_current = rejection is None and not (commit.is_partial and row.leaf_id != commit.leaf_id)
    row = row._replace(commit_number=commit.number)
    statement = _UPDATE_PROGRESS
    if (batch := commit.batch) and (is_current or is_late_reply):
        if commit.is_partial or is_late_reply:
            batch = await replace_used_ids(transaction, thread_key, header, batch)
        result, header, is_in_tree = await store_reply(
            transaction, thread_key, header, batch, commit.leaf_id, may_extend_transcript=is_current
        )
        if is_current:
            row, statement = _advance_leaf(row, result), _UPDATE_LEAF
        if not (is_in_tree or commit.is_partial):
            rejection = "leaf_removed"
    if rejection is None:
        row = row._replace(fields=commit.fields)
        if commit.events.lines:
            [(stored_count,)] = await transaction.run_statement(_SELECT_EVENT_COUNT, {"token": token})
            if event_rows := commit.events.build_rows(thread_key, token, stored_count):
                await transaction.insert(run_events, event_rows)
        if commit.ending:
            row = row._replace(event_count=commit.events.end)
            row = await _end_run(transaction, thread_key, row, commit.ending, retention_microseconds)
            return CommitOutcome(row, header, result)
    await transaction.run_statement(statement, row._asdict())
    return CommitOutcome(row, header, result, rejection)


def find_rejection(row: RunRow) -> Rejection | None:
    """Return why a run may not write, or None if it holds its lease."""
    if row.erased:
        return "erased"
    if row.is_active:
        return None
    return "abandoned" if row.status == "abandoned" else "ended"


async def abandon_if_expired(
    transaction: Transaction, thread_key: ThreadKey, token: str, retention_microseconds: int
) -> RunRow | None:
    """Fence a run whose lease has expired, and store its partial reply and usage. Return its current row."""
    header = await lock_header(transaction, thread_key)
    row = await lock_run(transaction, token)
    if row is None or not row.is_expired:
        return row
    [(partial_reply, event_count)] = await transaction.run_statement(_SELECT_PARTIAL_REPLY, {"token": token})
    try:
        batch, usage = decode_partial_reply(partial_reply), decode_usage_line(partial_reply)
    except ValueError, TypeError:
        # Raising would lock the thread for good.
        logger.error("The partial reply of run %r of thread %r is corrupt.", row.id, thread_key["thread_id"])
        batch, usage = [], None
    if usage:
        await insert_usage(transaction, thread_key, add_reply_estimate(usage, batch))
    if batch:
        batch = await replace_used_ids(transaction, thread_key, header, batch)
        reply = await store_reply(
            transaction, thread_key, header, batch, row.leaf_id, may_extend_transcript=True
        )
        row = _advance_leaf(row, reply.result)
    row = row._replace(event_count=event_count)
    return await _end_run(transaction, thread_key, row, Ending("abandoned"), retention_microseconds)


async def request_cancel(transaction: Transaction, token: str) -> None:
    """Ask the run's process to cancel it. Only that process has the whole partial reply."""
    await transaction.run_statement(_REQUEST_CANCEL, {"token": token})


def _advance_leaf(row: RunRow, result: WriteResult) -> RunRow:
    return row._replace(leaf_id=[row.leaf_id, *list_stored_ids(result)][-1])


async def _end_run(
    transaction: Transaction, thread_key: ThreadKey, row: RunRow, ending: Ending, retention_microseconds: int
) -> RunRow:
    row = row._replace(**ending._asdict(), finished_at=get_current_microseconds(), is_expired=None)
    statement = _END_RUN if row.event_count else _END_RUN_WITHOUT_EVENTS
    await transaction.run_statement(
        statement, {**row._asdict(), "retention_microseconds": retention_microseconds}
    )
    await record_change(transaction, thread_key, "run")
    return row
