"""The latency that the chat endpoint adds to a turn, its CPU time, and its memory as threads accumulate.

The chat server and the mock model each run in their own process, on loopback.
"""

import asyncio
import http.client
import json
import multiprocessing
import socket
import subprocess
from contextlib import closing, contextmanager

import uvicorn

from scripts.benchmarks.call_fixture import MAX_TOKENS
from scripts.benchmarks.harness import BACKENDS, measure_medians, print_table
from scripts.benchmarks.protocols import measure_protocols
from scripts.benchmarks.workloads import MESSAGE_POOL, append_from_pool, generate_message
from tests.support.servers import run_serve_process
from tests.support.upstream import DONE, make_chunk
from threadstore import Compactor, Store

QUESTION, REPLY = MESSAGE_POOL[:2]
JSON_RESPONSE = json.dumps({"choices": [{"index": 0, "finish_reason": "stop", "message": REPLY}]}).encode()
STREAMED_RESPONSE = make_chunk(**REPLY) + make_chunk("stop") + DONE
MEMORY_SAMPLE_COUNT = 4
THREADS_PER_MEMORY_SAMPLE = 2500


async def handle_model_request(scope, receive, send):
    """An ASGI application that sends a constant reply as soon as it has read the request."""
    events = [await receive()]
    while events[-1].get("more_body"):
        events.append(await receive())
    if events[0]["body"].startswith(b'{"stream":true'):
        content_type, body = b"text/event-stream", STREAMED_RESPONSE
    else:
        content_type, body = b"application/json", JSON_RESPONSE
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", content_type)]})
    await send({"type": "http.response.body", "body": body})


def serve_model(listener):
    config = uvicorn.Config(handle_model_request, lifespan="off", log_level="warning", timeout_keep_alive=600)
    uvicorn.Server(config).run([listener])


@contextmanager
def run_model_process():
    """Yield the port of the mock model."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("spawn").Process(target=serve_model, args=[listener])
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.terminate()
            process.join()


def run_chat_server(url, model_port):
    """Return a context manager that runs `threadstore serve` in front of the mock model."""
    arguments = ("--db", url, "--upstream", f"http://127.0.0.1:{model_port}/v1", "--max-tokens", MAX_TOKENS)
    return run_serve_process(*arguments, THREADSTORE_TOKEN="t")


def open_connection(port):
    return closing(http.client.HTTPConnection("127.0.0.1", int(port)))


def encode_request(messages, stream=False):
    return json.dumps({"stream": stream, "model": "m", "messages": messages}, separators=",:").encode()


def post_completion(connection, body, thread_id="long"):
    headers = {"Authorization": "Bearer t", "X-Thread-Id": thread_id, "X-Thread-Mode": "append"}
    connection.request("POST", "/v1/chat/completions", body, headers)
    response_body = connection.getresponse().read()
    assert response_body in (JSON_RESPONSE, STREAMED_RESPONSE), response_body


async def measure_latency(session, backend, model_port, stream):
    url = session.create_database(backend)
    async with Store(url) as store:
        thread = store.thread("long")
        await append_from_pool(lambda batch: thread.append(*batch), 10_000)
        view = await Compactor(MAX_TOKENS).context(thread)
    # The comparison favors the direct call: its body is already encoded, and is the view at its smallest.
    direct_body, append_body = encode_request(view.messages, stream), encode_request([QUESTION], stream)
    with (
        run_chat_server(url, model_port) as server,
        open_connection(server.port) as server_connection,
        open_connection(model_port) as model_connection,
    ):

        async def post_to_server():
            post_completion(server_connection, append_body)

        async def post_to_model():
            post_completion(model_connection, direct_body)

        await post_to_model()
        await post_to_server()
        medians = await measure_medians(
            {"proxied": post_to_server, "direct": post_to_model}, session.scale_size(400)
        )
    added_ms = medians["proxied"] - medians["direct"]
    return [backend, "Streamed" if stream else "Whole", medians["direct"], medians["proxied"], added_ms]


def measure_memory(session, backend, model_port):
    """Return a row with the server's resident MiB after each batch of new threads."""
    batch_size, resident_mib = session.scale_size(THREADS_PER_MEMORY_SAMPLE), []
    with (
        run_chat_server(session.create_database(backend), model_port) as server,
        open_connection(server.port) as connection,
    ):
        for sample in range(MEMORY_SAMPLE_COUNT):
            for number in range(sample * batch_size, (sample + 1) * batch_size):
                post_completion(
                    connection, encode_request([generate_message(2 * number)]), f"thread-{number}"
                )
            resident_kib = subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.process.pid)])
            resident_mib.append(int(resident_kib) / 1024)
    return [backend, *resident_mib]


async def run_benchmark(session):
    await measure_protocols(session)
    with run_model_process() as model_port:
        rows = [
            await measure_latency(session, backend, model_port, stream)
            for backend in BACKENDS
            for stream in (False, True)
        ]
        header = ["Database", "Reply", "Direct to the model", "Through the endpoint", "Added"]
        print_table("An append-mode turn on 10,000 messages, median ms", header, rows)

        rows = [await asyncio.to_thread(measure_memory, session, backend, model_port) for backend in BACKENDS]
        batch_size = session.scale_size(THREADS_PER_MEMORY_SAMPLE)
        headings = [f"{batch_size * (sample + 1):,} threads" for sample in range(MEMORY_SAMPLE_COUNT)]
        print_table("The server's resident memory, MiB", ["Database", *headings], rows)
