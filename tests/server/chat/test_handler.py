"""Streaming, partial replies, overflow recovery and compaction during a chat request."""

import asyncio
import json

import pytest
from starlette.responses import JSONResponse, Response

from tests.support.chats import (
    load_transcript,
    make_assistant_message,
    make_labeled_text,
    make_tool_calls,
    make_turns,
    make_user_message,
)
from tests.support.servers import wait_until
from tests.support.upstream import (
    DEFAULT_REPLY,
    DONE,
    encode_event,
    make_chunk,
    make_overflow_response,
    make_stream_response,
)
from threadstore import Compactor

SMALL_BUDGET_HEADERS = {"X-Max-Tokens": "1500", "X-Strategy": "clear,summarize"}


@pytest.fixture
def url(sqlite_url):
    """These tests cover network behavior, so one database is sufficient."""
    return sqlite_url


async def test_chunks_are_relayed_immediately_and_final_chunks_after_the_reply_is_stored(
    chat, upstream, thread
):
    first_chunk, second_chunk = (
        make_chunk(content="a\u2028é"),
        make_chunk(content="b").replace(b"\n", b"\r\n"),
    )
    resume_stream = asyncio.Event()
    upstream.script.append(
        make_stream_response(
            b": wait\n\n",
            first_chunk[:-9],
            first_chunk[-9:],
            resume_stream,
            second_chunk,
            make_chunk("stop"),
            DONE,
        )
    )
    received = b""
    async with chat.open_stream(make_user_message("a")) as response:
        async for part in response.aiter_bytes():
            received += part
            resume_stream.set()
            if b'"stop"' in received:
                assert await load_transcript(thread) == [
                    make_user_message("a"),
                    make_assistant_message("a\u2028éb"),
                ]
    assert received == first_chunk + second_chunk + make_chunk("stop") + DONE


async def test_streamed_tool_calls_with_the_same_index_are_not_merged(chat, upstream, thread):
    reply = make_tool_calls("c1", "c2")
    chunks = [make_chunk(role="assistant", tool_calls=[call | {"index": 0}]) for call in reply["tool_calls"]]
    upstream.script.append(make_stream_response(*chunks, DONE))
    await chat.post_completion(make_user_message("a"), stream=True)
    assert await load_transcript(thread) == [make_user_message("a"), reply]


@pytest.mark.parametrize("is_deleted", [False, True])
async def test_a_stream_is_counted_after_a_disconnect_or_a_deletion(
    chat, upstream, store, thread, is_deleted
):
    upstream.script.append(make_stream_response(make_chunk(content="Once upon a"), asyncio.Event()))
    async with chat.open_stream(make_user_message("a")) as response:
        await anext(response.aiter_bytes())
        if is_deleted:
            await thread.delete()
    await wait_until(lambda: not (upstream.open_response_count or store._get_runtime()._supervisors))
    [total] = await store.get_usage()
    assert total.call_count == 1
    assert min(total.estimated_input_tokens, total.estimated_output_tokens) > 0


@pytest.mark.parametrize("mode", ["history", "append"])
async def test_disconnect_cancels_the_upstream_request_and_stores_the_partial_reply(
    chat, upstream, thread, mode
):
    upstream.script.append(make_stream_response(make_chunk(content="Once upon a"), asyncio.Event()))
    async with chat.open_stream(make_user_message("a"), mode=mode) as response:
        await anext(response.aiter_bytes())
    await wait_until(lambda: not upstream.open_response_count)
    assert await (await thread.get_run(response.headers["x-run-id"])).wait() == "cancelled"
    _, partial_reply = await thread.load()
    assert (partial_reply.data, partial_reply.fields["interrupted"], partial_reply.id) == (
        make_assistant_message("Once upon a"),
        True,
        response.headers["x-message-id"],
    )

    await chat.post_completion(
        *[make_user_message("a")] * (mode == "history"),
        make_assistant_message("Once upon"),
        make_user_message("b"),
        mode=mode,
    )
    stored_reply = (await thread.load())[1]
    assert (stored_reply.id, stored_reply.data, stored_reply.fields["interrupted"]) == (
        partial_reply.id,
        make_assistant_message("Once upon"),
        True,
    )
    assert (len(await thread.load()), await thread.list_branch_points()) == (4, {})


@pytest.mark.parametrize(
    "stream_suffix", [b"", b'data: {"choi', encode_event(make_overflow_response(10, 20))]
)
async def test_interrupted_stream_ends_with_an_error_and_stores_the_partial_reply(
    chat, upstream, thread, stream_suffix
):
    upstream.script.append(make_stream_response(make_chunk(content="Half"), stream_suffix))
    last_event = (await chat.post_completion(make_user_message("a"), stream=True)).text.split("data: ")[-1]
    assert json.loads(last_event)["error"]["message"]
    _, reply = await thread.load()
    assert (reply.data, reply.fields["interrupted"]) == (make_assistant_message("Half"), True)
    assert ([run.status for run in await thread.list_runs()], len(upstream.requests)) == (["failed"], 1)


@pytest.mark.parametrize("scenario", ["non-streaming", "streaming", "error event"])
async def test_context_overflow_is_retried_with_a_smaller_view(chat, upstream, thread, scenario):
    if scenario == "error event":
        upstream.script.append(
            make_stream_response(b": wait\n\n", encode_event(make_overflow_response(1500, 4000)))
        )
    else:
        upstream.context_window = 1500
    history = [*make_turns(40), make_user_message("a")]
    response = await chat.post_completion(*history, stream=scenario != "non-streaming")
    assert (response.status_code, "error" in response.text) == (200, False)
    assert len(upstream.requests[-1]["messages"]) < 40
    assert await load_transcript(thread) == [*history, DEFAULT_REPLY]


async def test_second_overflow_returns_the_upstream_error(chat, upstream):
    upstream.script += [JSONResponse(make_overflow_response(1500, 4000), 400)] * 2
    response = await chat.post_completion(*make_turns(40), make_user_message("a"))
    assert (response.status_code, response.json()) == (400, make_overflow_response(1500, 4000))


async def test_tools_and_max_completion_tokens_count_against_the_budget(chat, upstream):
    tools = [{"type": "function", "function": {"name": "f", "description": make_labeled_text("t", 900)}}]
    for index, options in enumerate(
        [{}, {"tools": tools}, {"max_tokens": 900}, {"max_completion_tokens": 900}]
    ):
        await chat.post_completion(
            *make_turns(10),
            make_user_message("a"),
            headers={"X-Max-Tokens": "1500", "X-Thread-Id": str(index)},
            **options,
        )
        assert (len(upstream.requests[-1]["messages"]) < 21) == bool(options)
    response = await chat.post_completion(
        make_user_message("a"), headers=SMALL_BUDGET_HEADERS, tools=tools, max_tokens=900
    )
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")


async def test_max_completion_tokens_above_the_budget_is_forwarded(chat, upstream):
    await chat.openai.chat.completions.create(
        model="m", messages=[make_user_message("a")], max_completion_tokens=128_000
    )
    assert upstream.requests == [
        {"model": "m", "messages": [make_user_message("a")], "max_completion_tokens": 128_000}
    ]


async def test_reply_with_infinity_in_its_usage_is_stored(chat, upstream, thread):
    usage = {"prompt_tokens": 5, "tokens_per_second": float("inf")}
    upstream.script.append(
        Response(json.dumps({"choices": [{"message": make_assistant_message("b")}], "usage": usage}))
    )
    assert (await chat.post_completion(make_user_message("a"))).status_code == 200
    assert (await thread.load())[1].fields["usage"] == {"prompt_tokens": 5, "tokens_per_second": None}


async def test_request_model_is_used_for_summaries_and_calibration(chat, upstream, thread):
    await chat.post_completion(
        *make_turns(30), make_user_message("a"), headers=SMALL_BUDGET_HEADERS, model="other"
    )
    assert "Summary" in str(upstream.requests[-1]["messages"][0])
    assert list(await thread.metadata.items("threadstore.models")) == ["other"]
    await thread.append(*make_turns(8, 30))
    previous_summary_count = len(upstream.summary_requests)
    assert (
        await chat.http.post("threads/support-42/compactions", json={}, headers=SMALL_BUDGET_HEADERS)
    ).is_success
    assert len(upstream.summary_requests) > previous_summary_count
    assert {request["model"] for request in upstream.summary_requests} == {"other"}
    assert (await Compactor.compactions(thread))[-1].trigger == "manual"


async def test_compaction_events_are_sent_only_if_requested(chat, upstream):
    history = [*make_turns(30), make_user_message("a")]
    assert (
        "compaction"
        not in (await chat.post_completion(*history, headers=SMALL_BUDGET_HEADERS, stream=True)).text
    )
    event_headers = SMALL_BUDGET_HEADERS | {"X-Thread-Events": "1", "X-Thread-Id": "asks"}
    *events, first_chunk = (
        await chat.post_completion(*history, headers=event_headers, stream=True)
    ).text.split("\n\n")[:4]
    names, data = zip(*(event.split("\ndata: ") for event in events), strict=True)
    assert names == tuple(f"event: compaction:{step}" for step in ("started", "state", "ended"))
    assert json.loads(data[1])["messages"] == upstream.requests[-1]["messages"]
    assert first_chunk.startswith("data: ")

    upstream.script.append(JSONResponse({"error": {"message": "Slow down."}}, 429))
    error_response = await chat.post_completion(
        *history, headers=event_headers | {"X-Thread-Id": "fails"}, stream=True
    )
    assert json.loads(error_response.text.split("data: ")[-1]) == {
        "error": {"message": "Slow down."},
        "status": 429,
    }


@pytest.mark.parametrize("preceding_chunks", [[], [make_chunk(content="Half")]])
async def test_named_error_event_is_relayed(chat, upstream, preceding_chunks):
    error = {"type": "error", "code": "overloaded", "message": "Try the other region."}
    upstream.script.append(make_stream_response(*preceding_chunks, b"event: error\n" + encode_event(error)))
    response = await chat.post_completion(make_user_message("a"), stream=True)
    assert error["message"] in response.text


async def test_usage_of_server_tools_is_recorded_but_does_not_calibrate(chat, upstream, store, thread):
    usage = encode_event({"choices": [], "usage": {"prompt_tokens": 900, "completion_tokens": 7}})
    chunks = [make_chunk(content="Sunny.", executed_tools=[{"type": "search"}]), make_chunk("stop")]
    upstream.script.append(make_stream_response(*chunks, usage, DONE))
    await chat.post_completion(make_user_message("a"), stream=True)
    [total] = await store.get_usage(group_by=("model", "purpose"))
    assert (total.model, total.purpose, total.input_tokens, total.output_tokens) == ("m", "reply", 900, 7)
    assert await thread.metadata.items("threadstore.models") == {}


@pytest.mark.parametrize("stream", [False, True])
async def test_ephemeral_request_is_compacted_and_stores_only_usage(chat, upstream, store, stream):
    response = await chat.post_completion(
        *make_turns(30), make_user_message("a"), mode="ephemeral", headers=SMALL_BUDGET_HEADERS, stream=stream
    )
    assert "All is well." in response.text
    assert "Summary" in str(upstream.requests[-1]["messages"][0])
    assert list(await store.threads()) == []
    call_counts = {total.purpose: total.call_count for total in await store.get_usage(group_by="purpose")}
    assert call_counts == {"reply": 1, "summary": len(upstream.summary_requests)}


async def test_resumable_run_outlives_its_connection(chat, upstream, thread):
    resume_stream = asyncio.Event()
    chunks = [make_chunk(content="One"), resume_stream, make_chunk(content=" two"), make_chunk("stop"), DONE]
    upstream.script.append(make_stream_response(*chunks))
    headers = {"X-Thread-Resumable": "1", "Idempotency-Key": "k"}
    async with chat.open_stream(make_user_message("a"), headers=headers) as response:
        await anext(response.aiter_bytes())
    fragments = []
    async for chunk in await chat.openai.chat.completions.create(
        model="m", messages=[make_user_message("a")], stream=True, extra_headers=headers
    ):
        fragments.append(chunk.choices[0].delta.content)
        resume_stream.set()
    assert (fragments, len(upstream.requests)) == (["One", " two", None], 1)
    assert await load_transcript(thread) == [make_user_message("a"), make_assistant_message("One two")]
    assert [run.idempotency_key for run in await thread.list_runs()] == ["k"]


async def test_cancelling_a_queued_or_streaming_run_ends_its_response(chat, upstream, thread):
    upstream.script.append(make_stream_response(make_chunk(content="Half"), asyncio.Event()))
    async with chat.open_stream(make_user_message("a"), mode="append") as response:
        queued_request = asyncio.create_task(chat.post_completion(make_user_message("b"), mode="append"))

        async def has_queued_run():
            return len(await thread.list_runs()) == 2

        await wait_until(has_queued_run)
        for run in await thread.list_runs():
            await run.cancel()
        assert b'"status":409' in await response.aread()
    assert ((await queued_request).status_code, len(upstream.requests)) == (409, 1)
    assert await load_transcript(thread) == [make_user_message("a"), make_assistant_message("Half")]
