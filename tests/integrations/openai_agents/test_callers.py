"""The contract for the private name of the Agents SDK that `callers.py` relies on."""

import pytest
from agents import Agent, function_tool
from agents.run_internal.guardrails import _input_guardrail_tool_gate
from agents.testing import function_call

from tests.integrations.openai_agents.builders import make_scripted_model, run_agent


@pytest.mark.parametrize("streamed", [False, True])
async def test_gate_of_an_as_tool_run_refers_to_the_gate_of_its_caller(streamed):
    @function_tool
    async def record_gate() -> str:
        gates.append(_input_guardrail_tool_gate.get())
        return "Recorded."

    gates = []
    sub_model = make_scripted_model([function_call("record_gate", {}, call_id="inner")], "Found.")
    tool = Agent("research", model=sub_model, tools=[record_gate]).as_tool("research", "Research.")
    model = make_scripted_model(
        [function_call("record_gate", {}, call_id="outer")],
        [function_call("research", {"input": "Task"}, call_id="delegation")],
        "Done.",
    )
    await run_agent(Agent("support", model=model, tools=[record_gate, tool]), "Question", None, streamed)
    caller_gate, sub_agent_gate = gates
    assert (caller_gate.awaited_parent, sub_agent_gate.awaited_parent) == (None, caller_gate)
    assert "awaited_parent" in vars(sub_agent_gate)  # `register_run_thread` needs an instance dictionary.
    assert _input_guardrail_tool_gate.get() is None
