"""Concat and split of narrow pieces with dense rows, through local memory, so that both sides move in aligned chunks.

A group holds a *sheet* of the whole: some rows of some neighbouring pieces. There are so many rows that each piece's
share is whole sectors of that piece. A thread takes a chunk of a share, and trades its units with the sheet one by one.
The sheet itself moves as *lines*: one for each row, or one for all if they are contiguous. Like a stage's, they have
the misalignment that they have in the whole.
"""

from __future__ import annotations

from typing import NamedTuple

from lanewise import ir
from lanewise.blocks.addresses import Grid, strided_offset
from lanewise.blocks.swizzle import swizzled
from lanewise.blocks.tables import Table, find_piece
from lanewise.blocks.vectors import load_misaligned, load_vector, store_within_row, vector_elements
from lanewise.core.dtypes import POINTER, S32, S64, U8, U32, UNSIGNED, DType
from lanewise.core.traits import Traits
from lanewise.ir import Kernel, Value
from lanewise.ir.division import SMALL, small_reciprocal
from lanewise.kernels.copy.problem import Computation

WIDEST = SMALL // 32  # elements in a row of a piece, so that positions in 32 rows are small


def pack_length(length: int) -> int:
    """A piece's row length with its reciprocal, in one word: lanes take turns to read different arguments."""
    multiplier, shift = small_reciprocal(length)
    return (multiplier << 5 | shift) * WIDEST + length - 1


def _unpack_length(table: Table) -> tuple[Value, Value, Value]:
    """The length, and the multiplier and shift that divide by it."""
    packed = table.get("lengths", U32)
    return packed % WIDEST + 1, packed // WIDEST >> 5, packed // WIDEST & 31


class Kind(NamedTuple):
    """Pieces of one type that take one computation."""

    computation: Computation
    bits: int


class SheetSpec(NamedTuple):
    kinds: tuple[Kind, ...]
    is_split: bool
    whole_bits: int
    capacity: int
    outer_modes: int  # beyond the rows' own
    threads: int
    unit: int  # elements that no row of a piece ends among
    unroll: int
    is_shifted: bool  # the shares may start inside a chunk
    is_swizzled: bool
    is_rotated: bool  # every eighth lane starts a word later in its chunk, and so in another bank

    def build(self, traits: Traits) -> Kernel:
        with ir.building("split" if self.is_split else "concat", traits, self.threads) as builder:
            sheet = _Sheet(self)
            if self.is_split:
                sheet.move_lines()
                ir.await_copies()
                ir.barrier()
            for number in range(len(self.kinds)):
                _Trader(sheet, number).run()
            if not self.is_split:
                ir.barrier()
                sheet.move_lines()
        return builder.finish()


class _Sheet:
    """The sheet of the current group."""

    def __init__(self, spec: SheetSpec) -> None:
        self.spec, self.dtype = spec, UNSIGNED[spec.whole_bits]
        rows, height, self.pitch = ir.parameters("sizes", U32, 3)
        across, down, *self._outer_digits = ir.digits(ir.block_index(), "groups", 2 + spec.outer_modes)
        self.first_column, stop = (
            ir.parameter("cuts", U32, spec.capacity + 1, across + end, padded=True) for end in range(2)
        )
        self.columns, self.first_row = stop - self.first_column, down * height
        self.rows = ir.minimum(rows - self.first_row, height)
        self._row_bytes = ir.parameter("row_bytes", S64)
        corner = self.start(Table(), "whole", self.first_column.to(S64), self.dtype)
        self._corner = ir.advance(corner, self.first_row.to(S64) * self._row_bytes, U8)
        self.skipped = ir.address_bits(self._corner) & ir.VECTOR_BYTES - 1

    def start(self, table: Table, name: str, offset: Value, dtype: DType) -> Value:
        """An array's element that is `offset` on from the start of the sheet's outer indices."""
        modes = self.spec.outer_modes
        strides = (table.get(f"{name}_strides", S64, modes, mode) for mode in range(modes))
        offset = strided_offset(offset, self._outer_digits, strides)
        return ir.advance(table.get(name, POINTER), offset, dtype)

    def local(self, byte: Value) -> Value:
        """Chunks trade places within 128 bytes, so that the rows start in different banks."""
        if self.spec.is_swizzled:
            byte = swizzled(byte, ir.parameter("swizzle", U32))
        return ir.advance(ir.dynamic_shared_memory(), byte, U8)

    def move_lines(self) -> None:
        spec, grid, size = self.spec, Grid("lines"), self.dtype.bytes
        is_single = grid.count.equal(grid.per_row)
        lines, length = ir.select(is_single, 1, self.rows), ir.select(is_single, self.rows, 1) * self.columns * size
        with ir.count(ir.thread_index(), lines * grid.per_row, spec.threads) as item:
            line, place = grid.split(item)
            start = self.skipped + line * self.pitch
            byte = (start & -ir.VECTOR_BYTES) + place * ir.VECTOR_BYTES
            position = (byte - start).to(S32)
            pointer = ir.advance(self._corner, line.to(S64) * self._row_bytes + position.to(S64), U8)
            with ir.when(position < length.to(S32)):
                if spec.is_split:
                    ir.copy_async(self.local(byte), pointer)
                else:
                    value = ir.load(self.local(byte), 0, self.dtype, ir.VECTOR_BYTES // size, alignment=ir.VECTOR_BYTES)
                    store_within_row(pointer, value, position >> size.bit_length() - 1, length // size)


class _Chunk(NamedTuple):
    table: Table  # of its piece
    pointer: Value
    position: Value  # of its first element in the piece's share
    length: Value  # of the share, or less than any position if there is none

    @property
    def exists(self) -> Value:
        return self.position < self.length


class _Trader:
    """Moves the shares of one kind of piece to or from the sheet."""

    def __init__(self, sheet: _Sheet, number: int) -> None:
        self._sheet, self._spec, self._number = sheet, sheet.spec, number
        self._computation, bits = sheet.spec.kinds[number]
        self._dtype, self._width, self._turn = UNSIGNED[bits], vector_elements(bits), ir.thread_index() >> 3
        self._starts_early = sheet.spec.is_shifted and sheet.spec.is_split  # since stores must be aligned

    def run(self) -> None:
        spec, grid = self._spec, Grid(f"shares{self._number}")
        count = self._sheet.columns * grid.per_row
        with ir.count(ir.thread_index(), count, spec.threads * spec.unroll) as item:
            chunks = [self._chunk(grid, item + turn * spec.threads, count) for turn in range(spec.unroll)]
            loaded = [None if spec.is_split else self._load(chunk) for chunk in chunks]
            for chunk, words in zip(chunks, loaded):
                with ir.when(chunk.exists):
                    if words is None:
                        self._gather(chunk)
                    else:
                        self._scatter(chunk, words)

    def _chunk(self, grid: Grid, item: Value, count: Value) -> _Chunk:
        """A share has as many chunks for each of its columns, so an item's number tells a column of its piece."""
        sheet, (column, place) = self._sheet, grid.split(item)
        table, column = find_piece(sheet.first_column + column, self._spec.capacity)
        position = ((column * grid.per_row + place) * self._width).to(S32)
        length, _, _ = _unpack_length(table)
        start = sheet.start(table, "pointers", sheet.first_row.to(S64) * length.to(S64), self._dtype)
        if self._starts_early:
            position = position - (ir.address_bits(start) % ir.VECTOR_BYTES // self._dtype.bytes).to(S32)
        is_item = item < count
        if len(self._spec.kinds) > 1:
            is_item = is_item & table.get("kinds", U32).equal(self._number)
        length = ir.select(is_item, (sheet.rows * length).to(S32), -self._width)
        return _Chunk(table, ir.advance(start, position, self._dtype), position, length)

    def _load(self, chunk: _Chunk) -> Value:
        if not self._spec.is_shifted:
            return load_vector(chunk.pointer, ir.VECTOR_BYTES, chunk.exists, covering=True)
        stop = ir.minimum(chunk.length - chunk.position, self._width)
        return load_misaligned(chunk.pointer, self._dtype, self._width, chunk.exists, stop=stop)

    def _scatter(self, chunk: _Chunk, words: Value) -> None:
        if self._spec.is_rotated:
            words = _rotated(words, self._turn)
        value, unit = self._apply(chunk, words.bits_as(self._dtype)), self._spec.unit
        for number, pointer in enumerate(self._units(chunk)):
            ir.store(pointer, 0, value[number * unit : (number + 1) * unit], alignment=unit * value.dtype.bytes)

    def _gather(self, chunk: _Chunk) -> None:
        dtype, unit = self._sheet.dtype, self._spec.unit
        units = [ir.load(pointer, 0, dtype, unit, alignment=unit * dtype.bytes) for pointer in self._units(chunk)]
        value = self._apply(chunk, ir.join(units))
        if self._spec.is_rotated:
            value = _rotated(value.bits_as(U32), -self._turn).bits_as(value.dtype)
        store_within_row(chunk.pointer, value, chunk.position, chunk.length.to(U32))

    def _units(self, chunk: _Chunk) -> list[Value]:
        """Where the chunk's units lie in the sheet."""
        sheet, size, (length, multiplier, shift) = self._sheet, self._sheet.dtype.bytes, _unpack_length(chunk.table)
        position, places = chunk.position.to(U32), ir.vector(range(0, self._width, self._spec.unit), U32)
        if self._spec.is_rotated:
            places = ir.join([(self._turn + word & 3) * 4 + place for word in range(4) for place in range(4)])
        if self._starts_early:  # the chunk may hang out of the sheet at either end
            places = ir.minimum(position + places, chunk.length.to(U32) - self._spec.unit)
            position = ir.constant(0, U32)
        rows = position * multiplier + places * multiplier >> shift
        first = sheet.skipped + (chunk.table.get("piece_starts", U32) - sheet.first_column + position) * size
        return [sheet.local(byte) for byte in (rows * (sheet.pitch - length * size) + first + places * size).elements()]

    def _apply(self, chunk: _Chunk, value: Value) -> Value:
        numbers = chunk.table.numbers(self._computation.number_types, f"number{self._number}_")
        (result,) = self._computation.apply([value], numbers)
        return ir.fit(result, result.dtype, value.width)


def _rotated(words: Value, by: Value) -> Value:
    """Four words, from the one at `by` modulo 4 on."""
    for step in (1, 2):
        words = ir.select((by & step).differs(0), ir.join([words[step:], words[:step]]), words)
    return words
