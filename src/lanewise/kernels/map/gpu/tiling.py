"""How a space is shared out: the group's size, the tile, its run and its stages."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from lanewise.core.integers import floor_power_of_two
from lanewise.core.traits import Traits
from lanewise.kernels.map.gpu.run import Run, choose_run, choose_width, with_overhang
from lanewise.kernels.map.gpu.shape import SECTOR_BITS, choose_extents, flatten
from lanewise.kernels.map.gpu.stage import StageLayout, lay_out
from lanewise.kernels.map.gpu.tuning import Tuning
from lanewise.kernels.map.gpu.walk import SMALL
from lanewise.kernels.map.space import Space


class Tiling(NamedTuple):
    space: Space
    threads: int
    unroll: int
    tile: list[int]
    touched: list[int]  # the tile with its overhang
    run: Run
    layouts: dict[int, StageLayout]  # by the view that is staged


def choose_tiling(
    space: Space, staged: Sequence[int], bits: Sequence[int], outputs: int, traits: Traits, tuning: Tuning
) -> Tiling:
    direct = [column for column in range(1, len(bits)) if column not in staged]
    streamed = [column for column in direct if space.modes[0].strides[column] == 1]
    width = _choose_width(space, direct, bits, max([bits[0], *(bits[column] for column in streamed)]), tuning)
    stages_output = bool(staged) and staged[0] < outputs
    # A staged output is copied out as a box, so the tile must be swept as one.
    sector = 0 if stages_output else SECTOR_BITS // bits[0]
    share = space.size // (traits.processors * tuning.groups_per_processor)
    threads, unroll = min(tuning.threads, traits.group_threads), tuning.unroll * (2 if width == 1 else 1)
    if staged:
        space = space if stages_output else flatten(space, staged, bits, tuning)
        first_bits = space.modes[0].extent * bits[0]
        is_odd = first_bits % SECTOR_BITS != 0 and first_bits > 4 * SECTOR_BITS
        moved = sum(bits[column] for column in (0, *staged))
        # In bits, and times about the root of 2, so that rounding down gives the nearest power of two.
        capacity = min((tuning.odd_tile_bytes if is_odd else tuning.tile_bytes) * 11 // moved, SMALL // 2)
        unroll = unroll if streamed else 1
    else:
        if share < threads * width * unroll or _is_plain(space, bits, width):
            unroll = 1
        capacity = threads * width * unroll
    capacity = floor_power_of_two(min(capacity, max(share, threads * width)))
    while capacity >= 2 * width:
        tile = choose_extents(space, [0, *staged], bits, capacity, tuning)
        run = choose_run(space, tile, 0, width, sector, tuning)
        touched = with_overhang(space, tile, run)
        layouts = {column: lay_out(space, tile, touched, column, bits[column]) for column in staged}
        if sum(layout.size for layout in layouts.values()) <= min(traits.local_bytes, tuning.most_local_bytes):
            return Tiling(space, threads, unroll, tile, touched, run, layouts)
        capacity //= 2
    return choose_tiling(space, staged[:-1], bits, outputs, traits, tuning)


def _choose_width(space: Space, direct: Sequence[int], bits: Sequence[int], widest_bits: int, tuning: Tuning) -> int:
    """Narrower chunks pay if they keep a scale the same for a whole chunk, which then shares one division."""
    width, first = choose_width(space, 0, widest_bits, bits[0]), space.modes[0]
    narrower = gcd(width, first.extent)
    if narrower < 4 or narrower * bits[0] < 32 or len(space.modes) == 1 or not tuning.band_rows > 1:
        return width
    return narrower if any(not first.strides[c] and space.modes[1].strides[c] for c in direct) else width


def _is_plain(space: Space, bits: Sequence[int], width: int) -> bool:
    """Whether a thread has so little to decode, and such wide accesses, that one chunk is enough for it."""
    first = space.modes[0]
    return (
        width * max(bits) >= 128
        and (first.extent % width == 0 or len(space.modes) == 1)
        and all(stride in (0, 1) for stride in first.strides)
    )
