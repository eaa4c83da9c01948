"""Keep a view within limits on its bytes and on its number of media parts, by replacing the oldest media."""

from collections.abc import Callable
from contextlib import suppress

from threadstore.compaction.budget import enforce_budget
from threadstore.compaction.calibration import MediaLimits
from threadstore.compaction.entries import ViewEntry, sum_tokens
from threadstore.compaction.overflow import MediaRefusal
from threadstore.compaction.plan import Plan
from threadstore.errors import ContextTooLarge
from threadstore.formats.protocol import Part
from threadstore.formats.registry import get_value_at_path
from threadstore.formats.transforms import replace_media
from threadstore.messages.serialization import encode_json

_TARGET_FILL_RATIO = 0.5
"""A reduction leaves this fraction of a limit in use, so that the next views extend the reduced one."""
_TEXT_REDUCTION_RATIO = 0.7
_MAX_REDUCTION_COUNT = 32
_ADVICE = "Raise the limit, unpin messages or shorten the system prompt."
_PLACEHOLDER_BYTES = 100
"""An upper bound on the size of a placeholder."""
_INFERRED_LIMIT_RATIO = 0.7
_STATED_LIMIT_RATIO = 0.9
"""The rest of a request's size limit is for tool schemas and other parameters."""
_MIN_REFUSED_BYTES = 2**14
"""No server limits a request to less, so the refusal of a smaller view has another cause."""


def _count_entry_bytes(entry: ViewEntry) -> int:
    body = entry.body
    return (len(body) if body.isascii() else len(body.encode())) + len(",")


def _list_media_parts(entry: ViewEntry) -> list[Part]:
    return [part for part in entry.structure.parts if part.kind == "media"]


def measure_entries(entries: list[ViewEntry]) -> tuple[int, int]:
    """Return the size of `entries` as a compact JSON array in UTF-8, and their number of media parts."""
    media_count = sum(
        [len(_list_media_parts(entry)) for entry in entries if "media" in entry.structure.kinds]
    )
    return sum(map(_count_entry_bytes, entries)) + 1, media_count


def _replace_oldest_media(
    plan: Plan,
    limits: MediaLimits,
    fill_ratio: float,
    measured_entries: list[ViewEntry],
    may_change: Callable[[ViewEntry], bool],
) -> None:
    """Replace media parts, oldest first, until `measured_entries` are within `fill_ratio` of `limits`."""
    byte_count, media_count = measure_entries(measured_entries)

    def reduce_entry(entry: ViewEntry) -> ViewEntry:
        nonlocal byte_count, media_count
        if "media" not in entry.structure.kinds or plan.is_immutable(entry) or not may_change(entry):
            return entry
        parts: list[Part] = []
        remaining_bytes = byte_count
        for part in _list_media_parts(entry):
            if limits.allows(remaining_bytes, media_count - len(parts), fill_ratio):
                break
            parts.append(part)
            remaining_bytes -= len(encode_json(get_value_at_path(entry.data, part.path))) - _PLACEHOLDER_BYTES
        if not parts:
            return entry
        data = replace_media(entry.data, entry.structure, parts)
        reduced = plan.entry_factory.replace_content(entry, data, "shortened")
        byte_count += _count_entry_bytes(reduced) - _count_entry_bytes(entry)
        media_count -= len(parts)
        return reduced

    plan.map_entries(reduce_entry)


def reduce_media(plan: Plan, limits: MediaLimits, *, replace_all_old: bool) -> None:
    """Replace media with placeholders if `plan` exceeds `limits`, and lower its budget if its text does.

    The media of the latest request and of the last turn is replaced only if it exceeds `limits` by itself.
    With `replace_all_old`, all other media is replaced.

    Raises:
        ContextTooLarge: The system and pinned messages exceed `limits`.
    """
    if not replace_all_old and limits.allows(*measure_entries(plan.build_view())):
        return
    immutable_entries = [*plan.state.system_entries, *filter(plan.is_immutable, plan.entries)]
    require_within_limits(immutable_entries, limits, _ADVICE)
    last_turn_indexes = {
        entry.index for group in plan.groups[plan.find_last_turn_offset() :] for entry in group
    }

    def is_current(entry: ViewEntry) -> bool:
        return plan.is_protected(entry) or entry.index in last_turn_indexes

    def list_current_entries() -> list[ViewEntry]:
        return [*plan.state.system_entries, *filter(is_current, plan.entries)]

    old_limits = MediaLimits(max_media_count=0) if replace_all_old else limits
    _replace_oldest_media(
        plan, old_limits, _TARGET_FILL_RATIO, plan.build_view(), lambda entry: not is_current(entry)
    )
    _replace_oldest_media(plan, limits, 1, list_current_entries(), is_current)

    view_bytes, _ = measure_entries(plan.build_view())
    if limits.max_bytes is None or view_bytes <= limits.max_bytes:
        return
    current_entries = list_current_entries()
    current_bytes, _ = measure_entries(current_entries)
    fixed_bytes, fixed_tokens = (
        (current_bytes, sum_tokens(current_entries)) if current_bytes < limits.max_bytes else (0, 0)
    )
    kept_ratio = (limits.max_bytes - fixed_bytes) / (view_bytes - fixed_bytes)
    budget_tokens = fixed_tokens + int((plan.view_tokens - fixed_tokens) * kept_ratio)
    plan.budget_tokens = min(plan.budget_tokens, budget_tokens)


def enforce_media_limits(plan: Plan, limits: MediaLimits) -> None:
    """Reduce `plan`, whose strategy has run, until its view is within `limits`.

    Raises:
        ContextTooLarge: No view is within `limits`.
    """
    reduce_media(plan, limits, replace_all_old=False)
    with suppress(ContextTooLarge):
        for _ in range(_MAX_REDUCTION_COUNT):
            byte_count, _ = measure_entries(plan.build_view())
            if limits.allows(byte_count, 0):
                break
            reducible_tokens = plan.view_tokens - plan.immutable_tokens
            plan.budget_tokens = plan.immutable_tokens + int(reducible_tokens * _TEXT_REDUCTION_RATIO)
            enforce_budget(plan, require_headroom=False)
    require_within_limits(plan.build_view(), limits, _ADVICE)


def require_within_limits(entries: list[ViewEntry], limits: MediaLimits, advice: str) -> None:
    byte_count, media_count = measure_entries(entries)
    if not limits.allows(byte_count, media_count):
        raise ContextTooLarge(
            f"The view needs {byte_count} bytes and {media_count} media parts, and the configured or learned "
            f"limits are max_bytes={limits.max_bytes} and max_media_count={limits.max_media_count}. {advice}",
            tokens=sum_tokens(entries),
            budget=None,
        )


def infer_media_limits(refusal: MediaRefusal, entries: list[ViewEntry]) -> MediaLimits | None:
    """Return the limit that `refusal` of `entries` implies, or None if their media cannot explain it."""
    byte_count, media_count = measure_entries(entries)
    if refusal.unit == "media":
        # A provider may count a document by its pages, so the stated limit can exceed `media_count`.
        is_explained = refusal.limit is not None and refusal.limit < media_count
        limit = refusal.limit if is_explained else int(media_count * _INFERRED_LIMIT_RATIO)
        return MediaLimits(max_media_count=limit) if media_count else None
    text_bytes, _ = measure_entries([entry for entry in entries if "media" not in entry.structure.kinds])
    if byte_count < _MIN_REFUSED_BYTES or text_bytes > byte_count / 2:
        return None
    if refusal.limit is not None and _MIN_REFUSED_BYTES <= refusal.limit < byte_count:
        return MediaLimits(max_bytes=int(refusal.limit * _STATED_LIMIT_RATIO))
    return MediaLimits(max_bytes=int(byte_count * _INFERRED_LIMIT_RATIO))
