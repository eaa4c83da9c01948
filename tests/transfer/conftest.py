import io
import json

import pytest

from threadstore.transfer import export_threads


@pytest.fixture
def write_input_file(tmp_path):
    """Write bytes or text verbatim, or other values as JSON Lines, and return the file's path."""

    def write_file(*values, name="chats.jsonl"):
        content = values[0]
        if not isinstance(content, str | bytes):
            content = "".join(json.dumps(value) + "\n" for value in values)
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def export_to_string():
    async def export_store(store, **options):
        file = io.StringIO()
        await export_threads(store, file, **options)
        return file.getvalue()

    return export_store
