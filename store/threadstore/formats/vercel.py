"""The Vercel AI SDK's `ModelMessage` and `UIMessage`."""

from collections.abc import Iterator
from typing import Any

from threadstore.formats.malformed import MISSING_CALL_ID, MISSING_TOOL_NAME, replace_changed_values
from threadstore.formats.media import detect_media_kind
from threadstore.formats.protocol import (
    Format,
    Part,
    Path,
    build_note_id,
    get_string,
    iterate_json_parts,
    iterate_objects,
    map_objects,
)
from threadstore.messages.serialization import Json

_TOOL_BLOCKS = ("tool-call", "tool-result")
_APPROVAL_BLOCKS = ("tool-approval-request", "tool-approval-response")
_APPROVAL_PREFIX = "approval:"  # An approval pairs with its response, independently of the call.
_OUTPUT_TYPES = ("text", "json", "error-text", "error-json", "content")
_MODEL_BLOCK_KEYS = frozenset(
    {"providerOptions", "toolCallId", "toolName", "approvalId", "image", "mediaType"}
)
_SIGNING_PROVIDERS = ("anthropic", "bedrock", "amazonBedrock")
_UI_PARTS = frozenset(
    {"text", "reasoning", "file", "reasoning-file", "source-url", "source-document", "step-start"}
    | {"dynamic-tool", "custom", "steering-message"}
)
_RESULT_KEY_BY_STATE = {"output-available": "output", "output-error": "errorText", "output-denied": None}


def _is_model_block(block: Json) -> bool:
    kind = block.get("type")
    if kind == "reasoning" and "text" in block:
        return True
    return not _MODEL_BLOCK_KEYS.isdisjoint(block) and (
        "providerOptions" in block
        or kind in _TOOL_BLOCKS
        or kind in _APPROVAL_BLOCKS
        or (kind == "image" and "image" in block)
        or (kind in ("file", "reasoning-file") and "mediaType" in block)
    )


def _build_reasoning_part(provider_data: Any, path: Path) -> Part:
    is_signed = any(
        get_string(provider_data, provider, key)
        for provider in _SIGNING_PROVIDERS
        for key in ("signature", "redactedData")
    )
    return Part("thinking" if is_signed else "reasoning", path)


def _is_usable_block(block: Any) -> bool:
    """Return False if `block` has no type, or is a text without a string, which the SDK's schemas reject."""
    kind = get_string(block, "type")
    return isinstance(block.get("text"), str) if kind in ("text", "reasoning") else bool(kind)


def _tidy_model_block(block: Json) -> Json:
    """Return `block` with the id, name and tagged `output` that the SDK requires of a call or a result."""
    if block["type"] not in _TOOL_BLOCKS:
        return block
    values: Json = {
        "toolCallId": get_string(block, "toolCallId") or MISSING_CALL_ID,
        "toolName": get_string(block, "toolName") or MISSING_TOOL_NAME,
    }
    if block["type"] == "tool-result" and "result" not in block:
        output: Any = block.get("output")
        kind = get_string(output, "type")
        if not (kind == "execution-denied" or (kind in _OUTPUT_TYPES and "value" in output)):
            values["output"] = {"type": "text" if isinstance(output, str) else "json", "value": output}
    return replace_changed_values(block, **values)


class VercelModel(Format):
    name = "vercel-model"
    drops_malformed_parts = True

    def recognises(self, message: Json) -> bool:
        content = message.get("content")
        if isinstance(content, list):
            has_own_field = (
                "providerOptions" in message
                or (not content and message.get("role") == "tool")
                or any(isinstance(block, dict) and _is_model_block(block) for block in content)
            )
        else:
            has_own_field = "providerOptions" in message and isinstance(content, str)
        return (
            has_own_field
            and message.get("role") in ("system", "user", "assistant", "tool")
            and message.keys().isdisjoint(("type", "tool_calls", "tool_call_id", "toolCalls", "toolCallId"))
        )

    def parts(self, message: Json) -> Iterator[Part]:
        if message["role"] != "tool" or isinstance(message["content"], str):
            yield from super().parts(message)
            return
        # A result in any other message is of a tool that the provider ran.
        for index, block in iterate_objects(message["content"]):
            path, kind = ("content", index), block.get("type")
            if kind == "tool-result":
                yield from self._iterate_result_parts(block, path)
            elif kind == "tool-approval-response":
                yield Part("result", path, None, _APPROVAL_PREFIX + get_string(block, "approvalId"), kind)
            else:
                yield Part("other", path)

    def _iterate_result_parts(self, block: Json, path: Path) -> Iterator[Part]:
        output, id, name = block.get("output"), get_string(block, "toolCallId"), get_string(block, "toolName")
        kind = get_string(output, "type")
        value_path: Path
        if isinstance(output, dict) and kind:
            key = "reason" if kind == "execution-denied" else "value"
            value, value_path = output.get(key), (*path, "output", key)
        else:
            key = "output" if "output" in block else "result"  # `result` is the key of AI SDK 4.
            value, value_path = block.get(key), (*path, key)
        yield Part("result", path, value_path, id, name)
        yield from (self.content_parts if kind == "content" else iterate_json_parts)(value, value_path)

    def block_parts(self, block: Json, path: Path) -> Iterator[Part]:
        match block.get("type"):
            case "tool-call" if block.get("providerExecuted"):
                yield Part("other", path, id=get_string(block, "toolCallId"), stays_open=True)
            case "tool-result":
                yield Part("other", path, id=get_string(block, "toolCallId"))
            case "tool-call":
                key = "args" if "args" in block else "input"
                id, name = get_string(block, "toolCallId"), get_string(block, "toolName")
                yield Part("call", path, (*path, key), id, name)
            case "tool-approval-request" as kind:
                yield Part("call", path, None, _APPROVAL_PREFIX + get_string(block, "approvalId"), kind)
            case "reasoning":
                yield _build_reasoning_part(block.get("providerOptions"), path)
            case "file" if get_string(block, "data", "text"):
                yield Part("text", path, (*path, "data", "text"))
            case _:
                yield from super().block_parts(block, path)

    def tidy(self, message: Json) -> Json:
        content = message.get("content")
        if not isinstance(content, list):
            return message
        objects = ({"type": "text", "text": block} if isinstance(block, str) else block for block in content)
        blocks = [_tidy_model_block(block) for block in objects if _is_usable_block(block)]
        return message if blocks == content else {**message, "content": blocks}

    def note(self, text: str, role: str, like: Json) -> Json:
        # By default the SDK throws for a system message among the messages.
        return {"role": "assistant" if role == "assistant" else "user", "content": text}

    def replace_value(self, message: Json, part: Part, text: str) -> dict[Path, Any]:
        changes = super().replace_value(message, part, text)
        if part.kind == "result" and part.value == (*part.path, "output", "value"):
            is_error = message["content"][part.path[1]]["output"]["type"].startswith("error")
            changes[(*part.path, "output", "type")] = "error-text" if is_error else "text"
        return changes

    def answer(self, message: Json, call: Part, text: str) -> Json | None:
        if call.value is None:
            return None  # An approval needs no response once its call has a result.
        result = {"type": "tool-result", "toolCallId": call.id, "toolName": call.name}
        return {"role": "tool", "content": [{**result, "output": {"type": "error-text", "value": text}}]}


def _is_ui_part(part: Any) -> bool:
    # TanStack's parts have `content` or `source`, and its tool-call has no `toolCallId`.
    if not isinstance(part, dict) or "content" in part or "source" in part:
        return False
    kind = get_string(part, "type")
    return (
        kind in _UI_PARTS or kind.startswith("data-") or (kind.startswith("tool-") and "toolCallId" in part)
    )


def _needs_result(part: Json) -> bool:
    """Return True if `convertToModelMessages` would send the call in `part` without a result."""
    approval, state = part.get("approval"), part.get("state")
    is_approved = state == "approval-responded" and isinstance(approval, dict) and approval.get("approved")
    return bool(state == "input-available" or is_approved) and not part.get("providerExecuted")


class VercelUI(Format):
    name = "vercel-ui"
    accepts_plain_messages = False
    drops_malformed_parts = True
    embeds_results = True

    def recognises(self, message: Json) -> bool:
        parts = message.get("parts")
        return (
            isinstance(parts, list)
            and message.get("role") in ("system", "user", "assistant")
            and "content" not in message
            # A part type of a later release passes through, unless it has the keys of TanStack's.
            and (any(map(_is_ui_part, parts)) or not parts)
            and not any(
                isinstance(part, dict) and ("content" in part or "arguments" in part) for part in parts
            )
        )

    def parts(self, message: Json) -> Iterator[Part]:
        for index, part in iterate_objects(message["parts"]):
            yield from self.block_parts(part, ("parts", index))

    def block_parts(self, block: Json, path: Path) -> Iterator[Part]:
        kind = get_string(block, "type")
        if kind == "text":
            yield Part("text", path, (*path, "text"))
        elif kind == "dynamic-tool" or kind.startswith("tool-"):
            id = get_string(block, "toolCallId")
            name = get_string(block, "toolName") if kind == "dynamic-tool" else kind.removeprefix("tool-")
            yield Part("call", path, (*path, "input"), id, name)
            if (state := get_string(block, "state")) in _RESULT_KEY_BY_STATE:
                # Only its provider can convert the output of a tool that the provider ran.
                key = _RESULT_KEY_BY_STATE[state]
                if key is None or block.get("providerExecuted"):
                    yield Part("result", path, None, id, name)
                    yield from [Part("other", (*path, key))] if key else ()
                else:
                    yield Part("result", path, (*path, key), id, name)
                    yield from iterate_json_parts(block.get(key), (*path, key))
        elif kind == "reasoning":
            yield _build_reasoning_part(block.get("providerMetadata"), path)
        elif kind == "steering-message":
            for index, part in iterate_objects(block.get("parts")):
                yield from self.block_parts(part, (*path, "parts", index))
        elif media_kind := detect_media_kind(block):
            yield Part("media", path, name=media_kind)
        elif kind != "step-start":
            yield Part("other", path)

    def tidy(self, message: Json) -> Json:
        if not isinstance(parts := message.get("parts"), list):
            return message
        return replace_changed_values(message, parts=list(filter(_is_usable_block, parts)))

    def note(self, text: str, role: str, like: Json) -> Json:
        role = "assistant" if role == "assistant" else "user"
        return {
            "id": build_note_id(text, role, like),
            "role": role,
            "parts": [{"type": "text", "text": text}],
        }

    def count_unread_results(self, message: Json, results: tuple[Part, ...]) -> int:
        step_starts = (
            index for index, part in iterate_objects(message["parts"]) if part.get("type") == "step-start"
        )
        last_step_path = ("parts", max(step_starts, default=-1))
        return sum(result.path > last_step_path for result in results)

    def close_calls(self, message: Json, text: str) -> Json:
        # The step of an asynchronous tool has a result that says that it is running.
        running_ids = {
            get_string(result, "toolCallId")
            for _, step in iterate_objects(message["parts"])
            for _, result in iterate_objects(step.get("runningToolResults"))
        }

        def close_call(part: Json) -> Json:
            is_abandoned = _needs_result(part) and get_string(part, "toolCallId") not in running_ids
            return {**part, "state": "output-error", "errorText": text} if is_abandoned else part

        return map_objects(message, "parts", close_call)
