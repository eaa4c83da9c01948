"""Search with `include_branches`, and the cost of indexing after a switch."""

import random
from datetime import timedelta

import pytest
from sqlalchemy import text

from tests.storage.search.helpers import append_texts, is_term_indexed, make_filler_messages, search_ids
from tests.support.chats import make_user_message
from threadstore import InvalidArgument, Message, Store, schema
from threadstore.storage.search import ranges
from threadstore.transfer import export_threads, import_threads


async def search_tree(scope, query, limit=999):
    return [
        (hit.message.id, hit.is_active) for hit in await scope.search(query, limit, include_branches=True)
    ]


async def test_hits_report_whether_they_are_active(store, thread, sql):
    await append_texts(thread, question="hello", first="walrus otter")
    await thread.create_branch(Message(make_user_message("walrus zebra"), "second"), parent_id="question")
    assert await search_ids(store, "walrus") == ["second"]
    assert not is_term_indexed(sql, "otter")
    for scope in (thread, store):
        assert await search_tree(scope, "walrus") == [("second", True), ("first", False)]
        assert await search_tree(scope, "walrus", limit=1) == [("second", True)]
        assert await search_ids(scope, "otter") == []
    assert await search_tree(store.scoped("ann"), "walrus") == []
    await thread.switch_branch("first")
    assert await search_tree(thread, "walrus") == [("first", True), ("second", False)]
    with pytest.raises(InvalidArgument, match=r"include_branches .* not 'no'"):
        await thread.search("walrus", include_branches="no")


async def test_search_matches_the_tree_after_random_changes_on_both_databases(
    sqlite_url, postgres_url, monkeypatch
):
    monkeypatch.setattr(ranges, "MAX_SEGMENT_ENTRIES", 4)
    monkeypatch.setattr("threadstore.storage.search.indexer._RANGES_PER_WRITE", 2)

    async def apply_random_changes(store):
        rng, thread, rankings = random.Random(5), store.thread("t"), []
        for step in range(70):
            texts = await list_tree_texts(thread)
            active_ids = [message.id for message in await thread.load()]
            new_messages = [
                Message(
                    make_user_message(f"{rng.choice(['walrus', 'zebra'])} {step} {index}"), f"m{step}-{index}"
                )
                for index in range(rng.randint(1, 5))
            ]
            change = rng.choice(
                ["branch", "branch", "branch", "switch", "switch", "erase", "edit", "rewind", "prune"]
            )
            if change == "branch" or not active_ids:
                parent_id = rng.choice([None, *texts])
                await thread.create_branch(*new_messages, parent_id=parent_id, activate=rng.random() < 0.7)
            elif change == "prune":
                await store.prune(
                    **{"branches_older_than" if step % 4 == 0 else "versions_older_than": timedelta(0)}
                )
            elif change == "edit":
                await thread.edit(rng.choice(active_ids), new_messages[0].data)
            elif change == "rewind":
                await thread.rewind(rng.choice(active_ids))
            else:
                await (thread.erase if change == "erase" else thread.switch_branch)(rng.choice(list(texts)))
            if rng.random() < 0.6:
                active_ids = [message.id for message in await thread.load()]
                expected = [
                    (id, id in active_ids)
                    for id, body in (await list_tree_texts(thread)).items()
                    if "walrus" in body
                ]
                hits = await rng.choice([store, thread]).search("walrus", 999, include_branches=True)
                assert sorted((hit.message.id, hit.is_active) for hit in hits) == sorted(expected), step
                rankings.append([(hit.message.id, hit.score) for hit in hits])
            elif step % 3 == 0:
                assert (await store.verify()).problems == []
        return rankings

    async def list_tree_texts(thread):
        statement = """
            SELECT id, body FROM threadstore_messages
            UNION ALL SELECT id, body FROM threadstore_branches WHERE hidden_by = 0
        """
        return dict(sorted(map(tuple, await thread._database.run_statement(text(statement), {}))))

    async with Store(sqlite_url) as sqlite_store, Store(postgres_url) as postgres_store:
        assert await apply_random_changes(sqlite_store) == await apply_random_changes(postgres_store)


async def test_indexing_after_a_switch_reads_only_the_end_of_each_partition(thread, monkeypatch):
    await thread.append(*make_filler_messages(600))
    ids = (await thread.create_branch(*make_filler_messages(600), parent_id=None)).ids
    await thread.search("talk", include_branches=True)
    row_counts, read_versions = [], ranges.Partition.read_versions

    async def count_rows(*arguments):
        rows = await read_versions(*arguments)
        row_counts.append(len(rows))
        return rows

    monkeypatch.setattr(ranges.Partition, "read_versions", count_rows)
    await thread.create_branch(Message(make_user_message("walrus"), "new"), parent_id=ids[-2])
    assert await search_tree(thread, "walrus") == [("new", True)]
    await thread.switch_branch(ids[-1])
    assert await search_tree(thread, "walrus") == [("new", False)]
    assert 0 < max(row_counts) <= 2 * ranges.MAX_SEGMENT_ENTRIES


async def test_repair_rebuilds_the_index_of_inactive_messages(store, thread, sql):
    await append_texts(thread, first="walrus")
    await thread.create_branch(make_user_message("zebra"), parent_id=None)
    await search_tree(thread, "walrus")
    sql("UPDATE threadstore_search_blocks SET digest = 1 WHERE first_position >= ?", ranges.BRANCHES.first)
    assert [problem.kind for problem in (await store.verify(repair=True)).problems] == ["search"]
    assert await search_tree(store, "walrus") == [("first", False)]


async def test_imported_branches_are_searched(store, thread, tmp_path):
    await append_texts(thread, first="walrus")
    await thread.create_branch(make_user_message("zebra"), parent_id=None)
    await search_tree(thread, "walrus")
    with (tmp_path / "export.jsonl").open("w") as file:
        await export_threads(store, file)
    await thread.delete()
    await import_threads(store, tmp_path / "export.jsonl")
    assert await search_tree(store, "walrus") == [("first", False)]


async def test_downgrade_leaves_an_empty_index_for_the_previous_release_to_build(url, sql):
    async with Store(url) as store:
        await append_texts(store.thread("t"), first="walrus")
        await store.thread("t").create_branch(make_user_message("zebra"), parent_id=None)
        await search_tree(store, "walrus")
    await schema.downgrade(url, "0003", destroy=True)
    assert sql("SELECT search_revision FROM threadstore_threads") == [(None,)]
    assert (
        sql("SELECT * FROM threadstore_search_progress")
        == sql("SELECT * FROM threadstore_search_blocks")
        == []
    )
