"""The request and response models that several route modules share.

Request models are msgspec structs and response models are dataclasses. Their class names and docstrings
appear in the OpenAPI document.
"""

import asyncio
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Self

import msgspec
from msgspec import UNSET, UnsetType

from threadstore import Message, ThreadInfo, WriteResult, estimate_tokens, passages, role_of
from threadstore.messages.serialization import Json, compute_version, encode_json
from threadstore.server.errors import PROBLEM_MEDIA_TYPE

RevisionNumber = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]

_MAX_BLOCKING_SECONDS = 0.003
_EMPTY_FIELDS_VERSION = compute_version({}, "fields")


class RequestBody(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Envelope(RequestBody):
    """A message to store. A message from a response can be sent back unchanged."""

    data: Json
    id: str | None = None
    pinned: bool | UnsetType = UNSET
    fields: Json | UnsetType = UNSET
    version: str | None = None
    created_at: str | None = None
    fields_version: str | None = None

    def to_message(self) -> Message | Json:
        if self.pinned is UNSET and self.fields is UNSET and self.id in (None, self.data.get("id")):
            return self.data  # Saving a plain dict preserves the stored pin and fields.
        message = Message(self.data, self.id, self.pinned is True, self.fields or {})
        if self.fields_version and self.fields_version == compute_version(message.fields, "fields"):
            # Unchanged fields must not undo a later `update_fields`, which no revision reveals.
            message.loaded_fields = encode_json(message.fields)
        return message


@dataclass
class StoredMessage:
    id: str | None
    data: Json
    pinned: bool
    fields: Json
    version: str | None
    created_at: datetime | None
    fields_version: str

    @classmethod
    def from_message(cls, message: Message) -> Self:
        return cls(
            message.id,
            message.data,
            message.pinned,
            message.fields,
            message.version,
            message.created_at,
            compute_version(message.fields, "fields") if message.fields else _EMPTY_FIELDS_VERSION,
        )


def get_read_revision(message: Message) -> int:
    """Return the thread revision at which `message` was read. A second query could return a later one."""
    assert message.origin is not None
    return message.origin.revision


def to_stored_messages(messages: list[Message]) -> list[StoredMessage]:
    return list(map(StoredMessage.from_message, messages))


@dataclass
class MessageList:
    messages: list[StoredMessage]


@dataclass
class Reading:
    """The role, estimated token count and plain text of a message in any format."""

    role: str
    tokens: int
    passages: list[dict[str, str]]

    @classmethod
    def from_data(cls, data: Json) -> Self:
        return cls(role_of(data), estimate_tokens(data), [passage._asdict() for passage in passages(data)])


async def build_readings(messages: list[Json]) -> list[Reading]:
    """Return a `Reading` for each message. Token estimation is slow, so this yields to the event loop."""
    readings, last_yield_time = [], time.monotonic()
    for data in messages:
        if time.monotonic() - last_yield_time > _MAX_BLOCKING_SECONDS:
            await asyncio.sleep(0)
            last_yield_time = time.monotonic()
        readings.append(Reading.from_data(data))
    return readings


@dataclass
class ReadableList:
    messages: list[StoredMessage]
    readings: list[Reading]


async def build_readable_list(messages: list[Message]) -> ReadableList:
    return ReadableList(
        to_stored_messages(messages), await build_readings([message.data for message in messages])
    )


@dataclass
class RevisionedResponse:
    revision: int


ResultWithETag = RevisionedResponse | ThreadInfo | WriteResult
"""The handler results whose `revision` is sent as the response's ETag."""


class Problem(msgspec.Struct):
    type: str
    title: str
    status: int
    detail: str
    code: str | UnsetType = UNSET


def build_json_schema(model: type) -> Any:
    """Return the JSON Schema of `model`, with references inlined.

    A router cannot add entries to the OpenAPI components of the application that includes it.
    """
    [schema], components = msgspec.json.schema_components([model], ref_template="{name}")

    def inline_references(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(inline_references, value))
        if not isinstance(value, dict):
            return value
        resolved = components.get(value.get("$ref", ""), value)
        return {key: inline_references(item) for key, item in resolved.items()}

    return inline_references(schema)


PROBLEM_RESPONSES: dict[int | str, Json] = {
    "default": {
        "description": "An error, as problem details (RFC 9457)",
        "content": {PROBLEM_MEDIA_TYPE: {"schema": build_json_schema(Problem)}},
    }
}
