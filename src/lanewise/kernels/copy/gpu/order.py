"""The order in which thread blocks take tiles, so that what two tiles share is still in L2 for the second."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from lanewise.core.integers import ceil_divide
from lanewise.core.space import Space
from lanewise.core.traits import Traits
from lanewise.kernels.copy.gpu.tiling import Tiling

_STILL = 1 << 62  # the distance along a mode in which a view does not move


def order_tiles(tiling: Tiling, bits: Sequence[int], traits: Traits) -> list[int]:
    """The modes that have more than one tile, the fastest first."""
    modes, tile, leading = tiling.space.modes, tiling.tile, (0, *tiling.layouts)
    counts = {index: ceil_divide(mode.extent, tile[index]) for index, mode in enumerate(modes)}
    order = [index for index, count in counts.items() if count > 1]
    if len(order) < 2:
        return order
    # For each view that sets its own order, how far a tile is from the next one along each mode.
    distances = [{at: abs(modes[at].strides[c]) * tile[at] * bits[c] or _STILL for at in order} for c in leading]
    order.sort(key=lambda index: (min([distance[index] for distance in distances]), counts[index]))
    # Misaligned neighbours share sectors. A view's nearest go first of all if they are few, which delays the other's
    # little: bytes in lines of 176 take 1.22 x a copy so, and 1.43 otherwise.
    nearest, first_count = {min(order, key=distance.__getitem__) for distance in distances}, counts[order[0]]
    order.sort(key=lambda index: counts[index] * 8 >= first_count if index in nearest else 2)
    if (reused := _largest_reused(tiling.space, bits, traits)) is not None:
        order.sort(key=lambda index: modes[index].strides[reused] != 0)
    return order


def _largest_reused(space: Space, bits: Sequence[int], traits: Traits) -> int | None:
    """The broadcast view that would leave L2 between its uses, if any: 80 MB read twice take 1.28, not 1.00."""
    largest, most_bits = None, traits.cache_bytes * 8 // 16
    for column in range(1, len(bits)):
        distinct = prod([mode.extent for mode in space.modes if mode.strides[column]])
        if distinct < space.size and distinct * bits[column] > most_bits:
            largest, most_bits = column, distinct * bits[column]
    return largest
