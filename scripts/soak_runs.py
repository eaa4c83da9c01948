#!/usr/bin/env python
"""Serve runs from several processes through SIGKILL, SIGSTOP and PostgreSQL restarts, then audit them."""

import argparse
import asyncio
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts.soak_runs_worker import Worker, build_fragments, get_thread_id
from tests.support.postgres_server import PostgresServer, run_pgbouncer
from threadstore import Conflict, Store, schema

VIOLATIONS = (
    "repeated handler calls",
    "repeated inputs",
    "lost inputs",
    "replies under the wrong message",
    "repeated replies",
    "lost replies",
    "wrong event streams",
    "inconsistent statuses",
    "wrong usage",
    "locked threads",
    "verify problems",
)
FORK_CONTEXT = multiprocessing.get_context("fork")


def run_workers(url, server, log_directory, options):
    """Inject the faults at equal intervals, each while a handler runs, and end by killing every process."""
    generator, start_time, process_numbers = random.Random(options.seed), time.monotonic(), itertools.count()

    def start_worker():
        log_path = log_directory / f"{next(process_numbers)}.log"
        process = FORK_CONTEXT.Process(target=Worker(url, log_path, start_time, options).run, daemon=True)
        process.start()
        return process, log_path

    def count_calls(log_path):
        return log_path.read_bytes().count(b"call ") if log_path.exists() else 0

    def wait_for_handler_call():
        """Return the index of a worker that has just called a handler."""
        call_counts, deadline = [count_calls(path) for _, path in workers], time.monotonic() + 60
        while time.monotonic() < deadline:
            time.sleep(0.02)
            for index, (process, log_path) in enumerate(workers):
                if not process.is_alive():
                    sys.exit(f"FAILED: a worker exited early, with exit code {process.exitcode}.")
                if count_calls(log_path) > call_counts[index]:
                    return index
        sys.exit("FAILED: no handler was called for 60 seconds.")

    faults = ["kill"] * options.kills + ["stop"] * options.stops + ["restart"] * options.restarts
    generator.shuffle(faults)
    restart_modes = itertools.cycle(["immediate", "fast"])
    workers = [start_worker() for _ in range(options.processes)]
    try:
        for number, fault in enumerate([*faults, None], 1):
            time.sleep(max(start_time + options.seconds * number / (len(faults) + 1) - time.monotonic(), 0))
            index = wait_for_handler_call()
            process, _ = workers[index]
            time.sleep(generator.uniform(0, 0.35))
            if fault == "kill":
                process.kill()
                process.join()
                workers[index] = start_worker()
            elif fault == "stop":
                os.kill(process.pid, signal.SIGSTOP)
                time.sleep(options.lease * 1.5)
                os.kill(process.pid, signal.SIGCONT)
            elif fault == "restart":
                server.stop(next(restart_modes))
                server.start()
    finally:
        for process, _ in workers:
            process.kill()
            process.join()


def read_logs(log_directory):
    """Return the logged details, by kind and then by request number."""
    entries = defaultdict(lambda: defaultdict(list))
    for path in log_directory.glob("*.log"):
        for kind, number, detail in map(str.split, path.read_text().splitlines()):
            entries[kind][int(number)].append(detail)
    return entries


async def read_tree(thread):
    """Return each message of every branch, with the content of its parent."""
    paths = [
        await thread.load(),
        *[await thread.load(leaf_id=leaf.id) for leaf in await thread.list_leaves()],
    ]
    return {
        message.id: (message, parent and parent.data["content"])
        for path in paths
        for parent, message in itertools.pairwise([None, *path])
    }.values()


def audit_requests(entries, messages, usage_counts):
    """Yield `(violation, request number)` for the logged `entries` and the result of `read_tree`."""
    input_counts, replies = Counter(), defaultdict(list)
    for message, parent_content in messages:
        number = int(message.data["content"].partition(":")[0])
        if message.data["role"] == "user":
            input_counts[number] += 1
        else:
            replies[number].append(message)
            if parent_content != str(number) or number in entries["wrong-view"]:
                yield "replies under the wrong message", number
    for number in sorted({*entries["accepted"], *entries["call"], *input_counts}):
        statuses = set(entries["status"].get(number, ()))
        is_acknowledged = "completed" in statuses or number in entries["stored"]
        complete_replies = [
            reply
            for reply in replies[number]
            if reply.data["content"] == "".join(build_fragments(number))
            and not reply.fields.get("interrupted")
        ]
        checks = {
            "repeated handler calls": len(entries["call"].get(number, ())) > 1
            or len(set(entries["accepted"].get(number, ()))) > 1,
            "repeated inputs": input_counts[number] > 1,
            "lost inputs": input_counts[number] == 0,
            # A run that lost its lease adds its whole reply beside the part that was kept for it.
            "repeated replies": len(complete_replies) > 1 or len(replies[number]) > 2,
            "lost replies": is_acknowledged and not complete_replies,
            "wrong event streams": number in entries["wrong-events"],
            "inconsistent statuses": len(statuses) > 1,
            "wrong usage": usage_counts[number] > 1 or (complete_replies and not usage_counts[number]),
        }
        yield from ((violation, number) for violation, has_failed in checks.items() if has_failed)


async def accepts_new_run(thread):
    async def do_nothing(run):
        pass

    try:
        return await (await thread.start_run(do_nothing)).wait() == "completed"
    except Conflict:
        return False


async def audit_store(url, entries):
    """Return the violations as `(kind, subject)`, and the number of runs by final status."""
    violations, status_counts, messages = [], Counter(), []
    async with Store(url) as store:
        for thread_id in sorted(set(map(get_thread_id, {*entries["accepted"], *entries["call"]}))):
            thread = store.thread(thread_id)
            if not await accepts_new_run(thread):
                violations.append(("locked threads", thread_id))
            runs = await thread.list_runs(limit=1000)
            status_counts.update([await run.get_status() for run in runs if run.idempotency_key])
            messages += await read_tree(thread)
        usage_counts = Counter({int(row.model): row.call_count for row in await store.get_usage("model")})
        violations += audit_requests(entries, messages, usage_counts)
        violations += [("verify problems", problem) for problem in (await store.verify()).problems]
    return violations, status_counts


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=["postgresql", "pgbouncer", "sqlite"], default="postgresql")
    parser.add_argument("--seconds", type=float, default=120, help="The minimum duration of the workload.")
    parser.add_argument("--rate", type=float, default=20, help="Requests per second.")
    parser.add_argument("--processes", type=int, default=3)
    parser.add_argument("--lease", type=float, default=2, help="The duration of a lease, in seconds.")
    parser.add_argument("--kills", type=int, default=15)
    parser.add_argument("--stops", type=int, default=8, help="SIGSTOPs, each for 1.5 times the lease.")
    parser.add_argument("--restarts", type=int, default=4, help="Ignored on SQLite.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--directory", type=Path, help="An empty directory that keeps the logs.")
    options = parser.parse_args()
    if options.database == "sqlite":
        options.restarts = 0
    return options


def main():
    options = parse_options()
    with ExitStack() as exit_stack:
        directory = options.directory or Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        server, url = None, str(directory / "soak.db")
        if options.database != "sqlite":
            server = exit_stack.enter_context(PostgresServer(durable=True))
            url = server.url()
        if options.database == "pgbouncer":
            url = url.replace(f":{server.port}/", f":{exit_stack.enter_context(run_pgbouncer(server))}/")
        asyncio.run(schema.upgrade(url))
        run_workers(url, server, directory, options)
        time.sleep(options.lease * 1.1)
        entries = read_logs(directory)
        violations, status_counts = asyncio.run(audit_store(url, entries))
    for kind, subject in violations[:20]:
        print(f"{kind}: {subject}")
    print(f"faults: {options.kills} kills, {options.stops} stops, {options.restarts} restarts")
    attempt_count = sum(map(len, entries["accepted"].values()))
    print(f"{attempt_count:,} accepted attempts, {len(entries['call']):,} keys with a handler call")
    print("runs:", ", ".join(f"{count:,} {status}" for status, count in status_counts.most_common()))
    violation_counts = Counter(kind for kind, _ in violations)
    print("audit:", ", ".join(f"{violation_counts[kind]} {kind}" for kind in VIOLATIONS))
    sys.exit(1 if violations else 0)


if __name__ == "__main__":
    main()
