"""One Chromium and one complete server, with an owner for each test. Only the model is scripted."""

import itertools
import shutil
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
import pytest_asyncio
from fastapi import HTTPException, Request
from playwright.async_api import expect

from tests.support.browser import launch_browser
from tests.support.servers import run_test_server
from tests.support.upstream import ScriptedUpstream
from threadstore import Store
from threadstore.server import create_app, inspector_router, threads_router

expect.set_options(timeout=20_000)
_owner_numbers = itertools.count()


async def get_owner(request: Request):
    token = request.headers.get("Authorization", "").removeprefix("Bearer ")
    if not token.startswith("owner+"):
        raise HTTPException(401, "Unknown token.")
    return token


@pytest_asyncio.fixture(scope="package", loop_scope="session")
async def environment(tmp_path_factory, sqlite_template):
    store = Store(str(shutil.copy(sqlite_template, tmp_path_factory.mktemp("inspector"))))
    upstream = ScriptedUpstream()
    async with run_test_server(upstream, lifespan="off") as upstream_url:
        app = create_app(store, owner=get_owner, upstream=f"{upstream_url}/v1")
        # As in an application that has neither a chat endpoint nor a compactor.
        app.include_router(threads_router(store, get_owner), prefix="/debug/v1")
        app.include_router(inspector_router(), prefix="/debug")
        async with run_test_server(app) as url, launch_browser() as browser:
            page, violations = await browser.new_page(base_url=url), []
            page.on("pageerror", lambda error: violations.append(error))
            page.on(
                "console", lambda entry: "Security Policy" in entry.text and violations.append(entry.text)
            )
            page.on("request", lambda request: request.url.startswith(url) or violations.append(request.url))
            yield SimpleNamespace(store=store, upstream=upstream, page=page, violations=violations)


@pytest.fixture
def store(environment):
    """The store of this test's owner, whose name is also the token."""
    return environment.store.scoped(f"owner+{next(_owner_numbers)}")


@pytest.fixture
def upstream(environment):
    environment.upstream.__init__()
    return environment.upstream


@pytest_asyncio.fixture(loop_scope="session")
async def page(environment):
    """The shared tab. A script error, a CSP violation or a request to another host fails the test."""
    page = environment.page
    environment.violations.clear()
    await page.set_viewport_size({"width": 1280, "height": 800})
    yield page
    await page.unroute_all()
    await page.context.set_offline(False)
    # Another document of the same origin, so that Chromium reuses its renderer process.
    await page.goto("/inspector/icon.svg")
    await page.evaluate("sessionStorage.clear()")
    assert environment.violations == []


@pytest.fixture
def open_page(page, store):
    """Return a function that opens the inspector with the given URL parameters."""

    async def open_url(**params):
        await page.goto(f"/#token={store.owner}&{urlencode(params)}")
        await expect(page.locator("#transcript")).to_have_attribute("aria-busy", "false")

    return open_url
