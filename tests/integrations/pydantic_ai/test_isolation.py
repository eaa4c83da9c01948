"""Runs on a history that was erased from, deleted, branched or handed to a sub-agent."""

from datetime import timedelta

import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import ConversationConflict
from pydantic_ai.messages import (
    ModelRequest,
    ModelResponse,
    NativeToolCallPart,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
)
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from tests.integrations.scripted_chat import FILLER
from threadstore import Compactor, summarize_oldest
from threadstore.integrations.pydantic_ai import ThreadCompaction, ThreadConversations


def make_messages(count=30):
    messages = [
        ModelResponse([TextPart(f"<text {index}> {FILLER}")])
        if index % 2
        else ModelRequest.user_text_prompt(f"<text {index}> {FILLER}")
        for index in range(count)
    ]
    messages[0].parts = [SystemPromptPart("Be kind."), *messages[0].parts]
    return messages


def make_agent(store, prompts, generate_parts=lambda _: [TextPart("Reply")], input_tokens=0, **options):
    """Return an agent that adds the input of its model and of its summarizer to `prompts`."""

    def summarize_messages(request):
        prompts.append(request.prompt)
        return "Summary."

    def generate_reply(messages, _):
        prompts.append(str(messages))
        return ModelResponse(generate_parts(messages), usage=RequestUsage(input_tokens=input_tokens))

    capability = ThreadCompaction(store, Compactor(800, summarize_oldest(summarize_messages, 50)))
    return Agent(FunctionModel(generate_reply), capabilities=[capability], **options)


@pytest.fixture
def conversations(store):
    return ThreadConversations(store)


@pytest.fixture
async def entries(conversations, thread):
    return await conversations.save(Conversation(conversation_id=thread.id, messages=make_messages()))


@pytest.mark.parametrize("index", [0, 3, 29])
async def test_stale_history_sends_and_summarizes_no_erased_message(
    store, thread, conversations, entries, index
):
    conversation, prompts = await conversations.load(thread.id), []
    await thread.erase(entries[index].id)
    for entry in entries[10:14]:
        await thread.pin(entry.id)
    await make_agent(store, prompts).run("Next", conversation=conversation)
    assert "<text 2>" in str(prompts)
    assert f"<text {index}>" not in str(prompts)


async def test_stale_history_does_not_recreate_a_deleted_thread(store, thread, conversations, entries):
    conversation = await conversations.load(thread.id)
    await thread.delete()
    result = await make_agent(store, prompts := []).run("Next", conversation=conversation)
    with pytest.raises(ConversationConflict):
        await conversations.save(result)
    assert len(prompts) > 1
    assert await thread.info() is None


async def test_client_history_stores_no_summary_in_a_deleted_thread_until_the_id_is_reused(store, thread):
    agent = make_agent(store, prompts := [])

    async def run_agent(history):
        prompts.clear()
        await agent.run("Next", message_history=history, conversation_id=thread.id)

    history = make_messages()
    await run_agent(history)
    assert await thread.delete()
    await run_agent(history)
    assert await thread.info() is None
    for new_history in ([], history, history):
        await run_agent(new_history)
    assert len(prompts) == 1  # The last run called no summarizer.


async def test_branch_is_a_branch_of_the_thread_and_outlives_old_versions(
    store, thread, conversations, entries
):
    revision = (await conversations.load(thread.id)).revision
    conversation = await conversations.branch(thread.id, at=28, expected_revision=revision)
    conversation.messages.append(ModelRequest.user_text_prompt("Edited"))
    [edited] = await conversations.save(conversation)
    assert await thread.list_branch_points() == {edited.id: [entries[28].id, edited.id]}
    await store.prune(versions_older_than=timedelta(0))
    await conversations.branch(thread.id, from_entry=entries[-1].id, expected_revision=conversation.revision)
    assert [message.id for message in await thread.load()] == [entry.id for entry in entries]


async def test_sub_agent_with_the_callers_conversation_id_writes_nothing(store, thread):
    async def delegate_task(ctx: RunContext) -> str:
        result = await sub_agent.run("Task", message_history=make_messages(), conversation_id=thread.id)
        return result.output

    def generate_parts(messages):
        return [TextPart("Done")] if len(messages) > 1 else [ToolCallPart("delegate_task")]

    sub_agent = make_agent(store, prompts := [])
    await make_agent(store, [], generate_parts, tools=[delegate_task]).run("Go", conversation_id=thread.id)
    assert len(prompts) > 1
    assert await Compactor.compactions(thread) == []


@pytest.mark.parametrize("has_server_tool", [False, True])
async def test_usage_summed_over_a_server_tool_does_not_calibrate(store, thread, has_server_tool):
    parts = [*[NativeToolCallPart("web_search")] * has_server_tool, TextPart("Reply")]
    await thread.update(title="Chat")
    agent = make_agent(store, [], lambda _: parts, input_tokens=700)
    await agent.run("Go", message_history=make_messages(8), conversation_id=thread.id)
    assert bool(await thread.metadata.namespaces()) != has_server_tool
