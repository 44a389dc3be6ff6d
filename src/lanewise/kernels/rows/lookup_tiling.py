"""The tile of an indexed map that reduces nothing. Times are multiples of a copy's on an H200, unless said."""

from __future__ import annotations

from typing import NamedTuple

from lanewise.core.integers import ceil_divide, ceil_power_of_two, floor_power_of_two
from lanewise.core.traits import Traits
from lanewise.ir import VECTOR_BYTES
from lanewise.kernels.rows import tiling
from lanewise.kernels.rows.spec import TileShape

_THREADS, _MOST_ACROSS = 256, 64
_FEW_ELEMENTS = 1 << 14  # for each processor. 512 rows of 4096 took 0.90 with one vector a thread, and 1.03 with two
_GATHERED_WIDTH = 4  # take_along_axis of f32 took 1.05 with these, and 1.19 with single elements
_CPU_GATHERED = TileShape(4, 4, 1)
_CPU_VECTORS = 4
_LONG_CUT_ROW = 2304  # elements


class Traffic(NamedTuple):
    """How the arrays lie along the columns."""

    has_index_per_element: bool
    has_strided_result: bool
    may_step_back: bool
    has_pairs: bool
    inputs: int  # that change from column to column


def choose_shape(demand: tiling.Demand, traffic: Traffic, traits: Traits) -> TileShape:
    (rows, columns), widest = demand.extents, demand.widest_bytes * (1 + traffic.has_pairs)
    if traits.kind == "cpu":
        if traffic.has_index_per_element and columns >= _CPU_GATHERED.extents[1]:
            return _CPU_GATHERED
        usual = tiling.choose_shape(demand, traits)
        if not traffic.may_step_back:
            return usual
        width = min(usual.width, floor_power_of_two(columns))
        return TileShape(width, min(ceil_divide(columns, width), _CPU_VECTORS), 1)
    threads, vectors = min(_THREADS, traits.block_threads), 2
    if traffic.has_index_per_element:
        width = demand.width(_GATHERED_WIDTH)
    elif traffic.has_strided_result:  # every other element of bf16 took 1.5 one by one, and 11.6 in vectors of 16
        width, vectors = 1, 4
    else:
        # Rows of 7168 bf16 took 1.02, and 1.32 with 32 bytes a vector, of which each store then fills half its sectors.
        width = demand.width(max(VECTOR_BYTES // widest, 1))
        if columns % width and not traffic.has_pairs:
            if columns <= _LONG_CUT_ROW or traits.registers <= 128:
                return tiling.choose_shape(demand, traits)
            return TileShape(min(2 * width, 16), 3, 1, 32, 4)  # rows of 7169 took 1.07, and 1.21 with two vectors
        if traffic.inputs > 1 or demand.size <= _FEW_ELEMENTS * traits.processors:  # RoPE took 1.01, not 1.05
            vectors = 1
    length = ceil_power_of_two(ceil_divide(columns, width))
    if length < 4 * vectors:  # neighbouring threads should share a sector
        return TileShape(width, 1, min(vectors, 2), length, threads // length)
    across = min(length // vectors, threads if rows < threads // _MOST_ACROSS else _MOST_ACROSS, threads)
    return TileShape(width, vectors, 1, across, threads // across)
