"""The argmax of floats, which is lowered to the maximum of 64-bit keys: a value above its position's complement.

A key costs 16 instructions to make and compare. So a thread finds the greatest of its own values, then the first
position that has it, and makes a key of those two alone.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import reduce

from lanewise import ir
from lanewise.core.dtypes import F32, U32, U64
from lanewise.formula.evaluation import Evaluation, argmax_key
from lanewise.ir import Value
from lanewise.ir.maths.arithmetic import anywhere
from lanewise.kernels.rows.reduction import LazyFragment, Reducer
from lanewise.kernels.rows.spec import Cell, Reduction, RowsSpec, TileShape
from lanewise.kernels.rows.tile import Tile


def keyed_steps(spec: RowsSpec, reduction: Reduction) -> tuple[int, ...]:
    """The steps of the value and of the position, if the reduction is such a maximum. Else none."""
    steps = spec.computation.formula.steps
    if reduction.kind != "max" or (term := steps[steps[reduction.step].operands[0]]).operation != "cast":
        return ()
    key = steps[term.operands[0]]
    return key.operands if key.operation == "argmax_key" else ()


def greatest_in_thread(tile: Tile, cells: Mapping[Cell, Evaluation], reducer: Reducer) -> tuple[Value, Value]:
    """The values and their positions, each as `Reducer.within_thread` would give them."""
    value, position = keyed_steps(tile.spec, reducer.reduction)
    maximum, nowhere = reducer.of_kind("max", F32), U32.limits[1]
    greatest = maximum.within_thread(tile, LazyFragment(cells, lambda each: each.real(value, F32)))
    of_groups = maximum.by_cell(greatest)

    def position_if_greatest(cell: Cell) -> Value:
        own = cells[cell].real(value, F32)
        return ir.select(own.equal(of_groups[cell]) | ~own.equal(own), cells[cell].bits(position, U32), nowhere)

    positions = LazyFragment({cell: cell for cell in cells}, position_if_greatest)
    return greatest, reducer.of_kind("min", U32).within_thread(tile, positions)


class LoopedArgmax:
    """Of a row, or a part, that a CPU loops over. Few tiles reach the greatest value so far; the rest are skipped."""

    def __init__(self, reduction: Reduction, shape: TileShape) -> None:
        self._reducer = Reducer(reduction._replace(source="tile"), shape, ir.shared_memory)
        self._greatest, self._key = ir.Variable(ir.constant(-math.inf, F32)), ir.Variable(ir.constant(0, U64))

    @staticmethod
    def suits(spec: RowsSpec, reduction: Reduction) -> bool:
        is_of_row = reduction.spans[0] == 1 and spec.shape.rows == 1
        return ir.traits().kind == "cpu" and is_of_row and bool(keyed_steps(spec, reduction))

    def add(self, tile: Tile, cells: Mapping[Cell, Evaluation]) -> None:
        (value, _), before = keyed_steps(tile.spec, self._reducer.reduction), self._greatest.get()
        with ir.when(anywhere(~reduce(Value.__and__, [each.real(value, F32) < before for each in cells.values()]))):
            greatest, position = greatest_in_thread(tile, cells, self._reducer)
            self._greatest.set(ir.maximum(before, greatest))
            self._key.set(ir.maximum(self._key.get(), argmax_key(greatest, position)))

    def result(self) -> Value:
        return self._key.get()
