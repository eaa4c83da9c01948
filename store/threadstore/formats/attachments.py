"""Split the large inline media out of a message's JSON, and join it again.

A split body is the message with a reference in place of each media value, after one extra entry:

    {"$attachments":[1e999,[[path, attachment id, encoding, prefix], ...]],"role":"user",...}

No message can start like that, because 1e999 is not a finite float. Only this entry says what to restore, so
text that resembles a reference stays text.
"""

import json
import mimetypes
import re
from base64 import b64decode, b64encode, urlsafe_b64encode
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple

from threadstore.errors import InvalidMessage
from threadstore.formats.media import MIME_KEYS
from threadstore.formats.protocol import Path
from threadstore.formats.registry import MessageStructure, get_value_at_path
from threadstore.messages.serialization import Json, decode_json, encode_json

MIN_MEDIA_LENGTH = 4096
"""A shorter string or `bytes` value stays inline, because reading an attachment costs a statement."""
SPLIT_BODY_PREFIX = '{"$attachments":[1e999,'
DEFAULT_MEDIA_TYPE = "application/octet-stream"

_REFERENCE_SCHEME = "threadstore-attachment:"
_REFERENCE = re.compile(_REFERENCE_SCHEME + "[0-9a-f]{64}")
_DATA_URL_PREFIX = re.compile(r"data:([^;,]{0,255})[^,]{0,1024};base64,", re.IGNORECASE)
_MEDIA_TYPE = re.compile(r"[a-z0-9][a-z0-9.+_-]{0,126}/[a-z0-9][a-z0-9.+_-]{0,126}")
_FILE_SIGNATURES = {
    re.compile(rb"\x89PNG\r\n"): "image/png",
    re.compile(rb"\xff\xd8\xff"): "image/jpeg",
    re.compile(rb"GIF8[79]a"): "image/gif",
    re.compile(rb"RIFF....WEBP", re.DOTALL): "image/webp",
    re.compile(rb"%PDF-"): "application/pdf",
}
_ENCODERS: dict[str, Callable[[bytes], bytes]] = {
    "base64": b64encode,
    "base64url": urlsafe_b64encode,
    "base64-unpadded": lambda data: b64encode(data).rstrip(b"="),
    "base64url-unpadded": lambda data: urlsafe_b64encode(data).rstrip(b"="),
}
_decode_json_prefix = json.JSONDecoder().raw_decode
_built_in_types = mimetypes.MimeTypes()  # Unlike the module's functions, it ignores the host's configuration.


@dataclass(frozen=True, slots=True)
class Attachment:
    """A media file of a thread, as `thread.get_attachment` returns it."""

    id: str
    """The SHA-256 of `data`, in hex."""
    media_type: str
    """The type that the message declared, such as `image/png`. The sender chose it, so do not trust it."""
    data: bytes = field(repr=False)


class MediaSlot(NamedTuple):
    """The location and encoding of one extracted value. The order of the fields is stored."""

    path: Path
    attachment_id: str
    encoding: str
    """`bytes`, or a key of `_ENCODERS`."""
    prefix: str
    """The start of a data URL, or empty."""


def _iterate_leaves(value: Any, path: Path) -> Iterator[tuple[Path, str | bytes]]:
    if isinstance(value, str | bytes):
        yield path, value
    elif isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iterate_leaves(item, (*path, step))


def _find_media_values(data: Json, structure: MessageStructure) -> dict[Path, str | bytes]:
    """Return the strings and `bytes` inside the media parts of `data`, by path."""
    return {
        path: value
        for part in structure.parts
        if part.kind == "media"
        for path, value in _iterate_leaves(get_value_at_path(data, part.path), part.path)
    }


def reject_references(data: Json, structure: MessageStructure, message_id: str) -> None:
    """Raise `InvalidMessage` if a media part of `data` has a reference in place of its media."""
    for path, value in _find_media_values(data, structure).items():
        if isinstance(value, str) and _REFERENCE.fullmatch(value):
            raise InvalidMessage(
                f"Message {message_id!r} cannot be stored: its field {'.'.join(map(str, path))!r:.120} is a "
                "reference from page(include_media=False), not the media. Read the message with get()."
            )


def _decode_media(value: str | bytes) -> tuple[bytes, str, str] | None:
    """Return the bytes, encoding and prefix that reproduce `value` exactly, or None if there are none."""
    if isinstance(value, bytes):
        return value, "bytes", ""
    prefix = match[0] if (match := _DATA_URL_PREFIX.match(value)) else ""
    try:
        encoded = value[len(prefix) :].encode("ascii")
        is_url_safe = b"-" in encoded or b"_" in encoded
        padding = b"=" * (-len(encoded) % 4)
        standard = encoded.replace(b"-", b"+").replace(b"_", b"/") if is_url_safe else encoded
        raw = b64decode(standard + padding, validate=True)
    except ValueError:
        return None
    encoding = ("base64url" if is_url_safe else "base64") + ("-unpadded" if padding else "")
    return (raw, encoding, prefix) if _ENCODERS[encoding](raw) == encoded else None


def _detect_media_type(data: Json, slot: MediaSlot, raw: bytes) -> str:
    """Return the type from the data URL, or else the enclosing objects, or else the file's signature."""
    candidates: list[Any] = [match[1]] if (match := _DATA_URL_PREFIX.match(slot.prefix)) else []
    for depth in (1, 2):
        if isinstance(parent := get_value_at_path(data, slot.path[:-depth]), dict):
            candidates += map(parent.get, MIME_KEYS)
            if isinstance(extension := parent.get("format"), str):
                candidates.append(_built_in_types.types_map[True].get(f".{extension.lower()}"))
    candidates += (media_type for signature, media_type in _FILE_SIGNATURES.items() if signature.match(raw))
    names = (name.partition(";")[0].strip().lower() for name in candidates if isinstance(name, str))
    return next(filter(_MEDIA_TYPE.fullmatch, names), DEFAULT_MEDIA_TYPE)


def _set_value(data: Json, path: Path, value: Any) -> None:
    get_value_at_path(data, path[:-1])[path[-1]] = value


def split_body(body: str, structure: MessageStructure) -> tuple[str, list[Attachment]]:
    """Return the split form of a message's JSON and its attachments, or `body` if it has no large media."""
    data = decode_json(body)
    slots, attachments = [], []
    for path, value in _find_media_values(data, structure).items():
        if len(value) >= MIN_MEDIA_LENGTH and (decoded := _decode_media(value)):
            raw, encoding, prefix = decoded
            slots.append(slot := MediaSlot(path, sha256(raw).hexdigest(), encoding, prefix))
            attachments.append(Attachment(slot.attachment_id, _detect_media_type(data, slot, raw), raw))
            _set_value(data, path, _REFERENCE_SCHEME + slot.attachment_id)
    if not slots:
        return body, []
    return (
        f"{SPLIT_BODY_PREFIX}{json.dumps(slots, separators=(',', ':'))}],{encode_json(data)[1:]}",
        attachments,
    )


def is_split_body(body: Any) -> bool:
    return type(body) is str and body.startswith(SPLIT_BODY_PREFIX)


def parse_slots(body: str) -> list[MediaSlot]:
    """Return the slots of a split body, or none if they are corrupt."""
    try:
        values, _ = _decode_json_prefix(body, len(SPLIT_BODY_PREFIX))
        return [MediaSlot(tuple(path), *map(str, others)) for path, *others in values]
    except ValueError, TypeError, RecursionError:
        return []


def get_reference_body(body: str) -> str:
    """Return the JSON of a stored message, with references in place of its attachments.

    A corrupt body is returned unchanged.
    """
    if not is_split_body(body):
        return body
    try:
        _, end = _decode_json_prefix(body, len(SPLIT_BODY_PREFIX))
    except ValueError, RecursionError:
        return body
    return "{" + body[end + len("],") :]


def join_body(body: str, data_by_id: Mapping[str, bytes]) -> str:
    """Return the original JSON of a split body, or `body` if it is corrupt or an attachment is missing."""
    if not (slots := parse_slots(body)):
        return body
    try:
        data = decode_json(get_reference_body(body))
        for path, attachment_id, encoding, prefix in slots:
            raw = data_by_id[attachment_id]
            _set_value(data, path, raw if encoding == "bytes" else prefix + _ENCODERS[encoding](raw).decode())
    except ValueError, TypeError, LookupError, RecursionError:
        return body
    return encode_json(data)
