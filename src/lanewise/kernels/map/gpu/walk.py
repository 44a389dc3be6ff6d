"""From a flat position in a few nested modes to an offset in every column.

With `P[m]` the product of the extents inside mode m, the offset is `sum(position // P[m] * step[m])`, where a step is
the mode's stride less what the mode inside it has covered by then. No remainder is needed, and no quotient waits on
another.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import U32, DType
from lanewise.core.integers import ceil_divide
from lanewise.ir import Entry, Value
from lanewise.kernels.map.gpu.table import Table

SMALL = 1 << 16  # positions and products up to here are divided exactly by one high multiplication
_SINGLE = Table()


def walk_arguments(
    name: str, extents: Sequence[int], strides: Sequence[Sequence[int]], is_small: bool = True
) -> dict[str, Sequence[Entry]]:
    """What the `Walk` of this name reads."""
    steps = list(strides[0])
    multipliers, shifts, place = [], [], 1
    for extent, inner, outer in zip(extents, strides, strides[1:]):
        place *= extent
        steps += [stride - extent * below for stride, below in zip(outer, inner)]
        multiplier, shift = (ceil_divide(1 << 32, place), 0) if is_small else ir.reciprocal(place)
        multipliers.append(multiplier)
        shifts.append(shift)
    return {f"{name}_steps": steps, f"{name}_multipliers": multipliers, f"{name}_shifts": shifts}


class Walk(NamedTuple):
    name: str
    modes: int
    columns: int
    index_type: DType
    is_small: bool = True  # then every extent but the last is 2 or more
    table: Table = _SINGLE

    def offset(self, start: Value, position: Value, column: int, width: int = 1) -> Value:
        """`start` plus the column's offsets at `width` positions from `position` on."""
        if not self.modes:
            return start
        steps = [self._step(mode, column) for mode in range(self.modes)]
        offset = start + position.to(self.index_type) * steps[0]
        if width > 1:
            offset = offset + ir.vector(range(width), self.index_type) * steps[0]
            position = position + ir.vector(range(width), U32)
        for mode, step in enumerate(steps[1:]):
            offset = offset + self._quotient(position, mode).to(self.index_type) * step
        return offset

    def _step(self, mode: int, column: int) -> Value:
        count = self.modes * self.columns
        return self.table.get(f"{self.name}_steps", self.index_type, count, mode * self.columns + column)

    def _quotient(self, position: Value, mode: int) -> Value:
        multiplier = self.table.get(f"{self.name}_multipliers", U32, self.modes - 1, mode)
        if self.is_small:
            return ir.multiply_high(position, multiplier)
        return ir.divide(position, multiplier, self.table.get(f"{self.name}_shifts", U32, self.modes - 1, mode))


def grid_arguments(name: str, rows: int, per_row: int) -> dict[str, Sequence[Entry]]:
    """What the `Grid` of this name reads."""
    return {name: (rows * per_row, per_row, *ir.reciprocal(max(per_row, 1)))}


class Grid:
    """Items in rows of equal length, which the threads of a group share out by their flat number."""

    def __init__(self, name: str, has_rows: bool = True, table: Table = _SINGLE) -> None:
        self.count, self.per_row, *self._reciprocal = (table.get(name, U32, 4, field) for field in range(4))
        self._has_rows = has_rows

    def split(self, item: Value) -> tuple[Value, Value]:
        """The item's row, and its place in that row."""
        if not self._has_rows:
            return ir.constant(0, U32), item
        row = ir.divide(item, *self._reciprocal)
        return row, item - row * self.per_row
