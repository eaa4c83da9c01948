"""State of the chat endpoint and of each framework integration.

Each `populate_*` function writes the state, and each `resume_*` function takes the next turn on it. Models
are scripted, and the chat endpoint's upstream listens on loopback.
"""

import json
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import agents
import httpx
import pydantic_ai
import uvicorn
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from chatkit import types as chatkit_types
from fastapi import FastAPI
from pydantic_ai.conversation import Conversation
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel

from tests.releases.compaction_scenarios import CountingSummarizer, build_plain_turns
from tests.releases.wire_formats import build_text, find_labels
from threadstore import Compactor, Store, summarize_oldest
from threadstore.integrations.chatkit import ChatKitStore
from threadstore.integrations.openai_agents import CompactingModel, ThreadSession
from threadstore.integrations.pydantic_ai import ThreadCompaction, ThreadConversations
from threadstore.server import create_app


def build_answer(prompt):
    """Return the text that answers the last question in `prompt`."""
    questions = [label for label in find_labels(prompt) if label.startswith("question")]
    return build_text("answer", questions[-1].split()[1])


async def read_labels(thread):
    return find_labels([message.data for message in await thread.load()])


# The chat endpoint


class ChatClient:
    def __init__(self):
        self.http = None
        self.upstream_prompts = []

    async def complete_upstream(self, body: dict):
        self.upstream_prompts.append(find_labels(body["messages"]))
        is_summary = "user" not in body  # Only the client sends this parameter.
        content = "Upstream summary." if is_summary else build_answer(body["messages"])
        choice = {"index": 0, "message": {"role": "assistant", "content": content}, "finish_reason": "stop"}
        return {"id": "chatcmpl-1", "object": "chat.completion", "model": "m", "choices": [choice]}

    async def post_messages(self, thread_id, messages, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        body = {"model": "m", "messages": messages, "user": "client"}
        return await self.http.post(
            "/v1/chat/completions", json=body, headers={"X-Thread-Id": thread_id} | headers
        )


@asynccontextmanager
async def open_chat_client(url):
    client, upstream_app = ChatClient(), FastAPI()
    upstream_app.post("/v1/chat/completions")(client.complete_upstream)
    config = uvicorn.Config(
        upstream_app, host="127.0.0.1", port=0, lifespan="off", log_config=None, ws="none"
    )
    config.load()
    upstream = uvicorn.Server(config)
    upstream.lifespan = config.lifespan_class(config)
    await upstream.startup()
    try:
        port = upstream.servers[0].sockets[0].getsockname()[1]
        app = create_app(
            Store(url),
            tokens={"token": "chat"},
            upstream=f"http://127.0.0.1:{port}/v1",
            max_tokens=400,
            strategy="clear,summarize",
        )
        options = {"base_url": "http://127.0.0.1", "headers": {"Authorization": "Bearer token"}}
        async with (
            app.router.lifespan_context(app),
            httpx.AsyncClient(transport=httpx.ASGITransport(app), **options) as client.http,
        ):
            yield client
    finally:
        await upstream.shutdown()


def build_chat_history(turn):
    """Return the whole history that a client sends to ask question `turn`."""
    return build_plain_turns(0, turn + 1)[:-1]


async def populate_chat_endpoint(store, url):
    """Return the ids of the replies in the thread `keyed`, of which the second is erased."""
    reply_ids = []
    async with open_chat_client(url) as client:
        for turn in range(3):
            response = await client.post_messages(
                "keyed", build_chat_history(turn), Idempotency_Key=f"k{turn}"
            )
            reply_ids.append(response.raise_for_status().headers["X-Message-Id"])
        (await client.post_messages("summarized", build_chat_history(11))).raise_for_status()
    await store.scoped("chat").thread("keyed").erase(reply_ids[1])
    return reply_ids


async def resume_chat_endpoint(store, url):
    async with open_chat_client(url) as client:
        retry = await client.post_messages("keyed", build_chat_history(2), Idempotency_Key="k2")
        erased_retry = await client.post_messages("keyed", build_chat_history(1), Idempotency_Key="k1")

        # Only the stored fingerprint identifies the erased reply in this form.
        echo = {"role": "assistant", "content": f" {build_text('answer', 1)}\n", "refusal": None}
        await client.post_messages("keyed", [echo, build_chat_history(3)[-1]], X_Thread_Mode="append")
        await client.post_messages("summarized", build_chat_history(12))
    return {
        "retry": [retry.status_code, retry.headers.get("X-Message-Id")],
        "erased_retry_status": erased_retry.status_code,
        "upstream_prompts": client.upstream_prompts,
        "keyed_transcript": await read_labels(store.scoped("chat").thread("keyed")),
    }


# The OpenAI Agents SDK


@agents.function_tool(needs_approval=True)
def refund_order() -> str:
    return "<result 0>"


def build_openai_agent(store, summarizer, prompts):
    def build_step(call):
        prompts.append(find_labels(call.input))
        if "Refund" in str(call.input[-1].get("content")):
            return ModelStep([function_call("refund_order", {}, call_id="call0")])
        return ModelStep([assistant_message(build_answer(call.input))])

    compactor = Compactor(500, summarize_oldest(summarizer))
    session = ThreadSession(store.scoped("openai-agents").thread("session"), compactor)
    model = CompactingModel(ScriptedModel([ModelStep.respond(build_step)]), session)
    return agents.Agent("support", model=model, tools=[refund_order]), session


async def run_openai_agent(agent, session, run_input):
    config = agents.RunConfig(tracing_disabled=True)
    return await agents.Runner.run(agent, run_input, session=session, run_config=config)


async def populate_openai_agents(store):
    """Return the state of a run that awaits an approval, and whose thread was compacted meanwhile."""
    summarizer = CountingSummarizer("Stored")
    agent, session = build_openai_agent(store, summarizer, [])
    # `RunState.to_json` rewrites a reply whose content is a string, so replies take the SDK's own form.
    await session.add_items(
        [
            item
            if item["role"] == "user"
            else assistant_message(item["content"]).model_dump(exclude_none=True)
            for item in build_plain_turns(0, 12)
        ]
    )
    await run_openai_agent(agent, session, build_text("question", 12))
    agent, session = build_openai_agent(store, summarizer, [])
    result = await run_openai_agent(agent, session, "<question 13> Refund it.")
    await session.compactor.compact(session.thread)
    return result.to_state().to_json()


async def resume_openai_agents(store, summarizer, run_state):
    prompts = []
    agent, session = build_openai_agent(store, summarizer, prompts)
    state = await agents.RunState.from_json(agent, json.loads(json.dumps(run_state)))
    state.approve(state.get_interruptions()[0])
    await run_openai_agent(agent, session, state)
    await run_openai_agent(*build_openai_agent(store, summarizer, prompts), "<question 14>")
    return {"prompts": prompts, "transcript": find_labels(await session.get_items(-1))}


# Pydantic AI


async def run_pydantic_ai_turn(store, summarizer, turn):
    """Ask question `turn`, save the run, and return the labels that the model received."""
    prompts = []

    def build_response(messages, info):
        prompts.append(find_labels(messages))
        return ModelResponse([TextPart(build_answer(messages))])

    conversations = ThreadConversations(store)
    capability = ThreadCompaction(store, Compactor(300, summarize_oldest(summarizer)))
    agent = pydantic_ai.Agent(FunctionModel(build_response, model_name="m"), capabilities=[capability])
    conversation = await conversations.load("main") or Conversation(conversation_id="main")
    result = await agent.run(build_text("question", turn, 3 if turn == 99 else 10), conversation=conversation)
    await conversations.save(result, scope="team")
    return prompts


async def populate_pydantic_ai(store):
    store, summarizer = store.scoped("pydantic-ai"), CountingSummarizer("Stored")
    for turn in range(4):
        await run_pydantic_ai_turn(store, summarizer, turn)
    conversations = ThreadConversations(store)
    await conversations.fork("main", new_conversation_id="branched", scope="team", source_scope="team")
    record = await conversations.read_record("branched")
    await conversations.branch("branched", at=2, expected_revision=record.revision)
    record = await conversations.read_record("branched")
    details = {"title": "Late order", "metadata": {"priority": 2}}
    await conversations.write_details("branched", details, expected_revision=record.revision)


async def resume_pydantic_ai(store, summarizer):
    store = store.scoped("pydantic-ai")
    conversations, records = ThreadConversations(store), {}
    for record in await conversations.read_records(scope="team"):
        records[record.conversation_id] = {
            "details": [record.title, record.metadata, record.revision, record.forked_from],
            "histories": [
                find_labels([entry.message for entry in await conversations.read_history(entry_id)])
                for entry_id in (record.head_id, *record.branches)
            ],
        }
    prompts = await run_pydantic_ai_turn(store, summarizer, 99)
    return {"records": records, "prompts": prompts, "transcript": await read_labels(store.thread("main"))}


# ChatKit


def build_chatkit_item(item_id, text):
    return chatkit_types.AssistantMessageItem(
        id=item_id,
        thread_id="thr_1",
        created_at=datetime(2025, 1, 1, tzinfo=UTC),
        content=[chatkit_types.AssistantMessageContent(text=text)],
    )


async def populate_chatkit(store):
    """Return the cursor of the second page of items."""
    chatkit_store = ChatKitStore(store, owner=str)
    thread = chatkit_types.ThreadMetadata(
        id="thr_1", title="Late order", created_at=datetime(2025, 1, 1, tzinfo=UTC), metadata={"plan": "pro"}
    )
    await chatkit_store.save_thread(thread, "chatkit")
    for number, item_id in enumerate(("msg_0", "msg_1", "__fake_id__", "msg_3")):
        await chatkit_store.add_thread_item(
            "thr_1", build_chatkit_item(item_id, f"<answer {number}>"), "chatkit"
        )
    await chatkit_store.save_item("thr_1", build_chatkit_item("msg_1", "<edited 1>"), "chatkit")
    await chatkit_store.delete_thread_item("thr_1", "msg_3", "chatkit")
    attachment = chatkit_types.FileAttachment(
        id="atc_1", name="a.txt", mime_type="text/plain", thread_id="thr_1"
    )
    await chatkit_store.save_attachment(attachment, "chatkit")
    return (await chatkit_store.load_thread_items("thr_1", None, 1, "asc", "chatkit")).after


async def resume_chatkit(store, cursor):
    chatkit_store = ChatKitStore(store, owner=str)
    await chatkit_store.add_thread_item("thr_1", build_chatkit_item("msg_4", "<answer 4>"), "chatkit")
    threads = await chatkit_store.load_threads(10, None, "asc", "chatkit")
    items = await chatkit_store.load_thread_items("thr_1", cursor, 10, "asc", "chatkit")
    attachments = await chatkit_store.load_attachments("thr_1", "chatkit")
    return {
        "threads": [
            [each.id, each.title, each.created_at.isoformat(), each.metadata] for each in threads.data
        ],
        "items": [[item.id, item.type, item.content[0].text] for item in items.data],
        "attachments": [[each.id, each.name, each.mime_type] for each in attachments],
    }
