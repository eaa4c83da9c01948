"""Owners that share a checkpointer, and agents that run inside another agent or graph."""

import asyncio
from contextlib import suppress
from contextvars import Context
from operator import attrgetter

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import before_agent, before_model
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from tests.integrations.langchain.builders import CONFIG, load_texts, make_history
from tests.support.langchain_model import ScriptedChatModel, make_tool_call_message
from threadstore import Compactor, Conflict, InvalidArgument
from threadstore.integrations.langchain import ThreadMiddleware


def make_echo_agent(store, model_inputs, *middleware, owner=None, **options):
    def generate_reply(messages):
        model_inputs.append("".join(message.content for message in messages))
        return AIMessage(messages[-1].content.upper())

    thread_middleware = ThreadMiddleware(store, Compactor(5000), owner=owner)
    return create_agent(
        ScriptedChatModel(reply=generate_reply), middleware=[thread_middleware, *middleware], **options
    )


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("foreign_id", ["other", "first"])
@pytest.mark.parametrize("ends_early", [False, True])
async def test_input_of_another_owner_leaves_the_checkpoint(store, durability, foreign_id, ends_early):
    @before_agent(can_jump_to=["end"])
    def end_run(state, runtime):
        return {"jump_to": "end"} if ends_early and runtime.context == "bob" else None

    async def send_message(owner, message):
        return await agent.ainvoke({"messages": [message]}, CONFIG, context=owner, durability=durability)

    model_inputs = []
    agent = make_echo_agent(
        store, model_inputs, end_run, owner=lambda runtime: runtime.context, checkpointer=InMemorySaver()
    )
    await send_message("ada", HumanMessage("a", id="first"))
    with suppress(InvalidArgument):
        assert (await send_message("bob", HumanMessage("x", id=foreign_id)))["messages"] == []
    await send_message("ada", HumanMessage("b"))
    assert model_inputs == ["a", "aAb"]
    assert await load_texts(store.scoped("ada").thread("support-42")) == list("aAbB")
    assert list(await store.scoped("bob").threads()) == []


@pytest.mark.parametrize("config", [None, CONFIG, {"configurable": {"thread_id": "own"}}])
async def test_sub_agent_of_a_tool_uses_only_a_thread_of_its_own(store, thread, config):
    @tool
    async def delegate_task() -> str:
        """Run the sub-agent."""
        return (await sub_agent.ainvoke(make_history("x"), config))["messages"][-1].content

    def generate_reply(messages):
        is_done = messages[-1].type == "tool"
        return AIMessage("Done") if is_done else make_tool_call_message("delegate_task", "call")

    model_inputs = []
    sub_agent = make_echo_agent(store, model_inputs)
    middleware = [ThreadMiddleware(store, Compactor(5000))]
    agent = create_agent(ScriptedChatModel(reply=generate_reply), [delegate_task], middleware=middleware)
    await agent.ainvoke(make_history("a"), CONFIG)
    assert (model_inputs, await load_texts(thread)) == (["x"], ["a", "", "X", "Done"])
    assert await load_texts(store.thread("own")) == ([] if config in (None, CONFIG) else ["x", "X"])


async def test_sub_agent_of_a_hook_does_not_use_the_thread(store, thread):
    @before_model
    async def run_guardrail(state, _):
        await make_echo_agent(store, model_inputs).ainvoke(make_history("x"))

    model_inputs = []
    await make_echo_agent(store, model_inputs, run_guardrail).ainvoke(make_history("a"), CONFIG)
    assert (model_inputs, await load_texts(thread)) == (["x", "a"], ["a", "A"])


@pytest.mark.parametrize("checkpointer", [lambda: None, InMemorySaver])
async def test_agent_that_is_a_node_of_a_graph_uses_the_thread(store, thread, checkpointer):
    model_inputs, builder = [], StateGraph(MessagesState)
    builder.add_node("support", make_echo_agent(store, model_inputs)).add_edge(START, "support")
    graph = builder.compile(checkpointer=checkpointer())
    for text in "ab":
        await graph.ainvoke(make_history(text), CONFIG)
    assert (model_inputs, await load_texts(thread)) == (["a", "aAb"], list("aAbB"))


@pytest.mark.parametrize("is_graph_node", [False, True])
async def test_stale_history_does_not_restore_a_deleted_thread(store, thread, is_graph_node):
    model_inputs = []
    agent = make_echo_agent(store, model_inputs)
    if is_graph_node:
        builder = StateGraph(MessagesState).add_node("agent", agent).add_edge(START, "agent")
        agent = builder.compile(checkpointer=InMemorySaver())
    await agent.ainvoke(make_history("a"), CONFIG)
    await thread.delete()
    with pytest.raises(Conflict, match="was deleted"):
        await agent.ainvoke(make_history(*("b" if is_graph_node else "aAb")), CONFIG)
    assert (model_inputs, await thread.info()) == (["a"], None)


@pytest.mark.parametrize("durability", ["sync", "async"])
async def test_concurrent_first_runs_of_two_owners_do_not_mix(store, durability):
    @before_agent
    async def run_second_owner(state, runtime):
        if len(state["messages"]) == 1 and state["messages"][0].content == "a":
            while not (await agent.aget_state(CONFIG)).values.get("messages"):
                await asyncio.sleep(0)
            # An empty context makes it an independent run, not a sub-agent.
            with pytest.raises(InvalidArgument, match="another owner"):
                await asyncio.create_task(send_message("bob", "x"), context=Context())

    async def send_message(owner, text):
        await agent.ainvoke(make_history(text), CONFIG, context=owner, durability=durability)

    model_inputs = []
    agent = make_echo_agent(
        store, model_inputs, run_second_owner, owner=attrgetter("context"), checkpointer=InMemorySaver()
    )
    await send_message("ada", "a")
    await send_message("ada", "b")
    assert model_inputs == ["a", "aAb"]
    assert await load_texts(store.scoped("ada").thread("support-42")) == list("aAbB")
    assert list(await store.scoped("bob").threads()) == []


async def test_owner_adopts_a_history_from_before_the_middleware(store):
    checkpointer, model = InMemorySaver(), ScriptedChatModel(reply=lambda _: AIMessage("A"))
    await create_agent(model, checkpointer=checkpointer).ainvoke(make_history("a"), CONFIG)
    agent = make_echo_agent(store, [], owner=attrgetter("context"), checkpointer=checkpointer)
    await agent.ainvoke(make_history("b"), CONFIG, context="ada")
    assert await load_texts(store.scoped("ada").thread("support-42")) == list("aAbB")
