"""Convert a message that interleaves text, reasoning and tool use to valid OpenAI chat messages."""

import re
from collections import defaultdict, deque
from typing import Any, Literal, NamedTuple

from threadstore.formats.malformed import MISSING_TOOL_NAME, to_argument_json
from threadstore.formats.protocol import compute_text_id
from threadstore.messages.serialization import Json, encode_json
from threadstore.transfer.sources.tree import ConvertedMessage
from threadstore.transfer.sources.values import omit_keys

_INVALID_NAME_CHARACTER = re.compile(r"[^A-Za-z0-9_-]")
_MAX_NAME_LENGTH = 64


class Block(NamedTuple):
    """One part of a message in an export."""

    kind: Literal["text", "hidden", "call", "result"]
    original: Any
    """The part as it was exported, or None if another block has it."""
    value: Any = ""
    """The text, a call's arguments, or a result's output."""
    tool_name: str = ""
    call_id: str = ""
    """The export's id that pairs a call with its result. Without one, they pair by `tool_name`, in order."""


def render_file(name: Any, kind: str = "file") -> str:
    """Return the placeholder for a file that the message refers to."""
    return f"[{kind}: {name}]" if name else f"[{kind}]"


def convert_blocks(
    role: str, blocks: list[Block], message_id: str, original: Json, content_keys: tuple[str, ...]
) -> list[ConvertedMessage]:
    """Return one message, or none if `blocks` has nothing visible, or several if it has tool calls.

    Each of several messages keeps the originals of its own blocks only, under the first of `content_keys`,
    so that erasing a tool result leaves no copy in the reply. The first also keeps the other keys.
    """
    call_ids = _pair_calls(blocks, message_id) if role == "assistant" else {}
    converted: list[tuple[Json, list[Any]]] = []
    texts: list[str] = []
    originals: list[Any] = []

    def add_message(data: Json, block_originals: list[Any]) -> None:
        converted.append((data, [value for value in block_originals if value is not None]))

    result_blocks = {call_ids[index]: blocks[index] for index in call_ids if blocks[index].kind == "result"}
    for index, block in enumerate(blocks):
        if block.kind == "result" and index in call_ids:
            continue
        originals.append(block.original)
        if block.kind == "text" and block.value.strip():
            texts.append(block.value)
        elif call_id := call_ids.get(index):
            result = result_blocks[call_id]
            calls = [build_tool_call(call_id, block.tool_name, block.value)]
            add_message({"role": role, "content": "\n\n".join(texts) or None, "tool_calls": calls}, originals)
            output = result.value if isinstance(result.value, str) else encode_json(result.value)
            add_message({"role": "tool", "tool_call_id": call_id, "content": output}, [result.original])
            texts, originals = [], []
    if texts:
        add_message({"role": role, "content": "\n\n".join(texts)}, originals)
    elif converted:
        converted[-1][1].extend(value for value in originals if value is not None)
    if len(converted) == 1:
        return [ConvertedMessage(converted[0][0], original)]
    other_keys = omit_keys(original, *content_keys)
    return [
        ConvertedMessage(data, ({} if index else other_keys) | {content_keys[0]: block_originals})
        for index, (data, block_originals) in enumerate(converted)
    ]


def build_call_id(message_id: str, index: int) -> str:
    """Return a stable id. An export's own ids may be missing, repeated, or too long for a provider."""
    return f"call_{compute_text_id(f'{message_id}/{index}')}"


def build_tool_call(call_id: str, name: str, arguments: Any) -> Json:
    name = _INVALID_NAME_CHARACTER.sub("_", name)[:_MAX_NAME_LENGTH] or MISSING_TOOL_NAME
    function = {"name": name, "arguments": to_argument_json(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def _pair_calls(blocks: list[Block], message_id: str) -> dict[int, str]:
    """Return the call id of each paired call and result, by index. Providers reject unpaired ones."""
    call_ids = {}
    open_calls: dict[str, deque[int]] = defaultdict(deque)
    for index, block in enumerate(blocks):
        key = block.call_id or block.tool_name
        if block.kind == "call":
            open_calls[key].append(index)
        elif block.kind == "result" and open_calls[key]:
            call_index = open_calls[key].popleft()
            call_ids[call_index] = call_ids[index] = build_call_id(message_id, call_index)
    return call_ids
