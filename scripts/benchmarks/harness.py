"""What every benchmark shares: durable databases, interleaved timing, goals and Markdown tables.

The tables call a baseline the "floor": the time that a call would take if threadstore added nothing.
"""

import itertools
import shutil
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psycopg

from tests.support.postgres_server import PostgresServer

BACKENDS = ("SQLite", "PostgreSQL")


class BenchmarkSession(ExitStack):
    """One run of `scripts/bench`: its options, temporary databases and goal results."""

    def __init__(self, *, quick, chart_path=None):
        super().__init__()
        self.quick, self.chart_path = quick, chart_path
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="threadstore-bench-")))
        self.postgres = self.enter_context(PostgresServer(durable=True))
        self._database_numbers = itertools.count()
        self._goal_rows = []

    def scale_size(self, size):
        """Return `size`, or a tenth of it under `--quick`."""
        return max(size // 10, 1) if self.quick else size

    def create_database(self, backend, template="template1"):
        """Return the URL of a new database. On PostgreSQL it is a copy of `template`."""
        name = f"bench_{next(self._database_numbers)}"
        if backend == "SQLite":
            return f"sqlite:///{self.directory / name}.db"
        with psycopg.connect(self.postgres.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.postgres.url(name)

    def copy_database(self, url):
        """Return the URL of a copy of the database at `url`, which must have no open connections."""
        if not url.startswith("sqlite"):
            return self.create_database("PostgreSQL", template=url.rpartition("/")[2])
        copy_url = self.create_database("SQLite")
        shutil.copy(get_sqlite_path(url), get_sqlite_path(copy_url))
        return copy_url

    def record_minimum_goal(self, goal, backend, ratio, target, note="", cause=""):
        """Record whether `ratio` is at least `target`. `cause` follows `note` only if it is not."""
        cells = [goal, backend, f"{target:g}x or more", f"{ratio:.2f}x"]
        self._record_goal(cells, ratio >= target, note, cause)

    def record_maximum_goal(self, goal, backend, value, target, note="", cause=""):
        """Record whether `value` is at most `target`. `cause` follows `note` only if it is not."""
        self._record_goal([goal, backend, f"{target:g} or less", value], value <= target, note, cause)

    def _record_goal(self, cells, is_met, note, cause):
        outcome = ["Yes", note] if is_met else ["**No**", f"{note} {cause}".strip()]
        self._goal_rows.append([*cells, *outcome])

    def print_goals(self):
        if self._goal_rows:
            header = ["Goal", "Database", "Target", "Measured", "Met", "Floor and cause"]
            print_table("Goals", header, self._goal_rows)


def get_sqlite_path(url):
    return url.removeprefix("sqlite:///")


async def measure_medians(operations, round_count, burst_size=10):
    """Return the median milliseconds of each async function in `operations`, by name.

    The functions alternate in bursts of `burst_size` calls, so that machine drift affects them equally.
    """
    durations = {name: [] for name in operations}
    for _ in range(max(round_count // burst_size, 1)):
        for name, operation in operations.items():
            for _ in range(burst_size):
                started = time.perf_counter()
                await operation()
                durations[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds) * 1000 for name, seconds in durations.items()}


def print_table(title, header, rows):
    """Print a Markdown table, under a heading."""
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def format_with_baseline(duration_ms, baseline_ms):
    return f"{duration_ms:,.2f} ({baseline_ms:,.2f})"


def describe_baseline(peer_ms, baseline_ms):
    """Return a goal's note: the highest ratio to the peer that threadstore's SQL statements allow."""
    return f"Floor {baseline_ms:.3g} ms, or {peer_ms / baseline_ms:.1f}x."
