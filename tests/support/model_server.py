"""A scripted loopback model server for each provider's protocol, with a context window limit."""

import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import provider_protocols


def count_tokens(body):
    """Count the tokens in the request `body`. Like some real tokenizers, this exceeds `estimate_tokens`."""
    contents = body.get("contents", [])
    return (
        len(json.dumps([body.get(key) for key in ("messages", "input", "system", "tools")] + contents)) // 4
    )


# Each builder returns the non-streaming response body and the equivalent list of stream chunks.
def _build_chat_response(text, input_tokens, is_truncated):
    common_fields = {"id": "chatcmpl-1", "created": 1, "model": "scripted"}
    usage = {"prompt_tokens": input_tokens, "completion_tokens": 2, "total_tokens": input_tokens + 2}
    choice = {"index": 0, "finish_reason": "length" if is_truncated else "stop"}
    message = {"role": "assistant", "content": text}
    response = {
        **common_fields,
        "object": "chat.completion",
        "choices": [{**choice, "message": message}],
        "usage": usage,
    }
    chunk = {**common_fields, "object": "chat.completion.chunk"}
    return response, [
        {**chunk, "choices": [{"index": 0, "delta": {"role": "assistant", "content": text[:2]}}]},
        {**chunk, "choices": [{**choice, "delta": {"content": text[2:]}}], "usage": usage},
    ]


def _build_responses_response(text, input_tokens, is_truncated):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    item = {
        "type": "message",
        "id": f"msg_{input_tokens}",
        "role": "assistant",
        "status": "completed",
        "content": content,
    }
    usage = {"input_tokens": input_tokens, "output_tokens": 2, "total_tokens": input_tokens + 2}
    usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    response = {"id": "resp_1", "object": "response", "created_at": 1, "model": "scripted", "usage": usage}
    response |= {"status": "incomplete" if is_truncated else "completed", "output": [item]}
    return response, [
        {"type": "response.output_text.delta", "item_id": item["id"], "content_index": 0, "delta": text},
        {"type": "response.completed", "response": response},
    ]


def _build_anthropic_response(text, input_tokens, is_truncated):
    usage = {"input_tokens": 3, "cache_read_input_tokens": input_tokens - 3, "output_tokens": 2}
    stop_fields = {"stop_reason": "max_tokens" if is_truncated else "end_turn"}
    message = {
        "id": f"msg_{input_tokens}",
        "type": "message",
        "role": "assistant",
        "model": "scripted",
        "usage": usage,
    }
    return {**message, **stop_fields, "content": [{"type": "text", "text": text}]}, [
        {"type": "message_start", "message": {**message, "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop_fields, "usage": {"output_tokens": 2}},
        {"type": "message_stop"},
    ]


_PROTOCOLS_BY_ROUTE = {
    "completions": ("chat", _build_chat_response),
    "responses": ("responses", _build_responses_response),
    "messages": ("anthropic", _build_anthropic_response),
    "generateContent": ("gemini", provider_protocols.build_gemini_response),
    "streamGenerateContent": ("gemini", provider_protocols.build_gemini_response),
    "converse": ("bedrock", provider_protocols.build_bedrock_response),
    "converse-stream": ("bedrock", provider_protocols.build_bedrock_response),
    "chat": ("ollama", provider_protocols.build_ollama_response),
}


class _ModelRequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        model, route = self.server, re.split("[/:]", self.path.partition("?")[0])[-1]
        protocol, build_response = _PROTOCOLS_BY_ROUTE[route]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_stream = body.get("stream") or "stream" in route
        input_tokens, status = count_tokens(body), 200
        if input_tokens > model.window:
            model.refused.append(body)
            response, chunks = provider_protocols.build_overflow_error(protocol, input_tokens, model.window)
            status = 200 if is_stream and model.overflows_in_stream else 400
        else:
            model.accepted.append(body)
            response, chunks = build_response(model.text, input_tokens, model.cut_off)
            chunks = model.chunks or chunks
        if is_stream and status == 200:
            return self._send_stream(*provider_protocols.encode_stream(protocol, chunks))
        content = json.dumps(response).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        if protocol == "bedrock" and status == 400:
            self.send_header("x-amzn-ErrorType", "ValidationException")
        self.end_headers()
        return self.wfile.write(content)

    def _send_stream(self, content_type, events):
        self.protocol_version = "HTTP/1.1"
        self.server.before_write()
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()
        # A client may close the stream early.
        with suppress(ConnectionError):
            for event in [*events, b""]:
                self.server.before_write()
                self.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))

    def log_message(self, *_):
        pass


class ModelServer(ThreadingHTTPServer):
    """Replies with `text`, or with a context overflow error if a request exceeds `window` tokens.

    Request bodies are recorded in `accepted` and `refused`. Set `cut_off` to report that the reply
    reached the output token limit, `chunks` to replace a streamed reply, and `overflows_in_stream` to report
    an overflow after status 200. `before_write` is called before a stream's headers and each of its events.
    """

    def __init__(self, window=10**6):
        super().__init__(("127.0.0.1", 0), _ModelRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.window = window
        self.text = "All is well."
        self.cut_off = False
        self.chunks = None
        self.overflows_in_stream = False
        self.before_write = lambda: None
        self.accepted, self.refused = [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
