"""How a kernel finds a row of a strip, and the launch arguments that tell it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64, U32, U64, DType
from lanewise.ir import Entry, Operand, Value
from lanewise.kernels.sort.problem import MAX_MODES, Rows, Strip

Arguments: TypeAlias = dict[str, Sequence[Entry]]

WIDE_LENGTH = 1 << 31  # from here on, a position takes 64 bits


def position_type(rows: Rows) -> DType:
    return U32 if rows.length < WIDE_LENGTH else U64


class Row(NamedTuple):
    """One row of an operand, inside a kernel. Its step is None where it is known to be 1."""

    pointer: Value
    dtype: DType
    step: Value | None = None

    def skip(self, count: Value) -> Row:
        return self._replace(pointer=ir.advance(self.pointer, self._scaled(count), self.dtype))

    def load(self, index: Operand, mask: Value | None = None, streaming: bool = False) -> Value:
        return ir.load(self.pointer, self._scaled(index), self.dtype, mask=mask, streaming=streaming)

    def store(self, index: Operand, value: Value, mask: Value | None = None) -> None:
        ir.store(self.pointer, self._scaled(index), value.to(self.dtype), mask=mask)

    def _scaled(self, index: Operand) -> Operand:
        if self.step is None:
            return index
        return self.step * (index.to(S64) if isinstance(index, Value) else index)


def _count_modes(rows: Rows) -> int:
    """The digits that a kernel splits a row's number into. There are two classes, so that few kernels are compiled."""
    return 1 if len(rows.extents) <= 1 else MAX_MODES


def row_arguments(rows: Rows) -> Arguments:
    return {"extents": ir.pack_radices((*rows.extents, *[1] * MAX_MODES)[: _count_modes(rows) - 1])}


def strip_arguments(name: str, rows: Rows, *strips: Strip) -> Arguments:
    """The arguments of `open_row`, which chooses among the strips at run time."""
    modes = _count_modes(rows)
    return {
        name: [strip.address for strip in strips],
        f"{name}_steps": [strip.step for strip in strips],
        f"{name}_strides": [stride for strip in strips for stride in (*strip.strides, *[0] * modes)[:modes]],
    }


def open_row(
    name: str, dtype: DType, digits: Sequence[Value], is_strided: bool = True, choice: Operand = 0, choices: int = 1
) -> Row:
    """The row with these digits, as `Input.digits` gives them, in one of the strips passed under a name."""
    pointer, modes = ir.parameter(name, POINTER, choices, choice), len(digits)
    for mode, digit in enumerate(digits):
        stride = ir.parameter(f"{name}_strides", S64, choices * modes, choice * modes + mode, padded=choices == 1)
        pointer = ir.advance(pointer, digit.to(S64) * stride, dtype)
    return Row(pointer, dtype, ir.parameter(f"{name}_steps", S64, choices, choice) if is_strided else None)


def clamp(number: Value, limit: Value) -> Value:
    """A caller's signed offset or length, brought into 0 to `limit`, in the limit's type."""
    return ir.minimum(ir.maximum(number, 0).to(S64), limit.to(S64)).to(limit.dtype)


@dataclass(frozen=True)
class Input:
    """What is compiled into a kernel about where its rows lie."""

    modes: int
    is_strided: bool
    lengths: DType | None

    @staticmethod
    def of(rows: Rows, strips: Sequence[Strip | None], lengths: Strip | None) -> Input:
        is_strided = any(strip.step != 1 for strip in strips if strip)
        return Input(_count_modes(rows), is_strided, lengths.dtype if lengths else None)

    def digits(self, row: Value) -> list[Value]:
        return ir.digits(row, "extents", self.modes)

    def open(self, name: str, dtype: DType, digits: Sequence[Value]) -> Row:
        return open_row(name, dtype, digits, self.is_strided)

    def length(self, digits: Sequence[Value], position: DType) -> Value:
        """The parameter `length`, or less if the strip `lengths` says so."""
        length = ir.parameter("length", position)
        return clamp(open_row("lengths", self.lengths, digits, False).load(0), length) if self.lengths else length
