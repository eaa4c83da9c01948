"""Write the events, leases and partial replies of all of an event loop's runs in one commit."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from sqlalchemy import literal_column, select, update

from threadstore.database.expressions import JsonEntries
from threadstore.database.protocol import Database, Reader, Transaction
from threadstore.database.statements import InList, bind_parameter
from threadstore.database.tables.runs import run_events, runs
from threadstore.messages.serialization import encode_json
from threadstore.storage.headers import ThreadKey
from threadstore.storage.runs.events import STORED_EVENT_COUNT, EventRange
from threadstore.storage.runs.rows import ACTIVE_STATUSES, LEASE_EXPIRY_TIME, RunStatus
from threadstore.validation import MAX_INT64


class PendingFlush(NamedTuple):
    """The unstored state of one run."""

    thread_key: ThreadKey
    token: str
    events: EventRange
    leaf_id: str
    partial_reply: str | None
    """A new sample that continues `leaf_id`, or None to keep the stored one."""


class RunState(NamedTuple):
    """The columns by which other writers stop a run, and what a flush must know about it."""

    status: RunStatus
    cancel_requested: bool
    erased: bool
    leaf_id: str
    stored_event_count: int


class FlushOutcome(NamedTuple):
    states: dict[str, RunState]
    """By token. A run is missing if its thread was deleted."""
    flushed_tokens: set[str]


_IS_LISTED = InList(runs.c.token, bind_parameter("tokens"))
# Waiting for one run's lock would delay every other run, and could deadlock with an erase.
_LOCK_RUNS = select(runs.c.token).where(_IS_LISTED).with_for_update(skip_locked=True)
_SELECT_STATES = select(
    runs.c.token, *(runs.c[name] for name in RunState._fields[:-1]), STORED_EVENT_COUNT
).where(_IS_LISTED)
_RENEW_LEASES = update(runs).where(_IS_LISTED).values(lease_expires_at=LEASE_EXPIRY_TIME)
_samples = JsonEntries(bind_parameter("samples")).table_valued("key", "value", name="samples")
# The range is redundant. Without it, PostgreSQL may scan the ended runs too for the join.
_HAS_LEASE = runs.c.lease_expires_at.between(literal_column("0"), literal_column(str(MAX_INT64)))
_UPDATE_PARTIAL_REPLIES = (
    update(runs).where(_HAS_LEASE, runs.c.token == _samples.c.key).values(partial_reply=_samples.c.value)
)


async def flush_runs(
    database: Database, pending: Sequence[PendingFlush], lease_microseconds: int | None
) -> FlushOutcome:
    """Store `pending`, and renew the leases if `lease_microseconds` is given. Otherwise only read."""
    if lease_microseconds is None and not any(run.events.lines or run.partial_reply for run in pending):
        return FlushOutcome(await _read_states(database, [run.token for run in pending]), set())
    write = partial(_write_runs, pending=pending, lease_microseconds=lease_microseconds)
    return await database.write(write, repeatable=True)


async def _read_states(reader: Reader, tokens: list[str]) -> dict[str, RunState]:
    rows = await reader.run_statement(_SELECT_STATES, {"tokens": tokens})
    return {token: RunState(*values) for token, *values in rows}


async def _write_runs(
    transaction: Transaction, pending: Sequence[PendingFlush], lease_microseconds: int | None
) -> FlushOutcome:
    tokens = [run.token for run in pending]
    locked_tokens = {token for (token,) in await transaction.run_statement(_LOCK_RUNS, {"tokens": tokens})}
    states = await _read_states(transaction, tokens)
    writable = [
        run for run in pending if run.token in locked_tokens and states[run.token].status in ACTIVE_STATUSES
    ]
    event_rows, samples = [], {}
    for run in writable:
        state = states[run.token]
        event_rows += run.events.build_rows(run.thread_key, run.token, state.stored_event_count)
        # After the leaf has moved, the sample is of a reply that is stored already.
        if run.partial_reply is not None and run.leaf_id == state.leaf_id:
            samples[run.token] = run.partial_reply
    if event_rows:
        await transaction.insert(run_events, event_rows)
    if samples:
        await transaction.run_statement(_UPDATE_PARTIAL_REPLIES, {"samples": encode_json(samples)})
    writable_tokens = [run.token for run in writable]
    if lease_microseconds is not None:
        params = {"tokens": writable_tokens, "lease_microseconds": lease_microseconds}
        await transaction.run_statement(_RENEW_LEASES, params)
    return FlushOutcome(states, set(writable_tokens))
