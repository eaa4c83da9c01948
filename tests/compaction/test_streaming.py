import asyncio
import threading
from contextlib import aclosing

import pytest

from tests.support.chats import make_assistant_message, make_turns, make_user_message
from tests.support.model_server import ModelServer, count_tokens
from tests.support.provider_clients import convert_message, open_client, send_request
from threadstore import Compactor, InMemory, InvalidArgument
from threadstore.streams.accumulator import ReplyAccumulator

# google-genai subclasses an aiohttp class that discourages it.
pytestmark = pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession")

NATIVE_CLIENTS = ["gemini", "gemini-async", "bedrock", "ollama", "ollama-async"]
QUESTION = InMemory([make_user_message("Question")])


def make_history(name):
    return [convert_message(name, message) for message in [*make_turns(20), make_user_message("Question")]]


@pytest.mark.parametrize("overflows_in_stream", [False, True], ids=["http-error", "stream-error"])
@pytest.mark.parametrize("name", [*NATIVE_CLIENTS, "chat", "responses-async", "anthropic"])
async def test_stream_recovers_from_overflow_and_yields_one_reply(name, overflows_in_stream):
    accumulator, chunks = ReplyAccumulator(), []
    with ModelServer(window=1500) as model:
        model.overflows_in_stream = overflows_in_stream
        async with open_client(name, model.url) as client:
            async for chunk in Compactor(None).stream(
                InMemory(make_history(name)),
                lambda messages: send_request(name, client, messages, stream=True),
            ):
                accumulator.add_chunk(chunk)
                chunks.append(chunk)
    reply = accumulator.build_reply()
    assert (len(model.refused), len(model.accepted), reply.ending) == (1, 1, "complete")
    assert reply.usage.prompt_tokens == count_tokens(model.accepted[0])
    assert "resp_0" not in str(chunks)
    assert str(chunks).count("messageStart") == (name == "bedrock")
    if name in NATIVE_CLIENTS:
        assert reply.messages == [convert_message(name, make_assistant_message(model.text))]


@pytest.mark.parametrize("name", NATIVE_CLIENTS)
async def test_call_recovers_from_overflow_and_calibrates(name, thread):
    await thread.append(*make_history(name))
    compactor = Compactor(None)
    with ModelServer(window=1500) as model:
        async with open_client(name, model.url) as client:
            await compactor.call(thread, lambda messages: send_request(name, client, messages, stream=False))
    assert len(model.refused) == 1
    assert (await compactor.peek(thread)).tokens == pytest.approx(count_tokens(model.accepted[0]), abs=1)


async def test_boto3_never_blocks_the_event_loop():
    loop, loop_responses = asyncio.get_running_loop(), []

    def wait_for_loop():
        responded = threading.Event()
        loop.call_soon_threadsafe(responded.set)
        loop_responses.append(responded.wait(2))

    with ModelServer() as model:
        # The delay lets the client reach its blocking read first.
        model.before_write = lambda: (threading.Event().wait(0.02), wait_for_loop())
        async with open_client("bedrock", model.url) as client:
            stream = Compactor(None).stream(
                InMemory(make_history("bedrock")),
                lambda messages: asyncio.to_thread(send_request, "bedrock", client, messages, stream=True),
            )
            assert len([chunk async for chunk in stream]) == 6
    assert loop_responses == [True] * 8


async def test_cancellation_does_not_wait_for_a_blocking_call_and_closes_the_stream():
    blocked, released, closed = threading.Event(), threading.Event(), threading.Event()

    def block_until_released():
        blocked.set()
        released.wait(10)

    class BlockingStream:
        close = closed.set

        def __iter__(self):
            block_until_released()
            yield "chunk"

    def send(messages):
        return {"stream": BlockingStream()}

    task = asyncio.ensure_future(anext(Compactor(None).stream(QUESTION, send)))
    await asyncio.to_thread(blocked.wait, 10)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert not closed.is_set()
    released.set()
    assert await asyncio.to_thread(closed.wait, 10)


async def test_send_is_called_on_the_event_loop():
    def send(messages):
        return iter([asyncio.get_running_loop()])

    assert [chunk async for chunk in Compactor(None).stream(QUESTION, send)] == [asyncio.get_running_loop()]


async def test_closing_early_closes_a_blocking_generator():
    closed = threading.Event()

    def send(messages):
        try:
            yield from range(3)
        finally:
            closed.set()

    async with aclosing(Compactor(None).stream(QUESTION, send)) as stream:
        assert await anext(stream) == 0
    assert closed.is_set()


async def test_error_chunk_is_recovered_only_if_it_is_an_overflow():
    def make_chunks(error_text):
        return [{"type": "start"}, {"type": "start-step"}, {"type": "error", "errorText": error_text}]

    attempts = iter(
        [make_chunks("prompt is too long: 2000 tokens > 1500 maximum"), make_chunks("Overloaded.")]
    )
    stream = Compactor(None).stream(InMemory(make_history("chat")), lambda messages: iter(next(attempts)))
    assert [chunk async for chunk in stream] == make_chunks("Overloaded.")


async def test_other_exception_follows_the_withheld_chunks():
    async def send(messages):
        yield {"type": "response.created"}
        raise ConnectionError

    stream = Compactor(None).stream(QUESTION, send)
    assert await anext(stream) == {"type": "response.created"}
    with pytest.raises(ConnectionError):
        await anext(stream)


async def test_usage_of_server_tools_does_not_calibrate(thread):
    await thread.append(*make_history("chat"))
    compactor = Compactor(100_000)
    estimated_tokens = (await compactor.peek(thread)).tokens
    chunks = [{"choices": [{"delta": {"executed_tools": [{}]}}]}, {"usage": {"prompt_tokens": 30_000}}]
    assert [chunk async for chunk in compactor.stream(thread, lambda messages: iter(chunks))] == chunks
    assert (await compactor.peek(thread)).tokens == estimated_tokens


@pytest.mark.parametrize("name", ["bedrock", "ollama"])
async def test_complete_response_is_not_a_stream(name):
    with ModelServer() as model:
        async with open_client(name, model.url) as client:
            stream = Compactor(None).stream(
                InMemory(make_history(name)),
                lambda messages: send_request(name, client, messages, stream=False),
            )
            with pytest.raises(InvalidArgument, match="stream=True"):
                await anext(stream)
