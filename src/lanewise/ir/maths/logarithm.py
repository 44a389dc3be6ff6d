"""Logarithms and powers. All rest on ln(1 + f) = 2 atanh(s) with s = f / (2 + f), whose series has odd terms only."""

from __future__ import annotations

import math

from lanewise import ir
from lanewise.core.dtypes import SIGNED
from lanewise.ir import Value
from lanewise.ir.conversion import FLOAT_FORMATS
from lanewise.ir.maths.arithmetic import (
    by_precision,
    copy_sign,
    is_fast,
    maximum,
    polynomial,
    quotient,
    split_constant,
    whole_number_shifter,
)
from lanewise.ir.maths.exponential import LN2, LOG2_E, exp, quick_exp


def _series_tail(s: Value, terms: int) -> Value:
    """2 atanh(s) - 2 s."""
    square = s * s
    return square * s * polynomial(square, [2 / (2 * power + 3) for power in range(terms)])


def _small_log1p(f: Value, terms: int) -> Value:
    s = quotient(f, f + 2.0)
    # 2 s = f - f s, which leaves the quotient's error in the smaller term.
    return f + ir.fma(-f, s, _series_tail(s, terms))


def _normalised(x: Value) -> tuple[Value, Value]:
    """x scaled out of the subnormal range, and the exponent that undoes the scaling."""
    is_tiny = x < 2.0 ** (1 - FLOAT_FORMATS[x.dtype].bias)
    return ir.select(is_tiny, x * 2.0**64, x), ir.select(is_tiny, -64.0, 0.0, x.dtype)


def _split(x: Value) -> tuple[Value, Value]:
    """A positive x as 2^n (1 + f), with 1 + f between the square roots of 1/2 and 2. Gives n and f."""
    register, mantissa_bits = SIGNED[x.dtype.bits], FLOAT_FORMATS[x.dtype].mantissa_bits
    x, shift = _normalised(x)
    exponent = x.bits_as(register) - ir.constant(math.sqrt(0.5), x.dtype).bits_as(register) >> mantissa_bits
    shifter = ir.constant(whole_number_shifter(x), x.dtype)
    whole = (exponent + shifter.bits_as(register)).bits_as(x.dtype) - shifter
    return whole + shift, (x.bits_as(register) - (exponent << mantissa_bits)).bits_as(x.dtype) - 1.0


def _with_edges(x: Value, logarithm: Value) -> Value:
    low = ir.select(x.equal(0.0), -math.inf, math.nan, x.dtype)
    return ir.select(x > 0.0, ir.select(x < math.inf, logarithm, x), low)


def _log(x: Value, per_octave: float, per_nat: float) -> Value:
    if is_fast(x):
        # The instruction's error is absolute, which will not do near 1.
        scaled, shift = _normalised(x)
        far = (ir.approximate("log2", scaled) + shift) * per_octave
        return ir.select(abs(x - 1.0) < 0.3, _small_log1p(x - 1.0, 3) * per_nat, far)
    whole, f = _split(x)
    return _with_edges(x, ir.fma(whole, per_octave, _small_log1p(f, by_precision(x, 4, 10)) * per_nat))


def log(x: Value) -> Value:
    return _log(x, LN2[0], 1.0)


def log2(x: Value) -> Value:
    """Exact at powers of two."""
    whole, f = _split(x)
    return _with_edges(x, ir.fma(_small_log1p(f, by_precision(x, 4, 10)), LOG2_E, whole))


def log10(x: Value) -> Value:
    return _log(x, math.log10(2), math.log10(math.e))


def log1p(x: Value) -> Value:
    total = x + 1.0
    whole, f = _split(total)
    # Where there is no octave to take out, x itself has the digits that the sum lost.
    is_near = whole.equal(0.0)
    near = _small_log1p(ir.select(is_near, x, f), by_precision(x, 4, 10))
    return _with_edges(total, ir.fma(whole, LN2[0], near))


def softplus(x: Value) -> Value:
    """ln(1 + exp(x))."""
    return maximum(x, 0.0) + _small_log1p(quick_exp(abs(x), -1.0), by_precision(x, 6, 16))


def logaddexp(a: Value, b: Value) -> Value:
    """ln(exp(a) + exp(b))."""
    distance = ir.select(a.equal(b), 0.0, abs(a - b))  # of equal infinities too
    return ir.maximum(a, b) + _small_log1p(exp(-distance), by_precision(a, 6, 16))


def _long_log(x: Value) -> tuple[Value, Value]:
    """ln(x) as the sum of two floats, with about seven more bits than one holds."""
    whole, f = _split(x)
    reciprocal = quotient(1.0, f + 2.0)
    s = f * reciprocal
    s_error = ir.fma(-s, f, ir.fma(s, -2.0, f)) * reciprocal
    small = ir.fma(s_error, ir.fma(s * s, 2.0, 2.0), _series_tail(s, by_precision(x, 5, 11)))
    ln2_head, ln2_rest = split_constant(x, *LN2)
    octaves = whole * ln2_head
    small = small + ir.fma(whole, ln2_rest, ir.fma(whole, ln2_head, -octaves))
    large = ir.fma(s, 2.0, octaves)
    small = small + ir.fma(s, 2.0, octaves - large)
    head = large + small
    return _with_edges(x, head), small - (head - large)


def power(x: Value, y: Value) -> Value:
    """C's `pow`, with its edge cases."""
    head, rest = _long_log(abs(x))
    exponent = y * head
    correction = ir.fma(y, rest, ir.fma(y, head, -exponent))
    magnitude = exp(exponent, ir.select(abs(exponent) < 1000.0, correction, 0.0))
    magnitude = ir.select(y.equal(0.0) | x.equal(1.0) | (x.equal(-1.0) & y.equal(y)), 1.0, magnitude)
    is_whole = ir.round_even(y).equal(y)
    is_odd = is_whole & ir.round_even(y * 0.5).differs(y * 0.5)
    is_undefined = (x < 0.0) & (x > -math.inf) & ~is_whole
    return ir.select(is_undefined, math.nan, ir.select(is_odd, copy_sign(magnitude, x), magnitude))
