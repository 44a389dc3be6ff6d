"""Small things that the threads of a group do together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import U32
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import GPU_LINE_BYTES
from lanewise.ir import Operand, Value
from lanewise.kernels.sort.large.addressing import Row

PITCH = 32  # threads that take neighbouring positions of a sweep


class Batch(NamedTuple):
    """One step of a sweep. Every PITCH threads share a window of neighbouring positions, and take turns in it."""

    start: Value  # the group's first position
    window: Value  # the window's
    first: Value  # the thread's
    masks: Sequence[Value | None]

    def positions(self) -> list[Value]:
        return [self.first + turn * PITCH for turn in range(len(self.masks))]

    def load(self, row: Row) -> list[Value]:
        own = row.skip(self.first)
        return [own.load(turn * PITCH, mask) for turn, mask in enumerate(self.masks)]


def sweep(start: Value, stop: Value, threads: int, depth: int) -> Iterator[Batch]:
    """Deal out the positions from `start` to `stop`, `depth` a thread at a time. Threads may diverge.

    The caller's loop body is built twice: inside a loop of full batches, and for a ragged last one.
    """
    thread, stride = ir.thread_index(), threads * depth
    window, lane = (thread // PITCH * (PITCH * depth)).to(start.dtype), (thread % PITCH).to(start.dtype)
    whole = start + (stop - start) // stride * stride
    with ir.count(start, whole, stride) as base:
        yield Batch(base, base + window, base + (window + lane), [None] * depth)
    first = whole + (window + lane)
    with ir.when(first < stop):
        reach = (stop - first).to(U32)
        yield Batch(whole, whole + window, first, [None, *(reach > turn * PITCH for turn in range(1, depth))])


def prefetch(row: Row, start: Value, stop: Value, count: int, threads: int) -> None:
    """The group asks for the cache lines of `count` elements from `start`, as far as `stop`."""
    per_line = GPU_LINE_BYTES // row.dtype.bytes
    for first in range(0, count, per_line * threads):
        within = ir.thread_index() * per_line + first
        index = start + within.to(start.dtype)
        with ir.when((within < count) & (index < stop)):
            ir.prefetch(row.skip(index).pointer)


def increment(counters: Value, index: Operand) -> Value:
    return ir.atomic("add", counters, index, ir.constant(1, U32))


def clear_local(memory: Value, words: int, threads: int) -> None:
    """The group zeroes a multiple of four words."""
    for first in range(0, words, 4 * threads):
        index = ir.thread_index() * 4 + first
        mask = index < words if first + 4 * threads > words else None
        ir.store(memory, index, ir.constant(0, U32, 4), alignment=16, mask=mask)


def prefix_sums(value: Value, threads: int) -> tuple[Value, Value]:
    """The sums of the value, element by element, over the earlier threads and over all of the first `threads`.

    The whole group must call this, and pass a barrier before it comes to the same call again.
    """
    lanes, lane, dtype, width = ir.traits().warp_size, ir.lane_index(), value.dtype, value.width
    sets, own_set, size = ceil_divide(threads, lanes), ir.thread_index() // lanes, dtype.bytes * width
    running, totals = _running_sum(value, lanes), ir.shared_memory(sets * size)
    ir.store(totals, own_set * width, running, alignment=size, mask=lane.equal(lanes - 1) & (own_set < sets))
    ir.barrier()
    before, total = running - value, ir.constant(0, dtype, width)
    for first in range(0, sets, lanes):
        count = min(sets - first, lanes)
        sums = _running_sum(
            ir.load(totals, (lane + first) * width, dtype, width, alignment=size, mask=lane < count), count
        )
        last_earlier = ir.minimum(own_set - first - 1, count - 1)
        before += ir.select(own_set > first, ir.shuffle(sums, last_earlier), 0)
        total += ir.shuffle(sums, count - 1)
    return before, total


def group_minimum(value: Value, threads: int) -> Value:
    """The least of the group's values, element by element. The whole group must call this, and only once."""
    lanes, dtype, width = ir.traits().warp_size, value.dtype, value.width
    sets, minima = threads // lanes, ir.shared_memory(threads // lanes * dtype.bytes * width)
    own = ir.thread_index() // lanes * width
    ir.store(minima, own, _minimum_of_lanes(value, lanes), alignment=16, mask=ir.lane_index().equal(0))
    ir.barrier()
    for first in range(0, sets, lanes):
        value = ir.minimum(value, ir.load(minima, (ir.lane_index() + first) % sets * width, dtype, width, alignment=16))
    return _minimum_of_lanes(value, min(sets, lanes))


def _minimum_of_lanes(value: Value, lanes: int) -> Value:
    for bit in range(lanes.bit_length() - 1):
        value = ir.minimum(value, ir.shuffle_xor(value, 1 << bit))
    return value


def _running_sum(value: Value, lanes: int) -> Value:
    """Over the first so many lanes, each lane's own value included."""
    lane = ir.lane_index()
    for bit in range((lanes - 1).bit_length()):
        value += ir.select(lane >= 1 << bit, ir.shuffle(value, lane - (1 << bit) & ir.traits().warp_size - 1), 0)
    return value
