"""The ShareGPT layout of training data, with LLaMA-Factory's roles for tool use."""

from collections import deque

from threadstore.database.tables import ROOT_ID
from threadstore.messages.serialization import Json, decode_json
from threadstore.transfer.sources.blocks import build_call_id, build_tool_call
from threadstore.transfer.sources.tree import ConvertedMessage, SourceNode, SourceTree
from threadstore.transfer.sources.values import get_objects, get_optional, get_required, get_role, omit_keys

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "system": "system",
}


def is_conversation(value: Json) -> bool:
    return "conversations" in value


def convert_conversation(conversation: Json) -> SourceTree:
    get_required(conversation, "conversations", list)
    turns = get_objects(conversation, "conversations")
    if system_prompt := get_optional(conversation, "system", str):
        turns.insert(0, {"from": "system", "value": system_prompt})
    nodes: list[SourceNode] = []
    open_call_ids: deque[str] = deque()
    for index, turn in enumerate(turns):
        role, text = get_role(turn, "from", _ROLES), get_required(turn, "value", str)
        data: Json = {"role": role, "content": text}
        if role != "tool":
            calls = _parse_calls(text, str(index)) if turn["from"] == "function_call" else []
            data |= {"content": None, "tool_calls": calls} if calls else {}
            open_call_ids = deque(call["id"] for call in calls)
        elif open_call_ids:
            data["tool_call_id"] = open_call_ids.popleft()
        else:
            # Model APIs reject a tool result without its call.
            data = {"role": "user", "content": f"[Result of a tool]\n{text}"}
        original = turn if "tool_calls" in data else omit_keys(turn, "value")
        parent_id = nodes[-1].id if nodes else ROOT_ID
        nodes.append(SourceNode(str(index), parent_id, [ConvertedMessage(data, original)]))
    return SourceTree(
        id=conversation.get("id"),
        nodes=nodes,
        title=conversation.get("title"),
        original=omit_keys(conversation, "conversations", "system", "id", "title"),
        has_message_ids=False,
    )


def _parse_calls(text: str, turn_id: str) -> list[Json]:
    """Return the calls in `text`, which is one `{"name", "arguments"}` or an array. Other text gives none."""
    try:
        value = decode_json(text)
    except ValueError, RecursionError:
        return []
    calls = value if isinstance(value, list) else [value]
    if not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        return []
    return [
        build_tool_call(build_call_id(turn_id, index), call["name"], call.get("arguments"))
        for index, call in enumerate(calls)
    ]
