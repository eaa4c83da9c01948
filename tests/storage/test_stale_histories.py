"""A stale client's history restores neither erased text nor a deleted thread, and duplicates no branch."""

from datetime import timedelta

import pytest

from tests.storage.erasure.helpers import (
    SECRET,
    find_tables_containing,
    load_ids,
    make_messages,
    make_transcript,
)
from tests.support.chats import make_system_message
from threadstore import Conflict, Message
from threadstore.storage import paths

PROMPT = make_system_message("Be brief.")


@pytest.mark.parametrize("prompts", [[], [PROMPT]])
@pytest.mark.parametrize("history", ["Xab", "Xc", "Xd"])
async def test_append_skips_an_erased_first_message_before_any_of_its_successors(
    thread, sql, prompts, history
):
    await thread.append(*prompts, *make_messages("Xab"))
    await thread.create_branch(*make_messages("c"), parent_id="X", activate=False)
    await thread.rewind("X")
    await thread.append(*make_messages("d"))
    await thread.create_branch(*make_messages("e"), parent_id=None)
    await thread.erase("X")
    fork = await thread.fork("fork")
    assert (await fork.append(*make_transcript(history))).skipped_ids == ["X"]
    assert find_tables_containing(sql) == []


@pytest.mark.parametrize("batch", ["X", "Xb", "Xz", "zX"])
async def test_append_stores_erased_content_without_its_neighbor(thread, batch):
    await thread.append(*make_messages("Xab"))
    await thread.erase("X")
    result = await thread.append(*make_transcript(batch))
    assert (result.inserted, result.skipped_ids) == (len(batch), [])


@pytest.mark.parametrize("displacement", ["save", "remove"])
async def test_erase_covers_equal_content_under_a_pruned_id(store, thread, sql, displacement):
    await thread.append(*make_messages("aX"))
    await (thread.save(make_messages("a")) if displacement == "save" else thread.remove("X"))
    await store.prune(versions_older_than=timedelta(0))
    await thread.append(Message(SECRET, "copy"))
    await thread.erase("copy")
    for target in (await thread.fork("fork"), thread):
        assert [match.status for match in await target.match_messages(make_messages("aX"))] == [
            "current",
            "erased",
        ]
        assert (await target.append(*make_messages("X"))).skipped_ids == ["X"]
        assert (await target.save(make_messages("aXb"))).skipped_ids == ["X"]
    assert find_tables_containing(sql) == []
    assert (await thread.append(Message(SECRET, "new"))).inserted == 1


@pytest.mark.parametrize("erased_ids", ["Xa", "aX"])
async def test_append_skips_a_history_of_only_erased_messages(thread, erased_ids):
    await thread.append(*make_messages("Xab"))
    for erased_id in erased_ids:
        await thread.erase(erased_id)
    assert (await thread.append(*make_transcript("Xa"))).skipped_ids == ["X", "a"]


async def test_erase_covers_an_equal_earlier_version_of_a_displaced_message(store, thread, sql):
    await thread.append(*make_messages("aXb"))
    await thread.edit("X", *make_transcript("e"))
    await thread.save([*make_messages("a"), Message(SECRET, "copy")])
    await thread.erase("copy")
    assert (await thread.save(make_messages("aXb"))).skipped_ids == ["X"]
    assert (await load_ids(thread), find_tables_containing(sql)) == ("ab", [])
    assert (await thread.get("X", include_branches=True)).data["content"] == "e"
    assert (await store.verify()).problems == []


async def test_erase_keeps_a_pruned_id_that_was_stored_again(store, thread):
    await thread.append(*make_messages("aX"))
    await thread.remove("X")
    await store.prune(versions_older_than=timedelta(0))
    await thread.append(*make_messages("X"), Message(SECRET, "copy"))
    await thread.erase("copy")
    assert (await thread.append(*make_messages("X"))).skipped_ids == []
    assert (await thread.save(make_messages("aXb"))).ids == list("aXb")


@pytest.mark.parametrize("history", ["Xa", "Xabz", "ab", "Xc", "de", "df"])
async def test_save_does_not_recreate_a_deleted_thread(thread, history):
    await thread.append(Message(PROMPT, "s"), *make_messages("Xab"))
    await thread.create_branch(*make_messages("c"), parent_id="X", activate=False)
    await thread.erase("X")
    await thread.create_branch(*make_messages("de"), parent_id="s")
    await thread.edit("e", *make_transcript("f"))
    await thread.delete()
    stale_history = [make_system_message("Another prompt."), *make_transcript(history)]
    with pytest.raises(Conflict, match="was deleted"):
        await thread.save(stale_history)
    assert await thread.info() is None

    await thread.save(make_messages("yz"))
    with pytest.raises(Conflict, match="was deleted"):
        await thread.save(stale_history)
    assert await load_ids(thread) == "yz"


async def test_save_of_a_reply_does_not_recreate_a_thread_that_had_only_its_question(thread):
    await thread.save(make_transcript("q"))
    await thread.delete()
    with pytest.raises(Conflict, match="was deleted"):
        await thread.save(make_transcript("qa"))


async def test_new_conversation_reuses_a_deleted_id(store, thread):
    for saves in (["ab"], ["ac"], ["a", "ab", "abc"]):
        for history in saves:
            await thread.save(make_messages(history))
        assert await load_ids(thread) == saves[-1]
        await thread.delete()
    for other_thread in (store.thread("other"), store.scoped("ann").thread(thread.id)):
        assert (await other_thread.save(make_transcript("ab"))).inserted == 2
    assert (await thread.save(make_transcript("ab"), expected_revision=0)).inserted == 2


@pytest.mark.parametrize("old_prompts", [[], [make_system_message("Old.")]])
async def test_save_with_a_new_system_message_returns_to_its_branch(thread, old_prompts):
    await thread.append(*old_prompts, *make_messages("ab"))
    await thread.create_branch(PROMPT, *make_messages("c"), parent_id=None)
    result = await thread.save([make_system_message("New."), *make_transcript("abd")])
    assert result.ids[1:3] == ["a", "b"]


@pytest.mark.parametrize("make_history", [make_messages, make_transcript])
async def test_save_that_creates_a_branch_reads_no_inactive_rows(thread, monkeypatch, make_history):
    async def record_rows(*arguments):
        rows = await read_branch_rows(*arguments)
        read_ids.extend(row.id for row in rows)
        return rows

    for history in ("abc", "abd", "aef"):
        await thread.save(make_messages(history))
    read_ids, read_branch_rows = [], paths.read_branch_rows
    monkeypatch.setattr(paths, "read_branch_rows", record_rows)
    await thread.save(make_history("ag"))
    assert read_ids == []
    assert (await thread.save(make_history("abd"))).ids == list("abd")


async def test_sibling_order_is_recorded_before_the_first_branch(thread):
    await thread.append(*make_messages("ab"))
    await thread.save(make_messages("acb"))
    await thread.remove("b")
    await thread.append(*make_messages("d"))
    await thread.create_branch(parent_id="a")
    await thread.append(*make_messages("b"))
    assert await thread.list_branch_points() == {"b": ["b", "c"]}


async def test_restore_returns_a_draft_to_its_parent(thread):
    await thread.append(*make_messages("abc"))
    await thread.draft("reply", SECRET)
    for removed_id in "cb":
        await thread.remove(removed_id)
    assert [draft.parent_id for draft in await thread.drafts()] == ["a"]
    await thread.draft("reply", SECRET)
    await thread.restore(1)
    assert [draft.parent_id for draft in await thread.drafts()] == ["c"]
