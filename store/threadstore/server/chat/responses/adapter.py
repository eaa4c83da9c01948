"""The adapter of Responses. It replaces the upstream's response and item ids with ids that we can resolve."""

import time
from typing import Any, override

from threadstore import Message, Run
from threadstore.messages.serialization import Json
from threadstore.server.chat.adapter import (
    ProtocolAdapter,
    build_destroyed_attempt_error,
    describe_error,
    replace_non_finite_numbers,
)
from threadstore.server.chat.object_ids import format_item_id
from threadstore.server.chat.request import ChatRequest, is_reply
from threadstore.server.chat.responses.objects import (
    RECORD_NAMESPACE,
    extract_result,
    render_response,
    render_stored_response,
)
from threadstore.server.conversations.items import get_id_prefix, render_item
from threadstore.server.encoding import encode_json_bytes
from threadstore.streams.openai_responses import OpenAIResponsesAccumulator

_STATEFUL_PARAMETERS = ("previous_response_id", "conversation", "background")


class ResponsesAdapter(ProtocolAdapter):
    """Items are stored as the upstream sent them, and the client's id for each is in the envelope."""

    path = "responses"
    preamble_types = ("response.created", "response.queued", "response.in_progress")
    last_event_types = ("response.completed", "response.incomplete")

    def __init__(self, request: ChatRequest, reply_id: str, record: Json) -> None:
        super().__init__(request, reply_id)
        self.accumulator = OpenAIResponsesAccumulator()
        self._record = record
        self._is_stored = record.get("store", True)
        self._upstream_response: Json = {}
        self._labels: dict[int, str] = {}
        self._indexes_by_upstream_id: dict[str, int] = {}
        self._stored_labels = ""

    @override
    def build_upstream_body(self, messages: list[Json]) -> Json:
        body = {key: value for key, value in self.request.body.items() if key not in _STATEFUL_PARAMETERS}
        # OpenAI infers this type, but llama.cpp refuses an assistant message without it.
        items = [
            {"type": "message"} | item if "type" not in item and is_reply(item) else item for item in messages
        ]
        return body | {"input": items, "store": False} | ({"stream": True} if self.request.stream else {})

    @staticmethod
    @override
    def build_prompt_body(messages: list[Json], max_tokens: int) -> Json:
        return {"input": messages, "store": False}

    @override
    def add_chunk(self, chunk: Json) -> None:
        if not self.request.stream and isinstance(chunk.get("output"), list):
            chunk.setdefault("object", "response")
        super().add_chunk(chunk)
        if isinstance(response := chunk.get("response") if self.request.stream else chunk, dict):
            self._upstream_response = response

    @override
    def build_opening_chunk(self) -> Json | None:
        # A client needs the id of a background response at once, in order to resume or cancel it.
        return self._build_created_chunk("queued") if self._record.get("background") else None

    @override
    def convert_event(self, raw: bytes, chunk: Json) -> bytes:
        if isinstance(upstream_id := chunk.get("item_id"), str):
            if self._is_stored:
                chunk["item_id"] = self._get_item_id(self._resolve_index(chunk, upstream_id), "msg")
        elif isinstance(item := chunk.get("item"), dict):
            if self._is_stored:
                index = self._resolve_index(chunk, str(item.get("id")))
                item["id"] = self._get_item_id(index, get_id_prefix(item))
        elif isinstance(chunk.get("response"), dict):
            if chunk.get("type") == "response.created" and self.event_count:
                return b""
            is_last = chunk.get("type") in self.last_event_types
            chunk["response"] = self._render_response(None if is_last else "in_progress")
        if "response_id" in chunk:
            chunk["response_id"] = self.reply_id
        return self.encode_chunk(self._number_chunk(chunk))

    @override
    def convert_response(self, content: bytes, body: Json) -> bytes:
        return encode_json_bytes(self._render_response(None))

    @override
    def build_messages(self, *, is_partial: bool) -> list[Message]:
        items = self.accumulator.build_messages()
        indexes = [self._indexes_by_upstream_id.get(str(item.get("id")), i) for i, item in enumerate(items)]
        if len(set(indexes)) < len(items):  # Some hosts give every item the same id.
            indexes = list(range(len(items)))
        fields: Json = {"protocol": self.path} | ({"model": model} if (model := self.request.model) else {})
        messages = [
            Message(
                replace_non_finite_numbers(item), self._get_item_id(index, get_id_prefix(item)), fields=fields
            )
            for index, item in zip(indexes, items, strict=True)
        ]
        self._stored_labels = " ".join(self._labels[index] for index in indexes)
        if messages and is_partial:
            messages[-1].fields = fields | {"output_labels": self._stored_labels}
        return messages

    @override
    def build_run_fields(self) -> Json | None:
        if not self.accumulator.is_finished:
            return None
        result = replace_non_finite_numbers(extract_result(self._upstream_response, self._record))
        return {"result": result, "output_labels": self._stored_labels}

    @override
    async def replay_reply(self, run: Run) -> list[Json]:
        record = await run.thread.metadata.get(RECORD_NAMESPACE, run.id)
        response = await render_stored_response(run, record) if isinstance(record, dict) else None
        if response is None or len(response["output"]) < len(run.fields.get("output_labels", "").split()):
            raise build_destroyed_attempt_error(run.thread.id)
        if not self.request.stream:
            return [response]
        chunks = [
            {"type": "response.created", "response": response | {"status": "in_progress", "output": []}}
        ]
        for index, item in enumerate(response["output"]):
            chunks += _build_item_chunks(index, item)
        final_type = "response.incomplete" if response["status"] == "incomplete" else "response.completed"
        return list(map(self._number_chunk, [*chunks, {"type": final_type, "response": response}]))

    @override
    def encode_error_event(self, error: Exception) -> bytes:
        _, description = describe_error(error)
        chunks = [] if self.event_count else [self._build_created_chunk("in_progress")]
        response = self._render_response("failed")
        response["error"] = {
            "code": description.get("code") or "server_error",
            "message": description["message"],
        }
        chunks.append(self._number_chunk({"type": "response.failed", "response": response}))
        return b"".join(map(self.encode_chunk, chunks))

    def _number_chunk(self, chunk: Json) -> Json:
        """Number events as the run does, so that `starting_after` is a run's sequence number."""
        chunk["sequence_number"] = self.event_count
        self.event_count += 1
        return chunk

    def _build_created_chunk(self, status: str) -> Json:
        return self._number_chunk({"type": "response.created", "response": self._render_response(status)})

    def _resolve_index(self, chunk: Json, upstream_id: str) -> int:
        index: Any = chunk.get("output_index")
        if type(index) is not int or index < 0:
            index = self._indexes_by_upstream_id.get(upstream_id, len(self._labels))
        self._indexes_by_upstream_id[upstream_id] = index
        return int(index)

    def _get_item_id(self, index: int, prefix: str) -> str:
        if (label := self._labels.get(index)) is None:
            label = self._labels[index] = f"{prefix}_{index}"
        return format_item_id(label, self.reply_id)

    def _render_response(self, status: str | None) -> Json:
        """Return the response with `status` and no output, or if that is None, as it has ended."""
        result, output = self._upstream_response, []
        if status is None:
            status = result.setdefault("status", "completed")
            result["completed_at"] = result.get("completed_at") or (
                int(time.time()) if status == "completed" else None
            )
            messages = self.build_messages(is_partial=False)
            output = [render_item(message) if self._is_stored else message.data for message in messages]
        return render_response(self.reply_id, self._record, result | {"status": status}, output)


def _build_item_chunks(index: int, item: Json) -> list[Json]:
    """Return the events that stream a stored item. Clients read text only from deltas."""
    is_message = item.get("type") == "message" and isinstance(item.get("content"), list)
    opened_item = item | {"content": [], "status": "in_progress"} if is_message else item
    chunks = [{"type": "response.output_item.added", "output_index": index, "item": opened_item}]
    for content_index, part in enumerate(item["content"] if is_message else ()):
        location = {"item_id": item["id"], "output_index": index, "content_index": content_index}
        is_text = isinstance(part, dict) and part.get("type") == "output_text"
        opened_part = part | {"text": ""} if is_text else part
        chunks.append({"type": "response.content_part.added", **location, "part": opened_part})
        if is_text:
            text = part.get("text", "")
            chunks.append({"type": "response.output_text.delta", **location, "delta": text, "logprobs": []})
            chunks.append({"type": "response.output_text.done", **location, "text": text, "logprobs": []})
        chunks.append({"type": "response.content_part.done", **location, "part": part})
    return [*chunks, {"type": "response.output_item.done", "output_index": index, "item": item}]
