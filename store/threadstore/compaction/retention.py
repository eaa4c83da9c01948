"""Decide which older messages outlast a cut: instructions, settings, and calls that stay open."""

from collections.abc import Iterable
from itertools import takewhile

from threadstore.compaction.entries import ViewEntry
from threadstore.compaction.pairing import CallChain

_MAX_RETAINED_RATIO = 0.5
"""Later system messages, or open calls, crowd a view once they take this fraction of the available tokens."""
_CROWDED_RETAINED_RATIO = 0.25
"""The fraction that the newest of them keep in that case."""
_SHORTENED_CALL_TOKENS = 40


def _is_instruction(entry: ViewEntry) -> bool:
    return entry.structure.role == "system" or "system" in entry.structure.kinds


def find_retained_instructions(entries: list[ViewEntry], first_index: int, available_tokens: int) -> set[int]:
    """Return the indexes of the system messages and settings that no strategy may drop.

    Args:
        entries: The view, without notes. Its first message would have `first_index` if none had been dropped.
        first_index: The number of leading system messages that are not in `entries`.
        available_tokens: The budget, less those system messages, the pins and the latest request.
    """
    leading = takewhile(
        lambda item: item[1].index == item[0] and _is_instruction(item[1]), enumerate(entries, first_index)
    )
    retained = {index for index, _ in leading}
    candidates = {
        entry.index: entry.tokens
        for entry in entries
        if entry.index is not None
        and _is_instruction(entry)
        and not (entry.index in retained or entry.pinned or "setting" in entry.structure.kinds)
    }
    return retained | find_effective_settings(entries) | _select_newest(candidates, available_tokens)


def find_effective_settings(entries: Iterable[ViewEntry]) -> set[int]:
    """Return the index of the last of `entries` that sets each setting."""
    indexes_by_name: dict[str, int] = {}
    for entry in entries:
        if "setting" in entry.structure.kinds and entry.index is not None:
            names = [part.name for part in entry.structure.parts if part.kind == "setting"]
            indexes_by_name.update(dict.fromkeys(names, entry.index))
    return set(indexes_by_name.values())


def find_open_calls(chains: list[CallChain], request_index: int | None, available_tokens: int) -> set[int]:
    """Return the indexes of the calls to keep, if necessary shortened, for a result that is still to come."""
    candidates = {}
    for chain in chains:
        call = chain.entries[0]
        # A server tool's result arrives within the turn, or never.
        is_abandoned = chain.is_server_tool and (call.index or 0) < (request_index or 0)
        if chain.is_open and not is_abandoned and call.index is not None:
            candidates[call.index] = min(call.tokens, _SHORTENED_CALL_TOKENS)
    return _select_newest(candidates, available_tokens)


def _select_newest(tokens_by_index: dict[int, int], available_tokens: int) -> set[int]:
    max_tokens = available_tokens * _MAX_RETAINED_RATIO
    if sum(tokens_by_index.values()) <= max_tokens:
        return set(tokens_by_index)
    selected, total_tokens = set(), 0
    for index in sorted(tokens_by_index, reverse=True):
        total_tokens += tokens_by_index[index]
        if total_tokens > max_tokens:
            break
        selected.add(index)
        max_tokens = available_tokens * _CROWDED_RETAINED_RATIO
    return selected


def find_dependencies(chains: list[CallChain]) -> dict[int | None, set[int | None]]:
    """Map the index of each message of a chain to the indexes that must be in any view that has it.

    A result needs its call, and a call needs its latest result. The results in between can be dropped.
    """
    dependencies: dict[int | None, set[int | None]] = {}
    for chain in chains:
        call, latest = chain.entries[0], chain.entries[-1]
        if call is not latest:
            for entry in chain.entries:
                dependencies.setdefault(entry.index, set()).update((call.index, latest.index))
    dependencies.pop(None, None)
    return dependencies


def add_required_groups(
    groups: list[list[ViewEntry]], offsets: set[int], dependencies: dict[int | None, set[int | None]]
) -> set[int]:
    """Return `offsets`, with the offset of each of `groups` that those groups depend on."""
    if not dependencies:
        return offsets
    offsets_by_index: dict[int | None, list[int]] = {}
    for offset, group in enumerate(groups):
        for entry in group:
            if entry.index in dependencies:
                offsets_by_index.setdefault(entry.index, []).append(offset)
    required, unvisited = set(offsets), list(offsets)
    while unvisited:
        for entry in groups[unvisited.pop()]:
            for index in dependencies.get(entry.index, ()):
                added = [offset for offset in offsets_by_index.get(index, ()) if offset not in required]
                required.update(added)
                unvisited += added
    return required
