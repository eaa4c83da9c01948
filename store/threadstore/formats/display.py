"""Normalize a message of any format into the parts that a user interface shows."""

import json
import re
from base64 import b64encode
from collections.abc import Iterator
from dataclasses import dataclass, replace
from textwrap import indent
from typing import Any, Literal

from threadstore.formats.protocol import Part, get_string
from threadstore.formats.registry import (
    analyze_message,
    find_parts_outside_results,
    get_value_at_path,
    group_parts_by_result,
)
from threadstore.formats.text import elide_encoded_data
from threadstore.messages.serialization import Json

# A `Format` locates each part. These keys, which the formats do not disagree on, locate its content.
_REASONING_KEYS = ("thinking", "reasoningContent", "reasoningText", "summary", "reasoning", "text", "content")
_REASONING_FIELDS = ("reasoning_content", "reasoning")
"""Chat Completions servers add these fields to a reply. They are not parts, because no model reads them."""
_MEDIA_SOURCE_KEYS = (
    *("source", "image_url", "image", "inlineData", "inline_data", "fileData", "file_data", "file"),
    *("guardContent", "document", "video", "audio", "input_audio", "content", "s3Location"),
    *("data", "base64", "bytes", "value", "url", "uri", "file_url", "fileUri", "file_uri"),
)
_MEDIA_TYPE_KEYS = ("media_type", "mime_type", "mimeType", "mediaType")
_IMAGE_SIGNATURES = {"iVBOR": "image/png", "/9j/": "image/jpeg", "R0lGOD": "image/gif", "UklGR": "image/webp"}
_ERROR_STATES = ("error", "failed", "denied", "output-error", "output-denied", "retry-prompt")
_ERROR_OUTPUT_TYPES = ("error-text", "error-json", "execution-denied")
_CALL_ENVELOPE_KEYS = frozenset({"type", "id", "call_id", "name", "status"})
_URL = re.compile("[a-z][a-z0-9+.-]*:", re.IGNORECASE)
_BASE64 = re.compile("[A-Za-z0-9+/_-]+={0,2}")


@dataclass(frozen=True, slots=True)
class DisplayPart:
    """One part of a message, which is the same in every format."""

    kind: Literal["text", "reasoning", "call", "result", "media", "other"]
    """`text`, `reasoning`, `call`, `result`, `media` or `other`."""
    text: str = ""
    """Plain text. A call has one `name: value` entry per argument, and `other` has JSON. Empty for media,
    and for reasoning that the provider encrypted."""
    name: str = ""
    """The tool's name where the message gives it, the kind of media, or the type of an `other` part."""
    id: str = ""
    """The id that pairs a call with its result."""
    is_error: bool = False
    """Whether the message marks this result as a failure."""
    url: str = ""
    """For media, a `data:` URL or the address that the message gives. Empty for a provider's file id."""


def extract_display_parts(message: Json) -> list[DisplayPart]:
    """Return the text, reasoning, tool calls, results and media of a message, for a user interface.

    Args:
        message: A JSON object in any format.

    Returns:
        The parts in order. The media in a result follows that result. A message of an unknown format is
        one `other` part.
    """
    structure = analyze_message(message)
    if structure.role == "unknown":
        return [DisplayPart("other", _format_value(message), get_string(message, "type"))]
    extras = get_value_at_path(message, ("data", "additional_kwargs")) or message
    reasoning = next(filter(None, (get_string(extras, key) for key in _REASONING_FIELDS)), "")
    display_parts = [DisplayPart("reasoning", reasoning)] if reasoning else []
    outside_parts = set(find_parts_outside_results(structure.parts))
    nested_parts = group_parts_by_result(structure.parts)
    for part in structure.parts:
        if part.kind == "result":
            display_parts += _convert_result(message, part, nested_parts[part])
        elif part in outside_parts:
            display_part = _convert_part(message, part)
            if display_part.text or display_part.kind != "text":
                display_parts.append(display_part)
    return display_parts


def _convert_part(message: Json, part: Part) -> DisplayPart:
    block = get_value_at_path(message, part.path)
    value = block if part.value is None else get_value_at_path(message, part.value)
    block_type = get_string(block, "type") or get_string(block, "part_kind")
    if part.kind in ("thinking", "reasoning") or (part.kind == "other" and block_type == "reasoning"):
        return DisplayPart("reasoning", "\n\n".join(_iterate_reasoning_text(block)))
    match part.kind:
        case "text" | "system":
            return DisplayPart("text", _format_value(value))
        case "media":
            return DisplayPart("media", name=part.name, url=_find_media_url(block, ""))
        case "call":
            if part.value is None and isinstance(value, dict):
                value = {key: item for key, item in value.items() if key not in _CALL_ENVELOPE_KEYS}
            return DisplayPart("call", _format_arguments(value), part.name, part.id)
    # Gemini and Bedrock name a block's type by its key.
    keys = [key for key, item in block.items() if item is not None] if isinstance(block, dict) else []
    name = block_type or next(iter(keys), str((part.kind, *part.path)[-1]))
    return DisplayPart("other", _format_value(value), name, part.id)


def _convert_result(message: Json, result: Part, nested_parts: list[Part]) -> list[DisplayPart]:
    block = get_value_at_path(message, result.path)
    converted = [_convert_part(message, part) for part in nested_parts]
    if converted:
        text = "\n".join(part.text for part in converted if part.text)
    else:
        text = _format_value(block if result.value is None else get_value_at_path(message, result.value))
    media = [replace(part, id=result.id) for part in converted if part.kind == "media"]
    return [DisplayPart("result", text, result.name, result.id, _is_error(block)), *media]


def _is_error(result: Any) -> bool:
    if not isinstance(result, dict):
        return False
    # Bedrock, LangChain and Gemini nest the result under one key.
    for key in ("toolResult", "data", "functionResponse", "function_response"):
        if isinstance(result.get(key), dict):
            result = result[key]
            break
    output = result.get("output")
    return bool(
        result.get("is_error") is True
        or result.get("isError") is True
        or result.get("error")
        or get_value_at_path(result, ("response", "error"))
        or any(
            get_string(result, key) in _ERROR_STATES for key in ("status", "state", "outcome", "part_kind")
        )
        or get_string(output, "type") in _ERROR_OUTPUT_TYPES
        or (
            result.get("type") == "shell_call_output"
            and isinstance(output, list)
            and any(get_value_at_path(item, ("outcome", "exit_code")) for item in output)
        )
    )


def _iterate_reasoning_text(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_reasoning_text(item)
    elif isinstance(value, dict):
        for key in _REASONING_KEYS:
            yield from _iterate_reasoning_text(value.get(key))


def _find_media_url(value: Any, media_type: str) -> str:
    if isinstance(value, dict):
        media_type = next(filter(None, (get_string(value, key) for key in _MEDIA_TYPE_KEYS)), media_type)
        return next(
            filter(None, (_find_media_url(value.get(key), media_type) for key in _MEDIA_SOURCE_KEYS)), ""
        )
    if isinstance(value, bytes):
        value = b64encode(value).decode()
    if not isinstance(value, str) or not (_URL.match(value) or _BASE64.fullmatch(value)):
        return ""
    if _URL.match(value):
        return value
    encoded = value.replace("-", "+").replace("_", "/")
    detected_types = (name for prefix, name in _IMAGE_SIGNATURES.items() if encoded.startswith(prefix))
    return f"data:{media_type or next(detected_types, 'application/octet-stream')};base64,{encoded}"


def _format_value(value: Any, indent_width: int | None = 2) -> str:
    if isinstance(value, str | None):
        return value or ""
    text = json.dumps(value, ensure_ascii=False, indent=indent_width, default=_describe_bytes)
    return elide_encoded_data(text, lambda length: f"[{length:,} characters of base64]")


def _describe_bytes(value: bytes) -> str:
    return f"[{len(value):,} bytes]"


def _format_arguments(arguments: Any) -> str:
    """Return one entry per argument, with strings unescaped. Anything but a JSON object is unchanged."""
    try:
        decoded = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(decoded, dict):
            return _format_value(arguments)
        texts = {
            name: "null" if value is None else _format_value(value, indent_width=None)
            for name, value in decoded.items()
        }
    except ValueError, RecursionError:
        return _format_value(arguments)
    return "\n".join(
        f"{name}:\n{indent(text, '  ')}" if "\n" in text else f"{name}: {text}"
        for name, text in texts.items()
    )
