"""Valid replacements for malformed values, which would make a provider reject every later request."""

import json
from typing import Any

import msgspec

from threadstore.messages.serialization import Json, encode_json

MISSING_CALL_ID = "call_without_id"
MISSING_TOOL_NAME = "unknown_tool"

_ROLES = ("system", "developer", "user", "assistant")
_PLAIN_KEYS = frozenset({"role", "content", "id", "name"})
_validate_json = msgspec.json.Decoder(msgspec.Raw).decode


def to_argument_object(arguments: Any) -> Json:
    """Return the arguments of a call as an object. Other content, such as cut-off JSON, is wrapped in one."""
    if isinstance(arguments, dict):
        return arguments
    if is_json_object(arguments):
        return dict(json.loads(arguments))
    return {} if arguments in (None, "") else {"invalid_arguments": arguments}


def to_argument_json(arguments: Any) -> str:
    """Return the arguments of a call as the JSON of an object. Valid JSON is returned as it is."""
    return str(arguments) if is_json_object(arguments) else encode_json(to_argument_object(arguments))


def is_json_object(text: Any) -> bool:
    if not isinstance(text, str) or not text.lstrip().startswith("{"):
        return False
    try:
        _validate_json(text)
    except msgspec.DecodeError, RecursionError, UnicodeError:
        return False
    return True


def to_result_content(content: Any) -> str | list[Any]:
    """Return a tool's output as a string or a list of content blocks, the only forms that providers take."""
    if isinstance(content, str) or (
        isinstance(content, list) and all(isinstance(block, dict) and "type" in block for block in content)
    ):
        return content
    return "" if content is None else encode_json(content)


def replace_changed_values(original: Json, **values: Any) -> Json:
    """Return `original` with `values`, or the same object if it already has them."""
    for key, value in values.items():
        if key not in original or original[key] != value:
            return original | values
    return original


def remove_keys(original: Json, keys: frozenset[str]) -> Json:
    """Return `original` without `keys`, or the same object if it has none of them."""
    return original if keys.isdisjoint(original) else {k: v for k, v in original.items() if k not in keys}


def repair_plain_message(message: Json) -> Json:
    """Return a `{"role", "content"}` message with a valid role and content, or else the same object.

    A role that differs by more than case, or a typed content object, may be valid in an unregistered format.
    """
    role, content = message.get("role", "user"), message.get("content")
    if "content" not in message or not message.keys() <= _PLAIN_KEYS:
        return message
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        return message
    if isinstance(content, dict) and "type" in content:
        return message
    return replace_changed_values(message, role=role.strip().lower(), content=to_result_content(content))
