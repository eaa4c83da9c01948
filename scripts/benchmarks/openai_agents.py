"""The scripted chat on the Agents SDK's sessions, with and without its compaction, and on `ThreadSession`."""

import json
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

from agents import (
    Agent,
    Model,
    ModelResponse,
    OpenAIResponsesCompactionSession,
    Runner,
    SessionABC,
    Usage,
    function_tool,
)
from agents.testing import assistant_message, function_call

from scripts.benchmarks import framework_comparison as comparison
from scripts.benchmarks.peer_sessions import open_peer_store
from threadstore import Store
from threadstore.integrations.openai_agents import CompactingModel, ThreadSession

TOOLS = [function_tool(comparison.look_up)]


class MockModel(Model):
    """Replaces the SDK's `ScriptedModel`, whose deep copy of each input would dominate a turn."""

    async def get_response(self, system_instructions, input, *_, **__):
        question = next(item for item in reversed(input) if item.get("role") == "user")
        turn = comparison.parse_turn_number(question["content"])
        if comparison.is_tool_turn(turn) and input[-1].get("role") == "user":
            output = function_call("look_up", {"turn": turn}, call_id=f"call_{turn}")
        else:
            output = assistant_message(comparison.build_answer(turn), item_id=f"msg_{turn}")
        return ModelResponse([output], Usage(requests=1), f"resp_{turn}")

    def stream_response(self, *_, **__):
        raise NotImplementedError


def run_agent(model, agent_session, question):
    agent = Agent("shop", instructions=comparison.INSTRUCTIONS, model=model, tools=TOOLS)
    return Runner.run(agent, question, session=agent_session)


def count_tokens(items):
    return len(json.dumps(items)) // 4


def create_compaction_session(peer_session, summarizer):
    async def compact_input(*, input, **_):
        """Mock `responses.compact`, which keeps the user's messages and adds one opaque item."""
        kept = [item for item in input if item.get("role") == "user"]
        while count_tokens(kept) > comparison.KEEP_RECENT_TOKENS:
            del kept[0]
        compaction_item = {"type": "compaction", "encrypted_content": summarizer(json.dumps(input))}
        return SimpleNamespace(output=[*kept, compaction_item], usage=None)

    def is_over_budget(context):
        return count_tokens(context["session_items"]) > comparison.MAX_TOKENS

    return OpenAIResponsesCompactionSession(
        peer_session.session_id,
        peer_session,
        client=SimpleNamespace(responses=SimpleNamespace(compact=compact_input)),
        compaction_mode="input",
        should_trigger_compaction=is_over_budget,
    )


@asynccontextmanager
async def open_peer_chat(url, summarizer, use_compaction):
    async with open_peer_store(url) as create_peer_session:
        peer_session = await create_peer_session("chat")
        if use_compaction:
            peer_session = create_compaction_session(peer_session, summarizer)
        yield comparison.ChatDriver(partial(run_agent, MockModel(), peer_session), peer_session.get_items)


@asynccontextmanager
async def open_threadstore_chat(url, summarizer, baseline_session):
    compactor = summarizer.create_compactor(count_tokens)
    async with Store(url) as store:

        async def run_turn(question):
            thread_session = ThreadSession(store.thread("chat"), compactor)
            result = await run_agent(CompactingModel(MockModel(), thread_session), thread_session, question)
            baseline_session.items = result.input[:-1]

        yield comparison.ChatDriver(run_turn, ThreadSession(store.thread("chat")).get_items)


class BaselineSession(SessionABC):
    """Stores nothing, and gives the runner the items that `ThreadSession` gave it in the same turn."""

    session_id = "chat"
    _preserves_history_on_append = True

    def __init__(self):
        self.items = []

    async def get_items(self, limit=None):
        return self.items

    async def add_items(self, items):
        pass

    async def pop_item(self):
        raise NotImplementedError

    clear_session = pop_item


@asynccontextmanager
async def open_baseline_chat(url, summarizer, baseline_session):
    yield comparison.ChatDriver(partial(run_agent, MockModel(), baseline_session), baseline_session.get_items)


async def run_benchmark(session):
    baseline_session = BaselineSession()
    setups = {
        "Its session, never compacted": partial(open_peer_chat, use_compaction=False),
        "Its compaction session": partial(open_peer_chat, use_compaction=True),
        "threadstore": partial(open_threadstore_chat, baseline_session=baseline_session),
        "Floor: the runner on our view, with no store": partial(
            open_baseline_chat, baseline_session=baseline_session
        ),
    }
    *peer_setups, setup, baseline_setup = setups
    goal = comparison.TurnGoal("A turn inside the Agents SDK", setup, peer_setups, baseline_setup)
    await comparison.compare_setups(session, "openai-agents", setups, goal)
