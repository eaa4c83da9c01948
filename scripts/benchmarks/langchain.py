"""The scripted chat on LangGraph's savers with `SummarizationMiddleware`, and on `ThreadMiddleware`."""

from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import takewhile

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, SummarizationMiddleware
from langchain_core.messages import AIMessage, RemoveMessage, messages_from_dict
from langchain_core.messages.utils import count_tokens_approximately
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from scripts.benchmarks import framework_comparison as comparison
from scripts.benchmarks.harness import get_sqlite_path
from tests.support.langchain_model import ScriptedChatModel, make_tool_call_message
from threadstore import Store
from threadstore.integrations.langchain import ThreadMiddleware

CONFIG = {"configurable": {"thread_id": "chat"}}


def build_reply(messages):
    last = messages[-1]
    turn = int(last.tool_call_id) if last.type == "tool" else comparison.parse_turn_number(last.text)
    if last.type == "human" and comparison.is_tool_turn(turn):
        return make_tool_call_message("look_up", str(turn), turn=turn)
    return AIMessage(comparison.build_answer(turn))


def count_tokens(message):
    """Count as `SummarizationMiddleware` does."""
    return count_tokens_approximately(messages_from_dict([message]) if "data" in message else [message])


def create_chat(middleware, saver):
    agent = create_agent(
        ScriptedChatModel(reply=build_reply),
        [comparison.look_up],
        system_prompt=comparison.INSTRUCTIONS,
        middleware=[middleware],
        checkpointer=saver,
    )
    return comparison.ChatDriver(
        run_turn=lambda question: agent.ainvoke({"messages": [("user", question)]}, CONFIG),
        load_history=lambda: agent.aget_state(CONFIG),
    )


@asynccontextmanager
async def open_saver(url):
    is_sqlite = url.startswith("sqlite")
    saver_class = AsyncSqliteSaver if is_sqlite else AsyncPostgresSaver
    async with saver_class.from_conn_string(get_sqlite_path(url)) as saver:
        await saver.setup()
        if is_sqlite:
            assert list(await saver.conn.execute_fetchall("PRAGMA synchronous")) == [(2,)]
        yield saver


@asynccontextmanager
async def open_peer_chat(url, summarizer):
    def summarize_messages(messages):
        return AIMessage(summarizer("".join(message.text for message in messages)))

    middleware = SummarizationMiddleware(
        ScriptedChatModel(reply=summarize_messages),
        trigger=("tokens", comparison.MAX_TOKENS),
        keep=("tokens", comparison.KEEP_RECENT_TOKENS),
    )
    async with open_saver(url) as saver:
        yield create_chat(middleware, saver)


@asynccontextmanager
async def open_threadstore_chat(url, summarizer, use_checkpointer=False, latest_state=None):
    """Yield the chat on `ThreadMiddleware`. Each turn's final state is copied to `latest_state`, if given."""
    async with Store(url) as store, AsyncExitStack() as stack:
        saver = await stack.enter_async_context(open_saver(url)) if use_checkpointer else None
        chat = create_chat(ThreadMiddleware(store, summarizer.create_compactor(count_tokens)), saver)

        async def run_recorded_turn(question):
            latest_state.update(await chat.run_turn(question))

        run_turn = chat.run_turn if latest_state is None else run_recorded_turn
        yield comparison.ChatDriver(run_turn, store.thread("chat").load)


class BaselineMiddleware(AgentMiddleware):
    """Has the hooks of `ThreadMiddleware`, but only trims the state to the length of `latest_state`."""

    def __init__(self, latest_state):
        self.latest_state = latest_state

    async def abefore_agent(self, state, runtime):
        return None

    async def abefore_model(self, state, runtime):
        first_content = self.latest_state["messages"][0].content
        older = list(takewhile(lambda message: message.content != first_content, state["messages"]))
        return {"messages": [RemoveMessage(message.id) for message in older]} if older else None

    async def awrap_model_call(self, request, handler):
        return await handler(request)

    async def aafter_agent(self, state, runtime):
        return None


@asynccontextmanager
async def open_baseline_chat(url, summarizer, latest_state):
    async with open_saver(url) as saver:
        yield create_chat(BaselineMiddleware(latest_state), saver)


async def run_benchmark(session):
    latest_state = {}
    setups = {
        "LangGraph's saver and SummarizationMiddleware": open_peer_chat,
        "threadstore": open_threadstore_chat,
        "threadstore beside LangGraph's saver": partial(
            open_threadstore_chat, use_checkpointer=True, latest_state=latest_state
        ),
        "Floor: that saver, hooks and state, with no store": partial(
            open_baseline_chat, latest_state=latest_state
        ),
    }
    peer_setup, _, setup, baseline_setup = setups
    goal = comparison.TurnGoal("A LangChain turn beside a checkpointer", setup, [peer_setup], baseline_setup)
    await comparison.compare_setups(session, "LangChain", setups, goal)
