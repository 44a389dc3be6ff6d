"""How exact a row's statistics are, wherever its terms lie."""

import math

import numpy as np
import pytest
from support.marks import large_on_opencl

import lanewise as lw

row_sum, row_mean = lw.fuse(lambda x: lw.math.row_sum(x)), lw.fuse(lambda x: lw.math.row_mean(x))


def rows_of_one_sign(length, dtype):
    """Equal terms round the same way every time, and small ones vanish beside a large one."""
    random, eps = np.random.default_rng(length), np.finfo(dtype).eps
    rows = np.empty((5, length), dtype)
    rows[0], rows[1], rows[2], rows[3], rows[4] = 1234.567, -0.1, random.random(length), 0.4 * eps, 0.003 * eps
    rows[3:, 0] = 1
    return rows


def assert_within_4_ulp(found, exact):
    errors = np.abs(found - exact) / np.spacing(np.abs(exact).astype(found.dtype))
    assert errors.max() <= 4, errors


# One tile, a loop over tiles, and partial sums, both along memory and across it.
LAYOUTS = [(1000, "C"), (100_000, "C"), (140_001, "C"), (100, "F"), (1000, "F"), (5001, "F")]


@pytest.mark.parametrize(("length", "order"), LAYOUTS)
@large_on_opencl
def test_sums_of_one_sign_are_within_4_ulp(device, length, order):
    x = np.asarray(rows_of_one_sign(length, np.float32), order=order)
    assert_within_4_ulp(row_sum(x)[:, -1], x.sum(-1, np.float64))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("cut", [np.s_[:, :100_000], np.s_[:, ::-3], np.s_[:, :]])
def test_means_of_long_and_strided_rows_are_within_4_ulp(dtype, cut):
    x = rows_of_one_sign(300_001, dtype)[cut]
    assert_within_4_ulp(row_mean(x)[:, 0], np.array([math.fsum(row.tolist()) for row in x]) / x.shape[1])


@pytest.mark.parametrize(("length", "order"), [(40_000, "C"), (1000, "F"), (5001, "F")])
@large_on_opencl
def test_long_sums_keep_infinities_and_nan(device, length, order):
    x = np.ones((6, length), np.float32, order)
    x[0, 0], x[1, -1], x[2, 7], x[3, 0], x[3, -1], x[4] = np.inf, -np.inf, np.nan, np.inf, -np.inf, 3e36
    np.testing.assert_array_equal(row_sum(x)[:, 0], [np.inf, -np.inf, np.nan, np.nan, np.inf, length])


@lw.fuse
def sum_and_distance(x):
    return lw.math.row_sum(x), lw.math.row_max(x) - x


@pytest.mark.parametrize(
    ("dtype", "base"),
    [(np.int32, 1_700_000_001), (np.int32, -1_700_000_001), (np.int64, -(2**55) - 1), (np.uint64, 2**55)],
)
@pytest.mark.parametrize(("length", "order"), [(7, "C"), (201, "C"), (201, "F")])
@large_on_opencl
def test_statistics_of_integers_keep_every_digit(device, dtype, base, length, order):
    x = np.asarray(np.random.default_rng(0).integers(0, 99, (5, length), dtype) + dtype(base), order=order)
    wide = np.uint64 if dtype is np.uint64 else np.int64
    total, distance = sum_and_distance(x, dtype=(wide, dtype))
    np.testing.assert_array_equal(total[:, -1], x.sum(-1, wide), strict=True)
    np.testing.assert_array_equal(distance, x.max(-1, keepdims=True) - x, strict=True)


@pytest.mark.parametrize("where", ["interpreter", "cpu"])
@pytest.mark.parametrize(("length", "order"), [(40_001, "C"), (140_001, "C"), (1500, "F")])
def test_statistics_of_integers_in_loops_and_in_parts(where, length, order):
    signed = np.asarray(np.random.default_rng(0).integers(-(2**45), -(2**44), (2, length)), order=order)
    unsigned = np.asarray(np.random.default_rng(0).integers(0, 2**64, (2, length), np.uint64), order=order)
    with lw.use(where):
        total, distance = sum_and_distance(signed)
        largest = lw.fuse(lambda x: lw.math.row_max(x))(unsigned)
    np.testing.assert_array_equal(total[:, 0], signed.sum(-1), strict=True)
    np.testing.assert_array_equal(distance, signed.max(-1, keepdims=True) - signed, strict=True)
    np.testing.assert_array_equal(largest[:, 0], unsigned.max(-1), strict=True)


def test_one_term_may_be_averaged_in_two_types(device):
    x = np.float32([[1, 0, 0]])
    narrow, wide = lw.fuse(lambda x: (lw.math.row_mean(x),) * 2)(x, dtype=("f32", "f64"))
    assert abs(narrow[0, 0] - 1 / 3) < 1e-7 and wide[0, 0] == 1 / 3
