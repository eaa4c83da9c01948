"""Query parsing: identifiers, phrases and arbitrary input."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.storage.search.helpers import append_texts, make_filler_messages, search_ids
from threadstore import InvalidArgument, Store
from threadstore.storage.search.analyzer import extract_terms
from threadstore.storage.search.query import parse_query


async def test_an_identifier_matches_as_a_phrase_and_ranks_first(thread):
    await append_texts(
        thread, ours="I mean ord-7731.", other="Refund status of ORD-7732", apart="7731 is no ORD"
    )
    await thread.append(*make_filler_messages(20))
    assert await search_ids(thread, "ORD-7731") == ["ours"]
    assert await search_ids(thread, "refund status ORD-7731") == ["ours", "other"]
    assert set(await search_ids(thread, "7731")) == {"ours", "apart"}


async def test_quoted_text_matches_as_a_phrase(thread):
    await append_texts(
        thread, phrase="a red apple", pie="pie", **{f"m{index}": "apple red" for index in range(150)}
    )
    assert await search_ids(thread, '"red apples"') == await search_ids(thread, "“red apple”") == ["phrase"]
    assert set(await search_ids(thread, '"red apple" pie')) == {"phrase", "pie"}


async def test_operators_and_punctuation_cause_no_syntax_error(store, thread):
    await append_texts(thread, one="walrus")
    for operator in [
        '"',
        "AND OR NOT",
        "NEAR(",
        "*",
        "x:y",
        "'",
        "\\",
        "& | ! <->",
        "\0",
        "\ud800",
        '""',
        "%",
    ]:
        assert await search_ids(store, operator) == []
        assert await search_ids(store, f"{operator} walrus") == ["one"]
    assert await search_ids(thread, "") == await search_ids(store.thread("unknown"), "walrus") == []


@given(st.text())
def test_query_clauses_contain_only_terms_of_the_query_text(text):
    text_terms = set(extract_terms(text))
    assert all(clause.terms and clause.weight > 0 for clause in parse_query(text))
    assert all(set(clause.terms) <= text_terms for clause in parse_query(" ".join(text.split('"'))))


@pytest.mark.parametrize(
    ("query", "limit"), [(None, 1), ("a", 0), ("a", "3"), ("a" * 100_001, 1)], ids=range(4)
)
async def test_an_invalid_query_or_limit_is_named_in_the_error(sqlite_url, query, limit):
    async with Store(sqlite_url) as store:
        with pytest.raises(InvalidArgument, match=r"query|limit"):
            await store.search(query, limit=limit)
