"""Compute the minimal row changes that turn a stored transcript into a new list of messages."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from threadstore.messages.models import ValidatedMessage

type Matches = list[int | None]
"""For each new item, the index of the matching old item, or None."""


def find_longest_increasing_subsequence(matches: Matches) -> list[int]:
    """Return the most new indexes whose matches are already in order. Only the other items must move."""
    matched = [(new, old) for new, old in enumerate(matches) if old is not None]
    old_items = [old for _, old in matched]
    if old_items == sorted(old_items):
        return [new for new, _ in matched]
    tail_old_indexes: list[int] = []
    tail_new_indexes: list[int] = []
    previous: dict[int, int | None] = {}
    for new, old in matched:
        length = bisect_left(tail_old_indexes, old)
        previous[new] = tail_new_indexes[length - 1] if length else None
        tail_old_indexes[length : length + 1] = [old]
        tail_new_indexes[length : length + 1] = [new]
    chain = [tail_new_indexes[-1]]
    while (before := previous[chain[-1]]) is not None:
        chain.append(before)
    return chain[::-1]


def align_sequences(
    old: Sequence[str], new: Sequence[str], known: Matches, fixed: frozenset[int] = frozenset()
) -> Matches:
    """Complete the matches in `known` by pairing equal versions. New indexes in `fixed` are not matched."""
    matches = list(known)
    claimed = set(known)

    def claim_match(new_index: int, index: int) -> bool:
        if (
            matches[new_index] is None
            and new_index not in fixed
            and index not in claimed
            and old[index] == new[new_index]
        ):
            matches[new_index] = index
            claimed.add(index)
        return matches[new_index] == index

    start, common_length = 0, min(len(old), len(new))
    while start < common_length and claim_match(start, start):
        start += 1
    unmatched = [
        new_index
        for new_index in range(start, len(new))
        if matches[new_index] is None and new_index not in fixed
    ]
    unclaimed: dict[str, list[int]] = {}
    for index in range(start, len(old)):
        if index not in claimed:
            unclaimed.setdefault(old[index], []).append(index)
    if not unmatched or not unclaimed:
        return matches

    # Chats repeat themselves ("ok", "yes"). Unique items anchor the matching of repeated ones.
    counts = Counter(new[new_index] for new_index in unmatched)
    for new_index in unmatched:
        if counts[new[new_index]] == 1 and len(unclaimed.get(new[new_index], ())) == 1:
            claim_match(new_index, unclaimed[new[new_index]][0])
    anchors = [
        (new_index, old_index)
        for new_index in find_longest_increasing_subsequence(matches)
        if (old_index := matches[new_index]) is not None
    ]
    for (after, low), (before, high) in zip(
        [(-1, -1), *anchors], [*anchors, (len(new), len(old))], strict=True
    ):
        while (
            before - 1 > after and high - 1 > low and before < len(new) and claim_match(before - 1, high - 1)
        ):
            before, high = before - 1, high - 1
        for new_index in range(after + 1, before):
            candidates = unclaimed.get(new[new_index], [])
            candidate_index = bisect_right(candidates, low)
            if (
                candidate_index < len(candidates)
                and candidates[candidate_index] < high
                and claim_match(new_index, candidates[candidate_index])
            ):
                low = candidates[candidate_index]
    for new_index in unmatched:
        candidates = unclaimed.get(new[new_index], [])
        while matches[new_index] is None and candidates:
            claim_match(new_index, candidates.pop())
    return matches


POSITION_GAP = 2**32
"""The distance between appended messages' positions, which leaves room to insert between them."""
_MIN_REBALANCE_GAP = 2**16


class MessageRowSummary(msgspec.Struct, gc=False):
    """A stored message row without its body."""

    id: str
    version: str
    position: int
    revision: int
    tokens: int
    pinned: bool
    fields: str | None
    created_us: int
    role: str = ""


class RowWrite(msgspec.Struct, gc=False):
    """A row to write: a new one, or one that replaces `old`."""

    index: int
    """The message's index in the new list."""
    old: MessageRowSummary | None
    position: int
    updated: bool = False
    moved: bool = False
    """With `old`, and neither flag, the row only shifts to make room for a neighbor."""

    @property
    def cause(self) -> str:
        """The `cause` column of the superseded row."""
        return "updated" if self.updated else "moved" if self.moved else "shifted"


class TranscriptDiff(NamedTuple):
    ids: list[str | None]
    """The id of each new message, or None where one must be generated."""
    writes: list[RowWrite]
    deletes: list[MessageRowSummary]


def diff_transcript(
    stored: Sequence[MessageRowSummary],
    messages: Sequence[ValidatedMessage],
    matches: Matches,
    last_position: int,
) -> TranscriptDiff:
    """Return the changes that turn `stored` into `messages`, given the stored index of each message."""
    old_items = [None if index is None else stored[index] for index in matches]
    unmoved = set(find_longest_increasing_subsequence(matches))
    kept_positions = [
        old.position if old and new_index in unmoved else None for new_index, old in enumerate(old_items)
    ]

    writes = []
    for new_index, (message, old, position) in enumerate(
        zip(messages, old_items, allocate_positions(kept_positions, last_position), strict=True)
    ):
        if old is None:
            writes.append(RowWrite(new_index, None, position))
            continue
        updated = old.version != message.version or message.envelope not in (None, (old.pinned, old.fields))
        if updated or position != old.position:
            writes.append(RowWrite(new_index, old, position, updated, new_index not in unmoved))
    matched = set(matches)
    deletes = [row for index, row in enumerate(stored) if index not in matched]
    ids = [old.id if old else message.id for old, message in zip(old_items, messages, strict=True)]
    return TranscriptDiff(ids, writes, deletes)


def find_new_parents(old_ids: Sequence[str], new_ids: Sequence[str]) -> dict[str, str]:
    """Map each id that is only in `old_ids` to the id that adopts its children. Both start with the root.

    That is the new parent of the next message that remains, so that its siblings stay its siblings. If no
    later message remains, it is the last message that does.
    """
    parent_ids = dict(zip(new_ids[1:], new_ids, strict=False))
    new_parent_ids: dict[str, str] = {}
    last_kept_id, removed_ids = old_ids[0], list[str]()
    for old_id in old_ids[1:]:
        if old_id in parent_ids:
            new_parent_ids.update(dict.fromkeys(removed_ids, parent_ids[old_id]))
            last_kept_id, removed_ids = old_id, []
        else:
            removed_ids.append(old_id)
    return new_parent_ids | dict.fromkeys(removed_ids, last_kept_id)


def allocate_positions(kept_positions: list[int | None], last_position: int) -> list[int]:
    """Fill in each None in `kept_positions`. If a gap is exhausted, the following rows shift."""
    positions: list[int] = []
    while (start := len(positions)) < len(kept_positions):
        if (position := kept_positions[start]) is not None:
            positions.append(position)
            continue
        low = positions[-1] if positions else None
        min_step = 1
        for stop in range(start + 1, len(kept_positions)):
            if (high := kept_positions[stop]) is None:
                continue
            step = POSITION_GAP if low is None else (high - low) // (stop - start + 1)
            if step >= min_step:
                positions.extend(high - step * distance for distance in range(stop - start, 0, -1))
                break
            min_step = _MIN_REBALANCE_GAP
        else:
            # Exceed every position ever used, so that the rows appended after a row are always one range.
            positions.extend(
                last_position + POSITION_GAP * count for count in range(1, len(kept_positions) - start + 1)
            )
    return positions
