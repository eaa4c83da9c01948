"""The throughput of 64 tasks that append concurrently, beside the openai-agents stores."""

import asyncio
import statistics
import time

from scripts.benchmarks.driver_baseline import measure_driver_baseline
from scripts.benchmarks.harness import BACKENDS, describe_baseline, print_table
from scripts.benchmarks.paired import measure_pairs, record_paired_goal
from scripts.benchmarks.peer_sessions import open_peer_store
from scripts.benchmarks.workloads import generate_tool_round, generate_transcript
from threadstore import Store

WRITER_COUNT = 64
APPENDS_PER_WRITER = 30
MESSAGES = generate_transcript(2)
PAIR_COUNT = 15
# By backend and thread count.
TARGET_RATIOS = {
    ("SQLite", WRITER_COUNT): 5,
    ("SQLite", 1): 5,
    ("PostgreSQL", WRITER_COUNT): 8,
    ("PostgreSQL", 1): 5,
}
_PYTHON_OVERHEAD = "The rest is Python: checking, hashing, estimating tokens and waking the callers."
SHORTFALL_CAUSES = {
    ("SQLite", WRITER_COUNT): _PYTHON_OVERHEAD,
    ("SQLite", 1): _PYTHON_OVERHEAD,
    ("PostgreSQL", WRITER_COUNT): "Python and the server's ten processes share the machine's cores.",
    ("PostgreSQL", 1): "Each append holds the thread's lock until its own commit is synced.",
}


async def measure_append_rate(session, appenders):
    """Return the appends per second of `WRITER_COUNT` tasks, divided evenly among `appenders`."""
    append_count = session.scale_size(APPENDS_PER_WRITER)
    writer_appenders = appenders * (WRITER_COUNT // len(appenders))

    async def run_writer(append_messages):
        for _ in range(append_count):
            await append_messages(MESSAGES)

    started = time.perf_counter()
    await asyncio.gather(*map(run_writer, writer_appenders))
    return WRITER_COUNT * append_count / (time.perf_counter() - started)


def build_appenders(store, thread_count):
    """Return a function for each thread, which appends a list of messages to it."""
    return [
        lambda messages, thread_id=str(number): store.thread(thread_id).append(*messages)
        for number in range(thread_count)
    ]


async def measure_append_baseline(session, backend, thread_count):
    """Return the driver baseline of one append, in milliseconds."""

    async def prepare_writers(store):
        return lambda: measure_append_rate(session, build_appenders(store, thread_count))

    total_ms = await measure_driver_baseline(session, backend, prepare_writers, 3)
    return total_ms / WRITER_COUNT / session.scale_size(APPENDS_PER_WRITER)


async def measure_paired_writers(session, backend):
    """Measure pairs in which each writer appends a question, and then the rest of its round."""
    rounds = [generate_tool_round(number) for number in range(session.scale_size(PAIR_COUNT))]

    async def append_round(append_messages, number):
        await append_messages(rounds[number][:1])
        await append_messages(rounds[number][1:])

    def build_operation(appenders):
        return lambda number: asyncio.gather(*[append_round(appender, number) for appender in appenders])

    async with (
        Store(session.create_database(backend)) as store,
        open_peer_store(session.create_database(backend)) as create_peer_session,
    ):
        appenders = await create_appenders(store, create_peer_session, WRITER_COUNT)
        return await measure_pairs(*map(build_operation, appenders), len(rounds))


async def create_appenders(store, create_peer_session, thread_count):
    """Return threadstore's append functions and the peer's, after one call to each."""
    appenders = build_appenders(store, thread_count)
    peer_appenders = [(await create_peer_session(str(number))).add_items for number in range(thread_count)]
    for append_messages in (*appenders, *peer_appenders):
        await append_messages(MESSAGES)
    return appenders, peer_appenders


async def measure_writers(session, backend, thread_count):
    async with (
        Store(session.create_database(backend)) as store,
        open_peer_store(session.create_database(backend)) as create_peer_session,
    ):
        appenders, peer_appenders = await create_appenders(store, create_peer_session, thread_count)
        rounds = [
            (
                await measure_append_rate(session, appenders),
                await measure_append_rate(session, peer_appenders),
            )
            for _ in range(3)
        ]
    rate, peer_rate = map(statistics.median, zip(*rounds, strict=True))

    # The replay is sequential, so statements that ran in parallel have no baseline.
    if backend == "PostgreSQL" and thread_count > 1:
        note = ""
    else:
        note = describe_baseline(
            1000 / peer_rate, await measure_append_baseline(session, backend, thread_count)
        )
    goal = f"{WRITER_COUNT} writers, {'a thread each' if thread_count > 1 else 'all on one thread'}"
    target, cause = TARGET_RATIOS[backend, thread_count], SHORTFALL_CAUSES[backend, thread_count]
    session.record_minimum_goal(goal, backend, rate / peer_rate, target, note, cause)
    if thread_count > 1:
        result = await measure_paired_writers(session, backend)
        record_paired_goal(session, goal, backend, result, target, cause)
    return [backend, str(thread_count), f"{rate:,.0f}", f"{peer_rate:,.0f}", f"{rate / peer_rate:.1f}x"]


async def run_benchmark(session):
    rows = [
        await measure_writers(session, backend, thread_count)
        for backend in BACKENDS
        for thread_count in (WRITER_COUNT, 1)
    ]
    title = f"{WRITER_COUNT} writers, appends of two messages a second"
    print_table(title, ["Database", "Threads", "Ours", "Peer", "Ratio"], rows)
