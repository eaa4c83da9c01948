"""`store.bind_session`: calls that commit and roll back with the application's transaction."""

import asyncio
import io
import traceback
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from itertools import product
from pathlib import Path

import pytest
from sqlalchemy import event, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session
from sqlmodel.ext.asyncio.session import AsyncSession

from tests.support.chats import load_transcript, make_assistant_message, make_user_message
from threadstore import Compactor, Conflict, InvalidArgument, Message, Store, Unavailable
from threadstore.database import postgresql_bound
from threadstore.invalidation import ContentCache, acquire_token
from threadstore.transfer import export_threads

QUESTION, ANSWER = make_user_message("Where is my walrus?"), make_assistant_message("It ships on Monday.")
postgres_only = pytest.mark.parametrize("url", ["postgres"], indirect=True)
sqlite_only = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


@asynccontextmanager
async def open_engine(url, driver="asyncpg", **options):
    engine_url = url.replace("sqlite:", "sqlite+aiosqlite:").replace("postgresql:", f"postgresql+{driver}:")
    engine = create_async_engine(engine_url, **options)
    try:
        yield engine
    finally:
        await engine.dispose()


@pytest.fixture
async def engine(request, url, store, sql):
    sql("CREATE TABLE orders (id INTEGER PRIMARY KEY)")
    async with open_engine(url, getattr(request, "param", "asyncpg")) as engine:
        yield engine


@pytest.fixture
async def session(engine):
    async with AsyncSession(engine) as session:
        yield session


async def insert_order(session):
    await (await session.connection()).execute(text("INSERT INTO orders VALUES (1)"))


@pytest.mark.parametrize("is_committed", [True, False])
async def test_a_first_write_ends_with_the_application_transaction(store, session, sql, is_committed):
    thread = store.scoped("ann").bind_session(session).thread("t")
    await thread.append(QUESTION)
    await insert_order(session)
    assert await load_transcript(thread) == [QUESTION]
    assert await store.scoped("ann").thread("t").info() is None
    await (session.commit() if is_committed else session.rollback())
    assert await load_transcript(store.scoped("ann").thread("t")) == [QUESTION] * is_committed
    assert len(sql("SELECT * FROM orders")) == is_committed


async def test_a_connection_shares_its_transaction_and_savepoints(store, thread, engine):
    async with engine.connect() as connection:
        bound_thread = store.bind_session(connection).thread(thread.id)
        await bound_thread.append(QUESTION)
        savepoint = await connection.begin_nested()
        await bound_thread.append(make_user_message("undone"))
        await savepoint.rollback()
        await connection.commit()
        await bound_thread.append(make_user_message("never committed"))
    assert await load_transcript(thread) == [QUESTION]


@pytest.mark.parametrize("is_committed", [True, False])
@pytest.mark.parametrize("depth", [1, 2])
async def test_releasing_a_first_savepoint_does_not_commit(store, thread, session, sql, depth, is_committed):
    async with AsyncExitStack() as savepoints:
        for _ in range(depth):
            await savepoints.enter_async_context(session.begin_nested())
        await insert_order(session)
        bound_thread = store.bind_session(session).thread(thread.id)
        await bound_thread.append(QUESTION)
    savepoint = await session.begin_nested()
    await bound_thread.append(make_user_message("undone"))
    await savepoint.rollback()
    async with session.begin_nested():
        await bound_thread.append(ANSWER)
    assert await thread.info() is None
    await (session.commit() if is_committed else session.rollback())
    assert await load_transcript(thread) == [QUESTION, ANSWER] * is_committed
    assert len(sql("SELECT * FROM orders")) == is_committed


async def test_a_first_savepoint_is_handled_in_each_transaction_of_a_connection(store, thread, engine):
    async with engine.connect() as connection:
        bound_thread = store.bind_session(connection).thread(thread.id)
        for end_savepoint, end_transaction in product(("commit", "rollback"), repeat=2):
            savepoint = await connection.begin_nested()
            await bound_thread.append(make_user_message(f"{end_savepoint} {end_transaction}"))
            await getattr(savepoint, end_savepoint)()
            await getattr(connection, end_transaction)()
    assert await load_transcript(thread) == [make_user_message("commit commit")]


async def test_a_failed_call_is_undone_and_concurrent_calls_survive_it(store, thread, session, sql):
    bound_thread = store.bind_session(session).thread(thread.id)
    await insert_order(session)
    results = await asyncio.gather(
        bound_thread.append(Message(QUESTION, "q")),
        store.bind_session(session).thread("other").append(QUESTION, expected_revision=7),
        bound_thread.append(ANSWER),
        return_exceptions=True,
    )
    await session.commit()
    assert isinstance(results[1], Conflict)
    assert await load_transcript(thread) == [QUESTION, ANSWER]
    assert sql("SELECT thread_id FROM threadstore_threads") == [(thread.id,)]
    assert sql("SELECT * FROM orders") == [(1,)]


async def test_a_rollback_leaves_no_trace_when_its_revision_is_reused(url, store, thread, session):
    compactor = Compactor(1000)
    await thread.save([QUESTION])
    await compactor.context(thread)
    bound_store = store.bind_session(session)
    await bound_store.thread(thread.id).save([QUESTION, make_user_message("phantom"), ANSWER])
    assert len(await bound_store.search("phantom")) == 1
    await session.rollback()
    async with Store(url) as other_store:
        await other_store.thread(thread.id).append(ANSWER)
    await thread.append(make_user_message("Thanks."))
    assert (await compactor.context(thread)).messages == [QUESTION, ANSWER, make_user_message("Thanks.")]
    assert await store.search("phantom") == await bound_store.search("phantom") == []
    await session.rollback()
    assert (await store.verify()).ok


async def test_a_watch_and_a_run_notice_only_what_is_committed(store, thread, session):
    may_finish = asyncio.Event()
    run = await thread.start_run(lambda run: may_finish.wait(), Message(QUESTION, "q"))
    cursor, bound_store = await store.get_change_cursor(), store.bind_session(session)
    await bound_store.thread("phantom").append(QUESTION)
    await bound_store.thread(thread.id).erase("q")
    await session.rollback()
    await bound_store.thread("committed").append(QUESTION)
    await session.commit()
    async with aclosing(store.watch_changes(after=cursor)) as changes, asyncio.timeout(20):
        async for change in changes:
            assert change.thread != "phantom"
            if change.thread == "committed":
                break
    may_finish.set()
    assert await run.wait() == "completed"


@postgres_only
async def test_psycopg_and_a_schema_support_branches_search_and_erasure(url):
    async with Store(url, schema="chat") as store, open_engine(url, "psycopg") as engine:
        async with engine.begin() as connection:
            bound_store = store.bind_session(connection)
            thread = bound_store.thread("t")
            await thread.append(Message(QUESTION, "q"), Message(make_assistant_message("100% secret"), "a"))
            await thread.create_branch(ANSWER, parent_id="q")
            assert [hit.message.id for hit in await bound_store.search("walrus")] == ["q"]
            assert await connection.scalar(text("SHOW enable_seqscan")) == "on"
            await thread.erase("a")
        assert await load_transcript(store.thread("t")) == [QUESTION, ANSWER]
        assert await store.search("secret", include_branches=True) == []
        assert (await store.verify()).ok


@postgres_only
async def test_a_read_is_consistent_while_another_connection_writes(store, thread, session, monkeypatch):
    await thread.append(QUESTION)
    run_statement, pending_writes = postgresql_bound._SessionTransaction.run_statement, [ANSWER]

    async def append_after_header(transaction, statement, params):
        rows = await run_statement(transaction, statement, params)
        if pending_writes and "message_count" in str(statement):
            await thread.append(pending_writes.pop())
        return rows

    monkeypatch.setattr(postgresql_bound._SessionTransaction, "run_statement", append_after_header)
    assert await load_transcript(store.bind_session(session).thread(thread.id)) == [QUESTION, ANSWER]
    assert (await thread.append(QUESTION)).revision == 3  # The read has released its lock.


@postgres_only
@pytest.mark.parametrize("engine", ["asyncpg", "psycopg"], indirect=True)
async def test_a_database_error_quotes_no_message_and_keeps_the_transaction(store, thread, session, sql):
    sql("ALTER TABLE threadstore_messages ADD CHECK (role <> 'user')")
    await insert_order(session)
    with pytest.raises(Unavailable, match="check constraint") as raised:
        await store.bind_session(session).thread(thread.id).append(QUESTION)
    assert "walrus" not in "".join(traceback.format_exception(raised.value))
    await session.commit()
    assert sql("SELECT * FROM orders") == [(1,)]


async def test_an_erase_can_be_rolled_back_and_its_commit_empties_caches(store, thread, session):
    await thread.append(Message(QUESTION, "q"), ANSWER)
    bound_thread, cache = store.bind_session(session).thread(thread.id), ContentCache(10)
    await bound_thread.erase("q")
    await session.rollback()
    assert await load_transcript(thread) == [QUESTION, ANSWER]
    await bound_thread.erase("q")
    cache.put("view", "text that was read before the commit", acquire_token(thread._address))
    await session.commit()
    assert cache.get("view") is None
    assert await load_transcript(thread) == [ANSWER]


@sqlite_only
async def test_erased_text_has_left_the_files_when_the_commit_returns(url, store, thread, engine, sql):
    event.listen(engine.sync_engine, "connect", lambda dbapi, _: dbapi.execute("PRAGMA secure_delete=OFF"))
    await thread.append(Message(make_user_message("hunter2 " * 2000), "secret"), ANSWER)
    async with AsyncSession(engine) as session:
        await store.bind_session(session).thread(thread.id).erase("secret")
        await session.commit()
        directory = Path(url.removeprefix("sqlite:///")).parent
        assert [path.name for path in directory.glob("*.db*") if b"hunter2" in path.read_bytes()] == []
    assert await store.vacuum(only_if_pending=True)


@sqlite_only
@pytest.mark.parametrize("connect_args", [{}, {"autocommit": False}])
async def test_concurrent_sessions_wait_for_the_write_lock(url, store, thread, connect_args):
    async def append_and_commit():
        async with AsyncSession(engine) as session, session.begin():
            await store.bind_session(session).thread(thread.id).append(QUESTION)

    async with open_engine(url, connect_args=connect_args) as engine:
        await asyncio.gather(*(append_and_commit() for _ in range(4)), thread.append(QUESTION))
    assert await thread.revision() == 5


@postgres_only
async def test_destruction_is_refused_on_an_older_snapshot(url, store, thread):
    await thread.append(Message(QUESTION, "q"))
    async with open_engine(url, isolation_level="REPEATABLE READ") as engine, engine.begin() as connection:
        bound_store = store.bind_session(connection)
        bound_thread = bound_store.thread(thread.id)
        await bound_thread.append(ANSWER)
        for destroy in (lambda: bound_thread.erase("q"), bound_thread.delete, bound_store.delete_all):
            with pytest.raises(InvalidArgument, match="REPEATABLE READ"):
                await destroy()
    assert await load_transcript(thread) == [QUESTION, ANSWER]


async def test_features_that_outlive_the_transaction_are_refused(store, thread, session):
    await thread.append(QUESTION)
    bound_store = store.bind_session(session)
    bound_thread = bound_store.thread(thread.id)
    for call in (
        lambda: Compactor(1000).context(bound_thread),
        lambda: Compactor(1000).context(bound_thread, leaf_id="q"),
        lambda: Compactor(1000).fit([QUESTION], metadata=bound_thread.metadata),
        lambda: export_threads(bound_store, io.StringIO()),
        bound_store.vacuum,
        lambda: bound_thread.start_run(lambda run: asyncio.sleep(0), ANSWER),
        bound_thread.list_runs,
        lambda: anext(bound_thread.watch_changes()),
        lambda: anext(bound_store.watch_changes()),
    ):
        with pytest.raises(InvalidArgument, match="bind_session"):
            await call()


async def test_closing_a_bound_store_leaves_its_parent_open(store, thread, session):
    may_finish = asyncio.Event()
    run = await thread.start_run(lambda run: may_finish.wait(), QUESTION)
    await (bound_store := store.bind_session(session)).close()
    async with bound_store:
        pass
    may_finish.set()
    assert await run.wait() == "completed"
    await store.close()
    with pytest.raises(Unavailable, match="not open"):
        await bound_store.thread(thread.id).load()


async def test_an_unsuitable_session_is_refused(url, store, thread, postgres_server, tmp_path):
    with pytest.raises(InvalidArgument, match="AsyncSession or AsyncConnection, not Session"):
        store.bind_session(Session())
    urls = [f"sqlite:///{tmp_path / 'other.db'}", postgres_server.url()]
    same_kind_url, other_kind_url = urls if url.startswith("sqlite") else reversed(urls)
    for engine_url, options, expected_error in (
        (url, {"isolation_level": "AUTOCOMMIT"}, "AUTOCOMMIT"),
        (same_kind_url, {}, "same database"),
        (other_kind_url, {}, "The session uses"),
    ):
        async with open_engine(engine_url, **options) as engine, engine.connect() as connection:
            with pytest.raises(InvalidArgument, match=expected_error):
                await store.bind_session(connection).thread(thread.id).append(QUESTION)
    with pytest.raises(InvalidArgument, match="closed"):
        await store.bind_session(connection).thread(thread.id).load()
    assert await thread.info() is None
