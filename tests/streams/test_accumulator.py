import random
from collections import OrderedDict

import pytest

from tests.support.replies import accumulate_chunks
from threadstore import InvalidArgument
from threadstore.streams.accumulator import ReplyAccumulator

CHAT_CHUNK = {"choices": [{"delta": {"content": "Partial"}}]}
ERROR = {"message": "Overloaded."}


@pytest.mark.parametrize(
    ("first_chunk", "error_chunk"),
    [
        (CHAT_CHUNK, {"error": ERROR}),
        (CHAT_CHUNK, {"type": "server_error"} | ERROR),
        (CHAT_CHUNK, {"choices": [{"delta": {}, "finish_reason": "stop", "error": ERROR}]}),
        ({"type": "response.output_text.delta", "delta": "Partial"}, {"type": "error"} | ERROR),
        (
            {"type": "response.output_text.delta", "delta": "Partial"},
            {"type": "response.failed", "response": {"error": ERROR}},
        ),
        (
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Partial"}},
            {"type": "error", "error": ERROR},
        ),
        ({"candidates": [{"content": {"parts": [{"text": "Partial"}]}}]}, {"error": ERROR}),
        ({"contentBlockDelta": {"delta": {"text": "Partial"}}}, {"throttlingException": ERROR}),
        ({"message": {"content": "Partial"}, "done": False}, {"error": "Overloaded."}),
        (
            {"type": "text-delta", "id": "0", "delta": "Partial"},
            {"type": "error", "errorText": "Overloaded."},
        ),
    ],
)
def test_error_chunk_fails_the_reply_and_keeps_its_text(first_chunk, error_chunk):
    assert accumulate_chunks([first_chunk]).ending == "interrupted"
    reply = accumulate_chunks([first_chunk, error_chunk])
    assert (reply.ending, reply.error["message"]) == ("failed", "Overloaded.")
    assert "'Partial'" in str(reply.messages)


def test_stream_without_output_has_no_messages():
    for chunks in ([], [{"type": "ping"}], [{"choices": [{"delta": {"role": "assistant", "content": ""}}]}]):
        reply = accumulate_chunks(chunks)
        assert (reply.messages, reply.usage, reply.ending) == ([], None, "interrupted")


def test_unsupported_chunks_are_rejected():
    accumulator = ReplyAccumulator()
    with pytest.raises(InvalidArgument, match="chunk must be a dict or an SDK object, not str"):
        accumulator.add_chunk("data: {}")
    accumulator.add_chunk({"token": "text"})
    with pytest.raises(InvalidArgument, match=r"keys \['token'\]"):
        accumulator.build_reply()
    accumulator.add_chunk(CHAT_CHUNK)
    assert accumulator.build_reply().messages == [{"role": "assistant", "content": "Partial"}]


def build_chat_chunk(delta, choice=(), **fields):
    return {"id": "c", "model": "m", "choices": [{"index": 0, "delta": delta, **dict(choice)}], **fields}


def build_responses_delta(text, **fields):
    location = {"item_id": "m", "output_index": 0, "content_index": 0}
    return {"type": "response.output_text.delta", "delta": text, **location, **fields}


def build_anthropic_delta(index, key, text):
    return {"type": "content_block_delta", "index": index, "delta": {"type": f"{key}_delta", key: text}}


CHUNK_POOLS = [
    [
        build_chat_chunk({"content": "a"}),
        build_chat_chunk({"role": "assistant", "content": "b", "refusal": None}),
        build_chat_chunk({"role": "assistant", "content": "", "reasoning": "c"}),
        build_chat_chunk({"content": "d", "reasoning": "e"}),
        build_chat_chunk({"content": [{"type": "text", "text": "f"}]}),
        build_chat_chunk({"content": "g"}, {"index": 1}),
        build_chat_chunk({"content": "h"}, {"finish_reason": "length"}),
        build_chat_chunk({"content": "i"}, {"error": ERROR}),
        build_chat_chunk({"content": "j"}, usage={"prompt_tokens": 5}),
        build_chat_chunk({"content": "k"}, x_groq={"usage": {"prompt_tokens": 7}}),
    ],
    [
        build_responses_delta("a"),
        build_responses_delta("b", content_index=1),
        build_responses_delta("c", output_index=1),
        build_responses_delta("d", output_index=None),
        build_responses_delta("e", error=ERROR),
    ],
    [
        build_anthropic_delta(0, "text", "a"),
        build_anthropic_delta(1, "thinking", "b"),
        build_anthropic_delta(1, "signature", "c"),
        build_anthropic_delta(0, "text", None),
        build_anthropic_delta(0, "text", "d") | {"usage": {"output_tokens": 2}},
    ],
]


@pytest.mark.parametrize("pool", CHUNK_POOLS, ids=["chat", "responses", "anthropic"])
def test_the_fast_path_for_text_equals_the_general_path(pool):
    generator = random.Random(0)
    for _ in range(200):
        chunks = generator.choices(pool, k=generator.randint(2, 8))
        # Only an exact dict takes the fast path.
        assert accumulate_chunks(chunks) == accumulate_chunks(list(map(OrderedDict, chunks)))
