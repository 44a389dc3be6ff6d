"""How a thread of the direct kernel moves its vector of each row, once it knows where the vector's parts lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lanewise import ir
from lanewise.blocks.vectors import load_misaligned
from lanewise.core.dtypes import S32, S64, U8, U32, DType
from lanewise.ir import Value
from lanewise.problem.maps import Computation

Rows = Sequence[tuple[Value, Value | None]]  # long rows, each with its mask


class Cursor(NamedTuple):
    """Where some neighbouring elements are in each long row."""

    pointer: Value
    step: Value  # in bytes
    dtype: DType

    def advanced(self, elements: Value | int) -> Cursor:
        return self._replace(pointer=ir.advance(self.pointer, elements, self.dtype))

    def load(self, row: Value, width: int, mask: Value | None) -> Value:
        return ir.load(self.at(row), 0, self.dtype, width, alignment=width * self.dtype.bytes, mask=mask)

    def store(self, row: Value, value: Value, mask: Value | None) -> None:
        ir.store(self.at(row), 0, value, alignment=value.width * self.dtype.bytes, mask=mask)

    def at(self, row: Value) -> Value:
        return ir.advance(self.pointer, row.to(self.step.dtype).to(S64) * self.step.to(S64), U8)


class Unit(NamedTuple):
    cursor: Cursor
    row: Value  # within the long row
    numbers: list[Value]
    is_data: Value | None  # false in the whole's padding


class Units(NamedTuple):
    """A vector of aligned units, each of `size` elements of one piece."""

    computation: Computation
    is_split: bool
    size: int
    units: Sequence[Unit]

    @property
    def last_row(self) -> Value:
        return self.units[-1].row

    def move(self, whole: Cursor, rows: Rows) -> None:
        """Load for all the rows, and then store."""
        size, units = self.size, self.units
        if self.is_split:
            vectors = [whole.load(row, size * len(units), mask) for row, mask in rows]
            for (row, mask), vector in zip(rows, vectors):
                for number, unit in enumerate(units):
                    value = self._apply(unit, vector[number * size : (number + 1) * size])
                    unit.cursor.store(row, value, ir.all_of([mask, unit.is_data]))
            return
        loaded = [
            [unit.cursor.load(row, size, ir.all_of([mask, unit.is_data])) for unit in units] for row, mask in rows
        ]
        for (row, mask), values in zip(rows, loaded):
            whole.store(row, ir.join([self._apply(unit, value) for unit, value in zip(units, values)]), mask)

    def move_last(self, whole: Cursor, row: Value, rows_left: Value) -> None:
        """The array may end inside this vector of a long row, which has only so many rows."""
        for number, unit in enumerate(self.units[:-1]):
            with ir.when(unit.row.to(S32) < rows_left.to(S32)):
                self._replace(units=[unit]).move(whole.advanced(number * self.size), [(row, None)])

    def _apply(self, unit: Unit, value: Value) -> Value:
        (result,) = self.computation.apply([value], unit.numbers)
        result = ir.fit(result, result.dtype, value.width)
        # A masked load gives zeros, which a pure move keeps.
        return result if unit.is_data is None or not self.computation.cost else ir.select(unit.is_data, result, 0)


class Splice(NamedTuple):
    """A vector whose elements before `boundary` are one piece's and whose others, if any, are the next one's."""

    computation: Computation
    width: int
    early: Cursor
    late: Cursor  # where the vector would start if it were all the later piece's
    boundary: Value
    row: Value  # within the long row, of its first element
    last_row: Value

    def move(self, whole: Cursor, rows: Rows) -> None:
        width, boundary, dtype = self.width, self.boundary, self.early.dtype
        is_early = ir.select(ir.vector(range(width), U32) < boundary, dtype.limits[1], 0, dtype).bits_as(U32)
        loaded = [
            (
                load_misaligned(self.early.at(row), dtype, width, mask, stop=boundary),
                load_misaligned(self.late.at(row), dtype, width, ir.all_of([mask, boundary < width]), first=boundary),
            )
            for row, mask in rows
        ]
        for (row, mask), (early, late) in zip(rows, loaded):
            whole.store(row, self._apply(early & is_early | late & ~is_early), mask)

    def move_last(self, whole: Cursor, row: Value, rows_left: Value) -> None:
        """The array may end at the boundary, in a long row that has only so many rows."""
        with ir.when(self.row.to(S32) < rows_left.to(S32)):
            words = load_misaligned(self.early.at(row), self.early.dtype, self.width, None, stop=self.boundary)
            for place, value in enumerate(self._apply(words).elements()[:-1]):
                whole.advanced(place).store(row, value, self.boundary > place)

    def _apply(self, words: Value) -> Value:
        (result,) = self.computation.apply([words.bits_as(self.early.dtype)], [])
        return ir.fit(result, result.dtype, self.width)
