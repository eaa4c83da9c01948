"""A view repairs malformed values and omits SDK-only fields. The transcript keeps both."""

import pytest
from anthropic.types import ParsedTextBlock
from openai.types.chat import ParsedChatCompletionMessage
from openai.types.responses import ParsedResponseFunctionToolCall

from tests.support.chats import (
    load_transcript,
    make_assistant_message,
    make_tool_calls,
    make_tool_result,
    make_turns,
    make_user_message,
)
from threadstore import Compactor

QUESTION = make_user_message("Where is it?")
TEXT = {"type": "text", "text": "Looking."}


def make_tool_use(**fields):
    return make_assistant_message([{"type": "tool_use", "id": "a", "name": "look", "input": {}, **fields}])


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (
            make_tool_calls("a", arguments='{"city": "Os'),
            make_tool_calls("a", arguments=r'{"invalid_arguments":"{\"city\": \"Os"}'),
        ),
        (make_tool_calls("a", arguments=""), make_tool_calls("a")),
        (make_tool_calls("a", arguments=None), make_tool_calls("a")),
        (make_tool_calls("a", arguments={"b": 1}), make_tool_calls("a", arguments='{"b":1}')),
        (make_tool_calls(7, name=None), make_tool_calls("7", name="unknown_tool")),
        (make_tool_use(input='{"b": 1}'), make_tool_use(input={"b": 1})),
        (make_tool_use(input=None), make_tool_use()),
        (
            make_assistant_message([{"type": "thinking", "thinking": "Hm"}, TEXT]),
            make_assistant_message([TEXT]),
        ),
        (make_assistant_message(42), make_assistant_message("42")),
        (make_assistant_message({"city": "Oslo"}), make_assistant_message('{"city":"Oslo"}')),
        ({"role": "Assistant", "content": "Oslo"}, make_assistant_message("Oslo")),
        ({"content": "Oslo"}, make_user_message("Oslo")),
        (
            {"role": "assistant", "content": None, "audio": {"id": "a", "data": "AAAA", "expires_at": 1}},
            {"role": "assistant", "content": None, "audio": {"id": "a"}},
        ),
    ],
)
async def test_malformed_message_is_repaired_in_the_view_only(thread, stored, expected):
    compactor = Compactor(5000)
    for message in (QUESTION, stored):
        await thread.append(message)
        view = await compactor.context(thread)
    assert view.messages == (await Compactor(5000).context(thread)).messages == [QUESTION, expected]
    assert await load_transcript(thread) == [QUESTION, stored]


@pytest.mark.parametrize(
    ("content", "expected"), [(None, ""), ({"rows": 2}, '{"rows":2}'), ([1, 2], "[1,2]")]
)
async def test_tool_result_becomes_a_string(content, expected):
    view = await Compactor(1000).fit([QUESTION, make_tool_calls("a"), make_tool_result("a", content)])
    assert view.messages[-1] == make_tool_result("a", expected)


async def test_message_that_another_host_may_accept_is_unchanged():
    history = [QUESTION, {"role": "ipython", "content": "42"}, make_user_message(TEXT)]
    assert (await Compactor(1000).fit(history)).messages == history


async def test_one_unrecognized_message_does_not_prevent_compaction():
    history = [*make_turns(30), {"speaker": "Ann", "says": "Hello."}, *make_turns(1, start=30)]
    view = await Compactor(1000).fit(history)
    assert all(message.keys() == {"role", "content"} for message in view.messages)
    assert '"says":"Hello."' in view.messages[view.indexes.index(60)]["content"]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (
            ParsedChatCompletionMessage(role="assistant", content="[1]", parsed=[1]),
            make_assistant_message("[1]"),
        ),
        (
            ParsedResponseFunctionToolCall(
                type="function_call", call_id="a", name="look", arguments="{}", parsed_arguments={}
            ),
            {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        ),
        (
            make_assistant_message(
                [ParsedTextBlock(**TEXT).model_dump(exclude_none=True) | {"parsed_output": 1}]
            ),
            make_assistant_message([TEXT]),
        ),
    ],
)
async def test_sdk_only_fields_are_omitted(reply, expected):
    assert (await Compactor(1000).fit([QUESTION, reply])).messages == [QUESTION, expected]


@pytest.mark.parametrize(
    ("key", "valid_part", "malformed_part", "wrapper"),
    [
        ("parts", {"part_kind": "text", "content": "x"}, {"part_kind": "tool-call"}, {"kind": "response"}),
        ("parts", {"text": "x"}, {"text": None}, {"role": "model"}),
        ("content", {"type": "output_text", "text": "x"}, None, {"type": "message", "role": "assistant"}),
    ],
)
async def test_part_of_an_interrupted_reply_is_left_out(key, valid_part, malformed_part, wrapper):
    view = await Compactor(1000).fit([{**wrapper, key: [valid_part, malformed_part]}])
    assert view.messages == [{**wrapper, key: [valid_part]}]


@pytest.mark.parametrize(
    "messages",
    [
        [make_assistant_message("<tool_call>now</tool_call>"), {"role": "tool", "content": "12:00"}],
        [
            {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "now"}}]},
            {"role": "tool", "tool_name": "now", "content": "12:00"},
        ],
    ],
)
async def test_result_without_an_id_is_kept(messages):
    assert (await Compactor(1000).fit([QUESTION, *messages])).messages == [QUESTION, *messages]


async def test_plain_message_is_rewritten_in_a_gemini_thread(thread):
    compactor, reply = Compactor(1000), {"role": "model", "parts": [{"text": "Hello."}]}
    for message in ({"role": "user", "parts": [{"text": "Hi."}]}, reply, QUESTION):
        await thread.append(message)
        view = await compactor.context(thread)
    assert view.messages[1:] == [reply, {"role": "user", "parts": [{"text": QUESTION["content"]}]}]


async def test_bedrock_cache_point_keeps_its_position():
    call = make_assistant_message([{"toolUse": {"toolUseId": "a", "name": "look", "input": {}}}])
    blocks = [{"toolResult": {"toolUseId": "a", "content": [{"text": "x"}]}}, {"text": "And?"}]
    history = [
        make_user_message([{"text": "Go."}]),
        call,
        make_user_message([*blocks, {"cachePoint": {"type": "default"}}]),
    ]
    assert (await Compactor(1000).fit(history)).messages == history
