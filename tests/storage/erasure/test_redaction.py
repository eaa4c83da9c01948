"""An erase redacts the recall results that quote the message, and changes nothing else."""

import json
from datetime import timedelta

import pytest

from tests.storage.erasure.helpers import SECRET, find_tables_containing
from tests.support.chats import load_transcript, make_tool_calls, make_tool_result, make_user_message
from threadstore import Message, RecallTool
from threadstore.storage.erasure.quotations import REDACTED_RESULT


def build_chat_exchange(text, name="recall", call_id="c"):
    return [make_tool_calls(call_id, name=name), make_tool_result(call_id, text)]


def build_anthropic_exchange(text):
    calls = [{"type": "tool_use", "id": name, "name": name, "input": {}} for name in ("recall", "weather")]
    blocks = [
        {"type": "tool_result", "tool_use_id": "recall", "content": [{"type": "text", "text": text}]},
        {"type": "tool_result", "tool_use_id": "weather", "content": "Sunny."},
        {"type": "text", "text": "Also book a table."},
    ]
    return [{"role": "assistant", "content": calls}, {"role": "user", "content": blocks}]


def build_responses_exchange(text):
    return [
        {"type": "function_call", "call_id": "c", "name": "recall", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": text},
    ]


def build_langchain_exchange(text):
    call = {"id": "c", "name": "recall", "args": {}}
    return [
        {"type": "ai", "data": {"content": "", "tool_calls": [call]}},
        {"type": "tool", "data": {"content": text, "artifact": {"raw": text}, "tool_call_id": "c"}},
    ]


def build_pydantic_ai_exchange(text):
    part = {"tool_name": "recall", "tool_call_id": "c"}
    return [
        {"kind": "response", "parts": [{"part_kind": "tool-call", "args": {}, **part}]},
        {"kind": "request", "parts": [{"part_kind": "tool-return", "content": {"text": text}, **part}]},
    ]


def build_gemini_exchange(text):
    return [
        {"role": "model", "parts": [{"functionCall": {"name": "recall", "args": {}}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "recall", "response": {"output": text}}}]},
    ]


def build_bedrock_exchange(text):
    result = {"toolResult": {"toolUseId": "c", "content": [{"json": {"found": text}}]}}
    return [
        {"role": "assistant", "content": [{"toolUse": {"toolUseId": "c", "name": "recall", "input": {}}}]},
        {"role": "user", "content": [result, {"text": "Go on."}]},
    ]


def build_vercel_model_exchange(text):
    part = {"toolCallId": "c", "toolName": "recall"}
    return [
        {"role": "assistant", "content": [{"type": "tool-call", "input": {}, **part}]},
        {
            "role": "tool",
            "content": [{"type": "tool-result", "output": {"type": "text", "value": text}, **part}],
        },
    ]


def build_vercel_ui_exchange(text):
    part = {
        "type": "tool-recall",
        "toolCallId": "c",
        "state": "output-available",
        "input": {},
        "output": text,
    }
    return [
        {"id": "question", "role": "user", "parts": [{"type": "text", "text": "What was it?"}]},
        {"id": "reply", "role": "assistant", "parts": [part, {"type": "text", "text": "Found it."}]},
    ]


def build_ollama_exchange(text):
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("recall", "weather")]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, {"role": "tool", "content": text}]


EXCHANGE_BUILDERS = [
    build_gemini_exchange,
    build_bedrock_exchange,
    build_vercel_model_exchange,
    build_vercel_ui_exchange,
    build_ollama_exchange,
    build_chat_exchange,
    build_anthropic_exchange,
    build_responses_exchange,
    build_langchain_exchange,
    build_pydantic_ai_exchange,
]


async def store_and_recall_secret(thread):
    await thread.append(Message(SECRET, "x"))
    text = await RecallTool(thread)({"query": "password"})
    assert "xyzzy" in text
    return text


async def test_only_the_result_text_changes_in_each_format(store, sql):
    for build_exchange in EXCHANGE_BUILDERS:
        thread = store.thread(build_exchange.__name__)
        text = await store_and_recall_secret(thread)
        ids = (await thread.append(*build_exchange(text))).ids
        fork = await thread.fork(f"fork of {thread.id}")
        await thread.search("password")
        assert (await thread.erase("x")).deleted == 1
        expected = build_exchange(REDACTED_RESULT)
        assert await load_transcript(thread) == await load_transcript(thread, at=2) == expected
        assert await load_transcript(fork) == expected
        assert [message.id for message in await thread.load()] == ids
    assert find_tables_containing(sql) == await store.search("xyzzy") == []
    assert (await store.verify()).problems == []


async def test_result_that_is_appended_after_the_erase_is_redacted_in_each_format(store):
    for build_exchange in EXCHANGE_BUILDERS:
        thread = store.thread(build_exchange.__name__)
        call, result = build_exchange(await store_and_recall_secret(thread))
        await thread.append(call)
        await thread.erase("x")
        await thread.append(result)
        assert await load_transcript(thread) == build_exchange(REDACTED_RESULT)


async def test_branch_that_is_created_after_the_erase_is_redacted_in_each_format(store):
    for build_exchange in EXCHANGE_BUILDERS:
        thread = store.thread(build_exchange.__name__)
        exchange = build_exchange(await store_and_recall_secret(thread))
        await thread.erase("x")
        result_id = (await thread.create_branch(*exchange, parent_id=None)).ids[-1]
        await thread.edit(result_id, exchange[-1])
        assert await load_transcript(thread) == build_exchange(REDACTED_RESULT)
        assert [match.status for match in await thread.match_messages(exchange)] == ["current"] * 2


@pytest.mark.parametrize("name", ["recall", "search_history"])
async def test_stale_save_does_not_restore_a_redacted_result(thread, sql, name):
    await thread.append(*build_chat_exchange(await store_and_recall_secret(thread), name))
    loaded = await thread.load()
    revision = (await thread.erase("x")).revision
    fork = await thread.fork("fork")
    for history in (loaded, [message.data for message in loaded]):
        assert (await thread.save(history)).revision == revision
        await fork.save(history)
    assert await load_transcript(thread) == build_chat_exchange(REDACTED_RESULT, name)
    assert find_tables_containing(sql) == []


async def test_text_that_resembles_a_result_is_kept(thread):
    text = (await store_and_recall_secret(thread)).replace(SECRET["content"], "A log line.")
    harmless_text = await RecallTool(thread)({"query": "unknown"})
    # The call id is reused, so only the order shows which tool each result belongs to.
    kept = [
        make_user_message(text),
        *build_chat_exchange(harmless_text),
        *build_chat_exchange(text, "read_file"),
    ]
    pasted_id, *_ = (await thread.append(*kept)).ids
    kept += build_chat_exchange(await RecallTool(thread)({"id": pasted_id}))
    await thread.append(*kept[-2:])
    await thread.erase("x")
    for message in build_chat_exchange(text, "read_file"):
        kept.append(message)
        await thread.append(message)
    assert await load_transcript(thread) == kept


async def test_every_kind_of_excerpt_is_redacted_under_another_tool_name(thread, sql):
    filler = " ".join(f"word{index}" for index in range(400))
    await thread.append(*build_chat_exchange(json.dumps({"log": f"{filler} xyzzy {filler}"}), "read_file"))
    secret_id = (await thread.load())[-1].id
    tool = RecallTool(thread, max_tokens=400)
    calls = [
        {"query": "xyzzy"},
        {"id": secret_id, "offset": 3000},
        {"id": (await thread.load())[0].id, "after": 1},
    ]
    for text in [await tool(arguments) for arguments in calls]:
        await thread.append(*build_chat_exchange(json.dumps({"result": text}), "search_history"))
    await thread.erase(secret_id)
    assert (await load_transcript(thread))[1:] == build_chat_exchange(REDACTED_RESULT, "search_history") * 3
    assert find_tables_containing(sql, "word1") == []


@pytest.mark.parametrize("is_first_result_stored", [True, False])
async def test_result_that_quotes_another_result_is_redacted(thread, sql, is_first_result_stored):
    _, result_id = (await thread.append(*build_chat_exchange(await store_and_recall_secret(thread)))).ids
    text = await RecallTool(thread)({"id": result_id})
    assert "xyzzy" in text
    await thread.append(*build_chat_exchange(text, call_id="d"))
    if not is_first_result_stored:
        await thread.remove(result_id)
        sql("DELETE FROM threadstore_superseded")
    await thread.erase("x")
    assert find_tables_containing(sql) == []


async def test_nested_result_in_the_format_of_0_1_0_is_redacted(thread, sql):
    inner = await store_and_recall_secret(thread)
    outer = f"[Recalled from this conversation]\n[id: first, 2026-01-02 03:04 UTC]\n{inner[-12:]}"
    call, result = build_chat_exchange(inner)
    await thread.append(call, Message(result, "first"), *build_chat_exchange(outer, call_id="d"))
    await thread.erase("x")
    assert find_tables_containing(sql) == []


async def test_result_is_redacted_in_inactive_superseded_and_draft_rows(store, thread, sql):
    text = await store_and_recall_secret(thread)
    call, result = build_chat_exchange(text)
    await thread.append(Message(call, "call"), Message(result, "first"))
    await thread.create_branch(Message(result, "second"), parent_id="call")
    await thread.edit("second", make_tool_result("c", "edited"))
    await thread.draft("draft", result)
    assert len(await thread.search("xyzzy", include_branches=True)) == 2
    await thread.erase("x")
    assert find_tables_containing(sql) == await thread.search("xyzzy", include_branches=True) == []
    for options in ({"at": 2}, {"at": 3}, {"leaf_id": "first"}):
        assert [message.data for message in await thread.load(**options)] == build_chat_exchange(
            REDACTED_RESULT
        )
    await thread.switch_branch("first")
    assert (await store.verify()).problems == []


@pytest.mark.parametrize("change", ["removed before the fork", "pruned", "edited and pruned"])
async def test_result_is_redacted_when_the_quoted_text_is_no_longer_stored(store, thread, sql, change):
    await thread.append(*build_chat_exchange(await store_and_recall_secret(thread)))
    await (thread.edit("x", make_user_message("other")) if "edited" in change else thread.remove("x"))
    await thread.fork("fork")
    if "pruned" in change:
        await store.prune(versions_older_than=timedelta(0))
    await thread.erase("x")
    assert find_tables_containing(sql) == []
    assert (await store.verify()).problems == []


async def test_result_that_quotes_a_forks_own_message_with_the_same_id_is_kept(thread):
    await thread.append(make_user_message("hello"))
    fork = await thread.fork("fork")
    await fork.append(Message(make_user_message("my password is another"), "x"))
    await fork.append(*build_chat_exchange(await RecallTool(fork)({"id": "x"})))
    expected = await load_transcript(fork)
    await store_and_recall_secret(thread)
    await thread.erase("x")
    assert await load_transcript(fork) == expected
