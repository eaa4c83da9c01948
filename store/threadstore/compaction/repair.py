"""Group the messages that are kept or dropped together, and repair sequences that a provider would reject.

Repair leaves a valid transcript unchanged, and is idempotent. An "offset" is relative to the list of
entries that is being repaired, whereas an "index" is relative to the transcript.
"""

import re
from collections.abc import Container, Sequence
from heapq import heappop, heappush
from itertools import chain
from typing import NamedTuple

from threadstore.compaction.alternation import insert_bridges
from threadstore.compaction.entries import EntryFactory, ViewEntry
from threadstore.compaction.pairing import CallChain, CallPairing, PairedCall, scan_valid_groups
from threadstore.formats.malformed import repair_plain_message
from threadstore.formats.protocol import Format, Part
from threadstore.formats.registry import (
    PLAIN_FORMAT,
    PLAIN_TEXT_PARTS,
    analyze_message,
    find_parts_outside_results,
    get_value_at_path,
)
from threadstore.formats.transforms import remove_parts
from threadstore.messages import notes
from threadstore.messages.serialization import encode_json

type MessageGroup = list[ViewEntry]
"""Messages that cannot be separated, such as a reply's reasoning, its tool calls and their results."""

_MAX_RESULT_DISTANCE = 64
"""A result this many messages after its call is moved up to the call, which bounds the size of a group."""
_THINKING_KINDS = ("thinking", "reasoning")
_REPLY_PREFIX_KINDS = (*_THINKING_KINDS, "reference")
"""The kinds of part that cannot be separated from the rest of their reply."""
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')


class GroupedEntries(NamedTuple):
    groups: list[MessageGroup]
    last_group_offset: int
    """The input offset of the last group, the only one that an append without orphaned results changes."""
    has_orphaned_results: bool
    """Whether a tool result did not follow its call."""
    chains: list[CallChain]


class RepairedEntries(NamedTuple):
    entries: list[ViewEntry]
    last_group_offsets: tuple[int, int] | None
    """The offset of the last group in the input and in `entries`. None if there is no group."""
    has_orphaned_results: bool


def group_entries(
    entries: list[ViewEntry],
    message_format: Format,
    entry_factory: EntryFactory,
    boundaries: Container[int | None] = (),
) -> GroupedEntries:
    """Repair and group `entries`. A message whose index is in `boundaries` always starts a group."""
    return _GroupBuilder(entries, message_format, entry_factory).build_groups(boundaries)


def repair_entries(
    entries: list[ViewEntry],
    message_format: Format,
    entry_factory: EntryFactory,
    boundaries: Container[int | None] = (),
    *,
    preceding: Sequence[ViewEntry] = (),
    repeated_request_index: int | None = None,
) -> RepairedEntries:
    """Return the result of `group_entries` and `insert_bridges` as one list that is ready to send."""
    start, is_valid = scan_valid_groups(entries) if message_format.accepts_plain_messages else (0, False)
    if is_valid:
        groups, last_group_offset, has_orphaned_results = [entries[start:]], 0, False
    else:
        groups, last_group_offset, has_orphaned_results, _ = group_entries(
            entries[start:], message_format, entry_factory, boundaries
        )
    last_group = groups[-1] if groups else None
    if last_group is not None:
        # Reasoning enters the view together with the output that follows it, so no later view must remove it.
        _drop_trailing_reasoning(last_group)
    repaired = insert_bridges(
        chain(_merge_valid_run(entries[:start]), filter(None, groups)),
        message_format,
        entry_factory,
        preceding=preceding,
        repeated_request_index=repeated_request_index,
        boundaries=boundaries,
    )
    if last_group is None:
        return RepairedEntries(repaired, None, has_orphaned_results)
    last_group_offsets = (start + last_group_offset, len(repaired) - len(last_group))
    return RepairedEntries(repaired, last_group_offsets, has_orphaned_results)


def _merge_valid_run(entries: list[ViewEntry]) -> list[Sequence[ViewEntry]]:
    """Group valid `entries` for `insert_bridges`. The consecutive messages at the end need only one check."""
    start = stop = len(entries)
    if stop > 1 and entries[-1].structure.role != "system" and (last_index := entries[-1].index) is not None:
        index = last_index
        for entry in reversed(entries):
            if entry.index != index or entry.kind != "verbatim":
                break
            index -= 1
        start -= last_index - index
        while start < stop and entries[start].structure.role == "system":
            start += 1
    return [*zip(entries[:start]), entries[start:]] if start < stop else [*zip(entries)]


def get_first_index(group: MessageGroup) -> int | None:
    for entry in group:
        if entry.index is not None:
            return entry.index
    return None


def is_group_incomplete(group: MessageGroup) -> bool:
    """Return True if `group` has calls without results, or ends with reasoning that no output follows."""
    open_call_count = sum([len(entry.structure.calls) - len(entry.structure.results) for entry in group])
    return _is_reasoning_only(group[-1]) or open_call_count > 0


def flag_placeholder_results(entry: ViewEntry) -> list[bool]:
    """Return, for each tool result in `entry`, whether it is the placeholder for a missing result."""
    results = entry.structure.results
    message = entry.copy_message() if results else {}
    return [get_value_at_path(message, result.value) == notes.NO_RESULT for result in results]


def is_placeholder_result(entry: ViewEntry) -> bool:
    return entry.index is None and any(flag_placeholder_results(entry))


def _is_reply(entry: ViewEntry) -> bool:
    return entry.structure.role in ("assistant", "unknown") and "native" not in entry.structure.kinds


def _is_reasoning_only(entry: ViewEntry) -> bool:
    return "reasoning" in entry.structure.kinds and not entry.structure.parts[0].path


def _drop_trailing_reasoning(entries: list[ViewEntry]) -> None:
    """Providers reject reasoning that no output follows."""
    while entries and _is_reasoning_only(entries[-1]):
        entries.pop()


class _UnknownCalls:
    """The calls that a group may have in an unknown format or as a reference. Each entry is scanned once."""

    def __init__(self, group: MessageGroup) -> None:
        self.group = group
        self.has_reference = False
        self.json_strings: set[str] = set()
        """Every string in the group's unknown messages, any of which may be a call id."""
        self._scanned_entries: dict[int, ViewEntry] = {}

    def scan_new_entries(self) -> None:
        for entry in reversed(self.group):
            if id(entry) in self._scanned_entries:
                break
            self._scanned_entries[id(entry)] = entry
            self.has_reference |= "reference" in entry.structure.kinds
            if entry.structure.role == "unknown":
                self.json_strings.update(_JSON_STRING.findall(encode_json(entry.data)))


class _GroupBuilder:
    """One pass over a list of entries. Each entry joins the last group, starts a new one, or is dropped."""

    def __init__(self, entries: list[ViewEntry], message_format: Format, entry_factory: EntryFactory) -> None:
        self.entries = entries
        self.message_format = message_format
        self.entry_factory = entry_factory
        self.pairing = CallPairing(entries)
        self.groups: list[MessageGroup] = []
        self.last_group_offset = 0
        self.has_orphaned_results = False
        # The remaining attributes describe the last group.
        self.open_calls: dict[int, PairedCall] = {}
        """The calls whose result has not been reached, in order, by object identity."""
        self.calls_by_result_offset: dict[int, list[PairedCall]] = {}
        """The open calls that have a result later in the input."""
        self.result_offsets: list[int] = []
        """A heap of the keys of `calls_by_result_offset`."""
        self.resultless_call_keys: list[int] = []
        """The keys of the open calls that have no result in the input."""
        self.unknown_calls: _UnknownCalls | None = None
        self.has_results = False
        self.has_reasoning = False

    def build_groups(self, boundaries: Container[int | None]) -> GroupedEntries:
        for offset, entry in enumerate(self.entries):
            if entry.structure.parts is PLAIN_TEXT_PARTS and not self.message_format.accepts_plain_messages:
                entry = self.convert_plain_message(entry)
            if (self.open_calls or self.has_reasoning) and entry.index in boundaries:
                self.close_group()
                self.has_reasoning = False
            if entry.structure.parts is PLAIN_TEXT_PARTS and not (self.open_calls or self.has_reasoning):
                self.groups.append([entry])
                self.last_group_offset, self.has_results = offset, False
                continue
            if entry.structure.results and not entry.structure.format.embeds_results:
                remainder = self.consume_results(offset, entry)
                if remainder is None:
                    continue
                entry = remainder
            if orphaned_parts := self.pairing.orphaned_server_results.get(offset):
                self.has_orphaned_results = True
                entry = self.entry_factory.replace_content(
                    entry, remove_parts(entry.data, orphaned_parts) or {}
                )
            if entry.structure.role == "unknown" and self.follows_known_format():
                entry = self.entry_factory.replace_content(entry, repair_plain_message(entry.data))
            if entry.structure.role == "unknown":
                # A message in an unknown format may be the result of a call that has no other.
                while self.resultless_call_keys:
                    self.open_calls.pop(self.resultless_call_keys.pop(), None)
            elif len(entry.structure.parts) > 1 and entry.structure.format is PLAIN_FORMAT:
                entry = self.entry_factory.replace_content(entry, self.message_format.tidy(entry.data))
            if self.is_rejected(offset, entry):
                continue
            if (self.open_calls or self.has_reasoning) and self.should_join_group(offset, entry):
                self.join_group(entry)
            else:
                if self.open_calls or self.has_reasoning:
                    self.close_group()
                self.groups.append([entry])
                self.last_group_offset, self.has_results, self.has_reasoning = offset, False, False
            if entry.structure.role == "assistant" and entry.structure.format is not PLAIN_FORMAT:
                for call in self.pairing.calls_by_offset.get(offset, ()):
                    if not call.is_chained:
                        self.add_open_call(call)
                self.has_reasoning |= not entry.structure.kinds.isdisjoint(_REPLY_PREFIX_KINDS)
        # Calls at the very end stay open, unless the single message that holds their results exists.
        if self.open_calls and self.has_results and self.get_open_call_format().results_key:
            self.close_group()
        return GroupedEntries(
            self.groups, self.last_group_offset, self.has_orphaned_results, self.pairing.chains
        )

    def convert_plain_message(self, entry: ViewEntry) -> ViewEntry:
        data = self.message_format.note(entry.data["content"], entry.structure.role, {"id": entry.index})
        converted = self.entry_factory.replace_content(entry, data)
        converted.structure = analyze_message(data)
        return converted

    def follows_known_format(self) -> bool:
        """Return True if an unrecognized message here is malformed, rather than in an unregistered format."""
        return bool(self.groups) and self.groups[-1][-1].structure.role != "unknown"

    def is_rejected(self, offset: int, entry: ViewEntry) -> bool:
        """Return True if providers reject `entry` at `offset`, so that it is left out."""
        if entry.structure.empty:
            return self.get_format(entry).refuses_empty(entry.data)
        return (
            entry.structure.role == "system"
            and offset + 1 < len(self.entries)
            and entry.structure.format.must_be_last(entry.data)
        )

    def add_open_call(self, call: PairedCall) -> None:
        self.open_calls[id(call)] = call
        if not call.result:
            self.resultless_call_keys.append(id(call))
        if call.result_offset is not None:
            self.calls_by_result_offset.setdefault(call.result_offset, []).append(call)
            heappush(self.result_offsets, call.result_offset)

    def get_open_call_format(self) -> Format:
        return next(iter(self.open_calls.values())).entry.structure.format

    def get_format(self, entry: ViewEntry) -> Format:
        return self.message_format if entry.structure.format is PLAIN_FORMAT else entry.structure.format

    def join_group(self, entry: ViewEntry) -> None:
        if not _is_reply(entry):
            _drop_trailing_reasoning(self.groups[-1])
        self.groups[-1].append(entry)

    def consume_results(self, offset: int, entry: ViewEntry) -> ViewEntry | None:
        """Add `entry` to the last group if it has a result for it. Otherwise return its other parts."""
        calls = self.calls_by_result_offset.pop(offset, ())
        matched_results = {self.open_calls.pop(id(call)).result for call in calls}
        if len(matched_results) < len(entry.structure.results):
            matched_results.update(self.find_results_of_unknown_calls(offset, entry))
        valid_results = matched_results.union(self.pairing.chained_results.get(offset, ()))
        orphaned_results = [result for result in entry.structure.results if result not in valid_results]
        if orphaned_results:
            self.has_orphaned_results = True
            data = remove_parts(entry.data, orphaned_results)
            if data is None:
                return None
            entry = self.entry_factory.replace_content(entry, data)
        if not matched_results:
            return None if entry.structure.empty else entry
        self.join_group(entry)
        is_split_round = self.has_results and not self.open_calls and entry.structure.format.merges_results
        self.has_results, self.has_reasoning = True, False
        if entry.structure.role == "user" or is_split_round:
            self.close_group()
        return None

    def find_results_of_unknown_calls(self, offset: int, entry: ViewEntry) -> list[Part]:
        """Return the results whose call may be in the last group, as a reference or in an unknown format."""
        last_group = self.groups[-1] if self.groups else []
        if self.unknown_calls is None or self.unknown_calls.group is not last_group:
            self.unknown_calls = _UnknownCalls(last_group)
        self.unknown_calls.scan_new_entries()
        # A model without structured calls writes them as text, and gets results with no id or name.
        follows_reply = bool(last_group) and last_group[-1].structure.role in ("assistant", "tool")
        may_be_unpaired = follows_reply and entry.structure.format.allows_unpaired_results
        candidates = [
            result
            for result in entry.structure.results
            if self.unknown_calls.has_reference
            or (may_be_unpaired and not result.name)
            or (result.id and encode_json(result.id) in self.unknown_calls.json_strings)
        ]
        return [result for result in candidates if (offset, result) not in self.pairing.paired_results]

    def should_join_group(self, offset: int, entry: ViewEntry) -> bool:
        group = self.groups[-1]
        format = self.get_open_call_format() if self.open_calls else group[0].structure.format
        while self.result_offsets and self.result_offsets[0] not in self.calls_by_result_offset:
            heappop(self.result_offsets)
        is_result_near = bool(self.result_offsets) and self.result_offsets[0] - offset < _MAX_RESULT_DISTANCE
        if is_result_near and format.results_may_lag:
            return True
        if self.has_results or not _is_reply(entry):
            return False
        previous_index = group[-1].index
        is_adjacent = previous_index is None or entry.index in (None, previous_index + 1)
        if not is_adjacent and not _is_reasoning_only(group[-1]):
            return False  # A dropped message separated two replies.
        if self.open_calls:
            return format.splits_replies and (is_result_near or bool(entry.structure.calls))
        if _is_reasoning_only(group[-1]):
            return True
        has_thinking = not entry.structure.kinds.isdisjoint(_THINKING_KINDS)
        return format.splits_replies and not (has_thinking and "text" in group[-1].structure.kinds)

    def close_group(self) -> None:
        """Give each open call its late result, or a placeholder if it has no result."""
        group, calls = self.groups[-1], list(self.open_calls.values())
        self.open_calls, self.calls_by_result_offset, self.result_offsets = {}, {}, []
        _drop_trailing_reasoning(group)
        if not group:
            self.groups.pop()
            return
        message_format = (calls[0].entry if calls else group[-1]).structure.format
        if message_format.embeds_results:
            if calls:
                closed = message_format.close_calls(group[-1].data, notes.NO_RESULT)
                group[-1] = self.entry_factory.replace_content(group[-1], closed)
            return
        late_results: dict[int | None, set[Part | None]] = {}
        for call in calls:
            late_results.setdefault(call.result_offset, set()).add(call.result)
        added = [entry for call in calls if (entry := self.build_result_entry(call, late_results))]
        results_key = message_format.results_key
        if results_key is not None and message_format.merges_results:
            group[:] = self.merge_results(group + added, results_key)
            return
        if results_key is None or not added:
            group += added
            return
        # This format requires all results in one message.
        existing = [entry for entry in group if entry.structure.results]
        blocks = [
            block for entry in (*existing[:-1], *added, *existing[-1:]) for block in entry.data[results_key]
        ]
        container = existing[-1] if existing else added[0]
        group[:] = [entry for entry in group if not entry.structure.results]
        group.append(self.entry_factory.replace_content(container, {**container.data, results_key: blocks}))

    def merge_results(self, group: MessageGroup, results_key: str) -> MessageGroup:
        """Return `group` with all its results in one message, in the order of their calls."""
        result_entries = [entry for entry in group if entry.structure.results]
        if len(result_entries) < 2:
            return group
        calls = chain.from_iterable(CallPairing(group).calls_by_offset.values())
        locations = [(call.result_offset, call.result.path[1]) for call in calls if call.result]
        blocks = {
            (offset, index): block
            for offset, entry in enumerate(group)
            if entry.structure.results
            for index, block in enumerate(entry.data[results_key])
        }
        ordered = [blocks.pop(location) for location in locations] + list(blocks.values())  # type: ignore[arg-type]
        container = max(result_entries, key=lambda entry: -1 if entry.index is None else entry.index)
        merged = self.entry_factory.replace_content(container, {**container.data, results_key: ordered})
        merged.pinned = any(entry.pinned for entry in result_entries)
        return [*(entry for entry in group if not entry.structure.results), merged]

    def build_result_entry(
        self, call: PairedCall, late_results: dict[int | None, set[Part | None]]
    ) -> ViewEntry | None:
        """Return the result of `call`. Results that share a message are returned once, for the first call."""
        if call.result_offset is None or call.result is None:
            data = call.entry.structure.format.answer(call.entry.data, call.part, notes.NO_RESULT)
            return None if data is None else self.entry_factory.create_entry(data, "stand-in")
        late_entry, results = self.entries[call.result_offset], late_results.pop(call.result_offset, None)
        if not call.result.path:
            return late_entry
        if results is None:
            return None
        structure = late_entry.structure
        other_parts = [
            part
            for part in (*structure.results, *find_parts_outside_results(structure.parts))
            if part not in results
        ]
        depth = len(call.result.path)
        data = remove_parts(late_entry.data, [Part(part.kind, part.path[:depth]) for part in other_parts])
        return self.entry_factory.replace_content(late_entry, data or late_entry.data)
