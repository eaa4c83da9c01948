"""The methods that change stored messages, and those that read or restore earlier revisions."""

from typing import Any, Self

from threadstore.database.protocol import Transaction
from threadstore.errors import InvalidMessage
from threadstore.messages.models import Message, validate_message
from threadstore.storage import edits, history
from threadstore.storage.handles import (
    ThreadHandle,
    trace_call,
    trace_write,
)
from threadstore.storage.headers import lock_header, require_revision
from threadstore.storage.history import Revision
from threadstore.storage.reads import build_partial_transcript
from threadstore.storage.writes import (
    WriteResult,
    wait_for_earlier_writes,
)
from threadstore.validation import validate_limit, validate_revision


class EditMethods(ThreadHandle):
    """Edits, history and forks."""

    async def versions(self, id: str) -> list[Message]:
        """Return each state of a message, oldest first, even if the message has been removed.

        Args:
            id: The id of the message.

        Raises:
            InvalidArgument: `id` is not a valid identifier.
            NotFound: Neither the transcript nor its history has a message with this id.
        """
        rows = await history.read_versions(self._database, self._key, id)
        return build_partial_transcript(rows, self._address)

    async def log(self, limit: int = 50, before: int | None = None) -> list[Revision]:
        """List the thread's revisions, newest first. Pass the last number as `before` for the next page.

        Args:
            limit: The maximum number of revisions, from 1 to 100,000.
            before: List only the revisions that precede this one.

        Returns:
            The revisions that have not been pruned, with the number of each kind of change.

        Raises:
            InvalidArgument: `limit` or `before` is out of range.
        """
        validate_limit(limit, "limit")
        validate_revision(before, "before")
        return await self._database.read(
            lambda transaction: history.read_log(transaction, self._key, limit, before)
        )

    @trace_write
    async def restore(self, revision: int, *, expected_revision: int | None = None) -> WriteResult:
        """Write the transcript of an earlier revision as a new revision.

        Args:
            revision: The revision to restore.
            expected_revision: Write only if the thread is at this revision.

        Returns:
            The thread's revision, the restored messages' ids, and the number of each kind of change.

        Raises:
            InvalidArgument: A revision is not a non-negative integer.
            NotFound: The thread or `revision` does not exist, or `revision` was pruned.
            Conflict: The thread is not at `expected_revision`.
        """
        validate_revision(revision, "revision")
        return await self._run_locked(history.restore_revision, expected_revision, revision)

    @trace_write
    async def edit(self, id: str, data: Any, *, expected_revision: int | None = None) -> WriteResult:
        """Replace a message's data. A `Message` also replaces its `pinned` flag and `fields`.

        Args:
            id: The id of the message.
            data: The new content, as a dict, a Pydantic model or a `Message`.
            expected_revision: Write only if the thread is at this revision.

        Returns:
            The thread's revision, and `updated=1` unless the message is unchanged.

        Raises:
            InvalidMessage: `data` cannot be stored, or is a `Message` with another id.
            InvalidArgument: `id` or `expected_revision` is invalid.
            NotFound: The thread or the message does not exist.
            Conflict: The thread is not at `expected_revision`.
        """
        message = validate_message(data, "The edited message")
        if isinstance(data, Message) and data.id not in (None, id):
            raise InvalidMessage(
                f"edit() keeps the id {id!r}, but data is a Message with the id {data.id!r}."
            )
        return await self._run_locked(edits.edit_message, expected_revision, id, message)

    @trace_write
    async def pin(self, id: str, *, expected_revision: int | None = None) -> WriteResult:
        """Pin a message, so that every view includes it verbatim.

        Args:
            id: The id of the message.
            expected_revision: Write only if the thread is at this revision.

        Returns:
            The thread's revision, and `updated=1` unless the message was already pinned.

        Raises:
            InvalidArgument: `id` or `expected_revision` is invalid.
            NotFound: The thread or the message does not exist.
            Conflict: The thread is not at `expected_revision`.
        """
        return await self._run_locked(edits.set_pinned, expected_revision, id, True)

    @trace_write
    async def unpin(self, id: str, *, expected_revision: int | None = None) -> WriteResult:
        """Unpin a message, so that a later compaction may remove it from the view.

        Args:
            id: The id of the message.
            expected_revision: Write only if the thread is at this revision.

        Returns:
            The thread's revision, and `updated=1` unless the message was not pinned.

        Raises:
            InvalidArgument: `id` or `expected_revision` is invalid.
            NotFound: The thread or the message does not exist.
            Conflict: The thread is not at `expected_revision`.
        """
        return await self._run_locked(edits.set_pinned, expected_revision, id, False)

    @trace_write
    async def remove(self, id: str, *, expected_revision: int | None = None) -> WriteResult:
        """Remove a message from the transcript. Earlier revisions keep it; `erase` deletes it permanently.

        Its children, on every branch, become children of its parent.

        Args:
            id: The id of the message.
            expected_revision: Write only if the thread is at this revision.

        Returns:
            The thread's new revision, and `deleted=1`.

        Raises:
            InvalidArgument: `id` or `expected_revision` is invalid.
            NotFound: The thread or the message does not exist.
            Conflict: The thread is not at `expected_revision`.
        """
        return await self._run_locked(edits.remove_message, expected_revision, id)

    @trace_write
    async def rewind(self, to: str, *, expected_revision: int | None = None) -> WriteResult:
        """Remove every message after the message `to`, and hide the branches below them. `restore` undoes it.

        Args:
            to: The id of the last message to keep.
            expected_revision: Write only if the thread is at this revision.

        Returns:
            The thread's revision, and the ids and number of the removed messages.

        Raises:
            InvalidArgument: `to` or `expected_revision` is invalid.
            NotFound: The thread or the message does not exist.
            Conflict: The thread is not at `expected_revision`.
        """
        return await self._run_locked(edits.rewind_transcript, expected_revision, to)

    @trace_call
    async def fork(self, new_id: str, at: str | None = None, *, expected_revision: int | None = None) -> Self:
        """Copy the messages up to and including `at`, and the checkpoints valid for them, to a new thread.

        Args:
            new_id: The id of the new thread.
            at: The id of the last message to copy, on any branch. None copies the transcript.
            expected_revision: If given, the revision that the thread must be at.

        Returns:
            A handle on the new thread, which is at revision 1.

        Raises:
            InvalidArgument: `new_id` or `at` is not a valid identifier.
            NotFound: This thread or the message `at` does not exist.
            Conflict: A thread with the id `new_id` already exists, or this one is not at `expected_revision`.
        """
        validate_revision(expected_revision, "expected_revision")
        fork = type(self)(self._store, new_id)

        async def fork_if_expected(transaction: Transaction) -> None:
            if expected_revision is not None:
                require_revision(self._key, await lock_header(transaction, self._key), expected_revision)
            await history.fork_thread(transaction, self._key, fork._key, at)

        await wait_for_earlier_writes(self._address)
        await self._database.write(fork_if_expected)
        return fork
