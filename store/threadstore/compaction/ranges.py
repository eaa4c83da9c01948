"""Sets of message indexes as sorted, half-open ranges, which stay small for a transcript of any length."""

from collections.abc import Iterable

type IndexRanges = list[tuple[int, int]]


def build_ranges(indexes: Iterable[int]) -> IndexRanges:
    index_set = set(indexes)
    starts = sorted([index for index in index_set if index - 1 not in index_set])
    stops = sorted([index + 1 for index in index_set if index + 1 not in index_set])
    return list(zip(starts, stops, strict=True))


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> IndexRanges:
    """Return the union of `ranges`, which may overlap and be in any order."""
    merged: IndexRanges = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1]:
            last_start, last_stop = merged[-1]
            merged[-1] = (last_start, max(stop, last_stop))
        elif start < stop:
            merged.append((start, stop))
    return merged


def subtract_ranges(start: int, stop: int, excluded: Iterable[tuple[int, int]]) -> IndexRanges:
    """Return the indexes from `start` up to `stop` that are in none of the `excluded` ranges."""
    remaining = []
    for excluded_start, excluded_stop in [*merge_ranges(excluded), (stop, stop)]:
        if start < min(excluded_start, stop):
            remaining.append((start, min(excluded_start, stop)))
        start = max(start, excluded_stop)
    return remaining


def count_indexes(ranges: IndexRanges) -> int:
    return sum(stop - start for start, stop in ranges)
