"""Gemini `contents`, in the REST API's camelCase or the Python SDK's snake_case."""

from collections.abc import Iterator, Mapping
from typing import Any

from threadstore.formats.malformed import MISSING_TOOL_NAME, replace_changed_values, to_argument_object
from threadstore.formats.media import detect_untyped_media_kind
from threadstore.formats.protocol import REMOVE, Format, Part, Path, Role, get_string, iterate_json_parts
from threadstore.messages.serialization import Json, encode_json

_ROLES: dict[str, Role] = {
    "": "user",
    "user": "user",
    "model": "assistant",
    "system": "system",
    "tool": "user",
    "function": "user",
}
_CONTENT_KEYS = frozenset({"role", "parts"})
# The parts of UIMessage, A2A and Pydantic AI name their kind under one of these keys.
_TAG_KEYS = frozenset({"type", "kind", "part_kind"})
_RESPONSE_KEYS = {"functionCall": "functionResponse", "function_call": "function_response"}


def _find_key(part: Json, camel_case: str, snake_case: str) -> str | None:
    """Return the spelling under which `part` has an object. `model_dump()` writes None for the others."""
    if isinstance(part.get(camel_case), dict):
        return camel_case
    return snake_case if isinstance(part.get(snake_case), dict) else None


def _is_empty_part(part: Any) -> bool:
    """Return True if `part` has no data, which the API rejects. An empty text is data."""
    if isinstance(part, dict):
        return part.get("text") is None and all(value is None for value in part.values())
    return not isinstance(part, str)


def _tidy_part(part: Any) -> Any:
    """Return `part` with the text, name and objects that the API requires."""
    if not isinstance(part, dict):
        return part
    if (text := part.get("text")) is not None:
        return part if isinstance(text, str) else {**part, "text": encode_json(text)}
    values: Json = {}
    if key := _find_key(part, "functionCall", "function_call"):
        if (arguments := part[key].get("args")) is not None:
            values["args"] = to_argument_object(arguments)
    elif key := _find_key(part, "functionResponse", "function_response"):
        if not isinstance(response := part[key].get("response"), dict):
            values["response"] = {} if response is None else {"output": response}
    else:
        return part
    name = get_string(part[key], "name") or MISSING_TOOL_NAME
    return {**part, key: replace_changed_values(part[key], name=name, **values)}


def _replace_references(value: Any, text: str) -> Any:
    """Replace each `{"$ref": name}`, which the API rejects unless the response has a part of that name."""
    if isinstance(value, dict):
        if value.keys() == {"$ref"}:
            return text
        return {key: _replace_references(item, text) for key, item in value.items()}
    return [_replace_references(item, text) for item in value] if isinstance(value, list) else value


class Gemini(Format):
    name = "gemini"
    accepts_plain_messages = False
    starts_with_user = True
    drops_malformed_parts = True
    results_key = "parts"
    splits_replies = True  # The SDK's chat history has one content for each chunk of a stream.
    pairs_by_name = True
    merges_results = True

    def recognises(self, message: Json) -> bool:
        if "parts" not in message:
            return len(message) == 1 and message.get("role") == "model"  # A blocked or empty reply.
        parts = message["parts"]
        if not parts:
            return message.keys() <= _CONTENT_KEYS
        return (
            isinstance(parts, list)
            and isinstance(role := message.get("role") or "", str)
            and role in _ROLES
            and "content" not in message
            and "kind" not in message
            and all(not isinstance(part, dict) or _TAG_KEYS.isdisjoint(part) for part in parts)
        )

    def role(self, message: Json) -> Role:
        return _ROLES.get(get_string(message, "role"), "assistant")

    def parts(self, message: Json) -> Iterator[Part]:
        for index, part in enumerate(message.get("parts") or ()):
            path = ("parts", index)
            if isinstance(part, dict):
                yield from self.block_parts(part, path)
            elif isinstance(part, str):
                yield Part("text", path, path)

    def block_parts(self, block: Json, path: Path) -> Iterator[Part]:
        if isinstance(text := block.get("text"), str):
            # A stream can end with an empty text that only carries the signature.
            is_signature = not text and (block.get("thoughtSignature") or block.get("thought_signature"))
            if is_signature or block.get("thought"):
                yield Part("reasoning", path)
            else:
                yield Part("text", path, (*path, "text"))
        elif key := _find_key(block, "functionCall", "function_call"):
            call = block[key]
            yield Part("call", path, (*path, key, "args"), get_string(call, "id"), get_string(call, "name"))
        elif key := _find_key(block, "functionResponse", "function_response"):
            yield from self._iterate_result_parts(block[key], (*path, key))
        elif kind := detect_untyped_media_kind(block):
            yield Part("media", path, name=kind)
        elif not _is_empty_part(block):
            is_signature = all(value is None or key.startswith("thought") for key, value in block.items())
            yield Part("reasoning" if is_signature else "other", path)

    def _iterate_result_parts(self, result: Json, path: Path) -> Iterator[Part]:
        value, value_path = result.get("response"), (*path, "response")
        media = result["parts"] if isinstance(result.get("parts"), list) else []
        if isinstance(value, dict) and len(value) == 1 and not media:
            # Text under one key, such as "output" or "error", is replaced under that key.
            [(key, item)] = value.items()
            if isinstance(item, str):
                value, value_path = item, (*value_path, key)
        yield Part("result", path[:-1], value_path, get_string(result, "id"), get_string(result, "name"))
        yield from iterate_json_parts(value, value_path)
        for index, part in enumerate(media):
            kind = detect_untyped_media_kind(part) if isinstance(part, dict) else None
            yield Part("media", (*path, "parts", index), name=kind or "document")

    def refuses_empty(self, message: Json) -> bool:
        return not message.get("parts")  # An empty text is accepted.

    def tidy(self, message: Json) -> Json:
        if not isinstance(parts := message.get("parts"), list):
            return message
        tidied = [_tidy_part(part) for part in parts if not _is_empty_part(part)]
        return message if tidied == parts else {**message, "parts": tidied}

    def note(self, text: str, role: str, like: Json) -> Json:
        # The system instruction is a separate parameter.
        return {"role": "model" if role == "assistant" else "user", "parts": [{"text": text}]}

    def replace_value(self, message: Json, part: Part, text: str) -> dict[Path, Any]:
        if part.kind == "result" and part.value is not None and len(part.value) == len(part.path) + 2:
            return {part.value: {"output": text}}  # `response` must be an object.
        return super().replace_value(message, part, text)

    def replace_media(self, message: Json, texts: Mapping[Part, str]) -> dict[Path, Any]:
        changes: dict[Path, Any] = {}
        texts_by_result: dict[Path, list[str]] = {}
        for media, text in texts.items():
            if len(media.path) == 2:
                changes[media.path] = {"text": text}
            else:
                texts_by_result.setdefault(media.path[:3], []).append(text)
        # The parts of a function response cannot be text, so their placeholders go in its `response`.
        for path, result_texts in texts_by_result.items():
            response = message["parts"][path[1]][path[2]].get("response") or {}
            fields = {key: _replace_references(value, result_texts[0]) for key, value in response.items()}
            fields.pop("$ref", None)
            changes[(*path, "parts")] = REMOVE
            changes[(*path, "response")] = {**fields, "omitted_media": result_texts}
        return changes

    def answer(self, message: Json, call: Part, text: str) -> Json:
        call_key = _find_key(message["parts"][call.path[1]], "functionCall", "function_call")
        result = {**({"id": call.id} if call.id else {}), "name": call.name, "response": {"error": text}}
        return {"role": "user", "parts": [{_RESPONSE_KEYS[call_key or "functionCall"]: result}]}
