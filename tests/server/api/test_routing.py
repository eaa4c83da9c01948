"""What every route shares: path ids, If-Match, request bodies and problem details."""

from urllib.parse import quote

from tests.support.chats import make_user_message
from tests.support.servers import make_messages_body
from threadstore import Message

THREAD_PATH = "/threads/support-42"
JSON_HEADERS = {"Content-Type": "application/json"}


async def test_any_id_is_a_valid_path_parameter(api, store):
    ids = [
        "a/b",
        "a%2Fb",
        "a/messages",
        "/",
        "a/",
        "x:y",
        "50%",
        "a.b",
        ".",
        "..",
        "@.",
        "../..",
        "é 日本?#+",
        "a\n",
    ]
    for id in ids:
        segment = f"@{id}" if id in (".", "..") else quote(id, safe="")
        await api.post(
            f"/threads/{segment}/messages", json={"messages": [{"id": id, "data": make_user_message(id)}]}
        )
        await api.put(f"/metadata/{segment}/{segment}", json={"value": id})
        assert (await api.get(f"/threads/{segment}")).json()["id"] == id
        assert (await api.get(f"/threads/{segment}/messages/{segment}")).json()["message"][
            "data"
        ] == make_user_message(id)
        assert await store.metadata.get(id, id) == id
    assert {info.id for info in await store.threads()} == set(ids)
    assert (await api.get("/threads/%FF")).status_code == 400


async def test_every_write_checks_if_match(api, thread):
    await thread.append(Message(make_user_message("one"), "m"))
    stale_etag = (await api.get(THREAD_PATH)).headers["ETag"]
    response_headers = (
        await api.post(
            f"{THREAD_PATH}/messages",
            json=make_messages_body(make_user_message("two")),
            headers={"If-Match": stale_etag},
        )
    ).headers
    etag = response_headers["ETag"]
    assert stale_etag != etag == (await api.get(THREAD_PATH)).headers["ETag"]
    for method, route, body in [
        ("POST", "/messages", make_messages_body(make_user_message("x"))),
        ("PUT", "/transcript", make_messages_body()),
        ("PATCH", "/messages/m", {"data": make_user_message("x")}),
        ("PATCH", "/messages/m", {"pinned": True}),
        ("PATCH", "/messages/m", {"fields": {"a": 1}}),
        ("DELETE", "/messages/m", None),
        ("POST", "/branches", {"parent_id": "m"}),
        ("POST", "/switch", {"to": "m"}),
        ("POST", "/rewind", {"to": "m"}),
        ("POST", "/restore", {"revision": 1}),
        ("POST", "/erase", {"id": "m"}),
        ("POST", "/fork", {"id": "new"}),
        ("POST", "/compactions", {}),
        ("PATCH", "", {"title": "x"}),
        ("DELETE", "", None),
        ("PUT", "/metadata/a/b", {"value": 1}),
        ("DELETE", "/drafts/d", None),
        ("GET", "/transcript", None),
    ]:
        response = await api.request(method, THREAD_PATH + route, json=body, headers={"If-Match": stale_etag})
        assert (response.status_code, response.headers["ETag"]) == (412, etag), route
    assert await thread.revision() == 2
    duplicate_id_body = {"messages": [{"id": "m", "data": make_user_message("other")}]}
    assert (
        await api.post(f"{THREAD_PATH}/messages", json=duplicate_id_body, headers={"If-Match": '"2"'})
    ).status_code == 409


async def test_invalid_requests_return_problem_details_and_write_nothing(api, store):
    async def generate_infinite_body():
        while True:
            yield b" " * 10**5

    for content, headers, status, expected_detail in [
        ("{", JSON_HEADERS, 400, "not valid JSON"),
        (b'"\xff"', JSON_HEADERS, 400, "not valid JSON"),
        ("[" * 10**5, JSON_HEADERS, 400, "nested"),
        ('{"messages": [{"data": {"a": NaN}}]}', JSON_HEADERS, 400, "NaN"),
        ('{"messages": [{"data": {"a": 1e999}}]}', JSON_HEADERS, 400, "1e999"),
        ('{"messages": [{"role": "user"}]}', JSON_HEADERS, 422, "`role`"),
        ('{"\\ud800": 1}', JSON_HEADERS, 422, "does not match"),
        ('{"messages": [{"data": {}, "id": "\\ud800"}]}', JSON_HEADERS, 422, "surrogate"),
        ('{"messages": []}', {"Content-Type": "text/plain"}, 415, "application/json"),
        ('{"messages": []}', JSON_HEADERS | {"If-Match": "seven"}, 400, "If-Match"),
        (" " * (10**6 + 1), JSON_HEADERS, 413, "1,000,000"),
        (generate_infinite_body(), JSON_HEADERS, 413, "1,000,000"),
    ]:
        response = await api.post(f"{THREAD_PATH}/messages", content=content, headers=headers)
        assert response.headers["Content-Type"] == "application/problem+json"
        assert response.status_code == response.json()["status"] == status
        assert expected_detail in response.json()["detail"]
    assert "limit" in (await api.get("/threads?limit=0")).json()["detail"]
    assert not await store.threads()


async def test_database_error_cause_is_logged_and_not_returned(api, store, caplog):
    await store.close()
    response = await api.get("/threads")
    assert response.status_code == 503
    assert "log has the cause" in response.json()["detail"]
    assert "A request failed" in caplog.text
