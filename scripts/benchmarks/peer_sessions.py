"""The openai-agents session stores, which are the peers, at the same durability as threadstore."""

import sqlite3
from contextlib import asynccontextmanager, closing

from agents import SQLiteSession
from agents.extensions.memory import SQLAlchemySession
from sqlalchemy.ext.asyncio import create_async_engine

from scripts.benchmarks.harness import get_sqlite_path


@asynccontextmanager
async def open_peer_store(url):
    """Yield an async function from an id to a `SQLiteSession`, or to a `SQLAlchemySession` on PostgreSQL."""
    if url.startswith("sqlite"):
        path, peer_sessions = get_sqlite_path(url), []
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA journal_mode=WAL")
            [synchronous] = connection.execute("PRAGMA synchronous").fetchone()
            assert synchronous == 2, f"synchronous is {synchronous}, so the peer would not sync each commit."

        async def create_sqlite_session(session_id):
            peer_sessions.append(SQLiteSession(session_id, path))
            return peer_sessions[-1]

        yield create_sqlite_session
        for peer_session in peer_sessions:
            peer_session.close()
    else:
        engine_url = url.replace("postgresql", "postgresql+asyncpg")
        engine = create_async_engine(engine_url, pool_size=10, max_overflow=0)

        async def create_postgresql_session(session_id):
            peer_session = SQLAlchemySession(session_id, engine=engine, create_tables=True)
            await peer_session.get_items(1)
            return peer_session

        yield create_postgresql_session
        await engine.dispose()
