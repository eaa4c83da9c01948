"""PostgreSQL connection failures at each stage of a call."""

import asyncio
import io
import itertools
import traceback
from datetime import timedelta

import psycopg
import pytest

from tests.faults.proxy import PASSWORD, FaultProxy
from tests.support.chats import load_transcript, make_assistant_message, make_user_message
from tests.support.postgres_server import PostgresServer, find_free_port
from threadstore import Message, Store, ThreadstoreError, Unavailable, schema
from threadstore.transfer import export_threads

FROM_OTHER_SESSIONS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


@pytest.fixture
def url(postgres_url):
    return postgres_url


@pytest.fixture
async def proxy(url):
    async with FaultProxy(url) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def dedicated_server(postgres_binaries):
    with PostgresServer() as server:
        yield server


def assert_no_password(error):
    if error is not None:
        assert PASSWORD not in f"{error} {error!r} {vars(error)}"
        assert_no_password(error.__cause__)
        assert_no_password(error.__context__)


async def seed_owner(store, owner):
    scoped = store.scoped(owner)
    thread = scoped.thread("t")
    await thread.append(Message(make_user_message("one"), "a"), Message(make_assistant_message("two"), "b"))
    await thread.edit("b", make_assistant_message("two again"))
    await thread.metadata.set("n", "k", 1)
    return scoped, thread


async def read_store_state(store):
    threads = [store.thread(info.id) for info in await store.threads()]
    return {
        thread.id: (
            await thread.revision(),
            await load_transcript(thread),
            await thread.metadata.items("n"),
            len(await thread.drafts()),
        )
        for thread in threads
    }


WRITES = {
    "first append": lambda store, _: store.thread("new").append(make_user_message("hi"), expected_revision=0),
    "save": lambda _, thread: thread.save(
        [make_user_message("one"), make_user_message("other")], expected_revision=2
    ),
    "edit": lambda _, thread: thread.edit("a", make_user_message("edited"), expected_revision=2),
    "pin": lambda _, thread: thread.pin("a"),
    "remove": lambda _, thread: thread.remove("a"),
    "rewind": lambda _, thread: thread.rewind("a"),
    "restore": lambda _, thread: thread.restore(1),
    "fork": lambda _, thread: thread.fork("branch"),
    "erase": lambda _, thread: thread.erase("a"),
    "delete": lambda _, thread: thread.delete(),
    "draft": lambda _, thread: thread.draft("d", make_assistant_message("par")),
    "compare and set": lambda _, thread: thread.metadata.compare_and_set("n", "k", 1, 2),
    "delete a value": lambda _, thread: thread.metadata.delete("n", "k"),
    "prune": lambda store, _: store.prune(versions_older_than=timedelta(microseconds=1)),
    "delete all": lambda store, _: store.delete_all(),
}


def summarize_result(result):
    if hasattr(result, "ids"):
        return result.revision, len(result.ids), result.inserted, result.updated, result.deleted
    return getattr(result, "id", result)


@pytest.mark.parametrize("fault", ["drop_request", "drop_response", "delay_request"])
async def test_every_write_commits_once_when_the_connection_drops_at_commit(proxy, fault):
    async with Store(proxy.url) as store:
        for name, write in WRITES.items():
            control, faulted = (
                await seed_owner(store, f"control {name}"),
                await seed_owner(store, f"faulted {name}"),
            )
            expected, fault_count = await write(*control), proxy.fault_count
            proxy.schedule_fault(fault, trigger=b"COMMIT\0")
            assert summarize_result(await write(*faulted)) == summarize_result(expected), name
            assert proxy.fault_count == fault_count + 1, name
            assert await read_store_state(faulted[0]) == await read_store_state(control[0]), name


@pytest.mark.parametrize("fault", ["drop_request", "drop_response"])
@pytest.mark.parametrize("is_header_cached", [True, False])
async def test_an_append_commits_once_when_the_connection_drops_at_any_request(
    proxy, store, fault, is_header_cached
):
    for skip_count in itertools.count():
        async with Store(proxy.url) as proxied_store:
            thread = proxied_store.thread(f"t{skip_count}")
            await (
                (proxied_store if is_header_cached else store)
                .thread(thread.id)
                .append(make_user_message("first"))
            )
            await thread.revision()
            proxy.schedule_fault(fault, skip_count=skip_count)
            result = await thread.append(
                make_user_message("same"), make_user_message("same"), expected_revision=1
            )
            proxy.cancel_fault()
            assert (result.revision, result.inserted) == (2, 2)
            assert [message.id for message in await thread.load()][1:] == result.ids
        if proxy.fault_count == skip_count:
            break
    assert skip_count >= 1


async def test_a_retry_does_not_restore_a_concurrently_removed_message(proxy, thread):
    async with Store(proxy.url) as proxied_store:
        for text in ("one", "two"):
            await proxied_store.thread(thread.id).append(make_user_message(text))
        proxy.on_response_dropped = lambda: thread.remove("m")
        proxy.schedule_fault("drop_response")
        result = await proxied_store.thread(thread.id).append(Message(make_user_message("three"), "m"))
    assert (result.revision, result.inserted, proxy.fault_count) == (3, 1, 1)
    assert await load_transcript(thread) == [make_user_message("one"), make_user_message("two")]


async def test_an_interrupted_export_fails_instead_of_repeating_rows(proxy, thread):
    await thread.append(make_user_message("hi"))
    async with Store(proxy.url) as proxied_store:
        proxy.schedule_fault("drop_response", trigger=b"threadstore_messages.body")
        with pytest.raises(Unavailable, match="lost during a read"):
            await export_threads(proxied_store, file := io.StringIO(), threads=[thread.id])
    assert file.getvalue().count(thread.id) == 1


async def test_terminated_idle_connections_are_replaced(store, thread, sql):
    calls = [
        thread.load,
        lambda: thread.append(make_user_message("hi")),
        lambda: thread.metadata.set("n", "k", 1),
    ]
    for wait_for_disconnect, call in itertools.product((False, True), calls):
        await asyncio.gather(*(thread.revision() for _ in range(3)))
        assert len(sql(f"SELECT pg_terminate_backend(pid) {FROM_OTHER_SESSIONS}")) >= 3
        if wait_for_disconnect:
            await asyncio.sleep(0.05)
        await call()
    assert await load_transcript(thread) == [make_user_message("hi")] * 2


@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_appends_succeed_across_a_server_restart(dedicated_server, mode, monkeypatch):
    monkeypatch.setattr("threadstore.database.postgresql._RETRY_SECONDS", 30)
    async with Store(dedicated_server.url(), schema=mode) as store:
        await store.thread("warm").append(make_user_message("hi"))
        restart_task = asyncio.create_task(
            asyncio.to_thread(lambda: (dedicated_server.stop(mode), dedicated_server.start()))
        )

        async def append_until_restarted(thread):
            sent = []
            while not restart_task.done():
                sent.append(make_user_message(str(len(sent))))
                await thread.append(sent[-1])
            assert await load_transcript(thread) == sent

        await asyncio.gather(
            *(append_until_restarted(store.thread(str(number))) for number in range(4)), restart_task
        )


async def test_a_commit_interrupted_by_a_crash_is_reported_as_in_doubt(dedicated_server):
    async with FaultProxy(dedicated_server.url()) as proxy, Store(proxy.url, schema="crash") as store:
        proxy.on_response_dropped = lambda: asyncio.to_thread(
            lambda: (dedicated_server.stop("immediate"), dedicated_server.start())
        )
        proxy.schedule_fault("drop_response", trigger=b"COMMIT\0")
        with pytest.raises(Unavailable, match="may have been stored"):
            await store.metadata.compare_and_set("n", "k", None, 1)
        assert await store.metadata.get("n", "k") == 1


async def test_a_stopped_server_is_unavailable_until_it_restarts(dedicated_server):
    async with Store(dedicated_server.url().replace("@", f":{PASSWORD}@"), schema="down", timeout=1) as store:
        await store.thread("t").append(make_user_message("before"))
        dedicated_server.stop()
        try:
            with pytest.raises(Unavailable) as raised:
                await asyncio.wait_for(store.thread("t").load(), 20)
        finally:
            dedicated_server.start()
        assert_no_password(raised.value)
        assert await load_transcript(store.thread("t")) == [make_user_message("before")]


async def test_a_network_partition_raises_unavailable_and_does_not_block_close(proxy, store):
    async with asyncio.timeout(20), Store(proxy.url, timeout=0.5, pool_size=2) as proxied_store:
        thread = proxied_store.thread("t")
        await thread.append(make_user_message("before"))
        proxy.is_blackholed = True
        calls = [
            thread.append(make_user_message("hi")),
            thread.load(),
            thread.remove("x"),
            Store(proxy.url, timeout=0.5).open(),
        ]
        errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(error) for error in errors] == [Unavailable] * 4
    assert [error.in_doubt for error in errors] == [True, False, False, False]
    assert "may have been stored" in str(errors[0])
    for error in errors:
        assert_no_password(error)


async def test_the_connection_count_never_exceeds_pool_size(url, sql):
    async with Store(url, pool_size=2) as store:
        await asyncio.gather(
            *(store.thread(str(number)).append(make_user_message("hi")) for number in range(20))
        )
        assert sql(f"SELECT count(*) {FROM_OTHER_SESSIONS} AND backend_type = 'client backend'") == [(2,)]


async def test_a_read_only_server_rejects_writes_and_serves_reads(url, thread):
    await thread.append(make_user_message("hi"))
    async with Store(f"{url}?default_transaction_read_only=on") as replica:
        with pytest.raises(Unavailable, match="read-only") as raised:
            await replica.thread(thread.id).append(make_user_message("more"))
        assert "may have been stored" not in str(raised.value)
        assert await load_transcript(replica.thread(thread.id)) == [make_user_message("hi")]


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://u:{password}@127.0.0.1:{closed}/d",
        "postgresql://u@127.0.0.1:{closed}/d?password={password}",
        "postgresql://stranger:{password}@127.0.0.1:{port}/postgres",
        "postgresql://postgres:{password}@127.0.0.1:{port}/missing",
        "postgresql://postgres:{password}@127.0.0.1:{port}/postgres?sslmode=sideways",
        "postgresql://postgres:{password}@127.0.0.1:{port}/postgres?sslmode=require",
        "postgresql://postgres:{password}@/postgres?host=127.0.0.1&port=x",
    ],
)
async def test_a_failed_open_does_not_reveal_the_password(postgres_server, template):
    url = template.format(password=PASSWORD, port=postgres_server.port, closed=find_free_port())
    with pytest.raises(ThreadstoreError) as raised:
        await Store(url).open()
    assert_no_password(raised.value)


async def test_the_row_lock_of_an_unreachable_writer_is_released(proxy, url, thread):
    await thread.append(Message(make_user_message("hi"), "a"))

    async def lock_and_partition(transaction):
        await transaction.execute("SELECT 1 FROM threadstore_threads FOR UPDATE")
        proxy.is_blackholed = True
        with other_connection:
            await asyncio.to_thread(other_connection.execute, "SELECT 1 FROM threadstore_threads FOR UPDATE")
        raise LookupError

    other_connection = psycopg.connect(url, autocommit=True, options="-c lock_timeout=20000")
    async with Store(proxy.url, timeout=1) as proxied_store:
        with pytest.raises(LookupError):
            await proxied_store._database.write(lock_and_partition)
        proxy.is_blackholed = False
    assert (await thread.remove("a")).deleted == 1


async def test_an_append_with_an_unknown_outcome_is_reported_as_in_doubt(proxy, url, thread):
    async with Store(proxy.url, timeout=1) as proxied_store:
        for text in ("one", "two"):
            await proxied_store.thread(thread.id).append(make_user_message(text))
        with psycopg.connect(url) as other_connection:
            proxy.on_response_dropped = lambda: asyncio.to_thread(
                other_connection.execute, "SELECT 1 FROM threadstore_threads FOR UPDATE"
            )
            proxy.schedule_fault("drop_response")
            with pytest.raises(Unavailable, match="may have been stored"):
                await proxied_store.thread(thread.id).append(make_user_message("three"))
    assert await load_transcript(thread) == [
        make_user_message("one"),
        make_user_message("two"),
        make_user_message("three"),
    ]


@pytest.mark.parametrize("count", [1, 60])
async def test_a_rejected_row_is_not_quoted_in_the_traceback(thread, sql, count):
    sql("ALTER TABLE threadstore_messages ADD CHECK (role <> 'user')")
    messages = [make_user_message("walrus")] * count
    with pytest.raises(Unavailable, match="check constraint") as raised:
        await thread.append(*messages)
    assert "walrus" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("inspect_schema", [schema.current, schema.check])
async def test_schema_inspection_times_out_in_a_network_partition(proxy, store, inspect_schema):
    proxy.schedule_fault("blackhole", trigger=b"lock_timeout")
    with pytest.raises(Unavailable, match="in time"):
        await asyncio.wait_for(inspect_schema(proxy.url, timeout=0.5), 20)


async def test_the_table_locks_of_a_stalled_migration_are_released(url, thread, monkeypatch):
    monkeypatch.setattr("threadstore.database.postgresql._MIGRATION_IDLE_MILLISECONDS", 0)
    rows = []

    def lock_and_stall(connection):
        connection.exec_driver_sql("LOCK TABLE threadstore_threads")
        with psycopg.connect(url, options="-c lock_timeout=20000") as other_connection:
            rows.extend(other_connection.execute("SELECT count(*) FROM threadstore_threads"))

    with pytest.raises(Unavailable):
        await Store(url, timeout=0.5)._database.migrate(lock_and_stall)
    assert rows == [(0,)]
