"""Verify a store: its SQLite file, each thread, and the search index.

Each thread is checked on a snapshot, so the store can stay in use. Short threads share snapshots and
statements. A thread that is long, or has a problem, is checked alone.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched
from typing import NamedTuple

from sqlalchemy import Table, Text, literal_column, select, text, tuple_

from threadstore.concurrency import yield_to_event_loop
from threadstore.database.protocol import Database, Transaction
from threadstore.database.statements import bind_parameter
from threadstore.database.tables import SCHEMA, deleted_threads
from threadstore.database.tables.usage import usage_table
from threadstore.errors import CorruptData
from threadstore.storage.headers import ThreadKey, read_header
from threadstore.storage.integrity import ThreadVerifier
from threadstore.storage.prefetch import PrefetchingTransaction
from threadstore.storage.reads import SCAN_BATCH_SIZE
from threadstore.storage.search.fulltext import is_fulltext_consistent
from threadstore.storage.search.indexer import update_index
from threadstore.storage.search.integrity import discard_index, find_index_problem
from threadstore.storage.verification_report import MAX_LISTED_PROBLEMS, Problem, Verification
from threadstore.telemetry import logger, start_span

_KEY_BATCH_SIZE = 800
_THREADS_PER_SNAPSHOT = 200
_THREADS_PER_YIELD = 10
# Every table is queried, because a thread's row in the threads table may be missing.
_SELECT_THREAD_KEYS = {
    table: select(table.c.owner, table.c.thread_id)
    .distinct()
    .where(
        tuple_(table.c.owner, table.c.thread_id)
        >= tuple_(bind_parameter("owner", Text), bind_parameter("thread_id", Text))
    )
    .order_by(table.c.owner, table.c.thread_id)
    .limit(literal_column(str(_KEY_BATCH_SIZE)))
    for table in SCHEMA.tables.values()
    if "thread_id" in table.c and table not in (deleted_threads, usage_table)
}
_INTEGRITY_CHECKS = [text(f"PRAGMA integrity_check({name})") for name in SCHEMA.tables]


class _ListedThread(NamedTuple):
    key: ThreadKey
    empty_tables: set[Table]
    """The tables that had no row of the thread when it was listed."""


class _ThreadResult(NamedTuple):
    report: Verification
    index_problem: Problem | None = None


async def verify_store(database: Database, owner: str, repair: bool) -> Verification:
    """Verify the data of `owner`, or of every owner if `owner` is the default owner."""
    report = Verification()
    is_whole_sqlite_file = database.kind == "sqlite" and not owner
    with start_span("verify", {"database": database.kind, "repair": repair}) as attributes:
        if is_whole_sqlite_file:
            await _check_sqlite_file(database, report)
        # Writing to a corrupt file can only spread the corruption.
        repair = repair and report.ok
        should_check_fulltext = is_whole_sqlite_file and report.ok
        pending_repairs: list[Problem] = []
        record_index_problem = pending_repairs.append if repair else report.add_problem
        async for thread_report, index_problem in _verify_threads(database, owner, repair):
            report.merge(thread_report)
            if index_problem is not None:
                should_check_fulltext = False
                record_index_problem(index_problem)
            if len(pending_repairs) == MAX_LISTED_PROBLEMS:
                await _rebuild_indexes(database, pending_repairs, report)
        if should_check_fulltext and not await _check_fulltext_index(database):
            reason = "the full-text index is inconsistent with the stored index blocks"
            record_index_problem(Problem("search", "", "", None, reason))
        if pending_repairs:
            await _rebuild_indexes(database, pending_repairs, report)
        attributes.update(threads=report.threads, found=report.found, repaired=report.repaired)
    if report.found:
        logger.warning("verify() found %d problems and repaired %d.", report.found, report.repaired)
    return report


async def _check_sqlite_file(database: Database, report: Verification) -> None:
    for statement in _INTEGRITY_CHECKS:
        try:
            output_lines = [line for (line,) in await database.run_statement(statement, {})]
        except CorruptData as error:
            output_lines = [str(error)]
        if output_lines != ["ok"]:
            report.add_problem(Problem("file", "", "", None, output_lines[0]))


async def _verify_threads(database: Database, owner: str, repair: bool) -> AsyncIterator[_ThreadResult]:
    """Yield the totals of the intact short threads, and the result of each other thread in key order."""
    async for key_batch in _iterate_key_batches(database, owner):
        remaining_threads: list[_ListedThread] = []
        screenings = (
            _screen_threads(database, threads)
            for threads in batched(key_batch, _THREADS_PER_SNAPSHOT, strict=False)
        )
        async for report, threads in _run_concurrently(screenings, database.max_concurrency):
            remaining_threads += threads
            yield _ThreadResult(report)
        checks = (_verify_thread(database, *thread, repair) for thread in remaining_threads)
        async for result in _run_concurrently(checks, database.max_concurrency):
            yield result


async def _run_concurrently[R](awaitables: Iterable[Awaitable[R]], concurrency: int) -> AsyncIterator[R]:
    """Yield the results in order. Running several checks at once overlaps their round trips."""
    for group in batched(awaitables, concurrency, strict=False):
        for result in await asyncio.gather(*group, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            yield result


async def _screen_threads(
    database: Database, threads: Sequence[_ListedThread]
) -> tuple[Verification, Sequence[_ListedThread]]:
    """Run every check on the short threads among `threads`, on one snapshot and with shared statements.

    Returns:
        The totals of the intact threads, and the threads that are long or have a problem.
    """

    async def run_checks(transaction: Transaction) -> tuple[Verification, Sequence[_ListedThread]]:
        transaction = PrefetchingTransaction(transaction, threads[-1].key)
        report, remaining_threads = Verification(), []
        for index, thread in enumerate(threads, 1):
            if thread_report := await _screen_thread(transaction, database.kind, thread):
                report.merge(thread_report)
            else:
                remaining_threads.append(thread)
            if index % _THREADS_PER_YIELD == 0:
                await yield_to_event_loop()
        return report, remaining_threads

    try:
        return await database.read(run_checks)
    except CorruptData:  # Checking each thread alone shows which of them are unreadable.
        return Verification(), threads


async def _screen_thread(transaction: Transaction, kind: str, thread: _ListedThread) -> Verification | None:
    """Return the report of a short thread that has no problem, or None for any other thread."""
    message_count = (await read_header(transaction, thread.key)).message_count
    if type(message_count) is not int or message_count >= SCAN_BATCH_SIZE:
        return None
    verifier = ThreadVerifier(transaction, thread.key, repair=False, empty_tables=thread.empty_tables)
    await verifier.check_thread()
    if verifier.report.found or await find_index_problem(transaction, kind, thread.key):
        return None
    return verifier.report


async def _iterate_key_batches(database: Database, owner: str) -> AsyncIterator[list[_ListedThread]]:
    """Yield the threads in batches, in key order."""
    start_key, last_pair = ThreadKey(owner=owner, thread_id=""), None
    while True:
        pairs_by_table = {
            table: set(map(tuple, await database.run_statement(statement, start_key)))
            for table, statement in _SELECT_THREAD_KEYS.items()
        }
        all_pairs = sorted(set().union(*pairs_by_table.values()))[:_KEY_BATCH_SIZE]
        pairs = [(row_owner, thread_id) for row_owner, thread_id in all_pairs if owner in ("", row_owner)]
        # The query's lower bound is inclusive, so a batch starts with the last pair of the previous one.
        yield [
            _ListedThread(
                _to_thread_key(*pair),
                {table for table, stored in pairs_by_table.items() if pair not in stored},
            )
            for pair in pairs
            if pair != last_pair
        ]
        if len(pairs) < _KEY_BATCH_SIZE:
            return
        last_pair = pairs[-1]
        start_key = _to_thread_key(*last_pair)


def _to_thread_key(owner: str, thread_id: str) -> ThreadKey:
    return ThreadKey(owner=owner, thread_id=thread_id)


async def _verify_thread(
    database: Database, thread_key: ThreadKey, empty_tables: set[Table], repair: bool
) -> _ThreadResult:
    """Check a thread on a snapshot. Take its write lock only if there is something to repair."""

    async def run_verifier(transaction: Transaction, *, repair: bool) -> ThreadVerifier:
        verifier = ThreadVerifier(
            transaction, thread_key, repair=repair, empty_tables=() if repair else empty_tables
        )
        await verifier.check_thread()
        return verifier

    owner, thread_id = thread_key["owner"], thread_key["thread_id"]
    report = Verification()
    try:
        verifier = await database.read(partial(run_verifier, repair=False))
        if repair and verifier.has_repairable_problem:
            verifier = await database.write(partial(run_verifier, repair=True))
        report = verifier.report
        reason = await database.read(
            lambda transaction: find_index_problem(transaction, database.kind, thread_key)
        )
    except CorruptData:
        report.add_problem(Problem("file", owner, thread_id, None, "its rows cannot be read"))
        return _ThreadResult(report)
    return _ThreadResult(
        report, None if reason is None else Problem("search", owner, thread_id, None, reason)
    )


async def _check_fulltext_index(database: Database) -> bool:
    """Return True if SQLite's full-text index is readable and consistent with the index blocks."""
    try:
        return await database.read(is_fulltext_consistent)
    except CorruptData:
        return False


async def _rebuild_indexes(database: Database, problems: list[Problem], report: Verification) -> None:
    """Index the threads of `problems` again, and move the problems to `report` as repaired."""
    thread_keys = [_to_thread_key(problem.owner, problem.thread) for problem in problems]
    await database.write(lambda transaction: discard_index(transaction, database.kind, thread_keys))
    for problem in problems:
        with suppress(CorruptData):  # A corrupt message is reported as a separate problem.
            await update_index(database, problem.owner, problem.thread)
        report.add_problem(problem, repaired=True)
    problems.clear()
