"""Sort words on one thread: partition until a piece fits a slab, sort that, and hand it on while it is in cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from lanewise import ir
from lanewise.core.dtypes import S64, U64
from lanewise.ir import Operand, Value
from lanewise.kernels.sort import networks
from lanewise.kernels.sort.cpu.doubles import Doubles, gains_by_doubles
from lanewise.kernels.sort.cpu.loops import number, sweep
from lanewise.kernels.sort.cpu.operands import Arguments, Line
from lanewise.kernels.sort.cpu.partition import partition, partition_arguments
from lanewise.kernels.sort.cpu.slab import Slab, transpose
from lanewise.kernels.sort.cpu.words import Buffer, KeyVariable, Words
from lanewise.kernels.sort.keys import Key, choose, is_less, order

Write: TypeAlias = Callable[[Value, Key], None]  # takes sorted words and the rank of the first

SLAB_BYTES = 1 << 14  # on two Zen 3 cores 2^24 keys take 56 ms, and 65 with a half or a quarter of this
# Partitions on the way to one piece before heapsort takes over, so that no input costs more than n log n. Keys that
# were not made to defeat the sampling need about log2 of their number.
DEPTH_LIMIT = 96
_SAMPLES = 9
_FINISHED = -1  # in place of a piece's depth: it needs no sorting


def _slab_height(words: Words) -> int:
    return SLAB_BYTES // (words.bytes * words.lanes)


def quicksort_arguments(words: Words) -> Arguments:
    return {**partition_arguments(words), "depth_limit": [DEPTH_LIMIT]}


def quicksort(
    work: Buffer,
    count: Value,
    wanted: Value,
    write: Write,
    upcoming: Sequence[Line],
    on_progress: Callable[[Value], None] | None = None,
) -> None:
    """Write the least `wanted` of `count` words in order. `write` may overwrite `work` at the ranks that it gets.

    While a piece is in the slab, the same positions of the `upcoming` lines are fetched. After each piece,
    `on_progress` gets the number of words written.
    """
    lanes = work.words.lanes
    # Pieces are finished from left to right, so the stack holds just where each ends, and its depth.
    stack, top = ir.local_memory(16 * (DEPTH_LIMIT + 2)), ir.Variable(number(0))
    ir.store(stack, 0, count)
    ir.store(stack, 1, number(0))
    done = ir.Variable(number(0))
    with ir.repeat():
        start, entry = done.get(), ir.advance(stack, 2 * top.get(), S64)
        ir.leave_if(start >= wanted)
        size, depth = ir.load(entry, 0, S64) - start, ir.load(entry, 1, S64)
        piece, needed = work.at(start), ir.minimum(size, wanted - start)
        depth = ir.select(ir.parameter("in_any_order", S64).equal(1) & needed.equal(size), _FINISHED, depth)
        # A piece that is mostly unwanted is cheaper to cut again than to sort.
        is_small = size <= ir.minimum(2 * needed + 8 * lanes, _slab_height(work.words) * lanes)
        doubles = Doubles(piece, size, is_small) if gains_by_doubles(work.words) else None
        is_small = is_small & doubles.exists if doubles else is_small
        is_cut = (depth >= 0) & ~is_small & (size > _SAMPLES) & (depth < ir.parameter("depth_limit", S64))
        with ir.when(is_cut):
            cut, is_equal = _cut(piece, size, needed, start + depth)
            ir.store(entry, 1, depth + 1)
            ir.store(entry, 2, start + cut)
            ir.store(entry, 3, ir.select(is_equal, _FINISHED, depth + 1))
            top.set(top.get() + 1)
        with ir.when(~is_cut):
            fits_slab = is_small & (depth >= 0) & (size > 1)
            with ir.when(fits_slab):
                line = _sort_in_slab(piece, size, [each.at(start) for each in upcoming], doubles)
                sweep(needed, lanes, line.load, lambda rank, key: write(start + rank, key))
            with ir.when(~fits_slab):
                with ir.when(depth >= 0):
                    heapsort(piece, size)
                sweep(needed, lanes, piece.load, lambda rank, key: write(start + rank, key))
            if on_progress:
                on_progress(start + needed)
            done.set(start + size)
            top.set(top.get() - 1)


def _cut(piece: Buffer, size: Value, needed: Value, seed: Value) -> tuple[Value, Value]:
    """Partition a piece. Gives the size of the left part, which is not 0, and whether all its words are equal."""
    pivot = KeyVariable(_pivot(piece, size, needed, seed))
    cut, is_equal = ir.Variable(number(0)), ir.Variable(number(0))
    with ir.repeat():
        cut.set(partition(piece, size, pivot.get()))
        ir.leave_if(cut.get() > 0)
        # The pivot is the least word. Its equals are those less than the next greater word, if there is one.
        is_equal.set(1)
        cut.set(size)
        *high, low = pivot.get()
        ir.leave_if(low.equal(low.dtype.limits[1]))
        pivot.set((*high, low + 1))
    return cut.get(), is_equal.get().equal(1)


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


def _sort_in_slab(piece: Buffer, size: Value, upcoming: Sequence[Line], doubles: Doubles | None) -> Buffer:
    words, lanes = doubles.words if doubles else piece.words, piece.words.lanes
    encode, decode = (doubles.encode, doubles.decode) if doubles else (tuple, tuple)
    # A last square that reaches past the slab's height needs room to be read and written.
    columns, line = (Buffer.local(words, (_slab_height(words) + lanes) * lanes) for _ in range(2))
    slab = Slab.at_least(columns, size + lanes - 1 >> lanes.bit_length() - 1)
    whole = size & -lanes
    with ir.count(0, whole, lanes) as position:
        columns.store(position, encode(piece.load(position, lanes)))
    with ir.count(whole, slab.height * lanes, lanes) as position:
        columns.store(position, words.greatest(lanes))
    with ir.when(whole < size):
        is_inside = ir.vector(range(lanes), words.word) < (size - whole).to(words.word)
        last = tuple(ir.load(plane, whole, words.word, lanes, mask=is_inside) for plane in piece.planes)
        columns.store(whole, choose(is_inside, encode(last), words.greatest(lanes)))
    slab.sort(True, upcoming, size)
    # From the last square to the first, since the last one's excess lands on the start of the next column.
    last_square = slab.height - 1 & -lanes
    with ir.count(0, last_square + 1, lanes) as back:
        place = last_square - back
        for lane, key in enumerate(transpose([slab.load(place + row) for row in range(lanes)])):
            line.store(slab.height * lane + place, decode(key))
    return line


class Array(Protocol):
    def load(self, position: Operand) -> Key: ...

    def store(self, position: Operand, key: Key) -> None: ...


def heapsort(piece: Array, size: Value) -> None:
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
