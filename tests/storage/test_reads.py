"""Loading a transcript, which SQLite does in batches if it is long, and snapshots and pinned messages."""

import pytest

from tests.support.chats import make_user_message
from threadstore import Conflict, CorruptData, InvalidArgument, Message, Thread, ThreadSnapshot
from threadstore.storage import reads

EDGE_CASE_IDS = ("a,b", 'line\nbreak "quoted"', "\\", "日本語", "7")


def make_long_transcript():
    messages = [Message(make_user_message(f"{n}\n\0,é"), f"m{n}", created_us=n) for n in range(1001)]
    for index, id in zip((0, 399, 400, 700, 1000), EDGE_CASE_IDS, strict=True):
        messages[index] = Message(
            {"n": 10**30, "a": [1.5]}, id, index % 2 == 0, {"at": index} if index else {}, None, index
        )
    return messages


def describe_messages(messages):
    return [
        (repr(message), message.version, message.created_us, type(message.pinned)) for message in messages
    ]


async def test_batch_load_matches_row_by_row_iteration(store, thread, monkeypatch):
    messages = make_long_transcript()
    await thread.append(*messages)
    paged = [message async for message in thread.iterate()]
    if store._database.kind == "sqlite":
        monkeypatch.delattr(reads, "read_transcript_rows")
    loaded = await thread.load()
    assert loaded == messages
    assert describe_messages(loaded) == describe_messages(paged)
    assert len({id(message.fields) for message in loaded}) == len(loaded)

    await thread.append(make_user_message("since"))
    with pytest.raises(Conflict):
        await thread.save(loaded)


async def test_long_thread_loads_lone_surrogates_and_earlier_revisions(thread):
    messages = make_long_transcript()
    await thread.append(*messages)
    await thread.edit("m500", make_user_message("\ud83d"))
    assert (await thread.load())[500].data == make_user_message("\ud83d")
    assert await thread.load(at=1) == messages


@pytest.mark.parametrize(
    "corruption", ["body = ''", "body = '{} {}'", "body = '[1]'", "body = '{'", "fields = ''"]
)
async def test_corrupt_row_in_a_long_thread_is_reported_by_id(thread, sql, corruption):
    await thread.append(*make_long_transcript())
    sql(f"UPDATE threadstore_messages SET {corruption} WHERE id = 'm500'")
    with pytest.raises(CorruptData, match="m500"):
        await thread.load()


async def test_missing_row_in_a_long_thread_raises_corrupt_data(thread, sql):
    await thread.append(*make_long_transcript())
    sql("DELETE FROM threadstore_messages WHERE id = 'm500'")
    with pytest.raises(CorruptData, match="message_count is 1001, but the query returned 1000 rows"):
        await thread.load()


async def test_corrupt_version_does_not_misalign_other_messages(thread, sql):
    await thread.append(*make_long_transcript())
    sql("UPDATE threadstore_messages SET version = 'a,b' WHERE id = 'm500'")
    assert describe_messages(await thread.load()) == describe_messages(await thread.slice(0))


@pytest.mark.parametrize("start", [None, 0, 1, -1, -5, 3])
async def test_snapshot_has_the_requested_messages_and_their_revision(thread, start):
    assert await thread.load_snapshot(start) == ThreadSnapshot([], 0, 0)
    for text in "abc":
        await thread.append(make_user_message(text))
    messages = await thread.load()
    expected = ThreadSnapshot(messages[start:], 3, messages[0].origin.incarnation)
    assert await thread.load_snapshot(start) == expected


async def test_snapshot_distinguishes_an_emptied_thread_from_a_recreated_one(thread):
    await thread.append(make_user_message("a"))
    first = await thread.load_snapshot()
    await thread.save([])
    assert await thread.load_snapshot() == ThreadSnapshot([], 2, first.incarnation)
    await thread.delete()
    await thread.append(make_user_message("a"))
    recreated = await thread.load_snapshot()
    assert recreated.revision == first.revision
    assert recreated.incarnation not in (0, first.incarnation)
    with pytest.raises(InvalidArgument, match=r"^start must be an integer or None, not '1'"):
        await thread.load_snapshot("1")


async def test_snapshot_is_consistent_with_an_append_that_follows_an_empty_read(thread, monkeypatch):
    original_slice = Thread.slice

    async def read_slice_then_append(self, start):
        messages = await original_slice(self, start)
        await self.append(Message(make_user_message("concurrent"), "m0"))
        return messages

    monkeypatch.setattr(Thread, "slice", read_slice_then_append)
    snapshot = await thread.load_snapshot(-1)
    assert ([message.id for message in snapshot.messages], snapshot.revision) == (["m0"], 1)


async def test_snapshot_of_a_thread_with_missing_rows_terminates(thread, sql):
    await thread.append(make_user_message("a"))
    sql("DELETE FROM threadstore_messages")
    assert (await thread.load_snapshot(-1)).messages == await thread.slice(-1) == []
    with pytest.raises(CorruptData, match="message_count is 1"):
        await thread.load_snapshot()


async def test_pinned_messages_are_listed_in_order_and_cannot_replace_the_transcript(store, thread):
    assert await thread.pinned() == []
    await store.thread("other").append(Message(make_user_message("Not mine."), pinned=True))
    await thread.append(*(Message(make_user_message(id), id, pinned=id == "c") for id in "abcd"))
    await thread.pin("a")
    pinned = await thread.pinned()
    assert pinned == [Message(make_user_message(id), id, pinned=True) for id in "ac"]
    with pytest.raises(Conflict):
        await thread.save(pinned)


async def test_corrupt_row_error_names_the_message_and_thread(thread, sql):
    [id] = (await thread.append(make_user_message("hi"))).ids
    sql("UPDATE threadstore_messages SET body = '{broken'")
    with pytest.raises(CorruptData, match=f"{id}.*support-42"):
        await thread.load()
