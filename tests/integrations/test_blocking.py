"""The blocking API, its background event loop, and its behavior across forks and at exit."""

import inspect
import json
import re
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from openai import OpenAI

import threadstore
from tests.support.chats import make_user_message
from tests.support.model_server import ModelServer
from threadstore import Conflict, InvalidArgument, NotFound, summarize_oldest
from threadstore.integrations import blocking
from threadstore.integrations.blocking import Compactor, RecallTool, Store

FILLER = "the parcel left the depot on time " * 6
TIMEOUT_SECONDS = 20


def fill_thread(thread, count=40):
    thread.append(*(make_user_message(f"{number} {FILLER}") for number in range(count)))
    return thread


@pytest.fixture
def store(url):
    with Store(url) as store:
        yield store


def run_script(source, *args):
    command = [sys.executable, "-c", textwrap.dedent(source), *args]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (process.stderr, process.returncode) == ("", 0)
    return process.stdout.splitlines()


def test_exit_without_close_cancels_an_active_run_and_keeps_its_partial_reply(url):
    source = """
        import sys, threading
        from threadstore.integrations.blocking import Store

        def generate_reply(run):
            run.set_partial_reply(lambda: {"role": "assistant", "content": "Part"})
            registered.set()
            threading.Event().wait()

        registered = threading.Event()
        thread = Store(sys.argv[1], grace_period=0).open().thread("t")
        thread.start_run(generate_reply, {"role": "user", "content": "Question"})
        registered.wait()
    """
    run_script(source, url)
    with Store(url) as store:
        assert [run.status for run in store.thread("t").list_runs()] == ["cancelled"]
        assert [message.data["content"] for message in store.thread("t").load()] == ["Question", "Part"]


def test_every_public_async_member_has_a_blocking_equivalent(thread):
    def get_parameters(function):
        return [
            (parameter.name, parameter.kind, parameter.default)
            for parameter in inspect.signature(function).parameters.values()
        ]

    def is_async_function(value):
        return inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value)

    proxies = [Store(":memory:"), thread, thread.metadata, Compactor(100), RecallTool(thread)]
    for proxy in proxies:
        for name in dir(proxy._target):
            # bind_session takes an AsyncSession, which only the caller's event loop can use.
            if not name.startswith("_") and name != "bind_session":
                member, original = getattr(proxy, name), getattr(proxy._target, name)
                assert not is_async_function(member)
                assert not callable(original) or get_parameters(member) == get_parameters(original), name
    async_class_names = {
        name
        for name in threadstore.__all__
        if inspect.isclass(value := getattr(threadstore, name))
        and any(is_async_function(member) for _, member in inspect.getmembers(value))
    }
    assert async_class_names - {"Strategy"} <= set(blocking.__all__)


def test_branch_calls_and_their_options_block(store):
    thread = store.thread("a")
    question_id, first_id = thread.append(make_user_message("Question"), make_user_message("first")).ids
    [second_id] = thread.create_branch(make_user_message("second"), parent_id=question_id).ids
    assert thread.list_branch_points() == {second_id: [first_id, second_id]}
    compactor, expected = Compactor(100), [message.data for message in thread.load(leaf_id=first_id)]
    assert compactor.context(thread, leaf_id=first_id).messages == expected
    assert compactor.call(thread, list, leaf_id=first_id) == expected
    assert list(compactor.stream(thread, iter, leaf_id=first_id)) == expected
    assert (len(thread.search("first")), len(store.search("first", include_branches=True))) == (0, 1)
    assert store.prune(branches_older_than=timedelta(0)).inactive_messages == 1


def test_stream_reads_a_boto3_result_and_rejects_a_complete_response(thread):
    compactor, chunks = Compactor(100), [{"contentBlockDelta": {"delta": {"text": "Hi"}}}]
    thread.append(make_user_message("Question"))
    assert (
        list(compactor.stream(thread, lambda _: {"ResponseMetadata": {}, "stream": iter(chunks)})) == chunks
    )
    with pytest.raises(InvalidArgument, match="blocking stream, not dict"):
        list(compactor.stream(thread, lambda _: {"output": {}}))


def test_objects_returned_by_blocking_objects_are_blocking(store):
    thread = fill_thread(store.scoped("ann").thread("a"), 3)
    branch = thread.fork("b")
    branch.metadata.set("app", "key", 1)
    assert (branch.owner, branch.metadata.get("app", "key")) == ("ann", 1)
    assert list(branch.iterate()) == thread.load()
    assert "parcel" in RecallTool(branch)({"query": "depot"})
    with pytest.raises(NotFound):
        thread.get("absent")


def test_iterate_yields_every_message_of_a_long_thread_in_order(url):
    history = [make_user_message(str(number)) for number in range(450)]
    with Store(url) as store:
        store.thread("t").append(*history)
        assert [message.data for message in store.thread("t").iterate()] == history
        with pytest.raises(NotFound):
            next(store.thread("t").iterate(after="absent"))


def test_forty_turns_with_tools_a_restart_and_an_overflow(url):
    summarized = []

    def summarize(request):
        summarized.extend(re.findall(r"<\w+ \d+>", json.dumps(request.messages)))
        return "They talked about parcels."

    with ModelServer() as server, OpenAI(base_url=server.url, api_key="unused") as client:

        def send(messages, **options):
            return client.chat.completions.create(model="scripted", messages=messages, **options)

        for turns in (range(20), range(20, 40)):
            with Store(url) as store:
                thread, compactor = store.thread("support-42"), Compactor(2000, summarize_oldest(summarize))
                for turn in turns:
                    server.window = 700 if turn == 30 else 10**6
                    server.text = f"<answer {turn}> {FILLER}"
                    function = {"name": "look_up", "arguments": "{}"}
                    tool_call = {"id": f"c{turn}", "type": "function", "function": function}
                    thread.append(
                        make_user_message(f"<question {turn}> {FILLER}"),
                        {"role": "assistant", "tool_calls": [tool_call]},
                        {"role": "tool", "tool_call_id": f"c{turn}", "content": f"<result {turn}>"},
                    )
                    if turn % 2:
                        thread.append(compactor.call(thread, send).choices[0].message)
                    else:
                        chunks = compactor.stream(thread, lambda messages: send(messages, stream=True))
                        text = "".join(chunk.choices[0].delta.content for chunk in chunks)
                        thread.append({"role": "assistant", "content": text})
                transcript, view = [message.data for message in thread.load()], compactor.peek(thread)

    expected_markers = [f"<{kind} {turn}>" for turn in range(40) for kind in ("question", "result", "answer")]
    assert re.findall(r"<\w+ \d+>", json.dumps(transcript)) == expected_markers
    assert summarized + re.findall(r"<\w+ \d+>", json.dumps(view.messages)) == expected_markers
    assert (len(server.refused), len(server.accepted)) == (1, 40)


def test_concurrent_os_threads_append_to_one_thread(thread):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda number: thread.append(make_user_message(str(number))), range(80)))
    assert sorted(result.revision for result in results) == list(range(1, 81))


async def test_blocking_calls_work_inside_a_running_event_loop(thread):
    assert Compactor(500).call(fill_thread(thread), lambda messages: thread.revision()) == 1


@pytest.mark.parametrize("callback", ["send", "summarize", "hook", "strategy", "composed", "metadata"])
def test_blocking_callbacks_run_concurrently_and_can_use_the_store(store, callback):
    # More parties than asyncio's default executor has workers.
    barrier = threading.Barrier(40, timeout=TIMEOUT_SECONDS)
    threads = [fill_thread(store.thread(str(number)), 12) for number in range(barrier.parties)]

    def make_blocking_callback(result):
        def wait_at_barrier(*_):
            barrier.wait()
            assert threads[0].revision() == 1
            return result

        return wait_at_barrier

    class BlockingMetadata:
        get = set = delete = staticmethod(make_blocking_callback(None))

    strategy = {
        "summarize": summarize_oldest(make_blocking_callback("Parcels."), max_input_tokens=10_000),
        "strategy": make_blocking_callback(None),
        "composed": blocking.compose(make_blocking_callback(None), threadstore.evict_oldest()),
    }.get(callback)
    hooks = (
        {"before_compact": make_blocking_callback(True), "before_send": make_blocking_callback(None)}
        if callback == "hook"
        else {}
    )
    compactor = Compactor.for_model(500, 50, strategy, strategy_key="test", **hooks)

    def run_turn(thread):
        if callback == "metadata":
            return compactor.fit([make_user_message("Hi")], BlockingMetadata()).messages
        return compactor.call(thread, make_blocking_callback("Fine.") if callback == "send" else len)

    with ThreadPoolExecutor(barrier.parties) as pool:
        assert all(pool.map(run_turn, threads))
    assert not barrier.broken
    assert [record.error for record in Compactor.compactions(threads[0]) if record.error] == []


def test_send_and_hooks_run_in_the_calling_thread(thread):
    os_threads = set()

    def record_os_thread(_):
        os_threads.add(threading.current_thread())
        return ["chunk"]

    compactor = Compactor(500, on_compact=record_os_thread)
    compactor.call(fill_thread(thread), record_os_thread, on_event=record_os_thread)
    assert list(compactor.stream(thread=thread, send=record_os_thread)) == ["chunk"]
    assert os_threads == {threading.current_thread()}


def test_hook_can_use_the_store_during_background_compaction(thread):
    revisions = []
    compactor = Compactor(3000, prepare_at=0.3, on_compact=lambda _: revisions.append(thread.revision()))
    assert compactor.context(fill_thread(thread)).compaction is None
    compactor.wait()
    assert revisions == [1]


def test_call_that_would_deadlock_is_rejected(thread):
    async def load_on_event_loop(_):
        thread.load()

    with pytest.raises(InvalidArgument, match="own event loop"):
        Compactor(500).call(fill_thread(thread), load_on_event_loop)
    compactor = Compactor(400, before_compact=lambda _: compactor.context(thread))
    with pytest.raises(Conflict, match="peek"):
        compactor.context(thread)


def test_in_memory_list_stores_checkpoints_in_blocking_metadata(thread):
    compactor, messages = Compactor(500), [make_user_message(f"{number} {FILLER}") for number in range(30)]
    assert compactor.fit(messages, thread.metadata).compaction
    assert compactor.context(blocking.InMemory(messages, thread.metadata)).from_checkpoint


@pytest.mark.parametrize("exit_method", ["close", "interrupt"])
def test_stream_is_lazy_and_is_closed_on_early_exit(thread, exit_method):
    send_calls, closed = [], threading.Event()

    def send(_):
        try:
            send_calls.append(1)
            yield "first"
            raise KeyboardInterrupt
        finally:
            closed.set()

    chunks = Compactor(500).stream(fill_thread(thread), send)
    assert (send_calls[:], next(chunks), send_calls) == ([], "first", [1])
    if exit_method == "close":
        chunks.close()
    else:
        with pytest.raises(KeyboardInterrupt):
            next(chunks)
    assert closed.wait(TIMEOUT_SECONDS)
    assert thread.revision() == 1


def test_forked_child_works_or_raises_unavailable_and_open_resources_do_not_block_exit(url, tmp_path):
    output_lines = run_script(
        """
        import logging, os, sys, threading, warnings
        from threadstore import Unavailable, summarize_oldest
        from threadstore.integrations.blocking import Compactor, Store

        warnings.filterwarnings("ignore", ".*multi-threaded")
        message = {"role": "user", "content": "parcel " * 50}
        store, unopened = Store(sys.argv[1]).open(), Store(sys.argv[2])
        thread = store.thread("a")
        thread.append(*[message] * 30)
        if os.fork() == 0:
            try:
                print(len(thread.load()))
            except Unavailable as error:
                print(error)
            store.close()
            with unopened:
                print(unopened.thread("a").append(message).revision)
            sys.exit()
        os.wait()
        print(thread.append(message).revision)

        unfinished = thread.iterate()
        next(unfinished)
        unresponsive_strategy = summarize_oldest(lambda request: threading.Event().wait(), timeout=0.05)
        logging.disable()
        print(Compactor(500, unresponsive_strategy).context(thread).compaction.error)
        """,
        url,
        # SQLite's locks do not survive a fork, so the store rejects a file that the parent has open.
        str(tmp_path / "other.db") if url.startswith("sqlite") else url,
    )
    assert "after forking" in output_lines[0] if url.startswith("sqlite") else output_lines[0] == "30"
    assert output_lines[1:3] == (["1", "2"] if url.startswith("sqlite") else ["2", "3"])
    assert "did not answer" in output_lines[3]


def test_child_exit_does_not_close_the_parents_connections(postgres_url):
    output_lines = run_script(
        """
        import os, sys, warnings
        from threadstore.integrations.blocking import Store

        warnings.filterwarnings("ignore", ".*multi-threaded")
        message = {"role": "user", "content": "parcel"}
        store = Store(sys.argv[1], timeout=10).open()
        thread = store.thread("a")
        for write_count, should_close in [(0, 0), (0, 1), (1, 0), (1, 1)]:
            thread.append(message)
            if os.fork() == 0:
                thread.append(*[message] * write_count)
                if should_close:
                    store.close()
                sys.exit()
            os.wait()
        print(thread.append(message).revision)
        """,
        postgres_url,
    )
    assert output_lines == ["7"]
