import asyncio
import sys
import time
from dataclasses import asdict

import anthropic
import openai
import pytest

from tests.support.chats import (
    find_labels,
    make_labeled_text,
    make_tool_calls,
    make_tool_result,
    make_turns,
    make_user_message,
)
from tests.support.model_server import ModelServer
from threadstore import (
    Compactor,
    SummaryRequest,
    anthropic_summarizer,
    estimate_tokens,
    openai_summarizer,
    summarize_oldest,
)


async def test_prompt_includes_calls_results_previous_summary_and_instructions(thread, summarize):
    compactor = Compactor(5000, summarize_oldest(summarize, instructions="Keep prices."))
    history = [
        make_user_message("where </conversation> is it?"),
        make_tool_calls("a", arguments='{"order":7731}'),
        make_tool_result("a", "shipped"),
    ]
    await thread.append(*history, *make_turns(4))
    await compactor.compact(thread)
    await thread.append(*make_turns(4, 4))
    await compactor.compact(thread, "Keep dates.")
    first, second = summarize.requests
    assert 'Assistant called lookup: {"order":7731}\n\nResult of lookup: shipped' in first.prompt
    assert first.prompt.count("</conversation>") == 1
    assert first.messages[:3] == history
    for heading in ("Goal", "Constraints", "Decisions", "Progress", "Exact identifiers", "Next steps"):
        assert heading in second.prompt
    assert "summary number 1" in second.prompt
    assert second.prompt.endswith("Keep prices.\nKeep dates.")


async def test_long_history_is_summarized_in_chunks_within_max_input_tokens(summarize):
    history = [*make_turns(20), make_user_message(make_labeled_text("giant1", 20_000)), *make_turns(60, 20)]
    view = await Compactor(3000, summarize_oldest(summarize, max_input_tokens=2000)).fit(history)
    assert summarize.seen + find_labels(view.messages) == find_labels(history)
    assert all(
        estimate_tokens(make_user_message(r.prompt)) + r.max_tokens <= 2000 for r in summarize.requests
    )
    assert [r.previous for r in summarize.requests[1:3]] == ["summary number 1", "summary number 2"]


async def test_chunk_size_is_reduced_when_the_summarizer_overflows(summarize):
    def summarize_with_small_window(request):
        if estimate_tokens(make_user_message(request.prompt)) > 1500:
            raise RuntimeError("Input is too long for requested model.")
        return summarize(request)

    view = await Compactor(6000, summarize_oldest(summarize_with_small_window)).fit(make_turns(70))
    assert summarize.seen + find_labels(view.messages) == find_labels(make_turns(70))


async def raise_error(request):
    raise RuntimeError("the model is down")


async def wait_forever(request):
    await asyncio.Event().wait()


async def return_blank_text(request):
    return " \n"


async def return_truncated_response(request):
    return {"choices": [{"finish_reason": "length", "message": {"content": "The user wan"}}]}


@pytest.mark.parametrize(
    ("failing_summarizer", "reason"),
    [
        (raise_error, "is down"),
        (wait_forever, "did not answer"),
        (return_blank_text, "no text"),
        (return_truncated_response, "cut off"),
    ],
)
async def test_summarizer_failure_evicts_messages_and_a_later_compaction_summarizes_them(
    thread, summarize, failing_summarizer, reason
):
    attempts = []

    async def summarize_after_one_failure(request):
        attempts.append(request)
        return await failing_summarizer(request) if len(attempts) == 1 else summarize(request)

    history = make_turns(12)
    await thread.append(*history)
    view = await Compactor(1000, summarize_oldest(summarize_after_one_failure, timeout=0.05)).context(thread)
    assert reason in view.compaction.error
    assert ("left out" in view.messages[0]["content"], view.summary) == (True, None)
    for number in range(12, 20):
        assert len(attempts) == 1 or number > 15
        history += make_turns(1, number)
        await thread.save(history)
        view = await Compactor(1000, summarize_oldest(summarize_after_one_failure)).context(thread)
    assert summarize.seen + find_labels(view.messages) == find_labels(history)
    assert "left out" not in str(view.messages)


async def test_failed_manual_compaction_leaves_the_view_unchanged(thread):
    await thread.append(*make_turns(5))
    view = await Compactor(1000, summarize_oldest(raise_error)).compact(thread)
    assert (view.messages, view.compaction.error) == (make_turns(5), "RuntimeError: the model is down")


async def test_oversized_summary_is_truncated_and_does_not_trigger_another_compaction(thread):
    await thread.append(*make_turns(12))
    compactor = Compactor(1000, summarize_oldest(lambda request: request.prompt * 20))
    assert (await compactor.context(thread)).tokens < 750
    assert (await compactor.context(thread)).from_checkpoint


WORKER_SCRIPT = """
import asyncio, sys
from threadstore import Compactor, Store, summarize_oldest

async def summarize(request):
    print("summarizer called", flush=True)
    await asyncio.sleep(0.5)
    return "a summary"

async def main():
    async with Store(sys.argv[1]) as store:
        print("ready", flush=True)
        input()
        compactor = Compactor(1000, summarize_oldest(summarize))
        for view in await asyncio.gather(*(compactor.context(store.thread("support-42")) for _ in range(4))):
            print(view.summary)

asyncio.run(main())
"""


async def test_concurrent_requests_across_processes_call_the_summarizer_once(url, thread):
    await thread.append(*make_turns(12))
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    workers = [
        await asyncio.create_subprocess_exec(sys.executable, "-c", WORKER_SCRIPT, url, **pipes)
        for _ in range(3)
    ]
    for worker in workers:
        await worker.stdout.readline()
    output = b"".join(
        stdout for stdout, _ in await asyncio.gather(*(worker.communicate(b"\n") for worker in workers))
    )
    assert (output.count(b"summarizer called"), output.count(b"a summary")) == (1, 12)


async def test_lease_of_a_crashed_process_expires(thread, summarize):
    await thread.append(*make_turns(12))
    compactor = Compactor(1000, summarize_oldest(summarize))
    key = (await compactor.context(thread)).compaction.key.removeprefix("1000:")
    await thread.append(*make_turns(6, 12))
    await thread.metadata.set("threadstore.leases", key, {"holder": "dead", "until": time.time() + 0.1})
    assert (await compactor.context(thread)).compaction
    assert await thread.metadata.items("threadstore.leases") == {}


async def test_prepare_at_summarizes_without_blocking_requests(thread, summarize):
    response_allowed = asyncio.Event()

    async def summarize_slowly(request):
        await response_allowed.wait()
        return summarize(request)

    compactor = Compactor(1000, summarize_oldest(summarize_slowly), prepare_at=0.8)
    await thread.append(*make_turns(9))
    assert [(await compactor.context(thread)).messages for _ in range(3)] == [make_turns(9)] * 3
    response_allowed.set()
    await compactor.wait()
    await thread.append(*make_turns(2, 9))
    view = await compactor.context(thread)
    assert (view.from_checkpoint, len(summarize.requests)) == (True, 1)
    assert summarize.seen + find_labels(view.messages) == find_labels(make_turns(11))


@pytest.mark.parametrize(
    ("client", "create_summarizer", "path"),
    [
        (openai.AsyncOpenAI, openai_summarizer, "/v1"),
        (openai.OpenAI, openai_summarizer, "/v1"),
        (anthropic.AsyncAnthropic, anthropic_summarizer, ""),
        (anthropic.Anthropic, anthropic_summarizer, ""),
    ],
)
async def test_built_in_summarizers_work_with_the_sdk_clients(client, create_summarizer, path):
    with ModelServer() as model:
        client = client(base_url=model.url + path, api_key="unused")
        compactor = Compactor(1000, summarize_oldest(create_summarizer(client, "small")))
        assert (await compactor.fit(make_turns(12))).summary == "All is well."
        assert "<u0>" in model.accepted[0]["messages"][0]["content"]
        model.cut_off = True
        assert "cut off" in (await compactor.fit(make_turns(12))).compaction.error
        if close_coroutine := client.close():
            await close_coroutine


async def test_completed_chunk_summaries_are_reused_after_cancellation(thread, summarize):
    blocked = asyncio.Event()

    async def summarize_slowly(request):
        if len(summarize.requests) == 2 and not blocked.is_set():
            blocked.set()
            await asyncio.Event().wait()
        return summarize(request)

    await thread.append(*make_turns(100))
    compactor = Compactor(1000, summarize_oldest(summarize_slowly))
    task = asyncio.create_task(compactor.context(thread))
    await blocked.wait()
    task.cancel()
    await asyncio.wait([task])
    view = await compactor.context(thread)
    assert summarize.seen + find_labels(view.messages) == find_labels(make_turns(100))


async def test_concurrent_manual_compactions_call_the_summarizer_once(thread, summarize):
    await thread.append(*make_turns(10))
    compactor = Compactor(5000, summarize_oldest(summarize, 4000))
    await asyncio.gather(*(compactor.compact(thread) for _ in range(4)))
    assert len(summarize.requests) == 1


async def test_regenerating_a_long_tool_loop_summarizes_no_message_twice(thread, summarize):
    compactor = Compactor(1000, summarize_oldest(summarize))
    *_, request = (await thread.append(*make_turns(30), make_user_message("the task"))).ids
    await compactor.context(thread)
    initial_labels = list(summarize.seen)
    for number in range(20):
        await thread.append(make_tool_calls("c"), make_tool_result("c", make_labeled_text(f"r{number}", 200)))
        await compactor.context(thread)
    await thread.rewind(to=request)
    await compactor.context(thread)
    assert [label for label in summarize.seen if label in initial_labels] == initial_labels


async def test_summary_request_is_a_constructible_dataclass(summarize):
    await Compactor(1000, summarize_oldest(summarize)).fit(make_turns(12))
    [actual] = summarize.requests
    messages = make_turns(12)[: len(actual.messages)]
    expected = SummaryRequest(
        prompt=actual.prompt, previous=None, messages=messages, max_tokens=actual.max_tokens
    )
    assert expected == actual
    assert asdict(actual)["messages"] == messages
