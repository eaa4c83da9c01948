import asyncio
import random
from contextlib import suppress
from datetime import timedelta

import pytest

from tests.support.chats import load_transcript, make_assistant_message, make_user_message
from tests.support.trees import create_tree, list_sibling_ids, load_ids, make_messages
from threadstore import Compactor, Conflict, InvalidArgument, Message, NotFound, schema
from threadstore.storage import paths


async def test_regenerated_reply_is_a_sibling_of_the_first(thread):
    await thread.append(*make_messages("qa"))
    result = await thread.create_branch(parent_id="q")
    assert (result.revision, result.deleted, await load_ids(thread)) == (2, 1, "q")
    await thread.append(*make_messages("b"))
    assert await list_sibling_ids(thread, "a") == await list_sibling_ids(thread, "b") == "ab"
    assert await list_sibling_ids(thread, "q") == "q"
    assert await thread.list_branch_points() == {"b": ["a", "b"]}
    assert [await load_ids(thread, leaf_id=leaf_id) for leaf_id in "qab"] == ["q", "qa", "qb"]


async def test_switch_descends_to_the_last_active_leaf(store, thread):
    await create_tree(thread)
    await thread.switch_branch("d")
    await thread.switch_branch("c")
    await thread.create_branch(*make_messages("g"), parent_id="b", activate=False)
    result = await thread.switch_branch("e")
    assert (result.ids, result.inserted, result.deleted) == (["e", "f"], 2, 2)
    await thread.switch_branch("b")
    assert await load_ids(thread) == "abc"
    assert list((await thread.list_branch_points()).items()) == [("b", ["b", "e"]), ("c", ["c", "d", "g"])]
    revision = await thread.revision()
    assert (await thread.switch_branch("a")).revision == revision
    assert (await store.verify()).ok


async def test_leaves_are_the_last_messages_of_the_visible_inactive_branches(thread):
    await create_tree(thread)
    assert await thread.list_leaves() == make_messages("df")
    await thread.rewind("a")
    assert await thread.list_leaves() == make_messages("f")


async def test_each_revision_loads_and_no_body_is_stored_twice(store, thread, sql):
    await create_tree(thread)
    await thread.edit("c", make_user_message("edited"))
    await thread.switch_branch("d")
    assert [await load_ids(thread, at=revision) for revision in range(1, 7)] == [
        *("abc", "abd", "aef", "abc", "abc", "abd")
    ]
    assert (await load_transcript(thread, at=1))[-1] == make_user_message("c")
    assert [version.data["content"] for version in await thread.versions("c")] == ["c", "edited"]
    assert sql("SELECT id FROM threadstore_superseded WHERE body <> ''") == [("c",)]
    stats = await store.stats()
    assert (stats.messages, stats.branches, stats.inactive_messages, stats.superseded) == (3, 2, 3, 1)


async def test_inactive_write_changes_the_revision_and_not_the_transcript(thread):
    await thread.append(*make_messages("ab"))
    compactor = Compactor(1000)
    await compactor.context(thread)
    await thread.create_branch(*make_messages("cd"), parent_id=None, activate=False)
    result = await thread.create_branch(*make_messages("e"), parent_id="d", activate=False)
    assert (result.revision, result.inserted) == (3, 1)
    await thread.append(*make_messages("f"))
    assert (await compactor.context(thread)).messages == [make_user_message(text) for text in "abf"]
    await thread.switch_branch("c")
    assert [await load_ids(thread, at=revision) for revision in (2, 3, 5)] == ["ab", "ab", "cde"]
    log = [(entry.inserted, entry.deleted, entry.deactivated) for entry in reversed(await thread.log())]
    assert log == [(2, 0, 0), (2, 0, 2), (1, 0, 1), (1, 0, 0), (3, 3, 3)]


async def test_unknown_or_foreign_parent_changes_nothing(store, thread, sql):
    await thread.append(*make_messages("ab"))
    await thread.remove("b")
    await store.thread("other").append(*make_messages("x"))
    await store.scoped("ann").thread(thread.id).append(*make_messages("y"))
    headers = sql("SELECT * FROM threadstore_threads ORDER BY owner, thread_id")
    for target, message_id in (*((thread, name) for name in "bxyz"), (store.thread("missing"), "a")):
        for call in (
            target.create_branch(*make_messages("n"), parent_id=message_id),
            target.create_branch(*make_messages("n"), parent_id=message_id, activate=False),
            target.draft("n", make_user_message("n"), parent_id=message_id),
            target.switch_branch(message_id),
            target.list_siblings(message_id),
            target.load(leaf_id=message_id),
        ):
            with pytest.raises(NotFound):
                await call
    assert (await store.thread("missing").create_branch(parent_id=None)).revision == 0
    assert sql("SELECT * FROM threadstore_threads ORDER BY owner, thread_id") == headers
    for call in (thread.create_branch(parent_id=""), thread.load(at=1, leaf_id="a"), thread.switch_branch(1)):
        with pytest.raises(InvalidArgument):
            await call


async def test_repeated_create_branch_adds_nothing(thread):
    await create_tree(thread)
    await thread.create_branch(*make_messages("xy"), parent_id="a")
    revision = (await thread.append(*make_messages("z"))).revision
    assert (await thread.create_branch(*make_messages("xy"), parent_id="a")).revision == revision
    assert (
        await thread.create_branch(*make_messages("e"), parent_id="a", activate=False)
    ).revision == revision
    with pytest.raises(Conflict, match="another parent"):
        await thread.create_branch(*make_messages("d"), parent_id="a")
    with pytest.raises(Conflict, match="different content"):
        await thread.create_branch(Message(make_user_message("other"), "e"), parent_id="a")
    with pytest.raises(Conflict, match="based on 1"):
        await thread.create_branch(parent_id="a", expected_revision=1)
    assert await load_ids(thread) == "axyz"


async def test_append_of_an_inactive_id(thread):
    await create_tree(thread)
    assert (await thread.append(*make_messages("d"))).inserted == 0
    with pytest.raises(Conflict, match="different content"):
        await thread.append(Message(make_user_message("other"), "d"))
    with pytest.raises(Conflict, match="finished"):
        await thread.draft("d", make_user_message("other"))
    await thread.append(*make_messages("x"))
    await thread.save(make_messages("abc"))
    assert (await thread.append(Message(make_user_message("other"), "x"))).inserted == 1
    assert [version.data["content"] for version in await thread.versions("x")] == ["x", "other"]
    assert (await load_transcript(thread, at=5))[-1] == make_user_message("x")


async def test_edit_and_pin_apply_to_every_path_through_the_message(thread):
    await create_tree(thread)
    await thread.edit("b", make_user_message("edited"))
    await thread.pin("b")
    [_, message, _] = await thread.load(leaf_id="d")
    assert (message.data["content"], message.pinned) == ("edited", True)
    await thread.switch_branch("e")
    assert await thread.pinned() == []
    with pytest.raises(NotFound, match="inactive branch"):
        await thread.edit("b", make_user_message("again"))
    await thread.switch_branch("d")
    assert await thread.pinned() == [message]


async def test_remove_reattaches_children_and_drafts(thread):
    await create_tree(thread)
    await thread.draft("n", make_assistant_message("par"), parent_id="b")
    await thread.remove("b")
    assert await thread.list_branch_points() == {"c": ["c", "d", "e"]}
    assert [draft.parent_id for draft in await thread.drafts()] == ["a"]


async def test_rewind_hides_branches_and_restore_reveals_them(store, thread):
    await create_tree(thread)
    branch_points = await thread.list_branch_points()
    await thread.rewind("a")
    with pytest.raises(NotFound):
        await thread.load(leaf_id="d")
    assert (await list_sibling_ids(thread, "e"), (await store.stats()).inactive_messages) == ("e", 2)
    await thread.restore(4)
    assert await thread.list_branch_points() == branch_points
    await thread.rewind("a")
    await thread.restore(2)
    assert (await load_ids(thread), await list_sibling_ids(thread, "d")) == ("abd", "d")


async def test_restore_of_another_branch_keeps_the_current_one(thread):
    await create_tree(thread)
    await thread.restore(3)
    assert (await load_ids(thread), await load_ids(thread, leaf_id="c")) == ("aef", "abc")


async def test_fork_copies_one_path(store, thread):
    await create_tree(thread)
    for fork_id, leaf_id, expected in (("active", None, "abc"), ("inactive", "f", "aef")):
        fork = await thread.fork(fork_id, at=leaf_id)
        await fork.append(*make_messages("d"))
        assert (await load_ids(fork), await fork.list_branch_points()) == (expected + "d", {})
    assert (await store.verify()).ok


async def test_draft_keeps_the_parent_of_its_first_write(thread):
    await thread.draft("first", make_assistant_message("p"))
    await thread.append(*make_messages("a"))
    await thread.draft("second", make_assistant_message("p"))
    await thread.append(*make_messages("b"))
    await thread.draft("second", make_assistant_message("pa"))
    assert [draft.parent_id for draft in await thread.drafts()] == [None, "a"]
    await thread.create_branch(
        Message(make_assistant_message("part"), "second"), parent_id="a", activate=False
    )
    assert [draft.id for draft in await thread.drafts()] == ["first"]


async def test_cursor_stays_valid_after_switching_back(thread):
    await create_tree(thread)
    cursor = (await thread.page(limit=1, newest_first=True)).next
    await thread.switch_branch("e")
    await thread.switch_branch("c")
    assert [message.id for message in await thread.page(after=cursor, newest_first=True)] == ["b", "a"]


async def test_concurrent_branches_all_become_siblings(store, thread):
    await thread.append(*make_messages("q"))
    await asyncio.gather(
        *(
            thread.create_branch(*make_messages(name), parent_id="q", activate=name < "e")
            for name in "abcdefgh"
        )
    )
    assert sorted(await list_sibling_ids(thread, "a")) == list("abcdefgh")
    assert (await store.verify()).ok


async def test_downgrade_asks_first_and_keeps_every_revision(url, store, thread, sql):
    await create_tree(thread)
    await thread.create_branch(*make_messages("g"), parent_id="a", activate=False)
    with pytest.raises(Conflict, match="threadstore_branches"):
        await schema.downgrade(url, "0003")
    await schema.downgrade(url, "0003", destroy=True)
    assert sql("SELECT DISTINCT cause FROM threadstore_superseded") == [("deleted",)]
    await schema.upgrade(url)
    paths = [await load_transcript(thread, at=revision) for revision in range(1, 6)]
    assert paths == [list(map(make_user_message, ids)) for ids in ("abc", "abd", "aef", "abc", "abc")]
    assert (await thread.list_branch_points(), (await store.verify()).ok) == ({}, True)


@pytest.mark.parametrize("seed", range(2))
async def test_random_writes_keep_the_tree_and_every_revision_readable(store, thread, sql, seed):
    def choose_messages():
        return [generator.choice(choices) for _ in range(generator.randrange(3))]

    async def save_variant():
        history = [
            generator.choice([Message(m.data, m.id), m.data]) for m in await thread.load(leaf_id=any_id)
        ]
        history.insert(generator.randrange(len(history) + 1), generator.choice(choices))
        del history[generator.randrange(len(history))]
        history += choose_messages()
        await thread.save(history)
        assert await load_transcript(thread) == [getattr(item, "data", item) for item in history]

    generator, transcripts = random.Random(seed), {0: []}
    choices = [{"role": role, "content": text} for role in ("user", "user", "system") for text in "xyz"]
    for _ in range(100):
        while not (transcript := await thread.load()):
            transcripts[await thread.revision()] = []
            await thread.append(generator.choice(choices))
        transcripts[await thread.revision()] = transcript
        parent_ids = dict(sql("SELECT id, parent_id FROM threadstore_branches WHERE hidden_by = 0"))
        ids = [message.id for message in transcript]
        siblings = {
            message_id: {message_id, *(child for child in parent_ids if parent_ids[child] == parent_id)}
            for message_id, parent_id in zip(ids, ["", *ids], strict=False)
        }
        assert set(parent_ids.values()) <= {"", *ids, *parent_ids}
        assert parent_ids.keys().isdisjoint(ids)
        branch_points = await thread.list_branch_points()
        assert {key: set(value) for key, value in branch_points.items()} == {
            key: value for key, value in siblings.items() if len(value) > 1
        }
        ordered_ids = [
            row_id
            for (row_id,) in sql("SELECT id FROM threadstore_branches WHERE hidden_by = 0 ORDER BY ordinal")
        ]
        active_id, any_id = generator.choice(ids), generator.choice([*ids, *ordered_ids])
        match generator.randrange(10):
            case 0:
                await thread.switch_branch(any_id)
            case 1 | 2:
                await thread.create_branch(
                    *choose_messages(), parent_id=any_id, activate=generator.random() < 0.7
                )
            case 3:
                await thread.edit(active_id, generator.choice(choices))
            case 4:
                await generator.choice([thread.remove, thread.rewind])(active_id)
            case 5:
                revision = generator.choice(list(transcripts))
                await thread.restore(revision)
                assert await thread.load() == transcripts[revision]
            case 6:
                with suppress(Conflict):
                    await thread.append(Message(generator.choice(choices), any_id))
            case _:
                await save_variant()
    assert {revision: await thread.load(at=revision) for revision in transcripts} == transcripts
    assert (await store.verify()).ok


async def test_get_reads_an_inactive_message_on_request(thread):
    await create_tree(thread)
    for message_id in "cdf":
        expected = (await thread.load(leaf_id=message_id))[-1]
        assert await thread.get(message_id, include_branches=True) == expected
    with pytest.raises(NotFound, match="include_branches=True"):
        await thread.get("d")
    await thread.rewind("a")
    with pytest.raises(NotFound, match="no message 'd'"):
        await thread.get("d", include_branches=True)


async def test_activate_must_be_a_boolean(thread):
    with pytest.raises(InvalidArgument, match="activate must be True or False, not 'false'"):
        await thread.create_branch(*make_messages("a"), parent_id=None, activate="false")
    assert await thread.info() is None


@pytest.mark.parametrize("is_explicit", [True, False])
async def test_restored_message_keeps_its_order_among_later_siblings(thread, is_explicit):
    await thread.append(*make_messages("ab"))
    await thread.rewind("a")
    if is_explicit:
        await thread.create_branch(*make_messages("c"), parent_id="a")
    else:
        await thread.append(*make_messages("c"))
    await thread.restore(1)
    assert await list_sibling_ids(thread, "b") == "bc"


@pytest.mark.parametrize("operation", ["remove", "save"])
async def test_restore_returns_branches_to_their_removed_parent(store, thread, operation):
    await create_tree(thread)
    branch_points = await thread.list_branch_points()
    for removed_id, remaining_ids in [("b", "ac"), ("a", "c")]:
        await (
            thread.remove(removed_id) if operation == "remove" else thread.save(make_messages(remaining_ids))
        )
    assert await load_ids(thread, leaf_id="d") == "d"
    await thread.restore(5)
    assert [await load_ids(thread, leaf_id=leaf_id) for leaf_id in "df"] == ["ad", "aef"]
    await thread.restore(4)
    assert await thread.list_branch_points() == branch_points
    await thread.restore(6)
    assert await load_ids(thread, leaf_id="d") == "d"
    await thread.restore(4)
    assert await thread.list_branch_points() == branch_points
    assert (await store.verify()).ok


@pytest.mark.parametrize("activate", [True, False])
async def test_displaced_message_that_create_branch_reuses_survives_a_prune(store, thread, activate):
    await thread.save(make_messages("qa"))
    await thread.save(make_messages("qb"))
    for _ in range(2):
        assert (
            await thread.create_branch(*make_messages("a"), parent_id="q", activate=activate)
        ).revision == 3
    await thread.save(make_messages("qb"))
    await store.prune(versions_older_than=timedelta(0))
    assert await list_sibling_ids(thread, "b") == "ab"
    assert (await store.verify()).ok


async def test_save_with_a_new_system_message_reads_no_branch_rows(thread, monkeypatch):
    await create_tree(thread)
    read_branch_rows, row_counts = paths.read_branch_rows, []

    async def count_branch_rows(*arguments):
        rows = await read_branch_rows(*arguments)
        row_counts.append(len(rows))
        return rows

    monkeypatch.setattr(paths, "read_branch_rows", count_branch_rows)
    for date, ids in [("Monday", "abcx"), ("Tuesday", "abcxy")]:
        await thread.save([Message({"role": "system", "content": date}, "S"), *make_messages(ids)])
    assert set(row_counts) == {0}
    assert [await load_ids(thread), await load_ids(thread, leaf_id="f")] == ["Sabcxy", "Saef"]


async def test_siblings_that_one_save_stored_are_in_list_order(thread):
    names = ("first", "inserted", "second", "appended")
    first, inserted, second, appended = (Message({"role": "user", "content": name}, name) for name in names)
    await thread.append(first, second)
    await thread.save([first, inserted, second, appended])
    await thread.create_branch(parent_id="second")
    await thread.save([first, second, inserted])
    assert [message.id for message in await thread.list_siblings("inserted")] == ["inserted", "appended"]
