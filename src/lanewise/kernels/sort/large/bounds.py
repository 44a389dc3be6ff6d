"""Radix selection by one group: a bound that a wanted number of items do not exceed.

A bound is found a digit at a time from the top, with a counter a thread, and only as exactly as the caller needs it.
"""

from __future__ import annotations

from dataclasses import replace
from math import sqrt

from lanewise import ir
from lanewise.core.dtypes import F32, U32
from lanewise.ir import Value
from lanewise.kernels.sort.large.items import Item, Items, Order, Stored
from lanewise.kernels.sort.large.together import increment, prefix_sums

SAMPLE_RUN = 8  # neighbours that are sampled together, since memory delivers them together
SAMPLE_DEPTH = 4
# A guess allows for this many standard deviations, and for a whole run on the wrong side when the keys are sorted.
DEVIATIONS = 4
SLACK = 8  # it may be generous by this part, which spares its last digits
GOLDEN_RATIO = 0x9E3779B9


def most_within_guess(count: int, wanted: int, samples: int) -> float:
    """How many of `count` items `BoundFinder.guess` lets pass, at worst but for very bad luck."""
    expected = wanted * samples / count
    rank = (expected + DEVIATIONS * sqrt(expected) + SAMPLE_RUN + 1) * (1 + 1 / SLACK)
    return (rank + DEVIATIONS * sqrt(rank)) * count / samples


class BoundFinder:
    """The whole group calls each method together."""

    def __init__(self, order: Order, threads: int) -> None:
        self.order, self.threads = order, threads
        # Each lane has one more counter, for the items that are out of the running. That is cheaper than a branch.
        self.counters, self.verdict = ir.local_memory(4 * (threads + ir.traits().lanes)), ir.local_memory(16)

    def guess(self, items: Items, pool: Stored, wanted: Value, samples: Value) -> Item:
        """A bound that a few more than the wanted items are likely to be within, or all if they fit the pool.

        `samples` is a power of two, and the pool holds them.
        """
        count = items.stop - items.start
        bound = [ir.Variable(word) for word in self.order.greatest()]
        with ir.when(count > pool.stop.to(count.dtype)):
            self._draw(items, pool, samples)
            expected = wanted.to(F32) * samples.to(F32) / count.to(F32)
            rank = ir.minimum(expected + DEVIATIONS * ir.sqrt(expected) + (SAMPLE_RUN + 1), samples.to(F32)).to(U32)
            for variable, word in zip(bound, self.find(replace(pool, stop=samples), rank, rank + rank // SLACK)):
                variable.set(word)
        return Item(*(word.get() for word in bound))

    def find(self, items: Items, wanted: Value, most: Value, depth: int = 2) -> Item:
        """A bound with `wanted` to `most` of the items within it."""
        count = (items.stop - items.start).to(U32)
        # Of the items that agree with the bound in all digits so far: how many are wanted, and how many may pass.
        self.wanted, self.most, self.is_found = ir.Variable(wanted), ir.Variable(most), ir.Variable(count <= most)
        greatest = self.order.greatest()
        key = self._narrow(items, depth, greatest.key, ir.constant(self.order.dtype.bits, U32), None)
        return Item(key, self._narrow(items, depth, greatest.position, ir.parameter("position_bits", U32), key))

    def _draw(self, items: Items, pool: Stored, samples: Value) -> None:
        """Take a run from each of many equal stretches, at an irregular place lest the keys have a period."""
        stretch_bits, runs = 31 - ir.leading_zeros(samples // SAMPLE_RUN), (items.stop - items.start) // SAMPLE_RUN
        with ir.count(ir.thread_index(), samples, SAMPLE_DEPTH * self.threads) as first:
            slots, drawn = [first + turn * self.threads for turn in range(SAMPLE_DEPTH)], []
            for slot in slots:
                stretch = slot // SAMPLE_RUN
                fraction = stretch << 32 - stretch_bits | stretch * GOLDEN_RATIO >> stretch_bits
                run = ir.multiply_high(fraction.to(runs.dtype) << runs.dtype.bits - 32, runs)
                within = run * SAMPLE_RUN + (slot % SAMPLE_RUN).to(run.dtype)
                drawn.append(items.at(items.start + within, slot < samples))
            for slot, item in zip(slots, drawn):
                pool.put(slot, item, slot < samples)

    def _narrow(self, items: Items, depth: int, ones: Value, bits: Value, tied_key: Value | None) -> Value:
        """Find the bound's key, or its position among the items of `tied_key`. Digits left open are all ones."""
        bound, open_bits, lowest = ir.Variable(ones), ir.Variable(bits), ir.Variable(ir.constant(0, ones.dtype))
        with ir.repeat():
            ir.leave_if(self.is_found.get() | open_bits.get().equal(0))
            digit_bits = ir.minimum(open_bits.get(), self.threads.bit_length() - 1)
            shift, least = (open_bits.get() - digit_bits).to(ones.dtype), lowest.get()
            ir.store(self.counters, ir.thread_index(), ir.constant(0, U32))
            ir.barrier()
            for found in items.batches(self.threads, depth):
                for item, exists in found:
                    word, is_tied = (item.key, None) if tied_key is None else (item.position, item.key.equal(tied_key))
                    digit = (word ^ least) >> shift
                    counts = ir.all_of([digit < (1 << digit_bits).to(digit.dtype), exists, is_tied])
                    assert counts is not None
                    increment(self.counters, ir.select(counts, digit.to(U32), self.threads + ir.lane_index()))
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
