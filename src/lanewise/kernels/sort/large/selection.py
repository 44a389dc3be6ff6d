"""Top-k of a chunk of a row by one group, in one read.

A sample gives a bound that a few more than k items are likely to be within. The group reads the chunk and collects
those in local memory. If the sample misled it, so that they are too few or do not fit, it finds a sure bound by radix
selection over the whole chunk and collects again: slower, and just as exact. It then picks the best k of the collected,
and either hands them to the next launch as candidates or sorts them into the result.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64, U32, U64, DType
from lanewise.core.traits import Traits
from lanewise.ir import Value
from lanewise.kernels.sort.keys import Key, choose, worst_bits
from lanewise.kernels.sort.large.addressing import Input, open_row, split_number
from lanewise.kernels.sort.large.bounds import BoundFinder
from lanewise.kernels.sort.large.digits import restore
from lanewise.kernels.sort.large.items import Elements, Item, Items, Order, Sifted, Stored
from lanewise.kernels.sort.large.together import PITCH
from lanewise.kernels.sort.slabs import Block, Shelf, Slabs


@dataclass(frozen=True)
class Result:
    indices: DType
    is_sorted: bool
    room: int  # a power of two from k up


@dataclass(frozen=True)
class Select:
    order: Order
    input: Input
    reads_candidates: bool  # of an earlier launch, in place of the keys
    result: Result | None  # if given, a chunk is a whole row; else the launch hands on candidates
    threads: int
    capacity: int  # of the pool of collected items
    prefetches: bool = False

    @property
    def depth(self) -> int:
        """Loads in flight a thread: 16 registers."""
        return 64 // (2 * self.order.word.bytes if self.reads_candidates else max(self.order.dtype.bytes, 4))

    @property
    def window(self) -> int:
        """How many items more than a bound admits may pass a sift."""
        return PITCH * self.depth

    @property
    def local_bytes(self) -> int:
        items = self.capacity + (self.result.room if self.result else 0)
        return items * 2 * self.order.word.bytes + 4 * self.threads + 2048

    def build(self, traits: Traits) -> ir.Kernel:
        # Two groups a processor, so that one reads while the other selects: 187 us against 289 with three.
        with ir.building("select", traits, self.threads, resident_groups=2) as builder:
            _Chunk(self).select()
        return builder.finish()


class _Chunk:
    def __init__(self, spec: Select) -> None:
        self.spec, self.k, position = spec, ir.parameter("k", U32), spec.order.position
        self.row, self.number = split_number("row_count", ir.group_index(), 2)
        self.digits = spec.input.digits(self.row)
        self.keys = spec.input.open("keys", spec.order.dtype.raw, self.digits)
        self.length = spec.input.length([self.row] if spec.reads_candidates else self.digits, position)
        self.chunk_length = ir.parameter("chunk_length", position)
        start = ir.minimum(self.number.to(position) * self.chunk_length, self.length)
        stop = ir.minimum(start + self.chunk_length, self.length)
        self.items: Items = Elements(spec.order, self.keys, start, stop, spec.prefetches)
        if spec.reads_candidates:
            self.items = self._candidates("candidates", start, stop)
        self.wanted = ir.minimum(self.k, (stop - start).to(U32))
        self.finder, self.pool = (
            BoundFinder(spec.order, spec.threads),
            Stored.in_local_memory(spec.order, spec.capacity),
        )

    def select(self) -> None:
        result, collected = self.spec.result, replace(self.pool, stop=self._collect_enough())
        # A sort puts a few too many in their place, which spares the last digits of the selection.
        most = ir.constant(result.room, U32) if result and result.is_sorted else self.wanted
        best = collected.sift(self.finder.find(collected, self.wanted, most), self.spec.threads, 4)
        if result is None:
            self._hand_on(best)
        else:
            winners = Stored.in_local_memory(self.spec.order, result.room)
            self._write_result(replace(winners, stop=self._collect(best, winners)), result)

    def _candidates(self, name: str, start: Value, stop: Value) -> Stored:
        stored = Stored(self.spec.order, ir.parameter(name, POINTER), start, stop)
        return stored.skip(self.row.to(U64) * ir.parameter(f"{name}_pitch", U64))

    def _collect_enough(self) -> Value:
        """Fill the pool with the best items, at least the wanted ones, and give their number."""
        spec, guess = self.spec, self.finder.guess(self.items, self.pool, self.k, ir.parameter("samples", U32))
        bound, count = [ir.Variable(word) for word in guess], ir.Variable(self.wanted)
        with ir.repeat():
            passing = self.items.sift(Item(*(word.get() for word in bound)), spec.threads, spec.depth)
            count.set(self._collect(passing, self.pool))
            ir.leave_if((count.get() >= self.wanted) & (count.get() <= spec.capacity))
            for variable, word in zip(
                bound, self.finder.find(self.items, self.wanted, self.pool.stop - spec.window, 4)
            ):
                variable.set(word)
        return count.get()

    def _collect(self, batches: Iterator[Sifted], into: Stored) -> Value:
        """Store the items that pass, in any order, and give their number. If they do not fit, some are missing."""
        tally = ir.local_memory(4)
        ir.store(tally, 0, ir.constant(0, U32), mask=ir.thread_index().equal(0))
        ir.barrier()
        for sifted in batches:
            count = ir.constant(0, U32)
            for _, passes in sifted:
                count = ir.select(passes, count + 1, count)
            with ir.when(count.differs(0)):
                slot = ir.atomic("add", tally, 0, count)
                with ir.when(slot + count <= into.stop):
                    into.skip(slot).append(sifted)
        ir.barrier()
        total = ir.load(tally, 0, U32)
        ir.barrier()
        return total

    def _hand_on(self, best: Iterator[Sifted]) -> None:
        """Every chunk but a row's last gives k candidates, so they lie end to end."""
        k = self.k.to(self.length.dtype)
        self._collect(best, self._candidates("next", self.pool.start, self.k).skip(self.number.to(k.dtype) * k))
        if self.spec.input.lengths:
            whole = self.length // self.chunk_length
            length = whole * k + ir.minimum(self.length - whole * self.chunk_length, k)
            is_first = (self.number | ir.thread_index()).equal(0)
            ir.store(ir.parameter("next_lengths", POINTER), self.row, length.to(S64), mask=is_first)

    def _write_result(self, winners: Stored, result: Result) -> None:
        order, threads, thread = self.spec.order, self.spec.threads, ir.thread_index()
        block = Block(max(result.room // threads, 1), min(result.room, threads))
        ranks = [thread + turn * threads for turn in range(block.height)]
        items = [choose(rank < winners.stop, winners.at(rank, rank < winners.stop), order.greatest()) for rank in ranks]
        if result.is_sorted:
            items, ranks = self._sort(items, block), [thread * block.height + turn for turn in range(block.height)]
        values = open_row("values", order.dtype.raw, self.digits)
        indices = open_row("indices", result.indices, self.digits)
        for rank, (key, position) in zip(ranks, items):
            is_filled = rank < self.wanted
            bits, is_doubtful = restore(key, order.dtype, order.descending)
            if is_doubtful is not None:
                bits = ir.select(is_doubtful, self.keys.load(position, is_doubtful & is_filled).to(key.dtype), bits)
            values.store(rank, ir.select(is_filled, bits, worst_bits(order.dtype, order.descending)), rank < self.k)
            indices.store(rank, ir.select(is_filled, position.to(result.indices), -1), rank < self.k)

    def _sort(self, items: list[Key], block: Block) -> list[Key]:
        """Each half of the pool, which is free by now, serves as a shelf."""
        halves = (self.pool, self.pool.skip(self.spec.capacity // 2))
        return Slabs(block, [Shelf(block, half.pointer, word.dtype) for half, word in zip(halves, items[0])]).sort(
            items
        )
