"""The lifespan of an application that serves a store."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from threadstore import InvalidArgument, Store
from threadstore.server.maintenance import vacuum_when_idle


def create_lifespan(store: Store) -> Callable[[object], AbstractAsyncContextManager[None]]:
    """Create a lifespan that opens `store` at startup, and closes it at shutdown.

    Closing gives active runs the store's `grace_period`, and stores the partial replies of the rest. While
    the application runs, a pending vacuum of a SQLite file is done when the database is idle.

    Args:
        store: The unscoped store that the application serves.

    Returns:
        The `lifespan` argument of `FastAPI` or `Starlette`.

    Raises:
        InvalidArgument: `store` is not a `Store`.
    """
    if not isinstance(store, Store):
        raise InvalidArgument(f"store must be a Store, not {type(store).__name__}.")

    @asynccontextmanager
    async def run_lifespan(_: object) -> AsyncIterator[None]:
        async with store, vacuum_when_idle(store):
            await store.start_search_indexing()
            yield

    return run_lifespan
