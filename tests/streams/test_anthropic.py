import anthropic
import pytest

from tests.support.model_server import ModelServer
from tests.support.replies import accumulate_chunks
from threadstore.streams.accumulator import ReplyAccumulator
from threadstore.streams.usage import Usage

CITATION = {"type": "char_location", "cited_text": "x", "document_index": 0}
THINKING = {"type": "thinking", "thinking": "Look it up.", "signature": "signed"}
TEXT = {"type": "text", "text": "Checking.", "citations": [CITATION]}
CALL = {"type": "tool_use", "id": "a", "name": "lookup", "input": {"order": 7}}


def make_block_events(index, block, *deltas):
    return [
        {"type": "content_block_start", "index": index, "content_block": block},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index},
    ]


USAGE = {"input_tokens": 5, "cache_read_input_tokens": 90, "output_tokens": 1}
MESSAGE = {"type": "message", "id": "msg_1", "role": "assistant", "model": "m", "content": [], "usage": USAGE}
EVENTS = [
    {"type": "message_start", "message": MESSAGE},
    *make_block_events(
        0,
        THINKING | {"thinking": "", "signature": ""},
        {"type": "thinking_delta", "thinking": "Look it up."},
        {"type": "signature_delta", "signature": "signed"},
    ),
    *make_block_events(
        1,
        {"type": "text", "text": ""},
        {"type": "citations_delta", "citation": CITATION},
        {"type": "text_delta", "text": "Check"},
        {"type": "text_delta", "text": "ing."},
    ),
    *make_block_events(
        2,
        CALL | {"input": {}},
        {"type": "input_json_delta", "partial_json": '{"order"'},
        {"type": "input_json_delta", "partial_json": ": 7}"},
    ),
    {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 30}},
    {"type": "message_stop"},
]


def test_reply_equals_the_sdk_accumulation():
    accumulator = ReplyAccumulator()
    with ModelServer() as model, anthropic.Anthropic(base_url=model.url, api_key="unused") as client:
        model.chunks = EVENTS
        with client.messages.stream(model="m", max_tokens=100, messages=[]) as stream:
            for event in stream:
                accumulator.add_chunk(event)
            message = stream.get_final_message()
    reply = accumulator.build_reply()
    assert reply == accumulate_chunks(EVENTS) == accumulate_chunks([message])
    assert reply.messages == [{"role": "assistant", "content": [THINKING, TEXT, CALL]}]
    assert reply.ending == "tool_calls"
    assert reply.usage == Usage(input_tokens=95, cached_input_tokens=90, output_tokens=30, prompt_tokens=95)


def test_events_without_indexes_continue_the_last_block():
    events = [{key: value for key, value in event.items() if key != "index"} for event in EVENTS]
    assert accumulate_chunks(events) == accumulate_chunks(EVENTS)


@pytest.mark.parametrize(
    ("event_count", "expected"), [(3, []), (6, [THINKING]), (11, [THINKING, TEXT]), (12, [THINKING, TEXT])]
)
def test_interrupted_reply_has_no_block_that_the_api_refuses(event_count, expected):
    reply = accumulate_chunks(EVENTS[:event_count])
    assert [block for message in reply.messages for block in message["content"]] == expected
    assert reply.ending == "interrupted"


def test_block_marked_incomplete_is_discarded():
    events = [*EVENTS[:-3], EVENTS[-3] | {"incomplete": True}, *EVENTS[-2:]]
    assert accumulate_chunks(events).messages[0]["content"] == [THINKING, TEXT]
