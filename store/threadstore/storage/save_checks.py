"""The checks that stop a save from losing messages: a page, a stale list, or a compacted view."""

from collections.abc import Sequence
from functools import partial

from sqlalchemy import select, union

from threadstore.database.protocol import Transaction
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.database.tables import branches, superseded
from threadstore.errors import Conflict, InvalidMessage
from threadstore.formats.registry import analyze_message
from threadstore.messages import notes
from threadstore.messages.diff import TranscriptDiff
from threadstore.messages.models import Origin, ValidatedMessage
from threadstore.storage.deletion import has_deletion_marker
from threadstore.storage.headers import (
    ThreadHeader,
    ThreadKey,
    build_stale_write_error,
    read_earliest_revision,
    read_header,
)
from threadstore.storage.metadata import read_entry
from threadstore.storage.openings import OPENING_LENGTH, build_opening_key, find_opening_indexes
from threadstore.storage.writes import MessageRow

_SELECT_SUPERSEDED_SINCE = select(superseded.c.id, superseded.c.cause).where(
    match_thread(superseded),
    InList(superseded.c.id, bind_parameter("ids")),
    superseded.c.superseded_by > bind_parameter("since"),
)
_SELECT_FORMER_VERSIONS = union(
    *(
        select(table.c.version).where(
            match_thread(table), InList(table.c.version, bind_parameter("versions"))
        )
        for table in (branches, superseded)
    )
)


def reject_partial_transcript(thread_key: ThreadKey, diff: TranscriptDiff, origins: set[Origin]) -> None:
    """Raise `Conflict` if the messages came only from partial reads, and saving them would remove others."""
    if diff.deletes and origins and not any(origin.whole for origin in origins):
        raise Conflict(
            f"These messages are only a page of thread {thread_key['thread_id']!r}, and saving them would "
            f"remove {len(diff.deletes)} others. Save the list from load(), or use append() or edit()."
        )


async def reject_deleted_history(
    transaction: Transaction,
    thread_key: ThreadKey,
    transcript: Sequence[ValidatedMessage],
    diff: TranscriptDiff,
) -> None:
    """Raise `Conflict` if `diff` would insert the opening of a deleted thread that had this id."""
    indexes = find_opening_indexes(transcript)
    inserted_indexes = {write.index for write in diff.writes if write.old is None}
    if len(indexes) < OPENING_LENGTH or not inserted_indexes.issuperset(indexes):
        return

    async def has_marker(index: int, *, is_only: bool = False) -> bool:
        key = build_opening_key(thread_key, transcript[index].version, is_only=is_only)
        return await has_deletion_marker(transaction, key)

    first, second = indexes
    # A lone greeting awaits no reply, and an application starts each conversation with it.
    is_greeting = analyze_message(transcript[first].snapshot).role == "assistant"
    if not (
        (not is_greeting and await has_marker(first, is_only=True))
        or (await has_marker(first) and await has_marker(second))
    ):
        return
    versions = {transcript[index].version for index in indexes}
    params = {**thread_key, "versions": list(versions)}
    if len(await transaction.run_statement(_SELECT_FORMER_VERSIONS, params)) == len(versions):
        return  # The thread has stored this opening since the deletion.
    revision = (await read_header(transaction, thread_key)).revision
    raise Conflict(
        f"Thread {thread_key['thread_id']!r} was deleted, and `messages` begins as that conversation did. "
        f"To store them again, pass expected_revision={revision}, or use append()."
    )


async def reject_lost_update(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    diff: TranscriptDiff,
    origins: set[Origin],
) -> None:
    """Raise `Conflict` if `diff` would undo a write made after the oldest read in `origins`."""
    if any(origin.incarnation != header.incarnation for origin in origins):
        raise Conflict(
            f"Thread {thread_key['thread_id']!r} was deleted after these messages were loaded. "
            "To store them again, use append()."
        )
    base_revision = min(origin.revision for origin in origins)
    if base_revision == header.revision:
        return
    build_error = partial(build_stale_write_error, thread_key, header, base_revision, operation="save")
    changed_rows = [write.old for write in diff.writes if write.old and write.cause != "shifted"]
    for row in (*diff.deletes, *changed_rows):
        if row.revision > base_revision:
            raise build_error(f"would remove or revert message {row.id!r}, which was written later")

    # Reinserting a message that another writer removed, or reordering around one that it moved, also undoes
    # that writer's change.
    is_reordered = any(write.moved for write in diff.writes)
    inserted_ids = {diff.ids[write.index] for write in diff.writes if write.old is None}
    ids = [
        message_id for message_id in (diff.ids if is_reordered else inserted_ids) if message_id is not None
    ]
    if not ids:
        return
    if base_revision < await read_earliest_revision(transaction, thread_key):
        raise build_error("the history since that revision has been pruned")
    params = {**thread_key, "ids": ids, "since": base_revision}
    for message_id, cause in await transaction.run_statement(_SELECT_SUPERSEDED_SINCE, params):
        if message_id in inserted_ids or cause == "moved":
            raise build_error(f"would undo the change to message {message_id!r}")


async def reject_compacted_view(
    transaction: Transaction,
    thread_key: ThreadKey,
    transcript: Sequence[ValidatedMessage],
    diff: TranscriptDiff,
    rows: list[MessageRow],
) -> None:
    """Raise `InvalidMessage` if `transcript` is a compacted view, which would overwrite stored messages."""
    new_content_rows = [
        row
        for write, row in zip(diff.writes, rows, strict=True)
        if write.old is None or write.old.version != row.version
    ]
    if not diff.deletes and len(new_content_rows) == sum(write.old is None for write in diff.writes):
        return  # No stored content is removed or replaced.
    issued, _ = await read_entry(transaction, thread_key, *notes.ISSUED)
    fingerprints = [item for item in issued if isinstance(item, str)] if isinstance(issued, list) else []
    placeholder_versions = set(fingerprints)
    has_placeholder = any(
        row.version in placeholder_versions or notes.has_note(row.body) for row in new_content_rows
    )
    non_system_versions = (
        message.version for message in transcript if analyze_message(message.snapshot).role != "system"
    )
    if has_placeholder or (
        fingerprints and diff.deletes and notes.starts_with_view(list(non_system_versions), fingerprints)
    ):
        raise InvalidMessage(
            f"These messages are a compacted view of thread {thread_key['thread_id']!r}, and saving them "
            "would replace its transcript. Send the view to the model, and append only the new messages."
        )
