import asyncio
import random
import re
from datetime import timedelta

import pytest

from tests.storage.erasure.helpers import (
    SECRET,
    create_summarized_thread,
    find_tables_containing,
    make_transcript,
)
from tests.support.chats import (
    load_transcript,
    make_assistant_message,
    make_turns,
    make_user_message,
)
from threadstore import (
    Conflict,
    Message,
    NotFound,
    Store,
)
from threadstore.database.tables import SCHEMA


async def test_erase_deletes_the_text_from_every_table(store, thread, sql):
    compactor = await create_summarized_thread(thread)
    await thread.edit("x", make_user_message("xyzzy again"))
    await compactor.context(thread)
    child = await thread.fork("child")
    grandchild = await child.fork("grandchild")
    great_grandchild = await grandchild.fork("great")
    await great_grandchild.edit("x", make_user_message("xyzzy, reworded"))
    await child.delete()
    assert len(await store.search("xyzzy")) == 2  # An inherited copy is no hit of its own.
    await thread.metadata.set("mine", "k", "kept")
    assert (await thread.erase("x")).deleted == 1
    assert find_tables_containing(sql) == await store.search("xyzzy") == []
    for checked in (thread, grandchild, great_grandchild):
        assert await load_transcript(checked) == await load_transcript(checked, at=1) == make_turns(30)
        assert "xyzzy" not in str((await compactor.context(checked)).messages)
    assert await thread.metadata.get("mine", "k") == "kept"


async def test_erase_deletes_removed_messages_and_drafts(thread, sql):
    await thread.save(make_transcript("aX"))
    first = await thread.load()
    await thread.save(make_transcript("a"))
    id = (await thread.save(make_transcript("aX"))).ids[1]
    await thread.remove(id)
    await thread.draft("d", make_assistant_message("xyzzy, you sa"))
    await thread.erase(id)
    revision = (await thread.erase("d")).revision
    await thread.save(first)
    assert find_tables_containing(sql) == []
    assert (await thread.erase("d")).revision == revision
    with pytest.raises(Conflict, match="erased"):
        await thread.draft("d", make_assistant_message("xyzzy, you said"))
    with pytest.raises(NotFound):
        await thread.erase("never")


async def test_erase_keeps_unrelated_messages_with_the_same_id_or_content(store, thread):
    await thread.append(make_user_message("a"))
    early_fork = await thread.fork("early")
    await early_fork.append(Message(make_user_message("its own"), "x"))
    await thread.append(Message(SECRET, "x"), Message(SECRET, "twin"))
    await (await thread.fork("late")).erase("twin")
    other_owner_thread = store.scoped("ann").thread(thread.id)
    await other_owner_thread.append(Message(SECRET, "x"))
    await thread.erase("x")
    assert [await load_transcript(checked) for checked in (thread, early_fork, other_owner_thread)] == [
        make_transcript("aX"),
        [make_user_message("a"), make_user_message("its own")],
        make_transcript("X"),
    ]


async def test_recreated_thread_has_no_forks(thread):
    await thread.append(Message(SECRET, "x"))
    fork = await thread.fork("fork")
    await thread.delete()
    await thread.append(Message(SECRET, "x"))
    await thread.erase("x")
    assert await load_transcript(fork) == [SECRET]


async def test_erase_covers_all_forks_during_concurrent_forks_and_deletes(store, sql):
    for iteration in range(8):
        root = store.thread(f"root{iteration}")
        await root.append(make_user_message("a"), Message(SECRET, "x"))
        middle = await root.fork(f"middle{iteration}")
        leaf = await middle.fork(f"leaf{iteration}")
        operations = [
            root.erase("x"),
            middle.delete(),
            leaf.fork(f"new{iteration}"),
            root.fork(f"other{iteration}"),
        ]
        random.Random(iteration).shuffle(operations)
        await asyncio.gather(*operations)
    assert find_tables_containing(sql) == []


# Each case is the stored transcript, whose first X is erased, and then steps of the form "sent>expected".
HISTORIES = [
    ("aXb", "aXb>ab aXbc>abc aXbcX>abcX aXbcX>abcX"),
    ("aXb", "abX>abX abXc>abXc aXbXc>abXc"),
    ("aX", "aX>a aXb>ab aXbc>abc"),
    ("aX", "aXX>aX aXX>aX aXXb>aXb"),
    ("aX", "abcX>abcX"),
    ("aX", "ab>ab abX>abX"),
    ("Xa", "Xa>a XaX>aX"),
    ("X", "X> Xa>a"),
    ("sX", "tX>t uX>u uXb>ub vXbc>vbc"),
    ("abX", "a>a abX>ab abX>ab"),
    ("aXb", "aXc>ac aXcd>acd"),
    ("abXc", "bXcd>bcd Xcde>cde"),
    ("aXbX", "aXbX>abX abX>abX"),
]


async def test_save_without_ids_skips_erased_message_but_stores_a_later_repeat(store):
    for number, (stored, steps) in enumerate(HISTORIES):
        thread = store.thread(str(number))
        await thread.erase((await thread.save(make_transcript(stored))).ids[stored.index("X")])
        for sent, expected in (step.split(">") for step in steps.split()):
            assert len((await thread.save(make_transcript(sent))).ids) == len(sent)
            assert await load_transcript(thread) == make_transcript(expected), (stored, sent)


async def test_resent_history_with_ids_does_not_restore_erased_message(thread):
    ids = (await thread.append(*make_transcript("aXb"))).ids
    loaded = await thread.load()
    revision = (await thread.erase(ids[1])).revision
    fork = await thread.fork("fork")
    for result in (await thread.save(loaded), await thread.append(*loaded), await thread.append(loaded[1])):
        assert (result.revision, ids[1] in result.ids) == (revision, True)
    await fork.save(loaded)
    await thread.restore(1)
    await thread.save([Message(data, f"fresh{index}") for index, data in enumerate(make_transcript("aXb"))])
    assert await load_transcript(thread) == await load_transcript(fork) == make_transcript("ab")
    with pytest.raises(Conflict, match="erased"):
        await thread.append(Message(make_user_message("other words"), ids[1]))


@pytest.mark.parametrize("stored", ["aXb", "Xab"])
async def test_appended_history_does_not_restore_erased_message(thread, stored):
    await thread.erase((await thread.append(*make_transcript(stored))).ids[stored.index("X")])
    await thread.append(*make_transcript(stored))
    assert await load_transcript(thread) == make_transcript("abab")
    await thread.append(SECRET)
    await thread.append(*make_transcript("cX"))
    assert await load_transcript(thread) == make_transcript("ababXcX")


async def test_erased_content_is_stored_again_after_a_reload_or_with_a_new_id(store):
    for name in ("loaded", "named"):
        thread = store.thread(name)
        await thread.save([Message(make_user_message("a"), "a"), Message(SECRET, "x")])
        await thread.erase("x")
        transcripts = (
            [*await thread.load(), SECRET],
            [Message(make_user_message("a"), "a"), Message(SECRET, "new")],
        )
        await thread.save(transcripts[name == "named"])
        assert await load_transcript(thread) == make_transcript("aX")


@pytest.mark.parametrize("seed", range(3))
async def test_deleted_text_is_absent_from_sqlite_files(tmp_path, seed):
    def read_numbers_on_disk():
        return set(re.findall(rb"xyzzy(\d+)q", b"".join(path.read_bytes() for path in tmp_path.iterdir())))

    generator = random.Random(seed)
    async with Store(tmp_path / "chat.db") as store:
        threads = [store.thread(f"t{number}") for number in range(6)]
        target_threads = [generator.choice(threads) for _ in range(1500)]
        messages = [
            make_user_message(f"xyzzy{index}q " * generator.choice([1, 3, 10, 30, 90, 600]))
            for index in range(len(target_threads))
        ]
        await asyncio.gather(
            *(
                target_thread.append(Message(messages[index], str(index)))
                for index, target_thread in enumerate(target_threads)
            )
        )
        assert len(read_numbers_on_disk()) == len(target_threads)
        erased = generator.sample(range(len(target_threads)), 300)
        await asyncio.gather(*(target_threads[index].erase(str(index)) for index in erased))
        for thread in threads[:4]:
            await thread.delete()
    assert read_numbers_on_disk() == {
        b"%d" % index
        for index, target_thread in enumerate(target_threads)
        if index not in erased and target_thread in threads[4:]
    }


@pytest.mark.parametrize("resaved", ["parent", "fork"])
async def test_erase_covers_a_fork_after_either_thread_is_saved_with_new_ids(thread, sql, resaved):
    await thread.append(Message(SECRET, "a"), Message(make_assistant_message("ok"), "a2"))
    fork = await thread.fork("fork")
    await (fork if resaved == "fork" else thread).save(
        [Message(SECRET, "b"), Message(make_assistant_message("ok"), "b2")]
    )
    await thread.erase((await thread.load())[0].id)
    assert find_tables_containing(sql) == []
    assert await load_transcript(fork) == [make_assistant_message("ok")]


async def test_delete_removes_the_rows_of_every_table(thread, sql):
    await thread.save([make_user_message("one")])
    await thread.save([make_user_message("two")])
    await thread.draft("d", make_user_message("three"))
    await thread.metadata.set("n", "k", "four")
    assert [await thread.delete(), await thread.delete()] == [True, False]
    assert list_nonempty_tables(sql) == ["threadstore_deleted_threads"]
    assert (await thread.append(make_user_message("again"))).revision == 1


def list_nonempty_tables(sql):
    return [table for table in SCHEMA.tables if sql(f"SELECT count(*) FROM {table}") != [(0,)]]


async def test_deletion_marker_is_unlisted_and_is_destroyed_by_delete_all(store, sql):
    scoped_store = store.scoped("ann")
    threads = [scoped_store.thread(thread_id) for thread_id in ("xyzzy", "pruned", "missing")]
    for thread in threads[:2]:
        await thread.append(SECRET)
    assert not await threads[0].was_deleted()
    await threads[0].delete()
    await threads[2].delete()
    await scoped_store.prune(threads_older_than=timedelta(0))
    assert [await thread.was_deleted() for thread in threads] == [True, True, False]
    assert not await store.thread("xyzzy").was_deleted()
    assert (
        find_tables_containing(sql) == await store.owners() == await scoped_store.metadata.namespaces() == []
    )
    assert not (await store.verify()).problems
    await store.delete_all()
    assert await threads[0].was_deleted()
    await scoped_store.delete_all()
    assert list_nonempty_tables(sql) == []


async def test_delete_removes_the_expired_markers_of_every_owner(store, thread, sql):
    old_threads = [store.scoped(owner).thread("old") for owner in ("ann", "bob")]
    for old_thread in old_threads:
        await old_thread.append(SECRET)
        await old_thread.delete()
    age = timedelta(days=366) // timedelta(microseconds=1)
    sql(f"UPDATE threadstore_deleted_threads SET deleted_at = deleted_at - {age}")
    assert not await old_threads[0].was_deleted()
    await thread.append(SECRET)
    await thread.delete()
    assert sql("SELECT DISTINCT owner FROM threadstore_deleted_threads") == [("",)]
