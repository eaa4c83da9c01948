"""The only methods that destroy data."""

from datetime import timedelta

from threadstore.database.protocol import Transaction
from threadstore.invalidation import invalidate_on_exit
from threadstore.storage import deletion
from threadstore.storage.deletion import scrub_database
from threadstore.storage.erasure.erase import erase_message
from threadstore.storage.handles import (
    StoreHandle,
    ThreadHandle,
    trace_call,
    trace_write,
)
from threadstore.storage.headers import (
    MISSING_HEADER,
    lock_header,
    require_revision,
)
from threadstore.storage.metadata import MetadataValues, validate_metadata_update
from threadstore.storage.retention import Pruned, delete_owner_data, prune_owner_data
from threadstore.storage.writes import (
    WriteResult,
    wait_for_earlier_writes,
)
from threadstore.validation import validate_identifier, validate_revision


class ThreadDestructionMethods(ThreadHandle):
    """Erasure of a message, and deletion of a thread."""

    @trace_write
    async def erase(self, id: str, *, expected_revision: int | None = None) -> WriteResult:
        """Permanently delete a message with its versions, drafts and summaries, here and in all forks.

        Its children move to its parent, recall results that quote it are redacted, and a title taken from it
        is cleared. A tombstone remains, so that a client that sends the message again does not restore it.
        Erasing an id that is already erased does nothing. A deleted thread's forks are still reached.

        Args:
            id: The id of a message on any branch, a removed message or a draft.
            expected_revision: Write only if the thread is at this revision.

        Returns:
            The thread's revision, and the number of messages that left this thread's transcript.

        Raises:
            InvalidArgument: `id` or `expected_revision` is invalid.
            NotFound: Neither the thread nor a fork of it has a record of this id.
            Conflict: The thread is not at `expected_revision`.
        """
        id = validate_identifier(id, "A message id")
        await self._database.prepare_destruction(self.owner)
        with invalidate_on_exit(self.owner):  # The erase reaches forks too.
            result = await self._run_locked(
                erase_message, expected_revision, id, self._database.kind, allow_missing=True
            )
        await deletion.scrub_database(self._database)
        return result

    @trace_call
    async def delete(
        self, *, expected_revision: int | None = None, expected_metadata: MetadataValues | None = None
    ) -> bool:
        """Permanently delete the thread with its history and metadata. Its forks remain.

        Args:
            expected_revision: If given, the revision that the thread must be at.
            expected_metadata: Delete only if these entries have these values. None matches a missing entry.

        Returns:
            True if the thread existed.

        Raises:
            InvalidArgument: A key of `expected_metadata` is invalid.
            InvalidMessage: A value of `expected_metadata` is not JSON.
            Conflict: The thread is not at `expected_revision`, or an entry differs from `expected_metadata`.
        """
        validate_revision(expected_revision, "expected_revision")
        metadata_check = validate_metadata_update(None, expected_metadata)

        async def delete_if_expected(transaction: Transaction) -> bool:
            if metadata_check or expected_revision is not None:
                header = await lock_header(transaction, self._key)
                require_revision(self._key, header, expected_revision)
                if metadata_check:
                    await metadata_check.apply(transaction, self._key)
                if header is MISSING_HEADER:
                    return False  # No row is locked, so a thread created concurrently would be unchecked.
            return await deletion.delete_thread(transaction, self._key, self._database.kind)

        await wait_for_earlier_writes(self._address)
        await self._database.prepare_destruction(self.owner)
        with invalidate_on_exit(self.owner, self.id):
            existed = await self._database.write(delete_if_expected)
        if existed:
            await deletion.scrub_database(self._database)
        return existed

    async def was_deleted(self) -> bool:
        """Return True if `delete` or `store.prune` deleted a thread with this id within the last 365 days.

        The id may have been used again since. `store.delete_all` destroys this record too.
        """
        return await deletion.has_deletion_marker(self._database, self._key)


class StoreDestructionMethods(StoreHandle):
    """Deletion and retention of an owner's data."""

    async def delete_all(self) -> int:
        """Permanently delete this owner's threads, metadata and usage.

        This uses many short transactions. If it is interrupted, call it again.

        Returns:
            The number of threads deleted.
        """
        await self._database.prepare_destruction(self.owner)
        with invalidate_on_exit(self.owner):
            thread_count = await delete_owner_data(self._database, self.owner)
        await scrub_database(self._database)
        return thread_count

    async def prune(
        self,
        threads_older_than: timedelta | None = None,
        versions_older_than: timedelta | None = None,
        branches_older_than: timedelta | None = None,
    ) -> Pruned:
        """Permanently delete this owner's idle threads, old versions and old branches.

        This uses many short transactions. If it is interrupted, call it again.

        Args:
            threads_older_than: Delete the threads whose transcript has not changed for this long.
            versions_older_than: Delete the rows that were superseded this long ago, and the branches that
                a rewind hid or only `save` displaced by then.
            branches_older_than: Delete the messages that have been inactive for this long, unless a newer
                message descends from them.

        Returns:
            The numbers of threads, versions and inactive messages deleted.

        Raises:
            InvalidArgument: An argument is not a non-negative timedelta or None.
        """
        await self._database.prepare_destruction(self.owner)
        with invalidate_on_exit(self.owner):
            pruned = await prune_owner_data(
                self._database, self.owner, threads_older_than, versions_older_than, branches_older_than
            )
        if pruned != Pruned(0, 0):
            await scrub_database(self._database)
        return pruned
