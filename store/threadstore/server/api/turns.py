"""The API for end users: they start runs with their own messages, and only the server stores any other."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Header
from fastapi.routing import APIRoute
from msgspec import UNSET, UnsetType

from threadstore import Conflict, InvalidMessage, Run, Thread, role_of
from threadstore.messages.serialization import Json
from threadstore.server.api.routing import IfMatch, RouteRegistry, require_revision
from threadstore.server.api.runs import RunInfo
from threadstore.server.api.schemas import RequestBody

type RunHandler = Callable[[Run], Awaitable[Any]]

_END_USER_WRITES = {
    ("PATCH", "/threads/{thread_id}"),
    ("DELETE", "/threads/{thread_id}"),
    ("POST", "/threads/{thread_id}/erase"),
    ("POST", "/threads/{thread_id}/switch"),
    ("POST", "/threads/{thread_id}/runs/{run_id}/cancel"),
}
"""An allowlist, so that a write route which is added later is not exposed by accident."""


class UserMessage(RequestBody):
    data: Json


class Turn(RequestBody):
    messages: list[UserMessage] = msgspec.field(default_factory=list)
    parent_id: str | UnsetType | None = UNSET


def remove_privileged_routes(router: APIRouter) -> None:
    """Remove each route with which a client could forge a message, a summary or the server's metadata."""
    router.routes[:] = [
        route
        for route in router.routes
        if isinstance(route, APIRoute)
        and all(method == "GET" or (method, route.path) in _END_USER_WRITES for method in route.methods or ())
    ]


def add_routes(routes: RouteRegistry, run_handler: RunHandler) -> None:
    @routes.add("POST", "/threads/{thread_id}/runs", status=202)
    async def start_run(
        thread: Annotated[Thread, routes.thread],
        expected_revision: IfMatch,
        body: Turn,
        idempotency_key: Annotated[str | None, Header(description="A repeat returns the first run.")] = None,
    ) -> RunInfo:
        """Store user messages below `parent_id`, and start the run that answers them.

        Without `parent_id` they continue the transcript, and with null they start at the root. With no
        messages, the run answers `parent_id` again.
        """
        for index, message in enumerate(body.messages):
            # A provider reads `role`, even if another key makes the message look like a different format.
            for role in (role_of(message.data), message.data.get("role", "user")):
                if role != "user":
                    raise InvalidMessage(f"messages[{index}] must have the role 'user', not {role!r:.80}.")
        try:
            run = await thread.start_run(
                run_handler,
                *(message.data for message in body.messages),
                parent_id=... if body.parent_id is UNSET else body.parent_id,
                idempotency_key=idempotency_key,
                expected_revision=expected_revision,
            )
        except Conflict:
            await require_revision(thread, expected_revision)
            raise
        return RunInfo.from_run(run)
