"""Top-k where k is more than local memory holds: the head of a stable sort, of only those keys that may be in it.

A sample gives each row a bound, and the keys within it are kept, in order. If they turn out fewer than k, all are kept.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64, U32, U64, DType
from lanewise.core.integers import ceil_divide, floor_power_of_two, round_up
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Schedule, Value
from lanewise.kernels.sort.keys import choose
from lanewise.kernels.sort.large.addressing import (
    Arguments,
    Input,
    open_row,
    position_type,
    row_arguments,
    strip_arguments,
)
from lanewise.kernels.sort.large.bounds import BoundFinder
from lanewise.kernels.sort.large.items import Elements, Item, Order, Stored
from lanewise.kernels.sort.large.job import Job
from lanewise.kernels.sort.large.radix import plan_radix
from lanewise.kernels.sort.large.together import prefix_sums
from lanewise.kernels.sort.problem import Sort, Strip, TopK
from lanewise.kernels.sort.scratch import Scratch

SAMPLES_A_THREAD = 4
HEIGHT = 8  # neighbours a thread, when they are kept
WORTHWHILE_RATIO = 3  # of a row's length to k: sieving costs about as much as one radix pass of four


def order_of(problem: TopK) -> Order:
    return Order(problem.keys.dtype, problem.descending, position_type(problem.rows))


def topk_arguments(problem: TopK) -> Arguments:
    rows = problem.rows
    arguments: Arguments = {"k": [problem.k], "length": [rows.length], "position_bits": [rows.length.bit_length()]}
    for name in ("keys", "values", "indices", "lengths"):
        arguments |= strip_arguments(name, rows, strip) if (strip := getattr(problem, name)) else {}
    return arguments | row_arguments(rows) | {"row_count": ir.pack_radices([rows.count])}


def plan_head_of_sort(problem: TopK, traits: Traits) -> Schedule:
    rows, scratch, threads = problem.rows, Scratch(), min(256, floor_power_of_two(traits.block_threads))
    sort = Sort(rows, problem.keys, problem.descending, problem.values, problem.indices)
    launches = [_fill_short_rows(problem, problem.lengths, threads, traits)] if problem.lengths else []
    if rows.length < WORTHWHILE_RATIO * problem.k:
        return Schedule(tuple(launches)).then(plan_radix(Job(sort, problem.k, problem.lengths), traits))
    spec = Sieve(order_of(problem), Input.of(rows, [problem.keys], problem.lengths), threads)
    kept = {
        "kept_keys": scratch.dense(spec.order.dtype, rows),
        "kept_positions": scratch.dense(spec.order.position, rows),
        "kept_lengths": scratch.dense(S64, rows._replace(length=1)),
    }
    wanted_spans = max(traits.processors * 2048 // threads // rows.count, 1)
    span = round_up(ceil_divide(rows.length, wanted_spans), threads * HEIGHT)
    spans = ceil_divide(rows.length, span)
    groups, arguments = rows.count * spans, topk_arguments(problem) | {"span_length": [span], "spans": [spans]}
    arguments |= {"counts": [scratch.take(8 * groups)], "bounds": [scratch.take(16 * rows.count)]}
    for name, strip in kept.items():
        arguments |= strip_arguments(name, rows, strip)
    launches += [Launch(replace(spec, writes=writes), groups, arguments) for writes in (False, True)]
    job = Job(sort._replace(keys=kept["kept_keys"]), problem.k, kept["kept_lengths"], kept["kept_positions"])
    return Schedule(tuple(launches)).then(plan_radix(job, traits, scratch))


@dataclass(frozen=True)
class Sieve:
    """A first launch counts each span's keys within the bound. A second adds up the counts before it, and writes."""

    order: Order
    input: Input
    threads: int
    writes: bool = False

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("keep_best" if self.writes else "count_best", traits, self.threads) as builder:
            if self.writes:
                _Span(self).keep()
            else:
                _Span(self).count()
        return builder.finish()


class _Span:
    def __init__(self, spec: Sieve) -> None:
        self.order, self.threads, position = spec.order, spec.threads, spec.order.position
        number, self.earlier = ir.digits(ir.block_index(), "row_count")
        self.digits, self.spans = spec.input.digits(number), ir.parameter("spans", U32)
        keys, length = (
            spec.input.open("keys", self.order.dtype.raw, self.digits),
            spec.input.length(self.digits, position),
        )
        span_length = ir.parameter("span_length", position)
        start = ir.minimum(self.earlier.to(position) * span_length, length)
        self.row = Elements(self.order, keys, ir.constant(0, position), length)
        self.own = replace(self.row, start=start, stop=start + ir.minimum(span_length, length - start))
        self.counts = ir.advance(ir.parameter("counts", POINTER), number * self.spans, position)
        self.bound = Stored(self.order, ir.parameter("bounds", POINTER), start, start).skip(number)
        self.is_first = (self.earlier | ir.thread_index()).equal(0)  # one thread a row

    def count(self) -> None:
        """Every group of a row draws the same sample, which is quicker than a launch for that."""
        pool = Stored.in_shared_memory(self.order, SAMPLES_A_THREAD * self.threads)
        bound = BoundFinder(self.order, self.threads).guess(self.row, pool, ir.parameter("k", U64), pool.stop)
        self.bound.put(0, bound, self.is_first)
        share = ir.Variable(ir.constant(0, U32))
        for found in self.own.batches(self.threads, 16):
            for item, exists in found:
                share.set(share.get() + item.is_within(bound, exists).to(U32))
        _, total = prefix_sums(share.get().to(self.order.position), self.threads)
        ir.store(self.counts, self.earlier, total, mask=ir.thread_index().equal(0))

    def keep(self) -> None:
        length, (before, total) = self.row.stop, self._add_up_counts()
        is_enough = total >= ir.minimum(ir.parameter("k", length.dtype), length)
        bound = Item(*choose(is_enough, self.bound.at(0), self.order.greatest()))
        open_row("kept_lengths", S64, self.digits, False).store(0, ir.select(is_enough, total, length), self.is_first)
        slot = ir.Variable(ir.select(is_enough, before, self.own.start))
        with ir.count(self.own.start, self.own.stop, self.threads * HEIGHT) as tile:
            slot.set(self._keep_tile(tile + (ir.thread_index() * HEIGHT).to(tile.dtype), bound, slot.get()))
            ir.barrier()

    def _add_up_counts(self) -> list[Value]:
        """The count before this span, and in the whole row."""
        sums = ir.Variable(ir.constant(0, self.order.position, 2))
        with ir.count(ir.thread_index(), self.spans, self.threads) as span:
            count = ir.load(self.counts, span, self.order.position)
            sums.set(sums.get() + ir.join([ir.select(span < self.earlier, count, 0), count]))
        return prefix_sums(sums.get(), self.threads)[1].elements()

    def _keep_tile(self, first: Value, bound: Item, first_slot: Value) -> Value:
        """This thread has the neighbours from `first`. Gives the slot after the whole group's."""
        own, reach = self.row.row.skip(first), ir.maximum(self.own.stop, first) - first
        elements = [own.load(turn, reach > turn) for turn in range(HEIGHT)]
        ir.prefetch(own.skip(ir.constant(2 * self.threads * HEIGHT, U32)).pointer)
        marks = [
            self.order.item(bits, first + turn).is_within(bound, reach > turn) for turn, bits in enumerate(elements)
        ]
        count = sum((mark.to(U32) for mark in marks[1:]), marks[0].to(U32))
        before, total = prefix_sums(count, self.threads)
        with ir.when(count.differs(0)):
            slot = first_slot + before.to(first.dtype)
            for turn, (bits, mark) in enumerate(zip(elements, marks)):
                open_row("kept_keys", bits.dtype, self.digits, False).store(slot, bits, mark)
                open_row("kept_positions", first.dtype, self.digits, False).store(slot, first + turn, mark)
                slot += mark.to(first.dtype)
        return first_slot + total.to(first.dtype)


def _fill_short_rows(problem: TopK, lengths: Strip, threads: int, traits: Traits) -> Launch:
    spec = FillShortRows(order_of(problem), problem.indices.dtype, Input.of(problem.rows, [], lengths), threads)
    spans = min(ceil_divide(problem.k, 16 * threads), 4 * traits.processors)
    return Launch(spec, problem.rows.count * spans, {**topk_arguments(problem), "spans": [spans]})


@dataclass(frozen=True)
class FillShortRows:
    """Writes the slots that a short row leaves empty."""

    order: Order
    indices: DType
    input: Input
    threads: int

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("fill_short_rows", traits, self.threads) as builder:
            row, order = ir.digits(ir.block_index(), "row_count")
            digits = self.input.digits(row)
            first = self.input.length(digits, U64) + (order * self.threads + ir.thread_index()).to(U64)
            with ir.count(first, ir.parameter("k", U64), ir.parameter("spans", U64) * self.threads) as slot:
                self.order.fill(slot, self.indices, digits)
        return builder.finish()
