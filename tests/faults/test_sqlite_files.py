"""SQLite files that are full, read-only, locked by another connection, or not databases."""

import asyncio
import os
import resource
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tests.support.chats import load_transcript, make_user_message
from threadstore import CorruptData, Message, Store, Unavailable, schema


async def set_pragma(store, setting):
    async def execute_pragma(connection):
        connection.execute(f"PRAGMA {setting}").fetchall()

    await store._database.write(execute_pragma)


async def test_full_disk_fails_only_uncommitted_writes(sqlite_url):
    async with Store(sqlite_url) as store:
        thread = store.thread("t")
        await thread.append(make_user_message("before"))
        # SQLite reports this limit with the same error as ENOSPC.
        await set_pragma(store, "max_page_count=100")
        messages = [
            make_user_message("small"),
            make_user_message("x" * 10**6),
            make_user_message("small too"),
        ]
        results = await asyncio.gather(*map(thread.append, messages), return_exceptions=True)
        assert isinstance(results[1], Unavailable)
        assert "disk is full" in str(results[1])
        committed = [
            message
            for message, result in zip(messages, results, strict=True)
            if not isinstance(result, Exception)
        ]
        await set_pragma(store, "max_page_count=100000")
        await thread.append(messages[1])
        assert await load_transcript(thread) == [make_user_message("before"), *committed, messages[1]]


async def test_write_over_file_size_limit_leaves_earlier_data_intact(sqlite_url):
    async with Store(sqlite_url) as store:
        await store.thread("t").append(make_user_message("before"))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
        try:
            with pytest.raises(Unavailable, match="space"):
                await store.thread("t").append(make_user_message("x" * 2**21))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        await store.thread("t").append(make_user_message("after"))
    async with Store(sqlite_url) as store:
        assert await load_transcript(store.thread("t")) == [
            make_user_message("before"),
            make_user_message("after"),
        ]


@contextmanager
def drop_root_privileges():
    """Switch to an unprivileged effective user id if running as root, which ignores file modes."""
    original_uid = os.geteuid()
    os.seteuid(original_uid or 65534)
    try:
        yield
    finally:
        os.seteuid(original_uid)


@pytest.mark.parametrize("journal_mode", ["WAL", "DELETE"])
async def test_read_only_file_allows_reads_and_rejects_writes(journal_mode):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "chat.db")
        async with Store(path) as store:
            await store.thread("t").append(make_user_message("before"))
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(f"PRAGMA journal_mode={journal_mode}")
        path.chmod(0o444)
        path.parent.chmod(0o777)
        original_bytes = path.read_bytes()
        with drop_root_privileges():
            async with Store(path) as store:
                with pytest.raises(Unavailable, match="read-only"):
                    await store.thread("t").append(make_user_message("more"))
                assert await load_transcript(store.thread("t")) == [make_user_message("before")]
        assert path.read_bytes() == original_bytes


@pytest.mark.parametrize("open_database", [lambda path: Store(path).open(), schema.upgrade, schema.current])
async def test_non_database_file_is_rejected_and_unmodified(tmp_path, open_database):
    path = tmp_path / "notes.txt"
    path.write_text("Dear diary,\n" * 100)
    with pytest.raises(CorruptData, match=r"notes\.txt.*not a SQLite database"):
        await open_database(path)
    assert path.read_text() == "Dear diary,\n" * 100
    assert list(tmp_path.iterdir()) == [path]


async def test_directory_path_is_rejected(tmp_path):
    with pytest.raises(Unavailable, match="cannot be opened"):
        await Store(tmp_path).open()


@pytest.mark.parametrize("locking_sql", ["BEGIN IMMEDIATE", "BEGIN; SELECT * FROM threadstore_threads"])
async def test_close_after_erase_succeeds_while_file_is_locked(tmp_path, locking_sql, caplog):
    path = tmp_path / "chat.db"
    store = await Store(path, timeout=600).open()
    await store.thread("t").append(Message(make_user_message("secret"), "a"), make_user_message("kept"))
    await store.thread("t").erase("a")
    with closing(sqlite3.connect(path, isolation_level=None)) as other_connection:
        for statement in locking_sql.split(";"):
            other_connection.execute(statement).fetchall()
        await asyncio.wait_for(store.close(), 20)
    assert ("Run VACUUM" in caplog.text) == ("IMMEDIATE" in locking_sql)
    async with store:
        assert await load_transcript(store.thread("t")) == [make_user_message("kept")]


async def test_in_memory_databases_are_isolated():
    async with Store(":memory:") as first_store, Store(":memory:") as second_store:
        await first_store.thread("t").append(make_user_message("hi"))
        assert (await second_store.thread("t").save(await first_store.thread("t").load())).inserted == 1
        assert repr(first_store) != repr(second_store)
