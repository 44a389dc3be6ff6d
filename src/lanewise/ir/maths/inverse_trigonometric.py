"""From ratios to angles. Each function reflects its argument into a range where an odd polynomial fits."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lanewise import ir
from lanewise.core.dtypes import SIGNED
from lanewise.ir import Value
from lanewise.ir.maths.arithmetic import by_precision, copy_sign, polynomial, quick_sqrt, quotient
from lanewise.ir.maths.coefficients import ARCSINE_F32, ARCSINE_F64, ARCTANGENT_F32, ARCTANGENT_F64


def _odd_series(x: Value, square: Value, tail: Sequence[float]) -> Value:
    return ir.fma(x * square, polynomial(square, tail), x)


def _reflected_arcsine(x: Value) -> tuple[Value, Value]:
    """Whether |x| exceeds 1/2, and an angle: if so acos(|x|) / 2 = asin(sqrt((1 - |x|) / 2)), else asin(|x|)."""
    is_far, far_square = abs(x) > 0.5, ir.fma(abs(x), -0.5, 0.5)
    sine, square = ir.select(is_far, quick_sqrt(far_square), abs(x)), ir.select(is_far, far_square, x * x)
    return is_far, _odd_series(sine, square, by_precision(x, ARCSINE_F32, ARCSINE_F64))


def asin(x: Value) -> Value:
    is_far, angle = _reflected_arcsine(x)
    return copy_sign(ir.select(is_far, ir.fma(angle, -2.0, math.pi / 2), angle), x)


def acos(x: Value) -> Value:
    is_far, angle = _reflected_arcsine(x)
    far = ir.select(x < 0.0, ir.fma(angle, -2.0, math.pi), angle * 2.0)
    return ir.select(is_far, far, math.pi / 2 - copy_sign(angle, x))


def _first_quadrant(ratio: Value, is_steep: Value) -> Value:
    """The angle whose tangent is the ratio, which is at most 1, or whose cotangent it is where the angle is steep."""
    angle = _odd_series(ratio, ratio * ratio, by_precision(ratio, ARCTANGENT_F32, ARCTANGENT_F64))
    return ir.select(is_steep, math.pi / 2 - angle, angle)


def atan(x: Value) -> Value:
    is_steep = abs(x) > 1.0
    return copy_sign(_first_quadrant(ir.select(is_steep, quotient(1.0, abs(x)), abs(x)), is_steep), x)


def atan2(y: Value, x: Value) -> Value:
    """C's, with its signed zeros and infinities."""
    is_steep = abs(y) > abs(x)
    small, large = ir.select(is_steep, abs(x), abs(y)), ir.select(is_steep, abs(y), abs(x))
    ratio = ir.select(small.equal(large), ir.select(large.equal(0.0), 0.0, 1.0, x.dtype), small / large)
    angle = _first_quadrant(ratio, is_steep)
    return copy_sign(ir.select(x.bits_as(SIGNED[x.dtype.bits]) < 0, math.pi - angle, angle), y)
