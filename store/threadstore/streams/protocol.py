"""The base class of the accumulators, of which each protocol has one."""

from abc import ABC, abstractmethod
from typing import Any

from threadstore.messages.serialization import Json


class ProtocolAccumulator(ABC):
    """Builds the messages of one reply from the chunks of one protocol."""

    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self.model: str | None = None
        self.is_finished = False

    @property
    def are_all_choices_finished(self) -> bool:
        return self.is_finished

    @staticmethod
    @abstractmethod
    def matches_chunk(chunk: Any) -> bool:
        """Return True if `chunk`, an SDK object or a dict, belongs to this protocol."""

    @abstractmethod
    def add_chunk(self, chunk: Any) -> None:
        """Add a chunk or a complete response. `chunk` is neither modified nor retained."""

    def try_add_text_chunk(self, chunk: Json) -> bool:
        """Add `chunk` and return True if it has only a text fragment: no usage, error or ending.

        Nearly every chunk of a stream is of this kind, and the general path costs ten times as much.
        """
        return False

    @abstractmethod
    def build_messages(self) -> list[Json]:
        """Return a copy of the messages so far, in the shape that a request takes."""

    @abstractmethod
    def has_tool_calls(self, messages: list[Json]) -> bool:
        """Return True if `messages`, the result of `build_messages`, wait for a tool result."""

    def record_finish_reason(self, finish_reason: str) -> None:
        """Mark the reply as finished, unless `finish_reason` is empty."""
        if finish_reason:
            self.finish_reason, self.is_finished = finish_reason, True
