"""The routes for runs and usage. test_event_streams.py covers the streams."""

import asyncio

from tests.support.chats import make_assistant_message, make_user_message
from threadstore import Usage


async def test_runs_are_listed_read_and_cancelled(api, thread):
    is_started = asyncio.Event()

    async def raise_error(run):
        raise ValueError("secret")

    async def generate_forever(run):
        run.set_partial_reply(lambda: make_assistant_message("Part"))
        is_started.set()
        await asyncio.Event().wait()

    await (await thread.start_run(raise_error, make_user_message("one"), run_id="a/1")).wait()
    await thread.start_run(generate_forever, make_user_message("two"), run_id="b", idempotency_key="k")
    await is_started.wait()
    path = f"/threads/{thread.id}/runs"

    async def list_statuses(**params):
        return [(run["id"], run["status"]) for run in (await api.get(path, params=params)).json()["runs"]]

    assert await list_statuses() == [("b", "running"), ("a/1", "failed")]
    assert await list_statuses(active_only=True) == await list_statuses(limit=1) == [("b", "running")]
    assert await list_statuses(before="b") == [("a/1", "failed")]
    failed_run = (await api.post(f"{path}/a%2F1/cancel")).json()
    assert failed_run == (await api.get(f"{path}/a%2F1")).json()
    assert (failed_run["error_type"], failed_run["error_message"]) == ("ValueError", None)

    cancelled_run = (await api.post(f"{path}/b/cancel")).json()
    assert (cancelled_run["status"], cancelled_run["idempotency_key"]) == ("cancelled", "k")
    assert (await thread.get(cancelled_run["leaf_id"])).data == make_assistant_message("Part")
    for method, suffix in (("GET", ""), ("GET", "/events"), ("POST", "/cancel")):
        assert (await api.request(method, f"{path}/absent{suffix}")).status_code == 404


async def test_usage_is_grouped_and_filtered(api, store):
    for model, thread_id in (("a", "t"), ("b", "t"), ("b", "u")):
        await store.record_usage(Usage(input_tokens=5, output_tokens=1), model=model, thread=thread_id)

    async def read_totals(query):
        rows = (await api.get(f"/usage?{query}")).json()["usage"]
        return [(row["model"], row["thread"], row["input_tokens"]) for row in rows]

    assert await read_totals("") == [(None, None, 15)]
    assert await read_totals("group_by=model,day") == [("a", None, 5), ("b", None, 10)]
    assert await read_totals("group_by=model&group_by=thread&thread=u") == [("b", "u", 5)]
    assert await read_totals("until=2020-01-01T00:00:00Z") == [(None, None, 0)]
    for query, name in (("group_by=week", "week"), ("all_owners=true", "all_owners")):
        response = await api.get(f"/usage?{query}")
        assert response.status_code == 400
        assert name in response.json()["detail"]
