"""A stored thread's metadata, when it holds the checkpoints of an in-memory list."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import select

from threadstore.database.protocol import Transaction, require_unbound
from threadstore.database.statements import InList, bind_parameter, mark_short_read, match_thread
from threadstore.database.tables import messages, threads
from threadstore.invalidation import acquire_token, observe_thread
from threadstore.messages.models import Message, ValidatedMessage
from threadstore.storage.headers import MISSING_HEADER, ThreadHeader, lock_header
from threadstore.storage.metadata import Metadata, VersionedValue, decode_or_none, read_entry
from threadstore.storage.snapshots import (
    ENTRY_COLUMNS,
    ContentDestroyed,
    MetadataChanges,
    MetadataKey,
    UpdatedEntries,
    apply_changes,
    build_entry_parameters,
)
from threadstore.storage.tombstones import read_tombstones

_STATE_COLUMNS = [
    select(threads.c[name]).where(match_thread(threads)).scalar_subquery()
    for name in ("incarnation", "erased", "prune_count")
]
_SELECT_STATE = mark_short_read(select(*_STATE_COLUMNS))
_SELECT_ENTRIES_AND_STATE = mark_short_read(select(*ENTRY_COLUMNS, *_STATE_COLUMNS))
_SELECT_CURRENT_VERSIONS = select(messages.c.version).where(
    match_thread(messages), InList(messages.c.version, bind_parameter("versions"))
)


class ThreadMetadataSource:
    """The metadata of one thread, for the duration of one request.

    The list cannot be read again. So after an erase or a deletion that follows the request's first read,
    each read raises `ContentDestroyed`, and each update is a no-op.
    """

    def __init__(self, metadata: Metadata, inputs: Sequence[Any]) -> None:
        require_unbound(metadata._database, "compaction")
        self._database = metadata._database
        self._thread_key = metadata._scope
        self._address = (self._database.name, self._thread_key["owner"], self._thread_key["thread_id"])
        self._inputs = inputs
        self._first_state: tuple[int, int] | None = None
        """The incarnation and the erasing revision at the first read. Both are 0 for a missing thread."""
        self.content_token = acquire_token(self._address)

    async def require_intact(self) -> None:
        [state] = await self._database.fetch_rows(_SELECT_STATE, self._thread_key)
        self._require_first_state(*state)

    async def read_entry(self, metadata_key: MetadataKey) -> VersionedValue:
        return await self._database.read(
            lambda transaction: read_entry(transaction, self._thread_key, *metadata_key)
        )

    async def read_delta_entries(
        self, checkpoints_key: MetadataKey, calibration_key: MetadataKey
    ) -> tuple[str | None, Any]:
        """Return the version of the checkpoints and the value of the calibration, in one statement."""
        parameters = {**self._thread_key, **build_entry_parameters(checkpoints_key, calibration_key)}
        [(checkpoints_version, calibration, *state)] = await self._database.fetch_rows(
            _SELECT_ENTRIES_AND_STATE, parameters
        )
        self._require_first_state(*state)
        return checkpoints_version, decode_or_none(calibration)

    async def update_metadata(
        self, changes: MetadataChanges, quoted_messages: Sequence[ValidatedMessage] = ()
    ) -> UpdatedEntries | None:
        """Apply `changes`, unless the thread or one of the `quoted_messages` has been destroyed."""

        async def write_changes(transaction: Transaction) -> tuple[ThreadHeader, UpdatedEntries | None]:
            header = await lock_header(transaction, self._thread_key)
            if header is MISSING_HEADER and self._may_create_thread():
                header = await lock_header(transaction, self._thread_key, create=True)
            if (
                header is MISSING_HEADER
                or self._is_destroyed(header.incarnation, header.erased)
                or await self._has_erased_message(transaction, header, quoted_messages)
            ):
                return header, None
            return header, await apply_changes(transaction, self._thread_key, changes)

        header, updated = await self._database.write(write_changes)
        if updated is not None:
            self._first_state = (header.incarnation, header.erased)
        return updated

    def _is_destroyed(self, incarnation: int, erased: int) -> bool:
        first_incarnation, first_erased = self._first_state or (incarnation, erased)
        return erased != first_erased or first_incarnation not in (0, incarnation)

    def _require_first_state(
        self, incarnation: int | None, erased: int | None, prune_count: int | None
    ) -> None:
        state = (incarnation or 0, erased or 0)
        observe_thread(self._address, *state, prune_count or 0)
        if self._is_destroyed(*state):
            raise ContentDestroyed(self._thread_key["thread_id"])
        self._first_state = state

    def _may_create_thread(self) -> bool:
        """Return False if the thread may be missing because it was deleted after the list was loaded."""
        origins = (message.origin for message in self._inputs if type(message) is Message)
        return (
            self.content_token.is_valid
            and not (self._first_state and self._first_state[0])
            and not any(origin and origin.address == self._address for origin in origins)
        )

    async def _has_erased_message(
        self, transaction: Transaction, header: ThreadHeader, batch: Sequence[ValidatedMessage]
    ) -> bool:
        """Return True if `batch` has the content of an erased message, and the transcript does not."""
        if not batch or not header.erased:
            return False
        tombstones = await read_tombstones(transaction, self._thread_key, header)
        versions = {tombstone.version for tombstone in tombstones} & {message.version for message in batch}
        if not versions:
            return False
        parameters = {**self._thread_key, "versions": sorted(versions)}
        rows = await transaction.run_statement(_SELECT_CURRENT_VERSIONS, parameters)
        return bool(versions - {version for (version,) in rows})
