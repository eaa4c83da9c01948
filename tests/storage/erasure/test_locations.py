"""A history without ids does not restore an erased message, whichever path led to it at the time."""

from datetime import timedelta

import pytest

from tests.storage.erasure.helpers import (
    SECRET,
    find_tables_containing,
    make_messages,
    make_transcript,
)
from tests.support.chats import make_user_message


async def remove_and_restore_question(thread):
    await thread.remove("q")
    await thread.erase("X")
    await thread.restore(1)


async def remove_and_store_question_again(thread):
    await thread.remove("q")
    await thread.erase("X")
    await thread.create_branch(*make_messages("q"), parent_id="a")


async def edit_question_and_branch(thread):
    await thread.edit("q", make_user_message("edited"))
    await thread.create_branch(*make_messages("b"), parent_id="a")
    await thread.erase("X")


async def remove_all_predecessors(thread):
    await thread.remove("q")
    await thread.remove("a")
    await thread.erase("X")


@pytest.mark.parametrize("cleanup", [None, "prune", "fork"])
@pytest.mark.parametrize(
    "change_thread",
    [
        remove_and_restore_question,
        remove_and_store_question_again,
        edit_question_and_branch,
        remove_all_predecessors,
    ],
)
async def test_stale_history_does_not_restore_the_message(store, thread, sql, change_thread, cleanup):
    await thread.append(*make_messages("aqX"))
    await change_thread(thread)
    if cleanup == "prune":
        await store.prune(versions_older_than=timedelta(0))
    if cleanup == "fork":
        thread = await thread.fork("fork")
    history = [{"role": "system", "content": "New prompt."}, *make_transcript("aqX")]
    assert (await thread.match_messages(history))[-1].status == "erased"
    assert (await thread.save(history)).skipped_ids == ["X"]
    assert (await thread.append(*history[-2:])).skipped_ids == ["X"]
    assert find_tables_containing(sql) == []
    assert (await thread.save([*make_transcript("aqcd"), SECRET])).skipped_ids == []
    assert (await thread.load())[-1].data == SECRET


async def test_location_of_a_message_that_was_never_active(thread, sql):
    await thread.append(*make_messages("aqb"))
    await thread.create_branch(*make_messages("X"), parent_id="q", activate=False)
    await thread.remove("q")
    await thread.erase("X")
    await thread.restore(1)
    assert (await thread.save(make_transcript("aqX"))).skipped_ids == ["X"]
    assert find_tables_containing(sql) == []


async def test_location_of_an_earlier_copy_under_another_id(thread, sql):
    await thread.save(make_transcript("bX"))
    await thread.save(make_transcript("cde"))
    await thread.append(*make_messages("X"))
    await thread.erase("X")
    assert (await thread.save(make_transcript("bX"))).skipped_ids == ["X"]
    assert find_tables_containing(sql) == []


async def test_equal_pair_at_the_same_depth_of_a_later_window_is_new(thread):
    await thread.append(*make_messages("aqXbc"))
    await thread.erase("X")
    await thread.save(make_messages("c"))
    assert (await thread.save(make_transcript("cqX"))).skipped_ids == []
