"""SIGKILL at random times: acknowledged writes are durable, and unacknowledged writes are atomic."""

import json
import multiprocessing
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.faults import crash_workloads
from tests.support.chats import find_labels, load_transcript, make_turns
from threadstore import Store
from threadstore.transfer import import_threads

KILL_COUNT = 5
SOAK_SCRIPT = Path(__file__).parents[2] / "scripts" / "soak"

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Requires fork and SIGKILL.")


@pytest.fixture
def run_and_kill(url):
    """Return a function that runs a workload in a subprocess and kills the subprocess.

    SIGKILL follows the first progress value by up to 80 ms. The function returns the last progress value.
    """
    # Preloading modules in the fork server saves about one second of startup per subprocess.
    context, rng = multiprocessing.get_context("forkserver"), random.Random(7)
    context.set_forkserver_preload(["pytest", "asyncpg", "aiosqlite", crash_workloads.__name__])

    def run_workload(target, argument):
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=target, args=(argument, url, sender))
        process.start()
        sender.close()
        with receiver:
            try:
                assert receiver.poll(60)
                last_progress = receiver.recv()
                time.sleep(rng.uniform(0, 0.08))
            finally:
                process.kill()
                process.join()
            assert process.exitcode == -signal.SIGKILL
            with suppress(EOFError):
                while True:
                    last_progress = receiver.recv()
        return last_progress

    return run_workload


@pytest.mark.parametrize(
    "step",
    [crash_workloads.append_messages, crash_workloads.save_transcript, crash_workloads.append_and_compact],
    ids=lambda step: step.__name__,
)
async def test_killed_writer_leaves_only_complete_writes(url, run_and_kill, step):
    for _ in range(KILL_COUNT):
        acknowledged_revision = run_and_kill(crash_workloads.repeat_step, step)
        async with Store(url) as store:
            thread = store.thread("t")
            stored, revision = await load_transcript(thread), await thread.revision()
            assert revision >= acknowledged_revision
            assert (await store.verify()).problems == []
            if step is crash_workloads.append_messages:
                assert stored == [
                    data
                    for number in range(1, revision + 1)
                    for data in crash_workloads.make_append_batch(number)
                ]
            elif step is crash_workloads.save_transcript:
                assert stored == crash_workloads.make_saved_transcript(revision)
                expected_previous = crash_workloads.make_saved_transcript(revision - 1)
                assert revision == 1 or await load_transcript(thread, revision - 1) == expected_previous
            else:
                assert stored == make_turns(8 * revision, start=8)
                view = await crash_workloads.make_compactor().context(thread)
                assert view.tokens <= 1000
                assert "left out" not in view.visibility()
                view_labels = find_labels(view.messages)
                assert view_labels == find_labels(stored)[-len(view_labels) :]


async def test_killed_import_leaves_complete_threads_and_is_resumable(url, run_and_kill, tmp_path):
    transcripts = {f"t{number}": make_turns(10, start=number, size=2000) for number in range(30)}
    path = tmp_path / "chats.jsonl"
    path.write_text(
        "".join(
            json.dumps({"id": thread_id, "messages": transcript}) + "\n"
            for thread_id, transcript in transcripts.items()
        )
    )

    async def load_transcripts(store):
        return {info.id: await load_transcript(store.thread(info.id)) for info in await store.threads()}

    for _ in range(KILL_COUNT):
        acknowledged_count = run_and_kill(crash_workloads.import_file, path)
        async with Store(url) as store:
            imported = await load_transcripts(store)
            assert len(imported) >= acknowledged_count
            assert imported == {thread_id: transcripts[thread_id] for thread_id in imported}
            assert (await store.verify()).problems == []
            assert (await import_threads(store, path)).threads == len(transcripts) - len(imported)
            assert await load_transcripts(store) == transcripts
            await store.delete_all()


def run_soak(*options):
    command = [
        sys.executable,
        SOAK_SCRIPT,
        "--writes=200",
        "--kills=2",
        "--tasks=4",
        "--max-seconds=120",
        *options,
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


def test_soak_with_database_crash_loses_no_writes(postgres_binaries):
    result = run_soak("--restarts=1")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "2 kills, 1 restarts (1 with crash recovery)" in result.stdout
    assert "audit: 0 lost, 0 doubled, 0 torn, 0 out of order, 0 wrong parent\n" in result.stdout
    assert " 0 branch," not in result.stdout


@pytest.mark.parametrize(
    ("fault", "expected_output"),
    [
        ("loss", "1 lost"),
        ("duplicate", "1 doubled"),
        ("tear", "1 torn"),
        ("disorder", "out of order: "),
        ("branch-loss", "1 lost"),
        ("branch-duplicate", "1 doubled"),
        ("branch-parent", "wrong parent: "),
    ],
)
def test_soak_audit_detects_injected_fault(fault, expected_output):
    result = run_soak("--database=sqlite", f"--plant={fault}")
    assert result.returncode == 1
    assert expected_output in result.stdout


def test_ten_processes_write_one_sqlite_file_without_lock_errors():
    result = run_soak("--database=sqlite", "--processes=10", "--writes=1000")
    assert result.returncode == 0, result.stdout + result.stderr
    assert " 0 with Unavailable" in result.stdout
