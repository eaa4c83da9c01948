"""OpenTelemetry spans and log records."""

import logging

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.support.chats import ScriptedSummarizer, make_turns, make_user_message
from threadstore import Compactor, InvalidMessage, summarize_oldest, telemetry

SECRET = "some more words"


@pytest.fixture
def get_spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    # `set_tracer_provider` works once per process, and a tracer caches the first provider that it resolves.
    monkeypatch.setattr(telemetry, "_tracer", trace.get_tracer("threadstore"))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter.get_finished_spans


async def test_turn_emits_nested_spans_with_size_attributes(thread, get_spans):
    await thread.append(*make_turns(7))
    view = await Compactor(500, summarize_oldest(ScriptedSummarizer())).context(thread)
    spans_by_name = {span.name.removeprefix("threadstore."): span for span in get_spans()}
    assert list(spans_by_name) == ["append", "summarize", "compaction", "context"]
    assert spans_by_name["summarize"].parent == spans_by_name["compaction"].context
    assert spans_by_name["compaction"].parent == spans_by_name["context"].context
    assert spans_by_name["append"].attributes["threadstore.thread"] == "support-42"
    assert spans_by_name["append"].attributes["threadstore.inserted"] == 14
    assert spans_by_name["context"].attributes["threadstore.tokens"] == view.tokens


async def test_spans_and_logs_omit_message_content_even_on_error(store, thread, get_spans, caplog):
    def raise_with_secret(argument):
        raise RuntimeError(SECRET)

    caplog.set_level(logging.DEBUG, "threadstore")
    await thread.save(make_turns(10))
    await thread.search(SECRET)
    await thread.load()
    with pytest.raises(InvalidMessage, match=SECRET):
        await thread.append({SECRET: float("nan")})
    with pytest.raises(RuntimeError):
        await Compactor(500, before_compact=raise_with_secret).context(thread)
    await Compactor(500, summarize_oldest(raise_with_secret), on_compact=raise_with_secret).compact(
        thread, SECRET
    )
    await store.verify()

    error_types = {span.name: span.attributes["error.type"] for span in get_spans() if not span.status.is_ok}
    assert error_types == {
        "threadstore.append": "InvalidMessage",
        **{f"threadstore.{name}": "RuntimeError" for name in ("context", "compaction", "summarize")},
    }
    for expected_text in ("save took", "hook failed with RuntimeError", "Compacted thread 'support-42'"):
        assert expected_text in caplog.text
    assert SECRET not in caplog.text + "".join(span.to_json() for span in get_spans())


async def test_turn_without_sdk_emits_no_spans_or_logs(thread, monkeypatch, caplog):
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    monkeypatch.setattr(telemetry, "_tracer", None)
    caplog.set_level(logging.INFO, "threadstore")
    await thread.append(make_user_message("hi"))
    assert (await Compactor(500).context(thread)).messages == [make_user_message("hi")]
    assert caplog.records == []
    assert logging.getLogger("threadstore").handlers == []
