"""Reading, searching, importing and exporting, on a store and on one ten times its size."""

import json
import os
import random
import subprocess
import sys
import time
from functools import partial
from itertools import cycle, product
from pydoc_data.topics import topics

import psycopg

from scripts.benchmarks.harness import BACKENDS, get_sqlite_path, measure_medians, print_table
from scripts.benchmarks.workloads import MESSAGE_POOL
from threadstore import Store
from threadstore.transfer import import_threads

THREAD_LENGTH = 200
PYTHON_MANUAL = " ".join(" ".join(topics.values()).split())
EXCERPT_OFFSETS = random.Random(0).sample(range(len(PYTHON_MANUAL) - 570), 2000)
# The index grows with the vocabulary, and the generated messages use only about 50 words.
CORPORA = {
    "50 words": MESSAGE_POOL,
    "Python's manual": [
        {**message, "content": PYTHON_MANUAL[offset : offset + 565]}
        for message, offset in zip(MESSAGE_POOL, EXCERPT_OFFSETS, strict=True)
    ],
}
SEARCH_QUERY = "When was the refund for my flight ticket confirmed?"

TRANSFER_PROGRAM = """
import asyncio, os, sys, time
from threadstore import Store
from threadstore.transfer import export_threads, import_threads

async def main(url, source=None):
    async with Store(url) as store:
        started = time.perf_counter()
        with open(os.devnull, "w", encoding="utf-8") as file:
            result = await (import_threads(store, source) if source else export_threads(store, file))
        print(result.messages, time.perf_counter() - started)

asyncio.run(main(*sys.argv[1:]))
"""
# A child inherits its parent's peak resident size, so a small intermediate process starts the transfer.
LAUNCHER_PROGRAM = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-c", *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""
POSTGRESQL_SIZE_QUERY = (
    "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables WHERE relname LIKE 'threadstore%'"
)


def write_import_file(path, message_count, thread_length=THREAD_LENGTH, corpus=MESSAGE_POOL):
    """Write conversations in which each message has a unique word, and return the messages' JSON bytes."""
    json_bytes = 0
    with path.open("w", encoding="utf-8") as file:
        for start in range(0, message_count, thread_length):
            messages = []
            for index in range(start, start + thread_length):
                message = corpus[index % len(corpus)]
                messages.append({**message, "content": f"m{index} {message['content']}"})
            array = json.dumps(messages, separators=(",", ":"), ensure_ascii=False)
            json_bytes += len(array.encode()) - thread_length - 1  # Without the commas and brackets.
            file.write(f'{{"id": "{start // thread_length}", "messages": {array}}}\n')
    return json_bytes


def measure_transfer(expected_count, url, *source):
    """Import `source`, or else export, in a new process. Return the cells for messages per second and MiB."""
    command = [sys.executable, "-c", LAUNCHER_PROGRAM, TRANSFER_PROGRAM, url, *source]
    message_count, seconds, peak_mib = map(float, subprocess.check_output(command).split())
    assert message_count == expected_count
    return f"{expected_count / seconds:,.0f}", peak_mib


def get_database_bytes(backend, url):
    if backend == "SQLite":
        return os.path.getsize(get_sqlite_path(url))
    with psycopg.connect(url) as connection:
        [size] = connection.execute(POSTGRESQL_SIZE_QUERY).fetchone()
    return int(size)


async def prepare_reads(store, message_count):
    """Return the read operations by name. Each cycles through 50 threads spread over the store."""
    # Indexing every thread would take minutes. With a tenth, the index still grows with the store.
    indexed_threads = [store.thread(str(number)) for number in range(0, message_count // THREAD_LENGTH, 10)]
    for thread in indexed_threads:
        await thread.search("m1")

    def cycle_over_threads(read_thread):
        threads = cycle(indexed_threads[:: max(len(indexed_threads) // 50, 1)])

        async def read_next_thread():
            assert await read_thread(next(threads))

        return read_next_thread

    return {
        "A page of 50": cycle_over_threads(lambda thread: thread.page(limit=50, newest_first=True)),
        "The thread list, 50": cycle_over_threads(lambda _: store.threads(limit=50)),
        "A search in one thread": cycle_over_threads(lambda thread: thread.search(SEARCH_QUERY)),
    }


async def measure_reads_and_transfers(session, backend, import_paths):
    """Return the rows of the read table and of the transfer table. `import_paths` is by message count."""
    urls, read_rows, transfer_rows = {}, [], []
    for size, path in import_paths.items():
        url = urls[size] = session.create_database(backend)
        transfer_rows.append(
            [backend, f"{size:,}", *measure_transfer(size, url, path), *measure_transfer(size, url)]
        )
    small_size, large_size = import_paths
    async with Store(urls[small_size]) as small_store, Store(urls[large_size]) as large_store:
        small_reads = await prepare_reads(small_store, small_size)
        large_reads = await prepare_reads(large_store, large_size)
        for name in small_reads:
            operations = {"small": small_reads[name], "large": large_reads[name]}
            small_ms, large_ms = (await measure_medians(operations, session.scale_size(200))).values()
            read_rows.append([backend, name, small_ms, large_ms, f"{large_ms / small_ms:.2f}x"])
    return read_rows, transfer_rows


async def measure_store_search(session, backend, thread_length, corpus_name):
    message_count, path = session.scale_size(100_000), session.directory / "threads.jsonl"
    url, corpus = session.create_database(backend), CORPORA[corpus_name]
    is_prose = corpus is not MESSAGE_POOL
    json_bytes = write_import_file(path, message_count, thread_length, corpus)
    async with Store(url) as store:
        await import_threads(store, path)
    unindexed_ratio = get_database_bytes(backend, url) / json_bytes
    async with Store(url) as store:
        started = time.perf_counter()
        assert await store.search("m1")  # The first search builds the index.
        indexing_rate = message_count / (time.perf_counter() - started)
        queries = {"rare": f"m{message_count // 2}", "common": "object" if is_prose else "refund"}
        searches = {name: partial(store.search, query) for name, query in queries.items()}
        medians = await measure_medians(searches, 5, burst_size=1)
    indexed_ratio = get_database_bytes(backend, url) / json_bytes
    if is_prose:
        goal = f"Bytes stored / JSON, in threads of {thread_length}"
        note = f"On prose. Without the search index, {unindexed_ratio:.2f}."
        cause = "A short thread's index repeats few of its words."
        session.record_maximum_goal(goal, backend, indexed_ratio, 2, note, cause)
    cells = [f"{indexing_rate:,.0f}", *medians.values(), unindexed_ratio, indexed_ratio]
    return [backend, thread_length, corpus_name, *cells]


async def run_benchmark(session):
    import_paths = {
        session.scale_size(size): session.directory / f"log-{size}.jsonl" for size in (100_000, 1_000_000)
    }
    for size, path in import_paths.items():
        write_import_file(path, size)
    read_rows, transfer_rows = [], []
    for backend in BACKENDS:
        backend_read_rows, backend_transfer_rows = await measure_reads_and_transfers(
            session, backend, import_paths
        )
        read_rows += backend_read_rows
        transfer_rows += backend_transfer_rows
    for path in import_paths.values():
        path.unlink()

    header = ["Database", "Read", *(f"{size:,} messages" for size in import_paths), "Ratio"]
    title = f"Reads in threads of {THREAD_LENGTH} messages, a tenth of them indexed, median ms"
    print_table(title, header, read_rows)
    header = ["Database", "Messages", "Imported a second", "Peak MiB", "Exported a second", "Peak MiB"]
    print_table("Import and export", header, transfer_rows)

    header = ["Database", "Messages a thread", "Text", "Indexed a second", "A word in one message, ms"]
    header += ["A common word, ms", "Bytes / JSON", "Bytes / JSON, indexed"]
    rows = [
        await measure_store_search(session, *case) for case in product(BACKENDS, (THREAD_LENGTH, 10), CORPORA)
    ]
    print_table(f"A search of all threads, and their size, at {min(import_paths):,} messages", header, rows)
