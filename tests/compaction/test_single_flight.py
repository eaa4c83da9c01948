"""The lease that lets one process at a time summarize a thread."""

import asyncio
import time
from types import SimpleNamespace

from tests.support.chats import make_turns
from threadstore import Compactor, summarize_oldest
from threadstore.compaction import single_flight
from threadstore.concurrency import KeyedLock


async def test_a_server_whose_clock_is_ahead_waits_for_the_lease(thread, monkeypatch):
    requests, started, resumed = [], asyncio.Event(), asyncio.Event()

    async def summarize(request):
        requests.append(request)
        started.set()
        await resumed.wait()
        return "Summary."

    async def resume_holder(seconds):
        resumed.set()
        await asyncio.sleep(seconds)

    def build_view(source):
        return Compactor(1000, summarize_oldest(summarize, max_input_tokens=100_000)).context(source)

    await thread.append(*make_turns(60))
    holder = asyncio.create_task(build_view(thread))
    await started.wait()
    # The second server has its own locks and clock. Its first sleep resumes the holder.
    clock = SimpleNamespace(time=lambda: time.time() + 60, monotonic=time.monotonic)
    monkeypatch.setattr(single_flight, "time", clock)
    monkeypatch.setattr(single_flight, "_compaction_locks", KeyedLock())
    monkeypatch.setattr(single_flight, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": resume_holder}))
    views = await asyncio.gather(holder, build_view(thread))
    assert ([view.summary for view in views], len(requests)) == (["Summary."] * 2, 1)
