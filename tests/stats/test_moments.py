from fractions import Fraction

import numpy as np
import pytest

from rlstats.stats.moments import Moments, kernel_dtype


def exact(column):
    ratios = [value.as_integer_ratio() for value in column.tolist()]
    unit, count = max(denominator for _, denominator in ratios), len(ratios)
    values = [numerator * (unit // denominator) for numerator, denominator in ratios]
    mean = Fraction(sum(values), count * unit)
    return float(mean), float(Fraction(sum(v * v for v in values), count * unit**2) - mean**2) ** 0.5


def in_pieces(column, size):
    total = Moments(1)
    for start in range(0, len(column), size):
        piece = Moments(1)
        assert piece.add(column[start : start + size])
        total.merge(piece)
    return total


def numacc(centre, spread):
    return np.array([centre] + [centre - spread, centre + spread] * 500)


NOISE = np.random.default_rng(0).normal(size=20_000)
HARD = {
    "epoch seconds": 1.7e9 + np.arange(20_000) * 1e-6,
    "epoch nanoseconds": 1_700_000_000_000_000_000 + np.arange(20_000, dtype=np.int64) * 7,
    "whole uint64 range": np.array([0, 2**64 - 1, 5, 2**63] * 10, np.uint64),
    "outlier first": np.concatenate([[1e15], NOISE]),
    "float32 outlier first": np.concatenate([[1e30], NOISE]).astype(np.float32),
    "NumAcc1": np.array([10000001.0, 10000003.0, 10000002.0]),
    "NumAcc2": numacc(1.2, 0.1),
    "NumAcc3": numacc(1000000.2, 0.1),
    "NumAcc4": numacc(10000000.2, 0.1),
    "float32 cancellation": np.array([10000, 10001, 10002], np.float32),
    "uint8 wraparound": np.array([0, 200] * 500, np.uint8),
    "float16 squares": np.array([300, 300, 60000], np.float16),
}


@pytest.mark.parametrize("size", [2, 777, 10**6])
@pytest.mark.parametrize("name", HARD)
def test_matches_exact_arithmetic(name, size):
    values = HARD[name][: 501 * size]
    mean, std = exact(values)
    moments = in_pieces(values, size)
    assert moments.count[0] == len(values)
    assert abs(moments.mean[0] - mean) <= 1e-12 * (abs(mean) + std)
    assert moments.var[0] ** 0.5 == pytest.approx(std, rel=1e-9, abs=0)


@pytest.mark.parametrize(
    "dtype", ["?", "u1", "i1", "<u2", ">i2", "u4", "i4", "u8", ">i8", "f2", ">f4", "f8", "g"]
)
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (5, 3), (1003, 17), (70, 513), (9, 1300), (40_000, 2)])
def test_every_dtype_and_width(dtype, rows, width):
    table = np.random.default_rng(rows).uniform(0, 120, (rows, width)).astype(int).astype(dtype)
    moments = Moments(width)
    assert moments.add(table)
    wide = table.astype(np.float64)
    np.testing.assert_allclose(moments.mean, wide.mean(0), rtol=1e-13)
    np.testing.assert_allclose(moments.var, wide.var(0), rtol=1e-11)
    assert np.array_equal(moments.min, wide.min(0)) and np.array_equal(moments.max, wide.max(0))


def test_byte_sums_do_not_overflow():
    pixels = np.full(6_000_000, 255, np.uint8)
    pixels[:512] = 0
    moments = Moments(1)
    moments.add(pixels)
    assert moments.var[0] == pytest.approx(pixels.astype(float).var(), rel=1e-10)


@pytest.mark.parametrize("value", [np.float32(0.7), 1e300, 1.7e9 + 0.1])
def test_a_constant_column_has_exactly_no_variance(value):
    moments = in_pieces(np.full(10_001, value), 999)
    assert (moments.mean[0], moments.var[0]) == (float(value), 0.0)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("row", [0, 1, 4000, 4998, 4999])
def test_a_nonfinite_value_is_reported_or_left_out(bad, row):
    table = NOISE[:15_000].reshape(-1, 3).copy()
    table[row, 1] = bad
    assert not Moments(3).add(table)
    moments = Moments(3)
    assert moments.add_finite(table)
    assert moments.count.tolist() == [5000, 4999, 5000]
    assert moments.var[1] == pytest.approx(np.delete(table[:, 1], row).var(), rel=1e-12)


def test_empty_is_the_identity():
    moments = in_pieces(HARD["epoch seconds"], 100)
    assert np.array_equal(Moments(1).merge(moments).state, moments.state)
    assert np.array_equal(moments.copy().merge(Moments(1)).state, moments.state)


@pytest.mark.parametrize("values", [[0.1] * 3, [2.0**53, 2**53 + 2, 2**53 + 2], [np.finfo(float).max] * 3])
def test_the_sums_by_numpy_keep_a_spread_of_one_bit_or_none(values):
    skipping, (mean, std) = Moments(1), exact(np.array(values))
    assert skipping.add_finite(np.array([*values, np.nan]))
    for moments in [skipping] + [Moments(1).merge(Moments.of(np.array(values)))] * (mean < 1e300):
        assert (moments.mean[0], moments.var[0]) == (mean, pytest.approx(std**2, rel=1e-12, abs=0))


def test_a_column_may_have_one_finite_value_or_none_and_moments_merge_with_themselves():
    moments = Moments(3)
    moments.add_finite(np.array([[np.nan, 5, 1], [np.nan, np.inf, 3]]))
    assert np.array_equal([moments.merge(moments).count, moments.var], [[0, 2, 4], [0, 0, 1]])


def test_kernels_take_the_narrowest_type_that_holds_the_values():
    for wanted, given in {"u1": "? u1", "f4": "i1 i2 u2 f2 >f4", "f8": "i4 u4 i8 >f8"}.items():
        assert {kernel_dtype(np.dtype(name)) for name in given.split()} == {np.dtype(wanted)}
