from tests.support.replies import accumulate_chunks, accumulate_with_client
from threadstore.streams.usage import Usage

CITATION = {"title": "Manual", "sourceContent": [{"text": "x"}]}


def make_block_events(index, *deltas, start=None):
    location = {"contentBlockIndex": index}
    return [
        *([{"contentBlockStart": location | {"start": start}}] if start else []),
        *({"contentBlockDelta": location | {"delta": delta}} for delta in deltas),
        {"contentBlockStop": location},
    ]


async def test_reply_passes_the_request_validation_of_boto3():
    reasoning = [{"text": "Look"}, {"text": " it up."}, {"signature": "signed"}]
    inputs = [{"toolUse": {"input": text}} for text in ('{"order"', ": 7}")]
    usage = {"inputTokens": 5, "cacheReadInputTokens": 80, "cacheWriteInputTokens": 10, "outputTokens": 30}
    events = [
        {"messageStart": {"role": "assistant"}},
        *make_block_events(0, *({"reasoningContent": delta} for delta in reasoning)),
        *make_block_events(1, {"reasoningContent": {"redactedContent": "AP8="}}),
        *make_block_events(2, {"text": "Check"}, {"text": "ing."}),
        *make_block_events(3, {"text": "Cited."}, {"citation": CITATION}),
        *make_block_events(4, {"text": ""}),
        *make_block_events(5, *inputs, start={"toolUse": {"toolUseId": "a", "name": "lookup"}}),
        *make_block_events(6, start={"toolUse": {"toolUseId": "b", "name": "get_time"}}),
        {"messageStop": {"stopReason": "tool_use"}},
        {"metadata": {"usage": usage}},
    ]
    reply, request = await accumulate_with_client("bedrock", events)
    assert request["messages"][1]["content"] == [
        {"reasoningContent": {"reasoningText": {"text": "Look it up.", "signature": "signed"}}},
        {"reasoningContent": {"redactedContent": "AP8="}},
        {"text": "Checking."},
        {"citationsContent": {"content": [{"text": "Cited."}], "citations": [CITATION]}},
        {"toolUse": {"toolUseId": "a", "name": "lookup", "input": {"order": 7}}},
        {"toolUse": {"toolUseId": "b", "name": "get_time", "input": {}}},
    ]
    assert type(reply.messages[0]["content"][1]["reasoningContent"]["redactedContent"]) is bytes
    assert reply.ending == "tool_calls"
    assert reply.usage == Usage(input_tokens=95, cached_input_tokens=80, output_tokens=30, prompt_tokens=95)


def test_truncated_call_is_discarded():
    start = {"toolUse": {"toolUseId": "a", "name": "lookup"}}
    events = [
        *make_block_events(0, {"text": "Checking."}),
        *make_block_events(1, {"toolUse": {"input": '{"order": 7'}}, start=start),
        {"messageStop": {"stopReason": "max_tokens"}},
    ]
    reply = accumulate_chunks(events)
    assert reply.messages == [{"role": "assistant", "content": [{"text": "Checking."}]}]
    assert reply.ending == "truncated"
