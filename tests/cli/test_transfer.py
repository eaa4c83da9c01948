import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.chats import make_turns, make_user_message


async def test_export_replaces_a_file_only_if_confirmed_and_complete(run_with_database, thread, tmp_path):
    await thread.append(make_user_message("Hello"))
    await run_with_database("export", "-o", "out.md")
    original_text = Path("out.md").read_text()
    assert original_text.startswith("# support-42")
    await run_with_database("export", "-o", "out.md", "--format", "jsonl", exit_code=1)
    await run_with_database("export", "typo", "-o", "out.md", "-y", exit_code=1)
    assert [path.read_text() for path in tmp_path.glob("out*")] == [original_text]
    with closing(sqlite3.connect("other.db")) as connection:
        connection.execute("CREATE TABLE user_data (a)")
    assert "is a database" in (await run_with_database("export", "-o", "other.db", "-y", exit_code=1)).stderr


async def test_exported_file_has_no_control_characters(run_command, tmp_path):
    message = make_user_message("one\r\ntwo \x1b[2J \x9b")
    await run_command("import", "-", "--thread", "t", input=json.dumps(message))
    await run_command("export", "-o", "t.md")
    assert b"one\ntwo \\u001b[2J \\u009b" in (tmp_path / "t.md").read_bytes()
    await run_command("export", "-o", "t.jsonl")
    assert (tmp_path / "t.jsonl").read_bytes().isascii()
    await run_command("import", "t.jsonl", "--db", "copy.db")
    assert (await run_command("show", "t", "--db", "copy.db", "--json"))[0]["data"] == message


async def test_import_with_conflicts_fails_after_importing_other_threads(run_with_database, store):
    await store.thread("a").append(make_user_message("mine"))
    lines = "\n".join(json.dumps({"id": id, "messages": make_turns(1)}) for id in "ab")
    result = await run_with_database("import", "-", input=lines, exit_code=1)
    assert "Imported 2 messages: 1 new thread, 1 in conflict." in result.stdout
    assert "stdin, line 1: thread 'a'" in result.stderr


@pytest.mark.parametrize("text", ['{"id": "a", "messages": [{"role": ', "name,age", '{"name": "a"}', ""])
async def test_importing_a_malformed_file_creates_no_database(run_command, tmp_path, text):
    result = await run_command("import", "-", input=text, exit_code=1)
    assert "stdin, line 1" in result.stderr
    assert list(tmp_path.iterdir()) == []


async def test_import_names_skipped_conversations_and_fails(run_with_database):
    conversations = [{"id": "odd", "messages": [{"role": "User"}]}, {"id": "a", "messages": make_turns(1)}]
    result = await run_with_database("import", "-", input=json.dumps(conversations), exit_code=1)
    assert "1 new thread, 1 skipped." in result.stdout
    assert "role is 'User'" in result.stderr
    assert "conversation 'odd'" in result.stderr
    result = await run_with_database("import", "-", "--allow-unknown", input=json.dumps(conversations))
    assert "1 new thread, 1 unchanged." in result.stdout
