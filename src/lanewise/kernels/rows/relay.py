"""The largest magnitudes of whole rows or columns, found by the launch that uses them.

The tiles that share such a statistic are a strip. Each group of threads adds one tile's magnitudes to a table, and then
writes a tile of an earlier strip, which is complete by then and still in the cache. So memory is read only once.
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
        ir.atomic("add", ir.parameter("arrivals", POINTER), _strip_of(ir.block_index()), ir.constant(1, U32))


def await_strip(number: Value, threads: int) -> None:
    """Until the table is complete for the tile with this number."""
    with ir.when(ir.thread_index().equal(threads - 1)):
        with ir.repeat():
            arrived = ir.load(ir.parameter("arrivals", POINTER), _strip_of(number), U32, coherent=True)
            ir.leave_if(arrived.equal(ir.parameter("strip", U32, 3, 0)))
        ir.fence()
    ir.barrier()


def _strip_of(number: Value) -> Value:
    return ir.digits(number, "strip")[1]
