"""Merge changes into the fields of a thread or a message, without a revision or a copy of the body."""

from copy import replace
from typing import Any

from sqlalchemy import Table, select, update

from threadstore.database.protocol import Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import branches, messages, threads
from threadstore.errors import InvalidMessage
from threadstore.messages.models import ValidatedMessage, validate_fields
from threadstore.messages.serialization import Json, decode_json, encode_json
from threadstore.storage.changes.log import record_change
from threadstore.storage.headers import ThreadKey, lock_header
from threadstore.storage.listing import decode_thread_fields
from threadstore.storage.paths import IS_VISIBLE
from threadstore.storage.reads import build_missing_message_error, decode_body

_CONDITIONS: dict[Table, list[Any]] = {
    threads: [match_thread(threads)],
    messages: [match_thread(messages), messages.c.id == bind_parameter("id")],
    branches: [match_thread(branches), branches.c.id == bind_parameter("id"), IS_VISIBLE],
}
_SELECT_FIELDS = {table: select(table.c.fields).where(*where) for table, where in _CONDITIONS.items()}
_UPDATE_FIELDS = {
    table: update(table).where(*where).values(fields=bind_parameter("fields"))
    for table, where in _CONDITIONS.items()
}


def capture_changes(fields: Json) -> Json:
    """Return a validated copy of the argument of `update_fields`."""
    if not isinstance(fields, dict):
        raise InvalidMessage(f"fields must be a dict, not {type(fields).__name__}.")
    changes: Json = decode_json(validate_fields(fields, "fields") or "{}")
    return changes


async def merge_fields(
    transaction: Transaction, thread_key: ThreadKey, changes: Json, message_id: str | None
) -> Json:
    """Set each key of `changes`, or delete it if its value is None. Return the resulting fields."""
    thread_id, params = thread_key["thread_id"], {**thread_key, "id": message_id}
    await lock_header(transaction, thread_key, create=message_id is None)
    for table in (threads,) if message_id is None else (messages, branches):
        for (stored,) in await transaction.fetch_rows(_SELECT_FIELDS[table], params):
            if message_id is None:
                fields = decode_thread_fields(thread_id, stored)
            else:
                fields = {} if stored is None else decode_body(stored, thread_id, message_id)
            fields = {
                key: value
                for key, value in (fields | changes).items()
                if value is not None or key not in changes
            }
            if (merged := validate_fields(fields, "The merged fields")) != stored:
                await transaction.run_statement(_UPDATE_FIELDS[table], {**params, "fields": merged})
                await record_change(transaction, thread_key, "info")
            return fields
    raise build_missing_message_error(thread_key, message_id or "")


def rebase_fields(thread_key: ThreadKey, message: ValidatedMessage, stored: str | None) -> ValidatedMessage:
    """Return `message` with only the caller's changes to its fields applied to the `stored` fields.

    `update_fields` creates no revision, so a write of a message that was loaded earlier would undo it.
    """
    if message.origin is None:
        is_loaded = message.loaded_fields is not None  # The HTTP API sets it, and has no origin.
    else:
        is_loaded = message.origin.address[1:] == (thread_key["owner"], thread_key["thread_id"])
    if not is_loaded or message.loaded_fields == stored or message.envelope is None:
        return message
    pinned, passed = message.envelope
    if passed == message.loaded_fields:
        return replace(message, envelope=(pinned, stored))
    old, new, current = (
        decode_body(text or "{}", thread_key["thread_id"], message.id or "")
        for text in (message.loaded_fields, passed, stored)
    )
    fields = {key: value for key, value in current.items() if key in new or key not in old}
    # The JSON is compared, because 1 == True.
    fields |= {
        key: value
        for key, value in new.items()
        if key not in old or encode_json(value) != encode_json(old[key])
    }
    return replace(message, envelope=(pinned, validate_fields(fields, "The merged fields")))
