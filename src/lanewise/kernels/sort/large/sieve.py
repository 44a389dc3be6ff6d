"""Top-k where k is more than local memory holds: the head of a stable sort, of only those keys that may be in it.

A sample gives each row a bound, and the keys within it are kept, in order. If they turn out fewer than k, all are kept.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64, U32, U64, DType
from lanewise.core.integers import ceil_divide, floor_power_of_two
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Schedule, Value
from lanewise.kernels.sort.keys import choose
from lanewise.kernels.sort.large.addressing import (
    Arguments,
    Input,
    open_row,
    row_arguments,
    strip_arguments,
)
from lanewise.kernels.sort.large.bounds import BoundFinder
from lanewise.kernels.sort.large.compaction import HEIGHT, Compactor, Marked, cut_into_spans, existing
from lanewise.kernels.sort.large.items import Elements, Item, Order, Stored
from lanewise.kernels.sort.large.job import Job
from lanewise.kernels.sort.large.radix import plan_radix
from lanewise.kernels.sort.problem import Sort, Strip, TopK
from lanewise.kernels.sort.scratch import Scratch

SAMPLES_A_THREAD = 4
WORTHWHILE_RATIO = 3  # of a row's length to k: sieving costs about as much as one radix pass of four


def order_of(problem: TopK) -> Order:
    return Order(problem.keys.dtype, problem.descending, U32 if problem.rows.length < 1 << 31 else U64)


def topk_arguments(problem: TopK) -> Arguments:
    rows = problem.rows
    arguments: Arguments = {"k": [problem.k], "length": [rows.length], "position_bits": [rows.length.bit_length()]}
    for name in ("keys", "values", "indices", "lengths"):
        arguments |= strip_arguments(name, rows, strip) if (strip := getattr(problem, name)) else {}
    return arguments | row_arguments(rows) | {"row_count": ir.pack_radices([rows.count])}


def plan_head_of_sort(problem: TopK, traits: Traits) -> Schedule:
    rows, scratch, threads = problem.rows, Scratch(), min(256, floor_power_of_two(traits.group_threads))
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
    groups, arguments = cut_into_spans(rows, threads, scratch, traits)
    arguments |= {**topk_arguments(problem), "bounds": [scratch.take(16 * rows.count)]}
    for name, strip in kept.items():
        arguments |= strip_arguments(name, rows, strip)
    launches += [Launch(replace(spec, writes=writes), groups, arguments) for writes in (False, True)]
    job = Job(sort._replace(keys=kept["kept_keys"]), problem.k, kept["kept_lengths"], kept["kept_positions"])
    return Schedule(tuple(launches)).then(plan_radix(job, traits, scratch))


@dataclass(frozen=True)
class Sieve:
    order: Order
    input: Input
    threads: int
    writes: bool = False

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("keep_best" if self.writes else "count_best", traits, self.threads) as builder:
            span, position = Compactor(self.threads), self.order.position
            digits = self.input.digits(span.row)
            keys, length = self.input.open("keys", self.order.dtype.raw, digits), self.input.length(digits, position)
            row = Elements(self.order, keys, ir.constant(0, position), length)
            bounds = Stored(self.order, ir.parameter("bounds", POINTER), row.start, row.stop)
            if self.writes:
                self._keep(span, row, bounds.at(span.row), digits)
            else:
                bounds.put(span.row, self._count(span, row), span.is_first)
        return builder.finish()

    def _count(self, span: Compactor, row: Elements) -> Item:
        """Gives the bound. Every group of a row draws the same sample, which is quicker than a launch for that."""
        pool, position = Stored.in_local_memory(self.order, SAMPLES_A_THREAD * self.threads), self.order.position
        bound = BoundFinder(self.order, self.threads).guess(row, pool, ir.parameter("k", U64), pool.stop)
        own = replace(row, start=span.start.to(position), stop=span.stop(row.stop).to(position))
        share = ir.Variable(ir.constant(0, U32))
        for found in own.batches(self.threads, 16):
            for item, exists in found:
                share.set(share.get() + item.is_within(bound, exists).to(U32))
        span.store_count(share.get())
        return bound

    def _keep(self, span: Compactor, row: Elements, guess: Item, digits: list[Value]) -> None:
        length, (before, total) = row.stop.to(U64), span.add_up_counts()
        is_enough = total >= ir.minimum(ir.parameter("k", U64), length)
        bound = Item(*choose(is_enough, guess, self.order.greatest()))
        open_row("kept_lengths", S64, digits, False).store(0, ir.select(is_enough, total, length), span.is_first)
        keys = open_row("kept_keys", self.order.dtype.raw, digits, False)
        positions = open_row("kept_positions", self.order.position, digits, False)

        def mark(first: Value, stop: Value) -> Marked:
            exists, own = existing(first, stop), row.row.skip(first)
            elements = [own.load(neighbour, mask) for neighbour, mask in enumerate(exists)]
            ir.prefetch(own.skip(ir.constant(2 * self.threads * HEIGHT, U32)).pointer)
            items = [self.order.item(bits, first + neighbour) for neighbour, bits in enumerate(elements)]
            marks = [item.is_within(bound, mask) for item, mask in zip(items, exists)]

            def write(neighbour: int, slot: Value) -> None:
                keys.store(slot, elements[neighbour], marks[neighbour])
                positions.store(slot, items[neighbour].position, marks[neighbour])

            return Marked(marks, write)

        span.write(length, mark, ir.select(is_enough, before, span.start))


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
            row, order = ir.digits(ir.group_index(), "row_count")
            digits = self.input.digits(row)
            first = self.input.length(digits, U64) + (order * self.threads + ir.thread_index()).to(U64)
            with ir.count(first, ir.parameter("k", U64), ir.parameter("spans", U64) * self.threads) as slot:
                self.order.fill(slot, self.indices, digits)
        return builder.finish()
