"""A transcript far over the budget is read in pages, and most of it is discarded before compaction."""

import asyncio
import random
import tracemalloc
from dataclasses import replace

import pytest

from tests.support.chats import (
    make_assistant_message,
    make_labeled_text,
    make_tool_calls,
    make_tool_result,
    make_turns,
    make_user_message,
)
from tests.support.histories import MESSAGE_BUILDERS, generate_history
from tests.support.replay import STRATEGIES, InMemoryMetadata, count_view_tokens
from tests.support.validator import FORMATS
from threadstore import (
    Compactor,
    ContextTooLarge,
    Message,
    UnknownFormat,
    clear_tool_results,
    summarize_oldest,
)
from threadstore.compaction import sources, tails


@pytest.fixture
def small_page_size(monkeypatch):
    monkeypatch.setattr(sources, "MAX_PAGE_ROWS", 7)


async def collect_results(messages, strategy, budget):
    """Compact half of `messages` and then all, so that the second half is read after a checkpoint."""
    summarized, metadata, results = [], InMemoryMetadata(), []

    async def record_summary_request(request):
        summarized.extend(request.messages)
        return "the story so far"

    for count in (len(messages) // 2, len(messages)):
        try:
            view = await Compactor(budget, STRATEGIES[strategy](record_summary_request)).fit(
                messages[:count], metadata
            )
        except ContextTooLarge as error:
            return [*results, str(error)]
        record = view.compaction and replace(view.compaction, started_at=None, seconds=0)
        results += [view.messages, view.transcript_tokens, view.visibility(), record]
    return [*results, summarized]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("format", FORMATS)
async def test_discarding_during_the_read_does_not_change_the_result(
    format, strategy, monkeypatch, small_page_size
):
    rng = random.Random(f"{format} {strategy}")
    messages = [message for _ in range(4) for message in generate_history(format, rng)]
    budget = rng.choice([600, 1200])
    with_discarding = await collect_results(messages, strategy, budget)
    monkeypatch.setattr(tails.TailBuffer, "_discard_oldest", lambda buffer, limit: None)
    assert with_discarding == await collect_results(messages, strategy, budget)


async def test_each_page_is_read_and_summarized_once(thread, summarize, small_page_size):
    messages = make_turns(60)
    await thread.append(*messages[:9], Message(messages[9], pinned=True), *messages[10:])
    compactor = Compactor(1000, summarize_oldest(summarize))
    view = await compactor.context(thread)
    _, pinned, *kept = view.messages
    summarized = [message for request in summarize.requests for message in request.messages]
    assert [*summarized[:9], pinned, *summarized[9:], *kept] == messages
    assert (view.compaction.messages_before, view.compaction.tokens_before) == (
        120,
        count_view_tokens(messages),
    )
    assert (await Compactor(1000, summarize_oldest(summarize)).peek(thread)).messages == view.messages


async def test_peek_includes_messages_discarded_for_a_vetoed_compaction(thread):
    await thread.append(*make_turns(60))
    compactor = Compactor(1000, before_compact=lambda planned: False)
    with pytest.raises(ContextTooLarge):
        await compactor.context(thread)
    assert (await compactor.peek(thread)).messages == make_turns(60)


async def test_rewind_restores_a_discarded_request():
    compactor, metadata = Compactor(500), InMemoryMetadata()
    tool_loop = [
        make_user_message("the task"),
        *(make_assistant_message(make_labeled_text(f"a{n}")) for n in range(60)),
    ]
    await compactor.fit([*tool_loop, make_user_message("thanks")], metadata)
    assert make_user_message("the task") in (await compactor.fit(tool_loop, metadata)).messages


async def test_unknown_format_outside_the_kept_tail_raises():
    with pytest.raises(UnknownFormat, match="Message 2"):
        await Compactor(500).fit([*make_turns(1), *[{"speaker": "me"}] * 20, *make_turns(60)])


async def test_calls_with_clearable_results_are_not_discarded():
    rounds = [
        m
        for n in range(20)
        for m in (make_tool_calls(f"c{n}"), make_tool_result(f"c{n}", make_labeled_text(f"r{n}", 400)))
    ]
    view = await Compactor(2000, clear_tool_results(1)).fit([make_user_message("go"), *rounds])
    assert len(view.messages) == 41


async def test_peak_memory_of_the_first_view_is_independent_of_transcript_length(store, monkeypatch):
    monkeypatch.setattr(sources, "MAX_PAGE_ROWS", 100)
    peaks = []
    for count in (200, 1000):
        thread = store.thread(str(count))
        await thread.append(
            *[
                make_user_message(make_labeled_text("u1", 200)),
                make_assistant_message(make_labeled_text("a1", 200)),
            ]
            * count
        )
        tracemalloc.start()
        await Compactor(5000, summarize_oldest(lambda _: "a summary", max_input_tokens=20_000)).context(
            thread
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


async def test_reading_a_long_list_yields_to_the_event_loop():
    estimator_calls, observed_counts = [], set()
    compactor = Compactor(10**6, estimate_tokens=lambda message: estimator_calls.append(message) or 1)
    fit_task = asyncio.create_task(compactor.fit([make_user_message(str(number)) for number in range(2000)]))
    while not fit_task.done():
        observed_counts.add(len(estimator_calls))
        await asyncio.sleep(0)
    assert len(observed_counts) >= 8


@pytest.mark.parametrize("format", FORMATS)
async def test_clearing_parallel_results_has_linear_estimator_cost(format):
    builder, ids, estimator_calls = MESSAGE_BUILDERS[format], [str(number) for number in range(200)], []

    def estimate_tokens(message):
        estimator_calls.append(len(str(message)))
        return estimator_calls[-1] // 4

    parallel_calls = builder.make_tool_round(
        builder.make_reply("Looking.", None, ids, lambda: "{}"), [(id, "x" * 900) for id in ids], False
    )
    messages = [builder.make_user_message("go", []), *parallel_calls, builder.make_user_message("next", [])]
    view = await Compactor(30_000, clear_tool_results(), estimate_tokens=estimate_tokens).fit(messages)
    assert str(view.messages).count("cleared") == 197
    assert sum(estimator_calls) < 5 * len(str(messages))


async def test_trailing_reasoning_excluded_from_the_view_causes_no_discard(thread):
    summary = [{"type": "summary_text", "text": make_labeled_text("r1", 3000)}]
    await thread.append(
        *make_turns(4), make_user_message("go"), {"type": "reasoning", "id": "rs_1", "summary": summary}
    )
    assert (await Compactor(1000).context(thread)).messages == [*make_turns(4), make_user_message("go")]


async def test_stop_iteration_from_an_estimator_on_a_worker_thread_fails_the_request():
    token_counts = iter([1] * 1000)
    compactor = Compactor(900, estimate_tokens=lambda message: next(token_counts))
    with pytest.raises(RuntimeError, match="StopIteration"):
        await asyncio.wait_for(compactor.fit([make_user_message(str(number)) for number in range(1000)]), 10)
