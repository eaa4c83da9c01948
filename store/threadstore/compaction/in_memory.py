"""An in-memory list of messages as a transcript source."""

from collections.abc import Callable, Coroutine, Iterable
from itertools import takewhile
from typing import Any

from threadstore.compaction.list_cache import ListCache
from threadstore.compaction.sources import TranscriptSnapshot
from threadstore.concurrency import await_if_needed
from threadstore.database.protocol import Rows
from threadstore.errors import CorruptData, InvalidArgument
from threadstore.formats.protocol import compute_text_id
from threadstore.formats.registry import analyze_message
from threadstore.invalidation import acquire_token
from threadstore.messages.models import ValidatedMessage, to_message_list
from threadstore.messages.serialization import (
    decode_json,
    encode_json,
)
from threadstore.storage.headers import ThreadHeader, ThreadKey
from threadstore.storage.list_metadata import ThreadMetadataSource
from threadstore.storage.metadata import Metadata, VersionedValue
from threadstore.storage.metadata_keys import MetadataKeyReader
from threadstore.storage.snapshots import (
    MAX_LEADING_SYSTEM_MESSAGES,
    MetadataChanges,
    MetadataKey,
    ThreadDelta,
    TranscriptRow,
    UpdatedEntries,
)

_MAX_UNHASHED_KEY_LENGTH = 64

_NO_KEYS = MetadataKeyReader(None, ThreadKey(owner="", thread_id=""))


class InMemory:
    """A list of messages, to pass to a compactor in place of a thread.

    Checkpoints are stored under `key` in `metadata`, which is any object with `get`, `set` and `delete`.
    With `thread.metadata`, they are deleted with that thread.
    """

    def __init__(self, messages: Iterable[Any], metadata: Any = None, key: str | None = None) -> None:
        """Wrap a list of messages.

        Args:
            messages: The whole transcript.
            metadata: The store for checkpoints, sync or async. Without it, no checkpoint is stored.
            key: Distinguishes the conversations that share `metadata`.

        Raises:
            InvalidArgument: `metadata` lacks a method, or `key` is not a string.
            InvalidMessage: `messages` is not a list of messages.
        """
        if metadata is not None and not all(hasattr(metadata, name) for name in ("get", "set", "delete")):
            raise InvalidArgument(
                "metadata must have the methods get(namespace, key), set(namespace, key, value) and "
                f"delete(namespace, key), and {type(metadata).__name__} does not."
            )
        if not isinstance(key, str | None):
            raise InvalidArgument(f"key must be a string, not {type(key).__name__}.")
        self._messages = to_message_list(messages)
        self._metadata = metadata
        self._key = key


def _add_version(value: Any) -> VersionedValue:
    if value is None:
        return VersionedValue()
    try:
        return VersionedValue(value, compute_text_id(encode_json(value)))
    except TypeError, ValueError, RecursionError:
        return VersionedValue()  # A value that is not JSON was not written by threadstore.


def _build_rows(messages: Iterable[ValidatedMessage]) -> Rows:
    return [
        TranscriptRow(
            message.id or "",
            message.version,
            None,
            bool(message.envelope and message.envelope[0]),
            message.body,
        )
        for message in messages
    ]


class ListSource:
    """An immutable copy of a list. Implements both `TranscriptSource` and `TranscriptSnapshot`."""

    can_reload = False
    branch_leaf_id: str | None = None

    def __init__(self, in_memory: InMemory, list_cache: ListCache) -> None:
        metadata = self._metadata = in_memory._metadata
        key = self._key = in_memory._key
        self.has_atomic_updates = isinstance(metadata, Metadata)
        self.is_thread_scoped = self.has_atomic_updates and bool(metadata._scope["thread_id"])
        self._thread_metadata = (
            ThreadMetadataSource(metadata, in_memory._messages) if self.is_thread_scoped else None
        )
        self.content_token = (
            self._thread_metadata.content_token if self._thread_metadata else acquire_token(None)
        )
        self.thread_id: str | None = metadata._scope["thread_id"] if self.is_thread_scoped else key
        self.metadata_keys = (
            MetadataKeyReader(metadata._database, metadata._scope) if self.has_atomic_updates else _NO_KEYS
        )
        self.usage_scope = (metadata._database, metadata._scope) if self.has_atomic_updates else None
        self.address: Any = None
        if metadata is not None:
            self.address = (
                (*metadata._scope.values(), key) if self.has_atomic_updates else (id(metadata), key)
            )
        self._list = list_cache.validate_list(in_memory._messages, self.address, self.content_token)
        self.header = self._list.header

    def build_metadata_key(self, namespace: str, name: str) -> MetadataKey:
        if self._key is None:
            return namespace, name
        is_readable = len(self._key) <= _MAX_UNHASHED_KEY_LENGTH and self._key.isprintable()
        return namespace, f"{self._key if is_readable else compute_text_id(self._key)}:{name}"

    async def read_entry(self, metadata_key: MetadataKey) -> VersionedValue:
        if self._thread_metadata is not None:
            return await self._thread_metadata.read_entry(metadata_key)
        return _add_version(await self._read_value(metadata_key))

    async def read_system_rows(self) -> Rows:
        def is_system_message(message: ValidatedMessage) -> bool:
            return analyze_message(decode_json(message.body)).role == "system"

        return _build_rows(
            takewhile(is_system_message, self._list.iterate_messages(0, MAX_LEADING_SYSTEM_MESSAGES))
        )

    async def read_rows(self, start: int, stop: int) -> Rows:
        return _build_rows(self._list.iterate_messages(start, stop))

    async def restore_media(self, rows: Rows) -> Rows:
        return rows

    async def read_pinned_versions(self) -> list[str]:
        return [self._list.summaries[index].version for index in await self.read_pinned_indexes()]

    async def read_pinned_indexes(self) -> list[int]:
        return [
            index
            for index, message in enumerate(self._list.summaries)
            if message.envelope and message.envelope[0]
        ]

    async def read_snapshot[T](
        self,
        read: Callable[[TranscriptSnapshot], Coroutine[Any, Any, T]],
        since: ThreadHeader | None = None,
        entry_keys: object = None,
    ) -> T:
        await self.require_intact(self.header)
        return await read(self)

    async def require_intact(self, since: ThreadHeader) -> None:
        if self._thread_metadata is not None:
            await self._thread_metadata.require_intact()

    async def read_delta(
        self,
        since: ThreadHeader,
        checkpoints_key: MetadataKey,
        calibration_key: MetadataKey,
        since_leaf_id: str | None = None,
    ) -> ThreadDelta | None:
        if since.rewritten != self.header.rewritten or since.message_count > self.header.message_count:
            return None
        rows = _build_rows(self._list.iterate_messages(since.message_count, self.header.message_count))
        if self._thread_metadata is not None:
            version, calibration = await self._thread_metadata.read_delta_entries(
                checkpoints_key, calibration_key
            )
        else:
            version = (await self.read_entry(checkpoints_key)).version
            calibration = await self._read_value(calibration_key)
        return ThreadDelta(self.header, rows, version, calibration)

    async def update_metadata(
        self, since: ThreadHeader, changes: MetadataChanges, is_still_valid: object = None
    ) -> UpdatedEntries | None:
        if self._thread_metadata is not None:
            return await self._thread_metadata.update_metadata(
                changes, self._list.summaries if is_still_valid else ()
            )
        if self._metadata is None:
            return None
        return {
            metadata_key: _add_version(await self._update_value(metadata_key, change))
            for metadata_key, change in changes.items()
        }

    async def _read_value(self, metadata_key: MetadataKey) -> Any:
        """Return the value, or None if it is missing. A corrupt value is deleted."""
        try:
            return (
                None if self._metadata is None else await await_if_needed(self._metadata.get(*metadata_key))
            )
        except CorruptData, ValueError:
            await await_if_needed(self._metadata.delete(*metadata_key))
            return None

    async def _update_value(self, metadata_key: MetadataKey, change: Callable[[Any], Any]) -> Any:
        while True:
            current = await self._read_value(metadata_key)
            value = change(current)
            if value == current:
                return value
            if value is None:
                await await_if_needed(self._metadata.delete(*metadata_key))
            elif not self.has_atomic_updates:
                await await_if_needed(self._metadata.set(*metadata_key, value))
            elif not await self._metadata.compare_and_set(*metadata_key, current, value):
                if await self._read_value(metadata_key) != current:
                    continue
                # The row was edited outside threadstore, so its version does not match its value.
                await self._metadata.set(*metadata_key, value)
            return value
