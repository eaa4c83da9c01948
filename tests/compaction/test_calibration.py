"""Calibration of token estimates from the usage that a provider reports."""

import pytest

from tests.support.chats import make_labeled_text, make_system_message, make_turns, make_user_message
from threadstore import Compactor, estimate_tokens, summarize_oldest


async def test_calibration_separates_token_ratio_from_fixed_overhead(thread):
    def count_actual_tokens(view):
        return round(1.25 * sum(map(estimate_tokens, view.messages))) + 1500

    for number in range(60):
        await thread.append(*make_turns(2, 2 * number))
        view = await Compactor(8000).context(thread)
        if number > 8:
            assert view.tokens == pytest.approx(count_actual_tokens(view), rel=0.02)
            assert count_actual_tokens(view) < 8100
        await Compactor(8000).report_usage(view, count_actual_tokens(view))
    assert await Compactor.compactions(thread)


@pytest.mark.parametrize("usage", [0, 3, None, {"usage": {"prompt_tokens": 0}}])
async def test_missing_or_implausible_usage_is_ignored(thread, usage):
    await thread.append(*make_turns(5))
    compactor = Compactor(1000)
    view_before = await compactor.context(thread)
    await compactor.report_usage(view_before, usage)
    assert await compactor.context(thread) == view_before


async def test_outlier_usage_does_not_cause_compaction_loop(thread, summarize):
    await thread.append(
        make_system_message("rules"), *make_turns(20), make_user_message(make_labeled_text("last1"))
    )
    compactor = Compactor(3000, summarize_oldest(summarize))
    await compactor.report_usage(await compactor.context(thread), 500_000)
    compacted = [bool((await compactor.context(thread)).compaction) for _ in range(4)]
    assert compacted == [False] * 4
