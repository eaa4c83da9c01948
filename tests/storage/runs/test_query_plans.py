"""The cost of a run's statements does not grow with the numbers of runs, events and threads."""

import pytest

from tests.storage.test_query_plans import QueryMeter
from tests.support.chats import make_user_message
from tests.support.runs import PausedHandler, collect_events
from threadstore.storage.changes.log import read_changes, read_missed_changes
from threadstore.storage.runs.cleanup import delete_expired_rows

FILL_STATEMENTS = [
    """INSERT INTO threadstore_runs (owner, thread_id, id, number, token, idempotency_key, status, parent_id,
        input_ids, leaf_id, created_at, finished_at, cancel_requested, erased, commit_number, event_count,
        events_expire_at)
        SELECT '', 't', id, -position, id, id, 'completed', '', '[]', '', 1, 1, FALSE, FALSE, 1, 1,
        9000000000000000 FROM threadstore_messages WHERE thread_id = 'seed'""",
    """INSERT INTO threadstore_run_events
        SELECT '', 't', id, 1, '1' FROM threadstore_messages WHERE thread_id = 'seed'""",
    """INSERT INTO threadstore_changes
        SELECT 'bob', id, 'run', 1, NULL FROM threadstore_messages WHERE thread_id = 'seed'""",
    """INSERT INTO threadstore_threads (owner, thread_id, incarnation_id, revision, rewritten, message_count,
        tokens, prefix_hash, last_position, created_at, updated_at, change_stamp)
        SELECT 'bob', id, 1, 0, 0, 0, 0, '0', 0, 1, 1, 1
        FROM threadstore_messages WHERE thread_id = 'seed'""",
]


@pytest.mark.parametrize("state", ["used while empty", "never analyzed", "analyzed"])
async def test_cost_is_independent_of_store_size(store, sql, state):
    thread, database, runtime = store.thread("t"), store._database, store._get_runtime()

    async def run_operations(key):
        """Yield the name of each operation after it has run."""
        snapshot = (await read_changes(database, None)).snapshot
        handler = PausedHandler()
        run = await handler.start(thread, make_user_message("hi"), idempotency_key=key)
        await runtime._flusher.stop()
        yield "start"
        runtime._next_renewal_time = 0
        await runtime._flush_runs()
        yield "flush"
        await thread.list_runs(active_only=True)
        await thread.list_runs(limit=2)
        await thread.find_run(idempotency_key=key)
        await thread.get_run(run.id)
        yield "lookups"
        await handler.resume()
        yield "finish"
        await collect_events(run)
        yield "replay"
        await read_changes(database, snapshot)
        yield "poll"
        await read_missed_changes(database, ("", None), 0)
        yield "resume"
        await database.write(delete_expired_rows)
        yield "cleanup"

    # PostgreSQL caches a generic plan after five runs, and keeps it as the tables grow.
    for number in range(7 if state == "used while empty" else 0):
        [_ async for _ in run_operations(f"warm {number}")]
    await store.thread("seed").append(*[make_user_message("hi")] * 3000)
    for statement in FILL_STATEMENTS + ["ANALYZE"] * (state == "analyzed"):
        sql(statement)
    [_ async for _ in run_operations("first")]  # SQLite connections load the schema again after ANALYZE.
    meter, expensive_operations = QueryMeter(database), {}
    for number in range(7):
        async for name in run_operations(str(number)):
            if meter.cost > 200:
                expensive_operations[name] = int(meter.cost)
            meter.cost = 0
    assert expensive_operations == {}
