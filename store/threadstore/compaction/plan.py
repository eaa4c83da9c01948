"""The working copy of a view during one compaction.

A plan performs no I/O and starts no threads. Strategies change its groups. The plan determines which
messages must be kept, and generates the notes that replace the dropped ones.
"""

import reprlib
from collections.abc import Callable

from threadstore.compaction.alternation import insert_bridges
from threadstore.compaction.entries import (
    EntryFactory,
    ViewEntry,
    find_last_request,
    has_part_kind,
    has_valid_start,
    sum_tokens,
)
from threadstore.compaction.ranges import IndexRanges, build_ranges, count_indexes, subtract_ranges
from threadstore.compaction.repair import MessageGroup, get_first_index, group_entries
from threadstore.compaction.retention import (
    add_required_groups,
    find_dependencies,
    find_effective_settings,
    find_open_calls,
    find_retained_instructions,
)
from threadstore.compaction.state import ViewState
from threadstore.errors import InvalidArgument, UnknownFormat
from threadstore.formats.registry import PLAIN_FORMAT
from threadstore.formats.tokens import estimate_tokens
from threadstore.formats.transforms import truncate_text
from threadstore.messages import notes
from threadstore.messages.serialization import Json
from threadstore.storage.checkpoints import Checkpoint

type Marker = str | Callable[[int], str] | None
"""The text that counts omitted messages: a template, a function of the count, or None for the default."""

TARGET_FILL_RATIO = 0.7
"""The fraction of the available tokens that a compacted view fills, so that the next turns fit too."""
_MAX_EXPLICIT_FILL_RATIO = 0.85
"""Replaces `TARGET_FILL_RATIO` when the caller sets `keep_recent_tokens`."""
_MAX_MALFORMED_RATIO = 0.1
"""If more of a thread's messages are unrecognized, they are an unregistered format and not accidents."""
UNLIMITED = 2**62


class Plan:
    """A view that is being compacted. An "offset" is relative to `groups`, an "index" to the transcript."""

    def __init__(
        self,
        state: ViewState,
        entry_factory: EntryFactory,
        budget_tokens: int,
        marker: Marker,
        recall_hint: str = "",
    ) -> None:
        self.state = state
        self.entry_factory = entry_factory
        self.budget_tokens = budget_tokens
        """The size that the view must not exceed."""
        self.target_tokens = budget_tokens
        """The size that strategies reduce from. It is below the budget if the view already fits."""
        self._marker = marker
        self._recall_hint = recall_hint

        checkpoint, discarded = state.checkpoint, state.discarded
        self.summary = checkpoint.summary
        self.summary_role = checkpoint.summary_role
        self.summarized_ranges: IndexRanges = checkpoint.summarized_ranges
        self.max_summary_characters: int | None = None
        """Truncates the summary in the view, but not in the checkpoint. 0 hides it."""
        self.summary_instructions: str | None = None
        self.summarizer_error: Exception | None = None
        self.shared_summary: Checkpoint | None = None
        """A valid checkpoint, usually of another budget, that summarizes more messages than this view's."""
        self.requires_summarizer_call = False
        """Whether the caller gave instructions, which a shared summary did not follow."""
        self.has_pending_summary = checkpoint.has_pending_summary
        """Whether the omitted messages must be summarized even if the view fits without a summary."""
        self.is_self_contained = checkpoint.is_self_contained
        self.cut_index = max([checkpoint.cut_index, *discarded.boundaries])
        """No message at or after this index has been dropped."""
        self.has_marker = checkpoint.has_marker or bool(discarded.ranges)

        groups, _, _, chains = group_entries(
            state.raw_entries, state.message_format, entry_factory, discarded.boundaries
        )
        groups = [[entry for entry in group if entry.kind != "note"] for group in groups]
        self.groups = [group for group in groups if group]
        """The view, without its leading system messages and its notes."""
        entries = self.entries
        request = find_last_request(entries)
        self.request_index = request.index if request else None
        """The index of the latest request."""
        self._native_compaction_index = next(
            (entry.index for entry in reversed(entries) if "native" in entry.structure.kinds), None
        )
        self.dependencies = find_dependencies(chains)
        pinned_entries = [entry for entry in entries if entry.pinned]
        available_tokens = budget_tokens - sum_tokens(state.system_entries + pinned_entries)
        if request is not None and not request.pinned:
            # One huge request must not displace a short instruction for good.
            available_tokens = max(available_tokens - request.tokens, available_tokens // 2)
        self._retained_indexes = find_retained_instructions(
            entries, len(state.system_entries), available_tokens
        )
        self.open_call_indexes = find_open_calls(chains, self.request_index, available_tokens)
        """The calls that outlast a cut, so that their results can be paired when they arrive."""
        self._request_indexes = {entry.index for entry in entries if entry.is_request}
        self._note_template = (request or entries[-1]).data if entries else {}
        self._note_cache: dict[tuple[str, str], ViewEntry] = {}
        self.thinking_stripped_versions = set(checkpoint.thinking_stripped_versions)
        self._strip_thinking(self.find_active_tool_loop_start())
        self.initial_entries = self.entries
        """The entries before any strategy ran."""
        self._initial_entry_set = set(self.initial_entries)

    # Content

    @property
    def entries(self) -> list[ViewEntry]:
        return [entry for group in self.groups for entry in group]

    @property
    def is_modified(self) -> bool:
        entries = self.entries
        return len(entries) != len(self._initial_entry_set) or not self.are_unmodified(entries)

    @property
    def has_new_summary(self) -> bool:
        return self.summarized_ranges != self.state.checkpoint.summarized_ranges

    def are_unmodified(self, entries: list[ViewEntry]) -> bool:
        return self._initial_entry_set.issuperset(entries)

    def build_view(self) -> list[ViewEntry]:
        """Return the entries of the view, with its leading system messages and its notes."""
        offset, note_entries = self.build_notes()
        groups = (*self.groups[:offset], *zip(note_entries), *self.groups[offset:])
        return self.state.system_entries + insert_bridges(
            groups,
            self.state.message_format,
            self.entry_factory,
            repeated_request_index=self.repeated_request_index,
        )

    @property
    def repeated_request_index(self) -> int | None:
        """The value of `Checkpoint.repeated_request_index` for the current cut."""
        checkpoint = self.state.checkpoint
        if self.cut_index == checkpoint.cut_index:
            return checkpoint.repeated_request_index
        return self.cut_index if self.cut_index - 1 in self._request_indexes else None

    def find_unrecognized_entries(self) -> list[ViewEntry]:
        """Return the few malformed entries of a thread whose format is known.

        Raises:
            UnknownFormat: The thread is in no registered format, and so cannot be cut safely.
        """
        entries, message_format = self.entries, self.state.message_format
        unrecognized = [
            entry
            for entry in entries
            if entry.structure.role == "unknown" and not message_format.adopts(entry.data)
        ]
        if not unrecognized:
            return []
        # The other half of an unrecognized tool call or result would be an unknown block of a plain message.
        has_unknown_blocks = message_format is PLAIN_FORMAT and has_part_kind(entries, "other")
        message_count = len(entries) + count_indexes(self.state.discarded.ranges)
        max_count = max(_MAX_MALFORMED_RATIO * message_count, 1 if message_count > 2 else 0)
        if len(unrecognized) <= max_count and not has_unknown_blocks:
            return unrecognized
        entry = unrecognized[0]
        role = entry.data.get("role")
        role_description = f"the role {role[:20]!r} and " if isinstance(role, str) else ""
        raise UnknownFormat(
            f"Message {entry.index}, with {role_description}the keys {sorted(entry.data)[:8]}, is in "
            "no format that threadstore knows, so the view cannot be cut safely. Describe the format "
            "in a subclass of threadstore.Format, and pass it to threadstore.register_format."
        )

    # Protection

    def is_immutable(self, entry: ViewEntry) -> bool:
        """Return True if `entry` must be in the view verbatim, even if no view then fits."""
        index = entry.index
        return index is not None and (
            entry.pinned
            or index == self._native_compaction_index
            or (entry.structure.role == "system" and index in self._retained_indexes)
        )

    def is_protected(self, entry: ViewEntry) -> bool:
        """Return True if `entry` must be in the view, and is shortened only if it cannot fit otherwise."""
        index = entry.index
        return index is not None and (
            index == self.request_index or index in self._retained_indexes or self.is_immutable(entry)
        )

    def is_group_protected(self, group: MessageGroup) -> bool:
        return any(self.is_protected(entry) for entry in group)

    def _has_native_compaction(self, group: MessageGroup) -> bool:
        index = self._native_compaction_index
        return index is not None and any(entry.index == index for entry in group)

    # Token counts

    @property
    def view_tokens(self) -> int:
        return sum_tokens(self.build_view())

    @property
    def immutable_tokens(self) -> int:
        return sum_tokens([*self.state.system_entries, *filter(self.is_immutable, self.entries)])

    @property
    def protected_tokens(self) -> int:
        return sum_tokens([*self.state.system_entries, *filter(self.is_protected, self.entries)])

    @property
    def irreducible_tokens(self) -> int:
        """The size of the messages that no strategy can reduce."""
        protected_tokens = self.protected_tokens
        return protected_tokens if protected_tokens <= self.budget_tokens else self.immutable_tokens

    def compute_token_target(self, fill_ratio: float, limit_tokens: int | None = None) -> int:
        """Return the size of a view that uses `fill_ratio` of the reducible part of the limit or budget."""
        irreducible_tokens = self.irreducible_tokens
        limit_tokens = self.budget_tokens if limit_tokens is None else limit_tokens
        return irreducible_tokens + int(fill_ratio * max(limit_tokens - irreducible_tokens, 0))

    def compute_estimator_ratio(self) -> float:
        """Return the number of default-estimator tokens per token of the budget's estimator."""
        if not self.entry_factory.has_custom_estimator:
            return 1
        entries = self.state.entries
        return sum(estimate_tokens(entry.data) for entry in entries) / max(sum_tokens(entries), 1) or 1

    # Rewriting and dropping

    def map_entries(self, transform: Callable[[ViewEntry], ViewEntry]) -> None:
        """Replace each entry with `transform(entry)`."""
        self.groups = [[transform(entry) for entry in group] for group in self.groups]

    def map_unprotected_entries(self, transform: Callable[[ViewEntry], ViewEntry]) -> None:
        self.map_entries(lambda entry: entry if self.is_protected(entry) else transform(entry))

    def find_active_tool_loop_start(self) -> int:
        """Return the offset at which the model's unfinished tool loop starts, or `len(groups)` if none."""
        offset = self.find_last_turn_offset()
        if not self.groups or not any(
            entry.structure.calls or entry.structure.role == "tool" for entry in self.groups[offset]
        ):
            return len(self.groups)
        while offset and not self.groups[offset - 1][0].is_request:
            offset -= 1
        return offset

    def find_last_turn_offset(self) -> int:
        """Return the offset of the last group that is not a system message, or else 0."""
        offset = max(len(self.groups) - 1, 0)
        while offset and self.groups[offset][0].structure.role == "system":
            offset -= 1
        return offset

    def _strip_thinking(self, stop: int) -> None:
        # Signed thinking is valid only after the history that preceded it, which is about to change.
        for group in self.groups[:stop]:
            for offset, entry in enumerate(group):
                if "thinking" in entry.structure.kinds:
                    self.thinking_stripped_versions.add(entry.version)
                    group[offset] = self.entry_factory.strip_thinking(entry)

    def find_keep_offset(self, keep_tokens: int | None, note_tokens: int) -> int:
        """Return the offset of the oldest group to keep.

        The kept groups fit in `keep_tokens`, by default half the budget, and leave `note_tokens` for notes.
        The last turn is always kept.
        """
        irreducible_tokens = self.irreducible_tokens
        reducible_tokens = self.target_tokens - irreducible_tokens
        if (
            keep_tokens is not None
            and self.target_tokens < self.budget_tokens
            and keep_tokens >= reducible_tokens
        ):
            keep_tokens = None  # A manual compaction must remove something.
        protected_groups = filter(self.is_group_protected, self.groups)
        attached_tokens = sum_tokens(
            [entry for group in protected_groups for entry in group if not self.is_protected(entry)]
        )
        fill_ratio = TARGET_FILL_RATIO if keep_tokens is None else _MAX_EXPLICIT_FILL_RATIO
        available_tokens = (
            self.compute_token_target(fill_ratio) - irreducible_tokens - note_tokens - attached_tokens
        )
        if keep_tokens is None:
            keep_tokens = (
                self.budget_tokens if self.target_tokens == self.budget_tokens else reducible_tokens
            ) // 2
        offset, last_turn_offset = len(self.groups), self.find_last_turn_offset()
        while offset:
            group = self.groups[offset - 1]
            group_tokens = sum_tokens(group)
            keep_tokens -= group_tokens
            available_tokens -= 0 if self.is_group_protected(group) else group_tokens
            if min(keep_tokens, available_tokens) < 0 and offset <= last_turn_offset:
                break
            offset -= 1
            # A provider ignores everything before its own compaction.
            if self._has_native_compaction(group):
                break
        return offset

    def drop_groups(self, keep_offset: int) -> None:
        """Drop the unprotected groups before `keep_offset`."""
        groups = self._select_kept_groups(keep_offset)
        self.has_marker |= len(groups) < len(self.groups)
        self.cut_index, self.groups = self._compute_cut_index(keep_offset), groups

    def find_omitted_ranges(self, keep_offset: int = 0) -> IndexRanges:
        """Return the messages that would be in neither view nor summary after `drop_groups(keep_offset)`."""
        groups = self._select_kept_groups(keep_offset)
        kept_ranges = build_ranges(
            entry.index for group in groups for entry in group if entry.index is not None
        )
        start, stop = len(self.state.system_entries), self._compute_cut_index(keep_offset)
        return subtract_ranges(start, stop, kept_ranges + self.summarized_ranges)

    def adopt_shared_summary(self, keep_offset: int) -> None:
        """Continue from `shared_summary`, unless that leaves more to summarize before `keep_offset`."""
        shared, own = self.shared_summary, (self.summary, self.summarized_ranges)
        self.shared_summary = None
        if shared is None or not (own_count := count_indexes(self.find_omitted_ranges(keep_offset))):
            return
        self.summary, self.summarized_ranges = shared.summary, shared.summarized_ranges
        shared_count = count_indexes(self.find_omitted_ranges(keep_offset))
        if shared_count > own_count or (self.requires_summarizer_call and not shared_count):
            self.summary, self.summarized_ranges = own

    def find_kept_offsets(self, keep_offset: int) -> set[int]:
        """Return the offsets of the groups that `drop_groups(keep_offset)` would keep."""
        offsets = self.find_required_offsets(keep_offset).union(range(keep_offset, len(self.groups)))
        return add_required_groups(self.groups, offsets, self.dependencies)

    def find_required_offsets(self, stop: int) -> set[int]:
        """Return the offsets of the groups before `stop` that must stay if the others there are dropped."""
        groups = self.groups[:stop]
        # A rewind can remove a later value of a setting, and leave the checkpoint valid.
        indexes = self.open_call_indexes | find_effective_settings(
            entry for group in groups for entry in group
        )
        return {
            offset
            for offset, group in enumerate(groups)
            if any(entry.index in indexes or self.is_protected(entry) for entry in group)
        }

    def _select_kept_groups(self, keep_offset: int) -> list[MessageGroup]:
        return [self.groups[offset] for offset in sorted(self.find_kept_offsets(keep_offset))]

    def _compute_cut_index(self, keep_offset: int) -> int:
        """Return the value that `cut_index` would have after `drop_groups(keep_offset)`."""
        kept_offsets = self.find_kept_offsets(keep_offset) if keep_offset else set()
        for offset in reversed(range(keep_offset)):
            if offset not in kept_offsets:
                first_indexes = map(get_first_index, self.groups[offset + 1 :])
                later_indexes = (index for index in first_indexes if index is not None)
                return max(self.cut_index, next(later_indexes, self.state.header.message_count))
        return self.cut_index

    # Notes

    def build_notes(self) -> tuple[int, list[ViewEntry]]:
        """Return the offset of the group that the notes precede, and the notes."""
        note_offset = 0
        for offset, group in enumerate(self.groups):
            index = get_first_index(group)
            if index is not None and index <= self.cut_index:
                is_leading_instruction = offset == note_offset and "system" in group[0].structure.kinds
                if is_leading_instruction or self._has_native_compaction(group):
                    note_offset = offset + 1
        note_entries = []
        if self.summary and self.max_summary_characters != 0:
            summary = truncate_text(self.summary, self.max_summary_characters or UNLIMITED)
            note_entries.append(self.build_summary_note(summary))
        omitted_count = count_indexes(self.find_omitted_ranges())
        leading_groups = self.groups[:note_offset]
        groups = (*leading_groups, note_entries, *self.groups[note_offset:])
        starts_validly = has_valid_start(entry for group in groups for entry in group)
        if not starts_validly and any(
            entry.structure.role != "system" for group in leading_groups for entry in group
        ):
            note_offset = 0
        if omitted_count and (self.has_marker or not starts_validly):
            note_entries.append(self.build_marker_note(omitted_count))
        elif not starts_validly:
            note_entries.append(self._build_note(notes.OPENER))
        return note_offset, note_entries

    def build_summary_note(self, summary: str) -> ViewEntry:
        return self._build_note(f"{notes.SUMMARY}\n{summary}{self._recall_hint}", self.summary_role)

    def build_marker_note(self, omitted_count: int) -> ViewEntry:
        marker = self._marker
        if marker is None:
            return self._build_note(notes.format_omitted_messages(omitted_count) + self._recall_hint)
        text = marker(omitted_count) if callable(marker) else marker.replace("{count}", str(omitted_count))
        if not isinstance(text, str) or not text.strip():
            raise InvalidArgument(f"marker must return a non-blank string, not {reprlib.repr(text)}.")
        return self._build_note(text + self._recall_hint)

    def build_text_message(self, text: str, role: str = "user") -> Json:
        """Return a message with the content `text`, in the thread's format."""
        return self.state.message_format.note(text, role, self._note_template)

    def _build_note(self, text: str, role: str = "user") -> ViewEntry:
        if (text, role) not in self._note_cache:
            message = self.build_text_message(text, role)
            self._note_cache[text, role] = self.entry_factory.create_entry(message, "note")
        return self._note_cache[text, role]
