"""Tool call and result pairing, reasoning items and invalid content in compacted views."""

import json

import pytest

from tests.support import validator
from tests.support.chats import (
    ASSISTANT_BRIDGE,
    make_labeled_text,
    make_tool_calls,
    make_tool_result,
    make_user_message,
)
from tests.support.histories import make_calls, make_request, make_results, make_rounds
from tests.support.replay import STRATEGIES, InMemoryMetadata, count_view_tokens
from threadstore import Compactor, Message, clear_tool_results, evict_oldest, summarize_oldest
from threadstore.compaction import repair

parametrize_formats = pytest.mark.parametrize("format", validator.FORMATS)


@parametrize_formats
async def test_eviction_at_any_position_in_parallel_calls_leaves_no_orphan(format):
    history, view_lengths = [make_request(format, "go"), *make_rounds(format, 5, calls_per_round=3)], set()
    for keep_tokens in range(0, count_view_tokens(history), 10):
        view = await Compactor(count_view_tokens(history) - 1, evict_oldest(keep_tokens)).fit(history)
        assert validator.find_view_violations(format, history, view.messages, compacted=True) == []
        view_lengths.add(len(view.messages))
    assert len(view_lengths) >= 4


@parametrize_formats
@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_call_pending_during_compaction_pairs_with_late_result(format, strategy, summarize):
    compactor, metadata = Compactor(600, STRATEGIES[strategy](summarize)), InMemoryMetadata()
    pending_calls, late_results = make_calls(format, ["99"]), make_results(format, ["99"])
    history = [make_request(format, "go"), *make_rounds(format, 15), *pending_calls]
    view = await compactor.fit(history, metadata)
    assert view.compaction
    assert view.messages[-len(pending_calls) :] == pending_calls
    assert (await compactor.fit(history + late_results, metadata)).messages[
        -len(pending_calls + late_results) :
    ] == pending_calls + late_results


# These formats have no result message that identifies one earlier call.
@pytest.mark.parametrize("format", sorted({*validator.FORMATS} - {"gemini_sdk", "ollama", "vercel_ui"}))
async def test_result_after_user_message_replaces_its_placeholder(format):
    compactor, metadata = Compactor(700), InMemoryMetadata()
    pinned = [Message(data, pinned=True) for data in make_calls(format, ["99"])]
    history = [make_request(format, "go"), *pinned, make_request(format, "wait"), *make_rounds(format, 15)]
    assert "No result" in str((await compactor.fit(history, metadata)).messages)
    view = await compactor.fit(history + make_results(format, ["99"]), metadata)
    assert view.from_checkpoint
    assert validator.find_violations(format, view.messages) == []
    assert "<r99>" in str(view.messages)
    assert "No result" not in str(view.messages)


async def test_reasoning_and_its_call_are_evicted_together():
    history = [make_user_message("go"), *make_rounds("openai_responses", 8, thinking=True)]
    for keep_tokens in range(0, count_view_tokens(history), 5):
        view = await Compactor(count_view_tokens(history) - 1, evict_oldest(keep_tokens)).fit(history)
        _, bridge, request, *kept = view.messages
        assert (bridge, request) == (ASSISTANT_BRIDGE, history[0])
        assert kept == history[-len(kept) :]
        assert kept[0]["type"] == "reasoning"


async def test_reasoning_without_following_item_is_dropped():
    reasoning, call, output = make_rounds("openai_responses", 1, thinking=True)
    view = await Compactor(1000).fit(
        [make_user_message("go"), reasoning, make_user_message("again"), call, reasoning, output]
    )
    assert view.messages == [
        make_user_message("go"),
        ASSISTANT_BRIDGE,
        make_user_message("again"),
        call,
        output,
    ]


async def test_reasoning_enters_view_with_its_following_item(thread):
    reasoning, call, _ = make_rounds("openai_responses", 1, thinking=True)
    compactor = Compactor(1000)
    await thread.append(make_user_message("go"), reasoning)
    assert (await compactor.compact(thread)).messages == [make_user_message("go")]
    await thread.append(call)
    assert (await compactor.context(thread)).messages == [make_user_message("go"), reasoning, call]


@parametrize_formats
async def test_lone_surrogate_is_stored_unchanged_and_replaced_in_view(thread, format, summarize):
    history = [make_request(format, f"{make_labeled_text(f'u{index}')} \ud83d") for index in range(30)]
    await thread.append(*history)
    view = await Compactor(600, summarize_oldest(summarize)).context(thread)
    assert view.messages[-1] == validator.replace_lone_surrogates(history[-1]) != history[-1]
    assert "\ufffd".encode() in summarize.requests[0].prompt.encode()
    assert [message.data for message in await thread.load()] == history


@pytest.mark.parametrize("format", ["anthropic", "ag_ui", "pydantic_ai", "langchain"])
async def test_compaction_permanently_drops_thinking_outside_active_tool_loop(format):
    def get_signatures(view):
        return [
            block["signature"]
            for message in view.messages
            for block in validator.get_thinking_blocks(format, message)
        ]

    compactor, metadata = Compactor(1000), InMemoryMetadata()
    completed_turn = [make_request(format, "first"), *make_rounds(format, 20, thinking=True)]
    history = [
        *completed_turn,
        make_request(format, "second"),
        *make_calls(format, ["a"], "open"),
        *make_results(format, ["a"]),
    ]
    first = await compactor.fit(history, metadata)
    assert "<r19>" in str(first.messages)
    assert get_signatures(first) == ["open"]
    second = await compactor.fit([*history, *make_calls(format, [], "new")], metadata)
    assert second.messages[:-1] == first.messages
    assert get_signatures(second) == ["open", "new"]


async def test_blank_text_block_is_removed_only_for_formats_that_reject_it():
    message = make_user_message([{"type": "text", "text": ""}, {"type": "text", "text": "hi"}])
    for format, expected in [("anthropic", message["content"][1:]), ("openai_chat", message["content"])]:
        view = await Compactor(1000).fit([message, *make_rounds(format, 1)])
        assert view.messages[0]["content"] == expected


async def test_duplicate_call_ids_pair_with_nearest_call():
    history = [
        make_user_message("go"),
        *(
            message
            for index in range(9)
            for message in (
                make_tool_calls("same"),
                make_tool_result("same", make_labeled_text(f"r{index}", 200)),
            )
        ),
    ]
    view = await Compactor(1500, clear_tool_results(2)).fit(history)
    assert view.messages[-4:] == history[-4:]
    assert len(view.messages) == len(history)
    assert json.dumps(view.messages).count("cleared") == 7


async def test_unknown_calls_are_encoded_once_for_all_their_results(monkeypatch):
    ids = [f"call_{index}" for index in range(50)]
    batch = {"type": "batch_call", "call_ids": ids}
    history = [make_user_message("go"), batch, *(make_tool_result(id, "ok") for id in ids)]
    encoded_values, encode_json = [], repair.encode_json
    monkeypatch.setattr(
        repair, "encode_json", lambda value: encoded_values.append(value) or encode_json(value)
    )
    view = await Compactor(100_000).fit([*history, make_tool_result("call_", "orphan")])
    assert view.messages == history
    assert 1 <= encoded_values.count(batch) <= 2
