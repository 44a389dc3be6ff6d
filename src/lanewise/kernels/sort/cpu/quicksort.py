"""Sort words on one thread: partition until a piece fits a slab, sort that, and hand it on while it is in cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from lanewise import ir
from lanewise.blocks.control import Variables
from lanewise.blocks.rows import Arguments, Row
from lanewise.core.dtypes import S64, U64
from lanewise.ir import Operand, Value
from lanewise.kernels.sort import networks
from lanewise.kernels.sort.cpu.loops import number, sweep
from lanewise.kernels.sort.cpu.partition import partition, partition_arguments
from lanewise.kernels.sort.cpu.pieces import Piece, slab_capacity
from lanewise.kernels.sort.cpu.words import Buffer, Words
from lanewise.kernels.sort.keys import Key, choose, is_less, order

Write: TypeAlias = Callable[[Value, Key], None]  # takes sorted words and the rank of the first

# Partitions on the way to one piece before heapsort takes over, so that no input costs more than n log n. Keys that
# were not made to defeat the sampling need about log2 of their number.
DEPTH_LIMIT = 96
_SAMPLES = 9


def quicksort_arguments(words: Words) -> Arguments:
    return {**partition_arguments(words), "depth_limit": [DEPTH_LIMIT], "in_any_order": [0]}


def quicksort(
    work: Buffer, count: Value, wanted: Value, write: Write, upcoming: Sequence[Row], skipped: Value | None = None
) -> None:
    """Write the least `wanted` of `count` words in order. `write` may overwrite `work` at the ranks that it gets.

    While a piece is in the slab, the same positions of the `upcoming` rows are fetched. With `skipped` it is a
    selection: pieces among so many least words are passed over, and the others are written whole, so that `work` can be
    written back to and lose no word.
    """
    lanes = work.words.lanes
    # Pieces are finished from left to right, so the stack holds just where each ends, and its depth.
    stack, top = ir.shared_memory(16 * (DEPTH_LIMIT + 2)), ir.Variable(number(0))
    ir.store(stack, 0, count)
    ir.store(stack, 1, number(0))
    done = ir.Variable(number(0))
    with ir.when(count > 1), ir.when(is_less(work.load(count - 1), work.load(0))), ir.when(work.is_sorted(count, -1)):
        work.reverse(count)
    with ir.repeat():
        if skipped is not None:
            with ir.repeat():
                end = ir.load(stack, 2 * ir.maximum(top.get(), 0), S64)
                ir.leave_if(end > skipped)
                done.set(end)
                top.set(top.get() - 1)
        start, entry = done.get(), ir.advance(stack, 2 * top.get(), S64)
        ir.leave_if(start >= wanted)
        size, depth = ir.load(entry, 0, S64) - start, ir.load(entry, 1, S64)
        piece, needed = work.at(start), ir.minimum(size, wanted - start)
        # Pieces that are in order already include those of equal words, which no pivot would cut.
        is_done = piece.is_sorted(size) | (ir.parameter("in_any_order", S64).equal(1) & needed.equal(size))
        # A piece that is mostly unwanted is cheaper to cut again than to sort.
        unskipped = needed if skipped is None else needed - ir.maximum(skipped - start, 0)
        is_small = size <= ir.minimum(2 * unskipped + 8 * lanes, slab_capacity(work.words))
        small = Piece.of(piece, size, is_small & ~is_done)
        is_cut = ~is_done & ~small.fits_slab & (size > _SAMPLES) & (depth < ir.parameter("depth_limit", S64))
        with ir.when(is_cut):
            ir.store(entry, 1, depth + 1)
            ir.store(entry, 2, start + _cut(piece, size, needed, start + depth))
            ir.store(entry, 3, depth + 1)
            top.set(top.get() + 1)
        with ir.when(~is_cut):
            with ir.when(small.fits_slab):
                ordered = small.sorted([each.at(start) for each in upcoming])
                sweep(
                    needed if skipped is None else size, lanes, ordered.load, lambda rank, key: write(start + rank, key)
                )
            with ir.when(~small.fits_slab):
                with ir.when(~is_done):
                    heapsort(piece, size)
                sweep(needed, lanes, piece.load, lambda rank, key: write(start + rank, key))
            done.set(start + size)
            top.set(top.get() - 1)


def _cut(piece: Buffer, size: Value, needed: Value, seed: Value) -> Value:
    """Partition a piece whose words are not all equal. Gives the size of the left part, and neither part is empty."""
    pivot, cut = Variables(_pivot(piece, size, needed, seed)), ir.Variable(number(0))
    with ir.repeat():
        cut.set(partition(piece, size, pivot.get()))
        ir.leave_if(cut.get() > 0)
        # The pivot is the least word. Its equals are those less than the next greater word.
        *high, low = pivot.get()
        pivot.set((*high, low + 1))
    return cut.get()


def _pivot(piece: Buffer, size: Value, needed: Value, seed: Value) -> Key:
    """The median of some words from scattered places, or a lower one of them if few are needed."""
    stride = size // _SAMPLES
    jitter = scattered(seed + size, stride)
    samples = [piece.load(stride * place + (stride - 1 - jitter if place % 2 else jitter)) for place in range(_SAMPLES)]
    ordered = networks.apply(networks.sorter(_SAMPLES), samples, order)
    return choose(needed < stride, ordered[1], ordered[_SAMPLES // 2])


def scattered(seed: Value, count: Value) -> Value:
    """A number below `count` that follows no period of the seed."""
    return ir.multiply_high(seed.bits_as(U64) * 0x9E3779B97F4A7C15, count.bits_as(U64)).bits_as(S64)


class Sortable(Protocol):
    def load(self, position: Operand) -> Key: ...

    def store(self, position: Operand, key: Key) -> None: ...


def heapsort(piece: Sortable, size: Value) -> None:
    """The first `size // 2` rounds build the heap, and each later one moves its top behind it."""
    with ir.count(1, size + (size >> 1)) as round_number:
        countdown = size + (size >> 1) - round_number
        heap_size, hole = ir.minimum(countdown, size), ir.Variable(ir.maximum(countdown - size, 0))
        key = piece.load(ir.select(countdown < size, countdown, hole.get()))
        with ir.when(countdown < size):
            piece.store(countdown, piece.load(0))
        with ir.repeat():
            left = 2 * hole.get() + 1
            ir.leave_if(left >= heap_size)
            right = ir.minimum(left + 1, heap_size - 1)
            child = ir.select(is_less(piece.load(left), piece.load(right)), right, left)
            greater = piece.load(child)
            ir.leave_if(~is_less(key, greater))
            piece.store(hole.get(), greater)
            hole.set(child)
        piece.store(hole.get(), key)
