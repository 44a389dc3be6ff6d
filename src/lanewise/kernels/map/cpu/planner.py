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
from lanewise.kernels.map.cpu.buffers import Buffers, Tile, TileMode, lay_buffers
from lanewise.kernels.map.cpu.elements import line_elements
from lanewise.kernels.map.cpu.kernel import TileSpec
from lanewise.kernels.map.cpu.lookup import LookedUp, looked_up_if_quicker
from lanewise.kernels.map.cpu.parts import box_of_data, interior_and_edges, with_like_outputs
from lanewise.kernels.map.cpu.records import words_of
from lanewise.kernels.map.cpu.spec import Access, Operands, RunShape
from lanewise.kernels.map.cpu.stream import outgrows_cache, stream_arguments
from lanewise.kernels.map.cpu.tiling import LONG_RUN_BYTES, SHORT_RUN_BYTES, choose_tiling, lies_along, tiles_per_group
from lanewise.kernels.map.problem import Computation, Problem
from lanewise.kernels.map.space import Space, normalise

_ALIGNED_RUN_BYTES = 4096  # from here on, accesses that never straddle a line are worth a partial step
# How far a long run prefetches along itself. On a Zen 3, 1 KB slowed f32 to FP8 by 14 %, 16 KB a cached add by 15 %.
_NEAR_BYTES = 2048
_CLASHING_BYTES, _CACHE_WAYS = 1024, 8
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
    has_panels: bool
    is_streaming: bool
    computation: Computation

    def __str__(self) -> str:
        ways, tile = ", ".join(str(access.way) for access in self.accesses), "x".join(map(str, self.extents))
        notes = "; by panels" * self.has_panels + "; results looked up" * isinstance(self.computation, LookedUp)
        return f"modes {self.space}; tile {tile}; operands {ways}{notes}{'; streaming stores' * self.is_streaming}"


class _Plan:
    """The choices for one launch, each made from those before it."""

    def __init__(self, problem: Problem, space: Space, is_large: bool, traits: Traits) -> None:
        self.problem, self.space, self.traits = problem, space, traits
        self.views = views = (*problem.outputs, *problem.inputs)
        self.output_count, self.dtypes = len(problem.outputs), [view.dtype for view in views]
        self.box = box_of_data(space)
        self.folded = {fold.column for fold in space.folds}
        self.coordinates = sorted({b.coordinate for b in space.bounds} | {f.coordinate for f in space.folds})
        self.extents, self.run, self.crossing = choose_tiling(
            space.modes, self.dtypes, self.folded, self.box or (), traits.processors
        )
        self.accesses = [self._access(column) for column in range(len(views))]
        if space.bounds:
            self.accesses.append(Access(U8, Block(), is_bounded=self.box is None))
        may_align = self._may_align()
        self.is_streaming = is_large and may_align
        self.shape = self._shape_run()
        self.run_bytes = self.shape.window * self.shape.inner * self.dtypes[0].bytes
        is_aligned = self.is_streaming or (may_align and self.run_bytes >= _ALIGNED_RUN_BYTES)
        self.arguments = stream_arguments(problem.numbers, self.dtypes[0], is_aligned, self.is_streaming)
        self.fields = self._pack_digits()

    def launch(self) -> Launch:
        space, arguments, computation = self.space, self.arguments, self.problem.computation
        operands, tables, local_bytes, has_panels = self._buffers()
        accesses = operands.accesses[: len(self.views)]
        tiles, work = self._lay_grid(self._guide(accesses)), self._work(operands)
        per_group = tiles_per_group(tiles, work, self.traits)
        arguments.update(tables, tiles=(tiles, per_group), lookup_table=(local_bytes,))
        local_bytes += computation.table_bytes if isinstance(computation, LookedUp) else 0
        arguments["pointers"] = [Address(view.slot) for view in self.views]
        arguments["limits"] = [bound.limit for bound in space.bounds]
        for column in self.folded:
            arguments[f"folds{column}"] = [n for fold in space.folds if fold.column == column for n in fold[2:]]
        if self.run_bytes >= _ALIGNED_RUN_BYTES and self.shape.count > 1 and not self.crossing:
            arguments["near"] = (_NEAR_BYTES // max([dtype.bytes for dtype in self.dtypes]),)
        detail = _Detail(space, self.extents, accesses, has_panels, self.is_streaming, computation)
        return Launch(
            TileSpec(computation, operands), ceil_divide(tiles, per_group), arguments, local_bytes, work, detail
        )

    def _work(self, operands: Operands) -> int:
        blocks = [access.way for access in operands.accesses if isinstance(access.way, Block)]
        staging = [_BLOCK_WORK // (2 if each.step is None else each.size * min(each.repeats, 2)) for each in blocks]
        return self.space.size * sum(
            [*[dtype.bytes for dtype in self.dtypes], *staging, self.problem.computation.cost // 2]
        )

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

    def _guide(self, accesses: Sequence[Access]) -> int:
        """The column in whose order the tiles go: the input with the smallest blocks, which is then staged least."""
        sizes = [
            (column not in self.crossing, access.way.size, column)
            for column, access in enumerate(accesses)
            if isinstance(access.way, Block) and column >= self.output_count
        ]
        return min(sizes)[-1] if sizes else 0

    def _lay_grid(self, guide: int) -> int:
        """Order the tiles, and count them."""
        modes, run = self.space.modes, self.run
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

    def _buffers(self) -> Buffers:
        tile = self._tile()
        buffers = lay_buffers(tile, self.traits)
        if tile.is_unbuffered and not buffers.has_panels and self._has_clashing_rows():
            return lay_buffers(tile._replace(is_unbuffered=False), self.traits)
        return buffers

    def _tile(self) -> Tile:
        space, box, modes = self.space, self.box or {}, []
        for place, (mode, extent, field) in enumerate(zip(space.modes, self.extents, self.fields)):
            strides = self._columns(mode.strides)
            modes.append(
                TileMode(extent, box.get(place, 0), field, tuple(strides if extent > 1 else [0] * len(strides)))
            )
        bounds = tuple([self.coordinates.index(bound.coordinate) for bound in space.bounds])
        operands = Operands(tuple(self.accesses), self.output_count, len(self.coordinates), bounds, self._is_plain())
        even = tuple(
            [column for column, dtype in enumerate(self.dtypes) if dtype.bits == 4 and self._holds_whole_bytes(column)]
        )
        is_unbuffered = operands.is_plain and not self.is_streaming
        return Tile(tuple(modes), self.run, self.run_bytes, operands, even, is_unbuffered)

    def _is_plain(self) -> bool:
        """Such a move takes about 0.7 times as long without the buffer, if it stays in the caches."""
        if self.problem.computation.cost or not len(self.problem.inputs) == self.output_count == 1 or self.coordinates:
            return False
        output, source = self.accesses
        return output.way == "direct" and isinstance(source.way, Block) and output.dtype.bits > 4

    def _has_clashing_rows(self) -> bool:
        """Blocks that write to many rows in the same few sets of the cache were up to 4 times as slow."""
        modes, size = self.space.modes, self.dtypes[0].bytes
        clashing = [
            extent
            for extent, (_, strides) in zip(self.extents, modes)
            if abs(strides[1]) < abs(modes[0].strides[1]) and strides[0] * size % _CLASHING_BYTES == 0
        ]
        return prod(clashing) > _CACHE_WAYS

    def _holds_whole_bytes(self, column: int) -> bool:
        """Whether every tile starts and ends on a byte of a 4-bit input."""
        if self.box or self.space.bases[column] % 2:
            return False
        odd = [place for place, mode in enumerate(self.space.modes) if mode.strides[column] % 2]
        is_shifted_oddly = self.shape.shift_mask and self.views[0].misalignment // self.dtypes[0].bytes % 2
        if len(odd) != 1 or (odd[0] == self.run and (self.shape.step % 2 or is_shifted_oddly)):
            return False
        return self.space.modes[odd[0]].extent % 2 == self.extents[odd[0]] % 2 == 0
