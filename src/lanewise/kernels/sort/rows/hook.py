"""HotSort's key-change hook: a group of threads that holds sorted keys finds where their high bits change.

It needs nothing from other groups but the key just before its own. To avoid two senses of "group", keys with equal
high bits are a *run* here, and a *bound* is an entry of offsets that are indexed by those bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lanewise import ir
from lanewise.core.dtypes import POINTER, U16, U32, U64
from lanewise.ir import Value
from lanewise.kernels.sort.teams import MASK_BITS, each_bit, running_sum


class Stretch(NamedTuple):
    """The part of a sorted row that a group holds."""

    number: Value  # among the row's stretches
    start: Value  # u64
    length: Value
    earlier_key: Value  # any, if it starts the row


class Hook(Protocol):
    """A step that a sorting kernel takes before its keys leave the chip. It is part of the kernel's spec."""

    def run(
        self, stretch: Stretch, threads: int, keys: Iterable[Value], key_at: Callable[[Value], Value], memory: Value
    ) -> None:
        """Threads give their `keys` in order. `memory` has a word a key, and may be what `key_at` reads."""


@dataclass(frozen=True)
class KeyChanges:
    """For an ascending sort of one row of integers, of which a thread has at most 32."""

    is_indexed: bool
    is_alone: bool  # the stretch is the whole row

    def run(
        self, stretch: Stretch, threads: int, keys: Iterable[Value], key_at: Callable[[Value], Value], memory: Value
    ) -> None:
        if self.is_indexed:
            with ir.when(stretch.length.differs(0)):
                _store_bounds(stretch, threads, key_at)
            return
        keys = list(keys)
        marks = _mark_changes(stretch, keys, key_at)
        if self.is_alone:
            close_runs(list_runs(marks, threads, len(keys), stretch.start, ir.constant(0, U64), memory))
            return
        # A run's number depends on all earlier stretches, so a small launch lists them from these marks.
        thread, (_, count) = ir.thread_index(), running_sum(ir.popcount(marks), threads)
        ir.store(ir.parameter("marks", POINTER), stretch.number.to(U64) * threads + thread.to(U64), marks)
        with ir.when(thread.equal(0)):
            ir.store(ir.parameter("run_counts", POINTER), stretch.number, count)
            ir.store(ir.parameter("stretch_starts", POINTER), stretch.number, stretch.start)


def _mark_changes(stretch: Stretch, keys: Sequence[Value], key_at: Callable[[Value], Value]) -> Value:
    """A bit for each of this thread's keys that starts a run."""
    first, word = ir.thread_index() * len(keys), keys[0].dtype
    earlier = ir.select(
        first.equal(0), stretch.earlier_key, key_at(ir.maximum(ir.minimum(first, stretch.length), 1) - 1)
    )
    high_bits = ir.constant(-1, word) << ir.parameter("shift", U32).to(word)
    marks = (first.equal(0) & stretch.start.equal(0)).to(U32)
    for place, (before, key) in enumerate(zip([earlier, *keys], keys)):
        marks = ir.select(((before ^ key) & high_bits).differs(0), marks | 1 << place, marks)
    present = ir.maximum(stretch.length, first) - first
    return ir.select(present < MASK_BITS, marks & (1 << present % MASK_BITS) - 1, marks)


def list_runs(marks: Value, threads: int, height: int, start: Value, first_run: Value, memory: Value) -> Value:
    """Write a stretch's marked positions to the offsets, and give the next run's number.

    They pass through `memory`, 16 bits a key, so that neighbouring threads write neighbouring offsets.
    """
    before, count = running_sum(ir.popcount(marks), threads)
    ir.barrier()
    with each_bit(marks, before, count) as (place, slot):
        ir.store(memory, slot, (ir.thread_index() * height + place).to(U16))
    ir.barrier()
    offsets = ir.advance(ir.parameter("offsets", POINTER), first_run, U64)
    with ir.count(ir.thread_index(), count, threads) as slot:
        ir.store(offsets, slot, start + ir.load(memory, slot, U16).to(U64))
    return first_run + count.to(U64)


def close_runs(runs: Value) -> None:
    with ir.when(ir.thread_index().equal(0)):
        ir.store(ir.parameter("offsets", POINTER), runs, ir.parameter("key_count", U64))
        ir.store(ir.parameter("run_count", POINTER), 0, runs)


def _store_bounds(stretch: Stretch, threads: int, key_at: Callable[[Value], Value]) -> None:
    """A thread a bound, so that a long gap between two keys is shared out."""
    is_last = (stretch.start + stretch.length.to(U64)).equal(ir.parameter("key_count", U64))
    first = ir.select(stretch.start.equal(0), 0, bounds_up_to(stretch.earlier_key))
    stop = ir.select(is_last, ir.parameter("bounds", U64), bounds_up_to(key_at(stretch.length - 1)))
    with ir.count(first + ir.thread_index().to(U64), stop, threads) as bound:
        position = stretch.start + keys_before(bound, stretch.length, key_at).to(U64)
        ir.store(ir.parameter("offsets", POINTER), bound, position)


def bounds_up_to(key: Value) -> Value:
    """How many bounds lie at or before a key."""
    high_bits, zero = _high_bits(key), ir.parameter("zero_high_bits", U64)
    return ir.select(high_bits < zero, 0, ir.minimum(high_bits - zero, ir.parameter("bounds", U64) - 1) + 1)


def keys_before(bound: Value, length: Value, key_at: Callable[[Value], Value], team: int = 1) -> Value:
    """A binary search, or with a whole set of lanes as the team, one that probes a key a lane."""
    low, high = ir.Variable(ir.constant(0, length.dtype)), ir.Variable(length)
    with ir.repeat():
        ir.leave_if(low.get().equal(high.get()))
        step = (high.get() - low.get()) // max(team, 2) + 1
        probe = low.get() + (ir.thread_index() % team + 1).to(step.dtype) * step - 1
        is_before = _high_bits(key_at(ir.minimum(probe, high.get() - 1))) < bound + ir.parameter("zero_high_bits", U64)
        _, steps = running_sum((is_before & (probe < high.get())).to(U32), team)
        low.set(low.get() + steps.to(step.dtype) * step)
        high.set(ir.minimum(low.get() + step - 1, high.get()))
    return low.get()


def _high_bits(key: Value) -> Value:
    return (key >> ir.parameter("shift", U32).to(key.dtype)).to(U64)
