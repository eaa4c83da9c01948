"""Read SDK objects and dicts alike, and accumulate JSON values without quadratic string concatenation."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from threadstore.messages.serialization import Json, decode_json


class _TextBuffer:
    """A string that is still being streamed. `copy_as_json` joins the fragments."""

    __slots__ = ("fragments",)

    def __init__(self, text: str) -> None:
        self.fragments = [text]


def get_field(value: Any, *path: str | int) -> Any:
    """Follow `path` through attributes, keys and list indexes. Return None if a step is missing."""
    for step in path:
        if value is None:
            break
        if isinstance(step, int):
            value = value[step] if isinstance(value, list) and step < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict | Mapping) else getattr(value, step, None)
    return value


def get_first_field(value: Any, *names: str) -> Any:
    """Return the first of the fields `names` that is not None, such as one of two spellings."""
    for name in names:
        if (field := get_field(value, name)) is not None:
            return field
    return None


def get_list(value: Any, *path: str | int) -> list[Any]:
    """Return the list at `path`, or an empty list if the value there has another type."""
    items = get_field(value, *path)
    return items if isinstance(items, list) else []


def get_objects(value: Any, *path: str | int) -> list[Json]:
    """Return the dicts in the list at `path`."""
    return [item for item in get_list(value, *path) if isinstance(item, dict)]


def get_object(value: Any, *path: str | int) -> Json:
    """Return the dict at `path`, or an empty dict if the value there has another type."""
    item = get_field(value, *path)
    return item if isinstance(item, dict) else {}


def get_string(value: Any, *path: str | int) -> str:
    """Return the string at `path`, or an empty string if the value there has another type."""
    text = get_field(value, *path)
    if isinstance(text, _TextBuffer):
        return "".join(text.fragments)
    if isinstance(text, Enum):
        text = text.value
    return text if isinstance(text, str) else ""


def get_index(value: Any, name: str, default: int) -> int:
    """Return the integer field `name`, or `default` if a host omitted it."""
    index = get_field(value, name)
    return index if type(index) is int else default


def to_shallow_dict(value: Any) -> Any:
    """Return the fields of a Pydantic model, on which a missing attribute is slow to look up, or `value`."""
    if not hasattr(value, "__pydantic_extra__"):
        return value
    return vars(value) | (value.__pydantic_extra__ or {})


def unwrap_chunk(event: Any) -> Any:
    """Return the raw chunk in an event of OpenAI's `chat.completions.stream`, or else `event`."""
    return get_field(event, "chunk") if get_field(event, "type") == "chunk" else event


def ensure_container[T: (dict[str, Any], list[Any])](target: Json, key: str, container_type: type[T]) -> T:
    """Return `target[key]`, after replacing a missing value or one of another type with an empty one."""
    container = target.get(key)
    if not isinstance(container, container_type):
        container = target[key] = container_type()
    return container


def append_text(target: Any, key: str | int, fragment: str) -> None:
    """Append `fragment` to the string `target[key]` of a dict or a list, in constant time."""
    buffer = get_field(target, key)
    if not isinstance(buffer, _TextBuffer):
        buffer = target[key] = _TextBuffer(buffer if isinstance(buffer, str) else "")
    buffer.fragments.append(fragment)


def try_extend_text(target: Json, key: str, fragment: Any) -> bool:
    """Append `fragment` and return True, if it is a string and `append_text` has written `target[key]`."""
    buffer = target.get(key)
    if type(buffer) is not _TextBuffer or type(fragment) is not str:
        return False
    buffer.fragments.append(fragment)
    return True


def copy_as_json(value: Any) -> Any:
    """Return a deep copy of `value` in which SDK objects are dicts and streamed strings are joined."""
    if value is None or type(value) is str or type(value) is int:
        return value
    if isinstance(value, dict | Mapping):
        return {key: copy_as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [copy_as_json(item) for item in value]
    if isinstance(value, _TextBuffer):
        return "".join(value.fragments)
    if isinstance(value, Enum):
        return value.value
    if hasattr(value, "model_dump"):
        # The SDKs do not validate responses, so a host's unexpected type would cause a warning.
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
    return value


def remove_nulls(value: Json) -> Json:
    """Return `value` without its top-level null fields."""
    return {key: item for key, item in value.items() if item is not None}


def parse_arguments(text: str) -> Json | None:
    """Return the arguments of a tool call, or None if `text` is not a complete JSON object."""
    try:
        arguments = decode_json(text)
    except ValueError, RecursionError:
        return None
    return arguments if isinstance(arguments, dict) else None
