"""A row's exponentials, which a CPU's task keeps in its scratch from the loop that sums them to the one that writes."""

from __future__ import annotations

from lanewise import ir
from lanewise.formula.softmax import maximum_under
from lanewise.ir import Value
from lanewise.kernels.rows.spec import Cell, Reduction, RowsSpec
from lanewise.kernels.rows.tile import Fragment, Tile
from lanewise.problem.scaling import WHOLE


def are_terms_written(spec: RowsSpec, total: Reduction) -> bool:
    """Whether a full-size result is made of a sum's terms."""
    formula = spec.computation.formula
    return formula.steps[total.step].operands[0] in formula.needed_by([write.step for write in spec.writes])


def sum_with_kept_terms(spec: RowsSpec) -> int | None:
    """The first reduction that is a softmax's sum over whole rows, if a result needs its terms again."""
    for index, each in enumerate(spec.reductions):
        is_looped = each.kind == "sum" and each.source == "loop" and each.spans == (1, WHOLE) and spec.shape.rows == 1
        is_softmax = is_looped and maximum_under(spec.computation.formula, each.step) is not None
        if is_softmax and are_terms_written(spec, each):
            return index
    return None


def _place(tile: Tile, cell: Cell) -> tuple[Value, Value]:
    return ir.dynamic_shared_memory(), tile.columns[cell[1]]


def keep(tile: Tile, terms: Fragment) -> None:
    for cell, value in terms.items():
        ir.store(*_place(tile, cell), ir.fit(value, value.dtype, tile.spec.shape.width))


def fetch(tile: Tile, index: int) -> Fragment:
    dtype, width = tile.spec.reductions[index].dtype, tile.spec.shape.width
    return {cell: ir.load(*_place(tile, cell), dtype, width) for cell in tile.cells}
