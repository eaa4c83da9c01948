import pytest

from threadstore.streams.usage import Usage, UsageMeter, extract_prompt_tokens

NO_REQUESTS = {"server_tool_use": {"web_search_requests": 0}}
ITERATIONS = [
    {"type": "message", "input_tokens": 100, "output_tokens": 1},
    {"type": "advisor_message", "input_tokens": 500, "output_tokens": 4},
    {"type": "message", "input_tokens": 800, "output_tokens": 2},
]
MESSAGE_START = {"type": "message_start", "message": {"usage": {"input_tokens": 100}}}
SERVER_CALL = {"toolUse": {"type": "server_tool_use"}}


def make_message_delta(**usage):
    return {"type": "message_delta", "usage": usage}


def measure_chunks(chunks):
    meter = UsageMeter()
    for chunk in chunks:
        meter.add_chunk(chunk)
    return meter.build_usage()


@pytest.mark.parametrize(
    "response",
    [
        100,
        {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 60}},
        {"input_tokens": 10, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30},
        {"content": [{"type": "tool_use"}], "usage": {"input_tokens": 100} | NO_REQUESTS},
        {"input_tokens": 900, "iterations": ITERATIONS} | NO_REQUESTS,
        {"output": [{"type": "function_call"}], "usage": {"input_tokens": 100}},
        {"usageMetadata": {"promptTokenCount": 100, "toolUsePromptTokenCount": 800}},
        {"inputTokens": 10, "cacheReadInputTokens": 60, "cacheWriteInputTokens": 30},
        {"inputTokens": 100, "inputTokenDetails": {"cacheReadTokens": 60}},
        {"usage": {"inputTokens": 900}, "steps": [{"usage": {"inputTokens": count}} for count in (100, 800)]},
        {"done": True, "prompt_eval_count": 100},
        Usage(input_tokens=900, cached_input_tokens=0, output_tokens=1, prompt_tokens=100),
    ],
)
def test_prompt_size_is_extracted(response):
    assert extract_prompt_tokens(response) == 100


@pytest.mark.parametrize(
    "response",
    [
        {"content": [{"type": "server_tool_use"}], "usage": {"input_tokens": 900}},
        {"content": [{"type": "mcp_tool_result"}], "usage": {"input_tokens": 900} | NO_REQUESTS},
        {"input_tokens": 900} | NO_REQUESTS,
        {"output": [{"type": "web_search_call"}], "usage": {"input_tokens": 900}},
        {"prompt_tokens": 900, "server_tool_use_details": {"tool_calls_executed": 1}},
        {"choices": [{"message": {"executed_tools": [{}]}}], "usage": {"prompt_tokens": 900}},
        {"output": {"message": {"content": [SERVER_CALL]}}, "usage": {"inputTokens": 900}},
        {"automatic_function_calling_history": [{}], "usage_metadata": {"prompt_token_count": 900}},
        {"input_tokens": 900, "requests": 2},
        None,
        "text",
    ],
)
def test_sum_over_passes_is_not_a_prompt_size(response):
    assert extract_prompt_tokens(response) == 0


@pytest.mark.parametrize(
    ("chunks", "expected_prompt_tokens"),
    [
        ([MESSAGE_START, make_message_delta(input_tokens=900, **NO_REQUESTS)], 100),
        (
            [
                MESSAGE_START,
                {"type": "content_block_start", "content_block": {"type": "mcp_tool_use"}},
                make_message_delta(input_tokens=900),
            ],
            100,
        ),
        (
            [
                MESSAGE_START | {"message": {"usage": {"input_tokens": 0}}},
                make_message_delta(input_tokens=900),
            ],
            900,
        ),
        (
            [
                {"choices": [{"delta": {"executed_tools": [{}]}}]},
                {"x_groq": {"usage": {"prompt_tokens": 900}}},
            ],
            None,
        ),
        (
            [
                {"type": "response.output_item.added", "item": {"type": "mcp_call"}},
                {"type": "response.completed", "response": {"usage": {"input_tokens": 900}}},
            ],
            None,
        ),
        (
            [{"contentBlockStart": {"start": SERVER_CALL}}, {"metadata": {"usage": {"inputTokens": 900}}}],
            None,
        ),
        (
            [{"type": "start-step"}, {"type": "finish", "messageMetadata": {"usage": {"inputTokens": 900}}}],
            900,
        ),
        ([*[{"type": "start-step"}] * 2, {"type": "finish", "totalUsage": {"inputTokens": 900}}], None),
    ],
)
def test_stream_separates_billed_input_from_prompt_size(chunks, expected_prompt_tokens):
    usage = measure_chunks(chunks)
    assert (usage.input_tokens, usage.prompt_tokens) == (900, expected_prompt_tokens)


def test_billed_counts_include_passes_outside_the_top_level_counts():
    chunks = [MESSAGE_START, make_message_delta(input_tokens=900, output_tokens=3, iterations=ITERATIONS)]
    expected = Usage(input_tokens=1400, cached_input_tokens=0, output_tokens=7, prompt_tokens=100)
    assert measure_chunks(chunks) == expected
