"""What both drivers share when they run in the application's SQLAlchemy transaction."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, Literal
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import ClauseElement, Connection, Engine, PoolResetState, event
from sqlalchemy.exc import DBAPIError, InvalidRequestError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession
from sqlalchemy.pool import ConnectionPoolEntry, Pool
from sqlalchemy.util import await_

from threadstore.concurrency import KeyedLock
from threadstore.database.protocol import Database, Operation, Rows, build_bound_store_error
from threadstore.database.statements import Params
from threadstore.errors import InvalidArgument, ThreadstoreError
from threadstore.invalidation import invalidate_content

type Access = Literal["statement", "snapshot", "write"]
"""One read-only statement, several that must agree with each other, or a write."""

CREATE_SAVEPOINT = "SAVEPOINT threadstore"
RELEASE_SAVEPOINT = "RELEASE SAVEPOINT threadstore"
ROLL_BACK_SAVEPOINT = "ROLLBACK TO SAVEPOINT threadstore"
_CALLBACKS_KEY = "threadstore.release_callbacks"

_session_locks = KeyedLock()
# `event.contains` compares ids, so it can mistake a new pool for one that was disposed.
_observed_pools: WeakSet[Pool] = WeakSet()
_verified_engines: WeakKeyDictionary[Database, WeakSet[Engine]] = WeakKeyDictionary()
"""The engines that are known to reach the tables of each driver."""


class BoundDatabase[Parent: Database](ABC):
    """Implements `Database` on an application's session. Each call is one savepoint, and is never retried."""

    is_bound = True
    max_concurrency = 1
    autocommit_writer = None
    _drivers: tuple[str, ...]
    """The supported SQLAlchemy drivers, as they appear in a URL."""

    def __init__(self, parent: Parent, session: AsyncSession | AsyncConnection) -> None:
        if not isinstance(session, AsyncSession | AsyncConnection):
            raise InvalidArgument(
                f"session must be a SQLAlchemy AsyncSession or AsyncConnection, not {type(session).__name__}."
            )
        self.kind, self.name = parent.kind, parent.name
        self._parent = parent
        self._session = session

    def bind_session(self, session: AsyncSession | AsyncConnection) -> Database:
        return self._parent.bind_session(session)

    async def open(self) -> None:  # noqa: B027
        """Do nothing: the application owns the connection."""

    async def close(self) -> None:  # noqa: B027
        """Do nothing: the application owns the connection."""

    async def migrate[R](self, function: Callable[[Connection], R], *, locked: bool = True) -> R:
        raise build_bound_store_error("migrations")

    async def vacuum(self, *, only_if_pending: bool, min_idle_seconds: float) -> bool:
        raise build_bound_store_error("vacuum()")

    async def run_statement(self, statement: ClauseElement, params: Params) -> Rows:
        return await self._run(lambda transaction: transaction.run_statement(statement, params), "statement")

    async def fetch_rows(self, statement: ClauseElement, params: Params) -> Rows:
        return await self._run(lambda transaction: transaction.fetch_rows(statement, params), "statement")

    async def read[R](self, operation: Operation[R]) -> R:
        return await self._run(operation, "snapshot")

    async def write[R](self, operation: Operation[R], *, repeatable: bool = False) -> R:
        return await self._run(operation, "write")

    async def prepare_destruction(self, owner: str) -> None:
        # Until the commit, other tasks can still read the text and cache it again.
        async def invalidate_caches() -> None:
            invalidate_content(owner)

        await self._call_on_release(invalidate_caches)

    @abstractmethod
    async def _run_in_savepoint[R](
        self, connection: AsyncConnection, operation: Operation[R], access: Access
    ) -> R:
        """Run `operation` in the transaction of `connection`, and undo it if it raises."""

    @abstractmethod
    async def _has_same_tables(self, connection: AsyncConnection) -> bool:
        """Return True if `connection` reaches the tables of the parent driver."""

    @abstractmethod
    def _translate_error(self, error: Any) -> ThreadstoreError:
        """Return the error to raise for an error of the application's driver."""

    async def _run[R](self, operation: Operation[R], access: Access) -> R:
        # The savepoints of concurrent calls would interleave, so that one could undo another's write.
        async with _session_locks.get_lock(self._session):
            try:
                return await self._run_in_savepoint(await self._get_connection(), operation, access)
            except InvalidRequestError as error:
                raise InvalidArgument(f"The session of bind_session() cannot be used: {error}") from error
            except DBAPIError as error:
                # SQLAlchemy's own error quotes the parameters, which contain message text.
                raise self._translate_error(error.driver_exception) from error.driver_exception

    async def _get_connection(self) -> AsyncConnection:
        """Return the session's connection, in a transaction that is begun if necessary."""
        session = self._session
        connection = await session.connection() if isinstance(session, AsyncSession) else session
        if not connection.in_transaction():
            await connection.begin()
        if connection.sync_engine not in _verified_engines.get(self._parent, ()):
            driver = f"{connection.dialect.name}+{connection.dialect.driver}"
            if driver not in self._drivers:
                raise InvalidArgument(
                    f"The session uses {driver}, but a store on {self.name} requires "
                    f"{' or '.join(self._drivers)}."
                )
            if not await self._has_same_tables(connection):
                raise InvalidArgument(
                    f"The session does not reach the tables of the store on {self.name}. "
                    "Give its engine the same database as the store."
                )
            _verified_engines.setdefault(self._parent, WeakSet()).add(connection.sync_engine)
        return connection

    async def _call_on_release(self, callback: Callable[[], Awaitable[None]]) -> None:
        """Call `callback` when the connection returns to its pool, which a session's commit waits for.

        SQLAlchemy's `commit` event of a connection precedes the commit.
        """
        async with _session_locks.get_lock(self._session):
            connection = await self._get_connection()
        pool = connection.sync_engine.pool
        if pool not in _observed_pools:
            _observed_pools.add(pool)
            event.listen(pool, "reset", _run_release_callbacks)
        connection.info.setdefault(_CALLBACKS_KEY, []).append(callback)


def build_autocommit_error() -> InvalidArgument:
    return InvalidArgument(
        "The session of bind_session() has the isolation level AUTOCOMMIT, so it has no transaction to "
        "share. Use the unbound store."
    )


def _run_release_callbacks(_: object, entry: ConnectionPoolEntry | None, state: PoolResetState) -> None:
    if entry is not None and state.asyncio_safe:
        for callback in dict.fromkeys(entry.info.pop(_CALLBACKS_KEY, ())):
            await_(callback())
