"""A thread's current view: how it is restored from a checkpoint, and extended by appends."""

import msgspec
from msgspec.structs import replace

from threadstore.compaction.checkpoint_media import attach_media
from threadstore.compaction.entries import (
    EntryFactory,
    ViewEntry,
    decode_replacements,
    detect_message_format,
    find_insertion_offset,
    find_last_request,
    has_cache_marks,
    has_valid_start,
    sum_original_tokens,
    sum_tokens,
)
from threadstore.compaction.lookup import iterate_checkpoints
from threadstore.compaction.repair import MessageGroup, get_first_index, group_entries, repair_entries
from threadstore.compaction.retention import add_required_groups, find_dependencies
from threadstore.compaction.sources import TranscriptSnapshot
from threadstore.compaction.tails import NO_DISCARDED_MESSAGES, DiscardedMessages, TailReadLimit, read_tail
from threadstore.compaction.thresholds import (
    MAX_INLINE_COMPACTION_BYTES,
    MAX_INLINE_REPAIR_MESSAGES,
    MESSAGE_OVERHEAD_BYTES,
)
from threadstore.concurrency import run_in_thread_if
from threadstore.database.protocol import Rows
from threadstore.formats.protocol import Format
from threadstore.formats.registry import OPENAI_CHAT_FORMAT, PLAIN_FORMAT, get_format
from threadstore.messages.serialization import compute_prefix_hash, format_prefix_hash
from threadstore.storage.attachments import find_split_rows
from threadstore.storage.checkpoints import Checkpoint, parse_checkpoints
from threadstore.storage.headers import ThreadHeader
from threadstore.storage.metadata import VersionedValue
from threadstore.storage.snapshots import ThreadDelta, get_row_version, remove_attachments

_PIN_SEARCH_DISTANCE = 256
"""The number of messages on each side of a pinned message to search for the rest of its group."""


class ViewState(msgspec.Struct, frozen=True, eq=False, kw_only=True):
    """The leading system messages, a checkpoint's replacement messages, and the tail after the checkpoint."""

    header: ThreadHeader
    checkpoint: Checkpoint
    checkpoints_version: str | None
    """The version of the stored checkpoints, which changes when another process compacts the thread."""
    system_entries: list[ViewEntry]
    raw_entries: list[ViewEntry]
    """The replacement messages, then each message of the tail that was not discarded, before repair."""
    replacement_count: int
    discarded: DiscardedMessages
    """If this is not empty, the view is incomplete and over the budget, and must be compacted."""
    message_format: Format
    entries: list[ViewEntry]
    """The view: `system_entries`, then `raw_entries` after repair."""
    tokens: int
    transcript_tokens: int
    body_bytes: int
    last_group_raw_offset: int
    """The offset of the last group in `raw_entries`. After an append, repair resumes there."""
    last_group_view_offset: int
    """The offset of the last group in `entries`."""
    skipped_covered_count: int | None = None
    """The `covered_count` of a valid checkpoint that was skipped, and may apply after the next append."""
    branch_leaf_id: str | None = None
    """The id of the last message, for a cached view of a path other than the thread's active one."""
    has_cache_marks: bool
    """False if no entry has a prompt cache mark."""
    changed_pinned_versions: list[str] | None = None
    """The versions of the covered messages that are pinned, if they differ from the checkpoint's."""
    reload_message_count: int | None = None
    """The transcript length at which a newer checkpoint, created before a rewind, may apply again."""

    @property
    def replacement_entries(self) -> list[ViewEntry]:
        return self.raw_entries[: self.replacement_count]

    @property
    def memory_bytes(self) -> int:
        """The approximate size of this state in memory."""
        return self.body_bytes + MESSAGE_OVERHEAD_BYTES * len(self.raw_entries)

    @property
    def is_slow_to_compact(self) -> bool:
        """Whether each phase of a compaction of this state must run on a worker thread."""
        return self.memory_bytes > MAX_INLINE_COMPACTION_BYTES

    @property
    def is_from_checkpoint(self) -> bool:
        checkpoint = self.checkpoint
        return checkpoint.covered_count > checkpoint.system_message_count or bool(
            checkpoint.thinking_stripped_versions
        )

    def get_tail_from(self, index: int) -> list[ViewEntry]:
        """Return the raw entries from the transcript index `index`, which must follow any discarded one."""
        return self.raw_entries[len(self.raw_entries) - (self.header.message_count - index) :]

    def needs_discarded_messages(self, limit: TailReadLimit | None) -> bool:
        """Return True if messages were discarded although the remaining ones do not exceed `limit`.

        Repair may have removed what filled the budget, such as reasoning that no output follows.
        """
        return bool(self.discarded.ranges) and (
            limit is None or self.tokens - self.discarded.tokens <= limit.budget_tokens
        )


def build_state(
    header: ThreadHeader,
    checkpoint: Checkpoint,
    system_entries: list[ViewEntry],
    replacements: list[ViewEntry],
    tail: list[ViewEntry],
    entry_factory: EntryFactory,
    discarded: DiscardedMessages = NO_DISCARDED_MESSAGES,
    checkpoints_version: str | None = None,
    reload_message_count: int | None = None,
) -> ViewState:
    """Repair `replacements` and `tail` into a view, and compute its sizes."""
    message_format = detect_message_format(tail, get_format(checkpoint.message_format))
    if message_format is PLAIN_FORMAT and system_entries:
        # Anthropic's format has no leading system messages.
        default_format = PLAIN_FORMAT if "id" in system_entries[0].data else OPENAI_CHAT_FORMAT
        message_format = detect_message_format(system_entries, default_format)
    raw_entries = replacements + tail
    repaired = repair_entries(
        raw_entries,
        message_format,
        entry_factory,
        discarded.boundaries,
        repeated_request_index=checkpoint.repeated_request_index,
    )
    raw_offset, repaired_offset = repaired.last_group_offsets or (0, 0)
    entries = system_entries + repaired.entries
    uncovered_tokens = discarded.original_tokens + sum_original_tokens(system_entries + tail)
    return ViewState(
        header=header,
        checkpoint=checkpoint,
        checkpoints_version=checkpoints_version,
        system_entries=system_entries,
        raw_entries=raw_entries,
        replacement_count=len(replacements),
        discarded=discarded,
        message_format=message_format,
        entries=entries,
        tokens=sum_tokens(entries) + discarded.tokens,
        transcript_tokens=checkpoint.covered_tokens + uncovered_tokens,
        body_bytes=sum([entry.body_length for entry in system_entries + raw_entries]),
        has_cache_marks=has_cache_marks(entries),
        last_group_raw_offset=raw_offset,
        last_group_view_offset=len(system_entries) + repaired_offset,
        reload_message_count=reload_message_count,
    )


def apply_delta(
    state: ViewState, delta: ThreadDelta, thread_id: str, entry_factory: EntryFactory
) -> ViewState | None:
    """Return `state` extended by the appended rows, or None if it must be read again.

    Only the new rows and the last group are decoded and repaired.
    """
    header, previous_count = delta.header, state.header.message_count
    appended_hash = compute_prefix_hash(map(get_row_version, delta.rows), previous_count)
    prefix_hash = format_prefix_hash(state.header.prefix + appended_hash)
    if (
        delta.checkpoints_version != state.checkpoints_version
        or prefix_hash != header.prefix_hash
        or not state.raw_entries
    ):
        return None
    if not delta.rows:
        # A write to another branch changes only the revision.
        return state if header.revision == state.header.revision else replace(state, header=header)
    if state.reload_message_count is not None and header.message_count >= state.reload_message_count:
        return None
    new_entries = entry_factory.decode_rows(
        delta.rows, previous_count, thread_id, state.checkpoint.thinking_stripped_versions
    )
    raw_entries = state.raw_entries + new_entries
    raw_offset, view_offset = state.last_group_raw_offset, state.last_group_view_offset
    settled_entries = state.entries[:view_offset]
    repaired, last_group_offsets, has_orphaned_results = repair_entries(
        raw_entries[raw_offset:],
        state.message_format,
        entry_factory,
        preceding=settled_entries,
        repeated_request_index=state.checkpoint.repeated_request_index,
    )
    if (
        has_orphaned_results
        or last_group_offsets is None
        or detect_message_format(new_entries, state.message_format) is not state.message_format
    ):
        return build_state(
            header,
            state.checkpoint,
            state.system_entries,
            state.replacement_entries,
            raw_entries[state.replacement_count :],
            entry_factory,
            state.discarded,
            state.checkpoints_version,
            state.reload_message_count,
        )
    transcript_tokens, body_bytes = state.transcript_tokens, state.body_bytes
    for entry in new_entries:
        transcript_tokens += entry.original_tokens
        body_bytes += entry.body_length
    raw_advance, view_advance = last_group_offsets
    return replace(
        state,
        header=header,
        raw_entries=raw_entries,
        entries=settled_entries + repaired,
        tokens=state.tokens + sum_tokens(repaired) - sum_tokens(state.entries[view_offset:]),
        transcript_tokens=transcript_tokens,
        body_bytes=body_bytes,
        has_cache_marks=state.has_cache_marks or has_cache_marks(new_entries),
        last_group_raw_offset=raw_offset + raw_advance,
        last_group_view_offset=view_offset + view_advance,
    )


async def load_state(
    snapshot: TranscriptSnapshot,
    list_key: str,
    stored_checkpoints: VersionedValue,
    thread_id: str,
    entry_factory: EntryFactory,
    limit: TailReadLimit | None = None,
) -> ViewState:
    """Restore the view from the applicable checkpoint that covers most, or else from the whole transcript."""
    header = snapshot.header
    system_rows = await snapshot.read_system_rows()
    system_entries = entry_factory.decode_rows(system_rows, 0, thread_id)
    rewound_counts = [
        checkpoint.covered_count
        for checkpoint in parse_checkpoints(stored_checkpoints.value)
        if checkpoint.covered_count > header.message_count
    ]

    async def restore_state(
        checkpoint: Checkpoint,
        replacements: list[ViewEntry],
        tail: list[ViewEntry],
        discarded: DiscardedMessages,
    ) -> ViewState:
        return await run_in_thread_if(
            len(replacements) + len(tail) > MAX_INLINE_REPAIR_MESSAGES,
            build_state,
            header,
            checkpoint,
            system_entries,
            replacements,
            tail,
            entry_factory,
            discarded,
            stored_checkpoints.version,
            min(rewound_counts, default=None),
        )

    skipped_count = None
    async for checkpoint in iterate_checkpoints(snapshot, list_key, stored_checkpoints.value, system_rows):
        if checkpoint.covered_count == skipped_count:
            continue  # This is the retained copy of the skipped checkpoint.
        buffer = await read_tail(snapshot, checkpoint, system_rows, thread_id, entry_factory, limit)
        if buffer is None:
            continue
        tail = buffer.entries
        try:
            with_media = await attach_media(snapshot, checkpoint)
            is_slow = len(with_media.replacement_json) > MAX_INLINE_COMPACTION_BYTES
            replacements = await run_in_thread_if(is_slow, decode_replacements, with_media)
        except ValueError, RecursionError:
            continue
        pinned_versions = await snapshot.read_pinned_versions()
        if pinned_versions:
            start = sum(entry.pinned for entry in system_entries)
            stop = len(pinned_versions) - sum([entry.pinned for entry in tail])
            pinned_versions = pinned_versions[start:stop]
        pins_changed = pinned_versions != checkpoint.pinned_versions
        if pins_changed:
            replacements = await _update_pins(
                replacements, tail, checkpoint, snapshot, thread_id, entry_factory
            )
        state = await restore_state(checkpoint, replacements, tail, buffer.discarded)
        if _is_checkpoint_applicable(state, tail):
            return replace(
                state,
                skipped_covered_count=skipped_count,
                changed_pinned_versions=pinned_versions if pins_changed else None,
            )
        skipped_count = max(skipped_count or 0, checkpoint.covered_count)

    checkpoint = _create_empty_checkpoint(len(system_entries))
    buffer = await read_tail(snapshot, checkpoint, system_rows, thread_id, entry_factory, limit)
    assert buffer is not None
    state = await restore_state(checkpoint, [], buffer.entries, buffer.discarded)
    return replace(state, skipped_covered_count=skipped_count)


def _create_empty_checkpoint(system_message_count: int) -> Checkpoint:
    return Checkpoint(
        schema_version=1,
        system_message_count=system_message_count,
        covered_count=system_message_count,
        prefix_hash=format_prefix_hash(0),
    )


def _is_checkpoint_applicable(state: ViewState, tail: list[ViewEntry]) -> bool:
    """Return False if the checkpoint of `state` is valid, but no longer needed or no longer sufficient."""
    checkpoint = state.checkpoint
    return (
        state.transcript_tokens >= checkpoint.min_transcript_tokens
        and (checkpoint.has_request or find_last_request(tail) is not None)
        # In a view without a note, the message that started the view may have been removed.
        and (not checkpoint.cut_index or has_valid_start(state.entries))
    )


async def _update_pins(
    replacements: list[ViewEntry],
    tail: list[ViewEntry],
    checkpoint: Checkpoint,
    snapshot: TranscriptSnapshot,
    thread_id: str,
    entry_factory: EntryFactory,
) -> list[ViewEntry]:
    """Return `replacements` with each newly pinned message restored in full, with the rest of its group."""

    def find_groups(rows: Rows, start: int, index: int) -> list[MessageGroup]:
        """Return the group of the message at `index`, and the groups that it requires."""
        entries = entry_factory.decode_rows(rows, start, thread_id)
        groups, _, _, chains = group_entries(entries, get_format(checkpoint.message_format), entry_factory)
        offsets = {
            offset for offset, group in enumerate(groups) if any(entry.index == index for entry in group)
        }
        return [
            groups[offset]
            for offset in sorted(add_required_groups(groups, offsets, find_dependencies(chains)))
        ]

    covered = checkpoint.covered_range
    pinned_indexes = {
        index for index in await snapshot.read_pinned_indexes() if covered.start <= index < covered.stop
    }
    indexes_to_restore = pinned_indexes - {entry.index for entry in replacements if entry.pinned}
    request = find_last_request(replacements + tail)
    if request is not None and request.kind == "shortened" and request.index is not None:
        # The request may have been shortened to fit a message that is no longer pinned.
        indexes_to_restore.add(request.index)
    replacements = [replace(entry, pinned=entry.index in pinned_indexes) for entry in replacements]
    for index in sorted(indexes_to_restore):
        start = max(index - _PIN_SEARCH_DISTANCE, covered.start)
        rows = await snapshot.read_rows(start, min(index + _PIN_SEARCH_DISTANCE, covered.stop))
        groups = find_groups(remove_attachments(rows), start, index)
        if find_split_rows(rows, -1):
            # Only the attachments of the restored groups are read.
            offsets = [entry.index - start for group in groups for entry in group if entry.index is not None]
            restored_rows = await snapshot.restore_media([rows[offset] for offset in offsets])
            rows = remove_attachments(rows)
            for offset, row in zip(offsets, restored_rows, strict=True):
                rows[offset] = row
            groups = find_groups(rows, start, index)
        present_indexes = {entry.index for entry in replacements} - {None}
        for group in groups:
            group_indexes = {entry.index for entry in group} - {None}
            if not group_indexes <= present_indexes:
                replacements = [entry for entry in replacements if entry.index not in group_indexes]
                offset = find_insertion_offset(replacements, get_first_index(group) or 0)
                replacements[offset:offset] = group
                continue
            for original in group:
                if original.index == index:
                    replacements = [original if entry.index == index else entry for entry in replacements]
    return replacements
