"""Narrow pieces that are contiguous from row to row, like colour planes, are joined and parted by blocks."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import UNSIGNED, DType
from lanewise.ir import Value
from lanewise.kernels.copy.cpu.blocks import Block, move_block
from lanewise.kernels.copy.cpu.elements import spaced


class Planes(NamedTuple):
    unit: DType
    block: Block
    widths: tuple[int, ...]  # of a block's pieces, in units. Only a dense block has any but 1, as in RGB and alpha

    def join(self, arrays: Sequence[Value], row: Value, ahead: Value, buffer: Value, pitch: Value) -> None:
        """One block, from `row` of each array on. What lies `ahead` rows further is prefetched."""
        unit, block, widths = self
        sources = []
        for array, width in zip(arrays, widths):
            for start in range(0, width * block.rows, block.rows):
                ir.prefetch(ir.advance(array, (row + ahead) * width + start, unit))
                sources.append((array, row * width + start))
        if not block.dense:
            move_block(block, unit, sources, spaced(buffer, pitch, unit, block.rows))
            return
        vectors = [ir.load(array, offset, unit, block.rows) for array, offset in sources]
        places = [place for own in self._places() for place in own]
        ir.store(buffer, 0, ir.permute([ir.join(vectors)], sorted(range(len(places)), key=places.__getitem__)))

    def part(self, arrays: Sequence[Value], row: Value, ahead: Value, buffer: Value, pitch: Value) -> None:
        """The inverse of `join`."""
        unit, block, widths = self
        if block.dense:
            interleaved = ir.load(buffer, 0, unit, block.size)
        else:
            word = UNSIGNED[min(64, block.columns * unit.bits)]
            words = block.columns * unit.bits // word.bits
            rows = [ir.load(start, 0, word, words) for start in spaced(buffer, pitch, unit, block.rows)]
            interleaved = ir.join(rows).bits_as(unit)
        for array, width, places in zip(arrays, widths, self._places()):
            ir.prefetch(ir.advance(array, (row + ahead) * width, unit))
            ir.store(array, row * width, ir.permute([interleaved], places))

    def _places(self) -> list[list[int]]:
        """Where each piece's units lie among a block's interleaved ones."""
        columns, rows, *_ = self.block
        return [
            [row * columns + column for row in range(rows) for column in range(stop - width, stop)]
            for width, stop in zip(self.widths, accumulate(self.widths))
        ]
