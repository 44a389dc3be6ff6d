"""Where a group's rows lie in global memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64, U32, U64, DType
from lanewise.ir import Entry, Operand, Value
from lanewise.kernels.sort.keys import word_for
from lanewise.kernels.sort.problem import Rows
from lanewise.kernels.sort.rows.hook import Stretch


@dataclass(frozen=True)
class Walk:
    """What a kernel knows of an operand."""

    dtype: DType
    width: int = 1  # elements in one aligned access; it divides the rows' length
    is_dense: bool = True  # a row's elements are neighbours
    is_across: bool = False  # neighbouring threads take neighbouring rows


class Visit(NamedTuple):
    """One access: in row `row + later`, at `position + further`. Constant parts stay apart and cost nothing."""

    row: Value
    later: int
    position: Value
    further: int


class Source(ABC):
    """Which rows a group has. They are numbered from 0 within the group."""

    @abstractmethod
    def origin(self, name: str, walk: Walk, row: Value, later: int) -> Value:
        """The address of the first element of row `row + later` in an operand."""

    @abstractmethod
    def length(self, row: Value, later: int) -> Value:
        """The length of that row as u32, or 0 if there is no such row."""

    def element(self, name: str, walk: Walk, visit: Visit) -> tuple[Value, int]:
        """A pointer, and the index from it."""
        pointer = element_at(name, walk, self.origin(name, walk, visit.row, visit.later), visit.position)
        if walk.is_dense or not visit.further:
            return pointer, visit.further
        return element_at(name, walk, pointer, ir.constant(visit.further, U32)), 0

    def first_index(self) -> Value | None:
        """What indices count from in this thread's row, unless it is 0."""
        return None

    def stretch(self, dtype: DType) -> Stretch:
        """What the hook must know of the group's first row. Unless a source says otherwise, it is all that there is."""
        zero = ir.constant(0, U32)
        return Stretch(zero, zero.to(U64), self.length(zero, 0), zero.to(word_for(dtype)))


def element_at(name: str, walk: Walk, origin: Value, position: Value) -> Value:
    step = position if walk.is_dense else position.to(S64) * ir.parameter(f"{name}_step", S64)
    return ir.advance(origin, step, walk.dtype)


@dataclass(frozen=True)
class Numbering:
    """How a row's number leads to its address."""

    modes: int = 1
    dtype: DType = U32  # holds every row's number and length, with its top bit clear

    @staticmethod
    def of(rows: Rows) -> Numbering:
        return Numbering(max(len(rows.extents), 1), U32 if max(rows.count, rows.length) < 1 << 30 else U64)

    def arguments(self, rows: Rows) -> dict[str, Sequence[Entry]]:
        radices = ir.pack_radices(rows.extents[:-1], self.dtype)
        return {"rows": (rows.count,), "extents": radices, "length": (rows.length,)}

    def origin(self, name: str, dtype: DType, row: Value, later: int = 0) -> Value:
        pointer, strides = ir.parameter(name, POINTER), ir.parameters(f"{name}_strides", S64, self.modes, padded=True)
        if self.modes == 1:
            pointer = ir.advance(pointer, row.to(S64) * strides[0], dtype)
            return ir.advance(pointer, strides[0] * later, dtype) if later else pointer
        for digit, stride in zip(ir.digits(row + later, "extents", self.modes), strides):
            pointer = ir.advance(pointer, digit.to(S64) * stride, dtype)
        return pointer


class WholeRows(Source):
    """The `count` rows of the tile with this number."""

    def __init__(self, numbering: Numbering, number: Value, count: int, length: Value | None = None) -> None:
        self._numbering, rows = numbering, ir.parameter("rows", numbering.dtype)
        self._first = ir.minimum(number.to(numbering.dtype) * count, rows)
        self._present = ir.minimum(rows - self._first, count).to(U32)
        self._length = ir.parameter("length", numbering.dtype).to(U32) if length is None else length

    def origin(self, name: str, walk: Walk, row: Value, later: int) -> Value:
        return self._numbering.origin(name, walk.dtype, self._first + row.to(self._first.dtype), later)

    def length(self, row: Value, later: int) -> Value:
        return ir.select(row + later < self._present, self._length, 0)


class Piece(Source):
    """Each group takes the next `size` elements of a longer row, or what is left of it."""

    def __init__(self, numbering: Numbering, size: int, name: str = "pieces", earlier_groups: Operand = 0) -> None:
        self.numbering, dtype = numbering, numbering.dtype
        piece, row = ir.digits(ir.block_index() - earlier_groups, name)
        self.row, self.start = row.to(dtype), piece.to(dtype) * size
        self._length = ir.minimum(ir.parameter("length", dtype) - self.start, size).to(U32)

    @staticmethod
    def arguments(pieces: int, name: str = "pieces") -> dict[str, Sequence[Entry]]:
        return {name: ir.pack_radices([pieces])}

    def origin(self, name: str, walk: Walk, row: Value, later: int) -> Value:
        return element_at(name, walk, self.numbering.origin(name, walk.dtype, self.row), self.start)

    def length(self, row: Value, later: int) -> Value:
        return self._length

    def first_index(self) -> Value:
        return self.start
