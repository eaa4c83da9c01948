"""The interface that both database drivers implement, so that each storage operation is written once."""

import reprlib
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sqlalchemy import ClauseElement, Connection, Table
lazy from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession

from threadstore.database.statements import Params
from threadstore.database.url import DatabaseKind, Location
from threadstore.errors import InvalidArgument, Unavailable
from threadstore.validation import validate_integer
lazy from threadstore.database.postgresql import PostgreSQL
lazy from threadstore.database.sqlite import SQLite

type Rows = Sequence[Sequence[Any]]

PENDING_VACUUM_TABLE = "threadstore_pending_vacuum"
"""Has one row while a rewrite is pending. It exists only on SQLite, so only a migration declares it."""
_MAX_TIMEOUT_SECONDS = 10**6
_IN_DOUBT_ADVICE = (
    " The write may have been stored in full. Read the thread before you repeat the write, "
    "unless its messages have ids."
)
FOREIGN_KEY_ADVICE = (
    "A row of the application refers to the thread. Delete that row first, or declare its foreign key with "
    "ON DELETE CASCADE."
)


def build_in_doubt_error(error: Unavailable) -> Unavailable:
    """Return `error` marked as `in_doubt`, with advice on repeating the write."""
    return Unavailable(f"{error}{_IN_DOUBT_ADVICE}", in_doubt=True)


@dataclass(frozen=True)
class Settings:
    """The options of `Store` that configure a driver."""

    pool_size: int = 10
    timeout: float = 30
    create: bool = True
    upgrade: bool = True

    def __post_init__(self) -> None:
        validate_integer(self.pool_size, "pool_size", minimum=1)
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout < _MAX_TIMEOUT_SECONDS:
            raise InvalidArgument(
                f"timeout must be a positive number of seconds below {_MAX_TIMEOUT_SECONDS:,}, "
                f"not {reprlib.repr(self.timeout)}."
            )


class Reader(Protocol):
    """A transaction, or the database itself for a read that needs no snapshot."""

    async def run_statement(self, statement: ClauseElement, params: Params) -> Rows:
        """Run `statement` in one round trip, and return its rows, if any."""

    async def fetch_rows(self, statement: ClauseElement, params: Params) -> Rows:
        """Run a read-only `statement`, returning text that is not valid UTF-8 as bytes instead of raising.

        Only SQLite can store such text. The caller can then report which row is corrupt.
        """


class Transaction(Reader, Protocol):
    """The connection that an `Operation` receives, inside an open transaction."""

    async def insert(self, table: Table, rows: Sequence[tuple[Any, ...]]) -> None:
        """Insert `rows`, each of which has a value for every column of `table`, in column order."""


type Operation[R] = Callable[[Transaction], Coroutine[Any, Any, R]]
"""The body of a transaction.

It may await only its transaction, `yield_to_event_loop` and `run_in_thread_if`, because on SQLite it runs on
a thread with no event loop. An operation that writes must have no side effects outside its transaction,
because it runs again if the connection is lost.
"""


class AutocommitWriter(Protocol):
    """Writes for a database server, where each statement is a round trip and rows are locked one by one."""

    async def serialize_write[R](self, key: Hashable, write: Callable[[R | None], Awaitable[R]]) -> R:
        """Call `write` after this event loop's earlier writes with the same `key` have finished.

        Writes that wait here do not occupy pooled connections while they wait for one row's lock. `write`
        receives the result of the last successful write in its queue, or None if there is none.

        Raises:
            Unavailable: The timeout expired. `in_doubt` is set if `write` had started.
        """

    async def execute_autocommit(self, statement: ClauseElement, params: Params) -> Rows | None:
        """Run one writing statement as its own transaction, in one round trip.

        Returns:
            The statement's rows. An empty list if it violated a unique key, failed to serialize or found
            the server read-only, so that nothing was written. None if the response was lost, so that it may
            have committed.
        """


class Database(Reader, Protocol):
    """A database driver. Its `Reader` methods accept only read-only statements."""

    kind: DatabaseKind
    name: str
    """The URL without credentials. Caches use it as the database's identity."""
    max_concurrency: int
    """The number of concurrent transactions that speeds up a long job without starving other calls."""
    is_bound: bool
    """Whether calls run in the application's transaction, which may still be rolled back."""

    @property
    def autocommit_writer(self) -> AutocommitWriter | None:
        """None for SQLite, which runs a whole transaction in one call, off the event loop."""

    async def open(self) -> None:
        """Connect, and create or upgrade the schema if the settings allow it."""

    async def close(self) -> None:
        """Close every connection. Calls that are in progress finish first."""

    async def migrate[R](self, function: Callable[[Connection], R], *, locked: bool = True) -> R:
        """Call `function` in one transaction on a dedicated connection. The database need not be open.

        `locked` excludes the migrations of other processes. Pass False only to inspect the schema.
        """

    async def read[R](self, operation: Operation[R]) -> R:
        """Run `operation` on one snapshot."""

    async def write[R](self, operation: Operation[R], *, repeatable: bool = False) -> R:
        """Run `operation` atomically, and commit it at most once. The write is durable on return.

        `repeatable` declares that `operation`, when it runs again, detects its own earlier commit.

        Raises:
            Unavailable: The database failed. `in_doubt` is set if the outcome of the commit is unknown.
        """

    def bind_session(self, session: AsyncSession | AsyncConnection) -> Database:
        """Return a driver that runs each call in the transaction of `session`."""

    async def prepare_destruction(self, owner: str) -> None:
        """Announce an erase, delete or prune of the data of `owner`. Only a bound driver has work to do."""

    async def scrub(self) -> None:
        """Remove deleted rows from the database's files, as far as a client can."""

    async def vacuum(self, *, only_if_pending: bool, min_idle_seconds: float) -> bool:
        """Run VACUUM unless an argument of `Store.vacuum` prevents it. Return True if it ran."""


def require_unbound(database: Database, feature: str) -> None:
    """Raise `InvalidArgument` if `database` belongs to a store that `bind_session` returned."""
    if database.is_bound:
        raise build_bound_store_error(feature)


def build_bound_store_error(feature: str) -> InvalidArgument:
    return InvalidArgument(
        f"A store from bind_session() does not support {feature}, because its transaction may be rolled "
        "back. Commit the session, and use the unbound store."
    )


def create_database(location: Location, settings: Settings) -> Database:
    """Return an unopened driver for `location`. The other driver is not imported."""
    if location.kind == "sqlite":
        return SQLite(location, settings)
    return PostgreSQL(location, settings)
