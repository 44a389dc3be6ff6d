"""The error function and the normal distribution."""

from __future__ import annotations

import math

from lanewise import ir
from lanewise.core.dtypes import F32
from lanewise.ir import Value
from lanewise.ir.maths.arithmetic import by_precision, copy_sign, is_fast, maximum, minimum, polynomial, quotient
from lanewise.ir.maths.coefficients import (
    INVERSE_ERF_F32,
    INVERSE_ERF_F64,
    LOG_NORMAL_TAIL,
    SCALED_COMPLEMENT_F32,
    SCALED_COMPLEMENT_F64,
)
from lanewise.ir.maths.exponential import LOG2_E, exp, quick_exp, quick_exp2
from lanewise.ir.maths.logarithm import log2


def _gaussian(t: Value, factor: float) -> Value:
    """exp(factor * t^2) for a power of two, without the error of the rounded square."""
    square = t * t
    return exp(square * factor, ir.fma(t, t, -square) * factor)


def _scaled_complement(z: Value) -> Value:
    """exp(z^2) erfc(z)."""
    fitted = polynomial(quotient(z - 3.0, z + 3.0), by_precision(z, SCALED_COMPLEMENT_F32, SCALED_COMPLEMENT_F64))
    return quotient(fitted, ir.fma(z, 2.0, 1.0))


def _distance(x: Value) -> Value:
    """|x|, up to where the normal tail is 0 in this precision."""
    # `quick_exp2` needs the fitted logarithm to stay above -127.4, and gives 0 below -126.5.
    return minimum(abs(x), by_precision(x, 13.25 if is_fast(x) else 13.0, 39.0))


def _tail(t: Value) -> Value:
    """The chance that a standard normal exceeds a `_distance`."""
    if t.dtype is F32:
        return quick_exp2(polynomial(t, LOG_NORMAL_TAIL))
    return _gaussian(t, -0.5) * (_scaled_complement(t * math.sqrt(0.5)) * 0.5)


def normal_density(x: Value) -> Value:
    t = _distance(x)
    return (quick_exp(t * t, -0.5) if t.dtype is F32 else _gaussian(t, -0.5)) * (1 / math.sqrt(2 * math.pi))


def gelu(x: Value) -> Value:
    t = _distance(x)
    return ir.fma(-t, _tail(t), maximum(x, 0.0))


def gelu_slope(x: Value) -> Value:
    t = _distance(x)
    if is_fast(x):  # both terms are flushed to 0 before the distance stops growing
        density = quick_exp2(ir.fma(t * t, -LOG2_E / 2, -math.log2(2 * math.pi) / 2))
        below = ir.fma(-t, density, _tail(t))
    else:
        below = ir.select(t < by_precision(x, 13.0, 39.0), ir.fma(-t, normal_density(x), _tail(t)), t * 0.0)
    return ir.select(x > 0.0, 1.0 - below, below)


def erfc(x: Value) -> Value:
    z = minimum(abs(x), 28.0)
    above = _gaussian(z, -1.0) * _scaled_complement(z)
    return ir.select(x < 0.0, 2.0 - above, above)


def erf(x: Value) -> Value:
    count = by_precision(x, 7, 15)
    terms = [2 / math.sqrt(math.pi) * (-1) ** power / math.factorial(power) / (2 * power + 1) for power in range(count)]
    far = ir.fma(_tail(_distance(x * math.sqrt(2))), -2.0, 1.0) if x.dtype is F32 else 1.0 - erfc(abs(x))
    return ir.select(abs(x) < 0.7, x * polynomial(x * x, terms), copy_sign(far, x))


def erfinv(x: Value) -> Value:
    """It is x times a smooth function of w = -log2(1 - x^2), which needs w only to an absolute error."""
    rest = ir.fma(-x, x, 1.0)
    w = -(ir.approximate("log2", rest) if is_fast(x) else log2(rest))
    centre, terms = by_precision(x, (6.0, INVERSE_ERF_F32), (10.0, INVERSE_ERF_F64))
    ratio = ir.fma(w, polynomial(quotient(w - centre, w + 16.0), terms), math.sqrt(math.pi) / 2)
    return x * ir.select(rest.equal(0.0), math.inf, ratio)
