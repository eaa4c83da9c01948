"""The route that sums an owner's token usage."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

from fastapi import Query

from threadstore import Store, UsageTotal
from threadstore.server.api.routing import RouteRegistry


@dataclass
class UsageTotals:
    usage: list[UsageTotal]


def add_routes(routes: RouteRegistry) -> None:
    @routes.add("GET", "/usage")
    async def get_usage(
        store: Annotated[Store, routes.store],
        group_by: Annotated[
            list[str] | None,
            Query(description="owner, thread, model, day or purpose, repeated or separated by commas."),
        ] = None,
        since: datetime | None = None,
        until: datetime | None = None,
        thread: str | None = None,
    ) -> UsageTotals:
        """Sum the token usage of the owner's model calls, including those of deleted threads."""
        groups = [name for names in group_by or () for name in names.split(",")]
        return UsageTotals(await store.get_usage(groups, since, until, thread=thread))
