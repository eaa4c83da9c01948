"""Runs and watches: event latency, 500 concurrent runs, idle watchers, and what a run adds to a turn."""

import asyncio
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing

from scripts.benchmarks.harness import BACKENDS, measure_medians, print_table
from threadstore import Store
from threadstore.database.expressions import ChangeStamp

RUN_COUNT = 500
EVENTS_PER_SECOND = 20
LOAD_SECONDS = 5
WATCHER_COUNT = 1000
IDLE_SECONDS = 4
POLLS_PER_SECOND = 10
TURN_CHUNK_COUNT = 200
QUESTION = {"role": "user", "content": "Where is my order?"}
REPLY = {"role": "assistant", "content": "It is on its way. " * 50}
CHUNK = {
    "id": "chatcmpl-1",
    "object": "chat.completion.chunk",
    "created": 1,
    "model": "model",
    "choices": [{"index": 0, "delta": {"content": "word "}, "finish_reason": None}],
}


class CallCounter:
    """Counts the calls of some methods of a store's database."""

    def __init__(self, store, *method_names):
        self.count = 0
        for name in method_names:
            setattr(store._database, name, self._wrap_method(getattr(store._database, name)))

    def _wrap_method(self, method):
        def count_call(*arguments, **options):
            self.count += 1
            return method(*arguments, **options)

        return count_call


def compute_p99(values):
    return statistics.quantiles(values, n=100)[-1]


def create_emitter(started, event_count, interval, offset=0.0):
    """Return a handler that emits its monotonic time, which processes share, on a fixed schedule."""

    async def emit_events(run):
        await started.wait()
        run.set_partial_reply(lambda: {"role": "assistant", "content": "word " * emitted_count})
        start_time, emitted_count = time.monotonic() + offset, 0
        while emitted_count < event_count:
            await asyncio.sleep(start_time + emitted_count * interval - time.monotonic())
            await run.emit_event({**CHUNK, "sent": time.monotonic()})
            emitted_count += 1
        await asyncio.sleep(0.3)  # The final commit would deliver the last events early.
        await run.finish(REPLY)

    return emit_events


async def measure_latencies(run, event_count):
    """Return the milliseconds that each event of `run` took to arrive."""
    latencies = []
    async for event in run.stream_events():
        assert event.sequence == len(latencies)
        latencies.append((time.monotonic() - event.data["sent"]) * 1000)
    assert len(latencies) == event_count
    return latencies


def subscribe_in_process(url, thread_ids, event_count):
    """Subscribe to each thread's run, report readiness through metadata, and return every latency."""

    async def subscribe_to_runs():
        async with Store(url) as store:
            runs = [await store.thread(thread_id).get_run("run") for thread_id in thread_ids]
            subscribers = asyncio.gather(*(measure_latencies(run, event_count) for run in runs))
            await asyncio.sleep(0.5)
            await store.metadata.set("benchmark", "ready", True)
            return [latency for latencies in await subscribers for latency in latencies]

    return asyncio.run(subscribe_to_runs())


async def measure_runs(session, backend, executor, run_count, events_per_second, seconds):
    """Execute runs, each with a subscriber here, and up to 50 of them with one in another process."""
    url, started = session.create_database(backend), asyncio.Event()
    event_count, interval = int(events_per_second * seconds), 1 / events_per_second
    async with Store(url) as store:
        runs = [
            await store.thread(str(number)).start_run(
                create_emitter(started, event_count, interval, interval * number / run_count),
                QUESTION,
                run_id="run",
            )
            for number in range(run_count)
        ]
        local_latencies = asyncio.gather(*(measure_latencies(run, event_count) for run in runs))
        remote_latencies = asyncio.wrap_future(
            executor.submit(subscribe_in_process, url, [run.thread.id for run in runs[:50]], event_count)
        )
        while not (await store.metadata.get("benchmark", "ready") or remote_latencies.done()):
            await asyncio.sleep(0.05)
        commits, start_time, start_cpu = CallCounter(store, "write"), time.monotonic(), time.process_time()
        started.set()
        await asyncio.sleep(seconds)
        duration = time.monotonic() - start_time
        commit_rate, cpu_percent = (
            commits.count / duration,
            (time.process_time() - start_cpu) / duration * 100,
        )
        local_p99 = compute_p99([latency for latencies in await local_latencies for latency in latencies])
        remote_p99 = compute_p99(await remote_latencies)
        assert {await run.wait() for run in runs} == {"completed"}
    label = f"{run_count} runs" if run_count > 1 else "one run"
    if run_count > 1:
        session.record_maximum_goal(f"Event commits a second, {label}", backend, commit_rate, 20)
    session.record_maximum_goal(f"Event latency in one process, {label}, p99 ms", backend, local_p99, 1)
    session.record_maximum_goal(f"Event latency across processes, {label}, p99 ms", backend, remote_p99, 200)
    return [
        backend,
        run_count,
        run_count * events_per_second,
        local_p99,
        remote_p99,
        commit_rate,
        cpu_percent,
    ]


async def measure_idle_watchers(session, backend):
    async def watch_thread(thread):
        async with aclosing(thread.watch_changes()) as changes:
            await anext(changes)
            await barrier.wait()
            return await anext(changes)

    async with Store(session.create_database(backend)) as store:
        threads = [store.thread(str(number)) for number in range(session.scale_size(WATCHER_COUNT))]
        await asyncio.gather(*(thread.append(QUESTION) for thread in threads))
        barrier = asyncio.Barrier(len(threads) + 1)
        watchers = asyncio.gather(*map(watch_thread, threads))
        await barrier.wait()
        await asyncio.sleep(0.5)
        statements = CallCounter(store, "run_statement", "read", "write")
        start_time, start_cpu = time.monotonic(), time.process_time()
        await asyncio.sleep(IDLE_SECONDS)
        duration = time.monotonic() - start_time
        cpu_percent, statement_rate = (
            (time.process_time() - start_cpu) / duration * 100,
            statements.count / duration,
        )
        await asyncio.gather(*(thread.append(REPLY) for thread in threads))
        assert {change.revision for change in await watchers} == {2}
    label = f"{len(threads):,} idle watchers"
    session.record_maximum_goal(f"{label}, % of a core", backend, cpu_percent, 2)
    session.record_maximum_goal(
        f"{label}, statements per poll", backend, round(statement_rate / POLLS_PER_SECOND, 1), 1
    )
    return [backend, len(threads), statement_rate, cpu_percent]


async def measure_turns(session, backend):
    async def relay_chunks(run):
        for _ in range(TURN_CHUNK_COUNT):
            await run.emit_event(CHUNK)
        await run.finish(REPLY)

    async def run_turn():
        run = await thread.start_run(relay_chunks, QUESTION)
        async for batch in run.stream_event_batches():
            "".join([event.json for event in batch])

    async def append_turn():
        await thread.append(QUESTION)
        await thread.append(REPLY)

    async with Store(session.create_database(backend)) as store:
        thread = store.thread("thread")
        medians = await measure_medians({"run": run_turn, "appends": append_turn}, session.scale_size(200))
    return [backend, medians["run"], medians["appends"]]


def time_appends(url, is_stamped, append_count):
    """Return the median milliseconds of an append. Without `is_stamped`, this process writes no stamps."""
    if not is_stamped:
        ChangeStamp.sql_by_dialect = dict.fromkeys(ChangeStamp.sql_by_dialect, "NULL")

    async def run_appends():
        async with Store(url) as store:
            if not is_stamped:
                await store._database.migrate(
                    lambda connection: connection.exec_driver_sql(
                        "DROP INDEX IF EXISTS threadstore_threads_stamp"
                    )
                )
            thread = store.thread("thread")
            medians = await measure_medians({"append": lambda: thread.append(QUESTION)}, append_count)
        return medians["append"]

    return asyncio.run(run_appends())


def measure_stamp_cost(session, backend, executors):
    """Compare appends with and without the change stamp and its index, in alternating processes."""
    urls = [session.create_database(backend) for _ in executors]
    rounds = [
        [
            executor.submit(time_appends, url, is_stamped, session.scale_size(200)).result()
            for executor, url, is_stamped in zip(executors, urls, (True, False), strict=True)
        ]
        for _ in range(9)
    ]
    stamped_ms, unstamped_ms = map(statistics.median, zip(*rounds, strict=True))
    cause = "The stamp adds no statement, but one index entry."
    goal = "Append time with the change stamp, relative to without"
    session.record_maximum_goal(goal, backend, round(stamped_ms / unstamped_ms, 2), 1, cause=cause)
    return [backend, f"{stamped_ms:.3f}", f"{unstamped_ms:.3f}"]


def create_executor():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


async def run_benchmark(session):
    seconds = 1 if session.quick else LOAD_SECONDS
    with create_executor() as executor:
        rows = [
            await measure_runs(session, backend, executor, *load)
            for backend in BACKENDS
            for load in ((1, 100, seconds), (session.scale_size(RUN_COUNT), EVENTS_PER_SECOND, seconds))
        ]
    header = ["Database", "Runs", "Events/s", "Local p99 ms", "Remote p99 ms", "Commits/s", "% of a core"]
    print_table("Run events", header, rows)
    rows = [await measure_idle_watchers(session, backend) for backend in BACKENDS]
    print_table("Idle watchers", ["Database", "Watchers", "Statements/s", "% of a core"], rows)
    rows = [await measure_turns(session, backend) for backend in BACKENDS]
    header = ["Database", f"A run with {TURN_CHUNK_COUNT} events", "Two appends"]
    print_table("Storing one turn, median ms", header, rows)
    with create_executor() as stamping_executor, create_executor() as plain_executor:
        rows = [
            measure_stamp_cost(session, backend, (stamping_executor, plain_executor)) for backend in BACKENDS
        ]
    print_table("One append, median ms", ["Database", "With the change stamp", "Without"], rows)
