"""The cost model: how to reach each view, and the extents of a tile.

Memory is fastest in long contiguous stretches. Each view that sets its own order (the first output, and every staged
one) pays an overhead for each stretch. A tile starts as one element and doubles along the next mode of whichever view
pays most, until it fills its share of threads or shared memory.

Dearest of all is an output row that ends inside a sector, since memory reads such a sector before it writes it. Short
odd rows are therefore joined into long ones: by `flatten`, or else by a tile that holds several of them whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Literal

from lanewise import ir
from lanewise.core.integers import ceil_divide, round_up
from lanewise.core.space import Fold, Mode, Space
from lanewise.core.symbols import gcd
from lanewise.core.traits import SECTOR_BITS
from lanewise.kernels.copy.gpu import tuning

VECTOR_BITS = ir.VECTOR_BYTES * 8
_WHOLE = 1.42  # a mode at most this much longer than wanted is taken whole, to save a ragged tile

# How a view is reached: as the output's vectors fall; in short vectors, from where it lies; or through shared memory.
Route = Literal["plain", "gathered", "staged"]


def own_order(space: Space, column: int) -> tuple[int, ...]:
    """The modes along which a column moves, by ascending stride."""
    moving = [(abs(mode.strides[column]), index) for index, mode in enumerate(space.modes) if mode.strides[column]]
    return tuple([index for _, index in sorted(moving)])


def contiguous_elements(space: Space, column: int, order: Sequence[int]) -> int:
    """How many elements are neighbours when the modes are visited in this order."""
    length = 1
    for index in order:
        if space.modes[index].strides[column] != length:
            break
        length *= space.modes[index].extent
    return length


def few_channels(space: Space) -> int | None:
    """How many indices of the innermost mode are data, if that is so few that each is best read alone."""
    first = space.modes[0]
    limits = [bound.limit for bound in space.bounds if first.strides[bound.coordinate] == 1]
    return limits[0] if limits and limits[0] <= 4 else None


def choose_route(space: Space, column: int, bits: int, is_cached: bool) -> Route:
    order = own_order(space, column)
    modes = space.modes
    if not order or any(fold.column == 0 for fold in space.folds):
        return "plain"
    if folds := [fold for fold in space.folds if fold.column == column]:
        # Ragged layout blocks along the run. With vectors shorter than one, a warp reads from fewer at once.
        block = max(fold.divisor * (modes[0].strides[fold.coordinate] != 0) for fold in folds)
        is_shared = modes[0].strides[column] == 1 and block > tuning.GATHER_WIDTH
        return "gathered" if is_shared and bits == tuning.GATHERED_BLOCK_BITS else "plain"
    distinct = prod(modes[index].extent for index in order)
    is_reused = distinct * 8 <= space.size
    if is_reused and (abs(modes[0].strides[column]) <= 1 or distinct * bits <= tuning.CACHED_BYTES * 8):
        return "plain"
    direct = contiguous_elements(space, column, range(len(modes)))
    if direct * bits >= tuning.DIRECT_BYTES * 8:
        return "plain"
    is_in_order = order == tuple(sorted(order)) and order[0] == 0
    if is_in_order and direct > 1 and (direct == space.size or direct * bits % VECTOR_BITS == 0):
        return "plain"
    nearest, farthest = modes[order[0]], modes[order[-1]]
    if nearest.strides[column] == 1 and abs(farthest.strides[column]) * farthest.extent == distinct:
        return "staged"  # it is dense
    least = fetched_bits(space, column, bits, space.size)
    excess = tuning.CACHED_GATHER_EXCESS if is_cached and bits >= 32 else tuning.GATHER_EXCESS
    is_near = fetched_bits(space, column, bits, tuning.THREADS) <= least * excess
    return "gathered" if is_near and least >= tuning.GATHER_BITS else "staged"


def fetched_bits(space: Space, column: int, bits: int, count: int) -> float:
    """How much memory fetches for each of a view's first `count` elements in the output's order, gaps included."""
    steps = []
    for mode in space.modes:
        steps.append((abs(mode.strides[column]) * bits, min(mode.extent, count)))
        count = ceil_divide(count, steps[-1][1])
    span, elements = tuning.FETCH_BYTES * 8, 1
    for step, extent in sorted(steps):
        if step >= span:
            break
        span, elements = span + step * (extent - 1), elements * extent
    return span / elements


def flatten(space: Space, staged: Sequence[int], bits: Sequence[int]) -> Space:
    """Fuse the output's inner modes if they end inside a sector, so that a tile may end anywhere in them.

    The other views get folds for it. That suits staging only where those modes take long steps of whole vectors, since
    the shared and the global address of a line must agree modulo 16 bytes.
    """
    modes, count, length = space.modes, 0, 1
    for mode in modes:
        steps = [abs(mode.strides[column]) * bits[column] for column in staged]
        is_enough = length * bits[0] % SECTOR_BITS == 0 or length * bits[0] >= tuning.FLAT_BYTES * 8
        if is_enough or min(steps) < tuning.DIRECT_BYTES * 8 or gcd(*steps) % VECTOR_BITS or mode.strides[0] != length:
            break
        count, length = count + 1, length * mode.extent
    if count < 2 or space.folds or space.bounds:
        return space
    coordinate, place, folds = len(space.bases), 1, []
    for inner, outer in pairwise(modes[:count]):
        place *= inner.extent
        jumps = [stride - inner.extent * below for stride, below in zip(outer.strides, inner.strides)]
        folds += [Fold(column, coordinate, 0, place, jump) for column, jump in enumerate(jumps) if jump]
    rest = [Mode(mode.extent, (*mode.strides, 0)) for mode in modes[count:]]
    return Space((Mode(length, (*modes[0].strides, 1)), *rest), (*space.bases, 0), (), tuple(folds))


def choose_extents(
    space: Space, columns: Sequence[int], bits: Sequence[int], capacity: int, least: Sequence[int]
) -> list[int]:
    """The extents of a tile of about `capacity` elements, for the views in `columns`. It grows from `least`."""
    modes = space.modes
    tile, granules, size = [*least, *[1] * (len(modes) - len(least))], [1] * len(modes), prod(least)
    # For each view: its modes that are not whole yet, and the elements in those that are.
    pending = [list(own_order(space, column)) for column in columns]
    lengths, staged_bits = [1] * len(columns), bits[columns[1]] if len(columns) > 1 else 0
    while True:
        worst, highest = -1, 0.0
        for number, order in enumerate(pending):
            while order and tile[order[0]] == modes[order[0]].extent:
                lengths[number] *= tile[order.pop(0)]
            if order:
                overhead = tuning.STAGED_OVERHEAD
                if not number:
                    overhang = _overhang_cost(lengths[0], modes[order[0]].extent, bits[0], staged_bits)
                    overhead = (tuning.PACKED_OVERHEAD if bits[0] == 4 else tuning.WRITTEN_OVERHEAD) + overhang
                if (cost := overhead / (lengths[number] * tile[order[0]])) > highest:
                    worst, highest = number, cost
        if worst < 0:
            break
        index = pending[worst][0]
        extent, others = modes[index].extent, size // tile[index]
        aligned = min(len(columns), 2) * SECTOR_BITS // bits[columns[worst]]
        granules[index] = max(granules[index], aligned // gcd(aligned, lengths[worst]))
        room = capacity // others
        wanted = room if len(columns) == 1 or 2 * size > capacity * _WHOLE else 2 * tile[index]
        if len(columns) == 1 and wanted > granules[index] and wanted % granules[index] * 4 > wanted:
            granules[index] = 1  # edges cost less than so many idle threads
        wanted -= wanted % granules[index] if wanted > granules[index] else wanted - (1 << wanted.bit_length() >> 1)
        if extent <= min(2 * tile[index] * _WHOLE, room * (_WHOLE if len(columns) > 1 else 1)) or extent <= wanted:
            wanted = extent
        if len(columns) == 1 and len(pending[0]) > 1 and wanted >= 256:
            used = _balance(extent, wanted, granules[index]) * others / capacity
            if extent > room // 2 and used < 0.75:  # a few shorter rows leave fewer threads idle
                tile[index] = _balance(extent, min(room // 4, extent), granules[index])
                size, lengths[0] = others * tile[index], 2 * SECTOR_BITS
                pending[0].pop(0)
                continue
        if wanted <= tile[index]:
            break
        tile[index], size = wanted, others * wanted
    return [_balance(mode.extent, extent, granule) for mode, extent, granule in zip(modes, tile, granules)]


def _overhang_cost(inner: int, extent: int, bits: int, staged_bits: int) -> int:
    """What it costs that a written stretch ends inside a sector. It is some of `extent` times `inner` elements."""
    cost = min(inner * bits // 8, 96) if inner * bits % SECTOR_BITS else 0  # rows overhang by all of the inner modes
    is_long_and_odd = inner == 1 and extent * bits % SECTOR_BITS and extent * bits >= tuning.SHORT_ROW_BYTES * 8
    if is_long_and_odd and staged_bits and (bits == 8 or bits < staged_bits):
        # A sector of narrow elements is many more lines to stage.
        cost += tuning.OVERHANG_OVERHEAD * max(staged_bits // bits, 1)
    return cost


def _balance(extent: int, tile: int, granule: int) -> int:
    """The least tile extent that needs no more tiles, so that the last one is not nearly empty."""
    if tile == extent:
        return tile
    even = ceil_divide(extent, ceil_divide(extent, tile))
    # A tile short of its granule is misaligned anyhow. 9 rows take 1.91 x a copy as 8 and 1, and 1.50 as 5 and 4.
    return even if tile < granule and even * 8 <= tile * 7 else min(tile, round_up(even, granule))
