"""Top-k of rows that a group can hold.

A selection finds the least keys without moving any. Each thread lists the places of those that it has, and of equal
keys the lowest positions get the slots. Only the listed keys are sorted with their positions.

Where k is much of the row, the row is sorted whole and its head written.
"""

from __future__ import annotations

from dataclasses import dataclass

from lanewise import ir
from lanewise.core.dtypes import S64, U32, U64, DType
from lanewise.core.integers import ceil_divide, ceil_power_of_two
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Schedule, Value
from lanewise.kernels.sort.keys import Key, last_bits, to_stable_key, word_for, worst_bits
from lanewise.kernels.sort.problem import TopK
from lanewise.kernels.sort.rows.launches import Shape, arguments, block_for, walk_for
from lanewise.kernels.sort.rows.selection import select_least
from lanewise.kernels.sort.rows.sources import Numbering, Visit, Walk, WholeRows, element_at
from lanewise.kernels.sort.rows.stable import stable_order
from lanewise.kernels.sort.rows.tile import Tile
from lanewise.kernels.sort.slabs import Block, Shelf, Slabs
from lanewise.kernels.sort.teams import each_bit, running_sum

PLACE_MASK = 0xFFFF  # no shelf has more places in a row
UNFILLED = (1 << 32) - 1  # stands for the place of an element that a short row does not have


@dataclass(frozen=True)
class RowTopK:
    block: Block
    threads: int
    descending: bool
    room: int  # k rounded up to a power of two, or 0 to sort the whole row
    keys: Walk
    values: Walk
    indices: Walk
    lengths: DType | None
    numbering: Numbering
    resident_blocks: int = 0

    def build(self, traits: Traits) -> ir.Kernel:
        block, threads, word = self.block, self.threads, word_for(self.keys.dtype)
        rows = threads // block.row_threads
        with ir.building("row_topk", traits, threads, self.resident_blocks) as builder:
            tile = Tile(block, threads, WholeRows(self.numbering, ir.block_index(), rows))
            heads = Tile(block, threads, WholeRows(self.numbering, ir.block_index(), rows, ir.parameter("k", U32)))
            elements = Shelf(block, ir.shared_memory(block.shelf_bytes(threads, word)), word)
            tile.stock(elements, "keys", self.keys, last_bits(self.keys.dtype, self.descending))
            tile.synchronise(self.keys)
            valid = self._cut(tile, elements, self.lengths) if self.lengths else None
            if self.room:
                self._select(heads, elements, valid)
            else:
                self._sort(tile, heads, elements, valid)
        return builder.finish()

    def _cut(self, tile: Tile, elements: Shelf, dtype: DType) -> Value:
        """Turn what lies beyond each row's valid length into padding, and give this thread's row's."""
        block, row = self.block, tile.own_row()
        whole = tile.source.length(row, 0)
        given = ir.load(tile.source.origin("lengths", Walk(dtype), row, 0), 0, dtype, mask=whole.differs(0))
        valid = ir.minimum(ir.maximum(given.to(S64), 0), whole.to(S64)).to(U32)
        first, fill = tile.member() * block.height, last_bits(self.keys.dtype, self.descending)
        own = elements.get(block.own_place(), 0, block.height)
        elements.put(block.own_place(), 0, [ir.select(first + at < valid, bits, fill) for at, bits in enumerate(own)])
        tile.synchronise()
        return valid

    def _sort(self, tile: Tile, heads: Tile, elements: Shelf, valid: Value | None) -> None:
        block, first = self.block, tile.member() * self.block.height
        places = Shelf(block, ir.shared_memory(block.shelf_bytes(self.threads, U32)), U32)
        order = stable_order(tile, elements, places, self.keys.dtype, self.descending)
        places.put(block.own_place(), 0, [_unless_beyond(valid, first + at, place) for at, place in enumerate(order)])
        tile.synchronise(self.values, self.indices)

        def value(place: Value, visit: Visit) -> Value:
            return self._value(elements, tile.row_place(visit.row + visit.later), place)

        heads.write("indices", self.indices, places, lambda place, _: self._index(place))
        heads.write("values", self.values, places, value)

    def _select(self, tile: Tile, elements: Shelf, valid: Value | None) -> None:
        row, member, team = tile.own_row(), tile.member(), min(self.block.row_threads, self.room)
        slots = ir.shared_memory(self.threads // self.block.row_threads * (self.room + 1) * U32.bytes)
        slots = ir.advance(slots, row * (self.room + 1), U32)
        listed, share = self._list_least(tile, elements, slots), self.room // team
        ranks = [member % team + turn * team for turn in range(share)]
        items = [self._item(elements, tile.row_place(row), slots, rank, rank < listed) for rank in ranks]
        items = _sorted(Block(share, team, shuffled=team), self.threads, items)
        places = [item[-1].to(U32) & PLACE_MASK for item in items]
        if share > 1:  # so that neighbouring threads write neighbouring ranks
            tile.synchronise()
            ir.store(slots, member * share, ir.join(places))
            tile.synchronise()
            places = [ir.load(slots, rank, U32) for rank in ranks]
        for rank, place in zip(ranks, places):
            with ir.when((member < team) & (rank < tile.source.length(row, 0))):
                self._write(tile, elements, rank, _unless_beyond(valid, rank, place))

    def _list_least(self, tile: Tile, elements: Shelf, slots: Value) -> Value:
        """Put the places of the row's best k keys in the slots, with some more perhaps, and give their number."""
        block, room = self.block, self.room
        keys = [self._key(bits) for bits in elements.get(block.own_place(), 0, block.height)]
        certain, undecided = select_least(block, self.threads, keys, self.keys.dtype.bits, ir.parameter("k", U32), room)
        before, total = running_sum(ir.popcount(certain) + (ir.popcount(undecided) << 16), block.row_threads)
        for mask, start in ((certain, before & 0xFFFF), (undecided, (total & 0xFFFF) + (before >> 16))):
            with each_bit(mask, start, room) as (place, slot):
                ir.store(slots, slot, tile.member() * block.pitch + place)
        tile.synchronise()
        return (total & 0xFFFF) + (total >> 16)

    def _write(self, tile: Tile, elements: Shelf, rank: Value, place: Value) -> None:
        row = tile.own_row()
        results = self._index(place), self._value(elements, tile.row_place(row), place)
        for name, walk, result in zip(("indices", "values"), (self.indices, self.values), results):
            pointer = element_at(name, walk, tile.source.origin(name, walk, row, 0), rank)
            ir.store(pointer, 0, result.to(walk.dtype.raw))

    def _item(self, elements: Shelf, row_place: Value, slots: Value, slot: Value, is_filled: Value) -> Key:
        """A slot's key and then its place, in as few words as hold them. An empty slot's item is the greatest."""
        place = ir.load(slots, slot, U32, mask=is_filled)
        key = self._key(elements.look_up(row_place, place))
        if key.dtype is U64:
            words = [key, place]
        else:
            words = [key << 16 | place if self.keys.dtype.bits <= 16 else key.to(U64) << 32 | place.to(U64)]
        return tuple(ir.select(is_filled, word, -1) for word in words)

    def _key(self, bits: Value) -> Value:
        return to_stable_key(bits, self.keys.dtype, self.descending)

    def _index(self, place: Value) -> Value:
        index = self.block.position_at(place).to(self.indices.dtype)
        return ir.select(place.equal(UNFILLED), -1, index) if self.lengths else index

    def _value(self, elements: Shelf, row_place: Value, place: Value) -> Value:
        if not self.lengths:
            return elements.look_up(row_place, place)
        bits = elements.look_up(row_place, ir.select(place.equal(UNFILLED), 0, place))
        return ir.select(place.equal(UNFILLED), worst_bits(self.keys.dtype, self.descending), bits)


def _unless_beyond(valid: Value | None, rank: Value, place: Value) -> Value:
    return place if valid is None else ir.select(rank < valid, place, UNFILLED)


def _sorted(block: Block, threads: int, keys: list[Key]) -> list[Key]:
    words = [word.dtype for word in keys[0]] if block.row_threads > block.shuffled_run(ir.traits()) else []
    shelves = [Shelf(block, ir.shared_memory(block.shelf_bytes(threads, word)), word) for word in words]
    return Slabs(block, shelves).sort(keys)


def plan_row_topk(problem: TopK, shape: Shape, selects: bool) -> Schedule:
    """To select, a thread must hold no more keys than a mask has bits, and the row at least twice k."""
    rows, k = problem.rows, problem.k
    keys = walk_for(problem.keys, rows.length, shape)
    # Selected keys are written one at a time, so no alignment is worth a kernel of its own.
    values, indices = (walk_for(strip, 1 if selects else k, shape) for strip in (problem.values, problem.indices))
    strips = {"keys": problem.keys, "values": problem.values, "indices": problem.indices}
    if problem.lengths:
        strips["lengths"] = problem.lengths
    spec = RowTopK(
        block=block_for(shape, (keys, values, indices)),
        threads=shape.threads,
        descending=problem.descending,
        room=ceil_power_of_two(k) if selects else 0,
        keys=keys,
        values=values,
        indices=indices,
        lengths=problem.lengths.dtype if problem.lengths else None,
        numbering=Numbering.of(rows),
        resident_blocks=shape.resident_blocks,
    )
    given = {**arguments(strips, rows), "k": (k,)}
    return Schedule((Launch(spec, ceil_divide(rows.count, shape.rows), given, detail=shape),))
