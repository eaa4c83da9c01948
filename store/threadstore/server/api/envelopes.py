"""Conversion of a request's envelopes to the messages of a write.

Responses encode `bytes` as base64 strings. A client that sends such a string back has not edited it, so it
becomes `bytes` again.
"""

from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from threadstore import Message, NotFound, Thread
from threadstore.concurrency import BATCH_SIZE, run_in_thread_if
from threadstore.messages.serialization import MAX_DEPTH, Json, compute_version
from threadstore.server.api.schemas import Envelope

type _KeyPath = tuple[str, ...]
"""The object keys that lead to a value. It has no list indexes, because a client can insert a block."""


def _iterate_bytes(value: Any, path: _KeyPath) -> Iterator[tuple[_KeyPath, bytes]]:
    if isinstance(value, bytes):
        yield path, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _iterate_bytes(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_bytes(item, path)


def restore_bytes(stored: Any, sent: Any) -> Any:
    """Return `sent` with `bytes` in place of each string that encodes the `bytes` of `stored` at its path."""
    originals = {(path, b64encode(raw).decode()): raw for path, raw in _iterate_bytes(stored, ())}

    def restore_value(value: Any, path: _KeyPath, depth: int) -> Any:
        if depth > MAX_DEPTH:
            return value  # The write rejects it.
        if isinstance(value, dict):
            return {key: restore_value(item, (*path, key), depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [restore_value(item, path, depth + 1) for item in value]
        return originals.get((path, value), value)

    return restore_value(sent, (), 0) if originals else sent


def _find_changed_envelopes(envelopes: list[Envelope]) -> list[Envelope]:
    """Return the envelopes whose `data` does not have the `version` that it was read with."""
    return [
        envelope
        for index, envelope in enumerate(envelopes)
        if envelope.version and envelope.version != compute_version(envelope.data, f"Message {index}")
    ]


async def convert_envelopes(thread: Thread, envelopes: list[Envelope]) -> list[Message | Json]:
    """Return the message of each envelope, with the `bytes` that it had when it was read from `thread`."""
    for envelope in await run_in_thread_if(len(envelopes) > BATCH_SIZE, _find_changed_envelopes, envelopes):
        with suppress(NotFound):
            for stored in await thread.versions(envelope.id) if envelope.id else ():
                if stored.version == envelope.version:
                    envelope.data = restore_bytes(stored.data, envelope.data)
    return [envelope.to_message() for envelope in envelopes]
