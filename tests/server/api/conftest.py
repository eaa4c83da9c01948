"""`api` is a client of a host application that has no exception handlers and authenticates by a header."""

from typing import Annotated

import httpx
import pytest
from fastapi import FastAPI, Header

from tests.support.chats import ScriptedSummarizer
from threadstore import Compactor, summarize_oldest
from threadstore.server import DEFAULT_OWNER, threads_router


async def get_owner(x_user: Annotated[str | None, Header(include_in_schema=False)] = None):
    return DEFAULT_OWNER if x_user == "operator" else x_user


@pytest.fixture
def summarizer():
    return ScriptedSummarizer()


@pytest.fixture
def compactor(summarizer):
    return Compactor(1000, summarize_oldest(summarizer))


@pytest.fixture
def host_app(store, compactor):
    app = FastAPI()
    app.include_router(
        threads_router(store, get_owner, compactor=compactor, max_body_bytes=10**6), prefix="/api"
    )
    return app


@pytest.fixture
async def api(host_app):
    """A client authenticated as the owner of the `store` and `thread` fixtures."""
    transport, headers = httpx.ASGITransport(host_app), {"X-User": "operator"}
    async with httpx.AsyncClient(
        transport=transport, base_url="http://127.0.0.1/api", headers=headers
    ) as client:
        yield client
