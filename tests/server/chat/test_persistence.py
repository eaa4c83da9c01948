"""Storage of a request's messages and its reply, including under concurrent writes."""

import asyncio
from datetime import timedelta

import pytest
from starlette.responses import JSONResponse

from tests.support.chats import (
    load_transcript,
    make_assistant_message,
    make_system_message,
    make_turns,
    make_user_message,
)
from tests.support.upstream import DEFAULT_REPLY
from threadstore import Message


async def test_resent_history_preserves_ids_pins_and_fields(chat, thread):
    await chat.post_completion(make_system_message("It is Monday."), make_user_message("a"))
    before = await thread.load()
    await thread.edit(before[1].id, Message(make_user_message("a"), pinned=True, fields={"vote": 1}))
    await chat.post_completion(
        make_system_message("It is Tuesday."), make_user_message("a"), DEFAULT_REPLY, make_user_message("b")
    )
    after = await thread.load()
    assert [message.data for message in after] == [
        make_system_message("It is Tuesday."),
        make_user_message("a"),
        DEFAULT_REPLY,
        make_user_message("b"),
        DEFAULT_REPLY,
    ]
    assert [message.id for message in after[:3]] == [message.id for message in before]
    assert (after[1].pinned, after[1].fields, after[2].fields["model"]) == (True, {"vote": 1}, "m")


async def test_replaced_messages_remain_at_earlier_revisions(chat, upstream, thread):
    upstream.script += map(make_assistant_message, "1234")
    await chat.post_completion(make_user_message("a"))
    await chat.post_completion(make_user_message("a"))
    assert await load_transcript(thread) == [make_user_message("a"), make_assistant_message("2")]
    await chat.post_completion(make_user_message("a"), make_assistant_message("2"), make_user_message("b"))
    revision = await thread.revision()
    await chat.post_completion(make_user_message("a"), make_assistant_message("2"), make_user_message("c"))
    assert await load_transcript(thread) == [
        make_user_message("a"),
        make_assistant_message("2"),
        make_user_message("c"),
        make_assistant_message("4"),
    ]
    assert await load_transcript(thread, revision) == [
        make_user_message("a"),
        make_assistant_message("2"),
        make_user_message("b"),
        make_assistant_message("3"),
    ]
    assert await load_transcript(thread, 2) == [make_user_message("a"), make_assistant_message("1")]


async def test_unrelated_history_requires_replace_mode(chat, upstream, thread):
    await chat.post_completion(make_system_message("s"), make_user_message("a"))
    for messages in (
        [make_user_message("b")],
        [make_system_message("s")],
        [make_user_message("b"), make_assistant_message("Another reply."), make_user_message("c")],
    ):
        response = await chat.post_completion(*messages)
        assert (response.status_code, response.headers["x-should-retry"]) == (409, "false")
        assert all(
            f"X-Thread-Mode: {mode}" in response.json()["error"]["message"] for mode in ("append", "replace")
        )
    assert (len(upstream.requests), await thread.revision()) == (1, 2)
    await chat.post_completion(make_user_message("b"), mode="replace")
    assert await load_transcript(thread) == [make_user_message("b"), DEFAULT_REPLY]


async def test_append_mode_stores_repeated_messages_and_one_system_prompt(chat, thread):
    await chat.post_completion(make_user_message("go on"), mode="append")
    for prompt in ("Monday", "Monday", "Tuesday"):
        await chat.post_completion(make_system_message(prompt), make_user_message("go on"), mode="append")
    await chat.post_completion(DEFAULT_REPLY | {"refusal": None}, make_user_message("go on"), mode="append")
    assert await load_transcript(thread) == [
        make_system_message("Tuesday"),
        *[make_user_message("go on"), DEFAULT_REPLY] * 5,
    ]


async def test_sdk_retries_store_the_message_once(chat, upstream, thread):
    upstream.script += [JSONResponse({}, status, {"retry-after-ms": "1"}) for status in (500, 429)]
    headers = {"X-Thread-Mode": "append"}
    await chat.openai.chat.completions.create(
        model="m", messages=[make_user_message("a")], extra_headers=headers
    )
    assert [request["messages"] for request in upstream.requests] == [[make_user_message("a")]] * 3
    assert await load_transcript(thread) == [make_user_message("a"), DEFAULT_REPLY]


async def test_retry_moves_its_unanswered_message_after_a_later_turn(chat, upstream, thread):
    upstream.script.append(JSONResponse({}, 500))
    await chat.post_completion(make_user_message("a"), mode="append")
    await chat.post_completion(make_user_message("b"), mode="append")
    await chat.post_completion(
        make_user_message("a"), mode="append", headers={"X-Stainless-Retry-Count": "1"}
    )
    expected_view = [make_user_message("b"), DEFAULT_REPLY, make_user_message("a")]
    assert upstream.requests[-1]["messages"] == expected_view
    assert await load_transcript(thread) == [*expected_view, DEFAULT_REPLY]


async def test_each_concurrent_request_is_followed_by_its_reply(chat, upstream, thread):
    user_texts = [f"q{index}" for index in range(12)]
    responses = await asyncio.gather(
        *(chat.post_completion(make_user_message(text), mode="append") for text in user_texts)
    )
    assert sorted(request["messages"][-1]["content"] for request in upstream.requests) == sorted(user_texts)
    stored = await thread.load()
    reply_ids_by_text = {
        question.data["content"]: reply.id for question, reply in zip(stored[::2], stored[1::2], strict=True)
    }
    assert reply_ids_by_text == {
        text: response.headers["x-message-id"] for text, response in zip(user_texts, responses, strict=True)
    }


@pytest.mark.parametrize("is_streaming", [False, True])
async def test_client_can_continue_from_any_choice(chat, upstream, thread, is_streaming):
    upstream.script.append([make_assistant_message("x"), make_assistant_message("y")])
    await chat.post_completion(make_user_message("a"), n=2, stream=is_streaming)
    reply = (await thread.load())[-1]
    assert (reply.data, reply.fields["other_choices"]) == (
        make_assistant_message("x"),
        [make_assistant_message("y")],
    )
    await chat.post_completion(make_user_message("a"), make_assistant_message("y"), make_user_message("b"))
    assert await load_transcript(thread) == [
        make_user_message("a"),
        make_assistant_message("y"),
        make_user_message("b"),
        DEFAULT_REPLY,
    ]


async def test_stale_history_and_regenerate_create_branches(chat, upstream, thread):
    upstream.script += [make_assistant_message(text) | {"reasoning_content": "Hm."} for text in "1234"]
    question, first_tab = make_user_message("a"), [make_assistant_message("1"), make_user_message("b")]
    await chat.post_completion(question)
    await chat.post_completion(question, *first_tab)
    await thread.pin((await thread.load())[2].id)
    original = await thread.load()
    regenerated_id = (await chat.post_completion(question)).headers["x-message-id"]
    assert await thread.list_branch_points() == {regenerated_id: [original[1].id, regenerated_id]}
    assert await thread.load(leaf_id=original[-1].id) == original

    await chat.post_completion(question, *first_tab, make_assistant_message("2"), make_user_message("c"))
    assert (await thread.load())[:4] == original
    assert await thread.list_branch_points() == {original[1].id: [original[1].id, regenerated_id]}


@pytest.mark.parametrize(("prefix", "start"), [([make_user_message("Edited.")], 1), ([], 1), ([], 2)])
async def test_history_with_a_stored_reply_may_lack_the_first_message(chat, thread, prefix, start):
    ids = (await thread.append(*make_turns(3))).ids
    messages = [*prefix, *make_turns(3)[start:], make_user_message("a")]
    assert (await chat.post_completion(*messages)).status_code == 200
    assert await load_transcript(thread) == [*messages, DEFAULT_REPLY]
    assert [message.id for message in await thread.load()][len(prefix) : -2] == ids[start:]
    assert await load_transcript(thread, 1) == make_turns(3)


async def test_resent_history_restores_a_removed_message_with_its_pin(chat, thread):
    await thread.append(*make_turns(1), Message(make_user_message("a"), "m", pinned=True), DEFAULT_REPLY)
    original = await thread.load()
    await thread.remove("m")
    await chat.post_completion(*(message.data for message in original), make_user_message("b"))
    assert (await thread.load())[:4] == original


async def test_answered_id_is_rejected_before_the_upstream_is_called(chat, upstream, thread):
    message = make_user_message("a") | {"id": "m"}
    responses = [await chat.post_completion(message, mode="append") for _ in range(2)]
    assert ([response.status_code for response in responses], len(upstream.requests)) == ([200, 409], 1)
    assert await load_transcript(thread) == [message, DEFAULT_REPLY]


@pytest.mark.parametrize(("mode", "start"), [("history", 0), ("append", 1)])
@pytest.mark.parametrize("deleter", ["http", "library", "retention"])
async def test_stale_client_does_not_restore_a_deleted_thread(chat, store, thread, mode, start, deleter):
    history = [make_user_message("a"), DEFAULT_REPLY, make_user_message("b")]
    await chat.post_completion(history[0])
    await {
        "http": lambda: chat.http.delete("threads/support-42"),
        "library": thread.delete,
        "retention": lambda: store.prune(threads_older_than=timedelta(0)),
    }[deleter]()
    response = await chat.post_completion(make_system_message("s"), *history[start:], mode=mode)
    assert (response.status_code, "deleted" in response.text, await thread.info()) == (409, True, None)
    other_owner = {"Authorization": "Bearer alices"}
    assert (await chat.post_completion(*history, headers=other_owner)).status_code == 200

    assert (await chat.post_completion(make_user_message("New."), mode=mode)).status_code == 200
    await chat.http.delete("threads/support-42")
    assert (await chat.post_completion(*history, mode="replace")).status_code == 200


async def test_stored_bytes_are_sent_upstream_as_base64(chat, upstream, thread):
    await thread.append(make_user_message("a") | {"audio": b"\xff"}, DEFAULT_REPLY | {"signature": b"\xfe"})
    await chat.post_completion(DEFAULT_REPLY, make_user_message("b"), mode="append")
    assert upstream.requests[-1]["messages"] == [
        make_user_message("a") | {"audio": "/w=="},
        DEFAULT_REPLY | {"signature": "/g=="},
        make_user_message("b"),
    ]


@pytest.mark.parametrize("end", [None, -2])
async def test_trimmed_history_continues_an_inactive_branch(chat, thread, end):
    ids = (await thread.append(*make_turns(5))).ids
    await thread.create_branch(make_user_message("other"), DEFAULT_REPLY, parent_id=ids[1])
    messages = [*make_turns(5)[4:end], make_user_message("a")]
    assert (await chat.post_completion(*messages)).status_code == 200
    assert await load_transcript(thread) == [*messages, DEFAULT_REPLY]
    assert [message.id for message in await thread.load()][:-2] == ids[4:end]


@pytest.mark.parametrize(("mode", "start"), [("history", 0), ("append", 1)])
async def test_clients_copy_finishes_a_draft(chat, thread, mode, start):
    await thread.append(make_user_message("a"))
    await thread.draft("d", make_assistant_message("Once upon a"))
    history = [make_user_message("a"), make_assistant_message("Once"), make_user_message("b")]
    await chat.post_completion(*history[start:], mode=mode)
    assert await load_transcript(thread) == [*history, DEFAULT_REPLY]
    assert ((await thread.get("d")).fields, await thread.drafts()) == ({"interrupted": True}, [])
