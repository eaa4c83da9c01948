"""The blocking API and the ChatKit store: each call beside the library call that it wraps."""

from datetime import UTC, datetime

from chatkit.types import AssistantMessageContent, AssistantMessageItem, FileAttachment, ThreadMetadata

from scripts.benchmarks.call_fixture import (
    COMMON_CALLS,
    COMMON_SETUP,
    MAX_TOKENS,
    THREAD_ID,
    BenchmarkFixture,
    compare_calls,
    print_comparison_table,
)
from scripts.benchmarks.workloads import generate_text, generate_transcript
from threadstore import Compactor, Store
from threadstore.integrations import blocking
from threadstore.integrations.chatkit import ChatKitStore

CREATED_AT = datetime(2025, 1, 1, tzinfo=UTC)
CHUNKS = ["word "] * 100
ATTACHMENT = FileAttachment(id="key", name="a.txt", mime_type="text/plain", thread_id=THREAD_ID)


async def stream_chunks(messages):
    for chunk in CHUNKS:
        yield chunk


async def get_reply(messages):
    return "A reply."


async def collect_items(iterator):
    return [item async for item in iterator]


# The blocking call and its async baseline, for the calls that `COMMON_CALLS` lacks.
BLOCKING_CALL_PAIRS = {
    "iterate": (
        lambda fixture: list(fixture.thread.iterate()),
        lambda fixture: collect_items(fixture.thread.iterate()),
    ),
    "fit": (lambda fixture: fixture.compactor.fit(fixture.transcript, fixture.thread.metadata),) * 2,
    "call": (
        lambda fixture: fixture.compactor.call(fixture.thread, lambda _: "A reply."),
        lambda fixture: fixture.compactor.call(fixture.thread, get_reply),
    ),
    "stream of 100 chunks": (
        lambda fixture: list(fixture.compactor.stream(fixture.thread, lambda _: CHUNKS)),
        lambda fixture: collect_items(fixture.compactor.stream(fixture.thread, stream_chunks)),
    ),
}


async def measure_blocking_api(session, backend, message_count):
    transcript = generate_transcript(message_count)
    with blocking.Store(session.create_database(backend)) as blocking_store:
        async with Store(session.create_database(backend)) as store:
            fixtures = [
                await BenchmarkFixture(blocking_store, blocking.Compactor(MAX_TOKENS), transcript).populate(),
                await BenchmarkFixture(store, Compactor(MAX_TOKENS), transcript).populate(),
            ]
            pairs = BLOCKING_CALL_PAIRS | {name: (call, call) for name, call in COMMON_CALLS.items()}
            return {
                name: await compare_calls(pair, fixtures, COMMON_SETUP.get(name))
                for name, pair in pairs.items()
            }


def build_item(item_id):
    content = [AssistantMessageContent(text=generate_text(item_id))]
    return AssistantMessageItem(id=item_id, thread_id=THREAD_ID, created_at=CREATED_AT, content=content)


def build_edited_item(fixture):
    return build_item(next(fixture.names)).model_copy(update={"id": fixture.message_ids[-1]})


def build_thread_metadata(title=None):
    return ThreadMetadata(id=THREAD_ID, title=title, created_at=CREATED_AT)


async def add_attachment(fixture):
    await fixture.set_metadata()
    await fixture.chatkit.save_attachment(ATTACHMENT, None)


# The ChatKit call, and the name of the library call that is its baseline.
CHATKIT_CALLS = {
    "load_thread": (lambda fixture: fixture.chatkit.load_thread(THREAD_ID, None), "info"),
    "save_thread": (
        lambda fixture: fixture.chatkit.save_thread(build_thread_metadata(next(fixture.names)), None),
        "update",
    ),
    "load_threads": (lambda fixture: fixture.chatkit.load_threads(50, None, "desc", None), "threads"),
    "load_thread_items": (
        lambda fixture: fixture.chatkit.load_thread_items(THREAD_ID, None, 50, "asc", None),
        "page",
    ),
    "load_item": (lambda fixture: fixture.chatkit.load_item(THREAD_ID, fixture.message_ids[0], None), "get"),
    "save_item": (
        lambda fixture: fixture.chatkit.save_item(THREAD_ID, build_edited_item(fixture), None),
        "edit",
    ),
    "delete_thread_item": (
        lambda fixture: fixture.chatkit.delete_thread_item(THREAD_ID, fixture.added_id, None),
        "remove",
    ),
    "add_thread_item": (
        lambda fixture: fixture.chatkit.add_thread_item(THREAD_ID, build_item(next(fixture.names)), None),
        "append",
    ),
    "save_attachment": (
        lambda fixture: fixture.chatkit.save_attachment(
            ATTACHMENT.model_copy(update={"name": next(fixture.names)}), None
        ),
        "store.metadata.set",
    ),
    "load_attachment": (lambda fixture: fixture.chatkit.load_attachment("key", None), "store.metadata.get"),
    "load_attachments": (
        lambda fixture: fixture.chatkit.load_attachments(THREAD_ID, None),
        "thread.metadata.items",
    ),
    "delete_attachment": (
        lambda fixture: fixture.chatkit.delete_attachment("key", None),
        "store.metadata.delete",
    ),
    "delete_thread": (lambda fixture: fixture.chatkit.delete_thread(fixture.fork.id, None), "delete"),
}


async def measure_chatkit_store(session, backend, message_count):
    transcript = [build_item(f"msg_{index}").model_dump(mode="json") for index in range(message_count)]
    async with (
        Store(session.create_database(backend)) as adapter_store,
        Store(session.create_database(backend)) as baseline_store,
    ):
        fixtures, results = [], {}
        for store in (adapter_store, baseline_store):
            fixture = await BenchmarkFixture(store.scoped("alice"), Compactor(None), transcript).populate()
            fixture.chatkit = ChatKitStore(store, owner=lambda _: "alice")
            await fixture.chatkit.save_thread(build_thread_metadata(), None)
            fixtures.append(fixture)
        for name, (call, baseline_name) in CHATKIT_CALLS.items():
            setup = add_attachment if name == "delete_attachment" else COMMON_SETUP.get(baseline_name)
            results[name] = await compare_calls([call, COMMON_CALLS[baseline_name]], fixtures, setup)
        return results


async def run_benchmark(session):
    adapters = {"blocking front": measure_blocking_api, "ChatKit store": measure_chatkit_store}
    for name, measure_column in adapters.items():
        title = f"The {name} by messages in the thread, median ms (and its library call)"
        await print_comparison_table(session, measure_column, title, "Call")
