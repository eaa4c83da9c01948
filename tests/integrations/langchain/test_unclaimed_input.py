"""Input that LangGraph checkpointed before the middleware could record its owner."""

import asyncio
from contextvars import Context

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import before_agent
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config
from langgraph.types import Command, interrupt

from tests.integrations.langchain.builders import CONFIG, load_texts, make_history
from tests.support.langchain_model import ScriptedChatModel
from threadstore import Compactor, InvalidArgument
from threadstore.integrations.langchain import ThreadMiddleware
from threadstore.integrations.langchain.loaded_checkpoint import LoadedCheckpoint


def make_agents(store, hook, *, is_hook_first=True):
    """Return two owners' echo agents on one checkpointer. The owner "" has the unscoped store."""
    checkpointer, agents = InMemorySaver(), []
    for owner_store in (store.scoped("ada"), store):
        model = ScriptedChatModel(
            reply=lambda messages: AIMessage("".join(each.text for each in messages).upper())
        )
        middleware = [hook, ThreadMiddleware(owner_store, Compactor(5000))]
        agents.append(
            create_agent(
                model, middleware=middleware[:: 1 if is_hook_first else -1], checkpointer=checkpointer
            )
        )
    return agents


@before_agent
def stop_run(state, runtime):
    if runtime.context == "fail":
        raise TimeoutError
    if runtime.context == "interrupt":
        interrupt("Continue?")


async def load_both_threads(store):
    return [await load_texts(each.thread("support-42")) for each in (store.scoped("ada"), store)]


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("foreign_id", ["other", "first"])
async def test_input_of_a_failed_run_does_not_enter_a_later_turn(store, durability, foreign_id):
    ada, unscoped = make_agents(store, stop_run)
    await ada.ainvoke({"messages": [HumanMessage("a", id="first")]}, CONFIG, durability=durability)
    with pytest.raises(TimeoutError):
        await unscoped.ainvoke(
            {"messages": [HumanMessage("x", id=foreign_id)]}, CONFIG, context="fail", durability=durability
        )
    with pytest.raises(InvalidArgument, match="unknown owner"):
        await ada.ainvoke(None, CONFIG, durability=durability)
    await ada.ainvoke(make_history("b"), CONFIG, durability=durability)
    assert await load_both_threads(store) == [["a", "A", "b", "AAB"], []]


async def test_input_of_an_overlapping_run_does_not_enter_a_later_turn(store):
    @before_agent
    async def run_first_owner(state, runtime):
        if runtime.context == "overlap":
            # An empty context makes it an independent run, not a sub-agent.
            await asyncio.create_task(ada.ainvoke(make_history("b"), CONFIG), context=Context())

    ada, unscoped = make_agents(store, run_first_owner)
    await ada.ainvoke(make_history("a"), CONFIG)
    with pytest.raises(InvalidArgument, match="another owner"):
        await unscoped.ainvoke(make_history("x"), CONFIG, context="overlap", durability="sync")
    assert await load_both_threads(store) == [["a", "A", "b", "AAB"], []]


@pytest.mark.parametrize("reason", ["fail", "interrupt"])
async def test_input_of_a_stopped_first_run_does_not_reach_another_owner(store, reason):
    ada, unscoped = make_agents(store, stop_run)
    await asyncio.gather(ada.ainvoke(make_history("a"), CONFIG, context=reason), return_exceptions=True)
    with pytest.raises(InvalidArgument, match="unknown owner"):
        await unscoped.ainvoke(Command(resume=True), CONFIG)
    await unscoped.ainvoke(make_history("x"), CONFIG)
    assert await load_both_threads(store) == [[], ["x", "X"]]


async def test_owner_resumes_a_run_that_a_later_hook_interrupted(store):
    ada, _ = make_agents(store, stop_run, is_hook_first=False)
    for text in "ab":
        await ada.ainvoke(make_history(text), CONFIG, context="interrupt")
        await ada.ainvoke(Command(resume=True), CONFIG, context="interrupt")
    assert await load_both_threads(store) == [["a", "A", "b", "AAB"], []]


async def test_only_the_owner_can_time_travel_to_any_checkpoint(store):
    ada, unscoped = make_agents(store, stop_run)
    for text in "ab":
        await ada.ainvoke(make_history(text), CONFIG)
    for snapshot in [each async for each in ada.aget_state_history(CONFIG) if each.next]:
        for run_input in (None, make_history("x")):
            with pytest.raises(InvalidArgument, match="another owner"):
                await unscoped.ainvoke(run_input, snapshot.config)
        state = await ada.ainvoke(None, snapshot.config)
        assert [message.text for message in state["messages"]] in (["a", "A"], ["a", "A", "b", "AAB"])
    assert await store.thread("support-42").info() is None


async def test_private_config_keys_of_langgraph_describe_the_loaded_checkpoint(store):
    """The contract for `__pregel_scratchpad` and `__pregel_resuming`."""

    @before_agent
    def record_checkpoint(state, runtime):
        checkpoint = LoadedCheckpoint(get_config(), is_blocking=False)
        observed.append((checkpoint.step, checkpoint.is_resuming))
        interrupt("Continue?")

    observed, expected = [], []
    agent, _ = make_agents(store, record_checkpoint, is_hook_first=False)
    for run_input in (make_history("a"), Command(resume=True), make_history("b"), None):
        metadata = (await agent.aget_state(CONFIG)).metadata or {"step": -2}
        expected.append((metadata["step"], not isinstance(run_input, dict)))
        await agent.ainvoke(run_input, CONFIG | {"recursion_limit": 20 + len(expected)})
    assert observed == expected
