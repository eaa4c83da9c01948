import pytest

from tests.support.replies import accumulate_chunks
from threadstore import InvalidArgument

SIGNATURE = {"anthropic": {"signature": "signed"}}
CHUNKS = [
    {"type": "start", "messageId": "m1", "messageMetadata": {"timing": {"start": 1}}},
    {"type": "start-step"},
    {"type": "reasoning-start", "id": "0"},
    {"type": "text-start", "id": "0"},
    {"type": "reasoning-delta", "id": "0", "delta": "Look it up."},
    {"type": "text-delta", "id": "0", "delta": "Check"},
    {"type": "text-delta", "id": "0", "delta": "ing."},
    {"type": "reasoning-end", "id": "0", "providerMetadata": SIGNATURE},
    {"type": "text-end", "id": "0"},
    {"type": "tool-input-start", "toolCallId": "a", "toolName": "lookup"},
    {"type": "tool-input-delta", "toolCallId": "a", "inputTextDelta": '{"order":7}'},
    {"type": "tool-input-available", "toolCallId": "a", "toolName": "lookup", "input": {"order": 7}},
    {"type": "tool-output-available", "toolCallId": "a", "output": "searching", "preliminary": True},
    {"type": "tool-output-available", "toolCallId": "a", "output": None},
    {"type": "data-progress", "id": "p", "data": 1},
    {"type": "data-notice", "data": "not stored", "transient": True},
    {"type": "finish-step"},
    {"type": "start-step"},
    {"type": "text-start", "id": "0"},
    {"type": "text-delta", "id": "0", "delta": "A discarded attempt."},
    {"type": "reset-step"},
    {"type": "data-progress", "id": "p", "data": 2},
    {"type": "source-url", "sourceId": "s", "url": "https://example.com/"},
    {"type": "tool-input-available", "toolCallId": "a", "toolName": "refund", "input": {}, "dynamic": True},
    {"type": "tool-approval-request", "toolCallId": "a", "approvalId": "q"},
    {"type": "tool-approval-response", "approvalId": "q", "approved": False, "reason": "No."},
    {"type": "tool-output-denied", "toolCallId": "a"},
    {"type": "finish-step"},
    {"type": "finish", "finishReason": "stop", "messageMetadata": {"timing": {"end": 2}}},
]


def test_steps_form_one_message():
    reply = accumulate_chunks(CHUNKS)
    parts = [
        {"type": "step-start"},
        {
            "type": "reasoning",
            "id": "0",
            "text": "Look it up.",
            "state": "done",
            "providerMetadata": SIGNATURE,
        },
        {"type": "text", "text": "Checking.", "state": "done"},
        {
            "type": "tool-lookup",
            "toolCallId": "a",
            "state": "output-available",
            "input": {"order": 7},
            "output": None,
        },
        {"type": "data-progress", "id": "p", "data": 2},
        {"type": "step-start"},
        {"type": "source-url", "sourceId": "s", "url": "https://example.com/"},
        {
            "type": "dynamic-tool",
            "toolName": "refund",
            "toolCallId": "a",
            "state": "output-denied",
            "input": {},
        }
        | {"approval": {"id": "q", "approved": False, "reason": "No."}},
    ]
    metadata = {"timing": {"start": 1, "end": 2}}
    assert reply.messages == [{"id": "m1", "role": "assistant", "metadata": metadata, "parts": parts}]
    assert reply.ending == "complete"


def test_aborted_stream_keeps_its_text():
    reply = accumulate_chunks([*CHUNKS[:6], {"type": "abort"}])
    assert reply.messages[0]["parts"][-1] == {"type": "text", "text": "Check", "state": "streaming"}
    assert reply.ending == "interrupted"


def test_result_of_an_unknown_call_is_rejected():
    with pytest.raises(InvalidArgument, match="toolCallId='b'"):
        accumulate_chunks([{"type": "tool-output-available", "toolCallId": "b", "output": 1}])
