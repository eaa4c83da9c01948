"""Claude.ai's `conversations.json`."""

from threadstore.database.tables import ROOT_ID
from threadstore.messages.serialization import Json, encode_json
from threadstore.transfer.sources.blocks import Block, convert_blocks, render_file
from threadstore.transfer.sources.tree import SourceNode, SourceTree
from threadstore.transfer.sources.values import (
    compile_element_pattern,
    get_objects,
    get_optional,
    get_required,
    get_role,
    omit_keys,
)

_ROLES = {"human": "user", "assistant": "assistant"}
_ROOT_UUID = "00000000-0000-4000-8000-000000000000"
_THINKING_ELEMENT = compile_element_pattern("antThinking")
_ARTIFACT_ELEMENT = compile_element_pattern("antArtifact")


def is_conversation(value: Json) -> bool:
    return "chat_messages" in value


def convert_conversation(conversation: Json) -> SourceTree:
    get_required(conversation, "chat_messages", list)
    nodes: list[SourceNode] = []
    for message in get_objects(conversation, "chat_messages"):
        # Older exports have no parent ids.
        parent_id = get_optional(message, "parent_message_uuid", str) or (nodes[-1].id if nodes else ROOT_ID)
        nodes.append(_convert_message(message, ROOT_ID if parent_id == _ROOT_UUID else parent_id))
    leaf_id = get_optional(conversation, "current_leaf_message_uuid", str)
    return SourceTree(
        id=conversation.get("uuid"),
        nodes=nodes,
        leaf_id=leaf_id or (nodes[-1].id if nodes else ROOT_ID),
        title=conversation.get("name"),
        created_at=conversation.get("created_at"),
        updated_at=conversation.get("updated_at"),
        original=omit_keys(conversation, "chat_messages", "name"),
    )


def _convert_message(message: Json, parent_id: str) -> SourceNode:
    message_id, role = get_required(message, "uuid", str), get_role(message, "sender", _ROLES)
    attachments = get_objects(message, "attachments")
    attached_names = {get_optional(attachment, "file_name", str) for attachment in attachments}
    files = [
        file
        for file in get_objects(message, "files")
        if get_optional(file, "file_name", str) not in attached_names
    ]
    blocks = [Block("text", None, _render_attachment(file)) for file in files + attachments]
    content = get_objects(message, "content")
    # `text` repeats the blocks, including their reasoning, so it is read only if they are empty.
    if all(block.get("type") == "text" and not block.get("text") for block in content):
        content = [{"type": "text", "text": message.get("text")}]
    blocks += [_convert_block(block, role) for block in content]
    messages = convert_blocks(role, blocks, message_id, message, ("content", "text"))
    return SourceNode(message_id, parent_id, messages, message, message.get("created_at"))


def _render_attachment(file: Json) -> str:
    return f"{render_file(file.get('file_name'))}\n{get_optional(file, 'extracted_content', str)}".rstrip()


def _convert_block(block: Json, role: str) -> Block:
    tool_name = get_optional(block, "name", str)
    match block.get("type"):
        case "text" | "voice_note":
            text = get_optional(block, "text", str)
            if role == "assistant":
                text = _ARTIFACT_ELEMENT.sub(r"\g<body>", _THINKING_ELEMENT.sub("", text)).strip()
            return Block("text", block, text)
        case "tool_use":
            return Block("call", block, block.get("input"), tool_name, get_optional(block, "id", str))
        case "tool_result":
            output = block.get("content")
            if not isinstance(output, str):
                parts = get_objects(block, "content")
                output = "\n".join(get_optional(part, "text", str) or encode_json(part) for part in parts)
            return Block("result", block, output, tool_name, get_optional(block, "tool_use_id", str))
    return Block("hidden", block)
