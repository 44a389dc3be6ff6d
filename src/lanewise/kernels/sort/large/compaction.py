"""Writes the marked elements of a row end to end, in their order.

A group takes a span, and a thread a few neighbours of each tile. A first launch counts each span's marks, and a second
adds up the counts before its span and writes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import POINTER, U32, U64
from lanewise.core.integers import ceil_divide, round_up
from lanewise.core.traits import Traits
from lanewise.ir import Value
from lanewise.kernels.sort.large.addressing import Arguments
from lanewise.kernels.sort.large.together import prefix_sums
from lanewise.kernels.sort.problem import Rows
from lanewise.kernels.sort.scratch import Scratch

HEIGHT = 8  # neighbours a thread


class Marked(NamedTuple):
    """A thread's neighbours: which are marked, and `write(neighbour, slot)`, which stores one if it is."""

    marks: Sequence[Value]
    write: Callable[[int, Value], None]

    def number(self) -> Value:
        return sum((mark.to(U32) for mark in self.marks[1:]), self.marks[0].to(U32))

    def write_from(self, first_slot: Value, threads: int) -> Value:
        """Write the whole group's, and give the slot after them."""
        before, total = prefix_sums(self.number(), threads)
        with ir.when(self.number().differs(0)):
            slot = first_slot + before.to(U64)
            for neighbour, mark in enumerate(self.marks):
                self.write(neighbour, slot)
                slot += mark.to(U64)
        return first_slot + total.to(U64)


def cut_into_spans(rows: Rows, threads: int, scratch: Scratch, traits: Traits) -> tuple[int, Arguments]:
    """The groups of both launches, and what `Compactor` reads."""
    wanted = max(traits.processors * 2048 // threads // rows.count, 1)
    length = round_up(ceil_divide(rows.length, wanted), threads * HEIGHT)
    spans = ceil_divide(rows.length, length)
    arguments: Arguments = {"span_length": [length], "spans": [spans], "counts": [scratch.take(8 * rows.count * spans)]}
    return rows.count * spans, arguments | {"row_count": ir.pack_radices([rows.count])}


class Compactor:
    """A group's part. `mark(first, stop)` looks at a thread's neighbours from `first`, as far as `stop`."""

    def __init__(self, threads: int) -> None:
        self.threads, self._spans = threads, ir.parameter("spans", U32)
        self.row, self.order = ir.digits(ir.group_index(), "row_count")
        self._counts = ir.advance(ir.parameter("counts", POINTER), self.row * self._spans, U64)
        self.is_first = (self.order | ir.thread_index()).equal(0)  # one thread a row
        self.start = self.order.to(U64) * ir.parameter("span_length", U64)

    def stop(self, length: Value) -> Value:
        return ir.maximum(ir.minimum(self.start + ir.parameter("span_length", U64), length.to(U64)), self.start)

    def store_count(self, share: Value) -> None:
        """Each thread gives a share of the span's marks."""
        _, total = prefix_sums(share.to(U64), self.threads)
        ir.store(self._counts, self.order, total, mask=ir.thread_index().equal(0))

    def add_up_counts(self) -> list[Value]:
        """The marks before this span, and in the whole row."""
        sums = ir.Variable(ir.constant(0, U64, 2))
        with ir.count(ir.thread_index(), self._spans, self.threads) as order:
            count = ir.load(self._counts, order, U64)
            sums.set(sums.get() + ir.join([ir.select(order < self.order, count, 0), count]))
        return prefix_sums(sums.get(), self.threads)[1].elements()

    def count(self, length: Value, mark: Callable[[Value, Value], Marked]) -> None:
        share, stop = ir.Variable(ir.constant(0, U32)), self.stop(length)
        with ir.count(self.start + (ir.thread_index() * HEIGHT).to(U64), stop, self.threads * HEIGHT) as first:
            share.set(share.get() + mark(first, stop).number())
        self.store_count(share.get())

    def write(self, length: Value, mark: Callable[[Value, Value], Marked], first_slot: Value) -> None:
        slot, stop = ir.Variable(first_slot), self.stop(length)
        with ir.count(self.start, stop, self.threads * HEIGHT) as tile:
            slot.set(mark(tile + (ir.thread_index() * HEIGHT).to(U64), stop).write_from(slot.get(), self.threads))
            ir.barrier()


def existing(first: Value, stop: Value) -> list[Value]:
    """Which of a thread's neighbours lie before `stop`."""
    reach = ir.minimum(ir.maximum(stop, first) - first, HEIGHT).to(U32)
    return [reach > neighbour for neighbour in range(HEIGHT)]
