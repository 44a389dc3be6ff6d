"""Masks: a word with a bit for each of the keys that a thread holds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from lanewise import ir
from lanewise.ir import Operand, Value

MASK_BITS = 32


@contextmanager
def each_bit(mask: Value, first_slot: Value, room: Operand) -> Iterator[tuple[Value, Value]]:
    """A loop that gives each set bit's number, lowest first, and the next slot, while there is room."""
    left = ir.Variable(mask)
    with ir.count(first_slot, ir.minimum(first_slot + ir.popcount(mask).to(first_slot.dtype), room)) as slot:
        bits = left.get()
        left.set(bits & bits - 1)
        yield 31 - ir.leading_zeros(bits ^ bits - 1), slot
