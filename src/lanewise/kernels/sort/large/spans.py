"""Spans: the stretches of a row that single groups work on.

Rows of one length are cut by arithmetic, and neighbouring spans belong to neighbouring rows. So the groups that run
together share cache lines when the rows are columns, and seldom wait for each other. The long segments of a ragged
array are found on the device, which lists their spans in a table.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import POINTER, U32, U64, DType
from lanewise.core.traits import Traits
from lanewise.ir import Operand, Value
from lanewise.kernels.sort.large.addressing import Row, clamp, open_row, split_number, split_row, valid_length
from lanewise.kernels.sort.large.digits import BUFFERS, Radix

TABLE_FIELDS = 4  # a span's row, its place in that row, and the row's start and length


class Span(NamedTuple):
    radix: Radix
    number: Value
    row: Value  # among the rows of this launch
    order: Value  # how many spans of its row come before it
    pitch: Operand  # between the numbers of a row's spans
    origin: Value  # where the row starts in its array, if it is a segment
    length: Value  # of the row

    @property
    def start(self) -> Value:
        return self.order.to(self.radix.position) * ir.parameter("span_length", self.radix.position)

    @property
    def stop(self) -> Value:
        return ir.minimum(self.start + ir.parameter("span_length", self.radix.position), self.length)

    def open(self, name: str, dtype: DType, buffer: Operand) -> Row:
        """The span's whole row in one of an operand's buffers."""
        radix = self.radix
        if radix.is_ragged:
            return open_row(name, dtype, [], radix.is_strided, buffer, BUFFERS).skip(self.origin)
        digits = split_row(self.row + ir.parameter("first_row", U32), radix.modes)
        row = open_row(name, dtype, digits, radix.is_strided, buffer, BUFFERS)
        # Spares in scratch hold only this launch's rows, end to end: they have a pitch in place of strides.
        pitch = ir.parameter(f"{name}_pitches", U64, BUFFERS, buffer)
        return row._replace(pointer=ir.advance(row.pointer, self.row.to(U64) * pitch, dtype))


def locate_span(radix: Radix, number: Value) -> Span:
    if radix.is_ragged:
        row, order, origin, length = ir.load(
            ir.parameter("spans", POINTER), number * TABLE_FIELDS, radix.position, TABLE_FIELDS, alignment=16
        ).elements()
        return Span(radix, number, row.to(U32), order.to(U32), 1, origin, length)
    row, order = split_number("row_count", number, 2)
    length = valid_length(split_row(row + ir.parameter("first_row", U32), radix.modes), radix.position, radix.lengths)
    return Span(radix, number, row, order, ir.parameter("row_count", U32, 3), ir.constant(0, radix.position), length)


@dataclass(frozen=True)
class ListSpans:
    """A thread for each segment adds its spans to a cleared table, if it is long.

    Offsets out of order can ask for more than the table holds; such segments are left out whole.
    """

    offsets: DType
    position: DType
    threads: int

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("list_spans", traits, self.threads) as builder:
            segment = ir.group_index().to(U64) * self.threads + ir.thread_index().to(U64)
            exists, offsets = segment < ir.parameter("segment_count", U64), open_row("offsets", self.offsets, [])
            limit = ir.parameter("length", self.position)
            start, stop = (clamp(offsets.load(segment + side, exists), limit) for side in (0, 1))
            with ir.when(stop > start + ir.parameter("longer_than", self.position)):
                self._add_segment(start, stop - start)
        return builder.finish()

    def _add_segment(self, start: Value, length: Value) -> None:
        tallies = ir.parameter("tallies", POINTER)
        row = ir.atomic("add", tallies, 0, ir.constant(1, U32))
        with ir.when(row < ir.parameter("row_capacity", U32)):
            spans = ((length - 1) // ir.parameter("span_length", self.position) + 1).to(U32)
            # Tiles are many, and would wait for ever on a table that a wrapped tally had garbled.
            tally = U64 if ir.traits().forward_progress else U32
            first = ir.atomic("add", tallies, 1, spans.to(tally))
            fits = first + spans.to(tally) <= ir.parameter("span_capacity", tally)
            with ir.when(fits), ir.count(0, spans) as order:
                entry = ir.join([row.to(self.position), order.to(self.position), start, length])
                ir.store(ir.parameter("spans", POINTER), (first.to(U32) + order) * TABLE_FIELDS, entry, alignment=16)
