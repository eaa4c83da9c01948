"""The binary format of a segment."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tests.support.chats import make_user_message
from threadstore.storage.search.segments import TermHashCache, build_segments


@given(st.lists(st.lists(st.sampled_from(["w1", "w2", "w3", "w4", "w5"])), min_size=1, max_size=64))
def test_postings_give_each_entrys_term_frequency(texts):
    term_codes = TermHashCache()
    [segment] = build_segments(
        term_codes,
        ["owner ann"],
        [(position, "id", "user", make_user_message(" ".join(text))) for position, text in enumerate(texts)],
    )
    for term in ("w1", "w2", "w3", "w4", "w5", "absent"):
        expected = Counter({position: min(text.count(term), 4) for position, text in enumerate(texts)})
        assert (
            Counter({byte % 64: byte // 64 + 1 for byte in segment.find_postings(term_codes[term])})
            == expected
        )
