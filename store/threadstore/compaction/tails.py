"""Read the tail of a transcript, which is the messages after a checkpoint, in bounded memory.

If the tail is far over the budget, the messages that no compacted view could hold are discarded while
it is read.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec

from threadstore.compaction.entries import (
    EntryFactory,
    ViewEntry,
    detect_message_format,
    find_last_request,
    sum_original_tokens,
    sum_tokens,
)
from threadstore.compaction.ranges import IndexRanges, build_ranges, merge_ranges
from threadstore.compaction.repair import MessageGroup, get_first_index, group_entries
from threadstore.compaction.sources import TranscriptSnapshot, read_pages
from threadstore.compaction.thresholds import MAX_INLINE_ANALYSIS_BYTES, MAX_INLINE_REPAIR_MESSAGES
from threadstore.concurrency import run_in_thread_if, yield_to_event_loop
from threadstore.database.protocol import Rows
from threadstore.formats.registry import PLAIN_FORMAT
from threadstore.messages.serialization import compute_prefix_hash
from threadstore.storage.attachments import find_split_rows
from threadstore.storage.checkpoints import Checkpoint, matches_prefix
from threadstore.storage.headers import ThreadHeader
from threadstore.storage.snapshots import TranscriptRow, count_body_bytes, get_row_version, remove_attachments

_DECODE_BATCH_SIZE = 250
"""The number of messages to decode before yielding to the event loop."""
_MIN_MESSAGE_TOKENS = 4
"""No strategy makes a message smaller than this."""
_ALWAYS_KEPT_KINDS = frozenset({"system", "native", "setting"})


class TailReadLimit(NamedTuple):
    budget_tokens: int
    can_shrink: Callable[[ViewEntry, int], bool]
    """Whether the strategy may keep a smaller form of an entry, given the budget."""

    def estimate_min_tokens(self, entry: ViewEntry) -> int:
        """Return a lower bound for the size of `entry` in a compacted view that keeps it."""
        can_shrink = "thinking" in entry.structure.kinds or self.can_shrink(entry, self.budget_tokens)
        return min(entry.tokens, _MIN_MESSAGE_TOKENS) if can_shrink else entry.tokens


class DiscardedMessages(msgspec.Struct, frozen=True):
    """Messages that were read but not kept in memory, because the later messages alone fill the budget."""

    ranges: IndexRanges = []
    tokens: int = 0
    original_tokens: int = 0
    last_request_index: int | None = None

    @property
    def boundaries(self) -> set[int]:
        """The index after each discarded range, at which a message group starts."""
        return {stop for _, stop in self.ranges}


NO_DISCARDED_MESSAGES = DiscardedMessages()


class TailBuffer:
    """Accumulates entries, and periodically discards the oldest that exceed `limit`."""

    def __init__(self, entry_factory: EntryFactory, limit: TailReadLimit | None) -> None:
        self.discarded = NO_DISCARDED_MESSAGES
        self.replacements: dict[int | None, ViewEntry] = {}
        """The entries with their media, by the index of an entry that was added without it."""
        self._entry_factory = entry_factory
        self._limit = limit
        self._retained: list[ViewEntry] = []
        self._recent: list[ViewEntry] = []
        self._follows_repair = True
        self._tokens_until_trim = 2 * limit.budget_tokens if limit else 0

    @property
    def entries(self) -> list[ViewEntry]:
        entries = self._retained + self._recent
        return (
            [self.replacements.get(entry.index, entry) for entry in entries] if self.replacements else entries
        )

    async def add_entries(self, entries: list[ViewEntry]) -> None:
        self._recent += entries
        self._tokens_until_trim -= sum_tokens(entries)
        if self._tokens_until_trim < 0:
            await self.trim_entries()

    async def trim_entries(self) -> None:
        if self._limit is not None and self._recent:
            is_slow = len(self._recent) > MAX_INLINE_REPAIR_MESSAGES
            await run_in_thread_if(is_slow, self._discard_oldest, self._limit)
            self._tokens_until_trim = max(sum_tokens(self._recent), 2 * self._limit.budget_tokens)

    def _discard_oldest(self, limit: TailReadLimit) -> None:
        recent, first_index = self._recent, self._recent[0].index or 0
        message_format = detect_message_format(recent, PLAIN_FORMAT)
        groups, _, _, chains = group_entries(recent, message_format, self._entry_factory)
        available_tokens = limit.budget_tokens
        while groups and available_tokens >= 0:
            oldest_kept_group = groups.pop()
            available_tokens -= sum(map(limit.estimate_min_tokens, oldest_kept_group))
        if not groups:
            return
        # The kept groups may not show the latest request, the start of the tool loop, or the format.
        required_entries = {
            next((entry for group in reversed(groups) for entry in group[::-1] if entry.is_request), None),
            next((group[0] for group in reversed(groups) if group[0].is_request), None),
            next((entry for entry in reversed(recent) if entry.structure.format is not PLAIN_FORMAT), None),
        }
        for chain in chains:
            if chain.is_open or chain.entries[0] is not chain.entries[-1]:
                required_entries.update(chain.entries)
        offsets = [(get_first_index(group) or 0) - first_index for group in (*groups, oldest_kept_group)]
        self._retained += recent[: offsets[0]]
        self._follows_repair |= offsets[0] > 0
        discarded: list[ViewEntry] = []
        originals_by_group = [recent[start:stop] for start, stop in pairwise(offsets)]
        # A message that needed repair may pair with a distant one, and the turns around it may need a bridge.
        is_repaired = [
            originals != group for group, originals in zip(groups, originals_by_group, strict=True)
        ]
        precedes_repair = [True] * len(groups)
        for offset in reversed(range(len(groups) - 1)):
            is_system = groups[offset + 1][0].structure.role == "system"
            precedes_repair[offset] = is_system and (is_repaired[offset + 1] or precedes_repair[offset + 1])
        for offset, (group, originals) in enumerate(zip(groups, originals_by_group, strict=True)):
            is_near_repair = is_repaired[offset] or precedes_repair[offset] or self._follows_repair
            self._follows_repair = is_repaired[offset] or (
                self._follows_repair and group[0].structure.role == "system"
            )
            if is_near_repair or _must_retain(group) or not required_entries.isdisjoint(group):
                self._retained += originals
            else:
                discarded += originals
        self._recent = recent[offsets[-1] :]
        previous, request = self.discarded, find_last_request(discarded)
        self.discarded = DiscardedMessages(
            ranges=merge_ranges(previous.ranges + build_ranges([entry.index or 0 for entry in discarded])),
            tokens=previous.tokens + sum_tokens(discarded),
            original_tokens=previous.original_tokens + sum_original_tokens(discarded),
            last_request_index=request.index if request else previous.last_request_index,
        )


def _must_retain(group: MessageGroup) -> bool:
    """Return True if `group` may belong in every view, or is in an unknown format that must not be cut."""
    for entry in group:
        role, kinds = entry.structure.role, entry.structure.kinds
        if entry.pinned or role in ("system", "unknown") or not _ALWAYS_KEPT_KINDS.isdisjoint(kinds):
            return True
    return False


async def read_tail(
    snapshot: TranscriptSnapshot,
    checkpoint: Checkpoint,
    system_rows: Rows,
    thread_id: str,
    entry_factory: EntryFactory,
    limit: TailReadLimit | None,
) -> TailBuffer | None:
    """Return the messages after `checkpoint`, or None if the messages that it covers have changed."""
    header = snapshot.header
    if not _is_within_bounds(checkpoint, header, system_rows):
        return None
    tail, tail_hash = TailBuffer(entry_factory, limit), 0
    stripped_versions = set(checkpoint.thinking_stripped_versions)
    covers_nothing = checkpoint.covered_count == checkpoint.system_message_count
    can_defer_media = limit is not None and not entry_factory.has_custom_estimator
    deferred_rows: dict[int | None, Sequence[Any]] = {}
    """The rows whose attachments are read only if they are not discarded, by transcript index."""

    async def decode_rows(rows: Rows, start_index: int) -> list[ViewEntry]:
        is_slow = count_body_bytes(rows) > MAX_INLINE_ANALYSIS_BYTES
        return await run_in_thread_if(
            is_slow, entry_factory.decode_rows, rows, start_index, thread_id, stripped_versions
        )

    async def decode_without_media(rows: Rows, start_index: int) -> list[ViewEntry]:
        entries = await decode_rows(remove_attachments(rows), start_index)
        for offset in find_split_rows(rows, -1):
            row = deferred_rows[start_index + offset] = TranscriptRow._make(rows[offset])
            entries[offset].tokens = entries[offset].original_tokens = row.tokens or 0
        return entries

    async for start, rows in read_pages(
        snapshot.read_rows, checkpoint.covered_count, header.message_count, header
    ):
        if not covers_nothing:
            tail_hash += compute_prefix_hash(map(get_row_version, rows), start)
            # Validate before decoding the last page, which is usually the only one.
            is_last_page = start + len(rows) == header.message_count
            if is_last_page and not _matches_transcript(checkpoint, header, system_rows, tail_hash):
                return None
        for offset in range(0, len(rows), _DECODE_BATCH_SIZE):
            if offset:
                await yield_to_event_loop()
            batch = rows[offset : offset + _DECODE_BATCH_SIZE]
            if not find_split_rows(batch, -1):
                entries = await decode_rows(batch, start + offset)
            elif can_defer_media:
                entries = await decode_without_media(batch, start + offset)
            else:
                entries = await decode_rows(await snapshot.restore_media(batch), start + offset)
            await tail.add_entries(entries)
    if not (covers_nothing or _matches_transcript(checkpoint, header, system_rows, tail_hash)):
        return None
    if deferred_rows:
        await tail.trim_entries()
        indexes = [entry.index or 0 for entry in tail.entries if entry.index in deferred_rows]
        restored_rows = await snapshot.restore_media([deferred_rows[index] for index in indexes])
        for index, row in zip(indexes, restored_rows, strict=True):
            [tail.replacements[index]] = await decode_rows([row], index)
    return tail


async def is_checkpoint_valid(checkpoint: Checkpoint, snapshot: TranscriptSnapshot) -> bool:
    """Return True if the messages that `checkpoint` covers are unchanged. The tail is hashed, not decoded."""
    header, system_rows, tail_hash = snapshot.header, await snapshot.read_system_rows(), 0
    if not _is_within_bounds(checkpoint, header, system_rows):
        return False
    async for start, rows in read_pages(
        snapshot.read_rows, checkpoint.covered_count, header.message_count, header
    ):
        tail_hash += compute_prefix_hash(map(get_row_version, rows), start)
    return _matches_transcript(checkpoint, header, system_rows, tail_hash)


def _is_within_bounds(checkpoint: Checkpoint, header: ThreadHeader, system_rows: Rows) -> bool:
    return (
        checkpoint.system_message_count == len(system_rows)
        and checkpoint.covered_count <= header.message_count
    )


def _matches_transcript(
    checkpoint: Checkpoint, header: ThreadHeader, system_rows: Rows, tail_hash: int
) -> bool:
    # Subtracting from the whole transcript's hash avoids reading the covered messages.
    covered_hash = header.prefix - compute_prefix_hash(map(get_row_version, system_rows)) - tail_hash
    return matches_prefix(checkpoint.covered_range, header.message_count, covered_hash)
