"""Routes that list, read, cancel and follow runs, and that watch for changes."""

from dataclasses import dataclass, fields
from datetime import datetime
from typing import Annotated, Self

from fastapi import Header

from threadstore import Run, Store, Thread
from threadstore.messages.serialization import Json
from threadstore.server.api.routing import LimitQuery, NonNegativeQuery, RouteRegistry
from threadstore.server.event_streams import RunEventResponse, WatchResponse

# The responses read the header themselves. The parameter documents it.
LastEventId = Annotated[str | None, Header(description="Resume after the event that has this id.")]


@dataclass
class RunInfo:
    id: str
    status: str
    idempotency_key: str | None
    parent_id: str | None
    input_ids: list[str]
    leaf_id: str | None
    fields: Json
    created_at: datetime
    finished_at: datetime | None
    error_type: str | None
    error_message: str | None

    @classmethod
    def from_run(cls, run: Run) -> Self:
        return cls(*(getattr(run, field.name) for field in fields(cls)))


@dataclass
class RunList:
    runs: list[RunInfo]


def add_routes(routes: RouteRegistry) -> None:
    @routes.add("GET", "/threads/{thread_id}/runs")
    async def list_runs(
        thread: Annotated[Thread, routes.thread],
        limit: LimitQuery = 50,
        before: str | None = None,
        active_only: bool = False,
    ) -> RunList:
        """List runs, newest first. For the next page, pass the last run's id as `before`."""
        runs = await thread.list_runs(active_only=active_only, limit=limit, before=before)
        return RunList(list(map(RunInfo.from_run, runs)))

    @routes.add("GET", "/threads/{thread_id}/runs/{run_id}")
    async def get_run(thread: Annotated[Thread, routes.thread], run_id: str) -> RunInfo:
        """Return a run, with its current status."""
        return RunInfo.from_run(await thread.get_run(run_id))

    @routes.add("POST", "/threads/{thread_id}/runs/{run_id}/cancel")
    async def cancel_run(thread: Annotated[Thread, routes.thread], run_id: str) -> RunInfo:
        """Cancel a run, and return it once its partial reply is stored. A run that has ended is unchanged."""
        run = await thread.get_run(run_id)
        await run.cancel()
        return RunInfo.from_run(run)

    @routes.add("GET", "/threads/{thread_id}/runs/{run_id}/events", is_stream=True)
    async def stream_run_events(
        thread: Annotated[Thread, routes.thread],
        run_id: str,
        after: NonNegativeQuery = None,
        last_event_id: LastEventId = None,
    ) -> RunEventResponse:
        """Send a run's stored events and then its live ones. The last is named `end`, and has the status."""
        return RunEventResponse(await thread.get_run(run_id), after=after)

    @routes.add("GET", "/threads/{thread_id}/changes", is_stream=True)
    async def watch_thread(
        thread: Annotated[Thread, routes.thread], last_event_id: LastEventId = None
    ) -> WatchResponse:
        """Send a thread's current revision, and then its changes. The thread need not exist yet."""
        return WatchResponse(thread)

    @routes.add("GET", "/changes", is_stream=True)
    async def watch_store(
        store: Annotated[Store, routes.store], last_event_id: LastEventId = None
    ) -> WatchResponse:
        """Send an event named `ready`, and then the changes to the owner's threads."""
        return WatchResponse(store)
