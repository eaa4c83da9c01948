"""The server's CPU time per streamed turn: against a bare relay, and as a thread grows.

The server, the relay and the mock model each run in their own process, on loopback. The figures include
SQLite, which runs in the server's process. They are read from /proc, so this needs Linux.
If LITELLM_EXECUTABLE names the `litellm` command, its proxy is measured too.
"""

import asyncio
import json
import multiprocessing
import os
import secrets
import socket
from contextlib import contextmanager, nullcontext
from pathlib import Path

import aiohttp
from aiohttp import web

from scripts.benchmarks.harness import print_table
from scripts.benchmarks.litellm_proxy import run_litellm_proxy
from tests.support import upstream_protocols
from tests.support.chats import make_assistant_message, make_turns, make_user_message
from tests.support.servers import run_serve_process
from tests.support.upstream import DONE, make_chunk
from threadstore import Store

CHUNK_COUNT = 200
CLIENT_COUNT = 4
TOKEN = f"sk-{secrets.token_hex(24)}"  # LiteLLM does not start with a weak key.
WORDS = [f"w{index:03}" for index in range(CHUNK_COUNT)]  # LiteLLM aborts a stream of equal chunks.
REPLY_TEXT = "".join(WORDS)
STREAMS = {
    "chat/completions": [*(make_chunk(content=word) for word in WORDS), make_chunk("stop"), DONE],
    "responses": upstream_protocols.make_response_events(
        upstream_protocols.make_response_object([upstream_protocols.make_output_message(REPLY_TEXT)], 0)
    ),
    "messages": upstream_protocols.make_anthropic_events(
        upstream_protocols.make_anthropic_message([{"type": "text", "text": REPLY_TEXT}], 0)
    ),
}
FINAL_EVENTS = {
    "chat/completions": b"[DONE]",
    "responses": b"response.completed",
    "messages": b"message_stop",
}
CHUNK_INTERVALS = {"Every 2 ms": 0.002, "All at once": 0}


def serve_model(listener):
    async def stream_reply(request):
        # A standard parameter carries the interval, because LiteLLM does not forward every other one.
        interval = (await request.json())["temperature"]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        events = STREAMS[request.match_info["path"]]
        for event in events if interval else [b"".join(events)]:
            await response.write(event)
            await asyncio.sleep(interval)
        return response

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/v1/{path:.*}", stream_reply)
    web.run_app(app, sock=listener, print=None, access_log=None)


def serve_relay(listener, model_url):
    """Forward each request and its response as bytes, and store nothing."""

    async def relay_request(request):
        async with session.post(f"{model_url}{request.path}", data=await request.read()) as upstream:
            response = web.StreamResponse(headers={"Content-Type": upstream.content_type})
            await response.prepare(request)
            async for content in upstream.content.iter_any():
                await response.write(content)
        return response

    async def create_app():
        nonlocal session
        session, app = aiohttp.ClientSession(), web.Application()
        app.router.add_post("/v1/{path:.*}", relay_request)
        app.on_cleanup.append(lambda _: session.close())
        return app

    session = None
    web.run_app(create_app(), sock=listener, print=None, access_log=None)


@contextmanager
def run_process(serve, *arguments):
    """Yield the URL and the process id of `serve(listener, *arguments)`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        process = multiprocessing.get_context("spawn").Process(target=serve, args=[listener, *arguments])
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", process.pid
        finally:
            process.terminate()
            process.join()


def read_cpu_ms(process_id):
    fields = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) * 1000 / os.sysconf("SC_CLK_TCK")


async def post_turn(http, url, path, body, headers):
    """Return the last event of a streamed turn."""
    headers = {"Authorization": f"Bearer {TOKEN}"} | headers
    body = {"model": path, "stream": True, "max_tokens": 1000, "temperature": 0} | body
    async with http.post(f"{url}/v1/{path}", json=body, headers=headers) as response:
        content = await response.read()
    if path != "chat/completions":  # LiteLLM ends every protocol's stream this way.
        content = content.removesuffix(DONE)
    last_event = content.rstrip().rpartition(b"\n\n")[2]
    assert FINAL_EVENTS[path] in last_event, last_event
    assert WORDS[-1].encode() in content, content[-1000:]
    return last_event.partition(b"data: ")[2]


async def measure_history_turns(http, target, path, interval, turn_count):
    """Return the CPU milliseconds of a turn that sends its whole history, of about 100 messages."""
    url, process_id = target
    reply = make_assistant_message(
        [{"type": "text", "text": REPLY_TEXT}] if path == "messages" else REPLY_TEXT
    )
    # Each client's history grows from 90 messages to 110.
    histories = {f"{path}-{interval}-{index}": make_turns(44) for index in range(max(turn_count // 10, 1))}
    pending_ids = []

    async def run_client(turns_per_thread, chunk_interval):
        while pending_ids:
            history = histories[thread_id := pending_ids.pop()]
            for _ in range(turns_per_thread):
                history.append(make_user_message(f"Question {len(history)}"))
                body = {"input" if path == "responses" else "messages": history}
                body["temperature"] = chunk_interval
                await post_turn(http, url, path, body, {"X-Thread-Id": thread_id})
                history.append(reply)

    for arguments in ((1, 0), (10, interval)):  # The first pass stores the histories, and is not measured.
        pending_ids += histories
        start_ms = read_cpu_ms(process_id)
        await asyncio.gather(*(run_client(*arguments) for _ in range(CLIENT_COUNT)))
    return (read_cpu_ms(process_id) - start_ms) / (10 * len(histories))


async def measure_stateful_turns(http, target, store, item_count, turn_count):
    """Return the CPU milliseconds of a turn by `conversation`, and by `previous_response_id`."""
    (url, process_id), results = target, []
    for thread_id in (f"conv_{item_count}", f"chain_{item_count}"):
        # The items that no view reaches are short, which keeps the setup quick.
        await store.thread(thread_id).append(*make_turns(item_count // 2 - 50, 50, size=3), *make_turns(50))
        await store.search("index")  # The server would otherwise index these items during the turns.
        is_conversation = thread_id.startswith("conv_")
        state = {"conversation": thread_id} if is_conversation else {}
        # Both sizes exceed this budget, so their views are equally large.
        headers = {"X-Max-Tokens": "4000", "X-Thread-Id": thread_id, "X-Thread-Mode": "append"}
        for index in range(turn_count + 1):
            if index == 1:  # The first turn compacts the whole thread.
                start_ms = read_cpu_ms(process_id)
            event = await post_turn(http, url, "responses", {"input": f"Question {index}"} | state, headers)
            if not is_conversation:
                state = {"previous_response_id": json.loads(event)["response"]["id"]}
        results.append((read_cpu_ms(process_id) - start_ms) / turn_count)
    return results


async def measure_protocols(session):
    database_url, turn_count = session.create_database("SQLite"), session.scale_size(40)
    litellm_executable = os.environ.get("LITELLM_EXECUTABLE")
    with (
        run_process(serve_model) as (model_url, _),
        run_process(serve_relay, model_url) as relay,
        run_serve_process(
            "--db", database_url, "--upstream", f"{model_url}/v1", THREADSTORE_TOKEN=TOKEN
        ) as server,
        run_litellm_proxy(litellm_executable, model_url, STREAMS, TOKEN)
        if litellm_executable
        else nullcontext() as litellm,
    ):
        target, rows = (server.url, server.process.pid), []
        async with aiohttp.ClientSession() as http, Store(database_url) as store:
            for path in STREAMS:
                for label, interval in CHUNK_INTERVALS.items():
                    relay_ms, server_ms, *litellm_ms = [
                        await measure_history_turns(
                            http, each, path, interval, turn_count * (1 if interval else 3)
                        )
                        for each in filter(None, (relay, target, litellm))
                    ]
                    rows.append([path, label, relay_ms, server_ms, server_ms / max(relay_ms, 0.01)])
                    if litellm:
                        rows[-1] += [litellm_ms[0], litellm_ms[0] / server_ms]
            header = ["Route", "Chunks arrive", "Bare relay", "threadstore", "Ratio"]
            header += ["LiteLLM", "LiteLLM's ratio to threadstore"] if litellm else []
            print_table("CPU ms per streamed turn: 100 messages of history, 200 chunks", header, rows)

            sizes = (100, session.scale_size(100_000))
            rows = [
                [size, *await measure_stateful_turns(http, target, store, size, 2 * turn_count)]
                for size in sizes
            ]
            header = ["Stored items", "By conversation", "By previous_response_id"]
            print_table("CPU ms per Responses turn, with a budget of 4,000 tokens", header, rows)
