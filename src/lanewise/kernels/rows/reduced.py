"""Writing a reduced result, which has one element for a whole row or column."""

from __future__ import annotations

from copy import copy

from lanewise import ir
from lanewise.ir import Value
from lanewise.kernels.rows.evaluation import TileEvaluation
from lanewise.kernels.rows.spec import ReducedWrite
from lanewise.kernels.rows.tile import pointer


def write_reduced(evaluation: TileEvaluation, write: ReducedWrite, place: tuple[Value, Value] | None = None) -> None:
    """The thread that has a row's or a column's first element stores its value.

    With a `place`, each tile has partial results of its own, and they go to that row, and if need be that column.
    """
    tile, access, (is_down, is_across) = evaluation.tile, write.access, write.is_reduced
    starts, target = tile.origin if place else (0, 0), copy(tile)
    if place and is_down:
        target.rows = [place[0]]
    for cell, values in evaluation.cells.items():
        if (is_down and cell[0]) or (is_across and cell[1]):
            continue
        bits, row = values.bits(write.step, access.dtype), target.rows[cell[0]]
        is_first = tile.rows[0].equal(starts[0]) if is_down else tile.has_row(cell)
        if is_across:
            index = tile.index(access.view, row, place[1] if place else tile.columns[0])
            ir.store(pointer(tile.spec, access.view), index, bits[0], mask=is_first & tile.columns[0].equal(starts[1]))
            continue
        bits = ir.fit(bits, bits.dtype, tile.spec.shape.width)
        if access.pattern == "columns":
            run = target.row_run(access, cell)
            run._replace(exists=run.exists & is_first).store(bits)
        else:
            index = tile.index(access.view, row, tile.each_column(cell[1]))
            ir.store(pointer(tile.spec, access.view), index, bits, mask=is_first & tile.has_columns(cell, each=True))
