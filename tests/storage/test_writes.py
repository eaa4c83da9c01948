"""A write stores the values that its arguments had when it started."""

import asyncio
from collections import OrderedDict

import pytest

from tests.support.chats import make_user_message
from threadstore import InvalidMessage, Message, estimate_tokens
from threadstore.concurrency import BATCH_SIZE


def make_nested_message():
    return make_user_message([{"type": "text", "text": "original"}])


@pytest.mark.parametrize("preceding_count", [0, BATCH_SIZE])
@pytest.mark.parametrize("method", ["append", "save", "create_branch"])
@pytest.mark.parametrize("mapping_type", [dict, OrderedDict])
async def test_write_ignores_later_mutation(thread, method, preceding_count, mapping_type):
    data, message = (
        mapping_type(make_nested_message()),
        Message(make_nested_message(), "m", fields={"tags": []}),
    )
    filler = make_user_message("filler")
    batch = [*[filler] * preceding_count, data, message]
    calls = {
        "append": lambda: thread.append(*batch),
        "save": lambda: thread.save(batch),
        "create_branch": lambda: thread.create_branch(*batch, parent_id=None),
    }
    task = asyncio.create_task(calls[method]())
    await asyncio.sleep(0)
    for mutated in (data, message.data):
        mutated["role"] = "assistant"
        mutated["content"][0]["text"] = "mutated " * 100
    message.fields["tags"].append("added")
    message.id, message.pinned = "other", True
    await task

    first, second = await thread.page(limit=2, newest_first=True, role="user")
    assert (first, second.data) == (
        Message(make_nested_message(), "m", fields={"tags": []}),
        make_nested_message(),
    )
    expected_tokens = preceding_count * estimate_tokens(filler) + 2 * estimate_tokens(make_nested_message())
    assert (await thread.info()).tokens == expected_tokens


async def test_large_write_names_an_invalid_message_by_its_index(thread):
    cyclic = make_user_message([])
    cyclic["content"].append(cyclic)
    for invalid, reason in ((cyclic, "contains itself"), (make_user_message(bytearray(b"x")), "bytearray")):
        with pytest.raises(InvalidMessage, match=f"Message {BATCH_SIZE + 1} .*{reason}"):
            await thread.append(*[make_user_message("filler")] * (BATCH_SIZE + 1), invalid)
    assert await thread.info() is None
