"""Each library call beside its driver baseline, and the longest event loop stall that it causes.

Three benchmarks vary one input each: `calls` the length of the thread, `inputs` the content of its messages,
and `threads` the number of threads in the store.
"""

import asyncio
import gc
import inspect
import io
import statistics
import time
import tracemalloc
from datetime import timedelta
from typing import NamedTuple

from scripts.benchmarks.call_fixture import COMMON_CALLS, COMMON_SETUP, MAX_TOKENS, BenchmarkFixture
from scripts.benchmarks.driver_baseline import create_migrated_database, open_recorded_store
from scripts.benchmarks.harness import BACKENDS, format_with_baseline, print_table
from scripts.benchmarks.workloads import build_transcript_factories, generate_transcript
from threadstore import Compactor, Metadata, Store, Thread, summarize_oldest
from threadstore.transfer import export_threads

GOAL_MESSAGE_COUNT = 10_000
MAX_STALL_MS = 20
MAX_VERIFY_SECONDS = 8
_MAX_REPEATED_CALL_MS = 1000
"""A call runs three times, unless its first run takes longer than this."""


class CallTiming(NamedTuple):
    duration_ms: float
    stall_ms: float
    baseline_ms: float

    def format_cell(self):
        return format_with_baseline(self.duration_ms, self.baseline_ms)


class NullWriter(io.TextIOBase):
    def write(self, text):
        return len(text)


async def consume_iterator(iterator):
    async for _ in iterator:
        pass


async def stream_one_chunk(messages):
    yield {}


async def answer_in_run(fixture):
    async def send(messages):
        yield {"choices": [{"delta": {"content": "A reply."}, "finish_reason": "stop"}]}

    question = {**next(fixture.new_messages), "role": "user"}
    run = await fixture.thread.start_run(lambda run: fixture.compactor.stream_reply(run, send), question)
    assert await run.wait() == "completed"


def create_summarizing_compactor(fixture):
    """Return a compactor with a new `strategy_key`, so that it finds no checkpoint."""
    strategy = summarize_oldest(lambda request: "A summary.")
    return Compactor(MAX_TOKENS, strategy, strategy_key=next(fixture.names))


async def prepare_view(fixture):
    fixture.view = await fixture.compactor.context(fixture.thread, model=next(fixture.names))


async def prepare_overflow(fixture):
    view = await fixture.compactor.context(fixture.thread, model=next(fixture.names))
    error = Exception(f"prompt is too long: {view.tokens * 2} tokens > {view.tokens * 3 // 2} maximum")
    fixture.overflow = view, error


async def load_messages(fixture):
    fixture.loaded_messages = await fixture.thread.load()


async def load_metadata_value(fixture):
    fixture.metadata_value = await fixture.thread.metadata.get("app", "key")


async def populate_other_owner(fixture):
    await fixture.store.scoped("other").thread("t").append(*fixture.transcript[:10])


async def add_pinned_message(fixture):
    await fixture.add_message()
    await fixture.thread.pin(fixture.added_id)


UNINDEXED_CALLS = {"verify, no search index": lambda fixture: fixture.store.verify()}
# The first search builds the index, so these cannot be repeated.
FIRST_SEARCHES = {
    "thread.search, first": lambda fixture: fixture.thread.search("refund"),
    "store.search, first": lambda fixture: fixture.store.search("refund"),
}
READ_CALLS = {
    "context, cold": lambda fixture: Compactor(MAX_TOKENS).context(fixture.thread),
    "context, no checkpoint": lambda fixture: create_summarizing_compactor(fixture).context(fixture.thread),
    "fit": lambda fixture: fixture.compactor.fit(fixture.transcript, fixture.thread.metadata),
    "last_view": lambda fixture: fixture.compactor.last_view(fixture.thread),
    "call": lambda fixture: fixture.compactor.call(fixture.thread, lambda messages: {}),
    "stream": lambda fixture: consume_iterator(fixture.compactor.stream(fixture.thread, stream_one_chunk)),
    "report_usage": lambda fixture: fixture.compactor.report_usage(
        fixture.view, fixture.view.tokens * 11 // 10
    ),
    "save, as loaded": lambda fixture: fixture.thread.save(fixture.loaded_messages),
    "revision": lambda fixture: fixture.thread.revision(),
    "get_revision_token": lambda fixture: fixture.thread.get_revision_token(),
    "load_snapshot": lambda fixture: fixture.thread.load_snapshot(),
    "get_search_status": lambda fixture: fixture.store.get_search_status(),
    "was_deleted": lambda fixture: fixture.thread.was_deleted(),
    "pinned": lambda fixture: fixture.thread.pinned(),
    "iterate": lambda fixture: consume_iterator(fixture.thread.iterate()),
    "around": lambda fixture: fixture.thread.around(fixture.message_ids[0]),
    "index": lambda fixture: fixture.thread.index(fixture.message_ids[0]),
    "owners": lambda fixture: fixture.store.owners(),
    "get_change_cursor": lambda fixture: fixture.store.get_change_cursor(),
    "export": lambda fixture: export_threads(fixture.store, NullWriter()),
    "verify": lambda fixture: fixture.store.verify(),
    "compare_and_set": lambda fixture: fixture.thread.metadata.compare_and_set(
        "app", "key", fixture.metadata_value, next(fixture.names)
    ),
}
WRITE_CALLS = {
    "append, all to a new thread": lambda fixture: fixture.store.thread(next(fixture.names)).append(
        *fixture.transcript
    ),
    "draft": lambda fixture: fixture.thread.draft("d", next(fixture.new_messages)),
    "stream_reply": answer_in_run,
    "pin": lambda fixture: fixture.thread.pin(fixture.added_id),
    "unpin": lambda fixture: fixture.thread.unpin(fixture.added_id),
    "prune": lambda fixture: fixture.store.prune(versions_older_than=timedelta(days=1)),
    "delete_all": lambda fixture: fixture.store.scoped("other").delete_all(),
    "recover": lambda fixture: fixture.compactor.recover(*fixture.overflow),
    "update_search_index": lambda fixture: fixture.store.update_search_index(),
    "start_search_indexing": lambda fixture: fixture.store.start_search_indexing(),
    "vacuum": lambda fixture: fixture.store.vacuum(),
}
ALL_CALLS = UNINDEXED_CALLS | FIRST_SEARCHES | READ_CALLS | COMMON_CALLS | WRITE_CALLS
SETUP = COMMON_SETUP | {
    "report_usage": prepare_view,
    "save, as loaded": load_messages,
    "compare_and_set": load_metadata_value,
    "pin": BenchmarkFixture.add_message,
    "unpin": add_pinned_message,
    "delete_all": populate_other_owner,
    "recover": prepare_overflow,
    "update_search_index": BenchmarkFixture.add_message,
}

FULL_SCAN_CALLS = (
    "thread.search, first",
    "context, no checkpoint",
    "iterate",
    "export",
    "verify",
    "load",
    "save",
    "fork",
)
CONTENT_DEPENDENT_CALLS = (
    "thread.search, first",
    "context, cold",
    "context, no checkpoint",
    "fit",
    "verify",
    "load",
    "save",
    "thread.search",
    "context",
    "append, all to a new thread",
)
THREAD_COUNT_DEPENDENT_CALLS = (
    "verify, no search index",
    "store.search, first",
    "owners",
    "stats",
    "export",
    "verify",
    "threads",
    "page",
    "store.search",
    "context",
    "append",
    "delete",
    "prune",
)


def require_every_method():
    """Exit if a public async method has no entry in `ALL_CALLS`."""
    # The `commands` benchmark includes `open` and `close`, and `wait` does no work of its own.
    exempt = {"open", "close", "wait"}
    exempt.add("watch_changes")  # It never returns. The `runs` benchmark measures it.
    timed = {name.partition(",")[0].rpartition(".")[2] for name in ALL_CALLS} | exempt
    missing = [
        name
        for public_class in (Store, Thread, Metadata, Compactor)
        for name, method in inspect.getmembers(public_class)
        if not name.startswith("_") and name not in timed
        if inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)
    ]
    if missing:
        raise SystemExit(f"These methods are not timed: {', '.join(missing)}. Add them to ALL_CALLS.")


async def measure_duration_and_stall(call, fixture):
    """Return the milliseconds of `call(fixture)`, and of the longest gap between ticks of a 1 ms timer."""
    longest_stall, last_tick = 0, time.perf_counter()

    def record_tick():
        nonlocal longest_stall, last_tick, timer
        longest_stall, last_tick = max(longest_stall, time.perf_counter() - last_tick), time.perf_counter()
        timer = asyncio.get_running_loop().call_later(0.001, record_tick)

    timer = asyncio.get_running_loop().call_later(0.001, record_tick)
    started = time.perf_counter()
    await call(fixture)
    ended = time.perf_counter()
    timer.cancel()
    return (ended - started) * 1000, max(longest_stall, ended - last_tick) * 1000


async def measure_calls(session, url, transcript, call_names=ALL_CALLS):
    """Return the median `CallTiming` of each call, by name."""
    results = {}
    async with open_recorded_store(session, url) as (store, replay_statements):
        fixture = await BenchmarkFixture(store, Compactor(MAX_TOKENS), transcript).populate()
        for name in call_names:
            timings = []
            for _ in range(1 if name in FIRST_SEARCHES else 3):
                if name in SETUP:
                    await SETUP[name](fixture)
                await replay_statements()
                duration_ms, stall_ms = await measure_duration_and_stall(ALL_CALLS[name], fixture)
                timings.append(CallTiming(duration_ms, stall_ms, await replay_statements()))
                if timings[0].duration_ms > _MAX_REPEATED_CALL_MS:
                    break
            results[name] = CallTiming(*map(statistics.median, zip(*timings, strict=True)))
    return results


async def measure_peak_memory(session, backend, message_count):
    """Return Python's peak allocation in MiB for each call that reads the whole thread."""
    peaks = {}
    async with Store(session.create_database(backend)) as store:
        fixture = BenchmarkFixture(store, Compactor(MAX_TOKENS), generate_transcript(message_count))
        await fixture.populate()
        for name in FULL_SCAN_CALLS:
            tracemalloc.start()
            await ALL_CALLS[name](fixture)
            peaks[name] = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
    return peaks


def record_stall_goal(session, backend, timings):
    worst = max(timings, key=lambda name: timings[name].stall_ms)
    started = time.perf_counter()
    gc.collect()
    collection_ms = (time.perf_counter() - started) * 1000
    note = (
        f"`{worst}`. A full garbage collection, which can fall in any call, "
        f"takes {collection_ms:.0f} ms in this process."
    )
    goal = "Longest stall of the loop, ms"
    session.record_maximum_goal(goal, backend, timings[worst].stall_ms, MAX_STALL_MS, note)


def record_time_growth_goal(session, backend, small, large):
    # Below a millisecond, the ratio is noise.
    growth = {name: large[name].duration_ms / max(small[name].duration_ms, 1) for name in ALL_CALLS}
    baseline_growth = {name: large[name].baseline_ms / max(small[name].baseline_ms, 1) for name in ALL_CALLS}
    superlinear = sorted((name for name in ALL_CALLS if growth[name] > 10), key=growth.get, reverse=True)
    cause = "; ".join(
        f"`{name}` {growth[name]:.0f}x (floor {baseline_growth[name]:.0f}x)" for name in superlinear
    )
    cause += ". The largest thread outgrows our caches, and can set off a full garbage collection."
    goal = "Most growth in time at ten times the size"
    session.record_maximum_goal(goal, backend, max(growth.values()), 10, cause=cause)


async def report_call_times(session):
    sizes = [
        10,
        *map(session.scale_size, (GOAL_MESSAGE_COUNT // 10, GOAL_MESSAGE_COUNT, GOAL_MESSAGE_COUNT * 10)),
    ]
    *_, goal_size, largest_size = sizes
    for backend in BACKENDS:
        columns = {}
        for size in sizes:
            url = await create_migrated_database(session, backend)
            columns[size] = await measure_calls(session, url, generate_transcript(size))
        rows = [
            [name, *(column[name].format_cell() for column in columns.values()), timing.stall_ms]
            for name, timing in columns[goal_size].items()
        ]
        header = ["Call", *(f"{size:,}" for size in sizes), f"Stall at {goal_size:,}"]
        print_table(
            f"Each call on {backend} by messages in the thread, median ms (and the floor)", header, rows
        )
        record_stall_goal(session, backend, columns[goal_size])
        record_time_growth_goal(session, backend, columns[goal_size], columns[largest_size])


async def report_peak_memory(session):
    sizes = [session.scale_size(size) for size in (2000, 20_000)]
    columns = {
        (backend, size): await measure_peak_memory(session, backend, size)
        for backend in BACKENDS
        for size in sizes
    }
    rows = [[name, *(column[name] for column in columns.values())] for name in FULL_SCAN_CALLS]
    print_table("Peak MiB", ["Call", *(f"{backend} {size:,}" for backend, size in columns)], rows)
    for backend in BACKENDS:
        small, large = (columns[backend, size] for size in sizes)
        growth = {name: large[name] / small[name] for name in FULL_SCAN_CALLS}
        worst = max(growth, key=growth.get)
        goal = "Most growth in memory at ten times the size"
        note = f"`{worst}`, from {small[worst]:.2f} to {large[worst]:.2f} MiB."
        cause = "It holds one record for each message."
        session.record_maximum_goal(goal, backend, growth[worst], 10, note, cause)


async def run_by_thread_length(session):
    require_every_method()
    await report_call_times(session)
    await report_peak_memory(session)


async def run_by_message_content(session):
    for backend in BACKENDS:
        rows = []
        for name, create_transcript in build_transcript_factories(session).items():
            url = await create_migrated_database(session, backend)
            timings = await measure_calls(session, url, create_transcript(), CONTENT_DEPENDENT_CALLS)
            worst = max(timings, key=lambda call_name: timings[call_name].stall_ms)
            cells = [timing.format_cell() for timing in timings.values()]
            rows.append([name, *cells, f"{timings[worst].stall_ms:,.0f}, {worst}"])
        title = f"{session.scale_size(10_000):,} other messages on {backend}, median ms (and the floor)"
        print_table(title, ["Messages", *CONTENT_DEPENDENT_CALLS, "Longest stall"], rows)


async def create_database_with_threads(session, backend, thread_count):
    """Return the URL of a database that has `thread_count` threads of two messages each."""
    url = await create_migrated_database(session, backend)
    thread_numbers, messages = iter(range(thread_count)), generate_transcript(2)
    async with Store(url) as store:

        async def write_threads():
            for number in thread_numbers:
                await store.thread(str(number)).append(*messages)

        await asyncio.gather(*(write_threads() for _ in range(64)))
    return url


def record_verify_goals(session, backend, timings):
    target_seconds = session.scale_size(MAX_VERIFY_SECONDS * 1000) / 1000
    causes = {
        "verify, no search index": "",
        "verify": "For each thread, it tokenizes the first segment again, and on SQLite looks it up in FTS5.",
    }
    for name, cause in causes.items():
        goal = f"`{name}` on {session.scale_size(100_000):,} threads, s"
        note = f"Floor {timings[name].baseline_ms / 1000:.1f} s."
        session.record_maximum_goal(
            goal, backend, timings[name].duration_ms / 1000, target_seconds, note, cause
        )


async def run_by_thread_count(session):
    columns = {}
    for backend in BACKENDS:
        for thread_count in map(session.scale_size, (10_000, 100_000)):
            url = await create_database_with_threads(session, backend, thread_count)
            timings = await measure_calls(session, url, generate_transcript(10), THREAD_COUNT_DEPENDENT_CALLS)
            columns[f"{backend} {thread_count:,}"] = timings
        record_verify_goals(session, backend, timings)
    rows = [
        [name, *(column[name].format_cell() for column in columns.values())]
        for name in THREAD_COUNT_DEPENDENT_CALLS
    ]
    title = "By threads in the store, of two messages each, median ms (and the floor)"
    print_table(title, ["Call", *columns], rows)
