from tests.support.validator import find_violations
from threadstore import Compactor, passages

# (id, parent id, role, text). The first reply was regenerated, and the second question was edited.
TREE = [
    ("q1", None, "user", "Which pass is open?"),
    ("a1-old", "q1", "assistant", "None."),
    ("a1", "q1", "assistant", "The north pass."),
    ("q2-old", "a1", "user", "Is it steep?"),
    ("a2-old", "q2-old", "assistant", "Very."),
    ("q2", "a1", "user", "How long is it?"),
    ("a2", "q2", "assistant", "Nine miles."),
]
START_SECONDS = 1_740_823_200  # 2025-03-01T10:00:00Z


def format_time(index):
    return f"2025-03-01T10:00:{index:02}.000Z"


def build_chatgpt(nodes=TREE, id="c", leaf_id=None, **overrides_by_id):
    mapping = {"root": {"message": None, "parent": None}}
    for index, (node_id, parent_id, role, text) in enumerate(nodes):
        content = {"content_type": "text", "parts": [text]}
        message = {"author": {"role": role}, "create_time": START_SECONDS + index, "content": content}
        mapping[node_id] = {
            "parent": parent_id or "root",
            "message": message | overrides_by_id.get(node_id, {}),
        }
    return {"title": "Passes", "mapping": mapping, "current_node": leaf_id or nodes[-1][0], "id": id}


def build_claude_ai(nodes=TREE, **overrides_by_id):
    messages = [
        {
            "uuid": node_id,
            "parent_message_uuid": parent_id or "00000000-0000-4000-8000-000000000000",
            "sender": "human" if role == "user" else role,
            "text": text,
            "content": [{"type": "text", "text": text}],
            "created_at": format_time(index),
        }
        | overrides_by_id.get(node_id, {})
        for index, (node_id, parent_id, role, text) in enumerate(nodes)
    ]
    return {"uuid": "c", "name": "Passes", "chat_messages": messages}


def build_open_webui(nodes=TREE, leaf_id=None, **overrides_by_id):
    messages = {
        node_id: {"parentId": parent_id, "role": role, "content": text, "timestamp": START_SECONDS + index}
        | overrides_by_id.get(node_id, {})
        for index, (node_id, parent_id, role, text) in enumerate(nodes)
    }
    history = {"messages": messages, "currentId": leaf_id or nodes[-1][0]}
    return {"id": "c", "title": "Passes", "chat": {"history": history, "messages": list(messages.values())}}


def build_librechat(nodes=TREE, is_recursive=False, **overrides_by_id):
    messages = {
        node_id: {
            "messageId": node_id,
            "parentMessageId": parent_id or "00000000-0000-0000-0000-000000000000",
            "isCreatedByUser": role == "user",
            "text": text,
            "createdAt": format_time(index),
        }
        | overrides_by_id.get(node_id, {})
        for index, (node_id, parent_id, role, text) in enumerate(nodes)
    }
    header = {"conversationId": "c", "title": "Passes"}
    if not is_recursive:
        return header | {"messages": list(messages.values())}
    for node_id, parent_id, *_ in nodes[1:]:
        messages[parent_id].setdefault("children", []).append(messages[node_id])
    return header | {"messagesTree": [messages[nodes[0][0]]]}


def build_claude_code(nodes=TREE, **overrides_by_id):
    return [
        {
            "parentUuid": parent_id,
            "sessionId": "c",
            "type": role,
            "message": {"role": role, "content": content},
            "uuid": node_id,
            "timestamp": format_time(index),
        }
        | overrides_by_id.get(node_id, {})
        for index, (node_id, parent_id, role, content) in enumerate(nodes)
    ]


async def load_passages(thread, format="openai_chat"):
    """Return (kind, text) for the transcript, after asserting that a provider accepts it without repair."""
    transcript = [message.data for message in await thread.load()]
    assert find_violations(format, transcript) == []
    assert (await Compactor(100_000).context(thread)).messages == transcript
    return [(passage.kind, passage.text) for data in transcript for passage in passages(data)]
