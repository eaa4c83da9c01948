"""The growth in CPU time of `fit` and `save` at ten times the size, on histories that are hard to match."""

import gc
import random
import time
from functools import partial

from scripts.benchmarks.harness import BACKENDS, print_table
from scripts.benchmarks.workloads import generate_message, generate_tool_transcript, generate_transcript
from threadstore import Compactor, Store, clear_tool_results, compose, evict_oldest

MAX_GROWTH = 12
_MAX_TOKENS = 1000
"""Both sizes exceed this budget, so `fit` compacts both."""
_ROUND_COUNT = 2


def generate_equal_messages(message_count):
    return [generate_message(index % 2, 70) for index in range(message_count)]


def generate_parallel_calls(message_count):
    """Return one turn whose single reply calls a tool for nearly every message of the transcript."""
    call_ids = [f"call{index}" for index in range(message_count - 3)]
    function = {"name": "lookup", "arguments": "{}"}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in call_ids]
    results = [{"role": "tool", "tool_call_id": call_id, "content": "Done."} for call_id in call_ids]
    reply = {"role": "assistant", "content": None, "tool_calls": calls}
    return [generate_message(0), reply, *results, generate_message(1)]


def add_ids(transcript):
    return [{**message, "id": f"m{index}"} for index, message in enumerate(transcript)]


def shuffle_messages(transcript):
    return random.Random(0).sample(transcript, len(transcript))


def edit_every_tenth(transcript):
    return [
        message if index % 10 else {**message, "content": f"Edit {index}."}
        for index, message in enumerate(transcript)
    ]


TRANSCRIPTS = {
    "distinct": partial(generate_transcript, length=70),
    "equal": generate_equal_messages,
    "tool turns": partial(generate_tool_transcript, "openai_chat"),
    "parallel calls": generate_parallel_calls,
}
CHANGES = {
    "one more": lambda transcript: [*transcript, generate_message(-2)],
    "every tenth edited": edit_every_tenth,
    "shuffled": shuffle_messages,
}


async def measure_cpu_time(awaitable):
    """Return the CPU milliseconds of this process, which exclude those of a PostgreSQL server."""
    gc.collect()
    started = time.process_time()
    await awaitable
    return (time.process_time() - started) * 1000


async def measure_calls(store, transcript):
    """Return the CPU milliseconds of each call, by name. Each change applies to the original transcript."""
    durations = {}
    compactor = Compactor(_MAX_TOKENS, compose(clear_tool_results(), evict_oldest()))
    for name, change_transcript in CHANGES.items():
        thread, changed = store.thread(name), change_transcript(transcript)
        durations["save, first"] = await measure_cpu_time(thread.save(transcript))
        durations[f"save, {name}"] = await measure_cpu_time(thread.save(changed))
        durations["fit, first"] = await measure_cpu_time(compactor.fit(transcript, thread.metadata))
        durations[f"fit, {name}"] = await measure_cpu_time(compactor.fit(changed, thread.metadata))
    await store.delete_all()
    return durations


async def measure_growth(store, transcripts):
    """Return the shortest CPU time of each call on the small and on the large transcript, by call name."""
    rounds = [
        [await measure_calls(store, transcript) for transcript in transcripts] for _ in range(_ROUND_COUNT)
    ]
    return {
        name: [min(durations[name] for durations in size_rounds) for size_rounds in zip(*rounds, strict=True)]
        for name in rounds[0][0]
    }


async def run_benchmark(session):
    sizes = [session.scale_size(size) for size in (500, 5000)]
    for backend in BACKENDS:
        rows = []
        async with Store(session.create_database(backend)) as store:
            for name, create_transcript in TRANSCRIPTS.items():
                transcripts = list(map(create_transcript, sizes))
                for label, inputs in ((name, transcripts), (f"{name}, ids", list(map(add_ids, transcripts)))):
                    durations = await measure_growth(store.scoped("owner"), inputs)
                    rows += (
                        [call, label, small, large, large / small]
                        for call, (small, large) in durations.items()
                    )
        header = ["Call", "Messages", *(f"{size:,}" for size in sizes), "Growth"]
        print_table(f"`fit` and `save` on {backend} by messages in the thread, CPU ms", header, sorted(rows))
        for method in ("fit", "save"):
            call, label, *_, growth = max(
                (row for row in rows if row[0].startswith(method)), key=lambda row: row[-1]
            )
            goal = f"Most growth of `{method}` at ten times the size"
            session.record_maximum_goal(goal, backend, growth, MAX_GROWTH, f"`{call}` on {label}.")
