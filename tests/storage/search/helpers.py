"""Helpers that the search tests share."""

from tests.support.chats import make_assistant_message, make_user_message
from threadstore import Message
from threadstore.storage.search.segments import TermHashCache

SELECT_SEGMENT_CODES = "SELECT first_position, codes FROM threadstore_search_blocks ORDER BY 1"


async def append_texts(thread, **texts):
    """Append one user message per keyword argument, with the keyword as its id."""
    await thread.append(*(Message(make_user_message(text), id) for id, text in texts.items()))


async def search_ids(scope, query, limit=10, **options):
    """Search a store or a thread, and return the message id of each hit."""
    return [hit.message.id for hit in await scope.search(query, limit=limit, **options)]


def make_filler_messages(count):
    return [
        (make_user_message, make_assistant_message)[index % 2](f"Some small talk, number {index}.")
        for index in range(count)
    ]


def is_term_indexed(sql, term):
    return any(TermHashCache()[term] in bytes(codes) for _, codes in sql(SELECT_SEGMENT_CODES))
