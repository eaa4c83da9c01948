"""`RecallTool` with filters, and across an owner's threads."""

import re
from datetime import timedelta

import pytest

from tests.storage.search.helpers import append_texts
from tests.support.chats import make_assistant_message, make_tool_calls, make_tool_result
from threadstore import Message, RecallTool
from threadstore.storage.erasure.quotations import REDACTED_RESULT


def extract_ids(text):
    return re.findall(r"\[id: ([^,]+),", text)


async def test_a_store_tool_searches_and_reads_only_its_owners_threads(store):
    ann = store.scoped("ann")
    await append_texts(ann.thread("march"), code="The locker code is 4417.", shared="Thanks.")
    await append_texts(ann.thread("april"), shared="Hello.")
    await append_texts(store.scoped("bob").thread("t"), foreign="My locker is open.")
    tool = RecallTool(ann)
    text = await tool({"query": "locker"})
    assert re.search(r'\[id: code, \d{4}-\d\d-\d\d .*4417.\n\[In thread "march".\]$', text, re.DOTALL)
    assert extract_ids(text) == ["code"]
    assert extract_ids(await tool({"id": "code", "after": 1})) == ["code", "shared"]
    assert "Give its thread" in await tool({"id": "shared"})
    assert "Hello." in await tool({"id": "shared", "thread": "april"})
    assert "No conversation has a message" in await tool({"id": "foreign"})
    assert "thread" in tool.anthropic()["input_schema"]["properties"]
    assert "thread" not in RecallTool.anthropic()["input_schema"]["properties"]


async def test_a_search_takes_filters_and_an_offset(thread):
    await append_texts(thread, **{f"m{index}": "walrus" for index in range(11)})
    await thread.append(make_tool_calls("c", name="zoo"), Message(make_tool_result("c", "walrus"), "result"))
    await thread.create_branch(
        Message(make_assistant_message("walrus"), "old"), parent_id="m0", activate=False
    )
    tool = RecallTool(thread)

    async def search_walrus(**arguments):
        return await tool({"query": "walrus", **arguments})

    assert "search with offset 10" in await search_walrus(role=None, since="")
    assert extract_ids(await search_walrus(role="user", offset=10, since="2020-01-01")) == ["m0"]
    assert extract_ids(await search_walrus(tool="zoo")) == ["result"]
    assert extract_ids(await search_walrus(until="2020-01-01")) == []
    assert "on an inactive branch" in await search_walrus(role="assistant", include_branches=True)
    assert extract_ids(await tool({"id": "old", "before": 1})) == ["m0", "old"]
    assert "since must be a date" in await search_walrus(since="March")
    assert "role must be one of" in await search_walrus(role="me")


async def test_an_erase_redacts_the_results_in_other_threads(store, thread):
    await append_texts(thread, secret="The locker code is xyzzy.")
    await append_texts(store.thread("unrelated"), secret="A walrus.")
    results = [await RecallTool(store)({"query": query}) for query in ("locker", "walrus")]
    quoting_thread = store.thread("later")
    for index, text in enumerate(results):
        await quoting_thread.append(
            make_tool_calls(f"c{index}", name="recall"), make_tool_result(f"c{index}", text)
        )
    await thread.erase("secret")
    contents = [message.data["content"] for message in await quoting_thread.load()]
    assert contents == [None, REDACTED_RESULT, None, results[1]]
    assert await store.search("xyzzy") == []
    assert (await store.verify()).ok


DESTRUCTIONS = {"erase": lambda thread: thread.erase("secret"), "delete": lambda thread: thread.delete()}


def make_recall_exchange(*results):
    return [
        message
        for index, text in enumerate(results)
        for message in (make_tool_calls(f"c{index}", name="recall"), make_tool_result(f"c{index}", text))
    ]


@pytest.mark.parametrize("destruction", DESTRUCTIONS)
async def test_a_destroyed_message_is_redacted_in_stored_and_later_results(store, thread, destruction):
    # Both messages have the same label.
    for source, text in ((thread, "The locker code is xyzzy."), (store.thread("unrelated"), "A walrus.")):
        await source.append(Message(make_assistant_message(text), "secret", created_us=10**15))
    results = [await RecallTool(store)({"query": query}) for query in ("locker", "walrus")]
    exchange = make_recall_exchange(*results)
    stored, appended, saved = (store.thread(id) for id in ("stored", "appended", "saved"))
    await stored.append(*exchange)
    await append_texts(appended, question="Which code?")
    updated_at = (await stored.info()).updated_at

    await DESTRUCTIONS[destruction](thread)
    assert (await stored.info()).updated_at == updated_at
    await appended.append(*exchange)
    await saved.save(exchange)
    for quoting_thread in (stored, appended, saved):
        contents = [message.data["content"] for message in await quoting_thread.load()]
        assert contents[-4:] == [None, REDACTED_RESULT, None, results[1]]
    assert {match.status for match in await saved.match_messages(exchange)} == {"current"}
    assert await store.search("xyzzy", include_branches=True) == []
    assert (await store.verify()).ok


@pytest.mark.parametrize("destruction", DESTRUCTIONS)
async def test_a_message_that_is_destroyed_during_a_call_is_not_quoted(
    store, thread, destruction, monkeypatch
):
    await append_texts(thread, secret="The locker code is xyzzy.")
    search = type(store).search

    async def search_and_destroy(*arguments, **options):
        hits = await search(*arguments, **options)
        await DESTRUCTIONS[destruction](thread)
        return hits

    monkeypatch.setattr(type(store), "search", search_and_destroy)
    assert "No message matches" in await RecallTool(store)({"query": "locker"})


async def test_a_prune_deletes_an_idle_thread_that_quotes_another(store):
    await append_texts(store.thread("a"), secret="The locker code is xyzzy.")
    await store.thread("b").append(*make_recall_exchange(await RecallTool(store)({"query": "locker"})))
    assert (await store.prune(threads_older_than=timedelta(0))).threads == 2
