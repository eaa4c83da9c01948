"""OpenAI Chat Completions."""

from collections.abc import Iterator

from threadstore.formats.malformed import (
    MISSING_CALL_ID,
    MISSING_TOOL_NAME,
    is_json_object,
    remove_keys,
    replace_changed_values,
    to_argument_json,
    to_result_content,
)
from threadstore.formats.protocol import Format, Part, get_string, has_block, iterate_objects, map_objects
from threadstore.messages.serialization import Json

_BLOCKS = frozenset({"image_url", "input_audio", "file"})
_REPLY_KEYS = frozenset({"tool_calls", "function_call", "refusal", "audio", "parsed"})
_SDK_ONLY_KEYS = frozenset({"parsed", "parsed_arguments"})
_OPTIONAL_REPLY_KEYS = frozenset({"refusal", "annotations", "audio", "function_call"})
_CANONICAL_REPLY_KEYS = _OPTIONAL_REPLY_KEYS | {"role", "content", "tool_calls"}
_CANONICAL_RESULT_KEYS = frozenset({"role", "content", "tool_call_id", "name"})
_TEXT_PART = Part("text", ("content",), ("content",))
_LEGACY = "function:"  # The deprecated `function_call` has no id, so it pairs by name.


def _tidy_call(call: Json) -> Json:
    call = replace_changed_values(call, id=_get_valid_id(call, "id"))
    if call.get("type") == "custom":
        return call
    function = call.get("function")
    function = replace_changed_values(
        remove_keys(function, _SDK_ONLY_KEYS) if isinstance(function, dict) else {},
        name=get_string(function, "name") or MISSING_TOOL_NAME,
        arguments=to_argument_json(function.get("arguments") if isinstance(function, dict) else None),
    )
    return replace_changed_values(call, function=function, type=call.get("type") or "function")


def _get_valid_id(value: Json, key: str) -> str:
    id = value.get(key)
    return MISSING_CALL_ID if id is None else str(id)


def find_canonical_chat_parts(message: Json) -> tuple[Part, ...] | None:
    """Return the parts of a result or of function calls that need no tidying. Otherwise return None."""
    role, content = message.get("role"), message.get("content")
    if role == "tool":
        id, name = message.get("tool_call_id"), message.get("name", "")
        if type(id) is type(name) is type(content) is str and message.keys() <= _CANONICAL_RESULT_KEYS:
            return Part("result", (), ("content",), id, name), _TEXT_PART
        return None
    calls = message.get("tool_calls")
    if role != "assistant" or type(calls) is not list or not calls:
        return None
    if len(message) != 2 + ("content" in message) and not _has_only_empty_extras(message):
        return None
    if content is not None and type(content) is not str:
        return None
    parts = [] if content is None else [_TEXT_PART]
    for index, call in enumerate(calls):
        if type(call) is not dict or call.get("type") != "function":
            return None
        id, function = call.get("id"), call.get("function")
        if type(id) is not str or type(function) is not dict or len(function) != 2:
            return None
        name, arguments = function.get("name"), function.get("arguments")
        if type(name) is not str or not name or not is_json_object(arguments):
            return None
        path = ("tool_calls", index)
        parts.append(Part("call", path, ("tool_calls", index, "function", "arguments"), id, name))
    return tuple(parts)


def _has_only_empty_extras(reply: Json) -> bool:
    """Return True if the other fields of `reply` are the empty ones that the SDK's `model_dump` adds."""
    return reply.keys() <= _CANONICAL_REPLY_KEYS and not any(map(reply.get, _OPTIONAL_REPLY_KEYS))


class OpenAIChat(Format):
    name = "openai-chat"

    def recognises(self, message: Json) -> bool:
        role = message.get("role")
        if role == "assistant":
            return not _REPLY_KEYS.isdisjoint(message)
        return (
            role == "function"
            or (role == "tool" and "tool_call_id" in message)
            or (role == "user" and has_block(message, _BLOCKS))
        )

    def parts(self, message: Json) -> Iterator[Part]:
        if self.role(message) == "tool":
            name = get_string(message, "name")
            id = _LEGACY + name if message["role"] == "function" else get_string(message, "tool_call_id")
            yield Part("result", (), ("content",), id, name)
        yield from super().parts(message)
        for key in ("refusal", "audio"):
            if message.get(key):
                yield Part("other", (key,))
        for index, call in iterate_objects(message.get("tool_calls")):
            path = ("tool_calls", index)
            kind, key = ("custom", "input") if call.get("type") == "custom" else ("function", "arguments")
            yield Part(
                "call", path, (*path, kind, key), get_string(call, "id"), get_string(call, kind, "name")
            )
        if name := get_string(message, "function_call", "name"):
            yield Part("call", ("function_call",), ("function_call", "arguments"), _LEGACY + name, name)

    def refuses_empty(self, message: Json) -> bool:
        return not isinstance(message.get("content"), str)

    def tidy(self, message: Json) -> Json:
        role = message.get("role")
        if role == "tool":
            return replace_changed_values(
                message,
                tool_call_id=_get_valid_id(message, "tool_call_id"),
                content=to_result_content(message.get("content")),
            )
        if role != "assistant":
            return message
        message = remove_keys(message, _SDK_ONLY_KEYS)
        if (calls := message.get("tool_calls")) is not None:
            calls = [call for _, call in iterate_objects(calls)]
            if calls:
                message = map_objects(
                    replace_changed_values(message, tool_calls=calls), "tool_calls", _tidy_call
                )
            else:
                message = remove_keys(message, frozenset({"tool_calls"}))
        if audio_id := get_string(message, "audio", "id"):
            # A request refers to earlier audio by its id alone.
            message = replace_changed_values(message, audio={"id": audio_id})
        if not isinstance(message.get("content"), str | list | None):
            message = {**message, "content": to_result_content(message["content"])}
        return message

    def note(self, text: str, role: str, like: Json) -> Json:
        return {"role": role, "content": text}

    def answer(self, message: Json, call: Part, text: str) -> Json:
        if call.path == ("function_call",):
            return {"role": "function", "name": call.name, "content": text}
        return {"role": "tool", "tool_call_id": call.id, "content": text}
