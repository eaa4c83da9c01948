"""Filters, paging, shared messages, titles and all owners."""

import random
from datetime import UTC, datetime

import pytest

from tests.storage.search.helpers import append_texts, is_term_indexed, make_filler_messages, search_ids
from tests.support.chats import (
    make_assistant_message,
    make_system_message,
    make_tool_calls,
    make_tool_result,
    make_user_message,
)
from threadstore import InvalidArgument, Message, Store
from threadstore.storage.search import retrieval


async def test_filters_apply_before_the_limit(store, thread):
    await thread.append(Message(make_assistant_message("A long reply that has a walrus in it."), "early"))
    boundary = datetime.now(UTC)
    await append_texts(thread, **{f"m{index}": "walrus" for index in range(70)})
    for scope in (store, thread):
        assert await search_ids(scope, "walrus", 1, role="assistant") == ["early"]
        assert await search_ids(scope, "walrus", 1, until=boundary) == ["early"]
        assert len(await search_ids(scope, "walrus", 99, since=boundary)) == 70
        assert await search_ids(scope, "walrus", role="assistant", since=boundary) == []
    created_at = (await thread.load())[0].created_at
    assert await search_ids(thread, "reply", since=created_at) == ["early"]
    assert await search_ids(thread, "reply", until=created_at) == []


@pytest.mark.parametrize("filler_count", [0, 63], ids=["one_range", "call_in_previous_range"])
async def test_the_tool_filter_finds_calls_and_their_results(store, thread, filler_count):
    await thread.append(*make_filler_messages(filler_count))
    for name in ("weather", "maps"):  # Both calls have the same id.
        await thread.append(
            Message(make_tool_calls("c", name=name, arguments='{"q": "walrus"}'), f"{name}-call"),
            Message(make_tool_result("c", "A walrus."), f"{name}-result"),
        )
    await append_texts(thread, mention="walrus weather maps")
    for scope in (store, thread):
        for name in ("weather", "maps"):
            assert set(await search_ids(scope, "walrus", tool=name)) == {f"{name}-call", f"{name}-result"}
        assert await search_ids(scope, "walrus", tool="weather", role="tool") == ["weather-result"]
        assert await search_ids(scope, "walrus", tool="other") == []
    await thread.create_branch(parent_id="weather-call")
    ids = await search_ids(thread, "walrus", tool="weather", role="tool", include_branches=True)
    assert ids == ["weather-result"]


@pytest.mark.parametrize("max_segment_count", [2048, 3], ids=["exact", "bounded"])
async def test_pages_fit_together_and_cover_every_match(store, monkeypatch, max_segment_count):
    monkeypatch.setattr(retrieval, "_MAX_MATCHED_SEGMENTS", max_segment_count)
    monkeypatch.setattr(retrieval, "_RECENT_SEGMENT_COUNT", 2)
    rng, texts = random.Random(3), {}
    for number in range(8):
        words = ["red", "lamp", "the", "talk", "more"]
        batch = {f"{number}-{index}": " ".join(rng.choices(words, k=3)) for index in range(12)}
        await append_texts(store.thread(str(number)), **batch)
        texts |= batch
    hits = await store.search("the red lamp", 999)
    expected_ids = [id for id, text in texts.items() if {"the", "red", "lamp"} & set(text.split())]
    assert sorted(hit.message.id for hit in hits) == sorted(expected_ids)
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)
    pages = [await search_ids(store, "the red lamp", 13, offset=offset) for offset in range(0, 104, 13)]
    assert [id for page in pages for id in page] == [hit.message.id for hit in hits]


async def test_a_bounded_search_finds_an_old_message_with_all_the_common_words(store, monkeypatch):
    monkeypatch.setattr(retrieval, "_MAX_MATCHED_SEGMENTS", 3)
    monkeypatch.setattr(retrieval, "_RECENT_SEGMENT_COUNT", 2)
    await append_texts(store.thread("old"), both="red lamp")
    await append_texts(store.thread("rare"), rare="red zebra")
    for number in range(10):
        await append_texts(store.thread(str(number)), **{f"m{number}": ["red", "lamp"][number % 2]})
    assert await search_ids(store, "red lamp", 1) == ["both"]
    assert await search_ids(store, "red zebra", 1) == ["rare"]
    assert await search_ids(store, "lamp", 1) == ["m9"]


async def test_inherited_messages_and_shared_prompts_are_one_hit(store, thread):
    prompt = make_system_message("Explain the refund policy.")
    await thread.append(prompt, Message(make_user_message("I want a refund."), "m"))
    for number in range(3):
        await thread.fork(f"fork-{number}")
    boundary = datetime.now(UTC)
    await store.thread("unrelated").append(prompt, Message(make_user_message("I want a refund."), "m"))
    hits = await store.search("refund", limit=3)
    assert sorted(hit.message.data["role"] for hit in hits) == ["system", "user", "user"]
    assert len(await store.search("refund", limit=99)) == 3
    assert [hit.thread for hit in await store.search("policy", since=boundary)] == ["unrelated"]
    assert len(await store.thread("fork-1").search("refund")) == 2


@pytest.mark.parametrize("filler_count", [0, 70], ids=["short", "long"])
async def test_a_title_finds_the_first_message_of_its_thread(store, thread, sql, filler_count):
    await thread.append(make_system_message("Be brief."))
    await append_texts(thread, first="Plan my otter safari.")
    await thread.append(*make_filler_messages(filler_count))
    assert await store.search("walrus") == []
    await thread.update(title="Walrus trip")
    [hit] = await store.search("walrus")
    assert (hit.thread, hit.message.id, hit.snippet, hit.is_title) == (
        thread.id,
        "first",
        "Walrus trip",
        True,
    )
    assert await search_ids(store, "walrus otter") == ["first"]
    assert await thread.search("walrus") == await store.search("walrus", role="user") == []
    assert (await store.verify()).ok

    await thread.update(title="Otter safari")
    assert (await store.verify()).ok
    assert await store.search("walrus") == []
    await thread.erase("first")
    assert not is_term_indexed(sql, "safari")
    assert await store.search("safari") == []


async def test_all_owners_are_searched_only_through_the_unscoped_store(store):
    for owner_store in (store, store.scoped("ann"), store.scoped("bob")):
        await append_texts(owner_store.thread("t"), m="walrus")
    await store.scoped("bob").thread("t").create_branch(parent_id=None)
    assert [hit.owner for hit in await store.search("walrus")] == [""]
    assert sorted(hit.owner for hit in await store.search("walrus", all_owners=True)) == ["", "ann"]
    hits = await store.search("walrus", all_owners=True, include_branches=True)
    assert [(hit.owner, hit.is_active) for hit in hits] == [("ann", True), ("", True), ("bob", False)]
    with pytest.raises(InvalidArgument, match="confined to 'ann'"):
        await store.scoped("ann").search("walrus", all_owners=True)


async def test_an_invalid_filter_is_named_in_the_error():
    invalid = {"role": "User", "tool": "", "since": "today", "until": 5, "offset": -1, "all_owners": "yes"}
    async with Store(":memory:") as store:
        for name, value in invalid.items():
            with pytest.raises(InvalidArgument, match=f"{name} .*{value!r}"):
                await store.search("walrus", **{name: value})
