"""Messages with inline media, in every format."""

import random
from base64 import b64encode, urlsafe_b64encode
from hashlib import sha256


def make_photo(seed, size=6001):
    return b"\x89PNG\r\n\x1a\n" + random.Random(seed).randbytes(size - 8)


def compute_attachment_id(data):
    return sha256(data).hexdigest()


def make_data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{b64encode(data).decode()}"


def make_photo_message(*photos, text="What is this?", media_type="image/png"):
    blocks = [{"type": "image_url", "image_url": {"url": make_data_url(data, media_type)}} for data in photos]
    return {"role": "user", "content": [{"type": "text", "text": text}, *blocks]}


def make_messages_by_format(data):
    """Return a message that contains the PNG file `data`, by the name of its shape."""
    encoded, url = b64encode(data).decode(), make_data_url(data)
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}
    binary = {"kind": "binary", "media_type": "image/png", "data": urlsafe_b64encode(data).decode()}
    source = {"type": "data", "value": encoded, "mimeType": "image/png"}
    return {
        "openai_chat": make_photo_message(data),
        "anthropic": {"role": "user", "content": [block]},
        "anthropic_result": {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "call", "content": [block]}],
        },
        "responses": {"role": "user", "content": [{"type": "input_image", "image_url": url}]},
        "responses_generation": {"type": "image_generation_call", "id": "ig_1", "result": encoded},
        "gemini": {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": encoded}}]},
        "bedrock": {"role": "user", "content": [{"image": {"format": "png", "source": {"bytes": data}}}]},
        "ollama": {"role": "user", "content": "What is this?", "images": [encoded.rstrip("=")]},
        "vercel": {"role": "user", "parts": [{"type": "file", "mediaType": "image/png", "url": url}]},
        "ag_ui": {"role": "user", "content": [{"type": "image", "source": source}]},
        "langchain": {
            "type": "human",
            "data": {"content": [{"type": "image", "base64": encoded, "mime_type": "image/png"}]},
        },
        "pydantic_ai": {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": [binary]}]},
    }
