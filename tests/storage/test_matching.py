"""`thread.match_messages`, and the same matcher as `save` and `append` use it."""

from datetime import timedelta

import pytest

from tests.support.chats import (
    make_assistant_message,
    make_tool_calls,
    make_tool_result,
    make_user_message,
)
from tests.support.trees import create_tree, list_sibling_ids, load_ids, make_messages
from threadstore import Conflict, Message
from threadstore.formats.fingerprints import compute_fingerprint
from threadstore.namespaces import REPLY_FINGERPRINTS

ECHO = {"role": "assistant", "content": [{"type": "text", "text": " X\n"}], "refusal": None}


def make_history(letters):
    """A lowercase letter is a user message, an uppercase letter a reply, and a digit a system message."""
    return [
        {
            "role": "system" if letter.isdigit() else "user" if letter.islower() else "assistant",
            "content": letter,
        }
        for letter in letters
    ]


async def load_letters(thread, **options):
    return "".join(message.data["content"] for message in await thread.load(**options))


async def test_repeated_match_fingerprints_only_the_new_messages(thread, monkeypatch):
    ids = (await thread.save(make_history("aX"))).ids
    history = [*make_history("a"), ECHO]
    await thread.match_messages(history)
    fingerprinted = []
    monkeypatch.setattr(
        "threadstore.storage.matching.compute_fingerprint",
        lambda data: fingerprinted.append(data) or compute_fingerprint(data),
    )
    matches = await thread.match_messages([*history, *make_history("b")])
    assert fingerprinted == make_history("b")
    assert [
        (match.status, match.id, match.stored and match.stored.data, match.is_exact) for match in matches
    ] == [
        ("current", ids[0], None, True),
        ("current", ids[1], make_history("X")[0], False),
        ("new", None, None, False),
    ]


async def test_exact_history_is_matched_without_fingerprinting_the_transcript(thread, monkeypatch):
    ids = (await thread.save(make_history("aBcD"))).ids
    fingerprinted = []
    monkeypatch.setattr("threadstore.storage.matching.compute_fingerprint", fingerprinted.append)
    matches = await thread.match_messages(make_history("aBcDe"))
    assert [(match.id, match.is_exact) for match in matches] == [*((id, True) for id in ids), (None, False)]
    assert fingerprinted == make_history("D")


async def match_statuses(thread, messages, **options):
    return " ".join(match.status for match in await thread.match_messages(messages, **options))


@pytest.mark.parametrize(
    ("stored", "sent", "expected_branch"),
    [
        ("aBcD", "aBeF", "aBcD"),
        ("aBcD", "aB", "aBcD"),
        ("aBcDe", "aBfD", "aBcDe"),
        ("aB", "", "aB"),
        ("1aB", "2aC", "2aB"),
        ("aB", "1c", "1aB"),
        ("1aB", "aC", "aB"),
        ("aBcD", "aBeD", None),
        ("aBcD", "cDe", None),
        ("1aB", "2aBc", None),
        ("1", "2a", None),
    ],
)
async def test_save_branches_unless_it_keeps_the_last_message(store, thread, stored, sent, expected_branch):
    last_id = (await thread.save(make_history(stored))).ids[-1]
    await thread.save(make_history(sent))
    assert (await load_letters(thread), await load_letters(thread, at=1)) == (sent, stored)
    assert (await store.stats()).branches == (expected_branch is not None)
    if expected_branch:
        assert await load_letters(thread, leaf_id=last_id) == expected_branch


async def test_save_that_returns_to_a_branch_reuses_its_rows(store, thread):
    first_ids = (await thread.save(make_history("1aBcD"))).ids
    await thread.pin(first_ids[3])
    second_ids = (await thread.save(make_history("1aEc"))).ids
    await thread.save(make_history("1aEcD"))
    assert (await thread.save(make_history("2aBcDe"))).ids[1:5] == first_ids[1:]
    assert [message.id for message in await thread.pinned()] == [first_ids[3]]
    assert await thread.list_branch_points() == {first_ids[2]: [first_ids[2], second_ids[2]]}
    assert (await store.verify()).ok


async def test_save_finds_a_branch_below_a_sibling_with_equal_content(thread):
    ids = (await thread.save(make_history("aBc"))).ids
    await thread.create_branch(*make_history("Bd"), parent_id=ids[0])
    assert (await thread.save(make_history("aBcE"))).ids[:3] == ids


async def test_save_returns_to_a_branch_with_its_own_system_message(thread):
    first_ids = (await thread.save(make_history("1aB"))).ids
    second_ids = (await thread.create_branch(*make_history("2cD"), parent_id=None)).ids
    assert (await thread.save(make_history("1aB"))).ids == first_ids
    assert await load_letters(thread, leaf_id=second_ids[-1]) == "2cD"


async def test_save_prefers_the_branch_that_matches_more_messages(thread):
    first_ids = (await thread.save(make_history("1aBc"))).ids
    second_ids = (await thread.create_branch(*make_history("2aD"), parent_id=None)).ids
    assert (await thread.save(make_history("1aB"))).ids == first_ids[:3]
    assert await load_letters(thread, leaf_id=second_ids[-1]) == "2aD"


async def test_save_in_place_keeps_siblings_together(thread):
    await create_tree(thread)
    await thread.save(make_messages("axc"))
    assert (await list_sibling_ids(thread, "x"), await list_sibling_ids(thread, "c")) == ("ex", "cd")
    await thread.save(await thread.load(leaf_id="d"))
    assert (await load_ids(thread), await list_sibling_ids(thread, "c")) == ("axd", "cd")


async def test_save_of_loaded_messages_does_not_undo_a_switch(thread):
    await create_tree(thread)
    loaded = await thread.load()
    await thread.switch_branch("e")
    with pytest.raises(Conflict, match="Load it again"):
        await thread.save(loaded)


async def test_each_status_with_and_without_ids(thread):
    history = make_history("aBcDeF")
    ids = (await thread.append(*history)).ids
    await thread.edit(ids[1], make_assistant_message("edited"))
    await thread.remove(ids[2])
    await thread.erase(ids[3])
    await thread.create_branch(*make_history("G"), parent_id=ids[4])
    revision = await thread.revision()
    for messages in (history, list(map(Message, history, ids, strict=True))):
        matches = await thread.match_messages([*messages, make_user_message("new")])
        assert [match.status for match in matches] == [
            *("current", "superseded", "superseded", "erased", "current", "inactive", "new")
        ]
        assert [match.id for match in matches] == [*ids, None]
        assert [match.stored.data["content"] for match in matches if match.stored] == ["edited"]
    assert await thread.revision() == revision


async def test_equal_content_after_the_branch_point_is_new(thread):
    await thread.append(*make_history("aBcDe"))
    assert await match_statuses(thread, make_history("aBfD")) == "current current new new"
    assert await match_statuses(thread, make_history("Def")) == "current current new"
    assert await match_statuses(thread, [Message(make_user_message("a"), "unknown")]) == "new"


async def test_echo_matches_the_stored_reply(thread):
    reply = make_assistant_message("X") | {"reasoning_content": "Hmm."}
    await thread.append(make_user_message("a"), make_tool_calls("c"), make_tool_result("c", "42"), reply)
    matches = await thread.match_messages([make_user_message("a"), ECHO, make_user_message("b")])
    assert [(match.status, match.stored and match.stored.data) for match in matches] == [
        *(("current", None), ("current", reply), ("new", None))
    ]
    await thread.append(*make_history("bC"))
    assert await match_statuses(thread, [*make_history("aXb")]) == "current current current"


async def test_partial_history_matches_only_the_end_of_the_transcript(thread):
    ids = (await thread.append(*make_history("aBaXc"))).ids
    assert await match_statuses(thread, make_history("a"), partial=True) == "new"
    assert await match_statuses(thread, [ECHO, *make_history("cd")], partial=True) == "current current new"
    await thread.erase(ids[4])
    await thread.erase(ids[3])
    await thread.create_branch(parent_id=ids[0])
    assert await match_statuses(thread, make_history("Xcd"), partial=True) == "erased erased new"
    messages = [
        Message(data, message_id) for data, message_id in zip(make_history("aBaXc"), ids, strict=True)
    ]
    assert await match_statuses(thread, messages, partial=True) == "current inactive inactive erased erased"


async def test_echo_of_an_erased_reply_does_not_match_an_inactive_sibling(thread):
    question, first, second = (
        make_user_message("a"),
        *(make_assistant_message("X") | {"seed": seed} for seed in (1, 2)),
    )
    question_id, _ = (await thread.append(question, first)).ids
    await thread.erase((await thread.create_branch(second, parent_id=question_id)).ids[0])
    for sent, expected in (
        (ECHO, ("erased", False)),
        (second, ("erased", True)),
        (first, ("inactive", True)),
    ):
        _, match, _ = await thread.match_messages([question, sent, make_user_message("b")])
        assert (match.status, match.is_exact) == expected


async def test_tombstone_of_0_1_0_matches_a_langchain_message_without_its_id(thread, sql):
    def make_message(text, message_id=None):
        return {"type": "human", "data": {"content": text, "id": message_id}}

    await thread.append(*(Message(make_message(text, text), text) for text in "axb"))
    await thread.erase("x")
    sql("UPDATE threadstore_tombstones SET parent_id = NULL, fingerprint = NULL, locations = NULL")
    assert await match_statuses(thread, list(map(make_message, "axb"))) == "current erased current"
    assert await match_statuses(thread, list(map(make_message, "ayb"))) == "current new current"


async def test_messages_of_a_deleted_thread_are_erased(store, thread):
    await thread.append(*make_history("a"))
    messages = [*await thread.load(), make_user_message("b")]
    await thread.delete()
    assert await match_statuses(thread, messages) == "erased new"
    assert await match_statuses(store.thread("copy"), messages) == "new new"


@pytest.mark.parametrize("method", ["append", "save", "create_branch"])
async def test_write_reports_the_erased_message_that_it_skips(thread, method):
    await thread.append(*make_messages("ax"))
    await thread.erase("x")
    calls = {
        "append": lambda: thread.append(*make_messages("xb")),
        "save": lambda: thread.save(make_messages("axb")),
        "create_branch": lambda: thread.create_branch(*make_messages("xb"), parent_id="a"),
    }
    result = await calls[method]()
    assert (result.skipped_ids, result.ids[-2:], await load_ids(thread)) == (["x"], ["x", "b"], "ab")


@pytest.mark.parametrize("is_legacy", [False, True])
async def test_erased_message_stays_out_on_its_branch_only(thread, sql, is_legacy):
    erased_id = (await thread.save(make_history("aBxC"))).ids[2]
    await thread.erase(erased_id)
    if is_legacy:
        sql("UPDATE threadstore_tombstones SET parent_id = NULL, fingerprint = NULL, locations = NULL")
    for sent, expected in (("aD", "aD"), ("aDx", "aDx"), ("aBC", "aBC"), ("aD", "aD"), ("1aBxCe", "1aBCe")):
        result = await thread.save(make_history(sent))
        assert (await load_letters(thread), result.skipped_ids) == (
            expected,
            [erased_id] * (sent != expected),
        )


async def test_fingerprint_from_the_metadata_of_0_1_0_protects_a_thread_and_its_fork(thread, sql):
    history = make_history("aXb")
    erased_id = (await thread.save(history)).ids[1]
    await thread.metadata.set(REPLY_FINGERPRINTS, f"{compute_fingerprint(history[1])}.1", erased_id)
    await thread.erase(erased_id)
    sql("UPDATE threadstore_tombstones SET parent_id = NULL, fingerprint = NULL, locations = NULL")
    echoed = [history[0], ECHO, history[2]]
    for target in (await thread.fork("fork"), thread):
        assert await match_statuses(target, echoed) == "current erased current"
        assert (await target.save(echoed)).skipped_ids == [erased_id]
        assert (await target.append(*echoed)).skipped_ids == [erased_id]


@pytest.mark.parametrize("operation", ["fork", "prune", "rewind"])
async def test_tombstone_of_a_lost_branch_does_not_match_on_another_branch(store, thread, operation):
    question_id, reply_id = (await thread.append(*make_history("qA"))).ids
    _, erased_id = (await thread.create_branch(*make_history("By"), parent_id=question_id)).ids
    await thread.erase(erased_id)
    if operation == "rewind":
        await thread.rewind(question_id)
    await thread.switch_branch(reply_id)
    if operation == "fork":
        thread = await thread.fork("fork")
    if operation == "prune":
        await store.prune(branches_older_than=timedelta(0))
    assert await match_statuses(thread, make_history("qAy")) == "current current new"
    assert (await thread.match_messages(make_history("qBy")))[-1].id == erased_id
    assert (await thread.save(make_history("qAy"))).skipped_ids == []
    assert await load_letters(thread) == "qAy"


@pytest.mark.parametrize("operation", ["remove", "rewind", "save"])
async def test_stale_history_does_not_restore_an_erased_reply_to_a_removed_message(thread, operation):
    ids = (await thread.append(*make_history("qArB"))).ids
    if operation == "remove":
        await thread.remove(ids[2])
    elif operation == "rewind":
        await thread.rewind(ids[1])
    else:
        await thread.save(make_history("qAB"))
    await thread.erase(ids[3])
    assert await match_statuses(thread, make_history("qArB")) == "current current superseded erased"
    assert (await thread.save(make_history("qArB"))).skipped_ids == [ids[3]]
    assert await load_letters(thread) == "qAr"


async def test_replaced_content_of_a_message_that_was_never_active_is_superseded(thread):
    await thread.append(*make_messages("qa"))
    await thread.create_branch(*make_messages("b"), parent_id="q", activate=False)
    await thread.save([*make_messages("q"), Message(make_user_message("edited"), "b")])
    assert await match_statuses(thread, make_messages("qb")) == "current superseded"
