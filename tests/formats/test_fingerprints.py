import pytest

from tests.support.chats import make_assistant_message, make_user_message
from threadstore.formats.fingerprints import compute_fingerprint


def make_call_reply(arguments, **fields):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **fields}


def make_image_question(url, **fields):
    image = {"type": "image_url", "image_url": {"url": url}, **fields}
    return make_user_message([{"type": "text", "text": "Hi"}, image])


EQUIVALENT_GROUPS = [
    [
        make_assistant_message("Hi"),
        make_assistant_message(" Hi\n") | {"refusal": None, "tool_calls": []},
        make_assistant_message([{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]),
        make_assistant_message(
            [{"type": "thinking", "thinking": "Hmm", "signature": "s"}, {"type": "text", "text": "Hi"}]
        ),
        {
            "type": "message",
            "id": "m",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Hi"}],
        },
        {"type": "ai", "data": {"content": "Hi", "id": "run-1", "response_metadata": {"model": "small"}}},
        {"kind": "response", "parts": [{"part_kind": "text", "content": "Hi"}], "timestamp": "2026-01-01"},
    ],
    [make_user_message("Hi"), {"type": "human", "data": {"content": "Hi", "id": "other"}}],
    [{"role": "system", "content": "Hi"}],
    [
        make_call_reply('{"a": 1, "b": 2}'),
        make_call_reply('{"b":2,"a":1}', content=""),
        make_assistant_message([{"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1, "b": 2}}]),
    ],
    [make_call_reply('{"a": 2}')],
    [make_image_question("data:AAAA"), make_image_question("data:AAAA", cache_control={"type": "ephemeral"})],
    [make_image_question("data:BBBB")],
    [{"role": "tool", "tool_call_id": "c", "content": "Hi"}],
    [{"role": "tool", "tool_call_id": "d", "content": "Hi"}],
    [{"type": "reasoning", "id": "first", "summary": []}],
    [{"type": "reasoning", "id": "second", "summary": []}],
    [make_user_message([{"image": {"format": "png", "source": {"bytes": b"first"}}}])],
    [make_user_message([{"image": {"format": "png", "source": {"bytes": b"second"}}}])],
    [{"event": 1}],
    [{"event": 2}],
]


def test_fingerprints_are_equal_only_for_equivalent_messages():
    fingerprints = [set(map(compute_fingerprint, group)) for group in EQUIVALENT_GROUPS]
    assert list(map(len, fingerprints)) == [1] * len(EQUIVALENT_GROUPS)
    assert len(set().union(*fingerprints)) == len(EQUIVALENT_GROUPS)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (make_assistant_message("Hi"), "6e9a2feb0eaa2a75c4fc7e0f06e40559"),
        (make_call_reply('{"a": 1}'), "ae054852ff1d9eaf277336e4eacfecc3"),
        (make_call_reply(" not JSON "), "52a45a7b7d37607b26a63fcfd18d6cc1"),
    ],
)
def test_reply_has_the_fingerprint_that_0_1_0_stored(message, expected):
    assert compute_fingerprint(message) == expected
