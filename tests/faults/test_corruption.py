"""Rows corrupted with direct SQL: the errors that reads raise, and what `verify` detects and repairs."""

import asyncio
import io
import json
import sqlite3
import traceback
import tracemalloc
from contextlib import closing
from datetime import timedelta

import pytest
from typer.testing import CliRunner

from tests.support.chats import (
    ScriptedSummarizer,
    load_transcript,
    make_assistant_message,
    make_turns,
    make_user_message,
)
from threadstore import Compactor, CorruptData, Message, Store, schema, summarize_oldest
from threadstore.cli import app
from threadstore.transfer import export_threads

INVALID_UTF8_SQL = 'CAST(CAST(\'{"role":"user","content":"walrus \' AS BLOB) || x\'ff227d\' AS TEXT)'
INVALID_BODIES_SQL = ['\'{"content":"walrus\'', "''", "'[\"walrus\"]'", "'null'", "'" + "[" * 100_000 + "'"]
# Matches an error that contains the message id and the thread id, but no message text.
ERROR_PATTERN = r"(?=.*'bad')(?=.*'support-42')(?!.*walrus)"
WHERE_BAD_ID = "WHERE id = 'bad'"


@pytest.fixture
async def three_messages(thread):
    texts = {"first": "otter", "bad": "walrus", "last": "zebra"}
    await thread.append(*(Message(make_user_message(text), id) for id, text in texts.items()))


def get_corrupt_values(url):
    """Return SQL expressions for column values that cannot be decoded, for the database at `url`."""
    return INVALID_BODIES_SQL + [INVALID_UTF8_SQL, "x'00ff'"] * url.startswith("sqlite")


def list_problems(report):
    return [(problem.kind, problem.id, problem.repaired) for problem in report.problems]


@pytest.mark.parametrize("indexed", [False, True])
async def test_every_read_reports_thread_id_and_message_id(url, store, thread, three_messages, sql, indexed):
    async def iterate_messages():
        return [message async for message in thread.iterate()]

    reads = [
        thread.load,
        thread.page,
        thread.slice,
        iterate_messages,
        lambda: thread.load(at=1),
        lambda: thread.page(tool="lookup"),
        lambda: thread.get("bad"),
        lambda: thread.around("last"),
        lambda: thread.versions("bad"),
        lambda: thread.pin("bad"),
        lambda: thread.restore(1),
        lambda: thread.search("walrus"),
        lambda: store.search("walrus"),
        lambda: Compactor(1000).context(thread),
    ]
    await thread.append(make_user_message("later"))
    if indexed:
        await thread.search("walrus")
    for corrupt_value in get_corrupt_values(url):
        sql(f"UPDATE threadstore_messages SET body = {corrupt_value} {WHERE_BAD_ID}")
        for read in reads:
            with pytest.raises(CorruptData, match=ERROR_PATTERN):
                await read()
        assert list_problems(await store.verify()) == [("message", "bad", False)]
    assert (await thread.get("last")).data == make_user_message("zebra")


async def test_export_reports_thread_id_and_message_id(store, three_messages, sql):
    sql(f"UPDATE threadstore_messages SET body = {INVALID_BODIES_SQL[0]} {WHERE_BAD_ID}")
    for format in ("jsonl", "markdown"):
        with pytest.raises(CorruptData, match=ERROR_PATTERN):
            await export_threads(store, io.StringIO(), format=format)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_export_reports_message_with_invalid_utf8(store, three_messages, sql):
    sql(f"UPDATE threadstore_messages SET body = {INVALID_UTF8_SQL} {WHERE_BAD_ID}")
    with pytest.raises(CorruptData, match=ERROR_PATTERN):
        await export_threads(store, io.StringIO())


async def test_cached_view_reports_corrupt_appended_message(url, thread, sql):
    compactor = Compactor(1000)
    await thread.append(make_user_message("hi"))
    await compactor.context(thread)
    await thread.append(Message(make_assistant_message("walrus"), "bad"))
    corrupt_value = INVALID_UTF8_SQL if "sqlite" in url else INVALID_BODIES_SQL[0]
    sql(f"UPDATE threadstore_messages SET body = {corrupt_value} {WHERE_BAD_ID}")
    with pytest.raises(CorruptData, match=ERROR_PATTERN):
        await compactor.context(thread)


async def test_corrupt_fields_and_drafts_are_reported(url, store, thread, sql):
    await thread.draft("bad", make_assistant_message("walrus"))
    for corrupt_value in get_corrupt_values(url):
        sql(f"UPDATE threadstore_drafts SET body = {corrupt_value}")
        with pytest.raises(CorruptData, match=ERROR_PATTERN):
            await thread.drafts()
        assert list_problems(await store.verify()) == [("draft", "bad", False)]
    await thread.append(Message(make_user_message("hi"), "bad"))
    for corrupt_value in get_corrupt_values(url):
        sql(f"UPDATE threadstore_messages SET fields = {corrupt_value}")
        with pytest.raises(CorruptData, match=ERROR_PATTERN):
            await thread.load()
        assert list_problems(await store.verify()) == [("message", "bad", False)]


@pytest.mark.parametrize(
    "statement",
    [f"DELETE FROM threadstore_messages {WHERE_BAD_ID}", "UPDATE threadstore_threads SET message_count = 3"],
)
async def test_message_count_mismatch_raises_corrupt_data(thread, three_messages, sql, statement):
    await thread.save([{"role": "system", "content": "Be brief."}, *await thread.load()])
    sql(statement)
    for read in (thread.load(), Compactor(1000).context(thread)):
        with pytest.raises(CorruptData, match="support-42"):
            await read


async def test_repair_of_consistent_store_is_no_op(store, thread):
    await thread.append(*make_turns(130, size=4))
    await Compactor(500, summarize_oldest(ScriptedSummarizer())).context(thread)
    await thread.search("words")
    await thread.edit((await thread.slice(0, 1))[0].id, make_user_message("changed"))
    await thread.draft("reply", make_assistant_message("so"))
    await store.metadata.set("app", "key", [1.5])
    report = await store.verify(repair=True)
    assert (report.ok, report.problems) == (True, [])
    assert (report.threads, report.messages, report.superseded, report.drafts) == (1, 260, 1, 1)
    assert report.checkpoints == report.outdated_checkpoints > 0
    assert await thread.revision() == 2


@pytest.mark.parametrize("column", ["body", "version"])
async def test_repair_leaves_corrupt_message_unchanged_and_reported(
    store, thread, three_messages, sql, column
):
    value = json.dumps(make_user_message("narwhal")) if column == "body" else "0" * 32
    sql(f"UPDATE threadstore_messages SET {column} = ? {WHERE_BAD_ID}", value)
    rows_before = [sql(f"SELECT * FROM threadstore_{table}") for table in ("messages", "threads")]
    for _ in range(2):
        report = await store.verify(repair=True)
        assert (report.ok, report.repaired, list_problems(report)[0]) == (False, 0, ("message", "bad", False))
    assert [sql(f"SELECT * FROM threadstore_{table}") for table in ("messages", "threads")] == rows_before


async def test_corrupt_message_can_be_edited_or_erased(url, store, thread, three_messages, sql):
    sql(f"UPDATE threadstore_messages SET body = {get_corrupt_values(url)[-1]} WHERE id != 'first'")
    await thread.edit("bad", make_user_message("walrus"))
    await thread.erase("last")
    assert await load_transcript(thread) == [make_user_message("otter"), make_user_message("walrus")]
    assert list_problems(await store.verify(repair=True)) == [("superseded", "bad", False)]
    await store.prune(versions_older_than=timedelta(0))
    assert (await store.verify()).ok


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE threadstore_threads SET message_count = 7",
        "UPDATE threadstore_threads SET tokens = 1",
        "UPDATE threadstore_threads SET prefix_hash = 'nonsense'",
        "UPDATE threadstore_threads SET last_position = 0",
        "UPDATE threadstore_threads SET revision = 0",
        f"UPDATE threadstore_messages SET tokens = 9000 {WHERE_BAD_ID}",
        "DELETE FROM threadstore_threads",
    ],
)
async def test_repair_rebuilds_thread_header_from_message_rows(store, thread, three_messages, sql, statement):
    header_query = "SELECT message_count, tokens, prefix_hash, last_position FROM threadstore_threads"
    header_before = sql(header_query)
    sql(statement)
    assert list_problems(await store.verify()) == [("head", None, False)]
    assert list_problems(await store.verify(repair=True)) == [("head", None, True)]
    assert sql(header_query) == header_before
    await thread.append(make_user_message("more"))
    assert (await store.verify()).problems == []


async def test_repair_invalidates_caches_of_other_stores(url, store, thread, three_messages, sql):
    async with Store(url) as other_store:
        other_thread, compactor = other_store.thread(thread.id), Compactor(100_000)
        sql("UPDATE threadstore_threads SET tokens = tokens + 9000")
        sql(f"UPDATE threadstore_messages SET tokens = 5000 {WHERE_BAD_ID}")
        assert (await compactor.context(other_thread)).tokens > 5000
        assert (await store.verify(repair=True)).repaired == 1
        await other_thread.append(make_user_message("more"))
        assert (await compactor.context(other_thread)).tokens < 100
    assert (await store.verify()).problems == []


async def test_repair_deletes_corrupt_checkpoint_and_keeps_user_metadata(store, thread, sql):
    compactor = Compactor(500, summarize_oldest(ScriptedSummarizer()))
    await thread.append(*make_turns(10))
    await compactor.context(thread)
    await store.metadata.set("app", "note", "summary number")
    sql("UPDATE threadstore_metadata SET value = replace(value, 'summary number', 'garbled')")
    assert "garbled" in (await compactor.last_view(thread)).summary
    report = await store.verify(repair=True)
    assert {(kind, repaired) for kind, _, repaired in list_problems(report)} == {
        ("metadata", False),
        ("checkpoint", True),
    }
    assert "summary number" in (await compactor.context(thread)).summary
    assert await store.metadata.get("app", "note") == "garbled"


async def test_repair_rebuilds_corrupt_search_index(url, store, thread, three_messages, sql):
    await store.scoped("ann").thread("t").append(make_user_message("walrus"))
    await store.scoped("ann").search("walrus")
    await store.search("walrus")
    where_default_owner = "WHERE owner = ''"
    for statement in [
        f"DELETE FROM threadstore_search_blocks {where_default_owner}",
        f"DELETE FROM threadstore_search_progress {where_default_owner}",
        f"UPDATE threadstore_search_blocks SET postings = entries {where_default_owner}",
        f"UPDATE threadstore_search_blocks SET codes = substr(codes, 5) {where_default_owner}",
        f"UPDATE threadstore_search_blocks SET digest = 1 {where_default_owner}",
        f"UPDATE threadstore_threads SET search_revision = 99 {where_default_owner}",
        f"UPDATE threadstore_search_progress SET entries = 99 {where_default_owner} AND thread_id = ''",
        *[f"UPDATE threadstore_search_blocks SET document = 99 {where_default_owner}"]
        * url.startswith("sqlite"),
    ]:
        sql(statement)
        assert list_problems(await store.verify()) == [("search", None, False)], statement
        assert list_problems(await store.verify(repair=True)) == [("search", None, True)]
        assert (await store.verify()).problems == []
        assert [hit.message.id for hit in await store.search("walrus")] == ["bad"]


async def test_scoped_store_verifies_only_its_owner(store, sql):
    await asyncio.gather(
        *(
            store.scoped(owner).thread(f"t{n}").append(make_user_message("hi"))
            for owner in "abc"
            for n in range(70)
        )
    )
    sql("UPDATE threadstore_messages SET body = '{}' WHERE owner != 'b'")
    scoped_report, full_report = await store.scoped("b").verify(), await store.verify()
    assert (scoped_report.threads, scoped_report.found, full_report.threads, full_report.found) == (
        70,
        0,
        210,
        140,
    )


async def test_verify_memory_is_bounded_for_long_thread(store, thread):
    await thread.append(*[make_user_message("word " * 1000)] * 2000)
    await store.verify()
    tracemalloc.start()
    try:
        assert (await store.verify()).messages == 2000
        assert tracemalloc.get_traced_memory()[1] < 2000 * 5000 / 4
    finally:
        tracemalloc.stop()


async def test_verify_detects_corrupt_sqlite_page(tmp_path):
    path = tmp_path / "chat.db"
    async with Store(path) as store:
        await store.thread("t").append(*make_turns(50))
    with closing(sqlite3.connect(path)) as connection:
        [[page]] = connection.execute(
            "SELECT rootpage FROM sqlite_master WHERE name = 'threadstore_messages'"
        )
        [[size]] = connection.execute("PRAGMA page_size")
    with path.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
    async with Store(path) as store:
        report = await store.verify(repair=True)
    assert ({problem.kind for problem in report.problems}, report.repaired) == ({"file"}, 0)


async def test_verify_command_fails_until_corruption_is_repaired(url, three_messages, sql):
    async def run_verify(*options):
        return await asyncio.to_thread(CliRunner().invoke, app, ["verify", "--db", url, *options])

    assert (await run_verify()).stdout == "Checked 1 thread, 3 messages and 0 checkpoints: no problems.\n"
    sql("UPDATE threadstore_threads SET message_count = 7")
    failed_result = await run_verify()
    assert failed_result.exit_code == 1
    assert "thread 'support-42', head: its message_count is 7, and its rows give 3" in failed_result.stdout
    repair_result = await run_verify("--repair", "--json")
    assert (repair_result.exit_code, json.loads(repair_result.stdout)["repaired"]) == (0, 1)


async def test_export_raises_on_missing_row(store, three_messages, sql):
    sql(f"DELETE FROM threadstore_messages {WHERE_BAD_ID}")
    with pytest.raises(CorruptData, match="support-42"):
        await export_threads(store, io.StringIO())


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_traceback_omits_text_with_invalid_utf8(store, thread, three_messages, sql):
    await thread.metadata.set("app", "key", 1)
    sql(f"UPDATE threadstore_threads SET title = {INVALID_UTF8_SQL}")
    sql(f"UPDATE threadstore_metadata SET value = {INVALID_UTF8_SQL}")
    for read in (store.threads, thread.info, lambda: thread.metadata.get("app", "key")):
        with pytest.raises(CorruptData) as raised:
            await read()
        assert "walrus" not in "".join(traceback.format_exception(raised.value))


async def test_verify_command_does_not_migrate_schema(url):
    await schema.upgrade(url, "0001")
    result = await asyncio.to_thread(CliRunner().invoke, app, ["verify", "--db", url])
    assert (result.exit_code, await schema.current(url)) == (1, "0001")
    assert "threadstore db upgrade" in result.stderr
