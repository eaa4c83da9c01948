"""Write the branches of an imported conversation, and merge a later export of it by message id."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import false, null, select, true, union_all

from threadstore.database.protocol import Transaction
from threadstore.database.statements import match_thread
from threadstore.database.tables import ROOT_ID, branches, messages, superseded, threads, tombstones
from threadstore.messages.models import validate_messages
from threadstore.messages.serialization import decode_json
from threadstore.storage.branches import create_branch
from threadstore.storage.erasure.imported import SUMMARIES_FIELD
from threadstore.storage.headers import ThreadHeader, ThreadKey
from threadstore.storage.metadata import decode_or_none
from threadstore.storage.paths import IS_VISIBLE, read_previous_id
from threadstore.storage.tree import insert_inactive_rows
from threadstore.storage.writes import MessageRow
from threadstore.transfer.sources.tree import HIDDEN_FIELD
from threadstore.transfer.sources.values import omit_keys
from threadstore.transfer.staging import StagedConversation
from threadstore.validation import MAX_INT64

_SELECT_STORED_MESSAGES = union_all(
    *(
        select(table.c.id, version, fields, is_in_tree).where(match_thread(table))
        for table, version, fields, is_in_tree in (
            (messages, messages.c.version, messages.c.fields, true()),
            (branches, branches.c.version, branches.c.fields, IS_VISIBLE),
            (superseded, superseded.c.version, superseded.c.fields, false()),
            (tombstones, tombstones.c.version, null(), false()),
        )
    )
)
_SELECT_PRUNE_STATE = select(threads.c.pruned, threads.c.prune_count).where(match_thread(threads))


class AddedCounts(NamedTuple):
    active: int
    inactive: int


def _iterate_chains(rows: Iterable[tuple[str, MessageRow]]) -> Iterator[tuple[str, list[MessageRow]]]:
    """Group (parent id, row) pairs in preorder into paths, and yield each with the id of its parent."""
    chain_parent_id, chain = ROOT_ID, list[MessageRow]()
    for parent_id, row in rows:
        if chain and chain[-1].id == parent_id:
            chain.append(row)
            continue
        if chain:
            yield chain_parent_id, chain
        chain_parent_id, chain = parent_id, [row]
    if chain:
        yield chain_parent_id, chain


async def insert_branches(
    transaction: Transaction, key: ThreadKey, header: ThreadHeader, conversation: StagedConversation
) -> None:
    """Store the inactive messages of a thread that was just created with `header`."""
    rows = (
        (parent_id, row._replace(**key, revision=header.revision))
        for parent_id, row in conversation.iterate_inactive_rows()
    )
    for parent_id, chain in _iterate_chains(rows):
        await insert_inactive_rows(transaction, key, header, chain, parent_id)


def _is_stored(row: MessageRow, fields_by_version: dict[str, str | None]) -> bool:
    """Return True if a stored version has the content of `row`, or was converted from the same original."""
    if row.version in fields_by_version or "" in fields_by_version:  # A pruned version is empty.
        return True
    originals = omit_keys(decode_json(row.fields or "{}"), HIDDEN_FIELD, SUMMARIES_FIELD).items()
    stored_fields = (decode_or_none(fields) for fields in fields_by_version.values() if fields)
    return bool(originals) and any(
        isinstance(fields, dict) and originals <= fields.items() for fields in stored_fields
    )


async def merge_tree(
    transaction: Transaction, key: ThreadKey, header: ThreadHeader, conversation: StagedConversation
) -> AddedCounts | None:
    """Add the messages that the locked thread has never had. Return None, and write nothing, on a conflict.

    The transcript follows the export's active branch only if that has new messages, and the stored
    transcript ends in a message of the export.
    """
    active_rows = list(conversation.iterate_rows())
    parent_ids = [ROOT_ID, *(row.id for row in active_rows)]
    rows = [*zip(parent_ids, active_rows, strict=False), *conversation.iterate_inactive_rows()]
    rows.sort(key=lambda pair: pair[1].position)
    stored_rows = await transaction.run_statement(_SELECT_STORED_MESSAGES, key)
    stored_contents: dict[str, dict[str, str | None]] = defaultdict(dict)
    for message_id, version, fields, _ in stored_rows:
        stored_contents[message_id][version] = fields
    new_rows = [(parent_id, row) for parent_id, row in rows if row.id not in stored_contents]
    new_ids = {row.id for _, row in new_rows}
    for parent_id, row in rows:
        contents = stored_contents.get(row.id)
        if contents and (parent_id in new_ids or not _is_stored(row, contents)):
            return None
    if not new_rows:
        return AddedCounts(0, 0)
    tree_ids = {ROOT_ID, *new_ids, *map(itemgetter(0), filter(itemgetter(3), stored_rows))}
    [prune_state] = await transaction.run_statement(_SELECT_PRUNE_STATE, key)
    # After an erase or a prune, a missing message may have been removed deliberately.
    if (
        (stored_rows and len(new_rows) == len(rows))
        or header.erased
        or (any(prune_state) and header.rewritten)
        or any(parent_id not in tree_ids for parent_id, _ in new_rows)
    ):
        return None
    stored_leaf_id = await read_previous_id(transaction, key, MAX_INT64)
    is_following = parent_ids[-1] in new_ids and stored_leaf_id in {ROOT_ID, *(row.id for _, row in rows)}
    active_ids = set(parent_ids) & new_ids if is_following else set()
    for parent_id, chain in _iterate_chains(new_rows):
        batch = validate_messages(map(conversation.decode_row, chain))
        await create_branch(transaction, key, batch, parent_id, activate=False)
    if is_following:
        await create_branch(transaction, key, [], parent_ids[-1], activate=True)
    return AddedCounts(len(active_ids), len(new_ids) - len(active_ids))
