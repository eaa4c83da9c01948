"""OpenAI Responses items."""

from collections.abc import Iterator
from typing import Any

from threadstore.formats.malformed import (
    MISSING_CALL_ID,
    MISSING_TOOL_NAME,
    is_json_object,
    remove_keys,
    replace_changed_values,
    to_argument_json,
    to_result_content,
)
from threadstore.formats.protocol import (
    Format,
    Part,
    Role,
    compute_text_id,
    get_string,
    has_block,
    iterate_objects,
    map_objects,
)
from threadstore.messages.serialization import Json, encode_json

_BLOCKS = frozenset({"input_text", "input_image", "input_file", "output_text"})
_SYSTEM_ITEMS = frozenset(
    {"additional_tools", "configuration_update", "compaction_trigger"}
    | {"reasoning_deadline", "current_time_reminder"}
)
_ITEMS = (
    _SYSTEM_ITEMS
    | {"reasoning", "compaction", "item_reference"}
    | {"mcp_list_tools", "mcp_approval_request", "mcp_approval_response"}
)
_SERVER_CALLS = frozenset({"program", "clock_call"})
_OUTPUT_KEYS = {"program_output": "result"} | {
    f"{tool}_call_output": "output"
    for tool in ("function", "custom_tool", "local_shell", "apply_patch", "video_metadata", "video_read")
}
"""Where each type of output item has a value that a string may replace."""
_SDK_ONLY_KEYS = frozenset({"parsed", "parsed_arguments"})
_CANONICAL_KEYS = frozenset({"type", "id", "call_id", "status", "name", "arguments", "output"})
_OUTPUT_PART = Part("text", ("output",), ("output",))
# The output of a computer call has to be a screenshot, so one pixel stands in for it.
_BLANK_SCREEN = {
    "type": "computer_screenshot",
    "image_url": "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR42mNgAAAAAgAB5Sfe/AAAAABJRU5ErkJggg==",
}


def _get_call_id(item: Json) -> str:
    """Return the id that pairs a call with its output. Most tools that the provider runs have none."""
    match item.get("type"):
        case "mcp_approval_request":
            return get_string(item, "id")
        case "mcp_approval_response":
            return get_string(item, "approval_request_id")
        case "local_shell_call_output":
            return get_string(item, "call_id") or get_string(item, "id")
    return get_string(item, "call_id")


def _iterate_settings(item: Json) -> Iterator[str]:
    """Yield a name for each setting in `item`. Tool changes accumulate, so each has its own name."""
    for key in ("reasoning", "text", "tools"):
        if (value := item.get(key)) is None:
            continue
        if key != "tools" and isinstance(value, dict):
            yield from (f"{key}.{name}" for name in value)
        else:
            yield compute_text_id(encode_json(value))


def find_canonical_item_parts(item: Json) -> tuple[Part, ...] | None:
    """Return the parts of a function call or a text output that needs no tidying. Otherwise return None."""
    kind, id, name = item.get("type"), item.get("call_id"), item.get("name")
    if type(id) is not str or not id or not item.keys() <= _CANONICAL_KEYS:
        return None
    if kind == "function_call_output" and type(item.get("output")) is str:
        return Part("result", (), ("output",), id), _OUTPUT_PART
    if kind == "function_call" and type(name) is str and name and is_json_object(item.get("arguments")):
        return (Part("call", (), ("arguments",), id, name),)
    return None


class OpenAIResponses(Format):
    name = "openai-responses"
    drops_malformed_parts = True
    splits_replies = True
    results_may_lag = True

    def recognises(self, message: Json) -> bool:
        kind = get_string(message, "type")
        if kind == "message":
            return "role" in message
        return bool(
            kind in _ITEMS
            or (kind and "call_id" in message)
            or (kind.endswith(("_call", "_call_output")) and "id" in message)
            or ("role" in message and ("phase" in message or has_block(message, _BLOCKS)))
        )

    def adopts(self, message: Json) -> bool:
        return bool(get_string(message, "type"))

    def role(self, message: Json) -> Role:
        kind = get_string(message, "type")
        if kind in _SYSTEM_ITEMS:
            return "system"
        is_result = kind.endswith(("_output", "_response")) and _get_call_id(message)
        return "tool" if is_result else super().role(message)

    def parts(self, message: Json) -> Iterator[Part]:
        kind, id = get_string(message, "type"), _get_call_id(message)
        if kind in ("", "message"):
            yield from super().parts(message)
        elif kind in ("reasoning", "compaction"):
            yield Part("reasoning" if kind == "reasoning" else "native", ())
        elif kind == "item_reference":
            yield Part("reference", ())
        elif kind in ("additional_tools", "configuration_update"):
            yield from (Part("setting", (), name=name) for name in [*_iterate_settings(message)] or [kind])
        elif self.role(message) == "tool":
            key = _OUTPUT_KEYS.get(kind)
            yield Part("result", (), None if key is None else (key,), id)
            yield from self._iterate_output_parts(kind, key or "output", message.get(key or "output"))
        elif id:
            value = {"function_call": ("arguments",), "custom_tool_call": ("input",)}.get(kind)
            stays_open = (
                message.get("async") is True or message.get("execution") == "server" or kind in _SERVER_CALLS
            )
            yield Part("call", (), value, id, get_string(message, "name") or kind, stays_open)
        elif kind == "image_generation_call" and message.get("result"):
            yield Part("media", ("result",), name="image")
        else:
            yield Part("other", ())

    def _iterate_output_parts(self, kind: str, key: str, output: Any) -> Iterator[Part]:
        if kind == "shell_call_output":
            for index, _ in iterate_objects(output):
                for stream in ("stdout", "stderr"):
                    yield Part("text", ("output", index, stream), ("output", index, stream))
        elif kind == "computer_call_output":
            if output != _BLANK_SCREEN:
                yield Part("media", ("output",), name="image")
        else:
            yield from self.content_parts(output, (key,))

    def refuses_empty(self, message: Json) -> bool:
        return not isinstance(message.get("content"), str | list)

    def must_be_last(self, message: Json) -> bool:
        return message.get("type") == "compaction_trigger"

    def tidy(self, message: Json) -> Json:
        match message.get("type"):
            case "function_call":
                arguments = message.get("arguments")
                # OpenAI accepts any string, but other hosts fail on the JSON of an interrupted stream.
                if not isinstance(arguments, str) or arguments.startswith("{"):
                    arguments = to_argument_json(arguments)
                return replace_changed_values(
                    remove_keys(message, _SDK_ONLY_KEYS),
                    call_id=get_string(message, "call_id") or MISSING_CALL_ID,
                    name=get_string(message, "name") or MISSING_TOOL_NAME,
                    arguments=arguments,
                )
            case "function_call_output" | "custom_tool_call_output":
                return replace_changed_values(message, output=to_result_content(message.get("output")))
        return map_objects(message, "content", lambda block: remove_keys(block, _SDK_ONLY_KEYS))

    def note(self, text: str, role: str, like: Json) -> Json:
        return {"role": role, "content": text}

    def placeholder(self, message: Json, media: Part, text: str) -> Any:
        if media.path == ("output",):
            return dict(_BLANK_SCREEN)
        return None if media.path == ("result",) else {"type": "input_text", "text": text}

    def answer(self, message: Json, call: Part, text: str) -> Json | None:
        kind = get_string(message, "type")
        output: Json = {"type": f"{kind}_output", "call_id": call.id, "output": text}
        match kind:
            case "function_call" | "custom_tool_call":
                return {**output, "caller": message["caller"]} if message.get("caller") else output
            case "video_metadata_call":
                return output
            case "video_read_call":
                return {**output, "execution": "client", "status": "completed"}
            case "apply_patch_call":
                return {**output, "status": "failed"}
            case "computer_call":
                return {**output, "output": dict(_BLANK_SCREEN)}
            case "shell_call":
                failure = {"stdout": "", "stderr": text, "outcome": {"type": "exit", "exit_code": 1}}
                return {**output, "output": [failure]}
            case "local_shell_call":
                return {"type": output["type"], "id": call.id, "output": text}
            case "tool_search_call":
                return {"type": "tool_search_output", "call_id": call.id, "execution": "client", "tools": []}
        return None
