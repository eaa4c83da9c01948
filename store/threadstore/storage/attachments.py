"""Store, restore, copy and delete attachments. `formats/attachments.py` defines the split body.

A row is split as it is inserted. A statement that moves or copies a row inside its thread keeps the split
body, so only a fork copies an attachment. Drafts are short-lived, and keep their media inline.
"""

from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

from sqlalchemy import ClauseElement, Table, Text, delete, func, insert, literal_column, select, union_all

from threadstore.concurrency import run_in_thread_if
from threadstore.database.protocol import Reader, Rows, Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import branches, messages, superseded
from threadstore.database.tables.attachments import attachments_table
from threadstore.errors import NotFound, build_corruption_error
from threadstore.formats.attachments import (
    MIN_MEDIA_LENGTH,
    SPLIT_BODY_PREFIX,
    Attachment,
    is_split_body,
    join_body,
    parse_slots,
    reject_references,
    split_body,
)
from threadstore.formats.registry import MessageStructure, analyze_message
from threadstore.messages.serialization import Json, decode_json
from threadstore.storage.headers import ThreadKey
from threadstore.storage.id_lookups import IdStatement

_MAX_INLINE_BYTES = 2**18
"""More media than this is encoded or decoded off the event loop."""
_AFTER_SPLIT_BODIES = '{"%'
"""Sorts after every split body, and before a message whose first key starts with a letter."""

_columns = attachments_table.c
_SELECT_ATTACHMENT = select(_columns.media_type, _columns.data).where(
    match_thread(attachments_table), _columns.id == bind_parameter("id")
)
_SELECT_ALL_IDS = select(_columns.id).where(match_thread(attachments_table))
_SELECT_IDS = IdStatement(attachments_table, select(_columns.id).where)
_SELECT_DATA = IdStatement(attachments_table, select(_columns.id, _columns.data).where)
_DELETE_ATTACHMENTS = IdStatement(attachments_table, delete(attachments_table).returning(_columns.id).where)
_COPY_ATTACHMENTS = IdStatement(
    attachments_table,
    lambda condition: (
        insert(attachments_table)
        .from_select(
            _columns.keys(),
            select(_columns.owner, bind_parameter("fork_id", Text), *_columns[2:]).where(condition),
        )
        .returning(_columns.id)
    ),
)
_SELECT_SPLIT_BODIES = union_all(
    *(
        select(table.c.body).where(
            match_thread(table),
            func.substr(table.c.body, literal_column("1"), literal_column(str(len(SPLIT_BODY_PREFIX))))
            == SPLIT_BODY_PREFIX,
        )
        for table in (messages, branches, superseded)
    )
)


class MediaBody(str):
    """The JSON of a message that `insert_message_rows` must split. The type spares other rows a parse."""

    __slots__ = ()


def mark_media_body(body: str, data: Json, structure: MessageStructure, message_id: str) -> str:
    """Return the body for a new row of a message with media. Raise `InvalidMessage` if it has a reference."""
    reject_references(data, structure, message_id)
    return mark_long_body(body)


def mark_long_body(body: str) -> str:
    """Return `body` as a `MediaBody` if it is long enough to contain an attachment."""
    return MediaBody(body) if len(body) >= MIN_MEDIA_LENGTH else body


def has_media_body(rows: Iterable[Sequence[Any]]) -> bool:
    return MediaBody in [type(row[-1]) for row in rows]


def _split_row(row: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Attachment]]:
    body = str(row[-1])
    split, attachments = split_body(body, analyze_message(decode_json(body)))
    return (*row[:-1], split), attachments


async def insert_message_rows(
    transaction: Transaction, table: Table, rows: Sequence[tuple[Any, ...]]
) -> None:
    """Insert rows of locked threads. Each `MediaBody`, in the last column, is split first."""
    if has_media_body(rows):
        rows = list(rows)
        for index, row in enumerate(rows):
            if type(row[-1]) is MediaBody:
                rows[index], attachments = await run_in_thread_if(
                    len(row[-1]) > _MAX_INLINE_BYTES, _split_row, row
                )
                await _insert_attachments(transaction, ThreadKey(owner=row[0], thread_id=row[1]), attachments)
    await transaction.insert(table, rows)


async def _insert_attachments(
    transaction: Transaction, thread_key: ThreadKey, attachments: list[Attachment]
) -> None:
    new_attachments = {attachment.id: attachment for attachment in reversed(attachments)}
    for (stored_id,) in await _SELECT_IDS.run_for_ids(transaction, thread_key, list(new_attachments)):
        del new_attachments[stored_id]
    if new_attachments:
        owner, thread_id = thread_key["owner"], thread_key["thread_id"]
        await transaction.insert(
            attachments_table,
            [(owner, thread_id, new.id, new.media_type, new.data) for new in new_attachments.values()],
        )


def find_split_rows(rows: Rows, body_index: int) -> list[int]:
    """Return the index of each row whose column `body_index` is a split body."""
    try:
        if not rows or min(map(itemgetter(body_index), rows)) >= _AFTER_SPLIT_BODIES:
            return []
    except TypeError:  # A body is NULL or corrupt.
        pass
    return [index for index, row in enumerate(rows) if is_split_body(row[body_index])]


def _list_attachment_ids(bodies: Iterable[Any]) -> set[str]:
    return {slot.attachment_id for body in bodies if is_split_body(body) for slot in parse_slots(body)}


async def restore_media(reader: Reader, thread_key: ThreadKey, rows: Rows, body_index: int = 0) -> Rows:
    """Return `rows` with the original JSON in column `body_index`. Rows without media cost no statement.

    A body whose attachment is missing stays split, and `decode_body` reports it as corrupt.
    """
    if not (indexes := find_split_rows(rows, body_index)):
        return rows
    bodies = {rows[index][body_index] for index in indexes}
    stored_rows = await _SELECT_DATA.run_for_ids(reader, thread_key, sorted(_list_attachment_ids(bodies)))
    data_by_id = {attachment_id: data for attachment_id, data in stored_rows if type(data) is bytes}
    originals = await run_in_thread_if(
        len(bodies) * sum(map(len, data_by_id.values())) > _MAX_INLINE_BYTES,
        lambda: {body: join_body(body, data_by_id) for body in bodies},
    )
    restored_rows = list(rows)
    for index in indexes:
        values = restored_rows[index] = list(rows[index])
        values[body_index] = originals[values[body_index]]
    return restored_rows


async def fetch_with_media(
    reader: Reader, statement: ClauseElement, params: Any, body_index: int = 0
) -> Rows:
    """Run a query for one thread's message rows, and restore their media. `reader` needs no transaction."""
    rows = await reader.fetch_rows(statement, params)
    while True:
        restored_rows = await restore_media(reader, params, rows, body_index)
        if restored_rows is rows or not find_split_rows(restored_rows, body_index):
            return restored_rows
        # An erase may have committed between the two statements. If the rows are unchanged, they are corrupt.
        previous_bodies, rows = [row[body_index] for row in rows], await reader.fetch_rows(statement, params)
        if previous_bodies == [row[body_index] for row in rows]:
            return await restore_media(reader, params, rows, body_index)


async def read_attachment(reader: Reader, thread_key: ThreadKey, attachment_id: str) -> Attachment:
    thread_id = thread_key["thread_id"]
    for media_type, data in await reader.fetch_rows(_SELECT_ATTACHMENT, {**thread_key, "id": attachment_id}):
        if type(media_type) is not str or type(data) is not bytes:
            raise build_corruption_error(thread_id, f"its attachment {attachment_id!r} cannot be decoded")
        return Attachment(attachment_id, media_type, data)
    raise NotFound(f"Thread {thread_id!r} has no attachment {attachment_id!r}.")


async def _read_referenced_ids(reader: Reader, thread_key: ThreadKey) -> set[str]:
    return _list_attachment_ids(body for (body,) in await reader.fetch_rows(_SELECT_SPLIT_BODIES, thread_key))


async def copy_attachments(transaction: Transaction, parent_key: ThreadKey, fork_key: ThreadKey) -> None:
    """Copy the attachments that the rows of a new fork refer to."""
    if await transaction.run_statement(_SELECT_ALL_IDS, parent_key):
        ids = sorted(await _read_referenced_ids(transaction, fork_key))
        await _COPY_ATTACHMENTS.run_for_ids(transaction, parent_key, ids, fork_id=fork_key["thread_id"])


async def find_unreferenced_ids(reader: Reader, thread_key: ThreadKey) -> list[str]:
    """Return the ids of the attachments that no active, inactive or superseded row refers to."""
    stored_ids = {
        attachment_id for (attachment_id,) in await reader.run_statement(_SELECT_ALL_IDS, thread_key)
    }
    return sorted(stored_ids - await _read_referenced_ids(reader, thread_key)) if stored_ids else []


async def delete_unreferenced_attachments(transaction: Transaction, thread_key: ThreadKey) -> None:
    """Delete the attachments whose last reference was destroyed. The caller holds the thread's lock."""
    ids = await find_unreferenced_ids(transaction, thread_key)
    await _DELETE_ATTACHMENTS.run_for_ids(transaction, thread_key, ids)
