"""Detection of retried requests, and replay of their stored replies."""

import asyncio

import pytest
from openai import AsyncOpenAI, ConflictError
from starlette.responses import JSONResponse

from tests.support.chats import (
    load_transcript,
    make_assistant_message,
    make_system_message,
    make_tool_calls,
    make_turns,
    make_user_message,
)
from tests.support.upstream import DEFAULT_REPLY, DONE, make_chunk, make_stream_response

RETRY_HEADERS = {"X-Stainless-Retry-Count": "1"}


@pytest.fixture
async def lossy_client(chat):
    """An OpenAI client behind a proxy that closes the connection instead of relaying the first response."""
    dropped_responses = []

    async def relay_connection(reader, writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", chat.http.base_url.port)

        async def forward_requests():
            while data := await reader.read(2**16):
                server_writer.write(data)
            server_writer.close()

        forward_task = asyncio.create_task(forward_requests())
        while data := await server_reader.read(2**16):
            if not dropped_responses:
                dropped_responses.append(data)
                break
            writer.write(data)
        writer.close()
        await forward_task

    relay_tasks = []
    async with await asyncio.start_server(
        lambda *streams: relay_tasks.append(asyncio.create_task(relay_connection(*streams))), "127.0.0.1", 0
    ) as proxy:
        url = f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}/v1"
        headers = {"X-Thread-Id": "support-42", "X-Thread-Mode": "append"}
        async with AsyncOpenAI(base_url=url, api_key=chat.token, default_headers=headers) as client:
            yield client
        await asyncio.gather(*relay_tasks)
    assert dropped_responses


@pytest.mark.parametrize("has_key", [False, True])
async def test_sdk_retry_after_a_lost_response_stores_nothing(lossy_client, upstream, thread, has_key):
    messages = [make_system_message("s"), make_user_message("a")]
    headers = {"Idempotency-Key": "k"} if has_key else {}
    request = lossy_client.chat.completions.create(model="m", messages=messages, extra_headers=headers)
    if has_key:
        assert (await request).choices[0].message.content == DEFAULT_REPLY["content"]
    else:
        with pytest.raises(ConflictError, match="Idempotency-Key") as error:
            await request
        assert error.value.response.headers["x-should-retry"] == "false"
    assert (await load_transcript(thread), len(upstream.requests)) == ([*messages, DEFAULT_REPLY], 1)


@pytest.mark.parametrize("mode", ["history", "append"])
@pytest.mark.parametrize("headers", [{"Idempotency-Key": "k"}, RETRY_HEADERS])
async def test_overlapping_attempts_share_one_model_call(chat, upstream, thread, mode, headers):
    resume_stream = asyncio.Event()
    upstream.script.append(
        make_stream_response(make_chunk(content="1"), resume_stream, make_chunk("stop"), DONE)
    )
    options = {"mode": mode, "headers": headers}
    async with (
        chat.open_stream(make_user_message("a"), **options) as first,
        asyncio.TaskGroup() as tasks,
    ):
        second = tasks.create_task(chat.post_completion(make_user_message("a"), stream=True, **options))
        await asyncio.wait([second], timeout=0.3)
        resume_stream.set()
        await first.aread()
    assert second.result().headers["x-message-id"] == first.headers["x-message-id"]
    assert (len(upstream.requests), len(await thread.load())) == (1, 2)


async def test_simultaneous_requests_with_one_key_make_one_model_call(chat, upstream, thread):
    headers = {"Idempotency-Key": "k"}
    responses = await asyncio.gather(
        *(chat.post_completion(make_user_message("a"), headers=headers) for _ in range(6))
    )
    assert len({response.headers["x-message-id"] for response in responses}) == len(upstream.requests) == 1
    assert await load_transcript(thread) == [make_user_message("a"), DEFAULT_REPLY]


async def test_first_attempt_equal_to_a_running_request_is_a_new_message(chat, thread):
    await asyncio.gather(*(chat.post_completion(make_user_message("yes"), mode="append") for _ in range(3)))
    assert await load_transcript(thread) == [make_user_message("yes"), DEFAULT_REPLY] * 3


@pytest.mark.parametrize("headers", [{}, RETRY_HEADERS, {"Idempotency-Key": "k"}])
async def test_input_of_a_broken_stream_is_stored_once(chat, upstream, thread, headers):
    upstream.script += [make_stream_response(make_chunk(content="Half")) for _ in range(2)]
    for _ in range(3):
        await chat.post_completion(make_user_message("a"), mode="append", headers=headers, stream=True)
    assert [request["messages"] for request in upstream.requests] == [[make_user_message("a")]] * 3
    assert await load_transcript(thread) == [make_user_message("a"), DEFAULT_REPLY]


@pytest.mark.parametrize("mode", ["history", "append"])
async def test_stale_first_question_does_not_recreate_a_deleted_thread(chat, thread, mode):
    await chat.post_completion(make_user_message("a"), mode=mode)
    etag = (await chat.http.get("threads/support-42/transcript")).headers["etag"]
    await thread.delete()
    for headers, status in ((RETRY_HEADERS, 409), ({"If-Match": etag}, 412)):
        response = await chat.post_completion(make_user_message("a"), mode=mode, headers=headers)
        assert (response.status_code, await thread.info()) == (status, None)


@pytest.mark.parametrize("mode", ["history", "append"])
async def test_if_match_admits_one_request_and_its_retry(chat, upstream, thread, mode):
    await thread.append(*make_turns(1))
    headers = {"If-Match": (await chat.http.get("threads/support-42/transcript")).headers["etag"]}
    history = [make_system_message("s"), *make_turns(1) * (mode == "history")]
    upstream.script.append(JSONResponse({}, 500))
    statuses = [
        (
            await chat.post_completion(*history, make_user_message(text), mode=mode, headers=headers | extra)
        ).status_code
        for text, extra in (("a", {}), ("a", RETRY_HEADERS), ("b", {}))
    ]
    assert (statuses, len(await thread.load())) == ([500, 200, 412], 5)


async def test_replayed_stream_includes_tool_calls(chat, upstream, thread):
    upstream.script.append(make_tool_calls("c1", "c2"))
    await chat.post_completion(
        make_user_message("a"), mode="append", headers={"Idempotency-Key": "k"}, stream=True
    )
    for _ in range(2):
        async with chat.openai.chat.completions.stream(
            model="m",
            messages=[make_user_message("a")],
            extra_headers={"Idempotency-Key": "k", "X-Thread-Mode": "append"},
        ) as stream:
            [choice] = (await stream.get_final_completion()).choices
        assert ([call.id for call in choice.message.tool_calls], choice.finish_reason) == (
            ["c1", "c2"],
            "tool_calls",
        )
    assert await load_transcript(thread) == [make_user_message("a"), make_tool_calls("c1", "c2")]


@pytest.mark.parametrize(
    "scenario",
    ["upstream failed", "different text", "new key"],
)
async def test_retry_of_an_unanswered_request_is_answered(chat, upstream, thread, scenario):
    await chat.post_completion(make_user_message("a"), mode="append")
    message, headers = make_user_message("b" if scenario == "different text" else "a"), RETRY_HEADERS
    if scenario == "upstream failed":
        upstream.script.append(JSONResponse({}, 500))
        await chat.post_completion(message, mode="append")
    elif scenario == "new key":
        headers = RETRY_HEADERS | {"Idempotency-Key": "2"}
    await chat.post_completion(message, mode="append", headers=headers)
    assert await load_transcript(thread) == [
        make_user_message("a"),
        DEFAULT_REPLY,
        message,
        DEFAULT_REPLY,
    ]


async def test_idempotency_key_finds_its_reply_after_later_turns(chat, upstream, thread):
    upstream.script += map(make_assistant_message, "123")
    requests = [("k1", "a"), ("k2", "a"), ("k1", "a"), ("k1", "b")]
    responses = [
        await chat.post_completion(make_user_message(text), mode="append", headers={"Idempotency-Key": key})
        for key, text in requests
    ]
    assert [response.json()["choices"][0]["message"]["content"] for response in responses] == list("1213")
    assert responses[2].headers["x-message-id"] == responses[0].headers["x-message-id"]
    assert [data["content"] for data in await load_transcript(thread)] == list("a1a2b3")


async def test_erased_reply_is_not_replayed(chat, upstream, thread):
    upstream.script.append(make_assistant_message("Secret."))
    options = {"mode": "append", "headers": {"Idempotency-Key": "k"}}
    await thread.erase(
        (await chat.post_completion(make_user_message("a"), **options)).headers["x-message-id"]
    )
    retry_response = await chat.post_completion(make_user_message("a"), **options)
    assert (retry_response.status_code, await load_transcript(thread)) == (409, [make_user_message("a")])


@pytest.mark.parametrize("overrides", [{"prompt": "In French."}, {"model": "large"}, {"n": 2}])
async def test_retry_with_a_different_body_gets_a_new_reply(chat, upstream, overrides):
    async def request_reply(prompt="In English.", **options):
        response = await chat.post_completion(
            make_system_message(prompt), make_user_message("a"), mode="append", **options
        )
        return response.json()["choices"][0]["message"]["content"]

    upstream.script += map(make_assistant_message, "12")
    assert [await request_reply(), await request_reply(headers=RETRY_HEADERS, **overrides)] == ["1", "2"]


@pytest.mark.parametrize("stream", [False, True])
async def test_retry_does_not_restore_erased_messages(chat, upstream, thread, stream):
    options = {"mode": "append", "headers": {"Idempotency-Key": "k"}, "stream": stream}
    await chat.post_completion(make_user_message("My card is 4242."), **options)
    for message in await thread.load():
        await thread.erase(message.id)
    retry_response = await chat.post_completion(make_user_message("My card is 4242."), **options)
    assert (retry_response.status_code, await load_transcript(thread), len(upstream.requests)) == (409, [], 1)


async def test_idempotency_key_finds_its_reply_on_an_inactive_branch(chat, upstream, thread):
    upstream.script += map(make_assistant_message, "12")
    responses = [
        await chat.post_completion(make_user_message("a"), headers={"Idempotency-Key": key}) for key in "xyx"
    ]
    assert [response.json()["choices"][0]["message"]["content"] for response in responses] == list("121")
    assert await load_transcript(thread) == [make_user_message("a"), make_assistant_message("2")]
