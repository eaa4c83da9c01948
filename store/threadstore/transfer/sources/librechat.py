"""LibreChat's JSON export of one conversation, flat or recursive."""

from typing import Any

from threadstore.database.tables import ROOT_ID
from threadstore.messages.serialization import Json
from threadstore.transfer.sources.blocks import Block, convert_blocks, render_file
from threadstore.transfer.sources.tree import SourceNode, SourceTree
from threadstore.transfer.sources.values import get_objects, get_optional, get_required, omit_keys


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and "messageId" in value and "isCreatedByUser" in value


def is_conversation(value: Json) -> bool:
    messages = value.get("messages")
    return "messagesTree" in value or (isinstance(messages, list) and any(map(is_message, messages[:1])))


def convert_conversation(conversation: Json) -> SourceTree:
    key = "messagesTree" if "messagesTree" in conversation else "messages"
    get_required(conversation, key, list)
    nodes = []
    pending = [(message, ROOT_ID) for message in reversed(get_objects(conversation, key))]
    while pending:
        message, enclosing_id = pending.pop()
        parent_id = enclosing_id or get_optional(message, "parentMessageId", str)
        nodes.append(node := _convert_message(omit_keys(message, "children"), parent_id))
        pending += [(child, node.id) for child in reversed(get_objects(message, "children"))]
    # Like LibreChat, treat a message as a root if its parent is the nil UUID or is not in the conversation.
    node_ids = {node.id for node in nodes}
    for node in nodes:
        if node.parent_id not in node_ids:
            node.parent_id = ROOT_ID
    return SourceTree(
        id=conversation.get("conversationId"),
        nodes=nodes,
        title=conversation.get("title"),
        original=omit_keys(conversation, key, "title"),
    )


def _convert_message(message: Json, parent_id: str) -> SourceNode:
    message_id = get_required(message, "messageId", str)
    role = "user" if message.get("isCreatedByUser") else "assistant"
    blocks = [
        Block("text", None, render_file(file.get("filename"))) for file in get_objects(message, "files")
    ]
    parts = get_objects(message, "content")
    if summaries := [part for part in parts if part.get("type") == "summary"]:
        # `stage_tree` stores the key `summary` where an erase of an earlier message deletes it.
        parts = [part for part in parts if part.get("type") != "summary"]
        message = message | {
            "content": parts,
            "summary": [*filter(None, [message.get("summary")]), *summaries],
        }
    for part in parts or [{"type": "text", "text": message.get("text")}]:
        blocks += _convert_part(part)
    # The text of a failed reply is the server's error, which a model must not take for its own words.
    is_error = role == "assistant" and message.get("error") is True
    messages = [] if is_error else convert_blocks(role, blocks, message_id, message, ("content", "text"))
    return SourceNode(message_id, parent_id, messages, message, message.get("createdAt"))


def _convert_part(part: Json) -> list[Block]:
    match part.get("type"):
        case "text":
            # The Assistants endpoint wraps text in an object.
            is_wrapped = isinstance(part.get("text"), dict)
            text = get_optional(part["text"], "value", str) if is_wrapped else get_optional(part, "text", str)
            return [Block("text", part, text)]
        case "image_file" | "image_url":
            name = get_optional(part, "image_file", dict).get("filename")
            return [Block("text", part, render_file(name, "image"))]
        case "tool_call":
            call = get_required(part, "tool_call", dict)
            function = get_optional(call, "function", dict) or call
            if (output := function.get("output")) is not None:
                name = get_optional(function, "name", str)
                arguments = function.get("args", function.get("arguments"))
                return [Block("call", None, arguments, name), Block("result", part, output, name)]
    return [Block("hidden", part)]
