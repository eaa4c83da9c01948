"""Estimate token counts without a tokenizer. docs/explanations/tokens.md has the method and its accuracy."""

import re
import zlib
from base64 import b85decode
from functools import cache
from json.encoder import encode_basestring
from typing import Any

from threadstore.formats.bedrock import BLOCK_KEYS
from threadstore.formats.media import detect_media_kind, detect_untyped_media_kind
from threadstore.formats.ollama import list_images
from threadstore.formats.token_weights import (
    BLOCK_WEIGHTS,
    COMMON_CHARACTERS,
    LETTER_WEIGHTS,
    RARE_WEIGHTS,
    SHAPE_WEIGHTS,
)

_MESSAGE_TOKENS = 4
_MEDIA_TOKENS = {"image": 1600, "audio": 2000, "video": 8000, "document": 3000}
_LOW_DETAIL_IMAGE_TOKENS = 85
# The quotes, colon and comma of one JSON entry: two tokens when compact, four when spaced.
_ENTRY_TOKENS = 3


def estimate_text_tokens(text: str) -> int:
    """Estimate the tokens in a text."""
    if not text:
        return 0
    return (_compute_text_weight(text) + _UNITS_PER_TOKEN // 2) // _UNITS_PER_TOKEN or 1


def estimate_tokens(message: object) -> int:
    """Estimate the tokens that a message, in any format, or a tool schema adds to a prompt. Never raises.

    Args:
        message: A JSON value or a Pydantic model.

    Returns:
        The estimate, which counts media by kind and includes the overhead of one message.
    """
    if type(message) is dict and len(message) == 2 and "role" in message:
        content = message.get("content")
        if type(content) is str:
            return _MESSAGE_TOKENS + estimate_text_tokens(content)
    texts, tokens = _collect_texts(message)
    # NUL is weighed like the edge of a text, so the order of the texts makes no difference.
    return _MESSAGE_TOKENS + tokens + estimate_text_tokens("\0".join(filter(None, texts)))


# Fields that the model does not read, or not as the characters that they hold.
_IGNORED_KEYS = frozenset(
    """
    role type kind part_kind status state phase index is_error isError outcome cache_control
    id call_id tool_call_id tool_use_id toolCallId file_id container_id approval_request_id
    signature thought_signature thoughtSignature encrypted_content encrypted_index encrypted_stdout
    encryptedValue encryptedContent extra_content extras annotations citations logprobs caller
    metadata providerMetadata createdAt timestamp usage model model_name finish_reason stop_reason
    run_id conversation_id provider_name provider_url provider_details provider_response_id
    additional_kwargs response_metadata usage_metadata artifact media_type mime_type mimeType
    fingerprint format thinking_blocks provider_specific_fields redacted_content
    thought partMetadata part_metadata toolUseId redactedContent cachePoint
    providerOptions callProviderMetadata resultProviderMetadata toolMetadata providerExecuted
    approval approvalId sourceId
    """.split()  # noqa: SIM905
)
# Fields of a wire format: the model reads the value, but not the key.
_WRAPPER_KEYS = frozenset(
    """
    text thinking reasoning reasoning_content refusal summary name tool_name parts data source
    tool_calls toolCalls function function_call custom tool tool_references code stdout stderr title url
    functionCall functionResponse function_response toolCall tool_call toolResponse tool_response
    toolUse toolResult reasoningContent reasoningText citationsContent toolName errorText reasoning_details
    """.split()  # noqa: SIM905
)
_ARGUMENT_KEYS = frozenset({"input", "arguments", "args", "response", "json"})
_RESULT_KEYS = frozenset({"content", "output", "result"})
_OPAQUE_TYPES = ("redacted_thinking", "reasoning.encrypted")
_TEXT_OUTPUT_TYPES = ("text", "error-text", "content")
_CALL_TYPES = ("tool_use", "tool_call", "function_call")

# How a value is read: as part of a wire format, as the caller's own JSON, or as whichever it looks like.
_FORMAT, _JSON, _EITHER, _LEAVE = range(4)


def _collect_texts(message: object) -> tuple[list[str], int]:
    """Return the texts that the model reads, and the token count of everything else."""
    texts: list[str] = []
    tokens = 0
    stack: list[tuple[Any, int]] = [(message, _FORMAT)]
    ancestor_ids: set[int] = set()
    while stack:
        value, mode = stack.pop()
        try:
            if mode == _LEAVE:
                ancestor_ids.discard(id(value))
            elif isinstance(value, str):
                texts.append(encode_basestring(value)[1:-1] if mode == _JSON else value)
            elif value is None or isinstance(value, bytes):
                tokens += mode == _JSON
            elif isinstance(value, int):
                # Three digits make a token, and str() refuses very large integers.
                tokens += value.bit_length() // 10 + 1
            elif id(value) not in ancestor_ids:
                ancestor_ids.add(id(value))
                stack.append((value, _LEAVE))
                if isinstance(value, dict):
                    tokens += _push_fields(value, mode, stack)
                elif isinstance(value, list | tuple):
                    tokens += len(value) * 3 // 2 if mode == _JSON else 0
                    stack += [(item, mode) for item in value]
                elif isinstance(dumped := getattr(value, "model_dump", str)(), dict):
                    stack.append((dumped, mode))
                else:
                    texts.append(str(value))
        except Exception:
            # An unreadable value cannot be sent either, and the store is what rejects it.
            tokens += 1
    return texts, tokens


def _push_fields(part: dict[Any, Any], mode: int, stack: list[tuple[Any, int]]) -> int:
    """Push the fields that the model reads onto `stack`, and return the token count of the others."""
    if kind := detect_media_kind(part) or detect_untyped_media_kind(part):
        image = part.get("image_url")
        detail = (image if isinstance(image, dict) else part).get("detail")
        return _LOW_DETAIL_IMAGE_TOKENS if kind == "image" and detail == "low" else _MEDIA_TOKENS[kind]

    name = part.get("type") or part.get("part_kind") or part.get("kind")
    if mode == _EITHER and not isinstance(name, str):
        is_bedrock_block = len(part) == 1 and ("json" in part or not BLOCK_KEYS.isdisjoint(part))
        mode = _FORMAT if is_bedrock_block else _JSON
    if mode == _JSON:
        for key, value in part.items():
            # The Vercel AI SDK holds the results of a provider's own search as JSON.
            if key != "encryptedContent" or name != "web_search_result":
                stack += (key, _JSON), (value, _JSON)
        return _ENTRY_TOKENS * len(part)

    tokens = 0
    for key, value in part.items():
        if value is None or key in _IGNORED_KEYS:
            continue
        if key in _RESULT_KEYS:
            if name == "image_generation_call":
                tokens += _MEDIA_TOKENS["image"]
            elif not isinstance(value, str) and (
                name in ("tool-return", "builtin-tool-return") or (key == "output" and "state" in part)
            ):
                stack.append((value, _JSON))
            else:
                stack.append((value, _EITHER))
        elif key in _WRAPPER_KEYS:
            if name not in _OPAQUE_TYPES and not _is_repeated_field(part, key):
                stack.append((value, _FORMAT))
        elif key in _ARGUMENT_KEYS:
            stack.append((value, _FORMAT if isinstance(value, str) else _JSON))
        elif key == "value" and name in _TEXT_OUTPUT_TYPES:
            stack.append((value, _FORMAT))
        elif key == "images" and "role" in part and (images := list_images(part)):
            tokens += _MEDIA_TOKENS["image"] * len(images)
        elif key == "audio" and "role" in part:
            tokens += _MEDIA_TOKENS["audio"]
        elif key == "instructions" and name == "request":
            # Pydantic AI repeats them on every request but sends them once, as a separate system prompt.
            continue
        elif value not in ("", [], {}):
            stack += (key, _JSON), (value, _JSON)
            tokens += _ENTRY_TOKENS
    return tokens


def _is_repeated_field(part: dict[Any, Any], key: str) -> bool:
    """Return True if another field of `part` has the content of `key`, which the model reads once."""
    if key == "reasoning_details":
        return bool(part.get("reasoning"))
    return key == "tool_calls" and _has_calls(part.get("content"))


def _has_calls(content: object) -> bool:
    # LangChain can hold a call twice, in the content and in `tool_calls`, but sends it once.
    return isinstance(content, list) and any(
        isinstance(part, dict) and part.get("type") in _CALL_TYPES for part in content
    )


def _build_class_table(*groups: bytes, default_class: int) -> bytes:
    return bytes(
        next((n for n, group in enumerate(groups) if byte in group), default_class) for byte in range(256)
    )


# Sixteen classes each, so that the classes of two neighbors fit in one byte. Class 0 is the edge of a text.
_SHAPES = _build_class_table(
    b"\0",
    b"abcdefghijklmnopqrstuvwxyz",
    b"ABCDEFGHIJKLMNOPQRSTUVWXYZ",
    b"0123456789",
    b" ",
    b"\r\n",
    b"\t",
    b"\"'`",
    b",:;",
    b"._/",
    b"-=*#~",
    b"([{<",
    b")]}>",
    b"\\",
    bytes(range(128, 256)),
    default_class=15,
)
_LETTERS = _build_class_table(
    b"",
    *(group + group.upper() for group in b"a e i o u t n s r l h cd bfmp gvwy jkqxz".split()),
    default_class=0,
)
_UNITS_PER_TOKEN = 32
"""Weights are in 32nds of a token."""
_MAX_WEIGHT = 63
# Adler-32 adds bytes ten times faster than sum(), but modulo 65,521.
_CHECKSUM_CHUNK_BYTES = 65519 // _MAX_WEIGHT
_MIN_CONTINUATION_WEIGHT = 5
"""Per UTF-8 continuation byte. Prose weighs more in every script."""
_LATIN_1_LETTER_LEAD_BYTE = 0xC3
_BREAKS = " \n\0\u3001\u3002\uff0c"


def _compute_text_weight(text: str) -> int:
    weight = min_weight = 0
    if text.isascii():
        data = text.encode()
    else:
        text = _shorten_rules(text)
        data = text.encode("utf-8", "surrogatepass")
        weight = _sum_weights(_get_unicode_blocks(text).translate(BLOCK_WEIGHTS))
        weight += 2 * _sum_weights(
            _get_unicode_blocks("".join(_compile_rare_pattern().findall(text))).translate(RARE_WEIGHTS)
        )
        if b"\xf0" in data:
            # Beyond the basic plane a character takes four tokens, but an emoji three at most.
            weight -= _UNITS_PER_TOKEN * data.count(b"\xf0\x9f")
        # The fit leaves some characters without a weight, and charges their usual neighbors instead.
        min_weight = max(
            _MIN_CONTINUATION_WEIGHT * (len(data) - len(text)),
            _UNITS_PER_TOKEN * data.count(_LATIN_1_LETTER_LEAD_BYTE),
        )
        if len(data) > 2.9 * len(text) > 600 and not any(mark in text for mark in _BREAKS):
            # Hundreds of characters without a break are not prose, and do not merge into words.
            min_weight = _UNITS_PER_TOKEN * len(text)
    shapes = _classify_byte_pairs(data, _SHAPES).translate(SHAPE_WEIGHTS)
    letters = _classify_byte_pairs(data, _LETTERS).translate(LETTER_WEIGHTS)
    return max(min_weight, weight + _sum_weights(shapes) + _sum_weights(letters))


def _classify_byte_pairs(data: bytes, classes: bytes) -> bytes:
    """Return 16 * previous class + next class for each byte boundary, including both ends."""
    return (int.from_bytes(data.translate(classes), "little") * 0x1001).to_bytes(len(data) + 1, "little")


def _get_unicode_blocks(text: str) -> bytes:
    """Return each character's block of 256 code points, which approximates its script."""
    return text.encode("utf-16", "surrogatepass")[2 + _HIGH_BYTE :: 2]


# The "utf-16" codec is in native byte order, but several times quicker to look up than "utf-16-le".
_HIGH_BYTE = "\u0100".encode("utf-16")[2:].index(1)


def _shorten_rules(text: str) -> str:
    for line in "─━═":
        if line in text:
            text = text.replace(line * 8, line)
    return text


def _sum_weights(weights: bytes) -> int:
    if len(weights) <= _CHECKSUM_CHUNK_BYTES:
        return zlib.adler32(weights, 0) & 0xFFFF
    return sum(
        [
            zlib.adler32(weights[i : i + _CHECKSUM_CHUNK_BYTES], 0) & 0xFFFF
            for i in range(0, len(weights), _CHECKSUM_CHUNK_BYTES)
        ]
    )


@cache
def _compile_rare_pattern() -> re.Pattern[str]:
    """Match the characters that have no token of their own, and so cost one for every byte or two."""
    flags = zlib.decompress(b85decode(COMMON_CHARACTERS))
    runs = re.finditer(b"\1+", flags)
    rare = "[^" + "".join(f"{chr(run.start())}-{chr(run.end() - 1)}" for run in runs) + "]"
    # Written with "+", the search would not skip the common characters in one tight loop.
    return re.compile(f"{rare}{rare}*")
