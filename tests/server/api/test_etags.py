"""ETags and If-Match across the deletion and re-creation of a thread."""

import pytest

from tests.support.chats import load_transcript, make_user_message
from tests.support.servers import make_messages_body
from threadstore import Conflict, Message

THREAD_PATH = "/threads/support-42"
BODY = make_messages_body(make_user_message("next"))


async def append_if_match(api, if_match, path=THREAD_PATH):
    return await api.post(f"{path}/messages", json=BODY, headers={"If-Match": if_match})


async def test_etag_of_a_deleted_thread_never_matches(api, thread):
    old_etag = (await api.post(f"{THREAD_PATH}/messages", json=BODY)).headers["ETag"]
    assert (await api.delete(THREAD_PATH, headers={"If-Match": old_etag})).status_code == 204
    assert (await append_if_match(api, old_etag)).status_code == 412
    await thread.append(make_user_message("new"))
    assert (await append_if_match(api, old_etag)).status_code == 412
    assert (await api.delete(THREAD_PATH, headers={"If-Match": old_etag})).status_code == 412
    assert await load_transcript(thread) == [make_user_message("new")]
    paths = ("", "/transcript", "/messages", "/view", "/leaves", "/branch-points")
    [etag] = {(await api.get(THREAD_PATH + path)).headers["ETag"] for path in paths}
    assert (await append_if_match(api, etag)).status_code == 200


async def test_thread_re_created_during_the_upload_is_not_overwritten(api, thread):
    etag = (await api.post(f"{THREAD_PATH}/messages", json=BODY)).headers["ETag"]

    async def generate_body():
        await thread.delete()
        await thread.append(make_user_message("new"))
        yield b'{"messages": []}'

    headers = {"If-Match": etag, "Content-Type": "application/json"}
    response = await api.put(f"{THREAD_PATH}/transcript", content=generate_body(), headers=headers)
    assert (response.status_code, await load_transcript(thread)) == (412, [make_user_message("new")])


async def test_if_match_forms(api):
    assert (await append_if_match(api, "*")).status_code == 412
    etag = (await api.get(f"{THREAD_PATH}/transcript")).headers["ETag"]
    for template in ("{}", "W/{}", '"other", {}', "*", '"4"'):
        response = await append_if_match(api, template.format(etag))
        assert response.status_code == 200, template
        etag = response.headers["ETag"]
    fork_etag = (await api.post(f"{THREAD_PATH}/fork", json={"id": "copy"})).headers["ETag"]
    assert (await append_if_match(api, fork_etag, "/threads/copy")).status_code == 200


async def test_store_checks_a_revision_token_inside_each_write(thread):
    message = Message(make_user_message("one"), "m")
    await thread.append(message)
    token = await thread.get_revision_token()
    await thread.delete()
    await thread.append(message)
    assert token == await thread.revision()
    for write, argument in [(thread.append, {"role": "user"}), (thread.save, []), (thread.remove, "m")]:
        with pytest.raises(Conflict):
            await write(argument, expected_revision=token)
    assert (await thread.remove("m", expected_revision=await thread.get_revision_token())).deleted == 1


@pytest.mark.parametrize(
    ("method", "path", "body", "write_name"),
    [
        ("DELETE", "", None, "delete"),
        ("PATCH", "", {"title": "New"}, "update"),
        ("PATCH", "/fields", {"fields": {"a": 1}}, "update_fields"),
        ("POST", "/fork", {"id": "copy"}, "fork"),
    ],
)
async def test_append_just_before_a_conditional_write_causes_412(
    api, store, thread, monkeypatch, method, path, body, write_name
):
    etag = (await api.post(f"{THREAD_PATH}/messages", json=BODY)).headers["ETag"]
    write = getattr(type(thread), write_name)

    async def append_and_write(*args, **kwargs):
        await thread.append(make_user_message("concurrent"))
        return await write(*args, **kwargs)

    monkeypatch.setattr(type(thread), write_name, append_and_write)
    response = await api.request(method, THREAD_PATH + path, json=body, headers={"If-Match": etag})
    [info] = await store.threads()
    assert (response.status_code, info.message_count, info.title, info.fields) == (412, 2, None, {})
