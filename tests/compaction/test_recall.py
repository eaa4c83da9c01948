"""`RecallTool`: tool schemas, search, reads by id, and the output token limit."""

import json
import re

import pytest
from anthropic.types import ToolParam
from openai.types.chat import ChatCompletionFunctionToolParam
from openai.types.responses import FunctionToolParam
from pydantic import TypeAdapter

from tests.support.chats import (
    make_assistant_message,
    make_tool_calls,
    make_tool_result,
    make_turns,
    make_user_message,
)
from threadstore import Compactor, InvalidArgument, Message, estimate_tokens
from threadstore.compaction.recall import RecallTool


def extract_ids(text):
    return re.findall(r"\[id: ([^,]+),", text)


def count_result_tokens(text):
    return estimate_tokens({"role": "tool", "content": text})


@pytest.mark.parametrize(
    ("schema", "sdk_type"),
    [
        (RecallTool.openai_chat, ChatCompletionFunctionToolParam),
        (RecallTool.openai_responses, FunctionToolParam),
        (RecallTool.anthropic, ToolParam),
    ],
)
def test_tool_schema_matches_sdk_type(schema, sdk_type):
    assert TypeAdapter(sdk_type).validate_python(schema()) == schema()


async def test_query_finds_evicted_message(thread):
    await thread.append(*make_turns(2), make_user_message("The door code is 4821."), *make_turns(30, start=2))
    view_text = str((await Compactor(max_tokens=600, recall=True).context(thread)).messages)
    assert "4821" not in view_text
    assert f"`{RecallTool.name}`" in view_text
    assert "The door code is 4821." in await RecallTool(thread)('{"query": "What is the door code?"}')


async def test_read_by_id_prioritizes_nearest_messages(thread):
    await thread.append(*(Message(data, f"m{index}") for index, data in enumerate(make_turns(20))))
    assert extract_ids(await RecallTool(thread)({"id": "m5", "before": 1, "after": "2"})) == [
        "m4",
        "m5",
        "m6",
        "m7",
    ]
    text = await RecallTool(thread, max_tokens=300)({"id": "m20", "before": 999, "after": 999})
    assert {"m19", "m20", "m21"} <= set(extract_ids(text))
    assert "did not fit" in text
    assert count_result_tokens(text) <= 300


async def test_paging_returns_entire_long_message_within_token_limit(thread):
    full_text = " ".join(f"line{index} 東京" for index in range(400))
    await thread.append(Message(make_user_message(full_text), "long"))
    tool, offset, parts = RecallTool(thread, max_tokens=400), 0, []
    while offset is not None:
        text = await tool({"id": "long", "offset": offset, "query": None})
        assert count_result_tokens(text) <= 400
        parts.append(text.split("\n")[2])
        offset = offset_match[1] if (offset_match := re.search(r"offset (\d+)", text)) else None
    assert "".join(parts) == f"User: {full_text}"


async def test_hit_in_long_result_includes_offset(thread):
    rows = [
        {"item": "plain box", "note": "walrus \ud800" if index == 900 else "none"} for index in range(1000)
    ]
    await thread.append(Message(make_tool_result("c", json.dumps(rows)), "long"))
    tool = RecallTool(thread, max_tokens=300)
    [offset] = re.findall(r"offset (\d+)", await tool({"query": "walrus"}))
    assert "walrus" in await tool({"id": "long", "offset": offset})


async def test_many_hits_stay_within_token_limit(thread):
    await thread.append(*make_turns(20))
    text = await RecallTool(thread, max_tokens=250)({"query": "words"})
    assert extract_ids(text)
    assert count_result_tokens(text) <= 250


async def test_earlier_recall_results_do_not_displace_original_message(thread):
    await thread.append(
        Message(make_user_message("My walrus is called Otto."), "original"), make_assistant_message("Noted.")
    )
    tool, arguments = RecallTool(thread), '{"query": "walrus"}'
    for number in range(12):
        await thread.append(
            {**make_tool_calls(f"c{number}", name="recall", arguments=arguments), "content": "Hm."}
        )
        text = await tool(arguments)
        assert extract_ids(text) == ["original"]
        await thread.append(make_tool_result(f"c{number}", text))
    assert (await thread.search("walrus"))[0].message.id == "original"


async def test_recall_is_scoped_to_its_thread(store, thread):
    await thread.append(make_user_message("hello"))
    for other_thread in (store.thread("other"), store.scoped("ben").thread(thread.id)):
        await other_thread.append(Message(make_user_message("walrus"), "theirs"))
    tool = RecallTool(thread)
    assert "No message matches" in await tool({"query": "walrus", "thread": "other"})
    assert "no message with that id" in await tool({"id": "theirs"})


async def test_invalid_arguments_return_usage_text(thread):
    await thread.append(Message(make_user_message("hello"), "m"))
    invalid_arguments = ["{broken", "[]", None, {}, {"query": ["a"]}, {"query": "a" * 200_000}, {"id": "\0"}]
    invalid_arguments += [{"id": "m", "before": -1}, {"id": "m", "offset": "far"}, {"id": "m", "offset": 99}]
    for arguments in invalid_arguments:
        assert 'Search with {"query"' in await RecallTool(thread)(arguments)
    with pytest.raises(InvalidArgument, match="max_tokens"):
        RecallTool(thread, max_tokens=5)
