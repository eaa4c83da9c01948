"""The methods that write or load a whole transcript, and those for drafts."""

from collections.abc import Iterable
from types import EllipsisType
from typing import Any

from threadstore.errors import Conflict, InvalidArgument, InvalidMessage
from threadstore.messages.models import Message, validate_message
from threadstore.storage import edits, paths, reads
from threadstore.storage.append import append_messages
from threadstore.storage.handles import (
    trace_call,
    trace_read,
    trace_write,
    validate_parent_id,
)
from threadstore.storage.headers import (
    SavedIds,
    read_header,
)
from threadstore.storage.metadata import MetadataValues, validate_metadata_update
from threadstore.storage.methods.reads import ReadMethods
from threadstore.storage.pagination import Page
from threadstore.storage.reads import ThreadSnapshot
from threadstore.storage.revision_tokens import RevisionToken
from threadstore.storage.save import save_transcript
from threadstore.storage.writes import (
    WriteResult,
    validate_write_batch,
)
from threadstore.validation import validate_identifier, validate_revision


class TranscriptMethods(ReadMethods):
    """Appending, saving and loading."""

    @trace_write
    async def append(
        self,
        *messages: Any,
        expected_revision: int | None = None,
        metadata: MetadataValues | None = None,
        expected_metadata: MetadataValues | None = None,
    ) -> WriteResult:
        """Append messages atomically. A message whose id and content are already stored is skipped.

        Args:
            *messages: Dicts, Pydantic models or `Message` objects.
            expected_revision: Write only if the thread is at this revision.
            metadata: Values by (namespace, key), set in the same commit. None as a value deletes the entry.
            expected_metadata: Write only if these entries have these values. None matches a missing entry.

        Returns:
            The thread's revision, the id of each message, the number inserted, and the erased ids left out.

        Raises:
            InvalidMessage: A message or metadata value cannot be stored, or two messages have the same id.
            InvalidArgument: `expected_revision` or a metadata key is invalid.
            Conflict: An id is stored or erased with different content, or an expectation does not hold.
        """
        validate_revision(expected_revision, "expected_revision")
        metadata_update = validate_metadata_update(metadata, expected_metadata)
        batch = await validate_write_batch(self._address, messages)
        cached_header = self._cache.get_header(self._address)
        result, header = await append_messages(
            self._database, self._key, batch, cached_header, expected_revision, metadata_update
        )
        self._cache.set_header(self._address, header)
        return result

    @trace_write
    async def save(
        self,
        messages: Iterable[Any],
        expected_revision: int | None = None,
        *,
        metadata: MetadataValues | None = None,
        expected_metadata: MetadataValues | None = None,
    ) -> WriteResult:
        """Make the transcript equal to `messages`, writing only the rows that differ.

        Messages are matched by id, or by content if they have none. Unless the list keeps the transcript's
        last message, the messages after the last match become an inactive branch. Other replaced messages
        remain readable in earlier revisions.

        Args:
            messages: The whole new transcript, as dicts, Pydantic models or `Message` objects.
            expected_revision: Write only if the thread is at this revision.
            metadata: Values by (namespace, key), set in the same commit. None as a value deletes the entry.
            expected_metadata: Write only if these entries have these values. None matches a missing entry.

        Returns:
            The thread's revision, the id of each message, and the number of each kind of change.

        Raises:
            InvalidMessage: A message or metadata value cannot be stored, two messages have the same id, or
                `messages` is a compacted view.
            InvalidArgument: `expected_revision` or a metadata key is invalid.
            Conflict: The save would undo a write made since `messages` were loaded, `messages` is only a
                page of the thread, `messages` begins as a deleted thread with this id did and there is no
                `expected_revision`, or an expectation does not hold.
        """
        if isinstance(messages, Page) and not messages:
            raise Conflict(
                f"messages is an empty page, and saving it would empty thread {self.id!r}. "
                "To remove every message, call save([])."
            )
        validate_revision(expected_revision, "expected_revision")
        metadata_update = validate_metadata_update(metadata, expected_metadata)
        transcript = await validate_write_batch(self._address, messages)
        all_origins = {message.origin for message in transcript}
        origins = {origin for origin in all_origins if origin and origin.address == self._address}
        last_save = self._cache.saved_ids.get(self._address)
        result, header = await self._database.write(
            lambda transaction: save_transcript(
                transaction, self._key, transcript, origins, expected_revision, metadata_update, last_save
            )
        )
        self._cache.saved_ids.put(self._address, SavedIds(header, tuple(result.ids)))
        self._cache.set_header(self._address, header)
        return result

    @trace_read
    async def load(self, at: int | None = None, *, leaf_id: str | None = None) -> list[Message]:
        """Load the whole transcript, at the latest revision or an earlier one, or the path to any message.

        Args:
            at: The revision to load. None loads the latest.
            leaf_id: The last message to load, which may be on any branch. The transcript does not change.

        Returns:
            The messages in order. The list is empty if the thread does not exist.

        Raises:
            InvalidArgument: `at` or `leaf_id` is invalid, or both are given.
            NotFound: Revision `at` does not exist or was pruned, or the thread has no message `leaf_id`.
        """
        validate_revision(at, "at")
        if leaf_id is None:
            return await reads.load_transcript(self._database, self._key, at)
        if at is not None:
            raise InvalidArgument(f"Pass either at={at} or leaf_id={leaf_id!r:.80}, not both.")
        return await paths.load_path(self._database, self._key, validate_identifier(leaf_id, "leaf_id"))

    async def load_snapshot(self, start: int | None = None) -> ThreadSnapshot:
        """Load messages together with the thread's revision and incarnation, as of one point in time.

        Args:
            start: The index of the first message, as in `slice`. None loads the transcript as `load` does.

        Returns:
            The snapshot. For a missing thread, it has no messages, and revision and incarnation 0.

        Raises:
            InvalidArgument: `start` is not an integer or None.
        """
        if not isinstance(start, int | None):
            raise InvalidArgument(f"start must be an integer or None, not {start!r:.80}.")
        previous_header = None
        while not (messages := await (self.load() if start is None else self.slice(start))):
            # An empty result has no origin. The header is consistent with it unless a write intervened.
            header = await read_header(self._database, self._key)
            if not range(header.message_count)[start:] or header == previous_header:
                return ThreadSnapshot([], header.revision, header.incarnation)
            previous_header = header
        origin = messages[0].origin
        assert origin is not None
        return ThreadSnapshot(messages, origin.revision, origin.incarnation)

    async def revision(self) -> int:
        """Return the number of writes that have changed the transcript, or 0 if the thread does not exist."""
        return (await read_header(self._database, self._key)).revision

    async def get_revision_token(self) -> RevisionToken:
        """Return the revision as a token that, as `expected_revision`, never matches a re-created thread."""
        header = await read_header(self._database, self._key)
        return RevisionToken(header.revision, header.incarnation)

    @trace_call
    async def draft(self, id: str, data: Any, *, parent_id: str | EllipsisType | None = ...) -> None:
        """Store a reply that is still streaming, replacing its previous draft. Appending `id` finishes it.

        Args:
            id: The id that the finished message will have.
            data: The partial reply, as a dict, a Pydantic model or a `Message`.
            parent_id: The message that the reply continues, or None for the root. By default, the message
                that ended the transcript when the draft was first stored.

        Raises:
            InvalidMessage: `id` is not a valid identifier, or `data` cannot be stored.
            InvalidArgument: `parent_id` is not a valid identifier.
            NotFound: The thread has no message `parent_id`.
            Conflict: A message with this id is stored or was erased.
        """
        parent = None if parent_id is ... else validate_parent_id(parent_id)
        id = validate_identifier(id, "The id of a draft", InvalidMessage)
        message = (
            Message(data.data, id, fields=data.fields) if isinstance(data, Message) else Message(data, id)
        )
        draft = validate_message(message, "The draft")
        await self._database.write(
            lambda transaction: edits.write_draft(transaction, self._key, id, draft, parent)
        )

    async def drafts(self) -> list[Message]:
        """Return the unfinished replies, oldest first, each with `unfinished` set to True."""
        return await edits.read_drafts(self._database, self._key)

    async def discard_draft(self, id: str) -> None:
        """Delete a draft, if it exists.

        Args:
            id: The id of the draft.

        Raises:
            InvalidArgument: `id` is not a valid identifier.
        """
        id = validate_identifier(id, "The id of a draft")
        await self._database.write(lambda transaction: edits.delete_draft(transaction, self._key, id))
