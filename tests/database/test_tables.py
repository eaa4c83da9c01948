"""The tables agree with their documentation in docs/reference/tables.md."""

import re
from pathlib import Path

from tests.support.chats import make_assistant_message, make_user_message
from threadstore.database.tables import SCHEMA

TABLES_PAGE = (Path(__file__).parents[2] / "docs" / "reference" / "tables.md").read_text(encoding="utf-8")


async def test_the_documented_queries_return_the_expected_rows(url, thread, sql):
    ids = (await thread.append(make_user_message("hi"), make_assistant_message("hello"))).ids
    await thread.edit(ids[0], make_user_message("hey"))
    other_dialect_marker = "-- PostgreSQL" if url.startswith("sqlite") else "-- SQLite"
    queries = [
        query
        for query in re.findall(r"```sql\n(.*?)```", TABLES_PAGE, re.DOTALL)
        if other_dialect_marker not in query
    ]
    largest_threads, daily_counts, edited_messages, message_texts = map(sql, queries)
    assert largest_threads == [(thread.id, None, 2, (await thread.info()).tokens)]
    assert [row[1:3] for row in daily_counts] == [("assistant", 1), ("user", 1)]
    assert edited_messages == [(thread.id, ids[0], 1)]
    assert message_texts == [("hey",)]


def test_every_column_is_documented():
    rows = dict(re.findall(r"^\| `(threadstore_\w+)` (.*)", TABLES_PAGE, re.MULTILINE))
    rows["threadstore_superseded"] += rows["threadstore_messages"]
    for name, table in SCHEMA.tables.items():
        if not name.startswith("threadstore_search"):
            assert [column.name for column in table.c[2:] if f"`{column.name}`" not in rows[name]] == []
