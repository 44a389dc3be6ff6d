"""How a space is shared out: the group's size, the tile, its run and its stages."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from lanewise.core.integers import floor_power_of_two, round_up
from lanewise.core.traits import Traits
from lanewise.ir.division import SMALL
from lanewise.kernels.map.gpu.run import Run, choose_run, choose_width, with_overhang
from lanewise.kernels.map.gpu.shape import SECTOR_BITS, choose_extents, few_channels, flatten, own_order
from lanewise.kernels.map.gpu.stage import StageLayout, lay_out
from lanewise.kernels.map.gpu.tuning import Tuning
from lanewise.kernels.map.problem import Problem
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
    space: Space, staged: Sequence[int], bits: Sequence[int], problem: Problem, traits: Traits, tuning: Tuning
) -> Tiling:
    streamed = [c for c in range(1, len(bits)) if c not in staged and space.modes[0].strides[c] == 1]
    if few_channels(space):
        streamed = []
    width = choose_width(space, 0, max([bits[0], *(bits[column] for column in streamed)]), bits[0])
    # A staged output is copied out as a box, so the tile must be swept as one.
    stages_output = bool(staged) and staged[0] < len(problem.outputs)
    sector = 0 if stages_output else SECTOR_BITS // bits[0]
    share = space.size * problem.among // (traits.processors * tuning.groups_per_processor)
    threads, unroll = min(tuning.threads, traits.group_threads), tuning.unroll * (2 if width == 1 else 1)
    if staged:
        space = space if stages_output else flatten(space, staged, bits, tuning)
        steps = [mode.strides[0] * bits[0] for mode in space.modes]
        is_odd = any(
            step % SECTOR_BITS and step > 4 * SECTOR_BITS for step in steps[: own_order(space, staged[0])[0] + 1]
        )
        moved = sum(bits[column] for column in (0, *staged))
        capacity = (tuning.odd_tile_bytes if is_odd else tuning.tile_bytes) * 8 // moved
        capacity = min(capacity, SMALL // 2 if stages_output or width == 1 else SMALL)
        if bits[staged[0]] != bits[0]:
            threads = min(threads, tuning.converting_threads)
        unroll = unroll if streamed else 1
    else:
        if problem.among == 1 and (share < threads * width * unroll or _is_plain(space, bits, threads, width)):
            unroll = 1
        capacity = threads * width * unroll
        # Realigning several inputs at once takes many registers: on an H200, 1.35 x a copy unrolled, and 0.96 not.
        if width > 1 and len(streamed) > 1 and space.modes[0].extent >= tuning.long_run_chunks * width:
            capacity, unroll = min(capacity, 2 * threads * width), 1
    capacity = floor_power_of_two(min(capacity, max(share, threads * width)))
    while capacity >= 2 * width:
        tile = choose_extents(space, [0, *staged], bits, capacity, tuning)
        run = choose_run(space, tile, 0, width, sector, tuning)
        touched = with_overhang(space, tile, run)
        layouts = {column: lay_out(space, tile, touched, column, bits[column]) for column in staged}
        is_small = max(run.length + 2 * run.alignment, prod(touched) // min(width, run.length)) <= SMALL
        local_bytes = sum(layout.size for layout in layouts.values())
        if is_small and local_bytes <= min(traits.local_bytes, tuning.most_local_bytes):
            return Tiling(space, threads, unroll, tile, touched, run, layouts)
        capacity //= 2
    return choose_tiling(space, staged[:-1], bits, problem, traits, tuning)


def _is_plain(space: Space, bits: Sequence[int], threads: int, width: int) -> bool:
    """Whether one chunk a thread is enough: it is wide, it needs little decoding, and few threads would be idle."""
    first, capacity = space.modes[0], threads * width
    used = first.extent / round_up(first.extent, capacity) if first.extent > capacity // 4 else 1
    return (
        width * max(bits) >= 128
        and not few_channels(space)
        and (len(space.modes) == 1 or (first.extent % width == 0 and used >= 0.8))
        and all(stride in (0, 1) for stride in first.strides)
    )
