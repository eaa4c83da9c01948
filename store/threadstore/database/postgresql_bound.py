"""The PostgreSQL driver for an application's connection.

Statements go through SQLAlchemy, so the engine's driver, logging and settings for a pooler apply to them.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

from sqlalchemy import ClauseElement, Column, MetaData, Table, Text, func, literal_column, select, true
from sqlalchemy.dialects import registry
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncConnection

from threadstore.database.bound import (
    CREATE_SAVEPOINT,
    RELEASE_SAVEPOINT,
    ROLL_BACK_SAVEPOINT,
    Access,
    BoundDatabase,
    build_autocommit_error,
)
from threadstore.database.postgresql import PostgreSQL
from threadstore.database.postgresql_connection import build_insert
from threadstore.database.protocol import Operation, Rows, Transaction
from threadstore.database.statements import Params, StatementCache, bind_parameter, match_thread
from threadstore.database.tables import VERSION_TABLE, threads
from threadstore.errors import InvalidArgument, ThreadstoreError

type _ThreadKey = tuple[str, str]

_PARAMETER_STYLES = {"asyncpg": "numeric_dollar", "psycopg": "format"}
_UNDEFINED_TABLE = "42P01"
_SELECT_TABLE_IDENTITY: ClauseElement = select(
    func.current_database(), literal_column("tableoid")
).select_from(Table(VERSION_TABLE, MetaData(), Column("version_num")))
_SELECT_SETTING = select(func.current_setting(bind_parameter("name", Text)))
_SET_LOCAL = select(func.set_config(bind_parameter("name", Text), bind_parameter("value", Text), true()))
_SELECT_ROW_VERSION = (
    select(literal_column("xmin::text", Text)).select_from(threads).where(match_thread(threads))
)
_LOCK_ROW_VERSION = _SELECT_ROW_VERSION.with_for_update(read=True)


@cache
def _get_statement_cache(driver: str, schema: str | None) -> StatementCache:
    dialect_class: Any = registry.load(f"postgresql.{driver}")
    return StatementCache(dialect_class(paramstyle=_PARAMETER_STYLES[driver]), schema)


class _SessionTransaction:
    """The `Transaction` of a SQLAlchemy connection."""

    def __init__(self, connection: AsyncConnection, schema: str | None) -> None:
        self._connection = connection
        self._statements = _get_statement_cache(connection.dialect.driver, schema)
        self._original_settings: dict[str, str] = {}

    async def run_statement(self, statement: ClauseElement, params: Params) -> Rows:
        compiled = self._statements[statement]
        if compiled.sql.startswith("SET LOCAL "):
            name = compiled.sql.split()[2]
            [(value,)] = await self.run_statement(_SELECT_SETTING, {"name": name})
            self._original_settings.setdefault(name, value)
        result = await self._connection.exec_driver_sql(compiled.sql, tuple(compiled.build_arguments(params)))
        return result.all() if result.returns_rows else ()

    fetch_rows = run_statement  # PostgreSQL stores only valid text.

    async def insert(self, table: Table, rows: Sequence[tuple[Any, ...]]) -> None:
        if rows:
            await self._connection.exec_driver_sql(self._statements[build_insert(table)].sql, list(rows))

    async def restore_settings(self) -> None:
        """Undo each SET LOCAL, which would otherwise apply to the application's later statements."""
        for name, value in self._original_settings.items():
            await self.run_statement(_SET_LOCAL, {"name": name, "value": value})


class _SnapshotEmulator:
    """A read-only `Transaction` that detects whether a thread was written while it was being read.

    At READ COMMITTED each statement has its own snapshot. Every write of a thread's messages updates its row.
    """

    def __init__(self, transaction: Transaction, keys_to_lock: set[_ThreadKey]) -> None:
        self._transaction = transaction
        self._keys_to_lock = keys_to_lock
        self._row_versions: dict[_ThreadKey, Rows] = {}
        self.insert = transaction.insert

    async def run_statement(self, statement: ClauseElement, params: Params) -> Rows:
        if "owner" in params and params.get("thread_id"):
            key = (params["owner"], params["thread_id"])
            if key not in self._row_versions:
                self._row_versions[key] = await self._read_row_version(key)
        return await self._transaction.run_statement(statement, params)

    fetch_rows = run_statement

    async def find_changed_threads(self) -> set[_ThreadKey]:
        return {key for key, rows in self._row_versions.items() if await self._read_row_version(key) != rows}

    async def _read_row_version(self, key: _ThreadKey) -> Rows:
        statement = _LOCK_ROW_VERSION if key in self._keys_to_lock else _SELECT_ROW_VERSION
        return await self._transaction.run_statement(statement, {"owner": key[0], "thread_id": key[1]})


async def _read_consistently[R](transaction: Transaction, operation: Operation[R]) -> R:
    """Run `operation`. If a thread changed meanwhile, run it again with that thread's row locked."""
    keys_to_lock: set[_ThreadKey] = set()
    while True:
        emulator = _SnapshotEmulator(transaction, keys_to_lock)
        try:
            result = await operation(emulator)
        except DBAPIError:
            raise
        except Exception:  # An inconsistent read can look like corrupt data.
            if not (changed_keys := await emulator.find_changed_threads()):
                raise
        else:
            if not (changed_keys := await emulator.find_changed_threads()):
                return result
        keys_to_lock |= changed_keys


class BoundPostgreSQL(BoundDatabase[PostgreSQL]):
    _drivers = tuple(f"postgresql+{driver}" for driver in _PARAMETER_STYLES)

    async def scrub(self) -> None:
        await self._parent.scrub()

    async def prepare_destruction(self, owner: str) -> None:
        # An older snapshot would miss the forks, drafts and summaries that were committed after it.
        [(isolation_level,)] = await self.run_statement(_SELECT_SETTING, {"name": "transaction_isolation"})
        if isolation_level in ("repeatable read", "serializable"):
            raise InvalidArgument(
                f"The session's isolation level is {isolation_level.upper()}, at which an erase, delete or "
                "prune could miss a copy. Use READ COMMITTED, or the unbound store."
            )
        await super().prepare_destruction(owner)

    async def _run_in_savepoint[R](
        self, connection: AsyncConnection, operation: Operation[R], access: Access
    ) -> R:
        self._parent.require_open()
        assert connection.sync_connection is not None
        dbapi_connection: Any = connection.sync_connection.connection.dbapi_connection
        if dbapi_connection.autocommit:
            raise build_autocommit_error()
        transaction = _SessionTransaction(connection, self._parent.schema)
        # Rolling back a snapshot's savepoint releases its row locks.
        needs_rollback = True
        await connection.exec_driver_sql(CREATE_SAVEPOINT)
        try:
            if access == "snapshot":
                return await _read_consistently(transaction, operation)
            result = await operation(transaction)
            await transaction.restore_settings()
            needs_rollback = False
            return result
        finally:
            if not connection.invalidated:
                if needs_rollback:
                    await connection.exec_driver_sql(ROLL_BACK_SAVEPOINT)
                await connection.exec_driver_sql(RELEASE_SAVEPOINT)

    async def _has_same_tables(self, connection: AsyncConnection) -> bool:
        [expected_identity] = await self._parent.run_statement(_SELECT_TABLE_IDENTITY, {})
        try:
            rows = await self._run_in_savepoint(
                connection,
                lambda transaction: transaction.run_statement(_SELECT_TABLE_IDENTITY, {}),
                "statement",
            )
        except DBAPIError as error:
            if getattr(error.orig, "sqlstate", None) == _UNDEFINED_TABLE:
                return False
            raise
        return list(map(tuple, rows)) == [tuple(expected_identity)]

    def _translate_error(self, error: Exception) -> ThreadstoreError:
        error.args = (str(error).partition("\n")[0],)  # psycopg's next lines may quote a row.
        return self._parent.translate_error(error)
