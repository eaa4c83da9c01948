"""A populated thread, the library calls on it, and the timing of an adapter beside the call it wraps."""

import inspect
import itertools
import random
import statistics
import time
from base64 import b64encode
from hashlib import sha256

from scripts.benchmarks.harness import BACKENDS, format_with_baseline, print_table
from scripts.benchmarks.workloads import generate_message

MAX_TOKENS = 100_000
THREAD_ID = "conv_t"
"""The prefix makes the thread a conversation of the Conversations API."""
_SECONDS_PER_COMPARISON = 0.1
"""The time spent on a pair of calls, unless three rounds take longer."""


async def await_if_needed(result):
    """Return the result of a call, so that one table of calls serves the async API and the blocking API."""
    return await result if inspect.isawaitable(result) else result


class BenchmarkFixture:
    """The arguments of the timed calls.

    An adapter and its baseline each get their own fixture, so that neither finds its work already done.
    Setup functions, which run before a call and are not timed, store their results as attributes.
    """

    def __init__(self, store, compactor, transcript):
        self.store, self.compactor, self.transcript = store, compactor, transcript
        self.thread = store.thread(THREAD_ID)
        self.new_messages = (generate_message(index) for index in itertools.count(len(transcript)))
        self.names = (f"name-{number}" for number in itertools.count())

    async def populate(self):
        self.message_ids = (await await_if_needed(self.thread.append(*self.transcript))).ids
        await await_if_needed(self.compactor.context(self.thread))
        await self.set_metadata()
        return self

    async def add_message(self):
        result = await await_if_needed(self.thread.append(next(self.new_messages)))
        self.added_id, self.previous_revision = result.ids[0], result.revision - 1

    async def add_branch(self):
        """Store an inactive alternative to the last message."""
        parent, _ = await await_if_needed(self.thread.slice(-2))
        write = self.thread.create_branch(next(self.new_messages), parent_id=parent.id, activate=False)
        self.branch_parent_id, [self.branch_id] = parent.id, (await await_if_needed(write)).ids

    async def add_fork(self):
        self.fork = await await_if_needed(self.thread.fork(f"conv_{next(self.names)}"))

    async def add_draft(self):
        await await_if_needed(self.thread.draft("d", next(self.new_messages)))

    async def add_attachment(self):
        """Append a message with a 100 kB image."""
        image = random.Random(0).randbytes(100_000)
        image_url = {"url": f"data:image/jpeg;base64,{b64encode(image).decode()}"}
        message = {"role": "user", "content": [{"type": "image_url", "image_url": image_url}]}
        await await_if_needed(self.thread.append(message))
        self.attachment_id = sha256(image).hexdigest()

    async def add_run(self):
        """Complete a run that emits one event."""
        self.run = await await_if_needed(
            self.thread.start_run(lambda run: run.emit_event({}), idempotency_key=next(self.names))
        )
        await await_if_needed(self.run.wait())

    async def call_run(self, method_name):
        """Look up the latest run, as a route does, and call one of its methods."""
        run = await await_if_needed(self.thread.get_run(self.run.id))
        result = await await_if_needed(getattr(run, method_name)())
        if inspect.isasyncgen(result):
            return [item async for item in result]
        return list(result) if inspect.isgenerator(result) else result

    async def set_metadata(self):
        for scope in (self.store, self.thread):
            await await_if_needed(scope.metadata.set("app", "key", next(self.names)))


def _build_metadata_calls(scope):
    """Return the metadata calls of `scope`, which is "store" or "thread"."""

    def get_metadata(fixture):
        return getattr(fixture, scope).metadata

    return {
        f"{scope}.metadata.namespaces": lambda fixture: get_metadata(fixture).namespaces(),
        f"{scope}.metadata.items": lambda fixture: get_metadata(fixture).items("app"),
        f"{scope}.metadata.get": lambda fixture: get_metadata(fixture).get("app", "key"),
        f"{scope}.metadata.set": lambda fixture: get_metadata(fixture).set("app", "key", next(fixture.names)),
        f"{scope}.metadata.delete": lambda fixture: get_metadata(fixture).delete("app", "key"),
    }


# In execution order. Calls that lengthen the thread, or leave forks for `erase` to visit, come last.
COMMON_CALLS = {
    "threads": lambda fixture: fixture.store.threads(),
    "stats": lambda fixture: fixture.store.stats(),
    "info": lambda fixture: fixture.thread.info(),
    "update": lambda fixture: fixture.thread.update(title=next(fixture.names)),
    "update_fields": lambda fixture: fixture.thread.update_fields({"key": next(fixture.names)}),
    "update_fields, message": lambda fixture: fixture.thread.update_fields(
        {"key": next(fixture.names)}, fixture.message_ids[0]
    ),
    "load": lambda fixture: fixture.thread.load(),
    "save": lambda fixture: fixture.thread.save(fixture.transcript),
    "page": lambda fixture: fixture.thread.page(),
    "slice": lambda fixture: fixture.thread.slice(0, 50),
    "get": lambda fixture: fixture.thread.get(fixture.message_ids[0]),
    "log": lambda fixture: fixture.thread.log(),
    "versions": lambda fixture: fixture.thread.versions(fixture.message_ids[0]),
    "store.search": lambda fixture: fixture.store.search("parcel refund"),
    "thread.search": lambda fixture: fixture.thread.search("parcel refund"),
    "context": lambda fixture: fixture.compactor.context(fixture.thread),
    "peek": lambda fixture: fixture.compactor.peek(fixture.thread),
    "compactions": lambda fixture: fixture.compactor.compactions(fixture.thread),
    **_build_metadata_calls("store"),
    **_build_metadata_calls("thread"),
    "start_run": BenchmarkFixture.add_run,
    "get_run": lambda fixture: fixture.thread.get_run(fixture.run.id),
    "find_run": lambda fixture: fixture.thread.find_run(idempotency_key=fixture.run.idempotency_key),
    "list_runs": lambda fixture: fixture.thread.list_runs(limit=50),
    "run.stream_events": lambda fixture: fixture.call_run("stream_events"),
    "run.cancel": lambda fixture: fixture.call_run("cancel"),
    "record_usage": lambda fixture: fixture.store.record_usage({"input_tokens": 9, "output_tokens": 1}),
    "get_usage": lambda fixture: fixture.store.get_usage(),
    "drafts": lambda fixture: fixture.thread.drafts(),
    "discard_draft": lambda fixture: fixture.thread.discard_draft("d"),
    "edit": lambda fixture: fixture.thread.edit(fixture.message_ids[-1], next(fixture.new_messages)),
    "remove": lambda fixture: fixture.thread.remove(fixture.added_id),
    "rewind": lambda fixture: fixture.thread.rewind(fixture.message_ids[-1]),
    "restore": lambda fixture: fixture.thread.restore(fixture.previous_revision),
    "compact": lambda fixture: fixture.compactor.compact(fixture.thread),
    "erase": lambda fixture: fixture.thread.erase(fixture.added_id),
    "append": lambda fixture: fixture.thread.append(next(fixture.new_messages)),
    "create_branch": lambda fixture: fixture.thread.create_branch(
        next(fixture.new_messages), parent_id=fixture.branch_parent_id
    ),
    "switch_branch": lambda fixture: fixture.thread.switch_branch(fixture.branch_id),
    "list_siblings": lambda fixture: fixture.thread.list_siblings(fixture.branch_id),
    "list_branch_points": lambda fixture: fixture.thread.list_branch_points(),
    "list_leaves": lambda fixture: fixture.thread.list_leaves(),
    "load_window": lambda fixture: fixture.thread.load_window(),
    "sample_token_totals": lambda fixture: fixture.thread.sample_token_totals(),
    "match_messages": lambda fixture: fixture.thread.match_messages(fixture.transcript),
    "delete": lambda fixture: fixture.fork.delete(),
    "fork": lambda fixture: fixture.thread.fork(next(fixture.names)),
    "get_attachment": lambda fixture: fixture.thread.get_attachment(fixture.attachment_id),
}
COMMON_SETUP = {
    **dict.fromkeys(("remove", "rewind", "restore", "compact", "erase"), BenchmarkFixture.add_message),
    **dict.fromkeys(("drafts", "discard_draft"), BenchmarkFixture.add_draft),
    **dict.fromkeys(("store.metadata.delete", "thread.metadata.delete"), BenchmarkFixture.set_metadata),
    **dict.fromkeys(("create_branch", "switch_branch", "list_siblings"), BenchmarkFixture.add_branch),
    **dict.fromkeys(
        ("get_run", "find_run", "list_runs", "run.stream_events", "run.cancel"), BenchmarkFixture.add_run
    ),
    "delete": BenchmarkFixture.add_fork,
    "get_attachment": BenchmarkFixture.add_attachment,
}


async def compare_calls(calls, fixtures, setup=None):
    """Return the median milliseconds of each call on its own fixture, after one warm-up round."""
    rounds = []
    while len(rounds) < 4 or (len(rounds) < 20 and sum(map(sum, rounds[1:])) < _SECONDS_PER_COMPARISON):
        rounds.append([])
        for call, fixture in zip(calls, fixtures, strict=True):
            if setup is not None:
                await setup(fixture)
            started = time.perf_counter()
            await await_if_needed(call(fixture))
            rounds[-1].append(time.perf_counter() - started)
    return [statistics.median(durations) * 1000 for durations in zip(*rounds[1:], strict=True)]


async def print_comparison_table(session, measure_column, title, row_heading):
    """Print one column for each backend and thread length.

    `measure_column(session, backend, message_count)` returns `(duration_ms, baseline_ms)` by row name.
    """
    columns = {
        f"{backend} {message_count:,}": await measure_column(session, backend, message_count)
        for backend in BACKENDS
        for message_count in (10, session.scale_size(10_000))
    }
    row_names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [
        [
            name,
            *(format_with_baseline(*column[name]) if name in column else "" for column in columns.values()),
        ]
        for name in row_names
    ]
    print_table(title, [row_heading, *columns], rows)
