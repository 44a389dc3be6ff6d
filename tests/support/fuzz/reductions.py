"""Random reductions, scans, and formulas of those and of positions, beside NumPy. Each function takes a Trial."""

from math import prod

import numpy as np

import lanewise as lw
from support import philox
from support.fuzz.maps import EXACT, assert_converted, broadcasting, convert, values_of
from support.layouts import NUMPY_TYPES

m = lw.math
FLOATS = ("f32", "f32", "bf16", "bf16", "f16", "f64")
TERMS = (*FLOATS, *FLOATS, "f8_e4m3", "s8", "u8", "s16", "s32", "u32", "s64", "s4")
ROUNDING = 2.0**-21  # of a sum, as a share of its terms' magnitudes


def some_axes(trial, rank):
    return tuple(sorted(trial.axes(rank)[: trial.between(1, rank)]))


def filled_shape(trial):
    return tuple(max(extent, 1) for extent in trial.shape(1))


def assert_near(found, exact, dtype, margin):
    """As `assert_converted`, with a margin for each element."""
    exact = np.asarray(exact)
    assert_converted(found, exact, dtype, np.nan_to_num(margin / (np.abs(exact) + 1)))


def with_special_values(trial, values):
    """Now and then, a few ties for the extremes, infinities and NaNs."""
    if values.dtype not in [NUMPY_TYPES[name] for name in FLOATS] or not (values.size and trial.chance(0.3)):
        return values
    values = values.copy()
    for special in trial.pick(((99, 99, -99, -99), (np.inf, np.inf, -np.inf), (np.nan, np.inf, -np.nan))):
        values.flat[trial.random.integers(values.size)] = special
    return values


def first_positions(name, values, axes):
    """NumPy's argmax and argmin take one axis."""
    moved = np.moveaxis(values, axes, range(-len(axes), 0))
    return np.expand_dims(getattr(np, name)(moved.reshape(*moved.shape[: -len(axes)], -1), -1), axes)


def reduction(trial):
    name, dtype = trial.pick(("sum", "mean", "max", "min", "argmax", "argmin")), trial.pick(TERMS)
    shape = trial.shape(1) if name in ("sum", "mean") else filled_shape(trial)
    values, axes = with_special_values(trial, values_of(trial, shape, dtype)), some_axes(trial, len(shape))
    wide, is_float, margin = values.astype(np.float64).astype(EXACT), dtype[0] in "fb", 0
    if name.startswith("arg"):
        exact, target = first_positions(name, wide, axes), trial.pick(("s64", "s32"))
    elif name in ("max", "min"):
        exact, target = getattr(np, name)(wide, axes, keepdims=True), trial.pick((dtype, "f32"))
    else:
        count = prod(shape[axis] for axis in axes) if name == "mean" else 1
        exact, is_float = wide.sum(axes, keepdims=True) / count, is_float or name == "mean"
        margin = is_float * ROUNDING * np.abs(wide).sum(axes, keepdims=True) / count
        target = trial.pick(FLOATS if is_float else ("s64", "s32", "s8"))
    if not (keepdims := trial.chance(0.5)):
        exact, margin = exact.squeeze(axes), np.broadcast_to(margin, exact.shape).squeeze(axes)
    where = {"out": trial.output(exact.shape, target)} if trial.chance(0.7) else {"dtype": target}
    axis = None if len(axes) == len(shape) and trial.chance(0.5) else axes
    found = trial.call(getattr(lw, name), trial.input(values), axis=axis, keepdims=keepdims, **where)
    assert_near(found, exact, target, margin)


def scan(trial):
    shape, dtype = trial.shape(1), trial.pick(TERMS)
    values, axis = with_special_values(trial, values_of(trial, shape, dtype)), trial.axes(len(shape))[0]
    wide, is_float = values.astype(np.float64).astype(EXACT), dtype[0] in "fb"
    target = trial.pick(FLOATS if is_float else ("s64", "s32"))
    where = {"out": trial.output(shape, target)} if trial.chance(0.7) else {"dtype": target}
    found = trial.call(lw.cumsum, trial.input(values), axis=axis, **where)
    assert_near(found, wide.cumsum(axis), target, is_float * ROUNDING * np.abs(wide).cumsum(axis))


class InNumPy:
    """The functions of `lw.math` that the formulas below use, on arrays of one shape."""

    exp, where, cumsum = np.exp, staticmethod(np.where), staticmethod(np.cumsum)

    def __init__(self, shape):
        self._shape = shape

    def __getattr__(self, name):
        return lambda x, axes: getattr(np, name)(x, axes, keepdims=True)

    def argmax(self, x, axes):
        return first_positions("argmax", x, axes)

    def logsumexp(self, x, axes):
        return np.log(np.exp(x).sum(axes, keepdims=True))

    def index(self, axis):
        return np.indices(self._shape, sparse=True)[axis]

    def cast(self, x, dtype):
        return convert(x, dtype).astype(np.float64)

    def uniform(self, seed, stream):
        return philox.uniform(seed, np.arange(prod(self._shape)).reshape(self._shape), stream)


def softmax(m, x, y, axes, other):
    powers = m.exp(x - m.max(x, axes))
    return (powers / m.sum(powers, axes),)


def centred(m, x, y, axes, other):
    result = x - m.mean(x, axes) + y
    return result, m.mean(result, (other,))


def statistics(m, x, y, axes, other):
    return m.logsumexp(x + y, axes), m.argmax(x, axes), m.min(x * y, (other,))


def running_mean(m, x, y, axes, other):
    return (m.cumsum(m.cast(x, "bf16") + y, other) / (m.index(other) + 1),)


def dropped(m, x, y, axes, other):
    kept = m.where(m.uniform(0x1_2345_6789, 3) < 0.25, y, x)
    return kept, m.max(kept + m.index(other), axes)


def formula_with_statistics(trial):
    shape, formula = filled_shape(trial), trial.pick((softmax, centred, statistics, running_mean, dropped))
    axes = (len(shape) - 1,) if trial.chance(0.5) else some_axes(trial, len(shape))
    other = trial.axes(len(shape))[0]
    values = [values_of(trial, each, trial.pick(FLOATS)) for each in (shape, broadcasting(trial, shape))]
    expected = formula(InNumPy(shape), *[np.asarray(each, np.float64) for each in values], axes, other)
    targets = [trial.pick(FLOATS) if exact.dtype.kind == "f" else "s64" for exact in expected]
    outputs = tuple(trial.output(exact.shape, target) for exact, target in zip(expected, targets))
    trial.log.append(f"{formula.__name__} along {axes} and {other}")
    fused = lw.fuse(lambda x, y: formula(m, x, y, axes, other))
    for found, exact, target in zip(trial.call(fused, *map(trial.input, values), out=outputs), expected, targets):
        is_softmax = formula is softmax
        assert_near(found, exact, target, 2e-5 * (np.abs(exact) + (not is_softmax)) * (target != "s64"))


OPERATIONS = [reduction, scan, formula_with_statistics]
