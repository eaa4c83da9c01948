"""Anthropic Messages, through the official client."""

import anthropic
import pytest

from tests.support.chats import load_transcript, make_assistant_message, make_turns, make_user_message
from tests.support.upstream import make_stream_response
from tests.support.upstream_protocols import encode_named_event, make_anthropic_events, make_anthropic_message

THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "signed"}
TEXT = {"type": "text", "text": "All is well."}
TOOL_USE = {"type": "tool_use", "id": "c", "name": "get_time", "input": {"zone": "UTC"}}
THREAD_HEADERS = {"X-Thread-Id": "support-42"}

parametrize_streaming = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def url(sqlite_url):
    """These tests cover a protocol, and the other modules cover storage on both databases."""
    return sqlite_url


@pytest.fixture
async def client(chat):
    base_url = str(chat.http.base_url).removesuffix("/v1/")
    async with anthropic.AsyncAnthropic(base_url=base_url, api_key=chat.token, max_retries=0) as client:
        yield client


async def create_message(client, *messages, stream=False, headers=THREAD_HEADERS, **options):
    options = {"model": "m", "max_tokens": 100, "messages": messages, "extra_headers": headers} | options
    if not stream:
        return await client.beta.messages.create(**options)
    async with client.beta.messages.stream(**options) as events:
        return await events.get_final_message()


@parametrize_streaming
async def test_history_is_stored_once_and_thinking_is_restored_for_its_model(
    chat, client, upstream, thread, stream
):
    upstream.script.append([THINKING, TEXT])
    question, reply = make_user_message("a"), make_assistant_message([THINKING, TEXT])
    await create_message(client, question, stream=stream, system="s", betas=["some-beta"])
    headers = upstream.request_headers[-1]
    assert (headers["x-api-key"], headers["anthropic-beta"]) == (chat.upstream_key, "some-beta")
    marked_text = TEXT | {"cache_control": {"type": "ephemeral"}}
    for model, echo, expected in (
        ("m", [marked_text], [THINKING, marked_text]),
        ("m", [TEXT], [THINKING, TEXT]),
        ("other", [TEXT], [TEXT]),
    ):
        await create_message(
            client, question, make_assistant_message(echo), make_user_message("b"), stream=stream, model=model
        )
        assert upstream.requests[-1]["messages"][1] == make_assistant_message(expected)
    assert await load_transcript(thread) == [
        question,
        reply,
        make_user_message("b"),
        make_assistant_message([TEXT]),
    ]


async def test_request_without_a_thread_stores_only_usage(client, store):
    assert (await create_message(client, make_user_message("a"), headers={})).content[0].text == TEXT["text"]
    assert (await client.messages.count_tokens(model="m", messages=[make_user_message("a")])).input_tokens
    assert (list(await store.threads()), (await store.get_usage())[0].output_tokens) == ([], 3)


async def test_sdk_thread_sends_only_new_messages_and_recovers_from_a_deletion(client, upstream, store):
    sdk_thread = client.beta.messages.thread(model="m", max_tokens=100, system="s")
    await sdk_thread.send(make_user_message("a"))
    async with sdk_thread.stream(make_user_message("b")) as events:
        await events.get_final_message()
    await sdk_thread.send(make_user_message("c"))
    assert (upstream.requests[-1]["system"], len(upstream.requests[-1]["messages"])) == ("s", 5)
    assert "anthropic-beta" not in upstream.request_headers[-1]
    [info] = await store.threads()
    assert info.message_count == 6
    await store.thread(info.id).delete()
    await sdk_thread.send(make_user_message("d"))
    assert [(other.id == info.id, other.message_count) for other in await store.threads()] == [(False, 8)]


@pytest.mark.parametrize("erased_count", [1, 3, 4])
async def test_sdk_thread_continues_without_its_erased_messages(client, upstream, store, erased_count):
    sdk_thread = client.beta.messages.thread(model="m", max_tokens=100)
    for text in "ab":
        upstream.script.append(f"secret {text}")
        await sdk_thread.send(make_user_message(text))
    [info] = await store.threads()
    thread = store.thread(info.id)
    for message in (await thread.load())[-erased_count:]:
        await thread.erase(message.id)
    await sdk_thread.send(make_user_message("c"))
    assert "secret b" not in str(upstream.requests[-1])
    assert [other.message_count for other in await store.threads()] == [6 - erased_count]


async def test_thread_errors_have_anthropics_codes(client, upstream):
    first = await create_message(
        client, make_user_message("a"), headers={}, thread={"type": "create"}, system="s"
    )
    options = {"headers": {}, "thread": {"type": "continue", "previous_message_id": first.id}}
    for api_key, overrides, status, code in (
        ("alices", {}, 404, "thread_not_found"),
        (client.api_key, {"system": "t"}, 400, "thread_fingerprint_mismatch"),
        (client.api_key, {"fallback_credit_token": "x"}, 400, "thread_unsupported_request"),
        ("wrong", {}, 401, None),
    ):
        with pytest.raises(anthropic.APIStatusError) as error:
            await create_message(
                client.with_options(api_key=api_key), make_user_message("b"), **options, **overrides
            )
        assert (error.value.status_code, error.value.body["type"]) == (status, "error")
        assert error.value.body["error"].get("details", {}).get("error_code") == code
    assert len(upstream.requests) == 1


@parametrize_streaming
async def test_keyed_retry_gets_the_stored_reply(client, upstream, stream):
    upstream.script.append([THINKING, TEXT, TOOL_USE])
    headers = THREAD_HEADERS | {"Idempotency-Key": "k"}
    first, second = [
        await create_message(client, make_user_message("a"), stream=stream, headers=headers) for _ in range(2)
    ]
    assert (first.to_dict() | {"id": second.id}, len(upstream.requests)) == (second.to_dict(), 1)


@parametrize_streaming
async def test_overflow_is_summarized_in_the_same_protocol(chat, client, upstream, thread, stream):
    upstream.context_window, headers = 3000, THREAD_HEADERS | {"X-Strategy": "summarize"}
    await create_message(client, *make_turns(60), make_user_message("a"), stream=stream, headers=headers)
    assert "Summary" in str(upstream.requests[-1]["messages"][0])
    assert len(await thread.load()) == 122


async def test_manual_compaction_uses_the_latest_replys_protocol(chat, client, upstream):
    await create_message(client, *make_turns(30), make_user_message("a"))
    headers = {"X-Strategy": "summarize", "X-Max-Tokens": "1500", "X-Model": "small%20model"}
    assert (await chat.http.post("threads/support-42/compactions", json={}, headers=headers)).is_success
    assert {(body["model"], "max_tokens" in body) for body in upstream.summary_requests} == {
        ("small model", True)
    }


async def test_error_event_is_relayed_after_the_partial_reply_is_stored(client, upstream, thread):
    error_event = encode_named_event(
        {"type": "error", "error": {"type": "overloaded_error", "message": "Busy."}}
    )
    upstream.script.append(
        make_stream_response(*make_anthropic_events(make_anthropic_message([TEXT]))[:3], error_event)
    )
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        await create_message(client, make_user_message("a"), stream=True)
    assert (await load_transcript(thread))[1] == make_assistant_message([TEXT | {"text": "All "}])


@pytest.mark.parametrize("uses_thread_parameter", [False, True])
async def test_moving_cache_marker_never_exceeds_the_limit(client, upstream, store, uses_thread_parameter):
    history, options = [], {"thread": {"type": "create"}} if uses_thread_parameter else {}
    for number in range(6):
        block = {"type": "text", "text": f"Question {number}"}
        marked_question = make_user_message([block | {"cache_control": {"type": "ephemeral"}}])
        reply = await create_message(client, *history, marked_question, **options)
        if uses_thread_parameter:
            options = {"thread": {"type": "continue", "previous_message_id": reply.id}}
        else:
            history += [make_user_message([block]), make_assistant_message(reply.content)]
    sent = upstream.requests[-1]["messages"]
    assert (len(sent), sent[-1], str(sent).count("cache_control") <= 4) == (11, marked_question, True)
    [info] = await store.threads()
    assert await store.thread(info.id).list_leaves() == []
