"""Extract the text of a message, for search, summarizers and display."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from threadstore.formats.registry import (
    PLAIN_TEXT_PARTS,
    MessageStructure,
    analyze_message,
    find_parts_outside_results,
    get_value_at_path,
)
from threadstore.messages.serialization import Json, encode_json

_ENCODED = re.compile(r"[A-Za-z0-9+/_-]{400,}={0,2}")


class Passage(NamedTuple):
    """One text, tool call, tool result or media part of a message."""

    kind: Literal["text", "call", "result", "media"]
    """`text`, `call`, `result` or `media`."""
    text: str
    """The text, a call's arguments, a result's output, or the kind of media."""
    name: str = ""
    """The tool's name, where the message gives it."""
    id: str = ""
    """The id that pairs a call with its result."""


def role_of(message: Json) -> str:
    """Return `system`, `user`, `assistant` or `tool`, whatever the format's own role names, or `unknown`.

    Args:
        message: A JSON object in any format.
    """
    return analyze_message(message).role


def passages(message: Json) -> list[Passage]:
    """Return the text, calls, results and media of a message, without its thinking.

    Args:
        message: A JSON object in any format.

    Returns:
        The passages in order. A message of an unknown format is one passage that holds its JSON.
    """
    return _extract_passages(message, analyze_message(message))


def _extract_passages(message: Json, structure: MessageStructure) -> list[Passage]:
    if structure.parts is PLAIN_TEXT_PARTS:
        return [Passage("text", message["content"])]
    if structure.role == "unknown":
        return [Passage("text", _render_opaque_value(message))]
    outside = set(find_parts_outside_results(structure.parts))
    collected: list[tuple[Passage, list[str]]] = []
    for part in structure.parts:
        value = get_value_at_path(message, part.path if part.value is None else part.value)
        if part.kind == "result":
            # Text and content blocks follow as parts of their own.
            is_structured = value is not None and not isinstance(value, str | list) and part.value is not None
            collected.append(
                (Passage("result", "", part.name, part.id), [encode_json(value)] if is_structured else [])
            )
        elif part.kind not in ("thinking", "reasoning"):
            text = (
                part.name
                if part.kind == "media"
                else value
                if isinstance(value, str)
                else _render_opaque_value(value)
            )
            if part not in outside:
                collected[-1][1].append(f"[{text}]" if part.kind == "media" else text)
            elif part.kind == "call":
                collected.append((Passage("call", "", part.name, part.id), [text]))
            elif text:
                collected.append((Passage("media" if part.kind == "media" else "text", ""), [text]))
    return [passage._replace(text="\n".join(texts)) for passage, texts in collected]


def _render_opaque_value(value: Any) -> str:
    return "" if value is None else elide_encoded_data(encode_json(value), lambda length: "...")


def elide_encoded_data(text: str, format_marker: Callable[[int], str]) -> str:
    """Replace each long run of base64 in `text` with `format_marker` of its length."""
    return _ENCODED.sub(lambda run: format_marker(len(run[0])) if len(set(run[0])) > 20 else run[0], text)


def render_text(message: Json, tool_names: dict[str, str] | None = None) -> str:
    """Render `message` as labeled lines. `tool_names` carries names from calls to later results, by id."""
    return "\n".join(_render_lines(message, {} if tool_names is None else tool_names))


def _render_lines(message: Json, tool_names: dict[str, str]) -> Iterator[str]:
    structure = analyze_message(message)
    speaker = structure.role.capitalize()
    for passage in _extract_passages(message, structure):
        if passage.kind == "call":
            tool_names[passage.id] = passage.name
            yield f"{speaker} called {passage.name}: {passage.text}"
        elif passage.kind == "result":
            yield f"Result of {passage.name or tool_names.get(passage.id) or 'a tool'}: {passage.text}"
        else:
            yield f"{speaker}: [{passage.text}]" if passage.kind == "media" else f"{speaker}: {passage.text}"
