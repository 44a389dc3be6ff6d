"""How a space is shared out: the group's size, the tile, its run and its stages."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from math import inf, prod
from operator import mul
from typing import NamedTuple

from lanewise.core.integers import floor_power_of_two, round_up
from lanewise.core.space import Space
from lanewise.core.traits import SECTOR_BITS, Traits
from lanewise.ir import VECTOR_BYTES
from lanewise.ir.division import SMALL
from lanewise.kernels.copy.gpu.run import Run, choose_run, choose_width, with_overhang
from lanewise.kernels.copy.gpu.shape import (
    choose_extents,
    choose_route,
    fetched_bits,
    few_channels,
    flatten,
    own_order,
)
from lanewise.kernels.copy.gpu.stage import StageLayout, lay_out, slips_of
from lanewise.kernels.copy.gpu.tuning import Tuning
from lanewise.kernels.copy.problem import Problem


class Tiling(NamedTuple):
    space: Space
    threads: int
    unroll: int
    tile: list[int]
    touched: list[int]  # the tile with its overhang
    run: Run
    layouts: dict[int, StageLayout]  # by the view that is staged


def choose_tiling(space: Space, bits: Sequence[int], problem: Problem, traits: Traits, tuning: Tuning) -> Tiling:
    """Stage the views that want it, or as many of them as fit."""
    tiler = _Tiler(space, bits, problem, traits, tuning)
    first = len(problem.outputs) if bits[0] == 4 else 1  # 4-bit outputs all lie as the first does
    routes = {
        column: choose_route(space, column, bits[column], tiler.is_cached, tuning) for column in range(first, len(bits))
    }
    staged = [column for column, route in routes.items() if route == "staged"]
    inner = space.modes[0]
    if staged and tiler.is_tiny and bits[0] > 4:
        return tiler.direct(width=1)
    if tiler.is_small and inner.extent * bits[0] >= SECTOR_BITS:
        staged = [column for column in staged if abs(inner.strides[column]) > 2]
    for count in range(len(staged), 0, -1):
        if tiling := tiler.staged(staged[:count]):
            return tiling
    gathered = [column for column, route in routes.items() if route == "gathered"]
    return tiler.gathering(gathered) if gathered else tiler.direct()


class _Tiler:
    def __init__(self, space: Space, bits: Sequence[int], problem: Problem, traits: Traits, tuning: Tuning) -> None:
        self._space, self._bits, self._problem, self._traits, self._tuning = space, bits, problem, traits, tuning
        self._threads = min(tuning.threads, traits.block_threads)
        load = (problem.among or space.size) // traits.processors
        self.is_tiny, self.is_small = load < tuning.tiny_elements, load < tuning.small_elements
        # Gathered chunks have few elements, so a narrow output is better staged even then.
        self.is_cached = load * max(bits) < tuning.cached_load_bytes * 8 and bits[0] >= 32
        self._share = load // tuning.groups_per_processor  # the most elements in a tile that leave groups enough
        is_wide = bits[0] >= 32 and load * bits[0] >= tuning.middle_bytes * 8
        self._scattered_share = self._share // 2 if is_wide else self._share
        contiguous = [column for column in range(1, len(bits)) if space.modes[0].strides[column] == 1]
        self._contiguous = [] if few_channels(space) else contiguous

    def direct(self, width: int = 0) -> Tiling:
        """A tile of one pass: as many chunks as the threads have in flight."""
        space, threads, tuning = self._space, self._threads, self._tuning
        width = width or self._width(self._contiguous)
        unroll = turns = self._unroll(width)
        if self._share < threads * width * unroll or (not self._problem.among and self._is_plain(width)):
            unroll = turns = 1
        elif width > 1 and len(self._contiguous) > 1 and space.modes[0].extent >= tuning.long_run_chunks * width:
            # Realigning several inputs at once takes many registers: on an H200, 1.35 x a copy unrolled, and 0.96 not.
            unroll, turns = 1, 2
        tiling = self._fit(space, (), threads * width * turns, width, threads, unroll)
        assert tiling is not None
        return tiling

    def gathering(self, gathered: Sequence[int]) -> Tiling:
        """Chunks so short that neighbouring lanes still read neighbouring sectors."""
        space, bits, threads, tuning = self._space, self._bits, self._threads, self._tuning
        step_bits = max(fetched_bits(space, column, bits[column], threads, tuning) for column in gathered)
        fitting = floor_power_of_two(max(int(tuning.gather_span_bytes * 8 / step_bits), 8 // bits[0], 1))
        width = min(self._width(self._contiguous), tuning.gather_width, fitting)
        unroll = floor_power_of_two(max(min(self._scattered_share // threads, tuning.gather_elements) // width, 1))
        tiling = self._fit(space, (), threads * width * unroll, width, threads, unroll)
        assert tiling is not None
        return tiling

    def staged(self, staged: Sequence[int]) -> Tiling | None:
        """A tile that is sized by the bytes it moves. None if the stages do not fit local memory."""
        bits, tuning = self._bits, self._tuning
        streamed = [column for column in self._contiguous if column not in staged]
        width, is_box = self._width(streamed), self._is_box(staged)
        space = self._space if is_box else flatten(self._space, staged, bits, tuning)
        moved = sum(bits[column] for column in (0, *staged))
        tile_bytes = tuning.odd_tile_bytes if self._wants_odd_tile(space, staged[0], moved) else tuning.tile_bytes
        capacity = min(tile_bytes * 8 // moved, SMALL // 2 if is_box or width == 1 else SMALL)
        threads = self._threads if bits[staged[0]] == bits[0] else min(self._threads, tuning.converting_threads)
        unroll = self._unroll(width) if streamed else 1
        fit = partial(self._fit, space, staged, width=width, threads=threads, unroll=unroll)
        tiling = fit(capacity)
        if tiling and not self.is_small and _bytes_between_ends(tiling, bits[0]) < tuning.short_row_bytes:
            others = [fit(2 * capacity, least=least) for least in _whole_rows(space, bits[0], tuning)]
            tiling = min([tiling, *filter(None, others)], key=lambda each: _estimate(each, bits, tuning))
        is_large = self._share >= 4 * capacity  # or else a kernel of its own would not be worth compiling
        if tiling and is_large and threads == tuning.threads and _is_plain_transposition(tiling, tuning):
            return tiling._replace(threads=min(tuning.plain_threads, self._traits.block_threads))
        return tiling

    def _fit(
        self,
        space: Space,
        staged: Sequence[int],
        capacity: int,
        width: int,
        threads: int,
        unroll: int,
        least: Sequence[int] = (),
    ) -> Tiling | None:
        """The largest tile, up to about `capacity` elements, whose positions are small and whose stages fit."""
        bits, tuning = self._bits, self._tuning
        sector = 0 if self._is_box(staged) else SECTOR_BITS // bits[0]
        period = max([place for column in staged for place, _ in slips_of(space, column, bits[column])], default=0)
        share = self._scattered_share if staged else self._share
        capacity = floor_power_of_two(min(capacity, max(share, threads * width)))
        while capacity >= max(2 * width, prod(least)):
            tile = choose_extents(space, [0, *staged], bits, capacity, least, tuning)
            run = choose_run(space, tile, 0, width, sector, tuning, is_single=period > 0)
            # Rows that are neighbours in the stage share its banks best. Short odd ones must share sectors instead.
            if staged and (run.length * bits[0] >= 2 * SECTOR_BITS or run.length * bits[0] == SECTOR_BITS):
                run.rows.sort(key=lambda index: abs(space.modes[index].strides[staged[0]]))
            touched = with_overhang(space, tile, run)
            layouts = {column: lay_out(space, tile, touched, column, bits[column]) for column in staged}
            is_small = max(period + run.length + 2 * run.alignment, prod(touched) // min(width, run.length)) <= SMALL
            shared_bytes = sum([layout.size for layout in layouts.values()])
            if is_small and shared_bytes <= min(self._traits.shared_bytes, tuning.most_shared_bytes):
                return Tiling(space, threads, unroll, tile, touched, run, layouts)
            capacity //= 2
        return None

    def _width(self, streamed: Sequence[int]) -> int:
        """For these views, which move in chunks where they lie, and the first output."""
        return choose_width(self._space, 0, max([self._bits[column] for column in (0, *streamed)]), self._bits[0])

    def _unroll(self, width: int) -> int:
        return self._tuning.unroll * (2 if width == 1 else 1)

    def _is_box(self, staged: Sequence[int]) -> bool:
        """A staged output is copied out as a box, so the tile must be swept as one."""
        return bool(staged) and staged[0] < len(self._problem.outputs)

    def _wants_odd_tile(self, space: Space, staged: int, moved_bits: int) -> bool:
        """Whether rows will overhang, which a larger tile makes a smaller part, and the problem can afford one."""
        bits, tuning = self._bits[0], self._tuning
        steps = [mode.strides[0] * bits for mode in space.modes[: own_order(space, staged)[0] + 1]]
        groups = space.size * moved_bits // (8 * tuning.odd_tile_bytes)
        is_wide = bits > 8 or self._bits[staged] >= 32
        is_affordable = is_wide and groups >= self._traits.processors * tuning.odd_groups_per_processor
        return is_affordable and any(step % SECTOR_BITS and step > 4 * SECTOR_BITS for step in steps)

    def _is_plain(self, width: int) -> bool:
        """Whether one chunk a thread is enough: it is wide, it needs little decoding, and few threads would be idle."""
        modes, capacity, row = self._space.modes, self._threads * width, 1
        for mode in modes:
            row *= mode.extent
            if row > capacity // 4:
                break
        is_cut = row > capacity and row > modes[0].extent  # then a tile holds many short rows, and is nearly full
        used = 1 if is_cut or row <= capacity // 4 else row * max(capacity // row, 1) / round_up(row, capacity)
        return (
            width * max(self._bits) >= 128
            and not few_channels(self._space)
            and (len(modes) == 1 or (modes[0].extent % width == 0 and used >= 0.8))
            and all(stride in (0, 1) for stride in modes[0].strides)
        )


def _is_plain_transposition(tiling: Tiling, tuning: Tuning) -> bool:
    """Whether a thread has so little to work out that two chunks repay it."""
    space, run = tiling.space, tiling.run
    has_dear_folds = space.folds and (run.width > 8 or any(layout.slips for layout in tiling.layouts.values()))
    is_simple = len(run.modes) == len(run.rows) == 1 and not (space.bounds or has_dear_folds) and tiling.unroll == 1
    return is_simple and prod(tiling.tile) >= 2 * tuning.plain_threads * run.width


def _bytes_between_ends(tiling: Tiling, bits: int) -> float:
    """How much of the output is written between two ends of a row that lie inside a sector."""
    run, last = tiling.run, tiling.run.modes[-1]
    length = run.length // tiling.tile[last] * tiling.space.modes[last].extent if run.overhangs else run.length
    return length * bits / 8 if run.edge_elements else inf


def _whole_rows(space: Space, bits: int, tuning: Tuning) -> list[list[int]]:
    """The least extents of tiles that hold the longest short rows whole: two of them, to share a run, or one."""
    extents = [mode.extent for mode in space.modes]
    lengths = enumerate(accumulate(extents[:-1], mul), 1)
    rows = [extents[:count] for count, length in lengths if SECTOR_BITS < length * bits < tuning.whole_row_bytes * 8]
    return [*([*row, 2] for row in rows[-2:]), *rows[-1:]]


def _estimate(tiling: Tiling, bits: Sequence[int], tuning: Tuning) -> float:
    """About how much longer than a copy a staged tiling takes, as a share of the copy's time."""
    total = tuning.end_cost / _bytes_between_ends(tiling, bits[0])
    for view, layout in tiling.layouts.items():
        line_bytes = layout.chunks_per_line * VECTOR_BYTES
        staged_bits = prod([tiling.touched[index] for index in layout.line_modes]) * line_bytes * 8
        total += tuning.line_cost / line_bytes + tuning.local_byte_cost * layout.size
        total += tuning.restaging_cost * (staged_bits / (prod(tiling.tile) * bits[view]) - 1)
    return total
