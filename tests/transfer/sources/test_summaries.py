"""An erase deletes the summaries that another product wrote, which may repeat the erased message."""

import pytest

from tests.transfer.sources.helpers import (
    TREE,
    build_chatgpt,
    build_claude_ai,
    build_claude_code,
    build_librechat,
    build_open_webui,
)
from threadstore.transfer import import_threads

SUMMARY = "The user's code is xyzzy."


def build_exports():
    open_webui, librechat = build_open_webui(), build_librechat()
    open_webui["chat"]["history"]["messages"]["a2-old"]["contextSummary"] = SUMMARY
    librechat["messages"][-1] |= {"text": "", "content": [{"type": "summary", "content": SUMMARY}]}
    nodes = [TREE[0], ("s", "q1", "user", SUMMARY), ("a", "s", "assistant", "Done.")]
    return {
        "chatgpt": [[build_chatgpt() | {"safe_urls": ["https://example.com/xyzzy"]}]],
        "claude_ai": [[build_claude_ai() | {"summary": SUMMARY}]],
        "open_webui": [[open_webui]],
        "librechat": [librechat],
        "claude_code": build_claude_code(nodes, s={"isCompactSummary": True}),
    }


@pytest.mark.parametrize("product", build_exports())
async def test_an_erase_deletes_imported_summaries(store, write_input_file, export_to_string, product):
    path, thread = write_input_file(*build_exports()[product]), store.thread("c")
    await import_threads(store, path)
    await thread.fork("fork")
    await thread.update_fields({"label": "own"})
    assert "xyzzy" in await export_to_string(store)

    await thread.erase("q1")
    assert (await import_threads(store, path)).messages == 0
    assert "xyzzy" not in await export_to_string(store)
    assert (await thread.info()).fields["label"] == "own"
    assert (await store.verify()).ok
