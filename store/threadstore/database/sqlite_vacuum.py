"""Remove deleted text from a SQLite file: truncate its write-ahead log, and rewrite it with VACUUM.

`secure_delete` overwrites deleted rows at once, but misses the fragments that remain in a page's free space
when rows move between pages. Only a rewrite removes those, so a deletion records that one is pending.
"""

import logging
import os
import secrets
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import column, delete, insert, table

from threadstore.database.protocol import PENDING_VACUUM_TABLE, Transaction
from threadstore.database.sqlite_worker import get_error_code
from threadstore.database.statements import bind_parameter

MAX_VACUUM_ON_CLOSE_BYTES = 32 * 2**20
# Removing deleted text from the file does not justify blocking a caller or other writers for longer.
_LOCK_TIMEOUT_MILLISECONDS = 1000

_requests = table(PENDING_VACUUM_TABLE, column("request_id"))
_DELETE_REQUESTS = delete(_requests)
_INSERT_REQUEST = insert(_requests).values(request_id=bind_parameter("request_id"))


async def request_vacuum(transaction: Transaction) -> None:
    """Record a pending rewrite under a new id, so that a rewrite that has already run does not clear it."""
    await transaction.run_statement(_DELETE_REQUESTS, {})
    await transaction.run_statement(_INSERT_REQUEST, {"request_id": secrets.randbits(63)})


def truncate_wal(connection: sqlite3.Connection) -> None:
    # The checkpoint blocks writers while it waits for readers. If it times out, the last connection to close
    # truncates the log instead.
    with _extend_busy_timeout(connection):
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def vacuum_file(connection: sqlite3.Connection, *, only_if_pending: bool) -> bool:
    """Rewrite the file, and return True. Return False if `only_if_pending` and no rewrite is pending."""
    requests = connection.execute(f"SELECT request_id FROM {PENDING_VACUUM_TABLE}").fetchall()
    if only_if_pending and not requests:
        return False
    with _extend_busy_timeout(connection):
        connection.execute("VACUUM")
        connection.executemany(f"DELETE FROM {PENDING_VACUUM_TABLE} WHERE request_id = ?", requests)
    truncate_wal(connection)
    return True


def vacuum_before_close(connection: sqlite3.Connection, database_name: str) -> None:
    """Run a pending rewrite if the file is small enough not to delay a shutdown."""
    try:
        [(page_count,)] = connection.execute("PRAGMA page_count").fetchall()
        [(page_size,)] = connection.execute("PRAGMA page_size").fetchall()
        if page_count * page_size <= MAX_VACUUM_ON_CLOSE_BYTES:
            vacuum_file(connection, only_if_pending=True)
    except sqlite3.Error as error:
        if get_error_code(error) != sqlite3.SQLITE_READONLY:
            logging.getLogger("threadstore").warning(
                "Fragments of deleted text may remain in %r, because rewriting the file failed: %s. "
                "No write was lost. Run VACUUM with `threadstore db vacuum`.",
                database_name,
                error,
            )


def has_recent_write(path: str, seconds: float) -> bool:
    """Return True if any process has committed to the file at `path` in the last `seconds`."""
    with suppress(FileNotFoundError):  # An in-memory database has no write-ahead log.
        return 0 <= time.time() - os.path.getmtime(f"{os.path.realpath(path)}-wal") < seconds
    return False


@contextmanager
def _extend_busy_timeout(connection: sqlite3.Connection) -> Iterator[None]:
    [(previous_milliseconds,)] = connection.execute("PRAGMA busy_timeout").fetchall()
    connection.execute(f"PRAGMA busy_timeout={_LOCK_TIMEOUT_MILLISECONDS}")
    try:
        yield
    finally:
        connection.execute(f"PRAGMA busy_timeout={previous_milliseconds}")
