"""`ProtocolAdapter`: what the shared request handler needs to know about one protocol."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from fastapi import Response

from threadstore import Message, NotFound, Run
from threadstore.concurrency import NonRetryableConflict
from threadstore.messages.serialization import Json
from threadstore.server.chat.events import is_done_event
from threadstore.server.chat.request import ChatRequest
from threadstore.server.encoding import decode_json_object, encode_event, encode_json_bytes
from threadstore.server.errors import build_chat_error_response
from threadstore.streams.endings import find_error
from threadstore.streams.protocol import ProtocolAccumulator
from threadstore.streams.usage import UsageMeter


def replace_non_finite_numbers(value: Json) -> Json:
    """Return a copy in which infinity, as in a token rate, is null. The store would reject infinity."""
    return decode_json_object(encode_json_bytes(value)) or {}


def describe_error(error: Exception) -> tuple[int, Json]:
    """Return the status of `error`, and OpenAI's or the upstream's error object."""
    response = build_chat_error_response(error)
    content = bytes(response.body)
    body = getattr(error, "body", None) or getattr(error.__cause__, "body", None)
    details = find_error(decode_json_object(content) or body) or {}
    message = details.get("message") or content.decode(errors="replace") or str(error)
    return response.status_code, details | {"message": str(message)}


async def load_reply(run: Run) -> Message:
    """Return the one message that a completed run stored. Raise status 409 if it is gone."""
    try:
        return await run.thread.get(run.id, include_branches=True)
    except NotFound:
        raise build_destroyed_attempt_error(run.thread.id) from None


def build_destroyed_attempt_error(thread_id: str) -> NonRetryableConflict:
    return NonRetryableConflict(
        f"The messages of this request's earlier attempt were erased or removed from thread {thread_id!r}. "
        "To repeat the request, send it as a new one, with a new Idempotency-Key if it has one."
    )


class ProtocolAdapter(ABC):
    """Assembles one request's reply, and encodes the reply and any error for the client."""

    path: ClassVar[str]
    """The upstream's route, relative to its base URL."""
    preamble_types: ClassVar[tuple[str, ...]] = ()
    """The types of the events that an upstream sends before the model has accepted the prompt."""
    last_event_types: ClassVar[tuple[str, ...]] = ()
    end_of_stream: ClassVar[bytes] = b""
    accumulator: ProtocolAccumulator

    def __init__(self, request: ChatRequest, reply_id: str) -> None:
        self.request = request
        self.reply_id = reply_id
        """The id of the run, and in a protocol whose reply is one message, of that message."""
        self.usage_meter = UsageMeter()
        self.event_count = 0
        """The number of events that the client has, in a protocol that numbers them."""

    @property
    def is_finished(self) -> bool:
        """Whether the client could take the reply for complete, and stop reading."""
        return self.accumulator.is_finished

    def is_last_event(self, raw: bytes, chunk: Json | None) -> bool:
        return is_done_event(raw) if chunk is None else chunk.get("type") in self.last_event_types

    def is_complete(self, *, has_last_event: bool) -> bool:
        """Return True if the response, which has ended, contained a whole reply."""
        return self.accumulator.is_finished

    def add_chunk(self, chunk: Json) -> None:
        """Add a streamed chunk, or a whole response."""
        self.usage_meter.add_chunk(chunk)
        self.accumulator.add_chunk(chunk)

    def build_upstream_body(self, messages: list[Json]) -> Json:
        return self.request.body | {"messages": messages}

    @staticmethod
    def build_prompt_body(messages: list[Json], max_tokens: int) -> Json:
        """Return the body of a request for a summary or a title, without the model."""
        # No token limit is sent: servers name that parameter differently, and the prompt states a length.
        return {"messages": messages}

    def convert_event(self, raw: bytes, chunk: Json) -> bytes:
        """Return an added event as the client gets it, and change `chunk` to match. Empty omits the event."""
        return raw

    def convert_response(self, content: bytes, body: Json) -> bytes:
        """Return an added response as the client gets it."""
        return content

    def build_opening_chunk(self) -> Json | None:
        """Return the chunk that the client gets before the upstream is called, if there is one."""
        return None

    @abstractmethod
    def build_messages(self, *, is_partial: bool) -> list[Message]:
        """Return the reply so far, as the messages to store."""

    def build_run_fields(self) -> Json | None:
        """Return what `replay_reply` needs in addition to the stored messages. It must quote none of them."""
        return None

    @abstractmethod
    async def replay_reply(self, run: Run) -> list[Json]:
        """Return the stored reply of `run`: as chunks if the request streams, and else as one response."""

    @staticmethod
    def encode_chunk(chunk: Json) -> bytes:
        event_type: Any = chunk.get("type")
        return encode_event(chunk, event_type if str(event_type).isprintable() else None)

    @staticmethod
    def build_error_response(error: Exception) -> Response:
        return build_chat_error_response(error)

    @abstractmethod
    def encode_error_event(self, error: Exception) -> bytes:
        """Encode `error` as the end of a stream whose HTTP status has been sent."""
