import json
from pathlib import Path

import pytest

from tests.support.chats import (
    ScriptedSummarizer,
    load_transcript,
    make_assistant_message,
    make_labeled_text,
    make_turns,
    make_user_message,
)
from threadstore import Compactor, summarize_oldest

SAMPLE_PATH = Path(__file__).parents[2] / "docs" / "examples" / "sample.jsonl"
SAMPLE_MESSAGES = json.loads(SAMPLE_PATH.read_text(encoding="utf-8"))["messages"]
REPLAY_ARGUMENTS = ("replay", SAMPLE_PATH, "--max-tokens", 1000)


def write_conversation_log(**conversations):
    lines = (json.dumps({"id": id, "messages": messages}) + "\n" for id, messages in conversations.items())
    Path("log.jsonl").write_text("".join(lines))
    return "log.jsonl"


async def test_sample_is_compacted_reuses_checkpoints_and_round_trips(run_with_database, thread):
    output = (await run_with_database(*REPLAY_ARGUMENTS)).stdout
    assert output.count("compacted 1,") >= 2
    assert "checkpoint reused" in output
    assert "35 messages: all equal" in output
    assert await load_transcript(thread) == SAMPLE_MESSAGES


async def test_second_replay_prints_identical_output_and_writes_nothing(run_with_database, thread):
    first_result = await run_with_database(*REPLAY_ARGUMENTS, "--strategy", "clear,summarize")
    await thread.update(title="Mine")
    export_before = (await run_with_database("export")).stdout
    assert (
        await run_with_database(*REPLAY_ARGUMENTS, "--strategy", "clear,summarize")
    ).stdout == first_result.stdout
    assert (await run_with_database("export")).stdout == export_before


async def test_interrupted_replay_is_completed(run_with_database, thread):
    await thread.append(*SAMPLE_MESSAGES[:9])
    assert (await run_with_database(*REPLAY_ARGUMENTS)).stdout == (
        await run_with_database(*REPLAY_ARGUMENTS, "--owner", "fresh")
    ).stdout
    assert await load_transcript(thread) == SAMPLE_MESSAGES


@pytest.mark.parametrize(
    "stored_messages",
    [[make_user_message("Mine")], [*make_turns(1), make_user_message("More")]],
    ids=["other", "longer"],
)
async def test_conflicting_thread_is_skipped_and_others_are_replayed(
    run_with_database, store, stored_messages
):
    await store.thread("a").append(*stored_messages)
    result = await run_with_database(
        "replay", write_conversation_log(a=make_turns(1), b=make_turns(1)), exit_code=1
    )
    assert "line 1: thread 'a' already holds other messages" in result.stderr
    assert await load_transcript(store.thread("a")) == stored_messages
    assert await load_transcript(store.thread("b")) == make_turns(1)


async def test_erased_message_is_not_restored(run_with_database, store):
    await run_with_database("replay", write_conversation_log(a=make_turns(1)))
    thread = store.thread("a")
    await thread.erase((await thread.load())[-1].id)
    await run_with_database("replay", "log.jsonl", exit_code=1)
    assert await load_transcript(thread) == make_turns(1)[:1]


async def test_real_summarizer_never_receives_stub_summaries(run_with_database, thread):
    await run_with_database(*REPLAY_ARGUMENTS, "--strategy", "summarize")
    assert "Stand-in summary" in (await run_with_database("show", thread.id, "--view")).stdout
    summarizer = ScriptedSummarizer()
    view = await Compactor(1000, summarize_oldest(summarizer)).context(thread)
    assert summarizer.requests[0].previous is None
    assert "Stand-in" not in str(view.messages)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["truncate"], "truncate_large_messages"),
        (["clear_tool_results", "evict"], "compose(clear_tool_results, evict_oldest)"),
        (["strip-media, summarize_oldest"], "compose(strip_media, summarize_oldest)"),
    ],
)
async def test_strategy_names_are_resolved_and_composed(run_command, names, expected):
    report = await run_command(*REPLAY_ARGUMENTS, "--json", *(f"--strategy={name}" for name in names))
    assert report["strategy"] == expected
    assert all(turn["view_tokens"] <= 1000 for turn in report["conversations"][0]["turns"])
    assert Path("threadstore.db").exists()


async def test_turns_over_budget_are_reported_and_stored(run_command):
    prompt = {"role": "system", "content": make_labeled_text("rules", 400)}
    result = await run_command(
        "replay", write_conversation_log(a=[prompt, *make_turns(2)], b=make_turns(2)), "--max-tokens", 200
    )
    assert "DO NOT FIT    2 turns" in result.stdout
    assert "2 transcripts, 9 messages: all equal" in result.stdout


async def test_duplicate_message_ids_are_preserved(run_with_database, store):
    messages = [
        make_user_message("a"),
        {**make_assistant_message("b"), "id": "x"},
        make_user_message("c"),
        {**make_assistant_message("d"), "id": "x"},
    ]
    for _ in range(2):
        await run_with_database("replay", write_conversation_log(a=messages))
    assert await load_transcript(store.thread("a")) == messages


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["missing.jsonl"], "Cannot read 'missing.jsonl'"),
        ([SAMPLE_PATH, "--max-tokens", 0], "budget"),
        ([SAMPLE_PATH, "--strategy", "shrink"], "no strategy 'shrink'"),
        ([SAMPLE_PATH, "--db", "mysql://localhost/chat"], "not supported"),
        (["-"], "no conversations"),
    ],
)
async def test_invalid_argument_prints_one_line_and_creates_no_files(
    run_command, tmp_path, arguments, expected_error
):
    [line] = (await run_command("replay", *arguments, exit_code=1, input="")).stderr.splitlines()
    assert expected_error in line
    assert list(tmp_path.iterdir()) == []
