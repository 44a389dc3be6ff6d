"""All that shapes a tile kernel's code. Extents, strides, the tile's size and the numbers are launch arguments.

Columns are numbered: the outputs, the inputs, the space's coordinates, and then those that the planner adds, which are
the offsets in each stage and the positions by which a tile at the end of a mode knows where to stop.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from lanewise.core.dtypes import DType
from lanewise.core.traits import Traits
from lanewise.ir import Kernel
from lanewise.kernels.copy.problem import Computation

# How a chunk's elements lie: aligned neighbours; neighbours at any address; one element for all; anyhow.
Pattern = Literal["vector", "shifted", "same", "scattered"]


class Stage(NamedTuple):
    """A view's share of a tile, in local memory."""

    view: int
    column: int  # of offsets into it: in bytes, or in elements if those have 4 bits
    line_modes: int
    is_swizzled: bool
    slips: int  # how many of the view's folds jump by part of a chunk, which the local copy must follow


class Access(NamedTuple):
    view: int
    pattern: Pattern
    stage: Stage | None = None
    repeat: int = 1  # scattered elements come in runs of this many that are the same


class Sweep(NamedTuple):
    width: int  # elements in a chunk
    live: int  # of those, how many at the front can be data: three channels in a block of 16 leave the rest padding
    unroll: int
    run_modes: int  # 0 if the run is periodic: see `Period`
    row_modes: int
    has_edges: bool
    is_banded: bool  # a set of lanes may take a few chunks from each of several rows
    run_column: int  # where the tile's run starts among all the runs that continue it
    row_columns: tuple[int, ...]  # a row exists while each of these is below its limit
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]  # the first is aligned and contiguous


class TileSpec(NamedTuple):
    computation: Computation
    bits: tuple[int, ...]  # of each view's elements
    index_type: DType  # 32 bits when offsets fit: GPUs emulate 64-bit arithmetic
    threads: int
    columns: int
    outer_modes: int
    bounds: tuple[tuple[int, bool], ...]  # the coordinate, and whether it changes along the first sweep's run
    folds: tuple[tuple[int, int], ...]  # the view and the coordinate
    sweeps: tuple[Sweep, ...]  # the first computes; each other copies a staged output to its place
    capacity: int = 1  # how many problems a launch may hold

    def build(self, traits: Traits) -> Kernel:
        from lanewise.kernels.copy.gpu.tile import build_tile  # which imports this module

        return build_tile(self, traits)
