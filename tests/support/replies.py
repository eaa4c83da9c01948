"""Accumulate scripted chunks, directly or after an official client has parsed them."""

import asyncio
import copy

from tests.support.chats import make_user_message
from tests.support.model_server import ModelServer
from tests.support.provider_clients import convert_message, open_client, send_request
from threadstore import Compactor, ReplyAccumulator


def accumulate_chunks(chunks):
    """Return the reply of `chunks`. Reading it after every chunk must change neither it nor the chunks."""
    original_chunks, accumulator = copy.deepcopy(chunks), ReplyAccumulator()
    for chunk in chunks:
        accumulator.add_chunk(chunk)
        accumulator.build_reply()
    assert chunks == original_chunks
    return accumulator.build_reply()


async def accumulate_with_client(name, chunks):
    """Stream `chunks` through a blocking client, and send a view of the reply. Return reply and request."""
    question, accumulator = convert_message(name, make_user_message("Question")), ReplyAccumulator()

    def read_stream(client):
        stream = send_request(name, client, [question], stream=True)
        for chunk in stream["stream"] if name == "bedrock" else stream:
            accumulator.add_chunk(chunk)

    with ModelServer() as model:
        model.chunks = chunks
        async with open_client(name, model.url) as client:
            await asyncio.to_thread(read_stream, client)
            view = await Compactor(None).fit([question, *accumulator.build_reply().messages])
            await asyncio.to_thread(send_request, name, client, view.messages, stream=False)
    return accumulator.build_reply(), model.accepted[-1]
