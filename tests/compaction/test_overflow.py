import time

import anthropic
import httpx
import httpx2
import openai
import pytest
from botocore.exceptions import ClientError, EventStreamError
from langchain_core.exceptions import ContextOverflowError
from pydantic_ai.exceptions import ModelHTTPError

from threadstore.compaction import overflow
from threadstore.compaction.overflow import (
    Overflow,
    classify_overflow,
    is_thinking_mismatch,
    register_overflow,
)

URL = "http://127.0.0.1/v1"
OVERFLOW_MESSAGE = "prompt is too long: 9000 tokens > 8192 maximum"


def make_sdk_error(sdk, status, error):
    """Return the exception that the SDK's client raises for this response."""
    transport = httpx2.MockTransport(lambda request: httpx2.Response(status, json={"error": error}))
    options = {"api_key": "test", "base_url": URL, "max_retries": 0}
    with httpx2.Client(transport=transport) as http, pytest.raises(sdk.APIStatusError) as raised:  # noqa: PT012
        client = sdk.Client(http_client=http, **options)
        endpoint = client.messages if sdk is anthropic else client.chat.completions
        endpoint.create(model="small", messages=[], max_tokens=1)
    return raised.value


def make_httpx_error(status, **content):
    with pytest.raises(httpx.HTTPStatusError) as raised:
        httpx.Response(status, request=httpx.Request("POST", URL), **content).raise_for_status()
    return raised.value


def make_botocore_error(status, code, message, error_class=ClientError):
    response = {"Error": {"Code": code, "Message": message}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return error_class(response, "Converse")


def wrap_error(cause, message="The model call failed."):
    error = RuntimeError(message)
    error.__cause__ = cause
    return error


ERROR_FACTORIES = {
    "openai": lambda status, message: make_sdk_error(openai, status, {"message": message}),
    "anthropic": lambda status, message: make_sdk_error(anthropic, status, {"message": message}),
    "httpx json": lambda status, message: make_httpx_error(status, json={"error": {"message": message}}),
    "httpx text": lambda status, message: make_httpx_error(status, text=message),
    "botocore": lambda status, message: make_botocore_error(status, "ValidationException", message),
    "pydantic-ai": lambda status, message: ModelHTTPError(status, "small", {"message": message}),
    "plain": lambda status, message: ValueError(f"Error code: {status} - {message}"),
}

OVERFLOW_MESSAGES = {
    OVERFLOW_MESSAGE: (8192, 9000),
    "This model's maximum context length is 8192 tokens. Your messages resulted in 9000 tokens.": (
        8192,
        9000,
    ),
    "The maximum context length is 8192 tokens. However, you requested 9000 tokens "
    "(8000 in the messages, 1000 in the completion).": (8192, 9000, 1000),
    "The maximum context length is 8192 tokens. However, you requested 1000 output tokens and your prompt "
    "contains at least 8000 input tokens, for a total of at least 9000 tokens.": (8192, 9000, 1000),
    "input length and `max_tokens` exceed context limit: 8000 + 1000 > 8192": (8192, 9000, 1000),
    "`inputs` tokens + `max_new_tokens` must be <= 8192. "
    "Given: 8000 `inputs` tokens and 1000 `max_new_tokens`": (8192, 9000, 1000),
    "'max_tokens' is too large: 1000. This model's maximum context length is 8192 tokens and your request "
    "has 8000 input tokens (1000 > 8192 - 8000).": (8192, 9000, 1000),
    "Requested 1000 to generate tokens, following a prompt of length 8000, "
    "which exceeds the max limit of 8192 tokens.": (8192, 9000, 1000),
    "The input token count (9000) exceeds the maximum number of tokens allowed (8192).": (8192, 9000),
    "the input token count is 9000 but model only supports up to 8192": (8192, 9000),
    "The decoder prompt (length 9000) is longer than the maximum model length of 8192.": (8192, 9000),
    "Your request exceeded model token limit: 8192 (requested: 9000)": (8192, 9000),
    "Prompt has 9,000 tokens, but the configured context size is 8,192 tokens": (8192, 9000),
    "Prompt contains 9000 tokens, too large for model with 8192 maximum context length": (8192, 9000),
    "Too many input tokens. Max input tokens: 8192, request input token count: 9000": (8192, 9000),
    "The number of input and maximum output tokens (9000) exceeded the context window (8192)": (8192, 9000),
    "Range of input length should be [1, 8192]": (8192,),
    "Request body too large for gpt-4o model. Max size: 8192 tokens.": (8192,),
    "prompt too long; exceeded max context length by 808 tokens": (),
    "Input is too long for requested model.": (),
    "tokens to keep from the initial prompt is greater than the context length": (),
    "Total tokens of image and text exceed max message tokens.": (),
    "输入长度超过模型上限": (),
    "Request payload size exceeds the limit: 20971520 bytes.": (),
    "too many total text bytes: 17000000 > 16000000": (),
    "Prompt is too long: 50000 characters > 32000 characters maximum": (),
}

NON_OVERFLOW_MESSAGES = [
    "Request too large for small on tokens per min (TPM): Limit 6000, Requested 9000.",
    "Too many tokens, please wait before trying again.",
    "Over the rate limit of 30,000 input tokens per minute. Please reduce the prompt length.",
    "Quota exceeded for metric: input_token_count, limit: 250000",
    "Prompt tokens limit exceeded: 9000 > 8192. Add credits to raise it.",
    "Exceeded the input_tokens_limit of 1000 (input_tokens=1200)",
    "max_tokens: 9000 > 8192, which is the maximum allowed number of output tokens",
    "The maximum tokens you requested exceeds the model limit of 8192.",
    "`max_tokens` must be less than or equal to `8192`, which is less than the `context_window`",
    "Invalid 'messages[3].content': string too long. Expected a string with maximum length 1048576.",
    "Invalid 'messages': array too long. Expected an array with maximum length 2048.",
    "messages.0.content.1.image.source.base64: image exceeds 5 MB maximum: 6000000 bytes > 5242880 bytes",
    "context deadline exceeded",
    "The request took too long.",
    "The access token has expired.",
]


@pytest.mark.parametrize("client", ERROR_FACTORIES)
def test_overflow_token_counts_are_parsed_for_every_client(client):
    actual = {
        message: classify_overflow(ERROR_FACTORIES[client](400, message)) for message in OVERFLOW_MESSAGES
    }
    assert actual == {message: Overflow(*counts) for message, counts in OVERFLOW_MESSAGES.items()}


@pytest.mark.parametrize("client", ERROR_FACTORIES)
def test_other_limits_are_not_overflows(client):
    assert [
        message
        for message in NON_OVERFLOW_MESSAGES
        if classify_overflow(ERROR_FACTORIES[client](400, message))
    ] == []


@pytest.mark.parametrize("client", ERROR_FACTORIES)
def test_status_code_classifies_an_ambiguous_message(client):
    make_error = ERROR_FACTORIES[client]
    assert classify_overflow(make_error(413, "failed to parse request")) == Overflow()
    assert classify_overflow(make_error(413, NON_OVERFLOW_MESSAGES[0])) is None
    assert classify_overflow(make_error(429, "Too many tokens")) is None
    assert classify_overflow(make_error(500, "Something went wrong")) is None


def test_error_code_alone_identifies_an_overflow():
    error = make_sdk_error(openai, 400, {"message": "Refused.", "code": "context_length_exceeded"})
    assert classify_overflow(error) == Overflow()


def test_token_counts_are_parsed_from_body_fields():
    body = {"code": 400, "type": "exceed_context_size_error", "n_prompt_tokens": 600, "n_ctx": 512}
    assert classify_overflow(make_sdk_error(openai, 400, body)) == Overflow(512, 600)
    assert classify_overflow(Exception(str(body))) == Overflow(512, 600)


def test_overflow_in_a_stream_error_is_classified():
    errors = [
        openai.APIError(OVERFLOW_MESSAGE, httpx2.Request("POST", URL), body=None),
        make_botocore_error(200, "validationException", OVERFLOW_MESSAGE, EventStreamError),
    ]
    assert [classify_overflow(error) for error in errors] == [Overflow(8192, 9000)] * 2


def test_unread_response_is_classified_by_status_without_reading_its_body():
    error = make_httpx_error(400, content=iter([OVERFLOW_MESSAGE.encode()]))
    assert classify_overflow(error) is None
    error.response.read()
    assert classify_overflow(error) == Overflow(8192, 9000)
    assert classify_overflow(make_httpx_error(413, content=iter([b""]))) == Overflow()


@pytest.mark.parametrize("client", [openai, anthropic])
def test_echoed_request_text_is_ignored(client):
    error = make_sdk_error(client, 422, {"detail": [{"msg": "Field required", "input": OVERFLOW_MESSAGE}]})
    assert classify_overflow(error) is None


def test_framework_error_is_classified_by_class_with_counts_from_its_cause():
    error = ContextOverflowError("Refused.")
    assert classify_overflow(error) == Overflow()
    error.__cause__ = ERROR_FACTORIES["anthropic"](400, OVERFLOW_MESSAGE)
    assert classify_overflow(error) == Overflow(8192, 9000)


def test_causes_are_followed_through_cycles_and_task_groups():
    inner = ValueError(OVERFLOW_MESSAGE)
    outer = wrap_error(ExceptionGroup("tasks", [wrap_error(inner)]))
    inner.__cause__ = outer
    assert classify_overflow(outer) == Overflow(8192, 9000)


def test_wrapped_rate_limit_is_not_an_overflow():
    assert (
        classify_overflow(wrap_error(ERROR_FACTORIES["openai"](429, "Slow down"), "Too many tokens")) is None
    )


def test_implicit_exception_context_is_ignored():
    error = KeyError("model")
    error.__context__ = ValueError(OVERFLOW_MESSAGE)
    assert classify_overflow(error) is None


def test_unreadable_error_is_not_an_overflow():
    class UnreadableError(Exception):
        @property
        def body(self):
            raise RuntimeError

        def __str__(self):
            raise RuntimeError

    assert classify_overflow(UnreadableError()) is None
    assert not is_thinking_mismatch(UnreadableError())


@pytest.mark.parametrize("filler", ["9", "input tokens ", " ", "context length is (", "1,000", "["])
def test_large_body_is_classified_in_bounded_time(filler):
    message = f"{OVERFLOW_MESSAGE}. {filler * (5_000_000 // len(filler))}"
    errors = [
        ValueError(message),
        make_httpx_error(400, text=message),
        make_httpx_error(400, json={"error": message}),
    ]
    start = time.process_time()
    assert [classify_overflow(error) for error in errors] == [Overflow(8192, 9000)] * 3
    assert time.process_time() - start < 1


def test_shrink_helps_is_false_when_completion_fills_the_window():
    assert not Overflow(limit=8192, actual=9000, completion=8192).shrink_helps
    assert Overflow(limit=8192, actual=9000, completion=8000).shrink_helps
    assert Overflow().shrink_helps


def test_registered_classifier_receives_causes_and_a_failing_one_is_skipped(monkeypatch, caplog):
    monkeypatch.setattr(overflow, "_classifiers", [])
    register_overflow(lambda error: Overflow(limit=100) if isinstance(error, BufferError) else None)
    register_overflow(lambda error: error.no_such_field)
    assert classify_overflow(wrap_error(BufferError())) == Overflow(limit=100)
    assert classify_overflow(ValueError(OVERFLOW_MESSAGE)) == Overflow(8192, 9000)
    assert "failed with AttributeError" in caplog.text


def test_thinking_mismatch_is_distinguished_from_an_overflow():
    message = "messages.1.content.0: Invalid `signature`. The block is bound to a different conversation."
    error = wrap_error(ERROR_FACTORIES["anthropic"](400, message))
    assert is_thinking_mismatch(error)
    assert classify_overflow(error) is None
    assert not is_thinking_mismatch(
        ERROR_FACTORIES["anthropic"](400, "Invalid `signature` in `thinking` block")
    )
