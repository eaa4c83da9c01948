"""The thread listing and search routes."""

from tests.support.chats import make_user_message

THREAD_PATH = "/threads/support-42"


async def test_threads_are_listed_and_searched(api, store, thread):
    await store.thread("other").append(make_user_message("a walrus"))
    await thread.append(make_user_message("another walrus"))
    await api.patch(THREAD_PATH, json={"title": "Animals"})
    first_page = (await api.get("/threads", params={"limit": 1})).json()
    second_page = (await api.get("/threads", params={"cursor": first_page["next"]})).json()
    assert [(info["id"], info["title"]) for info in first_page["threads"] + second_page["threads"]] == [
        ("support-42", "Animals"),
        ("other", None),
    ]
    assert len((await api.get("/search?q=walrus")).json()["hits"]) == 2
    [hit] = (await api.get(f"{THREAD_PATH}/search?q=walrus")).json()["hits"]
    assert hit["message"]["data"] == make_user_message("another walrus")


async def test_threads_are_found_by_a_part_of_their_id(api, store):
    for thread_id in ("Orders/1", "orders/2", "100%", "other"):
        await store.thread(thread_id).append(make_user_message("Hello"))
    for text, expected_ids in {"ORDERS/": ["Orders/1", "orders/2"], "%": ["100%"], "_": []}.items():
        page = (await api.get("/threads", params={"id_contains": text})).json()
        assert sorted(info["id"] for info in page["threads"]) == expected_ids
