"""The first search after an import, and the latency of appends while a backlog is indexed."""

import asyncio
import json
import statistics
import time

from scripts.benchmarks.harness import BACKENDS, print_table
from scripts.benchmarks.workloads import generate_message, generate_transcript
from threadstore import Store
from threadstore.transfer import import_threads

SIZE = 100_000
BACKLOG_THREAD_COUNT = 500
MESSAGE_LENGTH = 100
# A generated message starts with its index, and has about 17 of 50 words.
QUERIES = {
    "A rare word": "7777",
    "A common word": "parcel",
    "A question": "Where is my parcel refund?",
    "Four common words": "parcel refund delivery address",
}


async def measure_ms(awaitable):
    started = time.perf_counter()
    result = await awaitable
    return (time.perf_counter() - started) * 1000, result


def write_threads(path, thread_count, messages_per_thread):
    with path.open("w") as file:
        for number in range(thread_count):
            indexes = range(number * messages_per_thread, (number + 1) * messages_per_thread)
            messages = [generate_message(index, MESSAGE_LENGTH) for index in indexes]
            print(json.dumps({"id": f"t{number}", "messages": messages}), file=file)


async def measure_first_searches(url, path, is_one_thread):
    """Return the seconds of the import, and the milliseconds of each query on a newly opened store."""
    async with Store(url) as store:
        import_ms, _ = await measure_ms(import_threads(store, path))
    durations = []
    for query in QUERIES.values():
        async with Store(url) as store:
            duration_ms, hits = await measure_ms(
                (store.thread("t0") if is_one_thread else store).search(query)
            )
            assert hits, query
            durations.append(duration_ms)
    return import_ms / 1000, durations


async def measure_appends_while_indexing(url, thread_count):
    """Return the median and 99th percentile of an append's milliseconds, without and with indexing."""
    async with Store(url) as store:
        transcript, thread = generate_transcript(40), store.scoped("chat").thread("live")
        await asyncio.gather(
            *(store.thread(f"t{index}").append(*transcript) for index in range(thread_count))
        )

        async def sample_appends(awaitable):
            task, durations = asyncio.ensure_future(awaitable), []
            while not task.done() or len(durations) < 2:
                durations.append((await measure_ms(thread.append(transcript[0])))[0])
                await asyncio.sleep(0.005)
            await task
            return statistics.median(durations), statistics.quantiles(durations, n=100, method="inclusive")[
                -1
            ]

        return [*await sample_appends(asyncio.sleep(1)), *await sample_appends(store.update_search_index())]


async def run_benchmark(session):
    size, search_rows, append_rows = session.scale_size(SIZE), [], []
    shapes = {f"A thread of {size:,} messages": (1, size), f"{size:,} threads of one message": (size, 1)}
    for name, (thread_count, messages_per_thread) in shapes.items():
        path = session.directory / f"search-{thread_count}.jsonl"
        write_threads(path, thread_count, messages_per_thread)
        for backend in BACKENDS:
            url = session.create_database(backend)
            import_seconds, durations = await measure_first_searches(url, path, thread_count == 1)
            search_rows.append([backend, name, import_seconds, *durations])
            session.record_maximum_goal(f"First search, ms: {name.lower()}", backend, max(durations), 100)
    header = ["Database", "Searched", "Import with its index, s", *QUERIES]
    print_table("The first search after an import, in milliseconds", header, search_rows)
    for backend in BACKENDS:
        url, thread_count = session.create_database(backend), session.scale_size(BACKLOG_THREAD_COUNT)
        append_rows.append([backend, *await measure_appends_while_indexing(url, thread_count)])
    header = ["Database", "Idle, median", "Idle, p99", "Indexing, median", "Indexing, p99"]
    print_table("An append while other threads are indexed, in milliseconds", header, append_rows)
