"""Where a thread's elements of one tile lie in every view."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from lanewise import ir
from lanewise.core.dtypes import POINTER, S32, U8, U32
from lanewise.ir import Value
from lanewise.ir.program import current_builder
from lanewise.kernels.map.groups import runs
from lanewise.kernels.map.groups.problem import WHOLE
from lanewise.kernels.map.groups.spec import Access, GroupSpec, Record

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


def _has_room(size: int) -> bool:
    """Whether staging through this much more local memory is possible, and worth its barriers."""
    traits = ir.traits()
    return traits.has_shuffles and current_builder().local_bytes + size <= min(traits.local_bytes, 48 << 10)


class Tile:
    """The tile with a given number. Tiles are counted along the loop's direction first, and by batch last."""

    def __init__(self, spec: GroupSpec, number: Value) -> None:
        self._spec, shape, index_type = spec, spec.shape, spec.index_type
        first, second, *self._batch = [digit.to(index_type) for digit in self._digits(number)]
        down, across = (first, second) if spec.loop == "rows" else (second, first)
        thread = ir.thread_index().to(index_type) if shape.threads > 1 else ir.constant(0, index_type)
        self._origin = down * shape.extents[0], across * shape.extents[1]
        row = self._origin[0] + (thread >> shape.threads_across.bit_length() - 1) * shape.rows
        column = self._origin[1] + (thread & shape.threads_across - 1) * shape.width
        self._rows = [row + place for place in range(shape.rows)]
        self._columns = [column + chunk * shape.threads_across * shape.width for chunk in range(shape.chunks)]
        self._extents = ir.parameters("extents", index_type, 2)
        self.cells = [(row, chunk) for row in range(shape.rows) for chunk in range(shape.chunks)]

    def _digits(self, number: Value) -> list[Value]:
        digits, count = [], 1 + self._spec.batch_modes
        for extent, *reciprocal in zip(
            *[ir.parameters(name, U32, count) for name in ("tiles", "multipliers", "shifts")]
        ):
            quotient = ir.divide(number, *reciprocal)
            digits.append(number - quotient * extent)
            number = quotient
        return [*digits, number]

    def _stride(self, column: int, mode: int) -> Value:
        """Mode 0 is the rows, 1 the columns, and the batch follows."""
        modes = 2 + self._spec.batch_modes
        return ir.parameter("strides", self._spec.index_type, modes * self._spec.columns, column * modes + mode)

    def _batch_offset(self, column: int, start: Value) -> Value:
        return sum((digit * self._stride(column, mode) for mode, digit in enumerate(self._batch, 2)), start)

    def _each_column(self, chunk: int) -> Value:
        return self._columns[chunk] + ir.vector(range(self._spec.shape.width), self._spec.index_type)

    def has_row(self, cell: Cell) -> Value:
        return self._rows[cell[0]] < self._extents[0]

    def has_columns(self, cell: Cell, *, each: bool = False) -> Value:
        """Whether the cell starts inside the edge, or with `each`, which of its elements lie inside."""
        return (
            self._each_column(cell[1]) if each and self._spec.is_ragged[1] else self._columns[cell[1]]
        ) < self._extents[1]

    def _run(self, access: Access, row: Value, column: Value, exists: Value, length: int = 0) -> runs.Run:
        mode, shape = int(access.pattern == "columns"), self._spec.shape
        along, across = (column, row) if mode else (row, column)
        index = self._batch_offset(access.view, across * self._stride(access.view, 1 - mode)) + along
        base = pointer(self._spec, access.view)
        start = ir.advance(base, index >> 1, U8) if access.dtype.bits == 4 else ir.advance(base, index, access.dtype)
        length = length or (shape.width if mode else shape.rows)
        remaining = ir.minimum(self._extents[mode] - along, length).to(S32) if self._spec.is_ragged[mode] else None
        return runs.Run(start, length, access.alignment, exists, remaining)

    def _row_run(self, access: Access, cell: Cell) -> runs.Run:
        return self._run(
            access, self._rows[cell[0]], self._columns[cell[1]], self.has_row(cell) & self.has_columns(cell)
        )

    def _column_runs(self, access: Access, chunk: int) -> list[runs.Run]:
        columns = [self._columns[chunk] + place for place in range(self._spec.shape.width)]
        inside = self.has_row((0, chunk)) & self.has_columns((0, chunk), each=True)
        return [
            self._run(access, self._rows[0], column, inside[place % inside.width])
            for place, column in enumerate(columns)
        ]

    def _index(self, view: int, row: Value, column: Value) -> Value:
        return self._batch_offset(view, row * self._stride(view, 0)) + column * self._stride(view, 1)

    def read(self, access: Access) -> Cells:
        raw = access.dtype.raw
        if access.pattern == "columns":
            return {cell: runs.load(self._row_run(access, cell), raw) for cell in self.cells}
        if access.pattern == "rows":
            chunks = range(self._spec.shape.chunks)
            loaded = [[runs.load(run, raw) for run in self._column_runs(access, chunk)] for chunk in chunks]
            return {(row, chunk): ir.join([run[row] for run in loaded[chunk]]) for row, chunk in self.cells}
        cells = {}
        for row, chunk in self.cells:
            # Beyond an edge the last element is read again, which is cheaper than a mask.
            column = self._columns[chunk] if access.pattern == "same" else self._each_column(chunk)
            place = [ir.minimum(index, extent - 1) for index, extent in zip((self._rows[row], column), self._extents)]
            cells[row, chunk] = ir.load(pointer(self._spec, access.view), self._index(access.view, *place), raw)
        return cells

    def write(self, access: Access, cells: Cells) -> None:
        shape = self._spec.shape
        cells = {cell: ir.fit(value, value.dtype, shape.width) for cell, value in cells.items()}
        if access.pattern == "rows":
            self._write_down(access, cells)
        elif access.pattern == "columns":
            self._write_across(access, cells)
        else:
            for cell, value in cells.items():
                index = self._index(access.view, self._rows[cell[0]], self._each_column(cell[1]))
                inside = self.has_row(cell) & self.has_columns(cell, each=True)
                ir.store(pointer(self._spec, access.view), index, value, mask=inside)

    def _write_across(self, access: Access, cells: Cells) -> None:
        shape, bits = self._spec.shape, access.dtype.bits
        lanes, size = min(shape.threads_across, ir.traits().lanes), shape.width * bits // 8
        # On the H100, 16 stores of a byte took 5.8 times a copy's time, and 2 of 8 bytes no longer than a copy.
        if not access.alignment < 8 <= min(size, lanes) or not _has_room(shape.threads * size):
            for cell, value in cells.items():
                runs.store(self._row_run(access, cell), value, bits)
            return
        buffer = ir.local_memory(shape.threads * size)
        for cell, value in cells.items():
            column = self._columns[cell[1]] & -lanes * shape.width
            start = self._run(access, self._rows[cell[0]], column, self.has_row(cell))
            count = ir.minimum(ir.maximum(self._extents[1] - column, 0), lanes * shape.width).to(S32) * bits >> 3
            data = runs.packed(value) if bits == 4 else value.bits_as(U8)
            runs.store_realigned(start.pointer, data, lanes, ir.select(start.exists, count, 0), buffer)

    def _write_down(self, access: Access, cells: Cells) -> None:
        """A thread's columns are its rows transposed. They are short, so local memory joins those of all threads."""
        shape, bits = self._spec.shape, access.dtype.bits
        columns = [ir.join([cells[row, 0][place] for row in range(shape.rows)]) for place in range(shape.width)]
        size = shape.rows * bits // 8
        line, total = size * shape.threads_down, size * shape.width * shape.threads
        if size > ir.CHUNK_BYTES or min(line, size * shape.width) < ir.CHUNK_BYTES or not _has_room(total):
            for run, column in zip(self._column_runs(access, 0), columns):
                runs.store(run, column, bits)
            return

        def local_byte(column: Value, byte: Value) -> Value:
            """Chunks trade places within a line, so that neighbouring threads meet different banks."""
            return column * line + (byte ^ column // shape.width * ir.CHUNK_BYTES % line)

        buffer, thread = ir.local_memory(total), ir.thread_index()
        first = local_byte(thread % shape.threads_across * shape.width, thread // shape.threads_across * size)
        for place, column in enumerate(columns):
            data = runs.packed(column) if bits == 4 else column
            ir.store(ir.advance(buffer, first, U8), place * line // data.dtype.bytes, data, alignment=size)
        ir.barrier()
        for start in range(0, total, shape.threads * ir.CHUNK_BYTES):
            byte = thread * ir.CHUNK_BYTES + start
            chunk = ir.load(buffer, local_byte(byte // line, byte % line), U8, ir.CHUNK_BYTES, alignment=ir.CHUNK_BYTES)
            steps = byte % line * 8 // bits, byte // line
            row, column = (origin + step.to(self._spec.index_type) for origin, step in zip(self._origin, steps))
            exists = (row < self._extents[0]) & (column < self._extents[1])
            run = self._run(access, row, column, exists, ir.CHUNK_BYTES * 8 // bits)
            runs.store_packed(run, chunk.bits_as(access.dtype.raw), bits)
        if self._spec.loop:
            ir.barrier()

    def record(self, record: Record, spans: tuple[int, int], cells: Cells) -> None:
        """Each group's value is written by the thread that holds the group's first element."""
        shape = self._spec.shape
        for cell, value in cells.items():
            starts = (cell[0], cell[1] * shape.width * shape.threads_across)
            if any(start % span if span else start for start, span in zip(starts, spans)):
                continue
            place = [self._rows[cell[0]], self._each_column(cell[1]) if spans[1] == 1 else self._columns[cell[1]]]
            firsts = [(index & span - 1).equal(0) for index, span in zip(place, spans) if span != 1]
            groups = [index >> (0 if span == WHOLE else span.bit_length() - 1) for index, span in zip(place, spans)]
            indices = [self._index(record.view + axis, *groups) for axis in range(len(record.shifts))]
            offset = table_offset(self._spec, record, indices)
            mask = ir.all_of([*firsts, self.has_row(cell), self.has_columns(cell, each=spans[1] == 1)])
            ir.store(pointer(self._spec, record.view), offset, ir.fit(value, value.dtype, offset.width), mask=mask)
