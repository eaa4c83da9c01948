"""One SQLite connection on its own thread, which runs a whole function for each request.

This is the only module that uses private names of aiosqlite. pyproject.toml bounds its version, and
tests/database/test_driver_contracts.py checks the behavior that `Worker` relies on.
"""

import asyncio
import sqlite3
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cache
from typing import Any

import aiosqlite
from sqlalchemy import ClauseElement, Table, insert
from sqlalchemy.dialects import sqlite

from threadstore.database.protocol import FOREIGN_KEY_ADVICE, Operation, Rows
from threadstore.database.statements import Params, StatementCache
from threadstore.errors import Conflict, CorruptData, ThreadstoreError, Unavailable
from threadstore.messages.serialization import encode_json

_INVALID_UTF8_MESSAGE = "Could not decode to UTF-8"
"""The start of sqlite3's error for invalid text. The rest quotes the text, and does not identify the row."""
_ERROR_DESCRIPTIONS = {
    sqlite3.SQLITE_BUSY: "another connection held its lock for longer than the timeout",
    sqlite3.SQLITE_FULL: "the disk is full. Free some space and try again",
    sqlite3.SQLITE_READONLY: "it is read-only. Check the permissions of the file and its directory",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened. Check that its directory exists and is writable",
    sqlite3.SQLITE_IOERR: "the disk reported an I/O error. Check its free space and quota",
}

_STATEMENTS = StatementCache(sqlite.dialect())


@cache
def _compile_insert(table: Table) -> str:
    return str(insert(table).compile(dialect=_STATEMENTS.dialect))


def is_invalid_utf8_error(error: BaseException | None) -> bool:
    return str(error).startswith(_INVALID_UTF8_MESSAGE)


def get_error_code(error: BaseException) -> int:
    """Return the primary SQLite result code of `error`, or 0 if it has none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def translate_error(error: sqlite3.Error, database_name: str) -> ThreadstoreError:
    error_code = get_error_code(error)
    if error_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return CorruptData(f"{database_name!r} is corrupt, or is not a SQLite database: {error}.")
    if is_invalid_utf8_error(error):
        # The full message quotes the text, and a traceback prints the cause too.
        error.args = (_INVALID_UTF8_MESSAGE,)
        return CorruptData(f"{database_name!r} contains text that is not UTF-8. Run `threadstore verify`.")
    # ON DELETE RESTRICT reports a trigger's extended code, so only the message identifies every violation.
    if error_code == sqlite3.SQLITE_CONSTRAINT and str(error).startswith("FOREIGN KEY"):
        return Conflict(f"{error}. {FOREIGN_KEY_ADVICE}")
    reason = _ERROR_DESCRIPTIONS.get(error_code, error)
    return Unavailable(f"Cannot use the SQLite database {database_name!r}: {reason}.")


def _decode_if_valid(encoded_text: bytes) -> str | bytes:
    try:
        return encoded_text.decode()
    except UnicodeDecodeError:
        return encoded_text


class SQLiteConnection(sqlite3.Connection):
    """A worker's connection. Unlike the built-in class, it can be instrumented to count statements."""


class SQLiteTransaction:
    """The `Transaction` of a sqlite3 connection, with coroutines that never suspend."""

    __slots__ = ("connection", "execute")

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        self.execute = connection.execute

    def execute_statement(self, statement: ClauseElement, params: Params) -> Rows:
        compiled = _STATEMENTS[statement]
        arguments = compiled.build_arguments(params)
        if list in map(type, arguments):
            arguments = [encode_json(value) if type(value) is list else value for value in arguments]
        return self.execute(compiled.sql, arguments).fetchall()

    async def run_statement(self, statement: ClauseElement, params: Params) -> Rows:
        return self.execute_statement(statement, params)

    async def fetch_rows(self, statement: ClauseElement, params: Params) -> Rows:
        try:
            return self.execute_statement(statement, params)
        except sqlite3.OperationalError as error:
            if not is_invalid_utf8_error(error):
                raise
        # A text factory written in Python is slow, so it is used only after a failure.
        self.connection.text_factory = _decode_if_valid
        try:
            return self.execute_statement(statement, params)
        finally:
            self.connection.text_factory = str

    async def insert(self, table: Table, rows: Sequence[tuple[Any, ...]]) -> None:
        self.connection.executemany(_compile_insert(table), rows)

    def run_operation[R](self, operation: Operation[R]) -> R:
        """Run `operation` to completion on the calling thread, without an event loop."""
        with closing(operation(self)) as coroutine:
            try:
                coroutine.send(None)
            except StopIteration as completion:
                result: R = completion.value
                return result
        raise RuntimeError("An operation suspended on SQLite. It may await only its transaction.")


async def call_on_connection_thread[R](
    connection: aiosqlite.Connection, function: Callable[[sqlite3.Connection], R]
) -> R:
    """Call `function` on the thread of an application's connection, in order with its other calls."""
    result: R = await connection._execute(function, connection._conn)  # type: ignore[no-untyped-call]
    return result


class Job[R]:
    """A function to call on a worker's thread, with its outcome and the future that its caller awaits."""

    __slots__ = ("deadline", "error", "function", "future", "result")
    result: R

    def __init__(self, function: Callable[[sqlite3.Connection], R], deadline: float) -> None:
        self.function = function
        self.deadline = deadline
        """The monotonic time at which to stop waiting for another connection's lock."""
        self.error: BaseException | None = None
        self.future: asyncio.Future[None] = asyncio.get_running_loop().create_future()


def complete_jobs(jobs: Sequence[Job[Any]]) -> None:
    """Resolve the futures of `jobs` from a worker's thread, with one callback per event loop."""
    for loop in {job.future.get_loop() for job in jobs}:
        futures = [job.future for job in jobs if job.future.get_loop() is loop]
        with suppress(RuntimeError):  # The loop has closed, so no caller is waiting.
            loop.call_soon_threadsafe(_resolve_futures, futures)


def _resolve_futures(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


def _close_connection(connection: sqlite3.Connection, close_lock: threading.Lock) -> None:
    # The last connection to close checkpoints the write-ahead log. If two close concurrently, neither does.
    with close_lock:
        connection.close()


class Worker(aiosqlite.Connection):
    """A `Connection` and its thread. `start` starts the thread and connects.

    It writes to aiosqlite's queue directly. With aiosqlite's public methods, the thread dies if a caller's
    event loop closes before the result is ready, and a store may outlive many event loops.
    """

    def __init__(self, path: str, busy_timeout: float, close_lock: threading.Lock) -> None:
        options: dict[str, Any] = {"timeout": busy_timeout, "isolation_level": None, "cached_statements": 256}
        # The thread's own reference, by which it closes a connection that no caller has received.
        open_connections: list[sqlite3.Connection] = []
        self._open_connections = open_connections
        self._close_lock = close_lock
        self.pending_job_count = 0

        def create_connection() -> sqlite3.Connection:
            open_connections.append(sqlite3.connect(path, factory=SQLiteConnection, **options))
            return open_connections[0]

        super().__init__(create_connection, iter_chunk_size=64)
        self._thread.daemon = True  # Otherwise an unclosed store hangs the interpreter at exit.

    async def start(self) -> None:
        """Start the thread and connect. The connection is closed again if the caller stops waiting."""
        job = Job(lambda _: None, deadline=0)

        def connect() -> None:
            try:
                self._connector()
            except BaseException as error:
                job.error = error
            complete_jobs([job])

        self._thread.start()
        self._tx.put_nowait((None, connect))
        try:
            await job.future
            if job.error is not None:
                raise job.error
        except BaseException:
            self.stop()
            raise
        self._connection = self._open_connections[0]

    def submit(self, function: Callable[[Any], object]) -> None:
        """Queue `function(connection)`, without waiting for it."""
        connection = self._conn
        self._tx.put_nowait((None, lambda: function(connection)))

    def stop(self) -> None:
        """Close after the submitted functions have run. This is safe to call without an event loop."""
        open_connections, close_lock = self._open_connections, self._close_lock

        def close_if_open() -> None:
            if open_connections:
                _close_connection(open_connections.pop(), close_lock)

        self._connection = None
        if self._running:
            self._running = False
            self._tx.put_nowait((None, close_if_open))
            self._tx.put_nowait((None, lambda: aiosqlite.core._STOP_RUNNING_SENTINEL))

    def shut_down(self) -> asyncio.Future[None]:
        """Stop the worker, and return a future that resolves when the connection is closed."""
        job = Job(lambda _: _close_connection(self._open_connections.pop(), self._close_lock), deadline=0)

        def run_job(connection: sqlite3.Connection) -> None:
            try:
                job.function(connection)
            finally:
                complete_jobs([job])

        self.submit(run_job)
        self.stop()
        return job.future
