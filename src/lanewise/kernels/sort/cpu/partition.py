"""Partition words in place, a vector at a time, as Bramas and vqsort do.

Some words are first set aside, which opens a gap at each end. Every vector is then permuted so that its lesser keys
come first and is stored whole into both gaps, of which each keeps its own share.
"""

from __future__ import annotations

from functools import cache

from lanewise import ir
from lanewise.core.dtypes import S64, U32
from lanewise.core.traits import Traits
from lanewise.ir import Value
from lanewise.kernels.sort.cpu.operands import Arguments
from lanewise.kernels.sort.cpu.words import Buffer, Words, copy, number
from lanewise.kernels.sort.keys import Key, is_less

BATCH_VECTORS = 8  # read from one end before the choice of end is made again


def partition(piece: Buffer, count: Value, pivot: Key) -> Value:
    """Put the words that are less than the pivot first, and give their number."""
    lanes = piece.words.lanes()
    batch = BATCH_VECTORS // piece.words.planes * lanes
    aside = Buffer.local(piece.words, 3 * batch)
    head = ir.minimum(count, batch + (count & batch - 1))
    tail = ir.minimum(count - head, batch)
    copy(piece, aside, head)
    with ir.count(0, tail, lanes) as position:
        aside.store(head + position, piece.load(count - tail + position, lanes))

    gaps = _Gaps(piece, count, pivot)
    unread_start, unread_stop = ir.Variable(head), ir.Variable(count - tail)
    with ir.repeat():
        start, stop = unread_start.get(), unread_stop.get()
        ir.leave_if(start.equal(stop))
        is_left_narrow = start - gaps.left.get() < batch
        source = piece.at(ir.select(is_left_narrow, start, stop - batch))
        unread_start.set(ir.select(is_left_narrow, start + batch, start))
        unread_stop.set(ir.select(is_left_narrow, stop, stop - batch))
        for packed in [gaps.pack(source.load(position, lanes)) for position in range(0, batch, lanes)]:
            gaps.place(*packed)

    # The odd words go first, so that the last vector fills the gap exactly.
    odd = count & lanes - 1
    with ir.count(0, odd) as position:
        gaps.place(*gaps.pack(aside.load(position)))
    with ir.count(odd, head + tail, lanes) as position:
        gaps.place(*gaps.pack(aside.load(position, lanes)))
    return gaps.left.get()


class _Gaps:
    def __init__(self, piece: Buffer, count: Value, pivot: Key) -> None:
        self.piece, self.pivot = piece, pivot
        self.left = ir.Variable(number(0))
        self._unplaced = ir.Variable(count)  # the right gap ends this far beyond `left`

    def pack(self, key: Key) -> tuple[Key, Value]:
        return compress(key, is_less(key, self.pivot))

    def place(self, key: Key, lesser: Value) -> None:
        left, unplaced = self.left.get(), self._unplaced.get() - key[0].width
        self.piece.store(left, key)
        self.piece.store(left + unplaced, key)
        self.left.set(left + lesser)
        self._unplaced.set(unplaced)


def compress(key: Key, is_chosen: Value) -> tuple[Key, Value]:
    """One key or a full vector of them with the chosen ones first, and their number."""
    if is_chosen.width == 1:
        return key, is_chosen.to(S64)
    mask, parts = ir.mask_bits(is_chosen), key[0].bits_as(U32).width
    packed = ir.parameter("permutations", U32, 1 << is_chosen.width, mask)
    order = packed >> ir.vector(range(0, 4 * parts, 4), U32) & parts - 1
    return tuple(ir.lookup(word.bits_as(U32), order).bits_as(word.dtype) for word in key), ir.popcount(mask).to(S64)


def partition_arguments(words: Words, traits: Traits) -> Arguments:
    return {"permutations": _permutations(words.lanes(traits), words.word.bytes // 4)}


@cache
def _permutations(lanes: int, parts: int) -> tuple[int, ...]:
    """For each mask, the 32-bit parts of the lanes that are set and then of the others, four bits to a part."""
    table = []
    for mask in range(1 << lanes):
        order = sorted(range(lanes * parts), key=lambda part: not mask >> part // parts & 1)
        table.append(sum(part << 4 * place for place, part in enumerate(order)))
    return tuple(table)
