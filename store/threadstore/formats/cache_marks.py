"""Prompt cache marks: `cache_control` in a block, or a `cachePoint` block on Bedrock."""

from typing import Any

from threadstore.formats.protocol import Part, iterate_objects
from threadstore.formats.registry import MessageStructure, get_value_at_path
from threadstore.messages.serialization import Json

MAX_CACHE_MARKS = 4
"""Anthropic and Bedrock reject a request with more, counting those in its tools and system prompt."""


def may_have_cache_marks(body: str) -> bool:
    """Return False if the JSON `body` certainly has no mark."""
    return '"cache' in body and ('"cache_control"' in body or '"cachePoint"' in body)


def count_cache_marks(blocks: Any) -> int:
    """Return the number of marks in a request's list of tools or system blocks."""
    if not isinstance(blocks, list | tuple):
        return 0
    return sum(
        isinstance(block, dict) and bool(block.get("cache_control") or block.get("cachePoint"))
        for block in blocks
    )


def find_cache_marks(message: Json, structure: MessageStructure) -> list[Part]:
    """Return a part for each mark in `message`, in order. Removing the part removes the mark."""
    paths = []
    for part in structure.parts:
        block = get_value_at_path(message, part.path) if part.path else None
        if isinstance(block, dict) and block.get("cache_control"):
            paths.append((*part.path, "cache_control"))
    blocks = iterate_objects(message.get("content"))
    paths += [("content", index) for index, block in blocks if block.keys() == {"cachePoint"}]
    if message.get("cache_control"):
        paths.append(("cache_control",))
    return [Part("other", path) for path in paths]
