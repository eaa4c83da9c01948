"""The application's own authentication, CORS, the thread header, and `serve` with workers and JWTs."""

import asyncio
import resource
import socket
import time
from contextlib import ExitStack
from typing import Annotated

import httpx
import jwt
import pytest
from fastapi import FastAPI, Header, HTTPException
from typer.testing import CliRunner

from tests.support.chats import load_transcript, make_user_message
from tests.support.servers import run_serve_process, run_test_server, wait_until
from tests.support.upstream import DEFAULT_REPLY, make_stream_response
from threadstore import Store, cli
from threadstore.server import create_app, create_chat_router

QUESTION = make_user_message("Hi")
CHAT_BODY = {"model": "m", "messages": [QUESTION]}
ORIGIN = "https://chat.example"


async def get_owner(x_user: Annotated[str, Header()]):
    if x_user == "banned":
        raise HTTPException(403, {"reason": "banned"})
    return x_user


@pytest.mark.parametrize("is_router", [False, True])
async def test_applications_own_dependency_selects_the_owner(upstream, is_router):
    store, options = Store(":memory:"), {"upstream": upstream.url, "thread_header": "X-Chat-Id"}
    if is_router:
        app = FastAPI()
        app.include_router(create_chat_router(store, get_owner, **options), prefix="/v1")
    else:
        app = create_app(store, owner=get_owner, **options)
    async with store, run_test_server(app) as url, httpx.AsyncClient(base_url=f"{url}/v1") as http:
        for headers, status, expected_text in [
            ({}, 400, "x-user"),
            ({"X-User": ""}, 401, "no owner"),
            ({"X-User": "banned"}, 403, "banned"),
            ({"X-User": "ann"}, 400, "X-Chat-Id"),
        ]:
            response = await http.post("chat/completions", json=CHAT_BODY, headers=headers)
            assert response.status_code == status
            assert expected_text in response.json()["error"]["message"]
        headers = {"X-User": "ann", "X-Chat-Id": "t", "Origin": ORIGIN}
        response = await http.post("chat/completions", json=CHAT_BODY, headers=headers)
        assert "Access-Control-Allow-Origin" not in response.headers
        assert await load_transcript(store.scoped("ann").thread("t")) == [QUESTION, DEFAULT_REPLY]
        assert (await http.post("conversations", headers=headers)).status_code == 200


async def test_cross_origin_form_cannot_use_a_cookie(store):
    app = create_app(store, owner=lambda: "ann")
    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://app/v1", cookies={"s": "1"}) as http:
        for headers, is_refused in [
            ({"Origin": ORIGIN}, True),
            ({"Sec-Fetch-Site": "same-site", "Content-Type": "text/plain"}, True),
            ({"Content-Type": "application/json"}, False),
            ({"Authorization": "Bearer t"}, False),
            ({"Sec-Fetch-Site": "same-origin"}, False),
        ]:
            for path in ("conversations", "responses/r/cancel"):
                assert ((await http.post(path, headers=headers)).status_code == 415) == is_refused


async def test_serve_with_workers_jwts_and_cors(sqlite_url, upstream):
    secret = "s" * 32
    token = jwt.encode({"sub": "ann", "aud": "chat", "exp": time.time() + 600}, jwt.Key.load(secret, "HS256"))
    options = ["--db", sqlite_url, "--upstream", upstream.url, "--workers", 2, "--jwt-audience", "chat"]
    options += ["--cors-origin", ORIGIN, "--thread-header", "X-Chat-Id"]
    with run_serve_process(*options, THREADSTORE_JWT_SECRET=secret) as server:
        async with httpx.AsyncClient(base_url=f"{server.url}/v1", timeout=90) as http:
            headers = {"x-api-key": token, "X-Chat-Id": "t", "Origin": ORIGIN}
            response = await http.post("chat/completions", json=CHAT_BODY, headers=headers)
            assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (200, ORIGIN)
            assert (await http.get("threads", headers={"x-api-key": token[:-4]})).status_code == 401
            for origin, status in ((ORIGIN, 200), ("https://other.example", 400)):
                preflight_headers = {"Origin": origin, "Access-Control-Request-Method": "DELETE"}
                assert (await http.options("threads/t", headers=preflight_headers)).status_code == status
    async with Store(sqlite_url) as store:
        assert await load_transcript(store.scoped("ann").thread("t")) == [QUESTION, DEFAULT_REPLY]


async def test_serve_refuses_excess_connections_and_oversized_heads(sqlite_url):
    with run_serve_process("--db", sqlite_url, THREADSTORE_TOKEN="t") as server:
        headers = {"x-api-key": "t", "Connection": "close"}
        async with httpx.AsyncClient(base_url=f"{server.url}/v1", headers=headers, timeout=60) as http:

            async def is_available():
                return (await http.get("threads")).status_code == 200

            assert await is_available()
            address = ("127.0.0.1", int(server.port))
            with socket.create_connection(address, 30) as connection:
                connection.sendall(b"GET /health HTTP/1.1\r\nX-Long: " + b"a" * 70_000)
                assert connection.recv(12) == b"HTTP/1.1 431"
            resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (100, 100))
            with ExitStack() as stack:
                connections = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(200)]
                assert {connection.recv(12) for connection in connections[40:]} == {b"HTTP/1.1 503"}
            await wait_until(is_available)


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (["--jwks-url", "http://127.0.0.1/keys"], "--jwt-audience"),
        (["--jwt-audience", "chat"], "--jwks-url"),
        (["--workers", "2"], "shared database"),
        (["--cors-origin", "https://chat.example/"], "CORS origin"),
        (["--thread-header", "X Chat"], "header name"),
    ],
)
def test_serve_rejects_invalid_options(options, expected_text):
    result = CliRunner().invoke(cli.app, ["serve", "--db", ":memory:", "--port", "0", *options])
    assert (result.exit_code, expected_text in result.output) == (1, True)


async def test_title_model_names_a_thread_after_its_first_reply(upstream):
    store = Store(":memory:")
    app = create_app(store, tokens={"t": "ann"}, upstream=upstream.url, title_model="small")
    upstream.script += [DEFAULT_REPLY, DEFAULT_REPLY | {"content": "A greeting"}]
    headers = {"x-api-key": "t", "X-Thread-Id": "t", "X-Thread-Mode": "append"}
    async with run_test_server(app) as url, httpx.AsyncClient(base_url=f"{url}/v1", headers=headers) as http:
        await http.post("chat/completions", json=CHAT_BODY)
        assert len(await wait_until(lambda: store.scoped("ann").threads(title="A greeting"))) == 1
        await http.post("chat/completions", json=CHAT_BODY)
        totals = await store.scoped("ann").get_usage(group_by="purpose")
    assert {total.purpose: total.call_count for total in totals} == {"reply": 2, "title": 1}
    assert [request["model"] for request in upstream.requests] == ["m", "small", "m"]


async def test_background_response_counts_against_the_stream_limit(upstream):
    app = create_app(Store(":memory:"), tokens={"t": "ann"}, upstream=upstream.url, max_streams_per_owner=1)
    upstream.script.append(make_stream_response(asyncio.Event()))
    body, headers = {"model": "m", "input": "a", "background": True}, {"x-api-key": "t"}
    async with run_test_server(app) as url, httpx.AsyncClient(base_url=f"{url}/v1", headers=headers) as http:
        response_id = (await http.post("responses", json=body)).json()["id"]
        await wait_until(lambda: upstream.requests)
        assert (await http.post("responses", json=body)).status_code == 429
        assert (await http.get(f"responses/{response_id}")).json()["status"] == "in_progress"
        await http.post(f"responses/{response_id}/cancel")
        assert (await http.post("responses", json=body)).status_code == 200
