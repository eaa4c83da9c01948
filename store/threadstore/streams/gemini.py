"""Accumulate Gemini's `GenerateContentResponse` chunks, in the REST or the SDK spelling."""

import re
from typing import Any

from threadstore.messages.serialization import Json
from threadstore.streams.protocol import ProtocolAccumulator
from threadstore.streams.values import (
    append_text,
    copy_as_json,
    get_field,
    get_first_field,
    get_index,
    get_list,
    get_object,
    get_objects,
    get_string,
    remove_nulls,
)

_RESPONSE_FIELDS = ("candidates", "promptFeedback", "prompt_feedback", "usageMetadata", "usage_metadata")
_SIGNATURE_KEYS = frozenset({"thoughtSignature", "thought_signature"})
_TEXT_PART_KEYS = frozenset({"text", "thought"})
_CALL_STREAMING_KEYS = ("partialArgs", "partial_args", "willContinue", "will_continue")
_JSON_PATH_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})\]|\[['"](.*?)['"]\]""")


def _get_call(part: Json) -> Json:
    return get_object(part, "functionCall") or get_object(part, "function_call")


def _get_role(content: Any) -> str:
    return get_string(content, "role") or "model"


def _set_partial_argument(arguments: Json, fragment: Json) -> None:
    """Store one of Vertex AI's `partialArgs`, whose JSON path names a scalar in `arguments`."""
    path = get_string(fragment, "jsonPath") or get_string(fragment, "json_path")
    steps = [int(index) if index else name or quoted for name, index, quoted in _JSON_PATH_STEP.findall(path)]
    container: Any = arguments
    for step, next_step in zip(steps, [*steps[1:], None], strict=False):
        if isinstance(container, list) and isinstance(step, int) and step <= len(container):
            container[len(container) :] = [None] * (step == len(container))
        elif isinstance(container, dict) and isinstance(step, str):
            container.setdefault(step, None)
        else:
            return
        if next_step is not None:
            if container[step] is None:
                container[step] = [] if isinstance(next_step, int) else {}
            container = container[step]
        elif isinstance(text := get_first_field(fragment, "stringValue", "string_value"), str):
            append_text(container, step, text)
        else:
            names = ("numberValue", "number_value", "boolValue", "bool_value")
            container[step] = get_first_field(fragment, *names)


class GeminiAccumulator(ProtocolAccumulator):
    """Joins adjacent text fragments of the first candidate. A part with a signature is never merged."""

    def __init__(self) -> None:
        super().__init__()
        self._contents: list[Json] = []
        self._open_call_part: Json | None = None
        self._history_length = 0

    @staticmethod
    def matches_chunk(chunk: Any) -> bool:
        # LangChain's chunks have `usage_metadata` too.
        return get_first_field(chunk, *_RESPONSE_FIELDS) is not None and get_field(chunk, "type") is None

    def add_chunk(self, chunk: Any) -> None:
        self.model = get_first_field(chunk, "modelVersion", "model_version") or self.model
        self._add_automatic_responses(get_list(chunk, "automatic_function_calling_history"))
        feedback = get_first_field(chunk, "promptFeedback", "prompt_feedback")
        if block_reason := get_string(feedback, "blockReason") or get_string(feedback, "block_reason"):
            self.record_finish_reason(f"PROMPT_BLOCKED_{block_reason}")
        for list_index, candidate in enumerate(get_list(chunk, "candidates")):
            if get_index(candidate, "index", list_index) != 0:
                continue
            content = copy_as_json(get_field(candidate, "content"))
            for part in get_objects(content, "parts"):
                self._add_part(remove_nulls(part), _get_role(content))
            finish_reason = get_string(candidate, "finishReason") or get_string(candidate, "finish_reason")
            if finish_reason != "FINISH_REASON_UNSPECIFIED":
                self.record_finish_reason(finish_reason)

    def _add_automatic_responses(self, history: list[Any]) -> None:
        """Add the results of the Python functions that the SDK called, which it does not stream."""
        if len(history) > self._history_length and self.has_tool_calls(self._contents):
            for part in get_objects(copy_as_json(history[-1]), "parts"):
                fields = remove_nulls(part).items()
                self._add_part(
                    {key: remove_nulls(get_object(part, key)) or value for key, value in fields}, "user"
                )
            self.finish_reason, self.is_finished = None, False
        self._history_length = max(self._history_length, len(history))

    def _add_part(self, part: Json, role: str) -> None:
        if part.keys() <= _TEXT_PART_KEYS and not part.get("text"):
            return
        if not self._contents or self._contents[-1]["role"] != role:
            self._contents.append({"role": role, "parts": []})
        parts = self._contents[-1]["parts"]
        if "functionCall" in part or "function_call" in part:
            self._add_call_part(parts, part)
        elif (
            parts
            and part.keys() | parts[-1].keys() <= _TEXT_PART_KEYS
            and bool(part.get("thought")) == bool(parts[-1].get("thought"))
        ):
            append_text(parts[-1], "text", get_string(part, "text"))
        else:
            parts.append(part)

    def _add_call_part(self, parts: list[Json], part: Json) -> None:
        call = _get_call(part)
        fragments = get_objects(call, "partialArgs") or get_objects(call, "partial_args")
        will_continue = get_first_field(call, "willContinue", "will_continue")
        for key in [key for key, value in call.items() if value is None or key in _CALL_STREAMING_KEYS]:
            del call[key]
        if call.get("name"):
            parts.append(part)
            self._open_call_part = part
        if self._open_call_part is None:
            return
        self._open_call_part |= {key: part[key] for key in _SIGNATURE_KEYS & part.keys()}
        for fragment in fragments:
            _set_partial_argument(_get_call(self._open_call_part).setdefault("args", {}), fragment)
        if not will_continue:
            self._open_call_part = None

    def build_messages(self) -> list[Json]:
        # A call whose arguments are still streaming cannot be executed.
        return [
            {"role": content["role"], "parts": copy_as_json(parts)}
            for content in self._contents
            if (parts := [part for part in content["parts"] if part is not self._open_call_part])
        ]

    def has_tool_calls(self, messages: list[Json]) -> bool:
        return any(map(_get_call, get_objects(messages[-1:], 0, "parts")))
