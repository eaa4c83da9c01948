"""The vector operations agree with element-wise loops."""

from hypothesis import given
from hypothesis import strategies as st

from threadstore.storage.search import byte_vectors

ROWS = st.lists(st.tuples(*[st.integers(0, byte_vectors.MAX_VALUE)] * 3), min_size=1, max_size=20)


@given(ROWS)
def test_compute_maximum_is_element_wise(rows):
    first, *others = map(bytes, zip(*rows, strict=True))
    assert list(byte_vectors.compute_maximum(first, others)) == list(map(max, rows))


@given(ROWS)
def test_a_weighted_sum_does_not_overflow_into_the_adjacent_element(rows):
    weights = [1, 2, byte_vectors.MAX_TOTAL_WEIGHT - 3]
    sums = byte_vectors.compute_weighted_sum(
        len(rows), zip(weights, map(bytes, zip(*rows, strict=True)), strict=True)
    )
    assert list(sums) == [sum(map(int.__mul__, weights, row, strict=True)) for row in rows]


def test_shift_values_preserves_the_length():
    shifts = [byte_vectors.shift_values(b"ab", offset) for offset in (1, -1, 4, -4)]
    assert shifts == [b"\0a", b"b\0", b"\0\0", b"\0\0"]
