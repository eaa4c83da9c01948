from functools import cache

import botocore.session
from botocore.validate import ParamValidator

from tests.formats.views import IMAGE, LONG_TEXT, build_views, fit_messages, reduce_messages
from threadstore import clear_tool_results, estimate_tokens, passages, role_of
from threadstore.messages.notes import CLEARED, NO_RESULT

IMAGE_BLOCK = {"image": {"format": "png", "source": {"bytes": IMAGE}}}
CACHE_POINT = {"cachePoint": {"type": "default"}}


@cache
def load_request_shape():
    return botocore.session.get_session().get_service_model("bedrock-runtime").shape_for("ConverseRequest")


def assert_valid_request(messages):
    report = ParamValidator().validate({"modelId": "model", "messages": messages}, load_request_shape())
    assert not report.has_errors(), report.generate_report()
    call_ids = []
    for index, message in enumerate(messages):
        assert message["role"] == ("user", "assistant")[index % 2]
        blocks = message["content"]
        assert [block["toolResult"]["toolUseId"] for block in blocks if "toolResult" in block] == call_ids
        call_ids = [block["toolUse"]["toolUseId"] for block in blocks if "toolUse" in block]


def build_message(role, *blocks):
    return {
        "role": role,
        "content": [{"text": block} if isinstance(block, str) else block for block in blocks],
    }


def build_call(id):
    return {"toolUse": {"toolUseId": id, "name": "find", "input": {"q": id}}}


def build_result(id, *blocks):
    return {"toolResult": {"toolUseId": id, "content": list(blocks)}}


def build_turn():
    document = {"document": {"name": "terms", "source": {"text": LONG_TEXT}}}
    signed = {"reasoningContent": {"reasoningText": {"text": "Let me think.", "signature": "c2ln" * 200}}}
    results = [
        build_result("a", {"text": LONG_TEXT}),
        build_result("b", {"json": {"rows": [LONG_TEXT]}}, IMAGE_BLOCK),
        build_result("c", *[{"text": LONG_TEXT[:100]}] * 40),
    ]
    return [
        build_message("user", "Where is my parcel?", IMAGE_BLOCK, document),
        build_message(
            "assistant", signed, {"reasoningContent": {"redactedContent": IMAGE}}, *map(build_call, "abc")
        ),
        build_message("user", *results),
        build_message("assistant", {"citationsContent": {"content": [{"text": "It has shipped."}]}}),
    ]


async def test_every_view_passes_request_validation():
    for view in await build_views((build_turn() * 3)[:-1]):
        assert_valid_request(view)


def test_roles_passages_and_tokens():
    request, call, result, reply = messages = build_turn()
    assert list(map(role_of, messages)) == ["user", "assistant", "tool", "assistant"]
    assert [passage.text for passage in passages(request)] == ["Where is my parcel?", "image", LONG_TEXT]
    assert [passage.id for passage in passages(call) + passages(result)] == list("abcabc")
    assert passages(result)[1].text == f'{{"rows":["{LONG_TEXT}"]}}\n[image]'
    assert [passage.text for passage in passages(reply)] == ["It has shipped."]
    assert estimate_tokens(build_message("user", IMAGE_BLOCK)) == 1604
    assert estimate_tokens(call) < 40


async def test_cleared_results_are_lists_of_blocks():
    view = await reduce_messages(build_turn(), clear_tool_results(0))
    assert view[2]["content"] == [build_result(id, {"text": CLEARED}) for id in "abc"]
    assert view[1]["content"] == list(map(build_call, "abc")), "Signed reasoning is dropped by a compaction."


async def test_split_missing_and_malformed_results_are_repaired():
    transcript = [
        build_message("user", "Go.", " "),
        build_message("assistant", *map(build_call, "abc")),
        build_message("user", build_result("c", {"text": "third"})),
        build_message("user", {"toolResult": {"toolUseId": "a", "content": "first"}}),
        build_message("assistant", "Done."),
    ]
    view = await fit_messages(transcript)
    assert_valid_request(view)
    assert view[0] == build_message("user", "Go.")
    assert [passage.text for passage in passages(view[2])] == ["first", NO_RESULT, "third"]


async def test_only_the_last_four_cache_points_are_sent():
    transcript = [build_message("user", "Go.", CACHE_POINT), build_message("assistant", "Done.")] * 6
    view = await fit_messages(transcript)
    assert [CACHE_POINT in message["content"] for message in view[::2]] == [False] * 2 + [True] * 4
    assert role_of(build_message("user", build_result("a"), CACHE_POINT)) == "tool"


async def test_blocks_without_required_fields_are_repaired():
    call = {"toolUse": {"input": '{"q": "cut o'}}
    result = {"toolResult": {"content": [{"text": 7}, None, {"rows": []}]}}
    view = await fit_messages(
        [build_message("user", "Go.", None), build_message("assistant", call), build_message("user", result)]
    )
    assert_valid_request(view)
    assert passages(view[2])[0].text == '7\n{"rows":[]}'
