"""LangChain's messages, as `messages_to_dict` writes them."""

from collections.abc import Iterator

from threadstore.formats.protocol import Format, Part, Path, Role, get_string, iterate_objects
from threadstore.messages.serialization import Json

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "human": "user",
    "user": "user",
    "ai": "assistant",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
    "SystemMessageChunk": "system",
    "HumanMessageChunk": "user",
    "AIMessageChunk": "assistant",
    "ToolMessageChunk": "tool",
    "FunctionMessageChunk": "tool",
}
_CHAT_TYPES = ("chat", "ChatMessageChunk")


class LangChain(Format):
    name = "langchain"
    drops_malformed_parts = True

    def recognises(self, message: Json) -> bool:
        kind, data = get_string(message, "type"), message.get("data")
        return (kind in _ROLES or kind in _CHAT_TYPES) and isinstance(data, dict) and "content" in data

    def role(self, message: Json) -> Role:
        kind = get_string(message, "data", "role") if message["type"] in _CHAT_TYPES else message["type"]
        return _ROLES.get(kind, "assistant")

    def parts(self, message: Json) -> Iterator[Part]:
        data = message["data"]
        if message["type"] in ("tool", "ToolMessageChunk"):
            yield Part(
                "result", (), ("data", "content"), get_string(data, "tool_call_id"), get_string(data, "name")
            )
        yield from self.content_parts(data["content"], ("data", "content"))
        if isinstance(extras := data.get("additional_kwargs"), dict):
            for key in ("function_call", "refusal", "audio"):
                if extras.get(key) and not (key == "function_call" and data.get("tool_calls")):
                    yield Part("other", ("data", "additional_kwargs", key))
        # Calls whose arguments did not parse are sent to the provider too, so they need results.
        for key in ("tool_calls", "invalid_tool_calls"):
            for index, call in iterate_objects(data.get(key)):
                path = ("data", key, index)
                yield Part("call", path, (*path, "args"), get_string(call, "id"), get_string(call, "name"))

    def block_parts(self, block: Json, path: Path) -> Iterator[Part]:
        kind = block.get("type")
        if kind in ("thinking", "redacted_thinking") or (
            kind == "reasoning" and get_string(block, "extras", "signature")
        ):
            yield Part("thinking", path)
        elif kind in ("tool_use", "tool_call", "function_call"):
            pass  # The provider's own copy of an entry of `tool_calls`.
        else:
            yield from super().block_parts(block, path)

    def note(self, text: str, role: str, like: Json) -> Json:
        kind = {"user": "human", "assistant": "ai"}.get(role, "system")
        return {"type": kind, "data": {"content": text, "type": kind}}

    def answer(self, message: Json, call: Part, text: str) -> Json:
        data = {
            "content": text,
            "type": "tool",
            "name": call.name,
            "tool_call_id": call.id,
            "status": "error",
        }
        return {"type": "tool", "data": data}
