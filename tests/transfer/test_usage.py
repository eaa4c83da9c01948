"""Usage in exports and imports."""

import pytest

from tests.support.chats import make_user_message
from threadstore import InvalidMessage, Store, Usage
from threadstore.transfer import import_threads

GROUPS = ["owner", "thread", "model", "day", "purpose"]


async def test_usage_is_imported_once_even_without_its_thread(store, write_input_file, export_to_string):
    await store.scoped("ann").thread("t").append(make_user_message("hi"))
    calls = [("ann", "t"), ("ann", "t"), ("ann", "deleted"), ("ann", None), ("bob", "t")]
    for count, (owner, thread_id) in enumerate(calls, 1):
        usage = Usage(input_tokens=9 * count, cached_input_tokens=2, output_tokens=count)
        await store.scoped(owner).record_usage(usage, model=thread_id, thread=thread_id)
    expected_totals = await store.get_usage(GROUPS, all_owners=True)
    text = await export_to_string(store)
    one_thread_text = await export_to_string(store.scoped("ann"), threads=["t"])

    for owner in ("ann", "bob"):
        await store.scoped(owner).delete_all()
    for expected_thread_count in (1, 0):
        assert (await import_threads(store, write_input_file(text))).threads == expected_thread_count
        assert await store.get_usage(GROUPS, all_owners=True) == expected_totals

    async with Store(":memory:") as target:
        await import_threads(target.scoped("eve"), write_input_file(one_thread_text))
        [total] = await target.get_usage(["owner", "thread"], all_owners=True)
        assert (total.owner, total.thread, total.output_tokens) == ("eve", "t", 3)
        modified_text = text.replace('"cached_input_tokens":2', '"cached_input_tokens":-2')
        with pytest.raises(InvalidMessage, match="'cached_input_tokens' must be from 0"):
            await import_threads(target, write_input_file(modified_text))
