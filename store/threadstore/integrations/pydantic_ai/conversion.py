"""Convert a run's message history to the compactor's input, and a view back to Pydantic AI messages."""

from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

import msgspec
from pydantic_ai.messages import (
    CapabilityLoadDeltaPart,
    CapabilityPart,
    InstructionBaselinePart,
    InstructionDeltaPart,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelRequestPart,
    SystemPromptPart,
    ToolAvailabilityDeltaPart,
)

from threadstore import Message, Thread, View, role_of
from threadstore.invalidation import ContentCache, acquire_token
from threadstore.messages.serialization import Json

_PERSISTENT_PART_TYPES = (
    InstructionBaselinePart,
    InstructionDeltaPart,
    ToolAvailabilityDeltaPart,
    CapabilityLoadDeltaPart,
    CapabilityPart,
)
_UNSENT_FIELDS = ("instructions", "usage")
"""Messages record these fields, but a request includes the instructions only once, and never the usage."""
_CACHE_CAPACITY_BYTES = 16 * 2**20
_FINGERPRINT_ENCODER = msgspec.json.Encoder()


class _SerializedHistory(NamedTuple):
    fingerprints: list[bytes]
    messages: list[Json]

    def estimate_size_bytes(self) -> int:
        return sum(map(len, self.fingerprints)) + 200 * len(self.fingerprints) + 1000


class HistorySerializer:
    """Serializes histories to JSON, reusing the result for messages unchanged since the previous call.

    Computing a message's fingerprint is several times faster than serializing it with Pydantic.
    """

    def __init__(self) -> None:
        self._cache: ContentCache[tuple[str, str], _SerializedHistory] = ContentCache(
            _CACHE_CAPACITY_BYTES, _SerializedHistory.estimate_size_bytes
        )

    def serialize_history(self, history: list[ModelMessage], thread: Thread) -> list[Json]:
        """Return the JSON of each message in `history`. `thread` identifies the cache entry."""
        cache_key = thread.owner, thread.id
        fingerprints = list(map(_compute_fingerprint, history))
        cached = self._cache.get(cache_key) or _SerializedHistory([], [])
        serialized = (cached.messages + [{}] * len(history))[: len(history)]
        pairs = zip_longest(fingerprints, cached.fingerprints[: len(history)])
        changed_indexes = [index for index, (new, old) in enumerate(pairs) if new != old or not new]
        # A tool's metadata can be any object.
        changed_data = ModelMessagesTypeAdapter.dump_python(
            [history[index] for index in changed_indexes], mode="json", fallback=repr
        )
        for index, data in zip(changed_indexes, changed_data, strict=True):
            serialized[index] = {
                key: value for key, value in data.items() if value is not None and key not in _UNSENT_FIELDS
            }
        # A message without a fingerprint is never reused, and the cache would not count its size.
        cacheable = list(serialized)
        for index in changed_indexes:
            if not fingerprints[index]:
                cacheable[index] = {}
        self._cache.put(
            cache_key, _SerializedHistory(fingerprints, cacheable), acquire_token(thread._address)
        )
        return serialized


def _compute_fingerprint(message: ModelMessage) -> bytes:
    """Encode every field of `message` recursively. Return empty bytes if a value cannot be encoded."""
    try:
        return _FINGERPRINT_ENCODER.encode(message)
    except TypeError, ValueError, RecursionError, msgspec.EncodeError:
        return b""


def split_system_prompts(messages: list[ModelMessage]) -> list[ModelMessage]:
    """Move the first request's system prompts to a separate request.

    They can then change between runs without invalidating a summary that covers the first user message.
    """
    if messages and isinstance(first := messages[0], ModelRequest):
        system_part_count = next(
            (index for index, part in enumerate(first.parts) if not isinstance(part, SystemPromptPart)), 0
        )
        if system_part_count:
            return [
                ModelRequest(first.parts[:system_part_count]),
                replace(first, parts=first.parts[system_part_count:]),
                *messages[1:],
            ]
    return messages


def mark_pinned_messages(serialized: list[Json], pinned_messages: list[Message]) -> list[Json | Message]:
    """Return `serialized` with a pinned `Message` in place of each item that contains a pinned message.

    Messages are matched by their parts, because a run's messages have no ids and it merges adjacent requests.
    """
    messages: list[Json | Message] = list(serialized)
    for pinned in (message.data for message in pinned_messages):
        if pinned.get("kind") not in ("request", "response"):
            continue
        parts = [part for part in pinned["parts"] if part["part_kind"] != "system-prompt"]
        for index, data in enumerate(serialized if parts else ()):
            # A request's parts have their own timestamps, which the comparison of the parts covers.
            timestamp_matches = data["kind"] == "request" or data["timestamp"] == pinned.get("timestamp")
            if (
                timestamp_matches
                and parts[-1] in data["parts"]
                and all(part in data["parts"] for part in parts)
            ):
                messages[index] = Message(data, pinned=True)
    return messages


class PersistentPart(NamedTuple):
    """A part that defines the current instructions or tools, and must be sent even if its message is not."""

    message_index: int
    part: ModelRequestPart


def find_persistent_parts(history: list[ModelMessage]) -> list[PersistentPart]:
    """Return the persistent parts in `history` that no later part supersedes, in order."""
    parts_by_key: dict[tuple[object, ...], PersistentPart] = {}
    for index, message in enumerate(history):
        for part in message.parts:
            if not isinstance(part, _PERSISTENT_PART_TYPES):
                continue
            key: tuple[object, ...] = ("tools", id(part))
            if isinstance(part, InstructionBaselinePart):
                parts_by_key = {key: value for key, value in parts_by_key.items() if key[0] != "instructions"}
                key = ("instructions",)
            elif isinstance(part, InstructionDeltaPart):
                key = ("instructions", part.id)
            elif isinstance(part, CapabilityPart):
                if part.compaction_survival is None:
                    continue
                field_names = part.compaction_survival.keep_latest_by
                key = ("capability", part.kind, *(getattr(part, name, id(part)) for name in field_names))
            parts_by_key.pop(key, None)
            parts_by_key[key] = PersistentPart(index, part)
    return list(parts_by_key.values())


def build_request_messages(
    view: View, history: list[ModelMessage], serialized: list[Json], persistent_parts: list[PersistentPart]
) -> list[ModelMessage]:
    """Convert `view` to Pydantic AI messages, and add the persistent parts whose messages it omits.

    The objects in `history` can hold values that JSON cannot, so they are used where the view has not
    changed their JSON, which is `serialized`.
    """
    history_indexes = dict(enumerate(view.indexes))
    messages = [
        history[index]
        if (index := history_indexes.get(view_index)) is not None and serialized[index : index + 1] == [data]
        else ModelMessagesTypeAdapter.validate_python([data])[0]
        for view_index, data in enumerate(view.messages)
    ]
    included_indexes = set(history_indexes.values())
    if omitted_parts := [part for index, part in persistent_parts if index not in included_indexes]:
        # Before the first user message, an update would precede the instructions that it replaces.
        user_message_ends = (end for end, data in enumerate(view.messages, 1) if role_of(data) == "user")
        messages.insert(next(user_message_ends, len(messages)), ModelRequest(omitted_parts))
    return messages
