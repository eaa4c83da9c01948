"""Builders of messages in the formats of frameworks."""

import itertools
from typing import ClassVar

from tests.support.provider_builders import BASE64_DATA, AnthropicBuilder, OpenAIChatBuilder

TIMESTAMP = "2025-01-01T00:00:00Z"


class AgUiBuilder(OpenAIChatBuilder):
    image: ClassVar = {
        "type": "image",
        "source": {"type": "data", "value": BASE64_DATA, "mimeType": "image/png"},
    }

    def make_text_block(self, text):
        return {"type": "text", "content": text}

    def make_reply(self, text, signature, call_ids, make_arguments):
        tool_calls = [
            {"id": call_id, "type": "function", "function": {"name": "look", "arguments": "{}"}}
            for call_id in call_ids
        ]
        thinking = {"thinking": [{"content": "hmm", "signature": signature}]} if signature else {}
        return [
            self.make_message("assistant", text) | thinking | ({"toolCalls": tool_calls} if call_ids else {})
        ]

    def make_tool_results(self, tool_results, include_media):
        outputs = [
            (call_id, [self.make_text_block(text), self.image] if include_media else text)
            for call_id, text in tool_results
        ]
        return [self.make_message("tool", output) | {"toolCallId": call_id} for call_id, output in outputs]


class PydanticAIBuilder(OpenAIChatBuilder):
    image: ClassVar = {"kind": "image-url", "url": "https://example.com/a.png", "media_type": "image/png"}

    def make_model_request(self, *parts):
        return {"parts": list(parts), "kind": "request"}

    def make_part(self, kind, content, **extra_fields):
        return {"content": content, "timestamp": TIMESTAMP, **extra_fields, "part_kind": kind}

    def make_system_message(self, text):
        return self.make_model_request(self.make_part("system-prompt", text))

    def make_user_message(self, text, blocks):
        return self.make_model_request(
            self.make_part("user-prompt", [text, self.image] if self.image in blocks else text)
        )

    def make_reply(self, text, signature, call_ids, make_arguments):
        thinking_part = {"content": "hmm", "signature": signature, "provider_name": "anthropic"}
        parts = [
            *([thinking_part | {"part_kind": "thinking"}] if signature else []),
            {"content": text, "part_kind": "text"},
            *(
                {"tool_name": "look", "args": {}, "tool_call_id": call_id, "part_kind": "tool-call"}
                for call_id in call_ids
            ),
        ]
        return [{"parts": parts, "kind": "response"}]

    def make_tool_results(self, tool_results, include_media):
        outputs = [(call_id, {"rows": [text]} if include_media else text) for call_id, text in tool_results]
        parts = [
            self.make_part("tool-return", output, tool_name="look", tool_call_id=call_id)
            for call_id, output in outputs
        ]
        return [self.make_model_request(*parts)]

    def make_empty_message(self):
        return {"parts": [], "kind": "response"}

    def merge_request(self, results, text):
        return self.make_model_request(*results["parts"], self.make_part("user-prompt", text))


class LangChainBuilder(OpenAIChatBuilder):
    def make_message(self, role, content, **extra_fields):
        kind = {"user": "human", "assistant": "ai"}.get(role, role)
        return {"type": kind, "data": {"content": content, "type": kind, "id": None, **extra_fields}}

    def make_reply(self, text, signature, call_ids, make_arguments):
        tool_calls = [
            {"name": "look", "args": {}, "id": call_id, "type": "tool_call"} for call_id in call_ids
        ]
        content = AnthropicBuilder().make_assistant_blocks(text, signature, call_ids) if signature else text
        return [self.make_message("assistant", content, tool_calls=tool_calls)]

    def make_tool_results(self, tool_results, include_media):
        outputs = [
            (call_id, [self.make_text_block(text), self.image] if include_media else text)
            for call_id, text in tool_results
        ]
        return [self.make_message("tool", output, tool_call_id=call_id) for call_id, output in outputs]

    def make_empty_message(self):
        return self.make_message("assistant", "", tool_calls=[])


class VercelModelBuilder(OpenAIChatBuilder):
    image: ClassVar = {"type": "file", "data": BASE64_DATA, "mediaType": "image/png"}

    def make_system_message(self, text):
        return None

    def make_reply(self, text, signature, call_ids, make_arguments):
        thinking = {
            "type": "reasoning",
            "text": "hmm",
            "providerOptions": {"anthropic": {"signature": signature}},
        }
        calls = [
            {"type": "tool-call", "toolCallId": call_id, "toolName": "look", "input": {}}
            for call_id in call_ids
        ]
        parts = [*([thinking] if signature else []), self.make_text_block(text), *calls]
        return [self.make_message("assistant", parts)]

    def make_tool_results(self, tool_results, include_media):
        def make_output(text):
            if include_media:
                return {
                    "type": "content",
                    "value": [self.make_text_block(text), self.image | {"type": "image-data"}],
                }
            return {"type": "json", "value": {"rows": [text]}}

        parts = [
            {"type": "tool-result", "toolCallId": call_id, "toolName": "look", "output": make_output(text)}
            for call_id, text in tool_results
        ]
        return [self.make_message("tool", parts)]

    def make_empty_message(self):
        return self.make_message("assistant", [])


class VercelUiBuilder(OpenAIChatBuilder):
    """Builds UI messages, in which the part of a call also holds its result."""

    image: ClassVar = {
        "type": "file",
        "mediaType": "image/png",
        "url": f"data:image/png;base64,{BASE64_DATA}",
    }

    def __init__(self):
        self.message_ids = itertools.count()

    def make_message(self, role, content):
        parts = [self.make_text_block(content)] if isinstance(content, str) else content
        return {"id": f"message-{next(self.message_ids)}", "role": role, "parts": parts}

    def make_reply(self, text, signature, call_ids, make_arguments):
        calls = [
            {"type": "tool-look", "toolCallId": call_id, "state": "input-available", "input": {}}
            for call_id in call_ids
        ]
        return [self.make_message("assistant", [{"type": "step-start"}, self.make_text_block(text), *calls])]

    def make_tool_results(self, tool_results, include_media):
        return []

    def make_tool_round(self, call_messages, tool_results, include_media):
        [message], outputs = call_messages, dict(tool_results)
        for part in message["parts"]:
            if part.get("toolCallId") in outputs:
                part |= {"state": "output-available", "output": {"rows": [outputs[part["toolCallId"]]]}}
        return [message]

    def make_empty_message(self):
        return self.make_message("assistant", [])

    def make_unknown_block(self, text):
        return {"type": "data-novel", "data": text}
