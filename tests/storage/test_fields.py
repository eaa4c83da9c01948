"""`update_fields` merges in place, and a later write of a loaded message does not undo it."""

import asyncio

import pytest

from threadstore import InvalidMessage, Message, NotFound

HELLO = {"role": "user", "content": "Hello."}
REPLY = {"role": "assistant", "content": "Hi."}


async def test_merge_changes_no_revision_or_order(store, thread):
    await thread.append(Message(HELLO, "hello", fields={"model": "a", "draft": True, "note": None}))
    await thread.create_branch(Message(REPLY, "inactive"), parent_id=None, activate=False)
    before = await thread.info()

    merged = await thread.update_fields({"rating": 5, "draft": None}, "hello")
    await thread.update_fields({"rating": 1}, "inactive")
    await asyncio.gather(*(thread.update_fields({key: 1}) for key in "abcd"))

    assert merged == (await thread.get("hello")).fields == {"model": "a", "note": None, "rating": 5}
    assert (await thread.get("inactive", include_branches=True)).fields == {"rating": 1}
    after = await thread.info()
    assert after.fields == dict.fromkeys("abcd", 1)
    assert (after.revision, after.updated_at) == (before.revision, before.updated_at)
    assert (await store.stats()).superseded == 0


async def test_invalid_arguments_write_nothing(thread):
    with pytest.raises(NotFound, match="'missing'"):
        await thread.update_fields({"rating": 5}, "missing")
    for fields in (None, [], {"rating": float("nan")}):
        with pytest.raises(InvalidMessage, match="fields"):
            await thread.update_fields(fields)

    assert await thread.info() is None


@pytest.mark.parametrize("padding_count", [0, 450])
async def test_save_writes_only_changed_fields(thread, padding_count):
    await thread.append(Message(HELLO, "a", fields={"x": 1}), Message(REPLY, "b", fields={"x": 1, "y": 1}))
    await thread.append(Message(HELLO, "c"), *[REPLY] * padding_count)
    loaded = await thread.load()
    for message_id in "abc":
        await thread.update_fields({"rating": 5, "x": 2}, message_id)
    loaded[1].fields = {"x": 1, "z": 3}

    result = await thread.save([*loaded, REPLY])

    assert (result.updated, result.inserted) == (1, 1)
    rated = {"rating": 5, "x": 2}
    assert [message.fields for message in await thread.slice(0, 3)] == [rated, rated | {"z": 3}, rated]


async def test_edit_keeps_rating_and_other_thread_takes_loaded_fields(store, thread):
    await thread.append(Message(HELLO, "a", fields={"x": 1}))
    await (other := store.thread("other")).append(Message(HELLO, "a"))
    message = await thread.get("a")
    await thread.update_fields({"rating": 5}, "a")
    message.data["content"] = "Hello again."

    await thread.edit("a", message)
    await other.save([message])

    assert (await thread.get("a")).fields == {"x": 1, "rating": 5}
    assert (await other.get("a")).fields == {"x": 1}
