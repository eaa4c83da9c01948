"""Background indexing, and the limit on an owner's concurrent searches."""

import asyncio
import json

import pytest
from sqlalchemy.ext.asyncio import create_async_engine

from tests.storage.search.helpers import append_texts, is_term_indexed, search_ids
from tests.support.chats import make_user_message
from tests.support.servers import wait_until
from threadstore import Store
from threadstore.server import create_app
from threadstore.storage.search import service
from threadstore.transfer import import_threads


@pytest.fixture
def _fast_polling(monkeypatch):
    monkeypatch.setattr(service, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(service, "_IDLE_MICROSECONDS", 0)


@pytest.mark.usefixtures("_fast_polling")
async def test_background_indexing_starts_with_a_search_and_leaves_searches_nothing_to_write(
    url, sql, monkeypatch
):
    async with Store(url) as store:
        thread = store.scoped("ann").thread("t")
        await append_texts(thread, one="walrus")
        await thread.create_branch(make_user_message("zebra"), parent_id=None)
        await asyncio.sleep(0.05)
        assert (await store.get_search_status()).unindexed_thread_count == 1

        await store.search("anything")
        await wait_until(lambda: is_term_indexed(sql, "walrus") and is_term_indexed(sql, "zebra"))
        assert (await store.get_search_status()).unindexed_thread_count == 0
        monkeypatch.setattr(store._database, "write", None)
        assert await search_ids(thread, "walrus", include_branches=True) == ["one"]
    assert not [task for task in asyncio.all_tasks() if task.get_name().startswith("Background")]


@pytest.mark.usefixtures("_fast_polling")
async def test_a_corrupt_thread_is_logged_once_and_stops_no_other(url, sql, caplog):
    async with Store(url) as store:
        await append_texts(store.thread("bad"), bad="otter")
        await append_texts(store.thread("good"), good="walrus")
        sql("UPDATE threadstore_messages SET body = '{broken' WHERE id = 'bad'")
        await store.start_search_indexing()
        await wait_until(lambda: is_term_indexed(sql, "walrus"))
        await append_texts(store.thread("good"), later="zebra")
        await wait_until(lambda: is_term_indexed(sql, "zebra"))
    assert caplog.text.count("Indexing the thread 'bad' failed with CorruptData") == 1


@pytest.mark.usefixtures("_fast_polling")
async def test_a_running_server_indexes_without_a_search(sqlite_url):
    store = Store(sqlite_url)
    app = create_app(store, tokens={"token-for-this-test": "ann"})

    async def is_indexed():
        return (await store.get_search_status()).unindexed_thread_count == 0

    async with app.router.lifespan_context(app):
        await append_texts(store.scoped("ann").thread("t"), m="walrus")
        assert await wait_until(is_indexed)


async def test_an_import_builds_the_index(store, sql, tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps([make_user_message("walrus")]))
    await import_threads(store.scoped("ann"), tmp_path / "chat.json")
    assert is_term_indexed(sql, "walrus")


async def test_an_update_covers_every_owner_unless_the_store_is_scoped(store):
    for owner in ("ann", "bob", "cy"):
        await append_texts(store.scoped(owner).thread("t"), m="walrus")
    await store.scoped("ann").update_search_index()
    assert (await store.get_search_status()).unindexed_thread_count == 2
    assert (await store.scoped("bob").get_search_status()).unindexed_thread_count == 1
    await store.update_search_index()
    assert (await store.get_search_status()).unindexed_thread_count == 0


async def test_one_owners_searches_leave_connections_for_others(store, monkeypatch):
    for owner in ("ann", "bob"):
        await append_texts(store.scoped(owner).thread("t"), m="walrus")
    find_hits, may_finish, blocked_searches = service.Search.find_hits, asyncio.Event(), []

    async def block_search(search):
        if search._request.owner == "ann":
            blocked_searches.append(search)
            await may_finish.wait()
        return await find_hits(search)

    monkeypatch.setattr(service.Search, "find_hits", block_search)
    searches = asyncio.gather(*(search_ids(store.scoped("ann"), "walrus") for _ in range(12)))
    await wait_until(lambda: len(blocked_searches) == store._database.max_concurrency)
    assert await search_ids(store.scoped("bob"), "walrus") == ["m"]
    assert len(blocked_searches) == store._database.max_concurrency
    may_finish.set()
    assert await searches == [["m"]] * 12


async def test_a_bound_search_sees_its_transaction_and_leaves_its_settings(postgres_url):
    engine = create_async_engine(postgres_url.replace("postgresql:", "postgresql+asyncpg:"))
    async with Store(postgres_url) as store, engine.connect() as connection:
        bound_store = store.bind_session(connection)
        await append_texts(bound_store.thread("t"), m="walrus")
        assert await search_ids(bound_store, "walrus") == ["m"]
        assert (await connection.exec_driver_sql("SHOW enable_seqscan")).scalar() == "on"
        await connection.rollback()
        assert await store.search("walrus") == []
    await engine.dispose()
