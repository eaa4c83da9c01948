"""Regenerate and switch by thread length, a turn by branch count, and openai-agents' branches."""

import itertools
from contextlib import closing
from unittest.mock import patch

from agents.extensions.memory import AdvancedSQLiteSession

from scripts.benchmarks.harness import BACKENDS, get_sqlite_path, measure_medians, print_table
from scripts.benchmarks.turns import MAX_TOKENS, run_turn
from scripts.benchmarks.workloads import MESSAGE_POOL, append_from_pool
from threadstore import Compactor, Store
from threadstore.database.postgresql_connection import PostgreSQLConnection
from threadstore.database.sqlite_worker import SQLiteConnection

PAGE_SIZE = 50
STATEMENT_METHODS = {
    "SQLite": (SQLiteConnection, "execute"),
    "PostgreSQL": (PostgreSQLConnection, "fetch"),
}


async def create_thread(store, thread_id, message_count):
    thread = store.thread(thread_id)
    await append_from_pool(lambda batch: thread.append(*batch), message_count)
    return thread


async def prepare_operations(thread):
    """Return functions that regenerate the last reply, and that alternate between two of its versions."""
    question, reply = await thread.slice(-2)
    [other_reply_id] = (await thread.create_branch(MESSAGE_POOL[1], parent_id=question.id)).ids
    reply_ids, replies = itertools.cycle([reply.id, other_reply_id]), itertools.cycle(MESSAGE_POOL[3::2])

    async def regenerate_reply():
        await thread.create_branch(parent_id=question.id)
        await thread.append(next(replies))

    async def switch_reply():
        assert (await thread.switch_branch(next(reply_ids))).inserted == 1

    async def switch_and_read():
        await switch_reply()
        assert len(await thread.page(limit=PAGE_SIZE, newest_first=True)) == PAGE_SIZE

    return {"regenerate": regenerate_reply, "switch": switch_reply, "switch and read": switch_and_read}


async def prepare_peer_operations(peer_session, message_count):
    """Return the peer's equivalents of `prepare_operations`."""
    await append_from_pool(peer_session.add_items, message_count)
    branch_names = (f"branch-{number}" for number in itertools.count())
    alternatives = itertools.cycle(["main", "branch-0"])

    async def regenerate_reply():
        # The new branch ends before the turn's question.
        await peer_session.create_branch_from_turn(message_count // 2, next(branch_names))
        await peer_session.add_items(MESSAGE_POOL[:2])

    async def switch_reply():
        await peer_session.switch_to_branch(next(alternatives))

    async def switch_and_read():
        await switch_reply()
        assert len(await peer_session.get_items(PAGE_SIZE)) == PAGE_SIZE

    await regenerate_reply()
    assert len(await peer_session.get_items()) == message_count
    return {"regenerate": regenerate_reply, "switch": switch_reply, "switch and read": switch_and_read}


async def count_queries(backend, call):
    """Return the number of SELECT statements that `call()` sends to the driver."""
    connection_class, method_name = STATEMENT_METHODS[backend]
    method, statements = getattr(connection_class, method_name), []

    def record_statement(connection, sql, *arguments, **options):
        statements.append(sql)
        return method(connection, sql, *arguments, **options)

    with patch.object(connection_class, method_name, record_statement):
        assert await call()
    return sum("SELECT" in sql for sql in statements)


async def measure_turns(session, backend, store):
    """Return the table row of a turn on a thread without branches, and on an equal one with many."""
    branch_count, compactor = session.scale_size(1000), Compactor(MAX_TOKENS)
    linear, branched = [await create_thread(store, name, 2000) for name in ("linear", "branched")]
    for question in (await branched.load())[-2 * branch_count :: 2]:
        await branched.create_branch(MESSAGE_POOL[1], parent_id=question.id, activate=False)
    turns = {
        "linear": lambda: run_turn(linear, compactor),
        "branched": lambda: run_turn(branched, compactor),
    }
    linear_ms, branched_ms = (await measure_medians(turns, session.scale_size(800), burst_size=2)).values()
    goal = f"A turn with {branch_count:,} branches / with none"
    session.record_maximum_goal(goal, backend, branched_ms / linear_ms, 1.1)

    query_count = await count_queries(backend, branched.list_branch_points)
    assert query_count, "The recorder saw no query."
    session.record_maximum_goal("Queries of `list_branch_points`", backend, query_count, 1)
    [listing_ms] = (await measure_medians({"list": branched.list_branch_points}, 10)).values()
    return [backend, linear_ms, branched_ms, listing_ms]


async def measure_by_length(session, backend, store, sizes):
    """Yield a table row for each write, with its median milliseconds at each of `sizes`."""
    operations = {
        size: await prepare_operations(await create_thread(store, str(size), size)) for size in sizes
    }
    for name in ("switch", "regenerate"):
        contenders = {size: operations[size][name] for size in sizes}
        short_ms, long_ms = (await measure_medians(contenders, session.scale_size(200))).values()
        goal = f"A {name} at {sizes[1]:,} messages / at {sizes[0]}"
        session.record_maximum_goal(goal, backend, long_ms / short_ms, 2)
        yield [backend, name, short_ms, long_ms]


async def measure_beside_peer(session, stores, message_count):
    """Yield a table row for each operation. The peer runs on SQLite for both comparisons."""
    operations = {
        backend: await prepare_operations(await create_thread(store, "beside peer", message_count))
        for backend, store in stores.items()
    }
    path = get_sqlite_path(session.create_database("SQLite"))
    with closing(AdvancedSQLiteSession(session_id="t", db_path=path, create_tables=True)) as peer_session:
        operations["peer"] = await prepare_peer_operations(peer_session, message_count)
        for name in ("switch", "switch and read", "regenerate"):
            contenders = {contender: by_name[name] for contender, by_name in operations.items()}
            medians = await measure_medians(contenders, 30, burst_size=5)
            for backend in stores:
                goal = f"A {name} at {message_count:,} messages, against `AdvancedSQLiteSession`"
                cause = "The peer's switch sets an attribute and writes nothing." if "switch" in name else ""
                session.record_minimum_goal(
                    goal, backend, medians["peer"] / medians[backend], 10, cause=cause
                )
            yield [name, *medians.values()]


async def run_benchmark(session):
    sizes, peer_size = (100, session.scale_size(100_000)), session.scale_size(10_000)
    turn_rows, length_rows = [], []
    async with (
        Store(session.create_database("SQLite")) as sqlite_store,
        Store(session.create_database("PostgreSQL")) as postgresql_store,
    ):
        stores = dict(zip(BACKENDS, (sqlite_store, postgresql_store), strict=True))
        for backend, store in stores.items():
            turn_rows.append(await measure_turns(session, backend, store))
            length_rows += [row async for row in measure_by_length(session, backend, store, sizes)]
        peer_rows = [row async for row in measure_beside_peer(session, stores, peer_size)]

    header = ["Database", "A turn, no branches", "A turn, with branches", "`list_branch_points`"]
    print_table(f"A thread with {session.scale_size(1000):,} branches, median ms", header, turn_rows)
    header = ["Database", "Write", *(f"{size:,} messages" for size in sizes)]
    print_table("Branch writes at the end of a thread, median ms", header, length_rows)
    header = ["Operation", *BACKENDS, "`AdvancedSQLiteSession`"]
    print_table(f"Branches at {peer_size:,} messages beside openai-agents, median ms", header, peer_rows)
