"""A real PgBouncer in transaction mode, with fewer server connections than clients."""

import asyncio
import os
from contextlib import AsyncExitStack

import pytest

from tests.support.chats import load_transcript, make_turns, make_user_message
from tests.support.postgres_server import find_pgbouncer, run_pgbouncer
from threadstore import Compactor, Store, schema, summarize_oldest


@pytest.fixture(params=["", "?schema=chat"])
def url(request, postgres_server, postgres_url):
    if find_pgbouncer() is None:
        fail_or_skip = pytest.fail if os.environ.get("CI") else pytest.skip
        fail_or_skip("PgBouncer is not installed: there is no pgbouncer on the PATH or in /usr/sbin.")
    with run_pgbouncer(postgres_server) as port:
        yield postgres_url.replace(f":{postgres_server.port}/", f":{port}/") + request.param


async def test_concurrent_upgrades_and_a_downgrade_succeed(url):
    await asyncio.gather(*(schema.upgrade(url) for _ in range(4)))
    assert await schema.check(url) == []
    await schema.downgrade(url, "base")
    assert await schema.current(url) is None


async def test_concurrent_writes_reads_and_searches_succeed(store):
    async def write_and_search(thread):
        sent = make_turns(30)
        await thread.append(*sent)
        for number in range(3):
            sent.append(make_user_message(f"walrus{thread.id} number {number}"))
            await thread.append(sent[-1])
        await thread.save(sent[1:])
        assert await load_transcript(thread) == sent[1:]
        assert len(await thread.search(f"walrus{thread.id}")) == 3

    await asyncio.gather(*(write_and_search(store.thread(letter)) for letter in "abcdef"))
    assert len(await store.search("walrusc")) == 3
    assert await store.thread("c").delete()
    assert await store.search("walrusc") == []


async def test_concurrent_compactions_on_separate_stores_summarize_once(url, store, thread):
    requests = []

    async def summarize(request):
        requests.append(request)
        await asyncio.sleep(0.2)
        return "What came before."

    async def get_view_messages(store, id=thread.id):
        compactor = Compactor(2000, strategy=summarize_oldest(summarize))
        return (await compactor.context(store.thread(id))).messages

    await thread.append(*make_turns(25))
    async with AsyncExitStack() as stack:
        # Stores with different names share no in-process lock, like servers on separate machines.
        urls = [f"{url}{'&' if '?' in url else '?'}dbname=server{number}" for number in range(3)]
        stores = [await stack.enter_async_context(Store(store_url)) for store_url in urls]
        assert len(set(map(repr, stores))) == 3
        views = await asyncio.gather(*map(get_view_messages, stores))
    concurrent_requests = requests.copy()
    requests.clear()
    await store.thread("control").append(*make_turns(25))
    await get_view_messages(store, "control")
    assert concurrent_requests == requests
    assert views == [views[0]] * 3
    assert "What came before." in str(views[0])
