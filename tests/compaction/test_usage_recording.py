"""The usage that a compactor records for summaries."""

from tests.support.chats import make_turns
from threadstore import Compactor, summarize_oldest


def build_response(finish_reason="stop", output_tokens=3):
    return {
        "model": "small",
        "choices": [{"message": {"content": "Summary."}, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": 20, "completion_tokens": output_tokens},
    }


async def read_totals(store):
    totals = await store.get_usage(["purpose", "thread", "model"])
    return [(total.purpose, total.thread, total.model, total.output_tokens) for total in totals]


async def test_every_summarizer_call_is_recorded_even_if_its_summary_is_rejected(store, thread):
    responses = [build_response("length"), build_response()]
    await thread.append(*make_turns(60))
    await Compactor(1000, summarize_oldest(lambda _: responses.pop(), max_input_tokens=1500)).context(thread)
    await thread.fork("fork")
    assert responses == []
    assert await read_totals(store) == [("summary", thread.id, "small", 6)]


async def test_a_list_records_usage_for_the_owner_of_its_metadata(store):
    ann = store.scoped("ann")
    compactor = Compactor(1000, summarize_oldest(lambda _: build_response(), max_input_tokens=100_000))
    for metadata in (None, ann.metadata):
        await compactor.fit(make_turns(60), metadata)
    assert await read_totals(ann) == [("summary", None, "small", 3)]


async def test_a_summary_whose_thread_is_deleted_meanwhile_is_recorded(store, thread):
    async def summarize(request):
        await thread.delete()
        return build_response()

    await thread.append(*make_turns(60))
    await Compactor(1000, summarize_oldest(summarize)).context(thread)
    assert await read_totals(store) == [("summary", thread.id, "small", 3)]


async def test_a_summary_in_flight_does_not_undo_delete_all(store, thread):
    async def summarize(request):
        await store.delete_all()
        return build_response()

    await thread.append(*make_turns(60))
    await Compactor(1000, summarize_oldest(summarize)).context(thread)
    assert await read_totals(store) == []


async def test_invalid_counts_do_not_lose_the_summary(store, thread, caplog):
    await thread.append(*make_turns(60))
    view = await Compactor(1000, summarize_oldest(lambda _: build_response(output_tokens=-1))).context(thread)
    assert (view.summary, await read_totals(store)) == ("Summary.", [])
    assert "Recording the usage" in caplog.text
