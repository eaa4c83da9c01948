"""Accumulate the events of Anthropic's Messages API into one assistant message."""

from typing import Any

from threadstore.messages.serialization import Json
from threadstore.streams.protocol import ProtocolAccumulator
from threadstore.streams.values import (
    append_text,
    copy_as_json,
    get_field,
    get_index,
    get_list,
    get_objects,
    get_string,
    parse_arguments,
    try_extend_text,
)

_EVENT_TYPES = frozenset(
    {"message", "message_start", "message_delta", "content_block_start", "content_block_delta"}
)
_DELTA_EVENT_KEYS = frozenset({"type", "index", "delta"})
_TEXT_KEYS_BY_DELTA_TYPE = {"text_delta": "text", "thinking_delta": "thinking"}


class AnthropicAccumulator(ProtocolAccumulator):
    """Ignores the events that the SDK's `messages.stream` derives from the raw ones."""

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[Json] = []
        self._offsets_by_index: dict[int, int] = {}
        self._input_fragments: dict[int, list[str]] = {}
        self._open_offsets: set[int] = set()
        self._discarded_offsets: set[int] = set()

    @staticmethod
    def matches_chunk(chunk: Any) -> bool:
        return get_string(chunk, "type") in _EVENT_TYPES

    def add_chunk(self, chunk: Any) -> None:
        match get_string(chunk, "type"):
            case "content_block_delta":
                self._add_delta(chunk, copy_as_json(get_field(chunk, "delta")))
            case "content_block_start":
                self._start_block(chunk, copy_as_json(get_field(chunk, "content_block")))
            case "content_block_stop" if (offset := self._find_offset(chunk)) is not None:
                self._open_offsets.discard(offset)
                if get_field(chunk, "incomplete"):
                    self._discarded_offsets.add(offset)
            case "message_start":
                self._add_message(get_field(chunk, "message"))
            case "message":
                self._add_message(chunk)
                self.is_finished = True
            case "message_delta":
                self.record_finish_reason(get_string(chunk, "delta", "stop_reason"))
            case "message_stop":
                self.is_finished = True

    def try_add_text_chunk(self, chunk: Json) -> bool:
        try:
            delta = chunk["delta"]
            key = _TEXT_KEYS_BY_DELTA_TYPE[delta["type"]]
            return (
                chunk.keys() == _DELTA_EVENT_KEYS
                and chunk["type"] == "content_block_delta"
                and try_extend_text(self._blocks[self._offsets_by_index[chunk["index"]]], key, delta[key])
            )
        except KeyError, TypeError:
            return False

    def _add_message(self, message: Any) -> None:
        self.model = get_string(message, "model") or None
        self._blocks += get_objects(copy_as_json(get_list(message, "content")))
        self.record_finish_reason(get_string(message, "stop_reason"))

    def _find_offset(self, event: Any) -> int | None:
        if type(index := get_field(event, "index")) is int:
            return self._offsets_by_index.get(index)
        return len(self._blocks) - 1 if self._blocks else None

    def _start_block(self, event: Any, block: Any) -> int:
        offset = len(self._blocks)
        self._offsets_by_index[get_index(event, "index", offset)] = offset
        self._open_offsets.add(offset)
        self._blocks.append(block if isinstance(block, dict) else {})
        if get_field(block, "type") == "fallback":
            self.model = get_string(block, "to", "model") or self.model
        return offset

    def _add_delta(self, event: Any, delta: Any) -> None:
        delta_type, offset = get_string(delta, "type"), self._find_offset(event)
        if key := _TEXT_KEYS_BY_DELTA_TYPE.get(delta_type):
            if offset is None:
                offset = self._start_block(event, {"type": key})
            append_text(self._blocks[offset], key, get_string(delta, key))
        elif offset is None:
            return
        elif delta_type == "input_json_delta":
            self._input_fragments.setdefault(offset, []).append(get_string(delta, "partial_json"))
        elif delta_type == "citations_delta":
            citations = self._blocks[offset]["citations"] = get_list(self._blocks[offset], "citations")
            citations.append(delta.get("citation"))
        elif delta_type in ("signature_delta", "compaction_delta"):
            self._blocks[offset] |= {key: value for key, value in delta.items() if key != "type"}

    def _build_block(self, offset: int) -> Json | None:
        """Return the block at `offset`, or None if it is incomplete or empty, so that the API refuses it."""
        block: Json = copy_as_json(self._blocks[offset])
        block.pop("parsed_output", None)
        is_open = offset in self._open_offsets and not self.is_finished
        if input_json := "".join(self._input_fragments.get(offset, ())):
            block["input"] = parse_arguments(input_json)
            return None if block["input"] is None else block
        if block.get("type") == "text":
            return block if block.get("text") else None
        return None if not block or (is_open and not block.get("signature")) else block

    def build_messages(self) -> list[Json]:
        offsets = (offset for offset in range(len(self._blocks)) if offset not in self._discarded_offsets)
        content = [block for block in map(self._build_block, offsets) if block is not None]
        return [{"role": "assistant", "content": content}] if content else []

    def has_tool_calls(self, messages: list[Json]) -> bool:
        return any(block.get("type") == "tool_use" for block in get_objects(messages, 0, "content"))
