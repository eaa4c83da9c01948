"""A deleted thread's id can be used again, for anything but a stale copy of its conversation."""

import pytest

from threadstore import Conflict

GREETING = {"role": "assistant", "content": "How can I help?"}
QUESTION = {"role": "user", "content": "Where is my order?"}
REPLY = {"role": "assistant", "content": "Which one?"}


async def test_greeting_of_a_deleted_thread_can_start_the_next_conversation(thread):
    await thread.save([GREETING])
    await thread.delete()
    assert (await thread.save([GREETING, QUESTION])).inserted == 2


@pytest.mark.parametrize("revision", [0, 1])
async def test_error_names_the_revision_that_stores_the_opening_again(thread, revision):
    await thread.save([QUESTION, REPLY])
    await thread.delete()
    if revision:
        await thread.append(GREETING)
    with pytest.raises(Conflict, match=f"pass expected_revision={revision},"):
        await thread.save([QUESTION, REPLY])
    assert (await thread.save([QUESTION, REPLY], expected_revision=revision)).inserted == 2


async def test_opening_that_was_stored_again_can_be_cleared_and_saved(thread):
    await thread.save([QUESTION, REPLY])
    await thread.delete()
    await thread.append(QUESTION, REPLY)
    await thread.save([])
    await thread.save([QUESTION, REPLY])
    assert [message.data for message in await thread.load()] == [QUESTION, REPLY]
