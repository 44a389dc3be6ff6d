"""The tiles of persistent blocks, and how many blocks share them. Times are multiples of a copy's on an H100.

The order of a sum follows from these, so nothing here depends on how many cores a CPU has.
"""

from __future__ import annotations

from typing import NamedTuple

from lanewise.core.integers import ceil_divide, ceil_power_of_two, round_up
from lanewise.core.traits import GPU_LINE_BYTES, Traits
from lanewise.ir import VECTOR_BYTES
from lanewise.kernels.rows import tiling
from lanewise.kernels.rows.spec import TileShape
from lanewise.kernels.rows.tiling import Demand

_THREADS = 256
_ACROSS = 32  # threads
_ROWS = 4  # of a thread
_FEW_ROWS = 32  # one thread takes them all
_SOME_ROWS = 1024  # one block takes them all, which spares a second launch
_BLOCKS = 4  # for each processor
_MIN_BLOCKS = 0
_PREFETCHES = False
_ROW_VECTORS, _MOST_ROW_THREADS = 2, 512
_ROW_THREADS = 512  # for each processor
_ROW_PREFETCHES = True
_ONE = 32
_NOMINAL_PROCESSORS = 128  # of a device that may be a CPU behind OpenCL

_CPU_WIDTH, _CPU_ROWS = 32, 8  # on a Zen core, column sums of bf16 took 1.17; with 4 rows 1.53, and with one 2.5
_CPU_PANEL = 4096  # columns, whose totals stay in L1
_CPU_TASKS = 64
_CPU_LEAST_ROWS, _CPU_LEAST_ELEMENTS = 128, 1 << 16  # of a task


class Work(NamedTuple):
    """What a launch does besides keeping totals, and of what kind those are."""

    writes: bool  # full-size results
    has_columns: bool  # some totals are of columns
    is_light: bool  # the formula needs few registers


class Shares(NamedTuple):
    """How a matrix is shared among blocks."""

    panels: int  # side by side
    parts: int  # of each panel


def choose_shape(demand: Demand, work: Work, traits: Traits) -> TileShape:
    """The demand's spans are those of the other reductions, which lie along the rows."""
    rows, columns = demand.extents
    if traits.kind == "cpu":
        if demand.spans:
            return tiling.choose_shape(demand, traits)
        if rows == 1:
            return TileShape(_CPU_WIDTH, 4, 1)
        return TileShape(demand.width(_CPU_WIDTH), 1, _CPU_ROWS)
    threads = min(_THREADS, traits.block_threads)
    widest = max(VECTOR_BYTES // demand.widest_bytes, 4)
    width = demand.width(widest)
    vectors = ceil_power_of_two(ceil_divide(max([columns, *demand.short_spans]), width))
    if any(span == 0 for _, span in demand.spans):
        return _for_whole_rows(demand, demand.width(min(8, 2 * width)), traits)
    if rows == 1 and not work.has_columns:
        return TileShape(widest, _ROWS, 1, threads)
    across, own_rows = _ACROSS, _ROWS
    if rows <= _SOME_ROWS and not work.writes and demand.size // rows < _ACROSS * width * _processors(traits):
        across, own_rows = GPU_LINE_BYTES // VECTOR_BYTES, 8
    elif rows <= _FEW_ROWS:
        across = threads = threads // 2
    across = max(min(across, vectors), max(demand.short_spans, default=0) // width)
    return TileShape(width, 1, own_rows, across, threads // across, _MIN_BLOCKS, _PREFETCHES)


def _for_whole_rows(demand: Demand, width: int, traits: Traits) -> TileShape:
    length, threads = ceil_divide(max([demand.extents[1], *demand.short_spans]), width), traits.block_threads
    vectors = _ROW_VECTORS if length > _ONE else 1
    across, least = ceil_divide(length, vectors), min(128, threads)
    across = ceil_power_of_two(across) if across <= least else min(round_up(across, 64), _MOST_ROW_THREADS, threads)
    down = max(1, least // across)
    return TileShape(width, vectors, 1, across, down, max(1, _ROW_THREADS // (across * down)), _ROW_PREFETCHES)


def _processors(traits: Traits) -> int:
    return traits.processors if traits.forward_progress else _NOMINAL_PROCESSORS


def loops_across(demand: Demand, work: Work, traits: Traits) -> bool:
    """Whether a panel may be wider than a tile."""
    return traits.kind == "cpu" or not (work.has_columns or demand.spans)


def share(demand: Demand, work: Work, shape: TileShape, traits: Traits) -> Shares:
    rows, columns = demand.extents
    down, across = (ceil_divide(extent, size) for extent, size in zip(demand.extents, shape.extents))
    matrices, has_whole_rows = demand.size // (rows * columns), any(span == 0 for _, span in demand.spans)
    if traits.kind == "cpu":
        blocks, most_parts = min(_CPU_TASKS, demand.size // _CPU_LEAST_ELEMENTS), rows // _CPU_LEAST_ROWS
        panels = ceil_divide(columns, _CPU_PANEL) if work.has_columns and not has_whole_rows else 1
    else:
        blocks, most_parts = (shape.min_blocks or _BLOCKS) * _processors(traits), down // 2
        panels = 1 if loops_across(demand, work, traits) else across
        if rows <= _SOME_ROWS and work.has_columns and not (work.writes or demand.spans):
            most_parts = 1
    parts = max(1, min(blocks // (matrices * panels), most_parts))
    if loops_across(demand, work, traits) and not has_whole_rows:
        panels = max(panels, min(blocks // (matrices * parts), across // 2))
    return Shares(ceil_divide(across, ceil_divide(across, panels)), ceil_divide(down, ceil_divide(down, parts)))
