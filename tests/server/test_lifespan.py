"""`create_lifespan`, in an application that uvicorn starts and stops."""

import asyncio

import pytest
from fastapi import FastAPI

from tests.support.chats import make_assistant_message, make_user_message
from tests.support.servers import run_test_server
from threadstore import InvalidArgument, Store
from threadstore.server import create_lifespan


async def test_store_opens_at_startup_and_shutdown_stores_partial_replies(url, migrated_database):
    store, is_started = Store(url, grace_period=0.01), asyncio.Event()

    async def generate_forever(run):
        run.set_partial_reply(lambda: make_assistant_message("Part"))
        is_started.set()
        await asyncio.Event().wait()

    async with run_test_server(FastAPI(lifespan=create_lifespan(store))):
        await store.thread("t").start_run(generate_forever, make_user_message("Hello"))
        await is_started.wait()

    async with Store(url) as reopened_store:
        _, reply = await reopened_store.thread("t").load()
    assert (reply.data["content"], reply.fields) == ("Part", {"interrupted": True})


def test_url_is_refused_in_place_of_a_store():
    with pytest.raises(InvalidArgument, match="store must be a Store, not str"):
        create_lifespan("chat.db")
