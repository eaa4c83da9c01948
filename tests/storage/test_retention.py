"""`prune` and `delete_all` destroy only what has expired."""

import asyncio
from datetime import timedelta

import pytest

from tests.storage.erasure.helpers import (
    SECRET,
    create_summarized_thread,
    find_tables_containing,
    load_ids,
    make_messages,
    make_transcript,
)
from tests.storage.search.helpers import is_term_indexed
from tests.support.chats import load_transcript, make_user_message
from threadstore import Conflict, InvalidArgument, NotFound, Pruned

ZERO_AGE = timedelta(0)


async def test_pruning_versions_deletes_displaced_branches_and_keeps_explicit_ones(store, thread, sql):
    await thread.save(make_messages("abX"))
    await thread.save(make_messages("ac"))
    await thread.create_branch(*make_messages("d"), parent_id="b", activate=False)
    await thread.create_branch(*make_messages("e"), parent_id="a")
    await thread.search("xyzzy", include_branches=True)
    assert await store.prune(versions_older_than=timedelta(days=1)) == Pruned(0, 0)
    assert await store.prune(versions_older_than=ZERO_AGE) == Pruned(0, 1)
    assert [await load_ids(thread, leaf_id=id) for id in "cde"] == ["ac", "abd", "ae"]
    assert find_tables_containing(sql) == []
    assert not is_term_indexed(sql, "xyzzi")
    assert (await store.verify()).problems == []


async def test_pruning_branches_keeps_recent_ones_and_their_ancestors(store, thread, sql):
    await thread.append(*make_messages("abX"))
    await thread.create_branch(*make_messages("c"), parent_id="a")
    sql("UPDATE threadstore_branches SET updated_at = 1")
    await thread.create_branch(*make_messages("d"), parent_id="b", activate=False)
    await thread.create_branch(*make_messages("e"), parent_id="a")
    await thread.search("xyzzy", include_branches=True)
    assert is_term_indexed(sql, "xyzzi")
    assert await store.scoped("ann").prune(branches_older_than=ZERO_AGE) == Pruned(0, 0, 0)
    assert await store.prune(branches_older_than=timedelta(days=1)) == Pruned(0, 0, 1)
    assert not is_term_indexed(sql, "xyzzi")
    assert find_tables_containing(sql) == []
    assert [await load_ids(thread, leaf_id="d"), await load_ids(thread, at=2)] == ["abd", "ac"]
    for read_pruned in (thread.load(at=1), thread.restore(1), thread.switch_branch("X")):
        with pytest.raises(NotFound):
            await read_pruned
    assert await store.prune(branches_older_than=ZERO_AGE) == Pruned(0, 0, 3)
    assert (await load_ids(thread), await thread.list_branch_points()) == ("ae", {})
    assert (await store.verify()).problems == []


async def test_pruning_versions_deletes_the_branches_that_a_rewind_hid(store, thread, sql):
    await thread.append(*make_messages("abX"))
    await thread.create_branch(*make_messages("c"), parent_id="b")
    await thread.rewind("a")
    assert await store.prune(versions_older_than=ZERO_AGE) == Pruned(0, 3)
    assert find_tables_containing(sql) == sql("SELECT id FROM threadstore_nodes") == []
    assert (await store.verify()).problems == []


async def test_invalid_branch_age_is_rejected_before_anything_is_deleted(store, thread):
    await thread.append(*make_messages("a"))
    with pytest.raises(InvalidArgument, match=r"branches_older_than .* not 30"):
        await store.prune(threads_older_than=ZERO_AGE, branches_older_than=30)
    assert await load_ids(thread) == "a"


async def test_delete_all_deletes_all_data_of_one_owner(store, sql):
    ann = store.scoped("ann")
    await asyncio.gather(*(ann.thread(f"t{number}").append(SECRET) for number in range(55)))
    await ann.metadata.set("n", "k", "xyzzy")
    await store.thread("t0").append(make_user_message("kept"))
    assert await ann.search("xyzzy")
    assert await ann.delete_all() == 55
    assert find_tables_containing(sql) == find_tables_containing(sql, "'ann'") == []
    assert await load_transcript(store.thread("t0")) == [make_user_message("kept")]


async def test_prune_deletes_idle_threads(store, sql):
    for thread in (store.thread("old"), store.thread("new"), store.scoped("ann").thread("old")):
        await thread.append(make_user_message("hi"))
    sql("UPDATE threadstore_threads SET updated_at = 1 WHERE thread_id = 'old'")
    assert await store.prune() == await store.prune(timedelta.max) == Pruned(0, 0)
    assert await store.prune(threads_older_than=timedelta(days=30)) == Pruned(1, 0)
    assert [info.id for checked in (store, store.scoped("ann")) for info in await checked.threads()] == [
        "new",
        "old",
    ]
    with pytest.raises(InvalidArgument):
        await store.prune(timedelta(days=-1))


async def test_pruned_revision_raises_not_found(store, thread, sql):
    ids = (await thread.append(*make_transcript("aXb"))).ids
    stale_messages = await thread.load()
    await thread.remove(ids[1])
    sql("UPDATE threadstore_superseded SET superseded_at = 1")
    await thread.edit(ids[0], make_user_message("A"))
    assert await store.prune(versions_older_than=timedelta(days=1)) == Pruned(0, 1)
    await thread.append(make_user_message("c"))
    assert await load_transcript(thread, at=2) == make_transcript("ab")
    assert [entry.revision for entry in await thread.log()] == [4, 3]
    for attempt in (thread.load(at=1), thread.restore(1)):
        with pytest.raises(NotFound, match="pruned"):
            await attempt
    current = await thread.load()
    with pytest.raises(Conflict, match="pruned"):
        await thread.save([current[0], stale_messages[1], *current[1:]])
    assert find_tables_containing(sql) == []


async def test_pruning_versions_deletes_only_their_summaries(store, sql):
    edited, intact = store.thread("edited"), store.thread("intact")
    await create_summarized_thread(edited)
    await edited.edit("x", make_user_message("redacted"))
    await store.prune(versions_older_than=ZERO_AGE)
    assert find_tables_containing(sql) == []
    compactor = await create_summarized_thread(intact)
    await intact.remove((await intact.append(make_user_message("oops"))).ids[0])
    await store.prune(versions_older_than=ZERO_AGE)
    assert (await compactor.context(intact)).from_checkpoint
    assert "xyzzy" in (await compactor.compactions(intact))[-1].summary
