"""Match a client's history to the messages of a thread's tree, without I/O.

A known id is decisive. A message without an id matches by key: its version, or its fingerprint if the caller
accepts reformatted copies. Rows are referred to by their index in `MessageTree.rows`, and the root is -1.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Container, Sequence
from itertools import accumulate
from typing import NamedTuple

import msgspec

from threadstore.messages.deduplication import LocatedTombstone, Tombstone, TombstoneIndex, find_resent_copies
from threadstore.messages.diff import Matches, align_sequences
from threadstore.messages.models import ValidatedMessage

_ROOT = -1


class TreeRow(msgspec.Struct, gc=False):
    """An active or inactive message, as the matcher sees it."""

    id: str
    version: str
    key: str
    position: int
    parent_id: str = ""
    """Set for an inactive row only. Empty for a child of the root."""
    last_active: int = 0
    is_optional: bool = False
    """True for a tool call or result that a client may omit from its history."""
    earlier_keys: Container[str] = ()
    """The keys of the message's earlier versions."""
    is_system: bool = False


class History(NamedTuple):
    """The messages that a client sent."""

    messages: Sequence[ValidatedMessage]
    keys: Sequence[str]
    system_count: int
    """The number of leading system messages."""


class HistoryMatch(NamedTuple):
    rows: Matches
    """The row of each message, or None."""
    missing_ids: list[dict[int, str]]
    """For each `TombstoneIndex`, the id of each message that matches a tombstone, by index."""
    kept_count: int
    """The number of leading transcript rows that a save edits in place. The others become a branch."""
    shares_system_messages: bool
    """False if the history returns to a branch that has leading system messages of its own."""


class MessageTree:
    """The first `active_count` of `rows` are the transcript, and the others are inactive."""

    def __init__(self, rows: list[TreeRow], active_count: int, system_count: int) -> None:
        self.rows = rows
        self.active_count = active_count
        self.system_count = system_count
        self.index_by_id = {row.id: index for index, row in enumerate(rows)}
        self._inactive_children: dict[int, list[int]] = defaultdict(list)
        for index in range(active_count, len(rows)):
            self._inactive_children[self.get_parent(index)].append(index)

    def get_parent(self, index: int) -> int:
        if index < self.active_count:
            return index - 1
        return self.index_by_id.get(self.rows[index].parent_id, _ROOT)

    def get_children(self, index: int) -> list[int]:
        active_children = [index + 1] if index + 1 < self.active_count else []
        return active_children + self._inactive_children.get(index, [])

    def list_leading_system_rows(self) -> list[int]:
        """Return the root, and the system messages of any branch that have only system messages above."""
        rows = [_ROOT]
        for row in rows:
            rows += [child for child in self.get_children(row) if self.rows[child].is_system]
        return rows

    def has_inactive_children(self, index: int) -> bool:
        return index in self._inactive_children

    def build_path(self, leaf: int) -> tuple[list[int], int]:
        """Return the transcript, or the path to `leaf` if that is inactive, and its number of active rows."""
        if leaf < self.active_count:
            return list(range(self.active_count)), self.active_count
        inactive_rows: dict[int, None] = {}
        while leaf >= self.active_count and leaf not in inactive_rows:
            inactive_rows[leaf] = None
            leaf = self.get_parent(leaf)
        shared_count = leaf + 1 if leaf < self.active_count else 0
        return [*range(shared_count), *reversed(inactive_rows)], shared_count


def match_history(
    tree: MessageTree, history: History, tombstone_indexes: Sequence[TombstoneIndex]
) -> HistoryMatch:
    """Match `history` to one path of `tree`, and to the messages that are missing from that path.

    The first of `tombstone_indexes` has the erased messages.
    """
    rows: Matches = [tree.index_by_id.get(message.id or "") for message in history.messages]
    leaf = _match_prefix(tree, history, rows, tombstone_indexes)
    path, shared_count = tree.build_path(leaf)
    is_transcript = leaf < tree.active_count
    active_rows = [row for row in rows if row is not None and row < tree.active_count]

    path_indexes = dict(zip(path, range(len(path)), strict=True))
    known: Matches = [None if row is None else path_indexes.get(row) for row in rows]
    path_keys = [tree.rows[row].key for row in path]
    missing_ids: list[dict[int, str]] = []
    excluded = {index for index, row in enumerate(rows) if row is not None and row not in path_indexes}
    for tombstone_index in tombstone_indexes:
        missing_ids.append(
            _find_missing_ids(tree, history, path, path_keys, known, excluded, tombstone_index)
        )
        excluded.update(missing_ids[-1])
    excluded.update(index for index, message in enumerate(history.messages) if message.id)
    aligned = align_sequences(path_keys, history.keys, known, frozenset(excluded))

    shares_system_messages = is_transcript or (
        shared_count >= tree.system_count and path[shared_count] not in rows[: history.system_count]
    )
    if is_transcript and tree.active_count - 1 in aligned:
        kept_count = tree.active_count
    else:
        kept_count = max(
            max(active_rows, default=_ROOT) + 1, tree.system_count if is_transcript else shared_count
        )
    for index, path_index in enumerate(aligned):
        if path_index is not None and not kept_count <= path[path_index] < tree.active_count:
            rows[index] = path[path_index]
    return HistoryMatch(rows, missing_ids, kept_count, shares_system_messages)


def _match_prefix(
    tree: MessageTree, history: History, rows: Matches, tombstone_indexes: Sequence[TombstoneIndex]
) -> int:
    """Add to `rows` the longest unbroken run of matches by key, and return the last row of that run.

    The run starts after the last match by id, or else after the leading system messages.
    """
    messages, keys = history.messages, history.keys
    claimed_rows = set(rows)
    pending = [(_ROOT, 0), (tree.system_count - 1, history.system_count)]
    first_keys = (tree.rows[child].key for child in tree.get_children(_ROOT))
    if not history.system_count or keys[0] not in first_keys:
        # No branch has these system messages, so they may replace those of any branch.
        pending[:0] = [(row, history.system_count) for row in tree.list_leading_system_rows()]
    for index in reversed(range(len(rows))):
        if (row := rows[index]) is not None:
            if index >= history.system_count or row >= tree.system_count:
                pending = [(row, index + 1)]
            break

    # Most of a history repeats a part of the transcript that has no alternatives, and needs no search.
    parent, first_index = pending.pop()
    index = first_index
    for child in range(parent + 1, min(tree.active_count, parent + 1 + len(keys) - index)):
        if (
            tree.rows[child].key != keys[index]
            or messages[index].id
            or child in claimed_rows
            or tree.has_inactive_children(parent)
        ):
            break
        rows[index], parent, index = child, child, index + 1
    claimed_rows, search_index = set(rows), index
    pending.append((parent, index))

    # A depth-first search, because siblings can have equal content.
    leaf, leaf_rank = pending[-1][0], (pending[-1][1] - 1, True, True, 0)
    message_indexes: dict[int, int | None] = {}
    while pending:
        parent, index = pending.pop()
        children = [
            child
            for child in tree.get_children(parent)
            if child not in claimed_rows and child not in message_indexes
        ]
        while children and index < len(keys):
            key, message = keys[index], messages[index]
            is_matched = False
            for child in () if message.id else children:
                row_data = tree.rows[child]
                if row_data.key != key and key not in row_data.earlier_keys:
                    continue
                is_active, is_exact = child < tree.active_count, row_data.version == message.version
                # A reformatted copy may be of an erased sibling, which an inactive row must not stand in for.
                if not (is_active or is_exact) and any(
                    tombstone.parent_id in (row_data.parent_id, None)
                    for tombstone in tombstone_indexes[0].find_by_content(index)
                ):
                    continue
                is_matched, message_indexes[child] = True, index
                pending.append((child, index + 1))
                if (rank := (index, is_exact, is_active, row_data.last_active)) > leaf_rank:
                    leaf, leaf_rank = child, rank
            if is_matched:
                break
            if not any(tombstones.may_contain(index) for tombstones in tombstone_indexes):
                for child in children:
                    if tree.rows[child].is_optional:
                        message_indexes[child] = None
                        pending.append((child, index))
                break
            index += 1

    if leaf >= tree.active_count:
        # The rows that were matched without a search may be on another path than the leaf.
        _, shared_count = tree.build_path(leaf)
        for index in range(first_index, search_index):
            if (rows[index] or 0) >= shared_count:
                rows[index] = None
    row, next_index = leaf, len(keys)
    while row in message_indexes:
        if (message_index := message_indexes[row]) is not None:
            if message_index >= next_index:
                break  # The run started below a row that another attempt matched.
            rows[message_index], next_index = row, message_index
        row = tree.get_parent(row)
    return leaf


def _find_missing_ids(
    tree: MessageTree,
    history: History,
    path: list[int],
    path_keys: list[str],
    known: Matches,
    excluded: set[int],
    tombstone_index: TombstoneIndex,
) -> dict[int, str]:
    """Map the index of each message that is a copy of an erased or removed message to that message's id."""
    messages = history.messages
    missing_ids = {
        index: message.id
        for index, message in enumerate(messages)
        if message.id and message.id in tombstone_index.ids and index not in excluded
    }
    excluded = excluded | missing_ids.keys()
    if not tombstone_index.ids:
        return missing_ids

    aligned = align_sequences(path_keys, history.keys, known, frozenset(excluded))
    # A new id means a new message, unless the client regenerates the ids of its whole history.
    has_regenerated_ids = not any(message.id in tree.index_by_id for message in messages) and any(
        message.id and index is not None for message, index in zip(messages, aligned, strict=True)
    )
    candidates = {
        index: tombstones
        for index, message in enumerate(messages)
        if aligned[index] is None
        and index not in excluded
        and (message.id is None or has_regenerated_ids)
        and (tombstones := tombstone_index.find_by_content(index))
    }
    if not candidates:
        return missing_ids

    locator = _TombstoneLocator(tree, path)
    located = {
        id(tombstones): sorted(map(locator.locate_tombstone, tombstones))
        for tombstones in {id(tombstones): tombstones for tombstones in candidates.values()}.values()
    }
    versions = [
        message.version if index is None else tree.rows[path[index]].version
        for message, index in zip(messages, aligned, strict=True)
    ]
    # Clients add and change leading system messages, so those locate nothing.
    aligned[: history.system_count] = [None] * history.system_count
    find_resent_copies(
        {index: located[id(tombstones)] for index, tombstones in candidates.items()},
        missing_ids,
        keys=history.keys,
        versions=versions,
        matches=aligned,
        system_count=history.system_count,
        tombstone_index=tombstone_index,
    )
    return missing_ids


class _TombstoneLocator:
    """Finds the row of one path that each tombstone follows."""

    def __init__(self, tree: MessageTree, path: list[int]) -> None:
        self._tree = tree
        self._positions = list(accumulate((tree.rows[row].position for row in path), max))
        # For each row, the index in the path of its nearest ancestor there, and the distance to it.
        self._locations = {_ROOT: (-1, 0)} | {row: (index, 0) for index, row in enumerate(path)}

    def locate_tombstone(self, tombstone: Tombstone) -> LocatedTombstone:
        parent = _ROOT if tombstone.parent_id == "" else self._tree.index_by_id.get(tombstone.parent_id or "")
        if parent is None:
            path_index, distance = bisect_right(self._positions, tombstone.position) - 1, 0
        else:
            path_index, distance = self._locate_row(parent)
        is_detached = parent is None and tombstone.parent_id is not None
        return LocatedTombstone(
            path_index, distance, tombstone.position, tombstone.id, tombstone.follows, is_detached
        )

    def _locate_row(self, row: int) -> tuple[int, int]:
        descendants: dict[int, None] = {}
        while row not in self._locations and row not in descendants:
            descendants[row] = None
            row = self._tree.get_parent(row)
        path_index, distance = self._locations.get(row, (-1, 0))
        for descendant in reversed(descendants):
            distance += 1
            self._locations[descendant] = (path_index, distance)
        return path_index, distance


def count_overlap(tail_keys: Sequence[str], keys: Sequence[str]) -> int:
    """Return the length of the longest prefix of `keys` that `tail_keys` ends with."""
    # The prefix function of Knuth, Morris and Pratt. No key is empty, so no match spans the separator.
    sequence = [*keys, "", *tail_keys]
    lengths = [0] * len(sequence)
    for index in range(1, len(sequence)):
        length = lengths[index - 1]
        while length and sequence[index] != sequence[length]:
            length = lengths[length - 1]
        lengths[index] = length + (sequence[index] == sequence[length])
    return lengths[-1]
