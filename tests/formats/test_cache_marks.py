import pytest

from tests.support.chats import load_transcript, make_assistant_message, make_user_message
from threadstore import Compactor

MARK = {"cache_control": {"type": "ephemeral"}}


def make_marked_history(turn_count):
    history = []
    for number in range(turn_count):
        history += [
            make_user_message([{"type": "text", "text": f"q{number}", **MARK}]),
            make_assistant_message("a"),
        ]
    return history


def list_marked_texts(messages):
    blocks = [block for message in messages[::2] for block in message["content"]]
    return [block["text"] for block in blocks if "cache_control" in block]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["q2", "q3", "q4", "q5"]),
        ({"system": [{"type": "text", "text": "Be brief.", **MARK}]}, ["q3", "q4", "q5"]),
        ({"system": [{"type": "text", "text": "x", **MARK}] * 3, "tools": [{"name": "look", **MARK}]}, []),
    ],
)
async def test_request_keeps_its_latest_four_marks(thread, options, expected):
    history, compactor = make_marked_history(6), Compactor(1000)
    for message in history:
        await thread.append(message)
        view = await compactor.context(thread, **options)
    assert list_marked_texts(view.messages) == expected
    assert await load_transcript(thread) == history


async def test_four_marks_are_unchanged():
    assert (await Compactor(1000).fit(make_marked_history(4))).messages == make_marked_history(4)


async def test_mark_in_tool_arguments_is_data():
    call = {"type": "tool_use", "id": "a", "name": "configure", "input": MARK}
    history = [*make_marked_history(4), make_user_message("Go."), make_assistant_message([call])]
    assert (await Compactor(1000).fit(history)).messages == history


async def test_marks_on_whole_messages_are_limited():
    history = [{**make_user_message(f"q{number}"), **MARK} for number in range(6)]
    messages = (await Compactor(1000).fit(history)).messages
    assert ["cache_control" in message for message in messages] == [False] * 2 + [True] * 4
