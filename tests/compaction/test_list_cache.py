"""A list whose content exceeds the cache's capacity is cached without its content."""

import pytest

from threadstore import Compactor, Message
from threadstore.compaction import list_cache
from threadstore.invalidation import acquire_token


@pytest.fixture(autouse=True)
def small_capacity(monkeypatch):
    monkeypatch.setattr(list_cache, "_CACHE_CAPACITY_BYTES", 100_000)


def make_messages(count):
    roles = ["system", *["user", "assistant"] * count]
    return [{"role": roles[index], "content": f"Message {index}. " * 50} for index in range(count)]


async def test_only_appended_messages_are_validated(store, monkeypatch):
    compactor, validated, validate_messages = Compactor(2000), [], list_cache.validate_messages
    await compactor.fit(make_messages(100), store.metadata)
    monkeypatch.setattr(
        list_cache,
        "validate_messages",
        lambda batch, start: validated.extend(batch) or validate_messages(batch, start),
    )
    messages = make_messages(102)
    assert (await compactor.fit(messages, store.metadata)).messages[-2:] == messages[-2:]
    assert validated == messages[-2:]


@pytest.mark.parametrize("has_envelopes", [False, True])
async def test_view_has_the_content_that_the_cache_dropped(has_envelopes):
    compactor, data = Compactor(100_000), make_messages(100)
    data[20]["extra"] = {"b": [1.0, True, None], "a": b"bytes"}
    messages = [Message(value, f"m{index}", index == 5, {"n": index}) for index, value in enumerate(data)]
    inputs = messages if has_envelopes else data
    await compactor.fit(inputs)
    data[50]["content"] = "An edit, after which every message is read again."
    assert repr((await compactor.fit(inputs)).messages) == repr(
        (await Compactor(100_000).fit(inputs)).messages
    )


def test_mutation_after_validation_does_not_change_the_list():
    cache, messages = list_cache.ListCache(), make_messages(100)
    cache.validate_list(messages, "address", acquire_token(None))
    validated = cache.validate_list(messages, "address", acquire_token(None))
    assert validated.packed_blocks
    messages[17]["content"] = "An edit."
    assert [message.snapshot for message in validated.iterate_messages(15, 35)] == make_messages(100)[15:35]
