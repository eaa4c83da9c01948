"""The nodes table, which keeps the sibling order of messages that have no branch row."""

from collections.abc import Mapping, Sequence

from sqlalchemy import delete, false, select
from sqlalchemy.dialects.postgresql import insert

from threadstore.database.protocol import Transaction
from threadstore.database.tables import messages, nodes
from threadstore.storage.headers import ThreadKey
from threadstore.storage.id_lookups import IdStatement
from threadstore.storage.writes import IS_LISTED_ROW

_DELETE_NODES = IdStatement(nodes, delete(nodes).where)
_PRESERVE_ORDINALS = (
    insert(nodes)
    .from_select(
        nodes.c.keys(),
        select(messages.c.owner, messages.c.thread_id, messages.c.id, messages.c.position, false()).where(
            IS_LISTED_ROW
        ),
    )
    .on_conflict_do_nothing()
)
_SELECT_NODE_IDS = IdStatement(nodes, select(nodes.c.id).where)


async def delete_nodes(transaction: Transaction, thread_key: ThreadKey, ids: Sequence[str]) -> None:
    await _DELETE_NODES.run_for_ids(transaction, thread_key, ids)


async def insert_missing_nodes(
    transaction: Transaction, thread_key: ThreadKey, ordinals: Mapping[str, int]
) -> None:
    """Record the sibling order of each message in `ordinals`, unless it is already recorded."""
    rows = await _SELECT_NODE_IDS.run_for_ids(transaction, thread_key, list(ordinals))
    recorded_ids = {row_id for (row_id,) in rows}
    node_rows = [
        (thread_key["owner"], thread_key["thread_id"], message_id, ordinal, False)
        for message_id, ordinal in ordinals.items()
        if message_id not in recorded_ids
    ]
    if node_rows:
        await transaction.insert(nodes, node_rows)


async def preserve_ordinals(
    transaction: Transaction, thread_key: ThreadKey, ids: list[str], min_position: int
) -> None:
    """Record the sibling order of transcript rows that are about to lose their positions."""
    if ids:
        await transaction.run_statement(_PRESERVE_ORDINALS, {**thread_key, "ids": ids, "start": min_position})
