"""Several rows as one, with a row in each lane of a vector."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

from lanewise import ir
from lanewise.core.dtypes import U8
from lanewise.ir import Value
from lanewise.kernels.sort.cpu.operands import Line, Row
from lanewise.kernels.sort.problem import OPERANDS

PREFETCH_BYTES = 128  # rows that lie side by side are a stream for each position, more than the hardware follows


@dataclass(frozen=True)
class _Lines(Line):
    """Its own fields are those of the first line."""

    lines: Sequence[Line]
    are_adjacent: bool

    def load(self, position: Value, width: int = 1) -> Value:
        if self.are_adjacent:
            return ir.load(self._visit(position), 0, self.dtype, len(self.lines))
        return self.gather([position] * len(self.lines))

    def gather(self, positions: Sequence[Value]) -> Value:
        return ir.join([line.load(position) for line, position in zip(self.lines, positions)])

    def store(self, position: Value, bits: Value) -> None:
        if self.are_adjacent:
            ir.store(self._visit(position), 0, bits)
        else:
            for line, element in zip(self.lines, bits.elements()):
                line.store(position, element)

    def _visit(self, position: Value) -> Value:
        pointer = self.at(position).pointer
        ir.prefetch(ir.advance(pointer, PREFETCH_BYTES, U8))
        return pointer


def abreast(rows: Sequence[Row], are_adjacent: bool) -> Row:
    """Adjacent rows lie side by side in every operand, each an element after the one before."""
    row = copy(rows[0])
    for name in OPERANDS:
        if first := getattr(row, name):
            lines = [getattr(each, name) for each in rows]
            setattr(row, name, _Lines(first.pointer, first.dtype, first.step, lines, are_adjacent))
    return row
