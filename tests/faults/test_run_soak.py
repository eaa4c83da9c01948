"""A short run of `scripts/soak_runs.py`, and its audit on known faults."""

import subprocess
import sys
from collections import Counter, defaultdict

import pytest

from scripts import soak_runs
from scripts.soak_runs_worker import build_fragments
from tests.support.chats import make_assistant_message, make_user_message
from threadstore import Message

QUESTION = (Message(make_user_message("7")), None)
REPLY = (Message(make_assistant_message("".join(build_fragments(7)))), "7")
PARTIAL_REPLY = (Message(make_assistant_message("7:0 "), fields={"interrupted": True}), "7")


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_runs_survive_kills_stops_and_restarts(database, request):
    if database == "postgresql":
        request.getfixturevalue("postgres_binaries")
    options = [
        "--seconds=3",
        "--rate=10",
        "--processes=2",
        "--lease=0.6",
        "--kills=1",
        "--stops=1",
        "--restarts=1",
    ]
    command = [sys.executable, soak_runs.__file__, f"--database={database}", *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "faults: 1 kills, 1 stops" in result.stdout


@pytest.mark.parametrize(
    ("messages", "logged", "usage_count", "expected_violations"),
    [
        ([QUESTION, REPLY], {}, 1, []),
        ([QUESTION, REPLY], {"call": ["-", "-"]}, 1, ["repeated handler calls"]),
        ([QUESTION, QUESTION, REPLY], {}, 1, ["repeated inputs"]),
        ([QUESTION, (REPLY[0], "8")], {}, 1, ["replies under the wrong message"]),
        ([QUESTION, REPLY, REPLY], {}, 1, ["repeated replies"]),
        ([QUESTION, PARTIAL_REPLY], {}, 0, ["lost replies"]),
        ([], {}, 0, ["lost inputs", "lost replies"]),
        ([QUESTION, REPLY], {"status": ["completed", "abandoned"]}, 1, ["inconsistent statuses"]),
        ([QUESTION, REPLY], {}, 0, ["wrong usage"]),
        ([QUESTION, REPLY], {}, 2, ["wrong usage"]),
    ],
)
def test_the_audit_detects_each_violation(messages, logged, usage_count, expected_violations):
    logged = {"accepted": ["r"], "call": ["-"], "status": ["completed"]} | logged
    entries = defaultdict(dict, {kind: {7: details} for kind, details in logged.items()})
    violations = soak_runs.audit_requests(entries, messages, Counter({7: usage_count}))
    assert [kind for kind, _ in violations] == expected_violations
