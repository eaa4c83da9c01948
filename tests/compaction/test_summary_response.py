import pytest
from google.genai.types import GenerateContentResponse
from langchain_core.messages import AIMessage

from threadstore.compaction.summary_response import BadSummary, extract_summary_text

GEMINI_CONTENT = {"parts": [{"text": "Reasoning.", "thought": True}, {"text": "Sum"}, {"text": "mary."}]}
BEDROCK_CONTENT = [{"reasoningContent": {"reasoningText": {"text": "Reasoning."}}}, {"text": "Summary."}]


def make_completion(content="Summary.", finish_reason="stop"):
    return {
        "choices": [{"finish_reason": finish_reason, "message": {"content": content, "reasoning": "No."}}]
    }


def make_output_item(text, **fields):
    return {"type": "message", "content": [{"type": "output_text", "text": text}], **fields}


@pytest.mark.parametrize(
    "response",
    [
        make_completion(finish_reason="eos"),
        make_completion(finish_reason=None),
        make_completion("<think>\nReasoning.\n</think>\n\nSummary."),
        make_completion([{"type": "thinking", "text": "Reasoning."}, {"type": "text", "text": "Summary."}]),
        "Reasoning.\n</think>\nSummary.",
        "<|channel>thought\nReasoning.<channel|>Summary.",
        "analysisReasoning.assistantfinalSummary.",
        " [THINK]Reasoning.[/THINK]<thought>More.</thought>Summary.",
        "<|channel|>analysis<|message|>Reasoning.<|end|><|start|>assistant<|channel|>final<|message|>Summary.",
        {
            "status": "completed",
            "output": [
                {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Reasoning."}]},
                make_output_item("Let me see.", phase="commentary"),
                make_output_item("Summary."),
            ],
        },
        {"candidates": [{"content": GEMINI_CONTENT, "finishReason": "STOP"}]},
        GenerateContentResponse(candidates=[{"content": GEMINI_CONTENT, "finish_reason": "STOP"}]),
        {"output": {"message": {"content": BEDROCK_CONTENT}}, "stopReason": "end_turn"},
        {"message": {"content": "Summary.", "thinking": "Reasoning."}, "done": True, "done_reason": "stop"},
        AIMessage([{"type": "reasoning", "text": "Reasoning."}, "Summary."]),
    ],
)
def test_only_the_summary_is_extracted(response):
    assert extract_summary_text(response) == "Summary."


@pytest.mark.parametrize(
    "text",
    [
        "Goal: strip tags\nIdentifiers:\n</think>\nNext: release.",
        "It fails on done</think> and on nothing else.",
        "Analysis of the order is complete.",
        "Goal: strip <think>x</think> tags.",
        "Goal: find the `</think>` tag.",
    ],
)
def test_summary_may_mention_reasoning_tags(text):
    assert extract_summary_text(text) == text


@pytest.mark.parametrize(
    "response",
    [
        make_completion(finish_reason="length"),
        make_completion(finish_reason="content_filter"),
        make_completion(finish_reason="tool_calls"),
        make_completion() | {"error": {"message": "Disconnected."}},
        make_completion("<think>Reasoning without an end."),
        "<think>Reasoning.</think> ",
        {"status": "incomplete", "output": [make_output_item("Sum")]},
        {"stop_reason": "refusal", "content": [{"type": "text", "text": "No."}]},
        {"candidates": [{"content": GEMINI_CONTENT, "finishReason": "RECITATION"}]},
        {"promptFeedback": {"blockReason": "SAFETY"}},
        {"output": {"message": {"content": BEDROCK_CONTENT}}, "stopReason": "guardrail_intervened"},
        {"message": {"content": "Sum"}, "done": False},
        AIMessage("Sum", response_metadata={"finish_reason": "length"}),
    ],
)
def test_incomplete_summary_is_rejected(response):
    with pytest.raises(BadSummary):
        extract_summary_text(response)
