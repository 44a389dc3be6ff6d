"""The loops that the CPU's sorts share. Counts and positions are S64 throughout."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from lanewise import ir
from lanewise.core.dtypes import BOOL, S64
from lanewise.ir import Value

Loaded = TypeVar("Loaded")


def number(value: int) -> Value:
    return ir.constant(value, S64)


def sweep(
    count: Value, width: int, load: Callable[[Value, int], Loaded], store: Callable[[Value, Loaded], None]
) -> None:
    """Load and store each position below `count`, a vector at a time. The two may name the same memory.

    The last vector overlaps the one before it, since a masked access of narrow elements is a branch for each.
    """
    with ir.when(count >= width):
        last = load(count - width, width)
        with ir.count(0, count - width, width) as position:
            store(position, load(position, width))
        store(count - width, last)
    with ir.when(count < width), ir.count(0, count) as position:
        store(position, load(position, 1))


def visit_once(start: Value, stop: Value, width: int, visit: Callable[[Value, int], None]) -> None:
    """Each position once: by vectors, and what is left one by one."""
    whole = start + (ir.maximum(stop - start, 0) & -width)
    with ir.count(start, whole, width) as position:
        visit(position, width)
    with ir.count(whole, stop) as position:
        visit(position, 1)


def holds_throughout(count: Value, width: int, holds: Callable[[Value, int], Value]) -> Value:
    """Whether a condition holds at each position below `count`. The first vector in which it fails ends the search."""
    result = ir.Variable(ir.constant(1, BOOL))
    for step, applies in ((width, count >= width), (1, count < width)):
        with ir.when(applies), ir.count(0, count, step) as position:
            result.set(ir.mask_bits(~holds(ir.minimum(position, count - step), step)).equal(0))
            ir.leave_if(~result.get())
    return result.get()
