"""Messages that hold `bytes`: base64 in responses, and `bytes` again when they are sent back."""

import pytest

from threadstore import Message

THREAD_PATH = "/threads/support-42"


def make_image_message(image, text="A walrus."):
    return {
        "role": "user",
        "content": [{"text": text}, {"image": {"format": "png", "source": {"bytes": image}}}],
    }


@pytest.mark.parametrize("text", ["A walrus.", "A walrus. \ud800"])
async def test_every_read_returns_bytes_as_base64(api, thread, text):
    await thread.append(Message(make_image_message(b"\xff\xfe", text), "m"))
    await thread.draft("draft", make_image_message(b"\xff\xfe", text))
    for route in (
        *("transcript", "transcript?leaf_id=m", "messages", "excerpt", "drafts", "view?readable=true"),
        *("messages/m", "messages/m/versions", "messages/m/siblings", "search?q=walrus"),
    ):
        assert '"bytes":"//4="' in (await api.get(f"{THREAD_PATH}/{route}")).text, route


async def test_base64_that_is_sent_back_stays_bytes(api, thread):
    await thread.append(Message(make_image_message(b"\xff\xfe"), "m"))
    transcript = (await api.get(f"{THREAD_PATH}/transcript")).json()
    body = {"messages": transcript["messages"]}
    assert (await api.put(f"{THREAD_PATH}/transcript", json=transcript)).json()["revision"] == 1
    assert (await api.post(f"{THREAD_PATH}/messages", json=body)).json()["revision"] == 1
    matches = (await api.post(f"{THREAD_PATH}/match", json=body)).json()["matches"]
    assert matches == [{"status": "current", "id": "m", "stored": None}]

    transcript["messages"][0]["data"]["content"].insert(0, {"text": "//4="})
    await api.put(f"{THREAD_PATH}/transcript", json=transcript)
    expected_content = [{"text": "//4="}, *make_image_message(b"\xff\xfe")["content"]]
    assert (await thread.get("m")).data["content"] == expected_content
    await api.patch(f"{THREAD_PATH}/messages/m", json={"data": make_image_message("//4=", "A seal.")})
    assert (await thread.get("m")).data == make_image_message(b"\xff\xfe", "A seal.")
