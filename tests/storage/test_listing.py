from datetime import UTC, datetime

import pytest

from tests.support.chats import make_turns, make_user_message
from tests.support.media import make_photo, make_photo_message
from threadstore import InvalidArgument, InvalidMessage, Stats
from threadstore.storage.listing import ThreadQuery


async def list_thread_ids(store, **options):
    ids, cursor = [], None
    while True:
        page = await store.threads(limit=2, cursor=cursor, **options)
        ids += [info.id for info in page]
        if (cursor := page.next) is None:
            return ids


async def test_threads_are_listed_by_latest_activity(store):
    for id in "abcdeb":
        await store.thread(id).append(make_user_message(id))
    await store.scoped("ann").thread("z").append(make_user_message("hers"))
    assert await list_thread_ids(store) == list("bedca")
    assert await list_thread_ids(store, oldest_first=True) == list("acdeb")
    first = (await store.threads())[0]
    assert first == await store.thread("b").info()
    assert (first.message_count, first.revision, first.title, first.fields) == (2, 2, None, {})
    assert first.created_at < first.updated_at


async def test_threads_with_equal_timestamps_are_each_listed_once(store, sql):
    for id in ["é", "B", "a", "z", "~"]:
        await store.thread(id).append(make_user_message(id))
    sql("UPDATE threadstore_threads SET updated_at = 5")
    assert await list_thread_ids(store, oldest_first=True) == ["B", "a", "z", "~", "é"]
    assert await list_thread_ids(store) == ["é", "~", "z", "a", "B"]


async def test_listing_is_filtered_by_title_fields_and_time(store):
    await store.thread("a").update(title="ÉTÉ 100%", fields={"open": True, "tags": {"x": 1, "y": 2}})
    await store.thread("b").update(title="Winter", fields={"open": 1, "note": None})
    await store.thread("c").update()
    assert await list_thread_ids(store, title="été") == await list_thread_ids(store, title="%") == ["a"]
    assert await list_thread_ids(store, fields={"open": True}) == ["a"]
    assert await list_thread_ids(store, fields={"tags": {"y": 2, "x": 1}}) == ["a"]
    assert await list_thread_ids(store, fields={"note": None}) == ["b"]
    boundary = (await store.thread("b").info()).updated_at
    assert await list_thread_ids(store, since=boundary) == ["c", "b"]
    assert await list_thread_ids(store, since=boundary, oldest_first=True) == ["b", "c"]
    assert (
        await list_thread_ids(store, until=boundary)
        == await list_thread_ids(store, until=boundary, oldest_first=True)
        == ["a"]
    )
    assert await list_thread_ids(store, until=datetime(2000, 1, 1, tzinfo=UTC)) == []


async def test_filter_scans_multiple_batches(store, monkeypatch):
    monkeypatch.setattr("threadstore.storage.listing._FILTER_BATCH_SIZE", 3)
    for number in range(16):
        await store.thread(f"t{number}").update(fields={"kind": number % 5})
    assert await list_thread_ids(store, fields={"kind": 0}) == ["t15", "t10", "t5", "t0"]


async def test_update_changes_only_the_given_values(thread):
    assert await thread.info() is None
    await thread.append(make_user_message("hi"))
    await thread.update(title="Orders", fields={"a": 1})
    await thread.append(make_user_message("again"))
    info = await thread.update(fields={"b": "\0"})
    assert (info.title, info.fields, info.revision) == ("Orders", {"b": "\0"}, 2)
    info = await thread.update(title="", fields={})
    assert (info.title, info.fields) == (None, {})


async def test_owners_and_stats_reflect_stored_data(store):
    assert await store.stats() == Stats(0, 0, 0, 0, 0)
    thread = store.scoped("bo").thread("t")
    ids = (await thread.append(*make_turns(2))).ids
    await thread.remove(ids[0])
    await thread.draft("d", make_user_message("hm"))
    await store.scoped("ann").metadata.set("n", "k", 1)
    await store.thread("t").append(make_user_message("hi"))
    assert await store.owners() == ["ann", "bo"]
    assert await store.scoped("bo").stats() == Stats(1, 3, (await thread.info()).tokens, 1, 1)
    with pytest.raises(InvalidArgument, match="confined"):
        await store.scoped("bo").owners()


async def test_invalid_listing_and_update_arguments_are_rejected(store, thread):
    for options in (
        {"limit": 0},
        {"cursor": "nonsense"},
        {"cursor": f"cursor~older~{10**30}~61"},
        {"cursor": "cursor~older~1~00"},
        {"since": "yesterday"},
        {"title": 5},
        {"fields": [1]},
    ):
        with pytest.raises(InvalidArgument):
            await store.threads(**options)
    with pytest.raises(InvalidArgument, match="NUL"):
        await thread.update(title="a\0")
    with pytest.raises(InvalidMessage, match="NaN"):
        await thread.update(fields={"a": float("nan")})
    assert await thread.info() is None


@pytest.mark.parametrize("oldest_first", [False, True])
async def test_creation_order_is_stable_across_writes(store, oldest_first):
    ids = [f"thread-{index}" for index in range(5)]
    for thread_id in ids:
        await store.thread(thread_id).append({"role": "user", "content": "Hello."})
    listed, cursor = [], None

    for thread_id in ids[:3]:
        page = await store.threads(limit=2, cursor=cursor, order_by="created_at", oldest_first=oldest_first)
        listed, cursor = [*listed, *(info.id for info in page)], page.next
        await store.thread(thread_id).append({"role": "user", "content": "Again."})

    assert (listed, cursor) == (ids if oldest_first else ids[::-1], None)
    with pytest.raises(InvalidArgument, match="cursor"):
        await store.threads(cursor=(await store.threads(limit=1)).next, order_by="created_at")
    with pytest.raises(InvalidArgument, match=r"order_by.*'title'"):
        await store.threads(order_by="title")


async def test_preview_is_start_of_last_message(store):
    await store.thread("empty").update(title="Empty")
    await store.thread("photo").append(make_photo_message(make_photo(1), text="My\n cat"))
    await store.thread("text").append(
        {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "x" * 999}
    )

    previews = {info.id: info.preview for info in await store.threads(include_preview=True)}

    assert previews == {"empty": None, "photo": "My cat [image]", "text": "x" * 200}
    assert {info.preview for info in await store.threads()} == {None}


async def test_a_filtered_listing_reads_previews_of_its_page_only(store, monkeypatch):
    for name in ("cat", "dog", "cattle"):
        await store.thread(name).append({"role": "user", "content": f"About {name}"})
        await store.thread(name).update(title=name)
    await store.scoped("ann").thread("cat").append(*[{"role": "user", "content": "Private"}] * 2)
    await store.thread("empty").update(title="category")
    scanned_rows, matches_filters = [], ThreadQuery._matches_filters
    monkeypatch.setattr(
        ThreadQuery,
        "_matches_filters",
        lambda query, row: scanned_rows.append(row) or matches_filters(query, row),
    )

    previews = {info.id: info.preview for info in await store.threads(title="cat", include_preview=True)}

    assert previews == {"cat": "About cat", "cattle": "About cattle", "empty": None}
    assert len(scanned_rows) == 4
    assert "About" not in repr([tuple(row) for row in scanned_rows])
