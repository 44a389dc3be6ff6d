"""Radix selection by one group: a bound that a wanted number of items do not exceed.

An item is a key and the position it came from, compared in that order, so no two are equal and ties go to the lower
position. A bound is found a digit at a time from the top, with a counter a thread.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import U32, U64, DType
from lanewise.ir import Operand, Value
from lanewise.kernels.sort.keys import is_less
from lanewise.kernels.sort.large.addressing import Row
from lanewise.kernels.sort.large.together import increment, prefix_sums, sweep


class Item(NamedTuple):
    key: Value
    position: Value

    def is_within(self, bound: Item) -> Value:
        if self.key.dtype is self.position.dtype is U32:  # one comparison with a carry
            return ir.join(self[::-1]).bits_as(U64) <= ir.join(bound[::-1]).bits_as(U64)
        return ~is_less(bound, self)


class Items(NamedTuple):
    """A stretch of items in global or local memory. Without `positions`, an item's position is where it lies."""

    keys: Row
    positions: Row | None
    start: Value
    stop: Value
    to_key: Callable[[Value], Value] | None = None

    def at(self, index: Value, mask: Value | None = None) -> Item:
        return self._item(self.keys.load(index, mask), self.positions.load(index, mask) if self.positions else index)

    def put(self, index: Operand, item: Item, mask: Value | None = None) -> None:
        assert self.positions
        self.keys.store(index, item.key, mask)
        self.positions.store(index, item.position, mask)

    def batches(self, threads: int, depth: int, ahead: int = 0) -> Iterator[list[tuple[Item, Value | None]]]:
        """A `sweep` of the items, each with the mask of its existence."""
        for batch in sweep(self.start, self.stop, threads, depth):
            keys = batch.load(self.keys)
            if ahead:
                self.prefetch(batch.first - ir.thread_index().to(batch.first.dtype) + ahead * threads * depth, threads * depth, threads)
            positions = batch.load(self.positions) if self.positions else batch.positions()
            yield list(zip(map(self._item, keys, positions), batch.masks))

    def prefetch(self, start: Value, count: int, threads: int) -> None:
        per_line = 128 // self.keys.dtype.bytes
        for first in range(0, count, per_line * threads):
            within = ir.thread_index() * per_line + first
            index = start + within.to(start.dtype)
            with ir.when((within < count) & (index < self.stop)):
                ir.prefetch(self.keys.skip(index).pointer)

    def _item(self, key: Value, position: Value) -> Item:
        return Item(self.to_key(key) if self.to_key else key, position)


def greatest_item(key: DType, position: DType) -> Item:
    return Item(ir.constant(-1, key), ir.constant(-1, position))


class BoundFinder:
    def __init__(self, threads: int, key: DType, key_bits: int, position: DType) -> None:
        self.threads, self.key, self.key_bits, self.position = threads, key, key_bits, position
        self.counters, self.verdict = ir.local_memory(4 * threads), ir.local_memory(16)

    def find(self, items: Items, wanted: Value, most: Value, depth: int) -> Item:
        """A bound with `wanted` to `most` of the items within it. The whole group calls this, with the items visible."""
        count = (items.stop - items.start).to(U32)
        # Of the items that agree with the bound in all digits so far: how many are wanted, and how many may pass.
        self.wanted, self.most, self.is_found = ir.Variable(wanted), ir.Variable(most), ir.Variable(count <= most)
        everything = greatest_item(self.key, self.position)
        key = self._narrow(items, depth, everything.key, ir.constant(self.key_bits, U32), None)
        return Item(key, self._narrow(items, depth, everything.position, ir.parameter("position_bits", U32), key))

    def _narrow(self, items: Items, depth: int, ones: Value, bits: Value, tied_key: Value | None) -> Value:
        """Find the bound's key, or its position among the items of `tied_key`. Digits left open are all ones."""
        bound, open_bits, thread = ir.Variable(ones), ir.Variable(bits), ir.thread_index()
        lowest = ir.Variable(ir.constant(0, ones.dtype))
        with ir.repeat():
            ir.leave_if(self.is_found.get() | open_bits.get().equal(0))
            digit_bits = ir.minimum(open_bits.get(), self.threads.bit_length() - 1)
            shift, least = (open_bits.get() - digit_bits).to(ones.dtype), lowest.get()
            ir.store(self.counters, thread, ir.constant(0, U32))
            ir.barrier()
            for batch in items.batches(self.threads, depth):
                for item, exists in batch:
                    word, is_tied = (item.key, None) if tied_key is None else (item.position, item.key.equal(tied_key))
                    digit = (word ^ least) >> shift
                    with ir.when(ir.all_of([exists, is_tied, digit < (1 << digit_bits).to(digit.dtype)])):
                        increment(self.counters, digit.to(U32))
            ir.barrier()
            least |= self._choose_digit().to(ones.dtype) << shift
            lowest.set(least)
            bound.set(least | (1 << shift) - 1)
            open_bits.set(shift.to(U32))
        return bound.get()

    def _choose_digit(self) -> Value:
        thread, wanted = ir.thread_index(), self.wanted.get()
        count = ir.load(self.counters, thread, U32)
        before, _ = prefix_sums(count, self.threads)
        holds_it = (before < wanted) & (wanted <= before + count)
        ir.store(self.verdict, 0, ir.join([thread, before, count, count]), alignment=16, mask=holds_it)
        ir.barrier()
        digit, before, count, _ = ir.load(self.verdict, 0, U32, 4, alignment=16).elements()
        self.wanted.set(wanted - before)
        self.most.set(self.most.get() - before)
        self.is_found.set(count <= self.most.get())
        return digit
