"""Partition words in place, a vector at a time, as Bramas and vqsort do.

Some words are first set aside, which opens a gap at each end. Every vector is then permuted so that its lesser keys
come first and is stored whole into both gaps, of which each keeps its own share.
"""

from __future__ import annotations

from functools import cache

from lanewise import ir
from lanewise.blocks.rows import Arguments
from lanewise.core.dtypes import S64, U32, U64, DType
from lanewise.ir import Value
from lanewise.kernels.sort.cpu.loops import number
from lanewise.kernels.sort.cpu.words import Buffer, Words, copy
from lanewise.kernels.sort.keys import Key, is_less

BATCH_VECTORS = 8  # read from one end before the choice of end is made again
MOST_LANES = 8  # the permutation is looked up by the mask of a comparison, and a table for 16 would not stay in cache


def partition(piece: Buffer, count: Value, pivot: Key) -> Value:
    """Put the words that are less than the pivot first, and give their number."""
    lanes = _packed_lanes(piece.words)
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
        return _compress(key, ir.mask_bits(is_less(key, self.pivot)))

    def place(self, key: Key, lesser: Value) -> None:
        left, unplaced = self.left.get(), self._unplaced.get() - key[0].width
        self.piece.store(left, key)
        self.piece.store(left + unplaced, key)
        self.left.set(left + lesser)
        self._unplaced.set(unplaced)


def append_chosen(buffer: Buffer, count: ir.Variable, key: Key, mask: Value) -> None:
    """Store the words whose bit is set at `count`, which grows. The others may be written behind them."""
    lanes = min(_packed_lanes(buffer.words), key[0].width)
    for lane in range(0, key[0].width, lanes):
        packed, kept = _compress(tuple(word[lane : lane + lanes] for word in key), mask >> lane & (1 << lanes) - 1)
        buffer.store(count.get(), packed)
        count.set(count.get() + kept)


def _compress(key: Key, mask: Value) -> tuple[Key, Value]:
    """One key or a vector of them with those first whose bit is set, and their number."""
    if key[0].width == 1:
        return key, mask.to(S64)
    part, parts = _parts(key[0].dtype, key[0].width)
    packed = ir.parameter("permutations", U32, 1 << key[0].width, mask).to(part)
    return _looked_up(key, packed >> ir.vector(range(0, 4 * parts, 4), part) & parts - 1), ir.popcount(mask).to(S64)


def shuffled(key: Key, mirror: Value) -> Key:
    """Each lane gets the word of `lane ^ mirror`."""
    part, parts = _parts(key[0].dtype, key[0].width)
    return _looked_up(key, ir.vector(range(parts), part) ^ mirror.to(part) * (parts // key[0].width))


def _parts(word: DType, lanes: int) -> tuple[DType, int]:
    """The type and number of the parts by which a vector is permuted. AVX2 can look up none of 64 bits."""
    part = U64 if word.bits == 64 and lanes >= 8 else U32
    return part, lanes * word.bits // part.bits


def _looked_up(key: Key, order: Value) -> Key:
    return tuple(ir.lookup(word.bits_as(order.dtype), order).bits_as(word.dtype) for word in key)


def _packed_lanes(words: Words) -> int:
    """The width of the vectors that `_compress` takes."""
    return min(words.lanes, MOST_LANES)


def partition_arguments(words: Words) -> Arguments:
    lanes = _packed_lanes(words)
    return {"permutations": permutations(lanes, _parts(words.word, lanes)[1] // lanes)}


@cache
def permutations(lanes: int, parts: int) -> tuple[int, ...]:
    """For each mask, the parts of the lanes that are set and then of the others, four bits to a part."""
    table = []
    for mask in range(1 << lanes):
        order = sorted(range(lanes * parts), key=lambda part: not mask >> part // parts & 1)
        table.append(sum(part << 4 * place for place, part in enumerate(order)))
    return tuple(table)
