"""The `compaction` item that `/responses/compact` returns. It contains a view, so nothing is stored."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections import Counter
from contextlib import suppress
from typing import Any

from threadstore import Message, View, compute_fingerprint
from threadstore.messages.serialization import Json
from threadstore.server.conversations.items import generate_object_id, render_item
from threadstore.server.encoding import decode_json_object, encode_json_bytes
from threadstore.server.errors import OpenAIRequestError

_CONTENT_PREFIX = "threadstore.1."


def build_compacted_output(view: View) -> list[Json]:
    """Return the user messages that `view` keeps, followed by an item that contains the whole view."""
    kept_items = [
        render_item(Message(data, generate_object_id("msg")))
        for index, data in zip(view.indexes, view.messages, strict=True)
        if index is not None and data.get("role") == "user"
    ]
    payload = {"items": view.messages, "replaces": [compute_fingerprint(item) for item in kept_items]}
    content = _CONTENT_PREFIX + urlsafe_b64encode(encode_json_bytes(payload)).decode()
    return [
        *kept_items,
        {"type": "compaction", "id": generate_object_id("cmp"), "encrypted_content": content},
    ]


def _decode_payload(content: str, param: str) -> tuple[list[Any], Counter[str]]:
    with suppress(ValueError):
        payload = decode_json_object(urlsafe_b64decode(content.removeprefix(_CONTENT_PREFIX))) or {}
        if isinstance(payload.get("items"), list) and isinstance(payload.get("replaces"), list):
            return payload["items"], Counter(map(str, payload["replaces"]))
    raise OpenAIRequestError(f"{param} is not a value that /responses/compact returned.", param)


def expand_compaction_items(items: list[Any]) -> list[Any]:
    """Replace each of our compaction items, and the kept messages before it, with its view.

    A provider's own compaction item is passed on.
    """
    expanded: list[Any] = []
    for index, item in enumerate(items):
        content = item.get("encrypted_content") if isinstance(item, dict) else None
        if not (isinstance(content, str) and content.startswith(_CONTENT_PREFIX)):
            expanded.append(item)
            continue
        view_items, replaced = _decode_payload(content, f"input[{index}].encrypted_content")
        while (
            expanded and isinstance(expanded[-1], dict) and replaced[key := compute_fingerprint(expanded[-1])]
        ):
            replaced[key] -= 1
            expanded.pop()
        expanded += view_items
    return expanded
