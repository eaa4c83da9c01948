"""Routes that search an owner's threads, or one thread."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Self

from fastapi import Depends, Query

from threadstore import Hit, Store, Thread, role_of
from threadstore.server.api.routing import LimitQuery, RouteRegistry
from threadstore.server.api.schemas import StoredMessage

_MAX_OFFSET = 10_000


@dataclass
class SearchHit:
    thread: str
    score: float
    snippet: str
    role: str
    message: StoredMessage
    is_active: bool
    is_title: bool

    @classmethod
    def from_hit(cls, hit: Hit) -> Self:
        message = StoredMessage.from_message(hit.message)
        role = role_of(message.data)
        return cls(hit.thread, hit.score, hit.snippet, role, message, hit.is_active, hit.is_title)


@dataclass
class SearchHits:
    hits: list[SearchHit]

    @classmethod
    def from_hits(cls, hits: list[Hit]) -> Self:
        return cls(list(map(SearchHit.from_hit, hits)))


async def parse_search_arguments(
    q: str,
    limit: LimitQuery = 10,
    role: Annotated[str | None, Query(description="system, user, assistant, tool or unknown.")] = None,
    tool: Annotated[str | None, Query(description="Only calls and results of this tool.")] = None,
    since: datetime | None = None,
    until: datetime | None = None,
    include_branches: bool = False,
    offset: Annotated[int, Query(ge=0, le=_MAX_OFFSET)] = 0,
) -> dict[str, Any]:
    return {
        "query": q,
        "limit": limit,
        "role": role,
        "tool": tool,
        "since": since,
        "until": until,
        "include_branches": include_branches,
        "offset": offset,
    }


SearchArguments = Annotated[dict[str, Any], Depends(parse_search_arguments)]


def add_routes(routes: RouteRegistry) -> None:
    @routes.add("GET", "/search", name="search")
    async def search_all_threads(
        store: Annotated[Store, routes.store], arguments: SearchArguments
    ) -> SearchHits:
        """Return the highest-ranked matches for `q` in the messages and titles of the owner's threads."""
        return SearchHits.from_hits(await store.search(**arguments))

    @routes.add("GET", "/threads/{thread_id}/search")
    async def search_thread(
        thread: Annotated[Thread, routes.thread], arguments: SearchArguments
    ) -> SearchHits:
        """Return the highest-ranked matches for `q` in one thread."""
        return SearchHits.from_hits(await thread.search(**arguments))
