from google.genai import types

from tests.support.model_server import ModelServer
from tests.support.provider_clients import open_client
from tests.support.replies import accumulate_chunks, accumulate_with_client
from threadstore.streams.accumulator import ReplyAccumulator
from threadstore.streams.usage import Usage

SIGNED_CALL = {"functionCall": {"name": "lookup", "args": {"order": None}}, "thoughtSignature": "c2lnbg=="}
USAGE = {"promptTokenCount": 50, "cachedContentTokenCount": 20, "toolUsePromptTokenCount": 900}
USAGE |= {"candidatesTokenCount": 7, "thoughtsTokenCount": 3}


def make_chunk(part, **fields):
    return {"candidates": [{"content": {"role": "model", "parts": [part]}, **fields}]}


CHUNKS = [
    make_chunk({"text": "Look", "thought": True}),
    make_chunk({"text": " it up.", "thought": True}),
    make_chunk({"text": "Check"}),
    make_chunk({"text": "Another candidate."}, index=1),
    make_chunk({"text": "ing."}),
    make_chunk({"text": "", "thoughtSignature": "dGV4dA=="}),
    make_chunk({"text": "More."}),
    make_chunk(SIGNED_CALL),
    make_chunk({"text": ""}, finishReason="STOP") | {"usageMetadata": USAGE},
]
PARTS = [
    {"text": "Look it up.", "thought": True},
    {"text": "Checking."},
    {"text": "", "thoughtSignature": "dGV4dA=="},
    {"text": "More."},
    SIGNED_CALL,
]


async def test_sdk_objects_and_rest_dicts_give_a_reply_that_the_sdk_sends_back():
    reply, request = await accumulate_with_client("gemini", CHUNKS)
    assert reply == accumulate_chunks(CHUNKS)
    assert reply.messages == request["contents"][1:] == [{"role": "model", "parts": PARTS}]
    assert (reply.ending, reply.finish_reason) == ("tool_calls", "STOP")
    assert reply.usage == Usage(input_tokens=950, cached_input_tokens=20, output_tokens=10, prompt_tokens=50)


async def test_automatic_function_calls_are_stored_with_their_results():
    def lookup(order: int) -> str:
        last_chunk = make_chunk({"text": "ped."}, finishReason="STOP") | {"usageMetadata": USAGE}
        model.chunks = [make_chunk({"text": "Ship"}), last_chunk]
        return "shipped"

    call = {"functionCall": {"name": "lookup", "args": {"order": 7}}}
    accumulator = ReplyAccumulator()
    with ModelServer() as model:
        model.chunks = [make_chunk(call, finishReason="STOP")]
        async with open_client("gemini", model.url) as client:
            for chunk in client.models.generate_content_stream(
                model="m", contents="Question", config={"tools": [lookup]}
            ):
                accumulator.add_chunk(chunk)
    reply = accumulator.build_reply()
    answer = {"role": "model", "parts": [{"text": "Shipped."}]}
    assert reply.messages == [*model.accepted[1]["contents"][1:], answer]
    assert reply.messages[1]["parts"][0]["functionResponse"]["response"] == {"result": "shipped"}
    assert (reply.ending, reply.usage.prompt_tokens) == ("complete", None)


def test_dumped_chunks_keep_the_sdk_spelling():
    reply = accumulate_chunks([types.GenerateContentResponse(**chunk).model_dump() for chunk in CHUNKS])
    assert reply.messages == [types.Content(role="model", parts=PARTS).model_dump(exclude_none=True)]


def test_streamed_arguments_are_assembled():
    fragments = [
        {"jsonPath": "$.stops[0].city", "stringValue": "Os", "willContinue": True},
        {"jsonPath": "$.stops[0].city", "stringValue": "lo"},
        {"jsonPath": "$.stops[1]", "numberValue": 0},
        {"jsonPath": "$['is direct']", "boolValue": False},
    ]
    calls = [{"name": "plan"}, *({"partialArgs": [fragment]} for fragment in fragments)]
    chunks = [make_chunk({"functionCall": call | {"willContinue": True}}) for call in calls]
    assert accumulate_chunks(chunks).messages == []
    [message] = accumulate_chunks([*chunks, make_chunk({"functionCall": {}})]).messages
    arguments = {"stops": [{"city": "Oslo"}, 0], "is direct": False}
    assert message["parts"] == [{"functionCall": {"name": "plan", "args": arguments}}]


def test_blocked_prompt_is_filtered():
    reply = accumulate_chunks([{"promptFeedback": {"blockReason": "OTHER"}}])
    assert (reply.messages, reply.ending) == ([], "filtered")
