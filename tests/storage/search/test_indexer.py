"""The index follows the transcript through every kind of change."""

import asyncio
import random
from datetime import timedelta

import pytest

from tests.storage.search.helpers import (
    SELECT_SEGMENT_CODES,
    append_texts,
    is_term_indexed,
    make_filler_messages,
    search_ids,
)
from tests.support.chats import make_tool_result, make_user_message
from threadstore import CorruptData, Message, Store
from threadstore.storage.search import indexer, ranges
from threadstore.storage.search.segments import TermHashCache


async def test_appends_and_drafts_write_no_segments(thread, sql):
    await append_texts(thread, one="walrus")
    await thread.draft("two", make_user_message("walrus"))
    assert sql(SELECT_SEGMENT_CODES) == []
    assert await search_ids(thread, "walrus") == ["one"]


async def test_search_matches_the_transcript_after_random_changes(store, thread, monkeypatch):
    monkeypatch.setattr(ranges, "MAX_SEGMENT_ENTRIES", 4)
    monkeypatch.setattr(indexer, "_RANGES_PER_WRITE", 2)
    rng, animals = random.Random(2), ["walrus", "zebra", "otter"]
    for step in range(50):
        loaded = await thread.load()
        new_messages = [
            Message(make_user_message(f"{rng.choice(animals)} {step} {index}"), f"m{step}-{index}")
            for index in range(6)
        ]
        change = rng.choice(["append", "append", "edit", "remove", "erase", "insert", "shuffle", "rewind"])
        if step == 30:
            await thread.delete()
        elif change == "append" or not loaded:
            await thread.append(*new_messages[: rng.randint(1, 6)])
        elif change == "edit":
            await thread.edit(rng.choice(loaded).id, new_messages[0].data)
        elif change == "insert":
            await thread.save([*loaded[:2], *new_messages, *loaded[2:]])
        elif change == "shuffle":
            await thread.save(rng.sample(loaded, len(loaded)))
        else:
            await getattr(thread, change)(rng.choice(loaded).id)
        if step % 3:
            animal = rng.choice(animals)
            expected = {message.id for message in await thread.load() if animal in message.data["content"]}
            assert set(await search_ids(rng.choice([store, thread]), animal, limit=999)) == expected
    assert (await store.verify()).problems == []


async def test_an_edit_reindexes_only_its_own_range(thread, sql):
    ids = (await thread.append(*make_filler_messages(200))).ids
    await thread.search("talk")
    select_digests = "SELECT document, digest FROM threadstore_search_blocks ORDER BY first_position"
    rows_before = sql(select_digests)
    await thread.edit(ids[0], make_user_message("walrus"))
    assert await search_ids(thread, "walrus") == ids[:1]
    assert [old == new for old, new in zip(rows_before, sql(select_digests), strict=True)] == [
        False,
        True,
        True,
        True,
    ]


async def test_a_fork_is_indexed_as_a_separate_thread(store, thread):
    await append_texts(thread, one="walrus")
    await thread.search("walrus")
    await thread.fork("branch")
    await thread.delete()
    assert [hit.thread for hit in await store.search("walrus")] == ["branch"]


async def test_concurrent_writers_each_find_their_own_message(url, store, thread):
    async def append_and_search(store, name):
        for number in range(8):
            id = f"{name}{number}"
            await append_texts(store.thread(thread.id), **{id: f"walrus {id}"})
            assert await search_ids(store, id) == [id]

    async with Store(url) as other_store:
        await asyncio.gather(
            append_and_search(store, "a"),
            append_and_search(other_store, "b"),
            append_and_search(other_store, "c"),
        )
    assert len(await search_ids(thread, "walrus", limit=99)) == 24


async def test_a_write_that_commits_after_a_later_write_is_indexed(postgres_url):
    async with Store(postgres_url) as store:
        await append_texts(store.thread("slow"), first="otter")
        await store.search("otter")
        written, commit_allowed, write = asyncio.Event(), asyncio.Event(), store._database.write

        async def delay_commit(transaction, operation):
            result = await operation(transaction)
            written.set()
            await commit_allowed.wait()
            return result

        async with Store(postgres_url) as other_store:
            store._database.write = lambda operation, **_: write(
                lambda transaction: delay_commit(transaction, operation)
            )
            edit_task = asyncio.create_task(store.thread("slow").edit("first", make_user_message("walrus")))
            await written.wait()
            await append_texts(other_store.thread("quick"), second="walrus")
            assert await search_ids(other_store, "walrus") == ["second"]
            commit_allowed.set()
            await edit_task
            assert set(await search_ids(other_store, "walrus")) == {"first", "second"}


async def test_a_message_erased_during_tokenization_is_not_indexed(thread, sql, monkeypatch):
    await append_texts(thread, secret="walrus", other="zebra")
    loop, tokenize_ranges = asyncio.get_running_loop(), indexer._tokenize_ranges

    def erase_and_tokenize(key, range_rows):
        monkeypatch.setattr(indexer, "_tokenize_ranges", tokenize_ranges)
        asyncio.run_coroutine_threadsafe(thread.erase("secret"), loop).result()
        return tokenize_ranges(key, range_rows)

    monkeypatch.setattr(indexer, "_tokenize_ranges", erase_and_tokenize)
    assert await search_ids(thread, "walrus zebra") == ["other"]
    assert not is_term_indexed(sql, "walrus")


async def test_the_end_of_a_very_large_message_is_indexed(store, thread):
    # More distinct words than one tsvector holds.
    text = " ".join(f"w{number}" for number in range(150_000))
    await thread.append(
        Message(make_tool_result("c", f"{text} sleepy walrus"), "huge"),
        Message(make_user_message("zebra"), "next"),
    )
    [hit] = await store.search('"sleepy walrus"')
    assert hit.snippet.endswith("sleepy walrus")
    assert await search_ids(thread, "zebra") == ["next"]


async def test_a_corrupt_row_fails_the_search_until_it_is_removed(thread, sql):
    await append_texts(thread, bad="otter", good="walrus")
    sql("UPDATE threadstore_messages SET body = '{broken' WHERE id = 'bad'")
    with pytest.raises(CorruptData, match="'bad'"):
        await thread.search("walrus")
    await thread.remove("bad")
    assert await search_ids(thread, "walrus") == ["good"]


async def test_erase_deletes_the_entries_of_superseded_versions(thread, sql):
    await append_texts(thread, secret="walrus", other="zebra")
    await thread.search("walrus")
    await thread.remove("secret")
    assert is_term_indexed(sql, "walrus")
    await thread.erase("secret")
    assert not is_term_indexed(sql, "walrus")
    assert await search_ids(thread, "walrus zebra") == ["other"]
    await thread.delete()
    assert sql(SELECT_SEGMENT_CODES) == sql("SELECT * FROM threadstore_search_progress") == []


async def test_prune_deletes_the_entries_of_pruned_versions(store, thread, sql):
    await append_texts(thread, secret="walrus")
    await thread.search("walrus")
    await thread.edit("secret", make_user_message("zebra"))
    await store.prune(versions_older_than=timedelta(microseconds=1))
    assert not is_term_indexed(sql, "walrus")


async def test_erase_removes_a_terms_hash_from_the_sqlite_file(tmp_path, monkeypatch):
    monkeypatch.setattr("threadstore.storage.search.fulltext._PAGES_PER_MERGE", 1)
    path, code = tmp_path / "chat.db", TermHashCache()["walrus"]
    # FTS5 omits the prefix that a term shares with the previous term.
    byte_patterns = [b"walrus", code, code.hex()[2:].encode()]
    async with Store(path) as store:
        await append_texts(store.thread("t"), secret="walrus", other="zebra")
        await append_texts(store.thread("large"), words=" ".join(f"w{number}" for number in range(4000)))
        await store.search("walrus")
    assert all(pattern in path.read_bytes() for pattern in byte_patterns)
    async with Store(path) as store:
        await store.thread("t").erase("secret")
    assert not any(pattern in path.read_bytes() for pattern in byte_patterns)
