"""Pydantic AI's messages, as `ModelMessagesTypeAdapter` dumps them."""

from collections.abc import Iterator
from typing import Any

from threadstore.formats.protocol import Format, Part, Path, Role, get_string, iterate_objects
from threadstore.messages.serialization import Json

_SIGNING_PROVIDERS = ("anthropic", "bedrock")


def _is_result(part: Json) -> bool:
    kind = part.get("part_kind")
    return kind == "tool-return" or (kind == "retry-prompt" and bool(part.get("tool_name")))


class PydanticAI(Format):
    name = "pydantic-ai"
    drops_malformed_parts = True
    results_key = "parts"
    splits_replies = True

    def recognises(self, message: Json) -> bool:
        return message.get("kind") in ("request", "response") and isinstance(message.get("parts"), list)

    def role(self, message: Json) -> Role:
        if message["kind"] == "response":
            return "assistant"
        kinds = {get_string(part, "part_kind") for _, part in iterate_objects(message["parts"])}
        if "user-prompt" in kinds or "speech" in kinds:
            return "user"
        # What is left is the framework talking to the model: results, retries and changes of tools.
        return "system" if kinds == {"system-prompt"} else "tool"

    def parts(self, message: Json) -> Iterator[Part]:
        for index, part in iterate_objects(message["parts"]):
            path = ("parts", index)
            content = (*path, "content")
            kind, id, name = (get_string(part, key) for key in ("part_kind", "tool_call_id", "tool_name"))
            if _is_result(part):
                yield Part("result", path, content, id, name)
                yield from self.content_parts(part.get("content"), content)
            elif kind == "tool-call":
                yield Part("call", path, (*path, "args"), id, name)
            elif kind == "system-prompt":
                yield Part("system", path, content)
            elif kind in ("builtin-tool-call", "builtin-tool-return"):
                yield Part("other", path, id=id, stays_open=kind == "builtin-tool-call")
            elif kind == "speech" and isinstance(part.get("transcript"), str):
                yield Part("text", path, (*path, "transcript"))
            elif kind in ("user-prompt", "text", "retry-prompt", "retry-feedback"):
                yield from self.content_parts(part.get("content"), content)
            elif kind == "thinking":
                yield Part(
                    "thinking" if part.get("provider_name") in _SIGNING_PROVIDERS else "reasoning", path
                )
            elif kind == "file":
                yield Part("media", path, name="file")
            else:
                # A compaction with no payload failed.
                has_payload = any(
                    part.get(key) for key in ("content", "encrypted_content", "provider_details")
                )
                yield Part("native" if kind == "compaction" and has_payload else "other", path)

    def block_parts(self, block: Json, path: Path) -> Iterator[Part]:
        if block.get("kind") == "text-content" and isinstance(block.get("content"), str):
            yield Part("text", path, (*path, "content"))
        else:
            yield from super().block_parts(block, path)

    def note(self, text: str, role: str, like: Json) -> Json:
        if role == "assistant":
            return {"parts": [{"content": text, "part_kind": "text"}], "kind": "response"}
        kind = "user-prompt" if role == "user" else "system-prompt"
        return {"parts": [{"content": text, "part_kind": kind}], "kind": "request"}

    def placeholder(self, message: Json, media: Part, text: str) -> Any:
        return {"content": text, "part_kind": "text"} if len(media.path) == 2 else text

    def answer(self, message: Json, call: Part, text: str) -> Json:
        result = {
            "tool_name": call.name,
            "content": text,
            "tool_call_id": call.id,
            "part_kind": "tool-return",
        }
        return {"parts": [result], "kind": "request"}
