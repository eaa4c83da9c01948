"""Concatenate segments into vectors with one byte per entry, which `ranking` scores."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import compress
from typing import NamedTuple

from threadstore.storage.search.byte_vectors import IS_ZERO_TABLE, apply_mask, build_translation_table
from threadstore.storage.search.query import Clause
from threadstore.storage.search.segments import (
    CODE_BYTES,
    ENTRY_STRUCT,
    FLAGS_OFFSET,
    LENGTH_OFFSET,
    RECALLED_FLAG,
    ROLE_MASK,
    SPEAKER_OFFSET,
    Segment,
    TermHashCache,
    format_tool_term,
)

CONTEXT_RADIUS = 4
"""The largest distance at which an entry scores for another entry's terms."""
MAX_DENSE_CLAUSES = 64
"""The largest number of clauses for which work per clause and entry is acceptable."""
# These flags depend on the query, so they are not stored.
NAMED_SPEAKER_FLAG, EXCLUDED_FLAG = 32, 64

_ENTRY_INDEXES, _NO_MATCHES = bytes(range(64)), bytes(64)
_POSTING_ENTRY_TABLE = build_translation_table(lambda posting: posting & 63)
_POSTING_FREQUENCY_TABLE = build_translation_table(lambda posting: posting | 63)
_LENGTH_MASK_TABLE = build_translation_table(lambda length_bucket: length_bucket | 192)
_IS_ORIGINAL_TABLE = build_translation_table(lambda flags: 0 if flags & RECALLED_FLAG else 255)
_HAS_ROLE_TABLES = [
    bytes(255 * (flags & ROLE_MASK == role_index) for flags in range(256)) for role_index in range(ROLE_MASK)
]


class LoadedSegment(NamedTuple):
    owner: str
    thread_id: str
    segment: Segment
    clauses: Sequence[Clause]
    """The clauses that the segment may contain."""


class Entry(NamedTuple):
    """The location of one chunk."""

    owner: str
    thread_id: str
    position: int
    chunk_index: int
    identity_hash: bytes = b""
    has_tool: bool = False
    """True if the index records a call or result of the tool that the search is filtered by."""


class ScoringBatch:
    """Concatenated segments, reduced to what one query needs.

    `are_adjacent` declares that the segments are consecutive in one thread. Otherwise empty entries separate
    them, so that none is the context of another.
    """

    def __init__(
        self,
        segments: Sequence[LoadedSegment],
        term_codes: TermHashCache,
        tool: str | None,
        *,
        are_adjacent: bool,
    ) -> None:
        gap = 0 if are_adjacent else CONTEXT_RADIUS
        self._entries = bytes(gap * ENTRY_STRUCT.size).join([loaded.segment.entries for loaded in segments])
        self._length_buckets = self._entries[LENGTH_OFFSET :: ENTRY_STRUCT.size]
        self._length_mask = self._length_buckets.translate(_LENGTH_MASK_TABLE)
        self.entry_count = len(self._length_buckets) - self._length_buckets.count(0)
        self.flags = self._entries[FLAGS_OFFSET :: ENTRY_STRUCT.size]
        self._first_speaker_bytes = self._entries[SPEAKER_OFFSET :: ENTRY_STRUCT.size]
        self.original_mask = self.flags.translate(_IS_ORIGINAL_TABLE)
        """Excludes the entries that the recall tool repeated."""
        self.frequencies: dict[Clause, dict[int, bytes]] = defaultdict(dict)
        """Keyed by each matching segment's start index. A long query's full vectors would be mostly zeros."""
        self._segments: list[tuple[str, str, list[Clause]]] = []
        self._segment_starts: list[int] = []
        self._tool_indexes: set[int] = set()
        self._excluded_mask = bytearray([0 if tool is None else 255]) * len(self.flags)
        start = 0
        for owner, thread_id, segment, clauses in segments:
            entry_count, found_clauses = segment.entry_count, []
            for clause in clauses:
                if frequencies := _find_clause_frequencies(segment, clause, term_codes):
                    self.frequencies[clause][start] = frequencies[:entry_count]
                    found_clauses.append(clause)
            # The tool of a result is unknown to the index if the call is in another range.
            for name in () if tool is None else (tool, ""):
                for posting in segment.find_postings(term_codes[format_tool_term(name)]):
                    self._excluded_mask[start + posting % 64] = 0
                    if name:
                        self._tool_indexes.add(start + posting % 64)
            self._segments.append((owner, thread_id, found_clauses))
            self._segment_starts.append(start)
            start += entry_count + gap

    def build_match_vector(self, clause: Clause) -> bytes:
        """Return 2 bits of frequency and 6 of length bucket for each entry with `clause`, and otherwise 0."""
        vector = bytearray(len(self.flags))
        for start, frequencies in self.frequencies[clause].items():
            vector[start : start + len(frequencies)] = frequencies
        return apply_mask(self._length_mask, bytes(vector))

    def iterate_matches(self, clause: Clause) -> Iterator[tuple[int, int]]:
        """Yield the index and value of each nonzero element of `build_match_vector`."""
        for start, frequencies in self.frequencies[clause].items():
            for index in compress(range(start, start + len(frequencies)), frequencies):
                yield index, frequencies[index - start] & self._length_mask[index]

    def count_matches(self) -> dict[Clause, int]:
        """Return the number of original entries that contain each clause."""
        counts = {}
        for clause, by_start in self.frequencies.items():
            masks = [self.original_mask[start : start + len(values)] for start, values in by_start.items()]
            matches = apply_mask(b"".join(by_start.values()), b"".join(masks))
            counts[clause] = len(matches) - matches.count(0)
        return counts

    def get_entry(self, index: int) -> tuple[Entry, dict[Clause, int]]:
        """Return an entry, and its element of `build_match_vector` for each clause that it contains."""
        segment_index = bisect_right(self._segment_starts, index) - 1
        start, (owner, thread_id, clauses) = (
            self._segment_starts[segment_index],
            self._segments[segment_index],
        )
        position, chunk_index, _, identity_hash, *_ = ENTRY_STRUCT.unpack_from(
            self._entries, index * ENTRY_STRUCT.size
        )
        matches = {
            clause: match
            for clause in clauses
            if (match := self.frequencies[clause][start][index - start] & self._length_mask[index])
        }
        entry = Entry(owner, thread_id, position, chunk_index, identity_hash, index in self._tool_indexes)
        return entry, matches

    def get_role_lengths(self, role_index: int) -> bytes:
        """Return the length buckets of the role's entries that have text."""
        role_mask = self.flags.translate(_HAS_ROLE_TABLES[role_index])
        return apply_mask(self._length_buckets, role_mask).translate(None, b"\0") if 255 in role_mask else b""

    def build_flags(self, named_speaker_codes: Iterable[bytes]) -> bytes:
        """Return the stored flags, with those that depend on the query. An entry without text is excluded."""
        masks = [(self._build_speaker_mask(code), NAMED_SPEAKER_FLAG) for code in named_speaker_codes]
        masks.append((bytes(self._excluded_mask), EXCLUDED_FLAG))
        masks.append((self._length_buckets.translate(IS_ZERO_TABLE), EXCLUDED_FLAG))
        flags = int.from_bytes(self.flags)
        for mask, flag in masks:
            flags |= int.from_bytes(mask.replace(b"\xff", bytes([flag])))
        return flags.to_bytes(len(self.flags))

    def count_speaker_entries(self, speaker_code: bytes) -> int:
        is_possible = speaker_code[0] in self._first_speaker_bytes
        return self._build_speaker_mask(speaker_code).count(255) if is_possible else 0

    def _build_speaker_mask(self, speaker_code: bytes) -> bytes:
        masks = (
            self._entries[offset :: ENTRY_STRUCT.size].translate(bytes(byte) + b"\xff" + bytes(255 - byte))
            for offset, byte in enumerate(speaker_code, SPEAKER_OFFSET)
        )
        return reduce(apply_mask, masks)


class ClauseSelector:
    """Finds the clauses that a segment may contain, in a time that does not grow with their number."""

    def __init__(self, clauses: Sequence[Clause], term_codes: TermHashCache) -> None:
        self._clauses = clauses
        self._clauses_by_code = defaultdict(list)
        for clause in clauses:
            self._clauses_by_code[term_codes[clause.terms[-1]]].append(clause)

    def select_clauses(self, segment: Segment) -> Sequence[Clause]:
        if len(self._clauses) <= MAX_DENSE_CLAUSES:
            return self._clauses
        codes = (
            segment.codes[start : start + CODE_BYTES] for start in range(0, len(segment.codes), CODE_BYTES)
        )
        return [clause for code in codes for clause in self._clauses_by_code.get(code, ())]


def _find_clause_frequencies(segment: Segment, clause: Clause, term_codes: TermHashCache) -> bytes:
    """Return one byte per entry, or no bytes if none matches. A phrase has its rarest term's frequency."""
    minimum = b""
    for term in clause.terms:
        if not (postings := segment.find_postings(term_codes[term])):
            return b""
        # `maketrans` scatters the postings: when an index occurs twice, the later value wins.
        frequencies = bytes.maketrans(
            _ENTRY_INDEXES + postings.translate(_POSTING_ENTRY_TABLE),
            _NO_MATCHES + postings.translate(_POSTING_FREQUENCY_TABLE),
        )[:64]
        minimum = bytes(map(min, minimum, frequencies, strict=True)) if minimum else frequencies
    return b"" if minimum == _NO_MATCHES else minimum
