"""A scripted model server that rejects oversized prompts and unpaired tool calls."""

import asyncio
import json
from collections import deque

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from tests.support import upstream_protocols as protocols
from tests.support.chats import make_assistant_message
from tests.support.model_server import count_tokens

_STATEFUL_PARAMETERS = ("previous_response_id", "conversation", "background", "thread")

DONE = b"data: [DONE]\n\n"
DEFAULT_REPLY = make_assistant_message("All is well.")


def encode_event(value):
    return f"data: {json.dumps(value, ensure_ascii=False)}\n\n".encode()


def make_chunk(finish_reason=None, index=0, **delta):
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
    return encode_event(
        {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}
    )


def make_chunks(message, index=0):
    """Yield the chunks that stream `message` as the choice `index`."""
    yield make_chunk(index=index, role="assistant", refusal=None)
    for key in ("reasoning_content", "content"):
        text = message.get(key) or ""
        for start in range(0, len(text), 40):
            yield make_chunk(index=index, **{key: text[start : start + 40]})
    for call_index, call in enumerate(message.get("tool_calls", ())):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield make_chunk(index=index, tool_calls=[{**call, "index": call_index, "function": {"name": name}}])
        for part in (arguments[:3], arguments[3:]):
            yield make_chunk(index=index, tool_calls=[{"index": call_index, "function": {"arguments": part}}])
    yield make_chunk("tool_calls" if "tool_calls" in message else "stop", index)


def make_stream_response(*parts):
    """Return a response that sends each `bytes` part and waits for each `asyncio.Event` part, in order."""

    async def generate_body():
        for part in parts:
            if isinstance(part, asyncio.Event):
                await part.wait()
            else:
                yield part

    return StreamingResponse(generate_body(), media_type="text/event-stream")


def make_overflow_response(context_window, prompt_tokens):
    """Return the body of OpenAI's context overflow error."""
    text = f"This model's maximum context length is {context_window} tokens. "
    text += f"However, your messages resulted in {prompt_tokens} tokens."
    return {"error": {"message": text, "type": "invalid_request_error", "code": "context_length_exceeded"}}


def are_tool_calls_paired(messages):
    pending_call_ids = set()
    for message in messages:
        if message["role"] == "tool" and message["tool_call_id"] in pending_call_ids:
            pending_call_ids.remove(message["tool_call_id"])
        elif pending_call_ids or message["role"] == "tool":
            return False
        else:
            pending_call_ids = {call["id"] for call in message.get("tool_calls") or ()}
    return not pending_call_ids


class ScriptedUpstream:
    """An ASGI app that answers each chat request with the next item of `script`, or else `DEFAULT_REPLY`.

    An item is a message, a list of messages (one per choice) or a `Response`. A summary request consumes
    no item.
    """

    def __init__(self):
        self.context_window = 10**6
        self.requires_paired_tool_calls = True
        self.script = deque()
        self.requests = []
        self.summary_requests = []
        self.request_headers = []
        self.errors = []
        self.open_response_count = 0

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        self.request_headers.append(dict(request.headers))
        if request.url.path == "/v1/models":
            response = JSONResponse({"object": "list", "data": [{"id": "m", "object": "model"}]})
        elif request.url.path in ("/v1/responses", "/v1/messages"):
            response = self._build_protocol_response(await request.json())
        elif request.url.path == "/v1/messages/count_tokens":
            response = JSONResponse({"input_tokens": count_tokens(await request.json())})
        else:
            assert request.url.path == "/v1/chat/completions"
            response = self._build_response(await request.json())
        self.open_response_count += 1
        try:
            await response(scope, receive, send)
        finally:
            self.open_response_count -= 1

    def _reject_request(self, error):
        self.errors.append(error)
        return JSONResponse(error, 400)

    def _build_protocol_response(self, body):
        """Answer in Responses or Anthropic Messages, where a script item is a list of items or blocks."""
        is_anthropic, prompt_tokens = "messages" in body, len(json.dumps(body)) // 4
        assert all(body.get(key) is None for key in _STATEFUL_PARAMETERS)
        assert "max_tokens" in body if is_anthropic else body["store"] is False
        if prompt_tokens > self.context_window:
            if is_anthropic:
                return protocols.make_anthropic_overflow(self.context_window, prompt_tokens)
            return self._reject_request(make_overflow_response(self.context_window, prompt_tokens))
        if "You are writing the notes" in str(body):
            self.summary_requests.append(body)
            reply = f"Summary {len(self.summary_requests)}."
        else:
            self.requests.append(body)
            reply = self.script.popleft() if self.script else DEFAULT_REPLY["content"]
        if isinstance(reply, Response):
            return reply
        if is_anthropic:
            blocks = [{"type": "text", "text": reply}] if isinstance(reply, str) else reply
            content = protocols.make_anthropic_message(blocks, prompt_tokens)
        else:
            items = [protocols.make_output_message(reply)] if isinstance(reply, str) else reply
            content = protocols.make_response_object(items, prompt_tokens)
        make_events = protocols.make_anthropic_events if is_anthropic else protocols.make_response_events
        return make_stream_response(*make_events(content)) if body.get("stream") else JSONResponse(content)

    def _build_response(self, body):
        prompt_tokens = count_tokens(body)
        if prompt_tokens > self.context_window:
            return self._reject_request(make_overflow_response(self.context_window, prompt_tokens))
        if self.requires_paired_tool_calls and not are_tool_calls_paired(body["messages"]):
            return self._reject_request({"error": {"message": "Unpaired."}})
        if "You are writing the notes" in str(body["messages"][0].get("content")):
            self.summary_requests.append(body)
            reply = make_assistant_message(f"Summary {len(self.summary_requests)}.")
        else:
            self.requests.append(body)
            reply = self.script.popleft() if self.script else DEFAULT_REPLY
        if isinstance(reply, Response):
            return reply
        messages = reply if isinstance(reply, list) else [reply]
        common_fields = {"id": "c", "created": 1, "model": "m", "usage": {"prompt_tokens": prompt_tokens}}
        if body.get("stream"):
            chunks = [
                chunk for index, message in enumerate(messages) for chunk in make_chunks(message, index)
            ]
            return make_stream_response(*chunks, encode_event({**common_fields, "choices": []}), DONE)
        choices = [
            {
                "index": index,
                "finish_reason": "stop",
                "message": {"refusal": None, "annotations": [], **message},
            }
            for index, message in enumerate(messages)
        ]
        return JSONResponse({**common_fields, "object": "chat.completion", "choices": choices})
