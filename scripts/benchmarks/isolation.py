"""The latency of one owner's small requests beside another's large ones, and of Conversations by length."""

import asyncio
import json
import statistics
import time

import httpx

from scripts.benchmarks.harness import BACKENDS, measure_medians, print_table
from scripts.benchmarks.server import run_model_process
from tests.support.chats import make_turns
from tests.support.servers import run_serve_process
from threadstore import Store

LARGE_REQUEST_COUNT = 3
QUESTION = {"role": "user", "content": "Where is my parcel?"}


def encode_messages(messages):
    return json.dumps({"messages": [{"data": message} for message in messages]}).encode()


def build_large_bodies(session):
    scale = session.scale_size
    history = [*make_turns(scale(10_000), size=3), QUESTION]
    return {
        "None": None,
        "20,000 messages": encode_messages([QUESTION] * scale(20_000)),
        "One text of 10 MB": encode_messages([{"role": "user", "content": "a parcel. " * scale(10**6)}]),
        "One message of 300,000 objects": encode_messages([QUESTION | {"x": [{"a": 1}] * scale(300_000)}]),
        "10 million values (refused)": encode_messages([QUESTION | {"x": [0] * scale(10**7)}]),
        "A chat completion of 20,000 messages": json.dumps({"model": "m", "messages": history}).encode(),
    }


async def measure_interference(http, name, body):
    """Return the statuses of concurrent uploads of `body`, and the latencies of another owner meanwhile."""

    async def iterate_chunks():
        for start in range(0, len(body), 2**16):  # Small writes keep this process responsive.
            yield body[start : start + 2**16]

    async def upload_body(index):
        if body is None:
            return await asyncio.sleep(0.5, "")
        headers = {"x-api-key": "large", "Content-Type": "application/json"}
        headers["X-Thread-Id"] = f"chat-{index}"
        path = "chat/completions" if name.startswith("A chat") else f"threads/{name} {index}/messages"
        return str((await http.post(path, content=iterate_chunks(), headers=headers)).status_code)

    uploads = asyncio.gather(*map(upload_body, range(LARGE_REQUEST_COUNT)))
    durations = []
    while not uploads.done():
        start_time = time.perf_counter()
        (
            await http.post("threads/small/messages", json={"messages": [{"data": QUESTION}]})
        ).raise_for_status()
        durations.append((time.perf_counter() - start_time) * 1000)
        await asyncio.sleep(0.005)
    return [" ".join(set(await uploads)), statistics.median(durations), max(durations)]


async def measure_conversation(http, item_count):
    """Return the median milliseconds to add an item, to list a page and to delete the last item."""
    path, item_ids = f"conversations/conv_{item_count}/items", []

    async def add_item():
        item_ids.append((await http.post(path, json={"items": [QUESTION]})).json()["last_id"])

    async def list_items():
        (await http.get(path, params={"after": item_ids[-1]})).raise_for_status()

    async def delete_item():
        (await http.delete(f"{path}/{item_ids.pop()}")).raise_for_status()

    medians = await measure_medians({"add": add_item, "list": list_items}, 40)
    return [*medians.values(), *(await measure_medians({"delete": delete_item}, 20)).values()]


async def run_benchmark(session):
    interference_rows, conversation_rows = [], []
    item_counts = (100, session.scale_size(100_000))
    variables = {"THREADSTORE_TOKEN": "small", "THREADSTORE_OWNER_TOKENS": "large=large"}
    for backend in BACKENDS:
        url = session.create_database(backend)
        async with Store(url) as store:
            for item_count in item_counts:
                await store.thread(f"conv_{item_count}").append(*[QUESTION] * item_count)
        with (
            run_model_process() as model_port,
            run_serve_process(
                "--db", url, "--upstream", f"http://127.0.0.1:{model_port}/v1", **variables
            ) as server,
        ):
            headers = {"x-api-key": "small"}
            async with httpx.AsyncClient(base_url=f"{server.url}/v1", headers=headers, timeout=120) as http:
                for item_count in item_counts:
                    medians = await measure_conversation(http, item_count)
                    conversation_rows.append([backend, f"{item_count:,}", *medians])
                for name, body in build_large_bodies(session).items():
                    interference_rows.append([backend, name, *await measure_interference(http, name, body)])
    print_table(
        f"An append (ms) during {LARGE_REQUEST_COUNT} concurrent large requests of another owner",
        ["Database", "Each large request", "Its status", "Median", "Maximum"],
        interference_rows,
    )
    print_table("Conversations (ms)", ["Database", "Items", "Add", "List", "Delete last"], conversation_rows)
