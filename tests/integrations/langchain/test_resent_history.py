"""Recognition of a history that a client re-sends, with or without message ids."""

from datetime import timedelta

import pytest
from langchain.agents.middleware import (
    PIIMiddleware,
    wrap_model_call,
)
from langchain_core.messages import AIMessage, HumanMessage

from tests.integrations.langchain.builders import (
    CONFIG,
    load_texts,
    make_checkpointed_agent,
    make_history,
    make_support_agent,
    run_turns,
    start_echo_agent,
    with_and_without_checkpointer,
)
from tests.integrations.scripted_chat import (
    FILLER,
    ScriptedSupportChat,
    find_markers,
    make_question,
)
from threadstore import Store
from threadstore.integrations.langchain import ThreadMiddleware


async def test_full_history_resent_without_ids_is_not_duplicated(store, thread):
    chat, history = ScriptedSupportChat(), [("system", "Be kind.")]
    agent = make_support_agent(chat, ThreadMiddleware(store, chat.make_compactor(600)))
    for turn in range(8):
        history.append(("user", make_question(turn)))
        state = await agent.ainvoke({"messages": history}, CONFIG)
        history.append(("assistant", state["messages"][-1].content))
    chat.assert_each_message_occurs_once(await thread.load(), 8)
    assert len(await thread.load()) == 25


@with_and_without_checkpointer
@pytest.mark.parametrize("has_ids", [True, False])
async def test_history_resent_to_a_trimmed_state_is_not_duplicated(store, thread, checkpointer, has_ids):
    chat, history = ScriptedSupportChat(), []
    agent = make_checkpointed_agent(chat, store, checkpointer=checkpointer())
    for turn in range(12):
        history.append(
            HumanMessage(make_question(turn), id=f"q{turn}") if has_ids else ("user", make_question(turn))
        )
        state_messages = (await agent.ainvoke({"messages": history}, CONFIG))["messages"]
        added = state_messages[-4 if turn % 2 == 0 else -2 :][1:]
        history += added if has_ids else [("assistant", added[-1].content)]
    chat.assert_each_message_occurs_once(await thread.load(), 12)
    assert len(state_messages) < 24 if agent.checkpointer else len(state_messages) >= len(history)


@with_and_without_checkpointer
async def test_history_resent_after_a_model_error_stores_its_question_once(store, thread, checkpointer):
    @wrap_model_call
    async def fail_once(request, handler):
        if request.messages[-1].content == "b" and not failed:
            failed.append(True)
            raise TimeoutError
        return await handler(request)

    failed = []
    agent = await start_echo_agent(store, checkpointer, "a", middleware=[fail_once])
    with pytest.raises(TimeoutError):
        await agent.ainvoke(make_history(*"aAb"), CONFIG)
    for sent in ("aAb", "aAbBc"):
        await agent.ainvoke(make_history(*sent), CONFIG)
    assert await load_texts(thread) == list("aAbBcC")


@pytest.mark.parametrize(("sent", "added"), [("b B c C d", "d D"), ("b B c", "")])
async def test_resent_history_suffix_is_not_duplicated(store, thread, sent, added):
    agent = await start_echo_agent(store, lambda: None, *"abc")
    await agent.ainvoke(make_history(*sent.split()), CONFIG)
    assert await load_texts(thread) == [*"aAbBcC", *added.split()]
    assert len(await thread.list_branch_points()) == (0 if added else 1)


@with_and_without_checkpointer
async def test_resent_history_does_not_restore_an_erased_unanswered_question(store, thread, checkpointer):
    agent = await start_echo_agent(store, checkpointer, *"ab")
    question, reply = await thread.slice(-2)
    await thread.remove(reply.id)
    await thread.erase(question.id)
    for sent in ("aAb", "aAbc"):
        await agent.ainvoke(make_history(*sent), CONFIG)
        assert "b" not in await load_texts(thread)
    assert "c" in await load_texts(thread)


async def test_turn_that_repeats_the_last_turn_is_stored_with_a_checkpointer(store, thread):
    agent = make_checkpointed_agent(ScriptedSupportChat(), store)
    await run_turns(agent, [1, 3])
    repeated_turn = [
        ("user", make_question(3)),
        ("assistant", f"<answer 3>{FILLER}"),
        ("user", make_question(5)),
    ]
    await agent.ainvoke({"messages": repeated_turn}, CONFIG)
    assert len(await thread.load()) == 8


async def test_turn_that_repeats_an_older_turn_is_stored(store, thread):
    agent = await start_echo_agent(store, lambda: None, "a", "yes", "b")
    await agent.ainvoke(make_history("yes", "YES", "c"), CONFIG)
    assert (await load_texts(thread))[6:] == ["yes", "YES", "c", "C"]


@with_and_without_checkpointer
@pytest.mark.parametrize("change", ["pin", "erase"])
@pytest.mark.parametrize("sent", ["a A b B new C d", "a A b B c NEW d", "a A b B new c C d", "new C d"])
async def test_new_message_is_stored_after_an_unrelated_pin_or_erasure(
    sqlite_url, checkpointer, change, sent
):
    async with Store(sqlite_url) as store:
        agent, thread = await start_echo_agent(store, checkpointer, *"abc"), store.thread("support-42")
        await getattr(thread, change)((await thread.load())[1].id)
        sent = [text for text in sent.split() if (text, change) != ("A", "erase")]
        await agent.ainvoke(make_history(*sent), CONFIG)
        assert [text.lower() for text in await load_texts(thread)].count("new") == 1


@with_and_without_checkpointer
@pytest.mark.parametrize("index", [0, 2, 3])
async def test_resent_history_does_not_restore_an_erased_message(store, thread, checkpointer, index):
    chat, history = ScriptedSupportChat(), []
    agent = make_checkpointed_agent(chat, store, checkpointer=checkpointer())
    for turn in (1, 3, 5, 7):
        if turn == 5:
            await thread.erase((await thread.load())[index].id)
        history.append(("user", make_question(turn)))
        state = await agent.ainvoke({"messages": history}, CONFIG)
        history.append(("assistant", state["messages"][-1].content))
    del history[index]
    assert find_markers(await thread.load()) == find_markers(history)
    assert find_markers(chat.model_inputs[-1]) == find_markers(history)[:-1]


@with_and_without_checkpointer
@pytest.mark.parametrize("is_batch", [False, True])
@pytest.mark.parametrize("erased", ["cC", "bB", "aA", "aAbBcC", "aC"])
async def test_resent_history_does_not_restore_erased_turns(sqlite_url, checkpointer, is_batch, erased):
    async with Store(sqlite_url) as store:
        agent = await start_echo_agent(store, checkpointer, *("" if is_batch else "ab"))
        thread = store.thread("support-42")
        await agent.ainvoke(make_history(*"aAbBc"), CONFIG)
        for message in await thread.load():
            if message.data["data"]["content"] in erased:
                await thread.erase(message.id)
        for sent in ("aAbBcCd", "aAbBcCdDe"):
            await agent.ainvoke(make_history(*sent), CONFIG)
        assert await load_texts(thread) == [text for text in "aAbBcCdDeE" if text not in erased]


async def test_erased_question_is_not_restored_when_only_replies_have_ids_or_after_prune(store, thread):
    agent = await start_echo_agent(store, lambda: None, *"abc")
    transcript = await thread.load()
    await thread.erase(transcript[2].id)
    history = make_history(*"aAbBcCd")["messages"]
    history[1::2] = [AIMessage(reply.data["data"]["content"], id=reply.id) for reply in transcript[1::2]]
    await agent.ainvoke({"messages": history}, CONFIG)
    assert await load_texts(thread) == list("aABcCdD")
    await thread.pin(transcript[0].id)
    await store.prune(versions_older_than=timedelta(0))
    await agent.ainvoke(make_history(*"aAbBcCdDe"), CONFIG)
    assert await load_texts(thread) == list("aABcCdDeE")


@with_and_without_checkpointer
async def test_resent_history_does_not_undo_a_redaction(store, thread, checkpointer):
    middleware = [PIIMiddleware("email")]
    agent = await start_echo_agent(store, checkpointer, "i am ada@example.com", middleware=middleware)
    redacted = await load_texts(thread)
    await agent.ainvoke(make_history("i am ada@example.com", redacted[1], "b"), CONFIG)
    assert await load_texts(thread) == [*redacted, "b", "B"]


@with_and_without_checkpointer
async def test_regenerate_on_an_inactive_branch_sends_its_question(store, thread, checkpointer):
    agent = await start_echo_agent(store, checkpointer, "a", "b")
    await agent.ainvoke(make_history(*"aAc"), CONFIG)
    await agent.ainvoke(make_history(*"aAb"), CONFIG)
    assert await load_texts(thread) == list("aAbB")
    await agent.ainvoke(make_history("d"), CONFIG)
    assert await load_texts(thread) == list("aAbBdD")
