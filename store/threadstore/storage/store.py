"""`Store`, the public entry point: a database, as seen by one owner."""

import asyncio
import copy
import os
import threading
from typing import Self

from threadstore.database.protocol import Settings, create_database
from threadstore.database.url import parse_database_url
from threadstore.errors import InvalidArgument
from threadstore.storage.changes.methods import StoreWatchMethods
from threadstore.storage.handles import DEFAULT_OWNER
from threadstore.storage.headers import ThreadCache, ThreadKey
from threadstore.storage.listing import read_owners
from threadstore.storage.metadata import Metadata
from threadstore.storage.methods.database import StoreDatabaseMethods
from threadstore.storage.methods.destruction import StoreDestructionMethods
from threadstore.storage.methods.listing import StoreListingMethods
from threadstore.storage.methods.usage import StoreUsageMethods
from threadstore.storage.runs.settings import RunSettings
from threadstore.storage.runtime import Runtime
from threadstore.storage.search.embedders import EmbedFunction
from threadstore.storage.search.methods import StoreSearchMethods
from threadstore.storage.search.service import SearchService
from threadstore.storage.thread import Thread
from threadstore.storage.verification_report import Verification
from threadstore.storage.verify import verify_store
from threadstore.validation import validate_identifier

_OPEN_POLL_SECONDS = 0.005


class Store(
    StoreListingMethods,
    StoreSearchMethods,
    StoreDestructionMethods,
    StoreDatabaseMethods,
    StoreUsageMethods,
    StoreWatchMethods,
):
    """Threads in a SQLite or PostgreSQL database. Use it as `async with Store(url) as store`.

    Every method that accesses the database raises `Unavailable` if the store is not open, or the database
    cannot be reached within `timeout`.

    Args:
        url: A SQLite path or URL, `:memory:`, or a PostgreSQL URL.
        pool_size: The maximum number of PostgreSQL connections. SQLite uses one writer, and this many
            readers up to 4.
        timeout: The number of seconds to wait for a connection, a lock or a response.
        create: Whether `open` creates the tables in an empty database.
        upgrade: Whether `open` migrates an older or empty database.
        schema: The PostgreSQL schema that holds the tables.
        lease_timeout: The number of seconds after its process dies that a run is `abandoned`.
        event_retention: The number of seconds that a run's events are kept after it ends.
        grace_period: The number of seconds that `close` waits for runs before it cancels them.
        embed: A sync or async function from a list of texts to a list of vectors, for hybrid search.

    Raises:
        InvalidArgument: `url` or an option is invalid.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        pool_size: int = 10,
        timeout: float = 30,
        create: bool = True,
        upgrade: bool = True,
        schema: str | None = None,
        lease_timeout: float = 12,
        event_retention: float = 3600,
        grace_period: float = 5,
        embed: EmbedFunction | None = None,
    ) -> None:
        self._database = create_database(
            parse_database_url(url, schema), Settings(pool_size, timeout, create, upgrade)
        )
        self._cache = ThreadCache(self._database.kind)
        self._runtime = Runtime(self._database, RunSettings(lease_timeout, event_retention, grace_period))
        self._search_service = SearchService(self._database, embed)
        self._open_lock = threading.Lock()  # An asyncio lock would be bound to one event loop.
        self._open_count = 0
        self.owner = DEFAULT_OWNER

    def __repr__(self) -> str:
        return f"Store({self._database.name!r}{f', owner={self.owner!r}' if self.owner else ''})"

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def open(self) -> Self:
        """Connect to the database, and create or upgrade its schema.

        Calls can be nested: each needs a matching `close`. On a scoped store, this does nothing.

        Returns:
            This store.

        Raises:
            NotFound: The database is missing or empty, and `create` is false.
            SchemaMismatch: The schema is newer than this release, or is older and `upgrade` is false.
            Unavailable: The database cannot be reached, or lacks the vector extension that `embed` needs.
        """
        if self.owner == DEFAULT_OWNER:
            while not self._open_lock.acquire(blocking=False):
                await asyncio.sleep(_OPEN_POLL_SECONDS)
            try:
                if not self._open_count:
                    await self._database.open()
                    try:
                        await self._search_service.open()
                    except BaseException:
                        await self._database.close()
                        raise
                self._open_count += 1
            finally:
                self._open_lock.release()
        return self

    async def close(self) -> None:
        """Close the connections. A scoped store shares its parent's, so closing it does nothing.

        First, runs get `grace_period` seconds to end, and the rest are cancelled with their partial replies
        stored. If `open` was called more than once, only the last matching `close` takes effect.
        """
        if self.owner == DEFAULT_OWNER and self._open_count and not self._database.is_bound:
            try:
                if self._open_count == 1:
                    await self._runtime.shut_down()
            finally:
                self._open_count = max(0, self._open_count - 1)
                if not self._open_count:
                    try:
                        await self._search_service.close()
                    finally:
                        await self._database.close()

    def scoped(self, owner: str) -> Self:
        """Return a store that shares these connections, confined to one owner's threads and metadata.

        Args:
            owner: The name of the owner, such as the id of an authenticated user.

        Raises:
            InvalidArgument: `owner` is not a valid identifier, or this store is confined to another owner.
        """
        owner = validate_identifier(owner, "owner")
        if self.owner not in (DEFAULT_OWNER, owner):
            raise InvalidArgument(
                f"This store is confined to {self.owner!r}. Call scoped({owner!r}) on the unscoped store."
            )
        scoped_store = copy.copy(self)
        scoped_store.owner = owner
        return scoped_store

    def thread(self, id: str) -> Thread:
        """Return a handle on a thread, which need not exist yet.

        Args:
            id: The thread's id, which is unique per owner.

        Raises:
            InvalidArgument: `id` is not a valid identifier.
        """
        return Thread(self, id)

    @property
    def metadata(self) -> Metadata:
        """The metadata of this store's owner, which is independent of any thread."""
        return Metadata(self._database, ThreadKey(owner=self.owner, thread_id=""))

    async def owners(self) -> list[str]:
        """Return the sorted names of the owners that have threads or metadata, except the default owner.

        Raises:
            InvalidArgument: This store is scoped.
        """
        if self.owner != DEFAULT_OWNER:
            raise InvalidArgument(
                f"This store is confined to {self.owner!r}. Call owners() on the unscoped store."
            )
        return [owner for owner in await read_owners(self._database) if owner != DEFAULT_OWNER]

    async def verify(self, repair: bool = False) -> Verification:
        """Check the integrity of every owner's data, or of one owner's if this store is scoped.

        Args:
            repair: Whether to rebuild corrupt derived data: thread totals, checkpoints and search indexes.

        Returns:
            A report of what was checked, and of the problems found and repaired.
        """
        return await verify_store(self._database, self.owner, repair)
