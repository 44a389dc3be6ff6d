"""The layout of a view's share of a tile in local memory."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from lanewise.core.integers import ceil_divide, round_up
from lanewise.kernels.map.gpu.access import chunk_elements, local_units
from lanewise.kernels.map.gpu.shape import own_order
from lanewise.kernels.map.space import Space

BANK_BYTES = 128  # all the banks, once
NO_SWIZZLE = 31


class StageLayout(NamedTuple):
    strides: list[int]  # for each mode, in the units of a stage's column
    line_modes: list[int]
    lowest: int  # from a line's first element to its lowest, in elements: 0 or negative
    chunks_per_line: int
    size: int  # in bytes


def lay_out(space: Space, tile: Sequence[int], touched: Sequence[int], column: int, bits: int) -> StageLayout:
    """Modes that lie close together form a line, gaps and all. Lines are packed, each at its global misalignment."""
    per_chunk, modes = chunk_elements(bits), space.modes
    strides = [0] * len(modes)
    line_modes: list[int] = []
    span, lowest, starts = 1, 0, space.bases[column]
    is_folded = any(fold.column == column for fold in space.folds)  # in mode 0 by whole chunks: see `flatten`
    for index in own_order(space, column):
        stride, extent = modes[index].strides[column], touched[index]
        if tile[index] < modes[index].extent:
            starts |= stride * tile[index]
        if extent == 1:
            continue
        if line_modes or abs(stride) >= span + per_chunk or (is_folded and index == 0):
            line_modes.append(index)
            starts |= stride
        else:
            strides[index] = stride
            span += (extent - 1) * abs(stride)
            lowest += (extent - 1) * min(stride, 0)
    worst_start = per_chunk - gcd(per_chunk, starts | lowest)
    chunks = ceil_divide(worst_start + span, per_chunk)
    pitch = chunks * per_chunk
    for index in line_modes:
        strides[index] = pitch + modes[index].strides[column] % per_chunk
        pitch = round_up(strides[index] * touched[index], per_chunk)
    size = round_up((pitch + per_chunk) * bits // 8, BANK_BYTES)
    return StageLayout([stride * local_units(bits) for stride in strides], line_modes, lowest, chunks, size)


def swizzle_shift(layout: StageLayout, tile: Sequence[int], bits: int, width: int) -> int:
    """The shift that brings the bits in which neighbouring threads' addresses differ down to those that pick a bank.

    It is NO_SWIZZLE if they differ there already.
    """
    inside = 1
    for extent, stride in zip(tile, layout.strides):
        step = abs(stride) * (width // gcd(width, inside)) // (2 if bits == 4 else 1)
        inside *= extent
        if inside > width and extent > 1 and step > 16:
            lowest_bit = step & -step
            return max(lowest_bit, BANK_BYTES).bit_length() - 5 if lowest_bit > 16 else NO_SWIZZLE
    return NO_SWIZZLE
