"""A view of an alternating transcript alternates, whatever a note, a cut or a repair removes or adds."""

import pytest

from tests.support.chats import (
    ASSISTANT_BRIDGE,
    make_assistant_message,
    make_labeled_text,
    make_tool_calls,
    make_tool_result,
    make_turns,
    make_user_message,
)
from threadstore import Compactor, Message, evict_oldest, summarize_oldest

USER_BRIDGE = {**ASSISTANT_BRIDGE, "role": "user"}


def list_roles(view):
    return [message["role"] for message in view.messages]


@pytest.mark.parametrize("budget", range(300, 1000, 90))
@pytest.mark.parametrize("summarizes", [False, True])
async def test_compacted_view_alternates(budget, summarizes, summarize):
    strategy = summarize_oldest(summarize) if summarizes else evict_oldest()
    view = await Compactor(budget, strategy).fit(make_turns(30)[:-1])
    assert list_roles(view) == [("user", "assistant")[index % 2] for index in range(len(view.messages))]
    assert view.messages[-1] == make_turns(30)[-2]
    assert view.tokens <= budget


async def test_pinned_replies_are_separated():
    history = [Message(data, pinned=index in (1, 5)) for index, data in enumerate(make_turns(30))]
    view = await Compactor(1000).fit(history)
    assert view.messages[1:4] == [history[1].data, USER_BRIDGE, history[5].data]


async def test_user_message_does_not_follow_a_placeholder_result(thread):
    compactor, request = Compactor(1000), make_user_message("Cancel that.")
    for message in (make_user_message("Find it."), make_tool_calls("a"), request):
        await thread.append(message)
        view = await compactor.context(thread)
    assert list_roles(view) == ["user", "assistant", "tool", "assistant", "user"]
    assert view.indexes == [0, 1, None, None, 2]
    assert (await Compactor(1000).context(thread)).messages == view.messages


async def test_dropped_empty_reply_leaves_a_bridge():
    first, second = make_user_message("Hello?"), make_user_message("Anyone?")
    view = await Compactor(1000).fit([first, make_assistant_message(None), second])
    assert view.messages == [first, ASSISTANT_BRIDGE, second]


async def test_messages_that_are_adjacent_in_the_transcript_are_not_separated():
    history = [make_user_message("a"), make_user_message("b"), make_tool_calls("c")]
    history += [make_tool_result("c", "d"), make_user_message("e")]
    assert (await Compactor(1000).fit(history)).messages == history


async def test_transcript_that_does_not_alternate_gets_no_bridge(thread):
    history = [make_user_message(make_labeled_text(f"u{number}")) for number in range(40)]
    await thread.append(*history)
    for compactor in (Compactor(500), Compactor(500)):
        _, *kept = (await compactor.context(thread)).messages
        assert kept == history[-len(kept) :]


async def test_bridges_have_distinct_ids_where_messages_have_ids():
    history = [
        Message({**data, "id": f"m{index}"}, pinned=index in (0, 4, 8))
        for index, data in enumerate(make_turns(30))
    ]
    messages = (await Compactor(1000).fit(history)).messages
    assert sum(message["content"] == ASSISTANT_BRIDGE["content"] for message in messages) >= 3
    assert len({message["id"] for message in messages}) == len(messages)


async def test_anthropic_system_message_follows_a_user_turn():
    instruction = {"role": "system", "content": "Answer in French.", "clear_at": "never"}
    question, answer = make_turns(1)
    history = [question, Message(answer, pinned=True), question, instruction, answer, *make_turns(30)]
    view = await Compactor(1000).fit(history)
    assert view.messages[1:4] == [answer, USER_BRIDGE, instruction]
    assert view.messages[4]["role"] == "assistant"


def make_gemini_content(role, *parts):
    return {"role": role, "parts": [{"text": part} if isinstance(part, str) else part for part in parts]}


async def test_pinned_reply_with_reasoning_is_separated_from_a_later_reply():
    pinned = make_gemini_content("model", {"text": "Hm.", "thought": True}, "Pinned.")
    call = make_gemini_content("model", {"functionCall": {"name": "look", "args": {}}})
    result = make_gemini_content("user", {"functionResponse": {"name": "look", "response": {}}})
    history = [make_gemini_content("user", "Start."), Message(pinned, pinned=True)]
    history += [make_gemini_content("user", "long " * 300), call, result]
    history += [make_gemini_content("model", "Done."), make_gemini_content("user", "Next.")]
    assert list_roles(await Compactor(250).fit(history)) == ["user", "model"] * 3 + ["user"]


async def test_gemini_view_starts_with_a_user_turn_before_an_assistant_summary(summarize):
    history = [
        make_gemini_content(("user", "model")[index % 2], make_labeled_text(f"m{index}"))
        for index in range(41)
    ]
    view = await Compactor(600, summarize_oldest(summarize, summary_role="assistant")).fit(history)
    assert list_roles(view) == [("user", "model")[index % 2] for index in range(len(view.messages))]
    assert "summary number" in str(view.messages[1])
