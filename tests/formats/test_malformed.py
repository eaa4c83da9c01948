"""A malformed message of a known format is stored, and never crashes a view."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.histories import generate_history
from tests.support.replay import STRATEGIES, count_view_tokens
from tests.support.validator import FORMATS
from threadstore import Compactor, ContextTooLarge, Message, Store, UnknownFormat, passages, role_of

INVALID_VALUES = [
    None,
    7,
    True,
    "",
    "text",
    "tool",
    [],
    [None],
    [[]],
    ["x"],
    [{}],
    {},
    {"type": []},
    "long " * 900,
]


def iterate_fields(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from iterate_fields(value[key])


def corrupt_message(message, random):
    message = copy.deepcopy(message)
    container, key = random.choice(list(iterate_fields(message)))
    if random.random() < 0.2:
        del container[key]
    else:
        container[key] = copy.deepcopy(random.choice(INVALID_VALUES))
    return message


async def append_and_check_views(thread, format, random):
    messages = [
        corrupt_message(m.data, random) if random.random() < 0.3 else m.data
        for m in generate_history(format, random)
    ]
    strategy = STRATEGIES[random.choice(list(STRATEGIES))](lambda request: "a summary")
    compactor = Compactor(random.choice([200, 800]), strategy)
    kept = []
    for index, message in enumerate(messages):
        passages(message)
        kept.append(Message(message, id=str(index)))
        await thread.append(kept[-1])
        try:
            assert count_view_tokens((await compactor.context(thread)).messages) <= compactor.max_tokens
        except UnknownFormat, ContextTooLarge:
            kept = [stored for stored in kept[:-1] if role_of(stored.data) != "unknown"]
            await thread.save(kept)


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=5)
@given(st.randoms(use_true_random=True))
async def test_malformed_messages_never_crash_an_append_or_a_view(tmp_path_factory, format, random):
    async with Store(f"sqlite:///{tmp_path_factory.mktemp('malformed')}/chat.db") as store:
        await append_and_check_views(store.thread("chat"), format, random)
