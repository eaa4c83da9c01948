"""Row changes that keep a thread's tree consistent. The caller locks and updates the thread's header.

A message's body is in either the messages table or the branches table. The history row that records a move
between them has no body.
"""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Table,
    Text,
    case,
    delete,
    false,
    func,
    literal_column,
    null,
    or_,
    select,
    true,
    union,
    union_all,
    update,
)
from sqlalchemy.dialects.postgresql import insert

from threadstore.database.protocol import Transaction
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.database.tables import (
    ROOT_ID,
    branches,
    drafts,
    messages,
    nodes,
    superseded,
    threads,
    tombstones,
)
from threadstore.storage.attachments import insert_message_rows
from threadstore.storage.headers import ThreadHeader, ThreadKey
from threadstore.storage.id_lookups import IdStatement
from threadstore.storage.ordinals import delete_nodes
from threadstore.storage.paths import (
    ACTIVE_ORDINAL,
    IS_VISIBLE,
    BranchRow,
    locate_message,
    read_branch_rows,
    read_previous_id,
)
from threadstore.storage.reads import WAS_IN_TRANSCRIPT
from threadstore.storage.writes import UNNESTED_ID, MessageRow
from threadstore.validation import MAX_INT64

_ONE: Any = literal_column("1")
_EMPTY: Any = literal_column("''")
_REVISION = bind_parameter("revision", BigInteger)
_TIMESTAMP = bind_parameter("updated_at", BigInteger)
_SEQUENCE = bind_parameter("sequence", BigInteger)
_IS_DISPLACED = match_thread(messages) & (messages.c.position > bind_parameter("position"))


def _build_copy_statement(source: Table, target: Table, condition: Any, **overrides: Any) -> Any:
    columns = [overrides[name] if name in overrides else source.c[name] for name in target.c.keys()]  # noqa: SIM118
    return insert(target).from_select(target.c.keys(), select(*columns).select_from(source).where(condition))


_was_explicit = select(nodes.c.explicit).where(match_thread(nodes), nodes.c.id == messages.c.id)
_COPY_TO_BRANCHES = _build_copy_statement(
    messages,
    branches,
    _IS_DISPLACED,
    parent_id=func.coalesce(
        func.lag(messages.c.id).over(order_by=messages.c.position), bind_parameter("parent_id", Text)
    ),
    ordinal=ACTIVE_ORDINAL,
    sequence=_SEQUENCE + func.row_number().over(order_by=messages.c.position) - _ONE,
    revision=_REVISION,
    updated_at=_TIMESTAMP,
    last_active=_REVISION,
    explicit=or_(
        bind_parameter("explicit", Boolean),
        func.coalesce(_was_explicit.correlate(messages).scalar_subquery(), false()),
    ),
    hidden_by=literal_column("0"),
    former_parents=null(),
)
_RECORD_DEACTIVATION = _build_copy_statement(
    messages,
    superseded,
    _IS_DISPLACED,
    superseded_by=_REVISION,
    superseded_at=_TIMESTAMP,
    cause=literal_column("'deactivated'"),
    body=_EMPTY,
)
_DELETE_DISPLACED = delete(messages).where(_IS_DISPLACED).returning(messages.c.id)


def _build_replacement_record(condition: Any) -> Any:
    statement = _build_copy_statement(
        branches,
        superseded,
        condition,
        superseded_by=_REVISION,
        superseded_at=_TIMESTAMP,
        cause=literal_column("'replaced'"),
        position=branches.c.ordinal,
    )
    # A message that was never active already has a history row of its revision, without the body.
    return statement.on_conflict_do_update(
        index_elements=superseded.primary_key,
        set_={name: statement.excluded[name] for name in ("body", "superseded_by", "superseded_at")},
    )


_RECORD_REPLACEMENT = IdStatement(branches, _build_replacement_record)
_DELETE_BRANCH_ROWS = IdStatement(branches, delete(branches).returning(branches.c.sequence).where)
_SET_HIDDEN = IdStatement(
    branches, update(branches).values(hidden_by=_REVISION).returning(branches.c.sequence).where
)
_SET_EXPLICIT = IdStatement(
    branches,
    update(branches).values(explicit=true()).where(~branches.c.explicit).returning(branches.c.id).where,
)
_SELECT_LAST_SEQUENCE = (
    select(branches.c.sequence)
    .where(match_thread(branches), branches.c.sequence.is_not(None))
    .order_by(branches.c.sequence.desc())
    .limit(_ONE)
)
_LOWER_SEARCH_POSITION = (
    update(threads)
    .where(match_thread(threads))
    .values(
        search_branch_position=case(
            (threads.c.search_branch_position <= _SEQUENCE, threads.c.search_branch_position), else_=_SEQUENCE
        )
    )
)
_SELECT_CHILD_IDS = select(branches.c.id).where(
    match_thread(branches), InList(branches.c.parent_id, bind_parameter("ids")), IS_VISIBLE
)

_CHILD_TABLES = (branches, drafts, tombstones)
_REATTACH_STATEMENTS = {
    table: update(table)
    .where(match_thread(table), table.c.parent_id == bind_parameter("id"))
    .values(parent_id=bind_parameter("parent_id"))
    for table in _CHILD_TABLES
}
_REATTACH_STATEMENTS[branches] = _REATTACH_STATEMENTS[branches].where(
    branches.c.role != bind_parameter("excluded_role")
)
_inactive_child = (
    select(branches.c.id)
    .where(match_thread(branches), branches.c.parent_id == UNNESTED_ID)
    .limit(_ONE)
    .correlate(UNNESTED_ID.table)
)
_SELECT_PARENT_IDS = union(
    # One index lookup per id. Given an IN list, PostgreSQL may scan all of the thread's branch rows.
    select(UNNESTED_ID).where(_inactive_child.scalar_subquery().is_not(None)),
    *(
        select(table.c.parent_id).where(match_thread(table), InList(table.c.parent_id, bind_parameter("ids")))
        for table in (drafts, tombstones)
    ),
)
_previous_id = (
    select(messages.c.id)
    .where(match_thread(messages), messages.c.position <= tombstones.c.position)
    .order_by(messages.c.position.desc())
    .limit(_ONE)
)
_SET_TOMBSTONE_PARENTS = (
    update(tombstones)
    .where(match_thread(tombstones), tombstones.c.parent_id.is_(None))
    .values(parent_id=func.coalesce(_previous_id.scalar_subquery(), _EMPTY))
)
_SELECT_RECORDED_PARENT = union_all(
    *(
        select(table.c.parent_id).where(match_thread(table), table.c.id == bind_parameter("id"))
        for table in (branches, drafts)
    )
)
_SELECT_LAST_HISTORY_ROW = (
    select(superseded.c.position, superseded.c.superseded_by)
    .where(match_thread(superseded), superseded.c.id == bind_parameter("id"), WAS_IN_TRANSCRIPT)
    .order_by(superseded.c.revision.desc())
    .limit(_ONE)
)
_earlier_rows = union_all(
    *(
        select(table.c.id, table.c.position).where(
            match_thread(table),
            table.c.position < bind_parameter("position"),
            table.c.revision < _REVISION,
            *more,
        )
        for table, *more in (
            (messages,),
            (superseded, superseded.c.superseded_by >= _REVISION, WAS_IN_TRANSCRIPT),
        )
    )
).subquery()
_SELECT_FORMER_PARENT = select(_earlier_rows.c.id).order_by(_earlier_rows.c.position.desc()).limit(_ONE)


async def mark_search_outdated(transaction: Transaction, thread_key: ThreadKey, sequence: int) -> None:
    """Record that the branch rows from `sequence` on must be indexed again."""
    await transaction.run_statement(_LOWER_SEARCH_POSITION, {**thread_key, "sequence": sequence})


async def _allocate_sequence(transaction: Transaction, thread_key: ThreadKey) -> int:
    rows = await transaction.run_statement(_SELECT_LAST_SEQUENCE, thread_key)
    sequence: int = rows[0][0] + 1 if rows else 0
    await mark_search_outdated(transaction, thread_key, sequence)
    return sequence


async def _change_branch_rows(
    transaction: Transaction, thread_key: ThreadKey, statement: IdStatement, ids: Sequence[str], **params: Any
) -> None:
    if rows := await statement.run_for_ids(transaction, thread_key, ids, **params):
        await mark_search_outdated(transaction, thread_key, min([sequence for (sequence,) in rows]))


async def deactivate_rows(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    position: int,
    parent_id: str,
    *,
    explicit: bool,
) -> None:
    """Move the transcript's rows after `position` to a branch below `parent_id`, in `header.revision`."""
    if header.erased:
        # A tombstone without a parent id is located by its position, which is valid on this path only.
        await transaction.run_statement(_SET_TOMBSTONE_PARENTS, thread_key)
    params = {
        **thread_key,
        "position": position,
        "parent_id": parent_id,
        "explicit": explicit,
        "revision": header.revision,
        "updated_at": header.updated_at,
        "sequence": await _allocate_sequence(transaction, thread_key),
    }
    await transaction.run_statement(_COPY_TO_BRANCHES, params)
    await transaction.run_statement(_RECORD_DEACTIVATION, params)
    ids = [row_id for (row_id,) in await transaction.run_statement(_DELETE_DISPLACED, params)]
    await delete_nodes(transaction, thread_key, ids)


async def claim_branch_rows(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    old_rows: Mapping[str, BranchRow],
    new_rows: Sequence[MessageRow],
) -> None:
    """Delete the branch rows that `new_rows` replace, keeping their sibling order and any other content."""
    pairs = [(old_rows[row.id], row) for row in new_rows if row.id in old_rows]
    if replaced_ids := [old.id for old, new in pairs if old.version != new.version]:
        await _RECORD_REPLACEMENT.run_for_ids(
            transaction, thread_key, replaced_ids, revision=header.revision, updated_at=header.updated_at
        )
    await _change_branch_rows(transaction, thread_key, _DELETE_BRANCH_ROWS, [old.id for old, _ in pairs])
    node_rows = [
        (new.owner, new.thread_id, old.id, old.ordinal, bool(old.explicit))
        for old, new in pairs
        if old.explicit or old.ordinal != new.position
    ]
    if node_rows:
        await transaction.insert(nodes, node_rows)


async def mark_explicit(transaction: Transaction, thread_key: ThreadKey, ids: Sequence[str]) -> bool:
    """Make the inactive messages in `ids` explicit. Return True if any was not."""
    return bool(await _SET_EXPLICIT.run_for_ids(transaction, thread_key, ids))


async def insert_inactive_rows(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    rows: Sequence[MessageRow],
    parent_id: str,
) -> None:
    """Store `rows` as an explicit branch below `parent_id` that has never been active."""
    first_sequence = await _allocate_sequence(transaction, thread_key)
    branch_rows, history_rows = [], []
    for sequence, row in enumerate(rows, first_sequence):
        values = row._asdict() | {"parent_id": parent_id, "ordinal": row.position, "sequence": sequence}
        values |= {"updated_at": header.updated_at, "last_active": 0, "explicit": True, "hidden_by": 0}
        values["former_parents"] = None
        branch_rows.append(tuple([values[column.name] for column in branches.c]))
        # The log is derived from history rows, and a switch deletes the branch row.
        values |= {"superseded_by": row.revision, "superseded_at": header.updated_at}
        values |= {"cause": "inactive", "body": ""}
        history_rows.append(tuple([values[column.name] for column in superseded.c]))
        parent_id = row.id
    await insert_message_rows(transaction, branches, branch_rows)
    await transaction.insert(superseded, history_rows)


async def reattach_children(
    transaction: Transaction, thread_key: ThreadKey, message_id: str, parent_id: str, excluded_role: str = ""
) -> None:
    """Move the inactive children, drafts and tombstones of `message_id` to `parent_id`."""
    params = {**thread_key, "id": message_id, "parent_id": parent_id, "excluded_role": excluded_role}
    for statement in _REATTACH_STATEMENTS.values():
        await transaction.run_statement(statement, params)


async def read_referenced_ids(transaction: Transaction, thread_key: ThreadKey, ids: list[str]) -> set[str]:
    """Return those of `ids` that are the parent of an inactive message, a draft or a tombstone."""
    rows = await transaction.run_statement(_SELECT_PARENT_IDS, {**thread_key, "ids": ids})
    return {parent_id for (parent_id,) in rows}


async def detach_message(transaction: Transaction, thread_key: ThreadKey, message_id: str) -> str:
    """Reattach a message's children to its parent, delete its branch and node rows, and return the parent id.

    The message may be active, inactive, hidden, removed or a draft. Its other rows are left to the caller.
    """
    parent_id = await _find_parent_id(transaction, thread_key, message_id)
    await reattach_children(transaction, thread_key, message_id, parent_id)
    await _change_branch_rows(transaction, thread_key, _DELETE_BRANCH_ROWS, [message_id])
    await delete_nodes(transaction, thread_key, [message_id])
    return parent_id


async def _find_parent_id(transaction: Transaction, thread_key: ThreadKey, message_id: str) -> str:
    params = {**thread_key, "id": message_id}
    location = await locate_message(transaction, thread_key, message_id)
    if location and location.is_active:
        return await read_previous_id(transaction, thread_key, location.position)
    for (parent_id,) in await transaction.run_statement(_SELECT_RECORDED_PARENT, params):
        if parent_id is not None:
            return str(parent_id)
    for position, revision in await transaction.run_statement(_SELECT_LAST_HISTORY_ROW, params):
        params = {**thread_key, "position": position, "revision": revision}
        rows = await transaction.run_statement(_SELECT_FORMER_PARENT, params)
        return rows[0][0] if rows else ROOT_ID
    return await read_previous_id(transaction, thread_key, MAX_INT64)


async def hide_descendants(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, parent_ids: list[str]
) -> None:
    """Hide the branches below the messages that `header.revision` rewinds."""
    if not await transaction.run_statement(_SELECT_CHILD_IDS, {**thread_key, "ids": parent_ids}):
        return
    rows = [row for row in await read_branch_rows(transaction, thread_key) if not row.hidden_by]
    ids = _find_descendant_ids(rows, set(parent_ids))
    await _change_branch_rows(transaction, thread_key, _SET_HIDDEN, ids, revision=header.revision)


async def reveal_descendants(
    transaction: Transaction, thread_key: ThreadKey, transcript_ids: Sequence[str], revision: int
) -> bool:
    """Undo the rewinds after `revision` for the branches whose parent is in the tree. Return True if any."""
    rows = await read_branch_rows(transaction, thread_key)
    tree_ids = {ROOT_ID, *transcript_ids, *(row.id for row in rows if not row.hidden_by)}
    ids = _find_descendant_ids([row for row in rows if row.hidden_by > revision], tree_ids)
    await _change_branch_rows(transaction, thread_key, _SET_HIDDEN, ids, revision=0)
    return bool(ids)


def _find_descendant_ids(rows: Sequence[BranchRow], ancestor_ids: Container[str]) -> list[str]:
    child_ids = defaultdict(list)
    for row in rows:
        child_ids[row.parent_id].append(row.id)
    pending_ids = [parent_id for parent_id in child_ids if parent_id in ancestor_ids]
    descendant_ids: list[str] = []
    while pending_ids:
        ids = child_ids.pop(pending_ids.pop(), [])
        descendant_ids += ids
        pending_ids += ids
    return descendant_ids
