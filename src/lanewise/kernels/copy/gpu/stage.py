"""The layout of a view's share of a tile in local memory."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from lanewise.blocks.swizzle import BANK_BYTES
from lanewise.blocks.vectors import vector_elements
from lanewise.core.integers import ceil_divide, round_up
from lanewise.core.space import Space
from lanewise.kernels.copy.gpu.access import local_units
from lanewise.kernels.copy.gpu.shape import own_order


class StageLayout(NamedTuple):
    strides: list[int]  # for each mode, in the units of a stage's column
    line_modes: list[int]
    lowest: int  # from a line's first element to its lowest, in elements: 0 or negative
    chunks_per_line: int
    size: int  # in bytes
    slips: list[tuple[int, int]]  # after every so many indices of mode 0, the lines lie this much further on


def slips_of(space: Space, column: int, bits: int) -> list[tuple[int, int]]:
    """A staged view's folds are all in mode 0: see `flatten`. A *slip* is what one jumps by, modulo a chunk."""
    folds = [fold for fold in space.folds if fold.column == column]
    return [(fold.divisor, slip) for fold in folds if (slip := fold.stride % vector_elements(bits))]


def lay_out(space: Space, tile: Sequence[int], touched: Sequence[int], column: int, bits: int) -> StageLayout:
    """Modes that lie close together form a line, gaps and all: a line of its own would cost up to two chunks.

    Lines are packed, each at its global misalignment.
    """
    per_chunk, modes = vector_elements(bits), space.modes
    strides = [0] * len(modes)
    line_modes: list[int] = []
    span, lowest, starts = 1, 0, space.bases[column]
    is_folded, slips = any(fold.column == column for fold in space.folds), slips_of(space, column, bits)
    for index in own_order(space, column):
        stride, extent = modes[index].strides[column], touched[index]
        if tile[index] < modes[index].extent:
            starts |= stride * tile[index]
        if extent == 1:
            continue
        if line_modes or abs(stride) >= span + 2 * per_chunk or (is_folded and index == 0):
            line_modes.append(index)
            starts |= stride
        else:
            strides[index] = stride
            span += (extent - 1) * abs(stride)
            lowest += (extent - 1) * min(stride, 0)
    worst_start = per_chunk - gcd(per_chunk, starts | lowest, *[slip for _, slip in slips])
    chunks = ceil_divide(worst_start + span, per_chunk)
    pitch = chunks * per_chunk
    for index in line_modes:
        strides[index] = pitch + modes[index].strides[column] % per_chunk
        slipped = 0 if index else sum([ceil_divide(touched[0], place) * slip for place, slip in slips])
        pitch = round_up(strides[index] * touched[index] + slipped, per_chunk)
    size = round_up((pitch + per_chunk) * bits // 8, BANK_BYTES)
    units = local_units(bits)
    slips = [(place, slip * units) for place, slip in slips]
    return StageLayout([stride * units for stride in strides], line_modes, lowest, chunks, size, slips)
