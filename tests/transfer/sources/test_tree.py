import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.faults.test_corrupt_imports import EDGE_CASE_VALUES, iterate_json_locations
from tests.support.chats import make_user_message
from tests.transfer.sources.helpers import (
    START_SECONDS,
    TREE,
    build_chatgpt,
    build_claude_ai,
    build_claude_code,
    build_librechat,
    build_open_webui,
    load_passages,
)
from threadstore import InvalidMessage, Message
from threadstore.transfer import import_threads
from threadstore.transfer.readers import read_conversations

EXPORTS = {
    "chatgpt": [[build_chatgpt()]],
    "claude_ai": [[build_claude_ai()]],
    "open_webui": [[build_open_webui()]],
    "librechat_flat": [build_librechat()],
    "librechat_recursive": [build_librechat(is_recursive=True)],
    "claude_code": [{"type": "summary", "summary": "Passes", "leafUuid": "a2"}, *build_claude_code()],
}


def get_ids(messages):
    return [message.id for message in messages]


@pytest.mark.parametrize("product", EXPORTS)
async def test_branches_times_and_title_are_imported_once(store, write_input_file, export_to_string, product):
    path, thread = write_input_file(*EXPORTS[product]), store.thread("c")
    result = await import_threads(store, path)
    assert (result.threads, result.messages, result.inactive_messages) == (1, 4, 3)
    assert await load_passages(thread) == [("text", TREE[index][3]) for index in (0, 2, 5, 6)]
    assert [message.created_at.timestamp() - START_SECONDS for message in await thread.load()] == [0, 2, 5, 6]
    info = await thread.info()
    assert (info.title, info.updated_at.timestamp()) == ("Passes", START_SECONDS + 6)
    assert get_ids(await thread.list_siblings("a1")) == ["a1-old", "a1"]

    await thread.switch_branch("q2-old")
    assert get_ids(await thread.load()) == ["q1", "a1", "q2-old", "a2-old"]
    assert get_ids(await thread.list_siblings("q2")) == ["q2-old", "q2"]
    exported = await export_to_string(store)
    assert (await import_threads(store, path)).unchanged == 1
    assert await export_to_string(store) == exported
    assert (await store.verify()).problems == []


async def test_later_export_adds_its_messages_and_selects_its_branch(store, write_input_file):
    await import_threads(store, write_input_file(build_chatgpt(TREE[:2])))
    result = await import_threads(store, write_input_file(build_chatgpt()))
    assert (result.extended, result.messages, result.inactive_messages) == (1, 3, 2)
    assert get_ids(await store.thread("c").load()) == ["q1", "a1", "q2", "a2"]
    assert (await import_threads(store, write_input_file(build_chatgpt(TREE[:2])))).unchanged == 1
    assert (await store.verify()).problems == []


async def test_later_export_keeps_a_transcript_that_was_continued(store, write_input_file):
    thread = store.thread("c")
    await import_threads(store, write_input_file(build_chatgpt(TREE[:3])))
    [own_id] = (await thread.append(make_user_message("mine"))).ids
    result = await import_threads(store, write_input_file(build_chatgpt()))
    assert (result.messages, result.inactive_messages) == (0, 4)
    assert get_ids(await thread.load()) == ["q1", "a1", own_id]
    assert get_ids(await thread.list_siblings(own_id)) == [own_id, "q2-old", "q2"]


@pytest.mark.parametrize("method_name", ["erase", "remove"])
async def test_reimport_does_not_restore_a_deleted_message(store, write_input_file, method_name):
    thread, path = store.thread("c"), write_input_file(build_chatgpt())
    await import_threads(store, path)
    await getattr(thread, method_name)("a2")
    assert (await import_threads(store, path)).unchanged == 1
    longer_tree = build_chatgpt([*TREE, ("q3", "a2", "user", "Thanks.")])
    assert (await import_threads(store, write_input_file(longer_tree))).conflicts == 1
    assert get_ids(await thread.load()) == ["q1", "a1", "q2"]


@pytest.mark.parametrize("nodes", [[("q1", None, "user", "Edited.")], [("other", None, "user", "Other.")]])
async def test_other_content_under_the_same_id_is_a_conflict(store, write_input_file, nodes):
    await import_threads(store, write_input_file(build_chatgpt(nodes)))
    assert (await import_threads(store, write_input_file(build_chatgpt()))).conflicts == 1
    assert await load_passages(store.thread("c")) == [("text", nodes[0][3])]


@pytest.mark.parametrize(
    ("node_id", "parent_id", "expected_error"),
    [("root", "a2", "own ancestor"), ("a1", "gone", "parent 'gone' of message 'a1'"), ("a1", 7, "not 7")],
)
async def test_broken_tree_is_named_and_skipped(store, write_input_file, node_id, parent_id, expected_error):
    broken = build_chatgpt(id="broken")
    broken["mapping"][node_id]["parent"] = parent_id
    with pytest.raises(InvalidMessage, match=f"{expected_error}.*conversation 'broken'"):
        await import_threads(store, write_input_file([broken, build_chatgpt()]))
    assert get_ids(await store.threads()) == ["c"]


async def test_message_converted_differently_from_the_same_original_is_kept(store, write_input_file):
    conversation = build_chatgpt([("s", None, "system", ""), ("a", "s", "assistant", "Dry.\ue206")])
    data = {"role": "assistant", "content": "Dry.\ue206"}
    await store.thread("c").append(
        Message(data, "a", fields={"chatgpt": conversation["mapping"]["a"]["message"]})
    )
    assert (await import_threads(store, write_input_file(conversation))).unchanged == 1


async def test_inactive_message_without_its_parent_becomes_a_root(store, write_input_file):
    conversation = build_chatgpt()
    conversation["mapping"]["q2-old"]["parent"] = "gone"
    await import_threads(store, write_input_file(conversation))
    assert get_ids(await store.thread("c").list_siblings("q1")) == ["q1", "q2-old"]


@settings(max_examples=150)
@given(st.sampled_from(list(EXPORTS)), st.integers(0, 999), EDGE_CASE_VALUES)
def test_mutated_export_is_read_or_rejected_with_invalid_message(tmp_path_factory, product, index, value):
    records = json.loads(json.dumps(EXPORTS[product]))
    locations = list(iterate_json_locations(records))
    container, key = locations[index % len(locations)]
    container[key] = value
    path = tmp_path_factory.getbasetemp() / "mutated.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    try:
        conversations = list(read_conversations(path))
    except InvalidMessage:
        return
    assert all(conversation.id for conversation in conversations)
