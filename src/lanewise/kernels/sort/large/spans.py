"""Spans: the stretches of a row that single groups work on.

Rows of one length are cut by arithmetic, and a row's spans have neighbouring numbers. The groups that write the two
ends of a cache line then run together: 659 us for 512 rows of 65536 on an H200, against 825 with the rows interleaved.
The long segments of a ragged array are found on the device, which lists their spans in a table.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import POINTER, U32, U64, DType
from lanewise.core.traits import Traits
from lanewise.ir import Value
from lanewise.kernels.sort.large.addressing import Row, clamp, open_row
from lanewise.kernels.sort.large.digits import BUFFERS, FAR_SPARE, NEAR_SPARE, Radix

TABLE_FIELDS = 4  # a span's order and room, and its segment's start and length


class Span(NamedTuple):
    radix: Radix
    number: Value
    row: Value  # among the rows of this launch
    order: Value  # how many spans of its row come before it
    room: Value  # the length of every span of the row but the last
    origin: Value  # where the row starts in its array, if it is a segment
    length: Value  # of the row

    @property
    def start(self) -> Value:
        return self.order.to(self.radix.position) * self.room

    @property
    def stop(self) -> Value:
        return ir.minimum(self.start + self.room, self.length)

    def open(self, name: str, dtype: DType, buffer: Value) -> Row:
        """The span's whole row in one of an operand's buffers."""
        radix, buffer = self.radix, ir.select(buffer.equal(FAR_SPARE), ir.parameter(f"{name}_far", U32), buffer)
        if radix.is_ragged:
            return open_row(name, dtype, [], radix.input.is_strided, buffer, BUFFERS).skip(self.origin)
        digits = radix.input.digits(self.row + ir.parameter("first_row", U32))
        row = open_row(name, dtype, digits, radix.input.is_strided, buffer, BUFFERS)
        # A spare has no strides: it holds this launch's rows alone, end to end.
        spare_row = ir.select(buffer.equal(NEAR_SPARE) | buffer.equal(FAR_SPARE), self.row, 0)
        start = spare_row.to(U64) * ir.parameter("length", radix.position).to(U64)
        return row._replace(pointer=ir.advance(row.pointer, start, dtype))


def locate_span(radix: Radix, number: Value) -> Span:
    """A span of rows that have one length. It may lie past the end of a row that `lengths` cuts short."""
    order, row = ir.digits(number, "span_count")
    length = radix.input.length(radix.input.digits(row + ir.parameter("first_row", U32)), radix.position)
    room, origin = ir.parameter("span_length", radix.position), ir.constant(0, radix.position)
    return Span(radix, number, row, order, room, origin, length)


@contextmanager
def own_spans(radix: Radix) -> Iterator[Span]:
    """Run the body for each span that falls to this group and holds keys.

    The host cannot know how many spans are listed. Often there are none, so a few groups take them in turns.
    """
    if not radix.is_ragged:
        span = locate_span(radix, ir.group_index())
        with ir.when(span.start < span.length):
            yield span
        return
    listed = ir.load(ir.parameter("tally", POINTER), 0, U32)
    with ir.count(ir.group_index(), listed, ir.parameter("groups", U32)) as number:
        entry = ir.load(
            ir.parameter("spans", POINTER), number * TABLE_FIELDS, radix.position, TABLE_FIELDS, alignment=16
        )
        order, room, origin, length = entry.elements()
        with ir.when(length.differs(0)):
            yield Span(radix, number, ir.constant(0, U32), order.to(U32), room, origin, length)
            ir.barrier()


@dataclass(frozen=True)
class ListSpans:
    """A thread for each segment adds its spans to a cleared table, if it is long.

    The table has room for all unless offsets are out of order. Segments that do not fit are left out whole.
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
        shortest, most = (ir.parameter(name, self.position) for name in ("span_length", "most_spans"))
        room = ((length - 1) // (most * shortest) + 1) * shortest
        spans = ((length - 1) // room + 1).to(U32)
        tally, capacity = ir.parameter("tally", POINTER), ir.parameter("span_capacity", U32)
        first = ir.atomic("add", tally, 0, spans)
        fits = first + spans <= capacity
        with ir.when(~fits):
            ir.atomic("minimum", tally, 0, capacity)  # so that it never wraps, or ends past the table
        with ir.when(fits), ir.count(0, spans) as order:
            entry = ir.join([order.to(self.position), room, start, length])
            ir.store(ir.parameter("spans", POINTER), (first + order) * TABLE_FIELDS, entry, alignment=16)
