"""Enforce the budget after a strategy has run, by removing the least important content first."""

from collections.abc import Callable
from functools import partial

from threadstore.compaction.entries import EntryFactory, ViewEntry, sum_tokens
from threadstore.compaction.plan import TARGET_FILL_RATIO, Plan
from threadstore.compaction.repair import MessageGroup
from threadstore.errors import ContextTooLarge
from threadstore.formats.text import render_text
from threadstore.formats.transforms import remove_parts, truncate_message, truncate_text
from threadstore.messages import notes
from threadstore.messages.serialization import Json

type _EntryPredicate = Callable[[ViewEntry], bool]

_MAX_FILL_RATIO = 0.9
"""A view that fills more of the available tokens has too little headroom for the next turn."""
_MIN_TRUNCATED_CHARACTERS = 8
_MIN_CHARACTERS_BEFORE_MEDIA_REMOVAL = 400
"""A message loses its media before its text is truncated to fewer characters than this."""
_MAX_CHARACTERS_PER_TOKEN = 32
_OPAQUE_TOKEN_THRESHOLD = 100
"""A message that exceeds this size after truncation has content that cannot be truncated."""


def enforce_budget(plan: Plan, *, require_headroom: bool) -> None:
    """Reduce `plan` until its view fits the budget.

    With `require_headroom`, a view that barely fits is reduced too. It is not set for a custom strategy,
    whose result is used as it is if it fits.

    Raises:
        ContextTooLarge: No view fits.
    """
    if plan.immutable_tokens > plan.budget_tokens:
        raise _build_too_large_error(plan)
    if plan.view_tokens <= (
        plan.compute_token_target(_MAX_FILL_RATIO) if require_headroom else plan.budget_tokens
    ):
        return
    if plan.summary:
        max_summary_tokens = (plan.budget_tokens - plan.irreducible_tokens) // 4
        plan.max_summary_characters = find_summary_length(plan, plan.summary, max_summary_tokens)
        if plan.view_tokens <= plan.compute_token_target(_MAX_FILL_RATIO):
            return
    evict_oldest_groups(plan)

    def is_unprotected(entry: ViewEntry) -> bool:
        return not plan.is_protected(entry)

    def is_mutable(entry: ViewEntry) -> bool:
        return not plan.is_immutable(entry)

    def drop_open_calls() -> None:
        plan.open_call_indexes = set()
        plan.drop_groups(len(plan.groups))

    def hide_summary() -> None:
        plan.max_summary_characters = 0

    marker_tokens = _count_marker_tokens(plan) if plan.has_marker else 0
    protected_entries_fit = plan.protected_tokens + marker_tokens <= plan.budget_tokens
    may_change_first = is_unprotected if protected_entries_fit else is_mutable
    steps: list[Callable[[], None]] = [
        lambda: _truncate_largest_entries(plan, may_change_first),
        lambda: _convert_groups_to_text(plan, may_change_first),
        hide_summary,
        lambda: plan.drop_groups(len(plan.groups)),
        lambda: _detach_request(plan),
        lambda: _truncate_largest_entries(plan, is_unprotected, include_request=True),
        drop_open_calls,
        lambda: _truncate_largest_entries(plan, is_mutable),
        lambda: _convert_groups_to_text(plan, is_mutable),
        lambda: _truncate_largest_entries(plan, is_mutable, include_request=True),
    ]
    for step in steps:
        if plan.view_tokens <= plan.budget_tokens:
            return
        step()
    if plan.view_tokens > plan.budget_tokens:
        raise _build_too_large_error(plan)


def evict_oldest_groups(plan: Plan, keep_tokens: int | None = None) -> None:
    """Drop the oldest unprotected groups, and keep the most recent that fit in `keep_tokens`."""
    _, note_entries = plan.build_notes()
    summary_notes = note_entries[:1] if plan.summary and plan.max_summary_characters != 0 else []
    note_tokens = sum_tokens(summary_notes) + _count_marker_tokens(plan)
    plan.drop_groups(plan.find_keep_offset(keep_tokens, note_tokens))


def _count_marker_tokens(plan: Plan) -> int:
    """Return the most that a marker and the bridge after it can take."""
    bridge_tokens = plan.entry_factory.count_tokens(plan.build_text_message(notes.BRIDGE, "assistant"))
    return plan.build_marker_note(plan.state.header.message_count).tokens + bridge_tokens


def find_max_length(
    is_within_limit: Callable[[int], bool], high: int, low: int = _MIN_TRUNCATED_CHARACTERS
) -> int:
    """Return the largest length below `high` that is within the limit, to within 2%, or else `low`.

    A binary search works with any estimator, and the tolerance saves calls to it.
    """
    while high - low > max(low // 50, 1):
        middle = (low + high) // 2
        low, high = (middle, high) if is_within_limit(middle) else (low, middle)
    return low


def find_summary_length(plan: Plan, summary: str, max_tokens: int) -> int | None:
    """Return the length at which the note for `summary` fits in `max_tokens`. None if all of it fits."""
    if plan.build_summary_note(summary).tokens <= max_tokens:
        return None

    def is_within_limit(length: int) -> bool:
        return plan.build_summary_note(truncate_text(summary, length)).tokens <= max_tokens

    return find_max_length(is_within_limit, min(len(summary), max_tokens * _MAX_CHARACTERS_PER_TOKEN), 0)


def truncate_entry(
    entry: ViewEntry, max_tokens: int, entry_factory: EntryFactory, *, include_request: bool = False
) -> ViewEntry:
    """Return `entry` truncated to `max_tokens`, or as near to that size as truncation allows."""

    def truncate_content(length: int) -> Json:
        return truncate_message(entry.data, entry.structure, length, include_request=include_request)

    def is_within_limit(length: int) -> bool:
        return entry_factory.count_tokens(truncate_content(length)) <= max_tokens

    if (
        entry.tokens > max_tokens
        and "media" in entry.structure.kinds
        and not is_within_limit(_MIN_CHARACTERS_BEFORE_MEDIA_REMOVAL)
    ):
        entry = entry_factory.strip_media(entry)
    if entry.tokens <= max_tokens:
        return entry
    length = find_max_length(is_within_limit, min(entry.body_length, max_tokens * _MAX_CHARACTERS_PER_TOKEN))
    truncated = entry_factory.replace_content(entry, truncate_content(length), "shortened")
    return truncated if truncated.tokens < entry.tokens else entry


def convert_to_text(entry: ViewEntry, plan: Plan) -> ViewEntry:
    """Return `entry` rendered as a plain-text user message."""
    text = render_text(entry.data)
    if entry.is_request:
        message = plan.build_text_message(text.removeprefix("User: "))
        return plan.entry_factory.replace_content(entry, message, "shortened")
    message = plan.build_text_message(f"{notes.AS_TEXT}\n{text}")
    return plan.entry_factory.replace_content(entry, message, "as text")


def _truncate_largest_entries(
    plan: Plan, may_change: _EntryPredicate, *, include_request: bool = False
) -> None:
    """Truncate the largest entries to one common size, and leave the smaller ones unchanged."""
    token_counts = sorted(entry.tokens for entry in plan.entries if may_change(entry))
    unchanged_tokens = plan.view_tokens - sum(token_counts)
    available_tokens = int((plan.budget_tokens - unchanged_tokens) * TARGET_FILL_RATIO)
    for rank, tokens in enumerate(token_counts):
        max_tokens = max(available_tokens // (len(token_counts) - rank), 0)
        if tokens > max_tokens:
            break
        available_tokens -= tokens
    else:
        return
    truncate = partial(
        truncate_entry,
        max_tokens=max_tokens,
        entry_factory=plan.entry_factory,
        include_request=include_request,
    )
    plan.map_entries(lambda entry: truncate(entry) if may_change(entry) else entry)


def convert_malformed_groups(plan: Plan) -> None:
    """Render as text each group with a message that no format recognizes.

    Raises:
        UnknownFormat: The thread is in no registered format.
    """
    if malformed := set(plan.find_unrecognized_entries()):
        _convert_groups(plan, lambda group: not malformed.isdisjoint(group))


def _convert_groups_to_text(plan: Plan, may_change: _EntryPredicate) -> None:
    """Render as text, and then truncate, the groups with thinking or unknown parts that cannot be cut."""

    def should_convert(group: MessageGroup) -> bool:
        if group[-1].is_request and group[-1].structure.results:
            return False  # As text, the request could not be distinguished from its results.
        is_opaque = any(
            "other" in entry.structure.kinds or entry.tokens > _OPAQUE_TOKEN_THRESHOLD for entry in group
        )
        return is_opaque and all(
            may_change(entry)
            and entry.structure.kinds.isdisjoint(("system", "setting"))
            and not (entry.index in plan.dependencies or entry.index in plan.open_call_indexes)
            for entry in group
        )

    _convert_groups(plan, should_convert)
    _truncate_largest_entries(plan, may_change)


def _convert_groups(plan: Plan, should_convert: Callable[[MessageGroup], bool]) -> None:
    groups: list[MessageGroup] = []
    for group in plan.groups:
        groups += [[convert_to_text(entry, plan)] for entry in group] if should_convert(group) else [group]
    plan.groups = groups


def _detach_request(plan: Plan) -> None:
    """Drop the tool calls and results that are kept only because a request shares the results' message."""
    for offset, group in enumerate(plan.groups):
        request = group[-1]
        if request.is_request and request.structure.results and not any(map(plan.is_immutable, group)):
            data = remove_parts(request.data, request.structure.results) or request.data
            plan.groups[offset] = [plan.entry_factory.replace_content(request, data, "shortened")]
            plan.cut_index, plan.has_marker = max(plan.cut_index, request.index or 0), True


def _build_too_large_error(plan: Plan) -> ContextTooLarge:
    immutable_tokens = plan.immutable_tokens
    min_tokens = immutable_tokens if immutable_tokens > plan.budget_tokens else plan.view_tokens
    min_size = "more" if min_tokens == immutable_tokens else min_tokens
    return ContextTooLarge(
        f"No view fits the budget of {plan.budget_tokens} tokens: the system and pinned messages take "
        f"{immutable_tokens}, and the smallest view takes {min_size}. "
        "Raise max_tokens, unpin messages or shorten the system prompt.",
        tokens=min_tokens,
        budget=plan.budget_tokens,
    )
