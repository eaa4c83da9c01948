"""How a run ends: completion, failure, cancellation, a lost lease and a closing store."""

import asyncio
from contextlib import aclosing

import pytest

from tests.support.chats import make_assistant_message, make_user_message
from tests.support.runs import PausedHandler, collect_events, create_handler, list_leaf_texts, load_texts
from tests.support.servers import wait_until
from threadstore import Conflict, InvalidArgument, Message, Store, Unavailable, Usage
from threadstore.storage.runs import execution

QUESTION = Message(make_user_message("question"), id="q")
USAGE = Usage(input_tokens=7, output_tokens=3)


async def expire_lease(store, sql):
    """Stop the store's flushes after its partial reply is stored, as if its process were suspended."""
    await wait_until(lambda: sql("SELECT 1 FROM threadstore_runs WHERE partial_reply IS NOT NULL"))
    await store._get_runtime()._flusher.stop()
    sql("UPDATE threadstore_runs SET lease_expires_at = 1 WHERE lease_expires_at IS NOT NULL")


async def test_finish_commits_the_reply_usage_events_and_status_together(store, thread, remote_thread):
    handler = PausedHandler()
    run = await handler.start(thread, QUESTION, fields={"a": 1})
    live_events = asyncio.create_task(collect_events(run))
    await asyncio.sleep(0)
    reply = make_assistant_message("final")
    await handler.run.finish(reply, usage=USAGE, model="m", events=["done"], fields={"b": 2})
    remote_run = await remote_thread.get_run(run.id)
    assert (remote_run.status, remote_run.fields) == ("completed", {"a": 1, "b": 2})
    assert await live_events == await collect_events(remote_run) == [(0, "partial answer"), (1, "done")]
    for write in (handler.run.emit_event, handler.run.append_messages):
        with pytest.raises(Conflict, match="has ended"):
            await write(reply)
    await handler.run.record_usage(USAGE, "m", purpose="title")
    totals = await store.get_usage(group_by=("purpose", "model"))
    assert [(row.purpose, row.model, row.input_tokens) for row in totals] == [
        ("reply", "m", 7),
        ("title", "m", 7),
    ]
    assert await load_texts(thread) == ["question", "final"]


async def test_failure_keeps_the_input_and_partial_reply_but_not_the_error_text(
    thread, remote_thread, caplog
):
    async def raise_error(run):
        run.set_partial_reply(lambda: [Message(make_assistant_message("par"), "q", fields={"a": 1})])
        raise KeyError("api key")

    run = await thread.start_run(raise_error, QUESTION)
    assert (await run.wait(), type(run.exception)) == ("failed", KeyError)
    remote_run = await remote_thread.get_run(run.id)
    assert (remote_run.error_type, remote_run.error_message) == ("KeyError", None)
    assert [message.fields for message in await thread.load()] == [{}, {"a": 1, "interrupted": True}]
    assert "KeyError" in caplog.text

    run = await thread.start_run(lambda run: run.finish(error_type="rate_limit", error_message="Wait."))
    assert (await run.wait(), run.error_type, run.error_message) == ("failed", "rate_limit", "Wait.")


@pytest.mark.parametrize("is_remote", [False, True])
async def test_cancel_returns_with_the_partial_reply_stored(thread, remote_thread, is_remote):
    run = await PausedHandler().start(thread, QUESTION)
    handle = await remote_thread.get_run(run.id) if is_remote else run
    assert await handle.cancel() == await handle.cancel() == "cancelled"
    assert await collect_events(handle) == [(0, "partial answer")]
    assert (await thread.get(handle.leaf_id)).fields == {"interrupted": True}
    assert await (await remote_thread.start_run(create_handler("next"))).wait() == "completed"
    assert await load_texts(thread) == ["question", "partial answer", "next"]


async def test_cancel_during_an_append_stores_the_reply_once(thread):
    handler = PausedHandler()
    run = await handler.start(thread, QUESTION)
    handler.resumed.set()
    await asyncio.sleep(0)
    await run.cancel()
    assert await load_texts(thread) == ["question", "answer"]
    assert await thread.list_leaves() == []


async def test_handler_that_ignores_cancellation_cannot_lock_the_thread(thread, monkeypatch):
    monkeypatch.setattr(execution, "CANCEL_TIMEOUT_SECONDS", 0.01)
    handler, errors = PausedHandler(), []

    async def ignore_cancellation(run):
        try:
            await handler(run)
        except asyncio.CancelledError:
            await handler.resumed.wait()
            errors.extend(await asyncio.gather(run.append_messages(QUESTION), return_exceptions=True))

    run = await thread.start_run(ignore_cancellation)
    await handler.started.wait()
    assert await run.cancel() == "cancelled"
    handler.resumed.set()
    assert isinstance((await wait_until(lambda: errors))[0], Conflict)
    assert await load_texts(thread) == ["partial answer"]


@pytest.mark.parametrize("observer", ["wait", "stream", "list", "start", "watch"])
async def test_any_observer_abandons_an_expired_run(store, thread, remote_thread, sql, observer):
    run = await PausedHandler().start(thread, QUESTION)
    remote_run = await remote_thread.get_run(run.id)
    await expire_lease(store, sql)
    if observer == "wait":
        await remote_run.wait()
    elif observer == "stream":
        assert await collect_events(remote_run) == [(0, "partial answer")]
    elif observer == "list":
        assert await remote_thread.list_runs(active_only=True) == []
    elif observer == "start":
        await (await remote_thread.start_run(lambda run: asyncio.sleep(0))).wait()
    else:
        async with aclosing(remote_thread.watch_changes(1)) as watch:
            await anext(watch)
    assert sql("SELECT status FROM threadstore_runs WHERE number = 1") == [("abandoned",)]
    assert await load_texts(thread) == ["question", "partial answer"]
    assert (await thread.load())[1].fields == {"interrupted": True}


async def test_fenced_run_stores_its_reply_as_an_inactive_branch(store, thread, remote_thread, sql):
    handler = PausedHandler()
    run = await handler.start(thread, QUESTION)
    await expire_lease(store, sql)
    await (await remote_thread.start_run(create_handler("a2"), make_user_message("q2"))).wait()
    assert await run.get_status() == await run.wait() == "abandoned"
    await handler.run.emit_event("dropped")
    with pytest.raises(Conflict, match="abandoned"):
        await handler.run.append_messages(make_assistant_message("late"), usage=USAGE)
    assert await load_texts(thread) == ["question", "partial answer", "q2", "a2"]
    [late_reply] = await thread.list_leaves()
    assert await load_texts(thread, leaf_id=late_reply.id) == ["question", "late"]
    assert (await store.get_usage())[0].output_tokens == 3
    assert await collect_events(run) == [(0, "partial answer")]


async def test_expired_lease_is_kept_unless_another_writer_fences_it(store, thread, sql):
    handler = PausedHandler()
    run = await handler.start(thread, QUESTION)
    await expire_lease(store, sql)
    assert await run.get_status() == "running"
    assert await handler.resume() == "completed"
    assert await load_texts(thread) == ["question", "answer"]


async def test_silent_run_renews_its_lease(url, sql):
    async with Store(url, lease_timeout=0.5, grace_period=0) as store:
        await PausedHandler().start(store.thread("t"))
        query = "SELECT lease_expires_at FROM threadstore_runs"
        first_expiry = sql(query)
        await wait_until(lambda: sql(query) > first_expiry)


async def test_reply_is_a_branch_if_the_transcript_has_moved_on(thread):
    handler = PausedHandler()
    await handler.start(thread, QUESTION)
    await thread.append(make_user_message("meanwhile"))
    assert await handler.resume() == "completed"
    assert (await load_texts(thread), await list_leaf_texts(thread)) == (
        ["question", "meanwhile"],
        ["answer"],
    )


@pytest.mark.parametrize("operation", ["remove", "rewind"])
async def test_reply_to_a_removed_message_returns_with_it(store, thread, operation):
    [first_id] = (await thread.append(make_user_message("first"))).ids
    handler = PausedHandler()
    run = await handler.start(thread, QUESTION)
    await (thread.remove("q") if operation == "remove" else thread.rewind(first_id))
    assert (await handler.resume(), run.error_type) == ("failed", "Conflict")
    assert (await load_texts(thread), await list_leaf_texts(thread)) == (["first"], [])
    assert (await store.verify()).problems == []
    await thread.restore(2)
    assert await load_texts(thread, leaf_id=run.leaf_id) == ["first", "question", "answer"]


async def test_commit_whose_response_is_lost_is_applied_once(store, thread, monkeypatch):
    monkeypatch.setattr(execution, "_RETRY_DELAY_SECONDS", 0)
    write, failed_operations = store._database.write, []

    async def fail_after_first_commit(operation, **options):
        result = await write(operation, **options)
        if getattr(operation, "__name__", "") == "write_commit" and operation not in failed_operations:
            failed_operations.append(operation)
            raise Unavailable("The connection was lost.", in_doubt=True)
        return result

    monkeypatch.setattr(store._database, "write", fail_after_first_commit)
    run = await thread.start_run(create_handler(), QUESTION)
    assert (await run.wait(), len(failed_operations)) == ("completed", 2)
    assert (await load_texts(thread), await list_leaf_texts(thread)) == (["question", "answer"], [])
    assert await collect_events(run) == [(0, "partial answer"), (1, "answer")]


async def test_close_waits_for_the_grace_period_and_cancels_queued_runs(url, remote_store):
    tasks, handler = asyncio.all_tasks(), PausedHandler()
    store = await Store(url, grace_period=60).open()
    await handler.start(store.thread("t"), QUESTION)
    queued_run = await store.thread("t").start_run(handler, make_user_message("q2"), on_conflict="enqueue")
    closing = asyncio.create_task(store.close())
    assert await queued_run.wait() == "cancelled"
    with pytest.raises(Unavailable, match="closing"):
        await store.thread("other").start_run(handler)
    handler.resumed.set()
    await closing
    thread = remote_store.thread("t")
    assert (await load_texts(thread), await list_leaf_texts(thread)) == (["question", "answer"], ["q2"])
    assert asyncio.all_tasks() == tasks


async def test_close_stores_partial_replies_on_every_event_loop(url, remote_store):
    store = await Store(url, grace_period=0).open()
    other_handler = PausedHandler()

    async def run_until_cancelled():
        return await (await other_handler.start(store.thread("other"))).wait()

    other_loop = asyncio.create_task(asyncio.to_thread(lambda: asyncio.run(run_until_cancelled())))
    await PausedHandler().start(store.thread("t"))
    await wait_until(other_handler.started.is_set)
    stream = (await store.thread("other").list_runs())[0].stream_events()
    assert (await anext(stream)).data == "partial answer"
    await stream.aclose()
    await store.close()
    assert await other_loop == "cancelled"
    for thread_id in ("t", "other"):
        assert await load_texts(remote_store.thread(thread_id)) == ["partial answer"]


async def test_end_of_the_event_loop_stores_the_partial_reply(thread):
    run = await asyncio.to_thread(lambda: asyncio.run(PausedHandler().start(thread)))
    assert (await run.get_status(), await load_texts(thread)) == ("cancelled", ["partial answer"])


@pytest.mark.parametrize("options", [{"lease_timeout": 0}, {"event_retention": "1h"}, {"grace_period": -1}])
def test_invalid_setting_is_refused_by_name(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        Store(":memory:", **options)
