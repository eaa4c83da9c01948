"""`ThreadConversations`."""

import asyncio
import random
from contextlib import suppress
from dataclasses import replace

import pytest
from pydantic import TypeAdapter
from pydantic_ai import DeferredToolRequests
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import ConversationConflict, ConversationRecord, InMemoryConversationStore
from pydantic_ai.exceptions import UserError
from pydantic_ai.messages import BinaryContent, ModelRequest, ToolCallPart, UserPromptPart
from pydantic_ai.usage import RunUsage

from threadstore import Thread, ThreadstoreError
from threadstore.integrations.pydantic_ai import ThreadConversations


@pytest.fixture
def conversations(store):
    return ThreadConversations(store)


async def append_texts(conversations, id, *texts, scope=None):
    conversation = await conversations.load(id) or Conversation(conversation_id=id)
    conversation.messages += map(ModelRequest.user_text_prompt, texts)
    return await conversations.save(conversation, scope=scope)


def get_texts(conversation):
    return conversation and [message.parts[0].content for message in conversation.messages]


async def load_stored_texts(thread):
    return [message.data["parts"][0]["content"] for message in await thread.load()]


async def switch_branch(conversations, **options):
    revision = (await conversations.load("a")).revision
    return await conversations.branch("a", expected_revision=revision, **options)


async def apply_random_operation(conversations, rng, step):
    id, other_id, scope = (
        rng.choice("abc"),
        rng.choice("abc"),
        rng.choice([None, None, "ada", "bob"]),
    )
    action = rng.choice(
        ["append", "append", "append", "rewrite", "branch", "switch", "fork", "title", "delete"]
    )
    index, record = rng.randrange(4), await conversations.read_record(id)
    revision = record and record.revision
    branch_head_id = record.branches[0] if record and record.branches else None
    if action == "append":
        await append_texts(conversations, id, *[f"{step}.{count}" for count in range(index)], scope=scope)
    elif action == "rewrite" and record:
        messages = [
            *(await conversations.load(id)).messages[:index],
            ModelRequest.user_text_prompt(f"{step}"),
        ]
        await conversations.save(Conversation(conversation_id=id, messages=messages, revision=revision))
    elif action == "branch":
        await conversations.branch(id, at=index, expected_revision=revision)
    elif action == "switch":
        await conversations.branch(id, from_entry=branch_head_id, expected_revision=revision)
    elif action == "fork":
        await conversations.fork(
            id, from_entry=branch_head_id, new_conversation_id=other_id, scope=scope, source_scope=None
        )
    elif action == "title":
        await conversations.update(id, title=f"{step}", metadata={"index": index}, expected_title=None)
    elif action == "delete":
        await conversations.delete(id, scope=scope)


async def read_all_conversations(conversations):
    return [
        (
            (record.conversation_id, record.scope, record.title, record.metadata, record.forked_from),
            get_texts(await conversations.load(record.conversation_id)),
            get_texts(await conversations.load(record.conversation_id, limit=2)),
            [
                [entry.message.parts[0].content for entry in await conversations.read_history(head_id)]
                for head_id in record.branches
            ],
        )
        for options in ({}, {"scope": "ada", "limit": 1})
        for record in await conversations.list_conversations(**options)
    ]


@pytest.mark.parametrize("seed", range(2))
async def test_random_operations_match_in_memory_conversation_store(store, conversations, seed):
    implementations = [
        (conversations, random.Random(seed)),
        (InMemoryConversationStore(), random.Random(seed)),
    ]
    for step in range(90):
        outcomes = []
        for implementation, rng in implementations:
            try:
                failure = await apply_random_operation(implementation, rng, step)
            except UserError as error:
                failure = type(error)
            outcomes.append((failure, await read_all_conversations(implementation)))
        assert outcomes[0] == outcomes[1]
        for (id, *_), texts, *_ in outcomes[0][1]:
            assert await load_stored_texts(store.thread(id)) == texts


async def test_media_usage_and_deferred_tool_requests_round_trip(conversations):
    image = BinaryContent(b"\x89PNG\xff", media_type="image/png")
    saved = Conversation(
        messages=[ModelRequest([UserPromptPart(["NUL \0", image])])],
        usage=RunUsage(requests=2, input_tokens=9),
        deferred_tool_requests=DeferredToolRequests(approvals=[ToolCallPart("refund", {"order": 7}, "call")]),
    )
    await conversations.save(saved)
    loaded = await conversations.load(saved.conversation_id)
    text, media = get_texts(loaded)[0]
    assert (text, media.data) == ("NUL \0", image.data)
    assert replace(loaded, messages=[]) == replace(saved, messages=[])


async def test_entry_is_found_by_id_and_remains_in_a_fork_after_source_deletion(store, conversations):
    first, second = await append_texts(conversations, "a", "one", "two")
    await conversations.fork("a", at=1, new_conversation_id="b")
    await append_texts(conversations, "c", "other")
    assert await conversations.read_entry(second.id) == second
    with pytest.raises(KeyError):
        await ThreadConversations(store.scoped("bob")).read_entry(second.id)
    await conversations.delete("a")
    assert await conversations.read_entry(first.id) == first
    with pytest.raises(ConversationConflict):
        await conversations.write_record(
            ConversationRecord(conversation_id="d", head_id=second.id), expected_revision=None
        )


async def test_switch_to_a_branch_with_no_common_messages(store, conversations):
    [first] = await append_texts(conversations, "a", "one")
    await conversations.branch("a", at=0, expected_revision=(await conversations.load("a")).revision)
    await append_texts(conversations, "a", "two")
    revision = (await conversations.load("a")).revision
    await conversations.branch("a", from_entry=first.id, expected_revision=revision)
    assert get_texts(await conversations.load("a")) == await load_stored_texts(store.thread("a")) == ["one"]


async def test_save_to_a_thread_in_another_format_raises_conflict(thread, conversations):
    await thread.append({"role": "user", "content": "Hello."})
    with pytest.raises(ConversationConflict, match="not a Pydantic AI conversation"):
        await append_texts(conversations, thread.id, "one")
    assert len(await thread.load()) == 1


async def test_externally_modified_record_can_be_saved(conversations, sql):
    await append_texts(conversations, "a", "one")
    sql("UPDATE threadstore_metadata SET value = replace(value, ?, ?)", '"scope":null', '"scope":"ada"')
    async with asyncio.timeout(30):
        await append_texts(conversations, "a", "two")
    assert get_texts(await conversations.load("a", scope="ada")) == ["one", "two"]


async def test_exactly_one_concurrent_save_commits(store, conversations):
    history = []
    for iteration in range(5):
        copies = [await conversations.load("a") or Conversation(conversation_id="a") for _ in range(4)]
        for number, copy in enumerate(copies):
            copy.messages.append(ModelRequest.user_text_prompt(f"{iteration}.{number}"))
        outcomes = await asyncio.gather(*map(conversations.save, copies), return_exceptions=True)
        [[entry]] = [outcome for outcome in outcomes if not isinstance(outcome, ConversationConflict)]
        history.append(entry.message.parts[0].content)
        assert (
            get_texts(await conversations.load("a")) == await load_stored_texts(store.thread("a")) == history
        )
    assert await store.thread("a").revision() == 5, "A conflicting save changed the thread revision."


async def test_save_is_retried_after_a_concurrent_title_update_and_pin(store, conversations, monkeypatch):
    async def append_after_concurrent_writes(thread, *messages, **options):
        monkeypatch.undo()
        await conversations.update("a", title="Mine")
        await thread.pin(first.id)
        return await thread.append(*messages, **options)

    [first] = await append_texts(conversations, "a", "one", scope="ada")
    monkeypatch.setattr(Thread, "append", append_after_concurrent_writes)
    await append_texts(conversations, "a", "two")
    [record] = await conversations.list_conversations(scope="ada")
    assert (record.title, (await store.thread("a").info()).title) == ("Mine", "Mine")
    assert get_texts(await conversations.load("a")) == ["one", "two"]


async def test_conflict_without_a_concurrent_writer_is_not_retried_indefinitely(conversations):
    [first] = await append_texts(conversations, "a", "one")
    record = await conversations.read_record("a")
    conflicting_entry = replace(first, parent_id=first.id, message=ModelRequest.user_text_prompt("two"))
    with pytest.raises(ConversationConflict, match="already has a message"):
        async with asyncio.timeout(30):
            await conversations.write_record(
                record, new_entries=[conflicting_entry], expected_revision=record.revision
            )


async def test_stale_delete_or_save_changes_nothing(store, conversations):
    await append_texts(conversations, "a", "one")
    await conversations.fork("a", new_conversation_id="b")
    stale, record = await conversations.load("b"), await conversations.read_record("b")
    await append_texts(conversations, "b", "two")
    with pytest.raises(ConversationConflict):
        await conversations.delete_record("b", expected_revision=stale.revision)
    assert get_texts(await conversations.load("b")) == ["one", "two"]
    await conversations.delete("b")
    with pytest.raises(ConversationConflict):
        await conversations.write_record(record, expected_revision=stale.revision)
    assert [info.id for info in await store.threads()] == ["a"]


async def test_failed_save_is_rolled_back(store, conversations, sql):
    await append_texts(conversations, "a", "one")
    before = await conversations.read_record("a")
    sql("CREATE UNIQUE INDEX force_failure ON threadstore_messages (thread_id)")
    with pytest.raises(ThreadstoreError):
        await append_texts(conversations, "a", "lost")
    sql("DROP INDEX force_failure")
    assert (await conversations.read_record("a"), await store.thread("a").revision()) == (before, 1)
    await append_texts(conversations, "a", "two")
    assert (
        get_texts(await conversations.load("a"))
        == await load_stored_texts(store.thread("a"))
        == ["one", "two"]
    )


async def test_transcript_matches_history_after_concurrent_saves_and_deletes(store, conversations):
    async def save_or_delete(rng):
        for step in range(8):
            with suppress(ConversationConflict):
                await (
                    conversations.delete("a")
                    if rng.random() < 0.3
                    else append_texts(conversations, "a", f"{step}")
                )

    async with asyncio.timeout(60):
        await asyncio.gather(*(save_or_delete(random.Random(seed)) for seed in range(4)))
    await append_texts(conversations, "a", "last")
    assert get_texts(await conversations.load("a")) == await load_stored_texts(store.thread("a"))


@pytest.mark.parametrize("index", range(3))
async def test_erased_message_is_removed_from_the_conversation_and_its_forks(store, conversations, index):
    texts = ["one", "two", "three"]
    entries = await append_texts(conversations, "a", *texts)
    await conversations.fork("a", new_conversation_id="b")
    await store.thread("a").erase(entries[index].id)
    del texts[index]
    for id in "ab":
        assert get_texts(await conversations.load(id)) == texts
        await append_texts(conversations, id, "four")
        assert get_texts(await conversations.load(id)) == [*texts, "four"]


async def test_branch_is_readable_after_erasure_of_its_parent_and_of_another_branch(store, conversations):
    _, two, three = await append_texts(conversations, "a", "one", "two", "three")
    for text in ("four", "five"):
        await switch_branch(conversations, at=2)
        [entry] = await append_texts(conversations, "a", text)
    await switch_branch(conversations, at=2)
    for erased in (two, entry):
        await store.thread("a").erase(erased.id)
        with pytest.raises(KeyError):
            await conversations.read_entry(erased.id)
    assert get_texts(await switch_branch(conversations, from_entry=three.id)) == ["one", "three"]
    assert await load_stored_texts(store.thread("a")) == ["one", "three"]


@pytest.mark.parametrize("erased_indexes", [[3], [3, 2], [2, 3]])
async def test_branch_can_be_returned_to_after_its_last_entry_is_erased(store, conversations, erased_indexes):
    entries = await append_texts(conversations, "a", "zero", "one", "two", "three")
    await switch_branch(conversations, at=1)
    await append_texts(conversations, "a", "other")
    for index in erased_indexes:
        await store.thread("a").erase(entries[index].id)
    assert get_texts(await switch_branch(conversations, from_entry=entries[1].id)) == ["zero", "one"]
    assert await load_stored_texts(store.thread("a")) == ["zero", "one"]


async def test_save_keeps_a_message_that_was_appended_to_the_thread_as_a_branch(store, conversations):
    thread = store.thread("a")
    await append_texts(conversations, "a", "one")
    [note_id] = (await thread.append({"role": "user", "content": "Note"})).ids
    await append_texts(conversations, "a", "two")
    assert await load_stored_texts(thread) == ["one", "two"]
    assert (await thread.load(leaf_id=note_id))[-1].data["content"] == "Note"


@pytest.mark.parametrize("erased_indexes", [[1], [3], [1, 2], [2, 3]])
async def test_serialized_copy_does_not_restore_an_erased_message(store, conversations, erased_indexes):
    async def save_serialized_copy(conversation):
        await conversations.save(adapter.validate_json(adapter.dump_json(conversation)))

    adapter, texts = TypeAdapter(Conversation), ["zero", "one", "two", "three"]
    entries = await append_texts(conversations, "a", *texts)
    stale = await conversations.load("a")
    for index in erased_indexes:
        await store.thread("a").erase(entries[index].id)
    with pytest.raises(ConversationConflict):
        await save_serialized_copy(
            Conversation(conversation_id="a", messages=stale.messages, revision=stale.revision)
        )
    fresh = await conversations.load("a")
    fresh.messages.append(ModelRequest.user_text_prompt(texts[erased_indexes[0]]))
    await save_serialized_copy(fresh)
    remaining = [text for index, text in enumerate(texts) if index not in erased_indexes]
    assert await load_stored_texts(store.thread("a")) == [*remaining, texts[erased_indexes[0]]]
