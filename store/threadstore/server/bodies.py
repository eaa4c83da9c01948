"""Reading of JSON request bodies, within limits and without stalling other owners' requests."""

import json
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec
from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from threadstore.concurrency import has_large_input, run_in_thread_if
from threadstore.server.limits import (
    LARGE_BODY_BYTES,
    count_json_values,
    get_owner_limiter,
    validate_message_count,
)

_MAX_BLOCKING_DECODE_BYTES = 2**20
_MAX_BLOCKING_VALUE_COUNT = 50_000


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number


def _decode_json(body: bytearray) -> Any:
    """Preserve big integers and lone surrogates. Raise `ValueError` for invalid JSON, NaN or infinity."""
    try:
        if len(body) <= _MAX_BLOCKING_DECODE_BYTES:
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(body)
        # A decoder holds the GIL until it returns, except in a Python hook, where the event loop can take it.
        return json.loads(
            body.decode(),
            object_hook=lambda value: value,
            parse_constant=_parse_finite_float,
            parse_float=_parse_finite_float,
        )
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


async def _read_bytes(request: Request, max_body_bytes: int) -> bytearray:
    too_large_detail = f"The request body exceeds max_body_bytes, which is {max_body_bytes:,}."
    content_length = request.headers.get("content-length", "")
    if content_length.isdecimal() and float(content_length) > max_body_bytes:
        raise HTTPException(413, too_large_detail)
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_body_bytes:
                raise HTTPException(413, too_large_detail)
    except ClientDisconnect:
        raise HTTPException(400, "The client disconnected before the request body was complete.") from None
    return body


def require_json_content_type(request: Request) -> None:
    """Raise status 415 unless the body is declared as JSON.

    A cross-site form cannot send this media type, which prevents CSRF under cookie authentication.
    """
    content_type = request.headers.get("content-type", "")
    if content_type.partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, f"Content-Type must be application/json, not {content_type!r:.80}.")


@asynccontextmanager
async def open_json_body(request: Request, owner: str, max_body_bytes: int) -> AsyncIterator[Any]:
    """Yield the decoded body of `request`. If it is large, other large requests of `owner` wait for the exit.

    Raises:
        HTTPException: 413 as soon as the body exceeds a limit, or 400 if it is incomplete or is not JSON.
    """
    body = await _read_bytes(request, max_body_bytes)
    async with get_owner_limiter(request).serialize_large_request(owner, len(body)):
        value_count = await count_json_values(body) if len(body) > LARGE_BODY_BYTES else 0
        has_large_input.set(value_count > _MAX_BLOCKING_VALUE_COUNT)
        try:
            value = await run_in_thread_if(len(body) > _MAX_BLOCKING_DECODE_BYTES, _decode_json, body)
        except ValueError as error:
            raise HTTPException(400, f"The request body is not valid JSON: {error}.") from None
        validate_message_count(value)
        yield value
