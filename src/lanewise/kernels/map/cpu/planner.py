"""From a problem to launches of the tile kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from lanewise.core.dtypes import DType
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import Traits
from lanewise.ir import Address, Entry, Launch, Number, Value
from lanewise.kernels.map.cpu.blocks import Block, Cover, choose_cover
from lanewise.kernels.map.cpu.elements import line_elements
from lanewise.kernels.map.cpu.kernel import KEEP, Access, RunShape, Staging, TileSpec
from lanewise.kernels.map.cpu.tables import Level, LocalMemory
from lanewise.kernels.map.cpu.tiling import LONG_RUN_BYTES, choose_tiling, lies_along
from lanewise.kernels.map.problem import Computation, Problem
from lanewise.kernels.map.space import Mode, Space, normalise

STREAMING_BYTES = 6 << 20
GROUP_BYTES = 512 << 10
_SPLIT_ELEMENTS = 1 << 15
_MOST_BOX_ELEMENTS = 1024
_VECTOR_SLACK = 128


def plan_launches(problem: Problem, traits: Traits) -> list[Launch]:
    launches = []
    for part in _with_like_outputs(problem):
        whole = normalise([*part.outputs, *part.inputs])
        is_streaming = part.outputs[0].dtype.byte_count(whole.size) * len(part.outputs) >= STREAMING_BYTES
        launches += [_Plan(part, space, is_streaming, traits).launch() for space in _interior_and_edges(whole)]
    return launches


class _Chosen(NamedTuple):
    """Some outputs of a computation. The compiler drops what only the others need."""

    whole: Computation
    places: tuple[int, ...]

    @property
    def number_types(self) -> tuple[DType, ...]:
        return self.whole.number_types

    @property
    def cost(self) -> int:
        return self.whole.cost

    def apply(self, inputs: Sequence[Value], numbers: Sequence[Value]) -> list[Value]:
        results = self.whole.apply(inputs, numbers)
        return [results[place] for place in self.places]


def _with_like_outputs(problem: Problem) -> list[Problem]:
    """Outputs that lie differently would be scattered; reading the inputs again for each layout is quicker."""
    layouts: dict[object, list[int]] = {}
    for place, view in enumerate(problem.outputs):
        layouts.setdefault((view.digits, view.starts), []).append(place)
    # An output that lies like an input may be that input, so it is written last. Only one layout can be.
    read = {(view.digits, view.starts) for view in problem.inputs}
    if len(layouts) == 1 or len(read & layouts.keys()) > 1:
        return [problem]
    return [
        problem._replace(
            computation=_Chosen(problem.computation, tuple(places)), outputs=tuple(problem.outputs[p] for p in places)
        )
        for _, places in sorted(layouts.items(), key=lambda item: item[0] in read)
    ]


def _interior_and_edges(space: Space) -> Iterator[Space]:
    """Cut a padded axis before its last block, so that the blocks in front of that need no bound."""
    for bound in space.bounds if space.size >= _SPLIT_ELEMENTS else ():
        column = bound.coordinate
        places = [place for place, mode in enumerate(space.modes) if mode.strides[column]]
        if len(places) < 2 or space.bases[column] or any(space.modes[place].strides[column] < 0 for place in places):
            continue
        place = max(places, key=lambda place: space.modes[place].strides[column])
        inside = bound.limit // space.modes[place].strides[column]
        if inside:
            interior = _part(space, place, 0, inside)
            yield from _interior_and_edges(interior._replace(bounds=tuple(set(space.bounds) - {bound})))
            yield from _interior_and_edges(_part(space, place, inside, space.modes[place].extent))
            return
    yield space


def _part(space: Space, place: int, start: int, stop: int) -> Space:
    strides = space.modes[place].strides
    kept = (Mode(stop - start, strides),) if stop - start > 1 else ()
    bases = tuple([base + start * stride for base, stride in zip(space.bases, strides)])
    return space._replace(modes=(*space.modes[:place], *kept, *space.modes[place + 1 :]), bases=bases)


def _box_of_data(space: Space) -> dict[int, int] | None:
    """If the bounds only shorten some short modes, their extents without padding."""
    box = {}
    for column, limit in space.bounds:
        places = [place for place, mode in enumerate(space.modes) if mode.strides[column]]
        if len(places) != 1 or space.modes[places[0]].strides[column] != 1 or limit <= space.bases[column]:
            return None
        box[places[0]] = min(limit - space.bases[column], space.modes[places[0]].extent)
    return box if prod([space.modes[place].extent for place in box]) <= _MOST_BOX_ELEMENTS else None


class _Detail(NamedTuple):
    space: Space
    extents: Sequence[int]
    operands: Sequence[Access]
    is_streaming: bool

    def __str__(self) -> str:
        ways = ", ".join(str(access.way) for access in self.operands)
        tile = "x".join(map(str, self.extents))
        return f"modes {self.space}; tile {tile}; operands {ways}{'; streaming stores' * self.is_streaming}"


class _Plan:
    """The choices for one launch, each made from those before it."""

    def __init__(self, problem: Problem, space: Space, is_streaming: bool, traits: Traits) -> None:
        self.problem, self.space, self.traits = problem, space, traits
        self.views = views = (*problem.outputs, *problem.inputs)
        self.outputs, self.dtypes = len(problem.outputs), [view.dtype for view in views]
        self.box = _box_of_data(space)
        self.folded = {fold.column for fold in space.folds}
        self.tiling = choose_tiling(space.modes, self.dtypes, self.folded, self.box or ())
        used = {bound.coordinate for bound in space.bounds} | {fold.coordinate for fold in space.folds}
        self.coordinates = sorted(used)
        self.ways = [self._way(column) for column in range(len(views))]
        self.is_streaming = is_streaming and self._may_stream()
        self.extents, self.memory = list(self.tiling.extents), LocalMemory()
        self.arguments: dict[str, Sequence[Entry]] = {}

    def _way(self, column: int) -> str:
        modes = self.space.modes
        run, is_input = modes[: self.tiling.run + 1], column >= self.outputs
        if column in self.folded or (is_input and self._meets_padding(column)):
            return "staged"
        if is_input and not any([mode.strides[column] for mode in run]):
            return "constant"
        return "direct" if lies_along(run, column) and not (is_input and self.dtypes[column].bits == 4) else "staged"

    def _meets_padding(self, column: int) -> bool:
        return any(
            mode.strides[column] and mode.strides[bound.coordinate] if self.box else True
            for bound in self.space.bounds
            for mode in self.space.modes
        )

    def _may_stream(self) -> bool:
        return (
            all(way == "direct" for way in self.ways[: self.outputs])
            and all(dtype.bits > 4 for dtype in self.dtypes[1 : self.outputs])
            and self.views[0].misalignment % self.dtypes[0].bytes == 0
        )

    def _columns(self, values: Sequence[int]) -> list[int]:
        """From a value for each of the space's columns to one for each of the kernel's."""
        keep = [0] if self.space.bounds else []
        return [*values[: len(self.views)], *keep, *[values[column] for column in self.coordinates]]

    def _shape_run(self) -> RunShape:
        modes, run = self.space.modes, self.tiling.run
        extent, step, inner = modes[run].extent, self.extents[run], prod(self.extents[:run])
        line, is_short = line_elements(self.dtypes[0]), step * inner * self.dtypes[0].bytes < 4 * LONG_RUN_BYTES
        shape = RunShape(extent, step, step, inner, ceil_divide(extent, step), 1, 0, 0, 0)
        if not self.is_streaming:
            return shape
        if step == extent:
            self.is_streaming = step * inner * self.dtypes[0].bytes >= LONG_RUN_BYTES
            return shape
        if run == 0 and step % line == 0 and not any([mode.strides[0] % line for mode in modes[1:]]):
            return shape._replace(count=ceil_divide(extent + line - 1, step), shift_mask=line - 1)
        if is_short or "staged" not in self.ways:
            halo = ceil_divide(line, inner)
            self.extents[run] = window = min(step + halo, extent)
            return shape._replace(window=window, count=max(ceil_divide(extent - halo, step), 1), share_mask=line - 1)
        return shape

    def _pack_digits(self) -> None:
        """A field for each mode whose last tile overlaps."""
        self.fields, guards, bit = [], 0, 1
        for mode, extent in zip(self.space.modes, self.extents):
            self.fields.append(bit if mode.extent % extent else 0)
            if self.fields[-1]:
                bit <<= (extent - 1).bit_length()
                guards, bit = guards | bit, bit << 1
        self.arguments["guards"] = (guards,)

    def _lay_grid(self, shape: RunShape) -> int:
        """Order the tiles, and count them."""
        modes, run, guide = self.space.modes, self.tiling.run, self.tiling.guide
        cut = [place for place, mode in enumerate(modes) if place == run or self.extents[place] < mode.extent]
        if guide:
            cut.sort(key=lambda place: abs(modes[place].strides[guide]) or 1 << 63)
        grid: list[int] = []
        tiles = 1
        for place in cut:
            (extent, strides), step = modes[place], self.extents[place]
            if place == run:
                shape, count = shape._replace(tiles_between=tiles, field=self.fields[run]), shape.count
                grid += (count, 0, 0, 0, *self._columns(strides))
            else:
                count = ceil_divide(extent, step)
                grid += (count, step, extent - step, self.fields[place], *self._columns(strides))
            tiles *= count
        self.arguments.update(grid=grid, grid_words=(len(grid),), run=shape)
        self.arguments.update(bases=self._columns(self.space.bases), run_strides=self._columns(modes[run].strides))
        return tiles

    def _stage(self, column: int, strides: Sequence[int], access: Access) -> tuple[Access, list[int]]:
        """Give an operand its buffer and table. Returns its access, and each mode's stride in the buffer."""
        modes, run, is_output = self.space.modes, self.tiling.run, column < self.outputs
        levels: list[Level] = []
        slots, size = [], 1
        for place, extent in enumerate(self.extents):
            coordinates = [modes[place].strides[other] for other in self.coordinates] if access.has_coordinates else []
            if place == run + 1 and size * access.dtype.bytes % 512 == 0:
                size += line_elements(access.dtype.raw)  # or the rows of a block would share a few sets of the cache
            is_repeated = place > run and not strides[place] and not any(coordinates) and not is_output
            slots.append(0 if is_repeated else size)
            size *= 1 if is_repeated else extent
            if self.box and not is_output and not access.is_bounded:
                extent = self.box.get(place, extent)
            if extent > 1 and not is_repeated:
                digits = [self.fields[place]] if is_output else []
                _append_level(levels, Level(extent, 1, [strides[place], slots[-1], *digits, *coordinates]))
        cover = self._cover(column, levels, access)
        columns = 2 + is_output + access.has_coordinates * len(self.coordinates)
        table = self.memory.add_table(cover.levels, columns)
        buffer = self.memory.reserve((size + _VECTOR_SLACK) * access.dtype.bytes)
        self.arguments[f"staging{column}"] = Staging(*table, buffer, cover.column_stride, cover.row_stride)
        return access._replace(way=cover.block), slots

    def _cover(self, column: int, levels: list[Level], access: Access) -> Cover:
        if column >= self.outputs and not access.has_coordinates:
            is_even = access.dtype.bits == 4 and self._is_even(column) and not self.box
            return choose_cover(levels, access.dtype, is_even, self.traits)
        columns = 2 if column < self.outputs and access.dtype.bits == 4 else 1
        if not access.has_coordinates and levels and levels[0].strides == [1, 1, 0]:
            columns = choose_cover(levels[:1], access.dtype, True, self.traits).block.columns
        return Cover(Block(columns), [level._replace(block=columns) for level in levels[:1]] + levels[1:])

    def _is_even(self, column: int) -> bool:
        """Whether every tile holds whole bytes of a 4-bit input."""
        odd = [place for place, mode in enumerate(self.space.modes) if mode.strides[column] % 2]
        if (
            len(odd) != 1
            or self.space.bases[column] % 2
            or (
                odd[0] == self.tiling.run
                and self.is_streaming
                and self.views[0].misalignment % (2 * self.dtypes[0].bytes)
            )
        ):
            return False
        return self.space.modes[odd[0]].extent % 2 == self.extents[odd[0]] % 2 == 0

    def _operands(self) -> list[Access]:
        space, run = self.space, self.tiling.run
        operands, row_strides = [], []
        for column, (dtype, way) in enumerate(zip(self.dtypes, self.ways)):
            strides = [mode.strides[column] for mode in space.modes]
            access = Access(dtype if dtype.bits == 4 else dtype.raw, "direct" if way == "direct" else "constant")
            if way == "staged":
                folds = [fold for fold in space.folds if fold.column == column]
                self.arguments[f"folds{column}"] = [number for fold in folds for number in fold[2:]]
                places = tuple([self.coordinates.index(fold.coordinate) for fold in folds])
                is_bounded = column >= self.outputs and self.box is None
                access, strides = self._stage(column, strides, access._replace(folds=places, is_bounded=is_bounded))
            operands.append(access)
            row_strides.append(strides)
        if space.bounds:
            access, strides = self._stage(len(operands), [0] * len(space.modes), Access(KEEP, Block(), (), True))
            operands.append(access)
            row_strides.append(strides)
        rows = [Level(extent, 1, strides) for extent, *strides in zip(self.extents, *row_strides, self.fields)]
        self.arguments["rows"] = self.memory.add_table(rows[run + 1 :], len(operands) + 1)
        return operands

    def launch(self) -> Launch:
        problem, space, arguments = self.problem, self.space, self.arguments
        shape = self._shape_run()
        self._pack_digits()
        tiles, operands = self._lay_grid(shape), self._operands()
        bounds = tuple([self.coordinates.index(bound.coordinate) for bound in space.bounds])
        spec = TileSpec(problem.computation, self.outputs, tuple(operands), len(self.coordinates), bounds)

        gathers = sum([access.way == Block() for access in operands])
        traffic = sum([dtype.bytes for dtype in self.dtypes])
        work = space.size * (traffic + 8 * gathers + problem.computation.cost // 2)
        per_group = ceil_divide(tiles, max(work // GROUP_BYTES, 1))
        arguments.update(
            self.memory.arguments, tiles=(tiles, per_group), limits=[bound.limit for bound in space.bounds]
        )
        arguments["pointers"] = [Address(view.slot) for view in self.views]
        arguments["line_mask"] = (line_elements(self.dtypes[0]) - 1 if self.is_streaming else 0,)
        for place, position in enumerate(problem.numbers):
            arguments[f"number{place}"] = (Number(position),)
        detail = _Detail(space, self.extents, operands[: len(self.views)], self.is_streaming)
        return Launch(spec, ceil_divide(tiles, per_group), arguments, self.memory.size, work, detail)


def _append_level(levels: list[Level], level: Level) -> None:
    """A level that continues the one before it in every column joins that one."""
    if levels and level.strides == [stride * levels[-1].extent for stride in levels[-1].strides]:
        levels[-1] = levels[-1]._replace(extent=levels[-1].extent * level.extent)
    else:
        levels.append(level)
