"""Routes for a thread's view (the model's input), its compactions, and plain-text excerpts."""

from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, Self

from fastapi import HTTPException, Query

from threadstore import Compaction, Compactor, Thread, View
from threadstore.messages.serialization import Json
from threadstore.server.api.routing import (
    IfMatch,
    LeafIdQuery,
    LimitQuery,
    NonNegativeQuery,
    RouteRegistry,
    require_revision,
)
from threadstore.server.api.schemas import (
    ReadableList,
    Reading,
    RequestBody,
    RevisionedResponse,
    build_readable_list,
    build_readings,
)
from threadstore.server.api.threads import require_thread_info


class Compact(RequestBody):
    instructions: str | None = None


@dataclass
class Span:
    """A half-open range of transcript indexes whose messages have the same visibility in the view."""

    start: int
    stop: int
    visibility: str


@dataclass
class ThreadView(RevisionedResponse):
    tokens: int
    budget: int | None
    transcript_messages: int
    transcript_tokens: int
    summary: str | None
    spans: list[Span]
    compaction: Compaction | None
    count: int
    indexes: list[int | None]
    messages: list[Json]
    readings: list[Reading] | None

    @classmethod
    def from_view(cls, view: View, message_slice: slice = slice(None)) -> Self:
        spans, start = [], 0
        for visibility, group in groupby(view.visibility()):
            stop = start + len(list(group))
            spans.append(Span(start, stop, visibility))
            start = stop
        return cls(
            revision=view.revision,
            tokens=view.tokens,
            budget=view.budget,
            transcript_messages=view.transcript_messages,
            transcript_tokens=view.transcript_tokens,
            summary=view.summary,
            spans=spans,
            compaction=view.compaction,
            count=len(view.messages),
            indexes=view.indexes[message_slice],
            messages=view.messages[message_slice],
            readings=None,
        )


@dataclass
class CompactionList:
    compactions: list[Compaction]


@dataclass
class Excerpt(ReadableList):
    start: int


def add_routes(routes: RouteRegistry) -> None:
    @routes.add("GET", "/threads/{thread_id}/view")
    async def get_view(
        thread: Annotated[Thread, routes.thread],
        compactor: Annotated[Compactor | None, routes.compactor],
        last: Annotated[bool, Query(description="Use the compactor that compacted the thread last.")] = False,
        start: Annotated[int | None, Query(description="With `stop`, a Python slice of the view.")] = None,
        stop: int | None = None,
        readable: bool = False,
        leaf_id: LeafIdQuery = None,
    ) -> ThreadView:
        """Return the current view, even if it exceeds the budget. This route never compacts or writes."""
        read_view = Compactor.last_view if last or compactor is None else compactor.peek
        view = await read_view(thread, leaf_id=leaf_id)
        thread_view = ThreadView.from_view(view, slice(start, stop))
        if readable:
            thread_view.readings = await build_readings(thread_view.messages)
        return thread_view

    @routes.add("GET", "/threads/{thread_id}/compactions")
    async def list_compactions(thread: Annotated[Thread, routes.thread]) -> CompactionList:
        """List the records of the last 20 compactions, oldest first."""
        return CompactionList(await Compactor.compactions(thread))

    @routes.add("POST", "/threads/{thread_id}/compactions")
    async def compact_thread(
        thread: Annotated[Thread, routes.thread],
        compactor: Annotated[Compactor | None, routes.compactor],
        expected_revision: IfMatch,
        body: Compact,
    ) -> ThreadView:
        """Compact the thread, even if its view is within the budget. `instructions` go to the summarizer."""
        if compactor is None:
            raise HTTPException(
                404, "This server has no compactor. Pass one as threads_router(..., compactor=COMPACTOR)."
            )
        await require_thread_info(thread)
        await require_revision(thread, expected_revision)
        return ThreadView.from_view(await compactor.compact(thread, body.instructions))

    @routes.add("GET", "/threads/{thread_id}/excerpt")
    async def get_excerpt(
        thread: Annotated[Thread, routes.thread],
        start: NonNegativeQuery = None,
        around: Annotated[str | None, Query(description="A message id, instead of `start`.")] = None,
        limit: LimitQuery = 50,
    ) -> Excerpt:
        """Return a range of messages by transcript index, with the plain text of each."""
        start = (start or 0) if around is None else max(await thread.index(around) - limit // 2, 0)
        readable_list = await build_readable_list(await thread.slice(start, start + limit))
        return Excerpt(readable_list.messages, readable_list.readings, start)
