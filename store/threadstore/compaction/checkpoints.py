"""Build checkpoints from a finished plan, and save them. `storage.checkpoints` defines their schema."""

from functools import partial
from typing import Any, NamedTuple

import msgspec

from threadstore.compaction.checkpoint_media import detach_media
from threadstore.compaction.entries import (
    ViewEntry,
    decode_replacements,
    encode_replacements,
    find_last_request,
    sum_original_tokens,
)
from threadstore.compaction.lookup import get_strategy_hash, parse_strings
from threadstore.compaction.models import Compaction
from threadstore.compaction.plan import Plan
from threadstore.compaction.repair import get_first_index, is_placeholder_result
from threadstore.compaction.sources import TranscriptSource
from threadstore.compaction.state import ViewState, build_state
from threadstore.compaction.tails import is_checkpoint_valid
from threadstore.messages import notes
from threadstore.messages.serialization import compute_prefix_hash, compute_version, format_prefix_hash
from threadstore.namespaces import CHECKPOINTS, COMPACTIONS, RETAINED_CHECKPOINTS
from threadstore.storage.checkpoints import Checkpoint, build_retained_key, parse_checkpoints
from threadstore.storage.snapshots import DatabaseSnapshot, MetadataKey

_RECORDS_KEY = (COMPACTIONS, "recent")
_MAX_STORED_CHECKPOINTS = 4
_MAX_STORED_RECORDS = 20
_MAX_STORED_STRINGS = 512
_MAX_SMALL_REPLACEMENT_BYTES = 4096
_MAX_FINGERPRINTS_PER_VIEW = 8


class PlanResult(NamedTuple):
    """The output of a finished plan."""

    state: ViewState
    """The state that later requests restore from the checkpoint, so that their views extend this one."""
    checkpoints: list[Checkpoint]
    """The new checkpoints, newest first."""
    previous: Checkpoint | None
    """The checkpoint that the plan started from."""
    request_index: int | None
    fingerprints: list[str]
    """The values by which `save` recognizes the view."""


def finish_plan(plan: Plan, min_transcript_tokens: int, needs_fingerprints: bool) -> PlanResult:
    """Build the checkpoints for `plan`, which apply to transcripts of at least `min_transcript_tokens`."""
    checkpoint = _build_checkpoint(plan, _find_unmodified_tail_start(plan), min_transcript_tokens)
    state = _restore_state(plan, checkpoint)
    if state.tokens > max(plan.view_tokens, plan.budget_tokens):
        checkpoint = _build_checkpoint(plan, state.header.message_count, min_transcript_tokens)
        state = _restore_state(plan, checkpoint)

    checkpoints, min_covered_count = [checkpoint], _compute_min_covered_count(plan)
    if plan.has_new_summary and checkpoint.covered_count > min_covered_count:
        # An edit to a message that was only shortened must not invalidate the summary.
        shorter = _build_checkpoint(plan, min_covered_count, min_transcript_tokens)
        if shorter.covered_count < checkpoint.covered_count:
            checkpoints = [msgspec.structs.replace(checkpoint, inherits_summary=True), shorter]
            state = msgspec.structs.replace(state, checkpoint=checkpoints[0])
    previous = plan.state.checkpoint if plan.state.is_from_checkpoint else None
    fingerprints = _compute_fingerprints(state) if needs_fingerprints else []
    return PlanResult(state, checkpoints, previous, plan.request_index, fingerprints)


def _compute_min_covered_count(plan: Plan) -> int:
    """Return the fewest messages that a checkpoint of `plan` may cover.

    A shared summary can include messages that are still in the view. The checkpoint that covers most
    messages is used, so a new one must not cover fewer than one that was skipped.
    """
    state = plan.state
    summarized_stops = [stop for _, stop in plan.summarized_ranges]
    return max(
        plan.cut_index, state.checkpoint.covered_count, state.skipped_covered_count or 0, *summarized_stops
    )


def _find_unmodified_tail_start(plan: Plan) -> int:
    """Return the index from which the view equals the transcript, so that no checkpoint need cover it."""
    tail_start = plan.state.header.message_count
    if any(entry.index == plan.request_index and entry.kind == "shortened" for entry in plan.entries):
        # Later messages may have caused the shortening, which must not outlast their removal.
        return tail_start
    min_start = _compute_min_covered_count(plan)
    initial_indexes = [entry.index for entry in plan.initial_entries]
    stop = len(initial_indexes)
    for group in reversed(plan.groups):
        first_index = get_first_index(group)
        if (
            first_index is None
            or first_index < min_start
            or initial_indexes[max(stop - len(group), 0) : stop] != [entry.index for entry in group]
            or not plan.are_unmodified(group)
        ):
            break
        tail_start, stop = first_index, stop - len(group)
    return tail_start


def _build_checkpoint(plan: Plan, covered_count: int, min_transcript_tokens: int) -> Checkpoint:
    """Return a checkpoint that covers `covered_count` messages, or more if a late tool result follows."""
    state, previous = plan.state, plan.state.checkpoint
    note_offset, note_entries = plan.build_notes()
    replacements: list[ViewEntry] = []
    for offset, group in enumerate((*plan.groups[:note_offset], note_entries, *plan.groups[note_offset:])):
        first_index = get_first_index(group)
        if first_index is not None and first_index >= covered_count and offset > note_offset:
            break
        # Repair recreates the placeholders, unless the real result has been appended by then.
        replacements += [
            entry for entry in group if not is_placeholder_result(entry) or group is plan.groups[-1]
        ]
        covered_count = max([covered_count, *(entry.index + 1 for entry in group if entry.index is not None)])

    tail = state.get_tail_from(covered_count)
    newly_covered = state.raw_entries[state.replacement_count : len(state.raw_entries) - len(tail)]
    system_hash = compute_prefix_hash([entry.version for entry in state.system_entries])
    tail_hash = compute_prefix_hash([entry.version for entry in tail], covered_count)
    pinned_versions = state.changed_pinned_versions
    if pinned_versions is None:
        pinned_versions = previous.pinned_versions
    return msgspec.structs.replace(
        previous,
        covered_count=covered_count,
        prefix_hash=format_prefix_hash(state.header.prefix - system_hash - tail_hash),
        replacement_json=encode_replacements(replacements),
        covered_tokens=state.transcript_tokens - sum_original_tokens(state.system_entries + tail),
        pinned_versions=pinned_versions + [entry.version for entry in newly_covered if entry.pinned],
        thinking_stripped_versions=[
            entry.version for entry in tail if entry.version in plan.thinking_stripped_versions
        ],
        has_request=_has_last_covered_request(plan, replacements, newly_covered),
        cut_index=plan.cut_index,
        repeated_request_index=plan.repeated_request_index,
        summary=plan.summary,
        summary_role=plan.summary_role,
        summarized_ranges=plan.summarized_ranges,
        has_marker=plan.has_marker,
        message_format=state.message_format.name,
        min_transcript_tokens=min_transcript_tokens,
        has_pending_summary=plan.has_pending_summary,
        inherits_summary=not plan.has_new_summary
        and (previous.inherits_summary or covered_count > previous.covered_count),
        is_self_contained=plan.is_self_contained,
    )


def _has_last_covered_request(
    plan: Plan, replacements: list[ViewEntry], newly_covered: list[ViewEntry]
) -> bool:
    """Return True if `replacements` includes the last request of the covered range."""
    state = plan.state
    request = find_last_request(newly_covered)
    index = request.index if request else None
    if state.discarded.last_request_index is not None:
        index = max(index or 0, state.discarded.last_request_index)
    if index is None and state.checkpoint.has_request:
        request = find_last_request(state.replacement_entries)
        index = request.index if request else None
    if index is None:
        return state.checkpoint.has_request
    # An earlier request may have been shortened, and a rewind can make it the latest again.
    return any(
        entry.index == index and (entry.kind == "verbatim" or index == plan.request_index)
        for entry in replacements
    )


def _restore_state(plan: Plan, checkpoint: Checkpoint) -> ViewState:
    state, entry_factory = plan.state, plan.entry_factory
    stripped_versions = set(checkpoint.thinking_stripped_versions)
    tail = [
        entry_factory.strip_thinking(entry) if entry.version in stripped_versions else entry
        for entry in state.get_tail_from(checkpoint.covered_count)
    ]
    replacements = decode_replacements(checkpoint)
    return build_state(state.header, checkpoint, state.system_entries, replacements, tail, entry_factory)


def _compute_fingerprints(state: ViewState) -> list[str]:
    """Return the values by which `save` recognizes the view. A view with a built-in note needs none."""
    generated = [entry for entry in state.replacement_entries if entry.kind != "verbatim"]
    if not generated:
        versions = _compute_versions([entry for entry in state.entries if entry.structure.role != "system"])
        return [notes.compute_view_fingerprint(versions)]
    if any(notes.has_note(entry.body) for entry in generated):
        return []
    return _compute_versions(generated[:_MAX_FINGERPRINTS_PER_VIEW])


def _compute_versions(entries: list[ViewEntry]) -> list[str]:
    return [compute_version(entry.data, "A message") for entry in entries]


async def save_result(
    source: TranscriptSource, checkpoint_key: str | None, result: PlanResult, record: Compaction | None
) -> ViewState | None:
    """Store `result` and `record` in one write, provided that the covered messages are unchanged.

    If `checkpoint_key` is None, as for a stateless compactor, only the fingerprints are stored.

    Returns:
        The state with the new version of the stored checkpoints, or None if it must not be cached.
    """
    metadata_key = None if checkpoint_key is None else source.build_metadata_key(CHECKPOINTS, checkpoint_key)
    changes: dict[MetadataKey, Any] = {}
    if checkpoint_key is not None and metadata_key is not None:
        _, list_key = metadata_key
        checkpoints = [await detach_media(source, checkpoint) for checkpoint in result.checkpoints]
        state = msgspec.structs.replace(result.state, checkpoint=checkpoints[0])
        result = result._replace(state=state, checkpoints=checkpoints)
        changes[metadata_key] = partial(_merge_checkpoints, result)
        if source.is_thread_scoped:
            changes |= _build_retention_changes(list_key, result)
        elif not source.has_atomic_updates and result.state.checkpoint.summary:
            # Other budgets cannot list the keys of this metadata store, so an entry lists them.
            index_key = source.build_metadata_key(CHECKPOINTS, get_strategy_hash(checkpoint_key))
            changes[index_key] = partial(_merge_strings, [list_key])
    if result.fingerprints:
        changes[notes.ISSUED] = partial(_merge_strings, result.fingerprints)
    if metadata_key is not None and source.is_thread_scoped and record is not None:
        changes[_RECORDS_KEY] = partial(_append_record, record)
    if not changes:
        return None
    state = result.state
    updated = await source.update_metadata(state.header, changes, partial(_is_still_valid, state))
    if not updated or metadata_key is None:
        return None
    stored = updated[metadata_key]
    if any(each.covered_count > state.checkpoint.covered_count for each in parse_checkpoints(stored.value)):
        return None  # If that checkpoint is valid, other processes will use it.
    return msgspec.structs.replace(state, checkpoints_version=stored.version)


async def _is_still_valid(state: ViewState, snapshot: DatabaseSnapshot) -> bool:
    """Return True if the checkpoint of `state` may be stored although the thread was rewritten meanwhile."""
    checkpoint = state.checkpoint
    if snapshot.header.erased != state.header.erased and checkpoint.can_quote_any_message:
        return False
    # After a switch to another branch, the checkpoint is needed for the switch back.
    return await is_checkpoint_valid(checkpoint, snapshot) or await snapshot.is_on_any_branch(
        checkpoint.covered_range
    )


async def read_records(source: TranscriptSource) -> list[Compaction]:
    """Return the records of the latest compactions of `source`, oldest first."""
    entry = await source.read_snapshot(lambda snapshot: snapshot.read_entry(_RECORDS_KEY))
    return _parse_records(entry.value)


def _build_retention_changes(list_key: str, result: PlanResult) -> dict[MetadataKey, Any]:
    """Return the changes that retain the new checkpoints, and delete the previous one unless it is needed.

    The last checkpoint of each branch is therefore retained, with every earlier one that is small or holds
    a summary that no other does. Any other can be rebuilt without a summarizer call.
    """
    values: list[tuple[Checkpoint, Any]] = [(each, [each.to_json()]) for each in result.checkpoints]
    if (previous := result.previous) is not None:
        is_needed = len(previous.replacement_json) <= _MAX_SMALL_REPLACEMENT_BYTES or (
            previous.summary and not previous.inherits_summary
        )
        values.insert(0, (previous, [previous.to_json()] if is_needed else None))
    return {
        (RETAINED_CHECKPOINTS, build_retained_key(list_key, each.covered_count, each.prefix_hash)): (
            lambda stored, value=value: value
        )
        for each, value in values
    }


def _merge_checkpoints(result: PlanResult, stored: Any) -> list[Any]:
    """Prepend the checkpoints of `result` to the stored list, keeping only the newest for each range."""
    unique: dict[tuple[int, str], Checkpoint] = {}
    request_index = result.request_index
    for checkpoint in filter(None, (*result.checkpoints, result.previous, *parse_checkpoints(stored))):
        unique.setdefault((checkpoint.covered_count, checkpoint.prefix_hash), checkpoint)
    # A long tool loop must not evict the checkpoint that applies when its turn is regenerated.
    before_turn = next(
        (checkpoint for checkpoint in unique.values() if checkpoint.covered_count <= (request_index or 0)),
        None,
    )
    return [
        checkpoint.to_json()
        for rank, checkpoint in enumerate(unique.values())
        if rank < _MAX_STORED_CHECKPOINTS or checkpoint is before_turn
    ]


def _merge_strings(strings: list[str], stored: Any) -> list[str]:
    return list(dict.fromkeys(parse_strings(stored) + strings))[-_MAX_STORED_STRINGS:]


def _append_record(record: Compaction, stored: Any) -> Any:
    return msgspec.to_builtins([*_parse_records(stored), record][-_MAX_STORED_RECORDS:])


def _parse_records(stored: Any) -> list[Compaction]:
    try:
        return msgspec.convert(stored or [], list[Compaction])
    except msgspec.ValidationError:
        return []
