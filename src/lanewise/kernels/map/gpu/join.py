"""Concat and split of like pieces, however narrow.

Threads walk the whole array, so its accesses are always aligned chunks. A thread keeps one place in the row and steps
down the rows. It therefore finds out once which piece each *unit* of its chunk belongs to, and from then on has a
pointer and a stride for each. A unit is the widest access that no seam cuts: 16 bytes at best, one element at worst.
Where a row is no multiple of a chunk, a few rows together are one *long row* that is.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import LOCAL_POINTER, POINTER, S32, S64, U8, U32, UNSIGNED, DType
from lanewise.core.traits import Traits
from lanewise.ir import Kernel, Value
from lanewise.kernels.map.gpu.table import Table, find_piece
from lanewise.kernels.map.gpu.walk import Grid
from lanewise.kernels.map.problem import Computation


class JoinSpec(NamedTuple):
    computation: Computation
    is_split: bool
    whole_bits: int
    piece_bits: int
    stride_type: DType
    threads: int
    capacity: int
    width: int  # elements in a chunk
    unit: int  # elements in a unit
    unroll: int
    outer_modes: int  # beyond the rows' own
    is_blocked: bool
    is_staged: bool  # the group first copies its rows of each piece into local memory

    def build(self, traits: Traits) -> Kernel:
        with ir.building("split" if self.is_split else "concat", traits, self.threads) as builder:
            _Joiner(self).run()
        return builder.finish()


def divisor_arguments(**divisors: int) -> dict[str, Sequence[int]]:
    """What `_divide` reads."""
    return {name: (divisor, *ir.reciprocal(divisor)) for name, divisor in divisors.items()}


def _divide(number: Value, name: str) -> tuple[Value, Value]:
    divisor, multiplier, shift = ir.parameters(name, U32, 3)
    quotient = ir.divide(number, multiplier, shift)
    return quotient, number - quotient * divisor


class _Cursor(NamedTuple):
    """Where some neighbouring elements are in each long row."""

    pointer: Value
    step: Value  # in bytes
    dtype: DType

    def load(self, row: Value, width: int, mask: Value | None) -> Value:
        return ir.load(self._at(row), 0, self.dtype, width, alignment=width * self.dtype.bytes, mask=mask)

    def store(self, row: Value, value: Value, mask: Value | None) -> None:
        ir.store(self._at(row), 0, value, alignment=value.width * self.dtype.bytes, mask=mask)

    def _at(self, row: Value) -> Value:
        if self.pointer.dtype is LOCAL_POINTER:
            return ir.advance(self.pointer, row.to(S32) * self.step.to(S32), U8)
        return ir.advance(self.pointer, row.to(self.step.dtype).to(S64) * self.step.to(S64), U8)


class _Unit(NamedTuple):
    cursor: _Cursor
    row: Value  # within the long row
    numbers: list[Value]
    is_data: Value | None  # false in the whole's padding


class _Joiner:
    def __init__(self, spec: JoinSpec) -> None:
        self._spec = spec
        self._rows, self._long_shift, self._chunks, self._rows_per_group = ir.parameters("sizes", U32, 4)
        # Neighbouring blocks read the same cache lines of a piece, so their groups are neighbours too.
        self._block: Value | None
        rest, self._block = _divide(ir.group_index(), "blocks") if spec.is_blocked else (ir.group_index(), None)
        rest, self._column_tile = _divide(rest, "column_tiles")
        rest, row_tile = _divide(rest, "row_tiles")
        self._start = row_tile * self._rows_per_group
        self._outer_digits = []
        for mode in range(spec.outer_modes):
            rest, digit = _divide(rest, f"outer{mode}")
            self._outer_digits.append(digit)

    def run(self) -> None:
        spec, grid = self._spec, Grid("threads")
        first_row, place = grid.split(ir.thread_index())
        chunk = self._column_tile * grid.per_row + place
        find_unit = partial(self._staged_unit, directory=self._stage()) if spec.is_staged else self._unit
        with ir.when((ir.thread_index() < grid.count) & (chunk < self._chunks)):
            column = chunk * spec.width
            whole = self._whole_cursor(column)
            units = [find_unit(column + offset) for offset in range(0, spec.width, spec.unit)]
            full_rows = (self._rows - units[-1].row + (1 << self._long_shift) - 1) >> self._long_shift
            start, step = self._start, ir.parameter("row_step", U32)
            stop = ir.minimum(start + self._rows_per_group, full_rows)
            with ir.count(start + first_row, stop, step * spec.unroll) as row:
                rows = [row + step * turn if turn else row for turn in range(spec.unroll)]
                self._move(whole, units, [(each, None if each is row else each < stop) for each in rows])
            with ir.when(first_row.equal(0) & (full_rows - start < self._rows_per_group)):
                # The array may end inside a chunk.
                for number, unit in enumerate(units[:-1]):
                    part = whole._replace(pointer=ir.advance(whole.pointer, number * spec.unit, whole.dtype))
                    with ir.when((full_rows << self._long_shift) + unit.row < self._rows):
                        self._move(part, [unit], [(full_rows, None)])

    def _whole_cursor(self, column: Value) -> _Cursor:
        spec = self._spec
        dtype = UNSIGNED[spec.whole_bits]
        row_stride, block_stride, *outer = ir.parameters("whole_strides", spec.stride_type, 2 + spec.outer_modes)
        offset = self._outer_offset(column.to(spec.stride_type), outer)
        if self._block is not None:
            offset = offset + self._block.to(spec.stride_type) * block_stride
        return self._cursor(ir.parameter("whole", POINTER), offset, row_stride, dtype)

    def _unit(self, column: Value) -> _Unit:
        spec, wide = self._spec, self._spec.stride_type
        row, column = _divide(column, "row_length")
        index, inner = _divide(column, "inner")
        is_data = None
        if self._block is not None:
            block, extent = ir.parameters("axis", U32, 2)
            index = index + self._block * block
            is_data = index < extent
        table, index = find_piece(index, spec.capacity)
        row_stride, inner_stride, axis_stride, block_stride, *outer = self._strides(table)
        dtype, offset = UNSIGNED[spec.piece_bits], row.to(wide) * row_stride + inner.to(wide) * inner_stride
        if spec.is_blocked:
            own_block, index = _divide(index, "own_block")
            offset = offset + own_block.to(wide) * block_stride
        offset = offset + index.to(wide) * axis_stride
        cursor = self._cursor(table.get("pointers", POINTER), self._outer_offset(offset, outer), row_stride, dtype)
        return _Unit(cursor, row, table.numbers(spec.computation), is_data)

    def _staged_unit(self, column: Value, directory: Value) -> _Unit:
        spec, dtype = self._spec, UNSIGNED[self._spec.piece_bits]
        row, column = _divide(column, "row_length")
        place, packed = ir.load(directory, column * 2, U32, 2, alignment=8).elements()
        length, rows_before = (packed & 0xFFFF).to(S32), (self._start << self._long_shift).to(S32)
        pointer = ir.advance(ir.launch_local_memory(), place, U8)
        cursor = self._cursor(pointer, (row.to(S32) - rows_before) * length, length, dtype)
        return _Unit(cursor, row, Table(spec.capacity, packed >> 16).numbers(spec.computation), None)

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

    def _cursor(self, pointer: Value, offset: Value, row_stride: Value, dtype: DType) -> _Cursor:
        step = (row_stride << self._long_shift.to(row_stride.dtype)) * dtype.bytes
        return _Cursor(ir.advance(pointer, offset, dtype), step, dtype)

    def _move(self, whole: _Cursor, units: Sequence[_Unit], rows: Sequence[tuple[Value, Value | None]]) -> None:
        """Load for all these rows, each with its mask, and then store."""
        size = self._spec.unit
        if self._spec.is_split:
            chunks = [whole.load(row, size * len(units), mask) for row, mask in rows]
            for (row, mask), chunk in zip(rows, chunks):
                for number, unit in enumerate(units):
                    value = self._apply(unit, chunk[number * size : (number + 1) * size])
                    unit.cursor.store(row, value, ir.all_of([mask, unit.is_data]))
            return
        loaded = [
            [unit.cursor.load(row, size, ir.all_of([mask, unit.is_data])) for unit in units] for row, mask in rows
        ]
        for (row, mask), values in zip(rows, loaded):
            whole.store(row, ir.join([self._apply(unit, value) for unit, value in zip(units, values)]), mask)

    def _apply(self, unit: _Unit, value: Value) -> Value:
        computation = self._spec.computation
        (result,) = computation.apply([value], unit.numbers)
        result = ir.fit(result, result.dtype, value.width)
        # A masked load gives zeros, which a pure move keeps.
        return result if unit.is_data is None or not computation.cost else ir.select(unit.is_data, result, 0)
