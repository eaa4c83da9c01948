"""Lossless exports of trees: round trips, corrupt trees, and stores that have changed since the export."""

import json

import pytest

from tests.support.sample_trees import build_full_tree, build_small_tree, make_message
from threadstore import InvalidMessage, NotFound, Store
from threadstore.transfer import import_threads
from threadstore.transfer.records import CHILD_RECORD_TYPES


async def read_tree(thread):
    """Return what the API shows of a tree from `build_full_tree`."""

    def describe(messages):
        return [(item.id, item.data, item.pinned, item.fields, item.parent_id) for item in messages]

    with pytest.raises(NotFound, match="pruned"):
        await thread.load(at=1)
    return [
        await thread.log(),
        await thread.list_branch_points(),
        describe(await thread.drafts()),
        *[describe(await thread.load(leaf_id=leaf_id)) for leaf_id in ("image", "q3", "q4", "q5")],
        *[describe(await thread.load(at=at)) for at in range(2, await thread.revision())],
    ]


async def test_tree_survives_a_round_trip_through_both_databases(
    sqlite_url, postgres_url, write_input_file, export_to_string
):
    async with Store(":memory:") as source:
        expected = await read_tree(await build_full_tree(source, "t"))
        original_text = text = await export_to_string(source)
    assert {json.loads(line).get("type") for line in text.splitlines()} >= {*CHILD_RECORD_TYPES} - {
        "metadata"
    }
    for url in (postgres_url, sqlite_url):
        async with Store(url) as store:
            result = await import_threads(store, write_input_file(text))
            assert (result.threads, result.messages, result.inactive_messages, result.erased) == (1, 3, 4, 0)
            thread, text = store.thread("t"), await export_to_string(store)
            assert (text, await read_tree(thread)) == (original_text, expected)
            assert (await import_threads(store, write_input_file(text))).unchanged == 1

            [image] = await thread.load(leaf_id="image")
            assert image.data["parts"][0]["inline_data"]["data"] == b"\x89PNG\0\xff"
            assert [hit.message.id for hit in await thread.search("q3", include_branches=True)] == ["q3"]
            assert (await thread.append(make_message("erased"))).skipped_ids == ["erased"]
            await thread.restore(3)
            assert [message.id for message in await thread.load(leaf_id="hidden")][-2:] == ["q2", "hidden"]
            assert (await store.verify()).problems == []


async def test_markdown_contains_only_the_transcript(store, thread, export_to_string):
    await build_small_tree(thread)
    lines = (await export_to_string(store, format="markdown")).splitlines()
    assert [line for line in lines if "text of" in line] == ["text of q1", "text of a2", "text of q3"]


# The type and id of the record to change, the changes, the record whose line is reported, and the reason.
CORRUPTIONS = [
    (("branch", "a1"), {"parent_id": "q2"}, ("branch", "q2"), "forms a cycle"),
    (("branch", "q2"), {"parent_id": "q2"}, ("branch", "q2"), "forms a cycle"),
    (("branch", "a1"), {"parent_id": "x"}, ("branch", "a1"), "parent 'x' does not exist"),
    (("branch", "a1"), {"parent_id": None}, ("branch", "a1"), "parent_id"),
    (("branch", "a1"), {"hidden_by": 2}, ("branch", "q2"), "was hidden"),
    (("branch", "q2"), {"id": "a1"}, ("branch", "q2"), "repeated"),
    (("branch", "q2"), {"id": "q3"}, ("branch", "q2"), "also in the transcript"),
    (("branch", "q2"), {"sequence": 0}, ("branch", "q2"), "sequence 0"),
    (("branch", "q2"), {"ordinal": 2**50}, ("branch", "q2"), "last_position"),
    (("branch", "q2"), {"last_active": 3}, ("branch", "q2"), "last_active 3"),
    (("branch", "q2"), {"body": None}, ("branch", "q2"), "does not match its version"),
    (("node", "q3"), {"id": "q2"}, ("node", "q3"), "also has a branch row"),
    (("superseded", "q2"), {"version": "x"}, ("superseded", "q2"), "no row has its body"),
    (("thread", "support-42"), {"branched": 0}, ("branch", "a1"), "branched 0"),
    (("thread", "support-42"), {"branched": 3}, ("thread", "support-42"), "branched 3"),
]


async def test_corrupt_tree_is_refused_with_its_line(store, thread, write_input_file, export_to_string):
    await build_small_tree(thread)
    lines = (await export_to_string(store)).splitlines()
    await thread.delete()
    for changed, changes, reported, reason in CORRUPTIONS:
        records = list(map(json.loads, lines))
        indexes = {(record.get("type"), record.get("id")): index for index, record in enumerate(records)}
        records[indexes[changed]].update(changes)
        with pytest.raises(InvalidMessage, match=f"line {indexes[reported] + 1}: .*{reason}"):
            await import_threads(store, write_input_file(*records))
        assert (await store.verify()).threads == 0


async def test_only_format_version_1_may_omit_the_keys_of_the_tree(
    store, thread, write_input_file, export_to_string
):
    await thread.append(make_message("q1"))
    records = list(map(json.loads, (await export_to_string(store)).splitlines()))
    await thread.delete()
    del records[1]["branched"]
    with pytest.raises(InvalidMessage, match=r"line 2: .* no 'branched' key"):
        await import_threads(store, write_input_file(*records))
    records[0]["format_version"] = 1
    assert (await import_threads(store, write_input_file(*records))).messages == 1


async def test_branch_that_the_stored_thread_lacks_is_a_conflict(
    store, thread, write_input_file, export_to_string
):
    await build_small_tree(thread)
    async with Store(":memory:") as replica:
        await import_threads(replica, write_input_file(await export_to_string(store)))
        await replica.thread(thread.id).create_branch(make_message("a3"), parent_id="q1", activate=False)
        path = write_input_file(await export_to_string(replica))
    await thread.append(make_message("a4"))
    result = await import_threads(store, path)
    assert (result.unchanged, result.conflicts) == (0, 1)
    assert "other branches" in result.reasons[0]


async def test_conversation_does_not_duplicate_an_inactive_id(store, thread, write_input_file):
    messages = [{**make_message(message_id).data, "id": message_id} for message_id in ("q1", "a1")]
    await thread.append(messages[0])
    await thread.create_branch(messages[1], parent_id="q1", activate=False)
    result = await import_threads(store, write_input_file({"id": thread.id, "messages": messages}))
    assert (result.conflicts, (await store.verify()).problems) == (1, [])


@pytest.mark.parametrize("erased_id", ["a1", "a2"])
async def test_erased_message_is_not_restored(store, thread, write_input_file, export_to_string, erased_id):
    await build_small_tree(thread)
    path = write_input_file(await export_to_string(store))
    await thread.erase(erased_id)
    assert (await import_threads(store, path)).conflicts == 1
    assert f"text of {erased_id}" not in await export_to_string(store)


async def test_restored_forks_lose_what_their_ancestor_erased(
    store, thread, write_input_file, export_to_string
):
    await build_small_tree(thread)
    fork = await thread.fork("z-fork")
    nested_fork = await fork.fork("a-nested")
    await fork.create_branch(make_message("a3"), parent_id="q1")
    path = write_input_file(await export_to_string(store, threads=[nested_fork.id, fork.id]))
    await nested_fork.delete()
    await fork.delete()
    await thread.erase("a2")

    result = await import_threads(store, path)
    assert (result.threads, result.erased) == (2, 2)
    assert "text of a2" not in await export_to_string(store)
    for restored in (fork, nested_fork):
        assert [message.id for message in await restored.load(leaf_id="q3")] == ["q1", "q3"]
        assert (await restored.append(make_message("a2"))).skipped_ids == ["a2"]
    assert (await store.verify()).problems == []


async def test_import_erases_nothing_because_of_its_own_tombstones(store, write_input_file, export_to_string):
    async with Store(":memory:") as source:
        parent = source.thread("parent")
        await parent.append(make_message("q1"))
        fork = await parent.fork("fork")
        await parent.append(make_message("a1"))
        await parent.erase("a1")
        await fork.append(make_message("a1"))
        text = await export_to_string(source)
    assert (await import_threads(store, write_input_file(text))).erased == 0
    assert await export_to_string(store) == text


async def test_export_imports_after_a_save_skipped_an_erased_first_message(
    store, thread, write_input_file, export_to_string
):
    history = [make_message("q1"), make_message("a1")]
    await thread.save(history)
    await thread.erase("q1")
    assert (await thread.save([*history, make_message("q2")])).skipped_ids == ["q1"]
    text = await export_to_string(store)
    async with Store(":memory:") as target:
        await import_threads(target, write_input_file(text))
        assert await export_to_string(target) == text
