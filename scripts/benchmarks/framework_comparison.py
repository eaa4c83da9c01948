"""One scripted chat, run on a framework's own persistence and summarization and on threadstore's."""

import sqlite3
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing
from operator import truediv
from typing import NamedTuple

import psycopg

from scripts.benchmarks.harness import BACKENDS, get_sqlite_path, print_table
from scripts.benchmarks.workloads import generate_text
from threadstore import Compactor, summarize_oldest

TURN_COUNT = 200
EARLY_TURN_COUNT = 20
"""These first turns stay under the budget, so they represent a short chat."""
MAX_TOKENS = 8000
KEEP_RECENT_TOKENS = MAX_TOKENS // 4
INSTRUCTIONS = "You are the support assistant of a shop."


def build_question(turn):
    return f"<question {turn}> {generate_text(3 * turn, 300)}"


def build_answer(turn):
    return f"<answer {turn}> {generate_text(3 * turn + 2, 600)}"


def parse_turn_number(question):
    return int(question.partition(">")[0].removeprefix("<question "))


def is_tool_turn(turn):
    """Return True if the model calls `look_up(turn)` before it answers."""
    return turn % 2 == 0


# The name and the docstring are the tool's schema, so they are part of the workload.
def look_up(turn: int) -> str:
    """Look up an order."""
    return f"<result {turn}> {generate_text(3 * turn + 1, 1000)}"


class MockSummarizer:
    """Replaces the summarizing model. Call it with all the text that the model would receive."""

    def __init__(self):
        self.call_count = self.character_count = 0

    def __call__(self, prompt):
        self.call_count += 1
        self.character_count += len(prompt)
        return generate_text(-self.call_count, 1200)

    def create_compactor(self, estimate_tokens=None):
        """Return a compactor with the limits that the peer gets. Pass the peer's way of counting tokens."""
        strategy = summarize_oldest(lambda request: self(request.prompt), KEEP_RECENT_TOKENS)
        return Compactor(MAX_TOKENS, strategy, estimate_tokens=estimate_tokens, strategy_key="benchmark")


class ChatDriver(NamedTuple):
    run_turn: Callable[[str], Awaitable[object]]
    """Takes one question through the framework: load, run and store."""
    load_history: Callable[[], Awaitable[object]]
    """The framework's usual call for a conversation's messages. The `repr` of its result is searched."""


class TurnGoal(NamedTuple):
    """The goal that a turn on `setup` is faster than on each of `peer_setups`. These are names of setups."""

    title: str
    setup: str
    peer_setups: list[str]
    baseline_setup: str


def measure_vacuumed_bytes(url):
    if url.startswith("sqlite"):
        connection, vacuum = sqlite3.connect(get_sqlite_path(url)), "VACUUM"
        size_query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    else:
        connection, vacuum = psycopg.connect(url, autocommit=True), "VACUUM FULL"
        size_query = "SELECT coalesce(sum(pg_total_relation_size(relid)), 0)::bigint FROM pg_stat_user_tables"
    with closing(connection):
        connection.execute(vacuum)
        [size] = connection.execute(size_query).fetchone()
    return size


def record_goal(session, backend, goal, durations_ms):
    """Record the median of the paired ratios of a turn, against the fastest of the goal's peers."""

    def compute_ratio(setup_name):
        return min(
            statistics.median(map(truediv, durations_ms[peer], durations_ms[setup_name], strict=True))
            for peer in goal.peer_setups
        )

    note = f"With no store, {compute_ratio(goal.baseline_setup):.2f}x."
    session.record_minimum_goal(goal.title, backend, compute_ratio(goal.setup), 1, note)


async def measure_setups(session, backend, setups, goal):
    turns = range(session.scale_size(TURN_COUNT))
    expected_texts = [build_text(turn) for turn in turns for build_text in (build_question, build_answer)]
    expected_texts += [look_up(turn) for turn in turns if is_tool_turn(turn)]
    urls = {name: session.create_database(backend) for name in setups}
    summarizers = {name: MockSummarizer() for name in setups}
    durations_ms = {name: [] for name in setups}
    async with AsyncExitStack() as stack:
        chats = {
            name: await stack.enter_async_context(open_chat(urls[name], summarizers[name]))
            for name, open_chat in setups.items()
        }
        # The setups alternate, so that machine drift affects them equally.
        for turn in turns:
            for name, chat in chats.items():
                question, started = build_question(turn), time.perf_counter()
                await chat.run_turn(question)
                durations_ms[name].append((time.perf_counter() - started) * 1000)
        histories = {name: repr(await chat.load_history()) for name, chat in chats.items()}
    if goal is not None:
        record_goal(session, backend, goal, durations_ms)
    return [
        [
            backend,
            name,
            summarizers[name].call_count,
            f"{summarizers[name].character_count:,}",
            f"{sum(text in histories[name] for text in expected_texts)} of {len(expected_texts)}",
            f"{measure_vacuumed_bytes(urls[name]):,}",
            statistics.median(durations_ms[name][:EARLY_TURN_COUNT]),
            statistics.median(durations_ms[name]),
            statistics.mean(durations_ms[name]),
        ]
        for name in setups
    ]


async def compare_setups(session, framework_name, setups, goal=None):
    """Run the chat on each setup and backend, and print the table.

    `setups` maps a name to `open_chat(url, summarizer)`, an async context manager that yields a
    `ChatDriver`. Each setup gets an empty database, and must sync every commit to disk.
    """
    header = ["Database", "Setup", "Summarizer calls", "Summarizer input, characters", "Readable at the end"]
    header += [
        "Bytes stored",
        f"First {EARLY_TURN_COUNT} turns, median ms",
        "Turn, median ms",
        "Turn, mean ms",
    ]
    rows = [row for backend in BACKENDS for row in await measure_setups(session, backend, setups, goal)]
    title = f"{framework_name}: {session.scale_size(TURN_COUNT)} turns, a budget of {MAX_TOKENS:,} tokens"
    print_table(title, header, rows)
