"""The part of a request that every protocol has. It is validated completely before anything is written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import unquote_to_bytes

from xxhash import xxh3_128_hexdigest

from threadstore import InvalidArgument
from threadstore.messages.serialization import Json
from threadstore.server.encoding import encode_json_bytes
from threadstore.server.errors import OpenAIRequestError

DEFAULT_THREAD_HEADER = "X-Thread-Id"
THREAD_MODES = ("history", "append", "replace", "ephemeral")


def is_reply(message: Json) -> bool:
    return message.get("role") == "assistant"


def count_system_messages(messages: Sequence[Json]) -> int:
    """Return the number of leading system and developer messages."""
    roles = (message.get("role") for message in messages)
    return next(
        (index for index, role in enumerate(roles) if role not in ("system", "developer")), len(messages)
    )


def compute_json_hash(value: Any) -> str:
    return xxh3_128_hexdigest(encode_json_bytes(value))


def has_thread_id(headers: Mapping[str, str], thread_header: str) -> bool:
    return DEFAULT_THREAD_HEADER in headers or thread_header in headers


def parse_thread_id(headers: Mapping[str, str], thread_header: str) -> str:
    """Return the id in X-Thread-Id, or else in the header `thread_header`."""
    name = DEFAULT_THREAD_HEADER if headers.get(DEFAULT_THREAD_HEADER) else thread_header
    if not (encoded_id := headers.get(name)):
        raise InvalidArgument(f"The {name} header is missing or empty. There is no default thread.")
    try:
        return unquote_to_bytes(encoded_id.encode("latin-1")).decode()
    except UnicodeError:
        raise InvalidArgument(f"{name} must be percent-encoded UTF-8, not {encoded_id!r:.80}.") from None


def parse_count(body: Json, name: str) -> int:
    """Return the integer `body[name]`, or 0 if it is missing, null or negative."""
    value = body.get(name)
    if value is not None and type(value) is not int:
        raise OpenAIRequestError(f"{name} must be an integer, not {value!r:.80}.", name, "invalid_type")
    return max(value or 0, 0)  # In llama.cpp, -1 means no limit.


def parse_boolean(body: Json, name: str, *, default: bool = False) -> bool:
    if not isinstance(value := body.get(name), bool | None):
        raise OpenAIRequestError(f"{name} must be true or false, not {value!r:.80}.", name, "invalid_type")
    return default if value is None else value


def parse_messages(body: Json) -> list[Json]:
    """Return `body["messages"]`, which Chat Completions and Anthropic Messages require."""
    if not isinstance(messages := body.get("messages"), list) or not messages:
        raise InvalidArgument("The body must be a JSON object whose `messages` is a non-empty list.")
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InvalidArgument(
                f"Message {index} in `messages` must be a JSON object with a string `role`."
            )
    return messages


def reject_parameters(body: Json, *paths: str, code: str = "unsupported_parameter") -> None:
    """Raise status 400 if `body` has a value at one of the dotted `paths`."""
    for path in paths:
        value: Any = body
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        if value is not None:
            detail = f"`{path}` depends on state that this route does not implement. Remove it."
            raise OpenAIRequestError(detail, path, code)


def _parse_flag_header(headers: Mapping[str, str], name: str) -> bool:
    if (value := headers.get(name, "0").lower()) not in ("", "0", "false", "1", "true"):
        raise InvalidArgument(f"{name} must be 0 or 1, not {value!r:.80}.")
    return value in ("1", "true")


@dataclass(slots=True)
class ChatRequest:
    """A validated request. Its protocol's parser sets the attributes that have defaults."""

    body: Json
    model: str | None
    stream: bool
    mode: str
    """One of `THREAD_MODES`."""
    include_events: bool
    """Whether the response stream includes compaction events."""
    is_resumable: bool
    """Whether the run stores its events, and outlives the connection."""
    is_retry: bool
    """Whether an official SDK's retry count header is above 0."""
    idempotency_key: str | None
    if_match: str | None
    messages: list[Json] = field(default_factory=list)
    max_output_tokens: int = 0
    """0 if the request sets no limit."""
    prompt_schemas: list[Any] = field(default_factory=list)
    """The tool definitions and response format, which the upstream adds to the prompt."""
    system: Any = None
    """A system prompt that is not one of the messages."""
    upstream_headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_http(cls, headers: Mapping[str, str], body: Any) -> Self:
        """Validate the headers and the decoded body. Raise status 400 for the first invalid value."""
        if not isinstance(body, dict):
            raise InvalidArgument("The body must be a JSON object with `messages` or `input`.")
        model, stream = body.get("model"), parse_boolean(body, "stream")
        if not isinstance(model, str | None) or (model and (len(model) > 128 or not model.isprintable())):
            raise InvalidArgument(
                f"model must be a string of at most 128 printable characters, not {model!r:.80}."
            )
        if (mode := headers.get("x-thread-mode", "history").lower()) not in THREAD_MODES:
            raise InvalidArgument(
                f"X-Thread-Mode must be one of {', '.join(THREAD_MODES)}, not {mode!r:.80}."
            )
        return cls(
            body=body,
            model=model,
            stream=stream,
            mode=mode,
            include_events=stream and headers.get("x-thread-events", "").lower() in ("1", "true"),
            is_resumable=_parse_flag_header(headers, "X-Thread-Resumable"),
            is_retry=headers.get("x-stainless-retry-count", "0") != "0",
            idempotency_key=headers.get("idempotency-key") or None,
            if_match=headers.get("if-match"),
        )
