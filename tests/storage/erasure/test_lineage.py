"""An erase reaches the forks that inherited the message, whichever of their ancestors still exist."""

from datetime import timedelta

import pytest

from tests.storage.erasure.helpers import SECRET, find_tables_containing, load_ids, make_messages
from threadstore import Message, NotFound


@pytest.mark.parametrize("deleted_ids", [["root"], ["root", "child"], ["child", "root"]])
async def test_erase_in_a_deleted_thread_reaches_its_forks(store, sql, deleted_ids):
    root = store.thread("root")
    await root.append(*make_messages("aX"))
    await root.update(title="password is xyzzy")
    sibling, child = await root.fork("sibling"), await root.fork("child")
    await child.append(*make_messages("b"))
    grandchild = await child.fork("grandchild")
    for thread_id in deleted_ids:
        await store.thread(thread_id).delete()
    with pytest.raises(NotFound):
        await root.erase("b")  # The child wrote this message.
    await root.erase("X")
    assert [await load_ids(sibling), await load_ids(grandchild), await root.info()] == ["a", "ab", None]
    assert find_tables_containing(sql) == []
    assert (await store.verify()).problems == []


async def test_erase_in_a_deleted_fork_reaches_only_its_own_forks(store, thread):
    await thread.append(*make_messages("aX"))
    child = await thread.fork("child")
    sibling, grandchild = await thread.fork("sibling"), await child.fork("grandchild")
    await child.delete()
    with pytest.raises(NotFound):
        await store.scoped("ann").thread("child").erase("X")
    await child.erase("X")
    assert [await load_ids(checked) for checked in (thread, sibling, grandchild)] == ["aX", "aX", "a"]


async def test_erase_reaches_forks_after_the_thread_pruned_the_message(store, thread, sql):
    await thread.append(*make_messages("aX"))
    await thread.update(title="password is xyzzy")
    await thread.fork("fork")
    await thread.remove("X")
    await store.prune(versions_older_than=timedelta(0))
    await thread.erase("X")
    assert find_tables_containing(sql) == []


async def test_erase_in_a_deleted_thread_keeps_an_inherited_message_with_equal_content(thread):
    await thread.append(*make_messages("X"), Message(SECRET, "t"))
    fork = await thread.fork("fork")
    await fork.remove("X")
    await thread.delete()
    await thread.erase("X")
    assert await load_ids(fork) == await load_ids(fork, at=1) == "t"


async def test_deleting_the_last_fork_deletes_the_record_of_its_ancestors(thread, sql):
    await thread.append(*make_messages("a"))
    fork = await thread.fork("fork")
    await thread.delete()
    await fork.delete()
    assert find_tables_containing(sql, thread.id) == []
