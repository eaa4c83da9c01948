"""Content fingerprints: hashes that are equal for a message and a client's reformatted copy of it.

Tombstones store fingerprints, so the result for a given message must never change.
"""

import json
from base64 import b64encode
from typing import Any

from xxhash import xxh3_128_hexdigest

from threadstore.formats.registry import MessageStructure, analyze_message, get_value_at_path
from threadstore.messages.serialization import Json

_CHAT_FORMATS = ("plain", "openai-chat")
# The HTTP API sends bytes as base64, so a client's copy has that in their place.
_encode_canonical = json.JSONEncoder(sort_keys=True, default=lambda data: b64encode(data).decode()).encode


def compute_fingerprint(message: Json) -> str:
    """Hash the role, text, media, tool calls and tool results of a message in any format.

    Thinking, whitespace around the text, the formatting of arguments and all other fields are ignored. A
    message of an unknown format, or with none of these parts, is hashed whole.
    """
    structure = analyze_message(message)
    is_chat_reply = structure.role == "assistant" and structure.format.name in _CHAT_FORMATS
    canonical = _normalize_chat_reply(message) if is_chat_reply else _normalize_parts(message, structure)
    return xxh3_128_hexdigest(_encode_canonical(canonical).encode())


def _normalize_arguments(arguments: Any) -> Any:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments or {}
    except ValueError, RecursionError:
        return arguments.strip()


def _normalize_function(function: Any) -> Any:
    if not isinstance(function, dict):
        return function
    return [function.get("name"), _normalize_arguments(function.get("arguments"))]


def _normalize_chat_reply(reply: Json) -> list[Any]:
    """Return the canonical form of a Chat Completions reply, which 0.1.0's chat endpoint also stored."""
    content, calls = reply.get("content") or "", reply.get("tool_calls") or []
    if isinstance(content, list) and all(
        isinstance(block, dict) and isinstance(block.get("text"), str) for block in content
    ):
        content = "".join(block["text"] for block in content)
    if isinstance(calls, list):
        calls = [
            [call.get("id"), _normalize_function(call.get("function")), call.get("custom")]
            if isinstance(call, dict)
            else call
            for call in calls
        ]
    text = content.strip() if isinstance(content, str) else content
    return [text, calls, _normalize_function(reply.get("function_call"))]


def _normalize_parts(message: Json, structure: MessageStructure) -> Any:
    texts, calls, other_parts = [], [], []
    for part in structure.parts:
        value = get_value_at_path(message, part.path if part.value is None else part.value)
        if part.kind == "text" and isinstance(value, str):
            texts.append(value)
        elif part.kind == "call":
            calls.append([part.id, [part.name, _normalize_arguments(value)], None])
        elif part.kind == "result":
            # The text and content blocks of a result follow as parts of their own.
            is_structured = part.value is not None and not isinstance(value, str | list)
            other_parts.append([part.id, value if is_structured else None])
        elif part.kind not in ("thinking", "reasoning"):
            other_parts.append(_remove_cache_marker(value))
    if not (texts or calls or other_parts):
        return message
    if structure.role == "assistant" and not other_parts:
        # A client may reduce a reply in any format to its role and text, which is a Chat Completions reply.
        return ["".join(texts).strip(), calls, None]
    return [structure.role, "".join(texts).strip(), calls, other_parts]


def _remove_cache_marker(block: Any) -> Any:
    """Clients move `cache_control` from one block to another between requests."""
    if isinstance(block, dict):
        return {key: value for key, value in block.items() if key != "cache_control"}
    return block
