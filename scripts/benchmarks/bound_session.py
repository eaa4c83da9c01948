"""An append in the application's transaction, beside openai-agents' `SQLAlchemySession` on one engine."""

from agents.extensions.memory import SQLAlchemySession
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from scripts.benchmarks.harness import BACKENDS, measure_medians, print_table
from threadstore import Store

MESSAGE = {"role": "user", "content": "Where is my order? " * 10}
ROUND_COUNT = 1500


async def measure_appends(url, round_count):
    """Return the median milliseconds of each kind of append, including its commit."""
    engine_url = url.replace("sqlite:", "sqlite+aiosqlite:").replace("postgresql:", "postgresql+asyncpg:")
    engine = create_async_engine(engine_url)
    async with Store(url) as store:
        peer_session = SQLAlchemySession("peer", engine=engine, create_tables=True)

        async def append_in_session():
            async with AsyncSession(engine) as session, session.begin():
                await store.bind_session(session).thread("bound").append(MESSAGE)

        operations = {
            "bound": append_in_session,
            "peer": lambda: peer_session.add_items([MESSAGE]),
            "unbound": lambda: store.thread("unbound").append(MESSAGE),
        }
        medians = await measure_medians(operations, round_count)
        assert len(await store.thread("bound").load()) == len(await peer_session.get_items())
    await engine.dispose()
    return medians


async def run_benchmark(session):
    rows = []
    for backend in BACKENDS:
        medians = await measure_appends(session.create_database(backend), session.scale_size(ROUND_COUNT))
        rows.append([backend, medians["bound"], medians["peer"], medians["unbound"]])
        goal = "Bound append, against `SQLAlchemySession`"
        session.record_minimum_goal(goal, backend, medians["peer"] / medians["bound"], 1)
    header = ["Database", "Bound append", "`SQLAlchemySession`", "Unbound append"]
    print_table("One message and its commit, in milliseconds", header, rows)
