"""Accumulate OpenAI Chat Completions chunks, including those of hosts that depart from the specification."""

from typing import Any

from xxhash import xxh3_64_hexdigest

from threadstore.messages.serialization import Json
from threadstore.streams.protocol import ProtocolAccumulator
from threadstore.streams.values import (
    append_text,
    copy_as_json,
    get_field,
    get_index,
    get_list,
    get_object,
    get_objects,
    get_string,
    parse_arguments,
    try_extend_text,
)

_TEXT_KEYS = frozenset(
    {
        *("content", "refusal", "text", "arguments", "input", "data", "transcript"),
        *("reasoning", "reasoning_content", "reasoning_text", "thinking", "summary"),
    }
)
"""Fragments of these fields are always concatenated. In any other field, an equal value is a repetition."""
_LABEL_KEYS = frozenset({"role", "type", "format", "channel", "status"})
_TEXT_CHUNK_KEYS = frozenset(
    {
        *("id", "object", "created", "model", "choices", "usage"),
        *("system_fingerprint", "service_tier", "obfuscation", "provider"),
    }
)
_TEXT_CHOICE_KEYS = frozenset({"index", "delta", "finish_reason", "native_finish_reason", "logprobs"})


def _merge_delta(target: Json, delta: Json) -> None:
    """Update `target` in place: concatenate strings, merge dicts and lists, and replace other values."""
    for key, value in delta.items():
        current = target.get(key)
        if key == "content" and value is not None and list in (type(value), type(current)):
            parts = target[key] = _to_content_parts(target, key)
            _merge_items(parts, _to_content_parts(delta, key), key)
        elif isinstance(value, str):
            _merge_string(target, key, value)
        elif isinstance(value, dict) and isinstance(current, dict):
            _merge_delta(current, value)
        elif isinstance(value, list):
            items = target[key] = get_list(target, key)
            _merge_items(items, value, key)
        elif value is not None:
            target[key] = value


def _merge_string(target: Json, key: str, value: str) -> None:
    if key in _LABEL_KEYS:
        target[key] = value or target.get(key, value)
    elif key in _TEXT_KEYS or not _is_repetition(target, key, value):
        append_text(target, key, value)


def _is_repetition(target: Json, key: str, value: str) -> bool:
    if key not in target:
        target[key] = value
    # A field that has received a second fragment is a buffer, which equals no string.
    return not value or bool(target[key] == value)


def _is_redundant(message: Json, key: str, value: Any) -> bool:
    """Return True if merging the field `key` of a delta would not change `message`."""
    if key == "role":
        return bool(value == message.get(key))
    return value is None or (value == "" and key in message and key in _TEXT_KEYS)


def _to_content_parts(message: Json, key: str) -> list[Any]:
    """Return content as a list. Mistral streams reasoning as parts, and then the answer as strings."""
    text = get_string(message, key)
    return [{"type": "text", "text": text}] if text else get_list(message, key)


def _merge_items(items: list[Any], deltas: list[Any], key: str) -> None:
    for delta in deltas:
        item = _find_continued_item(items, delta, key) if isinstance(delta, dict) else None
        if item is None:
            items.append(delta)
        elif key == "executed_tools":
            item.update(delta)  # Groq sends the whole entry again with its output.
        else:
            _merge_delta(item, delta)


def _find_continued_item(items: list[Any], delta: Json, key: str) -> Json | None:
    """Return the item of the list `key` that `delta` continues, or None if `delta` starts a new item."""
    if key in ("content", "thinking", "reasoning_details"):
        last_item = get_object(items[-1:], 0)
        return last_item if _is_same_item(last_item, delta) and _continues_block(last_item, delta) else None
    if key != "tool_calls" and "index" not in delta:
        return None
    item: Json | None = next((item for item in reversed(items) if _is_same_item(item, delta)), None)
    return None if item is None or _starts_another_call(item, delta) else item


def _is_same_item(item: Any, delta: Json) -> bool:
    """Some hosts omit the index or give all items one index, so `id` and `type` must match too."""
    return (
        isinstance(item, dict)
        and delta.get("index") in (None, item.get("index"))
        and not any(
            delta.get(key) and get_string(item, key) not in ("", delta[key]) for key in ("id", "type")
        )
    )


def _continues_block(block: Json, delta: Json) -> bool:
    block_type = delta.get("type", block.get("type"))
    if not block or block_type not in ("text", "thinking", "reasoning.text", "reasoning.summary"):
        return False
    # A signature covers the text before it.
    signature = get_string(block, "signature")
    return not signature or (not delta.get("text") and delta.get("signature") in (None, "", signature))


def _starts_another_call(call: Json, delta: Json) -> bool:
    """Return True if `delta` names a function after `call` was complete, although no index or id differs."""
    name, arguments = get_string(delta, "function", "name"), get_string(delta, "function", "arguments")
    return (
        bool(name)
        and (name != get_string(call, "function", "name") or arguments.startswith("{"))
        and not (delta.get("id") and name == get_string(call, "function", "name"))
        and parse_arguments(get_string(call, "function", "arguments")) is not None
    )


def _to_request_message(message: Json) -> Json:
    """Remove what providers return in a reply but reject in a request: empty fields, `id`, call indexes."""
    data = {"role": "assistant", "content": message.get("content")}
    data |= {
        key: value
        for key, value in message.items()
        if value not in (None, []) and key not in ("id", "parsed")
    }
    for call in get_objects(data, "tool_calls"):
        call.pop("index", None)
        get_object(call, "function").pop("parsed_arguments", None)
    if data["content"] is None and "tool_calls" not in data and "function_call" not in data:
        data["content"] = ""
    return data


class OpenAIChatAccumulator(ProtocolAccumulator):
    """Accumulates every choice of one completion. The first choice is the reply."""

    def __init__(self) -> None:
        super().__init__()
        self._completion_id = ""
        self._choices: dict[int, Json] = {}
        self._finish_reasons: dict[int, str] = {}

    @staticmethod
    def matches_chunk(chunk: Any) -> bool:
        return get_field(chunk, "choices") is not None

    @property
    def choice_count(self) -> int:
        return len(self._choices)

    @property
    def finished_choice_count(self) -> int:
        return len(self._finish_reasons)

    @property
    def are_all_choices_finished(self) -> bool:
        return self.is_finished and self.finished_choice_count == self.choice_count

    def add_chunk(self, chunk: Any) -> None:
        self.model = self.model or get_string(chunk, "model") or None
        self._completion_id = self._completion_id or get_string(chunk, "id")
        for list_index, choice in enumerate(get_list(chunk, "choices")):
            index = get_index(choice, "index", list_index)
            if isinstance(delta := copy_as_json(get_field(choice, "delta")), dict):
                _merge_delta(self._choices.setdefault(index, {}), delta)
            elif isinstance(message := copy_as_json(get_field(choice, "message")), dict):
                self._choices[index] = message
            if (finish_reason := get_string(choice, "finish_reason")) and index in self._choices:
                self._finish_reasons[index] = finish_reason
        if self._finish_reasons:
            self.finish_reason = self._finish_reasons.get(min(self._choices))
            self.is_finished = self.finish_reason is not None

    def try_add_text_chunk(self, chunk: Json) -> bool:
        try:
            [choice] = chunk["choices"]
            message, fields = self._choices[choice["index"]], choice["delta"].items()
            if len(fields) > 1:  # Gateways repeat the role and the empty fields in every delta.
                fields = [(key, value) for key, value in fields if not _is_redundant(message, key, value)]
            [(key, fragment)] = fields
            return (
                self.model is not None
                and self._completion_id != ""
                and key in _TEXT_KEYS
                and chunk.keys() <= _TEXT_CHUNK_KEYS
                and choice.keys() <= _TEXT_CHOICE_KEYS
                and not (chunk.get("usage") or choice.get("finish_reason"))
                and try_extend_text(message, key, fragment)
            )
        except AttributeError, KeyError, TypeError, ValueError:
            return False

    def build_choices(self) -> list[Json]:
        """Return one message per choice, in the order of their indexes."""
        messages = [_to_request_message(copy_as_json(self._choices[key])) for key in sorted(self._choices)]
        for message in messages:
            for index, call in enumerate(get_objects(message, "tool_calls")):
                # A result cannot refer to a call without an id.
                if call.get("id") is None:
                    digest = xxh3_64_hexdigest(ascii((self._completion_id, index)).encode())
                    call["id"] = f"call_{digest}"
                if "function" in call:
                    call.setdefault("type", "function")
        return messages

    def build_messages(self) -> list[Json]:
        messages = self.build_choices()[:1]
        return [message for message in messages if any(message[key] for key in message.keys() - {"role"})]

    def has_tool_calls(self, messages: list[Json]) -> bool:
        return any("tool_calls" in message or "function_call" in message for message in messages)
