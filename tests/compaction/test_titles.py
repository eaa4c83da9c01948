"""`generate_title`."""

import pytest

from tests.support.chats import make_assistant_message, make_system_message, make_user_message
from threadstore import InvalidArgument, Message, generate_title

RESPONSE = {
    "model": "small",
    "choices": [{"message": {"content": '<think>Hm.</think>**Title: "Lost parcel"**\nIt fits.'}}],
    "usage": {"prompt_tokens": 30, "completion_tokens": 4},
}


@pytest.fixture(autouse=True)
async def store_conversation(thread):
    await thread.append(
        make_system_message("Be brief."),
        Message(make_user_message("Where is my order?"), "question"),
        Message(make_assistant_message("In transit."), "reply"),
        Message(make_user_message("Thanks."), "later"),
    )


async def test_title_is_generated_and_billed_once(store, thread):
    prompts = []

    def send(messages):
        prompts.append(messages[0]["content"])
        return RESPONSE

    assert [await generate_title(thread, send), await generate_title(thread, send)] == ["Lost parcel", None]
    assert (await thread.info()).title == "Lost parcel"
    await thread.update(title="")
    assert await generate_title(thread, send) is None
    [prompt] = prompts
    assert [text in prompt for text in ("my order", "In transit", "Thanks", "brief")] == [
        True,
        True,
        False,
        False,
    ]
    [total] = await store.get_usage(group_by=("purpose", "model"))
    assert (total.purpose, total.model, total.input_tokens) == ("title", "small", 30)


@pytest.mark.parametrize("change", ["renamed", "erased", "deleted"])
async def test_change_during_the_model_call_discards_the_title(thread, change):
    async def send(_):
        if change == "renamed":
            await thread.update(title="Mine")
        else:
            await (thread.erase("reply") if change == "erased" else thread.delete())
        return RESPONSE

    assert await generate_title(thread, send) is None
    info = await thread.info()
    assert (info and info.title, info is None) == (
        "Mine" if change == "renamed" else None,
        change == "deleted",
    )


async def test_erasing_a_source_clears_only_the_generated_title(thread):
    await generate_title(thread, lambda _: "Lost parcel")
    fork, renamed_fork = await thread.fork("fork"), await thread.fork("renamed")
    await renamed_fork.update(title="Mine")
    await thread.erase("later")
    assert (await thread.info()).title == "Lost parcel"
    await thread.erase("question")
    assert [(await each.info()).title for each in (thread, fork, renamed_fork)] == [None, None, "Mine"]
    assert await generate_title(thread, lambda _: "Delivery\0status") == "Delivery status"


async def test_empty_response_and_invalid_arguments_set_no_title(thread):
    assert await generate_title(thread, lambda _: " ") is None
    with pytest.raises(InvalidArgument, match="send"):
        await generate_title(thread, "model")
    assert (await thread.info()).title is None
