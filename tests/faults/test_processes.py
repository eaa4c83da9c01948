"""Multiple processes, multiple event loops, forks, and programs that exit without closing the store."""

import asyncio
import sqlite3
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.chats import load_transcript, make_user_message
from threadstore import Store

# Child processes are forked from one interpreter, so modules are imported only once.
PRELUDE = """
import asyncio, multiprocessing, os, sys
import alembic.command, asyncpg
from threadstore import Store, Unavailable

url = sys.argv[1]

def make_user_message(text):
    return {"role": "user", "content": text}

def run_in_processes(process_count, worker):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(process_count, timeout=60)
    children = [
        context.Process(target=lambda index=index: asyncio.run(worker(index, barrier)))
        for index in range(process_count)
    ]
    for child in children:
        child.start()
    for child in children:
        child.join()
    sys.exit(any(child.exitcode for child in children))
"""


def run_program(program, *arguments):
    """Run `PRELUDE` and `program` in a subprocess, assert a clean exit, and return its stdout."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


async def test_eight_processes_open_new_database_concurrently(url):
    urls = [f"{url}{number}" if "sqlite" in url else f"{url}?schema=s{number}" for number in range(10)]
    program = """
        async def run_worker(process_index, barrier):
            for url in sys.argv[1:]:
                barrier.wait()
                async with Store(url) as store:
                    await store.thread("t").append(make_user_message(str(process_index)))

        run_in_processes(8, run_worker)
    """
    run_program(program, *urls)
    for database_url in urls:
        async with Store(database_url, upgrade=False) as store:
            transcript = await load_transcript(store.thread("t"))
            assert sorted(message["content"] for message in transcript) == [*"01234567"]


async def test_concurrent_appends_from_four_processes_are_atomic_and_ordered(url):
    program = """
        async def run_worker(process_index, barrier):
            async def append_turns(name):
                for turn in range(10):
                    messages = [make_user_message(f"{name} {turn} {part}") for part in "ab"]
                    await store.thread("t").append(*messages)

            async with Store(url) as store:
                barrier.wait()
                await asyncio.gather(*(append_turns(f"{process_index}.{index}") for index in range(8)))

        run_in_processes(4, run_worker)
    """
    run_program(program, url)
    async with Store(url) as store:
        records = [message["content"].split() for message in await load_transcript(store.thread("t"))]
        assert await store.thread("t").revision() == 320
    assert [[name, turn, "b"] for name, turn, _ in records[::2]] == records[1::2]
    for writer in (f"{process}.{task}" for process in range(4) for task in range(8)):
        assert [int(turn) for name, turn, _ in records[::2] if name == writer] == list(range(10))


async def test_exit_without_close_prints_nothing_and_persists_writes(url):
    program = """
        async def main():
            global store
            store = await Store(url).open()
            await store.thread("t").append(make_user_message("kept"))
            await asyncio.gather(*(store.thread("t").load() for _ in range(4)))

        asyncio.run(main())
    """
    run_program(program, url)
    async with Store(url) as store:
        assert await load_transcript(store.thread("t")) == [make_user_message("kept")]


def test_store_works_across_sequential_and_concurrent_event_loops(url):
    store = asyncio.run(Store(url).open())
    thread = store.thread("t")
    asyncio.run(thread.append(make_user_message("hi")))
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(lambda _: asyncio.run(thread.append(make_user_message("hi"))), range(9)))
    assert asyncio.run(load_transcript(thread)) == [make_user_message("hi")] * 10
    asyncio.run(store.close())


def test_event_loop_closed_during_write_does_not_affect_next_loop(tmp_path):
    store = asyncio.run(Store(tmp_path / "chat.db").open())
    thread = store.thread("t")
    with closing(sqlite3.connect(tmp_path / "chat.db")) as other_connection:
        other_connection.execute("BEGIN IMMEDIATE")
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(thread.append(make_user_message("abandoned")), 0.05))
    asyncio.run(asyncio.wait_for(thread.append(make_user_message("hi")), 20))
    assert asyncio.run(load_transcript(thread)) == [make_user_message("hi")]
    asyncio.run(store.close())


async def test_forked_child_writes_or_raises_unavailable_and_parent_continues(url):
    program = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        async def run_child(store):
            for child_store in (store, Store(url)):
                try:
                    async with child_store:
                        await child_store.thread("t").append(make_user_message("child"))
                except Unavailable as error:
                    print(error, flush=True)
            await store.close()

        async def main():
            async with Store(url) as store:
                await store.thread("t").append(make_user_message("before"))
                context = multiprocessing.get_context("fork")
                process = context.Process(target=lambda: asyncio.run(run_child(store)))
                process.start()
                process.join()
                await store.thread("t").append(make_user_message("after"))

        asyncio.run(main())
    """
    error_count = run_program(program, url).count("was open when this process was forked")
    assert error_count == (2 if url.startswith("sqlite") else 0)
    async with Store(url) as store:
        expected = [
            make_user_message("before"),
            *[make_user_message("child")] * (2 - error_count),
            make_user_message("after"),
        ]
        assert await load_transcript(store.thread("t")) == expected


def test_multiple_event_loops_open_one_store_concurrently(url):
    program = """
        from concurrent.futures import ThreadPoolExecutor

        async def open_and_append():
            async with asyncio.timeout(20), store:
                await store.thread("t").append(make_user_message("hi"))

        async def append_twice():
            await asyncio.gather(open_and_append(), open_and_append())

        store = Store(url)
        with ThreadPoolExecutor(3) as executor:
            list(executor.map(lambda _: asyncio.run(append_twice()), range(3)))
        asyncio.run(append_twice())
        asyncio.run(store.open())
        print(asyncio.run(store.thread("t").revision()))
    """
    assert run_program(program, url) == "8\n"


def test_forked_child_exit_does_not_close_parent_connections(postgres_url):
    program = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        def get_backend_pid():
            statement = "SELECT pg_backend_pid()"
            return store._database.read(lambda transaction: transaction.fetch_value(statement))

        loop = asyncio.new_event_loop()
        store = loop.run_until_complete(Store(url, timeout=5).open())
        parent_backend_pid = loop.run_until_complete(get_backend_pid())
        if not os.fork():
            try:
                loop.run_until_complete(get_backend_pid())
            except Unavailable as error:
                print(error)
            print(asyncio.run(get_backend_pid()) != parent_backend_pid)
            loop.run_until_complete(store.close())
            sys.exit()
        os.wait()
        print(loop.run_until_complete(get_backend_pid()) == parent_backend_pid)
        loop.run_until_complete(store.close())
    """
    error_line, *result_lines = run_program(program, postgres_url).splitlines()
    assert "forked" in error_line
    assert result_lines == ["True", "True"]


def test_manually_closed_event_loops_do_not_leak_connections(postgres_url):
    program = """
        import gc, time, psycopg
        gc.disable()
        store = asyncio.run(Store(url).open())
        for _ in range(6):
            loop = asyncio.new_event_loop()
            loop.run_until_complete(store.thread("t").append(make_user_message("hi")))
            loop.close()
        query = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND client_port > 0"
        with psycopg.connect(url, autocommit=True) as connection:
            for _ in range(500):
                if (session_count := connection.execute(query).rowcount) <= 2:
                    break
                time.sleep(0.01)
        print(session_count)
    """
    assert run_program(program, postgres_url) == "2\n"
