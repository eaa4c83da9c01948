"""Starting a run: its input, idempotency keys and the conflict policies."""

import asyncio

import pytest

from tests.support.chats import make_assistant_message, make_user_message
from tests.support.runs import PausedHandler, collect_events, create_handler, list_leaf_texts, load_texts
from threadstore import Conflict, InvalidArgument, InvalidMessage, Message, NotFound

QUESTION = Message(make_user_message("question"), id="q")


async def test_run_stores_its_input_and_reply(store, thread, remote_thread):
    [greeting_id] = (await thread.append(make_user_message("hi"))).ids
    handler = PausedHandler()
    run = await handler.start(thread, QUESTION, run_id="r", idempotency_key="k", fields={"model": "m"})
    assert (run.is_new, run.status, run.finished_at, run.leaf_id) == (True, "running", None, "q")
    assert await load_texts(thread) == ["hi", "question"]
    assert await handler.resume() == await run.wait() == "completed"
    *_, reply = messages = await thread.load()
    assert (len(messages), reply.data["content"], reply.fields) == (3, "answer", {})
    for handle in (run, await remote_thread.get_run("r"), await remote_thread.find_run(idempotency_key="k")):
        assert (handle.id, handle.status, handle.fields) == ("r", "completed", {"model": "m"})
        assert (handle.parent_id, handle.input_ids, handle.leaf_id) == (greeting_id, ["q"], reply.id)
        assert handle.created_at <= handle.finished_at
        assert await collect_events(handle) == [(0, "partial answer"), (1, "answer")]
    assert await thread.find_run(idempotency_key="other") is None
    with pytest.raises(NotFound, match="no run 'r'"):
        await store.scoped("bob").thread(thread.id).get_run("r")
    with pytest.raises(Conflict, match="run_id='r'"):
        await thread.start_run(handler, run_id="r")


async def test_one_idempotency_key_calls_one_handler(thread, remote_thread):
    handler = PausedHandler()
    starts = [
        handle.start_run(handler, make_user_message("question"), idempotency_key="k")
        for handle in (thread, remote_thread) * 4
    ]
    runs = await asyncio.gather(*starts)
    assert (len({run.id for run in runs}), sum(run.is_new for run in runs)) == (1, 1)
    handler.resumed.set()
    assert await asyncio.gather(*(run.wait() for run in runs)) == ["completed"] * 8
    retry = await thread.start_run(handler, QUESTION, idempotency_key="k", expected_revision=0)
    assert (retry.is_new, retry.status, handler.call_count) == (False, "completed", 1)
    assert await load_texts(thread) == ["question", "answer"]


async def test_reject_stores_nothing(thread, remote_thread):
    run = await PausedHandler().start(thread, QUESTION)
    with pytest.raises(Conflict, match=run.id):
        await remote_thread.start_run(create_handler(), make_user_message("second"), idempotency_key="k")
    assert (await thread.revision(), len(await thread.list_runs())) == (1, 1)


async def test_enqueued_runs_take_turns(store, thread, remote_thread):
    first = PausedHandler("a1")
    await first.start(thread, QUESTION)
    second = await remote_thread.start_run(
        create_handler("a2"), QUESTION, make_user_message("q2"), on_conflict="enqueue"
    )
    dropped = await thread.start_run(create_handler(), make_user_message("dropped"), on_conflict="enqueue")
    third = await thread.start_run(create_handler("a3"), make_user_message("q3"), on_conflict="enqueue")
    fourth = await thread.start_run(create_handler("a4"), on_conflict="enqueue")
    assert [run.status for run in await thread.list_runs()] == ["queued"] * 4 + ["running"]
    assert (await thread.get(third.input_ids[0], include_branches=True)).data["content"] == "q3"
    assert await (await remote_thread.get_run(dropped.id)).cancel() == "cancelled"
    await first.resume()
    assert await fourth.wait() == "completed"
    assert await load_texts(thread) == ["question", "a1", "q2", "a2", "q3", "a3", "a4"]
    assert await list_leaf_texts(thread) == ["dropped"]
    assert (await second.wait(), third.parent_id) == ("completed", second.leaf_id)
    assert (await store.verify()).problems == []
    assert await load_texts(thread, at=await thread.revision()) == await load_texts(thread)


@pytest.mark.parametrize("is_remote", [False, True])
async def test_interrupt_stores_the_partial_reply_before_the_new_input(thread, remote_thread, is_remote):
    first = await PausedHandler("a1").start(thread, QUESTION)
    second = await (remote_thread if is_remote else thread).start_run(
        create_handler("a2"), make_user_message("q2"), on_conflict="interrupt"
    )
    assert (await second.wait(), await first.wait()) == ("completed", "cancelled")
    assert await load_texts(thread) == ["question", "partial a1", "q2", "a2"]
    assert [message.fields for message in await thread.load()] == [{}, {"interrupted": True}, {}, {}]


async def test_parallel_runs_store_each_reply_under_its_own_question(thread):
    first, second = PausedHandler("a1"), PausedHandler("a2")
    await first.start(thread, QUESTION)
    await second.start(thread, make_user_message("edited"), parent_id=None, on_conflict="branch")
    await first.resume()
    await second.resume()
    assert await load_texts(thread) == ["edited", "a2"]
    assert await load_texts(thread, leaf_id=first.run.leaf_id) == ["question", "a1"]


@pytest.mark.parametrize(("messages", "options"), [((), {"parent_id": "q"}), ((QUESTION,), {})])
async def test_answering_a_stored_message_regenerates_its_reply(thread, messages, options):
    await thread.append(QUESTION, make_assistant_message("old"))
    run = await thread.start_run(create_handler("new"), *messages, **options)
    await run.wait()
    assert await load_texts(thread) == ["question", "new"]
    assert [message.data["content"] for message in await thread.list_siblings(run.leaf_id)] == ["old", "new"]


async def test_run_starts_although_its_caller_is_cancelled(thread):
    handler = PausedHandler()
    caller = asyncio.create_task(thread.start_run(handler, QUESTION))
    await asyncio.sleep(0)
    caller.cancel()
    await handler.started.wait()
    assert await handler.resume() == "completed"


async def test_list_runs_pages_and_filters(thread):
    for run_id in "abc":
        await (await thread.start_run(create_handler(), run_id=run_id)).wait()
    await PausedHandler().start(thread, run_id="d")

    async def list_ids(**options):
        return "".join(run.id for run in await thread.list_runs(**options))

    assert await list_ids() == "dcba"
    assert await list_ids(limit=2, before="d") == "cb"
    assert await list_ids(active_only=True) == "d"


async def test_invalid_start_stores_nothing(store, thread):
    handler = create_handler()
    for options, error, pattern in [
        ({"on_conflict": "wait"}, InvalidArgument, "on_conflict.*'wait'"),
        ({"on_conflict": "branch"}, InvalidArgument, "requires parent_id"),
        ({"idempotency_key": ""}, InvalidArgument, "idempotency_key"),
        ({"run_id": 7}, InvalidArgument, "run_id"),
        ({"fields": {"text": "x" * 70_000}}, InvalidArgument, "fields.*65,536"),
        ({"fields": {"value": object()}}, InvalidMessage, "value"),
        ({"parent_id": "missing"}, NotFound, "missing"),
        ({"expected_revision": 3}, Conflict, "based on 3"),
        ({"expected_metadata": {("app", "key"): 1}}, Conflict, "key"),
    ]:
        with pytest.raises(error, match=pattern):
            await thread.start_run(handler, QUESTION, **options)
    with pytest.raises(InvalidArgument, match=r"handler.*dict"):
        await thread.start_run(make_user_message("question"))
    assert (len(await store.threads()), handler.call_count) == (0, 0)
