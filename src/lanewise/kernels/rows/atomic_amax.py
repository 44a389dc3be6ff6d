"""The amax of whole rows or columns that no block can hold, found by the launch that scales by it.

The tiles that share such an amax are a *panel*. Block b does an atomic maximum into a table for tile b, and counts that
tile as arrived. Then it waits for the whole panel of tile b - lag, and quantises that tile, which is still in L2. So
memory is read only once. With columns that are three tiles high, and a lag of 4:

    tiles   0 3 6      block       0  1  2  3  4  5  6  7  8  9 10 11 12
            1 4 7      reduces     0  1  2  3  4  5  6  7  8
            2 5 8      quantises               0  1  2  3  4  5  6  7  8

A block waits only for earlier ones, so this needs a device that starts blocks in order and keeps them running.
"""

from __future__ import annotations

from lanewise import ir
from lanewise.core.dtypes import POINTER, U32
from lanewise.ir import Value
from lanewise.kernels.rows.reduction import Reducer
from lanewise.kernels.rows.spec import Reduction
from lanewise.kernels.rows.tile import Tile, pointer


def contribute(tile: Tile, reduction: Reduction, reducer: Reducer, own: Value) -> None:
    """Merge the threads' results into the table, which starts as zeros, and count the tile as done."""
    assert reduction.access is not None
    view = reduction.access.view

    def merge(amax: Value, row: Value, column: Value) -> None:
        with ir.when((row < tile.extents[0]) & (column < tile.extents[1])):
            ir.atomic("maximum", pointer(tile.spec, view), tile.index(view, row, column), amax.bits_as(U32))

    reducer.for_each_group(tile, own, merge)
    ir.barrier()
    with ir.when(ir.thread_index().equal(0)):
        ir.fence()
        ir.atomic("add", ir.parameter("arrivals", POINTER), _panel_of(ir.block_index()), ir.constant(1, U32))


def await_panel(number: Value, threads: int) -> None:
    """Until the table is complete for the tile with this number."""
    with ir.when(ir.thread_index().equal(threads - 1)):
        with ir.repeat():
            arrived = ir.load(ir.parameter("arrivals", POINTER), _panel_of(number), U32, coherent=True)
            ir.leave_if(arrived.equal(ir.parameter("panel", U32, 3, 0)))
        ir.fence()
    ir.barrier()


def _panel_of(number: Value) -> Value:
    return ir.digits(number, "panel")[1]
