"""From a problem to launches of the tile kernel."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from lanewise.core.dtypes import U8
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import Traits
from lanewise.ir import Address, Launch
from lanewise.kernels.map.cpu.blocks import Block
from lanewise.kernels.map.cpu.covers import Cover, cover_input, cover_output
from lanewise.kernels.map.cpu.elements import line_elements, padded_pitch
from lanewise.kernels.map.cpu.kernel import TileSpec
from lanewise.kernels.map.cpu.lookup import LookedUp, looked_up_if_quicker
from lanewise.kernels.map.cpu.parts import box_of_data, interior_and_edges, with_like_outputs
from lanewise.kernels.map.cpu.records import words_of
from lanewise.kernels.map.cpu.spec import Access, Operands, RunShape, Staging
from lanewise.kernels.map.cpu.stream import BUFFER_SLACK, outgrows_cache, stream_arguments
from lanewise.kernels.map.cpu.tables import Level, LocalMemory
from lanewise.kernels.map.cpu.tiling import LONG_RUN_BYTES, SHORT_RUN_BYTES, choose_tiling, lies_along, tiles_per_group
from lanewise.kernels.map.problem import Computation, Problem
from lanewise.kernels.map.space import Space, normalise

_ALIGNED_RUN_BYTES = 4096  # from here on, accesses that never straddle a line are worth a partial step
# How far a long run prefetches along itself. On a Zen 3, 1 KB slowed f32 to FP8 by 14 %, 16 KB a cached add by 15 %.
_NEAR_BYTES = 2048
_AHEAD_BYTES = 8 << 10  # and a short one, in later rows. 4 to 16 KB measured alike, on a Zen 3 and on a Xeon
_BLOCK_WORK = 16  # a copy moves this many bytes while the smallest block is staged


def plan_launches(problem: Problem, traits: Traits) -> list[Launch]:
    launches = []
    for part in with_like_outputs(looked_up_if_quicker(problem, traits)):
        whole = normalise([*part.outputs, *part.inputs])
        is_large = outgrows_cache(part.inputs, part.outputs, traits)
        launches += [_Plan(part, space, is_large, traits).launch() for space in interior_and_edges(whole)]
    return launches


class _Detail(NamedTuple):
    space: Space
    extents: Sequence[int]
    accesses: Sequence[Access]
    is_streaming: bool
    computation: Computation

    def __str__(self) -> str:
        ways, tile = ", ".join(str(access.way) for access in self.accesses), "x".join(map(str, self.extents))
        notes = (
            "; results looked up" * isinstance(self.computation, LookedUp) + "; streaming stores" * self.is_streaming
        )
        return f"modes {self.space}; tile {tile}; operands {ways}{notes}"


class _Plan:
    """The choices for one launch, each made from those before it."""

    def __init__(self, problem: Problem, space: Space, is_large: bool, traits: Traits) -> None:
        self.problem, self.space, self.traits = problem, space, traits
        self.views = views = (*problem.outputs, *problem.inputs)
        self.output_count, self.dtypes = len(problem.outputs), [view.dtype for view in views]
        self.box = box_of_data(space)
        self.folded = {fold.column for fold in space.folds}
        self.coordinates = sorted({b.coordinate for b in space.bounds} | {f.coordinate for f in space.folds})
        self.extents, self.run, self.crossing = choose_tiling(space.modes, self.dtypes, self.folded, self.box or ())
        self.accesses = [self._access(column) for column in range(len(views))]
        if space.bounds:
            self.accesses.append(Access(U8, Block(), is_bounded=self.box is None))
        may_align = self._may_align()
        self.is_streaming = is_large and may_align
        self.shape = self._shape_run()
        self.memory = LocalMemory()
        self.run_bytes = self.shape.window * self.shape.inner * self.dtypes[0].bytes
        is_aligned = self.is_streaming or (may_align and self.run_bytes >= _ALIGNED_RUN_BYTES)
        self.arguments = stream_arguments(problem.numbers, self.dtypes[0], is_aligned, self.is_streaming)
        self.fields = self._pack_digits()

    def launch(self) -> Launch:
        space, arguments, computation = self.space, self.arguments, self.problem.computation
        self._lay_tables()
        tiles = self._lay_grid()
        if isinstance(computation, LookedUp):
            arguments["lookup_table"] = (self.memory.reserve(computation.table_bytes),)
        bounds = tuple([self.coordinates.index(bound.coordinate) for bound in space.bounds])
        operands = Operands(tuple(self.accesses), self.output_count, len(self.coordinates), bounds)

        blocks = [access.way for access in self.accesses if isinstance(access.way, Block)]
        staging = sum(
            [_BLOCK_WORK // (2 if block.step is None else block.size * min(block.repeats, 2)) for block in blocks]
        )
        work = space.size * (sum([dtype.bytes for dtype in self.dtypes]) + staging + computation.cost // 2)
        per_group = tiles_per_group(tiles, work, self.traits)
        arguments.update(self.memory.arguments, tiles=(tiles, per_group))
        arguments["limits"] = [bound.limit for bound in space.bounds]
        arguments["pointers"] = [Address(view.slot) for view in self.views]
        detail = _Detail(space, self.extents, self.accesses[: len(self.views)], self.is_streaming, computation)
        spec = TileSpec(computation, operands)
        return Launch(spec, ceil_divide(tiles, per_group), arguments, self.memory.size, work, detail)

    def _access(self, column: int) -> Access:
        """Blocks are chosen later, with the buffer."""
        dtype, is_input = self.dtypes[column], column >= self.output_count
        dtype, run = dtype if dtype.bits == 4 else dtype.raw, self.space.modes[: self.run + 1]
        if column in self.folded or (is_input and self._meets_padding(column)):
            folds = [fold for fold in self.space.folds if fold.column == column]
            coordinates = tuple([self.coordinates.index(fold.coordinate) for fold in folds])
            is_bounded = is_input and bool(self.space.bounds) and (self.box is None or bool(folds))
            return Access(dtype, Block(), coordinates, is_bounded)
        if is_input and not any([mode.strides[column] for mode in run]):
            return Access(dtype, "constant")
        return Access(dtype, "direct" if lies_along(run, column) and not (is_input and dtype.bits == 4) else Block())

    def _meets_padding(self, column: int) -> bool:
        return self.box is None or any([self.space.modes[place].strides[column] for place in self.box])

    def _may_align(self) -> bool:
        return (
            all(access.way == "direct" for access in self.accesses[: self.output_count])
            and all(dtype.bits > 4 for dtype in self.dtypes[1 : self.output_count])
            and self.views[0].misalignment % self.dtypes[0].bytes == 0
        )

    def _shape_run(self) -> RunShape[int]:
        """A line that two tiles share cannot bypass the caches, so short runs are made to end on lines."""
        modes, run, line = self.space.modes, self.run, line_elements(self.dtypes[0])
        extent, step, inner = modes[run].extent, self.extents[run], prod(self.extents[:run])
        shape = RunShape(extent, inner, step, step, ceil_divide(extent, step), 1, 0, 0, 0)
        size = step * inner * self.dtypes[0].bytes
        if not self.is_streaming or step == extent:
            self.is_streaming &= size >= SHORT_RUN_BYTES
        elif run == 0 and step % line == 0 and not any([mode.strides[0] % line for mode in modes[1:]]):
            shape.count, shape.shift_mask = ceil_divide(extent + line - 1, step), line - 1
        elif size < 4 * LONG_RUN_BYTES or not any([isinstance(access.way, Block) for access in self.accesses]):
            halo = ceil_divide(line, inner)
            shape.window = self.extents[run] = min(step + halo, extent)
            shape.count, shape.share_mask = max(ceil_divide(extent - halo, step), 1), line - 1
        return shape

    def _pack_digits(self) -> list[int]:
        """The lowest bit of each mode's field, or 0 if its tiles do not overlap."""
        fields, guards, bit = [], 0, 1
        for mode, extent in zip(self.space.modes, self.extents):
            fields.append(bit if mode.extent % extent else 0)
            if fields[-1]:
                bit <<= (extent - 1).bit_length()
                guards, bit = guards | bit, bit << 1
        self.arguments["guards"], self.shape.field = (guards,), fields[self.run]
        return fields

    def _columns(self, values: Sequence[int]) -> list[int]:
        """From a value for each of the space's columns to one for each of the kernel's."""
        mask = [0] if self.space.bounds else []
        return [*values[: len(self.views)], *mask, *[values[column] for column in self.coordinates]]

    def _guide(self) -> int:
        """The column in whose order the tiles go: the input with the smallest blocks, which is then staged least."""
        sizes = [
            (column not in self.crossing, access.way.columns * access.way.rows, column)
            for column, access in enumerate(self.accesses[: len(self.views)])
            if isinstance(access.way, Block) and column >= self.output_count
        ]
        return min(sizes)[-1] if sizes else 0

    def _lay_grid(self) -> int:
        """Order the tiles, and count them."""
        modes, run, guide = self.space.modes, self.run, self._guide()
        cut = [place for place, mode in enumerate(modes) if place == run or self.extents[place] < mode.extent]
        if guide:
            cut.sort(key=lambda place: abs(modes[place].strides[guide]))
        grid: list[int] = []
        tiles = 1
        for place in cut:
            (extent, strides), step = modes[place], self.extents[place]
            if place == run:
                count, self.shape.tiles_between = self.shape.count, tiles
                grid += (count, 0, 0, 0, *self._columns(strides))
            else:
                count = ceil_divide(extent, step)
                grid += (count, step, extent - step, self.fields[place], *self._columns(strides))
            tiles *= count
        self.arguments.update(grid=grid, grid_words=(len(grid),), run=words_of(self.shape))
        self.arguments.update(bases=self._columns(self.space.bases), run_strides=self._columns(modes[run].strides))
        return tiles

    def _lay_tables(self) -> None:
        row_strides = []
        for column, access in enumerate(self.accesses):
            strides = [mode.strides[column] if column < len(self.views) else 0 for mode in self.space.modes]
            row_strides.append(self._stage(column, strides) if isinstance(access.way, Block) else strides)
        rows = [Level(extent, 1, strides) for extent, *strides in zip(self.extents, *row_strides, self.fields)]
        row_count = self.memory.add_table("rows", rows[self.run + 1 :], len(self.accesses) + 1)
        self.arguments["rows_ahead"] = (min(ceil_divide(_AHEAD_BYTES, self.run_bytes), row_count),)
        if self.run_bytes >= _ALIGNED_RUN_BYTES and self.shape.count > 1 and not self.crossing:
            self.arguments["near"] = (_NEAR_BYTES // max([dtype.bytes for dtype in self.dtypes]),)

    def _stage(self, column: int, strides: Sequence[int]) -> list[int]:
        """Give an operand its blocks, table and buffer. Returns each mode's stride in the buffer."""
        access, is_output, is_mask = self.accesses[column], column < self.output_count, column == len(self.views)
        coordinates = self.coordinates if access.has_coordinates else []
        levels: list[Level] = []
        slots, size = [], 1
        for place, (mode, extent) in enumerate(zip(self.space.modes, self.extents)):
            others = [self.fields[place]] * is_output + [mode.strides[other] for other in coordinates]
            size = padded_pitch(size, access.dtype) if place == self.run + 1 else size
            varies = is_output or strides[place] or any(others) or (is_mask and place in (self.box or ()))
            if place > self.run and not varies:
                slots.append(0)  # all these rows read one copy
                continue
            data = self.box.get(place, extent) if self.box and not is_output and not access.is_bounded else extent
            _append_level(levels, Level(data, 1, [strides[place], size, *others]))
            slots.append(size)
            size *= extent
        cover = self._cover(column, levels)
        self.accesses[column] = access._replace(way=cover.block)
        block, memory = cover.block, self.memory
        columns = 2 + is_output + len(coordinates) + 2 * any(block.listed)
        count = memory.add_table(f"blocks{column}", cover.levels, columns)
        if any(block.listed):
            memory.add_table(f"sources{column}", cover.sources)
            memory.add_table(f"destinations{column}", cover.destinations)
        buffer = memory.reserve((size + BUFFER_SLACK) * access.dtype.bytes)
        lead = min(ceil_divide(_AHEAD_BYTES, block.size * block.repeats * access.dtype.bytes), count)
        self.arguments[f"staging{column}"] = words_of(
            Staging(buffer, size, lead, cover.column_stride, cover.row_stride, *cover.repeat_strides)
        )
        self.arguments[f"folds{column}"] = [n for fold in self.space.folds if fold.column == column for n in fold[2:]]
        return slots

    def _cover(self, column: int, levels: list[Level]) -> Cover:
        access = self.accesses[column]
        if access.has_coordinates:
            return Cover(Block(), levels)
        if column < self.output_count:
            return cover_output(levels, access.dtype)
        return cover_input(levels, access.dtype, self._holds_whole_bytes(column), self.traits)

    def _holds_whole_bytes(self, column: int) -> bool:
        """Whether every tile starts and ends on a byte of a 4-bit input."""
        if self.accesses[column].dtype.bits > 4 or self.box or self.space.bases[column] % 2:
            return False
        odd = [place for place, mode in enumerate(self.space.modes) if mode.strides[column] % 2]
        is_shifted_oddly = self.shape.shift_mask and self.views[0].misalignment // self.dtypes[0].bytes % 2
        if len(odd) != 1 or (odd[0] == self.run and (self.shape.step % 2 or is_shifted_oddly)):
            return False
        return self.space.modes[odd[0]].extent % 2 == self.extents[odd[0]] % 2 == 0


def _append_level(levels: list[Level], level: Level) -> None:
    """A level that continues the one before it in every column joins that one."""
    if levels and level.strides == [stride * levels[-1].extent for stride in levels[-1].strides]:
        levels[-1] = levels[-1]._replace(extent=levels[-1].extent * level.extent)
    elif level.extent > 1:
        levels.append(level)
