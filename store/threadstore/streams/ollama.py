"""Accumulate the chunks of Ollama's native chat API."""

from typing import Any

from threadstore.messages.serialization import Json
from threadstore.streams.protocol import ProtocolAccumulator
from threadstore.streams.values import append_text, copy_as_json, get_field, get_list, get_string


class OllamaAccumulator(ProtocolAccumulator):
    """Text arrives in fragments, and each tool call arrives complete."""

    def __init__(self) -> None:
        super().__init__()
        self._message: Json = {}

    @staticmethod
    def matches_chunk(chunk: Any) -> bool:
        return get_field(chunk, "done") is not None and get_field(chunk, "message") is not None

    def add_chunk(self, chunk: Any) -> None:
        self.model = get_string(chunk, "model") or self.model
        delta = get_field(chunk, "message")
        for key in ("content", "thinking"):
            if text := get_string(delta, key):
                append_text(self._message, key, text)
        for key in ("images", "tool_calls"):
            if items := get_list(delta, key):
                self._message.setdefault(key, []).extend(copy_as_json(items))
        self.record_finish_reason(get_string(chunk, "done_reason"))
        self.is_finished |= get_field(chunk, "done") is True

    def build_messages(self) -> list[Json]:
        return [{"role": "assistant", "content": ""} | copy_as_json(self._message)] if self._message else []

    def has_tool_calls(self, messages: list[Json]) -> bool:
        return "tool_calls" in self._message
