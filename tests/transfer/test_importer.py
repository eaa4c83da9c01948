import asyncio
import tracemalloc
from types import SimpleNamespace

import pytest

from tests.support.chats import load_transcript, make_turns, make_user_message
from threadstore import Compactor, Store
from threadstore.transfer import export_threads, import_threads, importer, staging


async def test_imported_thread_is_equivalent_to_an_appended_thread(store, write_input_file, sql):
    await import_threads(store, write_input_file({"id": "a", "messages": make_turns(5)}))
    result = await import_threads(store, write_input_file({"id": "a", "messages": make_turns(20)}))
    assert (result.extended, result.messages) == (1, 30)
    await store.thread("a").append(make_user_message("zebra"))
    await store.thread("b").append(*make_turns(20), make_user_message("zebra"))
    assert len(sql("SELECT DISTINCT message_count, tokens, prefix_hash FROM threadstore_threads")) == 1
    assert await load_transcript(store.thread("a"), at=1) == make_turns(5)
    assert await store.thread("a").search("u12")
    assert (await Compactor(500).context(store.thread("a"))).messages[-1] == make_user_message("zebra")
    assert (
        await import_threads(store, write_input_file({"id": "a", "messages": make_turns(20)}))
    ).unchanged == 1


@pytest.mark.parametrize("method_name", ["erase", "remove"])
async def test_reimport_does_not_restore_a_deleted_message(store, write_input_file, method_name):
    path, thread = write_input_file({"id": "a", "messages": make_turns(1)}), store.thread("a")
    await import_threads(store, path)
    await getattr(thread, method_name)((await thread.load())[-1].id)
    assert (await import_threads(store, path)).conflicts == 1
    assert await load_transcript(thread) == make_turns(1)[:1]


async def test_duplicate_thread_id_keeps_the_first_conversation(store, write_input_file):
    path = write_input_file(
        {"id": "a", "messages": make_turns(1)}, {"id": "a", "messages": make_turns(2, start=5)}
    )
    [reason] = (await import_threads(store, path)).reasons
    assert "line 2: thread 'a' already holds other messages" in reason
    assert await load_transcript(store.thread("a")) == make_turns(1)


async def test_concurrent_imports_create_each_thread_once(url, store, write_input_file):
    path = write_input_file(*({"id": str(id), "messages": make_turns(1)} for id in range(60)))
    async with Store(url) as other_store:
        results = await asyncio.gather(import_threads(store, path), import_threads(other_store, path))
    assert sum(result.threads for result in results) == 60
    assert (await store.stats()).messages == 120


async def test_peak_memory_is_independent_of_thread_size(store, write_input_file, monkeypatch):
    monkeypatch.setattr(staging, "_MAX_IDS_IN_MEMORY", 100)
    monkeypatch.setattr(importer, "_BATCH_BYTES", 2**20)
    peak_bytes = []
    for message_count in (1500, 4500):
        messages = [
            {**make_user_message("word " * 600), "id": f"m{index % (message_count - 1)}"}
            for index in range(message_count)
        ]
        path = write_input_file({"messages": messages, "id": str(message_count)})
        tracemalloc.start()
        try:
            await import_threads(store, path)
            await export_threads(store, SimpleNamespace(write=len))
            peak_bytes.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert await load_transcript(store.thread("4500")) == messages
    assert peak_bytes[1] - peak_bytes[0] < 2_000_000  # The second file is 9 MB larger.
