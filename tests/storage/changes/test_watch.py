"""`watch_changes` on a thread and on a store."""

import asyncio
from contextlib import AsyncExitStack, aclosing

import psycopg
import pytest

from tests.storage.erasure.helpers import find_tables_containing
from tests.support.chats import make_user_message
from tests.support.runs import TIMEOUT_SECONDS, create_handler
from tests.support.servers import wait_until
from threadstore import InvalidArgument, Store
from threadstore.storage.changes import feed

MESSAGE = make_user_message("hi")


@pytest.fixture(autouse=True)
def shorten_poll_interval(monkeypatch):
    monkeypatch.setattr(feed, "_POLL_INTERVAL_SECONDS", 0.01)


@pytest.fixture
async def remote_store(url):
    async with Store(url) as store:
        yield store


async def take_changes(watch, count=1):
    async with asyncio.timeout(TIMEOUT_SECONDS):
        changes = [await anext(watch) for _ in range(count)]
    return [(change.thread, change.kind, change.revision) for change in changes]


async def test_thread_watch_yields_the_current_state_and_each_kind(store, remote_store):
    thread, remote_thread = store.thread("t"), remote_store.thread("t")
    await thread.append(MESSAGE)
    async with aclosing(thread.watch_changes()) as watch:
        assert await take_changes(watch) == [("t", "write", 1)]
        await remote_store.thread("other").append(MESSAGE)
        await remote_store.scoped("bob").thread("t").update(title="not watched")
        await remote_thread.append(MESSAGE)
        assert await take_changes(watch) == [("t", "write", 2)]
        await remote_thread.update(title="Title")
        await remote_thread.append(MESSAGE)
        assert sorted(await take_changes(watch, 2))[1] == ("t", "write", 3)
        await remote_thread.delete()
        await remote_thread.append(MESSAGE)
        assert await take_changes(watch, 2) == [("t", "delete", 0), ("t", "write", 1)]
        await (await remote_thread.start_run(lambda run: asyncio.sleep(0))).wait()
        assert await take_changes(watch) == [("t", "run", 1)]


async def test_thread_watch_resumes_from_a_revision_and_a_cursor(store):
    thread = store.thread("t")
    await thread.append(MESSAGE)
    cursor = await store.get_change_cursor()
    await thread.update(title="Title")
    async with aclosing(thread.watch_changes(1, after=cursor)) as watch:
        assert await take_changes(watch) == [("t", "info", 1)]
    async with aclosing(thread.watch_changes(0)) as watch:
        assert await take_changes(watch) == [("t", "write", 1)]
    await thread.delete()
    async with aclosing(thread.watch_changes(1)) as watch:
        assert await take_changes(watch) == [("t", "delete", 0)]


async def test_thread_watch_notices_a_new_thread_whose_deletion_was_not_recorded(store, sql):
    thread = store.thread("t")

    async def recreate_thread():
        sql("DELETE FROM threadstore_changes")
        await thread.delete()
        await thread.append(MESSAGE)

    await thread.append(MESSAGE)
    async with aclosing(thread.watch_changes()) as watch:
        await anext(watch)
        await recreate_thread()
        change = await asyncio.wait_for(anext(watch), TIMEOUT_SECONDS)
    assert (change.kind, change.revision) == ("write", 1)
    await recreate_thread()
    async with aclosing(thread.watch_changes(change.revision)) as watch:
        assert await take_changes(watch) == [("t", "write", 1)]


async def test_store_watch_covers_one_owner_or_all(store, remote_store):
    cursor = await store.get_change_cursor()
    ann_store = remote_store.scoped("ann")
    await remote_store.scoped("bob").thread("b").append(MESSAGE)
    await ann_store.thread("a").append(MESSAGE)
    async with (
        aclosing(store.scoped("ann").watch_changes(after=cursor)) as ann_watch,
        aclosing(store.watch_changes(all_owners=True, after=cursor)) as global_watch,
    ):
        assert await take_changes(ann_watch) == [("a", "write", 1)]
        assert await take_changes(global_watch, 2) == [("b", "write", 1), ("a", "write", 1)]
        await remote_store.thread("default").append(MESSAGE)
        await ann_store.thread("a").fork("fork")
        assert await take_changes(ann_watch) == [("fork", "write", 1)]
        assert [(await anext(global_watch)).owner for _ in range(2)] == ["", "ann"]
        await ann_store.delete_all()
        assert await take_changes(ann_watch, 2) == [("a", "delete", 0), ("fork", "delete", 0)]
    with pytest.raises(InvalidArgument, match="confined to 'ann'"):
        await anext(ann_store.watch_changes(all_owners=True))


@pytest.mark.parametrize("max_pending_count", [2, 100])
async def test_slow_watcher_gets_the_latest_change_of_every_thread(store, monkeypatch, max_pending_count):
    monkeypatch.setattr(feed, "_MAX_PENDING_CHANGES", max_pending_count)
    await store.thread("first").append(MESSAGE)
    async with aclosing(store.watch_changes(after=0)) as watch:
        await anext(watch)
        for thread_id in "abcd" * 2:
            await store.thread(thread_id).append(MESSAGE)
            await asyncio.sleep(0.01)
        revisions = {}
        while revisions != dict.fromkeys("abcd", 2):
            revisions |= {thread_id: revision for thread_id, _, revision in await take_changes(watch)}


async def test_change_that_commits_out_of_order_is_not_missed(postgres_url):
    async with Store(postgres_url) as store, aclosing(store.watch_changes(after=0)) as watch:
        await store.thread("slow").append(MESSAGE)
        await anext(watch)
        async with await psycopg.AsyncConnection.connect(postgres_url) as connection:
            await connection.execute(
                "UPDATE threadstore_threads SET revision = 2, change_stamp = txid_current()"
            )
            await store.thread("fast").append(MESSAGE)
            while await take_changes(watch) != [("fast", "write", 1)]:
                pass
        assert await take_changes(watch) == [("slow", "write", 2)]


async def test_thread_watch_notices_a_deletion_that_began_before_any_watch(postgres_url):
    async with Store(postgres_url) as store, aclosing(store.thread("t").watch_changes()) as watch:
        await store.thread("t").append(MESSAGE)
        async with await psycopg.AsyncConnection.connect(postgres_url) as connection:
            await connection.execute("DELETE FROM threadstore_threads")
            assert await take_changes(watch) == [("t", "write", 1)]
        assert await take_changes(watch) == [("t", "delete", 0)]


async def test_idle_watchers_share_one_statement_per_poll(store, monkeypatch):
    threads = [store.thread(str(number)) for number in range(20)]
    async with AsyncExitStack() as exit_stack:
        for thread in threads:
            await anext(await exit_stack.enter_async_context(aclosing(thread.watch_changes(1))))
        statements, run_statement = [], store._database.run_statement
        monkeypatch.setattr(
            store._database,
            "run_statement",
            lambda statement, params: statements.append(statement) or run_statement(statement, params),
        )
        poll_counts, on_poll = [], store._get_runtime().changes
        monkeypatch.setattr(on_poll, "_on_poll", lambda _: poll_counts.append(len(statements)))
        await wait_until(lambda: len(poll_counts) > 3)
        assert poll_counts[3] - poll_counts[0] == 3


async def test_deleted_id_is_stored_only_for_watchers_and_expires(store, sql):
    thread = store.thread("xyzzy")
    await (await thread.start_run(create_handler(), MESSAGE)).wait()
    await thread.delete()
    assert find_tables_containing(sql) == []
    await thread.append(MESSAGE)
    await store.get_change_cursor()
    await thread.delete()
    assert find_tables_containing(sql) == ["threadstore_changes"]
    sql("UPDATE threadstore_changes SET expires_at = 1")
    await store.prune()
    assert sql("SELECT * FROM threadstore_changes") == []


async def test_close_ends_a_watch_and_leaves_no_task(url):
    tasks = asyncio.all_tasks()
    async with Store(url) as store:
        await store.thread("t").append(MESSAGE)
        assert asyncio.all_tasks() == tasks
        watch = store.thread("t").watch_changes()
        await anext(watch)
        next_change = asyncio.create_task(anext(watch, "ended"))
    assert await next_change == "ended"
    assert asyncio.all_tasks() == tasks
