"""`CompactingModel` and `recall_tool`, driven by the SDK's runner."""

import json
import re
from collections import Counter

import pytest
from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    RunConfig,
    RunState,
    Usage,
    function_tool,
    handoff,
)
from agents.extensions.handoff_filters import remove_all_tools
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai import AsyncOpenAI
from openai.types.responses import Response, ResponseCreatedEvent

from tests.integrations.openai_agents.builders import (
    FILLER,
    fill_thread,
    make_overflow_error,
    make_scripted_model,
    run_agent,
)
from tests.integrations.scripted_chat import ScriptedSupportChat, make_question
from tests.support.chats import make_user_message
from tests.support.model_server import ModelServer
from threadstore import Compactor, ContextTooLarge, Message, Store, summarize_oldest
from threadstore.integrations.openai_agents import CompactingModel, ThreadSession, recall_tool


@pytest.mark.parametrize(("streamed", "session_has_compactor"), [(False, True), (True, True), (False, False)])
async def test_forty_turns_with_tools_a_restart_and_an_overflow(url, streamed, session_has_compactor):
    tool_call_turns, summarized, rejected_sizes, window = [], [], [], [10**6]

    @function_tool
    def look_up(turn: int) -> str:
        """Look up an order."""
        tool_call_turns.append(turn)
        if turn == 30:
            window[0] = 500
        return f"<result {turn}> {FILLER}"

    def generate_step(call):
        if (size := len(json.dumps(call.input)) // 4) > window[0]:
            rejected_sizes.append(size)
            window[0] = 10**6
            raise make_overflow_error(size * 3 // 4, size)
        assert size < 3000
        turn = int(re.findall(r"<question (\d+)>", json.dumps(call.input))[-1])
        if call.input[-1].get("role") == "user":
            output = function_call("look_up", {"turn": turn}, call_id=f"call-{turn}", item_id="__fake_id__")
        else:
            output = assistant_message(f"<answer {turn}> {FILLER}", item_id="__fake_id__")
        return ModelStep([output], Usage(requests=1, input_tokens=size))

    async def summarize(request):
        summarized.extend(re.findall(r"<\w+ \d+>", json.dumps(request.messages)))
        return "They talked about parcels."

    for turns in (range(20), range(20, 40)):
        async with Store(url) as store:
            thread, compactor = store.thread("support-42"), Compactor(2000, summarize_oldest(summarize))
            for turn in turns:
                session = ThreadSession(thread, compactor if session_has_compactor else None)
                model = CompactingModel(
                    ScriptedModel([ModelStep.respond(generate_step)] * 3), session, compactor
                )
                agent = Agent("shop", instructions="Be brief.", model=model, tools=[look_up])
                result = await run_agent(agent, f"<question {turn}> {FILLER}", session, streamed)
                assert result.final_output.startswith(f"<answer {turn}>")
            transcript = [message.data for message in await thread.load()]
            view = await compactor.peek(thread)

    expected_markers = [f"<{kind} {turn}>" for turn in range(40) for kind in ("question", "result", "answer")]
    assert re.findall(r"<\w+ \d+>", json.dumps(transcript)) == expected_markers
    assert len(transcript) == 160
    assert tool_call_turns == list(range(40))
    assert len(rejected_sizes) == 1
    assert summarized + re.findall(r"<\w+ \d+>", json.dumps(view.messages)) == expected_markers
    assert len(summarized) > 90


@pytest.mark.parametrize("model_class", [OpenAIResponsesModel, OpenAIChatCompletionsModel])
@pytest.mark.parametrize("streamed", [False, True])
async def test_openai_client_recovers_from_an_overflow(thread, model_class, streamed):
    await fill_thread(thread)
    with ModelServer(window=1000) as server:
        async with AsyncOpenAI(base_url=server.url, api_key="unused") as client:
            session = ThreadSession(thread, Compactor(None))
            agent = Agent("shop", model=CompactingModel(model_class("scripted", client), session))
            for _ in range(2):
                assert (await run_agent(agent, "Well?", session, streamed)).final_output == server.text
    assert (len(server.refused), len(server.accepted)) == (1, 2)
    assert len(await thread.load()) == 44


async def test_overflow_after_response_created_is_retried_without_duplicate_events(thread):
    async def raise_overflow(_):
        yield ResponseCreatedEvent(
            type="response.created", sequence_number=0, response=Response.model_construct(id="rejected")
        )
        raise make_overflow_error(1000, 2000)

    await fill_thread(thread)
    session = ThreadSession(thread, Compactor(None))
    agent = Agent(
        "shop", model=CompactingModel(make_scripted_model(ModelStep.stream(raise_overflow), "Fine."), session)
    )
    result = await run_agent(agent, "Well?", session, streamed=True)
    assert (result.final_output, result.event_types.count("response.created")) == ("Fine.", 1)


@pytest.mark.parametrize("streamed", [False, True])
async def test_other_errors_propagate_and_a_second_overflow_is_final(thread, streamed):
    await fill_thread(thread)
    session = ThreadSession(thread, Compactor(None))
    model = make_scripted_model(
        KeyError("broken"), make_overflow_error(1000, 2000), make_overflow_error(500, 900)
    )
    agent = Agent("shop", model=CompactingModel(model, session))
    for expected in (KeyError, ContextTooLarge):
        with pytest.raises(expected):
            await run_agent(agent, "Well?", session, streamed)
    model.assert_complete()


async def test_instructions_schemas_and_usage_count_against_the_budget(thread):
    budgets = []
    compactor = Compactor(5000, before_send=lambda view: budgets.append(view.budget))
    session = ThreadSession(thread, compactor)
    high_usage_step = ModelStep([assistant_message("Fine.")], Usage(requests=1, input_tokens=1500))
    agent = Agent(
        "shop", model=CompactingModel(make_scripted_model(*["Fine."] * 4, high_usage_step, "Fine."), session)
    )
    other_agent = Agent("other", handoff_description=FILLER)
    variants = [
        {},
        {"instructions": FILLER},
        {"tools": [recall_tool(thread)]},
        {"handoffs": [other_agent]},
        {},
        {},
    ]
    for overrides in variants:
        await run_agent(agent.clone(**overrides), FILLER, session)
    assert [budget < 4970 for budget in budgets] == [False, True, True, True, False, True]


async def test_model_receives_the_output_of_an_input_filter(thread):
    def redact_input(data):
        for item in data.model_data.input:
            item["content"][0]["text"] = "redacted"
        return data.model_data

    secret = make_user_message([{"type": "input_text", "text": "secret"}])
    await thread.append(secret)
    session, model = ThreadSession(thread, Compactor(2000)), make_scripted_model("Fine.")
    config = RunConfig(model=CompactingModel(model, session), call_model_input_filter=redact_input)
    await run_agent(Agent("shop"), [secret], session, run_config=config)
    assert model.last_call.input == [make_user_message([{"type": "input_text", "text": "redacted"}])] * 2


async def test_handoff_input_filter_is_applied(thread):
    await fill_thread(thread)
    session = ThreadSession(thread, Compactor(1000))
    refunds_model = make_scripted_model("Refunded.")
    refunds_agent = Agent("refunds", model=CompactingModel(refunds_model, session))
    first_model = CompactingModel(
        make_scripted_model([function_call("transfer_to_refunds", {}, call_id="c1")]), session
    )
    await run_agent(
        Agent("shop", model=first_model, handoffs=[handoff(refunds_agent, input_filter=remove_all_tools)]),
        "Hi",
        session,
    )
    assert refunds_model.last_call.input[-1] == make_user_message("Hi")
    assert len(refunds_model.last_call.input) < 25


@pytest.mark.parametrize("write_phase", ["tool", "overflow"])
async def test_view_excludes_messages_written_by_a_concurrent_run(thread, write_phase):
    await thread.append(Message(make_user_message("Keep this."), pinned=True))
    await fill_thread(thread)

    @function_tool
    async def append_concurrently() -> str:
        await thread.append(make_user_message("Another run's question"))
        return "done"

    async def raise_overflow(_):
        await thread.append(make_user_message("Another run's question"))
        raise make_overflow_error(400, 900)

    step = (
        [function_call("append_concurrently", {}, call_id="c1")]
        if write_phase == "tool"
        else ModelStep.respond(raise_overflow)
    )
    session, model = ThreadSession(thread, Compactor(1500)), make_scripted_model(step, "Fine.")
    await run_agent(
        Agent("shop", model=CompactingModel(model, session), tools=[append_concurrently]), "Mine", session
    )
    sent = model.last_call.input
    assert make_user_message("Another run's question") not in sent
    assert make_user_message("Mine") in sent
    assert make_user_message("Keep this.") in sent
    assert len(sent) < 30


async def test_runner_metadata_keys_are_not_sent(thread):
    await thread.append({**make_user_message("Hello"), "created_by": "someone"})
    session, model = ThreadSession(thread, Compactor(2000)), make_scripted_model("Fine.")
    await run_agent(Agent("shop", model=CompactingModel(model, session)), "Well?", session)
    assert model.last_call.input == [make_user_message("Hello"), make_user_message("Well?")]


async def test_input_is_unchanged_with_server_side_history(thread):
    model, result = (
        make_scripted_model("Fine."),
        {"type": "function_call_output", "call_id": "c1", "output": "done"},
    )
    agent = Agent("shop", model=CompactingModel(model, thread, Compactor(2000)))
    await run_agent(agent, [result], None, previous_response_id="resp_1")
    assert model.last_call.input == [result]


async def test_summaries_are_reused_without_a_session(thread):
    summaries = Counter()
    compactor = Compactor(1500, summarize_oldest(lambda request: summaries.update(["count"]) or "Parcels."))
    agent = Agent("shop", model=CompactingModel(make_scripted_model("One.", "Two."), thread, compactor))
    first_result = await run_agent(
        agent, [make_user_message(f"{number} {FILLER}") for number in range(35)], None
    )
    summary_count = summaries["count"]
    await run_agent(agent, [*first_result.to_input_list(), make_user_message("More?")], None)
    assert summaries["count"] == summary_count > 0


@pytest.mark.parametrize("session_has_compactor", [True, False])
@pytest.mark.parametrize("compacts_while_paused", [False, True])
async def test_run_resumed_after_an_approval_summarizes_no_message_twice(
    thread, session_has_compactor, compacts_while_paused
):
    chat = ScriptedSupportChat()
    compactor, tool = chat.make_compactor(800), function_tool(chat.look_up, needs_approval=True)

    def generate_step(call):
        turn, answer = chat.generate_reply(call.input, RuntimeError("prompt is too long"))
        tool_call = function_call("look_up", {"turn": turn}, call_id=f"call-{turn}")
        return ModelStep([assistant_message(answer) if answer else tool_call])

    def create_agent_and_session():
        session = ThreadSession(thread, compactor if session_has_compactor else None)
        model = CompactingModel(ScriptedModel([ModelStep.respond(generate_step)] * 2), session, compactor)
        return Agent("shop", model=model, tools=[tool]), session

    for turn in range(16):
        agent, session = create_agent_and_session()
        result = await run_agent(agent, make_question(turn), session)
        if result.interruptions:
            if compacts_while_paused and turn % 4 == 2:
                await compactor.compact(thread)
                chat.overflow_turn = turn
            agent, session = create_agent_and_session()
            state = await RunState.from_json(agent, result.to_state().to_json())
            state.approve(state.get_interruptions()[0])
            await run_agent(agent, state, session)
    chat.assert_each_message_occurs_once(await thread.load(), 16)


async def test_recall_tool_finds_messages_outside_the_view(thread):
    await thread.append(make_user_message("My locker code is zebra-7731."))
    await fill_thread(thread)
    model = make_scripted_model(
        [function_call(recall_tool(thread).name, {"query": "locker"}, call_id="c1")], "Found."
    )
    session = ThreadSession(thread, Compactor(1500, recall=True))
    agent = Agent("shop", model=CompactingModel(model, session), tools=[recall_tool(thread)])
    await run_agent(agent, "What was it?", session)
    assert ["zebra-7731" in json.dumps(call.input) for call in model.calls] == [False, True]
