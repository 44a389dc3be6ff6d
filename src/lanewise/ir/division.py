"""Division by a number that is known at launch, as a multiplication and a shift (Granlund and Montgomery)."""

from __future__ import annotations

from lanewise.core.integers import ceil_divide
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


def small_reciprocal(divisor: int) -> tuple[int, int]:
    """The multiplier and shift that `divide_small` takes, for a divisor up to SMALL."""
    shift = (SMALL * divisor - 1).bit_length()
    return ceil_divide(1 << shift, divisor), shift


def divide_small(number: Value, multiplier: Value, shift: Value) -> Value:
    """The quotient of a u32 up to SMALL. A GPU's low multiplication is twice as fast as its high one."""
    return number * multiplier >> shift
