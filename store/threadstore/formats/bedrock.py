"""Amazon Bedrock Converse."""

from collections.abc import Iterator
from typing import Any

from threadstore.formats.malformed import (
    MISSING_CALL_ID,
    MISSING_TOOL_NAME,
    replace_changed_values,
    to_argument_object,
)
from threadstore.formats.media import detect_untyped_media_kind
from threadstore.formats.protocol import Format, Part, Path, get_string, iterate_objects
from threadstore.messages.serialization import Json, encode_json

BLOCK_KEYS = frozenset(
    {"text", "image", "document", "video", "audio", "toolUse", "toolResult", "guardContent", "cachePoint"}
    | {"reasoningContent", "citationsContent", "searchResult", "toolAddition", "toolRemoval"}
)
"""A content block has exactly one of these keys."""


def _is_blank(block: Json) -> bool:
    return not block or ("text" in block and not get_string(block, "text").strip())


def _tidy_block(block: Json) -> Json:
    """Return `block` with the fields that boto3 requires of a call or a result."""
    key = "toolUse" if "toolUse" in block else "toolResult"
    if not isinstance(value := block.get(key), dict):
        return block
    values: Json = {"toolUseId": get_string(value, "toolUseId") or MISSING_CALL_ID}
    if key == "toolUse":
        values["name"] = get_string(value, "name") or MISSING_TOOL_NAME
        values["input"] = to_argument_object(value.get("input"))
    else:
        content = value.get("content")
        items = content if isinstance(content, list) else [content]
        values["content"] = [_to_result_block(item) for item in items if item not in (None, {}, "")]
    return {**block, key: replace_changed_values(value, **values)}


def _to_result_block(item: Any) -> Json:
    if isinstance(item, dict) and len(item) == 1 and ("json" in item or not BLOCK_KEYS.isdisjoint(item)):
        if "text" not in item:
            return item
        item = item["text"]
    return {"text": item if isinstance(item, str) else encode_json(item)}


class BedrockConverse(Format):
    name = "bedrock-converse"
    accepts_plain_messages = False
    starts_with_user = True
    drops_malformed_parts = True
    results_key = "content"
    merges_results = True
    system_follows_user = True

    def recognises(self, message: Json) -> bool:
        content = message.get("content")
        if not isinstance(content, list):
            return False
        has_known_block = False
        for block in content:
            if isinstance(block, dict):
                if "type" in block:
                    return False
                has_known_block = has_known_block or not BLOCK_KEYS.isdisjoint(block)
        return has_known_block and self._has_plain_role(message)

    def parts(self, message: Json) -> Iterator[Part]:
        is_reply = message["role"] == "assistant"
        for index, block in iterate_objects(message["content"]):
            path = ("content", index)
            if isinstance(call := block.get("toolUse"), dict) and call.get("type") != "server_tool_use":
                id, name = get_string(call, "toolUseId"), get_string(call, "name")
                yield Part("call", path, (*path, "toolUse", "input"), id, name)
            elif isinstance(result := block.get("toolResult"), dict) and not is_reply:
                # In a reply, it is the result of a tool that the server ran.
                yield from self._iterate_result_parts(result, path)
            elif "reasoningContent" in block:
                reasoning = block["reasoningContent"]
                is_unsigned = get_string(reasoning, "reasoningText", "text") and not get_string(
                    reasoning, "reasoningText", "signature"
                )
                yield Part("reasoning" if is_unsigned else "thinking", path)
            elif change := block.get("toolAddition") or block.get("toolRemoval"):
                yield Part("setting", path, name=encode_json(change))
            elif "cachePoint" not in block:
                yield from self.block_parts(block, path)

    def _iterate_result_parts(self, result: Json, path: Path) -> Iterator[Part]:
        content, content_path = result.get("content"), (*path, "toolResult", "content")
        is_one_text = isinstance(content, list) and len(content) == 1 and get_string(content[0], "text")
        value_path = (*content_path, 0, "text") if is_one_text else content_path
        yield Part("result", path, value_path, get_string(result, "toolUseId"))
        if isinstance(content, str):
            yield Part("text", content_path, content_path)
        for index, block in iterate_objects(content):
            yield from self.block_parts(block, (*content_path, index))

    def block_parts(self, block: Json, path: Path) -> Iterator[Part]:
        if isinstance(block.get("text"), str):
            yield Part("text", path, (*path, "text"))
        elif "json" in block:
            yield Part("text", path, (*path, "json"))
        elif kind := detect_untyped_media_kind(block):
            yield Part("media", path, name=kind)
        elif text_paths := list(self._iterate_text_paths(block)):
            yield from (Part("text", path, (*path, *text_path)) for text_path in text_paths)
        elif block:
            yield Part("other", path)

    @staticmethod
    def _iterate_text_paths(block: Json) -> Iterator[Path]:
        for keys in (("guardContent", "text", "text"), ("document", "source", "text")):
            if get_string(block, *keys):
                yield keys
        for list_keys in (("citationsContent",), ("searchResult",), ("document", "source")):
            value: Any = block
            for key in (*list_keys, "content"):
                value = value.get(key) if isinstance(value, dict) else None
            for index, item in iterate_objects(value):
                if get_string(item, "text"):
                    yield (*list_keys, "content", index, "text")

    def tidy(self, message: Json) -> Json:
        content = message.get("content")
        if not isinstance(content, list):
            return message
        objects = ({"text": block} if isinstance(block, str) else block for block in content)
        blocks = [_tidy_block(block) for block in objects if isinstance(block, dict) and not _is_blank(block)]
        is_result = ["toolResult" in block for block in blocks if "cachePoint" not in block]
        if message.get("role") == "user" and is_result != sorted(is_result, reverse=True):
            blocks.sort(key=lambda block: "toolResult" not in block)
        return message if blocks == content else {**message, "content": blocks}

    def note(self, text: str, role: str, like: Json) -> Json:
        # The system prompt is a separate parameter.
        return {"role": "assistant" if role == "assistant" else "user", "content": [{"text": text}]}

    def replace_value(self, message: Json, part: Part, text: str) -> dict[Path, Any]:
        match part.value:
            case (*_, "content") if part.kind == "result":
                return {part.value: [{"text": text}]}
            case (*_, "json"):
                return {part.path: {"text": text}}
        return super().replace_value(message, part, text)

    def placeholder(self, message: Json, media: Part, text: str) -> Any:
        return {"text": text}

    def answer(self, message: Json, call: Part, text: str) -> Json:
        # Only some models accept `status`.
        result = {"toolUseId": call.id, "content": [{"text": text}]}
        return {"role": "user", "content": [{"toolResult": result}]}
