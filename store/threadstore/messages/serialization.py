"""Lossless JSON, content versions and the prefix hash.

msgspec is ten times as fast as `json`, but it writes NaN as null and bytes as base64, rejects lone
surrogates and formats floats differently. So values are validated first, and `json` handles those cases.

`bytes` are stored as `{"$bytes":1e999,"base64":"..."}`. That is valid JSON and valid JSONB, but no message
can contain it, because 1e999 is not a finite float. msgspec rejects that number, so its decoders detect
`bytes` at no cost to the messages that have none.

The prefix hash is a sum with one term per message, so a write updates it in constant time. It detects
changes, but is not collision resistant against an adversary.
"""

import json
import math
from base64 import b64decode, b64encode
from collections.abc import Iterable
from itertools import count
from typing import Any

import msgspec
from xxhash import xxh3_128_hexdigest, xxh3_128_intdigest

from threadstore.errors import InvalidMessage

Json = dict[str, Any]

MAX_MESSAGE_BYTES = 64 * 2**20
MAX_DEPTH = 200
_PREFIX_HASH_MODULUS = 2**128
MAX_DIGITS = 4000  # Python will not parse much longer integers.
_INTEGER_LIMIT = 10**MAX_DIGITS
BYTES_KEY = "$bytes"

_encode = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_decode = msgspec.json.Decoder().decode


class _UnsupportedValueError(Exception):
    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[str | int] = []


def _validate_value(value: Any, depth: int) -> bool:
    """Raise if JSON cannot represent `value`. Return True if msgspec encodes it exactly as `json` does."""
    value_type = type(value)
    if value_type is dict and depth:
        # Most messages are a few strings.
        for key, item in value.items():
            if type(item) is not str or type(key) is not str:
                break
        else:
            return True
    if isinstance(value, dict | list | tuple):
        if depth == 0:
            raise _UnsupportedValueError(f"is nested more than {MAX_DEPTH} levels deep, or contains itself")
        is_msgspec_exact, is_dict = True, isinstance(value, dict)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if is_dict and type(key) is not str:
                if not isinstance(key, str):
                    raise _UnsupportedValueError(f"has the key {key!r}, and JSON keys are strings")
                is_msgspec_exact = False
            if type(item) is not str and item is not None:
                try:
                    is_msgspec_exact &= _validate_value(item, depth - 1)
                except _UnsupportedValueError as error:
                    error.path.append(key)
                    raise
        return is_msgspec_exact and (value_type is dict or value_type is list)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _UnsupportedValueError(f"is {json.dumps(value)}, which JSON cannot hold")
        return False
    if isinstance(value, int):
        if abs(value) >= _INTEGER_LIMIT:
            raise _UnsupportedValueError(f"is an integer of more than {MAX_DIGITS} digits")
        return value_type is int or value_type is bool
    if value is None or isinstance(value, str | bytes):
        return value is None or value_type is str
    raise _UnsupportedValueError(f"is of type {value_type.__name__}, which JSON cannot hold")


def _contains_bytes(value: Any) -> bool:
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, (list, tuple)):
        return isinstance(value, bytes)
    for item in value:  # noqa: SIM110 (a generator is slower, and this runs for each write)
        if type(item) is not str and _contains_bytes(item):
            return True
    return False


def _tag_bytes(value: Any) -> Json:
    if not isinstance(value, bytes):
        raise TypeError(f"A value of type {type(value).__name__} cannot be encoded as JSON.")
    return {BYTES_KEY: math.inf, "base64": b64encode(value).decode()}


def _restore_bytes(value: Json) -> Json | bytes:
    if value.get(BYTES_KEY) == math.inf and isinstance(encoded := value.get("base64"), str):
        return b64decode(encoded, validate=True)
    return value


_decode_with_stdlib = json.JSONDecoder(object_hook=_restore_bytes).decode


def encode_unescaped_json(value: Any, *, sort_keys: bool = False) -> str:
    """Return the JSON of a validated value. Surrogates are not escaped, so it may have no UTF-8 encoding."""
    text = json.dumps(
        value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort_keys, default=_tag_bytes
    )
    # Inside a string the quote would be escaped, so only a tag can match.
    return text.replace(f'{BYTES_KEY}":Infinity', f'{BYTES_KEY}":1e999')


def _encode_with_stdlib(value: Any, *, sort_keys: bool) -> bytes:
    return encode_unescaped_json(value, sort_keys=sort_keys).encode("utf-8", "backslashreplace")


def compute_version(value: Any, name: str, *, depth: int = MAX_DEPTH) -> str:
    """Return the xxh3-128 of the canonical JSON of `value`, or raise `InvalidMessage` about `name`."""
    try:
        is_msgspec_exact = _validate_value(value, depth)
    except _UnsupportedValueError as error:
        steps = (f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in error.path[::-1][:8])
        field = "".join(steps).removeprefix(".")
        subject = f"its field {field!r}" if field else "it"
        raise InvalidMessage(f"{name} cannot be stored: {subject} {error.reason}.") from None
    try:
        canonical = _encode_sorted(value) if is_msgspec_exact else None
    except UnicodeEncodeError:
        canonical = None
    if canonical is None:
        canonical = _encode_with_stdlib(value, sort_keys=True)
        if b"\\ud" in canonical:
            # Decoding joins an adjacent surrogate pair, so hash the value that will be read back.
            canonical = _encode_with_stdlib(json.loads(canonical), sort_keys=True)
    if len(canonical) > MAX_MESSAGE_BYTES:
        raise InvalidMessage(
            f"{name} is {len(canonical):,} bytes of JSON, and the limit is {MAX_MESSAGE_BYTES:,}. "
            "Keep large files elsewhere and store a link."
        )
    return xxh3_128_hexdigest(canonical)


def compute_flat_version(value: Json) -> str | None:
    """Return the version of an object whose values are all strings, or None if it needs full validation."""
    for key, item in value.items():
        if type(item) is not str or type(key) is not str:
            return None
    try:
        canonical = _encode_sorted(value)
    except UnicodeEncodeError:
        return None
    return xxh3_128_hexdigest(canonical) if len(canonical) <= MAX_MESSAGE_BYTES else None


def encode_json(value: Any) -> str:
    """Return the JSON of a validated value, preserving key order."""
    if not _contains_bytes(value):
        try:
            return _encode(value).decode()
        except UnicodeEncodeError, TypeError:
            pass
    return _encode_with_stdlib(value, sort_keys=False).decode()


decode_object = msgspec.json.Decoder(dict).decode
"""The fast decoder for bulk reads. Unlike `decode_json`, it rejects lone surrogates and `bytes`."""
decode_objects = msgspec.json.Decoder(dict).decode_lines


def decode_json(text: str) -> Any:
    """Parse JSON, including lone surrogates and `bytes`. Raises `ValueError` if `text` is invalid."""
    try:
        return _decode(text)
    except msgspec.DecodeError:
        return _decode_with_stdlib(text)


def compute_prefix_hash(versions: Iterable[str], start: int = 0) -> int:
    """Return the sum of the terms of consecutive messages, of which the first has the index `start`."""
    return (
        sum(map(xxh3_128_intdigest, map(str.encode, versions), count(start), strict=False))
        % _PREFIX_HASH_MODULUS
    )


def format_prefix_hash(total: int) -> str:
    return f"{total % _PREFIX_HASH_MODULUS:032x}"


def has_version(text: Any, version: str) -> bool:
    """Return True if `text`, a stored column value, is JSON whose content hash is `version`."""
    try:
        return (
            type(text) is str
            and compute_version(decode_json(text), "The stored value", depth=MAX_DEPTH + 10) == version
        )
    except ValueError, RecursionError:
        return False
