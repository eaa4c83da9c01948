"""OpenAI's Conversations API, called by the official client and the Agents SDK's session."""

import asyncio

import httpx
import openai
import pytest
from agents import OpenAIConversationsSession

from tests.support.chats import load_transcript, make_user_message
from tests.support.servers import run_test_server
from threadstore import Thread
from threadstore.server import DEFAULT_OWNER, create_app

CALL = {"type": "function_call", "call_id": "c", "name": "lookup", "arguments": "{}"}


@pytest.fixture
async def client(store):
    app = create_app(store, tokens={"t": DEFAULT_OWNER, "bobs": "bob"})
    async with (
        run_test_server(app) as url,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="t", max_retries=0) as client,
    ):
        yield client


async def test_conversation_lifecycle(client, store):
    conversations = client.conversations
    sent = [make_user_message("Hi"), {"role": "assistant", "content": "Hello"}, CALL | {"id": "fc_1"}]
    created = await conversations.create(items=sent, metadata={"topic": "a"})
    assert created.id.startswith("conv_")
    assert await conversations.retrieve(created.id) == created
    assert (await conversations.update(created.id, metadata={"b": "c"})).metadata == {"b": "c"}
    assert await load_transcript(store.thread(created.id)) == sent

    question, answer, call = (await conversations.items.list(created.id, order="asc")).data
    assert question.to_dict() == {
        "id": question.id,
        "type": "message",
        "role": "user",
        "status": "completed",
        "content": [{"type": "input_text", "text": "Hi"}],
    }
    assert (question.id[:4], answer.content[0].type, call.id) == ("msg_", "output_text", "fc_1")
    assert await conversations.items.retrieve("fc_1", conversation_id=created.id) == call
    with pytest.raises(openai.BadRequestError) as caught:
        await conversations.items.create(created.id, items=[make_user_message("x"), sent[2]])
    assert caught.value.code == "item_already_in_conversation"

    assert (await conversations.items.delete(answer.id, conversation_id=created.id)).id == created.id
    assert [item.id async for item in conversations.items.list(created.id)] == ["fc_1", question.id]
    with pytest.raises(openai.NotFoundError) as caught:
        await conversations.items.list(created.id, after=answer.id)
    assert caught.value.param == "after"
    assert (await conversations.update(created.id, metadata=None)).metadata == {}
    assert (await conversations.delete(created.id)).deleted
    assert await store.thread(created.id).info() is None


async def test_concurrent_appends_page_in_both_orders(client):
    conversation_id = (await client.conversations.create()).id
    items = client.conversations.items
    assert (await items.list(conversation_id)).to_dict()["first_id"] is None
    batches = [[make_user_message(f"{batch}.{index}") for index in range(5)] for batch in range(6)]
    await asyncio.gather(*(items.create(conversation_id, items=batch) for batch in batches))
    texts = [item.content[0].text async for item in items.list(conversation_id, order="asc", limit=7)]
    assert sorted(texts) == [message["content"] for batch in batches for message in batch]
    assert [item.content[0].text async for item in items.list(conversation_id)] == texts[::-1]
    for order in ("asc", "desc"):
        first_page = await items.list(conversation_id, limit=15, order=order)
        last_page = await items.list(conversation_id, limit=15, order=order, after=first_page.last_id)
        assert (first_page.has_more, last_page.has_more, len(last_page.data)) == (True, False, 15)


async def test_foreign_and_deleted_conversations_are_not_found(client, store):
    foreign_id = (await client.conversations.create(items=[CALL | {"id": "fc_1"}])).id
    conversations = client.with_options(api_key="bobs").conversations
    deleted_id = (await conversations.delete((await conversations.create()).id)).id
    for id in (foreign_id, deleted_id, "conv_" + "x" * 600):
        for request in (
            conversations.retrieve(id),
            conversations.update(id, metadata={"a": "b"}),
            conversations.delete(id),
            conversations.items.create(id, items=[CALL]),
            conversations.items.list(id),
            conversations.items.retrieve("fc_1", conversation_id=id),
            conversations.items.delete("fc_1", conversation_id=id),
        ):
            with pytest.raises(openai.NotFoundError):
                await request
    assert not await store.scoped("bob").threads()
    assert await store.thread(foreign_id).revision() == 1


async def test_write_does_not_re_create_a_concurrently_deleted_conversation(client, store, monkeypatch):
    conversation_id = (await client.conversations.create()).id
    get_revision_token = Thread.get_revision_token

    async def get_token_then_delete(thread):
        token = await get_revision_token(thread)
        await thread.delete()
        return token

    monkeypatch.setattr(Thread, "get_revision_token", get_token_then_delete)
    with pytest.raises(openai.NotFoundError):
        await client.conversations.items.create(conversation_id, items=[CALL])
    assert await store.thread(conversation_id).info() is None


async def test_invalid_requests_name_the_parameter_and_store_nothing(client, store):
    async with httpx.AsyncClient(base_url=str(client.base_url), headers={"x-api-key": "t"}) as http:
        for body, param in [
            ({"items": [CALL] * 21}, "items"),
            ({"items": [CALL, "text"]}, "items[1]"),
            ({"items": [{"role": "robot", "content": ""}]}, "items[0].role"),
            ({"items": [{"role": "user"}]}, "items[0].content"),
            ({"items": [{"type": []}]}, "items[0].type"),
            ({"items": [CALL | {"id": "a/b"}]}, "items[0].id"),
            ({"items": [CALL | {"id": "fc_1"}] * 2}, "items[1].id"),
            ({"items": [{"id": "msg_1"}]}, "items[0]"),
            ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "metadata"),
            ({"metadata": {"k" * 65: ""}}, "metadata"),
            ({"metadata": {"k": "v" * 513}}, "metadata.k"),
            ({"metadata": {"k": 1}}, "metadata.k"),
            ({"itmes": []}, "itmes"),
            ([], None),
        ]:
            response = await http.post("conversations", json=body)
            assert (response.status_code, response.json()["error"]["param"]) == (400, param)
        for name, value in [("limit", 0), ("limit", 101), ("order", "up")]:
            response = await http.get("conversations/conv_1/items", params={name: value})
            assert (response.status_code, response.json()["error"]["param"]) == (400, name)
    assert not await store.threads()


async def test_agents_sdk_session(client):
    session = OpenAIConversationsSession(openai_client=client)
    await session.add_items([CALL | {"id": "__fake_id__", "call_id": f"c{index}"} for index in range(25)])
    assert [item["call_id"] for item in await session.get_items()] == [f"c{index}" for index in range(25)]
    popped_item = await session.pop_item()
    assert [item["call_id"] for item in await session.get_items(limit=2)] == ["c22", "c23"]
    await session.add_items([popped_item])
    assert await session.get_items(limit=1) == [popped_item]
    await session.clear_session()
    assert await session.get_items() == []
