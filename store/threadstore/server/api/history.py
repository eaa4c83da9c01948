"""Routes for a thread's history: revisions, message versions, rewind, restore and erase."""

from dataclasses import dataclass
from typing import Annotated

from threadstore import Revision, Thread, WriteResult
from threadstore.server.api.routing import (
    IfMatch,
    LimitQuery,
    NonNegativeQuery,
    RouteRegistry,
    run_conditional_write,
)
from threadstore.server.api.schemas import MessageList, RequestBody, RevisionNumber, to_stored_messages


class Rewind(RequestBody):
    to: str


class Restore(RequestBody):
    revision: RevisionNumber


class Erase(RequestBody):
    id: str


@dataclass
class RevisionList:
    revisions: list[Revision]


def add_routes(routes: RouteRegistry) -> None:
    @routes.add("GET", "/threads/{thread_id}/revisions")
    async def list_revisions(
        thread: Annotated[Thread, routes.thread], limit: LimitQuery = 50, before: NonNegativeQuery = None
    ) -> RevisionList:
        """List revisions, newest first. For the next page, pass the last revision number as `before`."""
        return RevisionList(await thread.log(limit, before))

    @routes.add("GET", "/threads/{thread_id}/messages/{message_id}/versions")
    async def list_versions(thread: Annotated[Thread, routes.thread], message_id: str) -> MessageList:
        """List the versions of a message, oldest first."""
        return MessageList(to_stored_messages(await thread.versions(message_id)))

    @routes.add("POST", "/threads/{thread_id}/rewind")
    async def rewind_thread(
        thread: Annotated[Thread, routes.thread], expected_revision: IfMatch, body: Rewind
    ) -> WriteResult:
        """Remove every message after the message whose id is `to`."""
        return await run_conditional_write(thread, expected_revision, thread.rewind, body.to)

    @routes.add("POST", "/threads/{thread_id}/restore")
    async def restore_thread(
        thread: Annotated[Thread, routes.thread], expected_revision: IfMatch, body: Restore
    ) -> WriteResult:
        """Write a new revision whose transcript equals the transcript at `revision`."""
        return await run_conditional_write(thread, expected_revision, thread.restore, body.revision)

    @routes.add("POST", "/threads/{thread_id}/erase")
    async def erase_message(
        thread: Annotated[Thread, routes.thread], expected_revision: IfMatch, body: Erase
    ) -> WriteResult:
        """Permanently delete a message with its versions and summaries, from the thread and its forks."""
        return await run_conditional_write(thread, expected_revision, thread.erase, body.id)
