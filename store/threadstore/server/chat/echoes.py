"""A client's copy of a stored reply: its echo. The echo's values win, and the fields it dropped are kept."""

from collections.abc import Iterable
from typing import Any

from threadstore import Message, compute_fingerprint, passages
from threadstore.messages.serialization import Json
from threadstore.server.chat.request import is_reply

_THINKING_TYPES = ("thinking", "redacted_thinking")
_EMPTY_VALUES: tuple[Any, ...] = (None, "", [], {})


def _is_thinking(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") in _THINKING_TYPES


def _is_plain_text(content: Any) -> bool:
    return not isinstance(content, list) or all(
        isinstance(part, dict) and {key for key in part if part[key] is not None} <= {"type", "text"}
        for part in content
    )


def _has_cache_marker(content: Any) -> bool:
    return isinstance(content, list) and any(
        isinstance(part, dict) and "cache_control" in part for part in content
    )


def merge_echo(stored: Json, echo: Json) -> Json:
    """Return `stored` with the values of `echo`, which has the same fingerprint.

    The stored formatting of text and arguments is kept, so that the provider's prompt cache still matches.
    """
    # A client moves its cache markers deliberately, and a provider accepts only a few.
    merged = {key: value for key, value in stored.items() if key != "cache_control"}
    for key, value in echo.items():
        current = stored.get(key)
        if value in _EMPTY_VALUES or key == "index" or (key == "arguments" and key in stored):
            continue
        if key == "content" and key in stored:
            merged[key] = _merge_content(current, value)
        else:
            merged[key] = value if key == "input" else _merge_value(current, value)
    return merged


def _merge_value(stored: Any, echo: Any) -> Any:
    if isinstance(stored, dict) and isinstance(echo, dict):
        return (
            merge_echo(stored, echo) if stored.get("type") == echo.get("type", stored.get("type")) else echo
        )
    if isinstance(stored, list) and isinstance(echo, list) and len(stored) == len(echo):
        return list(map(_merge_value, stored, echo, strict=True))
    return echo


def _merge_content(stored: Any, echo: Any) -> Any:
    if _is_plain_text(echo) and not _has_cache_marker(stored):
        return stored
    if not isinstance(stored, list):
        return echo
    blocks = list(echo) if isinstance(echo, list) else [{"type": "text", "text": echo}]
    if not any(map(_is_thinking, blocks)):
        for index, block in enumerate(stored):
            if _is_thinking(block):
                blocks.insert(index, block)
    return _merge_value(stored, blocks)


def remove_restored_fields(message: Json, stored: Json, echo: Json) -> Json:
    """Return a view's `message`, which was made from `stored`, without what the client had dropped."""
    if message == stored:
        return echo
    # Compaction has changed the message, so the echo cannot replace it.
    reduced = {key: value for key, value in message.items() if key in echo or key not in stored}
    echo_blocks = echo["content"] if isinstance(echo.get("content"), list) else []
    if isinstance(blocks := reduced.get("content"), list):
        reduced["content"] = [block for block in blocks if not _is_thinking(block) or block in echo_blocks]
    if "tool_calls" in echo and reduced.get("tool_calls") == stored.get("tool_calls"):
        reduced["tool_calls"] = echo["tool_calls"]
    return reduced


def _extract_text(reply: Json) -> str:
    return "".join(passage.text for passage in passages(reply) if passage.kind == "text").strip()


def is_truncated_reply(complete: Json, truncated: Json) -> bool:
    """Return True if `truncated` is what a client has after it stopped reading `complete`."""
    if not (is_reply(complete) and is_reply(truncated)):
        return False
    if any(passage.kind == "call" for passage in passages(truncated)):
        return False
    prefix = _extract_text(truncated)
    return bool(prefix) and _extract_text(complete).startswith(prefix)


def adopt_interrupted_reply(candidates: Iterable[Message], echo: Json) -> Message | None:
    """Return `echo` under the id of the draft or interrupted reply that it is a copy of, or None.

    The server may have received more of the reply than the client, whose text is the one that the user saw.
    """
    for stored in candidates:
        if (stored.unfinished or stored.fields.get("interrupted")) and (
            is_truncated_reply(stored.data, echo)
            or is_truncated_reply(echo, stored.data)
            or compute_fingerprint(stored.data) == compute_fingerprint(echo)
        ):
            return Message(echo, stored.id, stored.pinned, stored.fields | {"interrupted": True})
    return None
