"""A combining write as its kernels see it.

Each *entry* has a key, which names a place of the target, and a row of values. The other axes are the *columns*.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from lanewise import ir
from lanewise.blocks.addresses import strided_offset
from lanewise.blocks.collectives import MAXIMUM, MINIMUM, SUM, Operator
from lanewise.blocks.cursors import Access, Cursor, each_vector, read_parameters
from lanewise.blocks.rows import RowReader
from lanewise.core.dtypes import POINTER, S64, DType
from lanewise.formula.typed import TypedFormula
from lanewise.ir import Value
from lanewise.kernels.accumulation import Elements, accumulated_steps, read_numbers

Visit: TypeAlias = Callable[[Value, int], None]  # of so many columns from one on

_OPERATORS = {"sum": SUM, "max": MAXIMUM, "min": MINIMUM}


class Signature(NamedTuple):
    """The formula takes what the target held, and the values. The reader's rows are the columns."""

    typed: TypedFormula
    target: Access
    values: Access | None  # None for a number
    reader: RowReader  # its type also holds every key, and the number of a GPU's threads
    key_type: DType
    key_digits: int
    entry_digits: int
    width: int  # of a GPU's vectors

    @property
    def operator(self) -> Operator:
        return _OPERATORS[self.typed.formula.steps[accumulated_steps(self.typed)[0]].operation]

    def key(self, position: Value, mask: Value | None = None) -> Value:
        return ir.load(ir.parameter("keys", POINTER), position, self.key_type, mask=mask).to(self.reader.dtype)

    def place(self, key: Value, column: Value) -> Cursor:
        return Cursor(self.target, self.reader.digits(column), _offset(key, "key", self.key_digits), True)

    def terms(self, entry: Value, column: Value, width: int, mask: Value | None = None) -> list[Value]:
        """Of an entry, by its row-major number."""

        def load(number: int) -> Value:
            assert self.values
            offset = _offset(entry, "entry", self.entry_digits)
            return Cursor(self.values, self.reader.digits(column), offset, True).load(width, mask)

        return Elements(self.typed, width, load).terms()

    def result(self, held: Value, totals: list[Value]) -> Value:
        return Elements(self.typed, totals[0].width, lambda number: held).results(totals)[0]

    def read_parameters(self) -> None:
        """Ahead of a CPU's loops."""
        read_parameters([self.target, self.values] if self.values else [self.target], self.reader.modes)
        read_numbers(self.typed)
        ir.parameter("keys", POINTER)
        ir.parameters("key_steps", S64, self.key_digits)
        ir.parameters("entry_steps", S64, self.entry_digits)
        for name in ("rows", "length", "contiguous_columns"):
            ir.parameter(name, self.reader.dtype)

    def each_column(self, visit: Visit) -> None:
        """A CPU's loops."""
        dtype, lanes = self.reader.dtype, ir.traits().vector_bytes // 4
        extent = ir.parameter("contiguous_columns", dtype)
        with ir.count(0, ir.parameter("rows", dtype), extent) as start:
            each_vector(extent, (4 * lanes, lanes, 1), lambda column, width: visit(start + column, width))


def _offset(number: Value, name: str, count: int) -> Value:
    steps = ir.parameters(f"{name}_steps", S64, count)
    return strided_offset(ir.constant(0, S64), ir.digits(number, name, count), steps)
