"""Create a branch, and switch to one. Both read and move only the messages after the branch point."""

from collections.abc import Sequence

from threadstore.concurrency import run_in_thread_if
from threadstore.database.protocol import Transaction
from threadstore.database.tables import ROOT_ID, nodes
from threadstore.errors import Conflict, CorruptData
from threadstore.messages.models import ValidatedMessage, generate_id, is_large_batch
from threadstore.messages.serialization import compute_prefix_hash
from threadstore.storage import paths, tree
from threadstore.storage.append import build_appended_rows, build_reused_id_error, read_stored_versions
from threadstore.storage.erasure.redaction import redact_batch
from threadstore.storage.headers import ThreadHeader, ThreadKey, lock_header, require_revision
from threadstore.storage.metadata import MetadataUpdate
from threadstore.storage.ordinals import delete_nodes
from threadstore.storage.paths import BranchRow, MessagePath
from threadstore.storage.tombstones import find_erased_in_append
from threadstore.storage.writes import (
    DELETE_DRAFTS,
    MessageRow,
    WriteOutcome,
    WriteResult,
    commit_changes,
)
from threadstore.timestamps import get_current_microseconds
from threadstore.validation import MAX_INT64


async def create_branch(
    transaction: Transaction,
    thread_key: ThreadKey,
    batch: Sequence[ValidatedMessage],
    parent_id: str,
    *,
    activate: bool,
    expected_revision: int | None = None,
    metadata_update: MetadataUpdate | None = None,
) -> WriteOutcome:
    """Store `batch` below `parent_id`, which may be `ROOT_ID`, as one revision.

    Leading messages that are already stored there are not stored again, so that a retry adds no branch.
    """
    has_values = bool(batch or (metadata_update and metadata_update.values))
    header = await lock_header(transaction, thread_key, create=has_values and parent_id == ROOT_ID)
    if parent_id != ROOT_ID:
        await paths.require_location(transaction, thread_key, parent_id)
    require_revision(thread_key, header, expected_revision)
    if metadata_update:
        await metadata_update.apply(transaction, thread_key)
    if not header.incarnation:
        return WriteResult(0, []), header

    batch = await redact_batch(transaction, thread_key, header, batch)
    stored_versions, hidden_rows = await _read_known_ids(transaction, thread_key, header, batch)
    erased_ids: dict[int, str] = {}
    if header.erased:
        erased_ids = await find_erased_in_append(transaction, thread_key, header, batch, set(stored_versions))
    ids = [erased_ids.get(index) or message.id or generate_id() for index, message in enumerate(batch)]
    new_messages: list[tuple[str, ValidatedMessage]] = []
    for index, (message_id, message) in enumerate(zip(ids, batch, strict=True)):
        if message_id not in stored_versions:
            if index not in erased_ids:
                new_messages.append((message_id, message))
        elif stored_versions[message_id] != message.version:
            raise build_reused_id_error(thread_key, message_id)
        elif new_messages or await paths.read_parent_id(transaction, thread_key, message_id) != parent_id:
            raise Conflict(
                f"Thread {thread_key['thread_id']!r} already has a message {message_id!r}, below another "
                "parent. Ids are unique across branches, so give the new message its own id."
            )
        else:
            parent_id = message_id

    skipped_ids = [erased_ids[index] for index in sorted(erased_ids)]
    # A reused message that only `save` displaced must no longer expire with the versions.
    is_marked = header.branched and await tree.mark_explicit(transaction, thread_key, list(stored_versions))
    path = await paths.read_path(transaction, thread_key, header, parent_id) if activate else None
    # A repeated call must not cut off what has since been appended to its messages.
    changes_path = path and (path.inactive_rows or (path.displaced_rows and not batch))
    if not (new_messages or changes_path or is_marked):
        return WriteResult(header.revision, ids, skipped_ids=skipped_ids), header
    rows = await run_in_thread_if(
        is_large_batch(batch),
        build_appended_rows,
        thread_key,
        path.header if path else header,
        new_messages,
        get_current_microseconds(),
    )
    if path:
        header = await _activate_path(transaction, thread_key, header, path, rows, hidden_rows)
    else:
        header = await _store_inactive_rows(transaction, thread_key, header, rows, parent_id, hidden_rows)
    result = WriteResult(
        header.revision,
        ids,
        inserted=len(rows) + (len(path.inactive_rows) if path else 0),
        deleted=len(path.displaced_rows) if path else 0,
        skipped_ids=skipped_ids,
    )
    return result, header


async def switch_branch(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, message_id: str
) -> WriteOutcome:
    """Activate the path through `message_id`, down to the leaf that was last active below it."""
    if (await paths.require_location(transaction, thread_key, message_id)).is_active:
        message_id = await paths.read_previous_id(transaction, thread_key, MAX_INT64)
    leaf_id = await paths.find_last_active_leaf(transaction, thread_key, message_id)
    path = await paths.read_path(transaction, thread_key, header, leaf_id)
    if path.inactive_rows:
        header = await _activate_path(transaction, thread_key, header, path, [], {})
    ids = [row.id for row in path.inactive_rows]
    return WriteResult(header.revision, ids, inserted=len(ids), deleted=len(path.displaced_rows)), header


async def _read_known_ids(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, batch: Sequence[ValidatedMessage]
) -> tuple[dict[str, str], dict[str, BranchRow]]:
    """Return the version of each message of `batch` that is in the tree, and the hidden rows, by id."""
    if not (ids := [message.id for message in batch if message.id]):
        return {}, {}
    stored_versions = await read_stored_versions(transaction, thread_key, ids)
    rows = await paths.read_branch_rows(transaction, thread_key, ids) if header.branched else []
    stored_versions.update((row.id, row.version) for row in rows if not row.hidden_by)
    return stored_versions, {row.id: row for row in rows if row.hidden_by}


async def read_activated_rows(
    transaction: Transaction, thread_key: ThreadKey, path: MessagePath, revision: int
) -> list[MessageRow]:
    """Return the inactive messages of `path` as rows of the messages table."""
    stored_rows = await paths.read_inactive_rows(
        transaction, thread_key, [row.id for row in path.inactive_rows]
    )
    rows = []
    for row, position, (body, *_) in zip(path.inactive_rows, path.positions, stored_rows, strict=True):
        if type(body) is not str:
            raise CorruptData(
                f"Message {row.id!r} of thread {thread_key['thread_id']!r} is corrupt: its body is not text. "
                "Run `threadstore verify`."
            )
        rows.append(
            MessageRow(
                **thread_key,
                position=position,
                id=row.id,
                version=row.version,
                revision=revision,
                role=row.role,
                tokens=row.tokens,
                pinned=bool(row.pinned),
                created_at=row.created_at,
                fields=row.fields,
                body=body,
            )
        )
    return rows


async def _release_ids(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    rows: list[MessageRow],
    hidden_rows: dict[str, BranchRow],
) -> None:
    """Delete the hidden rows, nodes and drafts that have the id of a new row."""
    ids = [row.id for row in rows]
    await tree.claim_branch_rows(transaction, thread_key, header, hidden_rows, rows)
    await delete_nodes(transaction, thread_key, ids)
    await transaction.run_statement(DELETE_DRAFTS, {**thread_key, "ids": ids})


async def _activate_path(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    path: MessagePath,
    new_rows: list[MessageRow],
    hidden_rows: dict[str, BranchRow],
) -> ThreadHeader:
    """Make the transcript `path` followed by `new_rows`, and return the new header."""
    header = path.header.apply_changes(
        message_delta=len(new_rows),
        token_delta=sum([row.tokens for row in new_rows]),
        prefix=path.header.prefix
        + compute_prefix_hash([row.version for row in new_rows], path.header.message_count),
        updated_at=get_current_microseconds(),
        last_position=new_rows[-1].position if new_rows else None,
        is_rewrite=bool(path.inactive_rows or path.displaced_rows),
        is_branched=True,
    )
    activated_rows = await read_activated_rows(transaction, thread_key, path, header.revision)
    if path.displaced_rows:
        await tree.deactivate_rows(
            transaction, thread_key, header, path.shared_position, path.shared_id, explicit=True
        )
    old_rows = {row.id: row for row in path.inactive_rows}
    await tree.claim_branch_rows(transaction, thread_key, header, old_rows, activated_rows)
    if new_rows:
        await _release_ids(transaction, thread_key, header, new_rows, hidden_rows)
        await transaction.insert(
            nodes, [(row.owner, row.thread_id, row.id, row.position, True) for row in new_rows]
        )
    min_position = path.displaced_rows[0].position if path.displaced_rows else MAX_INT64
    await commit_changes(transaction, thread_key, header, activated_rows + new_rows, None, min_position)
    return header


async def _store_inactive_rows(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    rows: list[MessageRow],
    parent_id: str,
    hidden_rows: dict[str, BranchRow],
) -> ThreadHeader:
    header = header.apply_changes(
        message_delta=0,
        token_delta=0,
        prefix=header.prefix,
        updated_at=get_current_microseconds(),
        last_position=rows[-1].position if rows else None,
        is_branched=True,
    )
    if rows:
        await _release_ids(transaction, thread_key, header, rows, hidden_rows)
        await tree.insert_inactive_rows(transaction, thread_key, header, rows, parent_id)
    await commit_changes(transaction, thread_key, header, [])
    return header
