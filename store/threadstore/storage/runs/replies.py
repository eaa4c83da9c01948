"""Store a run's messages below its leaf, inside a transaction that holds the thread's lock."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import msgspec
from sqlalchemy import literal_column, select, union_all

from threadstore.database.protocol import Database, Operation, Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import ROOT_ID, branches, superseded
from threadstore.messages.models import (
    Message,
    ValidatedMessage,
    generate_id,
    reject_duplicate_ids,
    validate_messages,
)
from threadstore.messages.serialization import decode_json, encode_json
from threadstore.storage import paths, tree
from threadstore.storage.append import append_messages, build_appended_rows
from threadstore.storage.branches import create_branch
from threadstore.storage.erasure.redaction import redact_batch
from threadstore.storage.headers import ThreadHeader, ThreadKey
from threadstore.storage.tombstones import read_tombstones
from threadstore.storage.writes import WriteOutcome, WriteResult, commit_changes
from threadstore.timestamps import get_current_microseconds
from threadstore.validation import MAX_INT64

_SELECT_REMOVED_MESSAGE = union_all(
    *(
        select(table.c.id).where(
            match_thread(table), table.c.id == bind_parameter("id"), table.c.version != literal_column("''")
        )
        for table in (superseded, branches)
    )
)


class _TransactionWriter:
    """The part of `Database` that an append of at least one message uses, on an open transaction."""

    autocommit_writer = None

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction

    async def write[R](self, operation: Operation[R], *, repeatable: bool = False) -> R:
        return await operation(self._transaction)


async def append_in_transaction(
    transaction: Transaction, thread_key: ThreadKey, batch: Sequence[ValidatedMessage]
) -> WriteOutcome:
    writer = cast(Database, _TransactionWriter(transaction))
    return await append_messages(writer, thread_key, batch, None, None, None)


async def read_transcript_end(transaction: Transaction, thread_key: ThreadKey) -> str:
    """Return the id of the transcript's last message, or `ROOT_ID`."""
    return await paths.read_previous_id(transaction, thread_key, MAX_INT64)


def list_stored_ids(result: WriteResult) -> list[str]:
    skipped_ids = set(result.skipped_ids)
    return [message_id for message_id in result.ids if message_id not in skipped_ids]


class StoredReply(NamedTuple):
    result: WriteResult
    header: ThreadHeader
    is_in_tree: bool = True
    """False if the leaf was removed, so that the reply is hidden, or pruned, so that nothing is stored."""


async def store_reply(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    batch: Sequence[ValidatedMessage],
    leaf_id: str,
    *,
    may_extend_transcript: bool,
) -> StoredReply:
    """Store `batch` below `leaf_id`, as an inactive branch unless the transcript ends there."""
    if may_extend_transcript and await read_transcript_end(transaction, thread_key) == leaf_id:
        return StoredReply(*await append_in_transaction(transaction, thread_key, batch))
    if leaf_id == ROOT_ID or await paths.locate_message(transaction, thread_key, leaf_id):
        return StoredReply(*await create_branch(transaction, thread_key, batch, leaf_id, activate=False))
    result = WriteResult(header.revision, [])
    if await transaction.run_statement(_SELECT_REMOVED_MESSAGE, {**thread_key, "id": leaf_id}):
        result, header = await _store_hidden_reply(transaction, thread_key, header, batch, leaf_id)
    return StoredReply(result, header, is_in_tree=False)


async def _store_hidden_reply(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    batch: Sequence[ValidatedMessage],
    leaf_id: str,
) -> WriteOutcome:
    """Store `batch` below a removed message, as a hidden branch that `restore` brings back with it."""
    batch = await redact_batch(transaction, thread_key, header, batch)
    now = get_current_microseconds()
    rows = build_appended_rows(thread_key, header, [(generate_id(), message) for message in batch], now)
    header = header.apply_changes(
        message_delta=0,
        token_delta=0,
        prefix=header.prefix,
        updated_at=now,
        last_position=rows[-1].position,
        is_branched=True,
    )
    await tree.insert_inactive_rows(transaction, thread_key, header, rows, leaf_id)
    await tree.hide_descendants(transaction, thread_key, header, [leaf_id])
    await commit_changes(transaction, thread_key, header, [])
    return WriteResult(header.revision, [row.id for row in rows], inserted=len(rows)), header


async def replace_used_ids(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, batch: Sequence[ValidatedMessage]
) -> list[ValidatedMessage]:
    """Give a new id to each message whose id is in use, for a write that no caller could correct."""
    erased_ids = {tombstone.id for tombstone in await read_tombstones(transaction, thread_key, header)}
    messages = []
    for message in batch:
        is_used = message.id is not None and (
            message.id in erased_ids or await paths.locate_message(transaction, thread_key, message.id)
        )
        messages.append(msgspec.structs.replace(message, id=generate_id()) if is_used else message)
    return messages


def encode_partial_reply(messages: Any) -> str | None:
    """Validate a list of messages, a message or None, and return its JSON for `decode_partial_reply`."""
    if not messages:
        return None
    batch = validate_messages(messages if isinstance(messages, list | tuple) else [messages])
    reject_duplicate_ids(batch)
    return encode_json(
        [(message.id, *(message.envelope or (False, None)), message.body) for message in batch]
    )


def decode_partial_reply(text: str | None) -> list[ValidatedMessage]:
    """Return the messages of a partial reply, each with `fields["interrupted"]`."""
    return validate_messages(
        Message(decode_json(body), id, pinned, decode_json(fields or "{}") | {"interrupted": True})
        for id, pinned, fields, body in decode_json((text or "[]").partition("\n")[0])
    )
