"""The example chat application, started by its start.py, and one Chromium for the tests of a module."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from base64 import b64encode
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urljoin

import pytest
import pytest_asyncio
from itsdangerous import TimestampSigner

from tests.support.browser import launch_browser
from tests.support.model_server import ModelServer
from threadstore import Store

START_SCRIPT = Path(__file__).parents[2] / "docs" / "examples" / "chat_app" / "start.py"
SECRET = "the session key of the shared server"
_user_numbers = itertools.count()


class PausableModel(ModelServer):
    """Streams the texts given to `set_reply`. While `resume` is clear, it waits after the first one."""

    def __init__(self):
        super().__init__()
        self.resume = threading.Event()
        self._request_state = threading.local()
        self.before_write = self._wait_after_first_chunk

    def _wait_after_first_chunk(self):
        # Each request has its own thread, whose first write is the headers.
        self._request_state.write_count = getattr(self._request_state, "write_count", 0) + 1
        if self._request_state.write_count == 3:
            self.resume.wait()

    def set_reply(self, *texts, is_paused=False):
        usage = {"prompt_tokens": 30, "completion_tokens": 7}
        choices = [{"index": 0, "delta": {"role": "assistant", "content": text}} for text in texts]
        choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
        self.chunks = [{"object": "chat.completion.chunk", "choices": [choice]} for choice in choices]
        self.chunks[-1]["usage"] = usage
        (self.resume.clear if is_paused else self.resume.set)()

    def list_chat_requests(self):
        """Return the messages of each request for a reply. Titles and summaries are not streamed."""
        return [body["messages"] for body in self.accepted if body.get("stream")]


@contextmanager
def _run_chat_app(working_directory, **variables):
    environment = {name: value for name, value in os.environ.items() if not re.match("CHAT_|OPENAI_", name)}
    log_path = working_directory / f"server-{time.monotonic_ns()}.log"
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            [sys.executable, START_SCRIPT, "--port", "0"],
            cwd=working_directory,
            env=environment | variables,
            stderr=log,
        ) as process,
    ):
        try:
            deadline = time.monotonic() + 60
            while not (match := re.search(r"running on (\S+) ", log_path.read_text())):
                assert process.poll() is None, log_path.read_text()
                assert time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.05)
            yield match[1]
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def run_chat_app():
    """A context manager of a working directory and environment variables, which yields the server's URL."""
    return _run_chat_app


@pytest.fixture(scope="module")
def shared_model():
    with PausableModel() as model:
        yield model


@pytest.fixture
def model(shared_model):
    shared_model.accepted.clear()
    shared_model.refused.clear()
    shared_model.window = 10**6
    shared_model.text = "A generated title"
    shared_model.set_reply("First reply.")
    yield shared_model
    shared_model.resume.set()


@pytest.fixture(scope="module")
def database_path(tmp_path_factory, sqlite_template):
    return shutil.copyfile(sqlite_template, tmp_path_factory.mktemp("chat_app") / "chat.db")


@pytest_asyncio.fixture(loop_scope="module")
async def user_store(database_path, user):
    async with Store(str(database_path)) as store:
        yield store.scoped(user)


@pytest.fixture(scope="module")
def server_url(database_path, shared_model):
    variables = {
        "OPENAI_BASE_URL": f"{shared_model.url}/v1",
        "CHAT_MAX_TOKENS": "4000",
        "CHAT_SECRET": SECRET,
    }
    with _run_chat_app(database_path.parent, **variables) as url:
        yield url


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_pages():
    """Two pages with separate cookies. Tests reuse them, because a new one costs about a CPU-second."""
    async with launch_browser() as browser:
        yield [await browser.new_page(), await browser.new_page()]


@pytest.fixture
def user():
    return f"user{next(_user_numbers)}"


@pytest_asyncio.fixture(loop_scope="module")
async def open_device(shared_pages):
    """Return a function that opens the application in an unused page, signed in if it gets a `user`.

    The test fails if a page has a script error or a CSP violation, or sends a request to another origin.
    """
    unused_pages, listeners, violations = shared_pages.copy(), [], []

    async def open_page(url, user=None, width=1280, color_scheme="light"):
        page = unused_pages.pop(0)
        for event_name, listener in {
            "pageerror": lambda error: violations.append(error),
            "console": lambda entry: "Security Policy" in entry.text and violations.append(entry.text),
            "request": lambda request: request.url.startswith(url) or violations.append(request.url),
        }.items():
            page.on(event_name, listener)
            listeners.append((page, event_name, listener))
        await page.context.clear_cookies()
        if user:
            # Signing the cookie here avoids two slow password hashes per test.
            session = TimestampSigner(SECRET).sign(b64encode(json.dumps({"user": user}).encode()))
            await page.context.add_cookies([{"name": "session", "value": session.decode(), "url": url}])
        await page.set_viewport_size({"width": width, "height": 720})
        await page.emulate_media(color_scheme=color_scheme)
        await page.goto(url)
        return page

    yield open_page
    for page, event_name, listener in listeners:
        page.remove_listener(event_name, listener)
    for page in shared_pages[: len(shared_pages) - len(unused_pages)]:
        await page.unroute_all()
        # Unlike about:blank, a document of the same site keeps its renderer process for the next test.
        await page.route("**/blank", lambda route: route.fulfill(content_type="text/html"), times=1)
        await page.goto(urljoin(page.url, "/blank"))
    assert violations == []


@pytest_asyncio.fixture(loop_scope="module")
async def page(open_device, server_url, user, model):
    return await open_device(server_url, user)
