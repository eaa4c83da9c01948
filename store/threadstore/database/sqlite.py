"""The SQLite driver: one writer thread with group commit, and a few reader threads.

A whole transaction runs in one call to a worker thread, and all queued writes share one commit.
"""

import asyncio
import os
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

import sqlalchemy
from sqlalchemy import ClauseElement, StaticPool, create_engine
from sqlalchemy.exc import DBAPIError
lazy from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession

from threadstore.database import migrations, sqlite_vacuum
from threadstore.database.protocol import Database, Operation, Rows, Settings
from threadstore.database.sqlite_worker import (
    Job,
    SQLiteTransaction,
    Worker,
    complete_jobs,
    get_error_code,
    is_invalid_utf8_error,
    translate_error,
)
from threadstore.database.statements import SHORT_READS, Params
from threadstore.database.tables import VERSION_TABLE
from threadstore.database.url import MEMORY_PATH, DatabaseKind, Location
from threadstore.errors import CorruptData, NotFound, Unavailable
lazy from threadstore.database.sqlite_bound import BoundSQLite

# SQLite's busy handler cannot be cancelled, and backs off until busier processes starve this one.
# So the busy timeout is short, and the driver retries.
_BUSY_TIMEOUT_SECONDS = 0.02
_MAX_READERS = 4

_open_databases: WeakSet[SQLite] = WeakSet()
_inherited_databases: list[SQLite] = []
"""The databases that were open at a fork. The child keeps references, because even closing one is unsafe."""


def _invalidate_after_fork() -> None:
    for database in _open_databases:
        database._inherited_writer, database._writer = database._writer, None
    _inherited_databases.extend(_open_databases)
    _open_databases.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_invalidate_after_fork)


class SQLite:
    """Implements `Database` with sqlite3."""

    kind: DatabaseKind = "sqlite"
    max_concurrency = 1
    autocommit_writer = None
    is_bound = False

    def __init__(self, location: Location, settings: Settings) -> None:
        self.name = location.name
        self._path = location.target
        self._settings = settings
        # An in-memory database is private to its connection, so the writer serves reads too.
        self._max_readers = 0 if self._path == MEMORY_PATH else min(settings.pool_size, _MAX_READERS)
        self._writer: Worker | None = None
        self._inherited_writer: Worker | None = None
        self._readers: list[Worker] = []
        self._close_lock = threading.Lock()
        self._is_adding_reader = False
        self._queued_writes: deque[Job[Any]] = deque()
        self._is_commit_scheduled = False

    async def open(self) -> None:
        writer = await self._start_worker(create=self._settings.create)
        try:
            await self._run_on_worker(writer, self._initialize_writer)
        except BaseException:
            await writer.shut_down()
            raise
        self._writer = writer
        _open_databases.add(self)

    async def close(self) -> None:
        if self._writer is None:
            return
        workers = [*self._readers, self._writer]
        self._writer.submit(partial(sqlite_vacuum.vacuum_before_close, database_name=self.name))
        self._writer, self._readers = None, []
        _open_databases.discard(self)
        # Every worker is stopped before the first await, so that a cancellation leaves none open.
        await asyncio.gather(*[worker.shut_down() for worker in workers])

    async def migrate[R](self, function: Callable[[sqlalchemy.Connection], R], *, locked: bool = True) -> R:
        worker = await self._start_worker(create=self._settings.create)
        try:
            return await self._run_on_worker(
                worker,
                partial(_run_migration, function=function, locked=locked, timeout=self._settings.timeout),
            )
        finally:
            await worker.shut_down()

    async def run_statement(self, statement: ClauseElement, params: Params) -> Rows:
        def execute_statement(connection: sqlite3.Connection) -> Rows:
            return SQLiteTransaction(connection).execute_statement(statement, params)

        # After a write, only the writer's connection still has the pages in its cache.
        if statement in SHORT_READS and not (writer := self._require_writer()).pending_job_count:
            return await self._run_on_worker(writer, execute_statement)
        return await self._run_on_reader(execute_statement)

    async def fetch_rows(self, statement: ClauseElement, params: Params) -> Rows:
        try:
            return await self.run_statement(statement, params)
        except CorruptData as error:
            if not is_invalid_utf8_error(error.__cause__):
                raise
        return await self.read(lambda transaction: transaction.fetch_rows(statement, params))

    async def read[R](self, operation: Operation[R]) -> R:
        def run_on_snapshot(connection: sqlite3.Connection) -> R:
            connection.execute("BEGIN")
            try:
                return SQLiteTransaction(connection).run_operation(operation)
            finally:
                connection.rollback()

        return await self._run_on_reader(run_on_snapshot)

    async def write[R](self, operation: Operation[R], *, repeatable: bool = False) -> R:
        writer = self._require_writer()
        deadline = time.monotonic() + self._settings.timeout
        job = Job(lambda connection: SQLiteTransaction(connection).run_operation(operation), deadline)
        self._queued_writes.append(job)
        if not self._is_commit_scheduled:
            self._is_commit_scheduled = True
            writer.submit(self._commit_queued_writes)
        return await self._wait_for_job(writer, job)

    def bind_session(self, session: AsyncSession | AsyncConnection) -> Database:
        return BoundSQLite(self, session)

    async def prepare_destruction(self, owner: str) -> None:
        pass

    async def scrub(self) -> None:
        await self.write(sqlite_vacuum.request_vacuum)
        await self.truncate_wal()

    async def truncate_wal(self) -> None:
        await self._run_on_worker(self._require_writer(), sqlite_vacuum.truncate_wal)

    async def vacuum(self, *, only_if_pending: bool, min_idle_seconds: float) -> bool:
        writer = self._require_writer()
        if sqlite_vacuum.has_recent_write(self._path, min_idle_seconds):
            return False
        return await self._run_on_worker(
            writer, partial(sqlite_vacuum.vacuum_file, only_if_pending=only_if_pending)
        )

    # These two methods run on the writer's thread.

    def _initialize_writer(self, connection: sqlite3.Connection) -> None:
        needs_upgrade = migrations.needs_upgrade(self.name, _read_schema_revision(connection), self._settings)
        try:
            connection.execute("PRAGMA journal_mode=WAL").fetchall()
        except sqlite3.Error as error:
            if get_error_code(error) != sqlite3.SQLITE_READONLY:  # A read-only file can still serve reads.
                raise
        connection.execute("PRAGMA synchronous=FULL")
        # Always on, because any write may free a page that holds a message that is erased later.
        connection.execute("PRAGMA secure_delete=ON")
        if needs_upgrade:
            upgrade = partial(migrations.upgrade, database_name=self.name)
            _run_migration(connection, upgrade, locked=True, timeout=self._settings.timeout)
        # For the application's foreign keys to a thread. It follows the migration, which may rebuild a table.
        connection.execute("PRAGMA foreign_keys=ON")

    def _commit_queued_writes(self, connection: sqlite3.Connection) -> None:
        """Acquire the write lock, and commit every write that was queued by then."""
        jobs: list[Job[Any]] = []
        while True:
            # Cleared before the queue is drained, so that a write that misses this commit schedules the next.
            self._is_commit_scheduled = False
            jobs += [self._queued_writes.popleft() for _ in range(len(self._queued_writes))]
            jobs = [job for job in jobs if not job.future.cancelled()]
            if not jobs:
                return
            try:
                connection.execute("BEGIN IMMEDIATE")
                break
            except sqlite3.Error as error:
                now = time.monotonic()
                for job in jobs:
                    if get_error_code(error) != sqlite3.SQLITE_BUSY or now >= job.deadline:
                        job.error = error
                complete_jobs([job for job in jobs if job.error])
                jobs = [job for job in jobs if not job.error]
        try:
            _commit_jobs(connection, jobs)
        finally:
            complete_jobs(jobs)

    async def _run_on_reader[R](self, function: Callable[[sqlite3.Connection], R]) -> R:
        """Call `function` on the least busy reader, adding a reader if all are busy."""
        writer, readers = self._require_writer(), self._readers
        reader = min(readers, key=lambda worker: worker.pending_job_count, default=writer)
        if (not readers or reader.pending_job_count) and len(readers) < self._max_readers:
            # With no reader yet, wait for one: the writer may be blocked on another connection's lock.
            if not (readers and self._is_adding_reader):
                reader = await self._add_reader(readers)
            self._require_writer()
        return await self._run_on_worker(reader, function)

    async def _add_reader(self, readers: list[Worker]) -> Worker:
        """Add a reader to `readers`, which is no longer `self._readers` if the database closes meanwhile."""
        while self._is_adding_reader:
            await asyncio.sleep(0.001)
            if readers and readers is self._readers:
                return readers[0]
        self._is_adding_reader = True
        try:
            reader = await self._start_worker(create=False)
        finally:
            self._is_adding_reader = False
        if readers is not self._readers or self._writer is None:
            await reader.shut_down()
            raise self._build_closed_error()
        readers.append(reader)
        return reader

    async def _run_on_worker[R](self, worker: Worker, function: Callable[[sqlite3.Connection], R]) -> R:
        """Call `function` on the thread of `worker`, and again after each SQLITE_BUSY until the timeout."""
        job = Job(function, time.monotonic() + self._settings.timeout)

        def run_job(connection: sqlite3.Connection) -> None:
            while not job.future.cancelled():
                try:
                    job.result = function(connection)
                except BaseException as error:
                    if get_error_code(error) == sqlite3.SQLITE_BUSY and time.monotonic() < job.deadline:
                        time.sleep(0.002)  # Switching to WAL fails immediately, ignoring the busy timeout.
                        continue
                    job.error = error
                return complete_jobs([job])

        worker.submit(run_job)
        return await self._wait_for_job(worker, job)

    async def _wait_for_job[R](self, worker: Worker, job: Job[R]) -> R:
        worker.pending_job_count += 1
        try:
            await job.future
        finally:
            worker.pending_job_count -= 1
        if isinstance(job.error, sqlite3.Error):
            raise translate_error(job.error, self.name) from job.error
        if job.error is not None:
            raise job.error
        return job.result

    async def _start_worker(self, *, create: bool) -> Worker:
        if self._is_inherited():
            raise self._build_closed_error()
        if not create and not os.path.exists(self._path):
            raise NotFound(f"There is no database at {self.name!r}.")
        worker = Worker(self._path, _BUSY_TIMEOUT_SECONDS, self._close_lock)
        try:
            await worker.start()
        except sqlite3.Error as error:
            raise translate_error(error, self.name) from error
        return worker

    def require_open(self) -> None:
        self._require_writer()

    def _require_writer(self) -> Worker:
        if self._writer is None:
            raise self._build_closed_error()
        return self._writer

    def _is_inherited(self) -> bool:
        """Return True if this database's file was open in the parent when this process was forked."""
        return self in _inherited_databases or any(
            self._path != MEMORY_PATH and os.path.realpath(database._path) == os.path.realpath(self._path)
            for database in _inherited_databases
        )

    def _build_closed_error(self) -> Unavailable:
        if self._is_inherited():
            return Unavailable(
                f"The SQLite database {self.name!r} was open when this process was forked. SQLite's locks "
                "are not inherited, so using it here could lose writes. Open the store after forking, "
                "or start processes with the 'spawn' method."
            )
        return Unavailable(f"The store on {self.name!r} is not open. Use it inside `async with Store(url)`.")


def _commit_jobs(connection: sqlite3.Connection, jobs: list[Job[Any]]) -> None:
    """Run `jobs` in the open transaction and commit it. A job that fails is rolled back to its savepoint."""
    use_savepoints = len(jobs) > 1
    try:
        for job in jobs:
            if job.future.cancelled():
                continue
            if use_savepoints:
                connection.execute("SAVEPOINT job")
            try:
                job.result = job.function(connection)
            except Exception as error:
                # A full disk aborts the whole transaction, which fails the other jobs too.
                if not (use_savepoints and connection.in_transaction):
                    raise
                job.error = error
                connection.execute("ROLLBACK TO job")
            if use_savepoints:
                connection.execute("RELEASE job")
        connection.commit()
    except BaseException as error:
        for job in jobs:
            job.error = job.error or error
        connection.rollback()


def _read_schema_revision(connection: sqlite3.Connection) -> str | None:
    if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [VERSION_TABLE]).fetchall():
        return None
    [(revision,)] = connection.execute(f"SELECT max(version_num) FROM {VERSION_TABLE}").fetchall()
    return None if revision is None else str(revision)


def _run_migration[R](
    connection: sqlite3.Connection,
    function: Callable[[sqlalchemy.Connection], R],
    locked: bool,
    timeout: float,
) -> R:
    engine = create_engine("sqlite://", creator=lambda: connection, poolclass=StaticPool)
    try:
        with engine.begin() as sqlalchemy_connection:
            sqlalchemy_connection.exec_driver_sql("BEGIN IMMEDIATE" if locked else "BEGIN")
            with migrations.hold_migration_lock(timeout):
                return function(sqlalchemy_connection)
    except DBAPIError as error:
        raise error.orig or error from None
