"""Runs that meet an erase, a deletion, a correction or a sub-agent."""

import pytest
from agents import Agent, RunConfig, RunState, function_tool
from agents.testing import ModelStep, assistant_message, function_call

from tests.integrations.openai_agents.builders import FILLER, make_scripted_model, run_agent
from tests.support.chats import ScriptedSummarizer, make_user_message
from threadstore import Compactor, Conflict, summarize_oldest
from threadstore.integrations.openai_agents import CompactingModel, ThreadSession


async def test_popped_turn_becomes_a_branch(thread):
    agent, session = Agent("support", model=make_scripted_model("A", "B", "X")), ThreadSession(thread)
    for text in "ab":
        await run_agent(agent, text, session)
    original = await session.get_items()
    assert [await session.pop_item(), await session.pop_item()] == original[:1:-1]
    await run_agent(agent, "x", session)
    [(first_id, _)] = (await thread.list_branch_points()).values()
    await thread.switch_branch(first_id)
    assert await session.get_items() == original


async def test_input_that_repeats_an_erased_item_is_stored_in_order(thread):
    agent, session = Agent("support", model=make_scripted_model("A", "B")), ThreadSession(thread)
    run_input = [make_user_message(text) for text in ("Approve?", "yes", "Thanks.")]
    await run_agent(agent, run_input, session)
    await thread.erase((await thread.load())[1].id)
    await run_agent(agent, run_input, session)
    assert (await session.get_items())[3:-1] == run_input


@pytest.mark.parametrize("streamed", [False, True])
async def test_run_in_progress_does_not_recreate_a_deleted_thread(thread, streamed):
    async def delete_thread(_):
        await thread.delete()
        return [assistant_message("A")]

    session = ThreadSession(thread)
    agent = Agent("support", model=make_scripted_model(ModelStep.respond(delete_thread), "B"))
    with pytest.raises(Conflict, match="was deleted"):
        await run_agent(agent, "a", session, streamed)
    assert await thread.info() is None
    await run_agent(agent, "b", session, streamed)
    assert len(await thread.load()) == 2


async def test_resumed_run_does_not_recreate_a_deleted_thread(thread):
    @function_tool(needs_approval=True)
    def refund_order() -> str:
        return "Refunded."

    model = make_scripted_model([function_call("refund_order", {}, call_id="call")], "Done.")
    agent = Agent("support", model=model, tools=[refund_order])
    saved_state = (await run_agent(agent, "Refund it.", ThreadSession(thread))).to_state().to_json()
    await thread.delete()
    state = await RunState.from_json(agent, saved_state)
    state.approve(state.get_interruptions()[0])
    with pytest.raises(Conflict, match="was deleted"):
        await run_agent(agent, state, ThreadSession(thread))
    assert await thread.info() is None


@pytest.mark.parametrize("streamed", [False, True])
async def test_sub_agent_that_inherits_the_model_stores_no_checkpoint_in_the_thread(thread, streamed):
    @function_tool
    def look_up() -> str:
        return FILLER * 4

    compactor = Compactor(
        600, summarize_oldest(ScriptedSummarizer(), 50), on_compact=(compactions := []).append
    )
    lookups = [[function_call("look_up", {}, call_id=f"call-{number}")] for number in range(5)]
    delegation = [function_call("research", {"input": "Task"}, call_id="delegation")]
    session = ThreadSession(thread, compactor)
    model = CompactingModel(make_scripted_model(delegation, *lookups, "Found.", "Done."), session)
    agent = Agent("support", tools=[Agent("research", tools=[look_up]).as_tool("research", "Research.")])
    await run_agent(agent, "Question", session, streamed, run_config=RunConfig(model=model))
    assert compactions
    assert (len(await thread.load()), await thread.metadata.namespaces()) == (4, [])
    assert session._active_run is None


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("target", ["same session", "same thread", "other thread"])
async def test_sub_agent_session_stores_only_in_another_thread(store, thread, streamed, target):
    session, other_thread = ThreadSession(thread), store.thread("research")
    sub_session = {"same session": session, "same thread": ThreadSession(thread)}.get(
        target, ThreadSession(other_thread)
    )
    sub_agent = Agent("research", model=make_scripted_model("Found."))
    tool = sub_agent.as_tool("research", "Research.", session=sub_session)
    model = make_scripted_model([function_call("research", {"input": "Task"}, call_id="call")], "Done.")
    await run_agent(Agent("support", model=model, tools=[tool]), "Question", session, streamed)
    items = await session.get_items()
    assert [item.get("role") or item["type"] for item in items] == [
        "user",
        "function_call",
        "function_call_output",
        "assistant",
    ]
    assert items[2]["output"] == "Found."
    assert len(await other_thread.load()) == (2 if target == "other thread" else 0)
