"""The interface through which compaction reads a transcript, and paged reads over that interface.

`storage.snapshots` implements it for a stored thread, and `in_memory` for a list.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, Protocol

from threadstore.compaction.ranges import IndexRanges
from threadstore.concurrency import yield_to_event_loop
from threadstore.database.protocol import Database, Rows
from threadstore.invalidation import ContentToken
from threadstore.storage.attachments import find_split_rows
from threadstore.storage.headers import ThreadHeader, ThreadKey
from threadstore.storage.metadata import VersionedValue
from threadstore.storage.metadata_keys import MetadataKeyReader
from threadstore.storage.snapshots import (
    DatabaseSnapshot,
    EntryKeys,
    MetadataChanges,
    MetadataKey,
    ThreadDelta,
    UpdatedEntries,
    count_body_bytes,
)

MAX_PAGE_ROWS = 1000
_MAX_PAGE_BYTES = 2**21
_MAX_PAGE_MEDIA_ROWS = 8
_TYPICAL_BYTES_PER_TOKEN = 4


class TranscriptSnapshot(Protocol):
    """A transcript and its metadata at one revision. Rows have the columns of `TranscriptRow`."""

    header: ThreadHeader
    metadata_keys: MetadataKeyReader
    """Finds no key in a caller's own metadata store, which cannot list its keys."""

    async def read_entry(self, metadata_key: MetadataKey) -> VersionedValue:
        """Return one metadata entry. A missing or corrupt entry has the value None."""

    async def read_system_rows(self) -> Rows:
        """Return the transcript's leading system messages."""

    async def read_rows(self, start: int, stop: int) -> Rows:
        """Return the messages from index `start` up to `stop`, without reading their attachments."""

    async def restore_media(self, rows: Rows) -> Rows:
        """Return `rows`, from `read_rows`, with bodies that can be decoded."""

    async def read_pinned_versions(self) -> list[str]:
        """Return the versions of the pinned messages, in transcript order."""

    async def read_pinned_indexes(self) -> list[int]:
        """Return the indexes of the pinned messages, in transcript order."""


class TranscriptSource(Protocol):
    """A transcript, and the metadata in which its checkpoints and calibration are stored."""

    thread_id: str | None
    address: Any
    """A cache key that identifies the conversation. None if there is no metadata to store checkpoints in."""
    has_atomic_updates: bool
    """Whether `update_metadata` is atomic across processes."""
    is_thread_scoped: bool
    """Whether the metadata is deleted with a stored thread."""
    branch_leaf_id: str | None
    """The id of the last message, if the latest read found a path other than the thread's active one."""
    can_reload: bool
    """Whether another read returns the transcript without the messages that were erased meanwhile."""
    content_token: ContentToken
    """The token under which to cache the transcript's text."""
    usage_scope: tuple[Database, ThreadKey] | None
    """Where the usage of model calls is recorded. None if the metadata is not a store's."""

    def build_metadata_key(self, namespace: str, name: str) -> MetadataKey:
        """Return the key of this conversation's entry `name` in `namespace`."""

    async def read_snapshot[T](
        self,
        read: Callable[[TranscriptSnapshot], Coroutine[Any, Any, T]],
        since: ThreadHeader | None = None,
        entry_keys: EntryKeys | None = None,
    ) -> T:
        """Return `read(snapshot)`. Raise `ThreadRewritten` if a change after `since` was not an append.

        `entry_keys` are the entries that `read` will request, which the source may read in advance.
        """

    async def read_delta(
        self,
        since: ThreadHeader,
        checkpoints_key: MetadataKey,
        calibration_key: MetadataKey,
        since_leaf_id: str | None = None,
    ) -> ThreadDelta | None:
        """Return the rows appended after `since`, or None if the transcript changed in any other way.

        `since_leaf_id` is the `branch_leaf_id` of the source that `since` was read from.
        """

    async def require_intact(self, since: ThreadHeader) -> None:
        """Raise `ContentDestroyed` if a message was erased, or the thread deleted, after `since`."""

    async def update_metadata(
        self,
        since: ThreadHeader,
        changes: MetadataChanges,
        is_still_valid: Callable[[DatabaseSnapshot], Coroutine[Any, Any, bool]] | None = None,
    ) -> UpdatedEntries | None:
        """Apply `changes`, and return the resulting entries.

        Return None and write nothing if the thread was deleted after `since`, or if it was rewritten and
        `is_still_valid` returns False.
        """


async def read_pages(
    read_rows: Callable[[int, int], Awaitable[Rows]], start: int, stop: int, header: ThreadHeader
) -> AsyncIterator[tuple[int, Rows]]:
    """Yield `(first_index, rows)` in pages that bound memory use and the time between loop iterations."""
    bytes_per_row = _TYPICAL_BYTES_PER_TOKEN * header.tokens // max(header.message_count, 1)
    while start < stop:
        row_count = min(_MAX_PAGE_BYTES // (bytes_per_row + 1) + 1, MAX_PAGE_ROWS)
        rows = await read_rows(start, min(start + row_count, stop))
        yield start, rows
        start += len(rows)
        if start < stop:
            bytes_per_row = count_body_bytes(rows) // len(rows)
            await yield_to_event_loop()


async def read_ranges(
    source: TranscriptSource, header: ThreadHeader, ranges: IndexRanges
) -> AsyncIterator[tuple[int, Rows]]:
    """Yield pages of the original messages in `ranges`. No transaction stays open between two pages.

    Raises:
        ThreadRewritten: The transcript changed after `header`, other than by appends.
    """

    async def read_rows(start: int, stop: int) -> Rows:
        async def read_with_media(snapshot: TranscriptSnapshot) -> Rows:
            rows = await snapshot.read_rows(start, stop)
            # The size of a page is estimated without its media, so it ends after a few messages with media.
            split_indexes = find_split_rows(rows, -1)[_MAX_PAGE_MEDIA_ROWS:]
            return await snapshot.restore_media(rows[: split_indexes[0]] if split_indexes else rows)

        return await source.read_snapshot(read_with_media, header)

    for start, stop in ranges:
        async for page in read_pages(read_rows, start, stop, header):
            yield page
