"""Labels in recall results, and titles, are matched exactly."""

import json

import pytest

from tests.support.chats import make_tool_result, make_user_message
from threadstore.storage.erasure.quotations import find_quotations, format_quotation, is_title_taken_from
from threadstore.storage.search.analyzer import RECALL_HEADING


def format_result(**texts):
    created_us = 1_767_312_000_000_000
    return "\n\n".join([RECALL_HEADING, *(format_quotation(id, created_us, texts[id]) for id in texts)])


def list_quoted_ids(message):
    return sorted(id for quotation in find_quotations(message) for id in quotation.excerpts)


@pytest.mark.parametrize("id", ["m1", 'the "secret"', "a, b", "line\nbreak", "a[id: b", "東京", "i" * 512])
@pytest.mark.parametrize("wrap", [str, json.dumps, lambda text: json.dumps({"output": [text]})])
def test_any_id_is_parsed_from_plain_and_encoded_results(id, wrap):
    result = wrap(format_result(**{id: "User: hello", "z": "User: bye"}))
    assert list_quoted_ids(make_tool_result("c", result)) == sorted([id, "z"])


def test_label_inside_quoted_text_is_not_parsed():
    result = format_result(outer=format_result(inner="User: hello"))
    assert list_quoted_ids(make_tool_result("c", result)) == ["outer"]


def test_label_outside_a_tool_result_is_not_parsed():
    assert list_quoted_ids(make_user_message(format_result(a="User: hello"))) == []


@pytest.mark.parametrize(
    ("title", "text", "expected"),
    [
        ("code is 4417", "My code is 4417, thanks", True),
        ("My Code is 44…", "my code\nis 4417", True),
        ('"My code is..."', "My code is 4417", True),
        ("Re: my code is 4417", "My code is 4417.", True),
        ("Locker question", "My code is 4417", False),
        ("Booking a table", "ok", False),
        ("...", "Well...", False),
    ],
)
def test_title_is_matched_with_message_text(title, text, expected):
    assert is_title_taken_from(title, [make_user_message(text)]) is expected
