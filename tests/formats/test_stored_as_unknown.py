"""Rows from a release that did not know their format."""

from base64 import b64encode

from tests.formats.views import IMAGE, LONG_TEXT
from threadstore import Compactor, estimate_tokens
from threadstore.formats import registry


async def test_messages_are_verified_searched_and_counted(store, thread, monkeypatch):
    image = {"inlineData": {"mimeType": "image/png", "data": b64encode(IMAGE).decode()}}
    request = {"role": "user", "parts": [{"text": "What is this?"}, image]}
    reply = {"role": "model", "parts": [{"text": LONG_TEXT * 3, "thought": True}, {"text": "A walrus."}]}
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_FORMATS", [registry.PLAIN_FORMAT])
        patch.setattr("threadstore.storage.writes.estimate_tokens", lambda message: 50_000)
        await thread.append(request, reply)
    assert (await store.verify()).ok
    assert [hit.message.data for hit in await thread.search("walrus")] == [reply]
    view = await Compactor(10_000).context(thread)
    assert (view.messages, view.tokens) == (
        [request, reply],
        estimate_tokens(request) + estimate_tokens(reply),
    )
