"""The PostgreSQL driver: transactions, retries after a lost connection, and recovery of commit status.

It sets no session state, which a pooler in transaction mode would not preserve.
"""

import asyncio
import ssl
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import asyncpg
import sqlalchemy
from sqlalchemy import ClauseElement, NullPool
from sqlalchemy.dialects.postgresql.asyncpg import PGDialect_asyncpg
from sqlalchemy.exc import DBAPIError
lazy from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, create_async_engine

from threadstore.database import migrations
from threadstore.database.pool import ConnectionPool
from threadstore.database.postgresql_connection import (
    SELECT_LAST_CRASH,
    PostgreSQLConnection,
    PostgreSQLTransaction,
    UnnamedStatementConnection,
    open_connection,
)
from threadstore.database.protocol import (
    FOREIGN_KEY_ADVICE,
    AutocommitWriter,
    Database,
    Operation,
    Rows,
    Settings,
    build_in_doubt_error,
)
from threadstore.database.statements import Params, StatementCache
from threadstore.database.tables import SCHEMA, VERSION_TABLE
from threadstore.database.url import DatabaseKind, Location
from threadstore.errors import Conflict, InvalidArgument, ThreadstoreError, Unavailable
lazy from threadstore.database.postgresql_bound import BoundPostgreSQL

_DRIVER_ERRORS = (
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    DBAPIError,
    OSError,
)
_DEADLOCK_SQLSTATE = "40P01"
_TRANSIENT_SQLSTATES = (
    "08",  # Connection exception
    "57P",  # The server is stopping or starting
    "25P03",  # idle_in_transaction_session_timeout
    "53300",  # too_many_connections
    _DEADLOCK_SQLSTATE,
)
_FOREIGN_KEY_SQLSTATES = ("23503", "23001")
_READ_ONLY_SQLSTATE = "25006"
_RETRY_SECONDS = 5.0
_CONNECT_TIMEOUT_SECONDS = 10.0
_STATEMENT_CACHE_SIZE = 250
_MIGRATION_IDLE_MILLISECONDS = 60_000
_MAX_MIGRATION_ATTEMPTS = 5
_MIGRATION_LOCK_ID = 0x7468_7265_6164_7374
_NO_TIMEOUT = nullcontext()
# asyncpg introspects an array type on first use, after disabling JIT for the session. Behind a pooler, that
# works only inside a transaction. Outside one, introspection is slow and the setting leaks to other clients.
_SELECT_ARRAY_TYPES = "SELECT NULL::int8[], NULL::int4[], NULL::bool[], NULL::varchar[]"


class _WriteQueue:
    """The writes with one key. Unlike a `KeyedLock`, it passes each write's result to the next."""

    __slots__ = ("last_result", "length", "lock")

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.length = 0
        self.last_result: Any = None


class _SentCommit[R](NamedTuple):
    """What is needed to find out whether a COMMIT succeeded, if its response is lost."""

    transaction_id: int
    last_crash: str | None
    result: R


class PostgreSQL:
    """Implements `Database` and `AutocommitWriter` with asyncpg."""

    kind: DatabaseKind = "postgresql"
    is_bound = False

    def __init__(self, location: Location, settings: Settings) -> None:
        self.name = location.name
        self.max_concurrency = max(1, min(4, settings.pool_size // 2))
        self._dsns = deque(location.host_rotations or [location.target])
        self._connect_timeout = location.connect_timeout or _CONNECT_TIMEOUT_SECONDS
        self.schema = location.schema
        self._settings = settings
        dialect = PGDialect_asyncpg(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
        self._statements = StatementCache(dialect, location.schema)
        self._is_behind_pooler = True
        # A connection belongs to one event loop. A forked child has its own loop, and so its own pool.
        self._pools: dict[asyncio.AbstractEventLoop, ConnectionPool] = {}
        self._write_queues: dict[Hashable, _WriteQueue] = {}
        self._is_open = False
        self._timeout_milliseconds = max(1, int(settings.timeout * 1000))
        # Each statement after a thread's row lock must see what the previous holder wrote. The idle timeout
        # releases that lock if this client becomes unreachable.
        self._begin_write_sql = (
            "BEGIN ISOLATION LEVEL READ COMMITTED; "
            f"SET LOCAL idle_in_transaction_session_timeout = {max(self._timeout_milliseconds, 1000)}"
        )

    @property
    def autocommit_writer(self) -> AutocommitWriter:
        return self

    async def open(self) -> None:
        try:
            async with asyncio.timeout(self._settings.timeout):
                connection = await self._connect(self._settings.timeout, for_pool=False)
                try:
                    # A pooler reports a made-up process id in the handshake.
                    backend_pid = await connection.fetchval("SELECT pg_backend_pid()")
                    self._is_behind_pooler = backend_pid != connection.get_server_pid()
                    revision = await _read_schema_revision(connection, self.schema)
                finally:
                    connection.terminate()
        except _DRIVER_ERRORS as error:
            raise self.translate_error(error) from error
        if migrations.needs_upgrade(self.name, revision, self._settings):
            await self.migrate(lambda connection: migrations.upgrade(connection, self.name, self.schema))
        self._is_open = True

    async def close(self) -> None:
        self._is_open = False
        running_loop = asyncio.get_running_loop()
        for loop, pool in list(self._pools.items()):
            if loop is not running_loop and not loop.is_closed():
                loop.call_soon_threadsafe(pool.terminate_idle_connections)
        if running_loop in self._pools:
            await self._pools[running_loop].stop()

    async def migrate[R](self, function: Callable[[sqlalchemy.Connection], R], *, locked: bool = True) -> R:
        # A migration locks tables one by one, and a live writer may lock the same tables in another order.
        for _ in range(_MAX_MIGRATION_ATTEMPTS - 1):
            try:
                return await self._migrate_once(function, locked)
            except Unavailable as error:
                if getattr(getattr(error.__cause__, "orig", None), "sqlstate", None) != _DEADLOCK_SQLSTATE:
                    raise
        return await self._migrate_once(function, locked)

    async def _migrate_once[R](self, function: Callable[[sqlalchemy.Connection], R], locked: bool) -> R:
        connections: list[PostgreSQLConnection] = []

        async def create_connection() -> PostgreSQLConnection:
            connections.append(await self._connect(self._settings.timeout, for_pool=False))
            return connections[-1]

        engine = create_async_engine(
            "postgresql+asyncpg://",
            async_creator=create_connection,
            poolclass=NullPool,
            isolation_level="READ COMMITTED",
        )
        try:
            # A migration has no time limit, but an inspection of the schema does.
            timeout = None if locked else self._settings.timeout
            async with asyncio.timeout(timeout), engine.begin() as connection:
                for sql in self._build_migration_preamble(locked):
                    await connection.exec_driver_sql(sql)
                async with migrations.hold_migration_lock_async(self._settings.timeout):
                    return await connection.run_sync(function)
        except _DRIVER_ERRORS as error:
            raise self.translate_error(error) from error
        finally:
            for driver_connection in connections:
                driver_connection.terminate()

    async def run_statement(self, statement: ClauseElement, params: Params) -> Rows:
        return await self._run_with_retries(lambda transaction: transaction.run_statement(statement, params))

    async def fetch_rows(self, statement: ClauseElement, params: Params) -> Rows:
        return await self.run_statement(statement, params)

    async def read[R](self, operation: Operation[R]) -> R:
        has_started = False

        async def run_on_snapshot(transaction: PostgreSQLTransaction) -> R:
            nonlocal has_started
            # The operation may have emitted rows already, as an export does, so it cannot run twice.
            if has_started:
                raise Unavailable(f"The connection to {self.name} was lost during a read. Try again.")
            await transaction.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            has_started = True
            result = await transaction.run_operation(operation)
            await transaction.execute("COMMIT")
            return result

        return await self._run_with_retries(run_on_snapshot)

    async def write[R](self, operation: Operation[R], *, repeatable: bool = False) -> R:
        """Run `operation`. If the response to COMMIT is lost, ask the server for the transaction's status.

        A `repeatable` operation detects its own commit when it runs again, which saves a round trip.
        """
        sent_commits: list[_SentCommit[R]] = []

        async def run_and_commit(transaction: PostgreSQLTransaction) -> R:
            if sent_commits and not repeatable:
                commit = sent_commits[0]
                is_committed = await transaction.is_committed(commit.transaction_id, commit.last_crash)
                if is_committed is None:
                    raise build_in_doubt_error(
                        Unavailable(f"The PostgreSQL database {self.name} crashed during a commit.")
                    )
                if is_committed:
                    return commit.result
                sent_commits.clear()
            await transaction.execute(self._begin_write_sql)
            transaction_id = 0 if repeatable else await transaction.fetch_value("SELECT txid_current()")
            result = await transaction.run_operation(operation)
            sent_commits.append(_SentCommit(transaction_id, transaction.connection.last_crash, result))
            await transaction.execute("COMMIT")
            return result

        return await self._run_with_retries(run_and_commit, sent_commits)

    async def execute_autocommit(self, statement: ClauseElement, params: Params) -> Rows | None:
        sent_statements: list[ClauseElement] = []

        async def execute_once(transaction: PostgreSQLTransaction) -> Rows | None:
            if sent_statements:
                return None
            sent_statements.append(statement)
            try:
                return await transaction.run_statement(statement, params)
            except (
                asyncpg.UniqueViolationError,
                asyncpg.SerializationError,
                asyncpg.ReadOnlySQLTransactionError,
            ):
                return []

        return await self._run_with_retries(execute_once, sent_statements)

    async def serialize_write[R](self, key: Hashable, write: Callable[[R | None], Awaitable[R]]) -> R:
        queue_key = (asyncio.get_running_loop(), key)
        queue = self._write_queues.get(queue_key) or self._write_queues.setdefault(queue_key, _WriteQueue())
        queue.length += 1
        has_started = False
        try:
            # The first write needs no timer. For the others, time in the queue counts toward the timeout.
            async with (
                _NO_TIMEOUT if queue.length == 1 else asyncio.timeout(self._settings.timeout),
                queue.lock,
            ):
                has_started = True
                queue.last_result = result = await write(queue.last_result)
                return result
        except TimeoutError as error:
            raise self.translate_error(error, in_doubt=has_started) from error
        finally:
            queue.length -= 1
            if not queue.length:
                del self._write_queues[queue_key]

    def bind_session(self, session: AsyncSession | AsyncConnection) -> Database:
        return BoundPostgreSQL(self, session)

    async def prepare_destruction(self, owner: str) -> None:
        pass

    async def scrub(self) -> None:
        """Do nothing: only the server can remove dead rows and the write-ahead log."""

    async def vacuum(self, *, only_if_pending: bool, min_idle_seconds: float) -> bool:
        if only_if_pending:  # Autovacuum removes dead rows, so no request is recorded.
            return False
        prefix = "" if self.schema is None else f'"{self.schema}".'
        sql = f"VACUUM {', '.join(prefix + name for name in SCHEMA.tables)}"
        # The driver's connection applies no timeout, because the duration grows with the tables.
        await self._run_with_retries(lambda transaction: transaction.connection.execute(sql))
        return True

    def require_open(self) -> None:
        if not self._is_open:
            raise Unavailable(f"The store on {self.name} is not open. Use it inside `async with Store(url)`.")

    async def _run_with_retries[R](
        self, function: Callable[[PostgreSQLTransaction], Awaitable[R]], sent_commits: Sequence[object] = ()
    ) -> R:
        """Call `function` with a pooled connection, and again with a new one after each transient error.

        `function` appends to `sent_commits` before it sends anything that may commit.
        """
        self.require_open()
        pool = self._pools.get(asyncio.get_running_loop()) or await self._create_pool()
        acquire_timeout = self._settings.timeout
        deadline = time.monotonic() + acquire_timeout
        retry_deadline, retry_delay = None, 0.0
        while True:
            try:
                connection = await pool.acquire(acquire_timeout)
                try:
                    statement_timeout = max(deadline - time.monotonic(), 0.001)
                    result = await function(
                        PostgreSQLTransaction(connection, self._statements, statement_timeout)
                    )
                except BaseException as error:
                    (pool.release if isinstance(error, ThreadstoreError) else pool.discard)(connection)
                    raise
                pool.release(connection)
                return result
            except _DRIVER_ERRORS as error:
                is_transient = _is_transient_error(error)
                # If the server was demoted to a standby, a new connection may reach the new primary.
                is_demoted = isinstance(error, asyncpg.ReadOnlySQLTransactionError) and not retry_delay
                # The fault that broke this connection has probably broken the idle ones too.
                if is_transient or is_demoted or isinstance(error, TimeoutError):
                    pool.terminate_idle_connections()
                now = time.monotonic()
                retry_deadline = retry_deadline or min(now + _RETRY_SECONDS, deadline)
                if not (is_transient or is_demoted) or now + retry_delay >= retry_deadline:
                    is_rejected = isinstance(error, asyncpg.PostgresError) and not is_transient
                    is_retry = retry_delay > 0
                    in_doubt = bool(sent_commits) and (is_retry or not is_rejected)
                    raise self.translate_error(error, in_doubt=in_doubt) from error
            await asyncio.sleep(retry_delay)
            retry_delay = min(2 * retry_delay + 0.01, 0.25)
            acquire_timeout = deadline - time.monotonic()

    async def _create_pool(self) -> ConnectionPool:
        """Create the running loop's pool, and clean up the pools of closed loops."""
        for other_loop in list(self._pools):
            if other_loop.is_closed() and (stale_pool := self._pools.pop(other_loop, None)):
                stale_pool.shut_down_idle_sockets()
        loop = asyncio.get_running_loop()
        pool = self._pools[loop] = ConnectionPool(self._connect, self._settings.pool_size)
        await pool.start(on_stop=lambda: self._pools.pop(loop, None))
        return pool

    async def _connect(self, timeout: float, *, for_pool: bool = True) -> PostgreSQLConnection:
        """Connect to the first suitable host. A host that does not respond moves to the end of the order."""
        # asyncpg has one timeout for all hosts, so it never gets past one whose machine is down.
        host_timeout = min(timeout / len(self._dsns), self._connect_timeout)
        for _ in range(len(self._dsns) - 1):
            dsn = self._dsns[0]
            try:
                return await self._connect_to_dsn(dsn, host_timeout, for_pool)
            except TimeoutError:
                if self._dsns[0] is dsn:  # Otherwise a concurrent call has already moved the host.
                    self._dsns.rotate(-1)
        return await self._connect_to_dsn(self._dsns[0], host_timeout, for_pool)

    async def _connect_to_dsn(self, dsn: str, timeout: float, for_pool: bool) -> PostgreSQLConnection:
        connection = None
        reason: object
        connection_class = PostgreSQLConnection if for_pool else UnnamedStatementConnection
        # Cached statements are named, and a pooler does not preserve named statements.
        cache_size = _STATEMENT_CACHE_SIZE if for_pool and not self._is_behind_pooler else 0
        async with asyncio.timeout(timeout):
            try:
                connection = await open_connection(dsn, connection_class, cache_size)
            except ssl.SSLCertVerificationError:
                raise  # It is also a ValueError.
            except ValueError as error:
                reason = error if isinstance(error, asyncpg.ClientConfigurationError) else "it is malformed"
            except asyncpg.UndefinedObjectError as error:
                reason = f"it has an option that is neither a client's nor the server's ({error})"
            if connection is None:
                # Raised outside the handler so as not to chain asyncpg's error, which may quote the URL.
                raise InvalidArgument(f"The URL of {self.name} is invalid: {reason}.")
            try:
                connection.last_crash = await connection.fetchval(SELECT_LAST_CRASH)
                if for_pool and self._is_behind_pooler:
                    await connection.execute("BEGIN")
                    await connection.fetch(_SELECT_ARRAY_TYPES)
                    await connection.execute("COMMIT")
            except BaseException:
                connection.terminate()
                raise
        return connection

    def _build_migration_preamble(self, locked: bool) -> list[str]:
        # If this client becomes unreachable, its table locks must not be held for hours.
        idle_milliseconds = max(2 * self._timeout_milliseconds, _MIGRATION_IDLE_MILLISECONDS)
        statements = [
            f"SET LOCAL lock_timeout = {self._timeout_milliseconds}",
            f"SET LOCAL idle_in_transaction_session_timeout = {idle_milliseconds}",
        ]
        if locked:
            statements.append("SET LOCAL statement_timeout = 0")  # Hosts set a default for short queries.
            statements.append(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK_ID})")
        if self.schema is not None:
            statements.append(f'SET LOCAL search_path TO "{self.schema}"')
        return statements

    def translate_error(self, error: Exception, *, in_doubt: bool = False) -> ThreadstoreError:
        cause = error.orig if isinstance(error, DBAPIError) else error
        # A server error's detail and context may quote a row, and a traceback prints the cause too.
        if isinstance(cause, asyncpg.PostgresError):
            cause.detail = cause.context = None
        reason = (
            str(cause).partition("\n")[0] or f"it did not respond in time (timeout={self._settings.timeout})"
        )
        sqlstate = getattr(cause, "sqlstate", None)
        if sqlstate in _FOREIGN_KEY_SQLSTATES and not in_doubt:
            return Conflict(f"{reason}. {FOREIGN_KEY_ADVICE}")
        if sqlstate == _READ_ONLY_SQLSTATE:
            reason = f"it is read-only, as a standby is ({reason}). Write to the primary"
        elif isinstance(cause, asyncpg.TargetServerAttributeNotMatched):
            reason = (
                "no host matches target_session_attrs. For a URL with several hosts that is read-write by "
                "default, which a read-only standby is not"
            )
        elif isinstance(cause, ssl.SSLCertVerificationError):
            reason = (
                f"its TLS certificate failed the verification that sslmode, sslrootcert or channel_binding "
                f"requires ({cause.verify_message}). Set sslrootcert to the certificate of its authority"
            )
        unavailable = Unavailable(f"Cannot use the PostgreSQL database {self.name}: {reason}.")
        return build_in_doubt_error(unavailable) if in_doubt else unavailable


def _is_transient_error(error: Exception) -> bool:
    if isinstance(error, asyncpg.PostgresError):
        return str(getattr(error, "sqlstate", "")).startswith(_TRANSIENT_SQLSTATES)
    # asyncpg raises ValueError for an invalid argument, which a retry cannot fix.
    return not isinstance(error, TimeoutError | ValueError)


async def _read_schema_revision(connection: PostgreSQLConnection, schema: str | None) -> str | None:
    table_name = VERSION_TABLE if schema is None else f'"{schema}".{VERSION_TABLE}'
    if await connection.fetchval("SELECT to_regclass($1)::text", table_name) is None:
        return None
    revision: str | None = await connection.fetchval(f"SELECT max(version_num) FROM {table_name}")
    return revision
