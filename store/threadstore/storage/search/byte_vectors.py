"""Element-wise arithmetic on vectors that have one byte per index entry.

Python's integers have arbitrary size, so one integer operation replaces a loop over thousands of entries, and
`bytes.translate` applies any function of one byte.
"""

import struct
from collections.abc import Callable, Iterable, Sequence

MAX_VALUE = 127
"""The largest element that `compute_maximum` accepts, because it uses the top bit of each byte."""
MAX_TOTAL_WEIGHT = 2**24
"""The largest sum of weights that `compute_weighted_sum` accepts."""


def build_translation_table(function: Callable[[int], float]) -> bytes:
    """Return a table with which `bytes.translate` applies `function`, rounded, to each element."""
    return bytes(round(function(byte)) for byte in range(256))


IS_ZERO_TABLE = build_translation_table(lambda byte: 255 * (not byte))
"""Translates a vector to a mask of its zero elements."""


def apply_mask(values: bytes, mask: bytes) -> bytes:
    """Return the bitwise AND of two vectors of equal length."""
    return (int.from_bytes(values) & int.from_bytes(mask)).to_bytes(len(values))


def shift_values(values: bytes, offset: int) -> bytes:
    """Move each element `offset` indexes later, or earlier if `offset` is negative, filling with zeros."""
    return (bytes(offset) + values)[:-offset] if offset > 0 else (values + bytes(-offset))[-offset:]


def compute_maximum(first: bytes, others: Iterable[bytes]) -> bytes:
    """Return the element-wise maximum of `first` and `others`."""
    maximum, top_bits = int.from_bytes(first), int.from_bytes(b"\x80" * len(first))
    for other in map(int.from_bytes, others):
        # A top bit remains set after the subtraction where `maximum` is at least `other`.
        is_at_least = ((maximum | top_bits) - other) & top_bits
        maximum = other ^ ((maximum ^ other) & (is_at_least - (is_at_least >> 7)))
    return maximum.to_bytes(len(first))


def compute_weighted_sum(length: int, weighted_vectors: Iterable[tuple[int, bytes]]) -> Sequence[int]:
    """Return the element-wise sum of `weight * vector`, for vectors of `length` elements."""
    total, widened = 0, bytearray(4 * length)
    for weight, values in weighted_vectors:
        widened[3::4] = values
        total += weight * int.from_bytes(widened)
    return struct.unpack(f">{length}I", total.to_bytes(4 * length))
