"""The kernels that prepare radix passes: they clear counters, and count digits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lanewise import ir
from lanewise.core.dtypes import POINTER, U32
from lanewise.core.traits import Traits
from lanewise.ir import Operand, Value
from lanewise.kernels.sort.large.addressing import Row
from lanewise.kernels.sort.large.digits import INPUT, Radix, find_route
from lanewise.kernels.sort.large.spans import Span, own_spans
from lanewise.kernels.sort.large.together import clear_local, increment, sweep


@dataclass(frozen=True)
class Clear:
    """Zeroes a chunk a thread."""

    threads: int

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("clear", traits, self.threads) as builder:
            chunk, zeros = ir.group_index() * self.threads + ir.thread_index(), ir.constant(0, U32, 4)
            is_inside = chunk < ir.parameter("chunks", U32)
            ir.store(ir.parameter("counters", POINTER), chunk * 4, zeros, alignment=16, mask=is_inside)
        return builder.finish()


@dataclass(frozen=True)
class CountDigits:
    """A group counts the digits of a span.

    Where passes look back, one launch adds up each row's digits of every place, and notes the places in which keys
    differ. Elsewhere a launch before each pass stores each span's digits of that pass.
    """

    radix: Radix
    threads: int
    depth: int
    copies: int  # of each counter, in neighbouring banks, so that fewer lanes collide

    @property
    def places(self) -> int:
        return self.radix.places if self.radix.looks_back else 1

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("count_digits", traits, self.threads) as builder, own_spans(self.radix) as span:
            if self.radix.looks_back:
                self._count_for_rows(span)
            else:
                self._count_for_span(span)
        return builder.finish()

    def _count_for_span(self, span: Span) -> None:
        radix, route = self.radix, find_route(self.radix, span.row)
        counters = self._count(span, span.open("keys", radix.dtype.raw, route.source), [route.place])
        with ir.count(ir.thread_index(), radix.bins, self.threads) as digit:
            total = self._total(counters, digit)
            ir.store(ir.parameter("tiles", POINTER), span.number * radix.bins + digit, total.to(radix.position))

    def _count_for_rows(self, span: Span) -> None:
        radix, thread = self.radix, ir.thread_index()
        row = span.open("keys", radix.dtype.raw, ir.constant(INPUT, U32))
        first_key, varying = radix.key(row.load(0)), ir.local_memory(4)
        ir.store(varying, 0, ir.constant(0, U32), mask=thread.equal(0))
        counters, size = self._count(span, row, range(radix.places)), radix.places * radix.bins
        with ir.count(thread, size, self.threads) as counter:
            total, place = self._total(counters, counter), counter >> radix.digit_bits
            with ir.when(total.differs(0)):
                ir.atomic("add", ir.parameter("totals", POINTER), span.row * size + counter, total.to(radix.position))
                with ir.when(radix.digit(first_key, place).differs(counter & radix.bins - 1)):
                    ir.atomic("or", varying, 0, 1 << place)
        ir.barrier()
        with ir.when(thread.equal(0)):
            ir.atomic("or", ir.parameter("passes", POINTER), span.row, ir.load(varying, 0, U32))

    def _count(self, span: Span, row: Row, places: Sequence[Operand]) -> Value:
        radix, words = self.radix, len(places) * self.radix.bins * self.copies
        counters = ir.local_memory(4 * words)
        clear_local(counters, words, self.threads)
        ir.barrier()
        mine = ir.advance(counters, ir.thread_index() & self.copies - 1, U32)

        for batch in sweep(span.start, span.stop, self.threads, self.depth):
            for bits, exists in zip(batch.load(row), batch.masks):
                with ir.when(exists):
                    for number, place in enumerate(places):
                        of_place = ir.advance(mine, number * radix.bins * self.copies, U32)
                        increment(of_place, radix.digit(radix.key(bits), place) * self.copies)
        ir.barrier()
        return counters

    def _total(self, counters: Value, counter: Value) -> Value:
        total = ir.constant(0, U32)
        for copy in range(self.copies):  # each lane starts at another copy, and so in another bank
            total += ir.load(counters, counter * self.copies + (counter + copy & self.copies - 1), U32)
        return total
