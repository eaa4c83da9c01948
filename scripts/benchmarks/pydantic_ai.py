"""The scripted chat on the stores and summarizer of `pydantic-ai-harness`, and on threadstore's."""

import os
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from importlib.util import find_spec
from itertools import dropwhile

import asyncpg
from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability, CompactionThreshold
from pydantic_ai.conversation import Conversation
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage, UsageLimits

# Lazy, because `install_peer` may have to install the package first.
lazy from pydantic_ai_harness.compaction import SummarizingCompaction
lazy from pydantic_ai_harness.conversation_store import PostgresConversationStore, SqliteConversationStore

from scripts.benchmarks import framework_comparison as comparison
from scripts.benchmarks.harness import get_sqlite_path
from threadstore import Store
from threadstore.integrations.pydantic_ai import ThreadCompaction, ThreadConversations

# Each release of the harness pins one release of Pydantic AI, so it cannot be a project dependency.
PEER_REQUIREMENT = "pydantic-ai-harness==0.81.0"
MEAN_VIEW_LENGTH = 40
OVERHEAD_TOKENS = 60
"""The tokens of the instructions and the tool schema."""


def install_peer(target_directory):
    # An environment that uv created has no pip.
    pip = [sys.executable, "-m", "pip"] if find_spec("pip") else ["uv", "pip"]
    arguments = ["install", "--quiet", "--no-deps", "--target", target_directory, PEER_REQUIREMENT]
    subprocess.run([*pip, *arguments], check=True)
    sys.path.append(target_directory)


def count_tokens(part):
    """Count four characters as a token, as Pydantic AI does."""
    return len(str(part.args if part.part_kind == "tool-call" else part.content)) // 4


# `FunctionModel` derives the model name, which is stored with every response, from its function's name.
MODEL_NAME = "function:reply:"


async def build_reply(messages, _):
    last_part = messages[-1].parts[-1]
    is_question = last_part.part_kind == "user-prompt"
    turn = comparison.parse_turn_number(last_part.content) if is_question else int(last_part.tool_call_id)
    if is_question and comparison.is_tool_turn(turn):
        reply_part = ToolCallPart("look_up", {"turn": turn}, str(turn))
    else:
        reply_part = TextPart(comparison.build_answer(turn))
    # Both setups measure the budget by this usage. `FunctionModel`'s own estimate omits earlier replies.
    input_tokens = OVERHEAD_TOKENS + sum(count_tokens(part) for message in messages for part in message.parts)
    usage = RequestUsage(input_tokens=input_tokens, output_tokens=count_tokens(reply_part))
    return ModelResponse([reply_part], usage=usage)


def create_chat(conversations, *capabilities):
    agent = Agent(
        FunctionModel(build_reply, model_name=MODEL_NAME),
        instructions=comparison.INSTRUCTIONS,
        tools=[comparison.look_up],
        capabilities=capabilities,
    )

    async def run_turn(question):
        conversation = await conversations.load("chat") or Conversation(conversation_id="chat")
        limits = UsageLimits(request_limit=None)
        await conversations.save(await agent.run(question, conversation=conversation, usage_limits=limits))

    async def load_history():
        return (await conversations.load("chat")).messages

    return comparison.ChatDriver(run_turn, load_history)


@asynccontextmanager
async def open_peer_chat(url, summarizer):
    async def summarize_messages(messages, _):
        prompt = "".join(str(part.content) for message in messages for part in message.parts)
        return ModelResponse([TextPart(summarizer(prompt))])

    compaction = SummarizingCompaction(
        FunctionModel(summarize_messages), keep_tokens=comparison.KEEP_RECENT_TOKENS
    )
    capabilities = CompactionThreshold(tokens=comparison.MAX_TOKENS), compaction
    if url.startswith("sqlite"):
        # Given a path, the peer's store would reconnect for every call, which is slower.
        path = get_sqlite_path(url)
        with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as connection:
            connection.execute("PRAGMA journal_mode=WAL")
            connection.execute("PRAGMA synchronous=FULL")
            yield create_chat(SqliteConversationStore(connection=connection), *capabilities)
    else:
        async with asyncpg.create_pool(url) as pool:
            yield create_chat(PostgresConversationStore(pool), *capabilities)


@asynccontextmanager
async def open_threadstore_chat(url, summarizer):
    async with Store(url) as store:
        yield create_chat(ThreadConversations(store), ThreadCompaction(store, summarizer.create_compactor()))


class BaselineConversations:
    """Passes a run's own objects to the next run without serializing them, which no real store can do."""

    conversation = None

    async def load(self, _):
        return self.conversation

    async def save(self, result):
        self.conversation = result.conversation


class RecentTurnsCapability(AbstractCapability):
    """Sends the whole turns among the last `MEAN_VIEW_LENGTH` messages, without counting their tokens."""

    async def prepare_model_request(self, ctx, request_context):
        recent = request_context.messages[-MEAN_VIEW_LENGTH:]
        whole_turns = dropwhile(lambda message: message.parts[-1].part_kind != "user-prompt", recent)
        return replace(request_context, messages=list(whole_turns))


@asynccontextmanager
async def open_baseline_chat(url, summarizer):
    yield create_chat(BaselineConversations(), RecentTurnsCapability())


async def run_benchmark(session):
    os.environ.update(PYDANTIC_AI_NO_VERSION_CHECK="1", PYDANTIC_AI_NO_BANNER="1")
    if not find_spec("pydantic_ai_harness"):
        install_peer(str(session.directory / "peer"))
    setups = {
        "Their store and SummarizingCompaction": open_peer_chat,
        "threadstore": open_threadstore_chat,
        "Floor: the framework, storing and summarizing nothing": open_baseline_chat,
    }
    await comparison.compare_setups(session, "Pydantic AI", setups)
