"""Where a thread's elements of one tile lie in every view."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import TypeAlias

from lanewise import ir
from lanewise.core.dtypes import BOOL, POINTER, S32, S64, U8
from lanewise.ir import Value
from lanewise.kernels.map.groups import runs
from lanewise.kernels.map.groups.spec import Access, Cell, GroupSpec

_LINE_BYTES = 64

Cells: TypeAlias = Mapping[Cell, Value]


def pointer(spec: GroupSpec, view: int) -> Value:
    return ir.parameter("views", POINTER, spec.columns, view)


class Tile:
    """The tile with a given number. Tiles are counted along the loop's direction first, and by batch last."""

    def __init__(self, spec: GroupSpec, number: Value) -> None:
        self.spec, shape, index_type = spec, spec.shape, spec.index_type
        digits = ir.digits(number, "tiles", 2 + spec.batch_modes)
        first, second, *self._batch = [digit.to(index_type) for digit in digits]
        down, across = (first, second) if spec.loop == "rows" else (second, first)
        self.origin = down * shape.extents[0], across * shape.extents[1]
        row, column = self.corner_of(ir.thread_index() if shape.threads > 1 else ir.constant(0, index_type))
        self.rows = [row + place for place in range(shape.rows)]
        self.columns = [column + chunk * shape.threads_across * shape.width for chunk in range(shape.chunks)]
        self.extents = ir.parameters("extents", index_type, 2)
        self.cells = shape.cells

    def corner_of(self, thread: Value) -> tuple[Value, Value]:
        """The row and column of a thread's first element."""
        row, column = self.spec.shape.corner_of(thread.to(self.spec.index_type))
        return self.origin[0] + row, self.origin[1] + column

    def _stride(self, column: int, mode: int) -> Value:
        """Mode 0 is the rows, 1 the columns, and the batch follows."""
        modes = 2 + self.spec.batch_modes
        return ir.parameter("strides", self.spec.index_type, modes * self.spec.columns, column * modes + mode)

    def _batch_offset(self, column: int, start: Value) -> Value:
        return sum((digit * self._stride(column, mode) for mode, digit in enumerate(self._batch, 2)), start)

    def each_column(self, chunk: int) -> Value:
        return self.columns[chunk] + ir.vector(range(self.spec.shape.width), self.spec.index_type)

    def _is_inside(self, index: Value, mode: int) -> Value:
        return index < self.extents[mode] if self.spec.overhangs[mode] else ir.constant(True, BOOL)

    def has_row(self, cell: Cell) -> Value:
        return self._is_inside(self.rows[cell[0]], 0)

    def has_columns(self, cell: Cell, *, each: bool = False) -> Value:
        """Whether the cell starts inside the edge, or with `each`, which of its elements lie inside."""
        columns = self.each_column(cell[1]) if each and self.spec.is_ragged[1] else self.columns[cell[1]]
        return self._is_inside(columns, 1)

    def has_cut_vector(self) -> Value:
        """Whether one of the thread's vectors may hold the edge."""
        last = self.extents[1] & -self.spec.shape.width
        return reduce(Value.__or__, [column.equal(last) for column in self.columns])

    def address(self, access: Access, row: Value, column: Value) -> Value:
        """Of an element, in a view whose rows or columns are contiguous."""
        mode = int(access.pattern == "columns")
        along, across = (column, row) if mode else (row, column)
        index = self._batch_offset(access.view, across * self._stride(access.view, 1 - mode)) + along
        base = pointer(self.spec, access.view)
        return ir.advance(base, index >> 1, U8) if access.dtype.bits == 4 else ir.advance(base, index, access.dtype)

    def _run(self, access: Access, row: Value, column: Value, exists: Value) -> runs.Run:
        mode, shape = int(access.pattern == "columns"), self.spec.shape
        along, length = (column, shape.width) if mode else (row, shape.rows)
        remaining = ir.minimum(self.extents[mode] - along, length).to(S32) if self.spec.is_ragged[mode] else None
        return runs.Run(self.address(access, row, column), length, access.alignment, exists, remaining)

    def row_run(self, access: Access, cell: Cell) -> runs.Run:
        return self._run(access, self.rows[cell[0]], self.columns[cell[1]], self.has_row(cell) & self.has_columns(cell))

    def column_runs(self, access: Access, chunk: int) -> list[runs.Run]:
        columns = [self.columns[chunk] + place for place in range(self.spec.shape.width)]
        inside = self.has_row((0, chunk)) & self.has_columns((0, chunk), each=True)
        return [
            self._run(access, self.rows[0], column, inside[place % inside.width])
            for place, column in enumerate(columns)
        ]

    def index(self, view: int, row: Value, column: Value) -> Value:
        return self._batch_offset(view, row * self._stride(view, 0)) + column * self._stride(view, 1)

    def read(self, access: Access) -> Cells:
        raw = access.dtype.raw
        if access.pattern == "columns":
            return {cell: runs.load(self.row_run(access, cell), raw) for cell in self.cells}
        if access.pattern == "rows":
            chunks = range(self.spec.shape.chunks)
            loaded = [[runs.load(run, raw) for run in self.column_runs(access, chunk)] for chunk in chunks]
            return {(row, chunk): ir.join([run[row] for run in loaded[chunk]]) for row, chunk in self.cells}
        cells = {}
        for row, chunk in self.cells:
            # Beyond an edge the last element is read again, which is cheaper than a mask. In place, its own
            # thread may be writing it, and the value is not used.
            column = self.columns[chunk] if access.pattern == "same" else self.each_column(chunk)
            place = [ir.minimum(index, extent - 1) for index, extent in zip((self.rows[row], column), self.extents)]
            index = self.index(access.view, *place)
            cells[row, chunk] = ir.load(pointer(self.spec, access.view), index, raw, covering=True)
        return cells

    def prefetch(self, access: Access) -> None:
        """Ask for the lines of a tile that is soon to come. A CPU would not, while it computes on cached ones."""
        if access.pattern == "columns":
            ahead = ir.parameter("ahead", S64, self.spec.columns, access.view)
            start = ir.advance(self.row_run(access, (0, 0)).pointer, ahead, U8)
            for byte in range(0, access.dtype.byte_count(self.spec.shape.extents[1]), _LINE_BYTES):
                ir.prefetch(ir.advance(start, byte, U8))
