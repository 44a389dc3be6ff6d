"""Keeping the lanes that read a stage out of each other's banks.

Eight lanes take neighbouring chunks of a row, and the *swizzle* spreads their elements over the eight chunks that the
banks hold. Further lanes would collide with them, so those take the same chunks of other rows: a *band*, whose rows are
chosen so that their elements are in the same word of a chunk, or in four different ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

from lanewise.blocks.swizzle import NO_SWIZZLE, swizzle_shift
from lanewise.core.integers import round_up
from lanewise.kernels.copy.gpu.run import Run
from lanewise.kernels.copy.gpu.stage import StageLayout
from lanewise.kernels.copy.gpu.tiling import Tiling
from lanewise.kernels.copy.gpu.tuning import Tuning


def choose_swizzle(layout: StageLayout, tile: Sequence[int], bits: int, width: int) -> int:
    """The shift that brings the bits in which neighbouring threads' addresses differ down to those that pick a bank.

    It is NO_SWIZZLE if they differ there already.
    """
    inside = 1
    for extent, stride in zip(tile, layout.strides):
        step = abs(stride) * (width // gcd(width, inside)) // (2 if bits == 4 else 1)
        inside *= extent
        if inside > width and extent > 1 and step > 16:
            lowest_bit = step & -step
            return swizzle_shift(lowest_bit) if lowest_bit > 16 else NO_SWIZZLE
    return NO_SWIZZLE


def choose_bands(tiling: Tiling, run: Run, rows: int, bits: Sequence[int], tuning: Tuning) -> tuple[int, int]:
    """The rows in a band, and how far apart they lie. It is one row where more would idle lanes, or cut sectors."""
    band = tuning.band_rows
    # Without bands, lanes whose chunks are 16 bytes of the stage collide four ways, which is worth some idle ones.
    collides = run.width * min(bits[view] for view in tiling.layouts) >= 128
    idle = round_up(rows, band) - rows
    if run.chunks < 8 or idle * (3 if collides else 16) > rows or (run.edge_elements and not run.overhangs):
        return 1, 1
    strides, row = next(iter(tiling.layouts.values())).strides, run.rows[0]
    # Each row's chunks start this many elements earlier in the run than those of the row before.
    lead = tiling.space.modes[row].strides[run.leader] % run.alignment
    spacing = 4 // gcd(4, strides[row] - lead * strides[run.modes[0]]) if lead or abs(strides[row]) > 1 else 1
    return band, spacing if (round_up(rows, band * spacing) - rows) * 4 <= rows else 1
