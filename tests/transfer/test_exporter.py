import json
from types import SimpleNamespace

import pytest

from tests.support.chats import (
    make_tool_calls,
    make_turns,
    make_user_message,
)
from threadstore.storage.reads import SCAN_BATCH_SIZE
from threadstore.transfer import export_threads


async def test_thread_is_read_from_one_snapshot(store, thread, sql):
    await thread.append(*make_turns(SCAN_BATCH_SIZE, size=4))
    lines = []

    def write_text(text):
        if '"type":"message"' in text:
            sql("DELETE FROM threadstore_messages")
        lines.extend(text.splitlines())

    await export_threads(store, SimpleNamespace(write=write_text))
    assert json.loads(lines[-2]) == {"type": "end", "records": 2 * SCAN_BATCH_SIZE}


async def test_file_write_error_is_not_reported_as_a_database_error(store, thread):
    def write_text(text):
        if '"type":"message"' in text:
            raise OSError("No space left on device")

    await thread.append(make_user_message("one"))
    with pytest.raises(OSError, match="No space"):
        await export_threads(store, SimpleNamespace(write=write_text))


async def test_markdown_export_escapes_markup(store, thread, export_to_string):
    await thread.append(make_user_message("```\n<script>"), make_tool_calls("1", name="<b>"))
    await thread.update(title="![x](y)\n# z")
    text = await export_to_string(store, format="markdown")
    assert text.startswith("# !\\[x\\](y) \\# z\n")
    assert "````text\n```\n<script>\n````" in text
    assert "Tool call: \\<b\\>" in text
