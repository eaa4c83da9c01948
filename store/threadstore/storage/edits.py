"""Writes that address a message by id: edit, pin, remove, rewind and drafts.

Each transcript change runs under the thread's lock, and reads only from its message to the end. Drafts have
their own table, so that no view or search includes them.
"""

from sqlalchemy import Text, case, delete, false, func, literal_column, null, select
from sqlalchemy.dialects.postgresql import insert

from threadstore.database.protocol import Reader, Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import ROOT_ID, drafts
from threadstore.errors import Conflict
from threadstore.formats.attachments import get_reference_body, reject_references
from threadstore.formats.registry import analyze_message
from threadstore.messages.diff import MessageRowSummary
from threadstore.messages.models import Message, ValidatedMessage
from threadstore.messages.serialization import compute_prefix_hash, has_version
from threadstore.storage import paths, tree
from threadstore.storage.attachments import restore_media
from threadstore.storage.erasure.redaction import redact_batch
from threadstore.storage.fields import rebase_fields
from threadstore.storage.former_parents import record_former_parent
from threadstore.storage.headers import ThreadHeader, ThreadKey, lock_header
from threadstore.storage.ordinals import preserve_ordinals
from threadstore.storage.reads import (
    PositionedRow,
    build_messages,
    decode_body,
    has_message,
    read_message_index,
    read_message_row,
)
from threadstore.storage.tombstones import build_erased_id_error, read_tombstones
from threadstore.storage.writes import (
    MessageRow,
    WriteOutcome,
    WriteResult,
    build_message_row,
    commit_changes,
)
from threadstore.timestamps import get_current_microseconds
from threadstore.validation import MAX_INT64

_SELECT_DRAFTS = (
    select(
        drafts.c.body,
        drafts.c.id,
        false(),
        drafts.c.fields,
        drafts.c.version,
        drafts.c.created_at,
        drafts.c.parent_id,
    )
    .where(match_thread(drafts))
    .order_by(drafts.c.created_at, drafts.c.id)
)
_PARENT_ID = bind_parameter("parent_id", Text)
_UPSERT_DRAFT = (
    insert(drafts)
    .values(
        {column.name: bind_parameter(column.name) for column in drafts.c}
        | {
            "parent_id": func.coalesce(
                _PARENT_ID, paths.SELECT_PREVIOUS_ID.scalar_subquery(), literal_column("''")
            )
        }
    )
    .on_conflict_do_update(
        index_elements=drafts.primary_key,
        set_={name: bind_parameter(name) for name in ("version", "fields", "body")}
        | {
            "parent_id": func.coalesce(_PARENT_ID, drafts.c.parent_id),
            "former_parents": case((drafts.c.parent_id != _PARENT_ID, null()), else_=drafts.c.former_parents),
        },
    )
)
_DELETE_DRAFT = delete(drafts).where(match_thread(drafts), drafts.c.id == bind_parameter("id"))


def build_rewritten_header(
    header: ThreadHeader, *, message_delta: int = 0, token_delta: int = 0, prefix_delta: int = 0
) -> ThreadHeader:
    """Return the header after a write that is not an append, given the change in each total."""
    return header.apply_changes(
        message_delta=message_delta,
        token_delta=token_delta,
        prefix=header.prefix + prefix_delta,
        updated_at=get_current_microseconds(),
        is_rewrite=True,
    )


async def compute_header_after_removal(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, row: PositionedRow
) -> ThreadHeader:
    """Return the header of the revision that removes `row`, which lowers the index of each later message."""
    later_rows = await paths.read_later_rows(transaction, thread_key, row.position)
    later_versions = [later_row.version for later_row in later_rows]
    index = header.message_count - len(later_versions) - 1
    old_hash = compute_prefix_hash([row.version, *later_versions], index)
    new_hash = compute_prefix_hash(later_versions, index)
    return build_rewritten_header(
        header, message_delta=-1, token_delta=-row.tokens, prefix_delta=new_hash - old_hash
    )


async def edit_message(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    message_id: str,
    message: ValidatedMessage,
) -> WriteOutcome:
    old_row = await read_message_row(transaction, thread_key, message_id)
    [message] = await redact_batch(transaction, thread_key, header, [message])
    message = rebase_fields(thread_key, message, old_row.fields)
    if message.version == old_row.version:
        [restored_row] = await restore_media(transaction, thread_key, [old_row])
        old_row = PositionedRow._make(restored_row)
    return await _replace_row(transaction, thread_key, header, old_row, message)


async def set_pinned(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, message_id: str, pinned: bool
) -> WriteOutcome:
    old_row = await read_message_row(transaction, thread_key, message_id)
    decode_body(get_reference_body(old_row.body), thread_key["thread_id"], message_id)  # Detects corruption.
    if pinned == old_row.pinned:
        return WriteResult(header.revision, [message_id]), header
    header = build_rewritten_header(header)
    # The stored body is reused, so that no attachment is read.
    values = old_row._asdict() | thread_key | {"revision": header.revision, "pinned": pinned}
    row = MessageRow._make(values[name] for name in MessageRow._fields)
    await commit_changes(transaction, thread_key, header, [row], {"updated": [message_id]}, row.position)
    return WriteResult(header.revision, [message_id], updated=1), header


async def _replace_row(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    old_row: PositionedRow,
    message: ValidatedMessage,
) -> WriteOutcome:
    has_same_version = old_row.version == message.version
    has_same_envelope = message.envelope in (None, (old_row.pinned, old_row.fields))
    # A corrupt body is repaired by an edit to its original content, so that edit must not be skipped.
    if (
        has_same_version
        and has_same_envelope
        and (has_version(old_row.body, old_row.version) or message.body == old_row.body)
    ):
        return WriteResult(header.revision, [old_row.id]), header
    prefix_delta = 0
    if not has_same_version:
        index = await read_message_index(transaction, thread_key, header, old_row.position)
        old_hash = compute_prefix_hash([old_row.version], index)
        prefix_delta = compute_prefix_hash([message.version], index) - old_hash
    old_summary = MessageRowSummary(
        id=old_row.id,
        version=old_row.version,
        position=old_row.position,
        revision=0,
        tokens=old_row.tokens,
        pinned=old_row.pinned,
        fields=old_row.fields,
        created_us=old_row.created_at,
    )
    revision, timestamp = header.revision + 1, get_current_microseconds()
    row = build_message_row(
        thread_key, message, old_row.id, old_row.position, revision, timestamp, old_summary
    )
    header = build_rewritten_header(
        header, token_delta=row.tokens - old_row.tokens, prefix_delta=prefix_delta
    )
    await commit_changes(transaction, thread_key, header, [row], {"updated": [row.id]}, row.position)
    return WriteResult(header.revision, [row.id], updated=1), header


async def remove_message(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, message_id: str
) -> WriteOutcome:
    row = await read_message_row(transaction, thread_key, message_id)
    header = await compute_header_after_removal(transaction, thread_key, header, row)
    parent_id = await paths.read_previous_id(transaction, thread_key, row.position)
    await record_former_parent(transaction, thread_key, header, message_id)
    await tree.reattach_children(transaction, thread_key, message_id, parent_id)
    await preserve_ordinals(transaction, thread_key, [message_id], row.position)
    await commit_changes(transaction, thread_key, header, [], {"deleted": [message_id]}, row.position)
    return WriteResult(header.revision, [message_id], deleted=1), header


async def rewind_transcript(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, message_id: str
) -> WriteOutcome:
    """Remove every message after `message_id`, and hide the branches below them."""
    position = (await read_message_row(transaction, thread_key, message_id)).position
    later_rows = await paths.read_later_rows(transaction, thread_key, position)
    if not later_rows:
        return WriteResult(header.revision, []), header
    ids, versions, _, token_counts = zip(*later_rows, strict=True)
    removed_hash = compute_prefix_hash(versions, header.message_count - len(ids))
    header = build_rewritten_header(
        header, message_delta=-len(ids), token_delta=-sum(token_counts), prefix_delta=-removed_hash
    )
    if header.branched:
        await tree.hide_descendants(transaction, thread_key, header, list(ids))
    await preserve_ordinals(transaction, thread_key, list(ids), position)
    await commit_changes(transaction, thread_key, header, [], {"deleted": list(ids)}, position)
    return WriteResult(header.revision, list(ids), deleted=len(ids)), header


async def write_draft(
    transaction: Transaction,
    thread_key: ThreadKey,
    draft_id: str,
    draft: ValidatedMessage,
    parent_id: str | None,
) -> None:
    """Insert or overwrite a draft. Raise `Conflict` if its id is erased or finished.

    If `parent_id` is None, a new draft continues the transcript, and an existing draft keeps its parent.
    """
    header = await lock_header(transaction, thread_key, create=not parent_id)
    if parent_id:
        await paths.require_location(transaction, thread_key, parent_id)
    if any(tombstone.id == draft_id for tombstone in await read_tombstones(transaction, thread_key, header)):
        raise build_erased_id_error(thread_key, draft_id)
    branch_rows = await paths.read_branch_rows(transaction, thread_key, [draft_id]) if header.branched else []
    is_inactive = any(row.explicit and not row.hidden_by for row in branch_rows)
    if is_inactive or await has_message(transaction, thread_key, draft_id):
        raise Conflict(
            f"Message {draft_id!r} of thread {thread_key['thread_id']!r} is finished, so it cannot be a "
            "draft. Use a new id, or change the message with edit()."
        )
    [draft] = await redact_batch(transaction, thread_key, header, [draft])
    reject_references(data := draft.snapshot, analyze_message(data), draft_id)
    _, fields = draft.envelope or (False, None)
    params = {
        **thread_key,
        "id": draft_id,
        "version": draft.version,
        "created_at": get_current_microseconds(),
        "fields": fields,
        "body": draft.body,
        "parent_id": parent_id,
        "former_parents": None,
        "position": MAX_INT64,
    }
    await transaction.run_statement(_UPSERT_DRAFT, params)


async def read_drafts(reader: Reader, thread_key: ThreadKey) -> list[Message]:
    rows = await reader.fetch_rows(_SELECT_DRAFTS, thread_key)
    draft_messages = build_messages([row[:-1] for row in rows], thread_key["thread_id"], None)
    for message, (*_, parent_id) in zip(draft_messages, rows, strict=True):
        message.unfinished = True
        message.parent_id = None if parent_id == ROOT_ID else parent_id
    return draft_messages


async def delete_draft(transaction: Transaction, thread_key: ThreadKey, draft_id: str) -> None:
    await transaction.run_statement(_DELETE_DRAFT, {**thread_key, "id": draft_id})
