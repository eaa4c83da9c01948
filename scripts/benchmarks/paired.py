"""The tool workload: rounds of a question, a tool call, a 1.4 kB result and an answer.

Each call alternates with the peer's, so neither runs with the CPU caches that its own previous call filled.
A ratio is the median of the ratios of these pairs.
"""

import statistics
import time
from typing import NamedTuple

from scripts.benchmarks.peer_sessions import open_peer_store
from scripts.benchmarks.workloads import generate_tool_round, generate_tool_rounds
from threadstore import Compactor, Store

TURN_COUNT = 300
MAX_TOKENS = 100_000
TURNS_PER_SHORT_THREAD = 5
"""A short thread would not stay short, so it is replaced after it has grown by 20 messages."""


class PairedResult(NamedTuple):
    threadstore_ms: float
    peer_ms: float
    ratio: float


async def measure_pairs(run_threadstore, run_peer, pair_count):
    """Await `run_threadstore(number)` and `run_peer(number)` in strict alternation. Return the medians."""
    durations_ms = [], []
    for number in range(pair_count):
        for operation, series in zip((run_threadstore, run_peer), durations_ms, strict=True):
            started = time.perf_counter()
            await operation(number)
            series.append((time.perf_counter() - started) * 1000)
    ratios = [peer_ms / own_ms for own_ms, peer_ms in zip(*durations_ms, strict=True)]
    return PairedResult(*map(statistics.median, (*durations_ms, ratios)))


async def measure_paired_turns(session, backend, message_count, *, is_cold, limit_to_view):
    """Measure turns that append a question, read the model's input, and append the rest of the round.

    With `is_cold`, each turn has a new compactor. With `limit_to_view`, the peer reads only as many messages
    as the view has.
    """
    turn_count, transcript = session.scale_size(TURN_COUNT), generate_tool_rounds(message_count)
    rounds = [generate_tool_round(message_count + number) for number in range(turn_count)]
    turns_per_thread = TURNS_PER_SHORT_THREAD if message_count < 1000 else turn_count
    async with (
        Store(session.create_database(backend)) as store,
        open_peer_store(session.create_database(backend)) as create_peer_session,
    ):
        compactor, threads, peer_sessions, view_length = Compactor(MAX_TOKENS), [], [], 0
        for thread_id in map(str, range(0, turn_count, turns_per_thread)):
            threads.append(store.thread(thread_id))
            await threads[-1].append(*transcript)
            await compactor.context(threads[-1])
            peer_sessions.append(await create_peer_session(thread_id))
            await peer_sessions[-1].add_items(transcript)

        async def run_turn(number):
            nonlocal view_length
            thread, (question, *replies) = threads[number // turns_per_thread], rounds[number]
            await thread.append(question)
            view = await (Compactor(MAX_TOKENS) if is_cold else compactor).context(thread)
            view_length = len(view.messages)
            await thread.append(*replies)

        async def run_peer_turn(number):
            peer_session, (question, *replies) = peer_sessions[number // turns_per_thread], rounds[number]
            await peer_session.add_items([question])
            await peer_session.get_items(view_length if limit_to_view else None)
            await peer_session.add_items(replies)

        return await measure_pairs(run_turn, run_peer_turn, turn_count)


def record_paired_goal(session, title, backend, result, target, cause):
    note = f"{result.threadstore_ms:,.2f} ms against {result.peer_ms:,.2f} ms."
    session.record_minimum_goal(f"{title} (tool workload)", backend, result.ratio, target, note, cause)
