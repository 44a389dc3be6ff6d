"""Panels: a transposition in two steps, which reads every cache line once and writes every line whole.

A microtile of bytes reads 16 lines and writes to 32, and comes back to each of them. Where strides are multiples of
1 KB they all fall into one or two sets of the cache, and are gone by then. A panel is a line's worth of columns. They
are first zipped, four at a time and from end to end, into a buffer that stays in L1. Each row is then put together from
there.
"""

from __future__ import annotations

from collections.abc import Callable

from lanewise import ir
from lanewise.blocks.addresses import address_of
from lanewise.core.dtypes import S64, UNSIGNED, DType
from lanewise.core.traits import CPU_LINE_BYTES
from lanewise.ir import Value
from lanewise.kernels.copy.cpu.elements import LANE_BYTES, line_elements
from lanewise.kernels.copy.cpu.microtiles import zipped

MOST_PANEL_ROWS = 256  # the buffer then takes half of L1
_ZIPPED_COLUMNS = 4


class Panel:
    """`rows` is at least a line's elements, as the number of columns is. The last line of rows steps back."""

    def __init__(self, dtype: DType, rows: Value) -> None:
        self._dtype, self._rows = dtype, rows
        self._line, self._lane = line_elements(dtype), LANE_BYTES // dtype.bytes
        self._vector = ir.traits().vector_bytes // dtype.bytes
        self._together = min(_ZIPPED_COLUMNS, self._lane)
        # Of a column. The padding spreads the cache's sets.
        self._pitch = MOST_PANEL_ROWS + self._line // self._together
        self._buffer = ir.shared_memory(self._pitch * CPU_LINE_BYTES)

    def read(self, source: Callable[[Value], Value], prefetched: Callable[[Value], Value]) -> None:
        """Both give the address of a column. A line of rows becomes `together` lines of the buffer."""
        dtype, line, together = self._dtype, self._line, self._together
        with ir.count(0, line, together, S64) as column:
            sources, later = ([find(column + place) for place in range(together)] for find in (source, prefetched))
            with ir.count(0, self._rows, line) as nominal:
                row = ir.minimum(nominal, self._rows - line)
                first = address_of(self._buffer, column * self._pitch + nominal * together, dtype)
                for pointer in later:
                    ir.prefetch(address_of(pointer, row, dtype))
                for part in range(0, line, self._vector):
                    vectors = [ir.load(address_of(start, row, dtype), part, dtype, self._vector) for start in sources]
                    for vector, rows in zipped(vectors):
                        ir.store(first, rows[0] * together // self._lane * line + part, vector)
            for pointer in later:  # a column that is misaligned ends in one more line
                ir.prefetch(address_of(pointer, self._rows - 1, dtype))

    def write(self, destination: Callable[[Value], Value]) -> None:
        """`destination` gives the address of a row."""
        line, lane, together = self._line, self._lane, self._together
        sharing, columns = lane // together, range(0, line, self._vector)  # rows in a lane of the buffer
        with ir.count(0, self._rows, line) as nominal, ir.count(0, line, together, S64) as within:
            row = ir.minimum(nominal, self._rows - line) + within
            start = nominal * together + (within & -lane) + (within & lane - 1) * (line // sharing)
            for place in range(together // sharing):
                first = address_of(self._buffer, start, self._dtype)
                parts = [self._part_of_rows(first, place * line, column) for column in columns]
                for number, vectors in enumerate(zip(*parts), place * sharing):
                    for column, vector in zip(columns, vectors):
                        target = address_of(destination(row + number), column, self._dtype)
                        ir.store(target, 0, vector, alignment=self._dtype.bytes)  # its type is of several elements

    def _part_of_rows(self, first: Value, offset: int, column: int) -> list[Value]:
        """A vector for each of the rows that share a lane of the buffer. Loads put the lanes in their places."""
        dtype, lane, together = self._dtype, self._lane, self._together
        unit, vectors = UNSIGNED[min(64, together * dtype.bits)], []
        for start in range(column, column + lane, together):
            places = [offset + each * self._pitch for each in range(start, start + self._vector, lane)]
            lanes = [ir.load(address_of(first, place, dtype), 0, unit, LANE_BYTES // unit.bytes) for place in places]
            vectors.append(ir.join(lanes))
        return [vector for vector, _ in sorted(zipped(vectors), key=lambda each: each[1][0])]
