"""Budget enforcement: truncation, oversized messages, and the messages that must stay in the view."""

import itertools

import pytest

from tests.support import validator
from tests.support.chats import make_assistant_message, make_labeled_text, make_turns, make_user_message
from tests.support.histories import MESSAGE_BUILDERS, make_calls, make_request, make_results, make_rounds
from tests.support.replay import STRATEGIES, InMemoryMetadata, count_common_prefix, count_view_tokens
from threadstore import Compactor, ContextTooLarge, Message, estimate_tokens, truncate_large_messages

parametrize_formats = pytest.mark.parametrize("format", validator.FORMATS)


@parametrize_formats
async def test_long_tool_loop_fits_budget_and_keeps_request(format):
    history = [make_request(format, "the task"), *make_rounds(format, 50)]
    view = await Compactor(800).fit(history)
    assert validator.find_view_violations(format, history, view.messages, compacted=True) == []
    assert view.messages[-4:] == history[-4:]
    assert count_view_tokens(view.messages) <= 800


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_tool_loop_near_budget_rarely_changes_view_prefix(strategy, summarize):
    compactor, metadata = Compactor(4000, STRATEGIES[strategy](summarize)), InMemoryMetadata()
    history = [make_user_message("go"), *make_rounds("openai_chat", 170)]
    views = [
        (await compactor.fit(history[:message_count], metadata)).messages
        for message_count in range(141, 342, 2)
    ]
    assert count_view_tokens(history[:141]) > 3500
    assert 1 <= sum(count_common_prefix(old, new) < len(old) for old, new in itertools.pairwise(views)) <= 10


@pytest.mark.parametrize("character", ["😀", "👩‍👩‍👧", "🇫🇷", "👍🏽", "e\u0301"])
async def test_truncation_does_not_split_grapheme_clusters(character):
    for budget in range(100, 130):
        [message] = (await Compactor(budget).fit([make_user_message(character * 2000)])).messages
        start, _, end = message["content"].split("\n")
        assert min(start, end)
        assert (start + end).replace(character, "") == ""


async def test_han_characters_are_not_undercounted():
    message = make_user_message("天地玄黄宇宙洪荒日月盈昃辰宿列张寒来暑往" * 500)
    assert estimate_tokens(message) > 6000
    view = await Compactor(5000).fit([message])
    assert len(view.messages[0]["content"]) < 7000


async def test_oversized_thinking_does_not_evict_tool_round():
    [call] = make_calls("anthropic", ["1"], "sig")
    call["content"][0]["thinking"] = make_labeled_text("thought1", 5000)
    view = await Compactor(500).fit([make_user_message("go"), call, *make_results("anthropic", ["1"])])
    assert validator.find_violations("anthropic", view.messages) == []
    assert "<r1>" in str(view.messages)


async def test_oversized_call_duplicated_in_langchain_message_does_not_evict_tool_round():
    [call] = make_calls("langchain", ["1"], "sig")
    call["data"]["content"][-1]["input"] = call["data"]["tool_calls"][0]["args"] = {
        "file": make_labeled_text("f1", 5000)
    }
    del call["data"]["content"][0]
    view = await Compactor(500).fit(
        [make_request("langchain", "go"), call, *make_results("langchain", ["1"])]
    )
    assert validator.find_violations("langchain", view.messages) == []
    assert "<r1>" in str(view.messages)


async def test_request_merged_with_results_is_kept_under_small_budget():
    call_ids = list("123456789")
    merged_message = MESSAGE_BUILDERS["anthropic"].merge_request(
        make_results("anthropic", call_ids)[0], make_labeled_text("ask1", 20)
    )
    view = await Compactor(60).fit(
        [make_user_message("go"), *make_calls("anthropic", call_ids), merged_message]
    )
    assert view.messages[-1] == make_user_message([{"type": "text", "text": make_labeled_text("ask1", 20)}])


async def test_oversized_request_merged_with_results_of_pinned_call_is_truncated():
    [call] = make_calls("anthropic", ["1"])
    merged_message = MESSAGE_BUILDERS["anthropic"].merge_request(
        make_results("anthropic", ["1"])[0], make_labeled_text("ask1", 5000)
    )
    view = await Compactor(500).fit([make_user_message("go"), Message(call, pinned=True), merged_message])
    assert validator.find_violations("anthropic", view.messages) == []
    assert call in view.messages
    assert "<ask1>" in str(view.messages[-1])


async def test_earlier_request_merged_with_results_of_pinned_call_is_reduced_before_latest():
    [call] = make_calls("anthropic", ["1"])
    merged_message = MESSAGE_BUILDERS["anthropic"].merge_request(
        make_results("anthropic", ["1"])[0], make_labeled_text("ask1", 600)
    )
    latest = make_user_message(make_labeled_text("ask2", 600))
    view = await Compactor(1000).fit(
        [make_user_message("go"), Message(call, pinned=True), merged_message, latest]
    )
    assert validator.find_violations("anthropic", view.messages) == []
    assert view.messages[-1] == latest


async def test_pinned_message_over_budget_raises_context_too_large():
    with pytest.raises(ContextTooLarge):
        await Compactor(100).fit([Message(make_user_message(make_labeled_text("pin1", 500)), pinned=True)])


async def test_request_truncated_for_pinned_message_is_restored_after_unpin():
    compactor, metadata = Compactor(600), InMemoryMetadata()
    first = make_user_message(make_labeled_text("pin1", 400))
    latest = make_user_message(make_labeled_text("ask1", 300))
    assert latest not in (await compactor.fit([Message(first, pinned=True), latest], metadata)).messages
    assert latest in (await compactor.fit([first, latest], metadata)).messages


async def test_rewind_to_truncated_request_restores_full_text():
    compactor, metadata = Compactor(1000, truncate_large_messages()), InMemoryMetadata()
    history = [
        make_user_message("hi"),
        make_assistant_message(make_labeled_text("a1", 2000)),
        make_user_message(make_labeled_text("ask1", 300)),
    ]
    assert history[2] not in (await compactor.fit([*history, *make_turns(1)], metadata)).messages
    assert history[2] in (await compactor.fit(history, metadata)).messages
