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
