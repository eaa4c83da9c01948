"""`threadstore serve` as a subprocess, called by the OpenAI SDK."""

import asyncio
import re
import sys

import httpx
import pytest
from openai import AsyncOpenAI
from typer.testing import CliRunner

from tests.support.chats import (
    load_transcript,
    make_assistant_message,
    make_labeled_text,
    make_system_message,
    make_tool_calls,
    make_tool_result,
    make_user_message,
)
from tests.support.servers import run_serve_process
from tests.support.upstream import DEFAULT_REPLY
from threadstore import Store
from threadstore.cli import app
from threadstore.cli.serve import get_upstream_key

TOOLS = [{"type": "function", "function": {"name": "lookup", "parameters": {"type": "object"}}}]


def create_client(server, **headers):
    headers = {"X-Thread-Id": "support-42", **headers}
    return AsyncOpenAI(base_url=f"{server.url}/v1", api_key="t", max_retries=0, default_headers=headers)


async def request_completion(openai, messages, is_streaming):
    if not is_streaming:
        completion = await openai.chat.completions.create(model="m", messages=messages, tools=TOOLS)
    else:
        async with openai.chat.completions.stream(model="m", messages=messages, tools=TOOLS) as stream:
            completion = await stream.get_final_completion()
    return completion.choices[0].message.model_dump()


async def test_long_chat_with_tools_continues_after_a_restart(url, thread, upstream):
    upstream.context_window = 2000
    history, expected = [make_system_message("Be brief.")], [make_system_message("Be brief.")]
    options = ["--db", url, "--upstream", upstream.url, "--max-tokens", 4000, "--strategy", "clear,summarize"]
    for start in (0, 100):
        with run_serve_process(*options, THREADSTORE_TOKEN="t") as server:
            async with create_client(server) as openai:
                for turn in range(start, start + 100):
                    question = make_user_message(make_labeled_text(f"u{turn}"))
                    answer = make_assistant_message(make_labeled_text(f"a{turn}"))
                    steps = [([question], answer)]
                    if turn % 3 == 0:
                        ids = [f"c{turn}", f"d{turn}"]
                        results = [make_tool_result(id, make_labeled_text(id, 80)) for id in ids]
                        steps = [([question], make_tool_calls(*ids, arguments='{"q": 1}')), (results, answer)]
                    for new_messages, reply in steps:
                        upstream.script.append(reply)
                        history += new_messages
                        history.append(await request_completion(openai, history, is_streaming=turn % 2))
                        expected += [*new_messages, reply]
            server.process.kill()
    assert await load_transcript(thread) == expected
    assert await thread.revision() == 2 * len(upstream.requests)
    assert upstream.summary_requests
    assert {error["error"].get("code") for error in upstream.errors} == {"context_length_exceeded"}


async def test_two_processes_share_one_postgresql_database(postgres_url, upstream):
    options = [
        "--db",
        postgres_url,
        "--upstream",
        upstream.url,
        "--max-tokens",
        1000,
        "--strategy",
        "summarize",
    ]
    with (
        run_serve_process(*options, THREADSTORE_TOKEN="t") as first_server,
        run_serve_process(*options, THREADSTORE_TOKEN="t") as second_server,
    ):
        append_headers = {"X-Thread-Mode": "append"}
        async with (
            create_client(first_server, **append_headers) as first_client,
            create_client(second_server, **append_headers) as second_client,
        ):
            user_messages = [make_user_message(make_labeled_text(f"u{index}")) for index in range(40)]
            for start in range(0, 40, 4):
                senders = zip([first_client, second_client] * 2, user_messages[start:], strict=False)
                await asyncio.gather(
                    *(request_completion(openai, [message], start % 8) for openai, message in senders)
                )
    async with Store(postgres_url) as store:
        stored = await load_transcript(store.thread("support-42"))
    assert sorted(stored[::2], key=str) == sorted(user_messages, key=str)
    assert stored[1::2] == [DEFAULT_REPLY] * 40
    summarized_labels = re.findall(r"<u\d+>", str(upstream.summary_requests))
    assert len(summarized_labels) == len(set(summarized_labels)) > 10


async def test_token_is_generated_and_openai_key_is_not_sent_to_another_host(sqlite_url, upstream):
    variables = {"OPENAI_API_KEY": "sk-for-openai", "THREADSTORE_OWNER_TOKENS": "alice=abc="}
    with run_serve_process("--db", sqlite_url, "--upstream", upstream.url, **variables) as server:
        [token] = re.findall(rf"{server.url}/#token=(\S{{32}})\n", server.banner)
        async with httpx.AsyncClient(base_url=f"{server.url}/v1", timeout=30) as http:
            for bearer_token, status in ((token, 200), ("abc=", 200), ("abc", 401)):
                assert (
                    await http.get("/models", headers={"Authorization": f"Bearer {bearer_token}"})
                ).status_code == status
        port_conflict_result = CliRunner().invoke(app, ["serve", "--db", sqlite_url, "--port", server.port])
        assert (port_conflict_result.exit_code, "Cannot listen" in port_conflict_result.output) == (1, True)
    assert [headers.get("authorization") for headers in upstream.request_headers] == [None, None]


def test_openai_key_is_used_only_for_openai(monkeypatch):
    monkeypatch.delenv("THREADSTORE_UPSTREAM_KEY", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "openai-key")
    assert get_upstream_key("https://api.openai.com/v1") == "openai-key"
    assert get_upstream_key("https://api.openai.com.example/v1") is None
    monkeypatch.setenv("THREADSTORE_UPSTREAM_KEY", "upstream-key")
    assert get_upstream_key("https://api.openai.com/v1") == "upstream-key"


@pytest.mark.parametrize("owner_tokens", ["alice", "alice=x,bob=x", "alice=t"])
def test_owners_cannot_share_a_token(sqlite_url, owner_tokens):
    variables = {"THREADSTORE_TOKEN": "t", "THREADSTORE_OWNER_TOKENS": owner_tokens}
    result = CliRunner().invoke(app, ["serve", "--db", sqlite_url, "--port", "0"], env=variables)
    assert (result.exit_code, "token" in result.output.lower()) == (1, True)


def test_serve_error_names_the_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    result = CliRunner().invoke(app, ["serve", "--port", "0"])
    assert (result.exit_code, "threadstore[server]" in result.output) == (1, True)
