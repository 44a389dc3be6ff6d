"""Every inexact function, on every 16-bit input and over the whole range of f32 and f64."""

import numpy as np
import pytest
from support.accuracy import FUNCTIONS, errors, inputs

import lanewise as lw


def check(function, dtype):
    x = inputs(dtype, 1024)
    found, exact = errors(function, x)
    if x.itemsize == 2:
        allowed = 6 if function.floor else 0.51
    else:
        allowed = function.ulps + function.decays * 3 * abs(np.log(np.clip(np.nan_to_num(abs(exact)), 1e-320, 1)))
    assert (found <= allowed).all(), f"{found.max()} ulp at {x[np.argmax(found - allowed)]!r}"


# The interpreter has the GPU's special functions, each with its worst error; the CPU takes the portable path.
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("where", "dtype"),
    [
        ("interpreter", "bfloat16"),
        ("interpreter", "float16"),
        ("interpreter", "float32"),
        ("cpu", "float32"),
        ("interpreter", "float64"),
    ],
)
def test_functions_keep_their_bounds(name, where, dtype):
    with lw.use(where):
        check(FUNCTIONS[name], dtype)


@pytest.mark.large
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_functions_keep_their_bounds_on_every_device(device, name, dtype):
    check(FUNCTIONS[name], dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pow_has_the_edge_cases_of_c(device, dtype):
    values = np.array([0, 1e-30, 0.5, 1, 1.001, 2, 3, 2.5, 700, 1e30, np.inf, np.nan], dtype)
    values = np.concatenate([values, -values])
    base, exponent = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        expected = np.power(base.astype(np.float64), exponent.astype(np.float64)).astype(dtype)
    found = lw.fuse(lw.math.pow)(base, exponent)
    np.testing.assert_allclose(found, expected, rtol=16 * np.finfo(dtype).eps)
    assert np.array_equal(np.signbit(found[~np.isnan(found)]), np.signbit(expected[~np.isnan(found)]))


def check_edges(found, expected, cancelled=0):
    """`cancelled` is the size of a term that the result may be much smaller than."""
    limits = np.finfo(found.dtype)
    allowed = limits.smallest_subnormal + 4 * limits.eps * cancelled
    is_close = np.isclose(found, expected, 16 * limits.eps, allowed, equal_nan=True)
    assert is_close.all(), (found[~is_close], expected[~is_close])
    assert np.array_equal(np.signbit(found[~np.isnan(found)]), np.signbit(expected[~np.isnan(found)]))


def edges(dtype):
    """Among them the last number below 1, and those on either side of where `cosh` overflows."""
    limits = np.finfo(dtype)
    top = np.log(limits.max)
    tiny = [0, limits.smallest_subnormal, limits.tiny / 3, limits.tiny, 1e-30]
    values = [*tiny, 0.5, 1 - limits.epsneg, 1, 3, top + 0.69, top + 0.7, 1e30, limits.max / 2, np.inf, np.nan]
    return np.array([*values, *np.negative(values)], dtype)


@np.errstate(all="ignore")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_angles_and_hyperbolas_have_the_edge_cases_of_c(device, dtype):
    names, x = ("sin", "tan", "asin", "acos", "atan", "sinh", "cosh", "erfinv"), edges(dtype)
    for name, found in zip(names, lw.fuse(lambda x: tuple(getattr(lw.math, name)(x) for name in names))(x)):
        check_edges(found, FUNCTIONS[name].exact(x.astype(np.longdouble)).astype(dtype))


@np.errstate(all="ignore")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_of_pairs_have_the_edge_cases_of_c(device, dtype):
    a, b = np.meshgrid(edges(dtype), edges(dtype))
    results = lw.fuse(lambda a, b: (lw.math.atan2(a, b), lw.math.hypot(a, b), lw.math.logaddexp(a, b)))(a, b)
    negative = np.nan_to_num(np.clip(-np.maximum(a, b), 0, 1))  # to which `logaddexp` adds a positive logarithm
    for exact, found, cancelled in zip((np.arctan2, np.hypot, np.logaddexp), results, (0, 0, negative)):
        check_edges(found, exact(a.astype(np.longdouble), b.astype(np.longdouble)).astype(dtype), cancelled)


@pytest.mark.parametrize(
    ("dtype", "hardest"), [("float32", 16367173 * 2.0**72), ("float64", 6381956970095103 * 2.0**797)]
)
def test_the_cosine_of_the_angle_nearest_to_a_zero_keeps_its_digits(device, dtype, hardest):
    x = np.array([hardest, -hardest, 1e22, 1, np.finfo(dtype).max, np.inf], dtype)
    assert errors(FUNCTIONS["cos"], x)[0].max() < 2


def test_sigmoid_does_not_overflow_into_nan(device):
    half, near_one, tiny = lw.eltwise("sigmoid", np.array([0, 10, -90], np.float32))
    assert abs(half - 0.5) < 2e-7 and abs(near_one - 0.9999546) < 1e-6 and 0 <= tiny <= 1e-38
