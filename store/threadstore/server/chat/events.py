"""Parsing of an upstream's server-sent events."""

import re

import msgspec

from threadstore.messages.serialization import Json
from threadstore.server.encoding import decode_json_object

type UpstreamEvent = tuple[bytes, Json | None]
"""An event as it was received, and its data if that is a JSON object."""

_EVENT_BOUNDARY = re.compile(rb"(?<=\n\n)|(?<=\n\r\n)")
_decode = msgspec.json.Decoder(dict).decode


def _extract_data(raw: bytes) -> bytes:
    # Bytes are split, because str.splitlines also splits at a U+2028 inside a message.
    return b"\n".join([line[5:] for line in raw.splitlines() if line.startswith(b"data:")])


def is_done_event(raw: bytes) -> bool:
    """Return True for the `[DONE]` event that ends a Chat Completions stream."""
    return _extract_data(raw).lstrip().startswith(b"[DONE]")


def _parse_event(raw: bytes) -> UpstreamEvent:
    # Nearly every event ends with its only data line.
    start = 5 if raw.startswith(b"data:") else raw.find(b"\ndata:") + 6
    try:
        return raw, _decode(raw[start:])
    except ValueError, RecursionError:
        return raw, decode_json_object(_extract_data(raw))


def parse_events(content: bytes) -> list[UpstreamEvent]:
    """Parse `content`, which ends at an event boundary."""
    if b"\r" in content:
        return [_parse_event(raw) for raw in _EVENT_BOUNDARY.split(content) if raw]
    return [_parse_event(raw + b"\n\n") for raw in content.split(b"\n\n") if raw]


class EventSplitter:
    """Holds back the incomplete event at the end of each network read."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def extract_complete_events(self, received: bytes) -> bytes:
        pending = self._pending
        if not pending and received.endswith(b"\n\n"):
            return received
        start = max(0, len(pending) - 2)
        pending += received
        end = max(pending.rfind(boundary, start) for boundary in (b"\n\n", b"\n\r\n"))
        if end < 0:
            return b""
        end = pending.index(b"\n", end + 1) + 1
        content = bytes(pending[:end])
        del pending[:end]
        return content

    def extract_last_event(self) -> bytes:
        """Return an unterminated last event if its data is complete."""
        raw = bytes(self._pending) + b"\n\n"
        self._pending.clear()
        return raw if is_done_event(raw) or _parse_event(raw)[1] else b""
