"""The record that `ThreadMiddleware` keeps in an agent's state, and its protection from other owners."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import msgspec
from langchain_core.messages import BaseMessage, RemoveMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from xxhash import xxh3_128_hexdigest

from threadstore import InvalidArgument, Thread

STATE_KEY = "threadstore"

type MessageId = str | None


class SyncState(msgspec.Struct, omit_defaults=True):
    """How an agent's state relates to its thread.

    It is stored as JSON in the agent's state, so time travel restores it along with the messages. Users'
    checkpointers hold that JSON, so the encoded field names must not change.
    """

    owner: str
    initial_start_id: MessageId = msgspec.field(default=None, name="origin")
    """The value of `start_id` before any trimming: the first message that the state contributed."""
    start_id: MessageId = msgspec.field(default=None, name="start")
    """The thread supplies the messages that precede this one."""
    trimmed_ids: list[MessageId] = msgspec.field(default_factory=list, name="released")
    """Messages trimmed while `matches_transcript` was False. They follow those before `start_id`."""
    anchor_ids: list[MessageId] = msgspec.field(default_factory=list, name="front")
    """The oldest messages that the last trim retained. If all are missing, other code cleared the state."""
    trim_boundary_id: MessageId = msgspec.field(default=None, name="cut")
    """The view no longer includes the messages that precede this one, so the next trim removes them."""
    duplicate_ids: list[MessageId] = msgspec.field(default_factory=list, name="copies")
    """The messages in the state that duplicate the prefix, or that the thread no longer has."""
    pending_reply_ids: list[MessageId] = msgspec.field(default_factory=list, name="reply")
    """The last message that was answered, followed by the reply, until the next hook checks the state."""
    revision: int | None = None
    """The thread's revision at the last synchronization."""
    recorded_count: int = msgspec.field(default=0, name="count")
    """The number of own messages at the last synchronization."""
    digest: str | None = None
    """The digest of those `recorded_count` messages."""
    matches_transcript: bool = msgspec.field(default=True, name="whole")
    """Whether the conversation equaled the transcript at `revision`."""
    last_id: MessageId = msgspec.field(default=None, name="last")
    """The last own message at the last synchronization."""
    branch_ids: dict[str, str] = msgspec.field(default_factory=dict, name="renamed")
    """The thread's id for each message that was edited into a new branch, by its id in the state."""
    sub_agent_metadata: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict, name="metadata")
    """The checkpoints of a sub-agent, which has no thread."""
    step: int | None = None
    """The LangGraph step of the last hook that accepted the state's messages as those of `owner`."""

    def encode_json(self) -> str:
        # Checkpointers store a string inside the checkpoint, but an object in a separate row.
        return msgspec.json.encode(self).decode()

    def apply_branch_ids(self, messages: Sequence[BaseMessage]) -> list[BaseMessage]:
        """Return `messages` under the ids that they have in the thread."""
        if not self.branch_ids:
            return list(messages)
        return [
            message.model_copy(update={"id": branch_id})
            if (branch_id := self.branch_ids.get(str(message.id)))
            else message
            for message in messages
        ]

    def select_own_messages(self, messages: Sequence[BaseMessage]) -> list[BaseMessage]:
        duplicate_ids = set(self.duplicate_ids)
        return [message for message in self.apply_branch_ids(messages) if message.id not in duplicate_ids]

    def is_extended_by(self, own_messages: list[BaseMessage]) -> bool:
        """Return True if the messages of the last synchronization are known to be unchanged."""
        if self.digest is None:
            return self.revision is None
        return self.digest == compute_digest(own_messages[: self.recorded_count])

    def has_recorded(self, messages: Sequence[BaseMessage], *, max_new_count: int = 0) -> bool:
        """Return True if `messages` are the recorded ones, followed by at most `max_new_count` others."""
        own_messages = self.select_own_messages(messages)
        return len(own_messages) <= self.recorded_count + max_new_count and self.is_extended_by(own_messages)

    def build_removals(self, message_ids: list[MessageId]) -> list[RemoveMessage]:
        """Return the updates that remove the messages with the thread's ids `message_ids` from the state."""
        state_ids: dict[MessageId, str] = {new_id: old_id for old_id, new_id in self.branch_ids.items()}
        return [RemoveMessage(state_ids.get(message_id, str(message_id))) for message_id in message_ids]


def decode_sync_state(state: Mapping[str, Any], default_owner: str) -> SyncState:
    saved_json = state.get(STATE_KEY)
    return msgspec.json.decode(saved_json, type=SyncState) if saved_json else SyncState(default_owner)


def require_owner(thread: Thread, sync: SyncState) -> None:
    if sync.owner != thread.owner:
        raise InvalidArgument(
            f"The checkpointer holds another owner's conversation under the thread_id {thread.id!r}. "
            "Checkpointers are not scoped by owner, so include the owner in the thread_id."
        )


def build_rollback(
    sync: SyncState, messages: Sequence[BaseMessage], foreign_ids: Container[MessageId], *, clear: bool
) -> dict[str, Any] | None:
    """Return the update that removes the unrecorded messages in `foreign_ids`, or None if there are none.

    With `clear`, or if a recorded message has changed, all of `foreign_ids` go. The thread supplies its own.
    """
    own_messages = sync.select_own_messages(messages)
    if sync.is_extended_by(own_messages):
        unrecorded_ids = [message.id for message in own_messages[sync.recorded_count :]]
        if not (removed_ids := [message_id for message_id in unrecorded_ids if message_id in foreign_ids]):
            return None
        if not clear:
            return {"messages": sync.build_removals(removed_ids)}
    kept_messages = [message for message in messages if message.id not in foreign_ids]
    return {
        "messages": [RemoveMessage(REMOVE_ALL_MESSAGES), *kept_messages],
        STATE_KEY: SyncState(sync.owner, step=sync.step).encode_json(),
    }


def compute_digest(messages: list[BaseMessage]) -> str | None:
    """Hash the fields of `messages`, which is much faster than serializing them.

    Return None if a field cannot be encoded. The messages are then compared with the thread.
    """
    fields = [(vars(message), message.model_extra) for message in messages]
    try:
        return xxh3_128_hexdigest(msgspec.json.encode(fields, enc_hook=repr))
    except TypeError, ValueError:
        return None
