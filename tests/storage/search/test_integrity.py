"""`verify` detects a corrupt search index, and `repair` rebuilds it."""

import sqlite3
from contextlib import closing

from tests.storage.search.helpers import append_texts, make_filler_messages, search_ids
from threadstore import Store
from threadstore.storage.search.segments import TermHashCache


async def test_verify_detects_an_index_from_a_different_analyzer(store, thread, monkeypatch):
    await append_texts(thread, one="walrus")
    with monkeypatch.context() as patch:
        patch.setattr("threadstore.storage.search.segments.extract_terms", lambda text: [text.upper()])
        assert await search_ids(thread, "walrus") == []
    assert [problem.kind for problem in (await store.verify(repair=True)).problems] == ["search"]
    assert await search_ids(thread, "walrus") == ["one"]


async def test_verify_detects_corruption_after_the_first_segment(store, thread, sql):
    await thread.append(*make_filler_messages(70))
    await thread.search("talk")
    sql("UPDATE threadstore_search_blocks SET postings = codes WHERE length(entries) < 200")
    assert [problem.kind for problem in (await store.verify(repair=True)).problems] == ["search"]
    assert len(await search_ids(thread, "talk", limit=99)) == 70


async def test_verify_detects_one_term_missing_from_fts5(tmp_path):
    async with Store(tmp_path / "chat.db") as store:
        await append_texts(store.thread("t"), one="walrus " + " ".join(f"w{index}" for index in range(99)))
        await store.search("walrus")
        with closing(sqlite3.connect(tmp_path / "chat.db")) as connection, connection:
            table, code = "threadstore_search_fts", TermHashCache()["walrus"].hex()
            connection.execute(f"INSERT INTO {table} ({table}, rowid, codes) VALUES ('delete', 1, ?)", [code])
        assert await search_ids(store, "walrus") == []
        assert [problem.kind for problem in (await store.verify()).problems] == ["search"]
        assert (await store.verify(repair=True)).repaired == 1
        assert await search_ids(store, "walrus") == ["one"]
