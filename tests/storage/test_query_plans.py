"""Query cost is counted, not timed: rows read on PostgreSQL, and virtual machine steps on SQLite."""

import psycopg
import pytest

from tests.support.chats import make_user_message
from threadstore import Compactor, Message, Store

COUNT_ROWS_READ = """
    SELECT coalesce(sum(pg_stat_get_xact_tuples_returned(oid)), 0) FROM pg_class
    WHERE relname LIKE 'threadstore%'
"""


class QueryMeter:
    def __init__(self, database):
        self.cost = 0
        for name in ("read", "write"):
            setattr(
                database,
                name,
                self._wrap_with_meter(getattr(database, name), getattr(self, f"measure_{database.kind}")),
            )
        database.fetch_rows = database.run_statement = lambda statement, params: database.read(
            lambda transaction: transaction.run_statement(statement, params)
        )

    @staticmethod
    def _wrap_with_meter(run, measure):
        return lambda operation, **options: run(
            lambda transaction: measure(transaction, operation), **options
        )

    async def measure_sqlite(self, transaction, operation):
        def count_step():
            self.cost += 1

        transaction.connection.set_progress_handler(count_step, 50)
        try:
            return await operation(transaction)
        finally:
            transaction.connection.set_progress_handler(None, 0)

    async def measure_postgresql(self, transaction, operation):
        self.cost -= await transaction.connection.fetchval(COUNT_ROWS_READ)
        result = await operation(transaction)
        self.cost += await transaction.connection.fetchval(COUNT_ROWS_READ)
        return result


@pytest.mark.parametrize("state", ["used while empty", "never analyzed", "analyzed", "analyzed while short"])
async def test_query_cost_near_the_end_is_independent_of_store_size(store, thread, sql, state):
    async def read_second_thread_page():
        return await store.threads(limit=5, cursor=(await store.threads(limit=5)).next)

    async def read_second_message_page():
        return await thread.page(limit=5, after=(await thread.page(limit=5, newest_first=True)).next)

    async def append_messages(count):
        await thread.append(*(Message(make_user_message("hi"), f"m{next(numbers)}") for _ in range(count)))
        return [message.id for message in await thread.slice(-4)]

    async def read_view_at_last_message():
        await warm_compactor.context(thread, leaf_id=(await thread.slice(-1))[0].id)

    operations = {
        "threads": read_second_thread_page,
        "oldest threads": lambda: store.threads(limit=5, oldest_first=True),
        "previews": lambda: store.threads(limit=5, include_preview=True),
        "newest created": lambda: store.threads(limit=5, order_by="created_at", include_preview=True),
        "oldest created": lambda: store.threads(limit=5, order_by="created_at", oldest_first=True),
        "info": thread.info,
        "first page": lambda: thread.page(limit=5),
        "pages": read_second_message_page,
        "get": lambda: thread.get(ids[0]),
        "around": lambda: thread.around(ids[0]),
        "index": lambda: thread.index(ids[0]),
        "slice": lambda: thread.slice(-5),
        "log": lambda: thread.log(limit=1),
        "edit": lambda: thread.edit(ids[0], make_user_message("edited")),
        "pin": lambda: thread.pin(ids[0]),
        "pinned": thread.pinned,
        "versions": lambda: thread.versions(ids[0]),
        "remove": lambda: thread.remove(ids[1]),
        "rewind": lambda: thread.rewind(ids[0]),
        "cold view": lambda: Compactor(200).context(thread),
        "warm view at the last message": read_view_at_last_message,
        "warm view": lambda: warm_compactor.context(thread),
        "repeated append": lambda: thread.append(
            *(Message(make_user_message("hi"), id) for id in ("m0", "m1"))
        ),
    }
    warm_compactor = Compactor(200)
    numbers = iter(range(10**6))
    await append_messages(2)
    # PostgreSQL caches a generic plan after five runs, and keeps it as the tables grow.
    for _ in range(7 if state == "used while empty" else 0):
        ids = await append_messages(4)
        for operation in operations.values():
            await operation()
    if state == "analyzed while short":
        await store.thread("seed").append(*[make_user_message("hi")] * 1000)
        sql("UPDATE threadstore_messages SET thread_id = id WHERE thread_id = 'seed'")
        sql("ANALYZE")
        # Its preview would step over the index entries of the rows that were just moved.
        sql("DELETE FROM threadstore_threads WHERE thread_id = 'seed'")
    await append_messages(4000)
    sql("""
        INSERT INTO threadstore_threads (owner, thread_id, incarnation_id, revision, rewritten, message_count,
            tokens, prefix_hash, last_position, created_at, updated_at)
        SELECT owner, id, 1, 0, 0, 0, 0, '0', 0, position, position FROM threadstore_messages
        WHERE substr(id, 1, 1) = 'm'
    """)
    if state == "analyzed":
        sql("ANALYZE")
    await warm_compactor.context(thread)
    meter, expensive_operations = QueryMeter(store._database), {}
    for _ in range(7):
        ids = await append_messages(4)
        for name, operation in operations.items():
            meter.cost = 0
            await operation()
            if meter.cost > 400:
                expensive_operations[name] = int(meter.cost)
    assert expensive_operations == {}


@pytest.mark.parametrize("state", ["used while empty", "never analyzed", "analyzed", "analyzed while short"])
async def test_branch_cost_is_independent_of_thread_length_and_branch_count(store, thread, sql, state):
    def make_messages(count):
        return [Message(make_user_message("hi"), f"m{next(numbers)}") for _ in range(count)]

    async def run_operations():
        """Return the cost of each operation near the end of the thread."""
        ids = (await thread.append(*make_messages(4))).ids
        operations = {
            "regenerate": lambda: thread.create_branch(parent_id=ids[1]),
            "append": lambda: thread.append(*make_messages(2)),
            "view": lambda: compactor.context(thread),
            "edit": lambda: thread.create_branch(*make_messages(2), parent_id=ids[0]),
            "inactive append": lambda: thread.create_branch(
                *make_messages(1), parent_id=ids[3], activate=False
            ),
            "siblings": lambda: thread.list_siblings(ids[1]),
            "switch": lambda: thread.switch_branch(ids[1]),
            "switch to leaf": lambda: thread.switch_branch(ids[3]),
            "repeated append": lambda: thread.append(Message(make_user_message("hi"), ids[3])),
            "draft": lambda: thread.draft("d", make_user_message("hi")),
            "versions": lambda: thread.versions(ids[2]),
            "match": lambda: thread.match_messages(
                [make_user_message("hi"), *make_messages(1)], partial=True
            ),
            "remove": lambda: thread.remove(ids[2]),
        }
        costs = {}
        for name, operation in operations.items():
            meter.cost = 0
            await operation()
            costs[name] = int(meter.cost)
        return costs

    numbers, compactor, database = iter(range(10**6)), Compactor(200), store._database
    meter = QueryMeter(database)
    # PostgreSQL caches a generic plan after five runs, and keeps it as the tables grow.
    for _ in range(7 if state == "used while empty" else 1):
        await run_operations()
    if state == "analyzed while short":
        await store.thread("seed").append(*make_messages(500))
        await store.thread("seed").create_branch(*make_messages(500), parent_id=None)
        for table in ("messages", "branches", "nodes", "superseded"):
            sql(f"UPDATE threadstore_{table} SET thread_id = id WHERE thread_id = 'seed'")
        sql("ANALYZE")
    await thread.create_branch(*make_messages(1000), parent_id=None)
    await thread.create_branch(*make_messages(2000), parent_id=None)
    # Make each of the 1,000 inactive messages a branch of the active message that is 1,000 ids later.
    sql(f"""
        UPDATE threadstore_branches SET parent_id = 'm' || (CAST(substr(id, 2) AS INTEGER) + 1000)
        WHERE thread_id = '{thread.id}' AND revision = {await thread.revision()}
    """)
    if state == "analyzed":
        sql("ANALYZE")
    await compactor.context(thread)
    for _ in range(7):
        assert {name: cost for name, cost in (await run_operations()).items() if cost > 200} == {}


async def test_branch_points_take_one_query_that_reads_no_other_messages(store, thread):
    ids = (await thread.append(*[make_user_message("hi")] * 4000)).ids
    for parent_id in ids[1000:1005]:
        await thread.create_branch(make_user_message("other"), parent_id=parent_id, activate=False)
    database, statements = store._database, []
    meter = QueryMeter(database)
    run_statement = database.run_statement
    database.run_statement = lambda *arguments: statements.append(arguments) or run_statement(*arguments)
    assert list(await thread.list_branch_points()) == ids[1001:1006]
    assert (len(statements), 0 < meter.cost < 100) == (1, True)


async def test_view_cost_is_independent_of_the_number_of_retained_checkpoints(store, thread, sql):
    trunk_ids = (await thread.append(*[make_user_message("hi")] * 4000)).ids
    await Compactor(200).context(thread)
    leaf_ids = []
    for number in range(6):
        batch = [make_user_message(f"branch {number}")] * 30
        leaf_ids.append((await thread.create_branch(*batch, parent_id=trunk_ids[-1])).ids[-1])
        await Compactor(200).context(thread)
    # These entries sort among the real ones, as the checkpoints of further branches would.
    sql("""
        INSERT INTO threadstore_metadata (owner, thread_id, namespace, key, version, value)
        SELECT entry.owner, entry.thread_id, entry.namespace, entry.key || message.id, entry.version, '[]'
        FROM threadstore_metadata AS entry, threadstore_messages AS message
        WHERE entry.key = (SELECT min(key) FROM threadstore_metadata WHERE namespace = 'threadstore.retained')
    """)
    meter = QueryMeter(store._database)
    for leaf_id in leaf_ids:
        meter.cost = 0
        assert (await Compactor(200).context(thread, leaf_id=leaf_id)).from_checkpoint
        assert meter.cost < 1000


async def test_long_thread_in_a_large_table_without_statistics_is_not_fully_scanned(postgres_url):
    async with Store(postgres_url) as store:
        thread = store.thread("t")
        await thread.append(*[make_user_message("hi " * 200)] * 4000)
        await Compactor(5000).context(thread)
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        # As if the table held 120,000 rows, of which the planner then expects three in any one thread.
        connection.execute("""
            UPDATE pg_class SET reltuples = 120000, relpages = pg_relation_size(oid) / 8192
            WHERE relname = 'threadstore_messages'
        """)
    async with Store(postgres_url) as store:
        thread, meter = store.thread("t"), QueryMeter(store._database)
        await thread.slice(0, 50)
        await thread.slice(-50)
        await Compactor(5000).context(thread)
    assert 100 < meter.cost < 400
