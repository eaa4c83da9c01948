"""Run a caller's strategy function on plain dicts, and match its output to the transcript's messages."""

import re
from collections.abc import Callable
from typing import Any

from threadstore.compaction.entries import (
    ViewEntry,
    copy_messages,
    find_insertion_offset,
    has_part_kind,
    sum_tokens,
)
from threadstore.compaction.plan import Plan
from threadstore.compaction.repair import (
    MessageGroup,
    flag_placeholder_results,
    get_first_index,
    group_entries,
    is_group_incomplete,
)
from threadstore.compaction.retention import add_required_groups
from threadstore.concurrency import await_if_needed, run_in_thread_if
from threadstore.errors import InvalidMessage
from threadstore.formats.registry import analyze_message
from threadstore.formats.text import render_text
from threadstore.messages import notes
from threadstore.messages.diff import Matches, align_sequences, find_longest_increasing_subsequence
from threadstore.messages.models import ValidatedMessage, validate_messages
from threadstore.messages.serialization import Json, compute_version, decode_json

type StrategyFunction = Callable[[list[Json], int], Any]
"""`(messages, budget) -> list | None`, sync or async."""

_GENERATED_NOTE = re.compile(
    rf"User: \[\d+ earlier messages? (was|were) left out to save space\.\]|\w+: {re.escape(notes.BRIDGE)}"
)


async def apply_custom_strategy(function: StrategyFunction, name: str, plan: Plan) -> None:
    """Call `function` with a copy of the view, and apply the list that it returns to `plan`."""
    is_slow = plan.state.is_slow_to_compact
    input_entries, input_messages = await run_in_thread_if(is_slow, _build_input, plan)
    output = await await_if_needed(function(list(input_messages), plan.target_tokens))
    if output is not None:
        await run_in_thread_if(is_slow, _apply_output, plan, name, input_entries, input_messages, output)


def _build_input(plan: Plan) -> tuple[list[ViewEntry], list[Json]]:
    # Earlier notes are included, but not `notes.OPENER`, which would precede the thread's first message.
    entries = plan.build_view() if plan.cut_index else plan.state.system_entries + plan.entries
    return entries, copy_messages(entries)


def _apply_output(
    plan: Plan, name: str, input_entries: list[ViewEntry], input_messages: list[Json], output: Any
) -> None:
    try:
        messages = validate_messages(output)
    except InvalidMessage as error:
        raise InvalidMessage(
            f"The strategy {name} must return a list of messages, or None. {error}"
        ) from None

    input_versions = [compute_version(entry.data, "A message") for entry in input_entries]
    # A built-in strategy that the function called adds a marker and bridges. The plan adds its own.
    input_version_set = set(input_versions)
    messages = [
        message
        for message in messages
        if message.version in input_version_set or not _GENERATED_NOTE.fullmatch(render_text(message.data))
    ]
    matches = _match_messages(messages, input_messages, input_versions)
    _match_edited_messages(matches, input_entries, messages)

    # Calls, results and the latest request are valid only in their original order. New messages do not move.
    ordered_matches = iter(
        sorted((match, offset) for offset, match in enumerate(matches) if match is not None)
    )
    entries: list[ViewEntry] = []
    for offset, match in enumerate(matches):
        if match is None:
            added = plan.entry_factory.create_entry(decode_json(messages[offset].body), "stand-in")
            # A second copy of a message is invalid if it repeats an id.
            has_id = "id" in added.data or added.structure.calls or added.structure.results
            if not (has_id and messages[offset].version in input_version_set):
                entries.append(added)
            continue
        input_offset, output_offset = next(ordered_matches)
        entry, message = input_entries[input_offset], messages[output_offset]
        if entry.kind == "note" or entry in plan.state.system_entries:
            continue
        if plan.is_protected(entry) or message.version == input_versions[input_offset]:
            entries.append(entry)
        else:
            entries.append(plan.entry_factory.replace_content(entry, decode_json(message.body), "shortened"))
    _replace_entries(plan, _restore_protected_groups(plan, entries))


def _match_messages(
    messages: list[ValidatedMessage], input_messages: list[Json], input_versions: list[str]
) -> Matches:
    """Return the offset in the input of each of `messages`, by identity or else by content."""
    offsets_by_identity = {id(message): offset for offset, message in enumerate(input_messages)}
    identity_matches: Matches = [offsets_by_identity.pop(id(message.data), None) for message in messages]
    # Strategies keep the end of a list, so a copy of a repeated message is matched from the end.
    reversed_matches = align_sequences(
        input_versions[::-1],
        [message.version for message in reversed(messages)],
        _reverse_matches(identity_matches, len(input_versions)),
    )
    return _reverse_matches(reversed_matches, len(input_versions))


def _reverse_matches(matches: Matches, input_count: int) -> Matches:
    return [None if match is None else input_count - 1 - match for match in reversed(matches)]


def _match_edited_messages(
    matches: Matches, input_entries: list[ViewEntry], messages: list[ValidatedMessage]
) -> None:
    """Match the messages between two matches as edited copies, if their number and roles are unchanged."""
    anchors = [
        (offset, match)
        for offset in find_longest_increasing_subsequence(matches)
        if (match := matches[offset]) is not None
    ]
    matched_offsets = set(matches)
    for (output_before, input_before), (output_after, input_after) in zip(
        [(-1, -1), *anchors], [*anchors, (len(messages), len(input_entries))], strict=True
    ):
        if output_after - output_before != input_after - input_before:
            continue
        pairs = list(
            zip(range(output_before + 1, output_after), range(input_before + 1, input_after), strict=True)
        )
        if all(
            matches[output_offset] is None
            and input_offset not in matched_offsets
            and analyze_message(messages[output_offset].data).role
            == input_entries[input_offset].structure.role
            for output_offset, input_offset in pairs
        ):
            for output_offset, input_offset in pairs:
                matches[output_offset] = input_offset


def _restore_protected_groups(plan: Plan, entries: list[ViewEntry]) -> list[ViewEntry]:
    """Return `entries` with each group that is protected, awaits results or is depended on, complete."""
    kept_indexes = {entry.index for entry in entries}
    last_turn_offset = plan.find_last_turn_offset()
    required_offsets, stop = set(), 0
    for offset, group in enumerate(plan.groups):
        kept_entries = [entry for entry in group if entry.index in kept_indexes]
        stop = stop if len(kept_entries) == len(group) else offset + 1
        # Without its results, a call of the last turn would appear to be waiting.
        is_last_round = offset == last_turn_offset and (
            is_group_incomplete(group) or any(entry.structure.calls for entry in kept_entries)
        )
        if is_last_round or any(entry.index in plan.dependencies for entry in kept_entries):
            required_offsets.add(offset)
    required_offsets |= plan.find_required_offsets(stop)
    required_offsets = add_required_groups(plan.groups, required_offsets, plan.dependencies)
    for group_offset, group in enumerate(plan.groups):
        if group_offset in required_offsets:
            entries_by_index = {entry.index: entry for entry in entries}
            indexes = {entry.index for entry in group if entry.index is not None}
            if not indexes <= entries_by_index.keys():
                entries = [entry for entry in entries if entry.index not in indexes]
                offset = find_insertion_offset(entries, min(indexes))
                entries[offset:offset] = [
                    entry if entry.index is None else entries_by_index.get(entry.index, entry)
                    for entry in group
                ]
    return entries


def _replace_entries(plan: Plan, entries: list[ViewEntry]) -> None:
    groups = group_entries(entries, plan.state.message_format, plan.entry_factory).groups
    for group in groups:
        # After repair, a message may hold nothing but the placeholders that were merged into it.
        if group[-1].structure.role == "tool" and set(flag_placeholder_results(group[-1])) == {True}:
            group[-1] = plan.entry_factory.create_entry(group[-1].copy_message(), "stand-in")
    if _replace_groups(plan, groups):
        plan.has_marker = True
        _evict_to_fit_marker(plan)


def _replace_groups(plan: Plan, groups: list[MessageGroup]) -> bool:
    """Set the groups of `plan`, and return True if that dropped a message of the transcript."""
    kept_indexes = {entry.index for group in groups for entry in group}
    dropped_indexes = [
        entry.index for entry in plan.entries if entry.index is not None and entry.index not in kept_indexes
    ]
    if dropped_indexes:
        last_dropped_index = max(dropped_indexes)
        later_indexes = (index for index in kept_indexes if index is not None and index > last_dropped_index)
        plan.cut_index = max(plan.cut_index, min(later_indexes, default=plan.state.header.message_count))
    plan.groups = groups
    return bool(dropped_indexes)


def _evict_to_fit_marker(plan: Plan) -> None:
    """If the output fit the budget without the marker, drop only enough groups to fit the marker too."""
    if sum_tokens(plan.state.system_entries + plan.entries) > plan.budget_tokens:
        return
    while plan.view_tokens > plan.budget_tokens:
        droppable_offsets = (
            offset
            for offset, group in enumerate(plan.groups[: plan.find_last_turn_offset()])
            if not (plan.is_group_protected(group) or has_part_kind(group, "setting"))
            and get_first_index(group) is not None
            and plan.dependencies.keys().isdisjoint(entry.index for entry in group)
        )
        if (oldest_offset := next(droppable_offsets, None)) is None:
            return
        _replace_groups(plan, plan.groups[:oldest_offset] + plan.groups[oldest_offset + 1 :])
