"""Schemathesis fuzzing of the chat routes."""

import pytest

from tests.support.servers import run_schemathesis

# Most generated headers are valid and name one thread, so that requests match stored messages and reach
# the upstream.
SCHEMATHESIS_CONFIG = """
[dictionaries]
threads.values = ["a:b"]
strategies.values = ["evict", "clear,summarize"]
budgets.values = [500, 100000]
[parameters]
"header.X-Thread-Id" = { dictionary = "threads", probability = 0.8 }
"header.X-Strategy" = { dictionary = "strategies", probability = 0.8 }
"header.X-Max-Tokens" = { dictionary = "budgets", probability = 0.8 }
"""


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


async def test_schemathesis_finds_no_server_error_in_the_chat_routes(chat, upstream, tmp_path):
    upstream.requires_paired_tool_calls = False
    report = await run_schemathesis(
        str(chat.http.base_url).removesuffix("/v1/"),
        SCHEMATHESIS_CONFIG,
        tmp_path,
        f"-HAuthorization: Bearer {chat.token}",
        *("--include-tag=chat", "--max-examples=60", "--checks=not_a_server_error"),
    )
    assert "Tested: 3" in report
    assert len(upstream.requests) >= 5
