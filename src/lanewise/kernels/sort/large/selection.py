"""Top-k of a chunk of a row by one group, in one read.

A sample gives a bound that a few more than k items are likely to be within. The group reads the chunk and collects
those in local memory. If the sample misled it, so that they are too few or do not fit, it finds a sure bound by radix
selection over the whole chunk and collects again: slower, and just as exact. It then picks the best k of the collected,
and either hands them to the next launch as candidates or sorts them into the result.
"""

from __future__ import annotations

from dataclasses import dataclass

from lanewise import ir
from lanewise.core.dtypes import F32, S64, U32, DType
from lanewise.core.traits import Traits
from lanewise.ir import Value
from lanewise.kernels.sort.keys import choose, worst_bits
from lanewise.kernels.sort.large.addressing import Row, open_row, split_number, split_row, valid_length
from lanewise.kernels.sort.large.bounds import BoundFinder, Item, Items, greatest_item
from lanewise.kernels.sort.large.digits import comparable, restore, word_type
from lanewise.kernels.sort.slabs import Block, Shelf, Slabs

SAMPLE_RUN = 8  # neighbours that are sampled together, since memory delivers them together
SAMPLE_DEPTH = 4
DEVIATIONS = 4  # the sample's margin; on independent keys it misleads about one chunk in 10^4
GOLDEN_RATIO = 0x9E3779B9


@dataclass(frozen=True)
class Select:
    dtype: DType
    descending: bool
    position: DType
    modes: int
    is_strided: bool
    lengths: DType | None
    reads_candidates: bool  # of an earlier launch, in place of the keys
    indices: DType | None  # if given, the chunk is the whole row and this launch writes the results
    is_sorted: bool
    threads: int
    capacity: int  # of the collected items
    winners: int  # a power of two from k up
    depth: int = 16
    ahead: int = 0
    warm: int = 0
    resident_groups: int = 2

    @property
    def block(self) -> Block:
        return Block(max(self.winners // self.threads, 1), min(self.winners, self.threads))

    @property
    def local_bytes(self) -> int:
        item = word_type(self.dtype).bytes + self.position.bytes
        return (self.capacity + self.winners) * item + 4 * self.threads + 2048

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("select", traits, self.threads, self.resident_groups) as builder:
            _Chunk(self).select()
        return builder.finish()


class _Chunk:
    def __init__(self, spec: Select) -> None:
        self.spec, self.word, self.k = spec, word_type(spec.dtype), ir.parameter("k", U32)
        self.row, self.order = split_number("row_count", ir.group_index(), 2)
        self.digits = split_row(self.row, spec.modes)
        self.keys = open_row("keys", spec.dtype.raw, self.digits, spec.is_strided)
        self.length = valid_length([self.row] if spec.reads_candidates else self.digits, spec.position, spec.lengths)
        self.chunk_length = ir.parameter("chunk_length", spec.position)
        start = ir.minimum(self.order.to(spec.position) * self.chunk_length, self.length)
        stop = ir.minimum(start + self.chunk_length, self.length)
        if spec.reads_candidates:
            self.items = self._candidates("candidates", start, stop)
        else:
            self.items = Items(self.keys, None, start, stop, lambda bits: comparable(bits, spec.dtype, spec.descending))
        self.count = (stop - start).to(U32)
        self.wanted = ir.minimum(self.k, self.count)
        self.finder = BoundFinder(spec.threads, self.word, spec.dtype.bits, spec.position)
        self.pool = self._local_items(spec.capacity)

    def select(self) -> None:
        spec = self.spec
        collected = self.pool._replace(stop=self._collect_enough())
        # A sort puts a few too many in their place, which spares the last digits of the selection.
        most = ir.constant(spec.winners, U32) if spec.indices and spec.is_sorted else self.wanted
        bound = self.finder.find(collected, self.wanted, most, 1)
        if spec.indices is None:
            self._hand_on(collected, bound)
            return
        winners = self._local_items(spec.winners)
        self._write_results(winners._replace(stop=self._collect(collected, bound, winners, 2)))

    def _local_items(self, size: int) -> Items:
        keys, positions = (Row(ir.local_memory(size * word.bytes), word) for word in (self.word, self.spec.position))
        return Items(keys, positions, ir.constant(0, U32), ir.constant(size, U32))

    def _candidates(self, name: str, start: Value, stop: Value) -> Items:
        keys = open_row(f"{name}_keys", self.word, [self.row], False)
        return Items(keys, open_row(f"{name}_positions", self.spec.position, [self.row], False), start, stop)

    def _collect_enough(self) -> Value:
        """Fill the pool with the best items, at least the wanted ones, and give their number."""
        spec = self.spec
        bound = [ir.Variable(word) for word in greatest_item(self.word, spec.position)]
        count = ir.Variable(self.count)
        with ir.when(self.count > spec.capacity):
            for variable, word in zip(bound, self._guess_bound()):
                variable.set(word)
        with ir.repeat():
            depth = spec.depth // 2 if spec.reads_candidates else spec.depth
            count.set(self._collect(self.items, Item(*(word.get() for word in bound)), self.pool, depth, 0 if spec.reads_candidates else spec.ahead))
            ir.leave_if((count.get() >= self.wanted) & (count.get() <= spec.capacity))
            for variable, word in zip(bound, self.finder.find(self.items, self.wanted, self.pool.stop, 4)):
                variable.set(word)
        return count.get()

    def _guess_bound(self) -> Item:
        """Sample a run from each of many equal stretches, at an irregular place lest the keys have a period."""
        samples, threads = ir.parameter("samples", U32), self.spec.threads  # a power of two
        run_bits = 31 - ir.leading_zeros(samples // SAMPLE_RUN)
        with ir.count(ir.thread_index(), samples, SAMPLE_DEPTH * threads) as first:
            slots, sampled = [first + turn * threads for turn in range(SAMPLE_DEPTH)], []
            for slot in slots:
                run = slot // SAMPLE_RUN
                fraction = run << 32 - run_bits | run * GOLDEN_RATIO >> run_bits
                within = ir.multiply_high(fraction, self.count // SAMPLE_RUN) * SAMPLE_RUN + slot % SAMPLE_RUN
                sampled.append(self.items.at(self.items.start + within.to(self.spec.position), slot < samples))
            for slot, item in zip(slots, sampled):
                self.pool.put(slot, item, slot < samples)
        if self.spec.warm and not self.spec.reads_candidates:
            self.items.prefetch(self.items.start, self.spec.warm * threads * self.spec.depth, threads)
        expected = self.k.to(F32) * samples.to(F32) / self.count.to(F32)
        rank = ir.minimum((expected + DEVIATIONS * ir.sqrt(expected)).to(U32) + SAMPLE_RUN + 1, samples)
        return self.finder.find(self.pool._replace(stop=samples), rank, rank + rank // 8, 1)

    def _collect(self, items: Items, bound: Item, into: Items, depth: int, ahead: int = 0) -> Value:
        """Copy the items within the bound, in any order, and give their number. If they do not fit, some are missing."""
        tally = ir.local_memory(4)
        ir.store(tally, 0, ir.constant(0, U32), mask=ir.thread_index().equal(0))
        ir.barrier()
        for batch in items.batches(self.spec.threads, depth, ahead):
            passes = [
                item.is_within(bound) if exists is None else item.is_within(bound) & exists for item, exists in batch
            ]
            count = ir.constant(0, U32)
            for passed in passes:
                count = ir.select(passed, count + 1, count)
            with ir.when(count.differs(0)):
                slot = ir.atomic("add", tally, 0, count)
                with ir.when(slot + count <= into.stop):
                    for (item, _), passed in zip(batch, passes):
                        into.put(slot, item, passed)
                        slot = ir.select(passed, slot + 1, slot)
        ir.barrier()
        total = ir.load(tally, 0, U32)
        ir.barrier()
        return total

    def _hand_on(self, collected: Items, bound: Item) -> None:
        """Every chunk but a row's last gives k candidates, so they lie end to end."""
        position, k = self.spec.position, self.k.to(self.spec.position)
        next_items = self._candidates("next", collected.start, self.k)
        assert next_items.positions
        first = self.order.to(position) * k
        own = next_items._replace(keys=next_items.keys.skip(first), positions=next_items.positions.skip(first))
        self._collect(collected, bound, own, 2)
        if self.spec.lengths:
            whole = self.length // self.chunk_length
            length = whole * k + ir.minimum(self.length - whole * self.chunk_length, k)
            open_row("next_lengths", S64, [self.row], False).store(0, length, (self.order | ir.thread_index()).equal(0))

    def _write_results(self, winners: Items) -> None:
        spec, thread, block = self.spec, ir.thread_index(), self.spec.block
        assert spec.indices and self.pool.positions
        ranks = [thread + turn * spec.threads for turn in range(block.height)]
        padding = greatest_item(self.word, spec.position)
        items = [choose(rank < winners.stop, winners.at(rank, rank < winners.stop), padding) for rank in ranks]
        if spec.is_sorted:
            shelves = [Shelf(block, row.pointer, row.dtype) for row in (self.pool.keys, self.pool.positions)]
            items = Slabs(block, shelves).sort(items)
            ranks = [thread * block.height + turn for turn in range(block.height)]
        values, indices = (
            open_row("values", spec.dtype.raw, self.digits),
            open_row("indices", spec.indices, self.digits),
        )
        for rank, (key, position) in zip(ranks, items):
            is_filled = rank < self.wanted
            bits, is_doubtful = restore(key, spec.dtype, spec.descending)
            if is_doubtful is not None:
                bits = ir.select(is_doubtful, self.keys.load(position, is_doubtful & is_filled).to(self.word), bits)
            values.store(rank, ir.select(is_filled, bits, worst_bits(spec.dtype, spec.descending)), rank < self.k)
            indices.store(rank, ir.select(is_filled, position.to(spec.indices), -1), rank < self.k)
