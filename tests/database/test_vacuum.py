"""The pending rewrite of a SQLite file: `close`, `store.vacuum`, `db vacuum` and the idle server."""

import asyncio
import logging
import os
import time

import pytest
from typer.testing import CliRunner

from tests.support.chats import load_transcript, make_user_message
from threadstore import InvalidArgument, Message, Store
from threadstore.cli import app
from threadstore.database import sqlite_vacuum
from threadstore.server import create_app, maintenance

pytestmark = pytest.mark.usefixtures("migrated_database")
sqlite_only = pytest.mark.parametrize("url", ["sqlite"], indirect=True)
SELECT_PENDING = "SELECT count(*) FROM threadstore_pending_vacuum"


async def append_and_erase(store):
    await store.thread("t").append(
        Message(make_user_message("secret " * 9000), "s"), make_user_message("kept")
    )
    await store.thread("t").erase("s")


@sqlite_only
@pytest.mark.parametrize("is_large", [False, True])
async def test_close_rewrites_only_a_small_file(url, sql, tmp_path, is_large):
    sql("CREATE TABLE photos AS SELECT zeroblob(?) AS data", (32 if is_large else 1) * 2**20)
    async with Store(url) as store:
        await append_and_erase(store)
    assert b"secret secret" not in (tmp_path / "chat.db").read_bytes()
    assert (sql("PRAGMA freelist_count") != [(0,)], sql(SELECT_PENDING)) == (is_large, [(is_large,)])
    async with Store(url) as store:
        assert await store.vacuum(only_if_pending=True) == is_large
        assert (sql("PRAGMA freelist_count"), sql(SELECT_PENDING)) == ([(0,)], [(0,)])
        assert await load_transcript(store.thread("t")) == [make_user_message("kept")]


@sqlite_only
async def test_an_erase_that_follows_the_rewrite_stays_pending(store, sql, monkeypatch):
    await append_and_erase(store)
    extend_busy_timeout = sqlite_vacuum._extend_busy_timeout

    def replace_request(connection):
        monkeypatch.undo()
        sql("UPDATE threadstore_pending_vacuum SET request_id = 1")
        return extend_busy_timeout(connection)

    monkeypatch.setattr(sqlite_vacuum, "_extend_busy_timeout", replace_request)
    assert [await store.vacuum(only_if_pending=True) for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
async def test_vacuum_runs_on_postgresql_and_is_never_pending(url, sql):
    async with Store(url, schema="chat") as store:
        await append_and_erase(store)
        assert (await store.vacuum(only_if_pending=True), await store.vacuum()) == (False, True)
    assert sql("SELECT reltuples FROM pg_class WHERE oid = 'chat.threadstore_messages'::regclass") == [(1,)]


async def test_vacuum_rejects_a_scoped_store_and_an_invalid_idle_time():
    store = Store(":memory:")
    with pytest.raises(InvalidArgument, match="unscoped"):
        await store.scoped("ann").vacuum()
    with pytest.raises(InvalidArgument, match=r"min_idle_seconds.*-1"):
        await store.vacuum(min_idle_seconds=-1)


@sqlite_only
async def test_the_command_runs_a_pending_vacuum_once(url, store):
    await append_and_erase(store)
    for expected_output in ("Vacuumed the database.\n", "No vacuum is pending.\n"):
        result = await asyncio.to_thread(
            CliRunner().invoke, app, ["db", "vacuum", "--if-pending", "--db", url]
        )
        assert (result.exit_code, result.output) == (0, expected_output)


@sqlite_only
async def test_the_server_rewrites_the_file_only_once_it_is_idle(store, sql, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(maintenance, "_POLL_SECONDS", 0.01)
    caplog.set_level(logging.INFO, "threadstore")
    await append_and_erase(store)
    server_app = create_app(store, tokens={"token-for-this-test": "ann"})
    async with server_app.router.lifespan_context(server_app), asyncio.timeout(20):
        await asyncio.sleep(0.1)
        assert sql(SELECT_PENDING) == [(1,)]
        os.utime(tmp_path / "chat.db-wal", (time.time() - 60,) * 2)
        while "Rewrote" not in caplog.text:
            await asyncio.sleep(0.01)
    assert sql(SELECT_PENDING) == [(0,)]
