"""Accumulate the events of OpenAI's Responses API into output items."""

from typing import Any

from threadstore.messages.serialization import Json
from threadstore.streams.protocol import ProtocolAccumulator
from threadstore.streams.usage import is_client_call
from threadstore.streams.values import (
    append_text,
    copy_as_json,
    get_field,
    get_index,
    get_list,
    get_objects,
    get_string,
    try_extend_text,
)

_FINAL_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed")
_TEXT_EVENT_KEYS = frozenset(
    {
        "type",
        "sequence_number",
        "item_id",
        "output_index",
        "content_index",
        "delta",
        "logprobs",
        "obfuscation",
    }
)
_PART_TYPE_AND_KEY_BY_EVENT = {
    "response.output_text.delta": ("output_text", "text"),
    "response.refusal.delta": ("refusal", "refusal"),
}


class OpenAIResponsesAccumulator(ProtocolAccumulator):
    """Keeps each item as its last event gives it. Deltas matter only for a message that was interrupted."""

    def __init__(self) -> None:
        super().__init__()
        self._finished_items: dict[int, Json] = {}
        self._open_messages: dict[int, Json] = {}
        self._open_parts: dict[int, dict[int, Json]] = {}
        self._final_items: list[Json] = []
        self._indexes_by_id: dict[str, int] = {}
        self._last_index = -1

    @staticmethod
    def matches_chunk(chunk: Any) -> bool:
        return get_string(chunk, "type").startswith("response.") or get_field(chunk, "object") == "response"

    def add_chunk(self, chunk: Any) -> None:
        event_type = get_string(chunk, "type")
        if event_type in _PART_TYPE_AND_KEY_BY_EVENT:
            self._add_text_delta(chunk, *_PART_TYPE_AND_KEY_BY_EVENT[event_type])
        elif event_type in ("response.output_item.added", "response.output_item.done"):
            self._add_item(chunk, is_finished=event_type.endswith("done"))
        elif event_type in _FINAL_EVENT_TYPES:
            self._add_response(get_field(chunk, "response"), event_type.removeprefix("response."))
        elif event_type == "response.created":
            self.model = get_string(chunk, "response", "model") or None
        elif get_field(chunk, "object") == "response":
            self._add_response(chunk, get_string(chunk, "status") or "completed")

    def try_add_text_chunk(self, chunk: Json) -> bool:
        try:
            index = chunk["output_index"]
            return (
                chunk["type"] == "response.output_text.delta"
                and chunk.keys() <= _TEXT_EVENT_KEYS
                and self._indexes_by_id[chunk["item_id"]] == index
                and try_extend_text(self._open_parts[index][chunk["content_index"]], "text", chunk["delta"])
            )
        except KeyError, TypeError:
            return False

    def _add_response(self, response: Any, status: str) -> None:
        self.model = get_string(response, "model") or self.model
        self._final_items = get_objects(copy_as_json(get_list(response, "output")))
        self.record_finish_reason(get_string(response, "incomplete_details", "reason") or status)

    def _resolve_index(self, event: Any, item_id: str, default: int) -> int:
        index = get_index(event, "output_index", self._indexes_by_id.get(item_id, default))
        if item_id:
            self._indexes_by_id[item_id] = index
        self._last_index = max(self._last_index, index)
        return index

    def _add_item(self, event: Any, *, is_finished: bool) -> None:
        item = copy_as_json(get_field(event, "item"))
        if not isinstance(item, dict):
            return
        item_id = get_string(item, "id")
        continues_last_item = is_finished and not item_id and self._last_index not in self._finished_items
        index = self._resolve_index(event, item_id, self._last_index + (not continues_last_item))
        if is_finished:
            self._finished_items[index] = item
        elif item.get("type") == "message":
            self._open_messages[index] = item

    def _add_text_delta(self, event: Any, part_type: str, key: str) -> None:
        item_id = get_string(event, "item_id")
        index = self._resolve_index(event, item_id, max(self._last_index, 0))
        self._open_messages.setdefault(index, {"id": item_id} if item_id else {})
        empty_part: Json = {"type": part_type} | ({"annotations": []} if key == "text" else {})
        parts = self._open_parts.setdefault(index, {})
        part = parts.setdefault(get_index(event, "content_index", 0), empty_part)
        append_text(part, key, get_string(event, "delta"))

    def _collect_streamed_items(self) -> list[Json]:
        """Return the finished items and any partial message. A partial call cannot be executed."""
        status = "completed" if self.finish_reason == "completed" else "incomplete"
        items_by_index = {
            index: self._open_messages[index]
            | {"type": "message", "role": "assistant", "status": status, "content": list(parts.values())}
            for index, parts in self._open_parts.items()
        } | self._finished_items
        items = [items_by_index[index] for index in sorted(items_by_index)]
        # The API refuses a reasoning item without the item that followed it.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items

    def build_messages(self) -> list[Json]:
        # Some hosts leave `output` empty in the final event.
        items: list[Json] = copy_as_json(self._final_items or self._collect_streamed_items())
        for item in items:
            # The SDK's helpers add these fields, which the API refuses.
            item.pop("parsed_arguments", None)
            for part in get_objects(item, "content"):
                part.pop("parsed", None)
        return items

    def has_tool_calls(self, messages: list[Json]) -> bool:
        return any(is_client_call(item) or item.get("type") == "mcp_approval_request" for item in messages)
