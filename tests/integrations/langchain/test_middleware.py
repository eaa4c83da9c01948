"""`ThreadMiddleware`: views, overflow recovery, owners, and interaction with other middleware."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    PIIMiddleware,
    before_agent,
    before_model,
    wrap_model_call,
)
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command

from tests.integrations.langchain.builders import (
    CONFIG,
    make_checkpointed_agent,
    make_history,
    make_input,
    make_support_agent,
    run_turns,
    start_echo_agent,
)
from tests.integrations.scripted_chat import (
    FILLER,
    ScriptedSupportChat,
    find_markers,
    list_chat_markers,
)
from tests.support.langchain_model import ScriptedChatModel, make_tool_call_message
from tests.support.model_server import ModelServer
from threadstore import Compactor, InvalidArgument, RecallTool, Store
from threadstore.integrations import blocking
from threadstore.integrations.langchain import ThreadMiddleware


def make_recall_model(query):
    return ScriptedChatModel(
        reply=lambda messages: (
            AIMessage(messages[-1].content)
            if messages[-1].type == "tool"
            else make_tool_call_message(RecallTool.name, "call", query=query)
        )
    )


@asynccontextmanager
async def open_checkpointer(kind, url):
    if kind != "durable":
        yield InMemorySaver() if kind == "memory" else None
        return
    is_sqlite = url.startswith("sqlite")
    location = url.removeprefix("sqlite:///") + ".saver" * is_sqlite
    async with (AsyncSqliteSaver if is_sqlite else AsyncPostgresSaver).from_conn_string(location) as saver:
        await saver.setup()
        yield saver


@pytest.mark.parametrize("checkpointer", ["none", "memory", "durable"])
async def test_forty_turns_with_tools_a_restart_and_an_overflow(url, checkpointer):
    chat = ScriptedSupportChat()
    chat.overflow_turn = 30
    for turns in (range(20), range(20, 40)):
        async with Store(url) as store, open_checkpointer(checkpointer, url) as saver:
            agent = make_support_agent(
                chat, ThreadMiddleware(store, chat.make_compactor()), checkpointer=saver
            )
            for turn in turns:
                state = await agent.ainvoke(make_input(turn), CONFIG)
            transcript = await store.thread("support-42").load()
    chat.assert_each_message_occurs_once(transcript, 40)
    assert (len(transcript), chat.overflow_count) == (120, 1)
    state_length = len(state["messages"])
    assert (
        state_length == 2 if checkpointer == "none" else len(chat.model_inputs[-1]) - 1 <= state_length < 40
    )
    assert [message.id for message in state["messages"]] == [
        message.id for message in transcript[-state_length:]
    ]


async def test_streamed_run_recovers_from_an_overflow(store, thread):
    chat = ScriptedSupportChat()
    chat.overflow_turn = 6
    agent = make_support_agent(chat, ThreadMiddleware(store, chat.make_compactor()))
    for turn in range(7):
        chunks = [chunk async for chunk, _ in agent.astream(make_input(turn), CONFIG, stream_mode="messages")]
    assert (find_markers(chunks), chat.overflow_count) == (["<result 6>", "<answer 6>"], 1)
    chat.assert_each_message_occurs_once(await thread.load(), 7)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_reported_usage_and_provider_overflow_both_shrink_the_view(sqlite_url):
    with ModelServer() as server:
        model = ChatOpenAI(model="scripted", base_url=f"{server.url}/v1", api_key="unused")
        async with Store(sqlite_url) as store:
            compactor, thread = Compactor(5000), store.thread("support-42")
            agent = create_agent(model, middleware=[ThreadMiddleware(store, compactor)])
            for turn in range(12):
                await agent.ainvoke(make_input(turn), CONFIG)
            assert (await compactor.peek(thread, model="scripted")).tokens > (
                await compactor.peek(thread)
            ).tokens
            server.window = 600
            await agent.ainvoke(make_input(12), CONFIG)
            assert (len(server.refused), len(await thread.load())) == (1, 26)
        await model.root_async_client.close()


async def test_system_prompt_and_tools_count_against_the_budget(store):
    budgets = []
    compactor = Compactor(5000, before_send=lambda view: budgets.append(view.budget))
    model = ScriptedChatModel(reply=lambda _: AIMessage("Hello."))
    large_tool = tool("large", description=FILLER * 10)(lambda: "")
    for options in ({}, {"system_prompt": FILLER * 10}, {"tools": [large_tool]}):
        await create_agent(model, middleware=[ThreadMiddleware(store, compactor)], **options).ainvoke(
            make_input(1), CONFIG
        )
    assert budgets[0] == 5000
    assert max(budgets[1:]) < 4700


async def test_message_removed_by_other_middleware_is_stored_but_not_sent(store, thread):
    @before_model
    def trim_state(state, _):
        if state["messages"][-1].type == "human":
            return {"messages": [RemoveMessage(message.id) for message in state["messages"][:-1]]}

    chat = ScriptedSupportChat()
    agent = make_support_agent(
        chat, ThreadMiddleware(store, chat.make_compactor()), trim_state, checkpointer=InMemorySaver()
    )
    for turn in range(4):
        await agent.ainvoke(make_input(turn), CONFIG)
    assert find_markers(await thread.load()) == list_chat_markers(4)
    assert find_markers(chat.model_inputs[-1]) == ["<question 3>"]


async def test_message_added_to_one_request_is_sent_but_not_stored(store, thread):
    @wrap_model_call
    async def add_reminder(request, handler):
        return await handler(request.override(messages=[*request.messages, HumanMessage("Be brief.")]))

    chat = ScriptedSupportChat()
    agent = make_support_agent(chat, add_reminder, ThreadMiddleware(store, chat.make_compactor()))
    for turn in range(2):
        await agent.ainvoke(make_input(turn), CONFIG)
    assert (find_markers(chat.model_inputs[-1]), chat.model_inputs[-1][-1].content) == (
        list_chat_markers(2)[:-1],
        "Be brief.",
    )
    assert "Be brief." not in str(await thread.load())


async def test_modifying_every_request_summarizes_no_message_twice(store, thread):
    @wrap_model_call
    async def add_reminder(request, handler):
        return await handler(request.override(messages=[*request.messages, HumanMessage("Be brief.")]))

    chat = ScriptedSupportChat()
    agent = make_support_agent(
        chat, add_reminder, ThreadMiddleware(store, chat.make_compactor(800)), checkpointer=InMemorySaver()
    )
    assert len(await run_turns(agent, range(14))) < 24
    chat.assert_each_message_occurs_once(await thread.load(), 14)


async def test_redaction_by_other_middleware_persists_in_later_runs(store):
    chat = ScriptedSupportChat()
    agent = make_support_agent(chat, ThreadMiddleware(store, chat.make_compactor()), PIIMiddleware("email"))
    await agent.ainvoke({"messages": [("user", "<question 1> I am ada@example.com")]}, CONFIG)
    await agent.ainvoke(make_input(3), CONFIG)
    assert find_markers(chat.model_inputs[-1]) == ["<question 1>", "<answer 1>", "<question 3>"]
    assert "ada@example.com" not in str(chat.model_inputs)


@pytest.mark.parametrize("action", ["retry", "replace"])
async def test_reply_discarded_by_other_middleware_is_removed_from_the_transcript(store, thread, action):
    @wrap_model_call
    async def discard_reply(request, handler):
        [reply] = (await handler(request)).result
        if action == "retry":
            return await handler(request)
        return AIMessage(reply.content, tool_calls=reply.tool_calls)

    chat = ScriptedSupportChat()
    agent = make_support_agent(chat, discard_reply, ThreadMiddleware(store, chat.make_compactor()))
    for turn in range(2):
        await agent.ainvoke(make_input(turn), CONFIG)
    assert (find_markers(await thread.load()), len(await thread.load())) == (list_chat_markers(2), 6)
    assert (find_markers(chat.model_inputs[-1]), chat.tool_call_turns) == (list_chat_markers(2)[:-1], [0])


async def test_run_ended_early_by_other_middleware_is_stored(store, thread):
    @before_agent(can_jump_to=["end"])
    def end_run(state, _):
        return {"messages": [AIMessage("<answer 0>")], "jump_to": "end"}

    await run_turns(make_checkpointed_agent(ScriptedSupportChat(), store, end_run), [0, 0])
    assert find_markers(await thread.load()) == ["<question 0>", "<answer 0>"] * 2


async def test_run_interrupted_for_approval_is_stored_once(store, thread):
    chat = ScriptedSupportChat()
    approval = HumanInTheLoopMiddleware({"look_up": True})
    agent = make_support_agent(
        chat, ThreadMiddleware(store, chat.make_compactor()), approval, checkpointer=InMemorySaver()
    )
    await agent.ainvoke(make_input(0), CONFIG)
    assert (len(await thread.load()), chat.tool_call_turns) == (2, [])
    await agent.ainvoke(Command(resume={"decisions": [{"type": "approve"}]}), CONFIG)
    assert (find_markers(await thread.load()), chat.tool_call_turns) == (list_chat_markers(1), [0])


async def test_non_json_values_do_not_fail_the_run(store, thread):
    @tool(response_format="content_and_artifact", return_direct=True)
    def draw_chart():
        """Draw a chart."""
        return "Drawn.", {"png": b"\xff", "figure": object(), "mean": float("nan")}

    middleware = [ThreadMiddleware(store, Compactor(5000))]
    agent = create_agent(
        ScriptedChatModel(reply=lambda _: make_tool_call_message("draw_chart", "call")),
        [draw_chart],
        middleware=middleware,
    )
    await agent.ainvoke({"messages": [("user", "NUL \0 and half \ud83d")]}, CONFIG)
    question, _, result = (message.data["data"] for message in await thread.load())
    assert (question["content"], result["content"]) == ("NUL \0 and half \ud83d", "Drawn.")
    json.dumps(result, allow_nan=False)


async def test_recall_tool_reads_only_the_run_owners_thread(store):
    for owner, code in (("ada", "7731"), ("bob", "9902")):
        await (
            store.scoped(owner)
            .thread("support-42")
            .append({"type": "human", "data": {"content": f"My locker code is {code}."}})
        )
    middleware = ThreadMiddleware(store, Compactor(5000, recall=True), owner=lambda runtime: runtime.context)
    agent = create_agent(make_recall_model("locker"), middleware=[middleware])
    answer = (await agent.ainvoke(make_input(1), CONFIG, context="bob"))["messages"][-1].content
    assert ("9902" in answer, "7731" in answer) == (True, False)
    with pytest.raises(InvalidArgument, match="owner"):
        await agent.ainvoke(make_input(1), CONFIG)
    assert list(await store.threads()) == []


async def test_checkpoint_of_another_owner_is_rejected(store):
    chat = ScriptedSupportChat()
    middleware = ThreadMiddleware(store, chat.make_compactor(), owner=lambda runtime: runtime.context)
    agent = make_support_agent(chat, middleware, checkpointer=InMemorySaver())
    await agent.ainvoke(make_input(1), CONFIG, context="ada")
    with pytest.raises(InvalidArgument, match="another owner"):
        await agent.ainvoke(make_input(3), CONFIG, context="bob")
    assert (len(chat.model_inputs), list(await store.scoped("bob").threads())) == (1, [])


async def test_missing_thread_id_and_sync_call_on_an_async_store_raise_invalid_argument(store):
    agent = make_support_agent(ScriptedSupportChat(), ThreadMiddleware(store, Compactor(5000)))
    with pytest.raises(InvalidArgument, match="thread_id"):
        await agent.ainvoke(make_input(1))
    with pytest.raises(InvalidArgument, match=r"ainvoke.*blocking"):
        agent.invoke(make_input(1), CONFIG)
    assert list(await store.threads()) == []


def test_invoke_works_with_a_blocking_store(url):
    chat = ScriptedSupportChat()
    chat.overflow_turn = 6
    with blocking.Store(url) as store:
        middleware = ThreadMiddleware(store, chat.make_compactor(recall=True))
        agent = make_support_agent(chat, middleware)
        for turn in range(8):
            agent.invoke(make_input(turn), CONFIG)
        chat.assert_each_message_occurs_once(store.thread("support-42").load(), 8)
        state = create_agent(make_recall_model('"question 0"'), middleware=[middleware]).invoke(
            make_input(9), CONFIG
        )
        assert "<question 0>" in state["messages"][-1].content
        with pytest.raises(InvalidArgument, match="Call invoke"):
            asyncio.run(agent.ainvoke(make_input(11), CONFIG))


@pytest.mark.parametrize("sent", ["b", "aAb"])
async def test_thread_in_another_format_raises_invalid_argument(store, thread, sent):
    await thread.append({"role": "user", "content": "a"}, {"role": "assistant", "content": "A"})
    agent = await start_echo_agent(store, lambda: None)
    with pytest.raises(InvalidArgument, match="not in LangChain's format"):
        await agent.ainvoke(make_history(*sent), CONFIG)
