"""Write the fixtures of a release to `tests/releases/<version>/`.

Run this once per release, from the root of this checkout, with the interpreter of a checkout of the
released commit. It uses only the public API, so that interpreter's threadstore writes the data:

    git worktree add ../released <commit>
    (cd ../released && scripts/setup)
    createdb fixtures
    ../released/.venv/bin/python -m tests.releases.generate_fixtures postgresql://127.0.0.1/fixtures

The database must be empty, on the oldest supported PostgreSQL, with its `pg_dump` on the PATH. Never
regenerate the fixtures with later code: they stand for the databases that users already have.

| File | Content |
|---|---|
| `store.sqlite`, `postgresql.sql` | The same scenarios, written through each driver |
| `export.jsonl` | A lossless export of `store.sqlite` |
| `langgraph.sqlite` | A LangGraph checkpointer that holds the middleware's state |
| `*.json.gz` | For each database, what clients hold and what the release returned for each read and turn |
"""

import argparse
import asyncio
import gzip
import json
import re
import shutil
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from tests.releases import compaction_scenarios as compaction
from tests.releases import integration_scenarios as integrations
from tests.releases import langgraph_scenarios as langgraph
from tests.releases import storage_scenarios as storage
from tests.releases.reads import VERIFICATION_FIELDS, read_store, select_fields
from threadstore import Store
from threadstore.transfer import export_threads


async def populate_database(url, checkpointer_path):
    """Write every scenario, and return the values that clients would hold."""
    async with Store(url) as store:
        client_state = {
            "issued_views": await compaction.populate_compaction(store),
            "reply_ids": await integrations.populate_chat_endpoint(store, url),
            "run_state": await integrations.populate_openai_agents(store),
            "chatkit_cursor": await integrations.populate_chatkit(store),
            "cursors": await storage.populate_storage(store),
        }
        await integrations.populate_pydantic_ai(store)
        await langgraph.populate_langgraph(store, checkpointer_path)
        await storage.build_search_index(store)
    return client_state


async def record_results(url, checkpointer_path, client_state):
    """Return the results of every read and next turn. The turns modify the database and the checkpointer."""
    summarizer = compaction.CountingSummarizer()
    async with Store(url) as store:
        results = {
            "generated_at": time.time(),
            "client_state": client_state,
            "verification": select_fields(await store.verify(), VERIFICATION_FIELDS),
            "reads": await read_store(store),
            "cursor_pages": await storage.follow_cursors(store, client_state["cursors"]),
            "search": await storage.search_indexed_threads(store),
            "backlog_search": await storage.search_backlog(store),
            "views": await compaction.read_views(store, summarizer),
            "next_views": await compaction.run_next_turns(store, summarizer),
            "calibration": await compaction.read_calibration(store, summarizer),
            "chat_endpoint": await integrations.resume_chat_endpoint(store, url),
            "openai_agents": await integrations.resume_openai_agents(
                store, summarizer, client_state["run_state"]
            ),
            "pydantic_ai": await integrations.resume_pydantic_ai(store, summarizer),
            "chatkit": await integrations.resume_chatkit(store, client_state["chatkit_cursor"]),
            "langgraph": await langgraph.resume_langgraph(store, checkpointer_path, summarizer),
        }
    if summarizer.call_count:
        raise RuntimeError(f"The next turns made {summarizer.call_count} summarizer calls, expected 0.")
    return results


def dump_postgresql(url):
    """Return SQL that any driver can execute: no owners, no COPY and no psql meta-commands."""
    command = ["pg_dump", "--no-owner", "--no-privileges", "--rows-per-insert=1000", "--encoding=UTF8", url]
    dump = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return re.sub(rb"(?m)^\\(un)?restrict .*\n", b"", dump)


def copy_sqlite(source_path, target_path):
    with closing(sqlite3.connect(source_path)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    shutil.copyfile(source_path, target_path)


def write_results(path, results):
    path.write_bytes(gzip.compress(json.dumps(results, indent=1).encode()))


async def generate_fixtures(postgresql_url, output_directory, work_directory):
    database_path, checkpointer_path = work_directory / "store.sqlite", work_directory / "langgraph.sqlite"
    sqlite_url = f"sqlite:///{database_path}"
    client_state = await populate_database(sqlite_url, checkpointer_path)
    copy_sqlite(database_path, output_directory / "store.sqlite")
    copy_sqlite(checkpointer_path, output_directory / "langgraph.sqlite")
    async with Store(sqlite_url) as store:
        with (output_directory / "export.jsonl").open("w", encoding="utf-8") as file:
            await export_threads(store, file)
    results = await record_results(sqlite_url, checkpointer_path, client_state)
    write_results(output_directory / "sqlite.json.gz", results)

    checkpointer_path = work_directory / "langgraph-postgresql.sqlite"
    client_state = await populate_database(postgresql_url, checkpointer_path)
    (output_directory / "postgresql.sql").write_bytes(dump_postgresql(postgresql_url))
    results = await record_results(postgresql_url, checkpointer_path, client_state)
    write_results(output_directory / "postgresql.json.gz", results)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("postgresql_url", help="the URL of an empty PostgreSQL database")
    arguments = parser.parse_args()
    output_directory = Path(__file__).parent / version("threadstore")
    if output_directory.exists():
        parser.error(f"{output_directory} exists, and the fixtures of a release must not be regenerated.")
    output_directory.mkdir()
    with tempfile.TemporaryDirectory() as work_directory:
        asyncio.run(generate_fixtures(arguments.postgresql_url, output_directory, Path(work_directory)))


if __name__ == "__main__":
    main()
