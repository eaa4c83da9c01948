"""Accumulate the events of Bedrock's ConverseStream into the message that Converse would return."""

from typing import Any

from threadstore.messages.serialization import Json
from threadstore.streams.protocol import ProtocolAccumulator
from threadstore.streams.values import (
    append_text,
    copy_as_json,
    ensure_container,
    get_first_field,
    get_index,
    get_object,
    get_objects,
    get_string,
    parse_arguments,
)

_EVENT_KEYS = ("messageStart", "contentBlockStart", "contentBlockDelta", "messageStop", "stopReason")


def _merge_fragments(target: Json, delta: Json) -> None:
    """Concatenate the strings and bytes of `delta` onto those of `target`, at any depth."""
    for key, value in delta.items():
        if isinstance(value, str):
            append_text(target, key, value)
        elif isinstance(value, dict):
            _merge_fragments(ensure_container(target, key, dict), value)
        elif isinstance(value, list):
            ensure_container(target, key, list).extend(value)
        elif isinstance(value, bytes):
            target.setdefault(key, bytearray()).extend(value)


def _freeze_bytes(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _freeze_bytes(item) for key, item in value.items()}
    return bytes(value) if isinstance(value, bytearray) else value


def _build_block(block: Json, *, is_open: bool) -> Json | None:
    """Return accumulated deltas as a content block, or None if Converse would refuse that block."""
    if "text" in block or "citations" in block:
        text = {"text": block.get("text", "")}
        if "citations" in block:
            return {"citationsContent": {"content": [text], "citations": block["citations"]}}
        return text if text["text"] else None
    if call := get_object(block, "toolUse"):
        input_json = get_string(call, "input") or ("" if is_open else "{}")
        arguments = parse_arguments(input_json)
        return None if arguments is None else {"toolUse": call | {"input": arguments}}
    reasoning = get_object(block, "reasoningContent")
    if is_open and not reasoning.get("signature"):
        return None
    if reasoning and "redactedContent" not in reasoning:
        return {"reasoningContent": {"reasoningText": {"text": ""} | reasoning}}
    return block or None


class BedrockAccumulator(ProtocolAccumulator):
    """Only tool blocks and images have a start event, so any delta can open a block."""

    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int, Json] = {}
        self._closed_indexes: set[int] = set()
        self._complete_content: list[Json] = []

    @staticmethod
    def matches_chunk(chunk: Any) -> bool:
        return get_first_field(chunk, *_EVENT_KEYS) is not None

    def add_chunk(self, chunk: Any) -> None:
        chunk = copy_as_json(chunk)
        event = get_first_field(chunk, "contentBlockDelta", "contentBlockStart", "contentBlockStop")
        index = get_index(event, "contentBlockIndex", len(self._closed_indexes))
        if delta := get_object(event, "delta"):
            if "citation" in delta:
                delta = {"citations": [delta["citation"]]}
            elif "toolResult" in delta:
                delta = {"toolResult": {"content": delta["toolResult"]}}
            _merge_fragments(self._blocks.setdefault(index, {}), delta)
        elif start := get_object(event, "start"):
            self._blocks[index] = start
        elif "contentBlockStop" in chunk:
            self._closed_indexes.add(index)
        self._complete_content += get_objects(chunk, "output", "message", "content")
        self.record_finish_reason(
            get_string(chunk, "messageStop", "stopReason") or get_string(chunk, "stopReason")
        )

    def build_messages(self) -> list[Json]:
        content = copy_as_json(self._complete_content)
        for index in sorted(self._blocks):
            is_open = index not in self._closed_indexes and not self.is_finished
            if block := _build_block(_freeze_bytes(copy_as_json(self._blocks[index])), is_open=is_open):
                content.append(block)
        return [{"role": "assistant", "content": content}] if content else []

    def has_tool_calls(self, messages: list[Json]) -> bool:
        return any(
            "toolUse" in block and get_string(block, "toolUse", "type") != "server_tool_use"
            for block in get_objects(messages, 0, "content")
        )
