"""`ThreadCompaction`, driven by Pydantic AI's agents and UI adapters."""

import copy
import itertools
import json
import time
from uuid import UUID

import httpx
import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, RunContext, Tool, ToolReturn
from pydantic_ai.conversation import Conversation
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.ui.ag_ui import AGUIAdapter
from pydantic_ai.ui.vercel_ai import VercelAIAdapter
from pydantic_ai.usage import RequestUsage, UsageLimits
from starlette.applications import Starlette
from starlette.routing import Route

from tests.integrations.scripted_chat import (
    FILLER,
    ScriptedSupportChat,
    find_markers,
    list_chat_markers,
    make_question,
)
from tests.support.chats import ScriptedSummarizer
from tests.support.model_server import ModelServer
from threadstore import Compactor, InvalidArgument, RecallTool, Store, summarize_oldest
from threadstore.integrations.pydantic_ai import ThreadCompaction, ThreadConversations


class Note(BaseModel):
    note: str


def make_support_agent(chat, store, compactor=None, **options):
    def get_turn_and_answer(messages):
        return chat.generate_reply(
            messages, ModelHTTPError(400, "scripted", {"code": "context_length_exceeded"})
        )

    async def generate_reply(messages, _):
        turn, answer = get_turn_and_answer(messages)
        return ModelResponse([TextPart(answer) if answer else ToolCallPart("look_up", {"turn": turn})])

    async def stream_reply(messages, _):
        turn, answer = get_turn_and_answer(messages)
        yield answer or {0: DeltaToolCall("look_up", json.dumps({"turn": turn}))}

    capability = ThreadCompaction(store, compactor or chat.make_compactor())
    model = FunctionModel(generate_reply, stream_function=stream_reply)
    return Agent(model, tools=[chat.look_up], capabilities=[capability], **options)


async def run_turn(agent, store, prompt, mode="run", scope=None, **options):
    """Load the conversation, run `agent` on `prompt`, and save the result."""
    conversations = ThreadConversations(store)
    conversation = await conversations.load("support-42") or Conversation(conversation_id="support-42")
    options |= {"conversation": conversation, "usage_limits": UsageLimits(request_limit=None)}
    if mode == "run":
        result = await agent.run(prompt, **options)
    else:
        async with agent.run_stream(prompt, **options) as streamed:
            await streamed.get_output()
        result = streamed.result
    await conversations.save(result.conversation, scope=scope)
    return result


@pytest.fixture
async def server_and_model():
    """A loopback model server, and a model that calls it."""
    with ModelServer() as server:
        provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key="unused")
        yield server, OpenAIChatModel("scripted", provider=provider)
        await provider.client.close()


@pytest.mark.parametrize("mode", ["run", "stream"])
async def test_forty_turns_with_tools_a_restart_and_an_overflow(url, mode):
    chat = ScriptedSupportChat()
    chat.overflow_turn = 30
    for turns in (range(20), range(20, 40)):
        async with Store(url) as store:
            agent = make_support_agent(chat, store, instructions="Be kind.")
            for turn in turns:
                result = await run_turn(agent, store, make_question(turn), mode)
            transcript = await store.thread("support-42").load()
    chat.assert_each_message_occurs_once(transcript, 40)
    assert (len(transcript), chat.overflow_count) == (120, 1)
    assert find_markers(result.all_messages()) == list_chat_markers(40)


async def test_dynamic_system_prompt_does_not_invalidate_summaries(store, thread):
    chat, clock = ScriptedSupportChat(), itertools.count()
    agent = make_support_agent(chat, store)
    agent.system_prompt(dynamic=True)(lambda: f"It is minute {next(clock)}.")
    for turn in range(20):
        await run_turn(agent, store, make_question(turn))
    chat.assert_each_message_occurs_once(await thread.load(), 20)
    assert chat.model_inputs[-1][0].parts[0].content == "It is minute 19."


async def test_provider_overflow_is_recovered(store, server_and_model):
    server, model = server_and_model
    server.window = 600
    agent = Agent(model, capabilities=[ThreadCompaction(store, Compactor(5000))])
    for turn in range(14):
        result = await run_turn(agent, store, make_question(turn))
    assert (len(server.refused), len(result.all_messages())) == (1, 28)


async def test_non_overflow_error_propagates(store):
    def raise_server_error(*_):
        raise ModelHTTPError(500, "scripted")

    with pytest.raises(ModelHTTPError):
        await Agent(
            FunctionModel(raise_server_error), capabilities=[ThreadCompaction(store, Compactor(5000))]
        ).run("Hello.")


async def test_instruction_update_is_sent_after_its_message_is_compacted(store, server_and_model):
    server, model = server_and_model
    agent = Agent(model, deps_type=str, capabilities=[ThreadCompaction(store, Compactor(600))])
    agent.instructions(name="plan", on_change="append")(lambda ctx: f"The plan is {ctx.deps}.")
    for turn in range(16):
        await run_turn(agent, store, make_question(turn), deps="gold" if turn else "basic")
    sent = str(server.accepted[-1]["messages"])
    assert "<question 1>" not in sent
    assert sent.rindex("The plan is gold.") > sent.rfind("The plan is basic.")


async def test_instructions_and_tools_count_once_and_usage_calibrates(store):
    budgets = []
    compactor = Compactor(5000, before_send=lambda view: budgets.append(view.budget))

    async def measure_budgets(id, input_tokens, **options):
        model = FunctionModel(
            lambda *_: ModelResponse([TextPart("Hi.")], usage=RequestUsage(input_tokens=input_tokens))
        )
        agent = Agent(model, capabilities=[ThreadCompaction(store, compactor)], **options)
        first = await agent.run("Hello.", conversation_id=id)
        await agent.run("Hello.", message_history=first.all_messages())
        return budgets[-2:]

    assert (await measure_budgets("plain", 1)) == [5000, 5000]
    assert 4400 < min(await measure_budgets("instructions", 1, instructions=FILLER * 10)) < 4700
    assert (
        max(
            await measure_budgets("tools", 1, tools=[Tool(lambda: "", name="large", description=FILLER * 10)])
        )
        < 4700
    )
    before, after = await measure_budgets("usage", 1000)
    assert after < 4100 < before


@pytest.mark.parametrize("index", [0, 3, 8])
async def test_pinned_message_remains_in_the_view_until_unpinned(store, thread, index):
    chat = ScriptedSupportChat()
    agent = make_support_agent(chat, store, Compactor(1500), system_prompt="Be kind.")

    async def run_turns_and_inspect_view(turns):
        for turn in turns:
            await run_turn(agent, store, make_question(turn))
        return [str(chat.model_inputs[-1]).count(text[:20]), "<question 4>" in str(chat.model_inputs[-1])]

    for turn in range(3):
        await run_turn(agent, store, make_question(turn))
    [message] = await thread.slice(index, index + 1)
    text = message.data["parts"][-1]["content"]
    await thread.pin(message.id)
    assert await run_turns_and_inspect_view(range(3, 16)) == [1, False]
    await thread.unpin(message.id)
    assert await run_turns_and_inspect_view(range(16, 28)) == [0, False]


@pytest.mark.parametrize("result", [{"note": "old"}, Note(note="old")])
async def test_message_mutated_in_place_is_measured_again(store, result):
    def generate_reply(messages, _):
        request_sizes.append(len(str(messages)))
        return ModelResponse([ToolCallPart("read_note", {}) if len(request_sizes) < 4 else TextPart("Done.")])

    def read_note(ctx: RunContext):
        if len(request_sizes) == 3:
            content = ctx.messages[2].parts[0].content
            (content if isinstance(content, dict) else vars(content))["note"] = FILLER * 1000
        return copy.copy(result)

    request_sizes = []
    agent = Agent(
        FunctionModel(generate_reply),
        tools=[read_note],
        capabilities=[ThreadCompaction(store, Compactor(2000))],
    )
    await agent.run("Read.", conversation_id="a")
    assert request_sizes[-1] < len(FILLER) * 100


async def test_non_json_tool_metadata_does_not_fail_the_run(store):
    figure = object()

    def generate_reply(messages, _):
        return ModelResponse([ToolCallPart("draw", {}) if len(messages) == 1 else TextPart("Drawn.")])

    draw_tool = Tool(lambda: ToolReturn("Done.", metadata=figure), name="draw")
    agent = Agent(
        FunctionModel(generate_reply),
        tools=[draw_tool],
        capabilities=[ThreadCompaction(store, Compactor(5000))],
    )
    result = await agent.run("Draw it.")
    assert (result.output, result.all_messages()[2].parts[0].metadata) == ("Drawn.", figure)


def make_recall_agent(store, **options):
    def generate_reply(messages, _):
        last = messages[-1].parts[-1]
        if last.content == "Recall.":
            return ModelResponse([ToolCallPart(RecallTool.name, {"query": "locker"})])
        return ModelResponse([TextPart(last.content if last.part_kind == "tool-return" else "Noted.")])

    capability = ThreadCompaction(store, Compactor(5000, recall=True), **options)
    return Agent(FunctionModel(generate_reply), capabilities=[capability])


async def test_recall_tool_reads_only_the_run_owners_thread(store):
    agent = make_recall_agent(store, owner=lambda ctx: ctx.deps)
    for owner, code in (("ada", "7731"), ("bob", "9902")):
        await run_turn(agent, store.scoped(owner), f"My locker code is {code}.", deps=owner)
    answer = (await run_turn(agent, store.scoped("bob"), "Recall.", deps="bob")).output
    assert ("code is 9902" in answer, "code is 7731" in answer) == (True, False)
    with pytest.raises(InvalidArgument, match="owner"):
        await agent.run("Hello.")
    assert list(await store.threads()) == []


async def test_recall_tool_does_not_read_another_scopes_conversation(store):
    agent = make_recall_agent(store)
    await run_turn(agent, store, "My locker code is 7731.", scope="ada")
    assert "7731" not in (await agent.run("Recall.", conversation_id="support-42")).output


def make_ag_ui_request(turn):
    message = {"id": f"m{turn}", "role": "user", "content": make_question(turn)}
    empty_fields = {"state": {}, "tools": [], "context": [], "forwardedProps": {}}
    return {"threadId": "support-42", "runId": f"run-{turn}", "messages": [message], **empty_fields}


def make_vercel_request(turn):
    message = {"id": f"m{turn}", "role": "user", "parts": [{"type": "text", "text": make_question(turn)}]}
    return {"trigger": "submit-message", "id": "support-42", "messages": [message]}


@pytest.mark.parametrize(
    ("adapter", "make_body"), [(AGUIAdapter, make_ag_ui_request), (VercelAIAdapter, make_vercel_request)]
)
async def test_ui_adapters_work_with_the_capability_and_the_store(store, thread, adapter, make_body):
    chat = ScriptedSupportChat()
    chat.overflow_turn = 6
    agent = make_support_agent(chat, store)

    async def handle_request(request):
        return await adapter.dispatch_request(
            request,
            agent=agent,
            conversation_store=ThreadConversations(store),
            conversation_scope=request.path_params["user"],
        )

    transport = httpx.ASGITransport(Starlette(routes=[Route("/{user}", handle_request, methods=["POST"])]))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        for turn in range(10):
            assert f"<answer {turn}>" in (await client.post("/ada", json=make_body(turn))).text
        assert (await client.post("/bob", json=make_body(11))).status_code == 404
    chat.assert_each_message_occurs_once(await thread.load(), 10)
    assert chat.overflow_count == 1


async def test_anonymous_run_compacts_without_creating_a_thread(store):
    def generate_reply(messages, _):
        request_lengths.append(len(messages))
        part = ToolCallPart("read", {}) if len(request_lengths) % 20 else TextPart("Done.")
        return ModelResponse([part], usage=RequestUsage(input_tokens=900))

    request_lengths, summarize = [], ScriptedSummarizer()
    capability = ThreadCompaction(store, Compactor(2000, summarize_oldest(summarize)))
    tool = Tool(lambda: FILLER * 3, name="read")
    agent = Agent(FunctionModel(generate_reply), tools=[tool], capabilities=[capability])
    await agent.run("Read.")
    assert 0 < len(summarize.requests) < 10
    assert list(await store.threads()) == []
    conversation = Conversation()
    await agent.run("Read.", conversation=conversation)
    assert [info.id for info in await store.threads()] == [conversation.conversation_id]


@pytest.mark.parametrize("conversation_id", [None, "new"])
async def test_anonymous_run_summaries_are_reused_by_the_next_run(store, conversation_id):
    chat, history = ScriptedSupportChat(), []
    for turn in range(1, 40, 2):
        history += [ModelRequest.user_text_prompt(make_question(turn)), ModelResponse([TextPart(FILLER)])]
    agent = make_support_agent(chat, store)
    result = await agent.run(make_question(41), message_history=history, conversation_id=conversation_id)
    await agent.run(make_question(43), message_history=result.all_messages())
    await make_support_agent(chat, store).run(
        make_question(45), message_history=result.all_messages(), conversation_id=result.conversation_id
    )
    assert set(chat.summarized.values()) == {1}


async def test_anonymous_run_summary_is_not_stored_if_a_summarized_message_is_missing(store):
    chat, history = ScriptedSupportChat(), []
    for turn in range(1, 40, 2):
        history += [ModelRequest.user_text_prompt(make_question(turn)), ModelResponse([TextPart(FILLER)])]
    agent = make_support_agent(chat, store, Compactor(1500, summarize_oldest(lambda _: "The secret.")))
    result = await agent.run(make_question(41), message_history=history)
    await agent.run(make_question(43), message_history=result.new_messages())
    assert "secret" not in str(
        await store.thread(result.conversation_id).metadata.items("threadstore.checkpoints")
    )


def make_uuid7(seconds):
    return str(UUID(int=int(seconds * 1000) << 80 | 0x7000_8000 << 48))


async def test_conversation_id_from_a_skewed_clock_is_not_treated_as_anonymous(store):
    chat, history, now = ScriptedSupportChat(), [], time.time()
    agent, id = make_support_agent(chat, store), make_uuid7(now + 12.5)
    for turn in range(16):
        result = await agent.run(
            make_question(turn), message_history=history, conversation_id=id, run_id=make_uuid7(now + turn)
        )
        history = result.all_messages()
    assert set(chat.summarized.values()) == {1}
