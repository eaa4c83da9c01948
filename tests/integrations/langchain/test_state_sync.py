"""Synchronization of the agent's state with the thread: trimming, time travel, edits and erasure."""

import asyncio
from collections import Counter
from datetime import timedelta

import pytest
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    PIIMiddleware,
)
from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command

from tests.integrations.langchain.builders import (
    CONFIG,
    load_texts,
    make_checkpointed_agent,
    make_history,
    make_input,
    make_support_agent,
    run_turns,
    start_echo_agent,
    with_and_without_checkpointer,
)
from tests.integrations.scripted_chat import (
    ScriptedSupportChat,
    find_markers,
    list_chat_markers,
    make_question,
)
from threadstore import Thread
from threadstore.integrations.langchain import ThreadMiddleware


async def test_ordinary_turn_reads_no_messages(store, monkeypatch):
    chat = ScriptedSupportChat()
    agent = make_checkpointed_agent(chat, store)
    for name in ("load", "load_snapshot", "slice"):
        monkeypatch.setattr(Thread, name, None)
    assert len(await run_turns(agent, range(16))) < 24


async def test_history_that_predates_the_middleware_is_stored_and_then_trimmed(store, thread):
    chat, saver = ScriptedSupportChat(), InMemorySaver()
    await run_turns(make_support_agent(chat, checkpointer=saver), range(12))
    state_messages = await run_turns(make_checkpointed_agent(chat, store, checkpointer=saver), range(12, 14))
    chat.assert_each_message_occurs_once(await thread.load(), 14)
    assert len(state_messages) < 20


async def test_approvals_work_while_the_state_is_trimmed(store, thread):
    chat = ScriptedSupportChat()
    agent = make_checkpointed_agent(chat, store, HumanInTheLoopMiddleware({"look_up": True}))
    for turn in range(14):
        state = await agent.ainvoke(make_input(turn), CONFIG)
        if "__interrupt__" in state:
            state = await agent.ainvoke(Command(resume={"decisions": [{"type": "approve"}]}), CONFIG)
    chat.assert_each_message_occurs_once(await thread.load(), 14)
    assert len(state["messages"]) < 24


async def test_clearing_a_trimmed_state_clears_the_view(store, thread):
    chat = ScriptedSupportChat()
    agent = make_checkpointed_agent(chat, store)
    await run_turns(agent, range(12))
    await agent.aupdate_state(CONFIG, {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES)]})
    await run_turns(agent, [13])
    assert [message.content for message in chat.model_inputs[-1]] == [make_question(13)]
    assert find_markers(await thread.load()) == [*list_chat_markers(12), "<question 13>", "<answer 13>"]


@with_and_without_checkpointer
async def test_concurrent_runs_on_one_thread_store_every_message(store, thread, checkpointer):
    chat = ScriptedSupportChat()
    agent = make_support_agent(
        chat, ThreadMiddleware(store, chat.make_compactor(5000)), checkpointer=checkpointer()
    )
    states = await asyncio.gather(*(agent.ainvoke(make_input(turn), CONFIG) for turn in range(6)))
    assert [find_markers(state["messages"][-1]) for state in states] == [
        [f"<answer {turn}>"] for turn in range(6)
    ]
    assert sorted(find_markers(await thread.load())) == sorted(list_chat_markers(6))


async def test_time_travel_sends_only_the_selected_branch(store, thread):
    chat = ScriptedSupportChat()
    agent = make_checkpointed_agent(chat, store)
    await run_turns(agent, range(10))
    past_config = (await agent.aget_state(CONFIG)).config
    await run_turns(agent, range(10, 14))
    summarized_before = Counter(chat.summarized)
    state_messages = await run_turns(agent, range(100, 112), past_config)
    branch = list_chat_markers(10) + list_chat_markers(112)[250:]
    sent_markers = find_markers(chat.model_inputs[-1])
    assert sent_markers == branch[-1 - len(sent_markers) : -1]
    assert set(branch[: -1 - len(sent_markers)]) <= set(chat.summarized)
    assert set(chat.summarized - summarized_before) <= set(branch)
    assert {chat.summarized[marker] for marker in branch[25:]} == {0, 1}
    assert find_markers(await thread.load()) == branch
    [sibling_ids] = (await thread.list_branch_points()).values()
    await thread.switch_branch(sibling_ids[0])
    assert find_markers(await thread.load()) == list_chat_markers(14)
    assert len(state_messages) < 24


async def test_replayed_model_call_sends_its_original_input(store, thread):
    chat = ScriptedSupportChat()
    agent = make_checkpointed_agent(chat, store)
    await run_turns(agent, range(10))
    model_step = await anext(
        state async for state in agent.aget_state_history(CONFIG) if state.next == ("model",)
    )
    original_markers, summarized = find_markers(chat.model_inputs[-1]), Counter(chat.summarized)
    await agent.ainvoke(None, model_step.config)
    assert (find_markers(chat.model_inputs[-1]), chat.summarized) == (original_markers, summarized)
    assert find_markers(await thread.load()) == list_chat_markers(10)
    [last_message] = await thread.slice(-1)
    assert find_markers(await thread.list_siblings(last_message.id)) == ["<answer 9>"] * 2


async def test_edit_in_the_thread_is_sent_to_the_model(store, thread):
    chat = ScriptedSupportChat()
    agent = make_checkpointed_agent(chat, store)
    answer = await thread.get((await run_turns(agent, [1]))[-1].id)
    answer.data["data"]["content"] = "<answer 99>"
    await thread.edit(answer.id, answer.data)
    await run_turns(agent, [3])
    assert find_markers(chat.model_inputs[-1]) == ["<question 1>", "<answer 99>", "<question 3>"]


async def test_checkpointer_does_not_undo_an_erasure_or_an_edit(store, thread):
    chat = ScriptedSupportChat()
    agent = make_support_agent(
        chat, ThreadMiddleware(store, chat.make_compactor()), checkpointer=InMemorySaver()
    )
    await agent.ainvoke(make_input(1), CONFIG)
    question, answer = await thread.load()
    await thread.erase(question.id)
    answer.data["data"]["content"] = "<answer 99>"
    await thread.edit(answer.id, answer.data)
    await agent.ainvoke(make_input(3), CONFIG)
    assert find_markers(await thread.load()) == ["<answer 99>", "<question 3>", "<answer 3>"]
    assert "<question 1>" not in find_markers(chat.model_inputs[-1])


@pytest.mark.parametrize("next_action", ["none", "prune", "redact"])
@pytest.mark.parametrize(("method", "expected"), [("remove", "aAbcC"), ("rewind", "aAbB")])
async def test_checkpointer_does_not_undo_a_removal(store, thread, method, expected, next_action):
    agent = await start_echo_agent(store, InMemorySaver, middleware=[PIIMiddleware("email")])
    for text in "abc":
        await agent.ainvoke(make_history(text), CONFIG)
    await getattr(thread, method)((await thread.load())[3].id)
    if next_action == "prune":
        await store.prune(versions_older_than=timedelta(0))
    for text in ("ada@example.com" if next_action == "redact" else "d", "e"):
        await agent.ainvoke(make_history(text), CONFIG)
    assert (await load_texts(thread))[:-4] == list(expected)


async def test_erasing_the_first_state_message_preserves_the_other_messages(store, thread):
    chat = ScriptedSupportChat()
    agent = make_checkpointed_agent(chat, store)
    first = (await run_turns(agent, range(12)))[0]
    erased = [(await thread.load())[0], await thread.get(first.id)]
    for message in erased:
        await thread.erase(message.id)
    chat.summarized.clear()
    state_messages = await run_turns(agent, range(12, 20))
    remaining = [marker for marker in list_chat_markers(20) if marker not in find_markers(erased)]
    assert find_markers(await thread.load()) == remaining
    assert [*chat.summarized, *find_markers(chat.model_inputs[-1])] == remaining[:-1]
    assert first.id not in [message.id for message in state_messages]
