"""Writes that interleave with the steps of another write."""

import asyncio
import json

import psycopg
import pytest

from tests.support.chats import load_transcript, make_user_message
from threadstore import Store
from threadstore.concurrency import BATCH_SIZE
from threadstore.storage import save
from threadstore.storage.metadata import MetadataUpdate
from threadstore.transfer import import_threads, merging

STEP_KEY = ("app", "step")


def make_large_batch():
    return [make_user_message(str(number)) for number in range(BATCH_SIZE + 1)]


@pytest.fixture
async def postgres_store(postgres_url):
    async with Store(postgres_url) as store:
        yield store


async def wait_until_blocked(connection):
    async with asyncio.timeout(20):
        while not connection.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount:
            await asyncio.sleep(0.01)


def inject_write_after_lock(monkeypatch, module, write):
    lock_header = module.lock_header

    async def lock_then_write(*arguments, **options):
        header = await lock_header(*arguments, **options)
        await write()
        return header

    monkeypatch.setattr(module, "lock_header", lock_then_write)


async def test_conditional_delete_keeps_a_concurrently_created_thread(postgres_store, monkeypatch):
    thread, apply = postgres_store.thread("t"), MetadataUpdate.apply

    async def apply_then_append(metadata_update, transaction, key):
        await apply(metadata_update, transaction, key)
        if metadata_update.expected:
            await thread.append(make_user_message("a"), metadata={STEP_KEY: 1})

    monkeypatch.setattr(MetadataUpdate, "apply", apply_then_append)
    assert not await thread.delete(expected_metadata={STEP_KEY: None})
    assert await load_transcript(thread) == [make_user_message("a")]


async def test_empty_save_keeps_a_concurrently_created_thread(postgres_store, monkeypatch):
    thread = postgres_store.thread("t")
    inject_write_after_lock(monkeypatch, save, lambda: thread.append(make_user_message("a")))
    assert (await thread.save([], expected_revision=0)).deleted == 0
    assert await load_transcript(thread) == [make_user_message("a")]
    assert (await postgres_store.verify()).ok


async def test_blocked_delete_does_not_block_a_search_of_another_thread(postgres_url, postgres_store):
    deleted_thread, other = postgres_store.thread("doomed"), postgres_store.thread("other")
    await deleted_thread.append(make_user_message("lamp"))
    await deleted_thread.search("lamp")
    await other.append(make_user_message("lamp"))
    with psycopg.connect(postgres_url) as blocking_connection:
        blocking_connection.execute("SELECT FROM threadstore_messages WHERE thread_id = 'doomed' FOR UPDATE")
        delete_task = asyncio.create_task(deleted_thread.delete())
        await wait_until_blocked(blocking_connection)
        async with Store(postgres_url, timeout=5) as searcher:
            assert await searcher.thread("other").search("lamp")
    assert await delete_task
    assert (await postgres_store.verify()).ok


async def test_appends_commit_in_call_order_regardless_of_batch_size(thread):
    batches = [
        make_large_batch() * 2,
        [make_user_message("second")],
        make_large_batch(),
        [make_user_message("last")],
    ]
    await asyncio.gather(*(thread.append(*batch) for batch in batches))
    assert await load_transcript(thread) == [message for batch in batches for message in batch]


async def test_large_save_on_sqlite_does_not_undo_a_later_write(sqlite_url):
    async with Store(sqlite_url) as store:
        thread, history = store.thread("t"), make_large_batch()
        await asyncio.gather(thread.save(history), thread.append(make_user_message("next")))
        assert await load_transcript(thread) == [*history, make_user_message("next")]
        await asyncio.gather(thread.save(history), thread.delete())
        assert await thread.info() is None


async def test_mutating_the_end_of_a_large_batch_during_its_write_has_no_effect(thread):
    history = make_large_batch()
    write = asyncio.create_task(thread.save(history))
    await asyncio.sleep(0)
    history[-1]["content"] += " and more"
    await write
    assert await load_transcript(thread) == make_large_batch()


def write_conversations_file(tmp_path, ids, *messages):
    path = tmp_path / "chats.jsonl"
    path.write_text("".join(json.dumps({"id": id, "messages": messages}) + "\n" for id in ids))
    return path


async def test_import_holds_no_thread_lock_while_waiting_for_another(postgres_url, postgres_store, tmp_path):
    """An erase or a delete locks a thread and then its forks, whatever their order in the file."""
    await postgres_store.thread("b").append(make_user_message("one"))
    await postgres_store.thread("b").fork("a")
    path = write_conversations_file(tmp_path, "abc", make_user_message("one"), make_user_message("two"))
    with psycopg.connect(postgres_url) as other:
        other.execute("SELECT FROM threadstore_threads WHERE thread_id = 'b' FOR UPDATE")
        import_task = asyncio.create_task(import_threads(postgres_store, path))
        await wait_until_blocked(other)
        other.execute("SELECT FROM threadstore_threads WHERE thread_id = 'a' FOR UPDATE NOWAIT")
    result = await import_task
    assert (result.threads, result.extended, result.messages) == (1, 2, 4)


async def test_import_retries_when_its_threads_are_created_concurrently(
    postgres_store, tmp_path, monkeypatch
):
    create, attempts = merging._create_thread, []

    async def append_then_create(inserts, key, item):
        if inserts not in attempts:
            attempts.append(inserts)
            await postgres_store.thread(key["thread_id"]).append(make_user_message("one"))
        return await create(inserts, key, item)

    monkeypatch.setattr(merging, "_create_thread", append_then_create)
    result = await import_threads(
        postgres_store,
        write_conversations_file(tmp_path, "abcdefgh", make_user_message("one"), make_user_message("two")),
    )
    assert (result.extended, (await postgres_store.stats()).messages) == (8, 16)
