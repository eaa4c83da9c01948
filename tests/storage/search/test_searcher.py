"""Running a search: hits, owner isolation, and agreement between the databases."""

import random

import pytest

from tests.storage.search.helpers import append_texts, search_ids
from tests.storage.test_query_plans import QueryMeter
from threadstore import Store
from threadstore.storage.search import indexer


async def test_a_hit_has_its_thread_id_and_a_snippet_of_the_match(store, thread):
    await append_texts(thread, long="padding " * 200 + "the\x1b\nwalrus sleeps " + "padding " * 200)
    [hit] = await store.search("walrus")
    assert (hit.thread, hit.message) == (thread.id, (await thread.load())[0])
    assert hit.score > 0
    assert not hit.message.origin.whole
    assert "padding the walrus sleeps padding" in hit.snippet
    assert len(hit.snippet) < 250


async def test_another_owners_messages_affect_neither_hits_nor_scores(store):
    ana, ben = store.scoped("ana"), store.scoped("ben")
    await append_texts(ana.thread("t"), one="walrus", two="zebra", three="zebra")
    expected_hits = await ana.search("walrus zebra")
    await append_texts(ben.thread("t"), **{f"m{index}": "walrus" for index in range(30)})
    assert len(await search_ids(ben, "walrus zebra", limit=99)) == 30
    assert await ana.search("walrus zebra") == expected_hits
    assert await store.search("walrus") == []


async def test_both_databases_return_the_same_hits(sqlite_url, postgres_url, monkeypatch):
    monkeypatch.setattr("threadstore.storage.search.retrieval._SEGMENTS_PER_READ", 2)
    results = []
    for url in (sqlite_url, postgres_url):
        rng, vocabulary = random.Random(4), [f"w{index}" for index in range(60)]
        async with Store(url) as store:
            for id, message_count in {"b": 200, "a": 70, "B": 5}.items():
                texts = {
                    f"m{index}": " ".join(rng.choices(vocabulary, k=5)) for index in range(message_count)
                }
                await append_texts(store.thread(id), **texts)
            queries = [" ".join(rng.choices(vocabulary, k=index % 3 + 1)) for index in range(9)]
            results.append(
                [
                    [(hit.thread, hit.message.id, hit.score) for hit in await scope.search(query)]
                    for query in queries
                    for scope in (store, store.thread("b"))
                ]
            )
    assert all(results[0])
    assert results[0] == results[1]


async def test_the_best_match_is_found_in_any_segment(store, monkeypatch):
    monkeypatch.setattr("threadstore.storage.search.retrieval._SEGMENTS_PER_READ", 2)
    for number in range(12):
        await append_texts(
            store.thread(f"a{number}"), one="red", **{f"m{index}": "talk" for index in range(9)}, two="lamp"
        )
    await append_texts(store.thread("z"), best="red lamp")
    assert await search_ids(store, "red lamp", limit=1) == ["best"]


async def test_a_long_thread_ranks_common_and_rare_words_like_a_short_one(thread, monkeypatch):
    rng = random.Random(5)
    texts = {f"m{index}": " ".join(rng.choices(["red", "lamp", "talk"], k=3)) for index in range(300)}
    await append_texts(thread, **texts, rare="walrus")
    queries = ["walrus", "walrus red lamp"]
    expected_ids = [await search_ids(thread, query, limit=400) for query in queries]
    assert expected_ids[0] == expected_ids[1][:1] == ["rare"]
    assert len(expected_ids[1]) == 1 + sum(text != "talk talk talk" for text in texts.values())
    monkeypatch.setattr("threadstore.storage.search.retrieval._SEGMENTS_PER_READ", 2)
    assert [await search_ids(thread, query, limit=400) for query in queries] == expected_ids


async def test_a_search_of_all_threads_does_not_read_unchanged_threads(store, thread, sql):
    await append_texts(thread, one="walrus")
    for _ in range(7):  # PostgreSQL caches generic plans while the tables are small.
        await store.search("walrus")
    sql("""
        WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 9000)
        INSERT INTO threadstore_threads (owner, thread_id, incarnation_id, revision, rewritten, message_count,
            tokens, prefix_hash, last_position, created_at, updated_at, search_revision)
        SELECT '', 'idle' || n, 1, 1, 0, 0, 0, '0', 0, n, n, 1 FROM numbers
    """)
    meter = QueryMeter(store._database)
    for id in ("two", "three"):
        await append_texts(thread, **{id: id})
        meter.cost = 0
        assert await search_ids(store, id) == [id]
        assert meter.cost < 200
        sql("ANALYZE")


@pytest.mark.parametrize("search_all_threads", [False, True])
async def test_an_erase_during_a_search_does_not_hide_adjacent_messages(
    store, thread, monkeypatch, search_all_threads
):
    await append_texts(thread, secret="walrus", other="zebra")

    async def update_index_and_erase(*scope):
        await indexer.update_index(*scope)
        await thread.erase("secret")

    monkeypatch.setattr("threadstore.storage.search.service.update_index", update_index_and_erase)
    assert await search_ids(store if search_all_threads else thread, "walrus zebra") == ["other"]
