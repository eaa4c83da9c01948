"""Importing a corrupt file yields valid threads or a threadstore error, and preserves existing threads."""

import asyncio
import io
import itertools
import json
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.chats import (
    load_transcript,
    make_assistant_message,
    make_tool_calls,
    make_tool_result,
    make_turns,
    make_user_message,
)
from threadstore import Compactor, InvalidArgument, InvalidMessage, Message, Store, Unavailable
from threadstore.transfer import export_threads, import_threads

TRANSCRIPTS = {
    "a": [make_user_message("héllo"), make_tool_calls("c1"), make_tool_result("c1", "ok")],
    "b": [make_user_message("again"), make_assistant_message("yes")],
}
EXISTING_MESSAGES = [make_user_message("mine")]
_owner_counter = itertools.count()

EDGE_CASE_VALUES = st.sampled_from(
    [None, True, 0, -1, 2**63, 10**400, 1.5, float("nan"), float("inf"), "", "\0", "\ud83d", "x" * 2000]
) | st.sampled_from([[], {}, [[]], [None], {"id": {}}, "root", "kept", "a"])
BYTE_FRAGMENTS = st.sampled_from(
    [b"", b"\xff", b"\0", b'"', b"\\", b"\n", b"{", b"]", b",", b"9", b"[" * 5000]
)


def make_chatgpt_conversation(thread_id, messages):
    mapping, parent = {"root": {"message": None, "parent": None}}, "root"
    for number, data in enumerate(messages):
        content = {"content_type": "text", "parts": [data["content"] or "..."]}
        message = {"author": {"role": data["role"]}, "content": content, "create_time": 1.7e9}
        mapping[f"n{number}"], parent = {"message": message, "parent": parent}, f"n{number}"
    return {
        "id": thread_id,
        "title": thread_id,
        "create_time": 1.7e9,
        "mapping": mapping,
        "current_node": parent,
    }


async def export_records():
    async with Store(":memory:") as store:
        for thread_id, messages in TRANSCRIPTS.items():
            thread = store.thread(thread_id)
            await thread.append(
                Message(make_user_message("old"), "gone"), Message(make_user_message("secret"), "erased")
            )
            await thread.erase("erased")
            await thread.save(messages)
            await thread.draft("next", make_assistant_message("so"))
            await thread.metadata.set("app", "key", 1)
        await export_threads(store, file := io.StringIO())
    records = [json.loads(line) for line in file.getvalue().splitlines()]
    # Fixed timestamps and ids keep the Hypothesis examples reproducible.
    for number, record in enumerate(records):
        record.update({name: 10**15 for name in record if name.endswith("_at") or name == "incarnation"})
        record.update({"id": f"m{number}"} if record.get("type") == "message" else {})
    return records


@pytest.fixture
def runner():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(params=["conversations", "messages", "chatgpt", "export"])
def records(request, runner):
    return {
        "conversations": lambda: [
            {"id": thread_id, "title": thread_id, "messages": transcript}
            for thread_id, transcript in TRANSCRIPTS.items()
        ],
        "messages": lambda: make_turns(2, size=4),
        "chatgpt": lambda: [
            [
                make_chatgpt_conversation(thread_id, transcript)
                for thread_id, transcript in TRANSCRIPTS.items()
            ]
        ],
        "export": lambda: runner.run(export_records()),
    }[request.param]()


@pytest.fixture
def import_bytes(url, runner, tmp_path):
    """Return a function that imports bytes for a new owner and returns the transcripts by thread id."""

    async def import_and_verify(content):
        store, path = root_store.scoped(f"owner{next(_owner_counter)}"), tmp_path / "source"
        path.write_bytes(content)
        await store.thread("kept").append(*EXISTING_MESSAGES)
        try:
            await import_threads(store, path)
        except InvalidMessage, InvalidArgument:
            pass
        except Unavailable as error:
            if "Cannot read" not in str(error):
                raise
        assert (await store.verify()).problems == []
        transcripts = {
            info.id: await load_transcript(store.thread(info.id)) for info in await store.threads()
        }
        assert transcripts.pop("kept")[:1] == EXISTING_MESSAGES
        for thread_id in transcripts:
            await store.thread(thread_id).append(make_user_message("it goes on"))
            await store.thread(thread_id).log()
            await Compactor(100_000).context(store.thread(thread_id))
        return transcripts

    root_store = runner.run(Store(url).open())
    yield lambda content: runner.run(import_and_verify(content))
    runner.run(root_store.close())


def encode_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def iterate_json_locations(value):
    """Yield `(container, key)` for every dict entry and list item in `value`, recursively."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from iterate_json_locations(value[key])


def test_truncated_file_imports_only_complete_threads(import_bytes, records):
    content = encode_json_lines(records)
    expected = import_bytes(content)
    assert expected

    @settings(max_examples=10)
    @given(st.integers(0, len(content) - 2))
    def check_truncation(length):
        for thread_id, messages in import_bytes(content[:length]).items():
            # A file of bare messages truncated at a line boundary is a valid shorter file.
            at_line_end = thread_id == "source" and b"\n" in content[length - 1 : length + 1]
            assert messages == (expected[thread_id][: len(messages)] if at_line_end else expected[thread_id])

    check_truncation()


def test_mutated_bytes_yield_valid_threads_or_threadstore_error(import_bytes, records):
    content = encode_json_lines(records)

    @settings(max_examples=15)
    @given(st.integers(0, len(content)), st.integers(0, 3), BYTE_FRAGMENTS)
    def check_mutation(offset, length, fragment):
        import_bytes(content[:offset] + fragment + content[offset + length :])

    check_mutation()


def test_mutated_or_missing_value_yields_valid_threads_or_threadstore_error(import_bytes, records):
    @settings(max_examples=25)
    @given(st.integers(0, len(list(iterate_json_locations(records))) - 1), st.booleans(), EDGE_CASE_VALUES)
    def check_mutation(index, delete_key, value):
        mutated = json.loads(json.dumps(records))
        container, key = list(iterate_json_locations(mutated))[index]
        if delete_key:
            del container[key]
        else:
            container[key] = value
        import_bytes(encode_json_lines(mutated))

    check_mutation()


def test_corrupt_history_database_yields_valid_threads_or_threadstore_error(import_bytes):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("PRAGMA page_size=512")
        connection.execute("CREATE TABLE agent_messages (id, session_id, message_data, created_at)")
        rows = [
            (thread_id, json.dumps(data))
            for thread_id, transcript in TRANSCRIPTS.items()
            for data in transcript
        ]
        connection.executemany(
            "INSERT INTO agent_messages VALUES (?, ?, ?, '2025-01-01 10:00:00')",
            [(number, *row) for number, row in enumerate(rows)],
        )
        connection.commit()
        content = connection.serialize()
    assert import_bytes(content) == TRANSCRIPTS

    @settings(max_examples=30)
    @given(st.integers(0, len(content) - 1), st.integers(0, 255), st.booleans())
    def check_mutation(offset, byte, truncate):
        import_bytes(
            content[:offset] if truncate else content[:offset] + bytes([byte]) + content[offset + 1 :]
        )

    check_mutation()


async def test_cached_header_is_invalidated_by_restore_from_backup(postgres_url, tmp_path):
    async with Store(postgres_url) as store, Store(postgres_url) as other_store:
        await store.thread("t").append(make_user_message("one"))
        with (tmp_path / "backup.jsonl").open("w") as file:
            await export_threads(store, file)
        await store.thread("t").append(make_user_message("two"))
        await other_store.thread("t").delete()
        await import_threads(other_store, tmp_path / "backup.jsonl")
        await other_store.thread("t").append(make_user_message("another two"))
        await store.thread("t").append(make_user_message("three"))
        assert (await store.verify()).problems == []
