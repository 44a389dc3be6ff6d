"""Concat and split of like pieces in any layout, however narrow, with no shared memory.

Threads walk the whole, so its accesses are aligned and coalesced. A thread keeps one vector of the row and steps down
the rows. So it searches once for the piece of each *unit* of its vector, and from then on has a pointer and a stride
for each. A unit is the widest access that no boundary cuts. For f32 pieces that are 3 and 5 wide, it is one element:

    thread      0     1     2     3
    row 0      a a | a b | b b | b b       thread 1 keeps a pointer into a, and one into b
    row 1      a a | a b | b b | b b

Where units would be small but pieces are not, a vector is *spliced* from misaligned loads of two pieces instead.
Where a row is no multiple of a vector, a few rows together are one *long row* that is. Where the rows are few and an
outer mode has more, they are fused into one row, and the thread steps down that mode.
"""

from __future__ import annotations

from typing import NamedTuple

from lanewise import ir
from lanewise.blocks.addresses import Grid, strided_offset
from lanewise.core.dtypes import POINTER, S32, U32, UNSIGNED, DType
from lanewise.core.traits import Traits
from lanewise.ir import Kernel, Value
from lanewise.kernels.concat.gpu.direct_moves import Cursor, Splice, Unit, Units
from lanewise.kernels.concat.gpu.direct_search import Axis, Place
from lanewise.problem.maps import Computation


class DirectSpec(NamedTuple):
    computation: Computation
    is_split: bool
    whole_bits: int
    piece_bits: int
    threads: int
    stride_type: DType
    outer_modes: int  # beyond the rows' own
    is_blocked: bool
    fused: int  # the modes that lengthen a row
    capacity: int
    width: int  # elements in a vector
    unit: int  # elements in a unit
    unroll: int
    is_spliced: bool

    def build(self, traits: Traits) -> Kernel:
        with ir.building("split" if self.is_split else "concat", traits, self.threads) as builder:
            _Thread(self).run()
        return builder.finish()


class _Thread:
    def __init__(self, spec: DirectSpec) -> None:
        self._spec = spec
        self._rows, self._long_shift, self._vectors, self._rows_per_block = ir.parameters("sizes", U32, 4)
        # Neighbouring layout blocks read the same cache lines of a piece, so their thread blocks are neighbours too.
        digits = ir.digits(ir.block_index(), "blocks", spec.is_blocked + 3 + spec.outer_modes)
        self._layout_block = digits.pop(0) if spec.is_blocked else None
        self._column_tile, row_tile, *self._outer_digits, _ = digits
        self._axis = Axis(spec.capacity, spec.fused, self._layout_block)
        self._start = row_tile * self._rows_per_block

    def run(self) -> None:
        spec, grid = self._spec, Grid("threads")
        first_row, place = grid.split(ir.thread_index())
        vector = self._column_tile * grid.per_row + place
        with ir.when((ir.thread_index() < grid.count) & (vector < self._vectors)):
            column = vector * spec.width
            whole, parts = self._whole_cursor(column), self._parts(column)
            full_rows = (self._rows - parts.last_row + (1 << self._long_shift) - 1) >> self._long_shift
            start, step = self._start, ir.parameter("row_step", U32)
            stop = ir.minimum(start + self._rows_per_block, full_rows)
            with ir.count(start + first_row, stop, step * spec.unroll) as row:
                rows = [row + step * turn if turn else row for turn in range(spec.unroll)]
                parts.move(whole, [(each, None if each is row else each < stop) for each in rows])
            with ir.when(first_row.equal(0) & (full_rows - start < self._rows_per_block)):
                parts.move_last(whole, full_rows, self._rows - (full_rows << self._long_shift))

    def _parts(self, column: Value) -> Units | Splice:
        spec = self._spec
        if spec.is_spliced:
            return self._splice(self._axis.place(column))
        units = [self._unit(self._axis.place(column + offset)) for offset in range(0, spec.width, spec.unit)]
        return Units(spec.computation, spec.is_split, spec.unit, units)

    def _whole_cursor(self, column: Value) -> Cursor:
        spec = self._spec
        dtype = UNSIGNED[spec.whole_bits]
        row_stride, block_stride, *outer = ir.parameters("whole_strides", spec.stride_type, 2 + spec.outer_modes)
        offset = strided_offset(column.to(spec.stride_type), self._outer_digits, outer)
        if self._layout_block is not None:
            offset = offset + self._layout_block.to(spec.stride_type) * block_stride
        return self._cursor(ir.parameter("whole", POINTER), offset, row_stride, dtype)

    def _unit(self, place: Place) -> Unit:
        is_data = None if self._layout_block is None else self._axis.holds(place)
        return Unit(
            self._piece_cursor(place), place.row, place.table.numbers(self._spec.computation.number_types), is_data
        )

    def _splice(self, place: Place) -> Splice:
        spec = self._spec
        boundary, later = self._axis.boundary_after(place, spec.width)
        early, late = self._piece_cursor(place), self._piece_cursor(later).advanced(-boundary.to(S32))
        return Splice(spec.computation, spec.width, early, late, boundary, place.row, later.row)

    def _piece_cursor(self, place: Place) -> Cursor:
        spec, wide, index = self._spec, self._spec.stride_type, place.own_index
        count = 4 + spec.outer_modes + spec.fused
        row_stride, block_stride, *others = (
            place.table.get("piece_strides", wide, count, field) for field in range(count)
        )
        inner_stride, axis_stride, *fused_strides = others[spec.outer_modes :]
        offset = place.row.to(wide) * row_stride + place.inner.to(wide) * inner_stride
        offset = strided_offset(offset, place.fused, fused_strides)
        if spec.is_blocked:
            index, own_block = ir.digits(index, "own_block")
            offset = offset + own_block.to(wide) * block_stride
        offset = strided_offset(offset + index.to(wide) * axis_stride, self._outer_digits, others)
        return self._cursor(place.table.get("pointers", POINTER), offset, row_stride, UNSIGNED[spec.piece_bits])

    def _cursor(self, pointer: Value, offset: Value, row_stride: Value, dtype: DType) -> Cursor:
        step = (row_stride << self._long_shift.to(row_stride.dtype)) * dtype.bytes
        return Cursor(ir.advance(pointer, offset, dtype), step, dtype)
