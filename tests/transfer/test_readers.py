import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.chats import load_transcript, make_assistant_message, make_turns
from threadstore import InvalidMessage
from threadstore.transfer import import_threads, json_stream
from threadstore.transfer.readers import read_conversations

EDGE_CASE_MESSAGE = {"role": "user", "content": "é\0\u2028\ud800", "big": 2**80, "a": 1.5}
CONVERSATIONS = [
    {"id": "a", "title": "First", "messages": [EDGE_CASE_MESSAGE, make_assistant_message("b")]},
    {"messages": make_turns(1), "id": 7},
]
JSON_LINES = "".join(json.dumps(conversation) + "\n" for conversation in CONVERSATIONS)


@pytest.mark.parametrize(
    "text",
    [
        JSON_LINES,
        "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
        "\n".join(json.dumps(conversation, indent=2) for conversation in CONVERSATIONS),
        json.dumps(CONVERSATIONS, indent="\t"),
    ],
    ids=["lines", "windows", "pretty", "array"],
)
async def test_every_json_layout_is_imported_losslessly_and_idempotently(
    store, write_input_file, export_to_string, text
):
    result = await import_threads(store, write_input_file(text))
    assert (result.threads, result.messages) == (2, 4)
    assert json.dumps(await load_transcript(store.thread("a"))) == json.dumps(CONVERSATIONS[0]["messages"])
    assert await load_transcript(store.thread("7")) == make_turns(1)
    assert (await store.thread("a").info()).title == "First"
    export_before = await export_to_string(store)
    second_result = await import_threads(store, write_input_file(JSON_LINES))
    assert (second_result.unchanged, second_result.messages, await export_to_string(store)) == (
        2,
        0,
        export_before,
    )


@settings(max_examples=60)
@given(st.lists(st.text() | st.integers() | st.floats(-1e30, 1e30) | st.booleans()), st.integers(1, 40))
def test_values_are_parsed_across_any_chunk_boundary(tmp_path_factory, values, chunk_chars):
    messages = [{"role": "user", "content": value} for value in values or [None]]
    path = tmp_path_factory.getbasetemp() / "chunked.jsonl"
    path.write_text("\n".join(map(json.dumps, messages)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "_CHUNK_CHARS", chunk_chars)
        [conversation] = read_conversations(path)
    assert [message.data for message in conversation.iterate_messages()] == messages


async def test_bare_messages_use_the_file_stem_or_the_thread_argument_as_id(store, write_input_file):
    await import_threads(store, write_input_file(make_turns(2), name="array.json"))
    await import_threads(store.scoped("ann"), write_input_file(*make_turns(2)), thread="hers")
    assert await load_transcript(store.thread("array")) == make_turns(2)
    assert await load_transcript(store.scoped("ann").thread("hers")) == make_turns(2)
    assert await store.thread("hers").info() is None


async def test_conversations_without_ids_are_identified_by_content_hash(store, write_input_file):
    assert (await import_threads(store, write_input_file(make_turns(1), make_turns(2)))).threads == 2
    result = await import_threads(
        store, write_input_file({"messages": make_turns(3)}, {"messages": make_turns(2)})
    )
    assert (result.threads, result.unchanged) == (1, 1)


@pytest.mark.parametrize(
    ("malformed_suffix", "expected_error"),
    [
        (b'{"role": "user", "content": "cut', "not valid JSON"),
        (b'{"role": "user"} {"role": "user"}]}', "expected ','"),
        (b'{"role": "user", "score": NaN}]}', "'score' is NaN"),
        (b'"hello"]}', "not a JSON object"),
        (b'{"role": "user", "id": "a\\u0000"}]}', "NUL"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=["truncated", "comma", "nan", "text", "nul", "deep"],
)
async def test_malformed_file_reports_its_line_and_writes_no_partial_thread(
    store, write_input_file, malformed_suffix, expected_error
):
    path = write_input_file(
        JSON_LINES.encode() + b'{"id": "broken", "messages": [\n{"role": "user"},\n' + malformed_suffix
    )
    with pytest.raises(InvalidMessage, match=f"line 5: .*{expected_error}"):
        await import_threads(store, path)
    assert {info.id for info in await store.threads()} == {"a", "7"}


async def test_invalid_utf8_is_rejected_with_its_line_number(store, write_input_file):
    with pytest.raises(InvalidMessage, match="line 3: not UTF-8"):
        await import_threads(store, write_input_file(JSON_LINES.encode() + b'{"id": "caf\xe9"}'))
