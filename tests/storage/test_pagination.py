import pytest

from tests.support.chats import (
    ScriptedSummarizer,
    make_assistant_message,
    make_tool_calls,
    make_tool_result,
    make_turns,
    make_user_message,
)
from threadstore import Compactor, Conflict, InvalidArgument, Message, NotFound, summarize_oldest


def make_messages(ids):
    return [Message(make_user_message(id), id) for id in ids]


def join_ids(messages):
    return "".join(message.id for message in messages)


@pytest.fixture
async def letter_thread(thread):
    await thread.append(*make_messages("abcdefg"))
    return thread


@pytest.mark.parametrize(("newest_first", "expected"), [(False, "abc def g"), (True, "gfe dcb a")])
async def test_cursors_page_in_both_directions(letter_thread, newest_first, expected):
    options = {"limit": 3, "newest_first": newest_first}
    pages = [await letter_thread.page(**options)]
    while pages[-1].next:
        pages.append(await letter_thread.page(after=pages[-1].next, **options))
    assert list(map(join_ids, pages)) == expected.split()
    reverse_pages = [pages[-1]]
    while reverse_pages[-1].previous:
        reverse_pages.append(await letter_thread.page(before=reverse_pages[-1].previous, **options))
    assert reverse_pages[::-1] == pages


async def test_page_accepts_message_ids_as_bounds(letter_thread):
    assert join_ids(await letter_thread.page(after="b", limit=2)) == "cd"
    assert join_ids(await letter_thread.page(before="f", limit=2)) == "de"
    assert join_ids(await letter_thread.page(before="f", limit=2, newest_first=True)) == "ed"
    assert join_ids(await letter_thread.page(after="b", before="f")) == "cde"
    end = await letter_thread.page(after="g")
    assert (len(end), end.next) == (0, None)
    assert join_ids(await letter_thread.page(before=end.previous, limit=2)) == "fg"
    await letter_thread.remove("c")
    assert join_ids(await letter_thread.page(after="c", limit=2)) == "de"


async def test_cursor_stays_valid_after_save_and_erase(letter_thread):
    cursor = (await letter_thread.page(limit=3)).next
    await letter_thread.save(make_messages("xabdefgch"))
    assert join_ids(await letter_thread.page(after=cursor)) == "defgch"
    await letter_thread.erase("c")
    assert join_ids(await letter_thread.page(after=cursor)) == "defgh"


async def test_cursor_follows_shifted_rows(thread, sql):
    order = ["a", "b", "c"]
    await thread.save(make_messages(order))
    cursor = (await thread.page(limit=2)).next
    for number in range(40):
        order.insert(1, f"n{number}")
        await thread.save(make_messages(order))
        assert join_ids(await thread.page(after=cursor)) == "c"
    assert sql("SELECT 1 FROM threadstore_superseded WHERE cause = 'shifted'")


async def test_pages_are_filtered_by_role_and_time(thread):
    payloads = [
        make_user_message("a"),
        make_assistant_message("b"),
        make_user_message("c"),
        make_user_message("d"),
    ]
    await thread.append(*(Message(m, m["content"], created_us=index) for index, m in enumerate(payloads)))
    assert join_ids(await thread.page(role="user")) == "acd"
    since, until = (await thread.get("b")).created_at, (await thread.get("d")).created_at
    assert join_ids(await thread.page(since=since, until=until)) == "bc"


@pytest.mark.parametrize("batch_size", [1, 2, 200])
async def test_tool_filter_matches_calls_and_their_results(thread, monkeypatch, batch_size):
    monkeypatch.setattr("threadstore.storage.pagination._BATCH_SIZE", batch_size)
    tool_use = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "9", "name": "find", "input": {}}],
    }
    tool_result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "9", "content": "x"}]}
    payloads = [
        make_tool_calls("1", name="find"),
        make_user_message("find"),
        make_tool_result("1", "x"),
        make_tool_calls("1", name="pay"),
        make_tool_result("1", "y"),
    ]
    payloads += [tool_use, tool_result, make_tool_result("lost", "z")]
    await thread.append(*(Message(data, id) for id, data in zip("abcdefgh", payloads, strict=True)))
    assert join_ids(await thread.page(tool="find")) == "acfg"
    assert join_ids(await thread.page(tool="pay", newest_first=True)) == "ed"
    assert join_ids(await thread.page(tool="find", after="b", limit=1)) == "c"
    assert join_ids(await thread.page(tool="find", role="assistant")) == "af"
    assert join_ids([message async for message in thread.iterate(tool="find")]) == "acfg"


async def test_messages_are_found_by_id_and_index(letter_thread):
    assert (await letter_thread.get("c")).data == make_user_message("c")
    assert [await letter_thread.index(id) for id in "adg"] == [0, 3, 6]
    neighbors = await letter_thread.around("b", before=2, after=1)
    assert (join_ids(neighbors), neighbors.previous) == ("abc", None)
    assert join_ids(await letter_thread.page(after=neighbors.next)) == "defg"
    for start, stop in [(0, 2), (4, 6), (-2, None), (5, 99), (4, 2), (None, None), (10**30, None)]:
        assert join_ids(await letter_thread.slice(start, stop)) == "abcdefg"[start:stop]


async def test_iterating_crosses_batches_and_keeps_its_bounds(letter_thread, monkeypatch):
    monkeypatch.setattr("threadstore.storage.pagination._BATCH_SIZE", 2)
    for options, expected in [
        ({}, "abcdefg"),
        ({"before": "g"}, "abcdef"),
        ({"after": "a", "newest_first": True}, "gfedcb"),
    ]:
        assert join_ids([message async for message in letter_thread.iterate(**options)]) == expected


async def test_saving_a_partial_transcript_raises_conflict(letter_thread):
    parts = [
        await letter_thread.page(limit=2),
        await letter_thread.page(role="tool"),
        await letter_thread.slice(1, 3),
    ]
    for part in (*parts, [await letter_thread.get("a"), make_user_message("new")]):
        with pytest.raises(Conflict, match="page"):
            await letter_thread.save(part)
    assert join_ids(await letter_thread.load()) == "abcdefg"


async def test_message_index_can_be_passed_to_view_visibility(thread):
    message_ids = (await thread.append(*make_turns(30))).ids
    compactor = Compactor(max_tokens=1500, strategy=summarize_oldest(ScriptedSummarizer()))
    await compactor.context(thread)
    view = await compactor.peek(thread)
    indexes = [await thread.index(id) for id in (message_ids[3], message_ids[-1])]
    assert [view.visibility(index, index + 1) for index in indexes] == [["summarized"], ["verbatim"]]


async def test_missing_ids_and_invalid_arguments_are_rejected(store, letter_thread):
    other_owner_thread = store.scoped("ann").thread(letter_thread.id)
    assert not await other_owner_thread.page()
    for attempt in (
        other_owner_thread.get("a"),
        letter_thread.index("z"),
        letter_thread.around("z"),
        letter_thread.page(after="z"),
    ):
        with pytest.raises(NotFound, match="no message"):
            await attempt
    for options in ({"limit": -1}, {"role": "robot"}, {"after": "cursor~x"}, {"before": 3}, {"tool": ""}):
        with pytest.raises(InvalidArgument):
            await letter_thread.page(**options)
