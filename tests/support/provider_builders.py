"""Builders of messages in the formats of the providers' own APIs."""

from base64 import b64encode
from typing import ClassVar

BASE64_DATA = "iVBORw0KGgo" * 20


class OpenAIChatBuilder:
    """Builds OpenAI Chat Completions messages. Subclasses override the methods for other formats.

    A method returns None if the format has no such message.
    """

    image: ClassVar = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64_DATA}"}}

    def make_text_block(self, text):
        return {"type": "text", "text": text}

    def make_message(self, role, content):
        return {"role": role, "content": content}

    def make_system_message(self, text):
        return self.make_message("system", text)

    def make_user_message(self, text, blocks):
        return self.make_message("user", [self.make_text_block(text), *blocks] if blocks else text)

    def make_reply(self, text, signature, call_ids, make_arguments):
        tool_calls = [
            {"id": call_id, "type": "function", "function": {"name": "look", "arguments": "{}"}}
            for call_id in call_ids
        ]
        return [
            self.make_message("assistant", text)
            | ({"tool_calls": tool_calls} if call_ids or signature else {})
        ]

    def make_tool_results(self, tool_results, include_media):
        return [self.make_message("tool", text) | {"tool_call_id": call_id} for call_id, text in tool_results]

    def make_tool_round(self, call_messages, tool_results, include_media):
        return call_messages + (self.make_tool_results(tool_results, include_media) if tool_results else [])

    def make_empty_message(self):
        return self.make_message("assistant", None)

    def make_thinking_only_message(self, signature):
        return None

    def make_native_compaction(self, label):
        return None

    def merge_request(self, results, text):
        return None

    def make_unknown_block(self, text):
        return {"type": "novel", "novel": text}

    def make_setting(self, label):
        return None

    def make_marked_request(self, text):
        """Return a user message with a cache mark, if the format has cache marks."""
        return self.make_user_message(text, [])

    def make_parsed_reply(self, text):
        """Return a reply with the fields that the SDK adds to a parsed response, if the format has any."""
        return self.make_reply(text, None, [], None)

    def make_open_call_turns(self, call_id, generate_text):
        """Return variants of the messages after a request in which a call stays open, up to a final reply."""
        return []


class OpenAIResponsesBuilder(OpenAIChatBuilder):
    image: ClassVar = {"type": "input_image", "image_url": f"data:image/png;base64,{BASE64_DATA}"}

    def make_text_block(self, text):
        return {"type": "input_text", "text": text}

    def make_reply(self, text, signature, call_ids, make_arguments):
        output_message = {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": text}],
        }
        reasoning = {
            "type": "reasoning",
            "id": f"rs_{signature}",
            "summary": [],
            "encrypted_content": BASE64_DATA,
        }
        return [
            *([reasoning] if signature else []),
            *([output_message] if len(call_ids) != 1 else []),
            *(
                {"type": "function_call", "call_id": call_id, "name": "look", "arguments": make_arguments()}
                for call_id in call_ids
            ),
        ]

    def make_tool_results(self, tool_results, include_media):
        outputs = [
            (call_id, [self.make_text_block(text), self.image] if include_media else text)
            for call_id, text in tool_results
        ]
        return [
            {"type": "function_call_output", "call_id": call_id, "output": output}
            for call_id, output in outputs
        ]

    def make_empty_message(self):
        return self.make_message("assistant", "")

    def make_thinking_only_message(self, signature):
        return self.make_reply("", signature, [], None)[0]

    def make_native_compaction(self, label):
        return {"type": "compaction", "id": label, "encrypted_content": BASE64_DATA}

    def make_setting(self, label):
        return {"type": "configuration_update", "id": label, "reasoning": {"effort": "low"}}

    def make_parsed_reply(self, text):
        block = {"type": "output_text", "text": text, "parsed": {"city": "Oslo"}}
        return [{"type": "message", "role": "assistant", "content": [block]}]

    def make_open_call_turns(self, call_id, generate_text):
        def make_round(round_call_id, **call_fields):
            [call] = self.make_reply("", None, [round_call_id], generate_text)
            return call | call_fields, *self.make_tool_results([(round_call_id, generate_text())], False)

        async_call, async_output = make_round(call_id, **{"async": True})
        turn = [
            *self.make_reply(generate_text(), None, [], None),
            self.make_user_message(generate_text(), []),
        ]
        program = {"type": "program", "call_id": call_id, "code": generate_text(), "fingerprint": "Zm9v"}
        program_round = make_round(f"{call_id}a", caller={"type": "program", "caller_id": call_id})
        program_output = {"type": "program_output", "call_id": call_id, "result": generate_text()}
        return [[async_call], [async_call, *turn, async_output], [program, *program_round, program_output]]


class AnthropicBuilder(OpenAIChatBuilder):
    image: ClassVar = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": BASE64_DATA},
    }

    def make_assistant_blocks(self, text, signature, call_ids):
        thinking = [{"type": "thinking", "thinking": "hmm", "signature": signature}] if signature else []
        tool_uses = [{"type": "tool_use", "id": call_id, "name": "look", "input": {}} for call_id in call_ids]
        return [*thinking, self.make_text_block(text), *tool_uses]

    def make_reply(self, text, signature, call_ids, make_arguments):
        return [self.make_message("assistant", self.make_assistant_blocks(text, signature, call_ids))]

    def make_tool_results(self, tool_results, include_media):
        outputs = [
            (call_id, [self.make_text_block(text), self.image] if include_media else text)
            for call_id, text in tool_results
        ]
        blocks = [
            {"type": "tool_result", "tool_use_id": call_id, "content": output} for call_id, output in outputs
        ]
        return [self.make_message("user", blocks)]

    def make_empty_message(self):
        return self.make_message("assistant", [])

    def make_thinking_only_message(self, signature):
        return self.make_message("assistant", self.make_assistant_blocks("", signature, [])[:1])

    def make_native_compaction(self, label):
        return self.make_message("assistant", [{"type": "compaction", "content": label}])

    def merge_request(self, results, text):
        return self.make_message("user", [*results["content"], self.make_text_block(text)])

    def make_setting(self, label):
        return self.make_message("system", []) | {"output_config": {"effort": "low"}}

    def make_marked_request(self, text):
        return self.make_message(
            "user", [self.make_text_block(text) | {"cache_control": {"type": "ephemeral"}}]
        )

    def make_parsed_reply(self, text):
        return [self.make_message("assistant", [self.make_text_block(text) | {"parsed_output": None}])]

    def make_open_call_turns(self, call_id, generate_text):
        def make_result(**fields):
            [message] = self.make_tool_results([(call_id, generate_text())], False)
            return self.make_message("user", [message["content"][0] | fields])

        [call], [reply] = (self.make_reply(generate_text(), None, ids, None) for ids in ([call_id], []))
        search = {"type": "server_tool_use", "id": f"srv{call_id}", "name": "web_search", "input": {}}
        page = {"type": "web_search_result", "title": generate_text(), "encrypted_content": BASE64_DATA}
        search_result = {"type": "web_search_tool_result", "tool_use_id": search["id"], "content": [page]}
        return [
            [call, make_result(status="running")],
            [call, make_result(status="running"), reply, make_result(status="completed")],
            [
                self.make_message("assistant", [search, *call["content"]]),
                make_result(),
                self.make_message("assistant", [search_result, *reply["content"]]),
                self.make_user_message(generate_text(), []),
            ],
        ]


class GeminiBuilder(OpenAIChatBuilder):
    """Builds the REST spelling, with call ids."""

    image: ClassVar = {"inlineData": {"mimeType": "image/png", "data": BASE64_DATA}}
    call_key, result_key, signature_key = "functionCall", "functionResponse", "thoughtSignature"

    def make_call_identity(self, call_id):
        return {"id": call_id, "name": "look"}

    def make_text_block(self, text):
        return {"text": text}

    def make_message(self, role, content):
        return {"role": "model" if role == "assistant" else role, "parts": content}

    def make_system_message(self, text):
        return None

    def make_user_message(self, text, blocks):
        return self.make_message("user", [self.make_text_block(text), *blocks])

    def make_reply(self, text, signature, call_ids, make_arguments):
        parts = [{self.call_key: self.make_call_identity(call_id) | {"args": {}}} for call_id in call_ids]
        parts.insert(0, self.make_text_block(text))
        if signature:
            parts[1 if call_ids else 0][self.signature_key] = b64encode(signature.encode()).decode()
        return [self.make_message("assistant", parts)]

    def make_tool_results(self, tool_results, include_media):
        media = {"parts": [self.image]} if include_media else {}
        parts = [
            {self.result_key: self.make_call_identity(call_id) | {"response": {"output": text}} | media}
            for call_id, text in tool_results
        ]
        return [self.make_message("user", parts)]

    def make_empty_message(self):
        return self.make_message("assistant", [])

    def merge_request(self, results, text):
        return self.make_message("user", [*results["parts"], self.make_text_block(text)])

    def make_unknown_block(self, text):
        return {"executableCode": {"language": "PYTHON", "code": text}}


class GeminiSdkBuilder(GeminiBuilder):
    """Builds the Python SDK's spelling, with calls that pair by name."""

    image: ClassVar = {"inline_data": {"mime_type": "image/png", "data": BASE64_DATA}}
    call_key, result_key, signature_key = "function_call", "function_response", "thought_signature"

    def make_call_identity(self, call_id):
        return {"name": f"look_{call_id}"}

    def make_unknown_block(self, text):
        return {"executable_code": {"language": "PYTHON", "code": text}}


class BedrockBuilder(GeminiBuilder):
    image: ClassVar = {"image": {"format": "png", "source": {"bytes": BASE64_DATA}}}

    def make_message(self, role, content):
        return {"role": role, "content": content}

    def make_reply(self, text, signature, call_ids, make_arguments):
        thinking = {"reasoningContent": {"reasoningText": {"text": "hmm", "signature": signature}}}
        calls = [{"toolUse": {"toolUseId": call_id, "name": "look", "input": {}}} for call_id in call_ids]
        return [self.make_message("assistant", [*([thinking] if signature else []), {"text": text}, *calls])]

    def make_tool_results(self, tool_results, include_media):
        outputs = [
            (call_id, [{"json": {"rows": [text]}}, self.image] if include_media else [{"text": text}])
            for call_id, text in tool_results
        ]
        blocks = [{"toolResult": {"toolUseId": call_id, "content": output}} for call_id, output in outputs]
        return [self.make_message("user", blocks)]

    def merge_request(self, results, text):
        return self.make_message("user", [*results["content"], {"text": text}])

    def make_unknown_block(self, text):
        return {"guardContent": {"text": {"text": text}}}

    def make_marked_request(self, text):
        return self.make_user_message(text, [{"cachePoint": {"type": "default"}}])


class OllamaBuilder(OpenAIChatBuilder):
    def make_user_message(self, text, blocks):
        return self.make_message("user", text) | ({"images": [BASE64_DATA]} if self.image in blocks else {})

    def make_reply(self, text, signature, call_ids, make_arguments):
        calls = [{"function": {"name": f"look_{call_id}", "arguments": {}}} for call_id in call_ids]
        fields = ({"thinking": "hmm"} if signature else {}) | ({"tool_calls": calls} if calls else {})
        return [self.make_message("assistant", text) | fields]

    def make_tool_results(self, tool_results, include_media):
        return [
            self.make_message("tool", text) | {"tool_name": f"look_{call_id}"}
            for call_id, text in tool_results
        ]

    def make_empty_message(self):
        return self.make_message("assistant", "")
