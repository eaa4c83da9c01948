"""Each rule of the independent validator accepts a valid view and reports an invalid one."""

import pytest

from tests.support import validator
from tests.support.chats import make_assistant_message, make_user_message
from tests.support.histories import MESSAGE_BUILDERS, make_calls, make_request, make_results, make_rounds

USER, ASSISTANT = make_user_message("Question."), make_assistant_message("Answer.")
CALL, RESULT = make_rounds("openai_chat", 1)
OLD_RULE, NEW_RULE = ({"role": "system", "content": text} for text in ("Old rule.", "New rule."))


def describe_violations(format, transcript, view, **options):
    return "\n".join(validator.find_view_violations(format, transcript, view, compacted=True, **options))


def make_open_call_turn(format, variant_index):
    return MESSAGE_BUILDERS[format].make_open_call_turns("open", lambda: "Text.")[variant_index]


@pytest.mark.parametrize("format", validator.FORMATS)
def test_abandoned_call_is_reported(format):
    request, next_request = make_request(format, "go"), make_request(format, "next")
    assert validator.find_violations(format, [request, *make_rounds(format, 1), next_request]) == []
    [violation] = validator.find_violations(format, [request, *make_calls(format, ["0"]), next_request])
    assert "precedes the results" in violation


@pytest.mark.parametrize("format", [format for format in validator.FORMATS if format != "vercel_ui"])
def test_orphan_result_is_reported(format):
    [violation] = validator.find_violations(
        format, [make_request(format, "go"), *make_results(format, ["0"])]
    )
    assert "not a pending call" in violation


@pytest.mark.parametrize("format", ["gemini", "gemini_sdk", "bedrock"])
def test_results_in_separate_messages_are_reported(format):
    messages = [*make_calls(format, ["0", "1"]), *make_results(format, ["0"]), *make_results(format, ["1"])]
    assert "precedes the results" in validator.find_violations(format, messages)[0]


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        ([USER, USER], "two user messages"),
        ([USER, ASSISTANT, ASSISTANT, USER], "two assistant messages"),
        ([USER, CALL, RESULT, USER], "follows a tool message"),
        ([USER, CALL, RESULT, ASSISTANT, CALL, RESULT, ASSISTANT, USER], "Mistral"),
    ],
)
def test_role_order_is_required_only_if_the_transcript_has_it(view, expected):
    transcript = [USER, CALL, RESULT, ASSISTANT, USER]
    assert describe_violations("openai_chat", transcript, transcript) == ""
    assert expected in describe_violations("openai_chat", transcript, view)
    assert describe_violations("openai_chat", view, view) == ""


@pytest.mark.parametrize(
    ("kept_rules", "system_may_be_compacted", "expected"),
    [([NEW_RULE], False, "system message 1 is missing"), ([OLD_RULE], True, "before an older one")],
)
def test_later_system_messages_are_compacted_oldest_first(kept_rules, system_may_be_compacted, expected):
    transcript = [USER, OLD_RULE, ASSISTANT, USER, NEW_RULE]
    assert not describe_violations("openai_chat", transcript, [USER, NEW_RULE], system_may_be_compacted=True)
    assert expected in describe_violations(
        "openai_chat", transcript, [USER, *kept_rules], system_may_be_compacted=system_may_be_compacted
    )


@pytest.mark.parametrize("format", ["anthropic", "openai_responses"])
def test_leading_system_message_and_setting_are_never_compacted(format):
    setting = MESSAGE_BUILDERS[format].make_setting("id")
    transcript = [OLD_RULE, USER, setting, ASSISTANT, USER]
    assert describe_violations(format, transcript, [OLD_RULE, USER, setting]) == ""
    for view in ([OLD_RULE, USER], [USER, setting]):
        assert "is missing" in describe_violations(format, transcript, view, system_may_be_compacted=True)


@pytest.mark.parametrize("view", [[USER, NEW_RULE, USER], [USER, ASSISTANT, NEW_RULE, USER]])
def test_illegal_anthropic_system_position_is_reported(view):
    transcript = [USER, NEW_RULE, ASSISTANT, USER]
    assert describe_violations("anthropic", transcript, transcript) == ""
    assert "not between a user turn" in describe_violations("anthropic", transcript, view)


@pytest.mark.parametrize(
    ("format", "variant_index", "kept_slice", "expected"),
    [
        ("openai_responses", 1, slice(-1), "has 0 results in the view"),
        ("openai_responses", 1, slice(1, None), "not a pending call"),
        ("openai_responses", 2, slice(1, None), "server tool's result"),
        ("anthropic", 1, slice(-1), "has 1 results in the view"),
        ("anthropic", 1, slice(2, None), "not a pending call"),
        ("anthropic", 2, slice(2, None), "server tool's result"),
    ],
)
def test_cut_between_open_call_and_result_is_reported(format, variant_index, kept_slice, expected):
    turn = make_open_call_turn(format, variant_index)
    assert describe_violations(format, [USER, *turn], [USER, *turn]) == ""
    assert expected in describe_violations(format, [USER, *turn], [USER, *turn[kept_slice]])


def test_placeholder_result_for_async_call_is_reported():
    transcript = [USER, *make_open_call_turn("openai_responses", 0), USER]
    view = [*transcript[:2], *make_results("openai_responses", ["open"]), USER]
    assert describe_violations("openai_responses", transcript, transcript) == ""
    assert "and 0 in the transcript" in describe_violations("openai_responses", transcript, view)


@pytest.mark.parametrize("format", ["anthropic", "gemini", "gemini_sdk", "bedrock", "vercel_model"])
def test_changed_signature_is_reported(format):
    transcript, view = ([make_request(format, "go"), *make_calls(format, [], text)] for text in ("abc", "a"))
    assert "opaque data was changed" in describe_violations(format, transcript, view)


@pytest.mark.parametrize("format", ["anthropic", "bedrock"])
def test_fifth_cache_mark_is_reported(format):
    request = MESSAGE_BUILDERS[format].make_marked_request("go")
    assert validator.find_violations(format, [request] * 4) == []
    assert validator.find_violations(format, [request] * 5) == ["the view has 5 cache marks"]


def test_compaction_trigger_before_the_last_item_is_reported():
    trigger = {"type": "compaction_trigger"}
    assert validator.find_violations("openai_responses", [USER, trigger]) == []
    assert "not the last item" in validator.find_violations("openai_responses", [trigger, USER])[0]


def test_duplicate_ui_message_id_is_reported():
    request = make_request("vercel_ui", "go")
    assert validator.find_violations("vercel_ui", [request, request | {"role": "assistant"}]) == [
        "two different messages have the same id"
    ]


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("openai_chat", ASSISTANT | {"parsed": None}),
        ("openai_chat", ASSISTANT | {"tool_calls": []}),
        ("openai_chat", ASSISTANT | {"tool_calls": [{"id": "0"}]}),
        ("openai_chat", make_user_message(7)),
        ("openai_responses", *MESSAGE_BUILDERS["openai_responses"].make_parsed_reply("Text.")),
        ("anthropic", *MESSAGE_BUILDERS["anthropic"].make_parsed_reply("Text.")),
        ("anthropic", USER | {"id": "0"}),
        ("ag_ui", {"role": "tool", "content": "Text."}),
        ("pydantic_ai", USER),
        ("langchain", USER),
        ("gemini", {"role": "assistant", "parts": [{"text": "Text."}]}),
        ("gemini", {"parts": [{"functionResponse": {"name": "look", "response": "Text."}}]}),
        ("bedrock", USER),
        ("bedrock", make_user_message([{"type": "text", "text": "Text."}])),
        (
            "vercel_model",
            make_assistant_message(
                [{"type": "tool-result", "toolCallId": "0", "toolName": "a", "output": ""}]
            ),
        ),
        ("vercel_ui", {"role": "user", "parts": [{"type": "text", "text": "Text."}]}),
        ("ollama", ASSISTANT | {"tool_calls": [{"function": {"name": "look", "arguments": "{}"}}]}),
        ("ollama", USER | {"images": ["[Image left out.]"]}),
    ],
)
def test_malformed_message_is_reported(format, message):
    [violation] = validator.find_violations(format, [message])
    assert "is malformed" in violation
