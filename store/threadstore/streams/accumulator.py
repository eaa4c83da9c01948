"""`ReplyAccumulator`, which turns the chunks of any supported protocol into messages to store."""

import reprlib
from dataclasses import dataclass
from typing import Any

from threadstore.errors import InvalidArgument
from threadstore.messages.serialization import Json
from threadstore.streams.anthropic import AnthropicAccumulator
from threadstore.streams.bedrock import BedrockAccumulator
from threadstore.streams.endings import Ending, classify_finish_reason, find_error
from threadstore.streams.gemini import GeminiAccumulator
from threadstore.streams.ollama import OllamaAccumulator
from threadstore.streams.openai_chat import OpenAIChatAccumulator
from threadstore.streams.openai_responses import OpenAIResponsesAccumulator
from threadstore.streams.protocol import ProtocolAccumulator
from threadstore.streams.usage import Usage, UsageMeter
from threadstore.streams.values import copy_as_json, get_string, unwrap_chunk
from threadstore.streams.vercel_ui import VercelUIAccumulator

_ACCUMULATOR_TYPES: tuple[type[ProtocolAccumulator], ...] = (
    OpenAIChatAccumulator,
    OpenAIResponsesAccumulator,
    AnthropicAccumulator,
    GeminiAccumulator,
    BedrockAccumulator,
    OllamaAccumulator,
    VercelUIAccumulator,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    """A model's reply, or as much of it as has arrived."""

    messages: list[Json]
    """Ready for `thread.append(*reply.messages)`, in the provider's format. Empty if there is no output."""
    usage: Usage | None
    """None unless the provider reported usage."""
    ending: Ending
    """`complete`, `tool_calls`, `paused`, `truncated`, `filtered`, `failed` or `interrupted`."""
    finish_reason: str | None
    """The provider's own term for the ending."""
    error: Json | None
    """The error that a chunk reported."""
    model: str | None
    """The model that answered, if the protocol names it."""


class ReplyAccumulator:
    """Assembles one reply from the chunks of a stream. The chunks identify the protocol.

    The protocols are OpenAI Chat Completions and Responses, Anthropic Messages, Gemini, Bedrock Converse,
    Ollama and the Vercel AI SDK's UI message stream.
    """

    def __init__(self) -> None:
        self._accumulator: ProtocolAccumulator | None = None
        self._usage_meter = UsageMeter()
        self._error: Json | None = None
        self._unrecognized_chunk: str | None = None

    @property
    def is_finished(self) -> bool:
        """Whether every choice that has begun has reported how it ended. Usage may still follow."""
        return self._accumulator is not None and self._accumulator.are_all_choices_finished

    def add_chunk(self, chunk: Any) -> None:
        """Add the next chunk, which is neither modified nor retained.

        Args:
            chunk: An SDK object or a dict. A response that was not streamed counts as one chunk.

        Raises:
            InvalidArgument: `chunk` is not a dict or an SDK object, or refers to an unknown tool call.
        """
        if type(chunk) is dict and self._accumulator and self._accumulator.try_add_text_chunk(chunk):
            return
        if not (isinstance(chunk, dict) or hasattr(chunk, "model_dump")):
            raise InvalidArgument(
                f"chunk must be a dict or an SDK object, not {type(chunk).__name__}. "
                "Decode the JSON of a server-sent event first."
            )
        chunk = unwrap_chunk(chunk)
        self._error = self._error or find_error(chunk)
        self._usage_meter.add_chunk(chunk)
        if self._accumulator is None:
            matches = (cls() for cls in _ACCUMULATOR_TYPES if cls.matches_chunk(chunk))
            self._accumulator = next(matches, None)
        if self._accumulator is not None:
            self._accumulator.add_chunk(chunk)
        elif get_string(chunk, "type") not in ("ping", "keepalive"):
            # A gateway may send events of its own first, so this is an error only in `build_reply`.
            self._unrecognized_chunk = (
                f"a dict with the keys {reprlib.repr(list(chunk))}"
                if isinstance(chunk, dict)
                else f"of type {type(chunk).__name__}"
            )

    def build_reply(self) -> Reply:
        """Return the reply so far. More chunks may be added afterwards.

        Returns:
            A reply that shares no mutable value with the accumulator.

        Raises:
            InvalidArgument: Chunks were added, and none belongs to a supported protocol.
        """
        accumulator = self._accumulator
        if accumulator is None and self._unrecognized_chunk and self._error is None:
            raise InvalidArgument(
                f"No chunk belongs to a supported protocol. The last one is {self._unrecognized_chunk}."
            )
        messages = accumulator.build_messages() if accumulator else []
        return Reply(
            messages=messages,
            usage=self._usage_meter.build_usage(),
            ending=self._classify_ending(messages),
            finish_reason=accumulator.finish_reason if accumulator else None,
            error=copy_as_json(self._error),
            model=(accumulator.model if accumulator else None),
        )

    def _classify_ending(self, messages: list[Json]) -> Ending:
        accumulator = self._accumulator
        if self._error is not None:
            return "failed"
        if accumulator is None or not accumulator.is_finished:
            return "interrupted"
        ending = classify_finish_reason(accumulator.finish_reason or "")
        # Gemini, Ollama and Responses report a normal ending after a tool call.
        return "tool_calls" if ending == "complete" and accumulator.has_tool_calls(messages) else ending
