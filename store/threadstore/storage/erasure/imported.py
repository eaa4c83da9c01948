"""Delete the summaries that an import kept in fields, because they may repeat any message of their thread."""

from typing import Any

from sqlalchemy import Table, Text, cast, func, select, update

from threadstore.database.protocol import Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import branches, messages, superseded, threads
from threadstore.messages.serialization import encode_json
from threadstore.storage.headers import ThreadKey
from threadstore.storage.metadata import decode_or_none

SUMMARIES_FIELD = "imported_summaries"
"""The key of a message's or thread's fields that lists what another product derived from the conversation."""


def _build_statements(table: Table) -> tuple[Any, Any]:
    row_id, fields = table.c["thread_id" if table is threads else "id"], cast(table.c.fields, Text)
    has_text = func.replace(fields, bind_parameter("text", Text), "") != fields
    is_row = (row_id == bind_parameter("id")) & (fields == bind_parameter("old_fields", Text))
    return (
        select(row_id, fields).where(match_thread(table), has_text),
        update(table).where(match_thread(table), is_row).values(fields=bind_parameter("new_fields", Text)),
    )


_STATEMENTS = [_build_statements(table) for table in (threads, messages, branches, superseded)]


async def delete_imported_summaries(transaction: Transaction, thread_key: ThreadKey) -> None:
    """Delete `SUMMARIES_FIELD` from the fields of a locked thread, and from those of all its messages."""
    for select_rows, update_row in _STATEMENTS:
        params = {**thread_key, "text": encode_json(SUMMARIES_FIELD)}
        for row_id, old_fields in await transaction.fetch_rows(select_rows, params):
            if isinstance(fields := decode_or_none(old_fields), dict) and SUMMARIES_FIELD in fields:
                del fields[SUMMARIES_FIELD]
                values = {"old_fields": old_fields, "new_fields": encode_json(fields) if fields else None}
                await transaction.run_statement(update_row, {**thread_key, "id": row_id, **values})
