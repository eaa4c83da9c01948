"""The SQLite driver for an application's aiosqlite connection. A call is one hop to its thread."""

import os
import sqlite3
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Connection, RootTransaction, event
from sqlalchemy.ext.asyncio import AsyncConnection

from threadstore.database.bound import (
    CREATE_SAVEPOINT,
    RELEASE_SAVEPOINT,
    ROLL_BACK_SAVEPOINT,
    Access,
    BoundDatabase,
    build_autocommit_error,
)
from threadstore.database.protocol import PENDING_VACUUM_TABLE, Operation
from threadstore.database.sqlite import SQLite
from threadstore.database.sqlite_vacuum import request_vacuum
from threadstore.database.sqlite_worker import SQLiteTransaction, call_on_connection_thread, translate_error
from threadstore.errors import ThreadstoreError, Unavailable

_observed_connections: WeakSet[Connection] = WeakSet()
_is_release_pending: WeakKeyDictionary[RootTransaction, bool] = WeakKeyDictionary()
"""For each transaction with a write in `begin_nested()`, whether its first outermost release is to come."""


class BoundSQLite(BoundDatabase[SQLite]):
    _drivers = ("sqlite+aiosqlite",)

    async def scrub(self) -> None:
        await self.write(request_vacuum)
        await self._call_on_release(self._truncate_wal)

    async def _truncate_wal(self) -> None:
        with suppress(Unavailable):  # The store has closed. The last connection to close truncates the log.
            await self._parent.truncate_wal()

    async def _run_in_savepoint[R](
        self, connection: AsyncConnection, operation: Operation[R], access: Access
    ) -> R:
        self._parent.require_open()
        assert connection.sync_connection is not None
        driver_connection: Any = connection.sync_connection.connection.driver_connection
        if (
            access == "write"
            and connection.in_nested_transaction()
            and driver_connection.isolation_level is not None
        ):
            _prevent_commit_on_release(connection.sync_connection)
        function = partial(_run_in_savepoint, operation=operation, is_write=access == "write")
        try:
            return await call_on_connection_thread(driver_connection, function)
        except sqlite3.Error as error:
            raise self._translate_error(error) from error

    async def _has_same_tables(self, connection: AsyncConnection) -> bool:
        # Unlike a SELECT, this starts no read transaction, whose snapshot could be stale at the first write.
        result = await connection.exec_driver_sql("PRAGMA database_list")
        try:
            return os.path.samefile(result.all()[0].file, self.name)
        except OSError:  # An in-memory database is private to its connection.
            return False

    def _translate_error(self, error: sqlite3.Error) -> ThreadstoreError:
        return translate_error(error, self.name)


def _prevent_commit_on_release(connection: Connection) -> None:
    """Keep the transaction open when the application's outermost savepoint is released.

    sqlite3 sends no BEGIN before a SAVEPOINT, and SQLite commits on the release of a savepoint that began the
    transaction. SQLite does not report how a transaction began.
    """
    transaction = connection.get_transaction()
    assert transaction is not None
    _is_release_pending.setdefault(transaction, True)
    if connection not in _observed_connections:
        _observed_connections.add(connection)
        event.listen(connection, "release_savepoint", _shadow_outermost_savepoint)


def _shadow_outermost_savepoint(connection: Connection, name: str, _: object) -> None:
    """RELEASE ends the latest savepoint of a name, so a duplicate keeps the original open."""
    transaction, savepoint = connection.get_transaction(), connection.get_nested_transaction()
    if transaction and savepoint and _is_release_pending.get(transaction) and not savepoint._previous_nested:
        _is_release_pending[transaction] = False
        connection.dialect.do_savepoint(connection, name)


def _run_in_savepoint[R](connection: sqlite3.Connection, operation: Operation[R], is_write: bool) -> R:
    if is_write:
        _begin_write(connection)
    connection.execute(CREATE_SAVEPOINT)
    try:
        return SQLiteTransaction(connection).run_operation(operation)
    except BaseException:
        if connection.in_transaction:  # A full disk aborts the whole transaction.
            connection.execute(ROLL_BACK_SAVEPOINT)
        raise
    finally:
        if connection.in_transaction:
            connection.execute(RELEASE_SAVEPOINT)


def _begin_write(connection: sqlite3.Connection) -> None:
    # By default, sqlite3 defers BEGIN to the first INSERT, UPDATE or DELETE. Releasing a savepoint that
    # precedes it would commit.
    if connection.autocommit is True or (
        connection.isolation_level is None and not connection.in_transaction
    ):
        raise build_autocommit_error()
    if not connection.in_transaction:
        connection.execute("BEGIN")
    # It stays on, because FTS5 frees pages as late as the commit.
    connection.execute("PRAGMA secure_delete=ON")
    # SQLite waits for the write lock only if the transaction has not read yet, so this takes it first.
    connection.execute(f"DELETE FROM {PENDING_VACUUM_TABLE} WHERE FALSE")
