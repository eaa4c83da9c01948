"""The driver baseline of a call: its SQL statements, replayed by the bare driver on a database copy."""

import sqlite3
import statistics
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing
from unittest.mock import patch

import asyncpg

from scripts.benchmarks.harness import get_sqlite_path
from threadstore import Store
from threadstore.database import postgresql_connection, sqlite_worker

# Each method has the name and the arguments of the bare driver's method that replays it.
_RECORDED_METHODS = {
    sqlite_worker.SQLiteConnection: ("execute", "executemany", "commit", "rollback"),
    postgresql_connection.PostgreSQLConnection: (
        "execute",
        "executemany",
        "fetch",
        "fetchval",
        "copy_records_to_table",
    ),
}


@asynccontextmanager
async def open_recorded_store(session, url):
    """Yield a store, and a function that replays its new statements and returns the milliseconds taken."""
    replica_url = session.copy_database(url)
    statements, open_transactions, replica_connections = [], {}, {}

    def wrap_method(method_name, method):
        def record_statement(connection, *arguments, **options):
            # Transactions are logged whole, in the order that they end. If they were interleaved, the
            # sequential replay would block on another transaction's lock.
            keyword = arguments[0][:9].split()[0] if arguments else method_name.upper()
            if keyword == "BEGIN":
                open_transactions[connection] = []
            statement = (connection, method_name, arguments, options)
            open_transactions.get(connection, statements).append(statement)
            # A rollback to the savepoint `job` does not end the transaction.
            if keyword in ("COMMIT", "ROLLBACK") and "TO job" not in str(arguments):
                statements.extend(open_transactions.pop(connection, ()))
            return method(connection, *arguments, **options)

        return record_statement

    async def connect_to_replica():
        if replica_url.startswith("sqlite"):
            connection = sqlite3.connect(get_sqlite_path(replica_url), isolation_level=None)
            return stack.enter_context(closing(connection))
        connection = await asyncpg.connect(replica_url, statement_cache_size=250)
        stack.push_async_callback(connection.close)
        return connection

    async def replay_statements():
        started = time.perf_counter()
        for connection, method_name, arguments, options in statements:
            if connection not in replica_connections:
                replica_connections[connection] = await connect_to_replica()
            options.pop("timeout", None)
            result = getattr(replica_connections[connection], method_name)(*arguments, **options)
            if isinstance(result, sqlite3.Cursor):
                result.fetchall()
            elif result is not None:
                await result
        seconds = time.perf_counter() - started
        statements.clear()
        return seconds * 1000

    async with AsyncExitStack() as stack:
        for connection_class, method_names in _RECORDED_METHODS.items():
            for name in method_names:
                wrapper = wrap_method(name, getattr(connection_class, name))
                stack.enter_context(patch.object(connection_class, name, wrapper))
        async with Store(url) as store:
            await replay_statements()
            yield store, replay_statements


async def measure_driver_baseline(session, backend, prepare_operation, round_count):
    """Return the median baseline milliseconds of the function that `prepare_operation(store)` returns."""
    url = await create_migrated_database(session, backend)
    async with open_recorded_store(session, url) as (store, replay_statements):
        operation = await prepare_operation(store)
        await operation()
        await replay_statements()
        durations_ms = []
        for _ in range(round_count):
            await operation()
            durations_ms.append(await replay_statements())
    return statistics.median(durations_ms)


async def create_migrated_database(session, backend):
    """Return the URL of a new database that has the schema and no rows."""
    async with Store(url := session.create_database(backend)):
        return url
