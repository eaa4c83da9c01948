"""The transcript and message routes."""

import json

from tests.support.chats import load_transcript, make_assistant_message, make_turns, make_user_message
from tests.support.servers import make_messages_body
from threadstore import Message
from threadstore.server.etags import format_etag

THREAD_PATH = "/threads/support-42"
JSON_HEADERS = {"Content-Type": "application/json"}


async def test_messages_round_trip_losslessly(api, thread):
    unusual_message = {
        "z": 10**40,
        "role": "user",
        "content": "a\0b \ud800 é",
        "\udfff": [1.0, -0.0, 1e300, None],
        "a": {},
    }
    for message in (unusual_message, {"role": "user", "content": "plain", "n": -(10**30), "x": 1.0}):
        await api.put(
            f"{THREAD_PATH}/transcript", content=json.dumps(make_messages_body(message)), headers=JSON_HEADERS
        )
        assert repr(await load_transcript(thread)) == repr([message])
        for route in ("transcript", "messages", "excerpt"):
            assert repr((await api.get(f"{THREAD_PATH}/{route}")).json()["messages"][0]["data"]) == repr(
                message
            )


async def test_long_transcript_is_streamed_completely_and_can_be_saved_unchanged(api, thread):
    history = [*make_turns(500, size=2), make_user_message("\ud800")]
    await thread.append(*history)
    response = await api.get(f"{THREAD_PATH}/transcript")
    assert [message["data"] for message in response.json()["messages"]] == history
    assert (response.headers["etag"], response.headers["cache-control"]) == (
        format_etag(await thread.get_revision_token()),
        "no-store",
    )
    saved = await api.put(f"{THREAD_PATH}/transcript", content=response.content, headers=JSON_HEADERS)
    assert saved.json()["revision"] == 1


async def test_saving_a_loaded_transcript_requires_its_current_revision(api, thread):
    await thread.append(
        Message(make_user_message("one"), pinned=True, fields={"a": 1}), make_assistant_message("two")
    )
    loaded = (await api.get(f"{THREAD_PATH}/transcript")).json()
    assert (await api.put(f"{THREAD_PATH}/transcript", json=loaded)).json()["revision"] == 1
    page = (await api.get(f"{THREAD_PATH}/messages", params={"limit": 1})).json()
    assert (await api.put(f"{THREAD_PATH}/transcript", json=page)).status_code == 422

    await thread.append(make_user_message("three"))
    assert (await api.put(f"{THREAD_PATH}/transcript", json=loaded)).status_code == 412
    assert (
        await api.put(f"{THREAD_PATH}/transcript", json={"messages": loaded["messages"]})
    ).status_code == 428
    assert len(await thread.load()) == 3


async def test_saving_messages_without_envelope_fields_preserves_pins(api, thread):
    await thread.append(Message(make_user_message("one"), pinned=True))
    await api.put(
        f"{THREAD_PATH}/transcript",
        json=make_messages_body(make_user_message("one"), make_assistant_message("two")),
    )
    assert [message.pinned for message in await thread.load()] == [True, False]


async def test_pagination_returns_every_message(api, thread):
    await thread.append(*make_turns(5))
    messages, params = [], {"limit": 3}
    while params.get("after", True):
        page = (await api.get(f"{THREAD_PATH}/messages", params=params)).json()
        messages += [message["data"] for message in page["messages"]]
        params["after"] = page["next"]
    assert messages == make_turns(5)


async def test_bytes_are_sent_as_base64(api, thread):
    await thread.append({"blob": b"hi"})
    assert '{"blob":"aGk="}' in (await api.get(f"{THREAD_PATH}/transcript")).text
