"""Moving one operand's part of a tile between its array and its buffer."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lanewise import ir
from lanewise.core.dtypes import S64, U8, U64
from lanewise.ir import Operand, Value
from lanewise.kernels.map.cpu.blocks import Block, move_block
from lanewise.kernels.map.cpu.elements import LANE_BYTES, LINE_BYTES, at, packed
from lanewise.kernels.map.cpu.records import declare
from lanewise.kernels.map.cpu.spec import Operands, Staging
from lanewise.kernels.map.cpu.tables import Table, local_bytes


class Stager:
    def __init__(self, operands: Operands, column: int, array: Value) -> None:
        self._operands, self._column, self._array = operands, column, array
        self._access = operands.accesses[column]
        assert isinstance(self._access.way, Block)
        self._block, self._dtype = self._access.way, self._access.dtype
        self._staging: Staging[Value] = declare(f"staging{column}", Staging)
        self.table = Table(f"table{column}", operands.table_columns(column))

    def buffer(self, slot: Value) -> Value:
        return ir.advance(local_bytes(self._staging.buffer), slot, self._dtype.raw)

    def fill(self, origins: Sequence[Value], to_next_tile: Value) -> None:
        if self._column == self._operands.mask:
            self._fill_mask(origins)
            return
        block, dtype = self._block, self._dtype
        with self.table.entries() as entry:
            offset, slot, *within = entry.values
            coordinates = self._coordinates(origins, within)
            # Small blocks cannot afford to look ahead in the table, and come in small tiles.
            is_small = block.columns * block.rows * dtype.bytes <= LANE_BYTES
            ahead = to_next_tile if is_small else entry.ahead(0, to_next_tile)
            sources = self._sources(self._folded(origins[self._column] + offset, coordinates))
            with ir.when(self._is_inside(coordinates)):
                move_block(block, dtype, sources, ahead, self.buffer(slot), self._staging.row_stride)

    def _sources(self, offset: Value) -> list[tuple[Value, Operand]]:
        stride, count = self._staging.column_stride, self._block.sources
        if self._dtype.bits == 4:
            return [(self._array, offset + stride * place) for place in range(count)]
        # Each address comes from the one before: multiples of the stride would each be kept, and spill.
        pointers = [at(self._array, offset, self._dtype)]
        while len(pointers) < count:
            pointers.append(at(pointers[-1], stride, self._dtype))
        return [(pointer, 0) for pointer in pointers]

    def _fill_mask(self, origins: Sequence[Value]) -> None:
        with ir.count(0, self._staging.slots, LINE_BYTES) as slot:
            ir.store(self.buffer(slot), 0, ir.constant(0, U8, LINE_BYTES))
        with self.table.entries() as entry, ir.when(self._is_inside(self._coordinates(origins, entry.values[2:]))):
            ir.store(self.buffer(entry.values[1]), 0, ir.constant(255, U8, self._block.columns))

    def empty(self, origins: Sequence[Value], to_next_tile: Value, is_owned: Callable[[Value], Value]) -> None:
        dtype, block, staging = self._dtype, self._block, self._staging
        with self.table.entries() as entry:
            offset, slot, digits, *within = entry.values
            offset = self._folded(origins[self._column] + offset, self._coordinates(origins, within))

            def write(place: Operand, length: int) -> None:
                piece = ir.load(self.buffer(slot), place, dtype.raw, length)
                ir.store(at(self._array, offset + staging.column_stride * place, dtype), 0, packed(piece, dtype))

            with ir.when(is_owned(digits)):
                ir.prefetch(at(self._array, offset + to_next_tile, dtype))
                for place in range(block.sources):
                    write(place, block.columns // block.sources)
            if block.sources > 1:
                # The tile's share may begin inside the block.
                with (
                    ir.when(~is_owned(digits)),
                    ir.count(1, block.columns, dtype=S64) as later,
                    ir.when(is_owned(digits + later * staging.row_stride)),
                ):
                    write(later, 1)

    def _coordinates(self, origins: Sequence[Value], within: Sequence[Value]) -> list[Value]:
        return [origin + part for origin, part in zip(origins[len(self._operands.accesses) :], within)]

    def _is_inside(self, coordinates: Sequence[Value]) -> Value | None:
        if not self._access.is_bounded:
            return None
        limits = ir.parameters("limits", S64, len(self._operands.bounds))
        return ir.all_of(coordinates[axis] < limit for axis, limit in zip(self._operands.bounds, limits))

    def _folded(self, offset: Value, coordinates: Sequence[Value]) -> Value:
        folds = self._access.folds
        numbers = ir.parameters(f"folds{self._column}", S64, 3 * len(folds))
        for place, coordinate in enumerate(folds):
            start, divisor, stride = numbers[3 * place : 3 * place + 3]
            offset += ((coordinates[coordinate] + start).to(U64) // divisor.to(U64)).to(S64) * stride
        return offset
