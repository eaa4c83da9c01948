"""A compaction's record says whether eviction continued after its strategy."""

import pytest

from tests.support.chats import make_turns
from threadstore import Compactor, clear_tool_results, compose, evict_oldest


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (clear_tool_results(), True),
        (evict_oldest(), False),
        (compose(clear_tool_results(), evict_oldest()), False),
    ],
)
async def test_record_states_whether_fallback_eviction_removed_messages(thread, strategy, expected):
    await thread.append(*make_turns(12))
    await Compactor(1000, strategy).context(thread)
    [record] = await Compactor.compactions(thread)
    assert record.removed
    assert record.used_fallback_eviction is expected
