"""Runs, watches and usage through the blocking API."""

import inspect
import threading
from concurrent.futures import Future
from contextlib import closing

import pytest
from openai import OpenAI

from tests.support.chats import make_assistant_message, make_user_message
from tests.support.model_server import ModelServer
from threadstore import Conflict
from threadstore.integrations.blocking import Compactor, Run, Store, unwrap


def test_a_blocking_handler_streams_a_reply_from_a_blocking_client(url):
    with Store(url) as store, ModelServer() as model, OpenAI(base_url=model.url, api_key="unused") as client:

        def generate_reply(run):
            run.emit_event(run.thread.revision())
            Compactor(1000).stream_reply(
                run,
                lambda messages: client.chat.completions.create(model="m", messages=messages, stream=True),
            )

        thread = store.thread("t")
        run = thread.start_run(generate_reply, make_user_message("hi"), idempotency_key="k")
        revision, *chunks = [event.data for event in run.stream_events()]
        assert (revision, run.wait()) == (1, "completed")
        assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == model.text
        assert thread.load()[-1].data == make_assistant_message(model.text)
        assert store.get_usage()[0].call_count == 1
        for handle in (thread.get_run(run.id), thread.find_run(idempotency_key="k"), *thread.list_runs()):
            assert (type(handle), handle.id, handle.get_status()) == (Run, run.id, "completed")
        for name in dir(unwrap(run)):
            assert name.startswith("_") or not inspect.iscoroutinefunction(getattr(run, name))


def test_cancelling_a_blocked_handler_stores_its_partial_reply(url):
    is_released, late_write = threading.Event(), Future()

    def generate_reply(run):
        run.set_partial_reply(lambda: make_assistant_message("Part"))
        run.emit_event("started")
        is_released.wait(20)
        try:
            late_write.set_result(run.append_messages(make_assistant_message("Too late")))
        except Conflict as error:
            late_write.set_exception(error)

    with Store(url) as store:
        thread = store.thread("t")
        run = thread.start_run(generate_reply, make_user_message("hi"))
        with closing(run.stream_events()) as events, closing(thread.watch_changes()) as changes:
            assert (next(events).data, next(changes).revision) == ("started", 1)
            assert run.cancel() == "cancelled"
            assert next(change for change in changes if change.kind == "write").revision == 2
        is_released.set()
        with pytest.raises(Conflict):
            late_write.result(20)
        assert [message.data["content"] for message in thread.load()] == ["hi", "Part"]
