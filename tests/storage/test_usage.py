"""`record_usage` and `get_usage`."""

from dataclasses import astuple
from datetime import UTC, date, datetime, timedelta

import pytest

from tests.support.chats import make_user_message
from threadstore import InvalidArgument, Store, Usage
from threadstore.storage import usage as usage_module
from threadstore.timestamps import to_microseconds

MIDNIGHT = datetime(2027, 1, 2, tzinfo=UTC)


def get_counts(total):
    return total.input_tokens, total.cached_input_tokens, total.output_tokens, total.call_count


async def test_totals_are_grouped_sorted_and_filtered(store, monkeypatch):
    calls = [
        ("ann", "t", "b", "reply", MIDNIGHT - timedelta(microseconds=1), 1),
        ("ann", "t", "a", "summary", MIDNIGHT, 10),
        ("ann", None, None, "title", MIDNIGHT, 100),
        ("bob", "t", "a", "reply", MIDNIGHT, 1000),
    ]
    for owner, thread_id, model, purpose, time, count in calls:
        monkeypatch.setattr(usage_module, "get_current_microseconds", lambda time=time: to_microseconds(time))
        usage = Usage(input_tokens=3 * count, cached_input_tokens=2 * count, output_tokens=count)
        await store.scoped(owner).record_usage(usage, model=model, purpose=purpose, thread=thread_id)

    async def sum_output(scope, group, **options):
        totals = await scope.get_usage(group, **options)
        return [(getattr(total, group), total.output_tokens) for total in totals]

    ann = store.scoped("ann")
    assert [astuple(total) for total in await ann.get_usage()] == [(*[None] * 5, 333, 222, 111, 0, 0, 3)]
    assert [get_counts(total) for total in await store.get_usage()] == [(0, 0, 0, 0)]
    assert await sum_output(store, "owner", all_owners=True) == [("ann", 111), ("bob", 1000)]
    assert await sum_output(ann, "thread") == [(None, 100), ("t", 11)]
    assert await sum_output(ann, "model") == [(None, 100), ("a", 10), ("b", 1)]
    assert await sum_output(ann, "day") == [(date(2027, 1, 1), 1), (date(2027, 1, 2), 110)]
    assert await sum_output(ann, "purpose", since=MIDNIGHT) == [("summary", 10), ("title", 100)]
    assert await sum_output(ann, "purpose", until=MIDNIGHT) == [("reply", 1)]
    assert await sum_output(ann, "purpose", thread="t") == [("reply", 1), ("summary", 10)]
    totals = await store.get_usage(["purpose", "owner"], all_owners=True)
    assert [(total.purpose, total.owner) for total in totals][:2] == [("reply", "ann"), ("reply", "bob")]


async def test_provider_shapes_are_normalized(store):
    responses = {
        "chat": {"prompt_tokens": 10, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}},
        "anthropic": {"usage": {"input_tokens": 6, "cache_read_input_tokens": 4, "output_tokens": 2}},
        "own": {"input_tokens": 10, "cached_input_tokens": 4, "output_tokens": 2},
    }
    for model, response in responses.items():
        await store.record_usage(response, model=model)
    await store.record_usage({"model": "zero", "usage": {"prompt_tokens": 0, "completion_tokens": 0}})
    assert {total.model: get_counts(total) for total in await store.get_usage("model")} == {
        **dict.fromkeys(responses, (10, 4, 2, 1)),
        "zero": (0, 0, 0, 1),
    }


async def test_only_delete_all_destroys_usage(store):
    ann, bob = store.scoped("ann"), store.scoped("bob")
    [message_id] = (await ann.thread("t").append(make_user_message("hi"))).ids
    for scope in (ann, bob):
        await scope.record_usage(Usage(input_tokens=5, output_tokens=1), thread="t")
    await ann.thread("t").fork("fork")
    await ann.thread("t").erase(message_id)
    await ann.thread("t").delete()
    assert [(total.thread, total.call_count) for total in await ann.get_usage("thread")] == [("t", 1)]
    report = await store.verify()
    assert (report.ok, report.threads) == (True, 1)
    await ann.delete_all()
    assert [total.owner for total in await store.get_usage("owner", all_owners=True)] == ["bob"]


@pytest.mark.parametrize(
    ("call", "expected_text"),
    [
        (lambda store: store.record_usage(None), "usage must be"),
        (lambda store: store.record_usage({"tokens": 5}), "dict has none"),
        (lambda store: store.record_usage(Usage(input_tokens=-1, output_tokens=0)), "input_tokens .* -1"),
        (lambda store: store.record_usage({"input_tokens": 1, "output_tokens": 2**63}), "output_tokens"),
        (lambda store: store.record_usage({"input_tokens": 1}, model="\0"), "model"),
        (lambda store: store.record_usage({"input_tokens": 1}, purpose=""), "purpose"),
        (lambda store: store.get_usage("week"), "group_by .* 'week'"),
        (lambda store: store.get_usage(5), "group_by .* 5"),
        (lambda store: store.get_usage(since="today"), "since"),
        (lambda store: store.get_usage(all_owners="no"), "all_owners"),
        (lambda store: store.scoped("ann").get_usage(all_owners=True), "confined to 'ann'"),
    ],
)
async def test_invalid_arguments_are_named(call, expected_text):
    with pytest.raises(InvalidArgument, match=expected_text):
        await call(Store(":memory:"))
