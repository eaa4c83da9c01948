"""Every route of the HTTP API refuses the query parameters that it does not use."""

import httpx
from fastapi import Depends, FastAPI, Request
from fastapi.security import APIKeyQuery

from tests.server.api.test_owners import iterate_requests
from tests.support.chats import make_user_message
from threadstore import Store
from threadstore.server import threads_router


async def test_every_route_names_an_unknown_parameter(api, host_app, store):
    thread = store.thread("t")
    await thread.append(make_user_message("Hello"))
    for method, path, body in iterate_requests(host_app):
        response = await api.request(method, path.partition("?")[0] + "?befroe=1", json=body)
        assert (response.status_code, "'befroe'" in response.text) == (400, True), (method, path)
    assert await thread.revision() == 1
    assert "limit" in (await api.get("/threads?limt=1")).json()["detail"]


async def test_parameters_of_the_host_applications_dependencies_are_accepted():
    async def get_owner(request: Request):
        return request.query_params["user"]

    async def check_region(region: str):
        pass

    async with Store(":memory:") as store:
        app, dependencies = FastAPI(), [Depends(APIKeyQuery(name="key")), Depends(check_region)]
        app.include_router(threads_router(store, get_owner), dependencies=dependencies)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as http:
            assert (await http.get("/threads?user=ann&key=k&region=eu&limit=1")).status_code == 200
            assert (await http.get("/threads?user=ann&key=k&region=eu&other=1")).status_code == 400
