"""Read the history databases of openai-agents and LangChain, on SQLite or PostgreSQL, in read-only mode."""

import sqlite3
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

lazy import asyncpg

from threadstore.database.url import Location
from threadstore.errors import InvalidArgument, InvalidMessage, Unavailable
from threadstore.messages.models import Message
from threadstore.messages.serialization import decode_json
from threadstore.transfer.staging import MessageCallback, StagedConversation

type _QueryRunner = Callable[[str], AsyncIterator[Any]]
"""Runs a SQL statement and yields its rows."""

_SELECT_COLUMNS = {
    "sqlite": "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c "
    "WHERE t.type = 'table' AND t.sql NOT LIKE 'CREATE VIRTUAL%'",
    "postgresql": "SELECT table_name, column_name FROM information_schema.columns "
    "WHERE table_schema = ANY(current_schemas(false))",
}
# AdvancedSQLiteSession stores every branch in one table. A plain session in the same file has no rows in
# message_structure.
_SELECT_BRANCHED_MESSAGES = """
SELECT m.session_id, coalesce(s.branch_id, 'main'), m.id, m.message_data, {created_at}
FROM {table} m LEFT JOIN message_structure s ON s.message_id = m.id AND s.session_id = m.session_id
WHERE s.message_id IS NOT NULL OR m.session_id NOT IN (SELECT session_id FROM message_structure)
ORDER BY 1, 2, s.sequence_number, 3"""
_SELECT_MESSAGES = """
SELECT CAST(m.session_id AS TEXT), 'main', m.id, CAST(m.{body} AS TEXT), {created_at}
FROM {table} m ORDER BY 1, 3"""


async def read_history_database(
    database: Location, on_message: MessageCallback
) -> AsyncGenerator[StagedConversation]:
    """Yield one conversation for each branch of each session, from every message table in `database`."""
    open_database = _open_sqlite if database.kind == "sqlite" else _open_postgresql
    async with open_database(database) as run_query:
        columns_by_table: dict[str, set[str]] = defaultdict(set)
        async for table, column in run_query(_SELECT_COLUMNS[database.kind]):
            columns_by_table[table].add(column)
        for table, statement in _build_message_queries(columns_by_table, database.name).items():
            conversation, current_branch = None, None
            async for session_id, branch_id, row_id, body, created_at in run_query(statement):
                location = f"{database.name}, row {row_id} of {table}"
                if conversation is None or (session_id, branch_id) != current_branch:
                    if conversation is not None:
                        yield conversation
                    current_branch = (session_id, branch_id)
                    conversation = StagedConversation(location, on_message)
                    conversation.set_id(session_id if branch_id == "main" else f"{session_id}/{branch_id}")
                try:
                    conversation.add_message(_parse_message(body, created_at, location), location)
                except InvalidMessage as error:
                    conversation.set_error(str(error))
            if conversation is not None:
                yield conversation


def _build_message_queries(columns_by_table: dict[str, set[str]], database_name: str) -> dict[str, str]:
    """Return a query for each message table. Table names are configurable, so tables match by columns."""
    queries = {}
    for table, columns in sorted(columns_by_table.items()):
        body = min(columns & {"message_data", "message"}, default=None)
        if body and {"id", "session_id"} <= columns <= {"id", "session_id", body, "created_at"}:
            has_branches = body == "message_data" and "message_structure" in columns_by_table
            queries[table] = (_SELECT_BRANCHED_MESSAGES if has_branches else _SELECT_MESSAGES).format(
                table='"' + table.replace('"', '""') + '"',
                body=body,
                created_at="m.created_at" if "created_at" in columns else "NULL",
            )
    if not queries:
        is_threadstore = "threadstore_threads" in columns_by_table
        hint = " It is a threadstore database: export it, and import that file." if is_threadstore else ""
        raise InvalidArgument(f"{database_name} has no table of openai-agents or LangChain messages.{hint}")
    return queries


def _parse_message(body: Any, created_at: Any, location: str) -> Message:
    try:
        data = decode_json(body)
    except ValueError, TypeError, RecursionError:
        data = None
    if not isinstance(data, dict):
        raise InvalidMessage(f"{location}: the message is not a JSON object.")
    # LangChain serializes a message as {"type", "data"}, with the id inside "data".
    id = data["data"].get("id") if isinstance(data.get("data"), dict) else None
    return Message(data, id if id and isinstance(id, str) else None, created_us=_parse_timestamp(created_at))


def _parse_timestamp(value: Any) -> int | None:
    """Return a datetime or ISO 8601 string as microseconds, or None if invalid. A naive time is in UTC."""
    try:
        parsed = value if isinstance(value, datetime) else datetime.fromisoformat(value)
    except TypeError, ValueError:
        return None
    return int((parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp() * 1e6)


@asynccontextmanager
async def _open_sqlite(database: Location) -> AsyncIterator[_QueryRunner]:
    async def run_query(statement: str) -> AsyncIterator[Any]:
        for row in connection.execute(statement):
            yield row

    try:
        uri = f"{Path(database.target).absolute().as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            yield run_query
    except (sqlite3.Error, UnicodeDecodeError) as error:  # Corrupt schema text raises UnicodeDecodeError.
        raise Unavailable(f"Cannot read the SQLite database {database.name!r}: {error}.") from error


@asynccontextmanager
async def _open_postgresql(database: Location) -> AsyncIterator[_QueryRunner]:
    try:
        connection = await asyncpg.connect(database.target, timeout=10, statement_cache_size=0)
        try:
            async with connection.transaction(isolation="repeatable_read", readonly=True):
                yield lambda statement: aiter(connection.cursor(statement, prefetch=200))
        finally:
            await connection.close()
    except (asyncpg.PostgresError, asyncpg.InterfaceError, OSError) as error:
        reason = str(error).partition("\n")[0] or "the connection timed out"
        raise Unavailable(f"Cannot read the PostgreSQL database {database.name}: {reason}.") from error
