"""A model call in progress is counted however its run ends."""

import asyncio

import pytest

from tests.support.chats import make_assistant_message, make_user_message
from tests.support.servers import wait_until
from threadstore import Compactor, InvalidArgument, Usage, estimate_tokens

QUESTION = make_user_message("Question")
PARTIAL_REPLY = make_assistant_message("Part")


async def start_paused_reply(thread):
    """Return a run whose stream has sent one chunk, and the event that resumes the stream."""
    paused, resumed = asyncio.Event(), asyncio.Event()

    async def send(messages):
        yield {"model": "m", "choices": [{"index": 0, "delta": {"content": "Part"}}]}
        paused.set()
        await resumed.wait()
        usage = {"prompt_tokens": 9, "completion_tokens": 2}
        yield {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "usage": usage}

    run = await thread.start_run(lambda run: Compactor(None).stream_reply(run, send), QUESTION)
    await paused.wait()
    return run, resumed


async def wait_for_handlers(store):
    await wait_until(lambda: not store._get_runtime()._supervisors)


async def read_counts(store):
    return [
        (row.model, row.call_count, row.input_tokens, row.estimated_input_tokens, row.estimated_output_tokens)
        for row in await store.get_usage("model")
    ]


async def test_deleting_the_thread_during_a_reply_does_not_avoid_its_usage(store, thread):
    _, resumed = await start_paused_reply(thread)
    await thread.delete()
    resumed.set()
    await wait_for_handlers(store)
    assert await read_counts(store) == [("m", 1, 9, 0, 0)]
    assert await thread.info() is None


async def test_a_reply_in_progress_does_not_undo_delete_all(store, thread):
    _, resumed = await start_paused_reply(thread)
    await store.delete_all()
    resumed.set()
    await wait_for_handlers(store)
    assert await read_counts(store) == []


async def test_an_abandoned_call_is_estimated_until_its_process_reports_it(store, thread, remote_thread, sql):
    run, resumed = await start_paused_reply(thread)
    await wait_until(lambda: sql("SELECT 1 FROM threadstore_runs WHERE partial_reply IS NOT NULL"))
    await store._get_runtime()._flusher.stop()
    sql("UPDATE threadstore_runs SET lease_expires_at = 1")
    assert (await store.verify()).problems == []
    assert await (await remote_thread.get_run(run.id)).wait() == "abandoned"
    assert await read_counts(store) == [
        ("m", 1, 0, estimate_tokens(QUESTION), estimate_tokens(PARTIAL_REPLY))
    ]
    resumed.set()
    await wait_for_handlers(store)
    assert await read_counts(store) == [("m", 1, 9, 0, 0)]


@pytest.mark.parametrize("ending", ["cancel", "delete"])
@pytest.mark.parametrize("has_begun", [False, True])
async def test_a_registered_call_is_counted_if_it_has_begun(store, thread, ending, has_begun):
    registered, resumed = asyncio.Event(), asyncio.Event()

    async def generate_reply(run):
        run.set_partial_reply(lambda: PARTIAL_REPLY)
        run.set_partial_usage(lambda: (None, "m") if has_begun else None, estimated_input_tokens=50)
        registered.set()
        await resumed.wait()

    run = await thread.start_run(generate_reply, QUESTION)
    await registered.wait()
    await (run.cancel() if ending == "cancel" else thread.delete())
    resumed.set()
    await wait_for_handlers(store)
    assert await read_counts(store) == [("m", 1, 0, 50, estimate_tokens(PARTIAL_REPLY))] * has_begun


async def test_only_a_reply_usage_ends_the_registration(store, thread):
    async def generate_reply(run):
        with pytest.raises(InvalidArgument, match="get_usage must be a function"):
            run.set_partial_usage(None)
        run.set_partial_usage(lambda: (None, "m"), estimated_input_tokens=50)
        await run.record_usage(Usage(input_tokens=1, output_tokens=1), "small", purpose="title")
        for _ in range(2):
            await run.record_usage(Usage(input_tokens=4, output_tokens=1), "m")

    assert await (await thread.start_run(generate_reply, QUESTION)).wait() == "completed"
    assert await read_counts(store) == [("m", 2, 8, 0, 0), ("small", 1, 1, 0, 0)]
