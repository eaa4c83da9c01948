"""One asyncpg connection: opening it, running a transaction's statements, and closing it safely."""

import asyncio
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import asyncpg
from sqlalchemy import ClauseElement, Table, insert

from threadstore.database.protocol import Operation, Rows
from threadstore.database.statements import Params, StatementCache, bind_parameter
from threadstore.errors import ThreadstoreError

_MIN_COPY_ROWS = 50  # For fewer rows, COPY's extra round trips cost more than it saves.
_MAX_COPY_ROWS = 2500
_ABANDONED_CONNECT_SECONDS = 0.05

# Crash recovery resets the statistics, and a clean restart keeps them.
SELECT_LAST_CRASH = "SELECT stats_reset::text FROM pg_stat_archiver"
_SELECT_TRANSACTION_STATUS = "SELECT CASE WHEN $1 < txid_current() THEN txid_status($1) ELSE 'aborted' END"


class PostgreSQLConnection(asyncpg.Connection):
    """An asyncpg connection that can be closed after a fork, or after its event loop has closed."""

    last_crash: str | None
    """The result of `SELECT_LAST_CRASH` when the connection was opened."""

    # asyncpg has no public accessor for the socket. tests/database/test_driver_contracts.py checks this
    # undocumented signature.
    def __init__(self, protocol: Any, transport: Any, *arguments: Any) -> None:
        super().__init__(protocol, transport, *arguments)
        self._process_id = os.getpid()
        self._socket = transport.get_extra_info("socket")

    def terminate(self) -> None:
        # A forked child shares the socket. Its Terminate message, even at exit, would end the parent's
        # session.
        if self._process_id == os.getpid():
            super().terminate()

    def shut_down_socket(self) -> None:
        """End the session without the event loop, which `terminate` requires."""
        if self._process_id == os.getpid():
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)


class UnnamedStatementConnection(PostgreSQLConnection):
    """A connection for SQLAlchemy, whose named prepared statements would be lost behind a pooler."""

    async def prepare(self, query: str, **options: Any) -> Any:
        options["name"] = ""
        return await super().prepare(query, **options)


async def open_connection(
    dsn: str, connection_class: type[PostgreSQLConnection], statement_cache_size: int
) -> PostgreSQLConnection:
    """Connect to `dsn`. If the caller is canceled, the attempt ends before the cancellation propagates."""
    # When cancelled just as its socket connects, asyncpg orphans a future, which asyncio logs as an error.
    # So the attempt runs in its own task, which `asyncio.wait` shields from the caller's cancellation.
    task = asyncio.create_task(
        asyncpg.connect(dsn, connection_class=connection_class, statement_cache_size=statement_cache_size)
    )
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.add_done_callback(_terminate_abandoned_connection)
        try:
            await asyncio.wait([task], timeout=_ABANDONED_CONNECT_SECONDS)
        finally:
            task.cancel()
        await asyncio.wait([task])
        raise
    return task.result()


def _terminate_abandoned_connection(task: asyncio.Task[PostgreSQLConnection]) -> None:
    if not task.cancelled() and task.exception() is None:
        task.result().terminate()


@cache
def build_insert(table: Table) -> ClauseElement:
    return insert(table).values({column: bind_parameter(column.name) for column in table.c})


class PostgreSQLTransaction:
    """The `Transaction` of a pooled connection. `timeout` applies to each statement."""

    __slots__ = ("_statements", "_timeout", "connection")

    def __init__(self, connection: PostgreSQLConnection, statements: StatementCache, timeout: float) -> None:
        self.connection: Any = connection
        self._statements = statements
        self._timeout = timeout

    async def run_statement(self, statement: ClauseElement, params: Params) -> Rows:
        compiled = self._statements[statement]
        arguments = compiled.build_arguments(params)
        rows: Rows = await self.connection.fetch(compiled.sql, *arguments, timeout=self._timeout)
        return rows

    fetch_rows = run_statement  # PostgreSQL stores only valid text.

    async def insert(self, table: Table, rows: Sequence[tuple[Any, ...]]) -> None:
        if len(rows) < _MIN_COPY_ROWS:
            sql = self._statements[build_insert(table)].sql
            await self.connection.executemany(sql, rows, timeout=self._timeout)
            return
        # COPY's own timeout does not cover the statement that asyncpg prepares first.
        async with asyncio.timeout(self._timeout):
            # asyncpg encodes all the rows of one COPY without yielding to the event loop.
            for start in range(0, len(rows), _MAX_COPY_ROWS):
                await self.connection.copy_records_to_table(
                    table.name,
                    records=rows[start : start + _MAX_COPY_ROWS],
                    columns=[column.name for column in table.c],
                    schema_name=self._statements.schema,
                )

    async def execute(self, sql: str) -> None:
        await self.connection.execute(sql, timeout=self._timeout)

    async def fetch_value(self, sql: str, *arguments: Any) -> Any:
        """Return the first column of the first row of `sql`."""
        return await self.connection.fetchval(sql, *arguments, timeout=self._timeout)

    async def run_operation[R](self, operation: Operation[R]) -> R:
        """Run `operation`. After a `ThreadstoreError`, roll back so that the connection can be reused."""
        try:
            return await operation(self)
        except ThreadstoreError:
            await self.execute("ROLLBACK")
            raise

    async def is_committed(self, transaction_id: int, last_crash: str | None) -> bool | None:
        """Return whether an earlier transaction committed, or None if the server cannot tell.

        `last_crash` comes from the connection that ran that transaction.
        """
        async with asyncio.timeout(self._timeout):
            while (
                status := await self.fetch_value(_SELECT_TRANSACTION_STATUS, transaction_id)
            ) == "in progress":
                await asyncio.sleep(0.02)
        if status == "aborted":
            return False
        # A crash can lose every record of a transaction, after which its id is assigned to another.
        if status == "committed" and await self.fetch_value(SELECT_LAST_CRASH) == last_crash:
            return True
        return None
