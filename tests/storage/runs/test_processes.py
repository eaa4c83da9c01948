"""Runs in a process that is killed, behind PgBouncer, and across a restart of the database."""

import asyncio
import signal
import sys

import pytest

from tests.support.chats import make_user_message
from tests.support.postgres_server import PostgresServer, find_pgbouncer, run_pgbouncer
from tests.support.runs import PausedHandler, collect_events, create_handler, load_texts
from tests.support.servers import wait_until
from threadstore import Store

WORKER = """
import asyncio, sys
from threadstore import Store

async def stream_forever(run):
    run.set_partial_reply(lambda: {"role": "assistant", "content": "partial"})
    await run.emit_event("chunk")
    await asyncio.Event().wait()

async def main():
    async with Store(sys.argv[1], lease_timeout=0.5, grace_period=0) as store:
        run = await store.thread("t").start_run(stream_forever, {"role": "user", "content": "q"}, run_id="r")
        await run.wait()

asyncio.run(main())
"""


async def test_killed_process_leaves_its_partial_reply_and_no_lock(url, store, sql):
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", WORKER, url)
    try:
        await wait_until(lambda: sql("SELECT 1 FROM threadstore_runs WHERE partial_reply IS NOT NULL"))
    finally:
        process.kill()
        await process.wait()
    thread = store.thread("t")
    next_run = await thread.start_run(create_handler(), make_user_message("q2"), on_conflict="enqueue")
    assert await next_run.wait() == "completed"
    killed_run = await thread.get_run("r")
    assert (killed_run.status, await collect_events(killed_run)) == ("abandoned", [(0, "chunk")])
    assert await load_texts(thread) == ["q", "partial", "q2", "answer"]


async def test_sigterm_cancels_the_runs_of_a_process_without_a_signal_handler(url, store, sql):
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", WORKER, url)
    try:
        await wait_until(lambda: sql("SELECT 1 FROM threadstore_runs WHERE partial_reply IS NOT NULL"))
    finally:
        process.terminate()
    assert await process.wait() == -signal.SIGTERM
    assert sql("SELECT status FROM threadstore_runs") == [("cancelled",)]
    assert await load_texts(store.thread("t")) == ["q", "partial"]


@pytest.mark.parametrize("signal_handler", [signal.SIG_DFL, lambda *_: None])
async def test_runs_leave_the_signal_handler_as_it_was(signal_handler):
    previous_handler = signal.signal(signal.SIGTERM, signal_handler)
    try:
        async with Store(":memory:", grace_period=0) as store:
            await PausedHandler().start(store.thread("t"))
            assert (signal.getsignal(signal.SIGTERM) is signal_handler) == callable(signal_handler)
        assert signal.getsignal(signal.SIGTERM) is signal_handler
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@pytest.mark.skipif(find_pgbouncer() is None, reason="PgBouncer is not installed.")
async def test_runs_and_watches_work_behind_pgbouncer_in_a_schema(postgres_server, postgres_url):
    with run_pgbouncer(postgres_server) as port:
        url = postgres_url.replace(f":{postgres_server.port}/", f":{port}/") + "?schema=chat"
        async with Store(url) as store, Store(url) as remote_store:
            watch = remote_store.watch_changes(after=await remote_store.get_change_cursor())
            run = await PausedHandler().start(store.thread("t"), make_user_message("q"))
            remote_run = await remote_store.thread("t").get_run(run.id)
            stream = remote_run.stream_events()
            assert (await anext(stream)).data == "partial answer"
            assert await remote_run.cancel() == "cancelled"
            assert [event async for event in stream] == []
            assert await load_texts(store.thread("t")) == ["q", "partial answer"]
            await store.thread("t").update(title="Title")
            assert {(await anext(watch)).kind for _ in range(3)} == {"write", "run", "info"}
            await store.thread("t").delete()
            assert (await anext(watch)).kind == "delete"
            await watch.aclose()


async def test_reply_and_subscriber_outlast_a_database_restart(postgres_binaries):
    with PostgresServer() as server:
        async with Store(server.url()) as store, Store(server.url()) as remote_store:
            handler = PausedHandler()
            run = await handler.start(store.thread("t"))
            stream = (await remote_store.thread("t").get_run(run.id)).stream_events()
            await anext(stream)
            next_event = asyncio.ensure_future(anext(stream))
            await asyncio.to_thread(server.stop)
            handler.resumed.set()
            await asyncio.to_thread(server.start)
            assert (await next_event).data == "answer"
            assert (await run.wait(), await load_texts(store.thread("t"))) == ("completed", ["answer"])
            await stream.aclose()
