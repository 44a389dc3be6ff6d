"""Small things that the threads of a group do together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import U32
from lanewise.ir import Operand, Value
from lanewise.kernels.sort.large.addressing import Row


class Batch(NamedTuple):
    """A thread's positions in one step of a sweep: `first`, `first + threads` and so on, where their masks hold."""

    first: Value
    threads: int
    masks: Sequence[Value | None]

    def positions(self) -> list[Value]:
        return [self.first + turn * self.threads for turn in range(len(self.masks))]

    def load(self, row: Row) -> list[Value]:
        mine = row.skip(self.first)
        return [mine.load(turn * self.threads, mask) for turn, mask in enumerate(self.masks)]


def sweep(start: Value, stop: Value, threads: int, depth: int) -> Iterator[Batch]:
    """Deal out the positions from `start` to `stop`, `depth` a thread at a time. Threads may diverge.

    The caller's loop body is built twice: inside a loop of full batches, and for a ragged last one.
    """
    thread, stride = ir.thread_index().to(start.dtype), threads * depth
    whole = start + (stop - start) // stride * stride
    with ir.count(start + thread, whole, stride) as first:
        yield Batch(first, threads, [None] * depth)
    first = whole + thread
    with ir.when(first < stop):
        reach = (stop - first).to(U32)
        yield Batch(first, threads, [None, *(reach > turn * threads for turn in range(1, depth))])


def increment(counters: Value, index: Operand) -> Value:
    return ir.atomic("add", counters, index, ir.constant(1, U32))


def clear_local(memory: Value, words: int, threads: int) -> None:
    """The group zeroes a multiple of four words."""
    for first in range(0, words, 4 * threads):
        index = ir.thread_index() * 4 + first
        mask = index < words if first + 4 * threads > words else None
        ir.store(memory, index, ir.constant(0, U32, 4), alignment=16, mask=mask)


def sum_before(value: Value, threads: int) -> Value:
    """The sum of the value, element by element, over all earlier threads. Only the first `threads` threads count.

    The whole group must call this, and pass a barrier before it comes to the same call again.
    """
    lanes, lane = ir.traits().lanes, ir.lane_index()
    sets, own_set = -(-threads // lanes), ir.thread_index() // lanes
    distances = [1 << bit for bit in range(lanes.bit_length() - 1)]
    running = value
    for distance in distances:
        running += ir.select(lane >= distance, ir.shuffle(running, lane - distance & lanes - 1), 0)
    size = value.dtype.bytes * value.width
    totals = ir.local_memory(sets * size)
    ir.store(totals, own_set * value.width, running, alignment=size, mask=lane.equal(lanes - 1) & (own_set < sets))
    ir.barrier()
    earlier = ir.constant(0, value.dtype, value.width)
    for first in range(0, sets, lanes):
        other, limit = lane + first, ir.minimum(own_set, sets)
        earlier += ir.load(totals, other * value.width, value.dtype, value.width, alignment=size, mask=other < limit)
    for distance in distances:
        earlier += ir.shuffle_xor(earlier, distance)
    return earlier + running - value
