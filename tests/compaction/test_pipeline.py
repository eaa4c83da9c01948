"""The compaction pipeline: events, hooks and compaction records."""

import asyncio

import pytest

from tests.support.chats import (
    make_labeled_text,
    make_system_message,
    make_tool_calls,
    make_tool_result,
    make_turns,
    make_user_message,
)
from tests.support.replay import count_view_tokens
from threadstore import Compactor, Conflict, ContextTooLarge, clear_tool_results, compose, summarize_oldest


async def test_events_are_emitted_in_order_around_strategy(thread):
    events = []

    def record_summarizer_call(request):
        events.append("summarizing")
        return "a summary"

    await thread.append(*make_turns(12))
    view = await Compactor(1000, summarize_oldest(record_summarizer_call), on_event=events.append).context(
        thread
    )
    started, summarizer_call, state, ended = events
    assert [started.type, summarizer_call, state.type, ended.type] == [
        "compaction:started",
        "summarizing",
        "compaction:state",
        "compaction:ended",
    ]
    assert (state.messages, state.compaction, ended.error) == (view.messages, view.compaction, None)
    assert (state.compaction.budget, state.compaction.summary) == (1000, "a summary")


async def test_cancellation_emits_ended_event_and_stores_nothing(thread):
    events, summarizer_started = [], asyncio.Event()

    async def block_forever(request):
        summarizer_started.set()
        await asyncio.Event().wait()

    await thread.append(*make_turns(12))
    task = asyncio.create_task(
        Compactor(1000, summarize_oldest(block_forever)).context(thread, on_event=events.append)
    )
    await summarizer_started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert [event.type for event in events] == ["compaction:started", "compaction:ended"]
    assert isinstance(events[1].error, asyncio.CancelledError)
    assert await thread.metadata.namespaces() == []


async def test_strategy_error_is_reported_in_ended_event():
    events = []
    with pytest.raises(ZeroDivisionError):
        await Compactor(100, lambda messages, budget: 1 / 0, on_event=events.append).fit(make_turns(5))
    assert isinstance(events[-1].error, ZeroDivisionError)


async def test_before_compact_receives_trigger_and_can_veto(thread):
    triggers = []

    async def veto_compaction(planned):
        triggers.append(planned.trigger)
        return False

    await thread.append(*make_turns(12))
    assert (await Compactor(5000, before_compact=veto_compaction).compact(thread)).messages == make_turns(12)
    with pytest.raises(ContextTooLarge, match="vetoed") as raised:
        await Compactor(1000, before_compact=veto_compaction).context(thread)
    assert (raised.value.tokens, raised.value.budget) == (count_view_tokens(make_turns(12)), 1000)
    assert triggers == ["manual", "threshold"]
    assert await thread.metadata.namespaces() == []


async def test_before_send_mutation_does_not_affect_next_view(thread):
    await thread.append(make_user_message("hi"))
    compactor = Compactor(
        1000, before_send=lambda view: view.messages.insert(0, make_system_message(view.thread))
    )
    for _ in range(2):
        assert await compactor.call(thread, lambda messages: messages) == [
            make_system_message("support-42"),
            make_user_message("hi"),
        ]


async def test_on_compact_error_is_logged_and_not_raised(caplog):
    assert (await Compactor(1000, on_compact=lambda report: 1 / 0).fit(make_turns(12))).tokens <= 1000
    assert "ZeroDivisionError" in caplog.text


async def test_only_latest_compactions_are_recorded(thread):
    compactor = Compactor(200)
    for number in range(25):
        await thread.append(*make_turns(3, 3 * number))
        await compactor.context(thread)
    assert [record.revision for record in await compactor.compactions(thread)] == list(range(6, 26))


async def test_visibility_reports_state_of_each_message(thread, summarize):
    compactor = Compactor(1000, compose(clear_tool_results(0), summarize_oldest(summarize)))
    await thread.append(
        *make_turns(10),
        make_user_message("go"),
        make_tool_calls("a"),
        make_tool_result("a", make_labeled_text("r1", 300)),
    )
    view = await compactor.context(thread)
    assert view.visibility(0, 2) + view.visibility(21) == [
        "summarized",
        "summarized",
        "verbatim",
        "shortened",
    ]
    assert (await Compactor.last_view(thread)).messages == view.messages


async def test_reentrant_context_call_from_hook_raises_conflict(thread):
    await thread.append(*make_turns(12))
    compactor = Compactor(1000, before_compact=lambda _: compactor.context(thread))
    with pytest.raises(Conflict, match="peek"):
        await compactor.context(thread)
