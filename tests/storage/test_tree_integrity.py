"""Each invariant of the tree, broken with direct SQL: what `verify` reports, and what it repairs."""

import pytest

from tests.support.sample_trees import build_full_tree, build_small_tree, make_message
from threadstore.storage import integrity

BRANCHES, HISTORY = "threadstore_branches", "threadstore_superseded"
KEY = "'', 'support-42'"


def list_problems(report):
    return [(problem.kind, problem.id, problem.repaired) for problem in report.problems]


def dump_tree(sql):
    tables = ("threads", "messages", "branches", "nodes", "superseded", "tombstones")
    return [sorted(sql(f"SELECT * FROM threadstore_{table}"), key=repr) for table in tables]


async def test_tree_with_every_kind_of_row_has_no_problem(store, sql):
    await build_full_tree(store, "t")
    rows_before = dump_tree(sql)
    report = await store.verify(repair=True)
    assert (report.problems, report.messages, report.inactive_messages) == ([], 3, 4)
    assert report.superseded == (await store.stats()).superseded
    assert dump_tree(sql) == rows_before


UNREPAIRABLE_CASES = [
    (f"UPDATE {BRANCHES} SET body = '{{}}' WHERE id = 'a1'", "branch", "a1", "does not match its version"),
    (f"UPDATE {BRANCHES} SET fields = '[]' WHERE id = 'a1'", "branch", "a1", "cannot be decoded"),
    (f"UPDATE {BRANCHES} SET parent_id = 'x' WHERE id = 'a1'", "branch", "a1", "parent 'x' does not exist"),
    (f"UPDATE {BRANCHES} SET parent_id = 'q2' WHERE id = 'q2'", "branch", "q2", "forms a cycle"),
    (f"UPDATE {BRANCHES} SET parent_id = 'q2' WHERE id = 'a1'", "branch", "q2", "forms a cycle"),
    (f"UPDATE {BRANCHES} SET hidden_by = 2 WHERE id = 'a1'", "branch", "q2", "parent 'a1' was hidden"),
    ("UPDATE threadstore_messages SET id = 'q2' WHERE id = 'q3'", "branch", "q2", "also in the transcript"),
    (
        "INSERT INTO threadstore_tombstones VALUES "
        f"({KEY}, 'q2', 'v1', 1, 0, 1, '', '', NULL, NULL), ({KEY}, 'q2', 'v2', 1, 0, 1, '', '', NULL, NULL)",
        "branch",
        "q2",
        "was erased",
    ),
    (f"DELETE FROM {BRANCHES} WHERE id = 'q2'", "superseded", "q2", "no row has its body at revision 1"),
    (f"UPDATE {HISTORY} SET version = 'x' WHERE id = 'q2'", "superseded", "q2", "no row has its body"),
    (f"UPDATE {HISTORY} SET cause = 'x' WHERE id = 'q2'", "superseded", "q2", "cause 'x'"),
    (f"UPDATE {HISTORY} SET version = '', fields = '{{}}' WHERE id = 'q2'", "superseded", "q2", "was pruned"),
]


async def test_corrupt_tree_is_reported_once_and_left_unchanged(store, sql):
    for statement, kind, row_id, reason in UNREPAIRABLE_CASES:
        thread = await build_small_tree(store.thread("support-42"))
        sql(statement)
        rows_before = dump_tree(sql)
        report = await store.verify(repair=True)
        assert list_problems(report) == [(kind, row_id, False)], statement
        assert reason in report.problems[0].reason
        assert dump_tree(sql) == rows_before
        await thread.delete()


REPAIRABLE_CASES = [
    ("UPDATE threadstore_threads SET branched = 0", "head", None),
    ("UPDATE threadstore_threads SET branched = 99", "head", None),
    ("DELETE FROM threadstore_threads", "head", None),
    *(
        (f"UPDATE {BRANCHES} SET {column} = 1000000000 WHERE id = 'q2'", "head", None)
        for column in ("revision", "last_active")
    ),
    (f"UPDATE {BRANCHES} SET ordinal = 1000000000000 WHERE id = 'q2'", "head", None),
    ("UPDATE threadstore_nodes SET ordinal = 1000000000000 WHERE id = 'q3'", "head", None),
    (f"UPDATE {BRANCHES} SET sequence = 0", "branch", "q2"),
    (f"UPDATE {BRANCHES} SET sequence = -1 WHERE id = 'a1'", "branch", "a1"),
    (f"INSERT INTO threadstore_nodes VALUES ({KEY}, 'a1', 1, true)", "node", "a1"),
]


async def test_derived_tree_data_is_repaired(store, sql):
    for statement, kind, row_id in REPAIRABLE_CASES:
        thread = await build_small_tree(store.thread("support-42"))
        sql(statement)
        assert list_problems(await store.verify()) == [(kind, row_id, False)], statement
        assert list_problems(await store.verify(repair=True)) == [(kind, row_id, True)]
        assert (await thread.append(make_message("a1"))).inserted == 0
        hits = await thread.search("text", include_branches=True)
        assert sorted(hit.message.id for hit in hits) == ["a1", "a2", "q1", "q2", "q3"]
        await thread.switch_branch("a1")
        assert [message.id for message in await thread.load()] == ["q1", "a1", "q2"]
        assert (await store.verify()).problems == [], statement
        await thread.delete()


async def test_rewind_after_the_latest_revision_is_a_header_problem(store, thread, sql):
    await build_small_tree(thread)
    sql(f"UPDATE {BRANCHES} SET hidden_by = 50 WHERE id = 'q2'")
    assert list_problems(await store.verify(repair=True)) == [("head", None, True)]
    assert await thread.revision() == 51


async def test_deleted_ancestor_without_a_thread_is_reported(store, sql):
    sql(f"INSERT INTO threadstore_deleted_ancestors VALUES ({KEY}, 'parent', 1)")
    assert list_problems(await store.verify()) == [("head", None, False)]


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_value_of_the_wrong_type_is_reported(store, sql):
    await build_full_tree(store, "t")
    for table, kind, row_id, columns in [
        ("branches", "branch", "hidden", "ordinal revision updated_at last_active explicit hidden_by"),
        ("branches", "branch", "hidden", "role tokens pinned created_at sequence former_parents"),
        ("branches", "branch", "q3", "parent_id"),
        ("nodes", "node", "a1", "ordinal explicit"),
        ("drafts", "draft", "draft", "parent_id"),
        ("tombstones", "tombstone", "erased", "parent_id fingerprint position"),
        ("deleted_ancestors", "deleted_ancestor", "t-origin", "forked_at"),
    ]:
        condition = f"WHERE {'ancestor_id' if table == 'deleted_ancestors' else 'id'} = '{row_id}'"
        for column in columns.split():
            [(value,)] = sql(f"SELECT {column} FROM threadstore_{table} {condition}")
            sql(f"UPDATE threadstore_{table} SET {column} = x'ff' {condition}")
            assert list_problems(await store.verify()) == [(kind, row_id, False)], column
            sql(f"UPDATE threadstore_{table} SET {column} = ? {condition}", value)


async def test_thread_without_branches_is_checked_without_reading_the_tree(store, thread, monkeypatch):
    scanned_tables, scan_rows = [], integrity.scan_rows

    def record_scan(transaction, table, thread_key):
        scanned_tables.append(table.name)
        return scan_rows(transaction, table, thread_key)

    monkeypatch.setattr(integrity, "scan_rows", record_scan)
    await thread.append(make_message("q1"))
    assert (await store.verify()).messages == 1
    assert scanned_tables == ["threadstore_messages"]
