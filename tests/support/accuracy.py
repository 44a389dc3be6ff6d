"""Every inexact function beside its definition in NumPy's widest float, and the error between them in ulp."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import ml_dtypes
import numpy as np

import lanewise as lw

WIDE = np.longdouble
PI = 4 * np.arctan(WIDE(1))
SMALLEST = 2.0**-118  # smaller f32 results may be flushed to zero


class Function(NamedTuple):
    run: Callable  # of an array
    exact: Callable  # of the same in WIDE
    ulps: float = 4  # the bound in f32 and f64
    # An error is measured in the last place of the result or of this, if it is larger: for results that pass through
    # zero by cancellation, or whose tail is fitted in absolute terms.
    floor: float = 0
    # Results that fall off as exp(-t) inherit t's rounding, which is an ulp for each unit of t.
    decays: bool = False


def _erfc(x):
    """From the C library's at the nearest double, corrected to first order."""
    near = x.astype(np.float64)
    slope = -2 / np.sqrt(PI) * np.exp(-x * x)
    return np.vectorize(math.erfc, [WIDE])(near) + np.where(np.isfinite(near), slope * (x - near), 0)


def _erfinv(x):
    """From the standard library's normal quantile, by a step of Newton's method on the C library's `erf` or `erfc`."""
    size = np.where(abs(x) < 1, abs(x), 0)
    quantile = np.vectorize(NormalDist().inv_cdf, [WIDE])(((1 - size) / 2).astype(np.float64))
    guess = np.where(size < 1e-5, size * np.sqrt(PI) / 2, -quantile / np.sqrt(WIDE(2))).astype(np.float64)
    error = np.where(size < 0.5, np.vectorize(math.erf, [WIDE])(guess) - size, 1 - size - _erfc(guess.astype(WIDE)))
    root = guess - error * np.sqrt(PI) / 2 * np.exp(guess * guess)
    return np.where(abs(x) < 1, np.copysign(root, x), np.where(abs(x) == 1, x * np.inf, np.nan))


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _bell(x):
    return _sigmoid(x) * _sigmoid(-x)


def _softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def _gated(x, gate):
    """x times something that falls faster than x grows."""
    return np.where(gate == 0, 0, x * gate)


def _normal(x):
    return _erfc(-x / np.sqrt(WIDE(2))) / 2


def _cubic(x, factor=1):
    return np.sqrt(8 / PI) * (1 + factor * WIDE("0.044715") * x * x)


def _mish_slope(x):
    return np.tanh(_softplus(x)) + _gated(x, _sigmoid(x) * 4 * _bell(2 * _softplus(x)))


def _forward(name, **parameters):
    return lambda x: lw.eltwise(name, x, **parameters)


def _backward(name, **parameters):
    return lambda x: lw.eltwise_backward(name, np.ones_like(x), src=x, **parameters)


def _fused(name):
    return lw.fuse(getattr(lw.math, name))


def _of_pairs(name, exact, *bounds):
    """Each input is paired with one a little before it."""
    function = _fused(name)
    return Function(lambda x: function(x, np.roll(x, 101)), lambda x: exact(x, np.roll(x, 101)), *bounds)


FUNCTIONS = {
    "exp": Function(_forward("exp"), np.exp, 8),
    "exp2": Function(_fused("exp2"), np.exp2),
    "expm1": Function(_fused("expm1"), np.expm1, 24),
    "log": Function(_forward("log"), np.log, 8),
    "log2": Function(_fused("log2"), np.log2),
    "log10": Function(_fused("log10"), np.log10, 14),
    "log1p": Function(_fused("log1p"), np.log1p),
    "sqrt": Function(_forward("sqrt"), np.sqrt, 0.501),
    "rsqrt": Function(_fused("rsqrt"), lambda x: 1 / np.sqrt(x), 1.5),
    "pow, beta = 3": Function(_forward("pow", beta=3), lambda x: x**3, 9),
    "pow, beta = -1.25": Function(_forward("pow", beta=-1.25), lambda x: x ** WIDE(-1.25), 8),
    "sin": Function(_fused("sin"), np.sin),
    "cos": Function(_fused("cos"), np.cos),
    "tan": Function(_fused("tan"), np.tan, 8),
    "asin": Function(_fused("asin"), np.arcsin),
    "acos": Function(_fused("acos"), np.arccos),
    "atan": Function(_fused("atan"), np.arctan),
    "atan2": _of_pairs("atan2", np.arctan2),
    "hypot": _of_pairs("hypot", np.hypot, 1.5),
    "sinh": Function(_fused("sinh"), np.sinh, 14),
    "cosh": Function(_fused("cosh"), np.cosh, 8),
    "tanh": Function(_forward("tanh"), np.tanh, 12),
    "erf": Function(_fused("erf"), lambda x: np.vectorize(math.erf, [WIDE])(x.astype(np.float64)), 16),
    "erfc": Function(_fused("erfc"), _erfc, 16),
    "erfinv": Function(_fused("erfinv"), _erfinv),
    "logaddexp": _of_pairs("logaddexp", np.logaddexp, 4, 1),
    "elu": Function(_forward("elu"), lambda x: np.where(x > 0, x, np.expm1(x)), 8),
    "logistic": Function(_forward("logistic"), _sigmoid, 6, decays=True),
    "soft_relu": Function(_forward("soft_relu"), _softplus, 6, decays=True),
    "swish": Function(_forward("swish"), lambda x: x * _sigmoid(x), 6, decays=True),
    "mish": Function(_forward("mish"), lambda x: x * np.tanh(_softplus(x)), 8, decays=True),
    "gelu_tanh": Function(_forward("gelu_tanh"), lambda x: x * _sigmoid(x * _cubic(x)), 8, decays=True),
    "gelu_erf": Function(_forward("gelu_erf"), lambda x: _gated(x, _normal(x)), 6, 1),
    "tanh backward": Function(_backward("tanh"), lambda x: 4 * _bell(2 * x), 12, decays=True),
    "logistic backward": Function(_backward("logistic"), _bell, 12, decays=True),
    "swish backward": Function(_backward("swish"), lambda x: _sigmoid(x) + _gated(x, _bell(x)), 4, 1),
    "mish backward": Function(_backward("mish"), _mish_slope, 6, 1),
    "gelu_tanh backward": Function(
        _backward("gelu_tanh"), lambda x: _sigmoid(x * _cubic(x)) + _gated(x * _cubic(x, 3), _bell(x * _cubic(x))), 4, 1
    ),
    "gelu_erf backward": Function(
        _backward("gelu_erf"), lambda x: _normal(x) + _gated(x, np.exp(-x * x / 2) / np.sqrt(2 * PI)), 6, 1
    ),
}


@np.errstate(all="ignore")
def inputs(dtype, count=1 << 14):
    """Every value of a 16-bit type. Of a wider one: random bits, the range where functions bend, and the edges."""
    dtype = np.dtype(dtype)
    if dtype.itemsize == 2:
        return np.arange(1 << 16, dtype=np.uint16).view(dtype)
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    edges = [0, 1, 2, 0.5, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal, np.log(limits.max)]
    parts = [
        random.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype),
        random.standard_normal(count) * 2,
        random.uniform(-1.2, 1.2, count) * np.log(limits.max),
        random.uniform(0.5, 1.5, count) * np.exp2(-random.geometric(0.3, count) + 1.0),
        [*edges, *np.negative(edges)],
    ]
    return np.concatenate([np.asarray(part, dtype) for part in parts])


@np.errstate(all="ignore")
def errors(function, x):
    """The error of each result in ulp of x's type (infinite if only one side is NaN), and the exact results."""
    limits = ml_dtypes.finfo(x.dtype)
    found, exact = function.run(x).astype(np.float64).astype(WIDE), function.exact(x.astype(np.float64).astype(WIDE))
    top = WIDE(2) ** limits.maxexp
    size = np.maximum(np.minimum(abs(exact), float(limits.max)), function.floor * (x.itemsize > 2))
    ulp = np.exp2(np.floor(np.log2(np.maximum(size, float(limits.tiny)))) - limits.nmant)
    distance = abs(np.clip(found, -top, top) - np.clip(exact, -top, top))
    is_flushed = (
        (found == 0)
        & (abs(exact) < (SMALLEST if x.itemsize < 8 else 2.0**-1000))
        & (function.decays or function.floor > 0)
    )
    is_same = is_flushed | (np.isnan(found) & np.isnan(exact))
    return np.where(is_same, 0, np.nan_to_num(distance / ulp, nan=np.inf)).astype(np.float64), exact
