"""Random order statistics, searches and compactions, and what NumPy makes of them. Each function takes a Trial."""

import numpy as np

import lanewise as lw
from support.fuzz.trial import name_of
from support.ordering import METHODS, assert_equal, expected_median, expected_quantile, expected_unique, make_samples
from support.sorting import DISTRIBUTIONS, KEY_TYPES, assert_same_bits, comparable, make_keys, stable_order

TYPES = (*KEY_TYPES, "float32", "float32", "int32")


def _keys(trial, shape, make=make_keys, dtype=None):
    distribution = trial.pick((*DISTRIBUTIONS, "random", "random"))
    trial.log.append(f"{distribution} keys")
    return make(shape, dtype or trial.pick(TYPES), distribution, trial.random.integers(1 << 32))


def _out(trial, expected):
    return None if trial.chance(0.4) else trial.output(expected.shape, name_of(expected.dtype))


def quantiles(trial):
    shape = tuple([max(extent, 1) for extent in trial.shape()[:10]])  # q may add two axes
    x, skips_nan = _keys(trial, shape, make_samples, trial.pick(TYPES[:6] + TYPES[7:])), trial.chance(0.4)
    axes = trial.axes(len(shape))[: trial.pick((1, 1, 1, 0, 2, 3))]
    keywords = {"axis": None if trial.chance(0.2) else axes, "keepdims": trial.chance(0.3)}
    if trial.chance(0.4):
        function, arguments = lw.nanmedian if skips_nan else lw.median, ()
        expected = expected_median(x, skips_nan=skips_nan, **keywords)
    else:
        q = trial.random.integers(0, 17, trial.pick(((), (), (1,), (3,), (2, 2), (12,)))) / trial.pick((16, 17))
        function, arguments = lw.nanquantile if skips_nan else lw.quantile, (q.tolist(),)
        keywords["method"] = trial.pick(METHODS)
        expected = expected_quantile(x, *arguments, skips_nan=skips_nan, **keywords)
    # Each library has its own default type, and narrow floats are made in the one that they are asked in.
    given = trial.input(x)
    own = np.dtype(trial.read(function(given, *arguments, **keywords)).dtype)
    found = trial.call(function, given, *arguments, **keywords, out=_out(trial, expected.astype(own)))
    if own == expected.dtype:
        return assert_equal(found, expected)
    is_moderate = np.abs(comparable(x)).max() < (1e4 if own.itemsize < 4 else 1e30)
    tolerance = np.abs(comparable(x).astype(float)).max() * {1: 2.0**-2, 2: 2.0**-7, 4: 2.0**-21}[own.itemsize]
    assert found.shape == expected.shape
    if is_moderate:
        np.testing.assert_allclose(comparable(found), comparable(expected), rtol=0, atol=tolerance)


def search(trial):
    table = _keys(trial, (trial.between(0, trial.most),))
    table, side = table[stable_order(table)], trial.pick(("left", "right"))
    values = _keys(trial, trial.shape(), dtype=table.dtype if trial.chance(0.6) else None)
    if values.dtype == table.dtype and table.size:
        values = np.where(trial.random.random(values.shape) < 0.5, trial.random.choice(table, values.shape), values)
    expected = np.asarray(np.searchsorted(comparable(table), comparable(values), side))
    given = trial.input(table), trial.input(values)
    assert_same_bits(trial.call(lw.searchsorted, *given, side, out=_out(trial, expected)), expected)


def lexsort(trial):
    shape = trial.shape(1, trial.most // 16)
    keys, axis = [_keys(trial, shape) for _ in range(trial.pick((1, 2, 2, 3)))], trial.axes(len(shape))[0]
    expected = np.lexsort([comparable(key) for key in keys], axis)
    assert_same_bits(trial.call(lw.lexsort, list(map(trial.input, keys)), axis, out=_out(trial, expected)), expected)


def compress(trial):
    x = _keys(trial, trial.shape(1))
    axis = None if trial.chance(0.3) else trial.axes(x.ndim)[0]
    length = x.size if axis is None else x.shape[axis]
    condition = _keys(trial, (length - trial.between(0, length) * trial.chance(0.2),), dtype=trial.pick(("bool", None)))
    expected = np.compress(comparable(condition) != 0, x, axis)
    given = trial.input(condition), trial.input(x)
    assert_same_bits(trial.call(lw.compress, *given, axis, out=_out(trial, expected)), expected)


def unique(trial):
    x, flags = _keys(trial, trial.shape(0, trial.most // 4)), [trial.chance(0.5) for _ in range(3)]
    keywords = dict(zip(("return_index", "return_inverse", "return_counts"), flags))
    found, (values, *others) = trial.call(lw.unique, trial.input(x), **keywords), expected_unique(x)
    found = found if any(flags) else (found,)
    assert_equal(found[0], values)
    for result, expected in zip(found[1:], [each for each, is_wanted in zip(others, flags) if is_wanted], strict=True):
        assert_same_bits(result, expected)


OPERATIONS = [quantiles, search, lexsort, compress, unique]
