"""The revision, version, rewind, restore and erase routes."""

from tests.support.chats import load_transcript, make_user_message
from threadstore import Message

THREAD_PATH = "/threads/support-42"


async def test_history_routes_edit_fork_rewind_erase_and_restore(api, store, thread):
    await thread.append(*(Message(make_user_message(id), id) for id in "abcd"))
    for change in ({"pinned": True}, {"fields": {"liked": True}}, {"data": make_user_message("edited")}):
        await api.patch(f"{THREAD_PATH}/messages/a", json=change)
    assert await thread.get("a") == Message(make_user_message("edited"), "a", True, {"liked": True})
    versions = (await api.get(f"{THREAD_PATH}/messages/a/versions")).json()["messages"]
    assert [versions[0]["data"], versions[-1]["data"]] == [
        make_user_message("a"),
        make_user_message("edited"),
    ]

    assert (await api.post(f"{THREAD_PATH}/fork", json={"id": "copy", "at": "b"})).json()[
        "message_count"
    ] == 2
    await api.post(f"{THREAD_PATH}/rewind", json={"to": "c"})
    await api.delete(f"{THREAD_PATH}/messages/c")
    await api.post(f"{THREAD_PATH}/erase", json={"id": "b"})
    assert (
        await load_transcript(thread)
        == await load_transcript(store.thread("copy"))
        == [make_user_message("edited")]
    )
    earlier = (await api.get(f"{THREAD_PATH}/transcript", params={"at": 1})).json()
    assert [message["id"] for message in earlier["messages"]] == list("acd")
    await api.post(f"{THREAD_PATH}/restore", json={"revision": 1})
    assert await load_transcript(thread) == list(map(make_user_message, "acd"))
    assert (await api.get(f"{THREAD_PATH}/revisions")).json()["revisions"][0][
        "revision"
    ] == await thread.revision()
    assert [(await api.delete(THREAD_PATH)).status_code for _ in range(2)] == [204, 404]
