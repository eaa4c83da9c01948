"""Routes that send messages as display parts, so that a user interface needs to know no format."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Annotated, override

from fastapi import Query

from threadstore import (
    Compactor,
    DisplayPart,
    InvalidArgument,
    Message,
    NotFound,
    ReplyAccumulator,
    Thread,
    estimate_tokens,
    extract_display_parts,
    role_of,
)
from threadstore.messages.serialization import Json
from threadstore.server.api.routing import LimitQuery, NonNegativeQuery, RouteRegistry
from threadstore.server.api.schemas import RevisionedResponse
from threadstore.server.api.views import Span, ThreadView
from threadstore.server.encoding import encode_event
from threadstore.server.event_streams import RunEventResponse

_CALL_LOOKBACK_COUNT = 50
"""The number of messages before a window in which to find the call of a result that has no tool name."""
_SNAPSHOT_INTERVAL_SECONDS = 0.05
_MAX_SNAPSHOT_CHARACTERS = 20_000
_REFERENCE_SCHEME = "threadstore-attachment:"

MaxCharactersQuery = Annotated[
    int | None, Query(ge=1, description="Truncate each part's `text`, and omit attachments and longer URLs.")
]
BranchIdQuery = Annotated[
    str | None, Query(description="Read the path through this message, on any branch, without switching.")
]


@dataclass(frozen=True, slots=True)
class TruncatedPart(DisplayPart):
    omitted_count: int = 0
    """The number of characters that were omitted from `text`. Positive too if `url` was omitted."""


@dataclass
class DisplayMessage:
    role: str
    tokens: int
    parts: list[TruncatedPart]
    index: int | None = None
    """The index in the transcript or branch. None for a draft, and for a note in a view."""
    id: str | None = None
    version: str | None = None
    created_at: datetime | None = None
    pinned: bool = False
    fields: Json = field(default_factory=dict)
    is_edited: bool = False
    sibling_ids: list[str] = field(default_factory=list)
    parent_id: str | None = None
    """For a draft, the message that it continues."""


@dataclass
class PartsWindow(RevisionedResponse):
    start: int
    count: int
    leaf_id: str | None
    messages: list[DisplayMessage]
    drafts: list[DisplayMessage]


@dataclass
class ViewParts(RevisionedResponse):
    start: int
    count: int
    tokens: int
    budget: int | None
    is_over_budget: bool
    is_last: bool
    """Whether this is the view of the compactor that ran last, as it is if the router has no compactor."""
    transcript_messages: int
    cut_index: int
    spans: list[Span]
    messages: list[DisplayMessage]


@dataclass
class TokenTotals:
    totals: list[list[int]]


def _truncate_part(part: DisplayPart, max_characters: int | None, *, keep_end: bool = False) -> TruncatedPart:
    text, url = part.text, part.url
    if max_characters is not None:
        text = text[-max_characters:] if keep_end else text[:max_characters]
        url = url if len(url) <= max_characters and not url.startswith(_REFERENCE_SCHEME) else ""
    omitted_count = len(part.text) - len(text) + len(part.url) - len(url)
    return TruncatedPart(part.kind, text, part.name, part.id, part.is_error, url, omitted_count)


def _convert_messages(
    messages: Sequence[Message],
    max_characters: int | None,
    earlier_messages: Sequence[Message] = (),
    token_counts: Mapping[str, int] | None = None,
) -> list[DisplayMessage]:
    """Convert `messages`, naming each result after its call, which may be in `earlier_messages`."""
    tool_names: dict[str, str] = {}

    def extract_named_parts(message: Message) -> list[DisplayPart]:
        parts = extract_display_parts(message.data)
        tool_names.update((part.id, part.name) for part in parts if part.kind == "call" and part.id)
        return [
            replace(part, name=tool_names.get(part.id, ""))
            if part.kind == "result" and not part.name
            else part
            for part in parts
        ]

    for message in earlier_messages:
        extract_named_parts(message)
    return [
        DisplayMessage(
            role_of(message.data),
            token_counts[str(message.id)] if token_counts else estimate_tokens(message.data),
            [_truncate_part(part, max_characters) for part in extract_named_parts(message)],
            id=message.id,
            version=message.version,
            created_at=message.created_at,
            pinned=message.pinned,
            fields=message.fields,
            parent_id=message.parent_id,
        )
        for message in messages
    ]


def _has_unnamed_result(messages: list[DisplayMessage]) -> bool:
    return any(part.kind == "result" and not part.name for message in messages for part in message.parts)


class RunPartsResponse(RunEventResponse):
    """The parts of a run's reply so far, as server-sent events. Each event replaces the previous one."""

    @override
    async def _encode_events(self, after: int | None) -> AsyncGenerator[bytes]:
        accumulator, last_sequence = ReplyAccumulator(), None
        with suppress(NotFound):  # The events were destroyed meanwhile.
            async with aclosing(self._run.stream_event_batches()) as batches:
                async for batch in batches:
                    last_sequence = batch[-1].sequence
                    # A handler may emit any JSON, and only a provider's chunks have parts.
                    for event in batch:
                        with suppress(InvalidArgument):
                            accumulator.add_chunk(event.data)
                    with suppress(InvalidArgument):
                        parts = [
                            _truncate_part(part, _MAX_SNAPSHOT_CHARACTERS, keep_end=True)
                            for message in accumulator.build_reply().messages
                            for part in extract_display_parts(message)
                        ]
                        yield encode_event({"parts": parts})
                    await asyncio.sleep(_SNAPSHOT_INTERVAL_SECONDS)
        async with aclosing(super()._encode_events(last_sequence)) as frames:
            async for frame in frames:
                yield frame


def add_routes(routes: RouteRegistry) -> None:
    @routes.add("GET", "/threads/{thread_id}/parts")
    async def get_parts(
        thread: Annotated[Thread, routes.thread],
        start: NonNegativeQuery = None,
        around: Annotated[str | None, Query(description="A message id, instead of `start`.")] = None,
        limit: LimitQuery = 50,
        branch_id: BranchIdQuery = None,
        max_characters: MaxCharactersQuery = None,
    ) -> PartsWindow:
        """Return consecutive messages as display parts, with their drafts. By default, the last ones."""
        window = await thread.load_window(
            limit, start=start, around=around, branch_id=branch_id, include_media=max_characters is None
        )
        convert_window = partial(
            _convert_messages, window.messages, max_characters, token_counts=window.token_counts
        )
        messages = await asyncio.to_thread(convert_window)
        if window.start and _has_unnamed_result(messages):
            count = min(window.start, _CALL_LOOKBACK_COUNT)
            earlier = await thread.load_window(
                count, start=window.start - count, branch_id=branch_id, include_media=False
            )
            messages = await asyncio.to_thread(convert_window, earlier.messages)
        for index, message in enumerate(messages, window.start):
            message.index = index
            message.is_edited = message.id in window.edited_ids
            message.sibling_ids = window.sibling_ids.get(message.id or "", [])
        parent_ids = {message.id for message in messages} | {None}
        drafts = [draft for draft in await thread.drafts() if draft.parent_id in parent_ids]
        display_drafts = await asyncio.to_thread(_convert_messages, drafts, max_characters) if drafts else []
        return PartsWindow(
            window.revision, window.start, window.message_count, window.leaf_id, messages, display_drafts
        )

    @routes.add("GET", "/threads/{thread_id}/view/parts")
    async def get_view_parts(
        thread: Annotated[Thread, routes.thread],
        compactor: Annotated[Compactor | None, routes.compactor],
        last: Annotated[bool, Query(description="Use the compactor that compacted the thread last.")] = False,
        model: Annotated[str | None, Query(description="The model whose calibration applies.")] = None,
        start: NonNegativeQuery = 0,
        limit: LimitQuery = 50,
        branch_id: BranchIdQuery = None,
        max_characters: MaxCharactersQuery = None,
    ) -> ViewParts:
        """Return a range of the view as display parts. This route never compacts or writes."""
        leaf_id = None if branch_id is None else (await thread.load_window(1, branch_id=branch_id)).leaf_id
        if last or compactor is None:
            view = await Compactor.last_view(thread, leaf_id=leaf_id)
        else:
            view = await compactor.peek(thread, leaf_id=leaf_id, model=model or "")
        start = max(min(start or 0, len(view.messages) - limit), 0)
        summary = await asyncio.to_thread(ThreadView.from_view, view, slice(start, start + limit))
        earlier_data = view.messages[max(start - _CALL_LOOKBACK_COUNT, 0) : start]
        messages = await asyncio.to_thread(
            _convert_messages,
            [*map(Message, summary.messages)],
            max_characters,
            [*map(Message, earlier_data)],
        )
        for message, index in zip(messages, summary.indexes, strict=True):
            message.index = index
        return ViewParts(
            revision=view.revision,
            start=start,
            count=summary.count,
            tokens=view.estimated_tokens,
            budget=view.budget,
            is_over_budget=view.is_over_budget,
            is_last=last or compactor is None,
            transcript_messages=view.transcript_messages,
            cut_index=view.cut_index,
            spans=summary.spans,
            messages=messages,
        )

    @routes.add("GET", "/threads/{thread_id}/runs/{run_id}/parts", is_stream=True)
    async def stream_run_parts(thread: Annotated[Thread, routes.thread], run_id: str) -> RunPartsResponse:
        """Send the display parts of a run's reply whenever it grows. The last event is named `end`."""
        return RunPartsResponse(await thread.get_run(run_id))

    @routes.add("GET", "/threads/{thread_id}/token-totals")
    async def sample_token_totals(
        thread: Annotated[Thread, routes.thread], sample_count: LimitQuery = 200
    ) -> TokenTotals:
        """Return `[n, tokens]` for evenly spaced `n`: the estimated size of the first `n` messages."""
        return TokenTotals(list(map(list, await thread.sample_token_totals(sample_count))))
