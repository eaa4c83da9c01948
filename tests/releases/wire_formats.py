"""Message builders for each wire format.

Text carries a label such as `<question 3>`, so that a test can compare which messages a view holds
without depending on how the view is worded.
"""

import json
import re

IMAGE_DATA = "iVBORw0KGgo" * 4
TIMESTAMP = "2025-01-01T00:00:00Z"


def find_labels(value):
    """Return the labels in `value`, in order. Objects that are not JSON are searched by their `repr`."""
    return re.findall(r"<([a-z]+ \d+)>", json.dumps(value, default=repr))


def build_text(kind, number, repeat_count=3):
    return f"<{kind} {number}>" + " the parcel left the depot" * repeat_count


class OpenAIChatBuilder:
    def build_message(self, role, content):
        return {"role": role, "content": content}

    def build_image_request(self, text):
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{IMAGE_DATA}"}}
        return self.build_message("user", [{"type": "text", "text": text}, image])

    def build_tool_call(self, call_id, thinking):
        call = {"id": call_id, "type": "function", "function": {"name": "track", "arguments": "{}"}}
        content = [{"type": "vendor_reasoning", "payload": thinking}]
        return [{"role": "assistant", "content": content, "tool_calls": [call]}]

    def build_tool_result(self, call_id, text):
        return {"role": "tool", "content": text, "tool_call_id": call_id}


class OpenAIResponsesBuilder(OpenAIChatBuilder):
    def build_image_request(self, text):
        image = {"type": "input_image", "image_url": f"data:image/png;base64,{IMAGE_DATA}"}
        return self.build_message("user", [{"type": "input_text", "text": text}, image])

    def build_tool_call(self, call_id, thinking):
        summary = [{"type": "summary_text", "text": thinking}]
        return [
            {"type": "reasoning", "id": f"rs_{call_id}", "summary": summary, "encrypted_content": "c2ln"},
            {"type": "function_call", "call_id": call_id, "name": "track", "arguments": "{}"},
        ]

    def build_tool_result(self, call_id, text):
        return {"type": "function_call_output", "call_id": call_id, "output": text}


class AnthropicBuilder(OpenAIChatBuilder):
    def build_image_request(self, text):
        source = {"type": "base64", "media_type": "image/png", "data": IMAGE_DATA}
        return self.build_message(
            "user", [{"type": "text", "text": text}, {"type": "image", "source": source}]
        )

    def build_tool_call(self, call_id, thinking):
        blocks = [
            {"type": "thinking", "thinking": thinking, "signature": "c2ln"},
            {"type": "tool_use", "id": call_id, "name": "track", "input": {}},
        ]
        return [self.build_message("assistant", blocks)]

    def build_tool_result(self, call_id, text):
        return self.build_message("user", [{"type": "tool_result", "tool_use_id": call_id, "content": text}])


class AgUiBuilder(OpenAIChatBuilder):
    def build_image_request(self, text):
        image = {"type": "image", "source": {"type": "data", "value": IMAGE_DATA, "mimeType": "image/png"}}
        return self.build_message("user", [{"type": "text", "content": text}, image])

    def build_tool_call(self, call_id, thinking):
        call = {"id": call_id, "type": "function", "function": {"name": "track", "arguments": "{}"}}
        signed = {"content": thinking, "signature": "c2ln"}
        return [{"role": "assistant", "content": "Checking.", "thinking": [signed], "toolCalls": [call]}]

    def build_tool_result(self, call_id, text):
        return {"role": "tool", "content": text, "toolCallId": call_id}


class PydanticAIBuilder:
    def build_message(self, role, content):
        if role == "assistant":
            return {"parts": [{"content": content, "part_kind": "text"}], "kind": "response"}
        part = {"content": content, "timestamp": TIMESTAMP, "part_kind": f"{role}-prompt"}
        return {"parts": [part], "kind": "request"}

    def build_image_request(self, text):
        image = {"kind": "binary", "data": IMAGE_DATA, "media_type": "image/png"}
        return self.build_message("user", [text, image])

    def build_tool_call(self, call_id, thinking):
        parts = [
            {"content": thinking, "signature": "c2ln", "provider_name": "anthropic", "part_kind": "thinking"},
            {"tool_name": "track", "args": {}, "tool_call_id": call_id, "part_kind": "tool-call"},
        ]
        return [{"parts": parts, "kind": "response"}]

    def build_tool_result(self, call_id, text):
        part = {"tool_name": "track", "content": text, "tool_call_id": call_id, "part_kind": "tool-return"}
        return {"parts": [part], "kind": "request"}


class LangChainBuilder(OpenAIChatBuilder):
    def build_message(self, role, content, **fields):
        message_type = {"user": "human", "assistant": "ai"}.get(role, role)
        return {"type": message_type, "data": {"content": content, "type": message_type, **fields}}

    def build_tool_call(self, call_id, thinking):
        [anthropic_message] = AnthropicBuilder().build_tool_call(call_id, thinking)
        call = {"name": "track", "args": {}, "id": call_id, "type": "tool_call"}
        return [self.build_message("assistant", anthropic_message["content"], tool_calls=[call])]

    def build_tool_result(self, call_id, text):
        return self.build_message("tool", text, tool_call_id=call_id)


BUILDERS = {
    "openai_chat": OpenAIChatBuilder(),
    "openai_responses": OpenAIResponsesBuilder(),
    "anthropic": AnthropicBuilder(),
    "ag_ui": AgUiBuilder(),
    "pydantic_ai": PydanticAIBuilder(),
    "langchain": LangChainBuilder(),
}
