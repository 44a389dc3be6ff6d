"""Concat and split of like pieces, however narrow.

Threads walk the whole array, so its accesses are always aligned chunks. A thread keeps one place in the row and steps
down the rows. It therefore finds out once which piece each *unit* of its chunk belongs to, and from then on has a
pointer and a stride for each. A unit is the widest access that no seam cuts: 16 bytes at best, one element at worst.
Where units would be small but pieces are not, the chunk is *spliced* from misaligned chunks of two pieces instead.
Where a row is no multiple of a chunk, a few rows together are one *long row* that is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from lanewise import ir
from lanewise.core.dtypes import POINTER, S32, U8, U32, UNSIGNED, DType
from lanewise.core.traits import Traits
from lanewise.ir import Kernel, Value
from lanewise.kernels.map.gpu.join_parts import Cursor, Splice, Unit, Units
from lanewise.kernels.map.gpu.table import Table, find_piece
from lanewise.kernels.map.gpu.walk import Grid
from lanewise.kernels.map.problem import Computation

# How a chunk's elements are fetched: in units, from where they lie or from the group's copy of its rows in local
# memory; or as misaligned chunks of the two pieces that it can meet.
Reading = Literal["direct", "staged", "spliced"]


class JoinSpec(NamedTuple):
    computation: Computation
    is_split: bool
    whole_bits: int
    piece_bits: int
    stride_type: DType
    capacity: int
    outer_modes: int  # beyond the rows' own
    is_blocked: bool
    reading: Reading
    threads: int
    width: int  # elements in a chunk
    unit: int  # elements in a unit
    unroll: int

    def build(self, traits: Traits) -> Kernel:
        with ir.building("split" if self.is_split else "concat", traits, self.threads) as builder:
            _Joiner(self).run()
        return builder.finish()


class _Joiner:
    def __init__(self, spec: JoinSpec) -> None:
        self._spec = spec
        self._rows, self._long_shift, self._chunks, self._rows_per_group = ir.parameters("sizes", U32, 4)
        # Neighbouring blocks read the same cache lines of a piece, so their groups are neighbours too.
        digits = ir.digits(ir.group_index(), "groups", spec.is_blocked + 3 + spec.outer_modes)
        self._block = digits.pop(0) if spec.is_blocked else None
        self._column_tile, row_tile, *self._outer_digits, _ = digits
        self._start = row_tile * self._rows_per_group

    def run(self) -> None:
        spec, grid = self._spec, Grid("threads")
        first_row, place = grid.split(ir.thread_index())
        chunk = self._column_tile * grid.per_row + place
        directory = self._stage() if spec.reading == "staged" else None
        with ir.when((ir.thread_index() < grid.count) & (chunk < self._chunks)):
            column = chunk * spec.width
            whole, parts = self._whole_cursor(column), self._parts(column, directory)
            full_rows = (self._rows - parts.last_row + (1 << self._long_shift) - 1) >> self._long_shift
            start, step = self._start, ir.parameter("row_step", U32)
            stop = ir.minimum(start + self._rows_per_group, full_rows)
            with ir.count(start + first_row, stop, step * spec.unroll) as row:
                rows = [row + step * turn if turn else row for turn in range(spec.unroll)]
                parts.move(whole, [(each, None if each is row else each < stop) for each in rows])
            with ir.when(first_row.equal(0) & (full_rows - start < self._rows_per_group)):
                parts.move_last(whole, full_rows, self._rows - (full_rows << self._long_shift))

    def _parts(self, column: Value, directory: Value | None) -> Units | Splice:
        spec = self._spec
        if spec.reading == "spliced":
            return self._splice(column)
        columns = [column + offset for offset in range(0, spec.width, spec.unit)]
        units = [self._unit(each) if directory is None else self._staged_unit(each, directory) for each in columns]
        return Units(spec.computation, spec.is_split, spec.unit, units)

    def _whole_cursor(self, column: Value) -> Cursor:
        spec = self._spec
        dtype = UNSIGNED[spec.whole_bits]
        row_stride, block_stride, *outer = ir.parameters("whole_strides", spec.stride_type, 2 + spec.outer_modes)
        offset = self._outer_offset(column.to(spec.stride_type), outer)
        if self._block is not None:
            offset = offset + self._block.to(spec.stride_type) * block_stride
        return self._cursor(ir.parameter("whole", POINTER), offset, row_stride, dtype)

    def _unit(self, column: Value) -> Unit:
        column, row = ir.digits(column, "row_length")
        inner, index = ir.digits(column, "inner")
        is_data = None
        if self._block is not None:
            block, extent = ir.parameters("axis", U32, 2)
            index = index + self._block * block
            is_data = index < extent
        table, index = find_piece(index, self._spec.capacity)
        return Unit(self._piece_cursor(table, row, index, inner), row, table.numbers(self._spec.computation), is_data)

    def _splice(self, column: Value) -> Splice:
        spec, zero = self._spec, ir.constant(0, U32)
        column, row = ir.digits(column, "row_length")
        inner, index = ir.digits(column, "inner")
        table, own_index = find_piece(index, spec.capacity)
        wraps = ir.parameter("pieces", U32).equal(table.piece + 1)
        following = Table(spec.capacity, ir.select(wraps, 0, table.piece + 1))
        end = ir.select(wraps, ir.parameter("axis", U32, 2, 1), following.get("piece_starts", U32))
        seam = ir.minimum(end * ir.parameter("inner", U32, 3) - column, spec.width)
        last_row = row + (wraps & (seam < spec.width)).to(U32)
        early = self._piece_cursor(table, row, own_index, inner)
        late = self._piece_cursor(following, last_row, zero, zero).advanced(-seam.to(S32))
        return Splice(spec.computation, spec.width, early, late, seam, row, last_row)

    def _piece_cursor(self, table: Table, row: Value, index: Value, inner: Value) -> Cursor:
        spec, wide = self._spec, self._spec.stride_type
        row_stride, inner_stride, axis_stride, block_stride, *outer = self._strides(table)
        offset = row.to(wide) * row_stride + inner.to(wide) * inner_stride
        if spec.is_blocked:
            index, own_block = ir.digits(index, "own_block")
            offset = offset + own_block.to(wide) * block_stride
        offset = self._outer_offset(offset + index.to(wide) * axis_stride, outer)
        return self._cursor(table.get("pointers", POINTER), offset, row_stride, UNSIGNED[spec.piece_bits])

    def _staged_unit(self, column: Value, directory: Value) -> Unit:
        spec, dtype = self._spec, UNSIGNED[self._spec.piece_bits]
        column, row = ir.digits(column, "row_length")
        place, packed = ir.load(directory, column * 2, U32, 2, alignment=8).elements()
        length, rows_before = (packed & 0xFFFF).to(S32), (self._start << self._long_shift).to(S32)
        pointer = ir.advance(ir.launch_local_memory(), place, U8)
        cursor = self._cursor(pointer, (row.to(S32) - rows_before) * length, length, dtype)
        return Unit(cursor, row, Table(spec.capacity, packed >> 16).numbers(spec.computation), None)

    def _strides(self, table: Table) -> list[Value]:
        count = 4 + self._spec.outer_modes
        return [table.get("piece_strides", self._spec.stride_type, count, field) for field in range(count)]

    def _stage(self) -> Value:
        """Copy the group's rows of each piece to local memory, where short rows cost no look-ups in the cache.

        Gives a directory with two words for each column: where its first element is, and its piece with that one's
        length. Threads that searched the arguments instead would take turns: those are read an address at a time.
        """
        spec, lanes, dtype = self._spec, ir.traits().lanes, UNSIGNED[self._spec.piece_bits]
        directory, first_row = ir.local_memory(spec.threads * 8), self._start << self._long_shift
        rows = ir.minimum(self._rows - first_row, self._rows_per_group << self._long_shift)
        with ir.count(ir.thread_index() // lanes, ir.parameter("pieces", U32), spec.threads // lanes) as piece:
            table = Table(spec.capacity, piece)
            row_stride, _, _, _, *outer = self._strides(table)
            offset = self._outer_offset(first_row.to(row_stride.dtype) * row_stride, outer)
            source, length = ir.advance(table.get("pointers", POINTER), offset, dtype), row_stride.to(U32)
            skipped = ir.address_bits(source) & ir.CHUNK_BYTES - 1
            place = table.get("local_starts", U32) + skipped
            first = (ir.lane_index() * ir.CHUNK_BYTES - skipped).to(S32)
            with ir.count(first, (rows * length * dtype.bytes).to(S32), lanes * ir.CHUNK_BYTES) as byte:
                ir.copy_chunk(
                    ir.advance(ir.launch_local_memory(), place.to(S32) + byte, U8), ir.advance(source, byte, U8)
                )
            first_column = table.get("piece_starts", U32) * ir.parameter("inner", U32, 3)
            with ir.count(ir.lane_index(), length, lanes) as column:
                entry = ir.join([place + column * dtype.bytes, piece << 16 | length])
                ir.store(directory, (first_column + column) * 2, entry, alignment=8)
        ir.await_copies()
        ir.barrier()
        return directory

    def _outer_offset(self, offset: Value, strides: Sequence[Value]) -> Value:
        for digit, stride in zip(self._outer_digits, strides):
            offset = offset + digit.to(offset.dtype) * stride
        return offset

    def _cursor(self, pointer: Value, offset: Value, row_stride: Value, dtype: DType) -> Cursor:
        step = (row_stride << self._long_shift.to(row_stride.dtype)) * dtype.bytes
        return Cursor(ir.advance(pointer, offset, dtype), step, dtype)
