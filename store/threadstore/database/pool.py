"""A pool of PostgreSQL connections for one event loop.

asyncpg's own pool starts a task and a timer on each use, which costs as much as a short statement.
"""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress

from threadstore.database.postgresql_connection import PostgreSQLConnection
from threadstore.errors import Unavailable

# Firewalls and load balancers drop an idle connection without notifying either end.
_MAX_IDLE_SECONDS = 200.0
_CLOSE_TIMEOUT_SECONDS = 1.0


class ConnectionPool:
    """Holds up to `size` connections, which it opens on demand with `connect(timeout)`."""

    def __init__(self, connect: Callable[[float], Awaitable[PostgreSQLConnection]], size: int) -> None:
        self._connect = connect
        self._size = size
        self._semaphore = asyncio.Semaphore(size)
        self._idle_connections: list[tuple[PostgreSQLConnection, float]] = []
        """Each connection, with the monotonic time of its release."""
        self._closing_tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False
        self._process_id = os.getpid()

    async def start(self, on_stop: Callable[[], object]) -> None:
        """Arrange to call `on_stop` and close the pool at `stop`, or when the running loop shuts down."""

        async def manage_lifetime() -> AsyncGenerator[None]:
            try:
                yield
            finally:
                on_stop()
                await self._close()

        # asyncio closes async generators as a loop shuts down, which is the last chance to close its sockets.
        self._lifetime = manage_lifetime()
        await anext(self._lifetime)

    async def stop(self) -> None:
        """Close the pool. A connection that is in use finishes its call, and is closed on release."""
        await self._lifetime.aclose()

    async def acquire(self, timeout: float) -> PostgreSQLConnection:
        """Return a connection, which the caller must pass to `release` or `discard`."""
        if self._process_id != os.getpid():
            raise Unavailable(
                "This event loop was in use when the process was forked, so its PostgreSQL connections "
                "belong to the parent process. Use a new event loop in the child, as asyncio.run does."
            )
        start_time = time.monotonic()
        if self._semaphore.locked():
            try:
                async with asyncio.timeout(timeout):
                    await self._semaphore.acquire()
            except TimeoutError:
                raise TimeoutError(
                    f"every connection of the pool (pool_size={self._size}) was busy until the timeout"
                ) from None
        else:
            await self._semaphore.acquire()
        try:
            while self._idle_connections:
                connection, release_time = self._idle_connections.pop()
                if start_time - release_time < _MAX_IDLE_SECONDS and not connection.is_closed():
                    return connection
                connection.terminate()
            return await self._connect(timeout - (time.monotonic() - start_time))
        except BaseException:
            self._semaphore.release()
            raise

    def release(self, connection: PostgreSQLConnection) -> None:
        """Return a connection that has no open transaction to the pool."""
        if self._is_closed:
            connection.terminate()
        else:
            self._idle_connections.append((connection, time.monotonic()))
        self._semaphore.release()

    def discard(self, connection: PostgreSQLConnection) -> None:
        """Close a connection in an unknown state, which cancels its statement and releases its locks."""

        def release_slot(task: asyncio.Task[None]) -> None:
            connection.terminate()
            self._closing_tasks.remove(task)
            self._semaphore.release()

        task = asyncio.create_task(_close_gracefully(connection))
        self._closing_tasks.add(task)
        task.add_done_callback(release_slot)

    def terminate_idle_connections(self) -> None:
        while self._idle_connections:
            connection, _ = self._idle_connections.pop()
            connection.terminate()

    def shut_down_idle_sockets(self) -> None:
        """Clean up after a bare `loop.close()`, which skips the shutdown step that `start` relies on."""
        while self._idle_connections:
            connection, _ = self._idle_connections.pop()
            connection.shut_down_socket()

    async def _close(self) -> None:
        self._is_closed = True
        self.terminate_idle_connections()
        if self._closing_tasks:
            await asyncio.wait(self._closing_tasks)
        await asyncio.sleep(0)  # Transports close their sockets on the loop's next iteration.


async def _close_gracefully(connection: PostgreSQLConnection) -> None:
    with suppress(Exception):
        async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
            await connection.close()
