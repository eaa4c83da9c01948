"""The short analysis of well-formed OpenAI calls and results agrees with detection and tidying."""

import pytest
from msgspec.structs import replace

from threadstore.formats import registry
from threadstore.formats.transforms import remove_malformed_parts

CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": '{"x": 1}'}}
MESSAGES = [
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "assistant", "content": "text", "tool_calls": [CALL, CALL]},
    {"role": "assistant", "content": None, "refusal": None, "annotations": [], "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "name": "look", "content": "text"},
    {"type": "function_call", "id": "f", "call_id": "a", "name": "look", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "text", "status": "completed"},
]
VALUES = [
    None,
    "",
    " ",
    "text",
    "{",
    "{}",
    "tool",
    "assistant",
    "custom",
    1,
    True,
    [],
    ["x"],
    {},
    {"id": "x"},
]
EXTRA_KEYS = """role type content name parts parsed parsed_arguments refusal audio function_call tool_calls
call_id toolCallId toolCalls providerOptions images thinking async execution output arguments""".split()  # noqa: SIM905


def iterate_variants(value):
    """Yield each copy of `value` in which one key, at any depth, is removed, added or has another value."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            for variant in (*VALUES, *iterate_variants(item)):
                yield [*value[:index], variant, *value[index + 1 :]]
    elif isinstance(value, dict):
        for key in (*value, *EXTRA_KEYS):
            yield {other: item for other, item in value.items() if other != key}
            for variant in (*VALUES, *iterate_variants(value.get(key))):
                yield value | {key: variant}


@pytest.mark.parametrize("message", MESSAGES)
def test_canonical_structure_equals_the_detected_one(message, monkeypatch):
    analyze_canonical = registry._analyze_canonical
    monkeypatch.setattr(registry, "_analyze_canonical", lambda message: None)
    assert analyze_canonical(message) is not None
    for variant in (message, *iterate_variants(message)):
        if (structure := analyze_canonical(variant)) is not None:
            assert replace(structure, is_canonical=False) == registry.analyze_message(variant), variant
            assert structure.format.tidy(variant) is variant
            if structure.format.drops_malformed_parts:
                assert remove_malformed_parts(variant, structure) is variant
