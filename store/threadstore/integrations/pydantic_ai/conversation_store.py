"""`ThreadConversations`: Pydantic AI's `ConversationStore`, backed by threads."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, override

from pydantic import ConfigDict, TypeAdapter
from pydantic_ai.conversation_store import (
    ConversationConflict,
    ConversationDetails,
    ConversationEntry,
    ConversationRecord,
    ConversationStore,
)
from pydantic_ai.messages import ModelMessagesTypeAdapter

from threadstore import Conflict, InvalidArgument, Message, NotFound, Store, Thread
from threadstore.concurrency import retry_on_conflict
from threadstore.integrations.pydantic_ai.paths import NAMESPACE, RECORD_KEY, load_path

_REVISION_KEY = (NAMESPACE, "revision")
"""Holds the record's revision, which is Pydantic AI's and is unrelated to the thread's."""
_DETAIL_FIELDS = ("title", "metadata")
"""Record fields with their own metadata keys, so that a save and an update never overwrite each other."""
_SCOPE_FIELD = "pydantic_ai_scope"
_RECORDS_ADAPTER = TypeAdapter(list[ConversationRecord], config=ConfigDict(ser_json_bytes="base64"))


class _RecordSummary(NamedTuple):
    conversation_id: str | None = None
    scope: str | None = None
    head_id: str | None = None
    address: tuple[str, str, str] | None = None


_NO_RECORD = _RecordSummary()
# read_history receives only an entry id, but its callers have just read the conversation's record.
_last_read_record: ContextVar[_RecordSummary] = ContextVar("threadstore_last_read_record", default=_NO_RECORD)


class ThreadConversations(ConversationStore):
    """Stores each conversation as a thread, and each entry as a message with the entry's id.

    The transcript is the current branch, and the conversation's other branches are the thread's.

    Args:
        store: An async store. Conversations belong to its owner.

    Raises:
        InvalidArgument: `store` is not a `threadstore.Store`.
    """

    def __init__(self, store: Store) -> None:
        if not isinstance(store, Store):
            raise InvalidArgument(f"store must be a threadstore.Store, not {type(store)}.")
        self._store = store

    @override
    async def read_record(self, conversation_id: str) -> ConversationRecord | None:
        """Return the record of the conversation `conversation_id`, or None if it does not exist."""
        thread = self._store.thread(conversation_id)
        values = await thread.metadata.items(NAMESPACE)
        if "record" not in values:
            _last_read_record.set(_RecordSummary(conversation_id))
            return None
        [record] = _RECORDS_ADAPTER.validate_python([values.pop("record") | values])
        _last_read_record.set(_RecordSummary(conversation_id, record.scope, record.head_id, thread._address))
        return record

    @override
    async def read_records(
        self, *, scope: str | None = None, limit: int | None = None
    ) -> Sequence[ConversationRecord]:
        """Return up to `limit` records in `scope`, most recently updated first. None means every scope."""
        candidates = [await self.read_record(thread.id) async for thread in self._iterate_threads(scope)]
        records = [record for record in candidates if record and scope in (None, record.scope)]
        return sorted(records, key=lambda record: record.updated_at, reverse=True)[:limit]

    @override
    async def read_entry(self, entry_id: str) -> ConversationEntry:
        """Find an entry in the conversation that this task read last, or else in any of the owner's threads.

        Args:
            entry_id: The entry's id.

        Returns:
            The entry, which can be on the current branch or on an inactive one.

        Raises:
            KeyError: The entry does not exist or was erased.
        """
        for entry in await self.read_history(entry_id, limit=1):
            if entry.id == entry_id:
                return entry
        raise KeyError(entry_id)

    @override
    async def read_history(self, head_id: str | None, *, limit: int | None = None) -> list[ConversationEntry]:
        """Return the last `limit` entries of the branch that ends at `head_id`, oldest first.

        Raises:
            KeyError: No conversation has the entry `head_id`.
        """
        if head_id is None or limit == 0:
            return []
        _, branch = await self._find_branch(head_id, _last_read_record.get().conversation_id, limit)
        model_messages = ModelMessagesTypeAdapter.validate_python([message.data for message in branch])
        parent_ids = [message.fields.get("parent") for message in branch[:1]]
        parent_ids += [message.id for message in branch]
        return [
            ConversationEntry(id=str(message.id), parent_id=parent_id, message=model_message)
            for message, parent_id, model_message in zip(branch, parent_ids, model_messages, strict=False)
        ]

    @override
    async def write_record(
        self,
        record: ConversationRecord,
        *,
        new_entries: Sequence[ConversationEntry] = (),
        expected_revision: str | None,
    ) -> None:
        """Write `record` and `new_entries` in one commit. `expected_revision=None` creates the conversation.

        Raises:
            ConversationConflict: The stored record is not at `expected_revision`, the parent entry does not
                exist, an entry repeats an erased message, or the thread has messages of another kind.
        """
        thread, is_new = self._store.thread(record.conversation_id), expected_revision is None
        metadata_arguments: dict[str, Any] = {
            "metadata": _serialize_record(record, include_details=is_new),
            "expected_metadata": {_REVISION_KEY: expected_revision},
        }
        new_messages = _serialize_entries(new_entries)
        parent_id = new_entries[0].parent_id if new_entries else record.head_id
        last_read = _last_read_record.get()
        is_rewrite = last_read.conversation_id == thread.id and parent_id != last_read.head_id

        async def write_branch() -> None:
            tail = await thread.load_snapshot(-1)
            last_message, revision = tail.messages[0] if tail.messages else None, tail.revision
            if is_new and last_message and "parent" not in last_message.fields:
                raise ConversationConflict(
                    thread.id,
                    message=f"Thread {thread.id!r} holds messages that are not a Pydantic AI conversation.",
                )
            try:
                is_append = (last_message and last_message.id) == parent_id
                if is_append and not (is_rewrite and new_messages):
                    await thread.append(*new_messages, expected_revision=revision, **metadata_arguments)
                    return
                source, path = await self._find_branch(parent_id, record.forked_from if is_new else thread.id)
                if is_new and source and await _try_fork(source, thread, path):
                    revision = 1
                await _write_path(
                    thread, path, new_messages, is_rewrite, expected_revision=revision, **metadata_arguments
                )
            except KeyError:
                raise ConversationConflict(thread.id) from None
            except Conflict:
                if await thread.metadata.get(*_REVISION_KEY) != expected_revision:
                    raise ConversationConflict(thread.id) from None
                # The record is unchanged, so retry: the other write, such as a pin, changed only the thread.
                raise

        try:
            await retry_on_conflict(write_branch, thread.revision, max_attempts=None)
        except Conflict as error:
            raise ConversationConflict(thread.id, message=str(error)) from error
        last_read = _last_read_record.get()
        if is_new or last_read.conversation_id != thread.id or last_read.scope != record.scope:
            await self._update_thread_info(thread)

    @override
    async def write_details(
        self,
        conversation_id: str,
        details: ConversationDetails,
        *,
        expected_revision: str,
        expected: ConversationDetails | None = None,
    ) -> ConversationRecord:
        """Set the title or metadata given in `details`, and return the updated record.

        Raises:
            ConversationConflict: The stored record is not at `expected_revision`, or differs from `expected`.
        """
        thread = self._store.thread(conversation_id)
        try:
            await thread.append(
                metadata=_serialize_details(details),
                expected_metadata={_REVISION_KEY: expected_revision, **_serialize_details(expected or {})},
            )
        except Conflict:
            raise ConversationConflict(conversation_id) from None
        if (record := await self._update_thread_info(thread)) is None:
            raise ConversationConflict(conversation_id)
        return record

    @override
    async def delete_record(self, conversation_id: str, *, expected_revision: str) -> None:
        """Delete the conversation's thread, with its branches and summaries.

        Raises:
            ConversationConflict: The stored record is not at `expected_revision`.
        """
        thread = self._store.thread(conversation_id)
        try:
            await thread.delete(expected_metadata={_REVISION_KEY: expected_revision})
        except Conflict:
            raise ConversationConflict(conversation_id) from None

    async def _update_thread_info(self, thread: Thread) -> ConversationRecord | None:
        """Copy the record's scope and title to the thread, for `store.threads`, and return the record."""
        record, info = await self.read_record(thread.id), await thread.info()
        if record and info and info.fields.get(_SCOPE_FIELD) != record.scope:
            await thread.update(fields={**info.fields, _SCOPE_FIELD: record.scope})
        if record and info and info.title != record.title:
            with suppress(InvalidArgument):  # A record's title can be invalid as a thread's title.
                await thread.update(title=record.title or "")
        return record

    async def _find_branch(
        self, entry_id: str | None, likely_thread_id: str | None, limit: int | None = None
    ) -> tuple[Thread | None, list[Message]]:
        """Return a thread that has `entry_id`, and the last `limit` messages of the branch that ends there.

        Raises:
            KeyError: None of the owner's threads has `entry_id`.
        """
        if entry_id is None:
            return None, []
        if likely_thread_id is not None:
            with suppress(NotFound):
                thread = self._store.thread(likely_thread_id)
                return thread, await load_path(thread, entry_id, limit)
        async for thread in self._iterate_threads(None):
            with suppress(NotFound):
                await thread.versions(entry_id)  # Raises NotFound without loading the transcript.
                return thread, await load_path(thread, entry_id, limit)
        raise KeyError(entry_id)

    async def _iterate_threads(self, scope: str | None) -> AsyncIterator[Thread]:
        fields = None if scope is None else {_SCOPE_FIELD: scope}
        cursor, seen_ids = None, set()
        while True:
            # A concurrent write moves a thread to the newest end, so oldest-first paging cannot miss it.
            page = await self._store.threads(limit=500, cursor=cursor, fields=fields, oldest_first=True)
            for info in page:
                if info.id not in seen_ids:
                    seen_ids.add(info.id)
                    yield self._store.thread(info.id)
            if (cursor := page.next) is None:
                return


def _serialize_record(record: ConversationRecord, *, include_details: bool) -> dict[tuple[str, str], Any]:
    """Return the metadata entries that store `record`."""
    [data] = _RECORDS_ADAPTER.dump_python([record], mode="json")
    details = {(NAMESPACE, name): data.pop(name) for name in _DETAIL_FIELDS}
    entries = {_REVISION_KEY: data.pop("revision"), RECORD_KEY: data}
    return entries | details if include_details else entries


def _serialize_details(details: ConversationDetails) -> dict[tuple[str, str], Any]:
    """Return the metadata entries that store `details`."""
    record = ConversationRecord(conversation_id="", head_id=None, **details)
    [data] = _RECORDS_ADAPTER.dump_python([record], mode="json")
    return {(NAMESPACE, name): data[name] for name in details}


def _serialize_entries(entries: Sequence[ConversationEntry]) -> list[Message]:
    serialized = ModelMessagesTypeAdapter.dump_python([entry.message for entry in entries], mode="json")
    return [
        Message(data, entry.id, fields={"parent": entry.parent_id})
        for entry, data in zip(entries, serialized, strict=True)
    ]


async def _try_fork(source: Thread, target: Thread, branch: list[Message]) -> bool:
    """Create `target` as a fork of `source` at the last possible message of `branch`. Return True if it did.

    Unlike a copy, a fork inherits the summaries, and erasing a message in `source` also erases it there.
    """
    if await target.info() is not None:
        return False
    for message in reversed(branch):
        with suppress(NotFound):
            await source.fork(target.id, at=message.id)
            return True
    return False


async def _write_path(
    thread: Thread, path: list[Message], new_messages: list[Message], is_rewrite: bool, **options: Any
) -> None:
    """Make the transcript `path` followed by `new_messages`, which with `is_rewrite` may be stored already.

    Raises:
        ConversationConflict: One of `new_messages` is a copy of an erased message.
    """
    has_copies = False
    if is_rewrite and new_messages:
        # Pydantic AI gives every entry of a rewritten history a new id, so these match by content.
        # The origins of `path` would tell the matcher that the caller has seen every erase.
        history = [Message(message.data, message.id) for message in path]
        history += [Message(message.data) for message in new_messages]
        matches = (await thread.match_messages(history))[len(path) :]
        if any(match.status == "erased" and match.is_exact for match in matches):
            raise ConversationConflict(
                thread.id,
                message=f"This copy of conversation {thread.id!r} has a message that was erased. "
                "Call load to get a current copy.",
            )
        has_copies = any(match.status == "current" and match.is_exact for match in matches)
    # An erase reaches equal content on a branch only if `save` displaced it.
    if not has_copies:
        with suppress(NotFound):  # The path is in another thread, or only in an earlier revision.
            await thread.create_branch(*new_messages, parent_id=path[-1].id if path else None, **options)
            return
    await thread.save([*path, *new_messages], **options)


def was_loaded(thread: Thread) -> bool:
    """Return True if the record that this task read last is of an existing conversation in `thread`."""
    last_read = _last_read_record.get()
    return last_read.head_id is not None and last_read.address == thread._address
