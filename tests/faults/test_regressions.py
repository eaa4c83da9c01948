"""Regression tests for bugs that other message stores have had, applied to every write and read path."""

import io
import json

import pytest

from tests.support.chats import (
    ScriptedSummarizer,
    load_transcript,
    make_assistant_message,
    make_tool_calls,
    make_tool_result,
    make_turns,
    make_user_message,
)
from threadstore import Compactor, InvalidMessage, Message, summarize_oldest
from threadstore.transfer import export_threads, import_threads

EDGE_CASE_MESSAGE = {
    "role": "tool",
    "tool_call_id": "c1",
    "content": "before\0walrus, half an emoji \ud83d",
    "z": {"z": 2**64 + 1, "a": -(2**64) - 1, "\0": 0.1},
    "a": None,
}
TRANSCRIPT = [make_user_message("hi"), make_tool_calls("c1"), EDGE_CASE_MESSAGE]


async def write_with_edits(thread, messages):
    ids = (await thread.append(*[make_user_message("old")] * len(messages))).ids
    for id, message in zip(ids, messages, strict=True):
        await thread.edit(id, message)


@pytest.mark.parametrize(
    "write",
    [
        lambda thread, messages: thread.append(*messages),
        lambda thread, messages: thread.save(messages),
        write_with_edits,
    ],
    ids=["append", "save", "edit"],
)
async def test_nul_lone_surrogate_big_integers_and_key_order_round_trip(store, thread, write, tmp_path):
    await write(thread, TRANSCRIPT)
    revision = await thread.revision()
    await thread.draft("draft", EDGE_CASE_MESSAGE)
    await thread.metadata.set("app", "key", EDGE_CASE_MESSAGE)
    await thread.append(*make_turns(7))
    summarizer = ScriptedSummarizer()
    await Compactor(500, summarize_oldest(summarizer)).context(thread)
    await export_threads(store, file := io.StringIO())
    (tmp_path / "all.jsonl").write_text(file.getvalue(), "utf-8")
    await import_threads(store.scoped("copy"), tmp_path / "all.jsonl")

    for data in (
        (await load_transcript(thread))[2],
        (await load_transcript(thread, revision))[2],
        (await load_transcript(await thread.fork("fork")))[2],
        (await load_transcript(store.scoped("copy").thread(thread.id)))[2],
        (await thread.page())[2].data,
        (await thread.search("walrus"))[0].message.data,
        (await thread.drafts())[0].data,
        await thread.metadata.get("app", "key"),
        summarizer.requests[0].messages[2],
    ):
        assert json.dumps(data) == json.dumps(EDGE_CASE_MESSAGE)
    assert (await store.verify()).problems == []


@pytest.mark.parametrize("value", [float("nan"), float("-inf"), {"a set"}])
async def test_write_with_invalid_last_value_changes_nothing(thread, value):
    [id] = (await thread.append(make_user_message("kept"))).ids
    invalid_message = {**make_tool_result("c1", "ok"), "score": value}
    for write in (
        thread.append(make_user_message("fine"), invalid_message),
        thread.save([make_user_message("fine"), invalid_message]),
        thread.save([make_user_message("fine"), Message(make_user_message("hi"), fields={"score": value})]),
        thread.edit(id, invalid_message),
        thread.draft("draft", invalid_message),
        thread.update(title="new", fields=invalid_message),
        thread.metadata.set("app", "key", invalid_message),
    ):
        with pytest.raises(InvalidMessage, match="score"):
            await write
    assert (await load_transcript(thread), await thread.revision()) == ([make_user_message("kept")], 1)


@pytest.mark.parametrize("with_ids", [False, True])
async def test_saving_full_history_every_turn_grows_store_linearly(store, thread, with_ids):
    history = []
    for turn in range(100):
        new_messages = [make_user_message("go on"), make_assistant_message(f"part {turn % 7}")]
        history += [Message(data, f"{turn}-{data['role']}") if with_ids else data for data in new_messages]
        written = await thread.save(history)
        assert (written.inserted, written.updated, written.moved, written.deleted) == (2, 0, 0, 0)
    report = await store.verify()
    assert (report.messages, report.superseded, report.found) == (200, 0, 0)
