"""Schema upgrades, downgrades and checks, through `threadstore.schema` and the `db` commands."""

import asyncio
import logging
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, create_engine
from typer.testing import CliRunner

from tests.support.chats import load_transcript, make_user_message
from threadstore import Conflict, InvalidArgument, NotFound, SchemaMismatch, Store, Unavailable, schema
from threadstore.cli import app
from threadstore.database import migrations

REVISIONS = list(schema.history())
HEAD = REVISIONS[-1]

# The data that a release at each revision wrote. Add new revisions, and never change existing ones.
REVISION_DATA = {
    "0001": [
        """INSERT INTO threadstore_threads (owner, thread_id, incarnation, revision, rewritten, message_count,
            tokens, prefix_hash, last_position, created_at, updated_at)
            VALUES ('ann', 't', 7, 2, 2, 1, 5, '6a9f4a6db400064c38053d388c3f9acc', 4294967296, 1000, 2000)""",
        """INSERT INTO threadstore_messages (owner, thread_id, position, id, version, revision, role, tokens,
            pinned, created_at, fields, body)
            VALUES ('ann', 't', 4294967296, 'm', '2d549e0649267991babc3a0ace36010b',
            2, 'user', 5, TRUE, 1000, '{"stars":5}', '{"role":"user","content":"walrus"}')""",
        """INSERT INTO threadstore_superseded (owner, thread_id, id, revision, superseded_by, superseded_at,
            cause, position, version, role, tokens, pinned, created_at, fields, body)
            VALUES ('ann', 't', 'm', 1, 2, 2000, 'updated', 4294967296, '068c06cf780c5ae3c8efbf26d82d3ad1',
            'user', 5, FALSE, 1000, NULL, '{"role":"user","content":"seal"}')""",
        """INSERT INTO threadstore_drafts (owner, thread_id, id, version, created_at, fields, body)
            VALUES ('ann', 't', 'd', '068c06cf780c5ae3c8efbf26d82d3ad1', 3000, NULL,
            '{"role":"user","content":"seal"}')""",
        """INSERT INTO threadstore_metadata (owner, thread_id, namespace, key, version, value)
            VALUES ('ann', '', 'n', 'k', '7d59a3ec7c67aefe7e22e688c546b965', '[1]')""",
    ],
    "0002": [
        "UPDATE threadstore_threads SET title = 'Sea life', erased = 2",
        """INSERT INTO threadstore_tombstones (owner, thread_id, id, version, position, revision, erased_at,
            follows) VALUES ('ann', 't', 'gone', '266da13cb95633fb29d752a962b16823', 1, 2, 2000, '')""",
    ],
    "0003": [
        "UPDATE threadstore_threads SET search_revision = -1",
        """INSERT INTO threadstore_search_progress (owner, thread_id, stamp, entries, counted)
            VALUES ('ann', 't', 1, 0, 0)""",
    ],
    "0004": [
        "UPDATE threadstore_threads SET branched = 2, last_position = 8589934592",
        """INSERT INTO threadstore_branches (owner, thread_id, id, parent_id, ordinal, sequence, version,
            revision, updated_at, last_active, explicit, hidden_by, role, tokens, pinned, created_at, body)
            VALUES ('ann', 't', 'b', '', 8589934592, 0, '068c06cf780c5ae3c8efbf26d82d3ad1', 2, 2000, 0, TRUE,
            0, 'user', 5, FALSE, 2000, '{"role":"user","content":"seal"}')""",
    ],
    "0005": [
        """INSERT INTO threadstore_usage (owner, thread_id, id, created_at, model, purpose, input_tokens,
            cached_input_tokens, output_tokens) VALUES ('ann', 't', 'u', 2000, 'm', 'reply', 9, 4, 2)""",
    ],
    "0006": [],
    "0008": [],
    "0007": [
        """INSERT INTO threadstore_runs (owner, thread_id, id, number, token, status, parent_id, input_ids,
            leaf_id, created_at, finished_at, cancel_requested, erased, commit_number, event_count)
            VALUES ('ann', 't', 'r', 1, 'k', 'completed', '', '[]', '', 2000, 2000, FALSE, FALSE, 1, 0)""",
    ],
    "0009": [],
}


async def populate_up_to_revision(url, sql, revision):
    for step_revision in REVISIONS[: REVISIONS.index(revision) + 1]:
        await schema.upgrade(url, step_revision)
        for statement in REVISION_DATA[step_revision]:
            sql(statement)


def create_sync_engine(url):
    return create_engine(url.replace("postgresql:", "postgresql+psycopg:"))


def read_schema_objects(url, sql):
    if url.startswith("sqlite"):
        return sql("SELECT name, sql FROM sqlite_master ORDER BY 1")
    return sql(
        "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = 'public' "
        "UNION SELECT indexname, indexdef FROM pg_indexes WHERE schemaname = 'public' ORDER BY 1, 2"
    )


async def test_the_migrated_schema_equals_the_models(url, store):
    assert (await schema.current(url), await schema.check(url)) == (HEAD, [])


async def test_check_reports_each_difference_and_ignores_host_tables(url, store, sql):
    sql("CREATE TABLE orders (id INTEGER)")
    sql("DROP INDEX threadstore_threads_forks")
    sql("DROP TABLE threadstore_drafts")
    sql(f"DROP {'TABLE' if url.startswith('sqlite') else 'INDEX'} threadstore_search_fts")
    sql("ALTER TABLE threadstore_messages ADD COLUMN extra TEXT")
    sql("ALTER TABLE threadstore_threads DROP COLUMN title")
    sql("ALTER TABLE threadstore_threads ADD COLUMN title INTEGER")
    assert sorted(await schema.check(url)) == [
        "The column threadstore_messages.extra is unexpected.",
        "The column threadstore_threads.title differs in its type setting.",
        "The index threadstore_search_fts is missing.",
        "The index threadstore_threads_forks is missing.",
        "The table threadstore_drafts is missing.",
    ]


@pytest.mark.parametrize("revision", REVISIONS)
async def test_data_written_at_each_revision_survives_the_upgrade(url, sql, revision):
    await populate_up_to_revision(url, sql, revision)
    async with Store(url) as store:
        thread = store.scoped("ann").thread("t")
        [message] = await thread.load()
        assert (message.id, message.data, message.pinned) == ("m", make_user_message("walrus"), True)
        assert message.fields == {"stars": 5}
        assert await load_transcript(thread, at=1) == [make_user_message("seal")]
        assert [draft.data for draft in await thread.drafts()] == [make_user_message("seal")]
        assert await store.scoped("ann").metadata.get("n", "k") == [1]
        assert [hit.message.id for hit in await thread.search("walrus")] == ["m"]
        assert (await thread.info()).title == ("Sea life" if revision >= "0002" else None)
        assert (await thread.append({**make_user_message("erased"), "id": "gone"})).inserted == (
            revision < "0002"
        )
    assert await schema.check(url) == []


@pytest.mark.parametrize("revision", ["base", "0001"])
async def test_an_outdated_schema_error_names_the_upgrade_command(url, revision):
    await schema.upgrade(url, revision)
    with pytest.raises(SchemaMismatch, match="threadstore db upgrade"):
        await Store(url, upgrade=False).open()
    assert (await schema.current(url) or "base") == revision
    assert "threadstore db upgrade" in (await schema.check(url))[0]


async def test_a_newer_schema_is_rejected_and_left_unchanged(url, sql):
    await schema.upgrade(url, "0001")
    sql("UPDATE threadstore_version SET version_num = '9999'")
    expected_objects = read_schema_objects(url, sql)
    for call in (Store(url).open(), schema.upgrade(url), schema.downgrade(url, "base", destroy=True)):
        with pytest.raises(SchemaMismatch, match="Upgrade threadstore"):
            await call
    assert (await schema.current(url), read_schema_objects(url, sql)) == ("9999", expected_objects)


async def test_a_failed_migration_is_rolled_back(url, sql):
    await populate_up_to_revision(url, sql, "0001")
    sql("CREATE TABLE threadstore_search_blocks (placeholder INTEGER)")
    expected_objects = read_schema_objects(url, sql)
    with pytest.raises(Unavailable, match="already exists"):
        await Store(url).open()
    assert (await schema.current(url), read_schema_objects(url, sql)) == ("0001", expected_objects)
    sql("DROP TABLE threadstore_search_blocks")
    async with Store(url) as store:
        assert await load_transcript(store.scoped("ann").thread("t")) == [make_user_message("walrus")]


async def test_a_killed_migration_is_rolled_back(url, sql):
    program = """if True:
        import asyncio, os, sys, sqlalchemy, threadstore

        @sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
        def kill_process(connection, cursor, statement, *_):
            if "CREATE TABLE threadstore_search_blocks" in statement:
                os.kill(os.getpid(), 9)

        asyncio.run(threadstore.Store(sys.argv[1]).open())
    """
    await populate_up_to_revision(url, sql, "0001")
    expected_objects = read_schema_objects(url, sql)
    assert subprocess.run([sys.executable, "-c", program, url], timeout=60).returncode == -9
    assert (await schema.current(url), read_schema_objects(url, sql)) == ("0001", expected_objects)
    async with Store(url) as store:
        assert await load_transcript(store.scoped("ann").thread("t")) == [make_user_message("walrus")]


async def test_a_downgrade_that_loses_data_requires_destroy(url, sql):
    async with Store(url) as store:
        await store.thread("t").append(make_user_message("walrus"))
        assert await store.search("walrus")
    await schema.downgrade(url, "0001")
    with pytest.raises(Conflict, match=r"data in threadstore_messages, threadstore_threads\.$"):
        await schema.downgrade(url, "base")
    async with Store(url) as store:
        assert len(await store.search("walrus")) == 1
    sql("UPDATE threadstore_threads SET title = 'Sea life'")
    with pytest.raises(Conflict, match=r"data in threadstore_threads\.title\.$"):
        await schema.downgrade(url, "0001")
    assert await schema.check(url) == []
    await schema.downgrade(url, "base", destroy=True)
    assert read_schema_objects(url, sql) == []


async def test_an_unknown_revision_or_wrong_direction_is_rejected(url):
    await schema.upgrade(url, "0002")
    for call in (schema.upgrade(url, "0001"), schema.downgrade(url, "head"), schema.upgrade(url, "7")):
        with pytest.raises(InvalidArgument):
            await call
    assert await schema.current(url) == "0002"


async def test_only_an_upgrade_creates_a_file(tmp_path):
    path = tmp_path / "typo.db"
    for call in (schema.current(path), schema.check(path), schema.downgrade(path, "base")):
        with pytest.raises(NotFound):
            await call
    assert "CREATE TABLE" in schema.sql(path)
    assert not path.exists()


async def test_the_generated_sql_builds_the_same_schema(url):
    options = {} if url.startswith("sqlite") else {"schema": "Chat-2"}
    for start, to in [("base", "0001"), ("0001", HEAD), (HEAD, "base"), ("base", HEAD)]:
        statements = schema.sql(url, start, to, **options)
        if url.startswith("sqlite"):
            with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
                connection.executescript(statements)
        else:
            with psycopg.connect(url, autocommit=True) as connection:
                connection.execute(statements)
        assert (await schema.current(url, **options) or "base") == to
    assert await schema.check(url, **options) == []


async def test_all_objects_are_created_in_the_configured_schema(postgres_url):
    async with (
        Store(postgres_url, schema="select") as first_store,
        Store(f"{postgres_url}?schema=Two") as second_store,
    ):
        await first_store.thread("t").append(*[make_user_message("walrus")] * 60)
        await second_store.thread("t").append(make_user_message("seal"))
        assert [len(await store.search("walrus")) for store in (first_store, second_store)] == [10, 0]
        assert await load_transcript(await second_store.thread("t").fork("u")) == [make_user_message("seal")]
        assert await first_store.thread("t").delete()
        assert repr(first_store) != repr(second_store)
    with psycopg.connect(postgres_url) as connection:
        select_namespaces = (
            "SELECT DISTINCT relnamespace::regnamespace::text FROM pg_class WHERE relname ~ 'threadstore'"
        )
        assert sorted(connection.execute(select_namespaces)) == [('"Two"',), ('"select"',)]
    assert await schema.check(postgres_url, schema="select") == []
    assert await schema.current(postgres_url) is None


async def test_a_role_that_owns_only_its_schema_can_migrate_it(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute("CREATE ROLE schema_owner LOGIN; CREATE SCHEMA chat AUTHORIZATION schema_owner")
    async with Store(postgres_url.replace("postgres@", "schema_owner@"), schema="chat") as store:
        assert (await store.thread("t").save([make_user_message("hi")])).inserted == 1


@pytest.mark.parametrize(
    ("url", "name"),
    [("chat.db", "a"), ("postgresql://h/d?schema=b", "a")]
    + [("postgresql://h/d", name) for name in ("", 'a"b', "pg_temp", "a" * 64, 5)],
)
def test_an_invalid_schema_name_is_rejected(url, name):
    with pytest.raises(InvalidArgument, match="schema"):
        Store(url, schema=name)


async def test_include_name_excludes_threadstore_tables_from_autogenerate(url, store, sql):
    sql("CREATE TABLE orders (id INTEGER)")
    engine = create_sync_engine(url)
    with engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"include_name": schema.include_name})
        changes = compare_metadata(context, MetaData())
        assert context.get_current_revision() is None
    engine.dispose()
    assert [(change, table.name) for change, table in changes] == [("remove_table", "orders")]


async def test_a_migration_does_not_change_the_logging_configuration(url, caplog):
    caplog.set_level(logging.INFO)
    handlers = list(logging.root.handlers)
    await schema.upgrade(url)
    logging.getLogger("alembic.runtime.migration").info("the host's own")
    assert [record.message for record in caplog.records if "alembic" in record.name] == ["the host's own"]
    assert logging.root.handlers == handlers


async def test_different_databases_migrate_concurrently(tmp_path, postgres_url):
    urls = [tmp_path / "a.db", tmp_path / "b.db", postgres_url]
    await asyncio.gather(*map(schema.upgrade, urls))
    assert await asyncio.gather(*map(schema.check, urls)) == [[]] * 3


async def test_a_backup_of_an_open_database_can_be_restored(url, thread, sql, tmp_path, postgres_server):
    await thread.append(make_user_message("walrus"))
    await thread.search("walrus")
    if url.startswith("sqlite"):
        sql("VACUUM INTO ?", str(tmp_path / "backup.db"))
        restored_url = shutil.copy(tmp_path / "backup.db", tmp_path / "restored.db")
    else:
        restored_url, dump_path = f"{url}_restored", tmp_path / "dump"
        sql(f"CREATE DATABASE {restored_url.rpartition('/')[2]}")
        binary_directory = postgres_server.binaries
        subprocess.run(
            [binary_directory / "pg_dump", "-Fc", "-t", "*.threadstore_*", "-f", dump_path, url], check=True
        )
        subprocess.run(
            [binary_directory / "pg_restore", "--single-transaction", "-d", restored_url, dump_path],
            check=True,
        )
    assert await schema.check(restored_url) == []
    async with Store(restored_url, upgrade=False) as store:
        assert [hit.message.data for hit in await store.search("walrus")] == [make_user_message("walrus")]


def test_the_db_commands_inspect_upgrade_and_downgrade_the_schema(url, sql):
    def run_db_command(*arguments, **options):
        result = CliRunner().invoke(app, ["db", *arguments], env={"THREADSTORE_URL": url}, **options)
        return result.exit_code, result.output

    assert all(revision in run_db_command("history")[1] for revision in REVISIONS)
    assert "CREATE TABLE threadstore_messages" in run_db_command("upgrade", "--sql")[1]
    assert "CREATE TABLE threadstore_messages" not in run_db_command("upgrade", "--sql", "--from", "0001")[1]
    assert "DROP TABLE" in run_db_command("downgrade", "0001", "--sql")[1]
    assert (
        run_db_command("upgrade", "0001", "--sql", "--from", "0002")[0]
        == run_db_command("upgrade", "--from", "0001")[0]
        == 1
    )
    progress_line = f"[1/1] Applying 0001: {schema.history()['0001']}\n"
    assert run_db_command("upgrade", "0001") == (0, f"{progress_line}The schema is at revision 0001.\n")
    assert (run_db_command("current"), run_db_command("check")[0]) == ((0, "0001\n"), 1)
    assert (run_db_command("upgrade")[0], run_db_command("current"), run_db_command("check")[0]) == (
        0,
        (0, f"{HEAD} (head)\n"),
        0,
    )
    sql(REVISION_DATA["0001"][-1])
    for answer in ("n\n", ""):
        status, output = run_db_command("downgrade", "base", input=answer)
        assert (status, "threadstore_metadata" in output, run_db_command("check")[0]) == (1, True, 0)
    assert (run_db_command("downgrade", "base", input="y\n")[0], run_db_command("current")) == (
        0,
        (0, "base\n"),
    )


async def test_waiting_for_the_process_migration_lock_times_out(url, monkeypatch):
    monkeypatch.setattr("threadstore.database.migrations._GENERATE_SQL_TIMEOUT_SECONDS", 0.01)
    with migrations.MIGRATION_LOCK:
        with pytest.raises(Unavailable, match="another migration"):
            await schema.upgrade(url, timeout=0.5)
        with pytest.raises(Unavailable, match="another migration"):
            schema.sql(url)
    assert await schema.current(url) is None
