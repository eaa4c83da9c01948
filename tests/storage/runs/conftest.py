"""Fixtures for tests of runs. Two stores on one database share no run state, as in two processes."""

import pytest

from threadstore import Store


@pytest.fixture
async def store(url):
    async with Store(url, grace_period=0) as store:
        yield store


@pytest.fixture
async def remote_store(url):
    async with Store(url, grace_period=0) as store:
        yield store


@pytest.fixture
def remote_thread(remote_store, thread):
    return remote_store.thread(thread.id)
