"""What a failover does to a store, on one server. `scripts/check-failover` promotes a real standby."""

import asyncio
import socket
from urllib.parse import urlsplit

import psycopg
import pytest

from tests.support.chats import load_transcript, make_user_message
from threadstore import Store, Unavailable
from threadstore.storage.changes.log import read_changes

pytestmark = pytest.mark.usefixtures("migrated_database")


async def test_an_append_ignores_a_cached_header_whose_revision_was_lost(postgres_url):
    """A failover to an asynchronous standby loses revision 2, and another process writes its own."""
    tables = ("threadstore_threads", "threadstore_messages")
    async with Store(postgres_url) as store, Store(postgres_url) as other_store:
        await store.thread("t").append(make_user_message("first"))
        with psycopg.connect(postgres_url, autocommit=True) as connection:
            for table in tables:
                connection.execute(f"CREATE TEMPORARY TABLE old_{table} AS TABLE {table}")
            await store.thread("t").append(make_user_message("lost"))
            for table in tables:
                connection.execute(f"DELETE FROM {table}; INSERT INTO {table} TABLE old_{table}")
        await other_store.thread("t").append(make_user_message("second"))
        await store.thread("t").append(make_user_message("third"))
        assert (await store.verify()).ok


async def test_a_host_that_never_responds_is_skipped(postgres_url):
    with socket.create_server(("127.0.0.1", 0)) as silent_listener:
        url = postgres_url.replace("@", f"@127.0.0.1:{silent_listener.getsockname()[1]},")
        async with Store(f"{url}?connect_timeout=1") as store:
            await asyncio.gather(*(store.thread(id).append(make_user_message("hi")) for id in "abc"))
            assert len(await store.threads()) == 3


async def test_writes_leave_a_server_that_became_read_only(postgres_url, postgres_admin_connection):
    alter_database = f"ALTER DATABASE {urlsplit(postgres_url).path[1:]} SET default_transaction_read_only"
    async with Store(postgres_url) as store:
        postgres_admin_connection.execute(f"{alter_database} = on")
        with pytest.raises(Unavailable, match="read-only, as a standby is") as raised:
            await store.thread("t").append(make_user_message("refused"))
        assert not raised.value.in_doubt
        with pytest.raises(Unavailable, match="read-only standby"):
            await Store(f"{postgres_url}?target_session_attrs=read-write").open()
        assert await store.thread("t").load() == []  # This leaves a read-only connection in the pool.
        postgres_admin_connection.execute(f"{alter_database} = off")
        await store.thread("t").append(make_user_message("stored"))
        assert await load_transcript(store.thread("t")) == [make_user_message("stored")]


async def test_a_watch_does_not_skip_transaction_ids_that_a_standby_may_reuse(
    postgres_url, postgres_admin_connection
):
    async with Store(postgres_url) as store:
        first_batch = await read_changes(store._database, None)
        await store.thread("t").append(make_user_message("hi"))
        # Its commit writes no data, so it does not wait for a synchronous standby.
        [(unreplicated_id,)] = postgres_admin_connection.execute("SELECT txid_current()")
        second_batch = await read_changes(store._database, first_batch.snapshot)
        assert [change.thread for change in second_batch.changes] == ["t"]
        assert second_batch.snapshot.next_stamp <= unreplicated_id
        assert (await read_changes(store._database, second_batch.snapshot)).changes == []
