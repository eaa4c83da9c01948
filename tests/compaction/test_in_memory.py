import json
import random

import pytest

from tests.support.chats import make_user_message
from threadstore import Compactor, InMemory, InvalidMessage, Message
from threadstore.compaction import list_cache


def make_messages(count):
    return [
        {
            "role": ("user", "assistant")[index % 2],
            "content": f"Message {index}. " * 10,
            "extra": {"a": 1, "b": [0.0]},
        }
        for index in range(count)
    ]


def test_in_memory_has_no_public_attributes():
    assert [name for name in dir(InMemory([])) if not name.startswith("_")] == []


@pytest.mark.parametrize("messages", ["Hello.", make_user_message("Hello."), None])
def test_non_list_input_is_rejected(messages):
    with pytest.raises(InvalidMessage, match="list of messages"):
        InMemory(messages)


@pytest.mark.parametrize(
    "extra",
    [
        {"a": True, "b": [0.0]},
        {"a": 1.0, "b": [0.0]},
        {"a": 1, "b": [-0.0]},
        {"b": [0.0], "a": 1},
        {"a": 2**70},
    ],
)
async def test_in_place_mutation_is_detected_even_if_it_compares_equal(extra):
    compactor, messages = Compactor(100_000), make_messages(41)
    await compactor.fit(messages)
    messages[3]["extra"].clear()
    messages[3]["extra"].update(extra)
    assert json.dumps((await compactor.fit(messages)).messages) == json.dumps(messages)


async def test_invalid_in_place_mutation_reports_the_message_index():
    compactor, messages = Compactor(100_000), make_messages(41)
    await compactor.fit(messages)
    messages[20]["extra"]["b"].append(float("nan"))
    with pytest.raises(InvalidMessage, match="Message 20"):
        await compactor.fit(messages)


async def test_only_appended_messages_are_validated(store, monkeypatch):
    compactor, messages, validated = Compactor(2000), make_messages(501), []
    await compactor.fit(messages, store.metadata)
    validate_messages = list_cache.validate_messages
    monkeypatch.setattr(
        list_cache,
        "validate_messages",
        lambda batch, start: validated.extend(batch) or validate_messages(batch, start),
    )
    view = await compactor.fit(make_messages(503), store.metadata)
    assert view.from_checkpoint
    assert len(validated) == 2


@pytest.mark.parametrize("is_thread_scoped", [True, False])
async def test_cached_view_equals_uncached_view(store, thread, is_thread_scoped):
    rng, metadata = random.Random(6), thread.metadata if is_thread_scoped else store.metadata
    warm_compactor, messages = Compactor(900), [Message(data) for data in make_messages(21)]
    for step in range(80):
        action, target = rng.randrange(9), rng.choice(messages)
        if action == 0:
            target.data["content"] = f"Edit {step}."
        elif action == 1:
            for message in messages:
                message.pinned = message is target
        elif action == 2 and len(messages) > 4:
            del messages[-2:]
        elif action == 3:
            await Compactor(900).compact(InMemory(messages, metadata))
        else:
            messages += (Message(data | {"step": step}) for data in make_messages(len(messages) + 2)[-2:])
        view = await warm_compactor.fit(messages, metadata)
        cold_view = await Compactor(900).peek(InMemory(messages, metadata))
        assert (view.messages, view.tokens) == (cold_view.messages, cold_view.tokens)
