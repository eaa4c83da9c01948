"""`chat` is a client of the server, which runs on a loopback socket and calls the scripted `upstream`."""

import httpx
import pytest
from openai import AsyncOpenAI

from tests.support.servers import run_test_server
from tests.support.upstream import ScriptedUpstream
from threadstore.server import DEFAULT_OWNER, create_app


@pytest.fixture
async def upstream():
    upstream = ScriptedUpstream()
    async with run_test_server(upstream, lifespan="off") as base_url:
        upstream.url = f"{base_url}/v1"
        yield upstream


class ChatClient:
    """Sends requests for the thread of the `thread` fixture, through httpx or through the OpenAI SDK."""

    token = "client-token"
    upstream_key = "sk-upstream/secret"

    def __init__(self, http):
        self.http = http
        self.openai = AsyncOpenAI(
            base_url=f"{http.base_url}", api_key=self.token, default_headers={"X-Thread-Id": "support-42"}
        )

    def _build_request(self, messages, mode=None, headers=None, **body):
        headers = {
            "X-Thread-Id": "support-42",
            **({"X-Thread-Mode": mode} if mode else {}),
            **(headers or {}),
        }
        return {"json": {"model": "m", "messages": list(messages), **body}, "headers": headers}

    async def post_completion(self, *messages, **options):
        return await self.http.post("chat/completions", **self._build_request(messages, **options))

    def open_stream(self, *messages, **options):
        request = self._build_request(messages, stream=True, **options)
        return self.http.stream("POST", "chat/completions", **request)


@pytest.fixture
async def chat(store, upstream):
    tokens = {ChatClient.token: DEFAULT_OWNER, "alices": "alice", "bobs": "bob"}
    app = create_app(store, tokens=tokens, upstream=upstream.url, upstream_key=ChatClient.upstream_key)
    headers = {"Authorization": f"Bearer {ChatClient.token}"}
    async with (
        run_test_server(app) as url,
        httpx.AsyncClient(base_url=f"{url}/v1/", headers=headers, timeout=30) as http,
    ):
        chat = ChatClient(http)
        async with chat.openai:
            yield chat
