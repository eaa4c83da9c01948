"""Storage of a reply whose thread changes while the upstream generates it."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from tests.support.chats import load_transcript, make_assistant_message, make_turns, make_user_message
from tests.support.upstream import DEFAULT_REPLY, DONE, encode_event, make_chunk, make_stream_response

QUESTION, LATE_REPLY = make_user_message("a"), make_assistant_message("Late.")


@asynccontextmanager
async def pause_reply(chat, upstream):
    """Yield a streamed response that ends after the block."""
    resume_stream = asyncio.Event()
    upstream.script.append(
        make_stream_response(make_chunk(content="Late."), resume_stream, make_chunk("stop"), DONE)
    )
    async with chat.open_stream(*make_turns(1), QUESTION) as response:
        yield response
        resume_stream.set()
        await response.aread()


async def test_reply_extends_the_transcript_after_an_unrelated_write(chat, upstream, thread):
    async with pause_reply(chat, upstream) as response:
        await thread.pin((await thread.load())[0].id)
    assert "[DONE]" in response.text
    assert await load_transcript(thread) == [*make_turns(1), QUESTION, LATE_REPLY]


@pytest.mark.parametrize("change", ["displaced", "answered"])
async def test_late_reply_becomes_a_branch_under_its_question(chat, upstream, thread, change):
    async with pause_reply(chat, upstream) as response:
        question_id = (await thread.load())[-1].id
        if change == "displaced":
            await chat.post_completion(*make_turns(1), make_user_message("b"))
        else:
            await thread.append(DEFAULT_REPLY)
        expected_transcript = await thread.load()
    assert "[DONE]" in response.text
    *_, question, reply = await thread.load(leaf_id=response.headers["x-message-id"])
    assert (question.id, reply.data) == (question_id, LATE_REPLY)
    assert (await thread.load(), await thread.drafts()) == (expected_transcript, [])


@pytest.mark.parametrize("change", ["removed", "erased", "deleted", "recreated"])
async def test_reply_to_a_missing_question_gets_409(chat, upstream, thread, change):
    async with pause_reply(chat, upstream) as response:
        question_id = (await thread.load())[-1].id
        if change in ("removed", "erased"):
            await (thread.remove if change == "removed" else thread.erase)(question_id)
        else:
            await thread.delete()
        if change == "recreated":
            await thread.append(QUESTION)  # The new thread reaches the old one's revision.
        expected_transcript = await thread.load()
    assert '"status":409' in response.text
    assert await thread.load() == expected_transcript
    if change == "removed":
        await thread.restore(1)
        assert [leaf.data for leaf in await thread.list_leaves()] == [LATE_REPLY]
    assert (await thread.info() is None) == (change == "deleted")


async def test_reply_to_a_removed_question_is_billed_once(chat, upstream, store, thread):
    resume_stream, usage = asyncio.Event(), encode_event({"choices": [], "usage": {"prompt_tokens": 9}})
    upstream.script.append(
        make_stream_response(make_chunk(content="Late."), resume_stream, make_chunk("stop"), usage, DONE)
    )
    async with chat.open_stream(QUESTION) as response:
        await thread.remove((await thread.load())[0].id)
        resume_stream.set()
        await response.aread()
    assert [(total.call_count, total.input_tokens) for total in await store.get_usage()] == [(1, 9)]
