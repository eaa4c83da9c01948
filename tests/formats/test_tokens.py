import base64
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, message_to_dict
from openai.types.chat import ChatCompletionMessage
from pydantic_ai import messages as pydantic_ai

from threadstore.formats.tokens import estimate_text_tokens, estimate_tokens

PROSE = "The parcel left our warehouse on Monday, and should reach you before the end of the week. " * 10
NOISE = base64.b64encode(random.Random(0).randbytes(30_000)).decode()


def make_character_range(first, last):
    return "".join(map(chr, range(first, last)))


def dump_pydantic_ai_message(message):
    return json.loads(pydantic_ai.ModelMessagesTypeAdapter.dump_json([message]))[0]


# The counts are o200k_base's.
FITTED = {
    "english": (PROSE, 191),
    "json": (json.dumps([{"id": n, "status": "shipped", "price": n * 1.5} for n in range(50)]), 1051),
    "code": ("def total(items):\n    return sum(item.price * item.count for item in items)\n\n" * 10, 170),
    "chinese": ("您的包裹已于周一离开仓库，预计本周末之前送达。如有问题，请联系我们。" * 10, 260),
    "korean": ("주문하신 상품은 월요일에 출고되었으며 이번 주 안에 도착할 예정입니다. " * 10, 232),
    "base64": (NOISE, 27286),
    "digits": ("3141592653" * 100, 334),
}
UNUSUAL = {
    "emoji": (make_character_range(0x1F400, 0x1F4FF), 504),
    "thai": ("พัสดุของคุณออกจากคลังสินค้าเมื่อวันจันทร์ และจะถึงภายในสัปดาห์นี้ " * 10, 261),
    "amharic": ("ሰላም ለዓለም እንዴት ናችሁ ዛሬ የአየሩ ሁኔታ በጣም ጥሩ ነው። " * 10, 720),
    "all han": (make_character_range(0x4E00, 0x4E00 + 10_000), 18691),
    "one han": ("漢" * 10_000, 10000),
    "rare han": (make_character_range(0x20000, 0x20400), 4019),
    "rule lines": (("-" * 60 + "\n") * 20, 40),
    "box lines": (("─" * 60 + "\n") * 20, 120),
    "one letter": ("x" * 4000, 500),
}


@pytest.mark.parametrize("name", FITTED)
def test_common_text_is_estimated_closely(name):
    text, tokens = FITTED[name]
    assert estimate_text_tokens(text) == pytest.approx(tokens, rel=0.15)


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_text_is_neither_undercounted_nor_inflated(name):
    text, tokens = UNUSUAL[name]
    assert 0.95 * tokens <= estimate_text_tokens(text) <= 2 * tokens


@pytest.mark.parametrize("piece", ["ü", "éàü", "üüüüüüüüü "])
def test_a_run_of_accented_letters_costs_a_token_each(piece):
    assert estimate_text_tokens(piece * 500) == pytest.approx(500 * len(piece), rel=0.15)


def test_no_repeated_character_outside_ascii_is_free():
    characters = set(map(chr, range(0x80, 0x10000, 7))) - set("─━═")
    assert [character for character in characters if estimate_text_tokens(character * 100) < 15] == []


def test_only_empty_text_has_zero_tokens():
    assert estimate_text_tokens("") == 0
    assert all(estimate_text_tokens(chr(point)) > 0 for point in range(0, 0x110000, 97))


@pytest.mark.parametrize("piece", [PROSE, "\x01\x7f", "\U00020000", "\ud83d"], ids=ascii)
def test_a_long_text_costs_the_sum_of_its_pieces(piece):
    assert estimate_text_tokens(piece * 5000) == pytest.approx(
        50 * estimate_text_tokens(piece * 100), rel=0.02
    )


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": PROSE},
        {"role": "tool", "tool_call_id": NOISE, "content": PROSE},
        {"type": "message", "id": NOISE, "content": [{"type": "output_text", "text": PROSE}]},
        {"type": "reasoning", "encrypted_content": NOISE, "summary": [{"text": PROSE}]},
        {"type": "function_call_output", "call_id": NOISE, "output": PROSE},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": PROSE, "signature": NOISE}]},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": NOISE}, PROSE]},
        {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": PROSE}}]},
        {"id": NOISE, "role": "user", "parts": [{"type": "text", "content": PROSE}]},
        dump_pydantic_ai_message(
            pydantic_ai.ModelRequest([pydantic_ai.UserPromptPart(PROSE)], instructions=PROSE)
        ),
        dump_pydantic_ai_message(
            pydantic_ai.ModelResponse([pydantic_ai.TextPart(PROSE)], model_name="small")
        ),
        message_to_dict(HumanMessage(PROSE, id=NOISE)),
        ChatCompletionMessage(role="assistant", content=PROSE),
        PROSE,
    ],
    ids=lambda message: type(message).__name__,
)
def test_a_message_costs_its_text_and_its_framing_in_every_format(message):
    assert estimate_tokens(message) == estimate_text_tokens(PROSE) + 4


@pytest.mark.parametrize(
    "build_message",
    [
        lambda data: {"type": "program", "call_id": "a", "code": "run()", "fingerprint": data},
        lambda data: {
            "role": "assistant",
            "reasoning_details": [{"type": "reasoning.encrypted", "data": data}],
        },
        lambda data: {
            "role": "assistant",
            "reasoning_details": [{"type": "reasoning.text", "signature": data}],
        },
        lambda data: {"role": "assistant", "thinking_blocks": [{"type": "thinking", "signature": data}]},
        lambda data: {"role": "assistant", "content": [{"reasoningContent": {"redactedContent": data}}]},
        lambda data: {"role": "user", "content": "Look.", "attachment": data.encode()},
    ],
)
def test_opaque_data_does_not_change_the_estimate(build_message):
    assert estimate_tokens(build_message("c2lnbmF0dXJl" * 500)) == estimate_tokens(build_message("c2ln"))


def test_an_unknown_shape_counts_its_keys_and_values():
    message = {"speaker": "customer", "utterance": PROSE}
    assert estimate_tokens(message) == pytest.approx(estimate_text_tokens(json.dumps(message)), abs=8)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda value: {"role": "assistant", "content": [{"type": "tool_use", "input": value}]},
        lambda value: {"role": "tool", "content": value},
        lambda value: {"name": "ship", "input_schema": value},
        lambda value: {"type": "function", "function": {"name": "ship", "parameters": value}},
        lambda value: dump_pydantic_ai_message(
            pydantic_ai.ModelRequest([pydantic_ai.ToolReturnPart("ship", value)])
        ),
        lambda value: message_to_dict(AIMessage("", tool_calls=[{"name": "ship", "args": value, "id": "1"}])),
    ],
)
def test_objects_given_to_or_by_tools_count_as_their_json(wrap):
    value = {f"delivery_address_{n}": {"type": "string", "id": NOISE[n : n + 20]} for n in range(40)}
    assert estimate_tokens(wrap(value)) == pytest.approx(estimate_text_tokens(json.dumps(value)), rel=0.15)


def test_a_call_that_langchain_holds_twice_counts_once():
    block = {"type": "tool_use", "id": "1", "name": "write", "input": {"text": PROSE}}
    message = AIMessage([block], tool_calls=[{"id": "1", "name": "write", "args": {"text": PROSE}}])
    assert estimate_tokens(message_to_dict(message)) < 1.2 * estimate_text_tokens(PROSE)


@pytest.mark.parametrize(
    "part",
    [
        lambda data: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        lambda data: {"type": "input_file", "file_data": data},
        lambda data: {"type": "input_audio", "input_audio": {"data": data}},
        lambda data: {"type": "image_generation_call", "result": data},
        lambda data: {"type": "tool_result", "content": [{"type": "image", "source": {"data": data}}]},
        lambda data: {"part_kind": "tool-return", "content": [{"kind": "binary", "data": data}]},
    ],
)
def test_media_costs_the_same_whatever_its_length(part):
    small, large = (estimate_tokens({"role": "user", "content": [part(data)]}) for data in ("AAAA", NOISE))
    assert 1000 < small == large < 4000


def test_low_detail_image_has_under_100_tokens():
    image = {"type": "image_url", "image_url": {"url": NOISE, "detail": "low"}}
    assert estimate_tokens({"role": "user", "content": [image]}) < 100


TEXTS = st.text(st.characters())
KEYS = st.sampled_from(["role", "type", "kind", "content", "input", "source", "data", "image_url"]) | TEXTS
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS | st.sampled_from(["image", "file"]),
    lambda values: st.lists(values) | st.dictionaries(KEYS, values),
    max_leaves=20,
)


def reverse_keys(value):
    if isinstance(value, dict):
        return {key: reverse_keys(item) for key, item in reversed(value.items())}
    return [reverse_keys(item) for item in value] if isinstance(value, list) else value


@given(VALUES)
def test_key_order_makes_no_difference(message):
    assert estimate_tokens(message) == estimate_tokens(reverse_keys(message)) > 0


def test_non_json_values_are_estimated():
    class Unprintable:
        def __str__(self):
            raise RuntimeError

    cycle = {"text": PROSE}
    cycle["content"] = [cycle, cycle]
    deep = [PROSE]
    for _ in range(5000):
        deep = [deep]
    for value in (cycle, deep, 10**5000, [b"\xff", {1: {2}}, Unprintable(), "\ud800", PROSE]):
        assert estimate_tokens({"role": "user", "content": value}) > estimate_text_tokens(PROSE)


def test_one_object_used_twice_counts_twice():
    part = {"type": "text", "text": PROSE}
    assert estimate_tokens({"role": "user", "content": [part, part]}) > 2 * estimate_text_tokens(PROSE)
