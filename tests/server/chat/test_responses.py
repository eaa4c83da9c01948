"""OpenAI Responses, through the official client and the Agents SDK."""

import asyncio

import agents
import pytest
from openai import AsyncOpenAI, BadRequestError, ConflictError, InternalServerError, NotFoundError
from starlette.responses import JSONResponse

from tests.support.chats import make_labeled_text, make_turns, make_user_message
from tests.support.servers import wait_until
from tests.support.upstream import make_overflow_response, make_stream_response
from tests.support.upstream_protocols import (
    encode_named_event,
    make_output_message,
    make_response_events,
    make_response_object,
)
from threadstore.server.chat.responses.inputs import InputPlanner

REASONING = {"id": "rs_upstream", "type": "reasoning", "summary": [], "encrypted_content": "opaque"}
CALL = {"id": "fc_upstream", "type": "function_call", "call_id": "c", "name": "get_time", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "c", "output": "noon"}
SMALL_BUDGET_HEADERS = {"X-Max-Tokens": "1500", "X-Strategy": "summarize"}

parametrize_streaming = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
async def client(chat):
    async with AsyncOpenAI(base_url=str(chat.http.base_url), api_key=chat.token, max_retries=0) as client:
        yield client


async def create_response(client, items, *, stream=False, **options):
    if not stream:
        return await client.responses.create(model="m", input=items, **options)
    events = [
        event async for event in await client.responses.create(model="m", input=items, stream=True, **options)
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert events[0].response.id == response.id
    assert {event.item_id for event in events if hasattr(event, "item_id")} <= {
        item.id for item in response.output
    }
    return response


def extract_texts(items):
    contents = (item.get("content", item.get("type")) for item in items)
    return [content if isinstance(content, str) else content[0]["text"] for content in contents]


def pause_reply(upstream):
    """Script the reply "One two.", which pauses after "One " until the returned event is set."""
    events, resume = (
        make_response_events(make_response_object([make_output_message("One two.")])),
        asyncio.Event(),
    )
    upstream.script.append(make_stream_response(*events[:5], resume, *events[5:]))
    return resume


@parametrize_streaming
async def test_two_responses_with_one_parent_are_branches(client, upstream, store, stream):
    upstream.script += [[REASONING, CALL], "2", "3", "4"]
    first = await create_response(client, "a", stream=stream, instructions="Be brief.", metadata={"k": "v"})
    assert await client.responses.retrieve(first.id) == first
    second = await create_response(client, [RESULT], stream=stream, previous_response_id=first.id)
    assert upstream.requests[-1]["input"] == [make_user_message("a"), REASONING, CALL, RESULT]
    assert ("instructions" in upstream.requests[-1], second.previous_response_id) == (False, first.id)
    await create_response(client, [RESULT, make_user_message("other")], previous_response_id=first.id)
    last = await create_response(client, "c", stream=stream, previous_response_id=second.id)
    expected = ["a", "reasoning", "function_call", "function_call_output", "2", "c"]
    assert extract_texts(upstream.requests[-1]["input"]) == expected
    items = [item.to_dict() async for item in client.responses.input_items.list(last.id, limit=4)]
    assert extract_texts(items) == expected[::-1]
    assert (len(await store.threads()), (await store.get_usage())[0].call_count) == (1, 4)


@parametrize_streaming
async def test_conversation_gets_the_items_and_is_locked_meanwhile(client, upstream, stream):
    conversation = await client.conversations.create(items=[make_user_message("a")])
    first = await create_response(client, "b", stream=stream, conversation={"id": conversation.id})
    resume = pause_reply(upstream)
    async with await client.responses.create(
        model="m", input="c", conversation=conversation.id, stream=True
    ) as events:
        with pytest.raises(BadRequestError) as error:
            await create_response(client, "d", conversation=conversation.id)
        resume.set()
        assert [event.type async for event in events][-1] == "response.completed"
    assert (error.value.code, first.conversation.id) == ("conversation_locked", conversation.id)
    await create_response(client, "sibling", previous_response_id=first.id)
    assert extract_texts(upstream.requests[-1]["input"]) == ["a", "b", "All is well.", "sibling"]
    await client.responses.delete(first.id)
    items = [item.to_dict() async for item in client.conversations.items.list(conversation.id, order="asc")]
    assert extract_texts(items) == ["a", "b", "All is well.", "c", "One two."]
    assert items[2]["id"] == first.output[0].id


@pytest.mark.parametrize("uses_references", [False, True])
async def test_resent_items_continue_their_thread(client, upstream, store, uses_references):
    upstream.script.append([REASONING, make_output_message("1")])
    history = []
    for text in ("secret", "b", "c"):
        output = (await create_response(client, [*history, make_user_message(text)])).output
        references = [{"type": "item_reference", "id": item.id} for item in output]
        history += [
            make_user_message(text),
            *(references if uses_references else (item.to_dict() for item in output)),
        ]
    assert upstream.requests[1]["input"][1:3] == [REASONING, make_output_message("1")]
    [info] = await store.threads()
    thread = store.thread(info.id)
    assert (info.message_count, await thread.list_leaves()) == (7, [])
    await thread.erase((await thread.load())[0].id)
    await create_response(client, [*history, make_user_message("d")])
    assert "secret" not in str([upstream.requests[-1], await thread.load()])


async def test_only_resent_item_stays_erased(client, upstream, store):
    upstream.script.append("secret")
    [item] = (await create_response(client, "a")).output
    [info] = await store.threads()
    await store.thread(info.id).erase(item.id)
    await create_response(client, [make_user_message("a"), item.to_dict(), make_user_message("b")])
    assert ("secret" in str(upstream.requests[-1]), len(await store.threads())) == (False, 1)


async def test_stale_history_is_refused_after_its_thread_id_is_reused(chat, upstream, thread):
    upstream.script.append("secret")
    [item] = (await create_response(chat.openai, "a")).output
    await thread.delete()
    for _ in range(2):
        with pytest.raises(ConflictError):
            await create_response(
                chat.openai, [make_user_message("a"), item.to_dict(), make_user_message("b")]
            )
        [new_item] = (await create_response(chat.openai, "a")).output
    await create_response(chat.openai, [make_user_message("a"), new_item.to_dict(), make_user_message("b")])
    assert "secret" not in str(await thread.load())


async def test_concurrent_attempts_in_a_conversation_share_a_response(client, upstream, monkeypatch):
    resume, plan_conversation = pause_reply(upstream), InputPlanner.plan_conversation
    options = {"conversation": (await client.conversations.create()).id, "stream": True}
    options["extra_headers"], attempts = {"Idempotency-Key": "k"}, []

    async def plan_after_another_attempt(*args):
        monkeypatch.undo()
        attempts.append(asyncio.create_task(create_response(client, "a", **options)))
        await wait_until(lambda: upstream.requests)
        try:
            return await plan_conversation(*args)
        finally:
            resume.set()

    monkeypatch.setattr(InputPlanner, "plan_conversation", plan_after_another_attempt)
    assert (await create_response(client, "a", **options)).id == (await attempts[0]).id
    assert len(upstream.requests) == 1


async def test_fields_that_strict_peers_require_are_added(client, upstream):
    history = [make_user_message("a"), {"role": "assistant", "content": "1"}, make_user_message("b")]
    response = await create_response(client, history, tools=[{"type": "function", "name": "get_time"}])
    assert upstream.requests[0]["input"][1] == history[1] | {"type": "message"}
    assert response.tools[0].model_fields_set == {"type", "name", "description", "parameters", "strict"}


async def test_thread_header_stores_a_resent_history_once(chat, thread):
    history = []
    for text in "abc":
        response = await create_response(chat.openai, [*history, make_user_message(text)])
        history += [make_user_message(text), {"role": "assistant", "content": response.output_text}]
    await create_response(chat.openai, "d", extra_headers={"X-Thread-Mode": "append"})
    assert extract_texts(message.data for message in await thread.load())[::2] == list("abcd")
    assert await thread.list_leaves() == []


@parametrize_streaming
async def test_store_false_reads_its_context_and_stores_nothing(client, upstream, store, stream):
    upstream.script.append([CALL])
    first = await create_response(client, "a")
    threads = list(await store.threads())
    response = await create_response(
        client, [RESULT], stream=stream, store=False, previous_response_id=first.id
    )
    assert upstream.requests[-1]["input"] == [make_user_message("a"), CALL, RESULT]
    assert (response.output_text, list(await store.threads())) == ("All is well.", threads)
    with pytest.raises(NotFoundError):
        await client.responses.retrieve(response.id)


async def test_background_response_is_resumed_after_a_disconnect(client, upstream):
    resume = pause_reply(upstream)
    async with await client.responses.create(model="m", input="a", background=True, stream=True) as stream:
        events = [await anext(stream) for _ in range(5)]
    response_id = events[0].response.id
    assert (await client.responses.retrieve(response_id)).status == "in_progress"
    async with await client.responses.retrieve(response_id, stream=True, starting_after=3) as stream:
        assert await anext(stream) == events[4]
        resume.set()
        events += [event async for event in stream]
    assert [event.sequence_number for event in events] == list(range(8))
    assert events[-1].response == await client.responses.retrieve(response_id)
    assert events[-1].response.output_text == "One two."


async def test_cancelled_background_response_keeps_its_partial_output(client, upstream):
    pause_reply(upstream)
    response = await create_response(client, "a", background=True)
    async with await client.responses.retrieve(response.id, stream=True) as stream:
        while (await anext(stream)).type != "response.output_text.delta":
            pass
        cancelled = await client.responses.cancel(response.id)
        assert [event.type async for event in stream] == ["response.failed"]
    assert (response.status, cancelled.status, cancelled.output_text) == ("queued", "cancelled", "One ")


async def test_delete_destroys_the_items_of_a_response(client, store):
    first = await create_response(client, "a")
    second = await create_response(client, "secret", previous_response_id=first.id)
    await client.responses.delete(second.id)
    [info] = await store.threads()
    assert extract_texts(message.data for message in await store.thread(info.id).load()) == [
        "a",
        "All is well.",
    ]
    with pytest.raises(NotFoundError):
        await create_response(client, "b", previous_response_id=second.id)
    await client.responses.delete(first.id)
    assert list(await store.threads()) == []


async def test_delete_erases_the_items_in_a_named_thread(chat, thread):
    response = await create_response(chat.openai, "secret")
    await chat.openai.responses.delete(response.id)
    assert ((await thread.info()).message_count, await thread.list_leaves()) == (0, [])


async def test_ids_of_another_owner_are_not_found(client, upstream):
    conversation, response = await client.conversations.create(), await create_response(client, "a")
    other = client.with_options(api_key="alices")
    for request in (
        other.responses.retrieve(response.id),
        other.responses.cancel(response.id),
        other.responses.delete(response.id),
        other.responses.input_items.list(response.id),
        other.responses.compact(model="m", previous_response_id=response.id),
        create_response(other, "b", previous_response_id=response.id),
        create_response(other, "b", conversation=conversation.id),
        create_response(other, [{"type": "item_reference", "id": response.output[0].id}]),
    ):
        with pytest.raises(NotFoundError):
            await request
    assert len(upstream.requests) == 1


async def test_invalid_parameters_are_named(chat, upstream, store):
    for param, parameters in (
        ("prompt", {"prompt": {"id": "p"}}),
        ("background_options", {"background_options": {}}),
        ("background", {"background": True, "store": False}),
        ("conversation", {"conversation": "conv_1", "previous_response_id": "resp_1"}),
        ("store", {"store": "no"}),
        ("input", {"input": None}),
        ("input[0].role", {"input": [{"role": "robot", "content": "a"}]}),
        (
            "input[0].encrypted_content",
            {"input": [{"type": "compaction", "encrypted_content": "threadstore.1.x"}]},
        ),
    ):
        response = await chat.http.post("responses", json={"model": "m", "input": "a"} | parameters)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    response = await chat.http.post("responses/compact", json={"input": "a"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "model")
    assert (await chat.http.post("responses", content='{"input": "a"}')).status_code == 415
    assert (list(await store.threads()), upstream.requests) == ([], [])


@parametrize_streaming
async def test_keyed_request_is_retried_after_a_failure_and_then_replayed(client, upstream, store, stream):
    upstream.script.append(JSONResponse({}, 500))
    options = {"extra_headers": {"Idempotency-Key": "k"}, "stream": stream}
    with pytest.raises(InternalServerError):
        await create_response(client, "a", **options)
    assert await create_response(client, "a", **options) == await create_response(client, "a", **options)
    assert ([info.message_count for info in await store.threads()], len(upstream.requests)) == ([2], 2)


@pytest.mark.parametrize("scenario", ["status", "streamed status", "event"])
async def test_overflow_is_retried_with_a_smaller_view(client, upstream, scenario):
    if scenario == "event":
        failed = {"type": "response.failed", "response": make_overflow_response(1500, 4000)}
        preamble = make_response_events(make_response_object([]))[:2]
        upstream.script.append(make_stream_response(*preamble, encode_named_event(failed)))
    else:
        upstream.context_window = 1500
    response = await create_response(
        client, [*make_turns(40), make_user_message("a")], stream=scenario != "status"
    )
    assert (response.output_text, len(upstream.requests[-1]["input"]) < 40) == ("All is well.", True)


async def test_broken_stream_ends_with_a_failed_response(client, upstream):
    events = make_response_events(make_response_object([make_output_message("One two.")]))
    upstream.script.append(make_stream_response(*events[:5]))
    events = [event async for event in await client.responses.create(model="m", input="a", stream=True)]
    stored = await client.responses.retrieve(events[0].response.id)
    assert (events[-1].type, stored.status, stored.output_text) == ("response.failed", "failed", "One ")


async def test_chain_is_summarized_in_its_own_protocol(client, upstream):
    response = await create_response(client, make_turns(30)[:-1], extra_headers=SMALL_BUDGET_HEADERS)
    summary_count = len(upstream.summary_requests)
    await create_response(client, "b", previous_response_id=response.id, extra_headers=SMALL_BUDGET_HEADERS)
    assert "Summary" in str(upstream.requests[-1]["input"][0])
    assert len(upstream.summary_requests) == summary_count > 0


async def test_compacted_output_is_accepted_as_input(client, upstream, store):
    compacted = await client.responses.compact(
        model="m", input=make_turns(30), extra_headers=SMALL_BUDGET_HEADERS
    )
    assert (compacted.output[-1].type, compacted.usage.input_tokens > 0) == ("compaction", True)
    assert list(await store.threads()) == []
    items = [item.to_dict(warnings=False) for item in compacted.output]
    await create_response(client, [{"role": "developer", "content": "s"}, *items, make_user_message("a")])
    texts = extract_texts(upstream.requests[-1]["input"])
    assert (texts[0], "Summary" in texts[1], texts[-2:]) == ("s", True, [make_turns(30)[-1]["content"], "a"])
    assert len(set(texts)) == len(texts) < 30


@parametrize_streaming
@pytest.mark.parametrize("state", ["conversation_id", "session"])
async def test_agents_sdk_keeps_its_state_on_the_server(client, upstream, state, stream):
    @agents.function_tool
    def get_time() -> str:
        return "noon"

    agent = agents.Agent("a", model=agents.OpenAIResponsesModel("m", client), tools=[get_time])
    conversation_id = (await client.conversations.create()).id
    session = agents.OpenAIConversationsSession(conversation_id=conversation_id, openai_client=client)
    options = {"session": session} if state == "session" else {"conversation_id": conversation_id}
    options["run_config"] = agents.RunConfig(tracing_disabled=True)
    upstream.script += [[REASONING, CALL], "1", "2", "3"]
    long_text = make_labeled_text("t")
    for text in (long_text, "b", "c"):
        if stream:
            result = agents.Runner.run_streamed(agent, text, **options)
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(agent, text, **options)
    expected = [long_text, "reasoning", "function_call", "function_call_output", "1", "b", "2", "c"]
    assert (result.final_output, extract_texts(upstream.requests[-1]["input"])) == ("3", expected)
    assert upstream.requests[-1]["input"][1]["id"] == REASONING["id"]
    assert extract_texts(await session.get_items()) == [*expected, "3"]
