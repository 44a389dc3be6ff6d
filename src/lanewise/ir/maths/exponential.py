"""Exponentials, and the hyperbolic functions and sigmoids built on them."""

from __future__ import annotations

import math

from lanewise import ir
from lanewise.core.dtypes import F32, SIGNED
from lanewise.ir import Value
from lanewise.ir.conversion import FLOAT_FORMATS
from lanewise.ir.maths.arithmetic import (
    by_precision,
    clamp,
    copy_sign,
    is_fast,
    maximum,
    minimum,
    polynomial,
    quotient,
    split_constant,
    whole_number_shifter,
)
from lanewise.ir.maths.coefficients import POWER_OF_TWO

LN2 = (0.6931471805599453, 2.3190468138462996e-17)
LOG2_E = 1 / LN2[0]


def _power_of_two(exponent: Value, like: Value) -> Value:
    mantissa_bits, bias, _ = FLOAT_FORMATS[like.dtype]
    return (exponent + bias << mantissa_bits).bits_as(like.dtype)


def _whole_part(shifted: Value) -> Value:
    """The integer in the low bits of a sum with `whole_number_shifter`."""
    register = SIGNED[shifted.dtype.bits]
    return shifted.bits_as(register) - ir.constant(whole_number_shifter(shifted), shifted.dtype).bits_as(register)


def _scale(x: Value, shifted: Value) -> Value:
    """x times a power of two, in two steps so that the result may be subnormal or overflow."""
    exponent = _whole_part(shifted)
    half = exponent >> 1
    return x * _power_of_two(half, x) * _power_of_two(exponent - half, x)


def _small_expm1(r: Value) -> Value:
    """Taylor's series, for |r| up to ln(2) / 2."""
    terms = [1 / math.factorial(power) for power in range(2, by_precision(r, 8, 14))]
    return ir.fma(r * r, polynomial(r, terms), r)


def _reduce(x: Value) -> tuple[Value, Value]:
    """x = n ln(2) + r. Gives n, still shifted, and r."""
    shifted = ir.fma(x, LOG2_E, whole_number_shifter(x))
    whole = shifted - whole_number_shifter(x)
    head, rest = split_constant(x, *LN2)
    return shifted, ir.fma(whole, -rest, ir.fma(whole, -head, x))


def exp(x: Value, correction: Value | None = None, is_halved: bool = False) -> Value:
    """e to the power of `x + correction`, or half of that. The correction is finite, and far smaller than 1."""
    x = clamp(x, by_precision(x, -105.0, -746.0), by_precision(x, 89.0, 710.0) + is_halved)
    if is_fast(x):
        # The instruction flushes subnormals, so it gives the square root. The product's rounding is made up for after.
        half = x * (LOG2_E / 2)
        head, rest = split_constant(x, *LN2)
        error = ir.fma(half, -2 * rest, ir.fma(half, -2 * head, x))
        root = ir.approximate("exp2", half)
        corrected = ir.fma(root, error if correction is None else error + correction, root)
        return corrected * (root * 0.5 if is_halved else root)
    shifted, r = _reduce(x)
    mantissa = _small_expm1(r if correction is None else r + correction) + 1.0
    return _scale(mantissa, shifted - 1.0 if is_halved else shifted)


def exp2(x: Value) -> Value:
    """Exact at whole numbers."""
    x = clamp(x, *by_precision(x, (-152.0, 129.0), (-1077.0, 1025.0)))
    shifted = x + whole_number_shifter(x)
    fraction = x - (shifted - whole_number_shifter(x))
    return _scale(_small_expm1(fraction * LN2[0]) + 1.0, shifted)


def quick_exp2(x: Value) -> Value:
    """2^x for an f32 between -127.4 and 127.4 or NaN, within 3 ulp. Subnormal results may be 0."""
    if is_fast(x):
        return ir.approximate("exp2", x)
    shifter = whole_number_shifter(x) + 127
    shifted = x + shifter
    return polynomial(x - (shifted - shifter), POWER_OF_TWO) * (shifted.bits_as(F32.raw) << 23).bits_as(F32)


def quick_exp(x: Value, factor: float = 1.0) -> Value:
    """exp(factor * x) where that cannot overflow. In f32 the error grows by an ulp for each unit of the exponent."""
    if x.dtype is not F32:
        return exp(x * factor)
    exponent = x * (factor * LOG2_E)
    return quick_exp2(exponent if is_fast(x) else maximum(exponent, -127.0))


def expm1(x: Value, is_negative: bool = False) -> Value:
    if is_fast(x):
        return ir.select(abs(x) < 0.35, _small_expm1(x), (quick_exp if is_negative else exp)(x) - 1.0)
    shifted, r = _reduce(clamp(x, -40.0, by_precision(x, 89.0, 710.0)))
    half_scale = _power_of_two(_whole_part(shifted) - 1, x)  # the whole scale can overflow where the result does not
    return ir.fma(_small_expm1(r), half_scale, half_scale - 0.5) * 2.0


def tanh(x: Value) -> Value:
    below = expm1(abs(x) * -2.0, is_negative=True)
    return copy_sign(minimum(abs(quotient(below, below + 2.0)), 1.0), x)


def sinh(x: Value) -> Value:
    half, square = exp(abs(x), is_halved=True), x * x
    terms = [1 / math.factorial(power) for power in range(3, by_precision(x, 11, 19), 2)]
    near = ir.fma(x * square, polynomial(square, terms), x)
    return ir.select(abs(x) < 1.0, near, copy_sign(half - quotient(0.25, half), x))


def cosh(x: Value) -> Value:
    half = exp(abs(x), is_halved=True)
    return maximum(half + quotient(0.25, half), 1.0)


def _sigmoid_parts(x: Value) -> tuple[Value, Value]:
    """The sigmoids of |x| and -|x|, neither by a subtraction, so that both tails keep their digits."""
    small = quick_exp(abs(x), -1.0)
    upper = quotient(1.0, small + 1.0)
    return upper, small * upper


def sigmoid(x: Value) -> Value:
    return ir.select(x > 0.0, *_sigmoid_parts(x))


def sigmoid_slope(x: Value) -> Value:
    upper, lower = _sigmoid_parts(x)
    return upper * lower


def _mish_parts(x: Value) -> tuple[Value, Value, Value]:
    """With e = exp(x) and n = e (e + 2), tanh(softplus(x)) is n / (n + 2). Gives e, n and 1 / (n + 2)."""
    e = quick_exp(minimum(x, 40.0))
    n = e * (e + 2.0)
    return e, n, quotient(1.0, n + 2.0)


def mish_gate(x: Value) -> Value:
    """tanh(softplus(x))."""
    _, n, reciprocal = _mish_parts(x)
    return ir.select(x > 20.0, 1.0, n * reciprocal)


def mish_gate_slope(x: Value) -> Value:
    e, _, reciprocal = _mish_parts(x)
    return ir.select(x > 40.0, 0.0, (e * reciprocal) * (ir.fma(e, 4.0, 4.0) * reciprocal))
