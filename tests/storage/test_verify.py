"""`verify` checks short threads with shared statements, and skips the tables with no rows of a thread."""

import sqlite3
from contextlib import closing
from unittest.mock import patch

import pytest

from tests.support.chats import make_user_message
from threadstore import Store
from threadstore.database.statements import CompiledStatement
from threadstore.storage import prefetch, verify


@pytest.mark.parametrize("pool_size", [1, 10])
async def test_every_thread_and_table_is_checked_once_in_key_order(url, sql, pool_size, monkeypatch):
    monkeypatch.setattr(verify, "_KEY_BATCH_SIZE", 100)
    monkeypatch.setattr(verify, "_THREADS_PER_SNAPSHOT", 30)
    async with Store(url, pool_size=pool_size) as store:
        scoped_store, ids = store.scoped("ann"), [f"t{number:03}" for number in range(105)]
        await store.scoped("bob").thread("t").append(make_user_message("a"))
        for id in ids:
            await scoped_store.thread(id).append(make_user_message("a"))
        for id in ids[97:103]:
            await scoped_store.thread(id).save([make_user_message("b")], metadata={("app", "step"): 1})
            await scoped_store.thread(id).draft("d", make_user_message("c"))
        sql("UPDATE threadstore_superseded SET body = '{}'")
        report = await scoped_store.verify()
        assert (report.threads, report.superseded, report.drafts) == (105, 6, 6)
        assert [problem.thread for problem in report.problems] == ids[97:103]
        assert (await store.verify()).threads == 106


@pytest.mark.parametrize("prefetch_row_count", [1, 4, 500])
async def test_corrupt_row_is_found_on_each_side_of_a_prefetch_limit(
    store, sql, monkeypatch, prefetch_row_count
):
    monkeypatch.setattr(prefetch, "PREFETCH_ROW_COUNT", prefetch_row_count)
    message_counts = {"a": 3, "b": 1, "c": 4, "d": 120, "e": 2, "f": 3}
    for thread_id, message_count in message_counts.items():
        size = prefetch.MAX_PREFETCHED_ROW_LENGTH if thread_id == "e" else 1
        messages = ({**make_user_message("x" * size), "id": f"m{index}"} for index in range(message_count))
        await store.thread(thread_id).append(*messages)
    await store.update_search_index()
    report = await store.verify()
    assert (report.threads, report.messages, report.problems) == (6, sum(message_counts.values()), [])
    expected_rows = []
    for thread_id, message_count in message_counts.items():
        last_id = f"m{message_count - 1}"
        sql("UPDATE threadstore_messages SET body = '{}' WHERE thread_id = ? AND id = ?", thread_id, last_id)
        expected_rows.append((thread_id, last_id))
        assert [(problem.thread, problem.id) for problem in (await store.verify()).problems] == expected_rows


async def test_statement_count_does_not_grow_with_short_threads(store):
    statement_counts = []
    for thread_numbers in (range(2), range(2, 30)):
        for number in thread_numbers:
            await store.thread(f"t{number}").append(make_user_message("a"), make_user_message("b"))
        with patch.object(
            CompiledStatement, "build_arguments", autospec=True, side_effect=CompiledStatement.build_arguments
        ) as build_arguments:
            assert (await store.verify()).threads == thread_numbers.stop
        statement_counts.append(build_arguments.call_count)
    assert statement_counts[0] == statement_counts[1] > 0


async def test_invalid_utf8_in_a_prefetched_header_is_reported(tmp_path):
    path = tmp_path / "chat.db"
    async with Store(str(path)) as store:
        for thread_id in "abc":
            await store.thread(thread_id).append(make_user_message("a"))
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.execute(
                "UPDATE threadstore_threads SET created_at = CAST(x'ff' AS TEXT) WHERE thread_id = 'b'"
            )
        assert [(problem.kind, problem.thread) for problem in (await store.verify()).problems] == [
            ("file", "b")
        ]
