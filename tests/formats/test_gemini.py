import json
from base64 import urlsafe_b64decode

import httpx
import pytest
from google import genai
from google.genai import types

from tests.formats.views import IMAGE, LONG_TEXT, build_views, fit_messages, reduce_messages
from threadstore import (
    Compactor,
    Message,
    clear_tool_results,
    estimate_tokens,
    passages,
    role_of,
    strip_media,
)
from threadstore.messages.notes import CLEARED, NO_RESULT

SIGNATURE = IMAGE[:600]
SPELLINGS = {
    "rest": lambda content: content.model_dump(mode="json", by_alias=True, exclude_none=True),
    "sdk": lambda content: content.model_dump(exclude_none=True),
    "sdk_with_nulls": lambda content: content.model_dump(),
}


def build_turn():
    image = types.Part.from_bytes(data=IMAGE, mime_type="image/png")
    chart = {"inline_data": {"data": IMAGE, "mime_type": "image/png", "display_name": "chart"}}
    calls = [types.Part.from_function_call(name=name, args={"q": LONG_TEXT}) for name in ("find", "draw")]
    calls[0].thought_signature = SIGNATURE
    results = [
        types.Part.from_function_response(name="find", response={"rows": [LONG_TEXT], "count": 1}),
        types.Part.from_function_response(name="draw", response={"image": {"$ref": "chart"}}, parts=[chart]),
    ]
    return [
        types.UserContent(["Where is my parcel?", image]),
        types.ModelContent([types.Part(text="Let me think.", thought=True), *calls]),
        types.UserContent(results),
        types.ModelContent("It has shipped."),
    ]


def send_contents(contents):
    """Return the contents that the SDK puts in its request."""
    requests = []

    def handle_request(request):
        requests.append(json.loads(request.content))
        return httpx.Response(200, json={})

    http_client = httpx.Client(transport=httpx.MockTransport(handle_request))
    options = types.HttpOptions(base_url="http://127.0.0.1", httpx_client=http_client)
    with http_client, genai.Client(api_key="unused", vertexai=False, http_options=options) as client:
        client.models.generate_content(model="gemini", contents=contents)
    return requests[0]["contents"]


def build_call(name, **fields):
    return {"functionCall": {**fields, "name": name, "args": {}}}


def build_result(name, response, **fields):
    return {"functionResponse": {**fields, "name": name, "response": response}}


def build_content(role, *parts):
    return {"role": role, "parts": [{"text": part} if isinstance(part, str) else part for part in parts]}


@pytest.mark.parametrize("spelling", SPELLINGS)
async def test_every_view_is_valid_for_the_sdk(spelling):
    for view in await build_views(list(map(SPELLINGS[spelling], (build_turn() * 3)[:-1]))):
        call_names = []
        for index, content in enumerate(map(types.Content.model_validate, view)):
            assert content.role == ("user", "model")[index % 2]
            results = [part.function_response for part in content.parts if part.function_response]
            assert [result.name for result in results] == call_names
            assert all(result.parts or "$ref" not in str(result.response) for result in results)
            calls = [part for part in content.parts if part.function_call]
            assert not calls or calls[0].thought_signature == SIGNATURE
            call_names = [part.function_call.name for part in calls]


async def test_stored_sdk_objects_give_the_request_of_the_originals(thread):
    await thread.append(*build_turn())
    sent = send_contents((await Compactor(10**6).context(thread)).messages)
    assert sent == send_contents(build_turn())
    assert urlsafe_b64decode(sent[1]["parts"][1]["thoughtSignature"]) == SIGNATURE


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_roles_passages_and_tokens(spelling):
    request, call, result, reply = messages = list(map(SPELLINGS[spelling], build_turn()))
    assert list(map(role_of, messages)) == ["user", "assistant", "tool", "assistant"]
    assert [passage[:2] for passage in passages(request)] == [
        ("text", "Where is my parcel?"),
        ("media", "image"),
    ]
    assert [passage.name for passage in passages(call) + passages(result)] == ["find", "draw"] * 2
    assert LONG_TEXT in passages(result)[0].text
    assert 1600 < estimate_tokens(request) < 1620
    assert estimate_tokens(call) < 2 * estimate_tokens(LONG_TEXT) + 30
    assert estimate_tokens(reply) == estimate_tokens({"role": "assistant", "content": "It has shipped."})


async def test_stand_in_has_the_spelling_and_order_of_its_call():
    calls = build_content("model", {"function_call": {"name": "a", "id": "1"}}, build_call("b", id="2"))
    view = await fit_messages(
        [build_content("user", "Go."), calls, build_content("user", build_result("b", {}))]
    )
    stand_in = {"function_response": {"id": "1", "name": "a", "response": {"error": NO_RESULT}}}
    assert view[2:] == [build_content("user", stand_in, build_result("b", {}))]


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_results_without_ids_are_merged_in_order(is_streamed):
    calls = (
        [build_content("model", build_call("a"))] * 2
        if is_streamed
        else [build_content("model", *[build_call("a")] * 2)]
    )
    results = [build_result("a", {"number": number}) for number in (1, 2)]
    opening = [build_content("user", "Go."), *calls]
    view = await fit_messages([*opening, *(build_content("user", result) for result in results)])
    assert view == [*opening, build_content("user", *results)]


async def test_merged_results_stay_pinned():
    results = [build_result(name, {"output": name}) for name in "ab"]
    transcript = [build_content("user", "Go."), build_content("model", build_call("a"), build_call("b"))]
    transcript += [Message(build_content("user", results[0]), pinned=True), build_content("user", results[1])]
    transcript += [build_content("model", LONG_TEXT), build_content("user", "Again.")] * 5
    assert build_content("user", *results) in await fit_messages(transcript, 1000)


async def test_result_with_another_id_is_an_orphan():
    transcript = [build_content("user", "Go."), build_content("model", build_call("a", id="1"))]
    assert (
        await fit_messages([*transcript, build_content("user", build_result("a", {}, id="2"))]) == transcript
    )


async def test_malformed_contents_are_repaired():
    opening = [{"parts": [{"text": "Go."}]}, build_content("model", build_call("a"))]
    malformed = [
        build_content("user", {}, build_result("a", "rain")),
        {"role": "model"},
        {"role": "model", "parts": None},
    ]
    expected = [*opening, build_content("user", build_result("a", {"output": "rain"}))]
    assert await fit_messages(opening + malformed) == expected


async def test_cleared_results_and_dropped_media_keep_their_shape():
    transcript = list(map(SPELLINGS["rest"], build_turn()))
    cleared = await reduce_messages(transcript, clear_tool_results(0))
    assert cleared[2]["parts"] == [build_result(name, {"output": CLEARED}) for name in ("find", "draw")]
    view = await reduce_messages([*transcript, build_content("user", "Thanks.")], strip_media())
    assert view[0] == build_content("user", "Where is my parcel?", "[Image left out to save space.]")
