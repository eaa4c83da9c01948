"""Owner isolation. The tests iterate over the OpenAPI document, so they cover a new route automatically."""

import pytest

from tests.support.chats import make_turns, make_user_message
from tests.support.media import compute_attachment_id, make_photo, make_photo_message
from threadstore import InvalidArgument, Message, Usage
from threadstore.server import threads_router

PATH_VALUES = {"thread_id": "t", "message_id": "m", "namespace": "n", "key": "k", "run_id": "r"}
PHOTO = make_photo(1)
PATH_VALUES["attachment_id"] = compute_attachment_id(PHOTO)
BODY_VALUES = {
    "messages": [{"data": make_user_message("mine")}],
    "id": "m",
    "to": "m",
    "parent_id": "m",
    "revision": 1,
    "value": "mine",
    "fields": {},
}


def iterate_requests(host_app, *, include_watches=False):
    for path, operations in host_app.openapi()["paths"].items():
        if path.endswith("/changes") and not include_watches:
            continue  # A watch never ends. test_event_streams.py checks its isolation.
        for method, operation in operations.items():
            body = None
            if content := operation.get("requestBody", {}).get("content"):
                schema = content["application/json"]["schema"]
                body = {name: BODY_VALUES[name] for name in schema["required"]}
                body |= {name: {"mine": 1} for name in schema["properties"] if name == "fields"}
            query = "?q=walrus" if path.endswith("/search") else ""
            yield method, path.removeprefix("/api").format(**PATH_VALUES) + query, body


async def add_run(thread, text):
    await (await thread.start_run(lambda run: run.emit_event(text), run_id="r", fields={"a": text})).wait()


async def populate_store(store, compactor):
    thread = store.thread("t")
    await thread.append(*make_turns(15), Message(make_user_message("secret walrus"), "m"))
    await thread.create_branch(make_user_message("secret branch"), parent_id=None, activate=False)
    await thread.create_branch(make_photo_message(PHOTO), parent_id=None, activate=False)
    await thread.update(title="secret")
    await thread.draft("draft", make_user_message("secret"))
    await compactor.compact(thread)
    await add_run(thread, "secret")
    await store.record_usage(Usage(input_tokens=1, output_tokens=1), model="secret")
    for metadata in (store.metadata, thread.metadata):
        await metadata.set("n", "k", "secret")


async def read_all_routes(api, host_app, owner):
    get_paths = [path for method, path, _ in iterate_requests(host_app) if method == "get"]
    return [(path, (await api.get(path, headers={"X-User": owner})).text) for path in get_paths]


@pytest.mark.parametrize(
    ("data_owner", "other_owner"), [("ann", "bob"), ("operator", "bob"), ("ann", "operator")]
)
async def test_no_route_accesses_another_owners_data(
    api, host_app, store, compactor, data_owner, other_owner
):
    stores = {name: store if name == "operator" else store.scoped(name) for name in (data_owner, other_owner)}
    empty_responses = await read_all_routes(api, host_app, other_owner)
    await populate_store(stores[data_owner], compactor)
    populated_responses = await read_all_routes(api, host_app, data_owner)
    assert await read_all_routes(api, host_app, other_owner) == empty_responses
    assert all(
        populated != empty for populated, empty in zip(populated_responses, empty_responses, strict=True)
    )

    for method, path, body in iterate_requests(host_app):
        # The other owner has data with the same ids, so that each of its requests succeeds.
        await stores[other_owner].delete_all()
        await stores[other_owner].thread("t").append(Message(make_user_message("my walrus"), "m"))
        await stores[other_owner].thread("t").metadata.set("n", "k", "mine")
        await stores[other_owner].metadata.set("n", "k", "mine")
        if "/attachments" in path:
            await stores[other_owner].thread("t").append(make_photo_message(PHOTO))
        if "/runs" in path:
            await add_run(stores[other_owner].thread("t"), "mine")
        response = await api.request(method, path, json=body, headers={"X-User": other_owner})
        assert response.is_success, path
        assert "secret" not in response.text
    assert await read_all_routes(api, host_app, data_owner) == populated_responses


@pytest.mark.parametrize("headers", [{}, {"X-User": ""}])
async def test_every_route_returns_401_if_the_owner_dependency_returns_no_name(api, host_app, headers):
    del api.headers["X-User"]
    for method, path, _ in iterate_requests(host_app, include_watches=True):
        assert (await api.request(method, path, content="{", headers=headers)).status_code == 401


@pytest.mark.parametrize("owner", [None, "ann"])
async def test_owner_must_be_callable(store, owner):
    with pytest.raises(InvalidArgument, match="dependency"):
        threads_router(store, owner)
