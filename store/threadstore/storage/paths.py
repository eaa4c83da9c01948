"""Reads of a thread's tree: inactive rows, the path to any message, siblings and branch points.

A walk along a branch is a recursive query whose step is a scalar subquery. As a join, PostgreSQL could scan
all of the thread's branch rows at each step.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, Text, cast, false, func, literal_column, select, true, union_all

from threadstore.concurrency import map_in_batches
from threadstore.database.protocol import Database, Reader, Rows, Transaction
from threadstore.database.statements import UNLIMITED, bind_parameter, match_thread
from threadstore.database.tables import ROOT_ID, branches, messages, nodes
from threadstore.errors import CorruptData
from threadstore.messages.diff import POSITION_GAP
from threadstore.messages.models import Message, Origin
from threadstore.messages.serialization import compute_prefix_hash, format_prefix_hash
from threadstore.storage.attachments import fetch_with_media, restore_media
from threadstore.storage.headers import ORIGIN_COLUMNS, ThreadHeader, ThreadKey, read_header
from threadstore.storage.id_lookups import IdStatement
from threadstore.storage.reads import (
    SELECT_TRANSCRIPT,
    build_messages,
    build_missing_message_error,
    get_message_columns,
)
from threadstore.validation import MAX_INT64, validate_identifier


class BranchRow(NamedTuple):
    """An inactive message without its body. The field names are column names."""

    id: str
    parent_id: str
    version: str
    ordinal: int
    role: str
    tokens: int
    pinned: bool
    created_at: int
    fields: str | None
    explicit: bool
    hidden_by: int
    revision: int
    last_active: int


class ActiveRow(NamedTuple):
    """A message of the transcript without its body. The field names are column names."""

    id: str
    version: str
    position: int
    tokens: int


class MessageLocation(NamedTuple):
    is_active: bool
    position: int
    """The ordinal, if the message is inactive."""
    version: str


@dataclass(frozen=True, slots=True)
class MessagePath:
    """The path to a message: the transcript's rows up to `shared_position`, followed by `inactive_rows`."""

    shared_id: str
    """The last message that the path shares with the transcript, or `ROOT_ID`."""
    shared_position: int
    inactive_rows: list[BranchRow]
    positions: list[int]
    """The positions that `inactive_rows` get if they become active."""
    displaced_rows: list[ActiveRow]
    """The transcript's rows after `shared_position`."""
    header: ThreadHeader
    """The thread's header, with the totals and the prefix hash of the path."""


_ONE: Any = literal_column("1")
_ID = bind_parameter("id", Text)
IS_VISIBLE = branches.c.hidden_by == literal_column("0")


def _build_ordinal_column(active_rows: Any) -> ColumnElement[int]:
    ordinal = select(nodes.c.ordinal).where(match_thread(nodes), nodes.c.id == active_rows.c.id)
    return func.coalesce(ordinal.correlate(active_rows).scalar_subquery(), active_rows.c.position)


ACTIVE_ORDINAL = _build_ordinal_column(messages)
"""The sort key of a row of the messages table among its siblings."""


def _build_position_query(message_id: Any) -> Select[Any]:
    source = messages.alias("located")
    return select(source.c.position).where(match_thread(source), source.c.id == message_id)


def _build_last_child_query(parent_id: Any) -> Select[Any]:
    return (
        select(branches.c.id)
        .where(match_thread(branches), branches.c.parent_id == parent_id, IS_VISIBLE)
        .order_by(branches.c.last_active.desc(), branches.c.ordinal.desc())
        .limit(_ONE)
    )


def _build_parent_query(message_id: Any) -> Select[Any]:
    return select(branches.c.parent_id).where(match_thread(branches), branches.c.id == message_id, IS_VISIBLE)


def _build_walk_query(build_step_query: Any) -> Select[Any]:
    """Return a query for the ids that repeated steps reach from `params["id"]`, including that id."""
    # The first term must have the collation of the id columns. UNION ends the walk at a corrupt cycle.
    first_id = func.coalesce(cast(_ID, Text), select(branches.c.id).where(false()).scalar_subquery())
    walk = select(first_id.label("id")).cte("walk", recursive=True)
    step = build_step_query(walk.c.id).correlate(walk).scalar_subquery()
    walk = walk.union(select(step).select_from(walk).where(walk.c.id.is_not(None)))
    return select(walk.c.id).where(walk.c.id.is_not(None))


_SELECT_ANCESTOR_IDS = _build_walk_query(_build_parent_query)
_descendant_ids = _build_walk_query(_build_last_child_query)
_SELECT_LAST_ACTIVE_LEAF = _descendant_ids.where(
    _build_last_child_query(_descendant_ids.selected_columns.id).scalar_subquery().is_(None)
)
_SELECT_LAST_CHILD = _build_last_child_query(_ID)
_SELECT_INACTIVE_PARENT = _build_parent_query(_ID)

_select_branch_columns = select(*(branches.c[name] for name in BranchRow._fields))
_SELECT_BRANCH_ROWS = _select_branch_columns.where(match_thread(branches))
_SELECT_BRANCH_ROWS_BY_ID = IdStatement(branches, _select_branch_columns.where)
_SELECT_INACTIVE_MESSAGES = IdStatement(branches, select(*get_message_columns(branches)).where)
_children = branches.alias("children")
IS_INACTIVE_LEAF = IS_VISIBLE & (
    select(_children.c.id)
    .where(_children.c.owner == branches.c.owner, _children.c.thread_id == branches.c.thread_id)
    .where(_children.c.parent_id == branches.c.id, _children.c.hidden_by == literal_column("0"))
    .limit(_ONE)
    .scalar_subquery()
    .is_(None)
)
_SELECT_LEAVES = (
    select(*get_message_columns(branches), *ORIGIN_COLUMNS)
    .where(match_thread(branches), IS_INACTIVE_LEAF)
    .order_by(branches.c.ordinal, branches.c.id)
)
_SELECT_TREE_MESSAGE = union_all(
    *(
        select(*get_message_columns(table), *ORIGIN_COLUMNS).where(
            match_thread(table), table.c.id == _ID, *more
        )
        for table, *more in ((messages,), (branches, IS_VISIBLE))
    )
)
_SELECT_LOCATION = union_all(
    select(true(), messages.c.position, messages.c.version).where(
        match_thread(messages), messages.c.id == _ID
    ),
    select(false(), branches.c.ordinal, branches.c.version).where(
        match_thread(branches), branches.c.id == _ID, IS_VISIBLE
    ),
)
_SELECT_LATER_ROWS = (
    select(*(messages.c[name] for name in ActiveRow._fields))
    .where(match_thread(messages), messages.c.position > bind_parameter("position"))
    .order_by(messages.c.position)
    .limit(UNLIMITED)
)
SELECT_PREVIOUS_ID = (
    select(messages.c.id)
    .where(match_thread(messages), messages.c.position < bind_parameter("position"))
    .order_by(messages.c.position.desc())
    .limit(_ONE)
)
_SELECT_SHARED_MESSAGES = SELECT_TRANSCRIPT.where(messages.c.position <= bind_parameter("position"))


def _build_active_child_query(parent_id: Any, *columns: Any) -> Select[Any]:
    """Return a query for the transcript's row after `parent_id`. It has no rows if that is inactive."""
    root_position: Any = select(literal_column(str(-MAX_INT64))).where(parent_id == literal_column("''"))
    parent_position = func.coalesce(
        _build_position_query(parent_id).correlate(branches).scalar_subquery(),
        root_position.correlate(branches).scalar_subquery(),
    )
    return (
        select(*columns)
        .select_from(messages)
        .where(match_thread(messages), messages.c.position > parent_position)
        .order_by(messages.c.position)
        .limit(_ONE)
    )


_SELECT_CHILDREN = union_all(
    select(_build_active_child_query(_ID, *get_message_columns(messages), ACTIVE_ORDINAL).subquery()),
    select(*get_message_columns(branches), branches.c.ordinal).where(
        match_thread(branches), branches.c.parent_id == _ID, IS_VISIBLE
    ),
)
_inactive_rows = (
    select(
        branches.c.id,
        branches.c.ordinal,
        _build_active_child_query(branches.c.parent_id, messages.c.position)
        .scalar_subquery()
        .label("sibling_position"),
    )
    .where(match_thread(branches), IS_VISIBLE)
    .cte("inactive")
    .prefix_with("MATERIALIZED", dialect="postgresql")
)
_IS_ACTIVE_SIBLING = match_thread(messages) & (messages.c.position == _inactive_rows.c.sibling_position)
_SELECT_BRANCH_POINTS = (
    select(
        *(
            select(column).where(_IS_ACTIVE_SIBLING).scalar_subquery()
            for column in (messages.c.id, ACTIVE_ORDINAL)
        ),
        _inactive_rows.c.id,
        _inactive_rows.c.ordinal,
    )
    .where(_inactive_rows.c.sibling_position.is_not(None))
    .order_by(_inactive_rows.c.sibling_position)
)


async def locate_message(reader: Reader, thread_key: ThreadKey, message_id: str) -> MessageLocation | None:
    """Return the location of a message on any branch, or None if the tree does not contain it."""
    rows = await reader.run_statement(_SELECT_LOCATION, {**thread_key, "id": message_id})
    return next((MessageLocation(bool(is_active), *rest) for is_active, *rest in rows), None)


async def require_location(reader: Reader, thread_key: ThreadKey, message_id: str) -> MessageLocation:
    """Return the location of a message on any branch, or raise `NotFound`."""
    if (location := await locate_message(reader, thread_key, message_id)) is None:
        raise build_missing_message_error(thread_key, message_id)
    return location


async def read_tree_row(reader: Reader, thread_key: ThreadKey, message_id: str) -> Sequence[Any]:
    """Return the row of a message on any branch, for `build_partial_transcript`, or raise `NotFound`."""
    params = {**thread_key, "id": validate_identifier(message_id, "A message id")}
    if not (rows := await fetch_with_media(reader, _SELECT_TREE_MESSAGE, params)):
        raise build_missing_message_error(thread_key, message_id)
    return rows[0]


async def read_branch_rows(
    reader: Reader, thread_key: ThreadKey, ids: Sequence[str] | None = None
) -> list[BranchRow]:
    """Return the thread's branch rows, including hidden ones, or only those with one of `ids`."""
    if ids is None:
        return list(map(BranchRow._make, await reader.fetch_rows(_SELECT_BRANCH_ROWS, thread_key)))
    return list(map(BranchRow._make, await _SELECT_BRANCH_ROWS_BY_ID.run_for_ids(reader, thread_key, ids)))


async def read_inactive_rows(reader: Reader, thread_key: ThreadKey, ids: Sequence[str]) -> Rows:
    """Return the columns of `get_message_columns` for inactive messages, in the order of `ids`."""
    rows = await _SELECT_INACTIVE_MESSAGES.run_for_ids(reader, thread_key, ids)
    rows_by_id = {row[1]: row for row in rows}
    return [rows_by_id[message_id] for message_id in ids]


async def read_later_rows(reader: Reader, thread_key: ThreadKey, position: int) -> list[ActiveRow]:
    rows = await reader.run_statement(_SELECT_LATER_ROWS, {**thread_key, "position": position})
    return list(map(ActiveRow._make, rows))


async def read_previous_id(reader: Reader, thread_key: ThreadKey, position: int) -> str:
    """Return the id of the transcript's last row before `position`, or `ROOT_ID` if there is none."""
    rows = await reader.run_statement(SELECT_PREVIOUS_ID, {**thread_key, "position": position})
    return rows[0][0] if rows else ROOT_ID


async def read_parent_id(reader: Reader, thread_key: ThreadKey, message_id: str) -> str:
    """Return the id of the parent of a message on any branch, or raise `NotFound`."""
    location = await require_location(reader, thread_key, message_id)
    if location.is_active:
        return await read_previous_id(reader, thread_key, location.position)
    [(parent_id,)] = await reader.run_statement(_SELECT_INACTIVE_PARENT, {**thread_key, "id": message_id})
    return str(parent_id)


async def has_inactive_children(reader: Reader, thread_key: ThreadKey, parent_id: str) -> bool:
    return bool(await reader.run_statement(_SELECT_LAST_CHILD, {**thread_key, "id": parent_id}))


async def find_last_active_leaf(reader: Reader, thread_key: ThreadKey, message_id: str) -> str:
    """Descend from a message that has no active child, taking the most recently active child at each step."""
    rows = await reader.run_statement(_SELECT_LAST_ACTIVE_LEAF, {**thread_key, "id": message_id})
    if not rows:
        raise _build_broken_branch_error(thread_key, message_id)
    return str(rows[0][0])


def _build_broken_branch_error(thread_key: ThreadKey, message_id: str) -> CorruptData:
    return CorruptData(
        f"Thread {thread_key['thread_id']!r} is corrupt: the parent ids of message {message_id!r} do not "
        "lead to the transcript. Run `threadstore verify`."
    )


async def read_path(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, leaf_id: str
) -> MessagePath:
    """Return the path to `leaf_id`, which may be `ROOT_ID`. Only the rows after the branch point are read.

    Raises:
        NotFound: The tree has no message `leaf_id`.
    """
    shared_id, inactive_rows = leaf_id, list[BranchRow]()
    location = None if leaf_id == ROOT_ID else await require_location(transaction, thread_key, leaf_id)
    if location and not location.is_active:
        ancestors = await transaction.run_statement(_SELECT_ANCESTOR_IDS, {**thread_key, "id": leaf_id})
        rows = await read_branch_rows(transaction, thread_key, [row_id for (row_id,) in ancestors])
        rows_by_id = {row.id: row for row in rows if not row.hidden_by}
        while row := rows_by_id.pop(shared_id, None):
            inactive_rows.append(row)
            shared_id = row.parent_id
        inactive_rows.reverse()
        location = await locate_message(transaction, thread_key, shared_id)
        if shared_id != ROOT_ID and not (location and location.is_active):
            raise _build_broken_branch_error(thread_key, leaf_id)
    shared_position = location.position if location else -MAX_INT64
    displaced_rows = await read_later_rows(transaction, thread_key, shared_position)

    # A row returns to its first position where the order allows it, so that cursors stay valid.
    positions, position, last_position = [], shared_position, header.last_position
    for row in inactive_rows:
        position = row.ordinal if row.ordinal > position else last_position + POSITION_GAP
        last_position = max(last_position, position)
        positions.append(position)
    shared_count = header.message_count - len(displaced_rows)
    displaced_hash = compute_prefix_hash([row.version for row in displaced_rows], shared_count)
    inactive_hash = compute_prefix_hash([row.version for row in inactive_rows], shared_count)
    path_header = header._replace(
        message_count=shared_count + len(inactive_rows),
        tokens=header.tokens
        - sum([row.tokens for row in displaced_rows])
        + sum([row.tokens for row in inactive_rows]),
        prefix_hash=format_prefix_hash(header.prefix - displaced_hash + inactive_hash),
        last_position=last_position,
    )
    return MessagePath(shared_id, shared_position, inactive_rows, positions, displaced_rows, path_header)


async def load_path(database: Database, thread_key: ThreadKey, leaf_id: str) -> list[Message]:
    """Return the messages from the root to `leaf_id`."""

    async def read_rows(transaction: Transaction) -> tuple[ThreadHeader, Rows]:
        header = await read_header(transaction, thread_key)
        path = await read_path(transaction, thread_key, header, leaf_id)
        params = {**thread_key, "position": path.shared_position}
        shared_rows = await transaction.fetch_rows(_SELECT_SHARED_MESSAGES, params)
        inactive_ids = [row.id for row in path.inactive_rows]
        rows = [*shared_rows, *await read_inactive_rows(transaction, thread_key, inactive_ids)]
        return header, await restore_media(transaction, thread_key, rows)

    header, rows = await database.read(read_rows)
    origin = build_origin(database, thread_key, header, whole=True)
    return await map_in_batches(rows, lambda batch, _: build_messages(batch, thread_key["thread_id"], origin))


def build_origin(database: Database, thread_key: ThreadKey, header: ThreadHeader, *, whole: bool) -> Origin:
    address = (database.name, thread_key["owner"], thread_key["thread_id"])
    return Origin(address, header.incarnation, header.revision, whole)


async def load_siblings(database: Database, thread_key: ThreadKey, message_id: str) -> list[Message]:
    """Return the messages that have the parent of `message_id`, oldest first."""

    async def read_rows(transaction: Transaction) -> tuple[ThreadHeader, Rows]:
        parent_id = await read_parent_id(transaction, thread_key, message_id)
        rows = await fetch_with_media(transaction, _SELECT_CHILDREN, {**thread_key, "id": parent_id})
        return await read_header(transaction, thread_key), rows

    header, rows = await database.read(read_rows)
    sorted_rows = [row[:-1] for row in sorted(rows, key=lambda row: (row[-1], row[1]))]
    origin = build_origin(database, thread_key, header, whole=False)
    return build_messages(sorted_rows, thread_key["thread_id"], origin)


async def read_leaf_rows(reader: Reader, thread_key: ThreadKey) -> Rows:
    """Return the inactive messages that have no children, oldest first, for `build_partial_transcript`."""
    return await fetch_with_media(reader, _SELECT_LEAVES, thread_key)


async def read_branch_points(reader: Reader, thread_key: ThreadKey) -> dict[str, list[str]]:
    """Map each transcript message that has siblings to all of their ids, oldest first."""
    ordinals: dict[str, dict[str, int]] = defaultdict(dict)
    rows = await reader.run_statement(_SELECT_BRANCH_POINTS, thread_key)
    for active_id, active_ordinal, sibling_id, sibling_ordinal in rows:
        ordinals[active_id] |= {active_id: active_ordinal, sibling_id: sibling_ordinal}
    return {
        active_id: [row_id for _, row_id in sorted(zip(siblings.values(), siblings, strict=True))]
        for active_id, siblings in ordinals.items()
    }
