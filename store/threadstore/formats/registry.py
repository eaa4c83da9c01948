"""Register formats, detect the format of a message, and analyze its structure."""

from functools import cache
from typing import Any

import msgspec

from threadstore.errors import InvalidArgument
from threadstore.formats.ag_ui import AgUi
from threadstore.formats.anthropic import Anthropic
from threadstore.formats.bedrock import BedrockConverse
from threadstore.formats.gemini import Gemini
from threadstore.formats.langchain import LangChain
from threadstore.formats.ollama import Ollama
from threadstore.formats.openai_chat import OpenAIChat, find_canonical_chat_parts
from threadstore.formats.openai_responses import OpenAIResponses, find_canonical_item_parts
from threadstore.formats.protocol import Format, Part, Path, Role
from threadstore.formats.pydantic_ai import PydanticAI
from threadstore.formats.vercel import VercelModel, VercelUI
from threadstore.messages.serialization import Json

PLAIN_FORMAT = Format()
OPENAI_CHAT_FORMAT = OpenAIChat()
_OPENAI_RESPONSES_FORMAT = OpenAIResponses()
LATER_FORMATS = (Gemini(), VercelUI(), BedrockConverse(), Ollama(), VercelModel())
"""The formats that 0.1.0 did not know. It stored other token counts and search text for their messages."""
# Order matters: later formats would also recognize Ollama's calls, Vercel's and AG-UI's media, and
# Anthropic's replies.
_FORMATS: list[Format] = [
    *LATER_FORMATS,
    OPENAI_CHAT_FORMAT,
    AgUi(),
    Anthropic(),
    _OPENAI_RESPONSES_FORMAT,
    PydanticAI(),
    LangChain(),
    PLAIN_FORMAT,
]


def register_format(format: Format) -> None:
    """Add a wire format for compaction and search. It is tried before the built-in formats.

    Args:
        format: An instance of a `Format` subclass. It replaces a registered format of the same name.

    Raises:
        InvalidArgument: `format` is not such an instance, or does not set `name`.
    """
    if not isinstance(format, Format) or format.name == PLAIN_FORMAT.name:
        raise InvalidArgument(
            f"format must be an instance of a subclass of Format that sets name, not {format!r:.80}."
        )
    _FORMATS[:] = [format, *(registered for registered in _FORMATS if registered.name != format.name)]


def get_format(name: str) -> Format:
    """Return the registered format called `name`, or the plain format if there is none."""
    return next((format for format in _FORMATS if format.name == name), PLAIN_FORMAT)


class MessageStructure(msgspec.Struct, frozen=True, gc=False):
    """The format, role and parts of one message."""

    format: Format
    role: Role
    """`user` is a real request. A message that only carries results is `tool` in every format."""
    parts: tuple[Part, ...] = ()
    calls: tuple[Part, ...] = ()
    results: tuple[Part, ...] = ()
    kinds: frozenset[str] = frozenset()
    empty: bool = False
    is_canonical: bool = False
    """Whether the message is known to need no tidying."""


_UNKNOWN_STRUCTURE = MessageStructure(PLAIN_FORMAT, "unknown")
PLAIN_TEXT_PARTS = (Part("text", ("content",), ("content",)),)
"""The parts of every message that has only a role and text. Such a message needs no repair."""
_TEXT_ONLY = frozenset({"text"})
_CALL_ONLY = frozenset({"call"})
_TEXT_AND_CALL = frozenset({"text", "call"})
_TEXT_AND_RESULT = frozenset({"text", "result"})
_PLAIN_STRUCTURES = {
    role: MessageStructure(
        PLAIN_FORMAT, PLAIN_FORMAT.role({"role": role}), PLAIN_TEXT_PARTS, kinds=_TEXT_ONLY, is_canonical=True
    )
    for role in ("system", "developer", "user", "assistant")
}


def analyze_message(message: Json, format: Format | None = None) -> MessageStructure:
    """Return the structure of `message`, detecting its format unless `format` is given."""
    if len(message) == 2 and type(content := message.get("content")) is str and content:
        role_name = message.get("role")
        if type(role_name) is str and role_name in _PLAIN_STRUCTURES and not content.isspace():
            return _PLAIN_STRUCTURES[role_name]
    # A registered format precedes the built-in formats, and may recognize any message.
    if format is None and _FORMATS[0] is LATER_FORMATS[0] and (structure := _analyze_canonical(message)):
        return structure
    format = format or _detect_format(message)
    if format is None:
        return _UNKNOWN_STRUCTURE
    parts = tuple(format.parts(message))
    kinds = _intern_kinds(frozenset([part.kind for part in parts]))
    calls = _filter_parts(parts, "call") if "call" in kinds else ()
    results = _filter_parts(parts, "result") if "result" in kinds else ()
    role: Role = format.role(message)
    if (
        role == "user"
        and results
        and all(_is_blank(message, part) for part in find_parts_outside_results(parts))
    ):
        role = "tool"
    empty = kinds <= _TEXT_ONLY and all(_is_blank(message, part) for part in parts)
    return MessageStructure(format, role, parts, calls, results, kinds, empty)


def _analyze_canonical(message: Json) -> MessageStructure | None:
    """Return the structure of a well-formed OpenAI call or result, at a tenth of the cost of detection."""
    format: Format
    if "call_id" in message:
        format, parts = _OPENAI_RESPONSES_FORMAT, find_canonical_item_parts(message)
    else:
        format, parts = OPENAI_CHAT_FORMAT, find_canonical_chat_parts(message)
    if parts is None:
        return None
    if parts[0].kind == "result":
        return MessageStructure(format, "tool", parts, (), parts[:1], _TEXT_AND_RESULT, False, True)
    calls, kinds = (parts, _CALL_ONLY) if parts[0].kind == "call" else (parts[1:], _TEXT_AND_CALL)
    return MessageStructure(format, "assistant", parts, calls, (), kinds, False, True)


def _detect_format(message: Json) -> Format | None:
    for format in _FORMATS:
        if format.recognises(message):
            return format
    return None


@cache
def _intern_kinds(kinds: frozenset[str]) -> frozenset[str]:
    """Share equal sets, so that the garbage collector does not visit one per message."""
    return kinds


def _filter_parts(parts: tuple[Part, ...], kind: str) -> tuple[Part, ...]:
    return tuple([part for part in parts if part.kind == kind])


def is_nested_in(part: Part, outer: Part) -> bool:
    return part.path[: len(outer.path)] == outer.path


def find_parts_outside_results(parts: tuple[Part, ...]) -> list[Part]:
    """Return the parts that are neither a result nor nested in one. Nested parts follow their result."""
    outside, result = [], None
    for part in parts:
        if part.kind == "result":
            result = part
        elif result is None or not is_nested_in(part, result):
            outside.append(part)
    return outside


def group_parts_by_result(parts: tuple[Part, ...]) -> dict[Part, list[Part]]:
    """Map each result to the parts that are nested in it."""
    inside: dict[Part, list[Part]] = {}
    result = None
    for part in parts:
        if part.kind == "result":
            inside[result := part] = []
        elif result is not None and is_nested_in(part, result):
            inside[result].append(part)
    return inside


def get_value_at_path(message: Any, path: Path | None) -> Any:
    """Return the value at `path`, or None if `path` is None or a malformed message lacks it."""
    try:
        for step in path or ():
            message = message[step]
    except LookupError, TypeError:
        return None
    return None if path is None else message


def _is_blank(message: Json, part: Part) -> bool:
    text = get_value_at_path(message, part.value)
    return part.kind == "text" and isinstance(text, str) and (not text or text.isspace())
