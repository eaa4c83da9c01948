"""What is forwarded to and from the upstream, and how its failures are reported."""

import asyncio
import json
import logging
import re

import pytest
from starlette.responses import JSONResponse, Response

from tests.support.chats import (
    load_transcript,
    make_assistant_message,
    make_user_message,
)
from tests.support.upstream import (
    DONE,
    encode_event,
    make_chunk,
    make_stream_response,
)

parametrize_streaming = pytest.mark.parametrize("is_streaming", [False, True])


@pytest.fixture
def url(sqlite_url):
    """These tests cover network behavior, so one database is sufficient."""
    return sqlite_url


async def test_parameters_are_forwarded_unchanged_with_the_upstream_key(chat, upstream):
    parameters = {"temperature": 0.1, "seed": 2**70, "stop": ["\u2028"], "vendor": {"x": None}}
    await chat.post_completion(make_user_message("a"), headers={"Cookie": "a=b"}, **parameters)
    assert upstream.requests == [{"model": "m", "messages": [make_user_message("a")], **parameters}]
    assert [model.id async for model in chat.openai.models.list()] == ["m"]
    for headers in upstream.request_headers:
        assert headers["authorization"] == f"Bearer {chat.upstream_key}"
        assert not re.search(f"{chat.token}|cookie|x-thread", str(headers))


@parametrize_streaming
async def test_upstream_errors_preserve_status_and_body(chat, upstream, is_streaming):
    for status, body in ((429, b'{"error": {"message": "Slow down."}}'), (503, b"<h1>Down</h1>"), (401, b"")):
        upstream.script.append(Response(body, status, {"Retry-After": "7", "Set-Cookie": "a=b"}))
        response = await chat.post_completion(
            make_user_message("a"), stream=is_streaming, headers={"X-Thread-Events": "1"}
        )
        assert (response.status_code, response.content, response.headers["retry-after"]) == (
            status,
            body,
            "7",
        )
        assert "set-cookie" not in response.headers
    assert "cookie" not in upstream.request_headers[-1]


async def test_upstream_key_is_redacted_from_responses_logs_and_transcripts(chat, upstream, thread, caplog):
    caplog.set_level(logging.INFO)
    error_body = {"error": {"message": f"Bad key {chat.upstream_key}"}}
    split_offset = encode_event(error_body).index(b"secret")
    script = [
        (
            False,
            Response(json.dumps(error_body).replace("/", "\\/"), 401, {"X-Request-Id": chat.upstream_key}),
        ),
        (False, make_assistant_message(chat.upstream_key)),
        (True, JSONResponse(error_body, 401)),
        (
            True,
            make_stream_response(
                encode_event(error_body)[:split_offset], encode_event(error_body)[split_offset:]
            ),
        ),
        (True, make_stream_response(make_chunk(content=chat.upstream_key), encode_event(error_body))),
    ]
    for is_streaming, upstream_response in script:
        upstream.script.append(upstream_response)
        response = await chat.post_completion(make_user_message("a"), stream=is_streaming, mode="append")
        assert "[redacted]" in response.text
        assert "secret" not in f"{response.text} {response.headers.raw}"
    assert "secret" not in f"{caplog.text} {await thread.load()} {await thread.drafts()}"


@parametrize_streaming
async def test_response_that_is_not_a_completion_returns_502(chat, upstream, thread, is_streaming):
    for upstream_response in (Response("<html>"), JSONResponse({"choices": []}), make_stream_response(DONE)):
        upstream.script.append(upstream_response)
        assert (await chat.post_completion(make_user_message("a"), stream=is_streaming)).status_code == 502
    assert await load_transcript(thread) == [make_user_message("a")]


async def test_upstream_disconnect_returns_502(chat, upstream):
    class IncompleteResponse(Response):
        async def __call__(self, scope, receive, send):
            await send({"type": "http.response.start", "status": 200})

    upstream.script.append(IncompleteResponse())
    response = await chat.post_completion(make_user_message("a"))
    assert (response.status_code, response.json()["error"]["code"]) == (502, "upstream_failed")


async def test_silent_upstream_times_out(chat, upstream, thread, monkeypatch):
    await chat.post_completion(make_user_message("a"))
    monkeypatch.setattr("threadstore.server.chat.upstream._IDLE_TIMEOUT_SECONDS", 0.5)
    upstream.script.append(make_stream_response(make_chunk(content="Half"), asyncio.Event()))
    response = await chat.post_completion(make_user_message("a"), stream=True)
    assert '"status":504' in response.text
    assert (await thread.list_runs())[0].status == "failed"
