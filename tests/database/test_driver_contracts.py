"""Contracts of the database layer: undocumented library behavior that it relies on, and its error names."""

import asyncio
import inspect
import sqlite3
import threading

import asyncpg
import pytest
from sqlalchemy import select
from sqlalchemy.dialects import sqlite

from threadstore import Unavailable
from threadstore.database.protocol import build_in_doubt_error
from threadstore.database.sqlite_worker import Job, SQLiteConnection, Worker, complete_jobs
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.database.tables import messages


async def start_worker():
    """Return a worker and its thread."""
    worker = Worker(":memory:", busy_timeout=0.02, close_lock=threading.Lock())
    await worker.start()
    return worker, await call_on_worker(worker, lambda _: threading.current_thread())


async def call_on_worker(worker, function):
    job = Job(function, deadline=0)

    def run_job(connection):
        job.result = function(connection)
        complete_jobs([job])

    worker.submit(run_job)
    await job.future
    return job.result


def test_a_worker_runs_queued_functions_on_a_daemon_thread_and_stops_without_an_event_loop():
    worker, worker_thread = asyncio.run(start_worker())
    connections = []
    worker.submit(connections.append)
    worker.stop()
    worker_thread.join(timeout=20)
    assert worker_thread.daemon
    assert not worker_thread.is_alive()
    [connection] = connections
    assert type(connection) is SQLiteConnection
    with pytest.raises(sqlite3.ProgrammingError, match="closed database"):
        _ = connection.in_transaction


def test_a_worker_survives_a_caller_whose_event_loop_has_closed():
    worker, _ = asyncio.run(start_worker())
    loop_closed = threading.Event()

    async def abandon_call():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(call_on_worker(worker, lambda _: loop_closed.wait(20)), 0.01)

    async def select_one():
        async with asyncio.timeout(20):
            rows = await call_on_worker(worker, lambda connection: connection.execute("SELECT 1").fetchall())
            await worker.shut_down()
        return rows

    asyncio.run(abandon_call())
    loop_closed.set()
    assert asyncio.run(select_one()) == [(1,)]


def test_a_worker_closes_its_connection_if_the_event_loop_closes_while_it_connects(monkeypatch):
    loop_closed, connections, connect = threading.Event(), [], sqlite3.connect

    def connect_late(*arguments, **options):
        loop_closed.wait(20)
        connections.append(connect(*arguments, **options, check_same_thread=False))
        return connections[0]

    async def abandon_start():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(worker.start(), 0.01)

    monkeypatch.setattr(sqlite3, "connect", connect_late)
    worker = Worker(":memory:", busy_timeout=0.02, close_lock=threading.Lock())
    asyncio.run(abandon_start())
    loop_closed.set()
    worker._thread.join(timeout=20)
    with pytest.raises(sqlite3.ProgrammingError, match="closed database"):
        _ = connections[0].in_transaction


def test_asyncpg_passes_the_transport_as_the_second_constructor_argument():
    assert list(inspect.signature(asyncpg.Connection).parameters)[:2] == ["protocol", "transport"]


def test_in_list_compiles_to_a_bare_condition_that_sqlite_can_use_an_index_for():
    statement = select(messages.c.id).where(
        match_thread(messages), InList(messages.c.id, bind_parameter("ids"))
    )
    sql = str(statement.compile(dialect=sqlite.dialect()))
    assert sql.endswith("AND threadstore_messages.id IN (SELECT value FROM json_each(?))")


def test_a_commit_in_doubt_is_reported_under_the_public_error_name():
    error = build_in_doubt_error(Unavailable("The connection was lost."))
    assert type(error) is Unavailable
    assert error.in_doubt
    assert str(error).startswith("The connection was lost. The write may have been stored")
