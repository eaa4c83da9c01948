"""User functions as strategies: their arguments, and the repair of their output."""

import copy

import pytest

from tests.support.chats import (
    ASSISTANT_BRIDGE,
    make_system_message,
    make_tool_calls,
    make_tool_rounds,
    make_turns,
    make_user_message,
)
from tests.support.replay import InMemoryMetadata, count_view_tokens
from threadstore import Compactor, InvalidMessage, evict_oldest


@pytest.mark.parametrize("is_async", [False, True])
async def test_custom_strategy_receives_messages_and_budget(is_async):
    received_arguments = []

    def keep_last_two(messages, budget):
        received_arguments.append((messages, budget))
        return messages[-2:]

    async def keep_last_two_async(messages, budget):
        return keep_last_two(messages, budget)

    view = await Compactor(1000, keep_last_two_async if is_async else keep_last_two).fit(make_turns(30))
    assert received_arguments == [(make_turns(30), 1000)]
    assert view.messages == [
        make_user_message("[58 earlier messages were left out to save space.]"),
        ASSISTANT_BRIDGE,
        *make_turns(30)[-2:],
    ]


async def test_custom_strategy_that_fills_budget_loses_only_enough_for_marker():
    history = make_turns(30)
    view = await Compactor(count_view_tokens(history[-20:]), lambda messages, budget: messages[-20:]).fit(
        history
    )
    assert view.messages == [
        make_user_message("[41 earlier messages were left out to save space.]"),
        *history[-19:],
    ]


async def test_custom_strategy_cannot_drop_pending_call():
    view = await Compactor(1000, lambda messages, budget: []).fit(
        [*make_turns(30), make_user_message("go"), make_tool_calls("a")]
    )
    assert view.messages[1:] == [ASSISTANT_BRIDGE, make_user_message("go"), make_tool_calls("a")]


async def test_custom_strategy_wrapping_builtin_gets_one_marker():
    wrapped = Compactor(1000, lambda messages, budget: evict_oldest()(messages, budget))
    assert (await wrapped.fit(make_turns(30))).messages == (
        await Compactor(1000).fit(make_turns(30))
    ).messages


async def test_custom_strategy_can_mutate_or_copy_messages():
    def truncate_in_place(messages, budget):
        for message in messages:
            message["content"] = message["content"][:5]
        return messages

    history = make_turns(12)
    expected = [
        message if message is history[-2] else message | {"content": message["content"][:5]}
        for message in history
    ]
    for strategy in (
        truncate_in_place,
        lambda messages, budget: truncate_in_place(copy.deepcopy(messages), budget),
    ):
        assert (await Compactor(1000, strategy).fit(history)).messages == expected


@pytest.mark.parametrize(
    "strategy",
    [
        lambda messages, budget: None,
        lambda messages, budget: messages,
        lambda messages, budget: messages * 2,
        lambda messages, budget: [],
        lambda messages, budget: messages[-1:],
    ],
)
async def test_invalid_custom_strategy_output_is_repaired_to_fit_budget(strategy):
    view = await Compactor(1000, strategy).fit(
        [make_system_message("rules"), make_user_message("the task"), *make_tool_rounds(20)]
    )
    assert view.tokens <= 1000
    assert view.messages[0] == make_system_message("rules")
    assert make_user_message("the task") in view.messages
    assert sum("tool_calls" in message for message in view.messages) == sum(
        message["role"] == "tool" for message in view.messages
    )


async def test_custom_strategy_returning_non_list_raises_invalid_message():
    with pytest.raises(InvalidMessage, match="must return a list"):
        await Compactor(100, lambda messages, budget: "short").fit(make_turns(5))


async def test_custom_strategy_cannot_reorder_messages():
    view = await Compactor(1000, lambda messages, budget: messages[::-1][:4]).fit(make_turns(30))
    assert view.messages[1:] == [ASSISTANT_BRIDGE, *make_turns(30)[-4:]]


async def test_custom_strategy_view_starts_with_user_message_after_first_is_removed():
    compactor = Compactor(1000, lambda messages, budget: messages[-4:], strategy_key="v1")
    metadata = InMemoryMetadata()
    history = make_turns(30)
    assert (await compactor.fit(history, metadata)).messages[1:] == [ASSISTANT_BRIDGE, *history[-4:]]
    view = await compactor.fit(history[:-4] + history[-3:], metadata)
    assert view.messages[0]["role"] == "user"
