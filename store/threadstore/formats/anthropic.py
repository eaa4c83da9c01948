"""Anthropic Messages."""

from collections.abc import Iterator
from typing import Any

from threadstore.formats.malformed import (
    MISSING_CALL_ID,
    MISSING_TOOL_NAME,
    remove_keys,
    replace_changed_values,
    to_argument_object,
    to_result_content,
)
from threadstore.formats.protocol import Format, Part, Path, get_string, iterate_objects
from threadstore.messages.serialization import Json, encode_json

_BLOCK_TYPES = frozenset(
    {"thinking", "redacted_thinking", "compaction", "image", "document", "container_upload"}
    | {"search_result", "fallback", "mcp_tool_listing", "tool_addition", "tool_removal"}
)
_BLOCK_SUFFIXES = ("tool_use", "tool_result")
_SYSTEM_KEYS = frozenset({"output_config", "clear_at"})
_SDK_ONLY_KEYS = frozenset({"parsed_output"})


def _is_reply(message: Json) -> bool:
    return message.get("type") == "message" and ("stop_reason" in message or "usage" in message)


def _is_anthropic_block(block: Json) -> bool:
    block_type = get_string(block, "type")
    return block_type in _BLOCK_TYPES or block_type.endswith(_BLOCK_SUFFIXES) or "parsed_output" in block


def _tidy_block(value: Any) -> Json | None:
    """Return `block` in a form that the API accepts, or None if it has none."""
    if not isinstance(value, dict | str):
        return None
    block: Json = {"type": "text", "text": value} if isinstance(value, str) else value
    match block.get("type"):
        case "text":
            return remove_keys(block, _SDK_ONLY_KEYS) if get_string(block, "text").strip() else None
        case "thinking" if block.get("signature") is None:
            return None  # The stream ended before the signature.
        case "tool_use":
            return replace_changed_values(
                block,
                id=get_string(block, "id") or MISSING_CALL_ID,
                name=get_string(block, "name") or MISSING_TOOL_NAME,
                input=to_argument_object(block.get("input")),
            )
        case "tool_result":
            block = replace_changed_values(
                block, tool_use_id=get_string(block, "tool_use_id") or MISSING_CALL_ID
            )
            if "content" in block:
                return replace_changed_values(block, content=to_result_content(block["content"]))
    return block if get_string(block, "type") else None


class Anthropic(Format):
    name = "anthropic"
    results_key = "content"
    splits_replies = True
    system_follows_user = True

    def recognises(self, message: Json) -> bool:
        return self._has_plain_role(message) and (
            _is_reply(message)
            or not _SYSTEM_KEYS.isdisjoint(message)
            or any(_is_anthropic_block(block) for _, block in iterate_objects(message.get("content")))
        )

    def parts(self, message: Json) -> Iterator[Part]:
        yield from super().parts(message)
        if isinstance(config := message.get("output_config"), dict):
            yield from (Part("setting", ("output_config", key), name=key) for key in config)

    def block_parts(self, block: Json, path: Path) -> Iterator[Part]:
        match get_string(block, "type"):
            case "tool_use":
                yield Part("call", path, (*path, "input"), get_string(block, "id"), get_string(block, "name"))
            case "tool_result":
                is_running = block.get("status") == "running"
                yield Part(
                    "result", path, (*path, "content"), get_string(block, "tool_use_id"), "", is_running
                )
                yield from self.content_parts(block.get("content"), (*path, "content"))
            case "server_tool_use" | "mcp_tool_use":
                yield Part("other", path, id=get_string(block, "id"), stays_open=True)
            case block_type if block_type.endswith("_tool_result"):
                yield Part("other", path, id=get_string(block, "tool_use_id"))
            case "thinking" | "redacted_thinking":
                yield Part("thinking", path)
            case "compaction" if block.get("content") is not None:  # With null content, it failed.
                yield Part("native", path)
            case "tool_addition" | "tool_removal":
                yield Part("setting", path, name=encode_json(block.get("tool")))
            case _:
                yield from super().block_parts(block, path)

    def tidy(self, message: Json) -> Json:
        if _is_reply(message):
            # The whole response object was stored, and the API refuses its other keys.
            message = {"role": message["role"], "content": message.get("content")}
        content = message.get("content")
        if not isinstance(content, list):
            return message
        blocks = [block for block in map(_tidy_block, content) if block is not None]
        blocks.sort(key=lambda block: block.get("type") != "tool_result")
        return replace_changed_values(message, content=blocks)

    def note(self, text: str, role: str, like: Json) -> Json:
        # The system prompt is a separate parameter.
        return {"role": "assistant" if role == "assistant" else "user", "content": text}

    def answer(self, message: Json, call: Part, text: str) -> Json:
        result = {"type": "tool_result", "tool_use_id": call.id, "content": text, "is_error": True}
        return {"role": "user", "content": [result]}
