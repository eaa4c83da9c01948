import openai
import pytest

from tests.support.model_server import ModelServer
from tests.support.replies import accumulate_chunks
from threadstore.streams.accumulator import ReplyAccumulator

REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"}
TEXT = {"type": "output_text", "text": "Checking.", "annotations": []}
MESSAGE = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [TEXT]}
CALL = {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "lookup", "arguments": "{}"}
RESPONSE = {"id": "resp_1", "object": "response", "model": "m", "output": []}
TEXT_LOCATION = {"output_index": 1, "content_index": 0, "item_id": "msg_1"}
EVENTS = [
    {"type": "response.created", "response": RESPONSE},
    {"type": "response.output_item.added", "output_index": 0, "item": REASONING},
    {"type": "response.output_item.done", "output_index": 0, "item": REASONING},
    {"type": "response.output_item.added", "output_index": 1, "item": MESSAGE | {"content": []}},
    {"type": "response.content_part.added", "part": TEXT | {"text": ""}} | TEXT_LOCATION,
    {"type": "response.output_text.delta", "delta": "Check", "logprobs": []} | TEXT_LOCATION,
    {"type": "response.output_text.delta", "delta": "ing.", "logprobs": []} | TEXT_LOCATION,
    {"type": "response.output_item.done", "output_index": 1, "item": MESSAGE},
    {"type": "response.output_item.added", "output_index": 2, "item": CALL | {"arguments": ""}},
    {"type": "response.output_item.done", "output_index": 2, "item": CALL},
    {"type": "response.completed", "response": RESPONSE | {"output": [REASONING, MESSAGE, CALL]}},
]


def test_reply_equals_the_sdk_accumulation_without_parsed_fields():
    accumulator = ReplyAccumulator()
    with ModelServer() as model, openai.OpenAI(base_url=model.url, api_key="unused") as client:
        model.chunks = EVENTS
        with client.responses.stream(model="m", input="Question") as stream:
            for event in stream:
                accumulator.add_chunk(event)
            response = stream.get_final_response()
    reply = accumulator.build_reply()
    assert reply == accumulate_chunks(EVENTS) == accumulate_chunks([response])
    assert (reply.messages, reply.ending) == ([REASONING, MESSAGE, CALL], "tool_calls")


def test_items_survive_missing_indexes_and_an_empty_final_output():
    events = [{key: value for key, value in event.items() if key != "output_index"} for event in EVENTS[:-1]]
    reply = accumulate_chunks([*events, {"type": "response.completed", "response": RESPONSE}])
    assert reply.messages == [REASONING, MESSAGE, CALL]


@pytest.mark.parametrize(
    ("event_count", "expected"),
    [
        (4, []),
        (6, [REASONING, MESSAGE | {"status": "incomplete", "content": [TEXT | {"text": "Check"}]}]),
        (9, [REASONING, MESSAGE]),
    ],
)
def test_interrupted_reply_has_no_partial_call_or_trailing_reasoning(event_count, expected):
    reply = accumulate_chunks(EVENTS[:event_count])
    assert (reply.messages, reply.ending) == (expected, "interrupted")
