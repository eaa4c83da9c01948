"""Equivalent messages of every format have the same display parts."""

import base64

import pytest

from threadstore import DisplayPart, extract_display_parts

PNG_BYTES = b"\x89PNG\r\n\x1a\n\xfb\xff\xfe"
PNG = base64.b64encode(PNG_BYTES).decode()
PNG_URL = f"data:image/png;base64,{PNG}"
ARGUMENTS = {"path": "é.py", "body": "a\nb", "line": 10**30 + 1, "tag": None}
ARGUMENT_JSON = (
    '{"path": "\\u00e9.py", "body": "a\\nb", "line": 1000000000000000000000000000001, "tag": null}'
)


def wrap_blocks(role, *blocks):
    return {"role": role, "content": list(blocks)}


def wrap_parts(role, *parts):
    return {"role": role, "parts": list(parts)}


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": None, "reasoning_content": "Hm."},
        {"role": "assistant", "content": "", "thinking": "Hm."},
        {"role": "reasoning", "id": "r", "content": "Hm."},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "encrypted_content": "x"},
        {"type": "ai", "data": {"content": [{"type": "reasoning", "reasoning": "Hm."}]}},
        {"type": "ai", "data": {"content": "", "additional_kwargs": {"reasoning_content": "Hm."}}},
        {"kind": "response", "parts": [{"part_kind": "thinking", "content": "Hm."}]},
        wrap_blocks("assistant", {"type": "thinking", "thinking": "Hm.", "signature": "s"}),
        wrap_blocks("assistant", {"type": "reasoning", "text": "Hm."}),
        wrap_blocks("assistant", {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "s"}}}),
        wrap_parts("model", {"text": "Hm.", "thought": True}),
        wrap_parts("assistant", {"type": "reasoning", "text": "Hm."}),
    ],
)
def test_reasoning(message):
    assert extract_display_parts(message) == [DisplayPart("reasoning", "Hm.")]


def test_encrypted_reasoning_has_no_text():
    message = wrap_blocks("assistant", {"type": "redacted_thinking", "data": "opaque"})
    assert extract_display_parts(message) == [DisplayPart("reasoning")]


@pytest.mark.parametrize(
    "message",
    [
        {
            "role": "assistant",
            "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": ARGUMENT_JSON}}],
        },
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": ARGUMENT_JSON},
        {"type": "shell_call", "call_id": "c", "name": "f", "status": "completed", **ARGUMENTS},
        wrap_blocks("assistant", {"type": "tool_use", "id": "c", "name": "f", "input": ARGUMENTS}),
        wrap_blocks("assistant", {"toolUse": {"toolUseId": "c", "name": "f", "input": ARGUMENTS}}),
        wrap_parts("model", {"functionCall": {"id": "c", "name": "f", "args": ARGUMENTS}}),
    ],
)
def test_call_has_one_unescaped_entry_per_argument(message):
    text = f"path: é.py\nbody:\n  a\n  b\nline: {10**30 + 1}\ntag: null"
    assert extract_display_parts(message) == [DisplayPart("call", text, "f", "c")]


@pytest.mark.parametrize("arguments", ['{"path": "a', "[1]", "[" * 200_000], ids=["partial", "list", "deep"])
def test_arguments_that_are_no_json_object_are_unchanged(arguments):
    message = {"type": "function_call", "call_id": "c", "name": "f", "arguments": arguments}
    assert extract_display_parts(message)[0].text == arguments


@pytest.mark.parametrize("is_error", [False, True])
def test_result_reports_its_error_flag(is_error):
    status = "error" if is_error else "success"
    output = {"type": "error-text" if is_error else "text", "value": "Out"}
    state = {"state": "output-error", "errorText": "Out"} if is_error else {"state": "output-available"}
    shell_output = {"stdout": "Out", "stderr": "", "outcome": {"type": "exit", "exit_code": int(is_error)}}
    part_kind = "retry-prompt" if is_error else "tool-return"
    messages = [
        wrap_blocks(
            "user", {"type": "tool_result", "tool_use_id": "c", "content": "Out", "is_error": is_error}
        ),
        wrap_blocks(
            "user", {"toolResult": {"toolUseId": "c", "content": [{"text": "Out"}], "status": status}}
        ),
        wrap_blocks("tool", {"type": "tool-result", "toolCallId": "c", "toolName": "f", "output": output}),
        wrap_parts("assistant", {"type": "tool-f", "toolCallId": "c", "output": "Out", **state}),
        wrap_parts("user", {"functionResponse": {"id": "c", "name": "f", "response": {status: "Out"}}}),
        {"type": "tool", "data": {"content": "Out", "tool_call_id": "c", "status": status}},
        {"type": "shell_call_output", "call_id": "c", "output": [shell_output]},
        {"role": "tool", "toolCallId": "c", "content": "Out", "error": "Failed" if is_error else None},
        {
            "kind": "request",
            "parts": [{"part_kind": part_kind, "tool_name": "f", "tool_call_id": "c", "content": "Out"}],
        },
    ]
    for message in messages:
        part = extract_display_parts(message)[-1]
        assert (part.kind, part.text, part.id, part.is_error) == ("result", "Out", "c", is_error), message


@pytest.mark.parametrize(
    "message",
    [
        wrap_blocks("user", {"type": "image_url", "image_url": {"url": PNG_URL}}),
        wrap_blocks("user", {"type": "input_image", "image_url": PNG_URL}),
        wrap_blocks(
            "user", {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
        ),
        wrap_blocks("user", {"image": {"format": "png", "source": {"bytes": PNG_BYTES}}}),
        wrap_blocks("user", {"type": "image", "image": PNG, "mediaType": "image/png"}),
        wrap_parts(
            "user",
            {"inline_data": {"mime_type": "image/png", "data": base64.urlsafe_b64encode(PNG_BYTES).decode()}},
        ),
        wrap_parts("user", {"type": "file", "mediaType": "image/png", "url": PNG_URL}),
        {"role": "user", "content": "", "images": [PNG]},
        {"type": "image_generation_call", "id": "i", "result": PNG},
    ],
)
def test_inline_image_becomes_a_data_url(message):
    assert extract_display_parts(message) == [DisplayPart("media", name="image", url=PNG_URL)]


def test_media_in_a_result_follows_the_result():
    image = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
    content = [image, {"type": "text", "text": "Done"}]
    message = wrap_blocks("user", {"type": "tool_result", "tool_use_id": "c", "content": content})
    assert extract_display_parts(message) == [
        DisplayPart("result", "Done", id="c"),
        DisplayPart("media", name="image", id="c", url="https://example.com/a.png"),
    ]


def test_unknown_format_is_one_json_part():
    assert extract_display_parts({"event": b"ab"}) == [DisplayPart("other", '{\n  "event": "[2 bytes]"\n}')]
