"""Upgrading a database that other processes still use, and reporting progress."""

import asyncio
import sqlite3

import psycopg
import pytest

from threadstore import schema

REVISIONS = list(schema.history())
SELECT_WAITING_LOCKS = (
    "SELECT 1 FROM pg_locks WHERE relation = 'threadstore_drafts'::regclass AND NOT granted"
)


async def test_progress_precedes_each_revision_and_its_error_undoes_the_upgrade(url):
    calls = []

    def fail_at_last_step(revision, step_number, step_count):
        calls.append((revision, step_number, step_count))
        if step_number == step_count:
            raise LookupError

    await schema.upgrade(url, "0003")
    with pytest.raises(LookupError):
        await schema.upgrade(url, progress=fail_at_last_step)
    assert calls == [
        (revision, number, len(REVISIONS) - 3) for number, revision in enumerate(REVISIONS[3:], 1)
    ]
    assert await schema.current(url) == "0003"


async def test_the_header_query_of_the_first_release_fails_after_an_upgrade(url, sql):
    header_query = "SELECT threadstore_threads.incarnation FROM threadstore_threads"
    await schema.upgrade(url, "0003")
    assert sql(header_query) == []
    await schema.upgrade(url)
    with pytest.raises((sqlite3.OperationalError, psycopg.errors.UndefinedColumn), match="incarnation"):
        sql(header_query)


async def test_an_upgrade_that_loses_a_deadlock_is_repeated(postgres_url):
    await schema.upgrade(postgres_url, "0003")
    attempts = []
    async with await psycopg.AsyncConnection.connect(postgres_url) as writer, asyncio.timeout(60):
        await writer.execute("SET deadlock_timeout = '60s'; LOCK threadstore_drafts IN ROW EXCLUSIVE MODE")
        upgrade = asyncio.create_task(
            schema.upgrade(postgres_url, "0004", progress=lambda *step: attempts.append(step))
        )
        while not await (await writer.execute(SELECT_WAITING_LOCKS)).fetchall():
            await asyncio.sleep(0.01)
        await writer.execute("LOCK threadstore_threads IN ROW EXCLUSIVE MODE")
        await writer.commit()
        assert await upgrade == "0004"
    assert len(attempts) == 2
