"""Finds where the groups of a sorted row start, on either kind of device. A group's keys have equal `key >> shift`.

    key >> shift        0 0 2 2 3
    four groups         0 2 2 4 5     an offset for each group, even an empty one, and the end: a search for each
    no number given     0 2 4 5       an offset for each group that has keys, and the end: a stream compaction

The compaction cuts the row into spans. One launch counts the changes of group in each span. In the next, a span adds up
the counts before it and lists its own changes from there.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from lanewise import ir
from lanewise.blocks.collectives import SUM, block_reduce, block_scan, synchronise, warp_reduce
from lanewise.blocks.control import MASK_BITS, each_bit, first_where
from lanewise.blocks.rows import Arguments, open_row
from lanewise.blocks.scratch import Scratch
from lanewise.core.dtypes import POINTER, U32, U64, DType
from lanewise.core.integers import ceil_divide, floor_power_of_two, round_up
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Schedule, Value
from lanewise.kernels.sort.keys import to_key, word_for
from lanewise.kernels.sort.problem import Grouping

GPU_THREADS = 256
GPU_WIDTH = 8  # neighbouring keys that a thread compares at once; on a CPU, a mask's worth
SPANS_PER_PROCESSOR, LEAST_SPAN = 8, 8192
SEARCHING_THREADS = 1024  # a processor. While there is room for that, a whole warp searches for each offset
CPU_SEARCHES = 256  # a task


def plan_offsets(problem: Grouping, traits: Traits) -> Schedule:
    """The launches that follow the sort."""
    values, length = problem.sort.values, problem.sort.rows.length
    assert values
    arguments = {"values": (values.address,), **offset_arguments(problem)}
    threads = min(GPU_THREADS, floor_power_of_two(traits.block_threads))
    if problem.group_count is not None:
        return Schedule((_launch_search(values.dtype, problem.group_count + 1, arguments, min(threads, 128), traits),))
    width, scratch = GPU_WIDTH if traits.kind == "gpu" else MASK_BITS, Scratch()
    span = round_up(max(ceil_divide(length, SPANS_PER_PROCESSOR * traits.processors), LEAST_SPAN), threads * width)
    spans, size = ceil_divide(length, span), length * values.dtype.bytes
    # No span needs the count of the last one, so a short row takes one launch, which reads no count.
    counts = scratch.take((spans - 1) * U64.bytes) if spans > 1 else problem.offsets.address
    arguments |= {"span_length": (span,), "counts": (counts,)}
    spec = ListChanges(values.dtype.raw, threads, width, writes=True)
    count = Launch(replace(spec, writes=False), spans - 1, arguments, work=size, detail="count where groups start")
    write = Launch(spec, spans, arguments, work=4 * size, detail="list where groups start")
    scratch.count_pass(size + (spans - 1) * span * values.dtype.bytes)
    return scratch.schedule([count, write] if spans > 1 else [write])


def offset_arguments(problem: Grouping) -> Arguments:
    return {
        "key_count": (problem.sort.rows.length,),
        "shift": (problem.shift,),
        "offset_count": ((problem.group_count or 0) + 1,),
        "zero_high_bits": (-problem.sort.keys.dtype.limits[0] >> problem.shift,),
        "offsets": (problem.offsets.address,),
        **({"run_count": (problem.run_count.address,)} if problem.run_count else {}),
    }


def _launch_search(dtype: DType, count: int, arguments: Arguments, threads: int, traits: Traits) -> Launch:
    has_room = count * traits.warp_size <= SEARCHING_THREADS * traits.processors
    lanes = traits.warp_size if traits.kind == "gpu" and traits.has_shuffles and has_room else 1
    spec = SearchOffsets(dtype, threads, lanes, threads // lanes if traits.kind == "gpu" else CPU_SEARCHES)
    return Launch(spec, ceil_divide(count, spec.share), arguments, work=512 * count, detail="a search for each group")


@dataclass(frozen=True)
class SearchOffsets:
    dtype: DType
    threads: int
    lanes: int  # of one search
    share: int  # the searches of a thread block

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("search_offsets", traits, self.threads) as builder:
            first, thread = ir.block_index().to(U64) * self.share, ir.thread_index()
            stop = ir.minimum(first + self.share, ir.parameter("offset_count", U64))
            with ir.count(first + (thread // self.lanes).to(U64), stop, self.threads // self.lanes) as group:
                position = keys_before(group, ir.parameter("key_count", U64), self._key_at, self.lanes)
                ir.store(ir.parameter("offsets", POINTER), group, position, mask=(thread % self.lanes).equal(0))
        return builder.finish()

    def _key_at(self, position: Value) -> Value:
        bits = open_row("values", self.dtype.raw, (), is_dense=True).load(position)
        return to_key(bits.to(word_for(self.dtype)), self.dtype)


def keys_before(group: Value, length: Value, key_at: Callable[[Value], Value], lanes: int = 1) -> Value:
    """How many sorted keys lie in earlier groups: by bisection, or with a whole warp, by probing a key a lane."""

    def is_before(position: Value) -> Value:
        return _high_bits(key_at(position)) < group + ir.parameter("zero_high_bits", U64)

    if lanes == 1:
        return first_where(0, length, lambda position: ~is_before(position))
    low, high = ir.Variable(ir.constant(0, length.dtype)), ir.Variable(length)
    with ir.repeat():
        ir.leave_if(low.get().equal(high.get()))
        step = (high.get() - low.get()) // lanes + 1
        probe = low.get() + (ir.thread_index() % lanes + 1).to(step.dtype) * step - 1
        counts = is_before(ir.minimum(probe, high.get() - 1)) & (probe < high.get())
        steps = warp_reduce(counts.to(U32), SUM, lanes)
        low.set(low.get() + steps.to(step.dtype) * step)
        high.set(ir.minimum(low.get() + step - 1, high.get()))
    return low.get()


def groups_up_to(key: Value) -> Value:
    """How many of the numbered groups start at or before a key."""
    high_bits, zero = _high_bits(key), ir.parameter("zero_high_bits", U64)
    return ir.select(high_bits < zero, 0, ir.minimum(high_bits - zero, ir.parameter("offset_count", U64) - 1) + 1)


def _high_bits(key: Value) -> Value:
    return (key >> ir.parameter("shift", U32).to(key.dtype)).to(U64)


@dataclass(frozen=True)
class ListChanges:
    """A thread block counts or writes the changes of one span. Change p lies between the keys at p and p + 1."""

    raw: DType
    threads: int
    width: int
    writes: bool

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("list_changes" if self.writes else "count_changes", traits, self.threads) as builder:
            length, span = ir.parameter("key_count", U64), ir.parameter("span_length", U64)
            counts = ir.parameter("counts", POINTER)
            start, total = ir.block_index().to(U64) * span, ir.Variable(ir.constant(0, U64))
            stop = ir.minimum(start + span, length - 1)
            if self.writes:
                with ir.count(ir.thread_index(), ir.block_index(), self.threads) as earlier:
                    total.set(total.get() + ir.load(counts, earlier, U64))
                self._write(start, stop, block_reduce(total.get(), SUM, self.threads) + 1, start + span >= length)
            else:
                with ir.count(start + self._own_first(), stop, self.threads * self.width) as first:
                    total.set(total.get() + ir.popcount(self._changes(first, stop)).to(U64))
                count = block_reduce(total.get(), SUM, self.threads)
                ir.store(counts, ir.block_index(), count, mask=ir.thread_index().equal(0))
        return builder.finish()

    def _write(self, start: Value, stop: Value, first_slot: Value, is_last: Value) -> None:
        offsets, length = ir.parameter("offsets", POINTER), ir.parameter("key_count", U64)
        next_slot = ir.Variable(first_slot)
        with ir.count(start, stop, self.threads * self.width) as tile:
            first = tile + self._own_first()
            changes = self._changes(first, stop)
            before, total = block_scan(ir.popcount(changes), SUM, self.threads)
            with each_bit(changes, next_slot.get() + before.to(U64), length) as (bit, slot):
                ir.store(offsets, slot, first + bit.to(U64) + 1)
            next_slot.set(next_slot.get() + total.to(U64))
            synchronise(self.threads)
        with ir.when(is_last & ir.thread_index().equal(0)):
            ir.store(offsets, 0, ir.constant(0, U64))
            ir.store(offsets, next_slot.get(), length)
            ir.store(ir.parameter("run_count", POINTER), 0, next_slot.get())

    def _own_first(self) -> Value:
        return (ir.thread_index() * self.width).to(U64)

    def _changes(self, first: Value, stop: Value) -> Value:
        """The mask of this thread's changes from `first` on, as far as `stop`."""
        values = open_row("values", self.raw, (), is_dense=True)
        high_bits = (ir.constant(-1, U64) << ir.parameter("shift", U32).to(U64)).to(self.raw)

        def mask(position: Value, width: int) -> Value:
            difference = values.load(position, width) ^ values.load(position + 1, width)
            return ir.mask_bits((difference & high_bits).differs(0))

        changes, is_whole = ir.Variable(ir.constant(0, U32)), first + self.width <= stop
        with ir.when(is_whole):
            changes.set(mask(first, self.width))
        with ir.when(~is_whole), ir.count(first, stop) as position:
            changes.set(changes.get() | mask(position, 1) << (position - first).to(U32))
        return changes.get()
