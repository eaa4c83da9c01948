"""Scripted replies of a stateless Responses or Anthropic Messages server."""

import json

from starlette.responses import JSONResponse


def encode_named_event(event):
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()


def make_output_message(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {
        "id": "msg_upstream",
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": content,
    }


def make_response_object(items, input_tokens=10):
    usage = {"input_tokens": input_tokens, "output_tokens": 3, "total_tokens": input_tokens + 3}
    fields = {"id": "resp_upstream", "object": "response", "created_at": 1, "model": "m", "store": False}
    return fields | {"status": "completed", "output": items, "usage": usage}


def make_response_events(response, fragment_length=4):
    """Return the encoded events that stream a response object."""
    opened = response | {"status": "in_progress", "output": [], "usage": None}
    events = [{"type": f"response.{name}", "response": opened} for name in ("created", "in_progress")]
    for index, item in enumerate(response["output"]):
        opened_item = item | {"content": []} if item["type"] == "message" else item
        events.append({"type": "response.output_item.added", "output_index": index, "item": opened_item})
        for part in item.get("content", ()):
            location, text = {"item_id": item["id"], "output_index": index, "content_index": 0}, part["text"]
            events.append({"type": "response.content_part.added", **location, "part": part | {"text": ""}})
            events += [
                {
                    "type": "response.output_text.delta",
                    **location,
                    "delta": text[start : start + fragment_length],
                    "logprobs": [],
                }
                for start in range(0, len(text), fragment_length)
            ]
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": "response.completed", "response": response})
    return [encode_named_event(event | {"sequence_number": index}) for index, event in enumerate(events)]


def make_anthropic_message(blocks, input_tokens=10):
    stop_reason = "tool_use" if blocks[-1]["type"] == "tool_use" else "end_turn"
    fields = {"id": "msg_upstream", "type": "message", "role": "assistant", "model": "m", "content": blocks}
    usage = {"input_tokens": input_tokens, "output_tokens": 3}
    return fields | {"stop_reason": stop_reason, "stop_sequence": None, "usage": usage}


def make_anthropic_events(message, fragment_length=4):
    """Return the encoded events that stream an Anthropic message."""
    events = [{"type": "message_start", "message": message | {"content": [], "stop_reason": None}}]
    for index, block in enumerate(message["content"]):
        text = block.get("text", "")
        opened_block = block | {"text": ""} if text else block
        events.append({"type": "content_block_start", "index": index, "content_block": opened_block})
        for start in range(0, len(text), fragment_length):
            delta = {"type": "text_delta", "text": text[start : start + fragment_length]}
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    delta = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    events += [
        {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 3}},
        {"type": "message_stop"},
    ]
    return list(map(encode_named_event, events))


def make_anthropic_overflow(context_window, prompt_tokens):
    message = f"prompt is too long: {prompt_tokens} tokens > {context_window} maximum"
    return JSONResponse(
        {"type": "error", "error": {"type": "invalid_request_error", "message": message}}, 400
    )
