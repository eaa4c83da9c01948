"""The transactions that create a run under a conflict policy, and that start a queued run.

A queued run's input is stored at once, as an inactive branch. It enters the transcript when the run starts.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, NamedTuple

from sqlalchemy import insert, update

from threadstore.database.protocol import Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import branches
from threadstore.database.tables.runs import runs
from threadstore.errors import Conflict
from threadstore.messages.models import ValidatedMessage
from threadstore.messages.serialization import encode_json
from threadstore.storage import paths
from threadstore.storage.append import read_stored_versions
from threadstore.storage.branches import create_branch
from threadstore.storage.changes.log import record_change
from threadstore.storage.headers import ThreadHeader, ThreadKey, lock_header, require_revision
from threadstore.storage.metadata import MetadataUpdate
from threadstore.storage.runs.commits import abandon_if_expired, request_cancel
from threadstore.storage.runs.replies import append_in_transaction, list_stored_ids, read_transcript_end
from threadstore.storage.runs.rows import (
    HAS_TOKEN,
    LEASE_EXPIRY_TIME,
    STORED_FIELDS,
    RunRow,
    lock_run,
    read_related_runs,
    read_runs_before,
)
from threadstore.storage.runs.settings import RunSettings
from threadstore.storage.writes import WriteResult
from threadstore.timestamps import get_current_microseconds

type ConflictPolicy = Literal["reject", "enqueue", "interrupt", "branch"]

MAX_ACTIVE_RUNS = 100
"""Per thread. Each start reads all of the thread's active runs."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RunRequest:
    """The validated arguments of `thread.start_run`."""

    run_id: str
    token: str
    batch: Sequence[ValidatedMessage]
    parent_id: str | None
    """None for the end of the transcript."""
    idempotency_key: str | None
    on_conflict: ConflictPolicy
    fields: str | None
    expected_revision: int | None
    metadata_update: MetadataUpdate | None


class StoredInput(NamedTuple):
    parent_id: str
    ids: list[str]
    skipped_ids: list[str]
    movable_id: str | None = None
    """The input message of a queued run that moves to the end of the transcript when the run starts."""

    @property
    def leaf_id(self) -> str:
        return self.ids[-1] if self.ids else self.parent_id


class Admission(NamedTuple):
    row: RunRow
    stored_input: StoredInput | None = None
    """None if the run existed already."""
    header: ThreadHeader | None = None


_INSERT_RUN = insert(runs).values(
    lease_expires_at=LEASE_EXPIRY_TIME,
    **{name: bind_parameter(name) for name in ("owner", "thread_id", *STORED_FIELDS)},
)
_START_RUN = (
    update(runs)
    .where(HAS_TOKEN)
    .values({name: bind_parameter(name) for name in ("status", "parent_id", "leaf_id")})
)
_MOVE_INPUT = (
    update(branches)
    .where(match_thread(branches), branches.c.id == bind_parameter("id"))
    .values(parent_id=bind_parameter("parent_id"))
)


async def admit_run(
    transaction: Transaction,
    thread_key: ThreadKey,
    request: RunRequest,
    settings: RunSettings,
    live_tokens: Container[str],
) -> Admission:
    """Create the run of `request`, or return the one that has its token or idempotency key.

    The runs in `live_tokens` are known to be executing, so their leases are not taken.
    """
    header = await lock_header(transaction, thread_key, create=True)
    rows = await read_related_runs(transaction, thread_key, request.run_id, request.idempotency_key)
    for row in rows:
        if row.token == request.token or (row.idempotency_key or "") == request.idempotency_key:
            return Admission(row)
    if any(row.id == request.run_id for row in rows):
        raise Conflict(
            f"Thread {thread_key['thread_id']!r} already has a run with run_id={request.run_id!r}."
        )
    require_revision(thread_key, header, request.expected_revision)
    if request.metadata_update:
        await request.metadata_update.apply(transaction, thread_key)

    active_rows = []
    for row in rows:
        current_row: RunRow | None = row
        if row.is_expired and row.token not in live_tokens:
            current_row = await abandon_if_expired(
                transaction, thread_key, row.token, settings.retention_microseconds
            )
        if current_row is not None and current_row.is_active:
            active_rows.append(current_row)
    await _apply_policy(transaction, thread_key, request.on_conflict, active_rows)

    is_queued = bool(active_rows) and request.on_conflict != "branch"
    store_input = _store_queued_input if is_queued else _store_active_input
    stored_input, new_header = await store_input(transaction, thread_key, request)
    row = RunRow(
        id=request.run_id,
        number=rows[-1].number + 1 if rows else 1,
        token=request.token,
        idempotency_key=request.idempotency_key,
        status="queued" if is_queued else "running",
        parent_id=stored_input.parent_id,
        input_ids=encode_json(stored_input.ids),
        leaf_id=stored_input.leaf_id,
        created_at=get_current_microseconds(),
        fields=request.fields,
    )
    params = {**thread_key, **row._asdict(), "lease_microseconds": settings.lease_microseconds}
    await transaction.run_statement(_INSERT_RUN, params)
    await record_change(transaction, thread_key, "run")
    return Admission(row, stored_input, new_header)


async def _apply_policy(
    transaction: Transaction, thread_key: ThreadKey, policy: ConflictPolicy, active_rows: list[RunRow]
) -> None:
    if active_rows and policy == "reject":
        raise Conflict(
            f"Thread {thread_key['thread_id']!r} has the active run {active_rows[-1].id!r}. Wait for it or "
            "cancel it, or pass on_conflict='enqueue', 'interrupt' or 'branch'."
        )
    if len(active_rows) >= MAX_ACTIVE_RUNS:
        raise Conflict(
            f"Thread {thread_key['thread_id']!r} has {len(active_rows)} active runs, which is the limit. "
            "Wait for one of them or cancel it."
        )
    if policy == "interrupt":
        for row in active_rows:
            await request_cancel(transaction, row.token)


async def _store_active_input(
    transaction: Transaction, thread_key: ThreadKey, request: RunRequest
) -> tuple[StoredInput, ThreadHeader | None]:
    """Store the input, and make the transcript end with it."""
    end_id = await read_transcript_end(transaction, thread_key)
    parent_id = end_id if request.parent_id is None else request.parent_id
    if parent_id != end_id:
        result, header = await create_branch(transaction, thread_key, request.batch, parent_id, activate=True)
    elif request.batch:
        result, header = await append_in_transaction(transaction, thread_key, request.batch)
    else:
        return StoredInput(parent_id, [], []), None
    stored_input = await _describe_input(transaction, thread_key, result, parent_id)
    if request.batch and not result.inserted:
        # The input was stored before, so the reply becomes a sibling of whatever follows it.
        _, header = await create_branch(transaction, thread_key, [], stored_input.leaf_id, activate=True)
    return stored_input, header


async def _store_queued_input(
    transaction: Transaction, thread_key: ThreadKey, request: RunRequest
) -> tuple[StoredInput, ThreadHeader | None]:
    batch, parent_id, resent_ids = request.batch, request.parent_id, []
    if parent_id is None:
        parent_id = await read_transcript_end(transaction, thread_key)
        # As in an append, re-sent messages of the transcript stay where they are.
        versions = await read_stored_versions(transaction, thread_key, [item.id for item in batch if item.id])
        resent = takewhile(lambda message: versions.get(message.id or "") == message.version, batch)
        resent_ids = [message.id or "" for message in resent]
    new_batch = batch[len(resent_ids) :]
    result, header = await create_branch(transaction, thread_key, new_batch, parent_id, activate=False)
    movable_id = next(iter(list_stored_ids(result)), None) if request.parent_id is None else None
    result.ids[:0] = resent_ids
    stored_input = await _describe_input(transaction, thread_key, result, parent_id)
    return stored_input._replace(movable_id=movable_id), header


async def _describe_input(
    transaction: Transaction, thread_key: ThreadKey, result: WriteResult, parent_id: str
) -> StoredInput:
    ids = list_stored_ids(result)
    if result.ids and result.ids[-1] in result.skipped_ids:
        raise Conflict(
            f"The last input message is the erased message {result.ids[-1]!r} of thread "
            f"{thread_key['thread_id']!r}, so the run has nothing to answer."
        )
    if ids and result.inserted != len(ids):
        parent_id = await paths.read_parent_id(transaction, thread_key, ids[0])
    return StoredInput(parent_id, ids, result.skipped_ids)


async def start_queued_run(
    transaction: Transaction, thread_key: ThreadKey, request: RunRequest, stored_input: StoredInput
) -> tuple[RunRow | None, RunRow | None]:
    """Start a queued run unless an earlier one is active. Return its row, and that earlier run.

    Raises:
        NotFound: The run's input has left the tree.
    """
    await lock_header(transaction, thread_key)
    row = await lock_run(transaction, request.token)
    if row is None or row.status != "queued" or row.cancel_requested:
        return row, None
    if earlier_rows := await read_runs_before(transaction, thread_key, row.number, 1, active_only=True):
        return row, earlier_rows[0]
    end_id = await read_transcript_end(transaction, thread_key)
    if request.parent_id is None and not stored_input.ids:
        row = row._replace(parent_id=end_id, leaf_id=end_id)
    elif (movable_id := stored_input.movable_id) is not None:
        location = await paths.require_location(transaction, thread_key, movable_id)
        if not location.is_active:
            await transaction.run_statement(
                _MOVE_INPUT, {**thread_key, "id": movable_id, "parent_id": end_id}
            )
            row = row._replace(parent_id=end_id) if movable_id == stored_input.ids[0] else row
    if row.leaf_id != end_id:
        await create_branch(transaction, thread_key, [], row.leaf_id, activate=True)
    row = row._replace(status="running")
    await transaction.run_statement(_START_RUN, row._asdict())
    await record_change(transaction, thread_key, "run")
    return row, None
