"""TanStack AI's model messages, and AG-UI's, which they extend."""

from collections.abc import Iterator
from typing import Any

from threadstore.formats.protocol import Format, Part, Path, compute_text_id, get_string, iterate_objects
from threadstore.messages.serialization import Json


def _is_ag_ui_block(block: Json) -> bool:
    source = block.get("source")
    if isinstance(source, dict):
        return "value" in source
    return "mimeType" in block or (block.get("type") == "text" and "content" in block)


class AgUi(Format):
    name = "ag-ui"
    drops_malformed_parts = True

    def recognises(self, message: Json) -> bool:
        role = message.get("role")
        if role == "tool":
            return "toolCallId" in message
        if role in ("reasoning", "activity"):
            return "id" in message and "content" in message
        return self._has_plain_role(message) and (
            "toolCalls" in message
            or isinstance(message.get("thinking"), list)
            or any(_is_ag_ui_block(block) for _, block in iterate_objects(message.get("content")))
        )

    def parts(self, message: Json) -> Iterator[Part]:
        role = message["role"]
        if role in ("reasoning", "activity"):
            yield Part("reasoning" if role == "reasoning" else "other", ())
            return
        if role == "tool":
            yield Part(
                "result", (), ("content",), get_string(message, "toolCallId"), get_string(message, "name")
            )
        if message.get("thinking"):
            yield Part("thinking", ("thinking",))
        yield from super().parts(message)
        for index, call in iterate_objects(message.get("toolCalls")):
            path = ("toolCalls", index)
            metadata = call.get("metadata")
            if isinstance(metadata, dict) and metadata.get("providerExecuted"):
                yield Part("other", path)
            else:
                name = get_string(call, "function", "name")
                yield Part("call", path, (*path, "function", "arguments"), get_string(call, "id"), name)

    def block_parts(self, block: Json, path: Path) -> Iterator[Part]:
        if block.get("type") == "text" and "content" in block:
            yield Part("text", path, (*path, "content"))
        else:
            yield from super().block_parts(block, path)

    def without_thinking(self, message: Json) -> Json:
        return {key: value for key, value in message.items() if key != "blockOrder"}

    def placeholder(self, message: Json, media: Part, text: str) -> Any:
        # TanStack calls the text `content`, AG-UI calls it `text`, and only AG-UI requires ids.
        texts = [block for _, block in iterate_objects(message.get("content")) if block.get("type") == "text"]
        is_ag_ui = "text" in texts[0] if texts else "id" in message
        return {"type": "text", "text" if is_ag_ui else "content": text}

    def answer(self, message: Json, call: Part, text: str) -> Json:
        id = (
            {"id": f"result-{compute_text_id(get_string(message, 'id') + call.id)}"}
            if "id" in message
            else {}
        )
        return {**id, "role": "tool", "toolCallId": call.id, "content": text}
