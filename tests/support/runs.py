"""Handlers and helpers for tests of runs."""

import asyncio

from tests.support.chats import make_assistant_message

TIMEOUT_SECONDS = 20


class PausedHandler:
    """A handler that emits and registers the start of a reply, and finishes it after `resume`."""

    def __init__(self, text="answer"):
        self.text = text
        self.call_count = 0
        self.started = asyncio.Event()
        self.resumed = asyncio.Event()

    async def __call__(self, run):
        self.call_count += 1
        self.run = run
        run.set_partial_reply(lambda: make_assistant_message(f"partial {self.text}"))
        await run.emit_event(f"partial {self.text}")
        self.started.set()
        await self.resumed.wait()
        await run.emit_event(self.text)
        await run.append_messages(make_assistant_message(self.text))

    async def start(self, thread, *messages, **options):
        run = await thread.start_run(self, *messages, **options)
        await asyncio.wait_for(self.started.wait(), TIMEOUT_SECONDS)
        return run

    async def resume(self):
        self.resumed.set()
        return await self.run.wait()


def create_handler(text="answer"):
    handler = PausedHandler(text)
    handler.resumed.set()
    return handler


async def load_texts(thread, **options):
    return [message.data["content"] for message in await thread.load(**options)]


async def list_leaf_texts(thread):
    return [message.data["content"] for message in await thread.list_leaves()]


async def collect_events(run, after=None):
    async with asyncio.timeout(TIMEOUT_SECONDS):
        return [(event.sequence, event.data) async for event in run.stream_events(after)]
