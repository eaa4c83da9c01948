"""Retention: delete an owner's idle threads, old versions and old branches, in short transactions."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Select, delete, exists, func, literal_column, null, select, update

from threadstore.database.protocol import Database, Transaction
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.database.tables import branches, messages, metadata, nodes, superseded, threads
from threadstore.errors import InvalidArgument
from threadstore.storage import search
from threadstore.storage.attachments import delete_unreferenced_attachments
from threadstore.storage.checkpoints import delete_outdated_summaries
from threadstore.storage.deletion import delete_owner_markers, delete_thread
from threadstore.storage.destroyed_ids import record_destroyed_ids
from threadstore.storage.headers import ThreadKey, lock_header
from threadstore.storage.runs.cleanup import delete_ended_events, delete_expired_rows
from threadstore.storage.usage import delete_owner_usage
from threadstore.timestamps import get_current_microseconds
from threadstore.validation import MAX_INT64

type _ThreadOperation = Callable[[Transaction, ThreadKey, str, int], Awaitable[int]]
"""Takes the database kind and a cutoff, and returns the number of items that it deleted."""

_THREAD_BATCH_SIZE = 50
_NEVER = -MAX_INT64
"""A cutoff before every timestamp."""


@dataclass(frozen=True, slots=True)
class Pruned:
    """The numbers of threads, versions and inactive messages that `store.prune` deleted."""

    threads: int
    versions: int
    """The number of versions deleted from the threads that remain, including those that `save` displaced."""
    inactive_messages: int = 0
    """The number of other inactive messages that `branches_older_than` deleted."""


class _BranchRow(NamedTuple):
    id: str
    parent_id: str
    updated_at: int
    is_explicit: bool
    hidden_by: int


def _build_expired_threads_query(timestamp: Any, *conditions: Any) -> Select[Any]:
    """Return a query for the next batch of thread ids that have a `timestamp` before the cutoff."""
    columns = timestamp.table.c
    return (
        select(columns.thread_id)
        .where(
            columns.owner == bind_parameter("owner"),
            columns.thread_id > bind_parameter("after"),
            timestamp < bind_parameter("cutoff"),
            *conditions,
        )
        .distinct()
        .order_by(columns.thread_id)
        .limit(literal_column(str(_THREAD_BATCH_SIZE)))
    )


_SELECT_IDLE_THREADS = _build_expired_threads_query(threads.c.updated_at)
_SELECT_THREADS_WITH_EXPIRED_VERSIONS = _build_expired_threads_query(superseded.c.superseded_at)
_SELECT_THREADS_WITH_DISPLACED_BRANCHES = _build_expired_threads_query(
    branches.c.updated_at, ~branches.c.explicit
)
_SELECT_THREADS_WITH_EXPIRED_BRANCHES = _build_expired_threads_query(branches.c.updated_at)

_SELECT_LAST_EXPIRED_REVISION = select(func.max(superseded.c.superseded_by)).where(
    match_thread(superseded), superseded.c.superseded_at < bind_parameter("cutoff")
)
_IS_EXPIRED = match_thread(superseded) & (
    superseded.c.superseded_by <= bind_parameter("revision", BigInteger)
)
_COUNT_EXPIRED_VERSIONS = select(func.count()).where(_IS_EXPIRED, superseded.c.body != "")
_SELECT_EXPIRED_REMOVALS = select(superseded.c.id).where(
    _IS_EXPIRED, superseded.c.cause == literal_column("'deleted'")
)
_DELETE_EXPIRED_VERSIONS = delete(superseded).where(_IS_EXPIRED)
_INCREMENT_PRUNE_COUNT = (
    update(threads)
    .where(match_thread(threads))
    .values(prune_count=func.coalesce(threads.c.prune_count, literal_column("0")) + literal_column("1"))
)
_UPDATE_PRUNED_REVISION = (
    update(threads).where(match_thread(threads)).values(pruned=bind_parameter("revision"))
)

_SELECT_BRANCH_ROWS = select(
    branches.c.id, branches.c.parent_id, branches.c.updated_at, branches.c.explicit, branches.c.hidden_by
).where(match_thread(branches))
_DELETE_BRANCH_ROWS = delete(branches).where(
    match_thread(branches), InList(branches.c.id, bind_parameter("ids"))
)
# The rows remain, so that loading a revision that had these messages fails instead of omitting them.
_CLEAR_HISTORY_ROWS = (
    update(superseded)
    .where(match_thread(superseded), InList(superseded.c.id, bind_parameter("ids")))
    .values(version="", body="", fields=null())
)
_DELETE_UNUSED_NODES = delete(nodes).where(
    match_thread(nodes),
    *(~exists().where(match_thread(table), table.c.id == nodes.c.id) for table in (messages, superseded)),
)
_DELETE_OWNER_METADATA = delete(metadata).where(match_thread(metadata))


async def delete_owner_data(database: Database, owner: str) -> int:
    """Delete the threads, metadata, usage and deletion markers of `owner`. Return the thread count."""
    # This is first, so that no thread's deletion scans the others for recall results that quote it.
    scope = ThreadKey(owner=owner, thread_id="")
    await database.write(lambda transaction: transaction.run_statement(_DELETE_OWNER_METADATA, scope))
    thread_count = await _apply_to_threads(database, owner, _SELECT_IDLE_THREADS, MAX_INT64, delete_thread)
    # The markers go first, because a marker lets a model call that is in flight record its usage.
    await delete_owner_markers(database, owner)
    await delete_owner_usage(database, owner)
    return thread_count


async def prune_owner_data(
    database: Database,
    owner: str,
    max_thread_age: timedelta | None,
    max_version_age: timedelta | None,
    max_branch_age: timedelta | None = None,
) -> Pruned:
    """Delete the data of `owner` that is older than each age. None keeps that kind of data."""
    thread_cutoff = _compute_cutoff(max_thread_age, "threads_older_than")
    version_cutoff = _compute_cutoff(max_version_age, "versions_older_than")
    branch_cutoff = _compute_cutoff(max_branch_age, "branches_older_than")

    async def apply_rule(query: Select[Any], cutoff: int, operation: _ThreadOperation) -> int:
        return 0 if cutoff == _NEVER else await _apply_to_threads(database, owner, query, cutoff, operation)

    thread_count = await apply_rule(_SELECT_IDLE_THREADS, thread_cutoff, delete_thread)
    # This is before the versions, because an explicit branch keeps the displaced messages above it.
    inactive_count = await apply_rule(_SELECT_THREADS_WITH_EXPIRED_BRANCHES, branch_cutoff, _prune_branches)
    version_count = await apply_rule(_SELECT_THREADS_WITH_EXPIRED_VERSIONS, version_cutoff, _prune_versions)
    version_count += await apply_rule(
        _SELECT_THREADS_WITH_DISPLACED_BRANCHES, version_cutoff, _prune_versions
    )
    while await database.write(delete_expired_rows):
        pass
    return Pruned(thread_count, version_count, inactive_count)


def _compute_cutoff(age: timedelta | None, name: str) -> int:
    if age is None:
        return _NEVER
    if not isinstance(age, timedelta) or age < timedelta(0):
        raise InvalidArgument(f"{name} must be a non-negative timedelta, not {age!r:.80}.")
    return max(get_current_microseconds() - age // timedelta(microseconds=1), _NEVER)


async def _prune_versions(
    transaction: Transaction, thread_key: ThreadKey, database_kind: str, cutoff: int
) -> int:
    """Delete what was superseded, displaced by `save` or hidden before `cutoff`, and return the row count."""
    await lock_header(transaction, thread_key)
    [(revision,)] = await transaction.run_statement(
        _SELECT_LAST_EXPIRED_REVISION, {**thread_key, "cutoff": cutoff}
    )
    row_count = 0
    if revision is not None:
        params = {**thread_key, "revision": revision}
        [(row_count,)] = await transaction.run_statement(_COUNT_EXPIRED_VERSIONS, params)
        removed_rows = await transaction.run_statement(_SELECT_EXPIRED_REMOVALS, params)
        await record_destroyed_ids(transaction, thread_key, [row_id for (row_id,) in removed_rows])
        await transaction.run_statement(_DELETE_EXPIRED_VERSIONS, params)
        await transaction.run_statement(_UPDATE_PRUNED_REVISION, params)

    def is_expired(row: _BranchRow) -> bool:
        return 0 < row.hidden_by <= (revision or 0) or (not row.is_explicit and row.updated_at < cutoff)

    row_count += await _delete_branch_rows(transaction, thread_key, is_expired)
    if revision is not None or row_count:
        await _delete_derived_data(transaction, thread_key, database_kind)
    return int(row_count)


async def _prune_branches(
    transaction: Transaction, thread_key: ThreadKey, database_kind: str, cutoff: int
) -> int:
    """Delete the messages that have been inactive since before `cutoff`, and return their number."""
    await lock_header(transaction, thread_key)
    row_count = await _delete_branch_rows(transaction, thread_key, lambda row: row.updated_at < cutoff)
    if row_count:
        await _delete_derived_data(transaction, thread_key, database_kind)
    return row_count


async def _delete_branch_rows(
    transaction: Transaction, thread_key: ThreadKey, is_expired: Callable[[_BranchRow], bool]
) -> int:
    """Delete the expired inactive messages that have no surviving descendant, and return their number."""
    rows = list(map(_BranchRow._make, await transaction.run_statement(_SELECT_BRANCH_ROWS, thread_key)))
    expired_parent_ids = {row.id: row.parent_id for row in rows if is_expired(row)}
    for ancestor_id in [row.parent_id for row in rows if row.id not in expired_parent_ids]:
        while ancestor_id in expired_parent_ids:
            ancestor_id = expired_parent_ids.pop(ancestor_id)
    if expired_parent_ids:
        params = {**thread_key, "ids": list(expired_parent_ids)}
        await transaction.run_statement(_DELETE_BRANCH_ROWS, params)
        await transaction.run_statement(_CLEAR_HISTORY_ROWS, params)
        await record_destroyed_ids(transaction, thread_key, expired_parent_ids)
    return len(expired_parent_ids)


async def _delete_derived_data(transaction: Transaction, thread_key: ThreadKey, database_kind: str) -> None:
    await transaction.run_statement(_DELETE_UNUSED_NODES, thread_key)
    await transaction.run_statement(_INCREMENT_PRUNE_COUNT, thread_key)
    await delete_outdated_summaries(transaction, thread_key)
    await delete_unreferenced_attachments(transaction, thread_key)
    await delete_ended_events(transaction, thread_key)
    await search.delete_stale_segments(transaction, database_kind, thread_key)


async def _apply_to_threads(
    database: Database,
    owner: str,
    query: Select[Any],
    cutoff: int,
    operation: _ThreadOperation,
) -> int:
    """Run `operation` on each thread that `query` selects, and return the sum of the results.

    The transactions are short, so that other writers are not blocked for long.
    """

    async def apply_to_batch(thread_ids: Sequence[str], transaction: Transaction) -> int:
        thread_keys = [ThreadKey(owner=owner, thread_id=thread_id) for thread_id in thread_ids]
        return sum([await operation(transaction, key, database.kind, cutoff) for key in thread_keys])

    # On PostgreSQL, holding several threads' locks could deadlock with an erase.
    threads_per_transaction = _THREAD_BATCH_SIZE if database.kind == "sqlite" else 1
    total, last_id = 0, ""
    while rows := await database.run_statement(query, {"owner": owner, "after": last_id, "cutoff": cutoff}):
        thread_ids = [thread_id for (thread_id,) in rows]
        for batch in batched(thread_ids, threads_per_transaction, strict=False):
            total += await database.write(partial(apply_to_batch, batch))
        last_id = thread_ids[-1]
    return total
