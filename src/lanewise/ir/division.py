"""Division by a number that is known at launch, as a multiplication and a shift (Granlund and Montgomery)."""

from __future__ import annotations

from collections.abc import Iterable

from lanewise.core.dtypes import U32, DType
from lanewise.core.integers import ceil_divide
from lanewise.ir.memory import parameters
from lanewise.ir.operations import multiply_high
from lanewise.ir.value import Value

SMALL = 1 << 15


def reciprocal(divisor: int, bits: int = 32) -> tuple[int, int]:
    """The multiplier and shift that `divide` takes, computed on the host."""
    shift = (divisor - 1).bit_length()
    return ((1 << bits + shift) // divisor + 1) - (1 << bits), shift


def divide(number: Value, multiplier: Value, shift: Value) -> Value:
    """The quotient of a u32 or u64 whose top bit is clear."""
    return (multiply_high(number, multiplier) + number) >> shift


def pack_radices(radices: Iterable[int], dtype: DType = U32) -> list[int]:
    """The entries of the launch argument that `digits` reads."""
    return [entry for radix in radices for entry in (radix, *reciprocal(radix, dtype.bits))]


def digits(number: Value, name: str, count: int = 2) -> list[Value]:
    """A number's `count` mixed-radix digits, lowest first: with two, a remainder and a quotient.

    The parameter `name` holds `pack_radices` of all radices but the last digit's, which is unbounded.
    """
    entries, lower = parameters(name, number.dtype, 3 * (count - 1)), []
    for radix, multiplier, shift in zip(entries[::3], entries[1::3], entries[2::3]):
        quotient = divide(number, multiplier, shift)
        lower.append(number - quotient * radix)
        number = quotient
    return [*lower, number]


def small_reciprocal(divisor: int) -> tuple[int, int]:
    """The multiplier and shift that `divide_small` takes, for a divisor up to SMALL."""
    shift = (SMALL * divisor - 1).bit_length()
    return ceil_divide(1 << shift, divisor), shift


def divide_small(number: Value, multiplier: Value, shift: Value) -> Value:
    """The quotient of a u32 up to SMALL. A GPU's low multiplication is twice as fast as its high one."""
    return number * multiplier >> shift
