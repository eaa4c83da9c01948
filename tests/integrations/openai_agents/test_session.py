"""`ThreadSession`."""

import asyncio
import random
from contextlib import closing

import pytest
from agents import (
    Agent,
    SQLiteSession,
)

from tests.integrations.openai_agents.builders import (
    fill_thread,
    make_scripted_model,
    run_agent,
)
from tests.support.chats import make_user_message
from threadstore import Compactor, InvalidArgument, Store
from threadstore.integrations.openai_agents import CompactingModel, ThreadSession


@pytest.mark.parametrize(
    ("seed", "settings"), list(enumerate([None, {"limit": 3}, {"limit": 0}, {"limit": -1}]))
)
async def test_session_matches_sqlite_session(thread, seed, settings):
    rng = random.Random(seed)
    ids = [{}, *({"id": id} for id in ("a", "b", "__fake_id__", "", None, 7, "x" * 600, "\0"))]
    session = ThreadSession(thread, session_settings=settings)
    with closing(SQLiteSession(thread.id, session_settings=settings)) as reference:
        assert (session.session_id, session.session_settings) == (
            reference.session_id,
            reference.session_settings,
        )
        for _ in range(120):
            items = [
                {**make_user_message(rng.choice(["yes", "\ud800"])), **rng.choice(ids)}
                for _ in range(rng.randrange(4))
            ]
            limit = rng.choice([None, 0, -1, -3, 1, 2, 5, 10**9])
            calls = [("add_items", items), ("get_items", limit), ("pop_item",), ("clear_session",)]
            [(name, *args)] = rng.choices(calls, [8, 8, 6, 1])
            assert repr(await getattr(session, name)(*args)) == repr(await getattr(reference, name)(*args))
        assert await session.get_items(-1) == await reference.get_items(-1)


async def test_popped_and_cleared_items_remain_in_the_history(thread):
    session, items = ThreadSession(thread), [make_user_message("one"), make_user_message("two")]
    await session.add_items(items)
    await session.pop_item()
    await session.clear_session()
    assert await session.get_items() == []
    await thread.restore(1)
    assert await session.get_items() == items


async def test_concurrent_pops_never_return_an_item_twice(url, thread):
    await ThreadSession(thread).add_items([make_user_message(str(number)) for number in range(12)])
    async with Store(url) as other_store:
        sessions = [ThreadSession(handle) for handle in (thread, other_store.thread(thread.id))] * 7
        popped = await asyncio.gather(*(session.pop_item() for session in sessions))
    assert sorted(int(item["content"]) for item in popped if item) == list(range(12))
    assert popped.count(None) == 2


async def test_session_compacts_when_there_is_no_compacting_model(thread):
    await fill_thread(thread)
    model = make_scripted_model("Fine.")
    await run_agent(Agent("shop", model=model), "Well?", ThreadSession(thread, Compactor(500)))
    assert len(model.last_call.input) < 12
    assert len(await thread.load()) == 42


async def test_invalid_argument_errors_name_the_expected_value(thread):
    with pytest.raises(InvalidArgument, match=r"store\.thread"):
        ThreadSession("support-42")
    with pytest.raises(InvalidArgument, match="Compactor"):
        CompactingModel(make_scripted_model(), ThreadSession(thread))
