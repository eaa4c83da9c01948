"""A thread that has a row of every kind that a tree can store."""

from datetime import timedelta

from tests.support.chats import make_assistant_message, make_user_message
from threadstore import Message


def make_message(message_id):
    """Return a message whose text is derived from its id. An id that starts with "q" is a user's."""
    make_data = make_user_message if message_id.startswith("q") else make_assistant_message
    return Message(make_data(f"text of {message_id}"), message_id)


async def build_small_tree(thread):
    """Store the transcript q1, a2, q3, and the inactive branch a1, q2 below q1."""
    await thread.append(*map(make_message, ("q1", "a1", "q2")))
    await thread.create_branch(make_message("a2"), make_message("q3"), parent_id="q1")
    return thread


async def build_full_tree(store, thread_id):
    """Store a fork of a deleted thread with pruned, hidden, erased and displaced messages, and a draft."""
    origin = store.thread(f"{thread_id}-origin")
    await origin.append(make_message("q1"), make_message("pruned"))
    thread = await origin.fork(thread_id)
    await origin.delete()
    await thread.create_branch(make_message("a1"), make_message("q2"), parent_id="q1")
    await store.prune(branches_older_than=timedelta(0))
    await thread.create_branch(make_message("hidden"), parent_id="q2", activate=False)
    await thread.rewind(to="a1")
    await thread.create_branch(make_message("erased"), make_message("q3"), parent_id="q1")
    image = {"role": "user", "parts": [{"inline_data": {"mime_type": "image/png", "data": b"\x89PNG\0\xff"}}]}
    await thread.create_branch(Message(image, "image", True, {"rating": 1}), parent_id=None, activate=False)
    await thread.switch_branch("a1")
    await thread.erase("erased")
    await thread.append(make_message("q4"))
    await thread.save([*map(make_message, ("q1", "a1", "q5"))])
    await thread.draft("draft", make_assistant_message("so"), parent_id="q3")
    return thread
