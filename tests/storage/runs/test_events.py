"""A run's events: order, resumption, limits, slow subscribers and expiry."""

import asyncio
import math

import pytest
from pydantic import BaseModel

from tests.support.runs import PausedHandler, collect_events, create_handler
from tests.support.servers import wait_until
from threadstore import InvalidArgument, InvalidMessage, NotFound, Store
from threadstore.storage.runs import events


async def test_every_subscriber_gets_each_event_once_and_in_order(thread, remote_thread, monkeypatch):
    monkeypatch.setattr(events, "_ROW_CHARACTERS", 30)  # A replay then needs several pages.

    async def emit_numbers(run):
        for number in range(600):
            await run.emit_event({"n": number})
            if number % 200 == 199:
                await asyncio.sleep(0.12)
            if number == 300:
                await run.append_messages({"role": "assistant", "content": "so far"})

    async def read_with_reconnects(handle):
        received = []
        while len(received) < 600:
            stream = (await handle.get_run(run.id)).stream_events(len(received) - 1)
            received += [await anext(stream) for _ in range(75)]
            await stream.aclose()
        return [(event.sequence, event.data) for event in received]

    run = await thread.start_run(emit_numbers)
    remote_run = await remote_thread.get_run(run.id)
    expected = [(number, {"n": number}) for number in range(600)]
    results = await asyncio.gather(
        *map(collect_events, (run, remote_run)), *map(read_with_reconnects, (thread, remote_thread))
    )
    assert results == [expected] * 4
    assert await collect_events(run, 596) == expected[597:]
    assert await collect_events(run, 10**6) == []
    with pytest.raises(InvalidArgument, match="after"):
        await collect_events(run, "3")


async def test_local_subscriber_needs_no_commit(store, thread, monkeypatch):
    handler = PausedHandler()
    run = await handler.start(thread)
    stream = run.stream_events()
    await anext(stream)
    with monkeypatch.context() as patch:
        for name in ("write", "run_statement"):
            patch.setattr(store._database, name, None)
        await handler.run.emit_event({"a": [1]})
        event = await anext(stream)
    assert (event.sequence, event.json, event.data) == (1, '{"a":[1]}', {"a": [1]})
    await stream.aclose()


async def test_event_data_is_exact_or_refused(thread):
    class Chunk(BaseModel):
        text: str

    values = ["a\nb\u2028\0", "\ud800", None, 10**30, 0.1, {"b": b"\xff", "a": [True]}]
    handler = PausedHandler()
    run = await handler.start(thread)
    mutable = {"text": "before"}
    for value in (*values, mutable, Chunk(text="model")):
        await handler.run.emit_event(value)
    mutable["text"] = "after"
    for value, pattern in [(math.nan, "NaN"), ({1: 2}, "key 1"), ({1}, "set"), ("x" * 2**22, "4,194,304")]:
        with pytest.raises(InvalidMessage, match=pattern):
            await handler.run.emit_event(value)
    with pytest.raises(InvalidArgument, match="for the handler"):
        await (await thread.get_run(run.id)).emit_event("x")
    await handler.resume()
    received = [data for _, data in await collect_events(run)]
    assert received[1:-1] == [*values, {"text": "before"}, {"text": "model"}]


async def test_stalled_subscriber_neither_slows_the_run_nor_keeps_its_events_in_memory(thread):
    handler = PausedHandler()
    run = await handler.start(thread)
    stream = run.stream_events()
    await anext(stream)
    for _ in range(16):
        await handler.run.emit_event("x" * 2**20)
    assert run._execution.events.start >= 4
    await handler.resume()
    assert [event.sequence async for event in stream] == list(range(1, 18))


async def test_concurrent_runs_share_their_commits(store, monkeypatch, sql):
    handlers = [PausedHandler() for _ in range(20)]
    for number, handler in enumerate(handlers):
        await handler.start(store.thread(str(number)))
    for handler in handlers:
        await handler.run.emit_event("shared")
    operations, write = [], store._database.write
    monkeypatch.setattr(
        store._database,
        "write",
        lambda operation, **options: operations.append(operation) or write(operation, **options),
    )
    await wait_until(lambda: sql("SELECT 1 FROM threadstore_run_events WHERE data LIKE ?", "%shared%"))
    assert len(sql("SELECT 1 FROM threadstore_run_events WHERE data LIKE ?", "%shared%")) == 20
    assert len(operations) < 20


async def test_expired_events_are_pruned_by_later_runs_and_the_key_outlives_them(url, sql):
    async with Store(url, event_retention=0) as store:
        thread, handler = store.thread("t"), create_handler()
        run = await thread.start_run(handler, idempotency_key="k")
        await run.wait()
        with pytest.raises(NotFound, match="expired"):
            await collect_events(run)
        other_handler = PausedHandler("other")
        await other_handler.start(store.scoped("bob").thread("t"))
        await wait_until(lambda: not sql("SELECT 1 FROM threadstore_run_events WHERE owner = ''"))
        await other_handler.resume()
        retry = await thread.start_run(handler, idempotency_key="k")
        assert (retry.id, handler.call_count, await collect_events(retry, 1)) == (run.id, 1, [])
        assert (await store.verify()).problems == []
