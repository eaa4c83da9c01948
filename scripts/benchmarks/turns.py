"""A turn (append, build the view, append) by thread length, beside the openai-agents stores."""

import itertools
import tracemalloc
from math import log10
from typing import NamedTuple

from scripts.benchmarks.driver_baseline import measure_driver_baseline
from scripts.benchmarks.harness import BACKENDS, describe_baseline, measure_medians, print_table
from scripts.benchmarks.paired import MAX_TOKENS, measure_paired_turns, record_paired_goal
from scripts.benchmarks.peer_sessions import open_peer_store
from scripts.benchmarks.workloads import MESSAGE_POOL, append_from_pool
from threadstore import Compactor, Store

BURST_SIZE = 10
SHORTFALL_CAUSES = {
    "SQLite": "The rest is three hops to the connection's thread, and Python.",
    "PostgreSQL": "The rest is Python.",
}
COLD_SHORTFALL_CAUSE = "The rest is parsing the view, checking its hash and tool pairing, and copying it."


class TurnGoal(NamedTuple):
    title: str
    message_count: int
    series: str
    peer_series: str
    target_ratios: tuple[float, float]
    """In the order of `BACKENDS`."""


GOALS = (
    TurnGoal("A turn at 10,000 messages, against get-all", 10_000, "warm", "get_all", (35, 45)),
    TurnGoal("A turn at 10,000 messages, against get-last-N", 10_000, "warm", "get_last", (3.5, 5.5)),
    TurnGoal("A cold turn at 10,000 messages, against get-last-N", 10_000, "cold", "get_last", (1.2, 2)),
    TurnGoal("A turn at 100 messages", 100, "warm", "get_all", (1.4, 4.5)),
)
# The legend and the color of each series, in the order of the table's columns.
SERIES = {
    "warm": ("threadstore", "#0f766e"),
    "cold": ("threadstore, cold", "#5eaaa3"),
    "get_all": ("openai-agents, all", "#b45309"),
    "get_last": ("openai-agents, last N", "#7c3aed"),
}
PLOT_LEFT, PLOT_TOP, PLOT_WIDTH, PLOT_HEIGHT, PANEL_WIDTH = 56, 64, 320, 220, 400


async def run_turn(thread, compactor):
    """Return the number of messages in the turn's view."""
    await thread.append(MESSAGE_POOL[0])
    view = await compactor.context(thread)
    await thread.append(MESSAGE_POOL[1])
    return len(view.messages)


async def measure_turn_baseline(session, backend, message_count, *, is_cold=False):
    async def prepare_turn(store):
        thread, compactor = store.thread("t"), Compactor(MAX_TOKENS)
        await append_from_pool(lambda batch: thread.append(*batch), message_count)
        # SQLite syncs a new write-ahead log more slowly until the log has reached its full size.
        for _ in range(200):
            await store.thread("other").append(MESSAGE_POOL[0])
        return lambda: run_turn(thread, Compactor(MAX_TOKENS) if is_cold else compactor)

    return await measure_driver_baseline(session, backend, prepare_turn, session.scale_size(100))


def cycle_per_burst(items):
    return itertools.cycle([item for item in items for _ in range(BURST_SIZE)])


async def measure_turns(session, backend, message_count):
    """Return the median milliseconds of a turn by series, and the peak MiB of a cold turn."""
    async with (
        Store(session.create_database(backend)) as store,
        open_peer_store(session.create_database(backend)) as create_peer_session,
    ):
        # A short thread would not stay short, so each burst of turns gets a new one.
        is_short = message_count < 1000
        # 400 turns are more than one whole cycle of the view growing and being compacted.
        round_count = session.scale_size(400)
        series_size = round_count // BURST_SIZE if is_short else 1
        threads = [store.thread(str(number)) for number in range(2 * series_size)]
        peer_sessions = [await create_peer_session(str(number)) for number in range(2 * series_size)]
        compactor, view_length = Compactor(MAX_TOKENS), 0
        for thread in threads:
            await append_from_pool(lambda batch, thread=thread: thread.append(*batch), message_count)
            await compactor.context(thread)
        for peer_session in peer_sessions:
            await append_from_pool(peer_session.add_items, message_count)

        def build_turn(series_threads, get_compactor):
            thread_cycle = cycle_per_burst(series_threads)

            async def run_next_turn():
                nonlocal view_length
                view_length = await run_turn(next(thread_cycle), get_compactor())

            return run_next_turn

        def build_peer_turn(series_sessions, *, limit_to_view):
            session_cycle = cycle_per_burst(series_sessions)

            async def run_next_peer_turn():
                peer_session = next(session_cycle)
                await peer_session.add_items([MESSAGE_POOL[0]])
                await peer_session.get_items(view_length if limit_to_view else None)
                await peer_session.add_items([MESSAGE_POOL[1]])

            return run_next_peer_turn

        turns = {
            "warm": build_turn(threads[:series_size], lambda: compactor),
            "get_last": build_peer_turn(peer_sessions[:series_size], limit_to_view=True),
            "cold": build_turn(threads[series_size:], lambda: Compactor(MAX_TOKENS)),
        }
        medians = await measure_medians(turns, round_count, BURST_SIZE)
        get_all_turn = build_peer_turn(peer_sessions[series_size:], limit_to_view=False)
        medians |= await measure_medians(
            {"get_all": get_all_turn}, round_count if is_short else 10, BURST_SIZE
        )

        # Right after a compaction the view has the same size at every length, so only the length differs.
        cold_thread, peak_bytes = threads[series_size], 0
        while not is_short and not (await compactor.context(cold_thread)).compaction:
            await cold_thread.append(*MESSAGE_POOL[:10])
        tracemalloc.start()
        for _ in range(5):
            await turns["cold"]()
            peak_bytes = max(peak_bytes, tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return medians, peak_bytes / 2**20


async def record_goals(session, backend, message_count, medians, baseline_ms):
    """Record each goal from the text workload's `medians`, and then measure it on the tool workload."""
    for goal in GOALS:
        if goal.message_count != message_count:
            continue
        is_cold, target = goal.series == "cold", goal.target_ratios[BACKENDS.index(backend)]
        peer_ms = medians[goal.peer_series]
        goal_baseline_ms = (
            await measure_turn_baseline(session, backend, message_count, is_cold=True)
            if is_cold
            else baseline_ms
        )
        note = describe_baseline(peer_ms, goal_baseline_ms)
        cause = COLD_SHORTFALL_CAUSE if is_cold else SHORTFALL_CAUSES[backend]
        session.record_minimum_goal(goal.title, backend, peer_ms / medians[goal.series], target, note, cause)
        result = await measure_paired_turns(
            session, backend, message_count, is_cold=is_cold, limit_to_view=goal.peer_series == "get_last"
        )
        record_paired_goal(session, goal.title, backend, result, target, cause)


def render_label(x, y, text, anchor="middle", attributes=""):
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" {attributes}>{text}</text>'


def compute_y(milliseconds):
    """Return the y coordinate on a logarithmic axis from 0.3 to 1,000 ms."""
    return PLOT_TOP + PLOT_HEIGHT * (1 - log10(milliseconds / 0.3) / log10(1000 / 0.3))


def render_panel(left, backend, medians_by_size):
    """Yield the SVG elements of one backend's plot."""
    bottom = PLOT_TOP + PLOT_HEIGHT
    x_by_size = {
        size: left + PLOT_WIDTH * index / (len(medians_by_size) - 1)
        for index, size in enumerate(medians_by_size)
    }
    yield render_label(left, PLOT_TOP - 12, f"One turn on {backend}", "start", 'font-weight="bold"')
    for tick in (1, 10, 100, 1000):
        yield f'<path d="M{left} {compute_y(tick):.0f}h{PLOT_WIDTH}" stroke="#e5e7eb"/>'
        yield render_label(left - 6, compute_y(tick) + 4, f"{tick} ms", "end")
    for size, x in x_by_size.items():
        yield render_label(x, bottom + 16, f"{size:,}")
    yield render_label(left + PLOT_WIDTH / 2, bottom + 34, "messages in the thread")
    for series, (_, color) in SERIES.items():
        points = " ".join(
            f"{x:.0f},{compute_y(medians_by_size[size][series]):.0f}" for size, x in x_by_size.items()
        )
        yield f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="2.5"/>'


def render_chart(results):
    """Return the README's SVG chart. `results[backend][message_count][series]` is in milliseconds."""
    elements = []
    for index, (backend, medians_by_size) in enumerate(results.items()):
        elements += render_panel(PLOT_LEFT + index * PANEL_WIDTH, backend, medians_by_size)
    for index, (legend, color) in enumerate(SERIES.values()):
        x = PLOT_LEFT + index * 185
        swatch = f'<path d="M{x} 18h18" stroke="{color}" stroke-width="3"/>'
        elements.append(swatch + render_label(x + 24, 22, legend, "start"))
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="-12 0 832 330" font-family="sans-serif" '
        'font-size="12" fill="#1f2937">\n<rect x="-12" width="832" height="330" rx="8" fill="#fff"/>\n'
        + "\n".join(elements)
        + "\n</svg>\n"
    )


async def run_benchmark(session):
    sizes = (100, 1000, 10_000) if session.quick else (100, 1000, 10_000, 100_000)
    rows, results = [], {backend: {} for backend in BACKENDS}
    for backend, size in itertools.product(BACKENDS, sizes):
        medians, peak_mib = await measure_turns(session, backend, size)
        baseline_ms = await measure_turn_baseline(session, backend, size)
        await record_goals(session, backend, size, medians, baseline_ms)
        results[backend][size] = medians
        ratios = [f"{medians[series] / medians['warm']:.1f}x" for series in ("get_all", "get_last")]
        rows.append(
            [backend, f"{size:,}", *(medians[series] for series in SERIES), baseline_ms, *ratios, peak_mib]
        )
    header = ["Database", "Messages", "Ours", "Ours, cold", "Peer, get all", "Peer, get last N"]
    header += ["Floor", "vs get all", "vs last N", "Peak MiB, cold"]
    print_table("A turn, median ms", header, rows)
    if session.chart_path:
        session.chart_path.write_text(render_chart(results), encoding="utf-8")
