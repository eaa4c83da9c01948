"""Accumulate the Vercel AI SDK's UI message stream into one `UIMessage`."""

from typing import Any
from uuid import uuid4

from threadstore.errors import InvalidArgument
from threadstore.messages.serialization import Json
from threadstore.streams.protocol import ProtocolAccumulator
from threadstore.streams.values import (
    append_text,
    copy_as_json,
    get_list,
    get_objects,
    get_string,
    remove_nulls,
)

_COMPLETE_PART_TYPES = frozenset(
    {"file", "reasoning-file", "source-url", "source-document", "custom", "steering-message"}
)
_CONTROL_TYPES = frozenset({"start", "start-step", "finish", "abort", "message-metadata"})
_TYPE_PREFIXES = ("text-", "reasoning-", "tool-", "data-")
_TOOL_STATES = {
    "tool-input-start": "input-streaming",
    "tool-input-available": "input-available",
    "tool-input-error": "output-error",
    "tool-output-available": "output-available",
    "tool-output-error": "output-error",
}


def _select_fields(chunk: Json, *names: str) -> Json:
    return {name: chunk[name] for name in names if chunk.get(name) is not None}


def _merge_metadata(current: Any, update: Any) -> Any:
    if not (isinstance(current, dict) and isinstance(update, dict)):
        return update
    return current | {key: _merge_metadata(current.get(key), value) for key, value in update.items()}


def _require_part(parts_by_id: dict[str, Json], chunk: Json, id_key: str) -> Json:
    part = parts_by_id.get(get_string(chunk, id_key))
    if part is None:
        raise InvalidArgument(
            f"The {chunk['type']} chunk has {id_key}={chunk.get(id_key)!r}, which no earlier chunk started."
        )
    return part


class VercelUIAccumulator(ProtocolAccumulator):
    """Builds the message that `useChat` shows. One part holds a tool call together with its result."""

    def __init__(self) -> None:
        super().__init__()
        self._message: Json = {"id": uuid4().hex, "role": "assistant"}
        self._parts: list[Json] = []
        self._step_offset = 0
        """The offset in `_parts` after the latest `step-start`."""
        self._text_parts: dict[tuple[str, str], Json] = {}
        self._data_parts: dict[tuple[str, str], Json] = {}
        self._tool_parts: dict[str, Json] = {}
        self._step_call_ids: set[str] = set()
        self._steps_by_call_id: dict[str, Json] = {}
        self._approval_parts: dict[str, Json] = {}

    @staticmethod
    def matches_chunk(chunk: Any) -> bool:
        chunk_type = get_string(chunk, "type")
        return chunk_type in _CONTROL_TYPES | _COMPLETE_PART_TYPES or chunk_type.startswith(_TYPE_PREFIXES)

    def add_chunk(self, chunk: Any) -> None:
        chunk = copy_as_json(chunk)
        chunk_type = get_string(chunk, "type")
        if chunk_type in _COMPLETE_PART_TYPES:
            self._parts.append(remove_nulls(chunk))
        elif chunk_type.startswith(("text-", "reasoning-")):
            self._add_text_chunk(chunk, *chunk_type.split("-", 1))
        elif chunk_type in _TOOL_STATES:
            self._update_tool_part(chunk, _TOOL_STATES[chunk_type])
        elif chunk_type.startswith("tool-"):
            self._add_tool_event(chunk)
        elif chunk_type.startswith("data-"):
            self._add_data_chunk(chunk)
        elif chunk_type.endswith("-step"):
            self._add_step_chunk(chunk)
        else:
            self._add_message_chunk(chunk)

    def _add_message_chunk(self, chunk: Json) -> None:
        if (metadata := chunk.get("messageMetadata")) is not None:
            self._message["metadata"] = _merge_metadata(self._message.get("metadata"), metadata)
        match chunk.get("type"):
            case "start" if chunk.get("messageId"):
                self._message["id"] = chunk["messageId"]
            case "finish" if self.finish_reason != "abort":
                self.record_finish_reason(get_string(chunk, "finishReason"))
                self.is_finished = True
            case "abort":
                self.record_finish_reason("abort")

    def _get_current_step(self) -> Json:
        return self._parts[self._step_offset - 1] if self._step_offset else {}

    def _add_step_chunk(self, chunk: Json) -> None:
        if chunk["type"] == "finish-step":
            for result in get_objects(chunk, "runningToolResults"):
                step = self._steps_by_call_id.get(get_string(result, "toolCallId"), {})
                step.setdefault("runningToolResults", []).append(result)
            if call_ids := get_list(chunk, "lateToolCallIds"):
                self._get_current_step().setdefault("lateToolCallIds", []).extend(call_ids)
            return
        self._step_call_ids.clear()
        if chunk["type"] == "start-step":
            self._parts.append({"type": "step-start"})
            self._step_offset = len(self._parts)
        elif chunk["type"] == "reset-step":
            for part in self._parts[self._step_offset :]:
                self._data_parts.pop((part["type"], get_string(part, "id")), None)
            del self._parts[self._step_offset :]
            self._text_parts.clear()

    def _add_text_chunk(self, chunk: Json, part_type: str, action: str) -> None:
        key = (part_type, get_string(chunk, "id"))
        if action == "start" or key not in self._text_parts:
            part: Json = {"type": part_type, "text": "", "state": "streaming"}
            self._text_parts[key] = part | (_select_fields(chunk, "id") if part_type == "reasoning" else {})
            self._parts.append(self._text_parts[key])
        part = self._text_parts[key]
        part |= _select_fields(chunk, "providerMetadata", "citations")
        if action == "delta":
            append_text(part, "text", get_string(chunk, "delta"))
        elif action == "end":
            self._text_parts.pop(key)["state"] = "done"

    def _add_data_chunk(self, chunk: Json) -> None:
        if chunk.get("transient"):
            return
        key = (chunk["type"], get_string(chunk, "id"))
        if key[1] and key in self._data_parts:
            self._data_parts[key]["data"] = chunk.get("data")
        else:
            self._data_parts[key] = chunk
            self._parts.append(chunk)

    def _update_tool_part(self, chunk: Json, state: str) -> None:
        call_id = get_string(chunk, "toolCallId")
        # A later step may reuse an id for a new call, or deliver the result of an earlier call.
        if chunk["type"].startswith("tool-input") and call_id not in self._step_call_ids:
            name = get_string(chunk, "toolName")
            header = {"type": "dynamic-tool", "toolName": name} if chunk.get("dynamic") else {}
            self._tool_parts[call_id] = (header or {"type": f"tool-{name}"}) | {"toolCallId": call_id}
            self._parts.append(self._tool_parts[call_id])
            self._step_call_ids.add(call_id)
            self._steps_by_call_id[call_id] = self._get_current_step()
        part = _require_part(self._tool_parts, chunk, "toolCallId")
        for key in ("output", "errorText", "rawInput", "inputEncoding", "preliminary"):
            part.pop(key, None)
        part["state"] = state
        part |= {key: chunk[key] for key in ("input", "output") if key in chunk}
        part |= _select_fields(
            chunk, "errorText", "inputEncoding", "preliminary", "title", "toolMetadata", "providerExecuted"
        )
        if (metadata := chunk.get("providerMetadata")) is not None:
            part["resultProviderMetadata" if state.startswith("output") else "callProviderMetadata"] = (
                metadata
            )

    def _add_tool_event(self, chunk: Json) -> None:
        if chunk["type"] == "tool-approval-response":
            part = _require_part(self._approval_parts, chunk, "approvalId")
            part |= {"state": "approval-responded"} | _select_fields(chunk, "providerExecuted")
            part["approval"] |= _select_fields(chunk, "approved", "reason")
            if chunk.get("providerMetadata") is not None:
                part["callProviderMetadata"] = chunk["providerMetadata"]
            return
        part = _require_part(self._tool_parts, chunk, "toolCallId")
        if chunk["type"] == "tool-input-delta":
            append_text(part, "rawInput", get_string(chunk, "inputTextDelta"))
        elif chunk["type"] == "tool-output-denied":
            part["state"] = "output-denied"
        elif chunk["type"] == "tool-approval-request":
            approval = {
                "id": chunk.get("approvalId"),
                "descriptor": chunk.get("approvalDescriptor"),
                "requestReason": chunk.get("reason"),
                "isAutomatic": chunk.get("isAutomatic") or None,
            } | _select_fields(chunk, "inputSchemaInput", "signature")
            part |= {"state": "approval-requested", "approval": remove_nulls(approval)}
            self._approval_parts[get_string(chunk, "approvalId")] = part

    def build_messages(self) -> list[Json]:
        if all(part["type"] == "step-start" for part in self._parts):
            return []
        return [copy_as_json(self._message | {"parts": self._parts})]

    def has_tool_calls(self, messages: list[Json]) -> bool:
        return any(part.get("state") in ("input-available", "approval-requested") for part in self._parts)
