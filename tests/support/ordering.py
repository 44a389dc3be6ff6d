"""What NumPy makes of order statistics, in types and at edges where it needs a little help."""

import warnings

import numpy as np
import pytest

import lanewise as lw
from support.sorting import KEY_TYPES, assert_same_bits, comparable, guarded_call, is_float, make_keys

METHODS = (
    *("linear", "lower", "higher", "nearest", "midpoint", "inverted_cdf", "averaged_inverted_cdf"),
    *("closest_observation", "interpolated_inverted_cdf", "hazen", "weibull", "median_unbiased", "normal_unbiased"),
)
PICKING = ("lower", "higher", "nearest", "inverted_cdf", "closest_observation")
TIMES = ("datetime64[s]", "timedelta64[ns]")


def make_samples(shape, dtype, distribution="random", seed=0, nans=None):
    """Keys whose differences NumPy can take. By default, some rows hold a NaN and some do not."""
    rng, is_time = np.random.default_rng(seed), str(dtype) in TIMES
    keys = make_keys(shape, "int64" if is_time else dtype, distribution, seed)
    nans = 0.5 / max(shape, default=1) if nans is None and keys.size else nans or 0
    if is_float(keys.dtype):
        keys = np.where(np.isnan(comparable(keys)), np.ones((), keys.dtype), keys)
        return np.where(rng.random(shape) < nans, np.array(np.nan).astype(keys.dtype), keys)
    keys = np.asarray(keys >> 1 + is_time) if keys.dtype.kind == "i" else keys
    return np.where(rng.random(shape) < nans, np.array("NaT", dtype), keys.view(dtype)) if is_time else keys


def _by_rows(x, axis, keepdims, skips_nan, of_rows):
    """`of_rows` gets a matrix with a row of samples in each row."""
    axes = np.lib.array_utils.normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    kept = [1 if each in axes else n for each, n in enumerate(x.shape) if keepdims or each not in axes]
    length = int(np.prod([x.shape[each] for each in axes]))
    rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(int(np.prod(kept)), length)
    if not length and (is_float(x.dtype) or x.dtype.kind in "mM"):
        rows = np.full((len(rows), 1), "NaT" if x.dtype.kind in "mM" else np.nan, x.dtype)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        found = of_rows(rows)
        if skips_nan and (is_float(x.dtype) or x.dtype.kind in "mM"):
            rows, counts = np.sort(rows), (~np.isnan(rows)).sum(1)
            for count in np.unique(counts[counts > 0]):
                found[..., counts == count] = of_rows(rows[counts == count, :count])
    return found.reshape((*found.shape[:-1], *kept))


def _widened(x):
    """Narrow floats are rounded once, and NumPy cannot subtract bools."""
    with np.errstate(invalid="ignore"):
        return x.astype(np.float32) if is_float(x.dtype) and x.itemsize < 4 else x.view("u1") if x.dtype == bool else x


def expected_median(x, axis=None, keepdims=False, skips_nan=False):
    wide = x.view(f"m{x.dtype.str[2:]}") if x.dtype.kind == "M" else _widened(x)
    found = _by_rows(wide, axis, keepdims, skips_nan, lambda rows: np.median(rows, 1))
    return found.view(x.dtype) if x.dtype.kind == "M" else found.astype(x.dtype) if is_float(x.dtype) else found


def expected_quantile(x, q, axis=None, method="linear", keepdims=False, skips_nan=False):
    found = _by_rows(_widened(x), axis, keepdims, skips_nan, lambda rows: np.quantile(rows, q, 1, method=method))
    keeps_type = method in PICKING or (is_float(x.dtype) and type(q) in (int, float))
    with np.errstate(all="ignore"):
        return found.astype(x.dtype) if keeps_type or found.dtype == np.uint8 else found


def assert_equal(found, expected):
    """To the last bit, but for the sign of a zero and the payload of a NaN."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(comparable(found), comparable(expected))


def check_median(x, axis=None, keepdims=False, skips_nan=False):
    expected, function = expected_median(x, axis, keepdims, skips_nan), lw.nanmedian if skips_nan else lw.median
    assert_equal(*guarded_call(function, x, axis, keepdims=keepdims, like=[expected]), expected)


def check_quantile(x, q, axis=None, method="linear", keepdims=False, skips_nan=False):
    expected = expected_quantile(x, q, axis, method, keepdims, skips_nan)
    function = lw.nanquantile if skips_nan else lw.quantile
    assert_equal(*guarded_call(function, x, q, axis, method=method, keepdims=keepdims, like=[expected]), expected)


def expected_unique(x):
    """The values, their first indices, the inverse and the counts."""
    _, index, inverse, counts = np.unique(comparable(x), True, True, True)
    return x.ravel()[index], index, inverse.reshape(x.shape), counts


def check_unique(x):
    values, *others = expected_unique(x)
    found = lw.unique(x, return_index=True, return_inverse=True, return_counts=True)
    for result, expected in zip(found, (values, *others), strict=True):
        assert_same_bits(result, expected)
    assert_equal(lw.unique(x), values)


def each_type(*quick):
    """Each is kernels of its own. So but for a few, CI takes the interpreter's, and leaves the CPU's to the fuzzer."""
    marks = {"cpu": pytest.mark.large, "interpreter": pytest.mark.slow, "cuda": pytest.mark.gpu}
    cases = [
        pytest.param(name, dtype, marks=() if dtype in quick and name != "cuda" else mark)
        for dtype in (*KEY_TYPES, *TIMES)
        for name, mark in marks.items()
    ]
    return pytest.mark.parametrize(("quick_device", "dtype"), cases, indirect=["quick_device"])


def on_every_device(opencl):
    """With a mark for OpenCL, whose compiler is slow."""
    names = ["cpu", "interpreter", pytest.param("opencl", marks=opencl), pytest.param("cuda", marks=pytest.mark.gpu)]
    return pytest.mark.parametrize("device", names, indirect=True)
