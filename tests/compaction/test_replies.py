"""`Compactor.stream_reply`."""

import asyncio
import itertools
import math

import pytest

from tests.support.chats import load_transcript, make_assistant_message, make_turns, make_user_message
from tests.support.model_server import ModelServer, count_tokens
from tests.support.provider_clients import convert_message, open_client, send_request
from tests.support.replies import accumulate_chunks
from tests.support.servers import wait_until
from threadstore import Compactor, InvalidArgument, Message, Store, StreamError, Unavailable, estimate_tokens
from threadstore.storage.runs.events import EventRange
from threadstore.storage.runs.flush import PendingFlush

# google-genai subclasses an aiohttp class that discourages it.
pytestmark = pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession")

QUESTION = make_user_message("Question")
USAGE = {"prompt_tokens": 9, "completion_tokens": 2}
ANTHROPIC_OPENING = [
    {"type": "message_start", "message": {"model": "claude", "usage": {"input_tokens": 9}}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Part"}},
]


def build_chunk(text, finish_reason=None, index=0, **fields):
    choice = {"index": index, "delta": {"content": text}, "finish_reason": finish_reason}
    return {"model": "m", "choices": [choice], **fields}


def create_send(*items):
    """Return a `send` that yields each dict of `items`, raises each exception, and awaits each function."""

    async def send(messages):
        for item in items:
            if isinstance(item, Exception):
                raise item
            if callable(item):
                await item()
            else:
                yield item

    return send


async def start_reply(thread, send, *messages, **options):
    return await thread.start_run(
        lambda run: Compactor(None).stream_reply(run, send, **options), *(messages or [QUESTION])
    )


def collect_empty_flush(execution):
    return PendingFlush(execution._thread._key, execution.request.token, EventRange(0, []), "", None)


async def read_events(run):
    return [event.data async for event in run.stream_events()]


async def read_usage(store):
    return [(total.model, total.input_tokens, total.call_count) for total in await store.get_usage("model")]


@pytest.mark.parametrize(
    "name", ["chat-async", "chat-helper", "responses-async", "anthropic-async", "gemini-async", "gemini"]
)
async def test_official_clients_recover_from_overflow_and_store_one_reply(name):
    history = [convert_message(name, message) for message in [*make_turns(20), QUESTION]]

    def send(messages):
        if name == "chat-helper":
            return client.chat.completions.stream(model="scripted", messages=messages)
        return send_request(name, client, messages, stream=True)

    with ModelServer(window=1500) as model:
        model.overflows_in_stream = True
        async with Store(":memory:") as store, open_client(name, model.url) as client:
            thread = store.thread("t")
            run = await start_reply(thread, send, *history)
            events = await read_events(run)
            assert (await run.wait(), len(model.refused)) == ("completed", 1)
            [reply] = await thread.slice(len(history))
            assert await read_usage(store) == [
                (reply.fields.get("model"), count_tokens(model.accepted[0]), 1)
            ]
    assert model.text in str(reply.data)
    assert accumulate_chunks(events).messages == [reply.data]
    assert not any(word in str(events).lower() for word in ("snapshot", "headers", "question"))
    if name.startswith("anthropic"):
        assert [event["type"] for event in events][2:4] == ["content_block_delta", "content_block_stop"]


@pytest.mark.parametrize("finish", [False, True])
async def test_the_reply_is_stored_before_its_finish_reason_is_emitted(store, thread, finish):
    chunks = [build_chunk("Hel"), build_chunk("lo", "stop"), {"choices": [], "usage": USAGE}]
    send, results = create_send(*chunks[:2], lambda: asyncio.sleep(0.05), chunks[2]), []

    async def generate_reply(run):
        results.extend(await Compactor(None).stream_reply(run, send, finish=finish))

    run = await thread.start_run(generate_reply, QUESTION)
    events = []
    async for event in run.stream_events():
        events.append(event.data)
        assert event.sequence == 0 or len(await thread.load()) == 2
    assert (events, await run.wait()) == (chunks, "completed")
    assert await wait_until(lambda: results) == await thread.slice(1)
    assert results[0].data == make_assistant_message("Hello")
    assert results[0].fields == {"model": "m", "finish_reason": "stop"}
    assert await read_usage(store) == [("m", 9, 1)]


async def test_a_finished_choice_does_not_withhold_another(thread):
    is_received = asyncio.Event()
    chunks = [build_chunk("a", "stop"), build_chunk("b", index=1), build_chunk("c", "stop", index=1)]
    run = await start_reply(thread, create_send(*chunks[:2], is_received.wait, chunks[2]))
    async with asyncio.timeout(20):
        async for event in run.stream_events():
            if event.sequence == 1:
                is_received.set()
    assert await read_events(run) == chunks


@pytest.mark.parametrize(
    ("last_item", "expected_status", "expected_error_type"),
    [
        (lambda: asyncio.sleep(60), "cancelled", None),
        (ConnectionError("reset"), "failed", "ConnectionError"),
        ({"type": "error", "error": {"message": "Overloaded."}}, "failed", StreamError.__name__),
        ({"type": "ping"}, "failed", StreamError.__name__),
    ],
)
async def test_a_stream_that_ends_early_keeps_its_text_and_usage(
    store, thread, last_item, expected_status, expected_error_type
):
    run = await start_reply(thread, create_send(*ANTHROPIC_OPENING, last_item))
    async for event in run.stream_events():
        if event.sequence == 1 and expected_status == "cancelled":
            await run.cancel()
    assert (await run.wait(), run.error_type) == (expected_status, expected_error_type)
    _, reply = await thread.load()
    assert reply.data["content"] == [{"type": "text", "text": "Part"}]
    assert reply.fields == {"model": "claude", "interrupted": True}
    assert await read_usage(store) == [("claude", 9, 1)]
    [total] = await store.get_usage()
    assert (total.estimated_input_tokens, total.estimated_output_tokens) == (0, estimate_tokens(reply.data))


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_stream_without_usage_is_counted_and_estimated(store, thread, is_cancelled):
    last_item = asyncio.Event().wait if is_cancelled else build_chunk("", "stop")
    run = await start_reply(thread, create_send(build_chunk("Many words. " * 20), last_item))
    async for _ in run.stream_events():
        if is_cancelled:
            await run.cancel()
    _, reply = await thread.load()
    [total] = await store.get_usage("model")
    assert (total.model, total.call_count, total.input_tokens, total.output_tokens) == ("m", 1, 0, 0)
    assert total.estimated_input_tokens == estimate_tokens(QUESTION)
    assert total.estimated_output_tokens == estimate_tokens(reply.data)


async def test_the_last_events_are_stored_in_the_commit_of_the_reply(thread, sql, monkeypatch):
    monkeypatch.setattr("threadstore.storage.runs.execution.Execution.collect_flush", collect_empty_flush)
    stored_counts = []

    async def generate_reply(run):
        await Compactor(None).stream_reply(run, create_send(build_chunk("a"), build_chunk("b", "stop")))
        stored_counts.extend(sql("SELECT max(end_sequence) FROM threadstore_run_events"))

    await (await thread.start_run(generate_reply, QUESTION)).wait()
    assert stored_counts == [(2,)]


async def test_events_of_another_task_keep_their_sequence_during_the_commit(thread):
    async def generate_reply(run):
        send = create_send(build_chunk("a", "stop"))
        reply_task = asyncio.create_task(Compactor(None).stream_reply(run, send))
        for number in itertools.takewhile(lambda _: not reply_task.done(), itertools.count()):
            await run.emit_event(number)
            await asyncio.sleep(0)

    run = await thread.start_run(generate_reply, QUESTION)
    live_events = await read_events(run)
    assert live_events == await read_events(run)
    live_events.remove(build_chunk("a", "stop"))
    assert live_events == list(range(len(live_events)))


async def test_the_view_is_read_again_after_the_database_was_unavailable(thread, monkeypatch):
    build_view, errors = Compactor.context, [Unavailable("The database is restarting.")]

    async def fail_once(*arguments, **options):
        if errors:
            raise errors.pop()
        return await build_view(*arguments, **options)

    monkeypatch.setattr(Compactor, "context", fail_once)
    run = await start_reply(thread, create_send(build_chunk("a", "stop")))
    assert (await run.wait(), errors) == ("completed", [])


async def test_each_call_of_a_tool_loop_sees_only_the_path_of_its_run(store, thread):
    views, tool_result = [], {"role": "tool", "tool_call_id": "c", "content": "Sunny"}
    call = {"id": "c", "type": "function", "function": {"name": "look_up", "arguments": "{}"}}

    async def send(messages):
        views.append([message["role"] for message in messages])
        delta = {"tool_calls": [call]} if len(views) == 1 else {"content": "Sunny."}
        yield {"choices": [{"delta": delta, "finish_reason": "stop"}], "usage": USAGE}

    async def generate_reply(run):
        await thread.append(make_user_message("From another device"))
        while "tool_calls" in (await Compactor(None).stream_reply(run, send, model="named"))[-1].data:
            await run.append_messages(tool_result)

    run = await thread.start_run(generate_reply, QUESTION)
    assert await run.wait() == "completed"
    assert views == [["user"], ["user", "assistant", "tool"]]
    assert (await thread.load(leaf_id=run.leaf_id))[-1].data == make_assistant_message("Sunny.")
    assert await read_usage(store) == [("named", 18, 2)]


async def test_a_host_that_repeats_its_item_ids_loses_no_reply(thread):
    for text in ("same", "same", "other"):
        item = {"type": "message", "id": "msg_0", "role": "assistant", "content": text}
        send = create_send({"type": "response.completed", "response": {"output": [item]}})
        assert await (await start_reply(thread, send)).wait() == "completed"
    replies = (await thread.load())[1::2]
    assert [reply.data["content"] for reply in replies] == ["same", "same", "other"]
    assert replies[0].id == "msg_0"


@pytest.mark.parametrize("finish", [False, True])
async def test_values_that_cannot_be_emitted_or_recorded_do_not_cost_the_reply(store, thread, finish):
    send = create_send(
        build_chunk("a", logprob=-math.inf),
        build_chunk("b", "stop", padding="x" * 2**22, usage={"prompt_tokens": -5}),
    )
    run = await start_reply(thread, send, finish=finish)
    first_event, last_event = await read_events(run)
    assert (first_event["logprob"], last_event["type"]) == (None, "threadstore.event_refused")
    assert (await load_transcript(thread))[-1] == make_assistant_message("ab")
    assert (await run.wait(), await read_usage(store)) == ("completed", [(None, 0, 1)])


async def test_build_messages_sets_the_id_and_fields_of_a_partial_reply_too(thread):
    def build_messages(reply):
        return [Message(data, "reply-1", fields={"ending": reply.ending}) for data in reply.messages]

    send = create_send(build_chunk("a"), ConnectionError())
    await (await start_reply(thread, send, build_messages=build_messages)).wait()
    assert (await thread.get("reply-1")).fields == {"ending": "interrupted", "interrupted": True}


async def test_invalid_runs_are_refused_before_the_model_is_called(thread):
    compactor, send = Compactor(None), create_send(AssertionError())
    empty_run = await thread.start_run(lambda run: compactor.stream_reply(run, send))
    assert (await empty_run.wait(), empty_run.error_type) == ("failed", "InvalidArgument")
    for argument, expected_text in ((thread, "not Thread"), (await thread.get_run(empty_run.id), "handler")):
        with pytest.raises(InvalidArgument, match=expected_text):
            await compactor.stream_reply(argument, send)
