"""`ChatKitStore`, called directly and through ChatKit's server."""

import json
import re
from datetime import datetime

import pytest
from agents import Agent, Runner, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from chatkit import types
from chatkit.agents import AgentContext, ThreadItemConverter, stream_agent_response
from chatkit.server import ChatKitServer, StreamingResult
from chatkit.store import AttachmentStore, NotFoundError
from chatkit.widgets import DynamicWidgetRoot

from threadstore import Compactor, InvalidArgument, Store, summarize_oldest
from threadstore.integrations.chatkit import ChatKitStore
from threadstore.integrations.openai_agents import CompactingModel

FILLER = "the parcel left the depot on time " * 6
ANN = {"user": "ann"}


def make_chatkit_store(store):
    return ChatKitStore(store, owner=lambda context: context["user"])


class StubAttachmentStore(AttachmentStore):
    async def create_attachment(self, input, context):
        id = self.generate_attachment_id(input.mime_type, context)
        return types.FileAttachment(id=id, name=input.name, mime_type=input.mime_type, metadata={"key": "k"})

    async def delete_attachment(self, attachment_id, context):
        pass


class AttachmentNameConverter(ThreadItemConverter):
    async def attachment_to_message_content(self, attachment):
        return {"type": "input_text", "text": attachment.name}


class ScriptedChatKitServer(ChatKitServer):
    """A server whose model assigns `__fake_id__` to each reply, as Chat Completions models do."""

    def __init__(self, store):
        super().__init__(make_chatkit_store(store), StubAttachmentStore())
        self.tool_call_turns, self.summarized, self.overflow_count = [], [], 0
        self.compactor = Compactor(1200, summarize_oldest(self.summarize))

    async def summarize(self, request):
        self.summarized += re.findall(r"<\w+ \d+>", json.dumps(request.messages))
        return "They talked about parcels."

    def generate_reply(self, call):
        turn = re.findall(r"<question (\d+)>", json.dumps(call.input))[-1]
        if call.input[-1].get("role") == "user":
            return [function_call("look_up", {"turn": turn}, call_id=f"c{turn}")]
        if turn == "30" and not self.overflow_count:
            self.overflow_count += 1
            raise RuntimeError("Your input exceeds the context window of this model.")
        return [assistant_message(f"<answer {turn}> {FILLER}", item_id="__fake_id__")]

    async def respond(self, thread, item, context):
        @function_tool
        def look_up(turn: int) -> str:
            self.tool_call_turns.append(turn)
            return "On its way."

        page = await self.store.load_thread_items(thread.id, None, 1000, "asc", context)
        scripted_model = ScriptedModel([ModelStep.respond(self.generate_reply)] * 3)
        model = CompactingModel(scripted_model, await self.store.thread(thread.id, context), self.compactor)
        input = await AttachmentNameConverter().to_agent_input(page.data)
        result = Runner.run_streamed(Agent("shop", model=model, tools=[look_up]), input)
        async for event in stream_agent_response(
            AgentContext(thread=thread, store=self.store, request_context=context), result
        ):
            yield event

    async def send_request(self, kind, context=ANN, **params):
        result = await self.process(json.dumps({"type": kind, "params": params}), context)
        if not isinstance(result, StreamingResult):
            return json.loads(result.json)
        events = [json.loads(line.removeprefix(b"data: ")) async for line in result]
        assert [event for event in events if event["type"] == "error"] == []
        return events

    async def send_message(self, turn, thread_id=None, attachments=(), context=ANN):
        content = [{"type": "input_text", "text": f"<question {turn}> {FILLER}"}]
        input = {"content": content, "attachments": list(attachments), "inference_options": {}}
        if thread_id is None:
            return (await self.send_request("threads.create", context, input=input))[0]["thread"]["id"]
        return await self.send_request("threads.add_user_message", context, thread_id=thread_id, input=input)

    async def fetch_all_pages(self, kind, **params):
        results, page = [], {"has_more": True}
        while page["has_more"]:
            page = await self.send_request(kind, after=page.get("after"), **params)
            results += page["data"]
        return results


@pytest.fixture
async def chatkit_store(store):
    chatkit_store = make_chatkit_store(store)
    await chatkit_store.save_thread(types.ThreadMetadata(id="t", created_at=datetime(2025, 1, 1)), ANN)
    return chatkit_store


def make_assistant_item(id, text="Hello", second=0):
    content = [types.AssistantMessageContent(text=text)]
    created_at = datetime(2025, 1, 1, second=second)
    return types.AssistantMessageItem(id=id, thread_id="t", created_at=created_at, content=content)


async def load_texts(chatkit_store):
    return [
        item.content[0].text
        for item in (await chatkit_store.load_thread_items("t", None, 50, "asc", ANN)).data
    ]


async def test_forty_turns_with_a_restart_paging_and_a_retry(url):
    async with Store(url) as store:
        first_server = ScriptedChatKitServer(store)
        id = await first_server.send_message(0)
        for turn in range(1, 20):
            await first_server.send_message(turn, id)
    async with Store(url) as store:
        server = ScriptedChatKitServer(store)
        for turn in range(20, 40):
            await server.send_message(turn, id)
        items = await server.fetch_all_pages("items.list", thread_id=id, limit=7, order="asc")
        expected_markers = [f"<{kind} {turn}>" for turn in range(40) for kind in ("question", "answer")]
        assert re.findall(r"<\w+ \d+>", json.dumps(items)) == expected_markers
        assert len({item["id"] for item in items}) == 80
        assert await server.fetch_all_pages("items.list", thread_id=id, limit=8, order="desc") == items[::-1]
        assert (first_server.tool_call_turns + server.tool_call_turns, server.overflow_count) == (
            list(range(40)),
            1,
        )
        summarized = first_server.summarized + server.summarized
        assert summarized == expected_markers[: len(summarized)]
        assert len(summarized) > 60

        # The retry removes more items than ChatKit's page size of 20.
        thread = await server.store.thread(id, ANN)
        revision_before_retry = await thread.revision()
        await server.send_request("threads.retry_after_item", thread_id=id, item_id=items[50]["id"])
        retried = await server.fetch_all_pages("items.list", thread_id=id, order="asc")
        assert re.findall(r"<\w+ \d+>", json.dumps(retried)) == expected_markers[:52]
        assert retried[:51] == items[:51]
        assert len(await thread.load(at=revision_before_retry)) == 80


async def test_threads_are_listed_renamed_and_deleted(store):
    server = ScriptedChatKitServer(store)
    ids = [await server.send_message(turn) for turn in range(5)]
    await store.scoped("ann").thread("not-chatkit").append({"role": "user", "content": "Hi"})
    await server.send_request("threads.update", thread_id=ids[1], title="Parcel")
    await server.send_request("threads.delete", thread_id=ids.pop())
    listed = await server.fetch_all_pages("threads.list", limit=2, order="asc")
    assert [(thread["id"], thread.get("title")) for thread in listed] == list(
        zip(ids, [None, "Parcel", None, None], strict=True)
    )
    assert await server.fetch_all_pages("threads.list", limit=3) == listed[::-1]
    assert all(re.fullmatch("thr_[0-9a-f]{32}", id) for id in ids)


async def test_attachment_is_loaded_with_its_message_and_deleted_with_its_thread(store):
    server = ScriptedChatKitServer(store)
    sent_id, unsent_id = [
        (await server.send_request("attachments.create", name=name, size=3, mime_type="text/plain"))["id"]
        for name in ("a.txt", "b.txt")
    ]
    id = await server.send_message(0, attachments=[sent_id])
    [attachment] = await server.store.load_attachments(id, ANN)
    assert (attachment.id, attachment.thread_id, attachment.metadata) == (sent_id, id, {"key": "k"})
    loaded = await server.send_request("threads.get_by_id", thread_id=id)
    assert loaded["items"]["data"][0]["attachments"][0]["name"] == "a.txt"
    await server.send_request("threads.delete", thread_id=id)
    assert (await server.store.load_attachment(unsent_id, ANN)).name == "b.txt"
    await server.send_request("attachments.delete", attachment_id=unsent_id)
    assert await store.scoped("ann").metadata.namespaces() == []


async def test_owner_cannot_access_another_owners_data(store):
    server, bob = ScriptedChatKitServer(store), {"user": "bob"}
    attachment_id = (
        await server.send_request("attachments.create", name="a.txt", size=3, mime_type="text/plain")
    )["id"]
    id = await server.send_message(0, attachments=[attachment_id])
    assert (await server.send_request("threads.list", bob))["data"] == []
    for kind, params in [
        ("threads.get_by_id", {}),
        ("items.list", {}),
        ("threads.update", {"title": "Mine"}),
    ]:
        with pytest.raises(NotFoundError):
            await server.send_request(kind, bob, thread_id=id, **params)
    with pytest.raises(NotFoundError):
        await server.send_message(1, id, context=bob)
    with pytest.raises(NotFoundError):
        await server.send_message(1, attachments=[attachment_id], context=bob)
    await server.send_request("threads.delete", bob, thread_id=id)
    await server.send_request("attachments.delete", bob, attachment_id=attachment_id)
    assert len(await server.fetch_all_pages("items.list", thread_id=id)) == 2
    assert len(await server.store.load_attachments(id, ANN)) == 1


@pytest.mark.parametrize("owner", [None, ""])
async def test_request_without_an_owner_is_rejected(chatkit_store, owner):
    with pytest.raises(InvalidArgument, match="owner"):
        await chatkit_store.load_threads(5, None, "desc", {"user": owner})


async def test_items_and_threads_round_trip(chatkit_store):
    common_fields = {"thread_id": "t", "created_at": datetime(2025, 1, 1).astimezone()}
    widget = DynamicWidgetRoot.model_validate(
        {"type": "Card", "new": 1, "children": [{"type": "Text", "new": "Hi"}]}
    )
    items = [
        types.WidgetItem(id="w", widget=widget, **common_fields),
        types.HiddenContextItem(id="h", content={"a": [None]}, **common_fields),
        types.ClientToolCallItem(id="c", call_id="1", name="locate", arguments={"x": None}, **common_fields),
        make_assistant_item("r"),
    ]
    for item in items:
        await chatkit_store.save_item("t", item, ANN)
    items[2].status, items[2].output = "completed", {"city": "Oslo"}
    await chatkit_store.save_item("t", items[2], ANN)
    loaded = (await chatkit_store.load_thread_items("t", None, 9, "asc", ANN)).data
    assert [item.model_dump() for item in loaded] == [item.model_dump() for item in items]
    assert [item.id for item in (await chatkit_store.load_thread_items("t", "c", 9, "desc", ANN)).data] == [
        "h",
        "w",
    ]

    locked = types.LockedStatus(reason="abuse")
    thread = types.ThreadMetadata(
        id="t", created_at=common_fields["created_at"], status=locked, metadata={"a": 1}
    )
    await chatkit_store.save_thread(thread, ANN)
    assert await chatkit_store.load_thread("t", ANN) == thread


async def test_adding_an_item_again_updates_it_and_an_id_collision_stores_both_items(chatkit_store):
    for item in (
        make_assistant_item("m", "one"),
        make_assistant_item("m", "one, continued"),
        make_assistant_item("m", "two", second=1),
    ):
        await chatkit_store.add_thread_item("t", item, ANN)
    assert await load_texts(chatkit_store) == ["one, continued", "two"]


async def test_placeholder_id_matches_only_items_of_the_current_reply(chatkit_store):
    question = types.UserMessageItem(
        id="q",
        thread_id="t",
        created_at=datetime.now(),
        content=[types.UserMessageTextContent(text="Well?")],
        inference_options=types.InferenceOptions(),
    )
    for item in (
        make_assistant_item("__fake_id__", "earlier"),
        question,
        *[make_assistant_item("__fake_id__", "bad")] * 2,
    ):
        await chatkit_store.add_thread_item("t", item, ANN)
    await chatkit_store.save_item("t", make_assistant_item("__fake_id__", "worse"), ANN)
    assert await load_texts(chatkit_store) == ["earlier", "Well?", "bad", "worse"]
    for _ in range(2):
        await chatkit_store.delete_thread_item("t", "__fake_id__", ANN)
    assert await load_texts(chatkit_store) == ["earlier", "Well?"]


async def test_reply_that_finishes_after_thread_deletion_is_not_stored(store, chatkit_store):
    await chatkit_store.delete_thread("t", ANN)
    with pytest.raises(NotFoundError):
        await chatkit_store.add_thread_item("t", make_assistant_item("m"), ANN)
    assert (await store.scoped("ann").stats()).threads == 0


async def test_retry_makes_a_branch_and_another_removal_does_not(store):
    server = ScriptedChatKitServer(store)
    thread_id = await server.send_message(0)
    await server.send_message(1, thread_id)
    thread = await server.store.thread(thread_id, ANN)
    original = await thread.load()
    await server.send_request("threads.retry_after_item", thread_id=thread_id, item_id=original[0].id)
    [(first_id, second_id)] = (await thread.list_branch_points()).values()
    await server.store.delete_thread_item(thread_id, second_id, ANN)
    await thread.switch_branch(first_id)
    assert (await thread.load(), await thread.list_branch_points()) == (original, {})


async def test_stale_thread_or_item_does_not_undo_a_deletion_or_an_erasure(store, chatkit_store):
    loaded, thread = await chatkit_store.load_thread("t", ANN), await chatkit_store.thread("t", ANN)
    await chatkit_store.add_thread_item("t", make_assistant_item("m", "Secret"), ANN)
    await thread.erase("m")
    with pytest.raises(NotFoundError, match="erased"):
        await chatkit_store.save_item("t", make_assistant_item("m", "Secret, continued"), ANN)
    assert await thread.load() == []
    await chatkit_store.delete_thread("t", ANN)
    with pytest.raises(NotFoundError, match="was deleted"):
        await chatkit_store.save_thread(loaded, ANN)
    assert await thread.info() is None
