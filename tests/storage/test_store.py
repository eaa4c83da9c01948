import asyncio
import sqlite3
import subprocess
import sys
import time

import pytest
from sqlmodel import SQLModel

from tests.support.chats import load_transcript, make_user_message
from tests.support.postgres_server import find_free_port
from threadstore import InvalidArgument, SchemaMismatch, Store, Unavailable
from threadstore.database.sqlite_worker import SQLiteConnection


async def test_owners_are_isolated(store):
    stores = [store, store.scoped("ann"), store.scoped("bo")]
    for owner_store in stores:
        await owner_store.thread("t").append(make_user_message(owner_store.owner))
        await owner_store.metadata.set("n", "k", owner_store.owner)
    await stores[1].thread("t").delete()
    assert [await load_transcript(owner_store.thread("t")) for owner_store in stores] == [
        [make_user_message("")],
        [],
        [make_user_message("bo")],
    ]
    assert [await owner_store.metadata.get("n", "k") for owner_store in stores] == ["", "ann", "bo"]


async def test_scoped_rejects_another_owner_and_an_empty_owner(store):
    for attempt in (
        lambda: store.scoped("ann").scoped("bo"),
        lambda: store.scoped(""),
        lambda: store.scoped(None),
    ):
        with pytest.raises(InvalidArgument):
            attempt()


async def test_concurrent_first_opens_all_succeed(url):
    async def open_and_append():
        async with Store(url) as store:
            await store.thread("t").append(make_user_message("hi"))
            return await store.thread("t").revision()

    assert max(await asyncio.gather(*(open_and_append() for _ in range(5)))) == 5


async def test_newer_schema_raises_schema_mismatch(url, store, sql):
    sql("UPDATE threadstore_version SET version_num = '9999'")
    with pytest.raises(SchemaMismatch, match="Upgrade threadstore"):
        await Store(url).open()


async def test_closed_store_raises_unavailable(url):
    async with Store(url) as store:
        pass
    with pytest.raises(Unavailable, match="not open"):
        await store.thread("t").load()


async def test_sqlite_url_forms_open_the_same_file(tmp_path):
    path = tmp_path / "chat.db"
    for count, url in enumerate([path, str(path), f"sqlite:///{path}", f"sqlite+aiosqlite:///{path}"], 1):
        async with Store(url) as store:
            assert (await store.thread("t").append(make_user_message("hi"))).revision == count


async def test_in_memory_sqlite_stores_messages():
    async with Store("sqlite:///:memory:") as store:
        await store.thread("t").append(make_user_message("hi"))
        assert await load_transcript(store.thread("t")) == [make_user_message("hi")]


async def test_sqlite_writes_are_durable(sqlite_url):
    async def read_pragmas(connection):
        return [
            connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "synchronous")
        ]

    async with Store(sqlite_url) as store:
        assert await store._database.write(read_pragmas) == ["wal", 2]


async def test_postgresql_url_forms_open_the_same_database(postgres_url):
    url_suffix = postgres_url.removeprefix("postgresql")
    urls = [
        f"postgres{url_suffix}",
        f"postgresql+asyncpg{url_suffix}?ssl=prefer",
        f"postgresql{url_suffix}?sslmode=disable",
    ]
    for count, url in enumerate(urls, 1):
        async with Store(url) as store:
            assert (await store.thread("t").append(make_user_message("hi"))).revision == count
    with pytest.raises(Unavailable, match="SSL"):
        await Store(f"{postgres_url}?sslmode=require").open()


@pytest.mark.parametrize(
    "url",
    [
        "",
        None,
        "mysql://u:hunter2@h/d",
        "sqlite://chat.db",
        "postgres:/h/d",
        "postgres://u:hunter2/x@h/d",
        "://x",
    ],
)
def test_invalid_url_error_omits_the_password(url):
    with pytest.raises(InvalidArgument) as raised:
        Store(url)
    assert "hunter2" not in str(raised.value)


async def test_unreachable_database_error_omits_the_password(tmp_path):
    with pytest.raises(Unavailable, match=r"127\.0\.0\.1") as raised:
        await Store(f"postgresql://u:hunter2@127.0.0.1:{find_free_port()}/d").open()
    assert "hunter2" not in str(raised.value)
    with pytest.raises(Unavailable, match="directory"):
        await Store(tmp_path / "missing" / "chat.db").open()


def test_exit_without_closing_does_not_hang(sqlite_url):
    program = f"import asyncio, threadstore; s = threadstore.Store({sqlite_url!r}); asyncio.run(s.open())"
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


def test_tables_are_not_registered_in_global_sqlmodel_metadata():
    assert not [name for name in SQLModel.metadata.tables if name.startswith("threadstore")]


async def test_sqlite_connections_close_sequentially_and_remove_the_wal_file(tmp_path, monkeypatch):
    closing, concurrent_counts = set(), []

    def close_slowly(connection):
        closing.add(connection)
        time.sleep(0.02)
        concurrent_counts.append(len(closing))
        sqlite3.Connection.close(connection)
        closing.remove(connection)

    async with Store(tmp_path / "chat.db") as store:
        await store.thread("t").append(make_user_message("walrus"))
        await store.thread("t").load()
        monkeypatch.setattr(SQLiteConnection, "close", close_slowly)
    assert len(concurrent_counts) >= 2
    assert set(concurrent_counts) == {1}
    assert [file.name for file in tmp_path.iterdir()] == ["chat.db"]
