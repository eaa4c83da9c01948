"""Typed access to the JSON of an export. A value of the wrong type raises `InvalidMessage`."""

import re
import reprlib
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from threadstore.errors import InvalidMessage
from threadstore.messages.serialization import Json

_TYPE_NAMES: dict[type, str] = {dict: "an object", list: "an array", str: "a string"}
_MAX_EPOCH_SECONDS = 1e11


def require_type[T](value: Any, expected_type: type[T], name: str) -> T:
    if not isinstance(value, expected_type):
        raise InvalidMessage(f"{name!r:.80} must be {_TYPE_NAMES[expected_type]}, not {reprlib.repr(value)}.")
    return value


def get_required[T](parent: Json, key: str, expected_type: type[T]) -> T:
    return require_type(parent.get(key), expected_type, key)


def get_optional[T](parent: Json, key: str, expected_type: type[T]) -> T:
    """Return `parent[key]`, or the empty value of `expected_type` if it is missing or null."""
    return expected_type() if parent.get(key) is None else get_required(parent, key, expected_type)


def get_objects(parent: Json, key: str) -> list[Json]:
    """Return the objects of an optional array, without its nulls."""
    values = enumerate(get_optional(parent, key, list))
    return [require_type(value, dict, f"{key}[{index}]") for index, value in values if value is not None]


def get_role(parent: Json, key: str, roles: Mapping[str, str]) -> str:
    """Translate the product's role name in `parent[key]` with `roles`."""
    name = parent.get(key)
    if not isinstance(name, str) or name not in roles:
        raise InvalidMessage(f"{key!r} must be one of {', '.join(roles)}, not {reprlib.repr(name)}.")
    return roles[name]


def omit_keys(parent: Json, *keys: str) -> Json:
    return {key: value for key, value in parent.items() if key not in keys}


def parse_timestamp(value: Any) -> int | None:
    """Return ISO 8601 text, or Unix seconds or milliseconds, as microseconds. Any other value gives None."""
    if isinstance(value, str):
        try:
            moment = datetime.fromisoformat(value)
        except ValueError:
            return None
        value = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if type(value) not in (int, float) or not 0 < value < 1000 * _MAX_EPOCH_SECONDS:
        return None
    return int(round(value * (1e6 if value < _MAX_EPOCH_SECONDS else 1e3)))  # noqa: RUF046


def compile_element_pattern(*tag_names: str) -> re.Pattern[str]:
    """Return a pattern for a complete element, with the groups `tag` and `body`.

    The body cannot contain its own tag, so unclosed tags are searched in linear time.
    """
    tags = "|".join(tag_names)
    return re.compile(rf"<(?P<tag>{tags})(?: [^<>]*+)?>(?P<body>(?:[^<]++|<(?!/?(?P=tag)\b))*+)</(?P=tag)>")
