"""Run events and changes as server-sent events, over real connections."""

import asyncio
import json
import signal
import socket
import sys
from contextlib import asynccontextmanager

import httpx
import pytest

from tests.support.chats import make_user_message
from tests.support.servers import run_test_server
from threadstore import InvalidArgument, Store
from threadstore.server import RunEventResponse, WatchResponse

USER_APP = """
import asyncio, socket, sys
from contextlib import asynccontextmanager
import uvicorn
from fastapi import FastAPI
from threadstore import Compactor, Store
from threadstore.server import RunEventResponse, WatchResponse

store = Store(sys.argv[1], grace_period=0.1)

@asynccontextmanager
async def run_lifespan(app):
    async with store:
        yield

async def send(messages):
    yield {"choices": [{"delta": {"content": "Part"}}]}
    await asyncio.Event().wait()

app = FastAPI(lifespan=run_lifespan)

@app.get("/chat")
async def start_chat():
    question = {"role": "user", "content": "Question"}
    run = await store.thread("t").start_run(lambda run: Compactor(None).stream_reply(run, send), question)
    return RunEventResponse(run)

@app.get("/changes")
async def watch_store():
    return WatchResponse(store)

uvicorn.Server(uvicorn.Config(app, log_level="error")).run([socket.socket(fileno=int(sys.argv[2]))])
"""


@pytest.fixture
async def client(host_app):
    async with (
        run_test_server(host_app, lifespan="off") as url,
        httpx.AsyncClient(base_url=f"{url}/api", headers={"X-User": "operator"}, timeout=20) as client,
    ):
        yield client


async def parse_events(response):
    """Yield each event as a dict of its fields. A comment has the empty name."""
    event = {}
    async for line in response.aiter_lines():
        if line:
            name, _, value = line.partition(": ")
            event[name] = json.loads(value) if name == "data" else value
        else:
            yield event
            event = {}


@asynccontextmanager
async def open_events(client, path, last_event_id=None):
    headers = {} if last_event_id is None else {"Last-Event-ID": last_event_id}
    async with client.stream("GET", path, headers=headers) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        yield parse_events(response)


async def read_until(events, **expected_data):
    """Return the events up to and including the first whose data has these values."""
    received = [await anext(events)]
    while not expected_data.items() <= received[-1]["data"].items():
        received.append(await anext(events))
    return received


async def test_a_run_outlives_its_connection_and_resumes_without_a_gap(client, url):
    is_released = asyncio.Event()

    async def emit_events(run):
        await run.emit_event("one\n\ndata: \ud800")
        await is_released.wait()
        await run.emit_event({"two": 2})

    async with Store(url) as other_store:
        run = await other_store.thread("t").start_run(emit_events, make_user_message("hi"), run_id="é/1")
        path = "/threads/t/runs/%C3%A9%2F1/events"
        async with open_events(client, path) as events:
            assert await anext(events) == {"id": "0", "data": "one\n\ndata: \ud800"}
        async with open_events(client, path, "0") as events:
            is_released.set()
            second_event, end_event = [event async for event in events]
    assert second_event == {"id": "1", "data": {"two": 2}}
    ending = {"status": "completed", "leaf_id": run.leaf_id, "error_type": None, "error_message": None}
    assert end_event == {"id": "end", "event": "end", "data": ending}

    response = await client.get(path, params={"after": 1})
    assert (response.text[:8], response.headers["x-run-id"]) == ("id: end\n", "%C3%A9%2F1")
    for last_event_id, expected_status in (("end", 204), ("x", 400), ("9" * 30, 400)):
        response = await client.get(path, headers={"Last-Event-ID": last_event_id})
        assert response.status_code == expected_status


async def test_destroyed_events_end_a_stream_and_get_404_afterwards(client, thread):
    async def emit_and_wait(run):
        await run.emit_event("secret")
        await asyncio.Event().wait()

    await (await thread.start_run(lambda run: run.emit_event("secret"), run_id="ended")).wait()
    run = await thread.start_run(emit_and_wait, make_user_message("secret"))
    async with open_events(client, f"/threads/{thread.id}/runs/{run.id}/events") as events:
        await anext(events)
        await thread.erase(run.input_ids[0])
        assert [event["data"]["status"] async for event in events] == ["cancelled"]
    assert (await client.get(f"/threads/{thread.id}/runs/ended/events")).status_code == 404


async def test_a_thread_watch_resumes_with_changes_that_have_no_revision(client, store):
    thread, path = store.thread("t"), "/threads/t/changes"
    await store.scoped("bob").thread("t").append(make_user_message("hi"))
    await thread.append(make_user_message("one"))
    async with open_events(client, path) as events:
        first_event = await anext(events)
    assert first_event["data"] == {"thread": "t", "revision": 1, "kind": "write"}
    await thread.update(title="While disconnected")
    async with open_events(client, path, first_event["id"]) as events:
        assert (await anext(events))["data"]["kind"] == "info"
        await store.scoped("bob").thread("t").delete()
        await thread.append(make_user_message("two"))
        assert "delete" not in str(await read_until(events, kind="write", revision=2))


async def test_a_resumed_thread_watch_notices_a_new_thread_at_the_same_revision(client, store, sql):
    thread, path = store.thread("t"), "/threads/t/changes"
    await thread.append(make_user_message("old"))
    async with open_events(client, path) as events:
        first_event = await anext(events)
    await thread.delete()
    await thread.append(make_user_message("new"))
    sql("DELETE FROM threadstore_changes")  # As when the record of the deletion has expired.
    async with asyncio.timeout(20), open_events(client, path, first_event["id"]) as events:
        assert (await anext(events))["data"] == {"thread": "t", "revision": 1, "kind": "write"}


async def test_a_store_watch_resumes_from_its_ready_event_and_shows_one_owner(client, store):
    async with open_events(client, "/changes") as events:
        ready_event = await anext(events)
    assert ready_event["event"] == "ready"
    await store.scoped("bob").thread("secret").append(make_user_message("hi"))
    await store.thread("missed").append(make_user_message("hi"))
    async with open_events(client, "/changes", ready_event["id"]) as events:
        received = await read_until(events, thread="missed")
        await store.scoped("bob").thread("secret").delete()
        await store.thread("missed").delete()
        received += await read_until(events, kind="delete")
    assert "secret" not in str(received)


async def test_an_idle_stream_sends_keep_alives(client, host_app, store):
    host_app.add_api_route("/api/idle", lambda: WatchResponse(store.thread("t"), keep_alive=0.01))
    async with open_events(client, "/idle") as events:
        assert [list(await anext(events)) for _ in range(2)] == [[""], [""]]


def test_invalid_arguments_are_named():
    for create_response, name in (
        (lambda: RunEventResponse("id"), "run must"),
        (lambda: WatchResponse("id"), "source must"),
        (lambda: WatchResponse(Store(":memory:"), keep_alive=0), "keep_alive"),
    ):
        with pytest.raises(InvalidArgument, match=name):
            create_response()


async def test_sigterm_ends_open_streams_and_stores_the_partial_reply(sqlite_url):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        descriptor, base_url = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", USER_APP, sqlite_url, str(descriptor), pass_fds=[descriptor]
        )
    try:
        async with (
            asyncio.timeout(60),
            httpx.AsyncClient(base_url=base_url, timeout=60) as client,
            open_events(client, "/changes") as changes,
            open_events(client, "/chat") as events,
        ):
            await anext(events)
            process.send_signal(signal.SIGTERM)
            assert [event async for event in events] == []
            assert (await anext(changes))["event"] == "ready"
            await process.wait()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    async with Store(sqlite_url) as store:
        [run], (_, reply) = await store.thread("t").list_runs(), await store.thread("t").load()
    assert (run.status, reply.data["content"], reply.fields) == ("cancelled", "Part", {"interrupted": True})
