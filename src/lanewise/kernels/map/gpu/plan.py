"""From a problem to the launch of a tile kernel."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import S32, S64
from lanewise.core.errors import ArrayError
from lanewise.core.integers import ceil_divide, floor_power_of_two
from lanewise.core.traits import Traits
from lanewise.core.view import View
from lanewise.ir import Address, Entry, Launch, Number
from lanewise.kernels.map.gpu.access import chunk_elements, local_units
from lanewise.kernels.map.gpu.run import Run, choose_run, choose_width, pattern_of
from lanewise.kernels.map.gpu.shape import choose_extents, own_order, wants_stage
from lanewise.kernels.map.gpu.spec import Access, Stage, Sweep, TileSpec
from lanewise.kernels.map.gpu.stage import StageLayout, lay_out, swizzle_shift
from lanewise.kernels.map.gpu.tuning import TUNING, Tuning
from lanewise.kernels.map.gpu.walk import SMALL, grid_arguments, walk_arguments
from lanewise.kernels.map.problem import Problem
from lanewise.kernels.map.space import Space, normalise

NARROW_REACH = 1 << 31


class Description(NamedTuple):
    space: Space
    tile: list[int]
    sweep: Sweep

    def __str__(self) -> str:
        reads = ", ".join(("staged " if access.stage else "") + access.pattern for access in self.sweep.reads)
        return (
            f"axes (extent:strides, outputs first) {self.space}\n"
            f"tile {'x'.join(map(str, self.tile))}, chunks of {self.sweep.width}"
            f"{' with edges' if self.sweep.has_edges else ''}, reads: {reads or 'none'}"
        )


def from_aligned_address(view: View) -> View:
    """The view counted from the aligned address at or below its slot's, so that an index tells its alignment."""
    if not view.misalignment:
        return view
    if view.misalignment % view.dtype.bytes:
        raise ArrayError(
            f"an array of {view.dtype.long_name} starts at an address that is no multiple of {view.dtype.bytes}, "
            "which only the cpu device can read; copy it first"
        )
    return view._replace(offset=view.offset + view.misalignment * 8 // view.dtype.bits)


def plan_launches(problem: Problem, traits: Traits, tuning: Tuning = TUNING) -> list[Launch]:
    return [_Planner(problem, traits, tuning).launch()]


class _Planner:
    """Collects a kernel's columns and arguments. A column has a base, and a stride in each mode."""

    def __init__(self, problem: Problem, traits: Traits, tuning: Tuning) -> None:
        self.problem, self.traits, self.tuning = problem, traits, tuning
        self.views = (*problem.outputs, *problem.inputs)
        self.space = space = normalise([from_aligned_address(view) for view in self.views])
        self.bits = bits = tuple([view.dtype.bits for view in self.views])
        self.outputs = len(problem.outputs)
        self.threads = min(tuning.threads, traits.group_threads)
        first = self.outputs if bits[0] == 4 else 1  # 4-bit outputs all lie as the first does
        self.staged = [c for c in range(first, len(bits)) if wants_stage(space, c, bits[c], tuning)]
        self.tile, self.layouts, self.width, self.unroll = self._choose_tile()
        self.strides = [list(mode.strides) for mode in space.modes]
        self.bases = list(space.bases)
        # What these two mean depends on the column. A view: its span in whole chunks, from and how long. A stage: its
        # lines' lowest offset, and its swizzle. A run: a tile's length, and all runs'. Any other: nothing, and its end.
        self.lows, self.limits = [0] * len(self.bases), [0] * len(self.bases)
        self.arguments: dict[str, Sequence[Entry]] = {}
        self.walks: list[tuple[str, Sequence[int]]] = []
        self.local_bytes = 0

    def _choose_tile(self) -> tuple[list[int], dict[int, StageLayout], int, int]:
        space, bits, tuning, staged = self.space, self.bits, self.tuning, self.staged
        local_limit = min(self.traits.local_bytes, 3 * tuning.staged_bytes)
        share = space.size // (self.traits.processors * tuning.groups_per_processor)
        while True:
            direct = [c for c in range(len(bits)) if c not in staged and space.modes[0].strides[c] == 1]
            width = choose_width(space, 0, max([bits[0], *(bits[column] for column in direct)]), bits[0])
            unroll = tuning.unroll * (2 if width == 1 else 1)
            least = self.threads * width
            if staged:
                capacity = tuning.staged_bytes * 8 // sum(bits[column] for column in staged)
                capacity = min(capacity, self.threads * tuning.staged_chunks * chunk_elements(bits[0]), SMALL // 2)
                unroll = unroll if any(column >= self.outputs for column in direct) else 1
            else:
                unroll = unroll if share >= least * unroll else 1
                capacity = least * unroll
            capacity = floor_power_of_two(min(capacity, max(share, least)))
            while capacity >= 2 * width:
                tile = choose_extents(space, [0, *staged], bits, self.outputs, capacity, tuning)
                layouts = {column: lay_out(space, tile, column, bits[column]) for column in staged}
                if sum(layout.size for layout in layouts.values()) <= local_limit:
                    return tile, layouts, width, unroll
                capacity //= 2
            staged.pop()

    def launch(self) -> Launch:
        space, views = self.space, self.views
        stages = {column: self._add_stage(column, layout) for column, layout in self.layouts.items()}
        run = choose_run(space, self.tile, 0, range(len(space.modes)), self.width, self.tuning)
        accesses = [
            Access(column, pattern_of(space, run, column, self.bits[column], column < self.outputs), stages.get(column))
            for column in range(len(views))
        ]
        sweeps = [self._add_sweep(0, run, self.unroll, accesses[self.outputs :], accesses[: self.outputs])]
        for column, stage in stages.items():
            if column < self.outputs:
                sweeps.append(self._add_copy_out(len(sweeps), stage))
        if space.bounds or stages:
            self._limit_views()
        groups, outer_modes = self._add_outer_walk()
        for name, indices in self.walks:
            strides = [self.strides[index] for index in indices] or [[0] * len(self.bases)]
            self.arguments |= walk_arguments(name, [self.tile[index] for index in indices], strides)
        index_type = S32 if self._reach() < NARROW_REACH else S64
        self.arguments |= {
            "views": [Address(view.slot, -view.misalignment) for view in views],
            "bases": self.bases,
            "lows": self.lows,
            "limits": self.limits,
            "folds": [
                entry
                for fold in space.folds
                for entry in (fold.start, *ir.reciprocal(fold.divisor, index_type.bits), fold.stride)
            ],
            **{f"number{index}": (Number(position),) for index, position in enumerate(self.problem.numbers)},
        }
        spec = TileSpec(
            self.problem.computation,
            self.bits,
            index_type,
            self.threads,
            len(self.bases),
            outer_modes,
            tuple([(bound.coordinate, run.moves(space, bound.coordinate)) for bound in space.bounds]),
            tuple([(fold.column, fold.coordinate) for fold in space.folds]),
            tuple(sweeps),
            self.tuning.streaming,
        )
        work = space.size * sum(self.bits) // 8
        return Launch(spec, groups, self.arguments, self.local_bytes, work, Description(space, self.tile, sweeps[0]))

    def _add_column(self, strides: Sequence[int], base: int, low: int, limit: int) -> int:
        for row, stride in zip(self.strides, strides):
            row.append(stride)
        self.bases.append(base)
        self.lows.append(low)
        self.limits.append(limit)
        return len(self.bases) - 1

    def _add_position(self, index: int, stride: int = 1, low: int = 0) -> int:
        """A column that counts along one mode, up to its end."""
        strides = [0] * len(self.tile)
        strides[index] = stride
        return self._add_column(strides, 0, low, self.space.modes[index].extent * stride)

    def _add_stage(self, view: int, layout: StageLayout) -> Stage:
        bits = self.bits[view]
        base = self.local_bytes * (2 if bits == 4 else 1) - layout.lowest * local_units(bits)
        shift = swizzle_shift(layout, self.tile, bits, self.width)
        self.local_bytes += layout.size
        self.walks.append((f"lines{view}", layout.line_modes))
        lines = prod([self.tile[index] for index in layout.line_modes])
        self.arguments |= grid_arguments(f"fill{view}", lines, layout.chunks_per_line)
        return Stage(view, self._add_column(layout.strides, base, layout.lowest, shift), max(len(layout.line_modes), 1))

    def _add_sweep(self, number: int, run: Run, unroll: int, reads: list[Access], writes: list[Access]) -> Sweep:
        tile, last = self.tile, run.modes[-1]
        run_column = self._add_position(last, run.length // tile[last], run.length)
        # One column at least, so that a tile which happens to hold all rows takes the same kernel.
        partial = [index for index in run.rows if tile[index] < self.space.modes[index].extent] or run.rows[-1:]
        row_columns = tuple([self._add_position(index) for index in partial])
        rows = prod([tile[index] for index in run.rows])
        self.walks += [(f"run{number}", run.modes), (f"rows{number}", run.rows)]
        self.arguments |= grid_arguments(f"chunks{number}", rows, run.length // run.width)
        if run.edge_elements:
            per_item = 2 if self.bits[writes[0].view] == 4 else 1
            self.arguments |= grid_arguments(f"edges{number}", rows, ceil_divide(run.edge_elements, per_item))
        is_banded = bool(run.rows) and any(access.stage and access.pattern == "scattered" for access in reads + writes)
        band = self.tuning.band_rows
        fits = rows * (run.length // run.width) % (8 * band) == 0 and rows % band == 0 and run.length >= 8 * run.width
        self.arguments[f"band_shift{number}"] = (band.bit_length() - 1 if fits else 0,)
        shape = (run.width, unroll, len(run.modes), len(run.rows), run.edge_elements > 0, is_banded)
        return Sweep(*shape, run_column, row_columns, tuple(reads), tuple(writes))

    def _add_copy_out(self, number: int, stage: Stage) -> Sweep:
        space, view, bits = self.space, stage.view, self.bits[stage.view]
        width = choose_width(space, view, bits, bits)
        run = choose_run(space, self.tile, view, own_order(space, view), width, self.tuning)
        pattern = pattern_of(space, run, view, bits, is_written=True)
        return self._add_sweep(number, run, 1, [Access(view, pattern, stage)], [Access(view, pattern)])

    def _limit_views(self) -> None:
        for bound in self.space.bounds:
            self.limits[bound.coordinate] = bound.limit
        for column, view in enumerate(self.views[self.outputs :], self.outputs):
            start, stop = (byte + view.misalignment for byte in view.span())
            per_chunk, first = chunk_elements(view.dtype.bits), start // ir.CHUNK_BYTES
            self.lows[column] = first * per_chunk
            self.limits[column] = (ceil_divide(stop, ir.CHUNK_BYTES) - first) * per_chunk

    def _add_outer_walk(self) -> tuple[int, int]:
        """Number the tiles so that groups which run together are neighbours in memory for every view that is big."""
        leading = [0, *self.staged]
        outer = sorted(
            (
                min(abs(mode.strides[c]) * extent * self.bits[c] or 1 << 62 for c in leading),
                ceil_divide(mode.extent, extent),
                [stride * extent for stride in strides],
            )
            for mode, extent, strides in zip(self.space.modes, self.tile, self.strides)
            if extent < mode.extent
        )
        # Idle modes cost a few instructions a thread, and let more shapes share a kernel.
        modes = 1 if len(self.tile) == 1 else max(len(outer) + len(outer) % 2, 2)
        outer += [(0, 1, [0] * len(self.bases))] * (modes - len(outer))
        counts = [count for _, count, _ in outer]
        self.arguments |= walk_arguments("outer", counts, [strides for _, _, strides in outer], is_small=False)
        return prod(counts), modes

    def _reach(self) -> int:
        """More than the magnitude of any offset, in the tiles that overhang the end of a mode too."""
        reach = [abs(base) + 64 for base in self.bases]
        for mode, extent, strides in zip(self.space.modes, self.tile, self.strides):
            reach = [total + (mode.extent + extent - 2) * abs(stride) for total, stride in zip(reach, strides)]
        for fold in self.space.folds:
            reach[fold.column] += (reach[fold.coordinate] + fold.start) // fold.divisor * abs(fold.stride)
        return max(reach)
