"""Builders and readers for tests of branches, in which a message's id is also its text."""

from tests.support.chats import make_user_message
from threadstore import Message


def make_messages(ids):
    return [Message(make_user_message(message_id), message_id) for message_id in ids]


async def load_ids(thread, **options):
    return "".join(message.id for message in await thread.load(**options))


async def list_sibling_ids(thread, message_id):
    return "".join(message.id for message in await thread.list_siblings(message_id))


async def create_tree(thread):
    """Store the paths `abc` (active), `abd` and `aef`, in the revisions 1 to 4."""
    await thread.append(*make_messages("abc"))
    await thread.create_branch(*make_messages("d"), parent_id="b")
    await thread.create_branch(*make_messages("ef"), parent_id="a")
    await thread.switch_branch("c")
