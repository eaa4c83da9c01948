"""Synchronize a LangGraph agent's state with its thread.

The agent's *conversation* is a prefix that the thread supplies, followed by the state's *own messages*: those
that do not duplicate the prefix. Time travel, a regenerate and an edit switch the thread to the state's
branch. The conversation equals the transcript unless a concurrent run or other middleware makes it a subset.

Messages that have been compacted out of the view are *trimmed* from the state, and become part of the prefix.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.constants import CONFIG_KEY_CHECKPOINTER

from threadstore import Conflict, Message, NotFound, Thread, View
from threadstore.integrations.errors import build_deleted_thread_error
from threadstore.integrations.langchain import recording
from threadstore.integrations.langchain.conversion import serialize_messages
from threadstore.integrations.langchain.loaded_checkpoint import LoadedCheckpoint
from threadstore.integrations.langchain.resent_history import resolve_history
from threadstore.integrations.langchain.sync_record import (
    STATE_KEY,
    MessageId,
    SyncState,
    compute_digest,
)

_ANCHOR_COUNT = 4


class StateSynchronizer:
    """Synchronizes `state`, whose record is `sync`, with `thread` during one middleware hook.

    It never modifies `state`. The hook applies the result of `build_state_update`.
    """

    def __init__(
        self,
        thread: Thread,
        state: Mapping[str, Any],
        sync: SyncState,
        config: RunnableConfig,
        *,
        is_blocking: bool,
    ) -> None:
        self.thread = thread
        self._saved_json = state.get(STATE_KEY)
        self._sync = sync
        self._loaded_checkpoint = LoadedCheckpoint(config, is_blocking=is_blocking)
        self._is_time_travel = self._loaded_checkpoint.is_time_travel
        self._has_checkpointer = config["configurable"].get(CONFIG_KEY_CHECKPOINTER) is not None
        self._state_messages: list[BaseMessage] = state["messages"]
        self._own_messages = sync.select_own_messages(self._state_messages)
        self._removals: Sequence[BaseMessage] = []

    @property
    def matching_revision(self) -> int | None:
        """The revision at which the transcript equals the conversation, or None."""
        return self._sync.revision if self._sync.matches_transcript else None

    def build_state_update(self) -> dict[str, Any]:
        """Return the LangGraph state update that saves the `SyncState` and removes the trimmed messages."""
        sync_json = self._sync.encode_json()
        update: dict[str, Any] = {} if sync_json == self._saved_json else {STATE_KEY: sync_json}
        if self._removals:
            update["messages"] = self._removals
        return update

    async def record_state(self) -> None:
        """Store the state's new and changed messages. If the state was only appended to, nothing is read."""
        new_messages = self._own_messages[self._sync.recorded_count :]
        if (
            not self._is_append_only()
            or self._is_possible_resend(new_messages)
            or (self._is_time_travel and self._sync.revision is None)
            or not await self._try_append(new_messages)
        ):
            await self._reconcile_with_thread()
        self._sync.pending_reply_ids = []

    async def record_and_trim_state(self) -> None:
        """Call `record_state`, then trim the state if it ends with a new user message."""
        # Nothing is trimmed within a run, so without a checkpointer the caller gets back all of its input.
        starts_later_turn = (
            self._sync.revision is not None and self._own_messages and self._own_messages[-1].type == "human"
        )
        await self.record_state()
        if starts_later_turn:
            self._trim_state()

    async def synchronize_with_thread(self) -> None:
        """Call `record_state`, and detect other writers even if the state is unchanged, as in time travel."""
        await self.record_state()
        if await self.thread.revision() != self._sync.revision:
            await self._reconcile_with_thread()

    async def record_reply(self, reply: list[BaseMessage]) -> None:
        """Store the model's `reply`, which LangGraph has not yet added to the state."""
        self._own_messages = [*self._own_messages, *reply]
        if not await self._try_append(reply):
            await self._reconcile_with_thread()
        self._sync.pending_reply_ids = _get_ids([*self._state_messages[-1:], *reply])

    async def build_conversation(self, request_messages: Sequence[BaseMessage]) -> tuple[list[Message], int]:
        """Return the conversation with `request_messages` in place of the state's messages.

        The second result is the number of leading own messages that can be trimmed, because the thread can
        supply them exactly as they appear in that conversation.
        """
        transcript = await self._select_own_path(await self.thread.load())
        stored_by_id = {message.id: message for message in transcript}
        own_messages = serialize_messages(self._own_messages)
        own_data_by_id = {message.id: message.data for message in own_messages}
        if request_messages == self._state_messages:
            requested = own_messages
        else:
            requested = serialize_messages(self._sync.select_own_messages(request_messages))
        conversation = transcript[: self._find_start_index(transcript)] + [
            stored_by_id[message_id] for message_id in self._sync.trimmed_ids if message_id in stored_by_id
        ]
        trimmable_count = 0
        for index, message in enumerate(requested):
            stored = stored_by_id.get(message.id)
            is_trimmable = index < len(own_messages) and message == own_messages[index]
            if stored is None:
                # A message that is in the state but not in the transcript was erased.
                if message.id not in own_data_by_id:
                    conversation.append(message)
            elif message.data == own_data_by_id.get(message.id):
                # Apply any edit or redaction that was made in the thread.
                conversation.append(stored)
            else:
                conversation.append(Message(message.data, pinned=stored.pinned))
                is_trimmable = is_trimmable and message.data == stored.data
            if is_trimmable and trimmable_count == index:
                trimmable_count += 1
        return conversation, trimmable_count

    def update_trim_boundary(self, view: View, max_count: int | None = None) -> None:
        """Mark up to `max_count` messages for trimming: complete turns that `view` no longer includes."""
        if not (view.from_checkpoint or view.compaction):
            return
        own_count = len(self._own_messages)
        newest_first = view.visibility(max(view.transcript_messages - own_count, 0))[::-1]
        visible_count = next(
            (index for index, status in enumerate(newest_first) if status in ("summarized", "left out")),
            own_count,
        )
        candidates = self._own_messages[: own_count - visible_count + 1]
        if max_count is not None:
            candidates = candidates[: max_count + 1]
        self._sync.trim_boundary_id = next(
            (message.id for message in reversed(candidates[1:]) if message.type == "human"), None
        )

    def _trim_state(self) -> None:
        """Schedule the removal of the duplicates and of the messages before the trim boundary."""
        sync = self._sync
        duplicate_ids, own_ids = set(sync.duplicate_ids), _get_ids(self._own_messages)
        state_ids = _get_ids(sync.apply_branch_ids(self._state_messages))
        ids_to_remove = [message_id for message_id in state_ids if message_id in duplicate_ids]
        sync.duplicate_ids = []
        if sync.trim_boundary_id in own_ids and (trim_count := own_ids.index(sync.trim_boundary_id)):
            ids_to_remove += own_ids[:trim_count]
            if sync.matches_transcript:
                sync.start_id, sync.trimmed_ids = sync.trim_boundary_id, []
            else:
                sync.trimmed_ids += own_ids[:trim_count]
            self._own_messages = self._own_messages[trim_count:]
            sync.anchor_ids = own_ids[trim_count : trim_count + _ANCHOR_COUNT]
            sync.trim_boundary_id = None
            self._mark_synchronized(sync.revision)
        self._removals = sync.build_removals(ids_to_remove)
        for removal in self._removals:
            sync.branch_ids.pop(str(removal.id), None)

    def _exclude_messages(self, message_ids: Iterable[MessageId]) -> None:
        """Treat `message_ids` as duplicates, which the next trim removes from the state."""
        if excluded_ids := dict.fromkeys(message_ids):
            self._sync.duplicate_ids += excluded_ids
            self._own_messages = [message for message in self._own_messages if message.id not in excluded_ids]

    def _mark_synchronized(self, revision: int | None) -> None:
        """Record that the thread contains all own messages at `revision`."""
        sync = self._sync
        sync.revision = revision
        sync.recorded_count = len(self._own_messages)
        sync.digest = compute_digest(self._own_messages)
        if self._own_messages:
            sync.last_id = self._own_messages[-1].id
            sync.start_id = sync.start_id or self._own_messages[0].id
            sync.initial_start_id = sync.initial_start_id or sync.start_id

    def _is_append_only(self) -> bool:
        return self._sync.is_extended_by(self._own_messages)

    async def _try_append(self, messages: list[BaseMessage]) -> bool:
        """Append `messages` at the synchronized revision. Return False on a conflict or a duplicate."""
        if not messages:
            return self._sync.revision is not None
        with suppress(Conflict):
            serialized = serialize_messages(messages)
            result = await self.thread.append(*serialized, expected_revision=self._sync.revision)
            if result.inserted == len(messages):
                self._mark_synchronized(result.revision)
                return True
        return False

    async def _reconcile_with_thread(self) -> None:
        """Compare the state with the thread and store the differences. Only a discarded reply is removed."""
        sync, thread = self._sync, self.thread
        state_ids = set(_get_ids(self._state_messages))
        await self._remove_discarded_reply(state_ids)
        if sync.anchor_ids and set(_get_ids(self._own_messages)).isdisjoint(sync.anchor_ids):
            # The code that cleared or trimmed the state would have removed the older messages too.
            sync.start_id, sync.trimmed_ids, sync.anchor_ids = sync.initial_start_id, [], []
        last_own_ids = _get_ids(self._own_messages[-1:])
        is_resent = await self._store_differences()
        if is_resent and set(last_own_ids) <= set(sync.duplicate_ids):
            # The history ends with a copy. The thread supplies only a prefix, so it must supply everything.
            self._exclude_messages(_get_ids(self._own_messages))

        snapshot = await thread.load_snapshot(-len(self._own_messages) or -1)
        stored_ids = _get_ids(snapshot.messages)
        is_transcript_suffix = stored_ids and stored_ids == _get_ids(self._own_messages)
        if not (is_transcript_suffix and sync.start_id in (None, stored_ids[0])):
            snapshot = await thread.load_snapshot()
        if is_resent:
            # The checkpointer may hold messages of the branch that the client left.
            active_ids = set(_get_ids(snapshot.messages))
            self._exclude_messages([each.id for each in self._own_messages if each.id not in active_ids])
        path = await self._select_own_path(snapshot.messages)
        self._locate_in_transcript(path)
        sync.matches_transcript &= path is snapshot.messages
        self._mark_synchronized(snapshot.revision)

    async def _store_differences(self, edited_id: MessageId = None) -> bool:
        """Store the new and changed own messages. Return True if they continue a re-sent history.

        `edited_id` is set once an edited message has been given a new id, and is its original id.
        """
        sync, thread = self._sync, self.thread
        original_messages, duplicate_count = self._own_messages, len(sync.duplicate_ids)
        is_append_only = self._is_append_only()
        recorded_count = sync.recorded_count if is_append_only else self._count_recorded_messages()
        messages, leaf_id = serialize_messages(original_messages), None
        if self._is_possible_resend(original_messages[recorded_count:]):
            loaded = await thread.load()
            copy_ids, leaf_id = await resolve_history(
                thread, loaded, messages[recorded_count:], has_checkpoint=sync.revision is not None
            )
            self._exclude_messages(copy_ids)
            own_ids = set(_get_ids(self._own_messages))
            messages = [message for message in messages if message.id in own_ids]
            last_messages = await thread.slice(-1)
        else:
            last_messages = loaded = await thread.slice(-len(messages) or -1)
        is_resent, last_id = leaf_id is not None, last_messages[-1].id if last_messages else None

        matches = await recording.match_by_id(thread, messages, loaded)
        unchanged_count = recorded_count if is_append_only else 0
        unknown_ids = [each.id for each in matches[:recorded_count] if each.status == "new" and not edited_id]
        if unknown_ids and len(unknown_ids) == recorded_count:
            # The thread was deleted. Its last run's replies and tool results belong to it too.
            unchanged_count = self._find_next_input(recorded_count)
        changes = recording.classify_messages(messages, matches, recorded_count, unchanged_count)
        if sync.start_id in unknown_ids:  # The thread was deleted, and has been created again.
            changes.discard_new_messages(unknown_ids)
        leaf_id = leaf_id or await recording.find_leaf_id(thread, changes, last_id)
        if leaf_id is None and (edited_id or self._is_time_travel):
            leaf_id, is_branch = await recording.read_parent_id(thread, edited_id or sync.start_id), True
        else:
            is_branch = leaf_id is not None and bool(
                is_resent or edited_id or changes.inactive_ids or self._may_leave_transcript()
            )
        if not is_branch and leaf_id not in (None, last_id):
            is_branch = await self._loaded_checkpoint.is_fork()
        is_branch &= leaf_id != last_id

        edits_inactive = any(message.id in changes.inactive_ids for message in changes.edits)
        if changes.edits and not edited_id and (is_branch or edits_inactive):
            new_ids = await recording.derive_branch_ids(thread, messages, changes, leaf_id)
            self._own_messages = original_messages
            del sync.duplicate_ids[duplicate_count:]
            self._rename_messages(new_ids)
            return await self._store_differences(changes.edits[0].id)
        if is_branch:
            await thread.create_branch(*changes.new_messages, parent_id=leaf_id)
        elif changes.new_messages:
            await thread.append(*changes.new_messages)
        await recording.apply_edits(thread, changes.edits)
        self._exclude_messages(changes.missing_ids)
        if is_resent:
            sync.start_id, sync.trimmed_ids = None, []
        return is_resent

    def _may_leave_transcript(self) -> bool:
        """Return True if the run chose to continue from an earlier message. A concurrent run did not."""
        sync = self._sync
        is_truncated = sync.last_id not in (None, *sync.pending_reply_ids[1:], *_get_ids(self._own_messages))
        # With a checkpointer, a concurrent run can load this run's input and store it first.
        is_client_input = sync.revision is None and not self._has_checkpointer
        return self._is_time_travel or is_client_input or is_truncated

    def _count_recorded_messages(self) -> int:
        """Return the number of own messages that precede the new ones, in a state that has changed."""
        sync, own_ids = self._sync, _get_ids(self._own_messages)
        if sync.last_id in own_ids:
            return own_ids.index(sync.last_id) + 1
        if sync.start_id not in own_ids:
            return 0
        earlier_messages = enumerate(self._own_messages[: sync.recorded_count], 1)
        return max((count for count, message in earlier_messages if message.type == "ai"), default=1)

    def _find_next_input(self, start: int) -> int:
        """Return the index of the first user or system message from `start`, after the thread's deletion."""
        for index, message in enumerate(self._own_messages[start:], start):
            if message.type in ("human", "system"):
                return index
        raise build_deleted_thread_error(self.thread)

    def _rename_messages(self, new_ids: dict[MessageId, str]) -> None:
        sync = self._sync
        self._own_messages = [
            message.model_copy(update={"id": new_ids[message.id]}) if message.id in new_ids else message
            for message in self._own_messages
        ]
        for old_id, removal in zip(new_ids, sync.build_removals(list(new_ids)), strict=True):
            sync.branch_ids[str(removal.id)] = new_ids[old_id]

    async def _select_own_path(self, transcript: list[Message]) -> list[Message]:
        """Return `transcript`, or the path to the last own message if another writer has left its branch."""
        if self._own_messages and (leaf_id := self._own_messages[-1].id) not in _get_ids(transcript):
            with suppress(NotFound):
                return await self.thread.load(leaf_id=leaf_id)
        return transcript

    async def _remove_discarded_reply(self, state_ids: set[MessageId]) -> None:
        """Remove the last reply from the thread if other middleware discarded it.

        A reply is stored before its tools run, and therefore before it is known to be in the state.
        """
        if not self._sync.pending_reply_ids:
            return
        answered_id, *reply_ids = self._sync.pending_reply_ids
        for reply_id in reply_ids:
            if answered_id in state_ids and reply_id not in state_ids:
                with suppress(NotFound):
                    await self.thread.remove(str(reply_id))

    def _locate_in_transcript(self, transcript: list[Message]) -> None:
        """Update `start_id`, `duplicate_ids` and `matches_transcript` from `transcript`."""
        sync, start_index, transcript_ids = (
            self._sync,
            self._find_start_index(transcript),
            _get_ids(transcript),
        )
        sync.start_id = transcript_ids[start_index] if start_index < len(transcript_ids) else None
        prefix_ids = {*transcript_ids[:start_index], *sync.trimmed_ids}
        self._exclude_messages([message.id for message in self._own_messages if message.id in prefix_ids])
        suffix_ids = set(transcript_ids[start_index:])
        branch_ids = sync.trimmed_ids + _get_ids(self._own_messages)
        sync.matches_transcript = transcript_ids[start_index:] == [
            message_id for message_id in branch_ids if message_id in suffix_ids
        ]

    def _find_start_index(self, transcript: list[Message]) -> int:
        """Return the number of leading messages of `transcript` that the thread supplies."""
        sync, own_ids = self._sync, _get_ids(self._own_messages)
        index_by_id = {message.id: index for index, message in enumerate(transcript)}

        def find_first_index(message_ids: Iterable[MessageId]) -> int:
            indexes = (index_by_id[message_id] for message_id in message_ids if message_id in index_by_id)
            return next(indexes, len(index_by_id))

        if sync.start_id is not None:
            # The message start_id may have been erased, so fall back to its successors.
            return find_first_index((sync.start_id, *sync.trimmed_ids, *own_ids))
        # A new state owns the contiguous range of its messages that ends with its last stored one.
        start_index, own_id_set = find_first_index(reversed(own_ids)), set(own_ids)
        while start_index and transcript[start_index - 1].id in own_id_set:
            start_index -= 1
        return start_index

    def _is_possible_resend(self, messages: list[BaseMessage]) -> bool:
        """Return True if `messages` could be a re-sent history: a reply precedes the last message."""
        types = [message.type for message in messages if message.type != "system"]
        return "ai" in types[:-1] and (self._sync.revision is None or types[0] == "human")


def _get_ids(messages: Sequence[BaseMessage | Message]) -> list[MessageId]:
    return [message.id for message in messages]
