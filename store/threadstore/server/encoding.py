"""Encoding and decoding of HTTP bodies: JSON and server-sent events."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import Response

from threadstore.messages.serialization import Json

type RawHeaders = list[tuple[bytes, bytes]]

MAX_BODY_BYTES = 32 * 2**20
PRIVATE_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
"""The response to a URL depends on the owner, so no cache may store it."""


def encode_json_bytes(value: Any) -> bytes:
    """Encode `value`, which can contain dataclasses and datetimes. NaN and infinity become null."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # A lone surrogate has no UTF-8 encoding, so it must be escaped.
        return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def decode_json_object(content: bytes) -> Json | None:
    """Decode a response body or an event's data. Return None unless it is a JSON object."""
    try:
        # Unlike a request, an upstream response may contain -Infinity, in its logprobs.
        value = json.loads(content)
    except ValueError, RecursionError:
        return None
    return value if isinstance(value, dict) else None


def build_json_response(
    value: Any,
    status: int = 200,
    headers: Mapping[str, str] | None = None,
    media_type: str = "application/json",
) -> Response:
    return Response(encode_json_bytes(value), status, {**PRIVATE_HEADERS, **(headers or {})}, media_type)


def build_proxy_response(status: int, headers: RawHeaders, content: bytes) -> Response:
    """Build a response from content that the upstream produced."""
    # The sandbox stops a browser from running that content as a page of this server's origin.
    response = Response(content, status, {"Cache-Control": "no-store", "Content-Security-Policy": "sandbox"})
    response.raw_headers += headers
    return response


def encode_event(data: Any, name: str | None = None) -> bytes:
    """Encode `data` as the JSON of one server-sent event."""
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + encode_json_bytes(data) + b"\n\n"
