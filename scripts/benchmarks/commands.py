"""Each CLI command in its own process, beside a Python process that only imports the database driver."""

import json
import statistics
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from scripts.benchmarks.call_fixture import print_comparison_table
from scripts.benchmarks.workloads import generate_transcript
from tests.support.servers import build_environment, run_serve_process
from threadstore.cli import app

EXECUTABLE = str(Path(sys.executable).with_name("threadstore"))
MAX_HELP_MS = 166
"""A third of the 0.5 s that release 0.1.0 took."""
DRIVERS = {"SQLite": "aiosqlite", "PostgreSQL": "asyncpg"}

# In execution order. Each command runs on the database that the previous one left.
COMMANDS = (
    "--help",
    "db history",
    "db upgrade",
    "db current",
    "db check",
    "import log.jsonl",
    "serve",
    "threads",
    "stats",
    "usage",
    "log t",
    "show t --last 10",
    "show t",
    "show t --json",
    "show t --view",
    "search parcel refund",
    "export",
    "verify",
    "fork t fork",
    "delete fork --yes",
    "prune --threads-older-than 1d --yes",
    "db vacuum",
    "replay log.jsonl --owner replayer",
    "db downgrade base --yes",
)
SIZE_INDEPENDENT_COMMANDS = ("--help", "db history", "db current", "db check", "serve")


def get_command_names(typer_app):
    return [command.name for command in typer_app.registered_commands]


def require_every_command():
    """Exit if the CLI has a command that this benchmark does not time."""
    names = get_command_names(app)
    for group in app.registered_groups:
        names += (f"{group.name} {name}" for name in get_command_names(group.typer_instance))
    missing = [
        name for name in names if not any(f"{command} ".startswith(f"{name} ") for command in COMMANDS)
    ]
    if missing:
        raise SystemExit(f"These commands are not timed: {', '.join(missing)}. Add them to COMMANDS.")


def measure_process(session, url, *arguments):
    """Return the milliseconds that the process takes from start to exit."""
    # An installed package has cached bytecode, so let Python write it.
    environment = build_environment(THREADSTORE_URL=url, PYTHONDONTWRITEBYTECODE="")
    started = time.perf_counter()
    subprocess.run(arguments, cwd=session.directory, env=environment, stdout=subprocess.DEVNULL, check=True)
    return (time.perf_counter() - started) * 1000


def measure_server_startup(url):
    """Return the milliseconds until `threadstore serve` answers its first request."""
    started = time.perf_counter()
    with run_serve_process("--db", url) as server, urllib.request.urlopen(f"{server.url}/health"):
        return (time.perf_counter() - started) * 1000


async def measure_commands(session, backend, message_count):
    url, results = session.create_database(backend), {}
    conversation = {"id": "t", "messages": generate_transcript(message_count)}
    (session.directory / "log.jsonl").write_text(json.dumps(conversation))
    measure_process(session, url, EXECUTABLE, "--help")  # Warm-up.
    baseline_ms = statistics.median(
        measure_process(session, url, sys.executable, "-c", f"import {DRIVERS[backend]}") for _ in range(3)
    )
    for command in COMMANDS:
        if message_count != 10 and command in SIZE_INDEPENDENT_COMMANDS:
            continue
        if command == "serve":
            duration_ms = measure_server_startup(url)
        else:
            duration_ms = measure_process(session, url, EXECUTABLE, *command.split())
        results[f"`{command}`"] = (duration_ms, baseline_ms)
    return results


def record_startup_goal(session):
    url = session.create_database("SQLite")
    processes = ((EXECUTABLE, "--help"), (sys.executable, "-c", "import typer"))
    rounds = [[measure_process(session, url, *arguments) for arguments in processes] for _ in range(9)]
    help_ms, baseline_ms = map(statistics.median, zip(*rounds, strict=True))
    note = f"Floor {baseline_ms:.0f} ms, for importing Typer."
    session.record_maximum_goal("`threadstore --help`, ms", "", help_ms, MAX_HELP_MS, note)


async def run_benchmark(session):
    require_every_command()
    record_startup_goal(session)
    title = "One run of each command by messages in the thread, ms (and Python with only the driver)"
    await print_comparison_table(session, measure_commands, title, "Command")
