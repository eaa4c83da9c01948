"""Workloads that run until their process is killed.

The messages of each write are a function of `revision`, so a test can compute the expected transcript.
"""

import asyncio
import itertools

from tests.support.chats import find_labels, make_assistant_message, make_turns, make_user_message
from threadstore import Compactor, Store, summarize_oldest
from threadstore.compaction import single_flight
from threadstore.transfer import import_threads, importer


def make_append_batch(revision):
    return [
        make_user_message(f"{revision}.{part} " + "x" * 3000)
        for part in range(60 if revision % 4 == 0 else 3)
    ]


def make_saved_transcript(revision):
    """Return a transcript that inserts, updates, moves and deletes messages of `revision - 1`."""
    numbers = list(range(revision, revision + 30))
    numbers.insert(revision % 30, numbers.pop())
    return [{**make_assistant_message(f"{n} {revision * (n % 3)}"), "id": f"m{n}"} for n in numbers]


async def summarize_labels(request):
    return " ".join(f"<{label}>" for label in find_labels([request.previous, request.messages])[-8:])


def make_compactor():
    return Compactor(1000, summarize_oldest(summarize_labels))


async def append_messages(store, revision):
    await store.thread("t").append(*make_append_batch(revision))


async def save_transcript(store, revision):
    await store.thread("t").save(make_saved_transcript(revision))


async def append_and_compact(store, revision):
    await store.thread("t").append(*make_turns(8, start=8 * revision))
    single_flight.LEASE_SECONDS = 0.2  # Bounds the test's wait for the killed process's lease.
    await make_compactor().context(store.thread("t"))


def repeat_step(step, url, pipe):
    """Run `step` in an infinite loop, and send each committed revision to `pipe`."""

    async def run_steps():
        async with Store(url) as store:
            for revision in itertools.count(await store.thread("t").revision() + 1):
                await step(store, revision)
                pipe.send(revision)

    asyncio.run(run_steps())


def import_file(path, url, pipe):
    """Import `path`, send the imported thread count to `pipe` after each batch, and then block."""
    importer._BATCH_BYTES = 400_000  # Splits a small file into several transactions.

    async def run_import():
        async with Store(url) as store:
            await import_threads(store, path, progress=lambda thread_count, _: pipe.send(thread_count))
            await asyncio.Event().wait()

    asyncio.run(run_import())
