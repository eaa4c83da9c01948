import pytest

from tests.support.chats import load_transcript, make_assistant_message, make_user_message
from threadstore import Compactor, Conflict, Message, Store


@pytest.fixture
async def letter_thread(thread):
    await thread.append(*(Message(make_user_message(id), id) for id in "abc"))
    return thread


async def test_edit_keeps_the_envelope_unless_given_one(letter_thread):
    created_at = (await letter_thread.get("b")).created_at
    await letter_thread.edit("b", Message(make_user_message("b"), pinned=True, fields={"stars": 5}))
    await letter_thread.edit("b", make_user_message("B"))
    await letter_thread.unpin("b")
    await letter_thread.save([await letter_thread.get(id) for id in "bca"])
    await letter_thread.remove("b")
    versions = await letter_thread.versions("b")
    assert [(m.data["content"], m.pinned, m.fields) for m in versions] == [
        ("b", False, {}),
        ("b", True, {"stars": 5}),
        ("B", True, {"stars": 5}),
        ("B", False, {"stars": 5}),
    ]
    assert {message.created_at for message in versions} == {created_at}
    assert len(await letter_thread.versions("a")) == 1


async def test_no_op_write_creates_no_revision(letter_thread):
    for change in (
        letter_thread.edit("a", make_user_message("a")),
        letter_thread.unpin("a"),
        letter_thread.rewind("c"),
        letter_thread.restore(1),
    ):
        assert (await change).revision == 1


async def test_every_write_checks_expected_revision(letter_thread):
    writes = [
        ("append", make_user_message("d")),
        ("edit", "a", make_user_message("A")),
        ("pin", "a"),
        ("unpin", "a"),
    ]
    writes += [("remove", "b"), ("rewind", "a"), ("restore", 1), ("erase", "c")]
    for revision, (name, *arguments) in enumerate(writes, 1):
        with pytest.raises(Conflict, match=f"at revision {revision}"):
            await getattr(letter_thread, name)(*arguments, expected_revision=revision - 1)
        assert (
            await getattr(letter_thread, name)(*arguments, expected_revision=revision)
        ).revision == revision + 1


async def test_view_reflects_every_change_immediately(letter_thread):
    compactor = Compactor(max_tokens=10_000)
    for name, *arguments in [
        ("edit", "a", make_user_message("A")),
        ("remove", "b"),
        ("rewind", "a"),
        ("restore", 1),
        ("erase", "b"),
    ]:
        await compactor.context(letter_thread)
        await getattr(letter_thread, name)(*arguments)
        assert (await compactor.context(letter_thread)).messages == await load_transcript(letter_thread)


async def test_draft_is_overwritten_and_survives_a_restart(url, thread, sql):
    await thread.append(make_user_message("hi"))
    for length in range(1, 6):
        await thread.draft("reply", make_assistant_message("hello"[:length]))
    async with Store(url) as reopened_store:
        [draft] = await reopened_store.thread(thread.id).drafts()
    assert (draft.id, draft.data, draft.unfinished) == ("reply", make_assistant_message("hello"), True)
    assert (await thread.revision(), await load_transcript(thread)) == (1, [make_user_message("hi")])
    assert sql("SELECT count(*) FROM threadstore_superseded") == [(0,)]


async def test_writing_a_message_deletes_the_draft_with_its_id(thread):
    for id in "abcd":
        await thread.draft(id, make_assistant_message("hel"))
    await thread.append(Message(make_assistant_message("hello"), id="a"))
    await thread.append(Message(make_assistant_message("hello"), id="b"))
    await thread.save([*await thread.load(), Message(make_assistant_message("hello"), id="c")])
    assert [draft.id for draft in await thread.drafts()] == ["d"]
    await thread.discard_draft("d")
    assert await thread.drafts() == []
    assert await load_transcript(thread) == [make_assistant_message("hello")] * 3


async def test_draft_cannot_replace_a_finished_message(thread):
    await thread.append(Message(make_assistant_message("hello"), id="reply"))
    with pytest.raises(Conflict, match="finished"):
        await thread.draft("reply", make_assistant_message("hel"))
