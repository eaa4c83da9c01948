"""The data that a compactor exchanges with its caller: options, views, records, events, summary requests."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypedDict

from threadstore.compaction.calibration import ModelCalibration
from threadstore.compaction.sources import TranscriptSource
from threadstore.compaction.state import ViewState
from threadstore.errors import NotFound
from threadstore.messages.serialization import Json

# A `type` statement would add a named component to the OpenAPI schema.
Trigger = Literal["threshold", "overflow", "manual"]
Visibility = Literal["verbatim", "shortened", "summarized", "left out"]


@dataclass(frozen=True, slots=True)
class Compaction:
    """The record of one compaction. Before it has run, each `_after` field equals its `_before` field."""

    thread: str | None
    """The thread's id, or the key of an in-memory list."""
    strategy: str
    trigger: Trigger
    """`threshold`, `overflow` or `manual`."""
    budget: int | None
    tokens_before: int
    tokens_after: int
    messages_before: int
    messages_after: int
    revision: int
    transcript_messages: int
    transcript_tokens: int
    started_at: datetime
    key: str
    """The metadata key of its checkpoint, in the namespace `threadstore.checkpoints`."""
    seconds: float = 0.0
    """The duration of the compaction."""
    removed: list[tuple[int, int]] = field(default_factory=list)
    """Half-open ranges of the indexes of the messages that left the view. The transcript keeps them."""
    shortened: list[tuple[int, int]] = field(default_factory=list)
    """Half-open ranges of the indexes of the messages that were cleared or truncated."""
    summary: str | None = None
    error: str | None = None
    """The summarizer's error, if it failed."""
    used_fallback_eviction: bool = False
    """Whether the strategy did not free enough, so that further messages were evicted."""


@dataclass(frozen=True, slots=True)
class Event:
    """The argument of `on_event`."""

    type: Literal["compaction:started", "compaction:state", "compaction:ended"]
    """`compaction:started`, `compaction:state` or `compaction:ended`."""
    compaction: Compaction
    messages: list[Json] | None = None
    """On `compaction:state`, the new view."""
    error: BaseException | None = None
    """On `compaction:ended`, the exception that failed or canceled the compaction or its summarizer."""


@dataclass(frozen=True, slots=True)
class SummaryRequest:
    """The argument of a summarizer."""

    prompt: str
    """The instructions, the previous summary and the messages as text, ready to send as one user message."""
    previous: str | None
    """The summary to update."""
    messages: list[Json]
    """The original messages that the previous summary does not cover."""
    max_tokens: int
    """The size limit of the summary. A longer summary is truncated."""
    instructions: str | None = None
    """The caller's additional instructions, which `prompt` includes."""


type Summarizer = Callable[[SummaryRequest], Any]
"""Returns text or a provider's response, sync or async."""


class RequestOptions(TypedDict, total=False):
    """The options of one request. Those passed to `Compactor` are the defaults."""

    model: str
    """The model's name. Each name has its own calibration and inferred context limit."""
    tools: Any
    """The tool schemas that are sent with the messages. They count against the budget."""
    system: Any
    """A system prompt that is sent as a separate parameter. It counts against the budget."""
    reserve: int
    """The number of tokens to keep free, such as for the reply."""
    on_event: Callable[[Event], Any] | None
    """Receives each `Event`. A request's hook is called in addition to the compactor's."""


class RequestLimits(NamedTuple):
    """The token counts that follow from `max_tokens` and a request's options."""

    max_prompt_tokens: int | None
    """`max_tokens` minus `reserved_tokens`."""
    reserved_tokens: int
    non_message_tokens: int
    """The estimated size of the tool schemas and the separate system prompt."""
    cache_mark_count: int = 0
    """The prompt cache marks in `tools` and `system`."""


class ViewRequest(NamedTuple):
    """A request for a view, with its options validated."""

    source: TranscriptSource
    model: str
    limits: RequestLimits
    on_event: Callable[[Event], Any] | None = None


@dataclass(slots=True)
class View:
    """The messages of a transcript to send to the model."""

    messages: list[Json]
    """Plain dicts, ready to send. They are copies, which the caller may change."""
    tokens: int
    """The estimated size of `messages`. Once usage has been reported, the predicted size of the prompt."""
    thread: str | None
    """The thread's id, or the key of an in-memory list."""
    budget: int | None
    """The limit for `messages` in estimated tokens, after reserves and calibration."""
    compaction: Compaction | None
    """The compaction that produced this view, if one ran."""
    retry: bool
    """Whether the provider rejected the previous view."""
    _state: ViewState = field(repr=False, compare=False)
    _estimated_tokens: int = field(repr=False, compare=False)
    _calibration: ModelCalibration = field(repr=False, compare=False)
    _request: ViewRequest = field(repr=False, compare=False)

    @property
    def from_checkpoint(self) -> bool:
        """Whether an earlier compaction was reused."""
        return self._state.is_from_checkpoint and self.compaction is None

    @property
    def revision(self) -> int:
        """The revision of the thread that the view was built from."""
        return self._state.header.revision

    @property
    def transcript_messages(self) -> int:
        """The number of messages in the whole transcript."""
        return self._state.header.message_count

    @property
    def transcript_tokens(self) -> int:
        """The estimated size of the whole transcript."""
        return self._state.transcript_tokens

    @property
    def summary(self) -> str | None:
        """The text of the summary, if there is one."""
        return self._state.checkpoint.summary

    @property
    def estimated_tokens(self) -> int:
        """The estimated size of `messages` before calibration, which is comparable with `budget`."""
        return self._estimated_tokens

    @property
    def is_over_budget(self) -> bool:
        """Whether the view must be compacted before it is sent. `peek` can return such a view."""
        return self.budget is not None and self._estimated_tokens > self.budget

    @property
    def cut_index(self) -> int:
        """Compaction dropped no message from this transcript index on. Only repair leaves out later ones."""
        return self._state.checkpoint.cut_index

    @property
    def indexes(self) -> list[int | None]:
        """The transcript index of each message, before `before_send` changes any. None for a note."""
        return [entry.index for entry in self._state.entries]

    def visibility(self, start: int = 0, stop: int | None = None) -> list[Visibility]:
        """Return how the view represents each of the transcript's messages from `start` up to `stop`.

        Args:
            start: The index of the first message.
            stop: The index after the last message. By default, the length of the transcript.

        Returns:
            For each message, `verbatim`, `shortened`, `summarized` or `left out`.

        Raises:
            NotFound: The range is not within the transcript.
        """
        message_count = self.transcript_messages
        stop = message_count if stop is None else stop
        if not 0 <= start <= stop <= message_count:
            raise NotFound(
                f"start={start} and stop={stop} are not a range in a transcript of {message_count} messages."
            )
        visibilities: list[Visibility] = ["left out"] * (stop - start)
        for summarized_start, summarized_stop in self._state.checkpoint.summarized_ranges:
            for index in range(max(summarized_start, start), min(summarized_stop, stop)):
                visibilities[index - start] = "summarized"
        for entry in self._state.entries:
            if entry.index is not None and start <= entry.index < stop:
                visibilities[entry.index - start] = "verbatim" if entry.kind == "verbatim" else "shortened"
        return visibilities
