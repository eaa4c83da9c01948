import json
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from agents import SQLiteSession
from agents.extensions.memory import AdvancedSQLiteSession, SQLAlchemySession
from langchain_core.messages import HumanMessage, message_to_dict, messages_from_dict

from tests.support.chats import load_transcript, make_assistant_message, make_turns, make_user_message
from threadstore import InvalidArgument, InvalidMessage, Store
from threadstore.transfer import import_threads


@pytest.fixture
async def target_store():
    async with Store("sqlite:///:memory:") as store:
        yield store


@pytest.fixture
def langchain_file(tmp_path):
    with closing(sqlite3.connect(tmp_path / "langchain.db")) as connection:
        connection.executescript(Path(__file__).with_name("langchain_history.sql").read_text())
    return tmp_path / "langchain.db"


async def test_openai_agents_session_is_imported_incrementally(store, tmp_path):
    path = tmp_path / "agents #1?.db"
    items = [
        make_user_message("a"),
        {**make_assistant_message("b"), "id": "__fake_id__"},
        {**make_assistant_message("c"), "id": "__fake_id__"},
    ]
    with closing(SQLiteSession("one", path, messages_table="my_items")) as session:
        await session.add_items(items)
        assert (await import_threads(store, path)).threads == 1
        await session.add_items([make_user_message("d")])
        assert (await import_threads(store, path)).messages == 1
        assert await load_transcript(store.thread("one")) == await session.get_items()


async def test_each_session_branch_becomes_a_thread(target_store, tmp_path):
    path = tmp_path / "agents.db"
    with closing(AdvancedSQLiteSession(session_id="s", db_path=path, create_tables=True)) as session:
        await session.add_items(make_turns(2))
        await session.create_branch_from_turn(2, "retry")
        await session.add_items([make_user_message("instead")])
    with closing(SQLiteSession("plain", path)) as session:
        await session.add_items(make_turns(1))
    assert (await import_threads(target_store, path)).threads == 3
    assert await load_transcript(target_store.thread("s")) == make_turns(2)
    assert await load_transcript(target_store.thread("s/retry")) == [
        *make_turns(1),
        make_user_message("instead"),
    ]


async def test_both_frameworks_are_read_from_postgresql(target_store, postgres_url):
    url = postgres_url.replace("postgresql:", "postgresql+asyncpg:")
    session = SQLAlchemySession.from_url("agent", url=url, create_tables=True)
    await session.add_items(make_turns(2))
    await session.engine.dispose()
    id, message = "5901b664-7016-4c94-b1f3-565bb09d1ab9", message_to_dict(HumanMessage("Hello"))
    with psycopg.connect(postgres_url) as connection:
        # The columns that langchain-postgres creates.
        columns = "id SERIAL, session_id UUID, message JSONB, created_at TIMESTAMPTZ DEFAULT now()"
        connection.execute(f'CREATE TABLE "History" ({columns})')
        connection.execute('INSERT INTO "History" VALUES (1, %s, %s)', (id, json.dumps(message)))
    await import_threads(target_store, url)
    assert await load_transcript(target_store.thread("agent")) == make_turns(2)
    assert await load_transcript(target_store.thread(id)) == [message]


async def test_langchain_history_is_imported_without_modifying_the_file(store, langchain_file):
    original_bytes = langchain_file.read_bytes()
    assert (await import_threads(store, langchain_file)).threads == 2
    messages = messages_from_dict(await load_transcript(store.thread("alice")))
    assert [message.type for message in messages] == ["human", "ai", "tool"]
    assert (await store.thread("alice").get("run-1")).data["data"]["tool_calls"][0]["name"] == "track"
    assert langchain_file.read_bytes() == original_bytes


async def test_error_identifies_the_corrupt_row(target_store, langchain_file):
    with closing(sqlite3.connect(langchain_file, isolation_level=None)) as connection:
        connection.execute("UPDATE message_store SET message = '{' WHERE id = 3")
    with pytest.raises(InvalidMessage, match="row 3 of message_store"):
        await import_threads(target_store, langchain_file)
    assert await target_store.thread("alice").info() is None


async def test_threadstore_database_is_rejected_with_an_export_hint(target_store, store, url):
    with pytest.raises(InvalidArgument, match="export it"):
        await import_threads(target_store, url)
