"""The limits on headers, bodies, streams and file descriptors."""

import asyncio
import json
import resource
import socket
import threading
from contextlib import ExitStack, asynccontextmanager
from unittest.mock import patch

import httpx
import pytest
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Response
from fastapi.responses import StreamingResponse

from tests.support.chats import make_assistant_message, make_user_message
from tests.support.servers import make_messages_body, run_test_server, wait_until
from threadstore import Store
from threadstore.messages import models
from threadstore.server import create_app, limits
from threadstore.server.api.routing import RouteRegistry, ThreadsRoute

CHAT_BODY = {"model": "m", "messages": [make_user_message("Hi")]}


@asynccontextmanager
async def open_client(**options):
    app = create_app(Store(":memory:"), tokens={"anns": "ann", "bobs": "bob"}, **options)
    headers = {"x-api-key": "anns", "X-Thread-Id": "t", "X-Thread-Mode": "append"}
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://app/v1", headers=headers
        ) as http,
    ):
        yield http


@pytest.fixture
async def model_server():
    """An upstream that counts its requests, and replies once `resume` is set."""
    app = FastAPI()
    app.state.request_count, app.state.resume = 0, asyncio.Event()

    @app.post("/chat/completions")
    async def create_completion():
        app.state.request_count += 1
        await app.state.resume.wait()
        return {"choices": [{"index": 0, "finish_reason": "stop", "message": make_assistant_message("Hi")}]}

    async with run_test_server(app) as app.state.url:
        yield app.state
        app.state.resume.set()


async def test_oversized_requests_are_refused(model_server):
    async with open_client(upstream=model_server.url) as http:
        for path in ("threads/t/messages", "chat/completions"):
            for options, status, expected_text in [
                ({"json": CHAT_BODY, "headers": {"X-Strategy": "a" * 16_385}}, 431, "x-strategy"),
                ({"json": {"messages": [0] * 100_001}}, 413, "100,000"),
                ({"json": {"messages": [[0] * 2_000_000]}}, 413, "JSON values"),
            ]:
                response = await http.post(path, **options)
                assert (response.status_code, expected_text in response.text) == (status, True)
        message = make_user_message('\\",[{' * 300_000) | {"number": 2**70}
        assert (await http.post("threads/t/messages", json=make_messages_body(message))).is_success
        assert (await http.get("threads/t/transcript")).json()["messages"][0]["data"] == message


@pytest.mark.parametrize("chunk_size", [1, 2, 3, 5, 1000])
async def test_value_count_ignores_string_contents(monkeypatch, chunk_size):
    body = json.dumps(['\\",[{', "\\", {"a,": '"'}, "\\\\,\n,", 0]).encode()
    monkeypatch.setattr(limits, "_SCAN_CHUNK_BYTES", chunk_size)
    monkeypatch.setattr(limits, "MAX_JSON_VALUES", 6)
    assert await limits.count_json_values(body) == 6
    monkeypatch.setattr(limits, "MAX_JSON_VALUES", 5)
    with pytest.raises(HTTPException):
        await limits.count_json_values(body)


async def test_message_with_many_values_is_validated_off_the_event_loop():
    validating_threads, compute_version = set(), models.compute_version

    def record_thread(*arguments):
        validating_threads.add(threading.current_thread())
        return compute_version(*arguments)

    message = make_user_message("Hi") | {"numbers": [1000] * 60_000}
    async with open_client() as http:
        with patch.object(models, "compute_version", record_thread):
            assert (await http.post("threads/t/messages", json=make_messages_body(message))).is_success
        assert (await http.get("threads/t/transcript")).json()["messages"][0]["data"] == message
    assert validating_threads
    assert threading.current_thread() not in validating_threads


async def test_stream_limit_is_per_owner_and_is_released(model_server):
    async with open_client(upstream=model_server.url, max_streams_per_owner=1) as http:

        def start_request(token):
            request = http.post("chat/completions", json=CHAT_BODY, headers={"x-api-key": token})
            return asyncio.create_task(request)

        tasks = [start_request("anns"), start_request("bobs")]
        await wait_until(lambda: model_server.request_count == 2)
        refusal = await start_request("anns")
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "1")
        model_server.resume.set()
        assert [(await task).status_code for task in tasks] == [200, 200]
        assert (await http.post("chat/completions", json={})).status_code == 400
        assert (await start_request("anns")).status_code == 200


async def test_large_requests_wait_only_for_their_owner():
    limiter = limits.OwnerLimiter()
    async with limiter.serialize_large_request("ann", 2**20):
        async with limiter.serialize_large_request("bob", 2**20), limiter.serialize_large_request("ann", 100):
            pass
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01), limiter.serialize_large_request("ann", 2**20):
                pass


async def test_descriptor_exhaustion_gives_503_and_recovers(model_server):
    model_server.resume.set()
    async with open_client(upstream=model_server.url) as http:
        assert (await http.post("threads/t/messages", json=make_messages_body())).is_success
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with ExitStack() as stack:
            with socket.socket() as probe:
                lowest_free_descriptor = probe.fileno()
            stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
            resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free_descriptor, hard_limit))
            response = await http.post("chat/completions", json=CHAT_BODY)
        assert (response.status_code, "file descriptor" in response.text) == (503, True)
        assert (await http.post("chat/completions", json=CHAT_BODY)).status_code == 200


async def test_api_stream_counts_until_its_client_disconnects():
    async def generate_events():
        yield b"data: 1\n\n"
        await asyncio.Event().wait()

    async def resolve_store():
        return Store(":memory:")

    app, router = FastAPI(), APIRouter(route_class=ThreadsRoute)
    app.state.threadstore_limiter = limits.OwnerLimiter(1)
    routes = RouteRegistry(router, Depends(resolve_store), None, None, 1000)

    @routes.add("GET", "/events", response_model=int, is_stream=True)
    async def stream_events() -> Response:
        return StreamingResponse(generate_events())

    app.include_router(router)
    async with run_test_server(app) as url, httpx.AsyncClient(base_url=url) as http:

        async def can_open_stream():
            async with http.stream("GET", "/events") as response:
                return response.status_code == 200

        async with http.stream("GET", "/events"):
            assert (await http.get("/events")).status_code == 429
        await wait_until(can_open_stream)
