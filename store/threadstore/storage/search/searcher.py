"""Run a search: rank the retrieved entries, verify the best against their text, and add similar messages.

The order of the hits does not depend on how many are requested, so that pages fit together.
"""

import asyncio
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import NamedTuple

from threadstore.database.protocol import Database
from threadstore.messages.models import Message
from threadstore.storage.search.analyzer import TextChunk, extract_terms
from threadstore.storage.search.batches import Entry
from threadstore.storage.search.matches import MessageReader, StoredMatch
from threadstore.storage.search.query import Clause
from threadstore.storage.search.ranges import TITLE_POSITION
from threadstore.storage.search.ranking import (
    Candidate,
    Ranker,
    compute_clause_weight,
    compute_proximity_bonus,
    compute_verified_score,
)
from threadstore.storage.search.request import SearchRequest
from threadstore.storage.search.retrieval import Retrieval
from threadstore.storage.search.segments import BRANCH_OFFSET, TermHashCache
from threadstore.storage.search.snippets import build_snippet
from threadstore.storage.search.vectors import NEIGHBOR_COUNT, Neighbor

_PROXIMITY_CANDIDATE_COUNT = 40
_MAX_CANDIDATE_COUNT = 1000
_SIMILARITY_WEIGHT = 0.3


@dataclass(frozen=True, slots=True)
class Hit:
    """One result of a search."""

    message: Message
    thread: str
    """The id of the message's thread."""
    score: float
    """Higher is better. Scores are comparable only within one search."""
    snippet: str
    """Plain text from around the match, on one line."""
    recalled: bool = False
    """True if the match is only in a call or result of the recall tool. Such hits rank last."""
    is_active: bool = True
    """False if the message is on an inactive branch, which only `include_branches=True` searches."""
    owner: str = ""
    """The owner of the thread, which is empty for the default owner."""
    is_title: bool = False
    """True if the match is in the thread's title. `message` is then its first that is no system message."""


class _Match(NamedTuple):
    score: float
    entry: Entry
    message: Message
    chunk: TextChunk


class Search:
    """The state of one pass over the index. `neighbors` are the entries nearest to the query's embedding."""

    def __init__(self, database: Database, request: SearchRequest, neighbors: Sequence[Neighbor]) -> None:
        self.is_index_complete = True
        """False if segments were deleted after the index update, so that hits may be missing."""
        self._database = database
        self._request = request
        self._neighbors = neighbors
        self._required_count = request.stop
        if neighbors:  # `_add_neighbors` may demote any match after the first `NEIGHBOR_COUNT`.
            self._required_count = NEIGHBOR_COUNT + (request.stop if request.stop > NEIGHBOR_COUNT else 0)
        self._reader = MessageReader(database, request)
        self._term_codes = TermHashCache()
        self._clause_weights: dict[Clause, float] = {}
        self._query_weight = 0.0
        """The total weight of the first retrieval's clauses, including those that match nothing."""
        self._matches: dict[str, _Match] = {}
        """The matches of the finished retrievals in their final order, by the message's identity."""

    async def find_hits(self) -> list[Hit]:
        # Stop words occur in most messages, so they are looked up only if there are too few other matches.
        for is_stop_word in (False, True):
            clauses = [clause for clause in self._request.clauses if clause.is_stop_word == is_stop_word]
            for is_bounded in (True, False):
                if not clauses or _count_originals(self._matches) >= self._required_count:
                    break
                retrieval = Retrieval(self._database, self._request, clauses, self._term_codes, is_bounded)
                await retrieval.load_batches()
                self.is_index_complete &= retrieval.is_index_complete
                await self._add_matches(retrieval)
                if not retrieval.is_truncated:
                    break
            if self._neighbors and not is_stop_word:
                await self._add_neighbors()
                self._required_count = self._request.stop
        return await asyncio.to_thread(self._build_hits)

    def _build_hits(self) -> list[Hit]:
        matches = sorted(self._matches.values(), key=lambda match: match.chunk.recalled)
        scores = accumulate((match.score for match in matches), min)  # A later retrieval ranks lower.
        page = list(zip(matches, scores, strict=True))[self._request.offset : self._request.stop]
        return [
            Hit(
                message=message,
                thread=entry.thread_id,
                score=score,
                snippet=build_snippet(chunk.text, self._request.matcher, self._clause_weights),
                recalled=chunk.recalled,
                is_active=entry.position < BRANCH_OFFSET,
                owner=entry.owner,
                is_title=entry.position == TITLE_POSITION,
            )
            for (_, entry, message, chunk), score in page
        ]

    async def _add_matches(self, retrieval: Retrieval) -> None:
        """Verify candidates by descending score, until the rest score below the required matches."""
        request, new_matches = self._request, dict[str, _Match]()
        required_count = self._required_count - _count_originals(self._matches)

        def start_ranking() -> tuple[Iterator[Candidate], list[Candidate]]:
            ranker = Ranker(
                request,
                retrieval.batches,
                self._term_codes,
                retrieval.entry_count,
                retrieval.min_match_counts,
            )
            self._clause_weights |= ranker.clause_weights
            self._query_weight = self._query_weight or math.fsum(
                ranker.clause_weights.get(clause) or compute_clause_weight(clause, 0, retrieval.entry_count)
                for clause in retrieval.clauses
            )
            ranking = ranker.rank_candidates()
            if not request.has_period:  # Copies of a system prompt have different times.
                ranking = _skip_copies(ranking)
            count = _PROXIMITY_CANDIDATE_COUNT
            if len(ranker.clause_weights) <= 1:  # With one clause, no proximity bonus can change the order.
                count = min(required_count, count)
            return ranking, list(islice(ranking, count))

        def verify_candidates(stored_matches: list[StoredMatch | None], is_first: bool) -> list[Candidate]:
            """Record the `candidates` whose text matches, and return the next ones."""
            for candidate, stored in zip(candidates, stored_matches, strict=True):
                if stored is None or stored.identity in self._matches:
                    continue
                chunk = stored.chunks[candidate.entry.chunk_index]
                if occurrences := request.matcher.find_occurrences(extract_terms(chunk.text)):
                    score = compute_verified_score(candidate, occurrences)
                    if is_first:
                        score += candidate.boost * compute_proximity_bonus(occurrences, self._clause_weights)
                    if stored.identity not in new_matches or score > new_matches[stored.identity].score:
                        new_matches.pop(stored.identity, None)  # A tie keeps the order of the ranking.
                        new_matches[stored.identity] = _Match(score, candidate.entry, stored.message, chunk)
            scores = sorted(match.score for match in new_matches.values() if not match.chunk.recalled)
            min_score = scores[-required_count] if len(scores) >= required_count else 0
            if (first := next(ranking, None)) is None or first.score <= min_score:
                return []
            return [first, *islice(ranking, min(2 * len(candidates), _MAX_CANDIDATE_COUNT))]

        ranking, candidates = await asyncio.to_thread(start_ranking)
        is_first = True
        while candidates:
            stored_matches = await self._reader.read_matches([candidate.entry for candidate in candidates])
            candidates = await asyncio.to_thread(verify_candidates, stored_matches, is_first)
            is_first = False
        self._matches |= _sort_matches(new_matches)

    async def _add_neighbors(self) -> None:
        """Add each message's similarity to its lexical score, as a fraction of the query's weight.

        Similarity therefore decides most when the messages match few of the query's words.
        """
        query_weight = self._query_weight or 1
        scores = accumulate((match.score / query_weight for match in self._matches.values()), min)
        matches = {
            identity: match._replace(score=score)
            for (identity, match), score in zip(self._matches.items(), scores, strict=True)
        }
        # The matches after these depend on `limit`, so their lexical score must not lift a neighbor.
        originals = (identity for identity, match in matches.items() if not match.chunk.recalled)
        top_identities = set(islice(originals, NEIGHBOR_COUNT))
        stored_matches = await self._reader.read_matches([neighbor.entry for neighbor in self._neighbors])
        added_identities = set()
        for (entry, relevance), stored in zip(self._neighbors, stored_matches, strict=True):
            if stored is not None and stored.identity not in added_identities:
                added_identities.add(stored.identity)
                match = _Match(0, entry, stored.message, stored.chunks[entry.chunk_index])
                if stored.identity in top_identities:
                    match = matches[stored.identity]
                matches[stored.identity] = match._replace(score=match.score + _SIMILARITY_WEIGHT * relevance)
        self._matches = _sort_matches(matches)


def _skip_copies(ranking: Iterator[Candidate]) -> Iterator[Candidate]:
    """Yield only the best copy of each chunk, so that a message which many threads share is read once."""
    seen_chunks = set()
    for candidate in ranking:
        if (chunk_key := (candidate.entry.identity_hash, candidate.entry.chunk_index)) not in seen_chunks:
            seen_chunks.add(chunk_key)
            yield candidate


def _sort_matches(matches: dict[str, _Match]) -> dict[str, _Match]:
    return dict(sorted(matches.items(), key=lambda item: -item[1].score))


def _count_originals(matches: dict[str, _Match]) -> int:
    return sum(not match.chunk.recalled for match in matches.values())
