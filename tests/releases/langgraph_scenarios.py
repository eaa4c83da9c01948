"""The state that `ThreadMiddleware` keeps in the application's LangGraph checkpointer.

Message ids are fixed, so one checkpointer file matches the threads of both databases.
"""

import json
from contextlib import asynccontextmanager

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langsmith import tracing_context

from tests.releases.compaction_scenarios import CountingSummarizer
from tests.releases.wire_formats import build_text, find_labels
from threadstore import Compactor, summarize_oldest
from threadstore.integrations.langchain import ThreadMiddleware

OWNER = "langgraph"
THREAD_IDS = ("linear", "branched", "resent", "interrupted", "cleared")


def track_parcel() -> str:
    """Return the parcel's location."""
    return "<result 0>"


class ScriptedChatModel(BaseChatModel):
    prompts: list

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        self.prompts.append(find_labels([message.content for message in messages]))
        if "Track" in messages[-1].content:
            reply = AIMessage("", id="call", tool_calls=[{"name": "track_parcel", "args": {}, "id": "call0"}])
        else:
            reply = build_reply(self.prompts[-1][-1].split()[1])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def build_question(turn, repeat_count=10):
    return HumanMessage(build_text("question", turn, repeat_count), id=f"q{turn}")


def build_reply(turn):
    return AIMessage(build_text("answer", turn, 1), id=f"a{turn}")


def build_config(thread_id):
    return {"configurable": {"thread_id": thread_id}}


@asynccontextmanager
async def open_agent(store, checkpointer_path, summarizer):
    """Yield an agent that pauses before its tools, and the list of the labels that its model receives."""
    model = ScriptedChatModel(prompts=[])
    middleware = ThreadMiddleware(store.scoped(OWNER), Compactor(400, summarize_oldest(summarizer, 100)))
    async with AsyncSqliteSaver.from_conn_string(str(checkpointer_path)) as checkpointer:
        agent = create_agent(
            model,
            [track_parcel],
            middleware=[middleware],
            checkpointer=checkpointer,
            interrupt_before=["tools"],
        )
        with tracing_context(enabled=False):
            yield agent, model.prompts


async def send_messages(agent, thread_id, *messages, config=None):
    # One checkpoint per run, instead of one per step, keeps the file small.
    agent_input = {"messages": list(messages)} if messages else None
    return await agent.ainvoke(agent_input, config or build_config(thread_id), durability="exit")


async def populate_langgraph(store, checkpointer_path):
    def build_turns(start, stop):
        return [
            message for turn in range(start, stop) for message in (build_question(turn), build_reply(turn))
        ]

    async with open_agent(store, checkpointer_path, CountingSummarizer("Stored")) as (agent, _):
        # Compacted in its last run, so the state still holds the messages that left the view.
        await send_messages(agent, "linear", *build_turns(0, 5), build_question(5))

        # Time travel makes the state one branch of the transcript, and older messages then leave the state.
        await send_messages(agent, "branched", build_question(0))
        branch_point = (await agent.aget_state(build_config("branched"))).config
        await send_messages(agent, "branched", build_question(50))
        await send_messages(agent, "branched", *build_turns(1, 6), build_question(6), config=branch_point)
        await send_messages(agent, "branched", build_question(7, 1))

        # The checkpointer lost the thread, and the client sent its history again under other ids.
        await send_messages(agent, "resent", *build_turns(0, 1), build_question(1))
        await agent.checkpointer.adelete_thread("resent")
        copies = [each.model_copy(update={"id": f"copy-{each.id}"}) for each in build_turns(0, 2)]
        await send_messages(agent, "resent", *copies, build_question(2))

        await send_messages(agent, "interrupted", HumanMessage("<question 0> Track it.", id="q0"))

        await send_messages(agent, "cleared", *build_turns(0, 5), build_question(5))
        await send_messages(agent, "cleared", build_question(6, 1))


async def resume_langgraph(store, checkpointer_path, summarizer):
    """Take the next turn in each thread, and return what the model, the state and the thread then hold."""
    results = {}
    async with open_agent(store, checkpointer_path, summarizer) as (agent, prompts):
        for thread_id in THREAD_IDS:
            messages = [build_question(99, 1)]
            if thread_id in ("interrupted", "cleared"):
                # Removing messages makes the middleware compare the state with its stored record.
                stored = (await agent.aget_state(build_config(thread_id))).values["messages"]
                removed = stored[-1:] if thread_id == "interrupted" else stored
                messages = [*(RemoveMessage(message.id) for message in removed), *messages]
            state = await send_messages(agent, thread_id, *messages)
            results[thread_id] = {
                "prompt": prompts.pop(),
                "state": [message.id for message in state["messages"]],
                "transcript": [message.id for message in await store.scoped(OWNER).thread(thread_id).load()],
            }
    return results


async def read_sync_field_names(checkpointer_path):
    """Return the JSON keys of the middleware's state, over all checkpoints in the file."""
    async with AsyncSqliteSaver.from_conn_string(str(checkpointer_path)) as checkpointer:
        values = [
            each.checkpoint["channel_values"].get("threadstore") async for each in checkpointer.alist(None)
        ]
    return sorted({name for value in values if value for name in json.loads(value)})
