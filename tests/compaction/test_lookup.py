"""One summary for all budgets, the summary of messages that a failure evicted, and retained checkpoints."""

import asyncio
import random

import pytest

from tests.support.chats import (
    DictMetadata,
    find_labels,
    make_labeled_text,
    make_tool_calls,
    make_tool_result,
    make_turns,
    make_user_message,
)
from threadstore import (
    Compactor,
    InMemory,
    Store,
    clear_tool_results,
    compose,
    estimate_tokens,
    evict_oldest,
    summarize_oldest,
)


def assert_summarized_once(summarize, view, transcript):
    """Check that no message was summarized twice, and that each is in the view or in its summary."""
    assert len(summarize.seen) == len(set(summarize.seen))
    assert "left out" not in view.visibility()
    assert set(find_labels(transcript)) <= {*summarize.seen, *find_labels(view.messages)}
    assert view.tokens <= view.budget


def make_tool_round(number):
    result_text = make_labeled_text(f"r{number}", 400)
    return [make_tool_calls(f"c{number}"), make_tool_result(f"c{number}", result_text)]


async def raise_connection_error(request):
    raise ConnectionError("The summarizer is unavailable.")


@pytest.mark.parametrize("metadata_kind", ["thread", "thread.metadata", "store.metadata", "dict"])
async def test_alternating_budgets_summarize_each_message_once(store, thread, summarize, metadata_kind):
    rng, history = random.Random(3), []
    metadata = {"thread.metadata": thread.metadata, "store.metadata": store.metadata, "dict": DictMetadata()}
    compactors = [Compactor(budget, summarize_oldest(summarize)) for budget in (600, 1000, 2500)]
    previous_views = {}
    for number in range(0, 90, 3):
        history += make_turns(3, number)
        if metadata_kind == "thread":
            await thread.append(*history[-6:])
        source = thread if metadata_kind == "thread" else InMemory(history, metadata[metadata_kind], "key")
        compactor = rng.choice(compactors)
        view = await compactor.context(source)
        assert_summarized_once(summarize, view, history)
        previous_messages = previous_views.get(compactor, [])
        assert view.compaction or view.messages[: len(previous_messages)] == previous_messages
        previous_views[compactor] = view.messages
    assert [request.previous for request in summarize.requests[1:]] == [
        f"summary number {number}" for number in range(1, len(summarize.requests))
    ]


async def test_larger_budget_keeps_recent_messages_that_the_summary_includes(thread, summarize):
    history = make_turns(40)
    await thread.append(*history)
    small_view = await Compactor(500, summarize_oldest(summarize)).context(thread)
    request_count = len(summarize.requests)
    view = await Compactor(2500, summarize_oldest(summarize)).context(thread)
    assert (view.summary, len(summarize.requests)) == (small_view.summary, request_count)
    assert view.messages[-20:] == history[-20:]
    assert (await Compactor(2500, summarize_oldest(summarize)).peek(thread)).messages == view.messages

    # This message is verbatim in the larger view, but the summary quotes it too.
    history[-15] = make_user_message("edited")
    await thread.save(history)
    assert (await Compactor(2500, summarize_oldest(summarize)).context(thread)).summary != view.summary


async def test_budget_that_holds_the_transcript_uses_no_summary(thread, summarize):
    await thread.append(*make_turns(12))
    await Compactor(500, summarize_oldest(summarize)).context(thread)
    assert (await Compactor(5000, summarize_oldest(summarize)).context(thread)).messages == make_turns(12)


async def test_long_summary_of_larger_budget_fits_smaller_budget_and_summarizer_window(thread):
    requests = []

    async def summarize_at_length(request):
        requests.append(request)
        return make_labeled_text("summary1", request.max_tokens)

    strategy = summarize_oldest(summarize_at_length, max_input_tokens=3000)
    await thread.append(*make_turns(70))
    await Compactor(5000, strategy).context(thread)
    request_count = len(requests)
    view = await Compactor(600, strategy).context(thread)
    assert view.tokens <= 600
    assert "left out" not in view.visibility()
    assert len(requests[request_count].previous) > 3000
    for request in requests:
        assert estimate_tokens(make_user_message(request.prompt)) + request.max_tokens <= 3000


async def test_concurrent_budgets_in_separate_stores_share_one_summary(url, thread, summarize):
    async def summarize_slowly(request):
        await asyncio.sleep(0.01)
        return summarize(request)

    await thread.append(*make_turns(40))
    async with Store(url) as other_store:
        views = await asyncio.gather(
            *(
                Compactor(budget, summarize_oldest(summarize_slowly)).context(each)
                for budget in (2500, 700, 1500)
                for each in (thread, other_store.thread(thread.id))
            )
        )
    for view in views:
        assert_summarized_once(summarize, view, make_turns(40))


async def test_fork_continues_the_summary_at_another_budget(thread, summarize):
    compactor = Compactor(1000, summarize_oldest(summarize))
    for number in range(0, 80, 4):
        await thread.append(*make_turns(4, number))
        await compactor.context(thread)
    fork = await thread.fork("fork", at=(await thread.load())[39].id)
    summarized_count = len(summarize.seen)
    view = await Compactor(1500, summarize_oldest(summarize)).context(fork)
    assert view.summary
    assert "left out" not in view.visibility()
    assert len(summarize.seen) == summarized_count


async def test_summary_of_other_messages_or_another_strategy_is_not_shared(thread, summarize):
    await thread.save(make_turns(30))
    await Compactor(1000, summarize_oldest(summarize)).context(thread)
    summarize.requests.clear()
    await Compactor(900, summarize_oldest(summarize, instructions="Be brief.")).context(thread)
    await thread.save([make_user_message(make_labeled_text("edited1")), *make_turns(30)[1:]])
    await Compactor(900, summarize_oldest(summarize)).context(thread)
    assert [request.previous for request in summarize.requests].count(None) == 2


async def test_instructions_reach_the_summarizer_although_a_shared_summary_suffices(thread, summarize):
    await thread.append(*make_turns(12))
    await Compactor(400, summarize_oldest(summarize)).context(thread)
    await Compactor(5000, summarize_oldest(summarize)).compact(thread, "Keep the dates.")
    assert summarize.requests[-1].instructions == "Keep the dates."


async def test_messages_evicted_by_a_failure_are_summarized_at_the_next_compaction(thread, summarize):
    failing, healthy = (
        Compactor(2000, compose(clear_tool_results(0), summarize_oldest(function)))
        for function in (raise_connection_error, summarize)
    )
    await thread.append(*make_turns(25))
    omitted_count = (await failing.context(thread)).visibility().count("left out")
    assert omitted_count

    await thread.append(*make_tool_round(0), *make_tool_round(1), *make_tool_round(2))
    view = await failing.context(thread)
    assert view.compaction.error
    assert view.visibility().count("left out") == omitted_count

    await thread.append(*make_tool_round(3), *make_tool_round(4), *make_tool_round(5))
    assert_summarized_once(summarize, await healthy.context(thread), make_turns(25))

    request_count = len(summarize.requests)
    await thread.append(*make_tool_round(6), *make_tool_round(7), *make_tool_round(8))
    assert (await healthy.context(thread)).compaction
    assert len(summarize.requests) == request_count


async def test_messages_that_an_earlier_step_drops_are_not_summarized(thread, summarize):
    compactor = Compactor(1000, compose(evict_oldest(), summarize_oldest(summarize)))
    for number in range(0, 36, 12):
        await thread.append(*make_turns(12, number))
        assert (await compactor.context(thread)).compaction
    assert summarize.requests == []


async def test_early_edit_resumes_from_a_retained_summary(thread, summarize):
    compactor, history = Compactor(1000, summarize_oldest(summarize)), []
    while len(summarize.requests) < 9:
        history += make_turns(3, len(history))
        await thread.save(history)
        await compactor.context(thread)
    index = history.index(summarize.requests[2].messages[0])
    await thread.save([*history[:index], make_user_message("edited"), *history[index + 1 :]])
    await compactor.context(thread)
    assert summarize.requests[9].previous == "summary number 2"


async def test_large_checkpoints_without_a_new_summary_are_not_retained(thread):
    compactor, compaction_count = Compactor(6000, clear_tool_results(0)), 0
    await thread.append(*make_turns(20))
    for number in range(50):
        await thread.append(*make_tool_round(number))
        compaction_count += (await compactor.context(thread)).compaction is not None
    assert compaction_count > 3
    assert len(await thread.metadata.items("threadstore.retained")) == 1
