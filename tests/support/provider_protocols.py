"""Scripted replies, overflow errors and stream framing of Gemini, Bedrock Converse and Ollama."""

import json
import struct
import zlib


def build_gemini_response(text, input_tokens, is_truncated):
    def build_chunk(text, **fields):
        return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, **fields}]}

    ending = {"finishReason": "MAX_TOKENS" if is_truncated else "STOP"}
    usage = {"usageMetadata": {"promptTokenCount": input_tokens, "candidatesTokenCount": 2}}
    return build_chunk(text, **ending) | usage, [
        build_chunk(text[:2]),
        build_chunk(text[2:], **ending) | usage,
    ]


def build_bedrock_response(text, input_tokens, is_truncated):
    usage = {"usage": {"inputTokens": 3, "cacheReadInputTokens": input_tokens - 3, "outputTokens": 2}}
    ending = {"stopReason": "max_tokens" if is_truncated else "end_turn"}
    return {"output": {"message": {"role": "assistant", "content": [{"text": text}]}}} | ending | usage, [
        {"messageStart": {"role": "assistant"}},
        {"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": text[:2]}}},
        {"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": text[2:]}}},
        {"contentBlockStop": {"contentBlockIndex": 0}},
        {"messageStop": ending},
        {"metadata": usage},
    ]


def build_ollama_response(text, input_tokens, is_truncated):
    def build_chunk(text):
        return {"model": "scripted", "message": {"role": "assistant", "content": text}, "done": False}

    ending = {"done": True, "done_reason": "length" if is_truncated else "stop"}
    ending |= {"prompt_eval_count": input_tokens, "eval_count": 2}
    return build_chunk(text) | ending, [
        build_chunk(text[:2]),
        build_chunk(text[2:]),
        build_chunk("") | ending,
    ]


def build_overflow_error(protocol, input_tokens, window):
    """Return the body of the HTTP error, and the chunks of a stream that reports the overflow instead."""
    text = f"prompt is too long: {input_tokens} tokens > {window} maximum"
    if protocol == "bedrock":
        body = {"message": f"The model returned the following errors: {text}"}
        return body, [{"messageStart": {"role": "assistant"}}, {"validationException": body}]
    if protocol == "gemini":
        text = (
            f"The input token count ({input_tokens}) exceeds the maximum number of tokens allowed ({window})."
        )
        body = {"error": {"code": 400, "message": text, "status": "INVALID_ARGUMENT"}}
    elif protocol == "ollama":
        body = {"error": f"prompt too long; exceeded max context length by {input_tokens - window} tokens"}
    else:
        if protocol != "anthropic":
            text = (
                f"This model's maximum context length is {window} tokens. "
                f"However, your messages resulted in {input_tokens} tokens."
            )
        body = {"type": "error", "error": {"type": "invalid_request_error", "message": text}}
    if protocol == "responses":
        response = {"id": "resp_0", "object": "response", "output": []}
        failure = {"status": "failed", "error": {"code": "context_length_exceeded", "message": text}}
        return body, [
            {"type": "response.created", "response": response},
            {"type": "response.failed", "response": response | failure},
        ]
    return body, [body]


def _encode_bedrock_event(chunk):
    """Frame `chunk` as an `application/vnd.amazon.eventstream` message."""
    [(name, value)] = chunk.items()
    kind = "exception" if name.endswith("Exception") else "event"
    headers = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(text)) + text.encode()
        for key, text in {":message-type": kind, f":{kind}-type": name}.items()
    )
    payload = json.dumps(value).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))


def encode_stream(protocol, chunks):
    """Return the content type and the encoded events of a stream."""
    if protocol == "bedrock":
        return "application/vnd.amazon.eventstream", list(map(_encode_bedrock_event, chunks))
    if protocol == "ollama":
        return "application/x-ndjson", [f"{json.dumps(chunk)}\n".encode() for chunk in chunks]
    events = [
        (f"event: {chunk['type']}\n" if "type" in chunk else "") + f"data: {json.dumps(chunk)}\n\n"
        for chunk in chunks
    ]
    return "text/event-stream", [*map(str.encode, events + ["data: [DONE]\n\n"] * (protocol == "chat"))]
