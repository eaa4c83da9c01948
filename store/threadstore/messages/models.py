"""The `Message` envelope, and validation of the messages that callers pass to a write."""

import copy
import io
import os
import pickle
import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from threadstore.concurrency import BATCH_SIZE
from threadstore.errors import InvalidMessage
from threadstore.messages.serialization import (
    Json,
    compute_flat_version,
    compute_version,
    decode_json,
    encode_json,
)
from threadstore.timestamps import to_datetime
from threadstore.validation import validate_identifier


class Origin(NamedTuple):
    """The read that returned a message. `save` uses it to detect writes that its caller has not seen."""

    address: tuple[str, str, str]
    incarnation: int
    revision: int
    whole: bool


# Not tracked by the garbage collector, because loading a long thread would trigger full collections.
class Message(msgspec.Struct, eq=False, gc=False):
    """The envelope around one message of a transcript."""

    data: dict[str, Any]
    """Your JSON object, unmodified."""
    id: str | None = None
    """Unique in its thread. Without one, the payload's own `"id"` is used, or one is generated."""
    pinned: bool = False
    """A pinned message is in every view, verbatim."""
    fields: dict[str, Any] = {}
    """Your own JSON about the message, such as model, usage or feedback. Models never see it."""
    version: str | None = None
    """The content hash of `data` when it was read."""
    created_us: int | None = None
    """`created_at`, in microseconds since 1970."""
    origin: Origin | None = None
    """Set by the store on the messages that it reads."""
    unfinished: bool = False
    """True for a draft."""
    parent_id: str | None = None
    """For a draft, the id of the message that it continues, or None if it starts the thread."""
    loaded_fields: str | None = None
    """Set by the store: the JSON of `fields` when it was read, so that a write stores only your changes."""

    @property
    def created_at(self) -> datetime | None:
        """When the message was first stored, in UTC."""
        return None if self.created_us is None else to_datetime(self.created_us)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Message):
            return NotImplemented
        return all(getattr(self, name) == getattr(other, name) for name in ("id", "pinned", "fields", "data"))

    def __repr__(self) -> str:
        extras = ((name, getattr(self, name)) for name in ("id", "pinned", "fields", "unfinished"))
        return f"Message({self.data!r}{''.join(f', {name}={value!r}' for name, value in extras if value)})"


# openai-agents gives this id to every item that came from a Chat Completions model.
_PLACEHOLDER_IDS = ("", "__fake_id__")


class ValidatedMessage(msgspec.Struct, gc=False):
    """A message that can be stored exactly, with its content version."""

    data: Json
    version: str
    json: str | None
    """Encoded immediately, as the caller may mutate `data` during the write. None if `data` is a copy."""
    id: str | None
    envelope: tuple[bool, str | None] | None = None
    """`pinned` and the JSON of `fields`. None for a plain dict, which keeps the stored envelope."""
    created_us: int | None = None
    origin: Origin | None = None
    loaded_fields: str | None = None

    @property
    def snapshot(self) -> Json:
        """The value that `data` had when it was validated."""
        return self.data if self.json is None else decode_json(self.json)

    @property
    def body(self) -> str:
        return encode_json(self.data) if self.json is None else self.json


def is_large_batch(messages: Sequence[ValidatedMessage]) -> bool:
    """Return True if building the rows of `messages` would block the event loop noticeably."""
    if len(messages) > BATCH_SIZE:
        return True
    sizes = [
        len(value if type(value) is str else encode_json(value))
        for message in messages
        for value in (message.data.values() if message.json is None else (message.json,))
    ]
    return sum(sizes) > 2**20


def to_message_list(messages: Iterable[Any]) -> list[Any]:
    if type(messages) in (list, tuple):
        return list(messages)
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise InvalidMessage(f"Expected a list of messages, not {type(messages).__name__}.")
    return list(messages)


def validate_messages(messages: Iterable[Any], start: int = 0) -> list[ValidatedMessage]:
    """Validate `messages`. Errors number them from `start`."""
    # Most of a re-sent history is already stored, so its JSON is encoded lazily.
    return [
        ValidatedMessage(message.copy(), version, None, None)
        if type(message) is dict and "id" not in message and (version := compute_flat_version(message))
        else validate_message(message, f"Message {index}")
        for index, message in enumerate(to_message_list(messages), start)
    ]


class _BuiltinPickler(pickle.Pickler):
    """Pickles only values of exactly the built-in types, so that it runs none of the caller's code."""

    def reducer_override(self, value: Any) -> Any:
        raise pickle.PicklingError


def capture_messages(messages: list[Any], start: int) -> Callable[[], list[ValidatedMessage]]:
    """Copy the current values of `messages`, and return a function that validates the copy.

    `pickle` copies nested built-in values several times as fast as they can be validated.
    """
    message_types = set(map(type, messages))
    if message_types == {dict} and set(map(type, chain.from_iterable(map(dict.values, messages)))) == {str}:
        return partial(_validate_copies, list(map(dict.copy, messages)), start)
    values, envelopes = list(messages), {}
    for index, message in enumerate(messages if Message in message_types else ()):
        if type(message) is Message:
            values[index], envelopes[index] = (message.data, message.fields), copy.copy(message)
    packed = io.BytesIO()
    try:
        _BuiltinPickler(packed).dump(values)
    except pickle.PicklingError, RecursionError:  # A value has another type, such as a Pydantic model.
        validated = validate_messages(messages, start)
        return lambda: validated

    def validate_copy() -> list[ValidatedMessage]:
        copies = pickle.loads(packed.getvalue())
        for index, envelope in envelopes.items():
            envelope.data, envelope.fields = copies[index]
            copies[index] = envelope
        return _validate_copies(copies, start)

    return validate_copy


def _validate_copies(copies: list[Any], start: int) -> list[ValidatedMessage]:
    """Validate values that nothing else references, and encode their JSON only if they are written."""
    return [
        ValidatedMessage(
            data, compute_flat_version(data) or compute_version(data, f"Message {index}"), None, None
        )
        if type(data) is dict and "id" not in data
        else validate_message(data, f"Message {index}")
        for index, data in enumerate(copies, start)
    ]


def validate_message(message: Any, name: str) -> ValidatedMessage:
    """Validate a dict, a Pydantic model or a `Message`. Errors refer to it as `name`."""
    if not isinstance(message, Message):
        data = message if type(message) is dict else _convert_to_dict(message, name)
        id = _extract_payload_id(data, name) if "id" in data else None
        return ValidatedMessage(
            data, compute_version(data, name if id is None else f"{name} (id {id!r})"), encode_json(data), id
        )
    data = _convert_to_dict(message.data, name)
    if message.id is None:
        id = _extract_payload_id(data, name)
    else:
        id = validate_identifier(message.id, f"The id of {name.lower()}", InvalidMessage)
    description = name if id is None else f"{name} (id {id!r})"
    if message.created_us is not None and not (
        type(message.created_us) is int and 0 <= message.created_us < 2**57
    ):
        raise InvalidMessage(
            f"{description} has created_us={message.created_us!r:.40}, which is not microseconds since 1970."
        )
    fields = validate_fields(message.fields, f"The envelope of {description}") if message.fields else None
    envelope = (bool(message.pinned), fields)
    return ValidatedMessage(
        data,
        compute_version(data, description),
        encode_json(data),
        id,
        envelope,
        message.created_us,
        message.origin,
        message.loaded_fields,
    )


def validate_fields(fields: Json | None, name: str) -> str | None:
    """Return the JSON of `fields`, or None if there are none."""
    if not fields:
        return None
    if not isinstance(fields, dict):
        raise InvalidMessage(f"{name} has fields of type {type(fields).__name__}. They must be a dict.")
    compute_version(fields, name)
    return encode_json(fields)


def reject_duplicate_ids(messages: list[ValidatedMessage]) -> None:
    ids = [message.id for message in messages if message.id is not None]
    if len(set(ids)) == len(ids):
        return
    first_indexes: dict[str, int] = {}
    for index, message in enumerate(messages):
        if message.id is not None and first_indexes.setdefault(message.id, index) != index:
            raise InvalidMessage(
                f"Messages {first_indexes[message.id]} and {index} have the same id, {message.id!r}. "
                "Give each a unique id with Message(data, id=...)."
            )


def _extract_payload_id(data: Json, name: str) -> str | None:
    id = data.get("id")
    if type(id) is int and id.bit_length() <= 128:
        return str(id)
    if not isinstance(id, str) or id in _PLACEHOLDER_IDS:
        return None
    return validate_identifier(id, f"The id of {name.lower()}", InvalidMessage)


def _convert_to_dict(message: Any, name: str) -> Json:
    if isinstance(message, dict):
        return message
    if not hasattr(message, "model_dump"):
        hint = " Pass several messages as append(*messages)." if isinstance(message, list) else ""
        raise InvalidMessage(
            f"{name} is of type {type(message).__name__}, not a JSON object. "
            f"Pass a dict, a Pydantic model or a Message.{hint}"
        )
    try:
        full = message.model_dump(mode="json", by_alias=True)
        explicit = message.model_dump(by_alias=True, exclude_unset=True)
    except ValueError as error:
        raise InvalidMessage(f"{name} cannot be written as JSON: {error}") from error
    return _convert_to_dict(_remove_unset_nulls(full, explicit), name)


def _remove_unset_nulls(full: Any, explicit: Any) -> Any:
    """Remove an SDK model's default nulls, which providers reject. Other defaults, such as role, stay."""
    if isinstance(full, dict):
        explicit = {str(key): value for key, value in explicit.items()} if isinstance(explicit, dict) else {}
        return {
            key: _remove_unset_nulls(value, explicit.get(key))
            for key, value in full.items()
            if value is not None or key in explicit
        }
    if isinstance(full, list) and isinstance(explicit, list | tuple) and len(full) == len(explicit):
        return list(map(_remove_unset_nulls, full, explicit, strict=True))
    # Pydantic writes NaN as null. Restore it, so that validation names the field.
    return explicit if full is None and isinstance(explicit, float) else full


# A private generator, so that `random.seed` cannot repeat ids. os.urandom would release the GIL per append.
_RANDOM = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_RANDOM.seed)


def generate_id() -> str:
    # The time comes first so that new ids share index pages. Order never depends on it.
    return f"{time.time_ns() >> 20:011x}{_RANDOM.randbytes(8).hex()}"
