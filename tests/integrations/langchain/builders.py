"""Agents and inputs that the LangChain tests share."""

import pytest
from langchain.agents import create_agent
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver

from tests.integrations.scripted_chat import make_question
from tests.support.langchain_model import ScriptedChatModel, make_tool_call_message
from threadstore import Compactor
from threadstore.integrations.langchain import ThreadMiddleware

CONFIG = {"configurable": {"thread_id": "support-42"}}
with_and_without_checkpointer = pytest.mark.parametrize("checkpointer", [lambda: None, InMemorySaver])


def make_input(turn):
    return {"messages": [("user", make_question(turn))]}


def make_support_agent(chat, *middleware, **options):
    def generate_reply(messages):
        turn, answer = chat.generate_reply(messages, ContextOverflowError("The prompt is too long."))
        return AIMessage(answer) if answer else make_tool_call_message("look_up", f"call-{turn}", turn=turn)

    return create_agent(
        ScriptedChatModel(reply=generate_reply), [chat.look_up], middleware=middleware, **options
    )


def make_checkpointed_agent(chat, store, *middleware, budget=800, **options):
    thread_middleware = ThreadMiddleware(store, chat.make_compactor(budget))
    return make_support_agent(
        chat, thread_middleware, *middleware, **{"checkpointer": InMemorySaver(), **options}
    )


async def run_turns(agent, turns, config=CONFIG):
    for turn in turns:
        state = await agent.ainvoke(make_input(turn), config)
        config = CONFIG
    return state["messages"]


def make_history(*texts):
    """Return an agent input without message ids. Uppercase texts are assistant messages."""
    return {"messages": [("assistant" if text.isupper() else "user", text) for text in texts]}


async def load_texts(thread):
    return [message.data["data"]["content"] for message in await thread.load()]


async def start_echo_agent(store, checkpointer, *questions, middleware=()):
    """Return an agent that echoes in uppercase, after sending it each question with the full history."""
    model = ScriptedChatModel(reply=lambda messages: AIMessage(messages[-1].content.upper()))
    middleware = [ThreadMiddleware(store, Compactor(5000)), *middleware]
    agent, history = create_agent(model, middleware=middleware, checkpointer=checkpointer()), []
    for text in questions:
        await agent.ainvoke(make_history(*history, text), CONFIG)
        history += [text, text.upper()]
    return agent
