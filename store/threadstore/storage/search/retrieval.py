"""Choose and load the segments that a search ranks.

A bounded retrieval loads a few thousand segments at most, however many match: those with the query's rarest
words, those with all of its common words, and the newest. The choice is the same on both databases.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any, NamedTuple

from sqlalchemy import Select, select

from threadstore.database.protocol import Database, Rows, Transaction
from threadstore.database.statements import InList, bind_parameter, build_opaque_limit, match_thread
from threadstore.database.tables.search import HAS_CREATION_TIME, search_segments
from threadstore.storage.search.batches import MAX_DENSE_CLAUSES, ClauseSelector, LoadedSegment, ScoringBatch
from threadstore.storage.search.fulltext import SEGMENT_FILTERS, SEGMENT_KEY_COLUMNS, get_fulltext_index
from threadstore.storage.search.index_state import read_branch_totals, read_totals
from threadstore.storage.search.planner import prefer_indexes
from threadstore.storage.search.query import Clause
from threadstore.storage.search.ranges import BRANCHES, TRANSCRIPT
from threadstore.storage.search.ranking import compute_clause_weight
from threadstore.storage.search.request import SearchRequest
from threadstore.storage.search.segments import (
    BRANCH_OFFSET,
    MAX_SEGMENT_ENTRIES,
    Segment,
    TermHashCache,
    format_scope_terms,
)
from threadstore.validation import MAX_INT64

_SEGMENTS_PER_READ = 256
_MAX_MATCHED_SEGMENTS = 2048
"""A clause that is in more segments than this is common."""
_RECENT_SEGMENT_COUNT = 1024

_segments = search_segments.c
_SEGMENT_COLUMNS = [_segments[name] for name in Segment._fields]
_SELECT_THREAD_SEGMENTS = (
    select(*_SEGMENT_COLUMNS)
    .where(
        match_thread(search_segments),
        _segments.first_position.between(bind_parameter("first"), bind_parameter("last")),
        *SEGMENT_FILTERS,
    )
    .order_by(_segments.first_position, _segments.number)
)
_SELECT_SEGMENTS_BY_DOCUMENT = select(*SEGMENT_KEY_COLUMNS, *_SEGMENT_COLUMNS).where(
    InList(_segments.document, bind_parameter("documents"))
)


def _build_recent_query(order: Sequence[str], *conditions: Any) -> Select[Any]:
    return (
        select(*SEGMENT_KEY_COLUMNS)
        .where(*conditions, *SEGMENT_FILTERS)
        .order_by(*(_segments[name].desc() for name in (*order, "first_position", "number")))
        .limit(build_opaque_limit("limit"))
    )


_SELECT_RECENT_IN_THREAD = _build_recent_query([], match_thread(search_segments))
_SELECT_RECENT_OF_OWNER = _build_recent_query(
    ["max_created_at", "thread_id"], _segments.owner == bind_parameter("owner"), HAS_CREATION_TIME
)
_SELECT_RECENT = _build_recent_query(["max_created_at", "owner", "thread_id"])

type _SegmentKey = tuple[Any, ...]
"""The values of `SEGMENT_KEY_COLUMNS`."""


class _Lookup(NamedTuple):
    clauses_by_key: dict[_SegmentKey, list[Clause]]
    """The segments to load, each with the clauses that are not common and that it contains."""
    common_clauses: list[Clause]
    recent_keys: set[_SegmentKey]


@dataclass
class Retrieval:
    """The segments for some of a request's clauses. Call `load_batches` once."""

    database: Database
    request: SearchRequest
    clauses: list[Clause]
    term_codes: TermHashCache
    is_bounded: bool
    batches: list[ScoringBatch] = field(default_factory=list)
    entry_count: int = 0
    """The number of entries in the search's scope."""
    min_match_counts: dict[Clause, int] = field(default_factory=dict)
    """A lower bound on the number of entries with each clause, or an estimate for a common clause."""
    is_truncated: bool = False
    """True if the bound has left out segments that match."""
    is_index_complete: bool = True
    """False if segments were deleted after the index update, as a concurrent erase does."""

    async def load_batches(self) -> None:
        result = await self.database.read(self._find_segments)
        if isinstance(result, _Lookup):
            await self._load_matched_segments(result)
        else:
            await asyncio.to_thread(self._add_thread_batches, result)

    async def _find_segments(self, transaction: Transaction) -> _Lookup | list[Rows]:
        """Return the segments of each partition of a thread, or else the keys of matching segments."""
        owner, thread_id = self.request.owner, self.request.thread_id
        self.entry_count, self.is_index_complete = await read_totals(transaction, owner, thread_id)
        partitions = [TRANSCRIPT]
        if self.request.include_branches and owner is not None:
            branch_entry_count, is_complete = await read_branch_totals(transaction, owner, thread_id)
            self.is_index_complete &= is_complete
            self.entry_count += branch_entry_count
            partitions.insert(0, BRANCHES)
        if thread_id is None or self.entry_count > _SEGMENTS_PER_READ * MAX_SEGMENT_ENTRIES:
            async with prefer_indexes(self.database, transaction):
                lookup = await self._look_up_clauses(transaction)
            if lookup is not None:
                return lookup
            self.min_match_counts.clear()
        return [
            await transaction.run_statement(
                _SELECT_THREAD_SEGMENTS, self.request.params | partition._asdict()
            )
            for partition in partitions
        ]

    def _add_thread_batches(self, partition_rows: list[Rows]) -> None:
        owner, thread_id = self.request.params["owner"], self.request.params["thread_id"]
        selector = ClauseSelector(self.clauses, self.term_codes)
        for rows in filter(None, partition_rows):
            segments = [
                LoadedSegment(owner, thread_id, segment, selector.select_clauses(segment))
                for segment in map(Segment._make, rows)
            ]
            self.batches.append(ScoringBatch(segments, self.term_codes, self.request.tool, are_adjacent=True))

    async def _look_up_clauses(self, transaction: Transaction) -> _Lookup | None:
        """Return None if a clause is in so many of a thread's segments that reading all of them is faster."""
        request, index = self.request, get_fulltext_index(self.database.kind)
        max_count = _MAX_MATCHED_SEGMENTS if self.is_bounded else MAX_INT64 - 1
        min_segment_count = self.entry_count // MAX_SEGMENT_ENTRIES
        can_read_thread = request.thread_id is not None and min_segment_count <= _MAX_MATCHED_SEGMENTS
        max_clause_count = min_segment_count // 2 if can_read_thread else max_count
        scope_terms: Sequence[str] = ()
        if request.owner is not None:
            scope_terms = format_scope_terms(request.owner, request.thread_id or "")
            scope_terms = scope_terms[: 1 if request.thread_id is None else 2]

        async def find_keys(*clauses: Clause) -> Rows | None:
            """Return the segments that contain all `clauses`, or None if there are too many."""
            terms = dict.fromkeys((*(term for clause in clauses for term in clause.terms), *scope_terms))
            codes = [self.term_codes[term] for term in terms]
            params = request.params | {"limit": max_clause_count + 1}
            rows = await index.find_segments(transaction, codes, params)
            return rows if len(rows) <= max_clause_count else None

        clauses_by_key: dict[_SegmentKey, list[Clause]] = defaultdict(list)
        common_clauses = []
        for clause in self.clauses:
            rows = await find_keys(clause)
            if rows is None and can_read_thread:
                return None
            self.min_match_counts[clause] = max_count if rows is None else len(rows)
            if rows is None:
                common_clauses.append(clause)
            for row in rows or ():
                clauses_by_key[tuple(row)].append(clause)
        self.is_truncated = bool(common_clauses) or len(clauses_by_key) > max_count
        if len(clauses_by_key) > max_count:
            clauses_by_key = self._select_best_segments(clauses_by_key, max_count)
        recent_keys: set[_SegmentKey] = set()
        if common_clauses:
            statement = _SELECT_RECENT_OF_OWNER if request.thread_id is None else _SELECT_RECENT_IN_THREAD
            params = request.params | {"limit": _RECENT_SEGMENT_COUNT}
            recent_rows = await transaction.run_statement(
                _SELECT_RECENT if request.owner is None else statement, params
            )
            recent_keys = set(map(tuple, recent_rows))
            shared_rows = await find_keys(*common_clauses) if len(common_clauses) > 1 else None
            for key in recent_keys.union(map(tuple, shared_rows or ())):
                clauses_by_key.setdefault(key, [])
        return _Lookup(clauses_by_key, common_clauses, recent_keys)

    def _select_best_segments(
        self, clauses_by_key: dict[_SegmentKey, list[Clause]], count: int
    ) -> dict[_SegmentKey, list[Clause]]:
        weights = {
            clause: compute_clause_weight(clause, match_count, self.entry_count)
            for clause, match_count in self.min_match_counts.items()
        }
        keys = sorted(
            clauses_by_key, key=lambda key: (sum(map(weights.__getitem__, clauses_by_key[key])), key)
        )
        return {key: clauses_by_key[key] for key in keys[-count:]}

    async def _load_matched_segments(self, lookup: _Lookup) -> None:
        selector = ClauseSelector(lookup.common_clauses, self.term_codes)
        recent_segments: list[Segment] = []

        def add_batch(keys: Sequence[_SegmentKey], rows: Rows) -> None:
            # A segment may have been deleted since the lookup, and SQLite may have reused its document.
            key_length, segments = len(SEGMENT_KEY_COLUMNS), []
            stored = {tuple(row[:key_length]): Segment._make(row[key_length:]) for row in rows}
            for key in keys:
                if (segment := stored.get(key)) is None:
                    self.is_index_complete = False
                    continue
                _, _, owner, thread_id, _ = key
                clauses = [*lookup.clauses_by_key[key], *selector.select_clauses(segment)]
                segments.append(LoadedSegment(owner, thread_id, segment, clauses))
                if key in lookup.recent_keys:
                    recent_segments.append(segment)
            self.batches.append(
                ScoringBatch(segments, self.term_codes, self.request.tool, are_adjacent=False)
            )

        # On a tie the ranker prefers the later segment, so the transcript's segments are last.
        sorted_keys = sorted(lookup.clauses_by_key, key=lambda key: (key[0] < BRANCH_OFFSET, key))
        for keys in batched(sorted_keys, _SEGMENTS_PER_READ, strict=False):
            params = {"documents": [key[-1] for key in keys]}
            rows = await self.database.run_statement(_SELECT_SEGMENTS_BY_DOCUMENT, params)
            await asyncio.to_thread(add_batch, keys, rows)
        if recent_segments:
            await asyncio.to_thread(self._estimate_match_counts, lookup.common_clauses, recent_segments)

    def _estimate_match_counts(self, clauses: list[Clause], sample: list[Segment]) -> None:
        sample_entry_count = sum(segment.entry_count for segment in sample)
        for clause in clauses[:MAX_DENSE_CLAUSES]:
            code = self.term_codes[clause.terms[-1]]
            match_count = sum(len(segment.find_postings(code)) for segment in sample)
            estimate = match_count * self.entry_count // sample_entry_count
            self.min_match_counts[clause] = max(self.min_match_counts[clause], estimate)
