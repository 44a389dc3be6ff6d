"""Concat and split of dense, narrow pieces, through local memory, so that both sides move in aligned chunks.

A group holds a *sheet* of the whole: some rows of some neighbouring pieces. There are so many rows that each piece's
share is whole sectors of that piece. A thread takes a chunk of a share, and trades its units with the sheet one by one.
The sheet itself moves as *lines*: one for each row, or one for all if they are contiguous. Like a stage's, they have
the misalignment that they have in the whole.
"""

from __future__ import annotations

from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import POINTER, S32, S64, U8, U32, UNSIGNED
from lanewise.core.traits import Traits
from lanewise.ir import Kernel, Value
from lanewise.ir.division import SMALL, small_reciprocal
from lanewise.kernels.map.gpu.access import chunk_elements
from lanewise.kernels.map.gpu.packing import load_chunk, load_shifted
from lanewise.kernels.map.gpu.table import Table, find_piece
from lanewise.kernels.map.gpu.walk import Grid
from lanewise.kernels.map.problem import Computation

WIDEST = SMALL // 32  # elements in a row of a piece, so that positions in 32 rows are small


def pack_length(length: int) -> int:
    """A piece's row length with its reciprocal, in one word: lanes take turns to read different arguments."""
    multiplier, shift = small_reciprocal(length)
    return (multiplier << 5 | shift) * WIDEST + length - 1


class SheetSpec(NamedTuple):
    computation: Computation
    is_split: bool
    whole_bits: int
    piece_bits: int
    capacity: int
    threads: int
    unit: int  # elements that no row of a piece ends among
    unroll: int
    is_shifted: bool  # the pieces may start inside a chunk
    is_swizzled: bool
    is_rotated: bool  # every eighth lane starts a word later in its chunk, and so in another bank

    def build(self, traits: Traits) -> Kernel:
        with ir.building("split" if self.is_split else "concat", traits, self.threads) as builder:
            sheet = _Sheet(self)
            if self.is_split:
                sheet.move_lines()
                ir.await_copies()
                ir.barrier()
                sheet.move_shares()
            else:
                sheet.move_shares()
                ir.barrier()
                sheet.move_lines()
        return builder.finish()


class _Share(NamedTuple):
    """A chunk of a piece."""

    table: Table
    pointer: Value
    position: Value  # of its first element in the piece's share
    length: Value  # of the share, or less than any position if there is none

    @property
    def exists(self) -> Value:
        return self.position < self.length


class _Sheet:
    def __init__(self, spec: SheetSpec) -> None:
        self._spec, self._whole, self._piece = spec, UNSIGNED[spec.whole_bits], UNSIGNED[spec.piece_bits]
        self._width, self._turn = chunk_elements(spec.piece_bits), ir.thread_index() >> 3
        rows, most_rows, self._pitch = ir.parameters("sizes", U32, 3)
        across, down = ir.digits(ir.group_index(), "groups")
        self._first_column, stop = (ir.parameter("cuts", U32, spec.capacity + 1, across + end) for end in range(2))
        self._columns, self._first_row = stop - self._first_column, down * most_rows
        self._rows = ir.minimum(rows - self._first_row, most_rows)
        self._row_bytes = ir.parameter("row_bytes", S64)
        corner = ir.advance(ir.parameter("whole", POINTER), self._first_column, self._whole)
        self._corner = ir.advance(corner, self._first_row.to(S64) * self._row_bytes, U8)
        self._skipped = ir.address_bits(self._corner) & ir.CHUNK_BYTES - 1

    def move_lines(self) -> None:
        spec, grid, size = self._spec, Grid("lines"), self._whole.bytes
        is_single = grid.count.equal(grid.per_row)
        lines, length = ir.select(is_single, 1, self._rows), ir.select(is_single, self._rows, 1) * self._columns * size
        with ir.count(ir.thread_index(), lines * grid.per_row, spec.threads) as item:
            line, place = grid.split(item)
            start = self._skipped + line * self._pitch
            byte = (start & -ir.CHUNK_BYTES) + place * ir.CHUNK_BYTES
            position = (byte - start).to(S32)
            pointer = ir.advance(self._corner, line.to(S64) * self._row_bytes + position.to(S64), U8)
            with ir.when(position < length.to(S32)):
                if spec.is_split:
                    ir.copy_chunk(self._local(byte), pointer)
                else:
                    value = ir.load(self._local(byte), 0, self._whole, ir.CHUNK_BYTES // size, alignment=ir.CHUNK_BYTES)
                    _store_part(pointer, value, position >> size.bit_length() - 1, length // size)

    def move_shares(self) -> None:
        spec, grid = self._spec, Grid("shares")
        count = self._columns * grid.per_row
        with ir.count(ir.thread_index(), count, spec.threads * spec.unroll) as item:
            shares = [self._share(grid, item + turn * spec.threads, count) for turn in range(spec.unroll)]
            chunks = [None if spec.is_split else self._load(share) for share in shares]
            for share, chunk in zip(shares, chunks):
                with ir.when(share.exists):
                    if chunk is None:
                        self._gather(share)
                    else:
                        self._scatter(share, chunk)

    def _share(self, grid: Grid, item: Value, count: Value) -> _Share:
        """A share has as many chunks for each of its columns, so an item's number tells a column of its piece."""
        column, place = grid.split(item)
        table, column = find_piece(self._first_column + column, self._spec.capacity)
        position = ((column * grid.per_row + place) * self._width).to(S32)
        length = table.get("lengths", U32) % WIDEST + 1
        start = ir.advance(table.get("pointers", POINTER), self._first_row.to(S64) * length.to(S64), self._piece)
        if self._spec.is_shifted and self._spec.is_split:  # stores must be aligned, so the first starts early
            position = position - (ir.address_bits(start) % ir.CHUNK_BYTES // self._piece.bytes).to(S32)
        length = ir.select(item < count, (self._rows * length).to(S32), -self._width)
        return _Share(table, ir.advance(start, position, self._piece), position, length)

    def _load(self, share: _Share) -> Value:
        bits, width = self._piece.bits, self._width
        if not self._spec.is_shifted:
            return load_chunk(share.pointer, ir.constant(0, U32), bits, width, share.exists, covering=True)
        stop = ir.minimum(share.length - share.position, width).to(U32)
        return load_shifted(share.pointer, bits, width, 0, stop, share.exists)

    def _scatter(self, share: _Share, words: Value) -> None:
        if self._spec.is_rotated:
            words = _rotated(words, self._turn)
        value, unit = self._apply(share, words.bits_as(self._piece)), self._spec.unit
        for number, pointer in enumerate(self._units(share)):
            ir.store(pointer, 0, value[number * unit : (number + 1) * unit], alignment=unit * self._whole.bytes)

    def _gather(self, share: _Share) -> None:
        unit = self._spec.unit
        units = [ir.load(each, 0, self._whole, unit, alignment=unit * self._whole.bytes) for each in self._units(share)]
        value = self._apply(share, ir.join(units))
        if self._spec.is_rotated:
            value = _rotated(value.bits_as(U32), -self._turn).bits_as(value.dtype)
        _store_part(share.pointer, value, share.position, share.length.to(U32))

    def _units(self, share: _Share) -> list[Value]:
        """Where the chunk's units lie in the sheet."""
        size, packed = self._whole.bytes, share.table.get("lengths", U32)
        length, multiplier, shift = packed % WIDEST + 1, packed // WIDEST >> 5, packed // WIDEST & 31
        places = ir.vector(range(0, self._width, self._spec.unit), U32)
        if self._spec.is_rotated:
            places = ir.join([(self._turn + word & 3) * 4 + place for word in range(4) for place in range(4)])
        position = share.position.to(U32)
        if self._spec.is_shifted and self._spec.is_split:  # the chunk may hang out of the sheet at either end
            places = ir.minimum(position + places, share.length.to(U32) - self._spec.unit)
            position = ir.constant(0, U32)
        rows = position * multiplier + places * multiplier >> shift
        first = self._skipped + (share.table.get("piece_starts", U32) - self._first_column + position) * size
        return [self._local(byte) for byte in (rows * (self._pitch - length * size) + first + places * size).elements()]

    def _local(self, byte: Value) -> Value:
        """Chunks trade places within 128 bytes, so that the rows start in different banks."""
        if self._spec.is_swizzled:
            byte = byte ^ (byte >> ir.parameter("swizzle", U32) & 0x70)
        return ir.advance(ir.launch_local_memory(), byte, U8)

    def _apply(self, share: _Share, value: Value) -> Value:
        computation = self._spec.computation
        (result,) = computation.apply([value], share.table.numbers(computation))
        return ir.fit(result, result.dtype, value.width)


def _rotated(words: Value, by: Value) -> Value:
    """Four words, from the one at `by` modulo 4 on."""
    for step in (1, 2):
        words = ir.select((by & step).differs(0), ir.join([words[step:], words[:step]]), words)
    return words


def _store_part(pointer: Value, chunk: Value, position: Value, length: Value) -> None:
    """Store those elements of an aligned chunk, which is at `position` of a stretch, that are inside the stretch."""
    is_whole = (position >= 0) & (position + chunk.width <= length.to(S32))
    ir.store(pointer, 0, chunk, alignment=chunk.width * chunk.dtype.bytes, mask=is_whole)
    with ir.when(~is_whole):
        for place, element in enumerate(chunk.elements()):
            ir.store(pointer, place, element, mask=(position + place).to(U32) < length)
