"""`Compactor.call` and `Compactor.stream`: recovery from a provider's context overflow error."""

import asyncio

import anthropic
import openai
import pytest

from tests.support.chats import (
    ASSISTANT_BRIDGE,
    load_transcript,
    make_assistant_message,
    make_labeled_text,
    make_tool_calls,
    make_tool_result,
    make_turns,
    make_user_message,
)
from tests.support.model_server import ModelServer, count_tokens
from threadstore import (
    Compactor,
    ContextTooLarge,
    InMemory,
    clear_tool_results,
    evict_oldest,
    summarize_oldest,
)

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


class ScriptedModel:
    """Raises an error formatted from `error_template` if a request exceeds `window` tokens."""

    def __init__(self, window, error_template="prompt is too long: {token_count} tokens > {window} maximum"):
        self.window, self.error_template, self.requests = window, error_template, []

    async def __call__(self, messages):
        self.requests.append(messages)
        token_count = count_tokens({"messages": messages})
        if token_count > self.window:
            raise RuntimeError(self.error_template.format(token_count=token_count, window=self.window))
        return {"text": "ok"}


def raise_key_error(messages, budget):
    raise KeyError("a bug")


def make_model_that_fails_once(error_message):
    """Return a model function whose first call raises `error_message`, and the list of its requests."""
    requests = []

    def send_request(messages):
        requests.append(messages)
        if len(requests) == 1:
            raise RuntimeError(error_message)

    return send_request, requests


@pytest.mark.parametrize("budget", [None, 100_000])
@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic", "anthropic helper"])
@pytest.mark.parametrize("streamed", [False, True])
async def test_sdk_clients_recover_and_do_not_overflow_again(thread, protocol, streamed, budget):
    await thread.append(*make_turns(60), make_user_message("the question"))
    with ModelServer(window=2000) as model:
        async with (
            openai.AsyncOpenAI(base_url=f"{model.url}/v1", api_key="unused") as openai_client,
            anthropic.AsyncAnthropic(base_url=model.url, api_key="unused") as anthropic_client,
        ):

            def send_request(messages):
                if protocol == "chat":
                    return openai_client.chat.completions.create(
                        model="m", messages=messages, stream=streamed
                    )
                if protocol == "responses":
                    return openai_client.responses.create(model="m", input=messages, stream=streamed)
                if protocol == "anthropic helper" and streamed:
                    return anthropic_client.messages.stream(model="m", max_tokens=9, messages=messages)
                return anthropic_client.messages.create(
                    model="m", max_tokens=9, messages=messages, stream=streamed
                )

            for number in range(4):
                compactor = Compactor(budget)
                if streamed:
                    reply = [chunk async for chunk in compactor.stream(thread, send_request)]
                else:
                    reply = await compactor.call(thread, send_request)
                assert "is well" in str(reply)
                predicted_tokens = (await compactor.peek(thread)).tokens
                assert predicted_tokens == pytest.approx(count_tokens(model.accepted[-1]), rel=0.02)
                await thread.append(*make_turns(6, 100 + 6 * number))
    assert (len(model.refused), len(model.accepted)) == (1, 4)
    assert "the question" in str(model.accepted[0])


@pytest.mark.parametrize(
    "error_template", ["Input is too long for requested model.", "maximum context length is {window} tokens"]
)
async def test_limit_inferred_from_error_without_token_counts_is_stored_per_model(thread, error_template):
    await thread.append(*make_turns(20))
    model, compactor = ScriptedModel(2000, error_template), Compactor(None)
    for number in range(15):
        await compactor.call(thread, model, model="small")
        await thread.append(*make_turns(2, 100 + 2 * number))
    assert len(model.requests) == 16
    assert (await compactor.context(thread, model="large")).budget is None


async def test_recovery_extends_previous_summary_and_persists_below_threshold(thread, summarize):
    await thread.append(*make_turns(40))
    compactor = Compactor(3000, summarize_oldest(summarize))
    await compactor.context(thread)
    request_count, model = len(summarize.requests), ScriptedModel(1200)
    await compactor.call(thread, model)
    assert summarize.requests[request_count].previous == f"summary number {request_count}"
    assert len(summarize.seen) == len(set(summarize.seen))
    assert (await Compactor(3000, summarize_oldest(summarize)).context(thread)).messages == model.requests[1]


async def test_retry_includes_messages_appended_during_first_call(thread):
    await thread.append(*make_turns(30), make_tool_calls("a"), make_tool_result("a", "first step"))
    model = ScriptedModel(1500)

    async def send_request(messages):
        if not model.requests:
            await thread.append(make_tool_calls("b"), make_tool_result("b", "second step"))
        return await model(messages)

    await Compactor(None).call(thread, send_request)
    assert model.requests[1][-4:] == (await load_transcript(thread))[-4:]
    assert len(await thread.load()) == 64


async def test_second_overflow_raises_context_too_large(thread):
    await thread.append(*make_turns(30))
    model = ScriptedModel(10, "Input is too long for requested model.")
    with pytest.raises(ContextTooLarge, match="too large to compact") as raised:
        await Compactor(None).call(thread, model)
    assert (len(model.requests), type(raised.value.__cause__)) == (2, RuntimeError)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"before_compact": lambda planned: planned.trigger != "overflow"}, "vetoed"),
        ({"strategy": raise_key_error}, "a bug"),
    ],
)
async def test_vetoed_or_failed_recovery_reports_reason(options, reason):
    with pytest.raises(ContextTooLarge, match=reason) as raised:
        await Compactor(None, **options).call(InMemory(make_turns(30)), ScriptedModel(1000))
    assert "too long" in str(raised.value.__cause__)


@pytest.mark.parametrize(
    "error_message", ["Rate limit reached: 30000 tokens per min. Requested 31000.", "Bad gateway"]
)
async def test_non_overflow_errors_propagate_without_retry(error_message):
    model = ScriptedModel(10, error_message)
    with pytest.raises(RuntimeError, match=error_message):
        await Compactor(None).call(InMemory(make_turns(30)), model)
    assert len(model.requests) == 1


async def test_media_is_stripped_for_retry_and_after_before_send(thread):
    await thread.append(make_user_message([IMAGE, {"type": "text", "text": "what is this?"}]))
    requests, retries = [], []

    def append_image(view):
        retries.append(view.retry)
        return [*view.messages, make_user_message([IMAGE])]

    def send_request(messages):
        requests.append(messages)
        if "image_url" in str(messages):
            raise RuntimeError("Input is too long for requested model.")

    await Compactor(100_000, before_send=append_image).call(thread, send_request)
    assert (retries, len(requests[1]), str(requests[1]).count("Image left out")) == ([False, True], 2, 2)
    later_view = await Compactor(100_000).context(thread)
    assert (later_view.messages, later_view.budget) == (requests[1][:1], 100_000)


async def test_stream_is_closed_and_not_retried_after_first_chunk():
    closed = []

    async def send_request(messages):
        try:
            yield "first"
            raise RuntimeError("prompt is too long: 900 tokens > 800 maximum")
        finally:
            closed.append(True)

    stream = Compactor(None).stream(InMemory(make_turns(30)), send_request)
    assert await anext(stream) == "first"
    with pytest.raises(RuntimeError, match="too long"):
        await anext(stream)
    abandoned_stream = Compactor(None).stream(InMemory(make_turns(30)), send_request)
    await anext(abandoned_stream)
    await abandoned_stream.aclose()
    assert closed == [True, True]


async def test_concurrent_overflows_trigger_one_compaction(thread, summarize):
    await thread.append(*make_turns(20))
    compactor = Compactor(100_000, summarize_oldest(summarize))
    await asyncio.gather(*(compactor.call(thread, ScriptedModel(2000)) for _ in range(4)))
    assert len(await compactor.compactions(thread)) == 1


async def test_thinking_with_invalid_signature_is_converted_to_text_once(thread):
    thinking = {"type": "thinking", "thinking": "hm", "signature": "abc"}
    tool_use = {"type": "tool_use", "id": "t1", "name": "lookup", "input": {"order": 7731}}
    tool_result = {"type": "tool_result", "tool_use_id": "t1", "content": "shipped"}
    await thread.append(
        *make_turns(15),
        make_user_message("check it"),
        make_assistant_message([thinking, tool_use]),
        make_user_message([tool_result]),
    )
    requests = []

    def send_request(messages):
        requests.append(messages)
        if "signature" in str(messages):
            raise RuntimeError(
                "400: Invalid signature in thinking block. It is bound to a different conversation."
            )

    await Compactor(1000).call(thread, send_request)
    await Compactor(1000).call(thread, send_request)
    assert requests[0][-2] == make_assistant_message([thinking, tool_use])
    assert requests[1] == requests[2]
    assert requests[1][-5] == make_user_message("check it")
    assert requests[1][-4] == requests[1][-2] == ASSISTANT_BRIDGE
    assert "7731" in requests[1][-3]["content"]
    assert "shipped" in requests[1][-1]["content"]


@pytest.mark.parametrize("strategy", [evict_oldest(), evict_oldest(5000), clear_tool_results()])
@pytest.mark.parametrize(
    "error_message",
    ["prompt is too long: 130000 tokens > 128000 maximum", "maximum context length is 128000 tokens"],
)
async def test_overflow_inconsistent_with_view_size_retries_smaller_and_infers_no_limit(
    thread, strategy, error_message
):
    await thread.append(*make_turns(4), make_user_message(make_labeled_text("last1", 160)))
    send_request, requests = make_model_that_fails_once(error_message)
    compactor = Compactor(100_000, strategy)
    await compactor.call(thread, send_request)
    assert len(requests[1]) < len(requests[0])
    assert requests[1][-1] == requests[0][-1]
    assert (await compactor.context(thread)).budget == 100_000


async def test_single_message_is_retried_and_truncated_if_large():
    for text, expect_truncation in [("hello", False), (make_labeled_text("big1", 3000), True)]:
        send_request, requests = make_model_that_fails_once(
            "prompt is too long: 130000 tokens > 128000 maximum"
        )
        await Compactor(None).call(InMemory([make_user_message(text)]), send_request)
        assert (requests[1] != requests[0]) == expect_truncation


async def test_limit_inferred_without_model_name_applies_only_to_its_budget(thread):
    await thread.append(*make_turns(30))
    await Compactor(None).call(thread, ScriptedModel(2000))
    assert (await Compactor(200_000).context(thread)).messages == make_turns(30)


async def test_custom_estimator_units_are_preserved(thread, summarize):
    await thread.append(*make_turns(26, size=12))
    compactor = Compactor(
        50, summarize_oldest(summarize), estimate_tokens=lambda message: 1, strategy_key="count"
    )
    await compactor.report_usage(await compactor.context(thread), 30)
    assert (len(summarize.requests), "left out" in summarize.requests[0].prompt) == (1, False)
    model = ScriptedModel(500)
    await compactor.call(thread, model)
    view = await compactor.context(thread)
    assert view.tokens == len(model.requests[1]) < view.budget < len(model.requests[0])
