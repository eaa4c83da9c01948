import json
import subprocess
from base64 import b64encode
from pathlib import Path

import pytest

from tests.formats.views import IMAGE, LONG_TEXT, build_views, fit_messages, reduce_messages
from threadstore import Compactor, clear_tool_results, estimate_tokens, passages, role_of
from threadstore.messages.notes import CLEARED, NO_RESULT

IMAGE_BASE64 = b64encode(IMAGE).decode()
SIGNATURE = {"anthropic": {"signature": IMAGE_BASE64}}
REQUEST = {"role": "user", "content": "Go on."}


def build_prompts(kind, views):
    """Return, for each view, the prompt that `generateText` gives its model, or `{"error": message}`."""
    command = ["node", Path(__file__).parent / "ai_sdk" / "validate.js", kind]
    result = subprocess.run(command, input=json.dumps(views), capture_output=True, text=True)
    assert result.returncode == 0, f"Run `scripts/setup dev`.\n{result.stderr}"
    return json.loads(result.stdout)


def assert_accepted(kind, views, rejected_view):
    *prompts, rejection = build_prompts(kind, [*views, rejected_view])
    assert "MissingToolResults" in rejection["error"]
    for prompt in prompts:
        assert isinstance(prompt, list), prompt
        blocks = [block for message in prompt for block in message["content"]]
        call_ids, result_ids = (
            sorted(block["toolCallId"] for block in blocks if block["type"] == type)
            for type in ("tool-call", "tool-result")
        )
        assert call_ids == result_ids
        assert prompt[0]["role"] == "user"


def build_text(text):
    return {"type": "text", "text": text}


def build_call(id, **fields):
    return {"type": "tool-call", "toolCallId": id, "toolName": "find", "input": {"q": id}, **fields}


def build_result(id, type, value):
    return {
        "type": "tool-result",
        "toolCallId": id,
        "toolName": "find",
        "output": {"type": type, "value": value},
    }


def build_model_turn(number):
    a, b, c, server = (f"{name}{number}" for name in "abcs")
    file = {"type": "file", "mediaType": "image/png", "data": {"type": "data", "data": IMAGE_BASE64}}
    calls = [
        {"type": "reasoning", "text": "Let me think.", "providerOptions": SIGNATURE},
        *map(build_call, (a, b, c)),
        {"type": "tool-approval-request", "approvalId": c, "toolCallId": c},
        build_call(server, providerExecuted=True),
    ]
    results = [
        build_result(a, "json", [LONG_TEXT]),
        build_result(b, "content", [build_text(LONG_TEXT), file]),
    ]
    return [
        {
            "role": "user",
            "content": [build_text("Where is my parcel?"), {"type": "image", "image": IMAGE_BASE64}],
        },
        {"role": "assistant", "content": calls},
        {"role": "tool", "content": results},
        {"role": "tool", "content": [{"type": "tool-approval-response", "approvalId": c, "approved": True}]},
        {"role": "tool", "content": [build_result(c, "error-json", {"error": LONG_TEXT})]},
        {"role": "assistant", "content": [build_result(server, "json", {}), build_text("It has shipped.")]},
    ]


def build_tool_part(id, state, **fields):
    return {"type": "tool-find", "toolCallId": id, "state": state, "input": {"q": id}, **fields}


def build_ui_message(id, role, *parts):
    return {"id": id, "role": role, "parts": list(parts)}


def build_ui_turn(number):
    file = {"type": "file", "mediaType": "image/png", "url": f"data:image/png;base64,{IMAGE_BASE64}"}
    parts = [
        {"type": "step-start"},
        {"type": "reasoning", "text": "Let me think.", "providerMetadata": SIGNATURE},
        build_tool_part(f"a{number}", "output-available", output={"rows": [LONG_TEXT]}),
        build_tool_part(
            f"b{number}", "output-error", errorText=LONG_TEXT, type="dynamic-tool", toolName="mcp"
        ),
        build_tool_part(f"c{number}", "output-denied", approval={"id": "1", "approved": False}),
        {"type": "step-start"},
        build_text("It has shipped."),
    ]
    request = build_ui_message(f"request{number}", "user", build_text("Where is my parcel?"), file)
    return [request, build_ui_message(f"reply{number}", "assistant", *parts)]


async def test_sdk_accepts_every_view_of_model_messages():
    transcript = [message for number in range(3) for message in build_model_turn(number)]
    abandoned = [REQUEST, {"role": "assistant", "content": [build_call("a")]}, REQUEST]
    untagged = [*abandoned[:2], {"role": "tool", "content": [build_result("a", "", "") | {"output": [1]}]}]
    untagged[1] = {"role": "assistant", "content": [None, build_text(None), build_call("a", toolName=None)]}
    views = [*await build_views([*transcript, REQUEST]), *await build_views(transcript)]
    assert_accepted("model", [*views, await fit_messages(abandoned), await fit_messages(untagged)], abandoned)


async def test_sdk_accepts_every_view_of_ui_messages():
    transcript = [message for number in range(3) for message in build_ui_turn(number)]
    approval = {"id": "1", "approved": True}
    parts = [
        build_tool_part("a", "input-available"),
        build_tool_part("b", "approval-responded", approval=approval),
    ]
    abandoned = [transcript[0], build_ui_message("open", "assistant", *parts), transcript[2]]
    assert await fit_messages(abandoned[:2]) == abandoned[:2]
    repaired = await fit_messages(abandoned)
    assert [part["errorText"] for part in repaired[1]["parts"]] == [NO_RESULT] * 2
    views = [*await build_views(transcript), *await build_views(transcript[:-1]), repaired]
    assert all(len({message["id"] for message in view}) == len(view) for view in views)
    assert_accepted("ui", views, abandoned)


@pytest.mark.parametrize("state", ["input-streaming", "approval-requested"])
async def test_tool_part_that_the_sdk_omits_is_unchanged(state):
    request, _ = build_ui_turn(0)
    transcript = [
        request,
        build_ui_message("a", "assistant", build_tool_part("a", state)),
        request | {"id": "b"},
    ]
    assert await fit_messages(transcript) == transcript


async def test_cleared_outputs_keep_their_shape():
    view = await reduce_messages(build_model_turn(0), clear_tool_results(0))
    assert view[2]["content"] == [build_result(id, "text", CLEARED) for id in ("a0", "b0")]
    assert view[4]["content"] == [build_result("c0", "error-text", CLEARED)]
    view = await reduce_messages([*build_ui_turn(0), build_ui_turn(1)[0]], clear_tool_results(0))
    assert (view[1]["parts"][1]["output"], view[1]["parts"][2]["errorText"]) == (CLEARED, CLEARED)


def test_roles_passages_and_tokens():
    model_turn, (request, reply) = build_model_turn(0), build_ui_turn(0)
    assert list(map(role_of, model_turn)) == ["user", "assistant", "tool", "tool", "tool", "assistant"]
    assert [passage.text for passage in passages(model_turn[2])] == [
        f'["{LONG_TEXT}"]',
        f"{LONG_TEXT}\n[image]",
    ]
    assert [(passage.kind, passage.name) for passage in passages(reply)] == [
        *((kind, name) for name in ("find", "mcp", "find") for kind in ("call", "result")),
        ("text", ""),
    ]
    assert 1600 < estimate_tokens(request) == estimate_tokens(model_turn[0]) < 1620
    assert estimate_tokens(model_turn[1]) < 60
    assert estimate_tokens(reply) < 2 * estimate_tokens(LONG_TEXT) + 60


async def test_only_the_last_step_of_a_ui_message_is_unread():
    tool_part = {"type": "tool-look", "state": "output-available", "input": {}, "output": "word " * 400}
    steps = [
        part
        for index in range(30)
        for part in ({"type": "step-start"}, {**tool_part, "toolCallId": f"c{index}"})
    ]
    history = [
        {"id": "1", "role": "user", "parts": [{"type": "text", "text": "Go."}]},
        {"id": "2", "role": "assistant", "parts": steps},
    ]
    view = await Compactor(4000, clear_tool_results(1)).fit(history)
    outputs = [part["output"] for part in view.messages[-1]["parts"][1::2]]
    assert outputs == ["[Tool result cleared to save space.]"] * 29 + [tool_part["output"]]


def test_encrypted_search_result_is_not_counted_as_text():
    def count_tokens(payload):
        output = [{"type": "web_search_result", "url": "u", "encryptedContent": payload}]
        part = {"type": "tool-web_search", "toolCallId": "c", "state": "output-available", "output": output}
        return estimate_tokens({"id": "1", "role": "assistant", "parts": [part]})

    assert count_tokens("QUJD" * 1000) == count_tokens("QUJD")
