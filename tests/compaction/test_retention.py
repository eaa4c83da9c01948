"""Later system messages, settings and calls that stay open across turns."""

import json

import pytest

from tests.support.chats import (
    make_assistant_message,
    make_labeled_text,
    make_system_message,
    make_turns,
    make_user_message,
)
from threadstore import Compactor, Message, summarize_oldest

RULES = make_system_message("rules")
ASYNC_CALL = {"type": "function_call", "call_id": "v", "name": "render", "arguments": "{}", "async": True}
ASYNC_OUTPUT = {"type": "function_call_output", "call_id": "v", "output": "video.mp4"}
TOOL_USE = make_assistant_message([{"type": "tool_use", "id": "t", "name": "build", "input": {}}])


def make_status(status, text="log"):
    return make_user_message([{"type": "tool_result", "tool_use_id": "t", "content": text, "status": status}])


async def test_system_message_in_every_turn_is_compacted_oldest_first(thread, summarize):
    compactor, contexts = Compactor(1500, summarize_oldest(summarize)), []
    await thread.append(RULES)
    for number in range(40):
        question, answer = make_turns(1, start=number)
        contexts.append(make_system_message(make_labeled_text(f"s{number}")))
        await thread.append(question, contexts[-1])
        view = await compactor.context(thread)
        assert (view.messages[0], view.messages[-2:]) == (RULES, [question, contexts[-1]])
        await thread.append(answer)
    kept = [message for message in view.messages[1:] if message["role"] == "system"]
    summarized = [message for request in summarize.requests for message in request.messages]
    assert [message for message in summarized if message["role"] == "system"] + kept == contexts
    assert 3 < len(kept) < 20


async def test_short_instruction_outlasts_a_request_that_is_over_the_budget():
    instruction = make_system_message("Answer in French.")
    history = [*make_turns(5), instruction, make_user_message(make_labeled_text("u9", 5000))]
    assert instruction in (await Compactor(500).fit(history)).messages


@pytest.mark.parametrize(
    "make_setting",
    [
        lambda effort: {"role": "system", "content": [], "output_config": {"effort": effort}},
        lambda effort: {"type": "configuration_update", "reasoning": {"effort": effort}},
    ],
)
async def test_only_the_latest_value_of_a_setting_is_retained(make_setting):
    question, answer = make_turns(1)
    history = [question, make_setting("low"), answer, question, make_setting("high"), answer]
    assert (await Compactor(1000).fit(history)).messages == history
    messages = (await Compactor(1000).fit([*history, *make_turns(30)])).messages
    assert make_setting("high") in messages
    assert make_setting("low") not in messages


async def test_compaction_trigger_is_sent_only_as_the_last_item(thread):
    compactor, trigger = Compactor(1000), {"type": "compaction_trigger"}
    question, answer = make_turns(1)
    await thread.append(question, trigger)
    assert (await compactor.context(thread)).messages == [question, trigger]
    await thread.append(answer)
    assert (await compactor.context(thread)).messages == [question, answer]


async def test_async_call_stays_until_its_output_leaves_the_view(thread):
    compactor = Compactor(600)
    await thread.append(make_user_message("Render it."), ASYNC_CALL, *make_turns(30))
    messages = (await compactor.context(thread)).messages
    assert [message for message in messages if "call_id" in message] == [ASYNC_CALL]

    await thread.append(ASYNC_OUTPUT)
    for reader in (compactor, Compactor(600)):
        assert (await reader.context(thread)).messages == [*messages, ASYNC_OUTPUT]

    await thread.append(*make_turns(30, start=30))
    assert not any("call_id" in message for message in (await compactor.context(thread)).messages)


@pytest.mark.parametrize("strategy", [None, lambda messages, budget: messages[-3:]])
async def test_late_output_keeps_its_call_but_not_the_turns_in_between(strategy):
    call, request = {**ASYNC_CALL, "async": False}, make_user_message("Is it done?")
    history = [make_user_message("Render it."), call, *make_turns(20), request, ASYNC_OUTPUT]
    view = await Compactor(300, strategy).fit(history)
    assert call in view.messages
    assert view.messages[-2:] == [request, ASYNC_OUTPUT]


async def test_running_call_keeps_its_first_and_latest_result():
    history = [make_user_message("Build it."), TOOL_USE]
    for number in range(40):
        history += [
            make_status("running", make_labeled_text(f"r{number}")),
            make_assistant_message("Waiting."),
        ]
    history.append(make_status("completed"))
    assert (await Compactor(10_000).fit(history)).messages == history
    view = await Compactor(800).fit(history)
    indexes = [index for index in view.indexes if index is not None]
    assert indexes[:3] == [0, 1, 2]
    assert indexes[3:] == list(range(indexes[3], len(history)))
    assert indexes[3] > 40


async def test_pinning_a_late_result_restores_its_call(thread):
    opening = [make_user_message("Render it."), ASYNC_CALL, *make_turns(2)]
    await thread.append(*opening, Message(ASYNC_OUTPUT, id="output"), *make_turns(30, start=2))
    compactor = Compactor(800)
    assert ASYNC_CALL not in (await compactor.context(thread)).messages
    await thread.pin("output")
    messages = (await compactor.context(thread)).messages
    assert [message for message in messages if "call_id" in message] == [ASYNC_CALL, ASYNC_OUTPUT]


async def test_server_tool_result_without_its_call_is_left_out():
    text = {"type": "text", "text": "Found."}
    result = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    view = await Compactor(1000).fit([make_user_message("Search."), make_assistant_message([result, text])])
    assert view.messages[1] == make_assistant_message([text])


async def test_output_after_item_references_is_kept():
    references = [{"type": "item_reference", "id": f"fc_{number}"} for number in range(2)]
    history = [make_user_message("Go."), *references, ASYNC_OUTPUT, {**ASYNC_OUTPUT, "call_id": "w"}]
    assert (await Compactor(1000).fit(history)).messages == history


async def test_open_tool_loop_keeps_thinking_before_a_system_message():
    thinking = {"type": "thinking", "thinking": "Build first.", "signature": "c2ln"}
    call = make_assistant_message([thinking, *TOOL_USE["content"]])
    ending = [call, make_status("completed"), make_system_message("A new tool is available.")]
    view = await Compactor(600).fit([*make_turns(30)[:-1], *ending])
    assert view.messages[-3:] == ending


async def test_failed_native_compaction_is_dropped_like_any_other_message():
    history = make_turns(30)
    history[1] = make_assistant_message(
        [{"type": "compaction", "content": None}, {"type": "text", "text": "x"}]
    )
    assert history[1] not in (await Compactor(600).fit(history)).messages


@pytest.mark.parametrize("strategy", [None, lambda messages, budget: messages[-8:]])
async def test_rewind_before_a_later_setting_keeps_the_earlier_value(thread, strategy):
    low, high = (
        {"type": "configuration_update", "reasoning": {"effort": effort}} for effort in ("low", "high")
    )
    await thread.append(*make_turns(1), low, *make_turns(30), Message(high, id="high"), *make_turns(1))
    compactor = Compactor(1000, strategy, strategy_key="test")
    assert high in (await compactor.context(thread)).messages
    await thread.save((await thread.load())[:-3])
    view = await compactor.context(thread)
    assert view.from_checkpoint
    assert low in view.messages


async def test_large_open_call_is_shortened_instead_of_dropped(thread):
    call = {**ASYNC_CALL, "arguments": json.dumps({"script": make_labeled_text("c0", 2000)})}
    compactor = Compactor(600)
    await thread.append(make_user_message("Render it."), call, *make_turns(10))
    await compactor.context(thread)
    await thread.append(ASYNC_OUTPUT)
    messages = (await compactor.context(thread)).messages
    assert [message["type"] for message in messages if "call_id" in message] == [
        call["type"],
        ASYNC_OUTPUT["type"],
    ]
