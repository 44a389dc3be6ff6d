"""Python's `//` and `%` of floats, with NumPy's results at the edges."""

from __future__ import annotations

import math

from lanewise import ir
from lanewise.ir import Value
from lanewise.ir.conversion import FLOAT_FORMATS
from lanewise.ir.maths.arithmetic import anywhere, copy_sign


def _leading_power(x: Value) -> Value:
    """The power of two that a normal number's exponent stands for, and 0 for a subnormal one."""
    return (x.bits_as(x.dtype.raw) & -1 << FLOAT_FORMATS[x.dtype].mantissa_bits).bits_as(x.dtype)


def _truncated_remainder(a: Value, b: Value) -> Value:
    """C's `fmod`, which is exact. It is a long division whose digits are nearly a mantissa wide, so one is the rule."""
    divisor, width = abs(b), max(a.width, b.width)
    normal = ir.select(divisor < 1.0, divisor * 2.0**64, divisor)
    least_step = normal / _leading_power(normal) * 2.0 ** (3 - FLOAT_FORMATS[a.dtype].mantissa_bits)
    is_defined = (abs(a) < math.inf) & (divisor > 0.0)
    rest = ir.Variable(ir.fit(ir.select(is_defined, abs(a), math.nan), a.dtype, width))
    with ir.repeat():
        left = rest.get()
        ir.leave_if(~anywhere(left >= divisor))
        step = ir.maximum(least_step * _leading_power(left), divisor)  # the divisor times a power of two
        less = ir.fma(-ir.floor(left / step), step, left)
        rest.set(ir.select(left >= divisor, ir.select(less < 0.0, less + step, less), left))
    return copy_sign(rest.get(), a)


def _is_opposed(rest: Value, b: Value) -> Value:
    return ((rest < 0.0) & (b > 0.0)) | ((rest > 0.0) & (b < 0.0))


def remainder(a: Value, b: Value) -> Value:
    rest = _truncated_remainder(a, b)
    return copy_sign(ir.select(_is_opposed(rest, b), rest + b, rest), b)


def floor_divide(a: Value, b: Value) -> Value:
    rest = _truncated_remainder(a, b)
    nearly_whole = (a - rest) / b - ir.select(_is_opposed(rest, b), 1.0, 0.0, a.dtype)
    below = ir.floor(nearly_whole)
    whole = ir.select(nearly_whole - below > 0.5, below + 1.0, below)
    return ir.select(b.equal(0.0), a / b, copy_sign(whole, a / b))
