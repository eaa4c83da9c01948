"""Distinguish a re-sent erased message from a new message with equal content.

An id is decisive. A message without one counts as re-sent only if it has the erased message's location.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from threadstore.messages.diff import Matches, find_longest_increasing_subsequence
from threadstore.messages.models import ValidatedMessage
from threadstore.validation import MAX_INT64


class Tombstone(NamedTuple):
    """One version of an erased message. The field names are column names."""

    id: str
    version: str
    position: int
    revision: int
    follows: str
    parent_id: str | None = None
    fingerprint: str | None = None
    locations: str | None = None


class Location(NamedTuple):
    """The location of a message in one history. Leading system messages do not count."""

    depth: int
    """The number of messages before it."""
    first: str
    """The fingerprint of the first of those messages. If `depth` is 0, that of the next message, or empty."""
    previous: str
    """The fingerprint of the last of those messages, or empty if `depth` is 0."""


_ENCODED_LOCATION = re.compile(r"^(\d{1,19}),(.*),(.*)$", re.MULTILINE)


def encode_locations(locations: Iterable[Location]) -> str:
    return "\n".join(f"{depth},{first},{previous}" for depth, first, previous in sorted(locations))


class LocatedTombstone(NamedTuple):
    """A tombstone's location relative to one path of the tree."""

    path_index: int
    """The index in the path of the tombstone's nearest ancestor there, or -1 for the root."""
    distance: int
    """The number of messages of another branch between that ancestor and the tombstone."""
    position: int
    id: str
    follows: str
    is_detached: bool = False
    """True if the tombstone's parent was rewound, pruned or left out of a fork."""


class TombstoneIndex:
    """Finds the tombstones that have the id or the content of one of `messages`.

    Args:
        tombstones: The thread's tombstones.
        messages: The messages that a client sent.
        get_fingerprint: Returns the fingerprint of the message at an index.
        seen_revision: A revision that the client has read. Content erased up to it counts as new.
        removed_versions: The versions of removed messages, which a stale history still has.
    """

    def __init__(
        self,
        tombstones: Sequence[Tombstone],
        messages: Sequence[ValidatedMessage],
        get_fingerprint: Callable[[int], str],
        seen_revision: int = 0,
        removed_versions: Container[str] = (),
    ) -> None:
        self.removed_versions = removed_versions
        self.ids = {tombstone.id for tombstone in tombstones}
        self._messages = messages
        self._get_fingerprint = cache(get_fingerprint)
        self._by_hash: dict[str | None, list[Tombstone]] = defaultdict(list)
        for tombstone in tombstones:
            if tombstone.revision > seen_revision:
                self._by_hash[tombstone.version].append(tombstone)
                self._by_hash[tombstone.fingerprint].append(tombstone)
        self._by_version: dict[str, list[Tombstone]] = {}
        self._locations_by_version: dict[str, dict[str, list[tuple[Location, str]]]] = {}

    def find_by_content(self, index: int) -> list[Tombstone]:
        """Return the tombstones with the version or fingerprint of a message. Equal messages share a list."""
        if not self._by_hash:
            return []
        version = self._messages[index].version
        if version not in self._by_version:
            hashes = (version, self._get_fingerprint(index))
            tombstones = (tombstone for value in hashes for tombstone in self._by_hash.get(value, ()))
            self._by_version[version] = list(dict.fromkeys(tombstones))
        return self._by_version[version]

    def find_locations(self, index: int, previous_index: int | None) -> list[tuple[Location, str]]:
        """Return each location and erased id with the content of one message, after that of another.

        A `previous_index` of None selects the locations at depth 0.
        """
        version = self._messages[index].version
        if version not in self._locations_by_version:
            by_previous = self._locations_by_version[version] = {}
            for tombstone in self.find_by_content(index):
                for depth, first, previous in _ENCODED_LOCATION.findall(tombstone.locations or ""):
                    if previous or depth == "0":
                        location = Location(int(depth), first, previous)
                        by_previous.setdefault(previous, []).append((location, tombstone.id))
        if not (by_previous := self._locations_by_version[version]):
            return []
        return by_previous.get("" if previous_index is None else self._get_fingerprint(previous_index), [])

    def find_by_location(
        self, index: int, start: int, kept_indexes: Sequence[int], excluded_ids: Container[str]
    ) -> str | None:
        """Return the id of an erased message that had the content and the location of a message.

        A location includes only those other erased messages that were erased later, so each is optional.

        Args:
            index: The index of the message.
            start: The number of leading system messages.
            kept_indexes: The indexes from `start` to `index` of the messages that are not erased.
            excluded_ids: The erased ids that other messages have matched.
        """
        first_indexes = range(start, kept_indexes[0] + 1 if kept_indexes else index)
        previous_indexes = range(kept_indexes[-1], index) if kept_indexes else [None, *first_indexes]
        # A run of messages is usually erased in order or in reverse, so one of the two ends matches.
        for previous_index in chain(previous_indexes[-1:], previous_indexes):
            for (depth, first, _), erased_id in self.find_locations(index, previous_index):
                if (
                    erased_id not in excluded_ids
                    and len(kept_indexes) <= depth <= max(index - start, 0)
                    and (not depth or first in map(self._get_fingerprint, first_indexes))
                ):
                    return erased_id
        return None

    def find_by_successor(self, index: int, next_index: int) -> list[str]:
        """Return the erased ids with the content of one message that began a history before another."""
        # A successor that was erased earlier has recorded this message instead.
        return [
            erased_id
            for location, erased_id in self.find_locations(index, None)
            if location.first == self._get_fingerprint(next_index) or self.find_locations(next_index, index)
        ]

    def may_contain(self, index: int) -> bool:
        """Return True if a tombstone has the id of a message, or its content if it has no id."""
        message_id = self._messages[index].id
        return message_id in self.ids if message_id else bool(self.find_by_content(index))


def find_resent_copies(
    candidates: dict[int, list[LocatedTombstone]],
    resent_ids: dict[int, str],
    *,
    keys: Sequence[str],
    versions: Sequence[str],
    matches: Matches,
    system_count: int,
    tombstone_index: TombstoneIndex,
) -> None:
    """Add to `resent_ids` each message of a whole history that is at the location of a tombstone.

    Args:
        candidates: The sorted tombstones with the content of each unmatched message, by message index.
        resent_ids: The erased id of each re-sent message, by message index.
        keys: The content key of each message.
        versions: The version of each message, as it is stored if it has a match.
        matches: The index in the path of each message.
        system_count: The number of leading system messages.
        tombstone_index: The index in which `candidates` were found.
    """
    anchors = [(index, matches[index] or 0) for index in find_longest_increasing_subsequence(matches)]
    previous_anchors = _find_nearest_anchors(range(len(keys)), dict(anchors), keys, (system_count - 1, -1))
    next_anchors = _find_nearest_anchors(reversed(range(len(keys))), dict(anchors), keys, (0, MAX_INT64))
    used_ids = set(resent_ids.values())
    kept_indexes: list[int] = []
    # A copy of a removed message is no sign that the chat continued, so these two omit it.
    counted_indexes: list[int] = []
    counted_by_key: dict[str, list[int]] = defaultdict(list)
    for index, key in enumerate(keys):
        tombstones = candidates.get(index)
        if tombstones and (
            erased_id := tombstone_index.find_by_location(index, system_count, kept_indexes, used_ids)
        ):
            resent_ids[index] = erased_id
            used_ids.add(erased_id)
        elif tombstones:
            (start, first), (_, last) = previous_anchors[index], next_anchors[index]
            # The unmatched messages since the last anchor, other than repetitions of this message.
            new_count = _count_greater(counted_indexes, start) - _count_greater(counted_by_key[key], start)
            predecessors = {versions[other] for other in (*kept_indexes[-1:], index - 1) if other >= 0}
            for tombstone in tombstones[: bisect_left(tombstones, last, key=attrgetter("path_index"))]:
                # With more new messages than replaced rows, the chat has continued past the tombstone.
                replaced_count = tombstone.path_index + tombstone.distance - first
                is_same_predecessor = tombstone.follows in predecessors
                if tombstone.distance:
                    is_resent = is_same_predecessor and new_count <= replaced_count
                else:
                    # A message directly below a row of the path does not have a detached tombstone's parent.
                    is_at_location = int(tombstone.is_detached) <= new_count <= replaced_count
                    is_resent = replaced_count >= 0 and (
                        last != MAX_INT64 or is_at_location or is_same_predecessor
                    )
                if is_resent and tombstone.id not in used_ids:
                    resent_ids[index] = tombstone.id
                    used_ids.add(tombstone.id)
                    break
        if index not in resent_ids and index >= system_count:
            kept_indexes.append(index)
            if versions[index] not in tombstone_index.removed_versions:
                counted_indexes.append(index)
                counted_by_key[key].append(index)


def _count_greater(sorted_values: list[int], bound: int) -> int:
    return len(sorted_values) - bisect_left(sorted_values, bound + 1)


def _find_nearest_anchors(
    indexes: Iterable[int], anchors: dict[int, int], keys: Sequence[str], default: tuple[int, int]
) -> dict[int, tuple[int, int]]:
    """Map each of `indexes` to the message index and path index of the last anchor visited before it.

    A neighbor with equal content may have been matched instead of the message, so it is no anchor.
    """
    nearest_anchors = {}
    latest, latest_with_other_key, latest_key = default, default, None
    for index in indexes:
        nearest_anchors[index] = latest_with_other_key if keys[index] == latest_key else latest
        if index in anchors:
            if keys[index] != latest_key:
                latest_with_other_key = latest
            latest, latest_key = (index, anchors[index]), keys[index]
    return nearest_anchors


def find_erased_in_batch(
    messages: Sequence[ValidatedMessage],
    tombstones: TombstoneIndex,
    stored_ids: Container[str | None],
    first_version: str | None,
) -> dict[int, str]:
    """Map the index of each re-sent erased message in an append to its erased id.

    A message is re-sent if the batch also repeats its predecessor. A first message has none, so there the
    batch must repeat its successor, or `first_version`, the version of the transcript's first message.
    """
    resent_ids = {
        index: message.id
        for index, message in enumerate(messages)
        if message.id and message.id in tombstones.ids
    }
    used_ids = set(resent_ids.values())
    next_kept_indexes: list[int | None] = []
    next_kept_index = None
    for index in reversed(range(len(messages))):
        next_kept_indexes.append(next_kept_index)
        if not tombstones.find_by_content(index):
            next_kept_index = index
    next_kept_indexes.reverse()
    first = None if next_kept_index is None else messages[next_kept_index]
    last_kept: ValidatedMessage | None = None
    last_kept_index = 0
    for index, message in enumerate(messages):
        reference = last_kept or first
        if (
            index not in resent_ids
            and message.id not in stored_ids
            and (message.id is None or (reference and reference.id not in stored_ids))
        ):
            previous_version = messages[index - 1].version if index else ""
            predecessors = {last_kept.version, previous_version} if last_kept else set()
            if last_kept is None and first and first.version == first_version:
                predecessors = {"", previous_version}
            erased_ids = [
                tombstone.id
                for tombstone in tombstones.find_by_content(index)
                if tombstone.follows in predecessors
            ]
            for previous_index in (last_kept_index, index - 1) if index else ():
                erased_ids += [erased_id for _, erased_id in tombstones.find_locations(index, previous_index)]
            for next_index in (index + 1, next_kept_indexes[index]):
                if next_index is not None and next_index < len(messages):
                    erased_ids += tombstones.find_by_successor(index, next_index)
            if index - 1 in resent_ids and tombstones.find_by_successor(index - 1, index):
                # The erasure of its predecessor had made it a first message.
                erased_ids += [erased_id for _, erased_id in tombstones.find_locations(index, None)]
            for erased_id in erased_ids:
                if erased_id not in used_ids:
                    resent_ids[index] = erased_id
                    used_ids.add(erased_id)
                    break
        if index not in resent_ids:
            last_kept, last_kept_index = message, index
    return resent_ids
