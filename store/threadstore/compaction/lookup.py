"""Find the stored checkpoints that may apply to a transcript, and the summary that another budget wrote.

A compactor's latest checkpoints are one metadata entry. In a stored thread, each checkpoint is also retained
under a key that names its covered range. A path's keys follow from its last messages, so a lookup reads no
checkpoint of another branch.
"""

import re
from collections.abc import AsyncIterator
from typing import Any

from threadstore.compaction.ranges import count_indexes
from threadstore.compaction.sources import MAX_PAGE_ROWS, TranscriptSnapshot, TranscriptSource
from threadstore.compaction.tails import is_checkpoint_valid
from threadstore.database.protocol import Rows
from threadstore.messages.serialization import compute_prefix_hash, format_prefix_hash
from threadstore.namespaces import CHECKPOINTS, RETAINED_CHECKPOINTS
from threadstore.storage.checkpoints import (
    Checkpoint,
    build_retained_key,
    parse_checkpoints,
    parse_retained_count,
)
from threadstore.storage.headers import ThreadHeader
from threadstore.storage.snapshots import get_row_version

_INITIAL_PAGE_ROWS = 64


def get_strategy_hash(checkpoint_key: str) -> str:
    """Return the part of `checkpoint_key` that is equal for all budgets."""
    return checkpoint_key.rpartition(":")[2]


class _RetainedScan:
    """Reads the retained checkpoints of one transcript, from its end towards its start."""

    def __init__(self, snapshot: TranscriptSnapshot, list_key: str, system_rows: Rows, max_count: int):
        self._snapshot = snapshot
        self._list_key = list_key
        self._max_count = max_count
        """The highest `covered_count` of a retained checkpoint, on any branch."""
        self._covered_count = snapshot.header.message_count
        """The next `covered_count` to look up."""
        self._covered_hash = snapshot.header.prefix - compute_prefix_hash(map(get_row_version, system_rows))
        self._page_rows = _INITIAL_PAGE_ROWS

    async def iterate_above(self, floor: int) -> AsyncIterator[Checkpoint]:
        """Yield the checkpoints not yet returned whose `covered_count` exceeds `floor`, highest first."""
        while floor < min(self._covered_count, self._max_count):
            start = max(self._covered_count - self._page_rows, floor)
            keys = []
            for row in reversed(await self._snapshot.read_rows(start, self._covered_count)):
                if self._covered_count <= self._max_count:
                    prefix_hash = format_prefix_hash(self._covered_hash)
                    keys.append(build_retained_key(self._list_key, self._covered_count, prefix_hash))
                self._covered_count -= 1
                self._covered_hash -= compute_prefix_hash([get_row_version(row)], self._covered_count)
            self._page_rows = min(2 * self._page_rows, MAX_PAGE_ROWS)
            keys = await self._snapshot.metadata_keys.filter_keys(RETAINED_CHECKPOINTS, keys)
            for key in sorted(keys, reverse=True):
                entry = await self._snapshot.read_entry((RETAINED_CHECKPOINTS, key))
                for checkpoint in parse_checkpoints(entry.value):
                    yield checkpoint


async def iterate_checkpoints(
    snapshot: TranscriptSnapshot, list_key: str, stored_list: Any, system_rows: Rows, floor: int = -1
) -> AsyncIterator[Checkpoint]:
    """Yield the checkpoints that cover more than `floor` messages and may be valid, highest count first.

    `stored_list` is the value of the entry `list_key`, which exists if any checkpoint is retained.
    """
    if stored_list is None:
        return
    last_key = await snapshot.metadata_keys.read_last_key(RETAINED_CHECKPOINTS, f"{list_key}:")
    scan = _RetainedScan(snapshot, list_key, system_rows, parse_retained_count(last_key))
    for checkpoint in sorted(parse_checkpoints(stored_list), key=lambda each: -each.covered_count):
        if (
            floor < checkpoint.covered_count <= snapshot.header.message_count
            and checkpoint.system_message_count == len(system_rows)
        ):
            async for retained in scan.iterate_above(checkpoint.covered_count):
                yield retained
            yield checkpoint
    async for retained in scan.iterate_above(max(floor, len(system_rows))):
        yield retained


async def find_shared_summary(
    source: TranscriptSource, checkpoint_key: str, header: ThreadHeader, current: Checkpoint
) -> Checkpoint | None:
    """Return the valid checkpoint of any budget that summarizes most messages, if more than `current` does.

    Raises:
        ThreadRewritten: The transcript changed after `header`, other than by appends.
    """
    strategy_hash = get_strategy_hash(checkpoint_key)
    _, key_prefix = source.build_metadata_key(CHECKPOINTS, "")
    key_pattern = re.compile(rf"{re.escape(key_prefix)}(\d+|None)(\+(\d+|None))*:{strategy_hash}")

    async def search_budgets(snapshot: TranscriptSnapshot) -> Checkpoint:
        if source.has_atomic_updates:
            list_keys = await snapshot.metadata_keys.read_keys(CHECKPOINTS, key_prefix)
        else:
            entry = await snapshot.read_entry(source.build_metadata_key(CHECKPOINTS, strategy_hash))
            list_keys = parse_strings(entry.value)
        best, system_rows = current, await snapshot.read_system_rows()
        for list_key in filter(key_pattern.fullmatch, list_keys):
            entry = await snapshot.read_entry((CHECKPOINTS, list_key))
            is_own = list_key == key_prefix + checkpoint_key
            floor = current.covered_count if is_own else best.summarized_stop - 1
            async for checkpoint in iterate_checkpoints(snapshot, list_key, entry.value, system_rows, floor):
                if checkpoint.summarized_stop <= min(
                    header.message_count, checkpoint.covered_count
                ) and await is_checkpoint_valid(checkpoint, snapshot):
                    best = max(best, checkpoint, key=_count_summarized_messages)
                    break
        return best

    best = await source.read_snapshot(search_budgets, header)
    return None if best is current else best


def parse_strings(value: Any) -> list[str]:
    """Return the strings in a stored list. A corrupt value has none."""
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def _count_summarized_messages(checkpoint: Checkpoint) -> int:
    return count_indexes(checkpoint.summarized_ranges) if checkpoint.summary else 0
