"""The CPU's map kernel. It walks tiles of one shape: some *rows* by a *run* that is contiguous in the output.

For each tile, the inputs that do not lie along the run are *staged*: brought block by block into a buffer that fits
the first cache, in the output's order. Then one loop applies the formula to each row. Outputs that do not lie along the
run go through a buffer too.

No tile is ragged. The last along a mode steps back to overlap its neighbour, and skips what that one owns. To tell
which rows those are, a row's digits are packed into one word, each field under a guard bit that survives the
subtraction of the digit to skip to.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64, U8, U32, U64, DType
from lanewise.core.traits import Traits
from lanewise.ir import Value
from lanewise.kernels.map.cpu.blocks import Block, Ends, move_block
from lanewise.kernels.map.cpu.elements import at, elements_to_line, packed, read
from lanewise.kernels.map.cpu.stream import Run, Stream, apply_along, vector_width
from lanewise.kernels.map.cpu.tables import Table, fill_tables, local_bytes
from lanewise.kernels.map.problem import Computation

MOST_MODES = 64
KEEP = U8  # the type of the buffer that tells padding from data


class Access(NamedTuple):
    """How the kernel reaches an operand: "direct" along the run, "constant" along it, or staged by blocks."""

    dtype: DType
    way: Literal["direct", "constant"] | Block
    folds: tuple[int, ...] = ()  # the coordinate of each; such an operand goes element by element
    is_bounded: bool = False  # likewise, and each element is first checked against the bounds

    @property
    def has_coordinates(self) -> bool:
        return bool(self.folds) or self.is_bounded


@dataclass(frozen=True)
class TileSpec:
    """The columns are the outputs, the inputs, if there are bounds the buffer that marks padding, and the coordinates."""

    computation: Computation
    output_count: int
    operands: tuple[Access, ...]
    coordinate_count: int = 0
    bounds: tuple[int, ...] = ()  # the coordinate of each

    def table_columns(self, column: int) -> int:
        """An entry holds offsets in the array and the buffer, an output's digits, and perhaps the coordinates."""
        return 2 + (column < self.output_count) + self.operands[column].has_coordinates * self.coordinate_count

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("map_tiles", traits) as builder:
            _Walker(self).walk()
            return builder.finish()


class RunShape(NamedTuple):
    """The run is all of the modes below one mode, and a window of that one."""

    extent: int  # of that mode
    step: int
    window: int  # the step, and a halo that lets each row's share begin and end on a cache line
    inner: int  # elements below the mode
    count: int  # type: ignore[assignment]  # of windows
    tiles_between: int  # from one window to the next
    field: int  # where the mode's digit is packed
    shift_mask: int  # where all rows are misaligned alike, the windows shift instead of having a halo
    share_mask: int  # a line's elements less one, or 0 where shares are not aligned


class Staging(NamedTuple):
    table_start: int = 0
    table_stop: int = 0
    buffer: int = 0
    column_stride: int = 0
    row_stride: int = 0


class _Place(NamedTuple):
    """Where a tile is."""

    skipped: Value  # packed digits of the rows
    window: Value  # its number along the run
    nominal: Value  # where it would start if it were not held inside the mode
    start: Value
    origins: Sequence[Value]  # one a column

    def flat(self) -> list[Value]:
        return [*self[:-1], *self.origins]  # type: ignore[list-item]


class _Walker:
    def __init__(self, spec: TileSpec) -> None:
        self.spec, count = spec, len(spec.operands)
        self.columns = count + spec.coordinate_count
        self.pointers = ir.parameters("pointers", POINTER, count)
        self.run = dict(zip(RunShape._fields, ir.parameters("run", S64, len(RunShape._fields))))
        self.staging = {
            column: dict(zip(Staging._fields, ir.parameters(f"staging{column}", S64, len(Staging._fields))))
            for column, access in enumerate(spec.operands)
            if isinstance(access.way, Block)
        }
        self.tables = {
            column: Table(staging["table_start"], staging["table_stop"], spec.table_columns(column))
            for column, staging in self.staging.items()
        }
        self.rows = Table(ir.parameter("rows", S64, 2, 0), ir.parameter("rows", S64, 2, 1), count + 1)

    def walk(self) -> None:
        fill_tables([self.rows, *self.tables.values()])
        tile_count, per_group = ir.parameters("tiles", U32, 2)
        first = ir.group_index() * per_group
        # Each tile is located one turn early, so that the one before it can prefetch for it.
        upcoming = [ir.Variable(ir.constant(0, S64)) for _ in range(4 + self.columns)]
        earlier = [ir.Variable(ir.constant(-1 << 63, S64)) for _ in range(self.columns)]
        with ir.count(first, ir.minimum(first + per_group, tile_count) + 1) as tile:
            skipped, window, nominal, start, *origins = (variable.get() for variable in upcoming)
            following = self._locate(tile)
            for variable, value in zip(upcoming, following.flat()):
                variable.set(value)
            with ir.when((tile > first) & (nominal < self.run["extent"])):
                moved = [variable.get().differs(origin) for variable, origin in zip(earlier, origins)]
                aheads = [there - here for here, there in zip(origins, following.origins)]
                self._process(_Place(skipped, window, nominal, start, origins), aheads, moved)
                for variable, origin in zip(earlier, origins):
                    variable.set(origin)

    def _locate(self, tile: Value) -> _Place:
        fields, run = 4 + self.columns, self.run
        origins = [ir.Variable(base) for base in ir.parameters("bases", S64, self.columns)]
        rest, skipped = ir.Variable(tile), ir.Variable(ir.constant(0, S64))
        with ir.count(0, ir.parameter("grid_words", S64), fields) as level:
            count, step, last, field, *strides = (
                ir.parameter("grid", S64, MOST_MODES * fields, level + place) for place in range(fields)
            )
            number = rest.get()
            rest.set(number // count.to(U32))
            nominal = (number % count.to(U32)).to(S64) * step
            start = ir.minimum(nominal, last)
            skipped.set(skipped.get() + (nominal - start) * field)
            for origin, stride in zip(origins, strides):
                origin.set(origin.get() + start * stride)
        window = (tile // run["tiles_between"].to(U32) % run["count"].to(U32)).to(S64)
        leader = self.spec.operands[0].dtype
        shift = -elements_to_line(at(self.pointers[0], origins[0].get(), leader), leader) & run["shift_mask"]
        nominal = window * run["step"] - shift
        start = ir.maximum(ir.minimum(nominal, run["extent"] - run["window"]), 0)
        strides = ir.parameters("run_strides", S64, self.columns)
        moved = [origin.get() + start * stride for origin, stride in zip(origins, strides)]
        return _Place(skipped.get(), window, nominal, start, moved)

    def _process(self, place: _Place, aheads: Sequence[Value], moved: Sequence[Value]) -> None:
        spec, guards = self.spec, ir.parameter("guards", S64)
        for column in self.staging:
            # A buffer that holds the same part of a broadcast array as before is not filled again.
            if column >= spec.output_count:
                with ir.when(None if self._depends_on_coordinates(column, moved) else moved[column]):
                    self._stage(column, place, aheads[column], moved)
        with (
            self.rows.entries() as (*offsets, digits),
            ir.when(((digits | guards) - place.skipped & guards).equal(guards)),
        ):
            self._row(place, offsets, aheads)
        skipped = place.skipped + (place.nominal - place.start) * self.run["field"]
        for column in self.staging:
            if column < spec.output_count:
                with (
                    self.tables[column].entries() as (offset, slot, digits, *coordinates),
                    ir.when(((digits | guards) - skipped & guards).equal(guards)),
                ):
                    self._unstage(
                        column, place.origins[column] + offset, slot, self._absolute(place, coordinates), aheads[column]
                    )

    def _depends_on_coordinates(self, column: int, moved: Sequence[Value]) -> bool:
        return self.spec.operands[column].has_coordinates

    def _is_keep(self, column: int) -> bool:
        return bool(self.spec.bounds) and column == len(self.spec.operands) - 1

    def _absolute(self, place: _Place, coordinates: Sequence[Value]) -> list[Value]:
        return [origin + within for origin, within in zip(place.origins[len(self.spec.operands) :], coordinates)]

    def _buffer(self, column: int, offset: Value) -> Value:
        return ir.advance(local_bytes(self.staging[column]["buffer"]), offset, self.spec.operands[column].dtype.raw)

    def _folded(self, column: int, offset: Value, coordinates: Sequence[Value]) -> Value:
        folds = self.spec.operands[column].folds
        for number, coordinate in enumerate(folds):
            start, divisor, stride = (
                ir.parameter(f"folds{column}", S64, 3 * len(folds), 3 * number + field) for field in range(3)
            )
            offset += ((coordinates[coordinate] + start).to(U64) // divisor.to(U64)).to(S64) * stride
        return offset

    def _stage(self, column: int, place: _Place, ahead: Value, moved: Sequence[Value]) -> None:
        access, staging, array = self.spec.operands[column], self.staging[column], self.pointers[column]
        assert isinstance(access.way, Block)
        needed = None
        if access.has_coordinates:
            needed = moved[column]
            for other in moved[len(self.spec.operands) :]:
                needed |= other
        with ir.when(needed), self.tables[column].entries() as (offset, slot, *within):
            coordinates, buffer = self._absolute(place, within), self._buffer(column, slot)
            offset = self._folded(column, place.origins[column] + offset, coordinates)
            inside = None
            if access.is_bounded:
                limits = ir.parameters("limits", S64, len(self.spec.bounds))
                inside = ir.all_of(coordinates[axis] < limit for axis, limit in zip(self.spec.bounds, limits))
            if inside is not None and self._is_keep(column):
                ir.store(buffer, 0, ir.select(inside, 255, 0, KEEP))
                return
            with ir.when(inside):
                ends = Ends(array, offset, staging["column_stride"], buffer, staging["row_stride"], ahead)
                move_block(access.way, access.dtype, ends)

    def _unstage(self, column: int, offset: Value, slot: Value, coordinates: Sequence[Value], ahead: Value) -> None:
        dtype, block, *_ = self.spec.operands[column]
        assert isinstance(block, Block)
        address = at(self.pointers[column], self._folded(column, offset, coordinates), dtype)
        ir.prefetch(at(address, ahead, dtype))
        ir.store(address, 0, packed(ir.load(self._buffer(column, slot), 0, dtype.raw, block.columns), dtype))

    def _row(self, place: _Place, offsets: Sequence[Value], aheads: Sequence[Value]) -> None:
        spec, run = self.spec, self.run
        runs: list[Run | Value] = []
        for column, (access, offset) in enumerate(zip(spec.operands, offsets)):
            if isinstance(access.way, Block):
                runs.append(Run(self._buffer(column, offset), access.dtype))
            elif access.way == "constant":
                runs.append(read(self.pointers[column], place.origins[column] + offset, access.dtype))
            else:
                pointer = at(self.pointers[column], place.origins[column] + offset, access.dtype)
                runs.append(Run(pointer, access.dtype, aheads[column]))
        keep = self._buffer(len(runs) - 1, offsets[-1]) if spec.bounds else None
        outputs = [output for output in runs[: spec.output_count] if isinstance(output, Run)]
        inputs = runs[spec.output_count : len(runs) - bool(spec.bounds)]

        def boundary(index: Value) -> Value:
            position, (pointer, dtype, ahead) = (index - place.start) * run["inner"], outputs[0]
            if ahead is not None:
                position += elements_to_line(at(pointer, position, dtype), dtype) & run["share_mask"]
            return position

        end = (run["extent"] - place.start) * run["inner"]
        start = ir.select(place.window.equal(0), 0, boundary(place.nominal))
        stop = ir.select(
            (place.window + 1).equal(run["count"]), end, ir.minimum(boundary(place.nominal + run["step"]), end)
        )
        types = [access.dtype for access in spec.operands]
        width = vector_width(
            spec.computation, types[spec.output_count :], types[: spec.output_count], ir.traits().vector_bytes
        )
        apply_along(Stream(spec.computation, width, inputs, outputs, keep), start, stop)
