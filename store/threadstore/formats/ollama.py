"""Ollama's native chat messages."""

from collections.abc import Iterator, Mapping
from typing import Any

from threadstore.formats.protocol import (
    REMOVE,
    Format,
    Part,
    Path,
    get_string,
    iterate_json_parts,
    iterate_objects,
)
from threadstore.messages.serialization import Json, encode_json


def _is_native_call(call: Any) -> bool:
    """OpenAI's calls have an id and a type, and their arguments are a string."""
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        return False
    if "arguments" not in function:
        return "id" not in call and "type" not in call
    return isinstance(function["arguments"], dict) and not ("id" in call and "type" in call)


def list_images(message: Json) -> list[str | bytes]:
    """Return the base64 strings, bytes or paths under `images`. OpenRouter has objects under that key."""
    images = message.get("images")
    is_native = isinstance(images, list) and all(isinstance(image, str | bytes) for image in images)
    return message["images"] if is_native else []


class Ollama(Format):
    name = "ollama"
    drops_malformed_parts = True
    pairs_by_name = True
    allows_unpaired_results = True

    def recognises(self, message: Json) -> bool:
        if message.get("role") == "tool":
            has_result = isinstance(message.get("content"), str) or "tool_name" in message
            return has_result and "tool_call_id" not in message and "toolCallId" not in message
        if calls := message.get("tool_calls"):
            has_own_field = isinstance(calls, list) and _is_native_call(calls[0])
        elif "images" in message or "thinking" in message:
            has_own_field = bool(list_images(message) or get_string(message, "thinking"))
        else:
            return False
        return (
            has_own_field
            and self._has_plain_role(message)
            and isinstance(message.get("content"), str | None)
            and message.keys().isdisjoint(("parts", "toolCalls"))
        )

    def parts(self, message: Json) -> Iterator[Part]:
        if message["role"] == "tool":
            name = get_string(message, "tool_name") or get_string(message, "name")
            yield Part("result", (), ("content",), name=name)
        if message.get("thinking"):
            yield Part("reasoning", ("thinking",))
        yield from iterate_json_parts(message.get("content"), ("content",))
        for index in range(len(list_images(message))):
            yield Part("media", ("images", index), name="image")
        for index, call in iterate_objects(message.get("tool_calls")):
            path, name = ("tool_calls", index), get_string(call, "function", "name")
            yield Part("call", path, (*path, "function", "arguments"), get_string(call, "id"), name)

    def refuses_empty(self, message: Json) -> bool:
        return False

    def tidy(self, message: Json) -> Json:
        content = message.get("content")
        if message.get("role") != "tool" or isinstance(content, str | None):
            return message
        return {**message, "content": encode_json(content)}

    def note(self, text: str, role: str, like: Json) -> Json:
        return {"role": role, "content": text}

    def replace_media(self, message: Json, texts: Mapping[Part, str]) -> dict[Path, Any]:
        # `images` cannot hold text, so the placeholders follow the content.
        lines = filter(None, [message.get("content"), *texts.values()])
        paths = [("images",)] if len(texts) == len(list_images(message)) else [media.path for media in texts]
        return {**dict.fromkeys(paths, REMOVE), ("content",): "\n".join(lines)}

    def answer(self, message: Json, call: Part, text: str) -> Json:
        id = {"tool_call_id": call.id} if call.id else {}
        return {"role": "tool", "tool_name": call.name, **id, "content": text}
