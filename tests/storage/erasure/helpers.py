"""Helpers that the erasure, deletion and retention tests share."""

import re

from tests.support.chats import make_turns, make_user_message
from threadstore import Compactor, Message, summarize_oldest
from threadstore.database.tables import SCHEMA

SECRET = make_user_message("my password is xyzzy")


def find_tables_containing(sql, text="xyzzy"):
    return [table for table in SCHEMA.tables if text in str(sql(f"SELECT * FROM {table}"))]


def make_transcript(letters):
    return [SECRET if letter == "X" else make_user_message(letter) for letter in letters]


def make_messages(letters):
    """Return one message per letter, with the letter as its id. X is `SECRET`."""
    return list(map(Message, make_transcript(letters), letters, strict=True))


async def load_ids(thread, **options):
    return "".join(message.id for message in await thread.load(**options))


async def create_summarized_thread(thread):
    await thread.append(Message(SECRET, "x"), *make_turns(30))
    strategy = summarize_oldest(lambda request: " ".join(re.findall("xyzzy", request.prompt)) or "nothing")
    compactor = Compactor(max_tokens=1500, strategy=strategy)
    assert "xyzzy" in (await compactor.context(thread)).summary
    return compactor
