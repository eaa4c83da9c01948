"""The first search of many short threads indexes them in shared transactions."""

import asyncio

import psycopg
import pytest

from tests.storage.search.helpers import (
    is_term_indexed,
    make_filler_messages,
)
from tests.storage.test_concurrent_writes import wait_until_blocked
from tests.storage.test_query_plans import QueryMeter
from tests.support.chats import make_user_message
from threadstore import Message, Store
from threadstore.storage.search import indexer

SELECT_SEGMENTS = (
    "SELECT thread_id, first_position, last_position, digest, checksum FROM threadstore_search_blocks"
)


async def create_short_threads(store, count):
    ids = [f"t{number}" for number in range(count)]
    await asyncio.gather(
        *(store.thread(id).append(Message(make_user_message(f"walrus {id}"), "m")) for id in ids)
    )
    return set(ids)


async def find_matching_threads(store):
    return {hit.thread for hit in await store.search("walrus", limit=999)}


def run_before_first_write(monkeypatch, store, change):
    """Call `change` between the first batch's read and its write."""
    write = store._database.write

    async def change_and_write(operation):
        monkeypatch.undo()
        await change()
        return await write(operation)

    monkeypatch.setattr(store._database, "write", change_and_write)


async def test_batch_indexing_matches_single_thread_indexing(store, sql, monkeypatch):
    ids = await create_short_threads(store, 25)
    await store.thread("long").append(*make_filler_messages(70), make_user_message("walrus"))
    await store.thread("empty").update(title="No messages")
    await store.scoped("ann").thread("t0").append(make_user_message("walrus"))
    commits, write = [], store._database.write
    monkeypatch.setattr(indexer, "_SHORT_THREADS_PER_WRITE", 10)
    monkeypatch.setattr(store._database, "write", lambda operation: commits.append(1) or write(operation))
    assert (await find_matching_threads(store), len(commits)) == (ids | {"long"}, 4)
    assert (await store.verify()).ok

    batch_segments = sorted(sql(SELECT_SEGMENTS))
    sql("DELETE FROM threadstore_search_blocks")
    assert (await store.verify(repair=True)).ok
    assert sorted(sql(SELECT_SEGMENTS)) == batch_segments


@pytest.mark.parametrize("change", ["erase", "edit", "replace", "search"])
async def test_a_thread_that_changes_during_a_batch_is_indexed_in_its_final_state(
    url, store, sql, monkeypatch, change
):
    ids, thread = await create_short_threads(store, 10), store.thread("t3")

    async def replace_thread():
        await thread.delete()
        await thread.append(make_user_message("otter"))

    async def search_in_other_process():
        async with Store(url) as other_store:
            await other_store.thread("t3").search("walrus")

    changes = {
        "erase": lambda: thread.erase("m"),
        "edit": lambda: thread.edit("m", make_user_message("otter")),
        "replace": replace_thread,
        "search": search_in_other_process,
    }
    run_before_first_write(monkeypatch, store, changes[change])
    assert await find_matching_threads(store) == (ids if change == "search" else ids - {"t3"})
    assert is_term_indexed(sql, "t3") == (change == "search")
    assert (await store.verify()).ok


async def test_a_batch_holds_no_lock_while_it_waits_for_another_thread(postgres_url):
    async with Store(postgres_url) as store:
        ids = await create_short_threads(store, 10)
        with psycopg.connect(postgres_url) as connection:
            connection.execute("SELECT FROM threadstore_threads WHERE thread_id = 't5' FOR UPDATE")
            search_task = asyncio.create_task(find_matching_threads(store))
            await wait_until_blocked(connection)
            connection.execute("SELECT FROM threadstore_threads FOR UPDATE NOWAIT")
        assert await search_task == ids


async def test_a_thread_whose_row_was_rebuilt_is_not_indexed_twice(store, sql):
    ids = await create_short_threads(store, 10)
    await find_matching_threads(store)
    sql("UPDATE threadstore_threads SET search_revision = NULL")
    assert await find_matching_threads(store) == ids
    assert (await store.verify()).ok


async def test_the_work_of_the_first_search_is_linear_in_the_thread_count(store):
    meter, work = QueryMeter(store._database), []
    for owner, count in (("ann", 30), ("bob", 150)):
        await create_short_threads(store.scoped(owner), count)
        meter.cost = 0
        await store.scoped(owner).search("otter")
        work.append(meter.cost / count)
    assert work[1] < 2 * work[0]
