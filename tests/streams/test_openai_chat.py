import openai
import pytest

from tests.support.model_server import ModelServer
from tests.support.replies import accumulate_chunks
from threadstore.streams.accumulator import ReplyAccumulator


def make_chunks(*deltas, finish_reason="stop"):
    choices = [{"delta": delta} for delta in deltas] + [{"delta": {}, "finish_reason": finish_reason}]
    header = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return [header | {"choices": [{"index": 0} | choice]} for choice in choices]


def make_call_delta(name=None, arguments="", **fields):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}} | fields]}


def accumulate_deltas(*deltas):
    [message] = accumulate_chunks(make_chunks(*deltas)).messages
    return message


def test_reply_equals_the_sdk_accumulation():
    chunks = make_chunks(
        {"role": "assistant", "content": "ha"},
        {"content": "ha"},
        make_call_delta("first", '{"a"', index=0, id="a", type="function"),
        make_call_delta("second", "{}", index=1, id="b", type="function"),
        make_call_delta(None, ": 1}", index=0),
        finish_reason="tool_calls",
    )
    accumulator = ReplyAccumulator()
    with ModelServer() as model, openai.OpenAI(base_url=model.url, api_key="unused") as client:
        model.chunks = chunks
        with client.chat.completions.stream(model="m", messages=[]) as stream:
            for event in stream:
                accumulator.add_chunk(event)
            completion = stream.get_final_completion()
    reply = accumulator.build_reply()
    assert reply == accumulate_chunks(chunks) == accumulate_chunks([completion])
    assert (reply.ending, reply.model, reply.messages[0]["content"]) == ("tool_calls", "m", "haha")
    assert reply.messages[0]["tool_calls"] == [
        {"id": "a", "type": "function", "function": {"name": "first", "arguments": '{"a": 1}'}},
        {"id": "b", "type": "function", "function": {"name": "second", "arguments": "{}"}},
    ]


def test_repeated_fields_are_stored_once():
    repeated = {"role": "assistant", "channel": "analysis", "vendor_tag": "x"}
    tool = {"index": 0, "type": "search", "arguments": "{}"}
    message = accumulate_deltas(
        repeated | {"reasoning": "a", "executed_tools": [tool]},
        repeated | {"reasoning": "a", "executed_tools": [tool | {"output": "found"}]},
    )
    assert message == repeated | {
        "content": "",
        "reasoning": "aa",
        "executed_tools": [tool | {"output": "found"}],
    }


@pytest.mark.parametrize("fields", [{}, {"index": 0}])
def test_calls_without_ids_or_distinct_indexes_stay_separate(fields):
    calls = accumulate_deltas(
        make_call_delta("lookup", '{"a":', **fields),
        make_call_delta("lookup", '{"b":1}}', **fields),
        make_call_delta("lookup", "", **fields),
        make_call_delta("lookup", '{"a":2}', **fields),
        make_call_delta("other", "", **fields),
        make_call_delta(None, "{}", **fields),
    )["tool_calls"]
    assert [tuple(call["function"].values()) for call in calls] == [
        ("lookup", '{"a":{"b":1}}'),
        ("lookup", '{"a":2}'),
        ("other", "{}"),
    ]
    assert len({call["id"] for call in calls}) == 3
    assert {call["type"] for call in calls} == {"function"}


def test_content_mixes_strings_and_parts():
    def make_thinking(text):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}

    contents = ["", [make_thinking("Add")], [make_thinking(" them.")], "It is", " 4.", ""]
    message = accumulate_deltas(*({"content": content} for content in contents))
    assert message["content"] == [make_thinking("Add them."), {"type": "text", "text": "It is 4."}]


@pytest.mark.parametrize("fields", [{"type": "reasoning.text"}, {"type": "reasoning.text", "index": 0}])
def test_signature_ends_a_reasoning_block(fields):
    encrypted = {"type": "reasoning.encrypted", "data": "AA", "index": 0}
    fragments = [
        {"text": "a", "signature": ""},
        {"text": "b"},
        {"signature": "1"},
        {"text": "c"},
        {"signature": "2"},
    ]
    details = [*(fields | fragment for fragment in fragments), encrypted, encrypted]
    assert accumulate_deltas(*({"reasoning_details": [detail]} for detail in details))[
        "reasoning_details"
    ] == [
        fields | {"text": "ab", "signature": "1"},
        fields | {"text": "c", "signature": "2"},
        encrypted,
        encrypted,
    ]
