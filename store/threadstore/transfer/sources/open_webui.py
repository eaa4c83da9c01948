"""Open WebUI's JSON export of one chat or of all chats."""

import html
import re
from collections.abc import Iterator
from typing import Any

from threadstore.database.tables import ROOT_ID
from threadstore.messages.serialization import Json, decode_json
from threadstore.transfer.sources.blocks import Block, convert_blocks, render_file
from threadstore.transfer.sources.tree import SourceNode, SourceTree
from threadstore.transfer.sources.values import (
    get_objects,
    get_optional,
    get_required,
    get_role,
    omit_keys,
    require_type,
)

_ROLES = {role: role for role in ("user", "assistant", "system")}
# Open WebUI writes reasoning and tool calls into a reply as collapsed elements with a `type` attribute.
_MARKUP = re.compile(
    r'<details type="(?P<type>\w++)"(?P<attributes>(?:\s++\w++="[^"]*+")*+)\s*+>'
    r"(?:[^<]++|<(?!/details>|details type=))*+</details>"
    r"|\A\s*+<think>.*?</think>",
    re.DOTALL,
)
_ATTRIBUTE = re.compile(r'(\w++)="([^"]*+)"')


def is_conversation(value: Json) -> bool:
    history = value.get("history")
    is_bare_chat = isinstance(history, dict) and "currentId" in history
    return is_bare_chat or ("chat" in value and "messages" not in value)


def convert_conversation(conversation: Json) -> SourceTree:
    is_wrapped = "chat" in conversation
    chat = get_required(conversation, "chat", dict) if is_wrapped else conversation
    history = get_required(chat, "history", dict)
    messages = get_required(history, "messages", dict)
    nodes = [
        _convert_message(message_id, require_type(message, dict, message_id))
        for message_id, message in messages.items()
    ]
    sibling_indexes = {
        child_id: index
        for message in messages.values()
        for index, child_id in enumerate(get_optional(message, "childrenIds", list))
        if isinstance(child_id, str)
    }
    # Deleting a message can leave its id in `currentId`, or in the `parentId` of its descendants.
    for node in nodes:
        if node.parent_id not in messages:
            node.parent_id = ROOT_ID
    leaf_id = get_optional(history, "currentId", str)
    settings = omit_keys(chat, "history", "messages", "title")
    return SourceTree(
        id=conversation.get("id") or next(iter(messages), None),
        nodes=sorted(nodes, key=lambda node: sibling_indexes.get(node.id, 0)),
        leaf_id=leaf_id if leaf_id in messages else ROOT_ID,
        title=conversation.get("title") or chat.get("title"),
        created_at=conversation.get("created_at") or chat.get("timestamp"),
        updated_at=conversation.get("updated_at"),
        original=omit_keys(conversation, "title") | {"chat": settings} if is_wrapped else settings,
    )


def _convert_message(message_id: str, message: Json) -> SourceNode:
    parent_id, text = get_optional(message, "parentId", str), get_optional(message, "content", str)
    # An update to a deleted message leaves an entry without a role.
    if "role" not in message and not text:
        return SourceNode(message_id, parent_id, [], message)
    role = get_role(message, "role", _ROLES)
    blocks = [
        Block("text", None, render_file(file.get("name"), "image" if file.get("type") == "image" else "file"))
        for file in get_objects(message, "files")
    ]
    if role != "assistant":
        blocks.append(Block("text", text, text))
    elif text:
        blocks += _split_markup(text)
    else:
        blocks += map(_convert_output_item, get_objects(message, "output"))
    messages = convert_blocks(role, blocks, message_id, message, ("content", "output"))
    return SourceNode(message_id, parent_id, messages, message, message.get("timestamp"))


def _split_markup(text: str) -> Iterator[Block]:
    offset = 0
    for element in _MARKUP.finditer(text):
        preceding_text, offset = text[offset : element.start()], element.end()
        yield Block("text", preceding_text or None, preceding_text.strip())
        attributes = dict(_ATTRIBUTE.findall(element["attributes"] or ""))
        if element["type"] == "tool_calls" and "result" in attributes:
            name = html.unescape(attributes.get("name", ""))
            yield Block("call", None, _decode_attribute(attributes.get("arguments", "")), name)
            yield Block("result", element[0], _decode_attribute(attributes["result"]), name)
        else:
            yield Block("hidden", element[0])
    yield Block("text", text[offset:] or None, text[offset:].strip() if offset else text)


def _decode_attribute(value: str) -> Any:
    text = html.unescape(value)
    try:
        return decode_json(text)
    except ValueError, RecursionError:
        return text


def _convert_output_item(item: Json) -> Block:
    """Convert an item of `output`, which has the layout of OpenAI's Responses API."""
    call_id = get_optional(item, "call_id", str)
    match item.get("type"):
        case "message":
            return Block("text", item, _join_text(item, "content"))
        case "function_call":
            return Block("call", item, item.get("arguments"), get_optional(item, "name", str), call_id)
        case "function_call_output":
            return Block("result", item, _join_text(item, "output"), call_id=call_id)
    return Block("hidden", item)


def _join_text(item: Json, key: str) -> str:
    if isinstance(text := item.get(key), str):
        return text
    return "".join(get_optional(part, "text", str) for part in get_objects(item, key))
