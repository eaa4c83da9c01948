"""Parse a search query into weighted clauses. Every string is a valid query: there are no syntax errors."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import NamedTuple

from threadstore.errors import InvalidArgument
from threadstore.storage.search.analyzer import STOP_WORDS, analyze_word, extract_terms
from threadstore.storage.search.spelling import extract_words, is_unspaced, restore_gershayim

MAX_QUERY_LENGTH = 100_000

_QUOTED_PATTERN = re.compile(r'["“„「]([^"“”„「」]*)["”“」]')
_HYPHEN_PATTERN = re.compile("[\u2010\u2012\u2212]")
_COMPOUND_PATTERN = re.compile(r"(?<![A-Za-z0-9])([A-Za-z0-9]+(?:[-_./@][A-Za-z0-9]+)+)")

_STOP_WORD_WEIGHT = 0.02
_IDENTIFIER_WEIGHT = 8.0  # Large enough for a long tool result with the identifier to outrank short messages.


class Clause(NamedTuple):
    """One term, or a phrase whose terms must be adjacent."""

    terms: tuple[str, ...]
    weight: float

    @property
    def is_stop_word(self) -> bool:
        return self.weight <= _STOP_WORD_WEIGHT


class ClauseMatcher:
    """Finds clauses in a text's terms, in a time that does not grow with the number of clauses."""

    def __init__(self, clauses: Iterable[Clause]) -> None:
        self._clauses = {clause.terms: clause for clause in clauses}
        self._lengths_by_first_term: dict[str, set[int]] = {}
        for terms in self._clauses:
            self._lengths_by_first_term.setdefault(terms[0], set()).add(len(terms))

    def find_occurrences(self, terms: list[str]) -> list[tuple[int, Clause]]:
        """Return each index in `terms` at which a clause starts, with that clause, in order."""
        return [
            (index, clause)
            for index in compress(range(len(terms)), map(self._lengths_by_first_term.__contains__, terms))
            for length in self._lengths_by_first_term[terms[index]]
            if (clause := self._clauses.get(tuple(terms[index : index + length])))
        ]


def parse_query(query: object) -> list[Clause]:
    if not isinstance(query, str):
        raise InvalidArgument(f"query must be a string, not {type(query).__name__}.")
    if len(query) > MAX_QUERY_LENGTH:
        raise InvalidArgument(f"query has {len(query):,} characters, and the limit is {MAX_QUERY_LENGTH:,}.")
    weights: dict[tuple[str, ...], float] = {}
    # `split` puts the captured group at the odd indexes.
    for index, text in enumerate(_QUOTED_PATTERN.split(restore_gershayim(query))):
        for terms, weight in [_parse_phrase(text)] if index % 2 else _parse_unquoted_text(text):
            if terms:
                weights[terms] = max(weight, weights.get(terms, 0))
    return [Clause(terms, weight) for terms, weight in weights.items()]


def _parse_phrase(text: str) -> Clause:
    return Clause(tuple(extract_terms(text)), weight=min(len(extract_words(text)), 2))


def _parse_unquoted_text(text: str) -> Iterator[Clause]:
    # An identifier may have full-width characters, or the non-breaking hyphens that models write.
    text = _HYPHEN_PATTERN.sub("-", unicodedata.normalize("NFKC", text))
    for index, part in enumerate(_COMPOUND_PATTERN.split(text)):
        if index % 2 and re.search(r"[\d_@]", part):
            # An identifier such as ORD-7731 is a phrase, so that it does not match every other order.
            yield Clause(tuple(extract_terms(part)), _IDENTIFIER_WEIGHT if len(part) > 4 else 1.0)
            continue
        for word in extract_words(part):
            if is_unspaced(word) and len(word) > 1:
                yield from (Clause((bigram,), 1.0) for bigram in analyze_word(word)[1::2])
            else:
                yield Clause(analyze_word(word), _get_word_weight(word.partition("'")[0]))


def _get_word_weight(word: str) -> float:
    if word in STOP_WORDS:
        return _STOP_WORD_WEIGHT
    return _IDENTIFIER_WEIGHT if len(word) > 4 and re.search(r"\d", word) else 1.0
