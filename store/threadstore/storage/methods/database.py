"""The methods that concern the database as a whole."""

import copy
import math
import reprlib
from typing import Self

lazy from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession

from threadstore.cache import LRUCache
from threadstore.database.protocol import require_unbound
from threadstore.errors import InvalidArgument
from threadstore.storage.handles import DEFAULT_OWNER, StoreHandle
from threadstore.storage.headers import ThreadCache
from threadstore.storage.search import scrub_index

# After a rollback, another write reuses the revision that a cached value would describe.
_DISABLED_CACHE = ThreadCache("sqlite")  # This kind caches no headers.
_DISABLED_CACHE.saved_ids = LRUCache(0)


class StoreDatabaseMethods(StoreHandle):
    """Sharing the application's transaction, and rewriting the database's files."""

    def bind_session(self, session: AsyncSession | AsyncConnection) -> Self:
        """Return a store whose calls run in the transaction of `session`, and commit or roll back with it.

        Each call runs in a savepoint, so one that raises leaves the transaction usable. No call is retried.
        Runs, watches, compaction, exports and `vacuum` raise `InvalidArgument` on the returned store.

        Args:
            session: A SQLAlchemy or SQLModel `AsyncSession`, or an `AsyncConnection`, on this store's
                database. Its driver must be aiosqlite, asyncpg or psycopg.

        Returns:
            A store with the same owner. It needs no `open` or `close`, and works while this store is open.

        Raises:
            InvalidArgument: `session` has another type. A call on the returned store raises it if the
                session is on another database, or in autocommit mode.
        """
        bound_store = copy.copy(self)
        bound_store._database = self._database.bind_session(session)
        bound_store._cache = _DISABLED_CACHE
        return bound_store

    async def vacuum(self, *, only_if_pending: bool = False, min_idle_seconds: float = 0) -> bool:
        """Run VACUUM, which removes the last fragments of destroyed text.

        On SQLite it rewrites the whole file, needs up to twice its size in free disk space, and blocks writes
        until it ends. On PostgreSQL it frees the dead rows of threadstore's tables, and blocks no write.

        Args:
            only_if_pending: Do nothing unless an erase, delete or prune has happened since the last rewrite.
                No rewrite is ever pending on PostgreSQL.
            min_idle_seconds: On SQLite, do nothing if any process has written within this many seconds.

        Returns:
            Whether VACUUM ran.

        Raises:
            InvalidArgument: This store is scoped or bound, or `min_idle_seconds` is invalid.
        """
        require_unbound(self._database, "vacuum()")
        if self.owner != DEFAULT_OWNER:
            raise InvalidArgument(
                f"This store is confined to {self.owner!r}. Call vacuum() on the unscoped store."
            )
        if not isinstance(min_idle_seconds, int | float) or not 0 <= min_idle_seconds < math.inf:
            raise InvalidArgument(
                f"min_idle_seconds must be a non-negative number, not {reprlib.repr(min_idle_seconds)}."
            )
        await scrub_index(self._database)
        return await self._database.vacuum(only_if_pending=only_if_pending, min_idle_seconds=min_idle_seconds)
