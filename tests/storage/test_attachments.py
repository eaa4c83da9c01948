"""Large inline media is stored once per thread, loads exactly, and is destroyed with its last reference."""

import io
import json
from base64 import b64encode, encodebytes
from datetime import timedelta

import pytest

from tests.support.media import compute_attachment_id, make_messages_by_format, make_photo, make_photo_message
from threadstore import (
    Attachment,
    Compactor,
    CorruptData,
    InvalidMessage,
    Message,
    NotFound,
    estimate_tokens,
    summarize_oldest,
)
from threadstore.messages.serialization import compute_version, encode_json
from threadstore.storage import attachments
from threadstore.transfer import export_threads, import_threads

PHOTO, OTHER_PHOTO = make_photo(1), make_photo(2)
PHOTO_ID, OTHER_ID = compute_attachment_id(PHOTO), compute_attachment_id(OTHER_PHOTO)
MESSAGE, OTHER_MESSAGE = make_photo_message(PHOTO), make_photo_message(OTHER_PHOTO)
REPLY = {"role": "assistant", "content": "A cat."}


@pytest.fixture
def list_stored_ids(sql):
    def list_ids(thread_id="support-42"):
        return {id for (id,) in sql("SELECT id FROM threadstore_attachments WHERE thread_id = ?", thread_id)}

    return list_ids


@pytest.fixture
def joined_bodies(monkeypatch):
    """The split bodies whose attachments have been read."""
    bodies, join_body = [], attachments.join_body
    monkeypatch.setattr(
        attachments, "join_body", lambda body, data: bodies.append(body) or join_body(body, data)
    )
    return bodies


def get_data(messages):
    return [message.data for message in messages]


async def test_every_format_shares_one_attachment(store, thread, sql, list_stored_ids):
    originals = list(make_messages_by_format(PHOTO).values())
    for data in originals:
        await thread.append(data)

    loaded = await thread.load()
    assert list(map(encode_json, get_data(loaded))) == list(map(encode_json, originals))
    assert [message.version for message in loaded] == [compute_version(data, "data") for data in originals]
    assert (await thread.info()).tokens == sum(map(estimate_tokens, originals))
    assert list_stored_ids() == {PHOTO_ID}
    assert sql("SELECT max(length(body)) FROM threadstore_messages")[0][0] < 500
    assert (await store.verify()).ok


async def test_references_resolve_and_are_refused_in_every_format(store):
    for name, data in make_messages_by_format(PHOTO).items():
        thread = store.thread(name)
        await thread.append(data)
        [message] = await thread.page(include_media=False)

        assert f'"threadstore-attachment:{PHOTO_ID}"' in json.dumps(message.data), name
        assert await thread.get_attachment(PHOTO_ID) == Attachment(PHOTO_ID, "image/png", PHOTO), name
        for write in (
            thread.append(Message(json.loads(json.dumps(message.data)), "copy")),
            thread.save([message]),
            thread.edit(message.id, message),
            thread.draft("draft", message.data),
            thread.create_branch(Message(message.data, "copy"), parent_id=None),
        ):
            with pytest.raises(InvalidMessage, match="include_media=False"):
                await write
        assert get_data(await thread.load()) == [data]


async def test_text_and_irregular_encodings_stay_inline(thread, list_stored_ids):
    wrapped = {"type": "base64", "media_type": "image/png", "data": encodebytes(PHOTO).decode()}
    originals = [
        {"role": "user", "content": f"threadstore-attachment:{PHOTO_ID}"},
        {"role": "user", "content": b64encode(PHOTO).decode()},
        {"$attachments": [1, [[["content"], PHOTO_ID, "base64", ""]]], "role": "user", "content": "Hi"},
        {"role": "user", "content": [{"type": "image", "source": wrapped}]},
        make_photo_message(make_photo(3, size=100)),
    ]
    await thread.append(*originals)

    assert get_data(await thread.page(include_media=False)) == get_data(await thread.load()) == originals
    assert list_stored_ids() == set()


async def test_every_read_restores_media(store, thread):
    await thread.append(Message(MESSAGE, "active", pinned=True))
    await thread.create_branch(Message(OTHER_MESSAGE, "inactive"), parent_id=None, activate=False)
    await thread.draft("draft", MESSAGE)

    for messages in (
        await thread.page(),
        await thread.page(role="user", after=None, newest_first=True),
        await thread.around("active"),
        await thread.slice(-1),
        await thread.slice(0, 1),
        await thread.pinned(),
        await thread.versions("active"),
        await thread.load(at=1),
        await thread.drafts(),
        [await thread.get("active")],
        [message async for message in thread.iterate()],
        [hit.message for hit in await store.search("this")],
    ):
        assert get_data(messages) == [MESSAGE]
    for messages in (
        await thread.load(leaf_id="inactive"),
        await thread.list_leaves(),
        (await thread.load_window(branch_id="inactive")).messages,
        (await thread.list_siblings("active"))[1:],
        [await thread.get("inactive", include_branches=True)],
    ):
        assert get_data(messages) == [OTHER_MESSAGE]
    assert (await Compactor(9000).context(thread, leaf_id="inactive")).messages == [OTHER_MESSAGE]
    await thread.switch_branch("inactive")
    assert get_data(await thread.load()) == [OTHER_MESSAGE]
    await thread.restore(1)
    assert get_data(await thread.load()) == [MESSAGE]
    assert (await store.verify()).ok


async def test_long_thread_with_media_loads(thread):
    originals = [*({"role": "user", "content": str(index)} for index in range(450)), MESSAGE]
    await thread.append(*originals)

    assert get_data(await thread.load()) == originals


async def test_pin_rating_and_resent_history_read_no_attachment(thread, sql, joined_bodies):
    await thread.append(Message(MESSAGE, "photo"), REPLY)

    await thread.pin("photo")
    await thread.update_fields({"rating": 5}, "photo")
    await thread.page(include_media=False)
    matches = await thread.match_messages([MESSAGE, {**REPLY, "refusal": None}])

    assert [match.status for match in matches] == ["current", "current"]
    assert joined_bodies == []
    assert sql("SELECT max(length(body)) FROM threadstore_superseded")[0][0] < 500
    assert await thread.get("photo") == Message(MESSAGE, "photo", pinned=True, fields={"rating": 5})


async def test_turn_reads_only_media_near_its_view(thread, joined_bodies):
    for seed in range(40):
        await thread.append(make_photo_message(make_photo(seed)), REPLY)
    max_tokens = 4 * estimate_tokens(MESSAGE) + 200

    compactor = Compactor(max_tokens)
    view = await compactor.context(thread)
    assert len(joined_bodies) <= 7  # The 4 that fit the budget, and 3 at the edges of the discarded range.
    joined_bodies.clear()

    assert (await Compactor(max_tokens).context(thread)).messages == view.messages
    assert len(joined_bodies) == json.dumps(view.messages).count("base64,") > 0
    await thread.append(MESSAGE)
    assert (await compactor.context(thread)).messages[-1] == MESSAGE


async def test_summarizer_chunk_is_bounded_by_its_media(thread, monkeypatch):
    monkeypatch.setattr("threadstore.compaction.summarization._MAX_PENDING_BYTES", 50_000)
    transcript = [message for seed in range(40) for message in (make_photo_message(make_photo(seed)), REPLY)]
    await thread.append(*transcript)
    chunks = []

    def summarize(request):
        chunks.append(request.messages)
        return "Photos of a cat."

    await Compactor(8000, summarize_oldest(summarize)).context(thread)

    summarized = [message for chunk in chunks for message in chunk]
    assert summarized == transcript[: len(summarized)]
    assert len(summarized) > 70
    assert max(len(encode_json(chunk)) for chunk in chunks) < 120_000  # The limit, and one page of 8 photos.


async def test_no_message_is_mistaken_for_a_split_body(thread):
    slots = [[["content"], PHOTO_ID, "base64", ""]]
    similar_messages = [{"$attachments": [number, slots], **MESSAGE} for number in (1e308, 10**999, "1e999")]
    await thread.append(MESSAGE, *similar_messages)
    with pytest.raises(InvalidMessage, match="Infinity"):
        await thread.append({"$attachments": [1e999, slots], **REPLY})
    assert get_data(await thread.load()) == [MESSAGE, *similar_messages]


async def test_pin_outside_view_reads_only_its_own_media(thread, sql, joined_bodies):
    for seed in range(12):
        await thread.append(Message(make_photo_message(make_photo(seed)), str(seed)), REPLY)
    compactor = Compactor(4 * estimate_tokens(MESSAGE) + 200)
    await compactor.context(thread)
    await thread.pin("1")
    joined_bodies.clear()

    view = await compactor.context(thread)

    assert MESSAGE in view.messages
    assert len(set(joined_bodies)) == json.dumps(view.messages).count("base64,")
    assert sql("SELECT max(length(value)) FROM threadstore_metadata")[0][0] < len(PHOTO)
    fork = await thread.fork("fork")
    for reloaded in [await Compactor(compactor.max_tokens).context(each) for each in (thread, fork)]:
        assert (reloaded.messages, reloaded.from_checkpoint) == (view.messages, True)


async def test_erase_destroys_attachment_with_its_last_reference(store, thread, list_stored_ids):
    await thread.append(Message(MESSAGE, "first"), Message(make_photo_message(PHOTO, text="Again"), "second"))
    await thread.append(Message(OTHER_MESSAGE, "other"))
    fork = await thread.fork("fork", at="second")
    await thread.remove("second")
    assert list_stored_ids("fork") == {PHOTO_ID}

    await thread.erase("first")
    assert list_stored_ids() == {PHOTO_ID, OTHER_ID}
    assert get_data(await fork.load()) == [make_photo_message(PHOTO, text="Again")]

    await thread.erase("second")
    assert (list_stored_ids(), list_stored_ids("fork")) == ({OTHER_ID}, set())
    with pytest.raises(NotFound, match=PHOTO_ID):
        await thread.get_attachment(PHOTO_ID)
    assert (await store.verify()).ok

    await thread.delete()
    assert list_stored_ids() == set()


async def test_prune_keeps_attachments_of_remaining_branches(store, thread, list_stored_ids):
    await thread.append(Message(MESSAGE, "photo"))
    await thread.create_branch(OTHER_MESSAGE, parent_id=None, activate=False)
    await thread.edit("photo", {"role": "user", "content": "Never mind."})

    await store.prune(versions_older_than=timedelta(0))
    assert list_stored_ids() == {OTHER_ID}
    await store.prune(branches_older_than=timedelta(0))
    assert list_stored_ids() == set()


async def test_export_and_import_keep_media(store, thread, tmp_path, list_stored_ids):
    await thread.append(Message(MESSAGE, "photo"), MESSAGE)
    await thread.create_branch(Message(OTHER_MESSAGE, "inactive"), parent_id=None, activate=False)
    await export_threads(store, exported := io.StringIO())
    await thread.delete()
    (tmp_path / "export.jsonl").write_text(exported.getvalue())
    (tmp_path / "log.jsonl").write_text(json.dumps({"id": "log", "messages": [MESSAGE, REPLY]}))

    for name in ("export.jsonl", "log.jsonl"):
        await import_threads(store, tmp_path / name)

    assert get_data(await thread.load()) == [MESSAGE, MESSAGE]
    assert get_data(await thread.load(leaf_id="inactive")) == [OTHER_MESSAGE]
    assert (list_stored_ids(), list_stored_ids("log")) == ({PHOTO_ID, OTHER_ID}, {PHOTO_ID})
    assert (await store.verify()).ok


async def test_verify_reports_changed_missing_and_unreferenced_attachments(
    store, thread, sql, list_stored_ids
):
    await thread.append(Message(MESSAGE, "photo"))
    sql("INSERT INTO threadstore_attachments VALUES ('', 'support-42', 'orphan', 'image/png', ?)", b"x")
    assert [(problem.kind, problem.id) for problem in (await store.verify()).problems] == [
        ("attachment", "orphan")
    ]
    await store.verify(repair=True)
    assert list_stored_ids() == {PHOTO_ID}

    sql("UPDATE threadstore_attachments SET data = ?", OTHER_PHOTO)
    assert [problem.id for problem in (await store.verify()).problems] == ["photo"]

    sql("DELETE FROM threadstore_attachments")
    assert "missing attachment" in (await store.verify()).problems[0].reason
    for read in (thread.load(), thread.page(), thread.slice(-1)):
        with pytest.raises(CorruptData, match="attachments is missing"):
            await read
    await thread.erase("photo")
    assert (await store.verify()).ok


async def test_read_is_repeated_if_erase_precedes_its_attachments(thread, monkeypatch):
    await thread.append(REPLY, Message(MESSAGE, "photo"))
    restore_media = attachments.restore_media

    async def erase_then_restore(*arguments):
        monkeypatch.undo()
        await thread.erase("photo")
        return await restore_media(*arguments)

    monkeypatch.setattr(attachments, "restore_media", erase_then_restore)
    assert get_data(await thread.slice(-1)) == [REPLY]


async def test_inline_row_of_earlier_release_is_readable(store, thread, sql):
    await thread.append(Message(MESSAGE, "photo"))
    sql("UPDATE threadstore_messages SET body = ?", encode_json(MESSAGE))
    sql("DELETE FROM threadstore_attachments")

    await thread.pin("photo")

    assert get_data(await thread.load()) == get_data(await thread.page(include_media=False)) == [MESSAGE]
    await thread.append(*[REPLY, {"role": "user", "content": "And this? " * 50}] * 20)
    views = [await Compactor(2500).context(thread) for _ in range(2)]
    assert [(MESSAGE in view.messages, view.from_checkpoint) for view in views] == [
        (True, False),
        (True, True),
    ]
    assert (await store.verify()).ok
