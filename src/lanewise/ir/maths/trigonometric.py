"""Sine, cosine and tangent. An angle is first reduced to a number of quarter turns and a rest of at most an eighth."""

from __future__ import annotations

import math
from itertools import pairwise

from lanewise import ir
from lanewise.core.dtypes import SIGNED
from lanewise.ir import Value
from lanewise.ir.conversion import FLOAT_FORMATS
from lanewise.ir.maths.arithmetic import (
    anywhere,
    by_precision,
    flip_sign,
    polynomial,
    quotient,
    split_constant,
    whole_number_shifter,
)
from lanewise.ir.maths.coefficients import TURNS_PER_RADIAN

_QUARTER_TURN_F32 = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)
_QUARTER_TURN_F64 = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)


def _reduce(x: Value) -> tuple[Value, Value]:
    """The quarter turns, in the low bits of an integer, and the rest."""
    shifted = ir.fma(x, 2 / math.pi, whole_number_shifter(x))
    near = x
    for part in by_precision(x, _QUARTER_TURN_F32, _QUARTER_TURN_F64):
        near = ir.fma(shifted - whole_number_shifter(x), -part, near)
    found = shifted.bits_as(x.dtype.raw), near
    quarters, rest = map(ir.Variable, found)
    is_far = abs(x) > by_precision(x, 2.0**22, 2.0**50)
    with ir.when(anywhere(is_far)):
        for variable, far, usual in zip((quarters, rest), _reduce_far(x), found):
            variable.set(ir.select(is_far, far, usual))
    return quarters.get(), rest.get()


def _reduce_far(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's way: of the bits of 1 / (2 pi), only three words shape the fraction of a turn."""
    (mantissa_bits, bias, _), size, signed = FLOAT_FORMATS[x.dtype], x.dtype.bits, SIGNED[x.dtype.bits]
    bits = abs(x).bits_as(x.dtype.raw)
    mantissa = bits & (1 << mantissa_bits) - 1 | 1 << mantissa_bits
    first, second, third = _window((bits >> mantissa_bits) + (size - bias - mantissa_bits), bias - mantissa_bits + size)
    carried = ir.multiply_high(mantissa, third)
    low = mantissa * second + carried
    high = mantissa * first + ir.multiply_high(mantissa, second) + (low < carried).to(low.dtype)
    high = high + (low >> size - 1)  # so that the low word counts as signed, and cannot cancel the high one
    quarters = high + (1 << size - 3) >> size - 2
    whole = (high - (quarters << size - 2)).bits_as(signed)
    head = whole.to(x.dtype)
    tail = ir.fma(low.bits_as(signed).to(x.dtype), 2.0**-size, (whole - head.to(signed)).to(x.dtype))
    unit, unit_rest = (part * 2.0 ** (2 - size) for part in split_constant(x, *_QUARTER_TURN_F64[:2]))
    rest = ir.fma(head, unit, ir.fma(head, unit_rest, tail * unit)) + x * 0.0  # NaN of an infinity
    return ir.select(x < 0.0, -quarters, quarters), ir.select(x < 0.0, -rest, rest)


def _window(start: Value, latest: int) -> list[Value]:
    """Three words of 1 / (2 pi) from a bit on, where bits are counted from a word before the point."""
    size, digits = start.dtype.bits, start.dtype.bits // 4
    steps = [1 << place for place in reversed(range((latest // size).bit_length()))]
    text = ("0" * digits + TURNS_PER_RADIAN).ljust((sum(steps) + 4) * digits, "0")
    words = [ir.constant(int(text[at : at + digits], 16), start.dtype) for at in range(0, len(text), digits)]
    for step in steps:
        is_further = (start & step * size).differs(0)
        words = [ir.select(is_further, further, word) for word, further in zip(words[: step + 3], words[step:])]
    shift = start & size - 1
    return [word << shift | following >> 1 >> size - 1 - shift for word, following in pairwise(words)]


def _small_sine_and_cosine(r: Value) -> tuple[Value, Value]:
    terms = [(-1) ** (power // 2) / math.factorial(power) for power in range(by_precision(r, 12, 20))]
    return ir.fma(r * r * r, polynomial(r * r, terms[3::2]), r), polynomial(r * r, terms[::2])


def _sine(x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns * pi / 2)."""
    quarters, r = _reduce(x)
    sine, cosine = _small_sine_and_cosine(r)
    quadrant = quarters + quarter_turns
    value = ir.select((quadrant & 1).equal(0), sine, cosine)
    return (value.bits_as(x.dtype.raw) ^ (quadrant & 2) << x.dtype.bits - 2).bits_as(x.dtype)


def sin(x: Value) -> Value:
    return flip_sign(_sine(abs(x), 0), x)  # which keeps the sign of a zero


def cos(x: Value) -> Value:
    return _sine(x, 1)


def tan(x: Value) -> Value:
    quarters, r = _reduce(abs(x))
    (sine, cosine), is_even = _small_sine_and_cosine(r), (quarters & 1).equal(0)
    return flip_sign(quotient(ir.select(is_even, sine, -cosine), ir.select(is_even, cosine, sine)), x)
