"""Cancellation and timeouts: writes are atomic, and no lock, connection or worker thread leaks."""

import asyncio
import gc
import itertools
import sqlite3
import threading
from contextlib import closing, contextmanager

import psycopg
import pytest

from tests.support.chats import load_transcript, make_user_message
from threadstore import Compactor, Message, Store, Unavailable, schema

COUNT_SESSIONS_SQL = """
    SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'
"""


class CancellationInjector:
    """Awaits `coroutine`, and cancels the current task at suspension number `await_index` (zero-based)."""

    def __init__(self, coroutine, await_index):
        self.coroutine, self.await_index = coroutine, await_index

    def __await__(self):
        resume, argument = self.coroutine.send, None
        for index in itertools.count():
            try:
                awaited = resume(argument)
            except StopIteration as stop:
                return stop.value
            if index == self.await_index:
                asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
            try:
                resume, argument = self.coroutine.send, (yield awaited)
            except BaseException as error:
                resume, argument = self.coroutine.throw, error


async def run_with_cancellation(coroutine, await_index):
    """Return True if `coroutine` was canceled at `await_index`, and False if it completed first."""
    task = asyncio.ensure_future(CancellationInjector(coroutine, await_index))
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return task.cancelled()


async def wait_until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


@contextmanager
def hold_write_lock(url):
    """Hold the database lock that writes require, on a separate connection to `url`."""
    if url.startswith("sqlite"):
        connection, statement = sqlite3.connect(url.removeprefix("sqlite:///")), "BEGIN IMMEDIATE"
    else:
        connection, statement = psycopg.connect(url), "SELECT 1 FROM threadstore_threads FOR UPDATE"
    with closing(connection):
        connection.execute(statement)
        yield


INITIAL_MESSAGES = [make_user_message("one"), make_user_message("two")]
OPERATIONS = {
    "append": (
        lambda thread: thread.append(make_user_message("3"), make_user_message("4")),
        [*INITIAL_MESSAGES, make_user_message("3"), make_user_message("4")],
    ),
    "save": (
        lambda thread: thread.save([make_user_message("two"), make_user_message("new")]),
        [make_user_message("two"), make_user_message("new")],
    ),
    "erase": (lambda thread: thread.erase("a"), [make_user_message("two")]),
    "load": (lambda thread: thread.load(), INITIAL_MESSAGES),
}


@pytest.mark.parametrize("name", OPERATIONS)
async def test_operation_canceled_at_any_await_is_atomic(url, name):
    operation, expected = OPERATIONS[name]
    # With pool_size=1, a leaked connection or lock blocks the next call.
    async with Store(url, pool_size=1, timeout=20) as store:
        for await_index in itertools.count():
            thread = store.thread(str(await_index))
            await thread.append(Message(INITIAL_MESSAGES[0], "a"), INITIAL_MESSAGES[1])
            was_canceled = await run_with_cancellation(operation(thread), await_index)
            await thread.append(make_user_message("next"))
            transcript = (await load_transcript(thread))[:-1]
            assert transcript == expected or (was_canceled and transcript == INITIAL_MESSAGES)
            if not was_canceled:
                break
    assert await_index >= 1


async def test_open_or_close_canceled_at_any_await_leaks_no_resources(url, sql, caplog):
    async def open_and_load():
        async with Store(url) as store:
            await store.thread("t").load()

    initial_threads = set(threading.enumerate())
    await schema.upgrade(url)
    for await_index in itertools.count():
        if not await run_with_cancellation(open_and_load(), await_index):
            break
    assert await_index >= 3
    await wait_until(
        lambda: not [thread for thread in set(threading.enumerate()) - initial_threads if thread.daemon]
    )
    if url.startswith("postgres"):
        await wait_until(lambda: sql(COUNT_SESSIONS_SQL) == [(0,)])
    gc.collect()
    assert "never retrieved" not in caplog.text


async def test_canceled_migration_leaves_empty_or_complete_schema(url):
    for await_index in (2**exponent for exponent in itertools.count()):
        was_canceled = await run_with_cancellation(schema.upgrade(url), await_index)
        assert await schema.current(url) is None or await schema.check(url) == []
        if not was_canceled:
            break
    assert await schema.check(url) == []


async def test_write_canceled_during_lock_wait_is_never_committed(url, sql):
    async with Store(url, timeout=600) as store, asyncio.timeout(20):
        thread = store.thread("t")
        await thread.append(make_user_message("before"))
        with hold_write_lock(url):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(thread.append(make_user_message("abandoned")), 0.2)
            assert await load_transcript(thread) == [make_user_message("before")]
            await store.close()
    assert sql("SELECT count(*) FROM threadstore_messages") == [(1,)]


async def test_view_is_not_blocked_by_write_waiting_for_lock(url, thread):
    compactor = Compactor(1000)
    await thread.append(make_user_message("before"))
    await compactor.context(thread)
    with hold_write_lock(url):
        write = asyncio.create_task(thread.append(make_user_message("later")))
        await asyncio.sleep(0.05)
        assert (await compactor.context(thread)).messages == [make_user_message("before")]
    await write
    assert (await compactor.context(thread)).messages == [
        make_user_message("before"),
        make_user_message("later"),
    ]


async def test_timeout_applies_to_all_queued_writes_concurrently(url, thread):
    await thread.append(make_user_message("before"))
    async with Store(url, timeout=0.5, pool_size=2) as store:
        writes = []
        with hold_write_lock(url):
            # Sequential timeouts would take 30 seconds in total.
            async with asyncio.timeout(10):
                for number in range(120):
                    handle = store.thread(thread.id)
                    write = handle.append(make_user_message("late")) if number % 2 else handle.save([])
                    writes.append(asyncio.create_task(write))
                    await asyncio.sleep(0.001)
                errors = await asyncio.gather(*writes, return_exceptions=True)
        assert {type(error) for error in errors} == {Unavailable}
        await store.thread(thread.id).append(make_user_message("after"))
    assert await load_transcript(thread) == [make_user_message("before"), make_user_message("after")]


async def test_appends_blocked_on_one_thread_do_not_exhaust_pool(postgres_url):
    async with Store(postgres_url, pool_size=2, timeout=600) as store:
        await store.thread("busy").append(make_user_message("first"))
        with hold_write_lock(postgres_url):
            blocked_appends = asyncio.gather(
                *(store.thread("busy").append(make_user_message(str(n))) for n in range(5))
            )
            await asyncio.wait_for(store.thread("other").append(make_user_message("hi")), 20)
        assert [written.revision for written in await blocked_appends] == [2, 3, 4, 5, 6]


async def test_canceling_one_writer_does_not_affect_concurrent_writers(thread):
    writes = [asyncio.create_task(thread.append(make_user_message(str(number)))) for number in range(12)]
    await asyncio.sleep(0)
    for write in writes[::2]:
        write.cancel()
    await asyncio.wait(writes)
    stored_ids = [message.id for message in await thread.load()]
    assert [stored_ids.count(write.result().ids[0]) for write in writes[1::2]] == [1] * 6


async def test_concurrent_tasks_share_one_store_open(url):
    store = Store(url)

    async def open_and_append():
        async with store:
            return (await store.thread("t").append(make_user_message("hi"))).revision

    assert sorted(await asyncio.gather(open_and_append(), open_and_append(), open_and_append())) == [1, 2, 3]
