"""Views of one transcript under every strategy, for the tests that pass them to a provider's SDK."""

import random

from tests.support.chats import ScriptedSummarizer
from threadstore import (
    Compactor,
    clear_tool_results,
    compose,
    estimate_tokens,
    evict_oldest,
    strip_media,
    summarize_oldest,
    truncate_large_messages,
)

LONG_TEXT = "the parcel left the depot " * 120
IMAGE = random.Random(0).randbytes(3000)


async def fit_messages(transcript, budget=10**6, strategy=None):
    return (await Compactor(budget, strategy or evict_oldest()).fit(transcript)).messages


async def reduce_messages(transcript, strategy):
    """Return the view for a budget that is one token too small, so that `strategy` runs."""
    return await fit_messages(transcript, sum(map(estimate_tokens, transcript)) - 1, strategy)


async def build_views(transcript):
    """Return `transcript`, which must be valid, and its views for many strategies and budgets."""
    views = [await fit_messages(transcript)]
    assert views == [transcript]
    summarize = summarize_oldest(ScriptedSummarizer())
    reduce = compose(strip_media(), truncate_large_messages(40))
    total_tokens = sum(map(estimate_tokens, transcript))
    for strategy in (evict_oldest(), summarize, reduce, compose(clear_tool_results(0), summarize)):
        for budget in (150, 400, 1200, total_tokens // 3, total_tokens - 1):
            views.append(await fit_messages(transcript, budget, strategy))
            assert sum(map(estimate_tokens, views[-1])) <= budget
    return views
