import json

import pytest

from tests.support.chats import load_transcript, make_turns, make_user_message
from threadstore import InvalidMessage
from threadstore.transfer import import_threads, json_stream
from threadstore.transfer.files import open_source_files
from threadstore.transfer.json_conversations import JsonConversationReader

CONVERSATIONS = [
    {"id": id, "messages": [make_user_message("hi") | {"id": "m"}], "title": "T"}
    for id in ("a", "bad", "c", "d")
]


def read_outcomes(path):
    """Return the ids of the valid conversations, and the errors of the others."""
    with open_source_files(path) as [open_stream]:
        items = list(JsonConversationReader(open_stream(), None, lambda: None, {}).read_conversations())
    return [item.id for item in items if not item.error], [item for item in items if item.error]


@pytest.mark.parametrize("chunk_chars", [7, 2**18])
def test_line_truncated_at_any_offset_is_the_only_one_skipped(write_input_file, monkeypatch, chunk_chars):
    monkeypatch.setattr(json_stream, "_CHUNK_CHARS", chunk_chars)
    first, line, *rest = (
        json.dumps(value | {"padding": "x" * 600 * (value["id"] != "bad")}) for value in CONVERSATIONS
    )
    for length in range(1, len(line)):
        ids, [damaged] = read_outcomes(write_input_file("\n".join([first, line[:length], *rest])))
        assert ids == ["a", "c", "d"], line[:length]
        assert damaged.location.endswith("line 2")


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "damage", [b'"bad", oops', b'"bad', b'"bad", "x": "caf\xe9"', b'"bad", "x": [{"id": [']
)
def test_array_is_read_past_a_syntax_error(write_input_file, indent, damage):
    content = json.dumps(CONVERSATIONS, indent=indent).encode().replace(b'"bad"', damage)
    ids, damaged = read_outcomes(write_input_file(content))
    assert (ids, len(damaged)) == (["a", "c", "d"], 1)


def test_bare_messages_with_a_damaged_line_are_skipped_whole(write_input_file):
    lines = list(map(json.dumps, make_turns(2)))
    for index, line in enumerate(lines):
        ids, damaged = read_outcomes(
            write_input_file("\n".join([*lines[:index], line[:-3], *lines[index + 1 :]]))
        )
        assert (ids, len(damaged)) == ([], 1)


def test_arrays_of_messages_are_read_past_a_damaged_line(write_input_file):
    lines = [json.dumps(make_turns(count)) for count in (1, 2, 3)]
    ids, damaged = read_outcomes(write_input_file("\n".join([lines[0], lines[1][:-9], lines[2]])))
    assert (len(ids), len(damaged)) == (2, 1)


@pytest.mark.parametrize(
    ("message", "expected_value"),
    [
        ({"role": "User", "content": "hi"}, "role is 'User'"),
        ({"type": "note"}, "type is 'note'"),
        ({"role": "user", "body": "hi"}, "'body': 'hi'"),
    ],
)
async def test_unknown_format_is_reported_unless_allowed(store, write_input_file, message, expected_value):
    path = write_input_file({"messages": [message], "id": "odd"}, CONVERSATIONS[0])
    with pytest.raises(InvalidMessage, match=f"line 1: Message 0 .*{expected_value}.*conversation 'odd'"):
        await import_threads(store, path)
    assert [info.id for info in await store.threads()] == ["a"]
    await import_threads(store, path, allow_unknown=True)
    assert await load_transcript(store.thread("odd")) == [message]


def test_reading_stops_if_every_line_encloses_the_next(write_input_file):
    with pytest.raises(InvalidMessage, match=r"line 200: .*damaged too"):
        read_outcomes(write_input_file('{"id": "a", "messages": [\n' * 200))
