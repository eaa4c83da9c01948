"""BM25 ranking for conversations, in which a message also scores for the terms of adjacent messages.

Scores are computed here, from the search's scope only, so that both databases return the same order.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress, pairwise
from operator import attrgetter
from typing import NamedTuple

from threadstore.storage.search.batches import (
    CONTEXT_RADIUS,
    EXCLUDED_FLAG,
    MAX_DENSE_CLAUSES,
    NAMED_SPEAKER_FLAG,
    Entry,
    ScoringBatch,
)
from threadstore.storage.search.byte_vectors import (
    IS_ZERO_TABLE,
    MAX_TOTAL_WEIGHT,
    apply_mask,
    build_translation_table,
    compute_maximum,
    compute_weighted_sum,
    shift_values,
)
from threadstore.storage.search.query import Clause
from threadstore.storage.search.request import SearchRequest
from threadstore.storage.search.segments import (
    BUCKET_LENGTHS,
    ENTRY_ROLES,
    QUESTION_FLAG,
    RECALLED_FLAG,
    ROLE_MASK,
    TermHashCache,
)

_BM25_K1 = 0.5
_BM25_B = 0.75
_MAX_RELATIVE_LENGTH = 4  # Otherwise a rare term in a long tool result would rank too low.
_IDF_EXPONENT = 0.7  # Below 1, matching several words counts for more against matching one rare word.
# The fraction of a term's score that an entry receives, by its distance from the entry that has the term.
_CONTEXT_WEIGHTS = {distance: 0.4 * 0.9 ** (distance - 1) for distance in range(1, CONTEXT_RADIUS + 1)}
_ANSWER_WEIGHT = 0.8  # The fraction that the reply to a question receives.
_MIN_ROLE_BOOST = 0.3
_NAMED_SPEAKER_BOOST = 1.7
_MIN_SPEAKER_SHARE = 0.03  # The fraction of entries that a speaker needs, which excludes a stray "Note:".
_QUESTION_BOOST = 0.85
_RECALLED_BOOST = 0.001
_PROXIMITY_WEIGHT = 1.2
_GROUP_SIZE = 64

# A clause's weight is below 128, so the scaled weights of a batch fit `byte_vectors.MAX_TOTAL_WEIGHT`.
_WEIGHT_SCALE = MAX_TOTAL_WEIGHT // (128 * MAX_DENSE_CLAUSES)
_TERM_SCORE_SCALE = 80  # A term score is below 1.5, so its scaled value fits `byte_vectors.MAX_VALUE`.
_IS_QUESTION_TABLE = build_translation_table(lambda flags: 255 * bool(flags & QUESTION_FLAG))
_SCALING_TABLES = {
    weight: build_translation_table(weight.__mul__)
    for weight in (*_CONTEXT_WEIGHTS.values(), _ANSWER_WEIGHT, 0.5)
}


class Candidate(NamedTuple):
    """An entry with its score from the index, before verification against its text."""

    score: float
    entry: Entry
    boost: float
    """The factor for the entry's flags, which `score` includes."""
    clause_scores: dict[Clause, float]
    """What each clause added for the entry's own codes, which may be hash collisions or not form a phrase."""


class Ranker:
    """Scores the entries of `batches` for `request`.

    `total_entry_count` covers the whole scope of the search. `min_match_counts` estimates how many entries in
    that scope contain each clause, for the case that not all of them are in `batches`.
    """

    def __init__(
        self,
        request: SearchRequest,
        batches: list[ScoringBatch],
        term_codes: TermHashCache,
        total_entry_count: int,
        min_match_counts: dict[Clause, int],
    ) -> None:
        self._batches = batches
        self._has_stop_words = any(clause.is_stop_word for clause in request.clauses)
        self._uses_context = 1 < len(request.clauses) <= MAX_DENSE_CLAUSES
        role_lengths = {
            role: b"".join([batch.get_role_lengths(index) for batch in batches])
            for index, role in enumerate(ENTRY_ROLES)
        }
        mean_length = _compute_mean_length(b"".join(role_lengths.values()))
        self._term_score_table = build_translation_table(
            lambda match: (
                match
                and _TERM_SCORE_SCALE
                * _compute_term_score(match // 64 + 1, BUCKET_LENGTHS[match % 64] / mean_length)
            )
        )
        self._flag_boosts = _compute_flag_boosts(request, role_lengths)
        self._speaker_codes = _find_named_speakers(request.clauses, batches, term_codes)
        match_counts: Counter[Clause] = Counter()
        for batch in batches:
            match_counts.update(batch.count_matches())
        self.clause_weights = {
            clause: compute_clause_weight(
                clause, max(count, min_match_counts.get(clause, 0)), total_entry_count
            )
            for clause, count in match_counts.items()
        }

    def rank_candidates(self) -> Iterator[Candidate]:
        """Return every entry that may match, by descending score. On a tie, the later entry comes first."""
        rankings = [self._rank_batch(batch) for batch in reversed(self._batches) if batch.frequencies]
        return heapq.merge(*rankings, key=attrgetter("score"), reverse=True)

    def _rank_batch(self, batch: ScoringBatch) -> Iterator[Candidate]:
        flags = batch.build_flags(self._speaker_codes.values())
        for scaled_score, index in _sort_lazily(self._sum_scores(batch), flags, self._flag_boosts):
            entry, matches = batch.get_entry(index)
            # An entry that scores by context is a hit only if it has a query term, which may be a stop word.
            if matches or self._has_stop_words:
                clause_scores = {
                    clause: self.clause_weights[clause] * self._term_score_table[match] / _TERM_SCORE_SCALE
                    for clause, match in matches.items()
                }
                score = scaled_score / (_TERM_SCORE_SCALE * _WEIGHT_SCALE)
                yield Candidate(score, entry, self._flag_boosts[flags[index]], clause_scores)

    def _sum_scores(self, batch: ScoringBatch) -> Sequence[int]:
        """Return each entry's score, scaled to an integer so that equal entries tie in any batch."""
        weights = {clause: round(self.clause_weights[clause] * _WEIGHT_SCALE) for clause in batch.frequencies}
        if len(weights) <= MAX_DENSE_CLAUSES:
            vectors = (
                (weight, self._score_with_context(clause, batch)) for clause, weight in weights.items()
            )
            return compute_weighted_sum(len(batch.flags), vectors)
        # A vector for each clause of a long query would take quadratic time.
        sums = [0] * len(batch.flags)
        for clause, weight in weights.items():
            for index, match in batch.iterate_matches(clause):
                sums[index] += weight * self._term_score_table[match]
        return sums

    def _score_with_context(self, clause: Clause, batch: ScoringBatch) -> bytes:
        """Return each entry's own score for `clause`, plus the highest score that its context gives it.

        The context counts half for an entry that has the clause itself.
        """
        own_scores = batch.build_match_vector(clause).translate(self._term_score_table)
        is_phrase = len(clause.terms) > 1  # A phrase is not yet verified to be present.
        if not self._uses_context or clause.is_stop_word or is_phrase or clause in self._speaker_codes:
            return own_scores
        source_scores = apply_mask(own_scores, batch.original_mask)
        question_scores = apply_mask(source_scores, batch.flags.translate(_IS_QUESTION_TABLE))
        context_scores = compute_maximum(
            shift_values(question_scores.translate(_SCALING_TABLES[_ANSWER_WEIGHT]), 1),
            (
                shift_values(source_scores.translate(_SCALING_TABLES[weight]), offset)
                for distance, weight in _CONTEXT_WEIGHTS.items()
                for offset in (-distance, distance)
            ),
        )
        context_scores = compute_maximum(
            context_scores.translate(_SCALING_TABLES[0.5]),
            [apply_mask(context_scores, own_scores.translate(IS_ZERO_TABLE))],
        )
        return (int.from_bytes(own_scores) + int.from_bytes(context_scores)).to_bytes(len(own_scores))


def _sort_lazily(sums: Sequence[int], flags: bytes, flag_boosts: list[float]) -> Iterator[tuple[float, int]]:
    """Yield each nonzero boosted score with its index, by descending score and then by descending index."""
    # A group is scored only when its upper bound is at the top of the heap, which most never reach.
    heap = []
    for start in range(0, len(sums), _GROUP_SIZE):
        stop = min(start + _GROUP_SIZE, len(sums))
        if max_sum := max(sums[start:stop]):
            heap.append((max_sum * max(map(flag_boosts.__getitem__, set(flags[start:stop]))), stop, start))
    heapq.heapify_max(heap)
    while heap and heap[0][0]:
        score, stop, start = heapq.heappop_max(heap)
        if stop == start:
            yield score, start
        for index in compress(range(start, stop), sums[start:stop]):
            heapq.heappush_max(heap, (sums[index] * flag_boosts[flags[index]], index, index))


def _find_named_speakers(
    clauses: list[Clause], batches: list[ScoringBatch], term_codes: TermHashCache
) -> dict[Clause, bytes]:
    """Map each clause that names a speaker to that speaker's code. People mostly describe their own acts."""
    min_entry_count = max(sum(batch.entry_count for batch in batches) * _MIN_SPEAKER_SHARE, 2)
    return {
        clause: code
        for clause in clauses[:MAX_DENSE_CLAUSES]
        if not clause.is_stop_word and len(clause.terms) == 1
        if (code := term_codes[clause.terms[0]])
        and sum(batch.count_speaker_entries(code) for batch in batches) >= min_entry_count
    }


def _compute_mean_length(length_buckets: bytes) -> float:
    total = math.fsum(BUCKET_LENGTHS[bucket] * length_buckets.count(bucket) for bucket in set(length_buckets))
    return total / len(length_buckets) if length_buckets else 1


def _compute_flag_boosts(request: SearchRequest, role_lengths: dict[str, bytes]) -> list[float]:
    """Return the factor for each value of an entry's flags, which is 0 if the filters exclude the entry."""
    # A role whose messages are longer than the user's mentions more words in passing.
    role_boosts = [0.0] * (ROLE_MASK + 1)
    user_length = _compute_mean_length(role_lengths["user"]) if role_lengths["user"] else math.inf
    for index, (role, lengths) in enumerate(role_lengths.items()):
        if request.accepts_role(role):
            boost = math.sqrt(user_length / _compute_mean_length(lengths))
            role_boosts[index] = min(max(boost, _MIN_ROLE_BOOST), 1)
    return [
        role_boosts[flags & ROLE_MASK]
        * (_NAMED_SPEAKER_BOOST if flags & NAMED_SPEAKER_FLAG else 1)
        * (_QUESTION_BOOST if flags & QUESTION_FLAG else 1)
        * (_RECALLED_BOOST if flags & RECALLED_FLAG else 1)
        * (0 if flags & EXCLUDED_FLAG else 1)
        for flags in range(2 * EXCLUDED_FLAG)
    ]


def compute_clause_weight(clause: Clause, match_count: int, entry_count: int) -> float:
    """Return the weight of a clause that `match_count` of `entry_count` entries contain, rounded up."""
    idf = math.log(1 + (max(entry_count - match_count, 0) + 0.5) / (match_count + 0.5))
    return math.ceil(clause.weight * math.pow(idf, _IDF_EXPONENT) * _WEIGHT_SCALE) / _WEIGHT_SCALE


def _compute_term_score(frequency: int, relative_length: float) -> float:
    normalization = _BM25_K1 * (1 - _BM25_B + _BM25_B * min(relative_length, _MAX_RELATIVE_LENGTH))
    return frequency * (_BM25_K1 + 1) / (frequency + normalization)


def compute_verified_score(candidate: Candidate, occurrences: list[tuple[int, Clause]]) -> float:
    """Return a candidate's score without the clauses that do not occur in its text."""
    clauses = {clause for _, clause in occurrences}
    excess = sum(score for clause, score in candidate.clause_scores.items() if clause not in clauses)
    return max(candidate.score - excess * candidate.boost, 1e-9)


def compute_proximity_bonus(occurrences: list[tuple[int, Clause]], weights: dict[Clause, float]) -> float:
    """Return the bonus for the pairs of clauses that occur close together, before the entry's boost."""
    bonuses: dict[frozenset[Clause], float] = {}
    word_occurrences = [(index, clause) for index, clause in occurrences if not clause.is_stop_word]
    for (index, clause), (next_index, next_clause) in pairwise(word_occurrences):
        if clause != next_clause and next_index > index:
            pair = frozenset((clause, next_clause))
            bonus = min(weights.get(clause, 0), weights.get(next_clause, 0)) / (next_index - index)
            bonuses[pair] = max(bonus, bonuses.get(pair, 0))
    return _PROXIMITY_WEIGHT * math.fsum(bonuses.values())
