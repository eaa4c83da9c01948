"""An erase deletes a message from every branch, and keeps the rest of the tree."""

import random
from datetime import timedelta

import pytest

from tests.storage.erasure.helpers import (
    SECRET,
    find_tables_containing,
    load_ids,
    make_messages,
    make_transcript,
)
from tests.support.chats import load_transcript, make_tool_calls, make_tool_result, make_user_message
from threadstore import Message, RecallTool

STEP_COUNT = 50


@pytest.mark.parametrize("leaf_id", ["b", "c", "d"])
async def test_children_are_reattached_to_the_erased_messages_parent(store, thread, sql, leaf_id):
    await thread.append(*make_messages("aXb"))
    await thread.create_branch(*make_messages("c"), parent_id="X")
    await thread.create_branch(*make_messages("d"), parent_id="a")
    await thread.switch_branch(leaf_id)
    assert await thread.search("xyzzy", include_branches=True)
    assert (await thread.erase("X")).deleted == (leaf_id != "d")
    assert await load_ids(thread) == f"a{leaf_id}"
    assert await thread.list_branch_points() == {leaf_id: ["b", "c", "d"]}
    assert [await load_ids(thread, at=revision) for revision in (1, 2, 3)] == ["ab", "ac", "ad"]
    assert find_tables_containing(sql) == await thread.search("xyzzy", include_branches=True) == []
    assert (await store.verify()).problems == []


async def test_erase_reaches_a_branch_that_a_rewind_hid(store, thread, sql):
    await thread.append(*make_messages("abXc"))
    revision = (await thread.create_branch(*make_messages("d"), parent_id="b")).revision
    await thread.rewind("a")
    await thread.erase("X")
    await thread.restore(revision)
    assert await load_ids(thread, leaf_id="c") == "abc"
    assert find_tables_containing(sql) == []
    assert (await store.verify()).problems == []


async def test_equal_content_is_erased_only_where_save_displaced_it(store, thread):
    await thread.save([*make_messages("a"), Message(SECRET, "displaced"), *make_messages("b")])
    await thread.save(make_messages("ac"))
    await thread.append(Message(SECRET, "explicit"))
    await thread.create_branch(*make_messages("dX"), parent_id="c")
    await thread.erase("X")
    assert [hit.message.id for hit in await thread.search("xyzzy", include_branches=True)] == ["explicit"]
    assert await load_ids(thread, leaf_id="b") == "ab"
    assert (await store.verify()).problems == []


async def test_forks_own_equal_message_is_kept_when_the_inherited_one_is_on_an_explicit_branch(thread):
    await thread.append(*make_messages("aX"))
    fork = await thread.fork("fork")
    await fork.create_branch(*make_transcript("bX"), parent_id="a")
    await thread.erase("X")
    assert await load_transcript(fork) == make_transcript("abX")
    assert await fork.list_branch_points() == {}


async def test_erase_follows_a_new_id_into_a_fork_of_a_fork(thread, sql):
    await thread.append(*make_messages("aX"))
    fork = await thread.fork("fork")
    await fork.remove("X")
    await fork.append(Message(SECRET, "new id"))
    await fork.fork("nested")
    await thread.erase("X")
    assert find_tables_containing(sql) == []


async def test_title_is_cleared_only_if_it_is_from_the_erased_message(store, thread):
    await thread.append(*make_messages("Xb"))
    await thread.update(title="My password is xy…")
    await thread.edit("X", make_user_message("reworded"))
    await thread.fork("inherited")
    await (await thread.fork("renamed")).update(title="Account help")
    await thread.erase("b")
    assert (await thread.info()).title == "My password is xy…"
    await thread.erase("X")
    titles = {info.id: info.title for info in await store.threads()}
    assert titles == {thread.id: None, "inherited": None, "renamed": "Account help"}


async def test_random_erasures_and_prunes_destroy_only_their_targets(store, sql):
    """Each message's text is its id, and recall results quote some of them."""
    rng, threads, erased_ids = random.Random(3), [store.thread("root")], []

    def list_tree_ids(thread):
        statement = """
            SELECT id FROM threadstore_messages WHERE thread_id = ?
            UNION SELECT id FROM threadstore_branches WHERE thread_id = ? AND hidden_by = 0
        """
        return sorted(id for (id,) in sql(statement, thread.id, thread.id))

    for step in range(STEP_COUNT):
        thread = rng.choice([threads[0], *threads[-2:]])
        loaded, tree_ids = await thread.load(), list_tree_ids(thread)
        new_messages = [Message(make_user_message(f"<{step}{letter}>"), f"{step}{letter}") for letter in "ab"]
        change = rng.choice(
            ["branch", "branch", "save", "switch", "recall", "recall", "erase", "erase", "other"]
        )
        if change == "branch" or not loaded:
            await thread.create_branch(*new_messages, parent_id=rng.choice([None, *tree_ids]))
        elif change == "save":
            await thread.save([*loaded[: rng.randrange(len(loaded))], *new_messages])
        elif change == "switch":
            await thread.switch_branch(rng.choice(tree_ids))
        elif change == "recall":
            text = await RecallTool(thread)({"id": rng.choice(loaded).id, "before": 1})
            call, result = make_tool_calls(f"c{step}", name="recall"), make_tool_result(f"c{step}", text)
            await thread.append(Message(call, f"{step}call"), Message(result, f"{step}result"))
        elif change == "erase" and (root_ids := list_tree_ids(threads[0])):
            erased_ids.append(rng.choice(root_ids))
            expected = [[id for id in list_tree_ids(checked) if id != erased_ids[-1]] for checked in threads]
            await store.search("a", include_branches=True)
            await threads[0].erase(erased_ids[-1])
            assert list(map(list_tree_ids, threads)) == expected
            assert find_tables_containing(sql, f"<{erased_ids[-1]}>") == []
            assert (await store.verify()).problems == []
        else:
            match rng.choice(["fork", "rewind", "remove", "prune"]):
                case "fork":
                    threads.append(await thread.fork(f"fork{step}", at=rng.choice(tree_ids)))
                case "prune":
                    await store.prune(versions_older_than=timedelta(0))
                case method:
                    await getattr(thread, method)(rng.choice(loaded).id)
    assert len(erased_ids) > 5
