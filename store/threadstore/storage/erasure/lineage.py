"""The forks that an erase reaches, including those of a thread that has been deleted.

`threads.forked_from` names the nearest ancestor that exists. Deleting a thread records, for each fork,
the ancestors that this column can no longer show, and the time of the fork from each of them.
"""

from typing import NamedTuple

from sqlalchemy import BigInteger, Text, delete, func, select, update
from sqlalchemy.dialects.postgresql import insert

from threadstore.database.protocol import Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import deleted_ancestors, threads
from threadstore.storage.headers import MISSING_HEADER, ThreadHeader, ThreadKey, lock_header


class Descendant(NamedTuple):
    """A locked fork of a thread, or of one of its forks."""

    key: ThreadKey
    header: ThreadHeader
    forked_at: int
    """A message that was created after this time cannot have come from the thread."""


_IS_FORK = (threads.c.owner == bind_parameter("owner")) & (
    threads.c.forked_from == bind_parameter("thread_id")
)
_RECORDED_FORK_TIME = (
    select(deleted_ancestors.c.forked_at)
    .where(
        deleted_ancestors.c.owner == threads.c.owner,
        deleted_ancestors.c.thread_id == threads.c.thread_id,
        deleted_ancestors.c.ancestor_id == threads.c.forked_from,
    )
    .scalar_subquery()
)
_SELECT_FORKS = select(threads.c.thread_id, func.coalesce(_RECORDED_FORK_TIME, threads.c.created_at)).where(
    _IS_FORK
)
_SELECT_FORMER_FORKS = select(deleted_ancestors.c.thread_id, deleted_ancestors.c.forked_at).where(
    deleted_ancestors.c.owner == bind_parameter("owner"),
    deleted_ancestors.c.ancestor_id == bind_parameter("thread_id"),
)
_SELECT_PARENT = select(threads.c.forked_from, threads.c.created_at).where(match_thread(threads))
_REPARENT_FORKS = (
    update(threads)
    .where(_IS_FORK)
    .values(forked_from=bind_parameter("parent", Text))
    .returning(threads.c.thread_id, threads.c.created_at)
)
_DELETE_ANCESTORS = (
    delete(deleted_ancestors)
    .where(match_thread(deleted_ancestors))
    .returning(deleted_ancestors.c.ancestor_id, deleted_ancestors.c.forked_at)
)
_INSERT_ANCESTOR = (
    insert(deleted_ancestors)
    .values(
        owner=bind_parameter("owner"),
        thread_id=bind_parameter("thread_id"),
        ancestor_id=bind_parameter("ancestor_id"),
        forked_at=bind_parameter("forked_at", BigInteger),
    )
    .on_conflict_do_nothing()
)


async def detach_thread(transaction: Transaction, thread_key: ThreadKey) -> None:
    """Move the forks of a locked thread, which is about to be deleted, to its parent."""
    [(parent_id, created_at)] = await transaction.run_statement(_SELECT_PARENT, thread_key)
    fork_times = {} if parent_id is None else {parent_id: created_at}
    fork_times.update(map(tuple, await transaction.run_statement(_DELETE_ANCESTORS, thread_key)))
    # A concurrent delete may move more forks to this thread.
    while forks := await transaction.run_statement(_REPARENT_FORKS, {**thread_key, "parent": parent_id}):
        for fork_id, fork_created_at in forks:
            for ancestor_id, forked_at in (fork_times | {thread_key["thread_id"]: fork_created_at}).items():
                params = {"thread_id": fork_id, "ancestor_id": ancestor_id, "forked_at": forked_at}
                await transaction.run_statement(_INSERT_ANCESTOR, {**thread_key, **params})


async def lock_descendants(
    transaction: Transaction, thread_key: ThreadKey, *, include_former_forks: bool
) -> list[Descendant]:
    """Lock and return every descendant of a thread, parents first, which is also a delete's lock order.

    `include_former_forks` adds the forks of deleted threads that had this thread's id.
    """
    visited_ids = {thread_key["thread_id"]}
    descendants: list[Descendant] = []
    pending: list[tuple[ThreadKey, int | None]] = [(thread_key, None)]
    while pending:
        parent_key, parent_forked_at = pending.pop()
        forks = list(await transaction.run_statement(_SELECT_FORKS, parent_key))
        if include_former_forks and parent_key is thread_key:
            forks += await transaction.run_statement(_SELECT_FORMER_FORKS, parent_key)
        for fork_id, forked_at in sorted(map(tuple, forks)):
            if fork_id in visited_ids:
                continue
            visited_ids.add(fork_id)
            fork_key = ThreadKey(owner=thread_key["owner"], thread_id=fork_id)
            header = await lock_header(transaction, fork_key)
            if header is MISSING_HEADER:
                # A concurrent delete removed the fork, and moved its forks to this parent.
                pending.append((parent_key, parent_forked_at))
            else:
                descendant = Descendant(fork_key, header, parent_forked_at or forked_at)
                descendants.append(descendant)
                pending.append((fork_key, descendant.forked_at))
    return descendants
