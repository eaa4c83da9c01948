"""The HTTP API, as a router to include in a FastAPI application."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path

from threadstore import Compactor, InvalidArgument, Store, Thread
from threadstore.server.api import (
    attachments,
    branches,
    history,
    messages,
    metadata,
    parts,
    runs,
    search,
    threads,
    turns,
    usage,
    views,
)
from threadstore.server.api.routing import RouteRegistry, ThreadsRoute
from threadstore.server.api.schemas import PROBLEM_RESPONSES
from threadstore.server.auth import create_store_dependency
from threadstore.server.encoding import MAX_BODY_BYTES
from threadstore.validation import validate_integer


def threads_router(
    store: Store,
    owner: Callable[..., Any],
    *,
    compactor: Compactor | Callable[..., Any] | None = None,
    run_handler: turns.RunHandler | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
) -> APIRouter:
    """Create the router of the HTTP API. Each route accesses only the threads of the request's owner.

    Args:
        store: The store to serve. The application must open and close it.
        owner: A FastAPI dependency that returns the caller's name or `DEFAULT_OWNER`, or raises an
            exception. Any other return value gets status 401.
        compactor: A `Compactor`, or a dependency that returns one. If None, the view route returns the view
            of the compactor that ran last, and a manual compaction gets status 404.
        run_handler: Makes the router one for end users, who start runs of this handler with messages of the
            role `user`. Their only other writes are to cancel, switch branches, rename, erase and delete.
        max_body_bytes: The size limit of a request body. A larger body gets status 413.

    Returns:
        A router to pass to `FastAPI.include_router`. It needs no exception handlers in the application.

    Raises:
        InvalidArgument: If `owner` or `run_handler` is not callable, `compactor` has another type, or
            `max_body_bytes` is not a positive integer.
    """
    if not callable(owner):
        raise InvalidArgument(
            f"owner must be a dependency that returns the caller's name, not {owner!r:.80}."
        )
    if not (compactor is None or isinstance(compactor, Compactor) or callable(compactor)):
        raise InvalidArgument(f"compactor must be a Compactor or a dependency, not {compactor!r:.80}.")
    if not (run_handler is None or callable(run_handler)):
        raise InvalidArgument(f"run_handler must be an async function of a Run, not {run_handler!r:.80}.")
    validate_integer(max_body_bytes, "max_body_bytes", minimum=1)

    resolve_store = create_store_dependency(store, owner)

    async def resolve_thread(
        scoped_store: Annotated[Store, Depends(resolve_store)], thread_id: Annotated[str, Path()]
    ) -> Thread:
        return scoped_store.thread(thread_id)

    async def resolve_compactor() -> object:
        return compactor

    # Router dependencies run first, so the body of an unauthenticated request is never read.
    router = APIRouter(
        route_class=ThreadsRoute, dependencies=[Depends(resolve_store)], responses=PROBLEM_RESPONSES
    )
    routes = RouteRegistry(
        router,
        store=Depends(resolve_store),
        thread=Depends(resolve_thread),
        compactor=Depends(compactor if callable(compactor) else resolve_compactor),
        max_body_bytes=max_body_bytes,
    )
    for module in (
        threads,
        search,
        messages,
        attachments,
        branches,
        history,
        views,
        parts,
        metadata,
        runs,
        usage,
    ):
        module.add_routes(routes)
    if run_handler is not None:
        turns.remove_privileged_routes(router)
        turns.add_routes(routes, run_handler)
    return router
