"""The methods that create, switch and list branches."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from threadstore.errors import InvalidArgument
from threadstore.messages.models import Message
from threadstore.storage import branches, matching, paths
from threadstore.storage.handles import (
    ThreadHandle,
    trace_call,
    trace_read,
    trace_write,
    validate_parent_id,
)
from threadstore.storage.matching import MessageMatch
from threadstore.storage.metadata import MetadataValues, validate_metadata_update
from threadstore.storage.reads import build_partial_transcript
from threadstore.storage.writes import (
    WriteResult,
    validate_write_batch,
)
from threadstore.validation import validate_identifier, validate_revision


class BranchMethods(ThreadHandle):
    """The tree of messages."""

    @trace_write
    async def create_branch(
        self,
        *messages: Any,
        parent_id: str | None,
        activate: bool = True,
        expected_revision: int | None = None,
        metadata: MetadataValues | None = None,
        expected_metadata: MetadataValues | None = None,
    ) -> WriteResult:
        """Store messages as a new continuation of a message on any branch.

        With no messages, the transcript ends at `parent_id`, ready for a regenerated reply.

        Args:
            *messages: Dicts, Pydantic models or `Message` objects.
            parent_id: The message to continue from. None starts a branch at the root.
            activate: Whether the new path becomes the transcript.
            expected_revision: Write only if the thread is at this revision.
            metadata: Values by (namespace, key), set in the same commit. None as a value deletes the entry.
            expected_metadata: Write only if these entries have these values. None matches a missing entry.

        Returns:
            The thread's revision, the id of each message, and how many entered and left the transcript.

        Raises:
            InvalidMessage: A message or metadata value cannot be stored, or two messages have the same id.
            InvalidArgument: `parent_id`, `activate`, `expected_revision` or a metadata key is invalid.
            NotFound: The thread has no message `parent_id`.
            Conflict: An id is stored with other content or another parent, or an expectation does not hold.
        """
        validate_revision(expected_revision, "expected_revision")
        if not isinstance(activate, bool):
            raise InvalidArgument(f"activate must be True or False, not {activate!r:.80}.")
        write_branch = partial(
            branches.create_branch,
            thread_key=self._key,
            parent_id=validate_parent_id(parent_id),
            activate=activate,
            expected_revision=expected_revision,
            metadata_update=validate_metadata_update(metadata, expected_metadata),
        )
        batch = await validate_write_batch(self._address, messages)
        result, header = await self._database.write(partial(write_branch, batch=batch))
        self._cache.set_header(self._address, header)
        return result

    @trace_write
    async def switch_branch(self, message_id: str, *, expected_revision: int | None = None) -> WriteResult:
        """Make the transcript the path through a message, down to the leaf that was last active below it.

        Args:
            message_id: A message on any branch.
            expected_revision: Write only if the thread is at this revision.

        Returns:
            The thread's revision, and the ids of the messages that entered the transcript.

        Raises:
            InvalidArgument: `message_id` or `expected_revision` is invalid.
            NotFound: The thread or the message does not exist.
            Conflict: The thread is not at `expected_revision`.
        """
        message_id = validate_identifier(message_id, "message_id")
        return await self._run_locked(branches.switch_branch, expected_revision, message_id)

    @trace_read
    async def list_siblings(self, message_id: str) -> list[Message]:
        """Return the messages that have the same parent as a message, including itself, oldest first.

        Args:
            message_id: A message on any branch.

        Raises:
            InvalidArgument: `message_id` is not a valid identifier.
            NotFound: The thread has no such message.
        """
        return await paths.load_siblings(
            self._database, self._key, validate_identifier(message_id, "message_id")
        )

    @trace_call
    async def list_branch_points(self) -> dict[str, list[str]]:
        """Map the id of each transcript message that has siblings to all of their ids, oldest first."""
        return await paths.read_branch_points(self._database, self._key)

    @trace_read
    async def list_leaves(self) -> list[Message]:
        """Return the last message of each inactive branch, oldest first."""
        return build_partial_transcript(await paths.read_leaf_rows(self._database, self._key), self._address)

    @trace_read
    async def match_messages(self, messages: Iterable[Any], *, partial: bool = False) -> list[MessageMatch]:
        """Find out which of a client's messages the thread has stored, replaced or erased. Writes nothing.

        A message with an id matches only that id. One without matches by its location and its content: its
        role, text, media and tool calls, whatever other fields were added or dropped.

        Args:
            messages: The client's history, as dicts, Pydantic models or `Message` objects.
            partial: True if `messages` are new messages, of which the first may repeat the transcript's end.

        Returns:
            One match for each message, in order.

        Raises:
            InvalidMessage: A message cannot be stored, or two messages have the same id.
        """
        batch = await validate_write_batch(self._address, messages)
        return await matching.match_messages(self._database, self._key, batch, partial=partial)
