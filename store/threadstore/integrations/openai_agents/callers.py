"""Track the thread of each Agents SDK run, to recognize an `as_tool` sub-agent on its caller's thread."""

# Private to the SDK. Each run has one gate, and the gate of an `as_tool` run refers to its caller's.
from agents.run_internal.guardrails import _input_guardrail_tool_gate

from threadstore import Thread

_THREAD_ATTRIBUTE = "_threadstore_thread"


def register_run_thread(thread: Thread) -> None:
    """Record `thread` as the current run's, unless the run has already written to a thread."""
    if (gate := _input_guardrail_tool_gate.get()) is not None:
        vars(gate).setdefault(_THREAD_ATTRIBUTE, thread)


def is_sub_agent_run(thread: Thread) -> bool:
    """Return True if the current run is an `as_tool` run, and one of its callers uses `thread`."""
    gate = _input_guardrail_tool_gate.get()
    while gate is not None and (gate := gate.awaited_parent) is not None:
        caller_thread = vars(gate).get(_THREAD_ATTRIBUTE)
        if caller_thread is not None and caller_thread._address == thread._address:
            return True
    return False
