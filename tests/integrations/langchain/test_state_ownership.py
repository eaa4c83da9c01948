"""Messages that reach an agent's state without its hooks: from a parent graph, or from a state update."""

from contextlib import suppress
from operator import attrgetter

import pytest
from langchain.agents.middleware import after_model, before_model
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from tests.integrations.langchain.builders import CONFIG, load_texts, make_history
from tests.integrations.langchain.test_isolation import make_echo_agent
from threadstore import InvalidArgument
from threadstore.integrations import blocking

get_owner = attrgetter("context")


def make_parent_graph(store, model_inputs, parent_checkpointer, **options):
    agent = make_echo_agent(store, model_inputs, owner=get_owner, **options)
    builder = StateGraph(MessagesState).add_node("agent", agent).add_edge(START, "agent")
    return builder.compile(checkpointer=parent_checkpointer)


async def assert_only_ada_has_thread(store, texts):
    assert await load_texts(store.scoped("ada").thread("support-42")) == list(texts)
    assert list(await store.scoped("bob").threads()) == []


@pytest.mark.parametrize(
    ("durability", "agent_checkpointer"), [("async", None), ("exit", None), ("sync", True), ("async", False)]
)
@pytest.mark.parametrize("foreign_id", ["other", "first"])
async def test_parent_state_does_not_cross_owners(store, durability, agent_checkpointer, foreign_id):
    async def send_message(owner, message):
        await graph.ainvoke({"messages": [message]}, CONFIG, context=owner, durability=durability)

    model_inputs = []
    graph = make_parent_graph(store, model_inputs, InMemorySaver(), checkpointer=agent_checkpointer)
    await send_message("ada", HumanMessage("a", id="first"))
    with pytest.raises(InvalidArgument, match="another owner"):
        await send_message("bob", HumanMessage("x", id=foreign_id))
    for text in "bc":
        await send_message("ada", HumanMessage(text))
    assert model_inputs == ["a", "aAb", "aAbBc"]
    await assert_only_ada_has_thread(store, "aAbBcC")


async def test_parent_state_without_a_claim_belongs_to_the_owner_of_its_first_run(store):
    checkpointer = InMemorySaver()
    graph = make_parent_graph(store, [], checkpointer)
    await graph.ainvoke(make_history("a"), CONFIG, context="ada")
    del checkpointer.storage["support-42"]["threadstore_owner"]
    with pytest.raises(InvalidArgument, match="another owner"):
        await graph.ainvoke(make_history("x"), CONFIG, context="bob")
    await checkpointer.adelete_thread("support-42")
    await graph.ainvoke(make_history("y"), CONFIG, context="bob")
    assert await load_texts(store.scoped("bob").thread("support-42")) == list("yY")


def test_blocking_parent_graph_refuses_a_second_owner(tmp_path):
    model_inputs = []
    with blocking.Store(tmp_path / "chat.db") as store:
        graph = make_parent_graph(store, model_inputs, InMemorySaver())
        graph.invoke(make_history("a"), CONFIG, context="ada")
        with pytest.raises(InvalidArgument, match="another owner"):
            graph.invoke(make_history("x"), CONFIG, context="bob")
        graph.invoke(make_history("b"), CONFIG, context="ada")
    assert model_inputs == ["a", "aAb"]


def name_owner(update, owner):
    return update | {"threadstore_owner": owner}


@pytest.mark.parametrize("writer", ["anonymous", "bob", "bob then ada", "async", "exit"])
@pytest.mark.parametrize("foreign_id", ["other", "first"])
async def test_update_that_does_not_name_the_owner_is_refused_then_discarded(store, writer, foreign_id):
    model_inputs, update = [], {"messages": [HumanMessage("x", id=foreign_id)]}
    agent = make_echo_agent(store, model_inputs, owner=get_owner, checkpointer=InMemorySaver())
    await agent.ainvoke({"messages": [HumanMessage("a", id="first")]}, CONFIG, context="ada")
    if writer in ("async", "exit"):
        await agent.ainvoke(Command(update=update), CONFIG, context="bob", durability=writer)
    else:
        await agent.aupdate_state(CONFIG, update if writer == "anonymous" else name_owner(update, "bob"))
    if writer == "bob then ada":
        await agent.aupdate_state(CONFIG, name_owner(make_history("y"), "ada"))
    with pytest.raises(InvalidArgument, match="threadstore_owner"):
        await agent.ainvoke(make_history("b"), CONFIG, context="ada")
    await agent.ainvoke(make_history("b"), CONFIG, context="ada")
    assert model_inputs == ["a", "aAb"]
    await assert_only_ada_has_thread(store, "aAbB")


@pytest.mark.parametrize("is_time_travel", [False, True])
async def test_update_that_names_the_owner_is_stored(store, is_time_travel):
    agent = make_echo_agent(store, [], owner=get_owner, checkpointer=InMemorySaver())
    await agent.ainvoke(make_history("a"), CONFIG, context="ada")
    past = await agent.aget_state(CONFIG)
    await agent.ainvoke(make_history("b"), CONFIG, context="ada")
    config = past.config if is_time_travel else CONFIG
    updated_config = await agent.aupdate_state(config, name_owner(make_history("x"), "ada"))
    await agent.ainvoke(make_history("c"), updated_config if is_time_travel else CONFIG, context="ada")
    await assert_only_ada_has_thread(store, "aAxcC" if is_time_travel else "aAbBxcC")


async def test_owner_resumes_with_an_update(store):
    @before_model
    def ask_for_approval(state, runtime):
        interrupt("Continue?")

    agent = make_echo_agent(store, [], ask_for_approval, owner=get_owner, checkpointer=InMemorySaver())
    await agent.ainvoke(make_history("a"), CONFIG, context="ada")
    update = name_owner(make_history("b"), "ada")
    await agent.ainvoke(Command(resume=True, update=update), CONFIG, context="ada")
    await assert_only_ada_has_thread(store, "abB")


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("hook", [before_model, after_model])
@pytest.mark.parametrize("resume", [None, True])
async def test_update_of_an_interrupted_run_does_not_cross_owners(store, durability, hook, resume):
    async def run_agent(owner, run_input):
        with suppress(InvalidArgument):
            await agent.ainvoke(run_input, CONFIG, context=owner, durability=durability)

    @hook
    def ask_for_approval(state, runtime):
        if state["messages"][-1].text != "b":
            interrupt("Continue?")

    model_inputs = []
    agent = make_echo_agent(
        store, model_inputs, ask_for_approval, owner=get_owner, checkpointer=InMemorySaver()
    )
    await run_agent("ada", make_history("a"))
    await run_agent("bob", Command(resume=resume, update=make_history("x")))
    for run_input in (Command(resume=True), make_history("b"), make_history("b")):
        await run_agent("ada", run_input)
    texts = await load_texts(store.scoped("ada").thread("support-42"))
    assert "x" not in "".join(model_inputs + texts)
    assert texts[-2:] == ["b", "B"]
