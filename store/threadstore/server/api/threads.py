"""Routes that list, update, delete and fork threads."""

from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Annotated, Literal

from threadstore import NotFound, Stats, Store, Thread, ThreadInfo
from threadstore.messages.serialization import Json
from threadstore.server.api.routing import IfMatch, LimitQuery, RouteRegistry, run_conditional_write
from threadstore.server.api.schemas import RequestBody


class ThreadChange(RequestBody):
    title: str | None = None
    fields: Json | None = None


class FieldChanges(RequestBody):
    fields: Json


@dataclass
class MergedFields:
    fields: Json


class Fork(RequestBody):
    id: str
    at: str | None = None


@dataclass
class ThreadPage:
    threads: list[ThreadInfo]
    next: str | None


async def require_thread_info(thread: Thread) -> ThreadInfo:
    """Return `thread.info()`, or raise `NotFound` if the thread does not exist."""
    if (info := await thread.info()) is None:
        raise NotFound(f"Thread {thread.id!r} does not exist.")
    return info


def add_routes(routes: RouteRegistry) -> None:
    @routes.add("GET", "/threads")
    async def list_threads(
        store: Annotated[Store, routes.store],
        limit: LimitQuery = 50,
        cursor: str | None = None,
        title: str | None = None,
        id_contains: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        oldest_first: bool = False,
        order_by: Literal["updated_at", "created_at"] = "updated_at",
        include_preview: bool = False,
    ) -> ThreadPage:
        """List threads, most recently updated first. For the next page, pass `next` as `cursor`."""
        page = await store.threads(
            limit=limit,
            cursor=cursor,
            title=title,
            id_contains=id_contains,
            since=since,
            until=until,
            oldest_first=oldest_first,
            order_by=order_by,
            include_preview=include_preview,
        )
        return ThreadPage(page.items, page.next)

    @routes.add("GET", "/stats")
    async def get_stats(store: Annotated[Store, routes.store]) -> Stats:
        """Return the owner's totals: threads, messages, tokens, versions, drafts and inactive branches."""
        return await store.stats()

    @routes.add("GET", "/threads/{thread_id}")
    async def get_thread(thread: Annotated[Thread, routes.thread]) -> ThreadInfo:
        """Return a thread's title, fields, revision and size."""
        return await require_thread_info(thread)

    @routes.add("PATCH", "/threads/{thread_id}")
    async def update_thread(
        thread: Annotated[Thread, routes.thread], expected_revision: IfMatch, body: ThreadChange
    ) -> ThreadInfo:
        """Replace `title`, `fields` or both. An empty value clears the attribute."""
        update = partial(thread.update, title=body.title, fields=body.fields)
        return await run_conditional_write(thread, expected_revision, update)

    @routes.add("PATCH", "/threads/{thread_id}/fields")
    async def update_thread_fields(
        thread: Annotated[Thread, routes.thread], expected_revision: IfMatch, body: FieldChanges
    ) -> MergedFields:
        """Merge `fields` into the thread's fields. `null` deletes a key."""
        return MergedFields(
            await run_conditional_write(thread, expected_revision, thread.update_fields, body.fields)
        )

    @routes.add("PATCH", "/threads/{thread_id}/messages/{message_id}/fields")
    async def update_message_fields(
        thread: Annotated[Thread, routes.thread],
        message_id: str,
        expected_revision: IfMatch,
        body: FieldChanges,
    ) -> MergedFields:
        """Merge `fields` into a message's fields, without a new revision. `null` deletes a key."""
        merge = partial(thread.update_fields, body.fields, message_id)
        return MergedFields(await run_conditional_write(thread, expected_revision, merge))

    @routes.add("DELETE", "/threads/{thread_id}", status=204)
    async def delete_thread(thread: Annotated[Thread, routes.thread], expected_revision: IfMatch) -> None:
        """Permanently delete a thread with its history and metadata."""
        if not await run_conditional_write(thread, expected_revision, thread.delete):
            raise NotFound(f"Thread {thread.id!r} does not exist.")

    @routes.add("POST", "/threads/{thread_id}/fork", status=201)
    async def fork_thread(
        thread: Annotated[Thread, routes.thread], expected_revision: IfMatch, body: Fork
    ) -> ThreadInfo:
        """Create the thread `id` with the messages up to and including the message `at`."""
        fork = await run_conditional_write(thread, expected_revision, thread.fork, body.id, body.at)
        return await require_thread_info(fork)
