"""Erase, delete, prune and verify cover runs, their events and their partial replies."""

import asyncio
from datetime import timedelta

import pytest

from tests.storage.erasure.helpers import SECRET, find_tables_containing
from tests.support.chats import make_assistant_message, make_user_message
from tests.support.runs import PausedHandler, collect_events, create_handler, load_texts
from tests.support.servers import wait_until
from threadstore import Conflict, Message, NotFound, Usage
from threadstore.storage.runs import execution

QUESTION = Message(SECRET, id="q")


@pytest.mark.parametrize("is_remote", [False, True])
async def test_erase_cancels_runs_and_destroys_their_text_in_forks_too(
    store, thread, remote_thread, sql, is_remote
):
    await thread.append(QUESTION)
    fork = await thread.fork("fork")
    ended_run = await thread.start_run(lambda run: run.emit_event("xyzzy"))
    await ended_run.wait()
    handlers = [PausedHandler("xyzzy"), PausedHandler("xyzzy")]
    runs = [await handlers[0].start(thread), await handlers[1].start(fork)]
    runs.append(await thread.start_run(create_handler("xyzzy"), on_conflict="enqueue"))
    unrelated_handler = PausedHandler()
    await unrelated_handler.start(store.thread("unrelated"))
    await wait_until(
        lambda: len(sql("SELECT 1 FROM threadstore_runs WHERE partial_reply LIKE ?", "%xyzzy%")) == 2
    )
    await (remote_thread if is_remote else thread).erase("q")
    assert find_tables_containing(sql) == []
    if not is_remote:
        assert await collect_events(runs[0]) == []
    for handler in handlers:
        handler.resumed.set()
    assert [await run.wait() for run in runs] == ["cancelled"] * 3
    with pytest.raises(Conflict, match="erased"):
        await handlers[0].run.append_messages(make_assistant_message("xyzzy"))
    with pytest.raises(NotFound, match="deleted"):
        await collect_events(ended_run)
    with pytest.raises(Conflict, match="erased message 'q'"):
        await thread.start_run(create_handler(), QUESTION)
    assert await unrelated_handler.resume() == "completed"
    assert await (await thread.start_run(create_handler(), make_user_message("new"))).wait() == "completed"
    assert (find_tables_containing(sql), (await store.verify()).problems) == ([], [])


@pytest.mark.parametrize("deletion", ["delete", "remote delete", "delete_all"])
async def test_run_of_a_deleted_thread_stores_nothing(store, thread, remote_thread, sql, deletion):
    handler = PausedHandler("xyzzy")
    run = await handler.start(thread, QUESTION, run_id="r")
    stream = (await remote_thread.get_run("r")).stream_events()
    await anext(stream)
    await {"delete": thread.delete, "remote delete": remote_thread.delete, "delete_all": store.delete_all}[
        deletion
    ]()
    await (await thread.start_run(create_handler("new"), run_id="r")).wait()
    for write in (
        handler.run.record_usage(Usage(input_tokens=1, output_tokens=1)),
        handler.run.append_messages(make_assistant_message("xyzzy")),
        handler.run.emit_event("xyzzy"),
    ):
        with pytest.raises(Conflict, match="deleted"):
            await write
    assert (await run.wait(), [event async for event in stream]) == ("cancelled", [])
    assert (find_tables_containing(sql), await load_texts(thread)) == ([], ["new"])
    assert sql("SELECT * FROM threadstore_usage") == []


async def test_handler_of_a_deleted_thread_cannot_emit_and_is_then_cancelled(thread, monkeypatch):
    monkeypatch.setattr(execution, "CANCEL_TIMEOUT_SECONDS", 0.01)
    handler, handler_tasks = PausedHandler(), []
    await thread.start_run(lambda run: handler_tasks.append(asyncio.current_task()) or handler(run))
    await handler.started.wait()
    await thread.delete()
    with pytest.raises(Conflict, match="deleted"):
        await handler.run.emit_event("late")
    await wait_until(handler_tasks[0].cancelled)
    assert await thread.info() is None


async def test_pruning_a_branch_destroys_its_events(store, thread, sql):
    await (await thread.start_run(create_handler("xyzzy"), Message(make_user_message("hi"), "q"))).wait()
    await (await thread.start_run(create_handler(), parent_id="q")).wait()
    await asyncio.sleep(0.001)
    await store.prune(branches_older_than=timedelta(0))
    assert (find_tables_containing(sql), (await store.verify()).problems) == ([], [])


async def test_verify_reports_corrupt_runs(store, sql):
    corruptions = {
        "UPDATE threadstore_runs SET status = 'paused'": "its status 'paused' is unknown",
        "UPDATE threadstore_runs SET status = 'queued'": (
            "its status is 'queued', but lease_expires_at is None"
        ),
        "UPDATE threadstore_runs SET partial_reply = '[1]'": "its partial_reply cannot be decoded",
        "UPDATE threadstore_run_events SET data = '{'": "its events have a gap, or cannot be decoded",
        "DELETE FROM threadstore_run_events": "it has 0 stored events instead of 1",
        "DELETE FROM threadstore_runs": "1 events belong to no run",
    }
    for number, statement in enumerate(corruptions):
        await (await store.thread(str(number)).start_run(lambda run: run.emit_event("a"))).wait()
        sql(f"{statement} WHERE thread_id = '{number}'")
    problems = (await store.verify()).problems
    assert [(problem.kind, problem.reason) for problem in problems] == [
        ("run", reason) for reason in corruptions.values()
    ]


@pytest.mark.parametrize("method_name", ["erase", "delete"])
async def test_paused_subscriber_gets_no_event_that_was_destroyed(thread, method_name):
    run = await thread.start_run(create_handler(), make_user_message("q"))
    await run.wait()
    stream = run.stream_events()
    await anext(stream)
    await (thread.erase(run.leaf_id) if method_name == "erase" else thread.delete())
    with pytest.raises(NotFound, match="were deleted"):
        await anext(stream)
