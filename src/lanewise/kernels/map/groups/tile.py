"""Where a thread's elements of one tile lie in every view."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from lanewise import ir
from lanewise.core.dtypes import POINTER, S32, S64, U8, U32
from lanewise.ir import Value
from lanewise.kernels.map.groups import runs
from lanewise.kernels.map.groups.problem import WHOLE
from lanewise.kernels.map.groups.spec import Access, GroupSpec, Record

_LINE_BYTES = 64

Cell: TypeAlias = tuple[int, int]  # one of a thread's vectors: its row, and its chunk in that row
Cells: TypeAlias = Mapping[Cell, Value]


def pointer(spec: GroupSpec, view: int) -> Value:
    return ir.parameter("views", POINTER, spec.columns, view)


def table_offset(spec: GroupSpec, record: Record, indices: list[Value]) -> Value:
    """The offset of a table's entry, from its index along each axis."""
    parts = [index >> shift for index, shifts in zip(indices, record.shifts) for shift in shifts]
    terms = [
        part * step for part, step in zip(parts, ir.parameters(f"steps_{record.view}", spec.index_type, len(parts)))
    ]
    return sum(terms[1:], terms[0])


class Tile:
    """The tile with a given number. Tiles are counted along the loop's direction first, and by batch last."""

    def __init__(self, spec: GroupSpec, number: Value) -> None:
        self.spec, shape, index_type = spec, spec.shape, spec.index_type
        first, second, *self._batch = [digit.to(index_type) for digit in self._digits(number)]
        down, across = (first, second) if spec.loop == "rows" else (second, first)
        thread = ir.thread_index().to(index_type) if shape.threads > 1 else ir.constant(0, index_type)
        self.origin = down * shape.extents[0], across * shape.extents[1]
        row = self.origin[0] + (thread >> shape.threads_across.bit_length() - 1) * shape.rows
        column = self.origin[1] + (thread & shape.threads_across - 1) * shape.width
        self.rows = [row + place for place in range(shape.rows)]
        self.columns = [column + chunk * shape.threads_across * shape.width for chunk in range(shape.chunks)]
        self.extents = ir.parameters("extents", index_type, 2)
        self.cells = [(row, chunk) for row in range(shape.rows) for chunk in range(shape.chunks)]

    def _digits(self, number: Value) -> list[Value]:
        digits, count = [], 1 + self.spec.batch_modes
        for extent, *reciprocal in zip(
            *[ir.parameters(name, U32, count) for name in ("tiles", "multipliers", "shifts")]
        ):
            quotient = ir.divide(number, *reciprocal)
            digits.append(number - quotient * extent)
            number = quotient
        return [*digits, number]

    def _stride(self, column: int, mode: int) -> Value:
        """Mode 0 is the rows, 1 the columns, and the batch follows."""
        modes = 2 + self.spec.batch_modes
        return ir.parameter("strides", self.spec.index_type, modes * self.spec.columns, column * modes + mode)

    def _batch_offset(self, column: int, start: Value) -> Value:
        return sum((digit * self._stride(column, mode) for mode, digit in enumerate(self._batch, 2)), start)

    def each_column(self, chunk: int) -> Value:
        return self.columns[chunk] + ir.vector(range(self.spec.shape.width), self.spec.index_type)

    def has_row(self, cell: Cell) -> Value:
        return self.rows[cell[0]] < self.extents[0]

    def has_columns(self, cell: Cell, *, each: bool = False) -> Value:
        """Whether the cell starts inside the edge, or with `each`, which of its elements lie inside."""
        return (self.each_column(cell[1]) if each and self.spec.is_ragged[1] else self.columns[cell[1]]) < self.extents[
            1
        ]

    def run(self, access: Access, row: Value, column: Value, exists: Value, length: int = 0) -> runs.Run:
        mode, shape = int(access.pattern == "columns"), self.spec.shape
        along, across = (column, row) if mode else (row, column)
        index = self._batch_offset(access.view, across * self._stride(access.view, 1 - mode)) + along
        base = pointer(self.spec, access.view)
        start = ir.advance(base, index >> 1, U8) if access.dtype.bits == 4 else ir.advance(base, index, access.dtype)
        length = length or (shape.width if mode else shape.rows)
        remaining = ir.minimum(self.extents[mode] - along, length).to(S32) if self.spec.is_ragged[mode] else None
        return runs.Run(start, length, access.alignment, exists, remaining)

    def row_run(self, access: Access, cell: Cell) -> runs.Run:
        return self.run(access, self.rows[cell[0]], self.columns[cell[1]], self.has_row(cell) & self.has_columns(cell))

    def column_runs(self, access: Access, chunk: int) -> list[runs.Run]:
        columns = [self.columns[chunk] + place for place in range(self.spec.shape.width)]
        inside = self.has_row((0, chunk)) & self.has_columns((0, chunk), each=True)
        return [
            self.run(access, self.rows[0], column, inside[place % inside.width]) for place, column in enumerate(columns)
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

    def record(self, record: Record, spans: tuple[int, int], cells: Cells) -> None:
        """Each group's value is written by the thread that holds the group's first element."""
        shape = self.spec.shape
        for cell, value in cells.items():
            starts = (cell[0], cell[1] * shape.width * shape.threads_across)
            if any(start % span if span else start for start, span in zip(starts, spans)):
                continue
            place = [self.rows[cell[0]], self.each_column(cell[1]) if spans[1] == 1 else self.columns[cell[1]]]
            firsts = [(index & span - 1).equal(0) for index, span in zip(place, spans) if span != 1]
            groups = [index >> (0 if span == WHOLE else span.bit_length() - 1) for index, span in zip(place, spans)]
            indices = [self.index(record.view + axis, *groups) for axis in range(len(record.shifts))]
            offset = table_offset(self.spec, record, indices)
            mask = ir.all_of([*firsts, self.has_row(cell), self.has_columns(cell, each=spans[1] == 1)])
            ir.store(pointer(self.spec, record.view), offset, ir.fit(value, value.dtype, offset.width), mask=mask)
