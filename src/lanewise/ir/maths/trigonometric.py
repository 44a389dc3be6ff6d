"""Sine and cosine, for angles up to 2^22 in f32 and 2^50 in f64. Beyond, where floats are far apart, they are NaN."""

from __future__ import annotations

import math

from lanewise import ir
from lanewise.ir import Value
from lanewise.ir.maths.arithmetic import by_precision, polynomial, whole_number_shifter

_QUARTER_TURN_F32 = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)
_QUARTER_TURN_F64 = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)


def _sine(x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns * pi / 2)."""
    shifted = ir.fma(x, 2 / math.pi, whole_number_shifter(x))
    r = x
    for part in by_precision(x, _QUARTER_TURN_F32, _QUARTER_TURN_F64):
        r = ir.fma(shifted - whole_number_shifter(x), -part, r)
    terms = [(-1) ** (power // 2) / math.factorial(power) for power in range(by_precision(x, 12, 20))]
    sine, cosine = ir.fma(r * r * r, polynomial(r * r, terms[3::2]), r), polynomial(r * r, terms[::2])
    quadrant = shifted.bits_as(x.dtype.raw) + quarter_turns
    value = ir.select((quadrant & 1).equal(0), sine, cosine)
    value = (value.bits_as(x.dtype.raw) ^ (quadrant & 2) << x.dtype.bits - 2).bits_as(x.dtype)
    return ir.select(abs(x) <= by_precision(x, 2.0**22, 2.0**50), value, math.nan)


def sin(x: Value) -> Value:
    return _sine(x, 0)


def cos(x: Value) -> Value:
    return _sine(x, 1)
