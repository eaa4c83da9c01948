"""A server process of `scripts/soak_runs.py`. Every process receives every request, as if it were retried."""

import asyncio
import logging
import os
import random
import time
from contextlib import suppress

from threadstore import Compactor, Conflict, Message, NotFound, Store, Unavailable

CHUNK_COUNT = 8
CHUNK_INTERVAL_SECONDS = 0.04
REQUESTS_PER_EPOCH = 120
"""The requests move to new threads this often, so that the audit can load every branch."""
THREADS_PER_EPOCH = 12
RETRY_DELAY_SECONDS = 0.2
MAX_ATTEMPTS = 20
MAX_BACKLOG = 20
"""A process that was stopped or has just started receives this many of the requests that it missed."""


def get_thread_id(number):
    return f"{number // REQUESTS_PER_EPOCH}-{random.Random(number).randrange(THREADS_PER_EPOCH)}"


def build_fragments(number):
    """Return the text fragments of the reply to request `number`. Even the first one identifies it."""
    return [f"{number}:{index} " for index in range(CHUNK_COUNT)]


class Worker:
    def __init__(self, url, log_path, start_time, options):
        self.url, self.log_path, self.start_time, self.options = url, log_path, start_time, options
        self.compactor = Compactor(100_000)

    def run(self):
        logging.basicConfig(filename=self.log_path.with_suffix(".errors"), level=logging.WARNING)
        self.log_descriptor = os.open(self.log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        asyncio.run(self.serve_requests())

    def write_log(self, kind, number, detail="-"):
        """Write one line, unbuffered, so that it outlives a SIGKILL."""
        os.write(self.log_descriptor, f"{kind} {number} {detail}\n".encode())

    async def serve_requests(self):
        store = Store(self.url, timeout=10, lease_timeout=self.options.lease)
        while True:
            with suppress(Unavailable):
                await store.open()
                break
            await asyncio.sleep(RETRY_DELAY_SECONDS)
        number = 0
        async with asyncio.TaskGroup() as tasks:
            while True:
                due_count = int((time.monotonic() - self.start_time) * self.options.rate)
                for number in range(max(number, due_count - MAX_BACKLOG), due_count):  # noqa: B020
                    tasks.create_task(self.handle_request(store.thread(get_thread_id(number)), number))
                number = due_count
                await asyncio.sleep(random.uniform(0, 2 / self.options.rate))

    async def handle_request(self, thread, number):
        for _ in range(MAX_ATTEMPTS):
            try:
                await self.follow_run(await self.start_run(thread, number), number)
                return
            except Conflict:
                self.write_log("rejected", number)
                return
            except Unavailable:
                await asyncio.sleep(RETRY_DELAY_SECONDS)

    async def start_run(self, thread, number):
        async def stream_chunks(messages):
            if messages[-1]["content"] != str(number):
                self.write_log("wrong-view", number)
            for fragment in build_fragments(number):
                await asyncio.sleep(CHUNK_INTERVAL_SECONDS)
                yield {"model": str(number), "choices": [{"index": 0, "delta": {"content": fragment}}]}
            yield {
                "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}],
                "usage": {"prompt_tokens": 1, "completion_tokens": CHUNK_COUNT},
            }

        async def generate_reply(run):
            self.write_log("call", number)
            await self.compactor.stream_reply(run, stream_chunks)
            self.write_log("stored", number)

        policy = random.Random(-number).choice(["reject", "enqueue", "enqueue", "interrupt", "branch"])
        options = {"idempotency_key": str(number), "on_conflict": policy}
        if policy == "branch":
            reply_ids = [message.id for message in await thread.load() if message.data["role"] != "user"]
            options["parent_id"] = random.choice([None, *reply_ids[-2:]])
        question = Message({"role": "user", "content": str(number)})
        run = await thread.start_run(generate_reply, question, **options)
        self.write_log("accepted", number, run.id)
        return run

    async def follow_run(self, run, number):
        if random.random() < 0.03:
            await asyncio.sleep(random.uniform(0, CHUNK_COUNT * CHUNK_INTERVAL_SECONDS))
            await run.cancel()
        events = []
        with suppress(NotFound):
            events = [event async for event in run.stream_events()]
        status = await run.wait()
        fragments = [event.data["choices"][0]["delta"].get("content") for event in events]
        expected_fragments = [*build_fragments(number), None]
        if (
            [event.sequence for event in events] != list(range(len(events)))
            or fragments != expected_fragments[: len(fragments)]
            or (status == "completed" and fragments != expected_fragments)
        ):
            self.write_log("wrong-events", number)
        self.write_log("status", number, status)
