import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_128_intdigest

from tests.support.chats import load_transcript, make_assistant_message, make_user_message
from threadstore import Conflict, Message, NotFound, Store, estimate_tokens


def make_messages(*ids):
    return [Message(make_user_message(id), id=id) for id in ids]


def get_change_counts(result):
    return result.inserted, result.updated, result.moved, result.deleted


async def test_save_writes_only_the_rows_that_changed(thread, sql):
    await thread.save(make_messages(*"abcdef"))
    result = await thread.save(
        [*make_messages(*"faxb"), Message(make_user_message("new"), id="c"), *make_messages("e")]
    )
    assert get_change_counts(result) == (1, 1, 1, 1)
    assert [message.id for message in await thread.load()] == list("faxbce")
    assert sorted(sql("SELECT id FROM threadstore_messages WHERE revision = 2")) == [("c",), ("f",), ("x",)]


async def test_no_op_save_writes_nothing(thread, sql):
    assert (await thread.save([])).revision == 0
    assert sql("SELECT count(*) FROM threadstore_threads") == [(0,)]
    await thread.save([make_user_message("hi")])
    before = sql("SELECT * FROM threadstore_threads")
    result = await thread.save([{"content": "hi", "role": "user"}])
    assert (result.revision, get_change_counts(result)) == (1, (0, 0, 0, 0))
    assert sql("SELECT * FROM threadstore_threads") == before


async def test_history_resent_without_ids_keeps_its_rows(thread, sql):
    history, ids = [], []
    for number in range(30):
        history += [make_user_message("ok"), make_assistant_message(str(number % 3))]
        result = await thread.save(history)
        assert (get_change_counts(result), result.ids[:-2]) == ((2, 0, 0, 0), ids)
        ids = result.ids
    assert sql("SELECT count(*) FROM threadstore_superseded") == [(0,)]


async def test_removing_one_of_many_duplicates_moves_no_rows(thread):
    history = [
        message
        for number in range(6)
        for message in (make_user_message("yes"), make_assistant_message(str(number)))
    ]
    first = await thread.save([make_user_message("old start"), *history])
    second = await thread.save(
        [make_user_message("new start"), *history[:4], *history[6:], make_user_message("new end")]
    )
    assert get_change_counts(second) == (2, 0, 0, 3)
    assert second.ids[1:-1] == first.ids[1:5] + first.ids[7:]


async def test_repeated_inserts_at_one_index_preserve_order(thread):
    ids = ["first", "second", "last"]
    await thread.save(make_messages(*ids))
    for number in range(80):
        ids.insert(1, str(number))
        assert get_change_counts(await thread.save(make_messages(*ids))) == (1, 0, 0, 0)
    assert [message.id for message in await thread.load()] == ids


async def test_envelope_change_is_an_update_and_a_plain_dict_keeps_the_envelope(thread):
    await thread.append(make_user_message("hi"))
    [message] = await thread.load()
    message.pinned, message.fields = True, {"feedback": "good"}
    assert get_change_counts(await thread.save([message])) == (0, 1, 0, 0)
    assert get_change_counts(await thread.save([make_user_message("hi")])) == (0, 0, 0, 0)
    await thread.save([{"id": message.id, **make_user_message("edited")}])
    [after] = await thread.load()
    assert (after.pinned, after.fields, after.created_at) == (True, {"feedback": "good"}, message.created_at)


async def test_replaced_rows_stay_readable(thread):
    await thread.save([make_user_message("one"), make_assistant_message("two")])
    await thread.save([])
    assert await load_transcript(thread) == await load_transcript(thread, at=0) == []
    assert await load_transcript(thread, at=1) == [make_user_message("one"), make_assistant_message("two")]
    with pytest.raises(NotFound, match="no revision 3"):
        await thread.load(at=3)


async def test_expected_revision_guards_a_save(thread):
    await thread.save([make_user_message("one")], expected_revision=0)
    with pytest.raises(Conflict, match="revision 1, but this save was based on 0"):
        await thread.save([], expected_revision=0)
    assert await load_transcript(thread) == [make_user_message("one")]


@pytest.mark.parametrize(
    "concurrent_transcript",
    [
        make_messages(*"abcd"),
        make_messages(*"ac"),
        make_messages(*"bac"),
        make_messages(*"acb"),
        [Message(make_user_message("edit"), id="a"), *make_messages(*"bc")],
    ],
    ids=["append", "removal", "move up", "move down", "edit"],
)
async def test_stale_save_cannot_undo_another_write(thread, concurrent_transcript):
    await thread.save(make_messages(*"abc"))
    loaded = await thread.load()
    await thread.save(concurrent_transcript)
    with pytest.raises(Conflict, match="Load it again"):
        await thread.save([*loaded, make_user_message("mine")])
    assert await thread.load() == concurrent_transcript


async def test_stale_save_succeeds_if_it_loses_no_update(thread):
    await thread.save(make_messages(*"ab"))
    loaded = [*await thread.load(), make_user_message("c")]
    await thread.save(loaded)
    assert get_change_counts(await thread.save([*loaded[1:], make_user_message("d")])) == (1, 0, 0, 1)


async def test_stale_save_does_not_recreate_a_deleted_thread(thread, store):
    await thread.append(make_user_message("secret"))
    loaded = await thread.load()
    await thread.delete()
    with pytest.raises(Conflict, match="was deleted"):
        await thread.save(loaded)
    assert await thread.load() == []
    assert (await store.thread("copy").save(loaded)).inserted == 1


message_lists = st.lists(
    st.tuples(st.sampled_from([None, None, None, *"abcdef"]), st.sampled_from(["yes", "no", "ok", "hm"])),
    max_size=9,
    unique_by=lambda pair: pair[0] or object(),
)


@settings(max_examples=80)
@given(writes=st.lists(st.tuples(st.booleans(), message_lists), min_size=1, max_size=6))
async def test_random_writes_match_a_list_model_and_a_recomputed_hash(store, thread, sql, writes):
    await store.delete_all()  # A deletion marker would reject the next example's equal messages.
    history = {0: []}
    for is_save, pairs in writes:
        before = history[max(history)]
        if not is_save:
            pairs = [(id, text) for id, text in pairs if id not in dict(before)]
        batch = [
            Message(make_user_message(text), id=id) if id else make_user_message(text) for id, text in pairs
        ]
        result = await (thread.save(batch) if is_save else thread.append(*batch))
        assert all(id in (None, stored_id) for (id, _), stored_id in zip(pairs, result.ids, strict=True))
        after = ([] if is_save else before) + [
            (id, text) for id, (_, text) in zip(result.ids, pairs, strict=True)
        ]
        assert result.revision == max(history) + (after != before)
        assert result.inserted - result.deleted == len(after) - len(before)
        history[result.revision] = after
    for revision, expected in history.items():
        assert [
            (message.id, message.data["content"]) for message in await thread.load(at=revision)
        ] == expected
    loaded = await thread.load()
    recomputed_hash = sum(
        xxh3_128_intdigest(message.version.encode(), seed=i) for i, message in enumerate(loaded)
    )
    expected = (f"{recomputed_hash % 2**128:032x}", len(loaded), sum(estimate_tokens(m.data) for m in loaded))
    stored = sql("SELECT prefix_hash, message_count, tokens FROM threadstore_threads")
    assert stored == ([expected] if max(history) else [])


async def test_history_resent_with_ids_inserts_only_new_messages(thread):
    def make_message(id, text):
        return {"id": id, "role": "user", "content": text}

    await thread.append(make_message("a", "one"), Message(make_message("x", "two"), "b"))
    # The same content under another id is another message.
    result = await thread.save(
        [make_message("a", "one"), make_message("x", "two"), make_message("c", "three")]
    )
    assert (result.ids, result.inserted, result.deleted) == (["a", "x", "c"], 2, 1)
    result = await thread.save(
        [
            make_message("a", "one"),
            make_message("x", "two"),
            make_message("c", "three"),
            make_message("d", "four"),
        ]
    )
    assert (result.ids, result.inserted, result.deleted) == (["a", "x", "c", "d"], 1, 0)
    assert [message.id for message in await thread.load()] == result.ids


async def test_resent_history_gets_the_stored_ids_after_writes_by_another_store(thread, url):
    history = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]

    async def resend_history():
        history.append({"role": "user", "content": str(len(history))})
        result = await thread.save(history)
        assert (result.inserted, result.ids) == (1, [message.id for message in await thread.load()])
        result.ids.reverse()

    await thread.save(history)
    await resend_history()
    async with Store(url) as store:
        other = store.thread(thread.id)
        history.append({"role": "assistant", "content": "appended"})
        await other.append(history[-1])
        await resend_history()
        await other.save([Message(history[0], "renamed"), *history[1:]])
        await resend_history()
        await other.delete()
        await other.append(*history)
        await resend_history()
