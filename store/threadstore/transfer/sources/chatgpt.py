"""ChatGPT's `conversations.json`."""

import re
from typing import Any

from threadstore.messages.serialization import Json, decode_json
from threadstore.transfer.sources.blocks import render_file
from threadstore.transfer.sources.tree import ConvertedMessage, SourceNode, SourceTree
from threadstore.transfer.sources.values import get_optional, get_required, get_role, omit_keys, require_type

_ROLES = {role: role for role in ("user", "assistant", "system", "developer", "tool")}
_CONTENT_KEYS = ("title", "url", "text", "result", "content")
_HIDDEN_CONTENT_TYPES = ("thoughts", "reasoning_recap", "user_editable_context", "model_editable_context")
_REASONING_TOOL_NAME = "a8km123"  # The author of the o1 models' reasoning.
# U+E200 and U+E201 enclose a widget, whose name and arguments U+E202 separates.
_WIDGET = re.compile("( ?)\ue200([^\ue200\ue201]*+)(?:\ue201|\\Z)")
_MARKER = re.compile("[\ue200-\ue206]")
_LEGACY_CITATION = re.compile(r" ?【[\d:]++†[^【】]*+】")


def is_conversation(value: Json) -> bool:
    return "mapping" in value


def convert_conversation(conversation: Json) -> SourceTree:
    mapping = get_required(conversation, "mapping", dict)
    sibling_indexes = {
        child_id: index
        for node_id, node in mapping.items()
        for index, child_id in enumerate(get_optional(require_type(node, dict, node_id), "children", list))
        if isinstance(child_id, str)
    }
    node_ids = sorted(mapping, key=lambda node_id: sibling_indexes.get(node_id, 0))
    return SourceTree(
        id=conversation.get("conversation_id") or conversation.get("id"),
        nodes=[_convert_node(node_id, mapping[node_id]) for node_id in node_ids],
        leaf_id=get_optional(conversation, "current_node", str),
        title=conversation.get("title"),
        created_at=conversation.get("create_time"),
        updated_at=conversation.get("update_time"),
        original=omit_keys(conversation, "mapping", "title"),
    )


def _convert_node(node_id: str, node: Json) -> SourceNode:
    original = get_optional(node, "message", dict)
    data = _convert_message(original) if original else None
    messages = [ConvertedMessage(data, original)] if data else []
    parent_id = get_optional(node, "parent", str)
    return SourceNode(node_id, parent_id, messages, original or None, original.get("create_time"))


def _convert_message(message: Json) -> Json | None:
    """Return the equivalent OpenAI chat message, or None if `message` is hidden or has no text."""
    author, content = get_required(message, "author", dict), get_optional(message, "content", dict)
    if (
        get_optional(message, "metadata", dict).get("is_visually_hidden_from_conversation")
        or content.get("content_type") in _HIDDEN_CONTENT_TYPES
        or author.get("name") == _REASONING_TOOL_NAME
    ):
        return None
    role = get_role(author, "role", _ROLES)
    parts = [*get_optional(content, "parts", list), *map(content.get, _CONTENT_KEYS)]
    text = "\n".join(filter(None, map(_render_part, parts)))
    if role != "user":
        text = _MARKER.sub("", _WIDGET.sub(_render_widget, text))
    if role == "assistant":
        text = _LEGACY_CITATION.sub("", text)
    if not text.strip():
        return None
    # ChatGPT's built-in tools have no call ids, and model APIs reject a tool result without its call.
    if role == "tool":
        return {"role": "assistant", "content": f"[Result of {author.get('name') or 'a tool'}]\n{text}"}
    if message.get("recipient") not in (None, "all"):
        text = f"[Call to {message['recipient']}]\n{text}"
    return {"role": role, "content": text}


def _render_part(part: Any) -> str:
    """Return the text of a content part, or a placeholder for an image or file."""
    if not isinstance(part, dict):
        return part if isinstance(part, str) else ""
    content_type = str(part.get("content_type", "file")).removesuffix("_asset_pointer")
    return str(part.get("text") or render_file(part.get("asset_pointer", "not in the export"), content_type))


def _render_widget(widget: re.Match[str]) -> str:
    """Return the words that a widget contributes to its sentence. A citation contributes none."""
    match widget[2].split("\ue202"):
        case ["url" | "video" | "link_title", label, *_]:
            return widget[1] + label
        case ["entity" | "product" | "product_entity", arguments, *_]:
            try:
                _, name, *_ = decode_json(arguments)
            except ValueError, TypeError, RecursionError:
                return ""
            return f"{widget[1]}{name}"
    return ""
