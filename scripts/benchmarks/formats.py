"""A warm turn in each wire format, against OpenAI Chat Completions on the same conversation."""

import itertools
import json

from scripts.benchmarks.harness import BACKENDS, measure_medians, print_table
from threadstore import Compactor, Store

MAX_TOKENS = 30_000
MAX_RATIO = 1.3
BASELINE = "OpenAI Chat"
REQUEST = "Where is the parcel that I ordered last week? " * 5
REPLY = "It left the depot this morning, and should arrive tomorrow. " * 10
OUTPUT = "status: in transit, location: the northern depot, updated: today. " * 10
ARGUMENTS = {"order": "A-1042", "include_history": True}


def build_openai_turn(id):
    call = {"id": id, "type": "function", "function": {"name": "track", "arguments": json.dumps(ARGUMENTS)}}
    return [
        {"role": "user", "content": REQUEST},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id, "content": OUTPUT},
        {"role": "assistant", "content": REPLY},
    ]


def build_gemini_turn(id):
    result = {"id": id, "name": "track", "response": {"output": OUTPUT}}
    return [
        {"role": "user", "parts": [{"text": REQUEST}]},
        {"role": "model", "parts": [{"functionCall": {"id": id, "name": "track", "args": ARGUMENTS}}]},
        {"role": "user", "parts": [{"functionResponse": result}]},
        {"role": "model", "parts": [{"text": REPLY}]},
    ]


def build_bedrock_turn(id):
    return [
        {"role": "user", "content": [{"text": REQUEST}]},
        {
            "role": "assistant",
            "content": [{"toolUse": {"toolUseId": id, "name": "track", "input": ARGUMENTS}}],
        },
        {"role": "user", "content": [{"toolResult": {"toolUseId": id, "content": [{"text": OUTPUT}]}}]},
        {"role": "assistant", "content": [{"text": REPLY}]},
    ]


def build_vercel_model_turn(id):
    call = {"toolCallId": id, "toolName": "track"}
    result = {"type": "tool-result", **call, "output": {"type": "text", "value": OUTPUT}}
    return [
        {"role": "user", "content": REQUEST},
        {"role": "assistant", "content": [{"type": "tool-call", **call, "input": ARGUMENTS}]},
        {"role": "tool", "content": [result]},
        {"role": "assistant", "content": [{"type": "text", "text": REPLY}]},
    ]


def build_vercel_ui_turn(id):
    tool = {"type": "tool-track", "toolCallId": id, "state": "output-available", "input": ARGUMENTS}
    step = {"type": "step-start"}
    parts = [step, {**tool, "output": OUTPUT}, step, {"type": "text", "text": REPLY}]
    return [
        {"id": f"request-{id}", "role": "user", "parts": [{"type": "text", "text": REQUEST}]},
        {"id": f"reply-{id}", "role": "assistant", "parts": parts},
    ]


def build_ollama_turn(id):
    return [
        {"role": "user", "content": REQUEST},
        {"role": "assistant", "tool_calls": [{"function": {"name": "track", "arguments": ARGUMENTS}}]},
        {"role": "tool", "tool_name": "track", "content": OUTPUT},
        {"role": "assistant", "content": REPLY},
    ]


TURN_BUILDERS = {
    BASELINE: build_openai_turn,
    "Gemini": build_gemini_turn,
    "Bedrock Converse": build_bedrock_turn,
    "Vercel ModelMessage": build_vercel_model_turn,
    "Vercel UIMessage": build_vercel_ui_turn,
    "Ollama": build_ollama_turn,
}


async def prepare_turn(thread, build_turn, turn_count):
    """Fill `thread`, and return a function that appends a request, builds the view and appends the reply."""
    compactor, turns = Compactor(MAX_TOKENS), (build_turn(f"call_{n}") for n in itertools.count())
    await thread.append(*itertools.chain.from_iterable(itertools.islice(turns, turn_count)))
    await compactor.context(thread)

    async def run_turn():
        request, *reply = next(turns)
        await thread.append(request)
        await compactor.context(thread)
        await thread.append(*reply)

    return run_turn


async def run_benchmark(session):
    medians = {}
    for backend in BACKENDS:
        async with Store(session.create_database(backend)) as store:
            operations = {
                name: await prepare_turn(store.thread(name), build_turn, session.scale_size(2500))
                for name, build_turn in TURN_BUILDERS.items()
            }
            medians[backend] = await measure_medians(operations, session.scale_size(1000))
    ratios = {
        backend: {name: duration / durations[BASELINE] for name, duration in durations.items()}
        for backend, durations in medians.items()
    }
    rows = [
        [name, *(f"{medians[backend][name]:.2f} ({ratios[backend][name]:.2f}x)" for backend in BACKENDS)]
        for name in TURN_BUILDERS
    ]
    print_table("A warm turn with one tool call, by format (ms)", ["Format", *BACKENDS], rows)
    for backend, ratio_by_name in ratios.items():
        slowest = max(ratio_by_name, key=ratio_by_name.get)
        goal = f"A warm turn in the slowest format, against {BASELINE}"
        session.record_maximum_goal(goal, backend, ratio_by_name[slowest], MAX_RATIO, f"{slowest}.")
