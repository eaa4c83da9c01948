"""Matching of re-sent messages to stored, replaced and erased ones."""

import pytest

from tests.support.chats import (
    load_transcript,
    make_assistant_message,
    make_tool_calls,
    make_tool_result,
    make_turns,
    make_user_message,
)
from tests.support.upstream import DEFAULT_REPLY


async def test_reformatted_reply_is_not_an_edit(chat, upstream, thread):
    reply = make_tool_calls("c1", arguments='{"a": 1, "b": 2}') | {
        "content": " Looking.\n",
        "reasoning_content": "Hm.",
    }
    upstream.script.append(reply)
    await chat.post_completion(make_user_message("a"), stream=True)
    [call] = make_tool_calls("c1", arguments='{"b":2,"a":1}')["tool_calls"]
    history = []
    for content in ("Looking.", [{"type": "text", "text": "Looking. "}]):
        resent_reply = {
            **make_assistant_message(content),
            "refusal": None,
            "annotations": [],
            "tool_calls": [call | {"index": 0}],
        }
        history += [DEFAULT_REPLY, make_user_message("b")] if history else [make_tool_result("c1", "found")]
        await chat.post_completion(make_user_message("a"), resent_reply, *history)
        assert upstream.requests[-1]["messages"] == [make_user_message("a"), reply, *history]
    assert len(await thread.versions((await thread.load())[1].id)) == 1

    await chat.post_completion(
        make_user_message("a"), make_assistant_message("Something else."), make_user_message("b")
    )
    assert await load_transcript(thread) == [
        make_user_message("a"),
        make_assistant_message("Something else."),
        make_user_message("b"),
        DEFAULT_REPLY,
    ]


@pytest.mark.parametrize("erased_index", [0, 1, 2, 3])
async def test_resent_history_does_not_restore_an_erased_message(chat, upstream, thread, erased_index):
    upstream.script += [
        make_assistant_message(f"{text}\n") | {"reasoning_content": "Hm."} for text in ("<1>", "<3>")
    ]
    history = [
        make_user_message("<0>"),
        make_assistant_message("<1>") | {"refusal": None},
        make_user_message("<2>"),
        make_assistant_message("<3>"),
    ]
    await chat.post_completion(*history[:1])
    await chat.post_completion(*history[:3])
    await thread.erase((await thread.load())[erased_index].id)
    for new_messages in (
        [make_user_message("x")],
        [make_user_message("x"), DEFAULT_REPLY, make_user_message("y")],
    ):
        response = await chat.post_completion(*history, *new_messages, stream=len(new_messages) > 1)
        assert (response.status_code, response.headers["x-skipped-messages"]) == (200, str(erased_index))
        assert f"<{erased_index}>" not in str([await load_transcript(thread), upstream.requests[-1]])
        assert len(await thread.load()) == 4 + len(new_messages)


@pytest.mark.parametrize(("mode", "start"), [("history", 0), ("append", 0), ("append", 1)])
async def test_resending_an_erased_appended_reply_does_not_restore_it(chat, upstream, thread, mode, start):
    upstream.script.append(make_assistant_message("Secret. ") | {"reasoning_content": "Hm."})
    reply_id = (await chat.post_completion(make_user_message("a"), mode="append")).headers["x-message-id"]
    fork = await thread.fork("fork")
    await thread.erase(reply_id)
    sent = [make_user_message("a"), make_assistant_message("Secret."), make_user_message("b")][start:]
    for target_thread in (thread, fork):
        options = {"mode": "append", "headers": {"X-Thread-Id": target_thread.id}}
        assert (await chat.post_completion(make_assistant_message("Secret."), **options)).status_code == 409
        response = await chat.post_completion(*sent, **options | {"mode": mode})
        assert response.headers["x-skipped-messages"] == str(1 - start)
        assert await load_transcript(target_thread) == [
            make_user_message("a"),
            make_user_message("b"),
            DEFAULT_REPLY,
        ]


@pytest.mark.parametrize("mode", ["history", "append"])
async def test_erased_reply_of_another_program_is_not_restored(chat, thread, mode):
    result = await thread.append(
        make_user_message("a"), make_assistant_message("Secret. ") | {"reasoning_content": "Hm."}
    )
    await thread.erase(result.ids[1])
    await chat.post_completion(
        *[make_user_message("a")] * (mode == "history"),
        make_assistant_message("Secret."),
        make_user_message("b"),
        mode=mode,
    )
    assert await load_transcript(thread) == [make_user_message("a"), make_user_message("b"), DEFAULT_REPLY]


async def test_erased_reply_is_not_restored_in_a_fork(chat, upstream, thread):
    upstream.script += [
        make_assistant_message("Secret.") | {"reasoning_content": reasoning} for reasoning in "12"
    ]
    await chat.post_completion(make_user_message("a"))
    reply_id = (await chat.post_completion(make_user_message("a"))).headers["x-message-id"]
    fork = await thread.fork("fork")
    await thread.erase(reply_id)
    for target_thread in (thread, fork):
        await chat.post_completion(
            make_user_message("a"),
            make_assistant_message("Secret."),
            make_user_message("b"),
            headers={"X-Thread-Id": target_thread.id},
        )
        assert await load_transcript(target_thread) == [
            make_user_message("a"),
            make_user_message("b"),
            DEFAULT_REPLY,
        ]


@pytest.mark.parametrize(
    ("user_texts", "erased_indexes"), [("aaa", [1]), ("abc", [3]), ("abc", [0, 2]), ("abb", [0, 1])]
)
async def test_resent_history_preserves_remaining_ids_after_an_erasure(
    chat, thread, user_texts, erased_indexes
):
    history = []
    for text in user_texts:
        await chat.post_completion(*history, make_user_message(text))
        history += [make_user_message(text), DEFAULT_REPLY]
    ids = [message.id for message in await thread.load()]
    for index in reversed(erased_indexes):
        await thread.erase(ids.pop(index))
    assert (await chat.post_completion(*history, make_user_message("z"))).status_code == 200
    assert [message.id for message in await thread.load()][:-2] == ids


async def test_request_ending_with_an_erased_message_is_rejected(chat, upstream, thread):
    await chat.post_completion(*make_turns(1), make_user_message("a"))
    await thread.erase((await thread.load())[2].id)
    response = await chat.post_completion(*make_turns(1), make_user_message("a"))
    assert (response.status_code, "erased" in response.text, len(upstream.requests)) == (409, True, 1)


async def test_resending_a_replaced_reply_restores_its_id_data_and_fields(chat, upstream, thread):
    upstream.script.append(first_reply := make_assistant_message("1") | {"reasoning_content": "Hm."})
    reply_id = (await chat.post_completion(make_user_message("a"))).headers["x-message-id"]
    await chat.post_completion(make_user_message("a"))
    await chat.post_completion(make_user_message("a"), make_assistant_message("1"), make_user_message("b"))
    reply = (await thread.load())[1]
    assert (reply.id, reply.data, reply.fields["model"]) == (reply_id, first_reply, "m")


async def test_later_repetition_does_not_match_the_first_message(chat, thread):
    await thread.append(make_user_message("a"), DEFAULT_REPLY, make_user_message("b"))
    assert (await chat.post_completion(make_user_message("b"))).status_code == 409


async def test_resent_tool_results_regenerate_their_reply(chat, upstream, thread):
    upstream.script += [make_tool_calls("c"), make_tool_calls("c"), make_assistant_message("Lost.")]
    for message in (make_user_message("a"), *[make_tool_result("c", "found")] * 3):
        await chat.post_completion(message, mode="append")
    assert await load_transcript(thread) == [
        make_user_message("a"),
        *[make_tool_calls("c"), make_tool_result("c", "found")] * 2,
        DEFAULT_REPLY,
    ]
    siblings = await thread.list_siblings((await thread.load())[-1].id)
    assert [sibling.data for sibling in siblings] == [make_assistant_message("Lost."), DEFAULT_REPLY]


async def test_removing_cache_control_from_the_first_message_is_an_edit(chat, thread):
    await chat.post_completion(
        make_user_message([{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}])
    )
    await chat.post_completion(make_user_message("a"), DEFAULT_REPLY, make_user_message("b"))
    assert await load_transcript(thread) == [
        make_user_message("a"),
        DEFAULT_REPLY,
        make_user_message("b"),
        DEFAULT_REPLY,
    ]


async def test_prefix_of_a_finished_reply_is_not_appended(chat, thread):
    await chat.post_completion(make_user_message("a"), mode="append")
    await chat.post_completion(make_assistant_message("All is"), make_user_message("b"), mode="append")
    assert await load_transcript(thread) == [
        make_user_message("a"),
        DEFAULT_REPLY,
        make_user_message("b"),
        DEFAULT_REPLY,
    ]


@pytest.mark.parametrize("is_erased", [False, True])
@pytest.mark.parametrize(("mode", "start"), [("history", 0), ("append", 1)])
async def test_reply_is_recognized_under_a_client_generated_id(chat, thread, mode, start, is_erased):
    reply_id = (await chat.post_completion(make_user_message("a"))).headers["x-message-id"]
    if is_erased:
        await thread.erase(reply_id)
    history = [make_user_message("a"), DEFAULT_REPLY | {"id": "client-1"}, make_user_message("b")]
    await chat.post_completion(*history[start:], mode=mode)
    assert await load_transcript(thread) == [
        history[0],
        *[DEFAULT_REPLY] * (not is_erased),
        history[2],
        DEFAULT_REPLY,
    ]
    assert await thread.list_branch_points() == {}


@pytest.mark.parametrize("mode", ["history", "append"])
async def test_new_message_equal_to_an_erased_one_is_stored(chat, thread, mode):
    history = [*make_turns(1), make_user_message("yes"), *make_turns(2, 1)[1:]]
    await thread.erase((await thread.append(*history)).ids[2])
    response = await chat.post_completion(*history * (mode == "history"), make_user_message("yes"), mode=mode)
    assert response.headers.get("x-skipped-messages") == ("2" if mode == "history" else None)
    assert await load_transcript(thread) == [*history[:2], *history[3:], history[2], DEFAULT_REPLY]


def make_history(letters):
    """A lowercase letter is a user message, and an uppercase letter a reply."""
    return [(make_assistant_message if letter.isupper() else make_user_message)(letter) for letter in letters]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        # The client returns to a branch after its window has moved past the erased messages' parent.
        ("aB aBxX -X -x aBxXcC aB aBdD aBdDeE dDeEfF xXcCgG", "cCg"),
        # Repeated texts make the window look like the transcript's first and last message.
        ("aA aAaB aAaBxC -x aA aAaD aAaDaB aBxCdE", "aBCd"),
        # Another server answered a repetition of the erased message.
        ("xA xAbB -x xAbBxCdD", "AbBxCd"),
    ],
)
async def test_trimmed_history_does_not_restore_an_erased_message(chat, upstream, thread, steps, expected):
    """A step erases the message after its "-", or is a request followed by its reply."""
    for step in steps.split():
        if step.startswith("-"):
            await thread.erase(
                next(each.id for each in await thread.load() if each.data["content"] == step[1])
            )
        else:
            *request, reply = make_history(step)
            upstream.script.append(reply)
            response = await chat.post_completion(*request)
    assert await load_transcript(thread) == [*make_history(expected), reply]
    assert upstream.requests[-1]["messages"][-len(expected) :] == make_history(expected)
    assert len(response.headers["X-Skipped-Messages"].split(",")) == len(request) - len(expected)


async def test_stale_client_does_not_restore_a_deleted_thread_whose_id_is_reused(chat, thread):
    await thread.save(make_history("aXyZ"))
    await thread.delete()
    await chat.post_completion(make_user_message("a"))
    response = await chat.post_completion(*make_history("aXyZb"))
    assert (response.status_code, "deleted" in response.text) == (409, True)
    interrupted_reply = make_assistant_message(DEFAULT_REPLY["content"][:3])
    response = await chat.post_completion(make_user_message("a"), interrupted_reply, make_user_message("b"))
    assert response.status_code == 200


def make_signed_call(signature):
    [call] = (reply := make_tool_calls("c"))["tool_calls"]
    return reply | {"tool_calls": [call | {"extra_content": {"google": {"thought_signature": signature}}}]}


@pytest.mark.parametrize(("mode", "start"), [("history", 0), ("append", 1)])
async def test_value_in_an_echo_overrides_the_stored_one(chat, upstream, mode, start):
    upstream.script.append(make_signed_call("expired") | {"reasoning_content": "Hm."})
    await chat.post_completion(make_user_message("a"))
    history = [make_user_message("a"), make_signed_call("repaired"), make_tool_result("c", "found")]
    await chat.post_completion(*history[start:], mode=mode)
    assert upstream.requests[-1]["messages"][1] == make_signed_call("repaired") | {"reasoning_content": "Hm."}


async def test_dropped_fields_are_restored_only_for_their_model(chat, upstream):
    upstream.script.append(reply := make_signed_call("s") | {"reasoning_content": "Hm."})
    await chat.post_completion(make_user_message("a"))
    history = [make_user_message("a"), make_tool_calls("c"), make_tool_result("c", "found")]
    for model, expected in (("m", reply), ("other", make_tool_calls("c")), ("m", reply)):
        await chat.post_completion(*history, model=model)
        assert upstream.requests[-1]["messages"][1] == expected
