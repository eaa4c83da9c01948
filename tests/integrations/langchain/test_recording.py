"""Branches that LangGraph's regenerate, edit and time travel make, and state that outlives its thread."""

import pytest
from langchain.agents.middleware import PIIMiddleware, wrap_model_call
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver

from tests.integrations.langchain.builders import (
    CONFIG,
    load_texts,
    make_history,
    start_echo_agent,
    with_and_without_checkpointer,
)
from threadstore import Conflict


async def load_branch_texts(thread):
    """Return the contents of the siblings at each branch point of the transcript."""
    return [
        [sibling.data["data"]["content"] for sibling in await thread.list_siblings(message_id)]
        for message_id in await thread.list_branch_points()
    ]


async def start_recording_agent(store, checkpointer, questions, middleware=()):
    """Return an echo agent that has answered `questions`, and the list of its model's inputs."""

    @wrap_model_call
    async def record_input(request, handler):
        model_inputs.append("".join(message.content for message in request.messages))
        return await handler(request)

    model_inputs = []
    agent = await start_echo_agent(store, checkpointer, middleware=[record_input, *middleware])
    for text in questions:
        await agent.ainvoke({"messages": [HumanMessage(text, id=f"id-{text}")]}, CONFIG)
    return agent, model_inputs


@with_and_without_checkpointer
async def test_resent_history_makes_a_branch_and_returns_to_it(store, thread, checkpointer):
    agent, model_inputs = await start_recording_agent(store, checkpointer, "abc")
    for sent in ("aAb", "aAx", "aAxXy", "aAbBcCd", "aAxXyYz"):
        await agent.ainvoke(make_history(*sent), CONFIG)
        assert (model_inputs[-1], await load_texts(thread)) == (sent, [*sent, sent[-1].upper()])
    assert await load_branch_texts(thread) == [["b", "x"]]
    assert (await store.stats()).inactive_messages == len("bBcCdD" + "B")


@with_and_without_checkpointer
@pytest.mark.parametrize("sent", ["aAxbBc", "aAxBc", "xAbBc"])
async def test_new_message_inside_a_resent_history_keeps_the_later_rows(store, thread, checkpointer, sent):
    agent, model_inputs = await start_recording_agent(store, checkpointer, "ab")
    [reply] = await thread.slice(-1)
    await agent.ainvoke(make_history(*sent), CONFIG)
    assert (model_inputs[-1], await load_texts(thread)) == (sent, [*sent, "C"])
    assert await thread.index(reply.id) == sent.index("B")


async def test_resent_question_with_another_image_is_a_new_message(store, thread):
    agent = await start_echo_agent(store, lambda: None, "a", middleware=[reply_with_constant])
    for data in ("AAAA", "BBBB"):
        content = [{"type": "text", "text": "b"}, {"type": "image", "base64": data, "mime_type": "image/png"}]
        await agent.ainvoke({"messages": [("user", "a"), ("assistant", "A"), ("user", content)]}, CONFIG)
    [siblings] = await load_branch_texts(thread)
    assert [content[1]["base64"] for content in siblings] == ["AAAA", "BBBB"]


@wrap_model_call
async def reply_with_constant(request, handler):
    return AIMessage("A")


@pytest.mark.parametrize(("edited", "expected"), [("a", "xX"), ("b", "aAxX")])
async def test_time_travel_with_an_edit_under_the_same_id_makes_a_branch(store, thread, edited, expected):
    agent, model_inputs = await start_recording_agent(store, InMemorySaver, "abc")
    past = await anext(
        state
        async for state in agent.aget_state_history(CONFIG)
        if state.next == ("model",) and state.values["messages"][-1].content == edited
    )
    fork_config = await agent.aupdate_state(past.config, {"messages": [HumanMessage("x", id=f"id-{edited}")]})
    await agent.ainvoke(None, fork_config)
    await agent.ainvoke(make_history("y"), CONFIG)
    assert model_inputs[-2:] == [expected[:-1], f"{expected}y"]
    assert (await load_texts(thread), await load_branch_texts(thread)) == (
        [*expected, *"yY"],
        [[edited, "x"]],
    )
    await thread.switch_branch("id-c")
    assert await load_texts(thread) == list("aAbBcC")


async def test_time_travel_to_the_first_checkpoint_branches_at_the_root(store, thread):
    agent, model_inputs = await start_recording_agent(store, InMemorySaver, "ab")
    *_, first = [state async for state in agent.aget_state_history(CONFIG)]
    await agent.ainvoke(make_history("x"), first.config)
    assert (model_inputs[-1], await load_branch_texts(thread)) == ("x", [["a", "x"]])


@pytest.mark.parametrize("keeps_reply_ids", [False, True])
async def test_client_edit_under_the_same_id_makes_one_branch(store, thread, keeps_reply_ids):
    agent, model_inputs = await start_recording_agent(store, lambda: None, "ab")
    history = [HumanMessage("a", id="id-a"), ("assistant", "A"), HumanMessage("x", id="id-b")]
    for text in "yz":
        reply = (await agent.ainvoke({"messages": history}, CONFIG))["messages"][-1]
        history += [reply if keeps_reply_ids else ("assistant", reply.content), HumanMessage(text, id=text)]
    await agent.ainvoke({"messages": history}, CONFIG)
    assert (model_inputs[-1], await load_branch_texts(thread)) == ("aAxXyYz", [["b", "x"]])


async def test_lone_question_with_a_stored_id_is_regenerated(store, thread):
    _, model_inputs = await start_recording_agent(store, lambda: None, "abb")
    assert (model_inputs[-1], await load_branch_texts(thread)) == ("aAb", [["B", "B"]])


async def test_removing_the_last_turn_from_the_state_makes_a_branch(store, thread):
    agent, model_inputs = await start_recording_agent(store, InMemorySaver, "ab")
    removals = [RemoveMessage(message.id) for message in await thread.slice(-2)]
    await agent.ainvoke({"messages": [*removals, ("user", "x")]}, CONFIG)
    assert (model_inputs[-1], await load_branch_texts(thread)) == ("aAx", [["b", "x"]])


@with_and_without_checkpointer
async def test_reply_is_stored_under_its_question_after_a_concurrent_switch(store, thread, checkpointer):
    @wrap_model_call
    async def leave_branch(request, handler):
        if request.messages[-1].content == "b":
            await thread.create_branch(parent_id="id-a")
        return await handler(request)

    await start_recording_agent(store, checkpointer, "ab", [leave_branch])
    assert await load_texts(thread) == list("aAbB")


@pytest.mark.parametrize("change", ["none", "edit", "recreate"])
async def test_checkpointer_does_not_refill_a_deleted_thread(store, thread, change):
    agent, model_inputs = await start_recording_agent(store, InMemorySaver, "ab", [PIIMiddleware("email")])
    await thread.delete()
    if change == "edit":
        await agent.aupdate_state(CONFIG, {"messages": [HumanMessage("x", id="id-a")]})
    if change == "recreate":
        for _ in range(4):
            await thread.append({"type": "system", "data": {"content": ""}})
    for text in ("c", "d", "ada@example.com", "e"):
        state = await agent.ainvoke(make_history(text), CONFIG)
    expected = [*"cCdD", "[REDACTED_EMAIL]", "[REDACTED_EMAIL]", *"eE"]
    assert (model_inputs[2:4], "".join(await load_texts(thread))) == (["c", "cCd"], "".join(expected))
    assert [message.content for message in state["messages"]] == expected


@with_and_without_checkpointer
async def test_run_in_progress_does_not_recreate_a_deleted_thread(store, thread, checkpointer):
    @wrap_model_call
    async def delete_thread(request, handler):
        await thread.delete()
        return await handler(request)

    with pytest.raises(Conflict, match="was deleted"):
        await start_recording_agent(store, checkpointer, "a", [delete_thread])
    assert await thread.info() is None


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("run_texts", ["", "y"])
async def test_update_of_an_earlier_checkpoint_branches_without_its_id(store, thread, durability, run_texts):
    agent, model_inputs = await start_recording_agent(store, InMemorySaver, "a")
    past = await agent.aget_state(CONFIG)
    await agent.ainvoke(make_history("b"), CONFIG, durability=durability)
    await agent.aupdate_state(past.config, make_history("x"), as_node="__start__")
    await agent.ainvoke(make_history(*run_texts) if run_texts else None, CONFIG)
    expected = f"aAx{run_texts}"
    assert (model_inputs[-1], await load_texts(thread)) == (expected, [*expected, expected[-1].upper()])
    assert await load_branch_texts(thread) == [["b", "x"]]
