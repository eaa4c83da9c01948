import json

import pytest

from tests.support.chats import (
    ScriptedSummarizer,
    load_transcript,
    make_assistant_message,
    make_turns,
    make_user_message,
)
from threadstore import Compactor, InvalidArgument, InvalidMessage, Message, Store, summarize_oldest
from threadstore.database.tables import SCHEMA
from threadstore.storage.reads import SCAN_BATCH_SIZE
from threadstore.transfer import import_threads
from threadstore.transfer.archive import USAGE_RECORD
from threadstore.transfer.records import CHILD_RECORD_TYPES, THREAD_RECORD

EXPORTED_TABLES = [record_type.table.name for record_type in (THREAD_RECORD, *CHILD_RECORD_TYPES.values())]
EXPORTED_TABLES.append(USAGE_RECORD.table.name)


async def populate_store(store):
    thread = store.thread("a")
    edge_case_message = Message(
        {"z": 2**70, "role": "user", "content": "\0\ud800é"}, pinned=True, fields={"vote": 1.0}
    )
    ids = (await thread.append(edge_case_message, *make_turns(SCAN_BATCH_SIZE // 2 + 5, size=4))).ids
    await thread.edit(ids[1], make_user_message("edited"))
    await thread.remove(ids[2])
    await thread.erase(ids[3])
    await thread.create_branch(make_user_message("alternative"), parent_id=ids[-2])
    await thread.draft("d", make_assistant_message("unfini"))
    await thread.update(title="Títle", fields={"plan": "pro"})
    await Compactor(1000, summarize_oldest(ScriptedSummarizer())).context(thread)
    await (await thread.fork("deleted", at=ids[5])).fork("fork")
    await store.thread("deleted").delete()
    await store.metadata.set("app", "nothing", None)
    await store.scoped("ann").thread("a").append(make_user_message("hers"))
    await store.scoped("bob").metadata.set("app", "theme", ["dark"])


def test_every_table_but_the_deletion_markers_is_exported_or_derived():
    omitted_tables = [name for name in SCHEMA.tables if name not in EXPORTED_TABLES and "search" not in name]
    omitted_tables.remove("threadstore_attachments")  # Its data is inline in the exported messages.
    transient_names = ("changes", "deleted_threads", "run_events", "runs")
    assert sorted(omitted_tables) == [f"threadstore_{name}" for name in transient_names]


async def test_round_trip_preserves_history_and_checkpoints(
    store, write_input_file, export_to_string, tmp_path
):
    async with Store(tmp_path / "source.db") as source:
        await populate_store(source)
        text = await export_to_string(source)
        result = await import_threads(store, write_input_file(text))
        assert (result.threads, result.conflicts) == (3, 0)
        imported_thread, source_thread = store.thread("a"), source.thread("a")
        assert (await imported_thread.info(), await imported_thread.log()) == (
            await source_thread.info(),
            await source_thread.log(),
        )
        assert (await imported_thread.load(at=1), await imported_thread.drafts()) == (
            await source_thread.load(at=1),
            await source_thread.drafts(),
        )
    assert {json.loads(line).get("type") for line in text.split("\n")[:-1]} >= CHILD_RECORD_TYPES.keys()
    assert await export_to_string(store) == text
    summarizer = ScriptedSummarizer()
    assert (await Compactor(1000, summarize_oldest(summarizer)).context(imported_thread)).from_checkpoint
    assert summarizer.requests == []
    assert await store.scoped("bob").metadata.get("app", "theme") == ["dark"]
    assert (await store.thread("fork").info()).forked_from == "a"

    await imported_thread.append(make_user_message("later"))
    second_result = await import_threads(store, write_input_file(text))
    assert (second_result.unchanged, second_result.messages, second_result.conflicts) == (3, 0, 0)


async def test_scoped_import_accepts_only_a_single_owner_export(store, write_input_file, export_to_string):
    for owner in ("ann", "bob"):
        await store.scoped(owner).thread(owner).append(make_user_message(f"by {owner}"))
    with pytest.raises(InvalidArgument, match="several owners"):
        await import_threads(store.scoped("eve"), write_input_file(await export_to_string(store)))
    owner_export = await export_to_string(store.scoped("ann"))
    assert "bob" not in owner_export
    await import_threads(store.scoped("eve"), write_input_file(owner_export))
    assert [info.id for info in await store.scoped("eve").threads()] == ["ann"]


async def test_conflicting_thread_and_metadata_are_not_overwritten(
    store, thread, write_input_file, export_to_string
):
    await thread.append(make_user_message("old"))
    await store.metadata.set("app", "key", 1)
    text = await export_to_string(store)
    await thread.save([make_user_message("new")])
    await store.metadata.set("app", "key", 2)
    assert (await import_threads(store, write_input_file(text))).conflicts == 2
    assert (await load_transcript(thread), await store.metadata.get("app", "key")) == (
        [make_user_message("new")],
        2,
    )


@pytest.mark.parametrize(
    ("corrupt_text", "expected_error"),
    [
        (lambda text: text.replace('"two"', '"too"'), "line 4: the body does not match its version"),
        (lambda text: text.replace('"pinned":false', '"pinned":"no"'), "line 3: 'pinned' must be"),
        (lambda text: text.replace('"role":"user","tokens"', '"tokens"'), "line 3: .* no 'role'"),
        (lambda text: text.replace('"format_version":2', '"format_version":3'), "line 1: .*_version 3, "),
        (lambda text: text.replace('"format_version":2', '"format_version":"2"'), "line 1: .* an integer"),
        (lambda text: text.replace(text.splitlines(True)[3], ""), "line 4: .* missing"),
        (lambda text: text.replace(line := text.splitlines(True)[3], line * 2), "line 5: .* repeated"),
        (lambda text: "".join(text.splitlines(True)[:4]), "line 4: the export is truncated"),
    ],
)
async def test_corrupt_export_is_rejected(
    store, thread, write_input_file, export_to_string, corrupt_text, expected_error
):
    await thread.append(make_user_message("one"), make_user_message("two"))
    text = await export_to_string(store)
    await thread.delete()
    with pytest.raises(InvalidMessage, match=expected_error):
        await import_threads(store, write_input_file(corrupt_text(text)))
    assert await thread.info() is None


async def test_export_is_recognized_in_any_key_order_but_not_in_an_array(
    store, thread, write_input_file, export_to_string
):
    await thread.append(make_user_message("one"))
    lines = (await export_to_string(store)).splitlines()
    records = [dict(reversed(json.loads(line).items())) for line in lines]
    await thread.delete()
    with pytest.raises(InvalidMessage, match=r"line 1: .* lossless export, .* outside any array"):
        await import_threads(store, write_input_file(records))
    await import_threads(store, write_input_file(*records))
    assert await load_transcript(thread) == [make_user_message("one")]
