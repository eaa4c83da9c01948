import asyncio
import json
import time
from datetime import UTC, datetime, timedelta
from enum import StrEnum

import pytest
from openai.types.chat import ChatCompletionMessage
from pydantic import BaseModel

from tests.support.chats import load_transcript, make_assistant_message, make_user_message
from threadstore import Conflict, InvalidArgument, InvalidMessage, Message, Store

EDGE_CASE_MESSAGE = {
    "z": 1,
    "a": {"z": 2**64 + 1, "a": -(10**40), "floats": [1.0, 1e22, -0.0, 5e-324]},
    "nul": "a\0b",
    "half an emoji": "cut \ud83d",
    "\udc00": None,
    "escapes": '\\ud800 " \u2028 😀',
}


async def test_message_round_trips_exactly(thread):
    plain = {"z": 2**70, "a": "\0"}
    await thread.append(EDGE_CASE_MESSAGE)
    await thread.append(EDGE_CASE_MESSAGE, plain)
    assert json.dumps(await load_transcript(thread)) == json.dumps(
        [EDGE_CASE_MESSAGE, EDGE_CASE_MESSAGE, plain]
    )


async def test_write_result_has_revision_ids_and_counts(thread):
    first = await thread.append(make_user_message("one"), make_assistant_message("two"))
    second = await thread.append(make_user_message("one"))
    loaded = await thread.load()
    assert (first.revision, first.inserted, second.revision, second.inserted) == (1, 2, 2, 1)
    assert [message.id for message in loaded] == first.ids + second.ids
    assert loaded[0].version == loaded[2].version != loaded[1].version
    assert abs(loaded[0].created_at - datetime.now(UTC)) < timedelta(minutes=5)


async def test_envelope_id_takes_precedence_over_payload_id(thread):
    result = await thread.append(Message({"id": "inner"}, id="outer"), {"id": "own"}, {"id": ""}, {"id": 7})
    assert [result.ids[0], result.ids[1], result.ids[3]] == ["outer", "own", "7"]
    assert result.ids[2]
    assert await load_transcript(thread) == [{"id": "inner"}, {"id": "own"}, {"id": ""}, {"id": 7}]


async def test_retried_append_is_idempotent(thread):
    batch = [Message(make_user_message("hi"), id="a"), Message(make_assistant_message("hello"), id="b")]
    await thread.append(*batch)
    retried = await thread.append(*batch)
    extended = await thread.append(*batch, make_user_message("new"))
    assert (retried.revision, retried.inserted, retried.ids) == (1, 0, ["a", "b"])
    assert (extended.revision, extended.inserted) == (2, 1)


async def test_reused_id_with_different_content_raises_conflict(thread):
    await thread.append(Message(make_user_message("hi"), id="a"))
    with pytest.raises(Conflict, match="'a'"):
        await thread.append(make_user_message("fine"), Message(make_user_message("other"), id="a"))
    assert await load_transcript(thread) == [make_user_message("hi")]
    assert await thread.revision() == 1


async def test_message_ids_are_scoped_to_their_thread(store):
    for name in "ab":
        await store.thread(name).append(Message(make_user_message(name), id="same"))
    assert [await load_transcript(store.thread(name)) for name in "ab"] == [
        [make_user_message("a")],
        [make_user_message("b")],
    ]


async def test_order_does_not_depend_on_the_clock(thread, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)
    for number in range(100):
        await thread.append(make_user_message(str(number)))
    assert await load_transcript(thread) == [make_user_message(str(number)) for number in range(100)]


async def test_concurrent_batches_are_atomic_and_fail_independently(url, thread):
    await thread.append(Message(make_user_message("taken"), id="taken"))
    async with Store(url) as other_store:
        handles = [thread, other_store.thread(thread.id)]
        writes = [
            handles[n % 2].append(make_user_message(str(n)), make_assistant_message(str(n)))
            for n in range(40)
        ]
        writes.insert(
            20, thread.append(make_user_message("lost"), Message(make_user_message("other"), id="taken"))
        )
        results = await asyncio.gather(*writes, return_exceptions=True)
    assert isinstance(results.pop(20), Conflict)
    assert sorted(result.revision for result in results) == list(range(2, 42))
    texts = [message["content"] for message in await load_transcript(thread)][1:]
    assert texts[::2] == texts[1::2]
    assert sorted(texts[::2], key=int) == [str(n) for n in range(40)]


async def test_pydantic_models_keep_defaults_but_not_unset_nulls(thread):
    class CustomMessage(BaseModel):
        role: str = "user"
        content: str

    class Role(StrEnum):
        USER = "user"

    reply = ChatCompletionMessage(role="assistant", content=None)
    await thread.append(reply, CustomMessage(content="hi"), {"role": Role.USER, "content": "hi"})
    assert await load_transcript(thread) == [
        {"content": None, "role": "assistant"},
        make_user_message("hi"),
        make_user_message("hi"),
    ]


async def test_envelope_is_stored_separately_from_data(thread):
    await thread.append(
        Message(make_user_message("hi"), pinned=True, fields={"model": "m", "usage": {"in": 3}})
    )
    [loaded] = await thread.load()
    assert (loaded.data, loaded.pinned, loaded.fields) == (
        make_user_message("hi"),
        True,
        {"model": "m", "usage": {"in": 3}},
    )


async def test_20_megabyte_message_round_trips(thread):
    large = make_user_message("x" * 20 * 2**20)
    await thread.append(make_user_message("first"))
    await thread.append(large)
    assert (await load_transcript(thread))[1] == large


def make_nested_object(depth):
    value = {}
    for _ in range(depth):
        value = {"in": value}
    return value


async def test_invalid_message_is_rejected_with_its_cause_and_nothing_is_written(thread, sql):
    cyclic = {}
    cyclic["self"] = cyclic
    cases = [
        ("text", "Message 1 is of type str, not a JSON object"),
        ([make_user_message("a")], r"append\(\*messages\)"),
        ({"content": [{"score": float("nan")}]}, r"Message 1 .*content\[0\]\.score.* NaN"),
        ({"id": "m7", "blob": bytearray(b"x")}, "'m7'.*blob.*bytearray"),
        (ChatCompletionMessage(role="assistant", score=float("inf")), "score.*Infinity"),
        ({"map": {1: "a"}}, "key 1"),
        ({"n": 10**5000}, "digits"),
        (Message(make_user_message("a"), id="a\0b"), "NUL"),
        (Message(make_user_message("a"), id="x" * 513), "512 bytes"),
        (Message(make_user_message("a"), fields={"cost": float("inf")}), "cost.*Infinity"),
        ({"id": "first"}, "same id, 'first'"),
        (make_nested_object(300), "200 levels"),
        (cyclic, "contains itself"),
        (make_user_message("x" * 65 * 2**20), "limit is 67,108,864"),
    ]
    for invalid_message, cause in cases:
        with pytest.raises(InvalidMessage, match=cause):
            await thread.append(Message(make_user_message("fine"), id="first"), invalid_message)
        with pytest.raises(InvalidMessage, match=cause):
            await thread.save([Message(make_user_message("fine"), id="first"), invalid_message])
    assert sql("SELECT count(*) FROM threadstore_threads") == [(0,)]


async def test_invalid_thread_ids_are_rejected(store):
    for id, cause in [
        ("", "empty"),
        ("a\0", "NUL"),
        ("\ud800", "surrogate"),
        ("é" * 300, "too long"),
        (1, "int"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            store.thread(id)


async def test_mutating_a_message_during_its_write_has_no_effect(store, thread):
    message = make_user_message("as given")
    writes = [asyncio.create_task(write) for write in (thread.append(message), thread.draft("d", message))]
    await asyncio.sleep(0)
    message["content"] = "changed"
    await asyncio.gather(*writes)
    assert (
        await load_transcript(thread)
        == [draft.data for draft in await thread.drafts()]
        == [make_user_message("as given")]
    )


async def test_invalid_message_in_a_large_batch_is_reported_by_index(thread):
    batch = [{"role": "user", "content": str(number)} for number in range(1200)]
    with pytest.raises(InvalidMessage, match="Message 1200 "):
        await thread.append(*batch, {"score": float("nan")})
    with pytest.raises(InvalidMessage, match="Messages 0 and 1201 "):
        await thread.append({"id": "a"}, *batch, {"id": "a"})
    assert await thread.revision() == 0
