"""Convert between LangChain's message objects and the JSON that a thread stores."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import BaseMessage, message_to_dict, messages_from_dict
from pydantic_core import to_jsonable_python

from threadstore import InvalidArgument, Message
from threadstore.messages.serialization import Json


def serialize_messages(messages: Sequence[BaseMessage]) -> list[Message]:
    """Convert LangChain messages to `Message`s that have the same ids and contain only JSON values."""
    # A tool's artifact can be any object.
    jsonable = to_jsonable_python(list(map(message_to_dict, messages)), bytes_mode="base64", fallback=repr)
    normalized = json.loads(json.dumps(jsonable), parse_constant=str)  # NaN becomes "NaN".
    return [Message(data, message.id) for data, message in zip(normalized, messages, strict=True)]


def deserialize_message(data: Json) -> BaseMessage:
    """Convert stored message data to a LangChain message.

    Raises:
        InvalidArgument: `data` is in another format.
    """
    try:
        return messages_from_dict([data])[0]
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidArgument(
            f"The thread has a message with the keys {list(data)!r:.200}, which is not in LangChain's "
            "format. Store the output of message_to_dict(message), or give the agent a separate thread_id."
        ) from error


def resolve_message(data: Json, originals_by_id: Mapping[str | None, BaseMessage]) -> Any:
    """Return the LangChain message to send for the view message `data`.

    The agent's original object can hold values that JSON cannot, so it is used if the view left it unchanged.
    """
    original = originals_by_id.get(data.get("data", {}).get("id"))
    if original is not None and (
        _has_equal_fields(original, data) or serialize_messages([original])[0].data == data
    ):
        return original
    return deserialize_message(data)


def _has_equal_fields(message: BaseMessage, data: Json) -> bool:
    """Compare `message` with `data` without serializing it. False is inconclusive."""
    try:
        return bool(vars(message) == data["data"])
    except ValueError:  # A field holds an array, whose comparison has no truth value.
        return False
