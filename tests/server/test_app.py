"""Creation of the application, and inclusion of its routers in another one."""

import subprocess
import sys

import httpx
import pytest
from fastapi import FastAPI

from tests.support.chats import make_user_message
from tests.support.servers import run_test_server
from threadstore import InvalidArgument, Store
from threadstore.server import inspector_router, threads_router
from threadstore.server.app import create_app


async def test_routers_work_in_a_mounted_app_under_a_parameterized_prefix(sqlite_url):
    def get_team(team: str):
        return team

    async with Store(sqlite_url) as store:
        await store.scoped("50%2F").thread("a/b").append(make_user_message("Hello"))
        inner_app, outer_app = FastAPI(), FastAPI()
        inner_app.include_router(threads_router(store, get_team), prefix="/{team}/v1")
        inner_app.include_router(inspector_router(), prefix="/{team}")
        outer_app.mount("/teams", inner_app)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(outer_app), base_url="http://app") as http:
            thread_path = "/teams/50%252F/v1/threads/a%2Fb"
            assert (await http.get(f"{thread_path}/view")).json()["messages"] == [make_user_message("Hello")]
            assert "compactor" in (await http.post(f"{thread_path}/compactions", json={})).json()["detail"]
            page = await http.get("/teams/sales/")
            assert page.headers["Content-Security-Policy"].startswith("default-src 'none'")
            assert (await http.get("/teams/sales/inspector/main.js")).status_code == 200
            assert (await http.get("/teams/sales/inspector/__init__.py")).status_code == 404


def test_import_error_names_the_missing_extra():
    code = "import sys; sys.modules['fastapi'] = None; import threadstore.server"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'threadstore[server]'" in run.stderr


async def test_only_chat_requires_an_upstream():
    app = create_app(Store(":memory:"), tokens={"t": "alice"}, max_tokens=500)
    headers = {"Authorization": "Bearer t", "X-Thread-Id": "t"}
    async with run_test_server(app) as url, httpx.AsyncClient(base_url=f"{url}/v1", headers=headers) as http:
        strategies = ["evict", "clear", "truncate", "strip-media"]
        expected = {"chat": False, "max_tokens": 500, "strategy": "evict", "strategies": strategies}
        assert (await http.get("/config")).json() == expected
        assert (await http.get("/threads")).status_code == 200
        response = await http.post("/chat/completions", json={"messages": [make_user_message("a")]})
        assert (response.status_code, "--upstream" in response.text) == (404, True)


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"tokens": {}}, "at least one token"),
        ({"tokens": {"": "alice"}}, "not empty"),
        ({"tokens": {"t": None}}, "owner must be a string"),
        ({"upstream": "127.0.0.1/v1"}, "base URL"),
        ({"upstream": "http://me:pw@127.0.0.1/v1"}, "password"),
        ({"upstream": "http://127.0.0.1/v1", "upstream_key": "a\nb"}, "upstream key"),
        ({"strategy": "summarize"}, "need an upstream"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_create_app_rejects_invalid_arguments(options, expected_text):
    with pytest.raises(InvalidArgument, match=expected_text):
        create_app(Store(":memory:"), **{"tokens": {"t": "alice"}} | options)
