import json
from base64 import b64encode

import httpx
import ollama
import pytest

from tests.formats.views import IMAGE, LONG_TEXT, build_views, fit_messages, reduce_messages
from threadstore import Compactor, estimate_tokens, passages, role_of, strip_media
from threadstore.messages.notes import NO_RESULT

REQUEST = {"role": "user", "content": "Where is my parcel?"}
REPLY = {"role": "assistant", "content": "It has shipped."}


def build_calls(*names, **fields):
    calls = [{**fields, "function": {"name": name, "arguments": {"q": LONG_TEXT}}} for name in names]
    return {"role": "assistant", "thinking": "Let me think.", "tool_calls": calls}


def build_turn():
    results = [{"role": "tool", "tool_name": name, "content": LONG_TEXT} for name in "ab"]
    return [{**REQUEST, "images": [IMAGE]}, build_calls("a", "b"), *results, REPLY]


def send_messages(messages):
    """Return the messages that the client puts in its request."""
    requests = []

    def handle_request(request):
        requests.append(json.loads(request.content))
        return httpx.Response(200, json={"message": REPLY})

    ollama.Client("http://127.0.0.1", transport=httpx.MockTransport(handle_request)).chat("model", messages)
    return requests[0]["messages"]


async def test_every_view_is_valid_for_the_client():
    for view in await build_views((build_turn() * 3)[:-1]):
        sent = send_messages(view)
        calls = [call["function"]["name"] for message in sent for call in message.get("tool_calls", ())]
        assert calls == [message["tool_name"] for message in sent if message["role"] == "tool"]
        assert {image for message in sent for image in message.get("images", ())} <= {
            b64encode(IMAGE).decode()
        }


async def test_stored_client_objects_give_the_request_of_the_originals(thread):
    messages = [ollama.Message(**REQUEST, images=[ollama.Image(value=IMAGE)])]
    messages += [ollama.Message(**message) for message in build_turn()[1:]]
    await thread.append(*messages)
    assert send_messages((await Compactor(10**6).context(thread)).messages) == send_messages(messages)


@pytest.mark.parametrize("call_fields", [{}, {"id": "call_1"}, {"type": "function"}])
@pytest.mark.parametrize("result_fields", [{}, {"tool_name": "a"}, {"name": "a"}, {"tool_call_id": "call_1"}])
async def test_result_pairs_by_id_name_or_order(call_fields, result_fields):
    transcript = [
        REQUEST,
        build_calls("a", **call_fields),
        {"role": "tool", "content": "x", **result_fields},
        REPLY,
    ]
    assert await fit_messages(transcript) == transcript


async def test_abandoned_call_gets_a_named_result():
    result = {"role": "tool", "tool_name": "b", "content": 42}
    view = await fit_messages([REQUEST, build_calls("a", "b"), result, REPLY])
    assert view[2:] == [
        {**result, "content": "42"},
        {"role": "tool", "tool_name": "a", "content": NO_RESULT},
        REPLY,
    ]


async def test_images_are_media():
    transcript = build_turn()
    assert list(map(role_of, transcript)) == ["user", "assistant", "tool", "tool", "assistant"]
    assert [passage.kind for passage in passages(transcript[0])] == ["text", "media"]
    assert estimate_tokens(transcript[0]) == estimate_tokens(REQUEST) + 1600
    view = await reduce_messages([transcript[0], REPLY, REQUEST], strip_media())
    assert view[0] == {"role": "user", "content": "Where is my parcel?\n[Image left out to save space.]"}
