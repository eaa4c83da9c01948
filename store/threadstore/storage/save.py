"""Make a transcript equal to a list of messages, unless that would undo a write the caller has not read."""

import copy
from collections.abc import Mapping, Sequence
from itertools import starmap
from typing import NamedTuple

from sqlalchemy import select

from threadstore.concurrency import BATCH_SIZE, run_in_thread_if
from threadstore.database.protocol import Transaction
from threadstore.database.statements import UNLIMITED, bind_parameter, match_thread
from threadstore.database.tables import ROOT_ID, messages
from threadstore.messages.deduplication import TombstoneIndex
from threadstore.messages.diff import (
    MessageRowSummary,
    RowWrite,
    TranscriptDiff,
    allocate_positions,
    diff_transcript,
    find_new_parents,
)
from threadstore.messages.matching import History, MessageTree, TreeRow, match_history
from threadstore.messages.models import Origin, ValidatedMessage, generate_id, is_large_batch
from threadstore.messages.serialization import compute_prefix_hash
from threadstore.storage import paths, tree
from threadstore.storage.erasure.redaction import redact_batch
from threadstore.storage.fields import rebase_fields
from threadstore.storage.former_parents import record_former_parent
from threadstore.storage.headers import (
    MISSING_HEADER,
    SavedIds,
    ThreadHeader,
    ThreadKey,
    build_stale_write_error,
    lock_header,
)
from threadstore.storage.matching import count_leading_system_messages, count_leading_system_roles
from threadstore.storage.metadata import MetadataUpdate
from threadstore.storage.ordinals import insert_missing_nodes, preserve_ordinals
from threadstore.storage.paths import BranchRow
from threadstore.storage.revision_tokens import matches_revision
from threadstore.storage.save_checks import (
    reject_compacted_view,
    reject_deleted_history,
    reject_lost_update,
    reject_partial_transcript,
)
from threadstore.storage.save_scope import may_match_branch
from threadstore.storage.tombstones import (
    build_fingerprint_getter,
    move_tombstones,
    read_removed_versions,
    read_tombstones_for_batch,
)
from threadstore.storage.writes import (
    MessageRow,
    WriteOutcome,
    WriteResult,
    build_message_row,
    commit_changes,
)
from threadstore.timestamps import get_current_microseconds
from threadstore.validation import MAX_INT64

_SUMMARY_COLUMNS = (
    "id",
    "version",
    "position",
    "revision",
    "tokens",
    "pinned",
    "fields",
    "created_at",
    "role",
)
_SELECT_SUMMARIES = (
    select(*(messages.c[name] for name in _SUMMARY_COLUMNS))
    .where(match_thread(messages))
    .order_by(messages.c.position)
    .limit(UNLIMITED)
)
_SELECT_IDS = _SELECT_SUMMARIES.with_only_columns(messages.c.id).where(
    messages.c.position >= bind_parameter("start")
)


class _SavePlan(NamedTuple):
    """The changes that one save makes to the transcript and to the tree."""

    transcript: Sequence[ValidatedMessage]
    """The messages that were passed, without the erased ones."""
    diff: TranscriptDiff
    """Its `deletes` end with the displaced rows."""
    stored_rows: Sequence[MessageRowSummary] = ()
    displaced_count: int = 0
    """The number of rows at the end of `stored_rows` that become an inactive branch."""
    erased_ids: Mapping[int, str] = {}
    system_counts: tuple[int, int] | None = None
    """The numbers of leading system messages before and after, if the branches below them follow them."""


async def save_transcript(
    transaction: Transaction,
    thread_key: ThreadKey,
    transcript: Sequence[ValidatedMessage],
    origins: set[Origin],
    expected_revision: int | None,
    metadata_update: MetadataUpdate | None,
    last_save: SavedIds | None,
) -> WriteOutcome:
    """Write the difference between `transcript` and the stored messages as one revision.

    `origins` are the reads of this thread that the messages of `transcript` came from.
    """
    creates_thread = bool(transcript or (metadata_update and metadata_update.values))
    header = await lock_header(transaction, thread_key, create=creates_thread)
    if expected_revision is not None and not matches_revision(
        expected_revision, header.revision, header.incarnation
    ):
        raise build_stale_write_error(thread_key, header, expected_revision, operation="save")
    if metadata_update:
        await metadata_update.apply(transaction, thread_key)
    if header is MISSING_HEADER:
        # No row is locked, so any stored messages would belong to a concurrent first write.
        return WriteResult(0, []), header
    transcript = await redact_batch(transaction, thread_key, header, transcript)
    diff = await _try_append_only_diff(transaction, thread_key, header, transcript, last_save)
    if diff is not None:
        if expected_revision is None:
            await reject_deleted_history(transaction, thread_key, transcript, diff)
        return await _apply_plan(transaction, thread_key, header, _SavePlan(transcript, diff))

    tombstones = await read_tombstones_for_batch(transaction, thread_key, header, transcript)
    tombstone_index = TombstoneIndex(
        tombstones,
        transcript,
        build_fingerprint_getter(transcript),
        seen_revision=min((origin.revision for origin in origins), default=0),
        removed_versions=await read_removed_versions(transaction, thread_key, tombstones, transcript),
    )
    plan = await _read_plan(transaction, thread_key, header, transcript, tombstone_index)
    reject_partial_transcript(thread_key, plan.diff, origins)
    if origins and expected_revision is None and (plan.diff.writes or plan.diff.deletes):
        await reject_lost_update(transaction, thread_key, header, plan.diff, origins)
    if expected_revision is None and not origins:
        await reject_deleted_history(transaction, thread_key, plan.transcript, plan.diff)
    result, new_header = await _apply_plan(transaction, thread_key, header, plan, may_be_view=True)
    if not plan.erased_ids:
        return result, new_header

    positions = {row.id: row.position for row in plan.stored_rows}
    positions.update((result.ids[write.index], write.position) for write in plan.diff.writes)
    ids, stored_ids, parent_id = [], iter(result.ids), ROOT_ID
    for index in range(len(transcript)):
        if index not in plan.erased_ids:
            parent_id = next(stored_ids)
        elif new_header is not header:
            # Move the tombstone to the message that now precedes it, so that the next save matches it.
            position = positions.get(parent_id, -MAX_INT64)
            await move_tombstones(transaction, thread_key, plan.erased_ids[index], parent_id, position)
        ids.append(plan.erased_ids.get(index, parent_id))
    skipped_ids = [erased_id for _, erased_id in sorted(plan.erased_ids.items())]
    return copy.replace(result, ids=ids, skipped_ids=skipped_ids), new_header


async def replace_transcript(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    transcript: Sequence[ValidatedMessage],
) -> WriteOutcome:
    """Save messages from the thread's own history, which need none of the checks of `save_transcript`."""
    tombstone_index = TombstoneIndex([], transcript, build_fingerprint_getter(transcript))
    plan = await _read_plan(transaction, thread_key, header, transcript, tombstone_index)
    return await _apply_plan(transaction, thread_key, header, plan)


async def _read_plan(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    transcript: Sequence[ValidatedMessage],
    tombstone_index: TombstoneIndex,
) -> _SavePlan:
    stored_rows = list(
        starmap(MessageRowSummary, await transaction.fetch_rows(_SELECT_SUMMARIES, thread_key))
    )
    branch_rows = []
    if header.branched and await may_match_branch(
        transaction, thread_key, stored_rows, transcript, tombstone_index
    ):
        branch_rows = await paths.read_branch_rows(transaction, thread_key)

    def compute_plan() -> _SavePlan:
        rows = [
            TreeRow(row.id, row.version, row.version, row.position, is_system=row.role == "system")
            for row in stored_rows
        ]
        rows += [
            TreeRow(
                row.id,
                row.version,
                row.version,
                row.ordinal,
                row.parent_id,
                row.last_active,
                is_system=row.role == "system",
            )
            for row in branch_rows
            if not row.hidden_by
        ]
        stored_count = len(stored_rows)
        message_tree = MessageTree(
            rows, stored_count, count_leading_system_roles(row.role for row in stored_rows)
        )
        versions = [message.version for message in transcript]
        history = History(transcript, versions, count_leading_system_messages(transcript))
        match = match_history(message_tree, history, [tombstone_index])
        [erased_ids] = match.missing_ids
        kept = [(index, row) for index, row in enumerate(match.rows) if index not in erased_ids]
        stored_fields = [row.fields for row in stored_rows]
        stored_fields += [row.fields for row in branch_rows if not row.hidden_by]
        kept_messages = [
            transcript[index]
            if row is None or transcript[index].loaded_fields == stored_fields[row]
            else rebase_fields(thread_key, transcript[index], stored_fields[row])
            for index, row in kept
        ]
        active_matches = [row if row is not None and row < stored_count else None for _, row in kept]
        diff = diff_transcript(stored_rows, kept_messages, active_matches, header.last_position)
        for index, (_, row) in enumerate(kept):
            if row is not None and row >= stored_count:
                diff.ids[index] = rows[row].id
        system_counts = (message_tree.system_count, count_leading_system_messages(kept_messages))
        return _SavePlan(
            kept_messages,
            diff,
            stored_rows,
            stored_count - match.kept_count,
            erased_ids,
            system_counts if match.shares_system_messages else None,
        )

    is_slow = len(stored_rows) + len(branch_rows) + len(transcript) > BATCH_SIZE
    return await run_in_thread_if(is_slow, compute_plan)


async def _try_append_only_diff(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    transcript: Sequence[ValidatedMessage],
    last_save: SavedIds | None,
) -> TranscriptDiff | None:
    """Return the diff if `transcript` is the stored transcript followed by new messages, else None.

    This is the usual save of a chat turn. The prefix hash detects it without reading the stored versions.
    """
    stored_count = header.message_count
    old_messages, new_messages = transcript[:stored_count], transcript[stored_count:]
    if (
        header.erased
        or len(old_messages) < stored_count
        or any(message.envelope for message in old_messages)
        or any(message.origin for message in new_messages)
        or compute_prefix_hash([message.version for message in old_messages]) != header.prefix
    ):
        return None
    stored_ids = await _read_stored_ids(transaction, thread_key, header, last_save)
    if len(stored_ids) != stored_count:
        return None
    if caller_ids := {index: message.id for index, message in enumerate(transcript) if message.id}:
        stored_indexes = {message_id: index for index, message_id in enumerate(stored_ids)}
        if any(
            stored_indexes.get(message_id) != (index if index < stored_count else None)
            for index, message_id in caller_ids.items()
        ):
            return None
    last_id = stored_ids[-1] if stored_ids else ROOT_ID
    if (
        header.branched
        and new_messages
        and await paths.has_inactive_children(transaction, thread_key, last_id)
    ):
        return None  # The new messages may return to a branch.
    positions = allocate_positions([None] * len(new_messages), header.last_position)
    writes = [RowWrite(index, None, position) for index, position in enumerate(positions, stored_count)]
    return TranscriptDiff([*stored_ids, *(message.id for message in new_messages)], writes, [])


async def _read_stored_ids(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, last_save: SavedIds | None
) -> Sequence[str]:
    """Return the transcript's ids. If only appends followed `last_save`, read only the appended ids."""

    async def read_ids_from(position: int) -> tuple[str, ...]:
        rows = await transaction.fetch_rows(_SELECT_IDS, {**thread_key, "start": position})
        return tuple([message_id for (message_id,) in rows])

    if (
        last_save
        and last_save.header.incarnation == header.incarnation
        and last_save.header.rewritten == header.rewritten
    ):
        later_ids = await read_ids_from(last_save.header.last_position)
        # The two lists overlap by one id, unless the database has since been restored from a backup.
        if later_ids and later_ids[:1] == last_save.ids[-1:]:
            return last_save.ids + later_ids[1:]
    return await read_ids_from(-MAX_INT64)


async def _apply_plan(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    plan: _SavePlan,
    *,
    may_be_view: bool = False,
) -> WriteOutcome:
    transcript, diff = plan.transcript, plan.diff
    ids = [message_id or generate_id() for message_id in diff.ids]
    if not diff.writes and not diff.deletes:
        return WriteResult(header.revision, ids), header

    inserted_ids = [ids[write.index] for write in diff.writes if write.old is None and diff.ids[write.index]]
    claimed_rows: dict[str, BranchRow] = {}
    if header.branched and inserted_ids:
        claimed_rows = {
            row.id: row for row in await paths.read_branch_rows(transaction, thread_key, inserted_ids)
        }
    revision, timestamp = header.revision + 1, get_current_microseconds()

    def build_row(write: RowWrite) -> MessageRow:
        message_id = ids[write.index]
        old_row = write.old or _summarize_branch_row(claimed_rows.get(message_id))
        return build_message_row(
            thread_key, transcript[write.index], message_id, write.position, revision, timestamp, old_row
        )

    is_large = is_large_batch([transcript[write.index] for write in diff.writes])
    rows = await run_in_thread_if(is_large, lambda: list(map(build_row, diff.writes)))
    if may_be_view:
        await reject_compacted_view(transaction, thread_key, transcript, diff, rows)

    deleted_count = len(diff.deletes) - plan.displaced_count
    old_rows = [(row, "deleted") for row in diff.deletes[:deleted_count]]
    old_rows += [(write.old, write.cause) for write in diff.writes if write.old]
    superseded_ids: dict[str, list[str]] = {}
    for row, cause in old_rows:
        superseded_ids.setdefault(cause, []).append(row.id)
    removed_rows = [row for row, _ in old_rows] + diff.deletes[deleted_count:]
    min_position = min((row.position for row in removed_rows), default=MAX_INT64)
    last_position = max([header.last_position, *(row.position for row in rows)])
    # A message that is inserted between others is still newer than its siblings, so its position cannot
    # be its ordinal. The other new messages of this write then need ordinals too, to stay in list order.
    new_rows = [row for write, row in zip(diff.writes, rows, strict=True) if write.old is None]
    has_insertion = any(row.position <= header.last_position for row in new_rows)
    new_ids = [row.id for row in new_rows] if has_insertion else []
    is_append = not removed_rows and all(row.position > header.last_position for row in rows)
    unchanged_count = header.message_count if is_append else 0
    changed_versions = [message.version for message in transcript[unchanged_count:]]
    header = header.apply_changes(
        message_delta=len(transcript) - header.message_count,
        token_delta=sum(row.tokens for row in rows) - sum(row.tokens for row in removed_rows),
        prefix=(header.prefix if unchanged_count else 0)
        + compute_prefix_hash(changed_versions, unchanged_count),
        updated_at=timestamp,
        last_position=last_position + len(new_ids),
        is_rewrite=not is_append or bool(claimed_rows),
        is_branched=bool(plan.displaced_count),
    )
    if claimed_rows:
        await tree.claim_branch_rows(transaction, thread_key, header, claimed_rows, rows)
    if new_ids:
        ordinals = {row_id: ordinal for ordinal, row_id in enumerate(new_ids, last_position + 1)}
        await insert_missing_nodes(transaction, thread_key, ordinals)
    if not is_append:
        new_positions = {row.id: row.position for row in rows}
        vacated_ids = [row.id for row, _ in old_rows if new_positions.get(row.id) != row.position]
        await preserve_ordinals(transaction, thread_key, vacated_ids, min_position)
        await _update_tree(transaction, thread_key, header, plan, ids)
    await commit_changes(transaction, thread_key, header, rows, superseded_ids, min_position)
    result = WriteResult(
        revision,
        ids,
        inserted=sum(write.old is None for write in diff.writes),
        updated=len(superseded_ids.get("updated", ())),
        moved=sum(write.moved for write in diff.writes),
        deleted=len(diff.deletes),
    )
    return result, header


def _summarize_branch_row(row: BranchRow | None) -> MessageRowSummary | None:
    return row and MessageRowSummary(
        row.id, row.version, row.ordinal, row.revision, row.tokens, row.pinned, row.fields, row.created_at
    )


async def _update_tree(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, plan: _SavePlan, ids: list[str]
) -> None:
    """Deactivate the displaced rows, and reattach the children of the rows that leave the tree."""
    kept_rows = plan.stored_rows[: len(plan.stored_rows) - plan.displaced_count]
    old_ids = [ROOT_ID, *(row.id for row in kept_rows)]
    if plan.displaced_count:
        position = kept_rows[-1].position if kept_rows else -MAX_INT64
        await tree.deactivate_rows(transaction, thread_key, header, position, old_ids[-1], explicit=False)
    parent_ids = [row.id for row in plan.diff.deletes[: len(plan.diff.deletes) - plan.displaced_count]]
    if plan.system_counts:
        parent_ids.append(old_ids[plan.system_counts[0]])
    referenced_ids = await tree.read_referenced_ids(transaction, thread_key, parent_ids)
    if not referenced_ids:
        return
    new_ids = [ROOT_ID, *ids]
    new_parent_ids = find_new_parents(old_ids, new_ids)
    if plan.system_counts:
        # The branches below the leading system messages stay below them, even if those are replaced.
        old_count, new_count = plan.system_counts
        old_id, new_id = old_ids[old_count], new_ids[new_count]
        is_removed = new_parent_ids.pop(old_id, None) is not None
        if old_id != new_id and old_id in referenced_ids:
            excluded_role = "" if is_removed else "system"
            await tree.reattach_children(transaction, thread_key, old_id, new_id, excluded_role)
    for old_id in referenced_ids & new_parent_ids.keys():
        await record_former_parent(transaction, thread_key, header, old_id)
        await tree.reattach_children(transaction, thread_key, old_id, new_parent_ids[old_id])
