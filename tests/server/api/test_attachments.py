"""The routes that a chat page uses: previews, pages without media, attachments and ratings."""

import pytest

from tests.support.media import compute_attachment_id, make_photo, make_photo_message
from threadstore import Message

PHOTO = make_photo(1)
PHOTO_ID = compute_attachment_id(PHOTO)


async def test_page_refers_to_attachment_that_only_its_owner_gets(api, thread):
    await thread.append(Message(make_photo_message(PHOTO), "photo"))
    path = f"/threads/{thread.id}"

    [message] = (await api.get(f"{path}/messages?include_media=false")).json()["messages"]
    response = await api.get(f"{path}/attachments/{PHOTO_ID}")

    assert message["data"]["content"][1]["image_url"]["url"] == f"threadstore-attachment:{PHOTO_ID}"
    assert (response.content, response.headers["Content-Type"]) == (PHOTO, "image/png")
    assert (await api.get(f"{path}/attachments/{PHOTO_ID}", headers={"X-User": "other"})).status_code == 404
    refused = await api.patch(f"{path}/messages/photo", json={"data": message["data"]})
    assert refused.is_client_error
    assert "include_media=False" in refused.text


@pytest.mark.parametrize(
    "media_type", ["text/html", "image/svg+xml", "IMAGE/SVG+XML", "application/xhtml+xml"]
)
async def test_active_content_is_a_sandboxed_download(api, thread, media_type):
    data = b"<script>document.title = 'ran'</script>" * 200
    await thread.append(make_photo_message(data, media_type=media_type))

    headers = (await api.get(f"/threads/{thread.id}/attachments/{compute_attachment_id(data)}")).headers

    assert headers["Content-Type"] == "application/octet-stream"
    assert headers["Content-Disposition"] == "attachment"
    assert headers["X-Content-Type-Options"] == "nosniff"
    assert "sandbox" in headers["Content-Security-Policy"]


def test_openapi_lists_an_attachment_as_a_file(host_app):
    [operations] = [value for path, value in host_app.openapi()["paths"].items() if "/attachments/" in path]
    assert list(operations["get"]["responses"]["200"]["content"]) == ["*/*"]


async def test_fields_are_merged_and_threads_have_previews(api, thread):
    await thread.append(Message({"role": "user", "content": "Hello."}, "hello", fields={"model": "a"}))
    path = f"/threads/{thread.id}"

    rated = await api.patch(f"{path}/messages/hello/fields", json={"fields": {"rating": 5}})
    await api.patch(f"{path}/fields", json={"fields": {"starred": True}})
    [info] = (await api.get("/threads?order_by=created_at&include_preview=true")).json()["threads"]

    assert rated.json() == {"fields": {"model": "a", "rating": 5}}
    assert (info["preview"], info["fields"], info["revision"]) == ("Hello.", {"starred": True}, 1)


async def test_saved_transcript_keeps_later_ratings(api, thread):
    hello = {"role": "user", "content": "Hello."}
    await thread.append(Message(hello, "a"), Message(hello, "b", fields={"x": 1}), Message(hello, "c"))
    path = f"/threads/{thread.id}/transcript"
    transcript = (await api.get(path)).json()
    for message_id in "ab":
        await thread.update_fields({"rating": 5}, message_id)
    transcript["messages"][2]["fields"] = {"x": 2}

    assert (await api.put(path, json=transcript)).json()["updated"] == 1
    assert [message.fields for message in await thread.load()] == [
        {"rating": 5},
        {"x": 1, "rating": 5},
        {"x": 2},
    ]
