"""`load_window` and `sample_token_totals`."""

import pytest

from tests.support.chats import make_user_message
from threadstore import InvalidArgument, Message, NotFound, estimate_tokens


def make_messages(ids):
    return [Message(make_user_message(f"Message {message_id}"), message_id) for message_id in ids]


def summarize_window(window):
    return window.start, "".join(message.id for message in window.messages), window.message_count


async def test_window_is_selected_by_index_by_id_or_at_the_end(thread):
    assert summarize_window(await thread.load_window()) == (0, "", 0)
    await thread.append(*make_messages("abcdefg"))
    assert summarize_window(await thread.load_window(3)) == (4, "efg", 7)
    assert summarize_window(await thread.load_window(3, start=1)) == (1, "bcd", 7)
    assert summarize_window(await thread.load_window(3, start=99)) == (4, "efg", 7)
    assert summarize_window(await thread.load_window(3, around="d")) == (2, "cde", 7)
    assert summarize_window(await thread.load_window(3, around="a")) == (0, "abc", 7)
    with pytest.raises(InvalidArgument, match="either start"):
        await thread.load_window(start=0, around="a")


async def test_window_of_a_branch_equals_the_transcript_after_a_switch(thread):
    await thread.append(*make_messages("abcd"))
    await thread.create_branch(*make_messages("ef"), parent_id="c")
    await thread.create_branch(*make_messages("xy"), parent_id="a")
    window = await thread.load_window(branch_id="b")
    assert (summarize_window(window), window.leaf_id) == ((0, "abcef", 5), "f")
    assert window.sibling_ids == {"b": ["b", "x"], "e": ["d", "e"]}
    assert summarize_window(await thread.load_window(1, around="c", branch_id="b")) == (2, "c", 5)
    assert summarize_window(await thread.load_window(2, start=0, branch_id="b")) == (0, "ab", 5)
    assert (await thread.load_window(branch_id="x")).leaf_id is None
    for options in ({"around": "x", "branch_id": "b"}, {"around": "b"}, {"branch_id": "z"}):
        with pytest.raises(NotFound):
            await thread.load_window(**options)

    await thread.switch_branch("b")
    active_window = await thread.load_window()
    assert (active_window.messages, active_window.sibling_ids) == (window.messages, window.sibling_ids)


async def test_only_a_change_of_data_counts_as_an_edit(thread):
    await thread.append(*make_messages("abc"))
    await thread.edit("a", make_user_message("Changed"))
    await thread.pin("b")
    await thread.create_branch(parent_id="b")
    await thread.switch_branch("c")
    assert (await thread.load_window()).edited_ids == {"a"}


async def test_token_totals_are_exact_prefix_sums(thread):
    assert await thread.sample_token_totals() == []
    messages = [make_user_message("word " * index**2) for index in range(1, 11)]
    await thread.append(*messages)
    expected = [(count, sum(map(estimate_tokens, messages[:count]))) for count in (4, 8, 10)]
    assert await thread.sample_token_totals(3) == expected


async def test_window_without_media_has_references_and_the_stored_token_counts(thread):
    url = "data:image/png;base64," + "AAAA" * 2000
    data = make_user_message([{"type": "image_url", "image_url": {"url": url}}])
    await thread.append(Message(data, "a"))
    await thread.create_branch(Message(data, "b"), parent_id="a", activate=False)
    assert [message.data for message in (await thread.load_window(branch_id="b")).messages] == [data, data]
    window = await thread.load_window(branch_id="b", include_media=False)
    for message in window.messages:
        assert message.data["content"][0]["image_url"]["url"].startswith("threadstore-attachment:")
    assert window.token_counts == dict.fromkeys("ab", estimate_tokens(data))


async def test_active_branch_id_selects_the_transcript_although_its_end_has_an_inactive_child(thread):
    await thread.append(*make_messages("abc"))
    await thread.create_branch(parent_id="b")
    window = await thread.load_window(branch_id="a")
    assert (summarize_window(window), window.leaf_id) == ((0, "ab", 2), None)
    assert summarize_window(await thread.load_window(branch_id="c")) == (0, "abc", 3)
