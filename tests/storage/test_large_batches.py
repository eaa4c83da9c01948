"""A batch of more than `BATCH_SIZE` messages is validated from a copy, whose JSON is encoded lazily."""

import pytest

from threadstore.concurrency import BATCH_SIZE


@pytest.mark.parametrize("method_name", ["append", "save"])
async def test_large_batch_with_nested_values_is_stored(thread, method_name):
    messages = [
        {"role": "user", "content": [{"type": "text", "text": str(index)}], "name": None}
        for index in range(BATCH_SIZE + 1)
    ]
    await (thread.append(*messages) if method_name == "append" else thread.save(messages))
    assert [message.data for message in await thread.load()] == messages
