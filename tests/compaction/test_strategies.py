"""The built-in strategies, `compose`, and the `Compactor` options that set the budget."""

import copy

import pytest

from tests.support.chats import (
    ASSISTANT_BRIDGE,
    find_labels,
    make_assistant_message,
    make_labeled_text,
    make_system_message,
    make_tool_calls,
    make_tool_result,
    make_tool_rounds,
    make_turns,
    make_user_message,
)
from tests.support.replay import count_view_tokens
from threadstore import (
    Compactor,
    ContextTooLarge,
    InvalidArgument,
    Message,
    clear_tool_results,
    compose,
    estimate_tokens,
    evict_oldest,
    strip_media,
    summarize_oldest,
    truncate_large_messages,
)

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


async def test_transcript_within_budget_is_unchanged():
    history = [make_system_message("rules"), make_assistant_message("Hello!"), *make_turns(3)]
    assert (await Compactor(count_view_tokens(history)).fit(history)).messages == history


async def test_evict_oldest_keeps_half_of_budget_after_marker():
    history = [make_system_message("rules"), *make_turns(30)]
    input_messages = copy.deepcopy(history)
    system_message, marker, bridge, *kept = (await Compactor(1000).fit(input_messages)).messages
    assert bridge == ASSISTANT_BRIDGE
    assert (system_message, kept, input_messages) == (history[0], history[-len(kept) :], history)
    assert 440 < count_view_tokens(kept) <= 500
    assert marker == make_user_message(f"[{60 - len(kept)} earlier messages were left out to save space.]")


@pytest.mark.parametrize("marker", ["{count} gone", lambda round_count: f"{round_count} gone"])
async def test_evict_oldest_accepts_token_count_and_marker(marker):
    view = await Compactor(1000, evict_oldest(count_view_tokens(make_turns(30)[-3:]), marker=marker)).fit(
        make_turns(30)
    )
    assert view.messages == [make_user_message("57 gone"), *make_turns(30)[-3:]]


@pytest.mark.parametrize("role", ["user", "assistant", "system"])
async def test_summary_uses_summary_role(summarize, role):
    view = await Compactor(1000, summarize_oldest(summarize, summary_role=role)).fit(make_turns(12))
    assert view.messages[0] == {
        "role": role,
        "content": "[Summary of the earlier conversation]\nsummary number 1",
    }


async def test_clear_tool_results_keeps_calls_and_last_three_results():
    history = [make_user_message("go"), *make_tool_rounds(8)]
    view = await Compactor(1200, clear_tool_results(stub="gone")).fit(history)
    assert view.messages == [
        message | {"content": "gone"} if message in history[2:11:2] else message for message in history
    ]


@pytest.mark.parametrize("count", [None, -1, True, "3"])
def test_clear_tool_results_rejects_invalid_count(count):
    with pytest.raises(InvalidArgument, match=f"keep_recent_tool_results .* not {count!r}"):
        clear_tool_results(count)


async def test_clear_tool_results_keeps_unread_results():
    unread_round = [
        make_tool_calls(*"abcde"),
        *(make_tool_result(id, make_labeled_text(f"new{index}")) for index, id in enumerate("abcde")),
    ]
    view = await Compactor(1000, clear_tool_results()).fit(
        [make_user_message("go"), *make_tool_rounds(6), *unread_round]
    )
    assert view.messages[-6:] == unread_round


async def test_compose_stops_when_view_reaches_target(summarize):
    compactor = Compactor(1500, compose(clear_tool_results(1), summarize_oldest(summarize)))
    await compactor.fit([make_user_message("go"), *make_tool_rounds(6, 300)])
    assert not summarize.requests
    near_budget_history = [*make_turns(13), *make_tool_rounds(2, 200)]
    assert 1300 < count_view_tokens(await clear_tool_results(1)(near_budget_history, 1500)) <= 1500
    assert (await compactor.fit(near_budget_history)).tokens < 1050
    assert summarize.requests


async def test_long_tool_loop_is_compacted_and_keeps_request():
    view = await Compactor(1000).fit(
        [make_system_message("rules"), make_user_message("the task"), *make_tool_rounds(50)]
    )
    assert [view.messages[0], view.messages[3]] == [
        make_system_message("rules"),
        make_user_message("the task"),
    ]
    assert view.messages[-4:] == make_tool_rounds(50)[-4:]
    assert view.tokens <= 1000


async def test_pinned_and_later_system_messages_are_kept():
    history = [
        Message(make_user_message("remember"), pinned=True),
        *make_turns(2),
        make_system_message("new rules"),
        *make_turns(30),
    ]
    assert (await Compactor(1000).fit(history)).messages[1:4] == [
        ASSISTANT_BRIDGE,
        make_user_message("remember"),
        make_system_message("new rules"),
    ]


async def test_custom_estimator_is_called_once_per_message(thread):
    counted_messages = []
    compactor = Compactor(
        10, estimate_tokens=lambda message: counted_messages.append(message) or 1, strategy_key="count"
    )
    for number in range(15):
        await thread.save([make_system_message(f"minute {number}"), *make_turns(number + 1)])
        view = await compactor.context(thread)
        assert view.tokens == len(view.messages) <= 10
    assert find_labels(counted_messages) == find_labels(make_turns(15))


async def test_on_compact_reports_sizes_before_and_after(thread):
    reports = []
    compactor = Compactor(1000, on_compact=reports.append)
    await thread.append(*make_turns(30))
    view = await compactor.context(thread)
    await compactor.context(thread)
    [report] = reports
    assert (report.thread, report.strategy, report.trigger) == ("support-42", "evict_oldest", "threshold")
    assert (report.messages_before, report.tokens_before) == (60, count_view_tokens(make_turns(30)))
    assert (report.messages_after, report.tokens_after) == (len(view.messages), view.tokens)
    assert report.removed == [(0, 62 - len(view.messages))]
    assert await compactor.compactions(thread) == [report]


async def test_oversized_message_keeps_its_start_and_end():
    for oversized_messages in (
        [make_user_message(f"START {'é́👩‍👩‍👧 ' * 9000} END")],
        [
            make_user_message("go"),
            make_tool_calls("c"),
            make_tool_result("c", f"START {make_labeled_text('r1', 9000)} END"),
        ],
    ):
        view = await Compactor(1000).fit([make_system_message("rules"), *make_turns(3), *oversized_messages])
        text = view.messages[-1]["content"]
        assert (text[:5], text[-3:]) == ("START", "END")
        assert "characters left out" in text
        assert "\u200d\n" not in text
        assert 500 < view.tokens <= 800


async def test_request_just_within_budget_is_not_truncated(summarize):
    request = make_user_message(make_labeled_text("big1", 900))
    view = await Compactor(count_view_tokens([request]) + 25, summarize_oldest(summarize)).fit(
        [*make_turns(10), request]
    )
    assert view.messages[-1] == request


async def test_strip_media_composes_with_truncate_large_messages():
    history = [
        make_user_message([IMAGE]),
        make_assistant_message(make_labeled_text("long1", 3000)),
        make_user_message([IMAGE, {"type": "text", "text": "and this?"}]),
    ]
    view = await Compactor(3000, compose(strip_media(), truncate_large_messages(100))).fit(history)
    assert view.messages[0] == make_user_message(
        [{"type": "text", "text": "[Image left out to save space.]"}]
    )
    assert 80 < estimate_tokens(view.messages[1]) <= 100
    assert view.messages[2] == history[2]


async def test_required_messages_over_budget_raise_with_token_counts(summarize):
    required_messages = [
        make_system_message(make_labeled_text("rules1", 600)),
        Message(make_user_message(make_labeled_text("pin1", 600)), pinned=True),
    ]
    with pytest.raises(ContextTooLarge, match="budget of 1000") as raised:
        await Compactor(1000, summarize_oldest(summarize)).fit([*required_messages, *make_turns(3)])
    assert (raised.value.tokens, summarize.requests) == (
        count_view_tokens([required_messages[0], required_messages[1].data]),
        [],
    )


async def test_tools_system_and_reserve_count_against_budget():
    tools = [{"name": "search", "description": make_labeled_text("tool1", 400)}]
    assert (await Compactor(1000).fit(make_turns(8))).compaction is None
    for options in ({"tools": tools}, {"system": make_labeled_text("rules1", 400)}, {"reserve": 400}):
        for view in (
            await Compactor(1000, **options).fit(make_turns(8)),
            await Compactor(1000).fit(make_turns(8), **options),
        ):
            [option_value] = options.values()
            assert (
                view.tokens
                <= view.budget
                == 1000 - (400 if option_value == 400 else estimate_tokens(option_value))
            )
    assert (await Compactor.for_model(10_000, 2_000).fit([])).budget == 6800
    with pytest.raises(ContextTooLarge, match="no room"):
        await Compactor(300, tools=tools).fit(make_turns(1))


@pytest.mark.parametrize(
    ("create", "error_pattern"),
    [
        (lambda: Compactor(0), "max_tokens"),
        (lambda: Compactor("1000"), "max_tokens"),
        (lambda: Compactor(1000, evict_oldest), r"evict_oldest\(\)"),
        (lambda: Compactor(1000, "evict"), "function"),
        (lambda: Compactor(1000, on_compaction=print), "on_compaction"),
        (lambda: Compactor(1000, prepare_at=80), "prepare_at"),
        (lambda: Compactor.for_model(1000, 1000), "context_window"),
        (lambda: evict_oldest(-1), "keep_recent_tokens"),
        (lambda: summarize_oldest(print, summary_role="tool"), "summary_role"),
        (compose, "at least one"),
    ],
)
def test_invalid_option_is_named_in_error(create, error_pattern):
    with pytest.raises(InvalidArgument, match=error_pattern):
        create()
