"""Property tests: the view invariants hold for random transcripts in every format and strategy."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.chats import make_tool_calls, make_tool_result, make_user_message
from tests.support.histories import generate_alternating_history, generate_history
from tests.support.replay import INVALID_STRATEGIES, STRATEGIES
from tests.support.replay_driver import replay_transcript
from tests.support.validator import FORMATS
from threadstore import Compactor, Store

BUDGETS = [60, 150, 300, 600, 1200, 2500]


@pytest.mark.parametrize("strategy", STRATEGIES | INVALID_STRATEGIES)
@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=3)
@given(st.randoms(use_true_random=True), st.sampled_from(BUDGETS[::-1]), st.sampled_from([1, 2, 7]))
async def test_every_view_satisfies_invariants(format, strategy, random, budget, step):
    await replay_transcript(format, generate_history(format, random), strategy, budget, step)


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=6)
@given(st.randoms(use_true_random=True), st.sampled_from(BUDGETS[:1:-1]), st.sampled_from(list(STRATEGIES)))
async def test_alternating_transcript_gives_alternating_views(format, random, budget, strategy):
    await replay_transcript(format, generate_alternating_history(format, random), strategy, budget)


@pytest.mark.parametrize("generate_transcript", [generate_history, generate_alternating_history])
@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=2)
@given(st.randoms(use_true_random=True), st.sampled_from(BUDGETS[2:]), st.sampled_from(list(STRATEGIES)))
async def test_warm_compactor_cold_compactor_and_fit_return_equal_views(
    tmp_path_factory, format, generate_transcript, random, budget, strategy
):
    async with Store(f"sqlite:///{tmp_path_factory.mktemp('views')}/chat.db") as store:
        await replay_transcript(
            format, generate_transcript(format, random), strategy, budget, thread=store.thread("chat")
        )


async def test_result_is_kept_when_its_call_has_unknown_format(thread):
    unknown_format_call = {**make_tool_calls("a", "b"), "role": "Assistant"}
    messages = [
        make_user_message("Look."),
        unknown_format_call,
        make_tool_result("a", "one"),
        make_tool_result("b", "two"),
        make_user_message("And?"),
    ]
    warm_compactor = Compactor(1000)
    for message_count, message in enumerate(messages, 1):
        await thread.append(message)
        for compactor in (warm_compactor, Compactor(1000)):
            assert (await compactor.context(thread)).messages == messages[:message_count]

    # A result whose call id is not in the unknown-format message is still an orphan.
    assert (await warm_compactor.fit([*messages[:3], make_tool_result("c", "three")])).messages == messages[
        :3
    ]
