"""Division, bounds, signs and polynomials: what the other functions are made of."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

from lanewise import ir
from lanewise.core.dtypes import F32
from lanewise.core.integers import ceil_divide
from lanewise.ir import Operand, Value
from lanewise.ir.conversion import FLOAT_FORMATS, nearest_f32

Choice = TypeVar("Choice")


def is_fast(x: Value) -> bool:
    """Whether the device has special-function instructions for this value."""
    return x.dtype is F32 and ir.traits().fast_functions


def _is_number(operand: Operand) -> bool:
    return not isinstance(operand, Value) or (
        operand.operation == "constant" and operand.attribute == operand.attribute
    )


def maximum(a: Value, b: Operand) -> Value:
    """NaN if either is. A CPU's own instruction passes on one side's NaN, which is enough against a constant."""
    return ir.select(a < b, b, a) if ir.traits().kind == "cpu" and _is_number(b) else ir.maximum(a, b)


def minimum(a: Value, b: Operand) -> Value:
    return ir.select(a > b, b, a) if ir.traits().kind == "cpu" and _is_number(b) else ir.minimum(a, b)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def anywhere(conditions: Value) -> Value:
    """Whether any element of a vector of bools is true."""
    # A GPU's comparisons take in an earlier truth for nothing, while a CPU has one instruction for a mask.
    while conditions.width > (32 if ir.traits().kind == "cpu" else 1):
        half = ceil_divide(conditions.width, 2)
        conditions = conditions[:half] | conditions[-half:]
    return conditions if conditions.width == 1 else ir.mask_bits(conditions).differs(0)


def copy_sign(magnitude: Value, sign: Value) -> Value:
    raw, bit = magnitude.dtype.raw, 1 << magnitude.dtype.bits - 1
    return (magnitude.bits_as(raw) & bit - 1 | sign.bits_as(raw) & bit).bits_as(magnitude.dtype)


def flip_sign(x: Value, sign: Value) -> Value:
    """-x where the sign bit of the other is set."""
    raw = x.dtype.raw
    return (x.bits_as(raw) ^ sign.bits_as(raw) & 1 << x.dtype.bits - 1).bits_as(x.dtype)


def quick_sqrt(x: Value) -> Value:
    """Barely over half an ulp off, for a finite x that is 0 or above 2^-100. A GPU needs no branch for those."""
    if not is_fast(x):
        return ir.sqrt(x)
    inverse = ir.approximate("rsqrt", x + 2.0**-126)  # which keeps that of 0 finite
    root = x * inverse
    return ir.fma(ir.fma(-root, root, x), inverse * 0.5, root)


def hypot(a: Value, b: Value) -> Value:
    """Both sides are measured in a power of two near the larger, so that no square overflows or loses digits."""
    (mantissa_bits, bias, _), raw = FLOAT_FORMATS[a.dtype], a.dtype.raw
    large, small = ir.maximum(abs(a), abs(b)), ir.minimum(abs(a), abs(b))
    unit = clamp(large, 2.0 ** (1 - bias), 2.0 ** (bias - 1)).bits_as(raw) & -1 << mantissa_bits
    per_unit = ((2 * bias << mantissa_bits) - unit).bits_as(a.dtype)
    large, small = large * per_unit, small * per_unit
    length = quick_sqrt(ir.fma(large, large, small * small)) * unit.bits_as(a.dtype)
    return ir.select(abs(a).equal(math.inf) | abs(b).equal(math.inf), math.inf, length)  # C ranks it above NaN


def polynomial(x: Value, coefficients: Sequence[Operand]) -> Value:
    """By Horner's rule. The constant term comes first."""
    if ir.traits().kind == "cpu" and len(coefficients) >= 6:
        # A CPU waits on the chain of steps, which pairing the terms halves: GELU on Zen 3 went from 6.8 to 4.8 ms.
        pairs = [ir.fma(x, odd, even) for even, odd in zip(coefficients[::2], coefficients[1::2])]
        x, coefficients = x * x, [*pairs, *coefficients[2 * len(pairs) :]]
    total = ir.fma(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        total = ir.fma(total, x, coefficient)
    return total


def quotient(a: Operand, b: Value) -> Value:
    """`a / b` within a few ulp, for a divisor that is not subnormal. One beyond 2^126 may act as infinity."""
    return ir.approximate("reciprocal", b) * a if is_fast(b) else a / b


def divide_before_rounding(a: Value, b: Value) -> Value:
    """IEEE's `a / b`, except that a quotient below 2^-26 may be off by a few ulp.

    A GPU has no divider, so a vector shares one reciprocal and corrects each product by its exact remainder
    (Markstein). Both sides are first scaled to keep the reciprocal positive and far from the ends of the range.
    """
    if a.dtype is not F32 or ir.traits().kind == "cpu" or not a.width > b.width == 1:
        return a / b
    # A scaled divisor that was small stays below 1, so the scaled dividend overflows only if the quotient does.
    factor = copy_sign(ir.select(abs(b) < 2.0**-75, 2.0**75, ir.select(abs(b) > 2.0**75, 2.0**-75, 1.0, F32)), b)
    a, b = a * factor, b * factor
    corrected = corrected_quotient(a, b, 1.0 / b)
    return ir.select(corrected.equal(corrected), corrected, a * (1.0 / b))


def corrected_quotient(a: Value, b: Value, reciprocal: Value) -> Value:
    """IEEE's `a / b` for a positive `b` and its rounded reciprocal, barring underflow. NaN in place of infinity."""
    estimate = a * reciprocal
    return ir.fma(-ir.fma(estimate, b, -a), reciprocal, estimate)


def by_precision(x: Value, single: Choice, double: Choice) -> Choice:
    return single if x.dtype is F32 else double


def whole_number_shifter(x: Value) -> float:
    """Adding this to a number of x's type rounds it to a whole one, which the sum's low bits then hold."""
    return by_precision(x, 1.5 * 2.0**23, 1.5 * 2.0**52)


def split_constant(x: Value, *parts: float) -> tuple[float, float]:
    """A constant, given as a sum of doubles, as the nearest number of x's type and the rest."""
    head = by_precision(x, nearest_f32(parts[0]), parts[0])
    return head, sum(parts[1:], parts[0] - head)
