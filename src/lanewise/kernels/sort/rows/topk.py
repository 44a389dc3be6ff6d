"""Top-k of rows that a group can hold.

For a small k each set of lanes first finds the k-th key alone, which needs no positions and so only narrow comparators.
Then each thread lists its keys that are less than that one, and as many of the equal ones as are still wanted, lowest
position first. Only those k of each set are sorted with their positions.

For a greater k the row is sorted whole, and its head written.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from lanewise import ir
from lanewise.core.dtypes import S64, U32, U64, DType
from lanewise.core.integers import ceil_divide, ceil_power_of_two
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Schedule, Value
from lanewise.kernels.sort import networks
from lanewise.kernels.sort.keys import Key, last_bits, to_stable_key, worst_bits
from lanewise.kernels.sort.problem import TopK
from lanewise.kernels.sort.rows.kernel import gather, position_at, stable_order
from lanewise.kernels.sort.rows.launches import Shape, arguments, block_for, walk_for
from lanewise.kernels.sort.rows.tile import Numbering, Tile, Walk, WholeRows, element_at, word_for
from lanewise.kernels.sort.slabs import Block, Cells, Shelf, Slabs, running_sum

UNFILLED = (1 << 32) - 1  # stands for the place of an element that a short row does not have


@dataclass(frozen=True)
class RowTopK:
    block: Block
    threads: int
    descending: bool
    selected: int  # k rounded up to a power of two, or 0 to sort the whole row
    keys: Walk
    values: Walk
    indices: Walk
    lengths: DType | None
    numbering: Numbering
    resident_groups: int = 0

    def build(self, traits: Traits) -> ir.Kernel:
        block, threads, word = self.block, self.threads, word_for(self.keys.dtype)
        rows = threads // block.row_threads
        with ir.building("row_topk", traits, threads, self.resident_groups) as builder:
            tile = Tile(block, threads, WholeRows(self.numbering, ir.group_index(), rows))
            heads = Tile(block, threads, WholeRows(self.numbering, ir.group_index(), rows, ir.parameter("k", U32)))
            elements = Shelf(block, ir.local_memory(block.shelf_bytes(threads, word)), word)
            tile.stock(elements, "keys", self.keys, last_bits(self.keys.dtype, self.descending))
            tile.synchronise(self.keys)
            valid = self._cut(tile, elements, self.lengths) if self.lengths else None
            if self.selected:
                self._select(heads, elements, valid)
            else:
                self._sort(heads, elements, valid)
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

    def _sort(self, tile: Tile, elements: Shelf, valid: Value | None) -> None:
        block, first = self.block, tile.member() * self.block.height
        places = Shelf(block, ir.local_memory(block.shelf_bytes(self.threads, U32)), U32)
        order = stable_order(tile, elements, places, self.keys.dtype, self.descending)
        places.put(block.own_place(), 0, [_unless_beyond(valid, first + at, place) for at, place in enumerate(order)])
        tile.synchronise(self.values, self.indices)
        tile.write("indices", self.indices, places, lambda place, _: self._index(place))
        tile.write(
            "values",
            self.values,
            places,
            lambda place, visit: self._value(elements, tile.row_place(visit.row + visit.later), place),
        )

    def _select(self, tile: Tile, elements: Shelf, valid: Value | None) -> None:
        block, row, member = self.block, tile.own_row(), tile.member()
        keys = [self._key(bits) for bits in elements.get(block.own_place(), 0, block.height)]
        part = replace(block, row_threads=min(block.row_threads, ir.traits().lanes))
        candidates = self.selected * block.row_threads // part.row_threads
        slots = ir.local_memory(self.threads // block.row_threads * (candidates + 1) * U32.bytes)
        slots = ir.advance(slots, row * (candidates + 1), U32)
        own_slots = ir.advance(slots, member // part.row_threads * self.selected, U32)
        _list_least(part, keys, member * block.pitch, own_slots, self.selected)
        tile.synchronise()
        team = min(block.row_threads, candidates)
        share, row_place = candidates // team, tile.row_place(row)
        first = (member & team - 1) * share
        places = [ir.load(slots, first + at, U32) for at in range(share)]
        pairs = [_paired(self._key(gather(elements, row_place, place)), place) for place in places]
        for at, pair in enumerate(_sorted(Block(share, team, shuffled=team), self.threads, pairs)):
            rank = first + at
            place = _unless_beyond(valid, rank, pair[-1].to(U32))
            with ir.when((member < team) & (rank < tile.source.length(row, 0))):
                results = self._index(place), self._value(elements, row_place, place)
                for name, walk, result in zip(("indices", "values"), (self.indices, self.values), results):
                    pointer = element_at(name, walk, tile.source.origin(name, walk, row, 0), rank)
                    ir.store(pointer, 0, result.to(walk.dtype.raw))

    def _key(self, bits: Value) -> Value:
        return to_stable_key(bits, self.keys.dtype, self.descending)

    def _index(self, place: Value) -> Value:
        index = position_at(self.block, place).to(self.indices.dtype)
        return ir.select(place.equal(UNFILLED), -1, index) if self.lengths else index

    def _value(self, elements: Shelf, row_place: Value, place: Value) -> Value:
        if not self.lengths:
            return gather(elements, row_place, place)
        bits = gather(elements, row_place, ir.select(place.equal(UNFILLED), 0, place))
        return ir.select(place.equal(UNFILLED), worst_bits(self.keys.dtype, self.descending), bits)


def _unless_beyond(valid: Value | None, rank: Value, place: Value) -> Value:
    return place if valid is None else ir.select(rank < valid, place, UNFILLED)


def _paired(key: Value, place: Value) -> Key:
    return (key, place) if key.dtype is U64 else (key.to(U64) << 32 | place.to(U64),)


def _sorted(block: Block, threads: int, keys: list[Key]) -> list[Key]:
    words = [word.dtype for word in keys[0]] if block.row_threads > block.shuffled_run(ir.traits()) else []
    shelves = [Shelf(block, ir.local_memory(block.shelf_bytes(threads, word)), word) for word in words]
    return Slabs(block, shelves).sort(keys)


def _last_selected(block: Block, keys: list[Value], count: int) -> Value:
    """The greatest of the row's `count` least keys, in each of its threads."""
    slabs = Slabs(block)

    def least_of(best: list[Key], others: list[Key]) -> list[Key]:
        """Of two sorted lists, the least: they rise and then fall."""
        kept = len(best) - len(others)
        return best[:kept] + [(ir.minimum(a, b),) for (a,), (b,) in zip(best[kept:], reversed(others))]

    parts = [[(key,) for key in keys[start : start + count]] for start in range(0, len(keys), count)]
    best, *rest = [slabs.apply(networks.sorter(len(part)), part) for part in parts]
    for part in rest:
        best = slabs.apply(networks.bitonic_merger(count), least_of(best, part))
    # Unrolled, the top 32 of 4096 take 6 s to compile.
    cells, distance = Cells(best), ir.Variable(ir.constant(1, U32))
    with ir.repeat():
        ir.leave_if(distance.get() >= block.row_threads)
        mine = cells.get()
        theirs: list[Key] = [(ir.shuffle(key, ir.lane_index() ^ distance.get()),) for (key,) in mine]
        cells.set(slabs.apply(networks.bitonic_merger(count), least_of(mine, theirs)))
        distance.set(distance.get() * 2)
    return cells.get()[-1][0]


def _list_least(block: Block, keys: list[Value], first_place: Value, slots: Value, count: int) -> None:
    """Fill `count` slots with the places of the least keys, among which the first of equal ones win."""
    last = _last_selected(block, keys, count)
    less, equal = _mask([key < last for key in keys]), _mask([key.equal(last) for key in keys])
    before, total = running_sum(ir.popcount(less) + (ir.popcount(equal) << 16), block.row_threads)
    for mask, start in ((less, before & 0xFFFF), (equal, (total & 0xFFFF) + (before >> 16))):
        left = ir.Variable(mask)
        with ir.count(start, ir.minimum(start + ir.popcount(mask), count)) as slot:
            at = ir.leading_zeros(left.get())
            ir.store(slots, slot, first_place + at)
            left.set(left.get() ^ (1 << 31) >> at)


def _mask(conditions: list[Value]) -> Value:
    """A bit for each condition, the first one on top."""
    mask = ir.constant(0, U32)
    for at, condition in enumerate(conditions):
        mask = ir.select(condition, mask + (1 << 31 - at), mask)
    return mask


def selects(k: int, height: int, traits: Traits) -> bool:
    """Whether the best k fit a thread's registers, and its keys a mask."""
    return traits.has_shuffles and ceil_power_of_two(k) <= height <= 32


def plan_row_topk(problem: TopK, shape: Shape, traits: Traits) -> Schedule:
    rows, k = problem.rows, problem.k
    selected = ceil_power_of_two(k) if selects(k, shape.block.height, traits) else 0
    keys = walk_for(problem.keys, rows.length, shape)
    # Selected keys are written one at a time, so no alignment is worth a kernel of its own.
    values, indices = (walk_for(strip, 1 if selected else k, shape) for strip in (problem.values, problem.indices))
    strips = {"keys": problem.keys, "values": problem.values, "indices": problem.indices}
    if problem.lengths:
        strips["lengths"] = problem.lengths
    spec = RowTopK(
        *(
            block_for(shape, (keys, values, indices)),
            shape.threads,
            problem.descending,
            selected,
            keys,
            values,
            indices,
        ),
        lengths=problem.lengths.dtype if problem.lengths else None,
        numbering=Numbering.of(rows),
        resident_groups=shape.resident_groups,
    )
    given = {**arguments(strips, rows), "k": (k,)}
    return Schedule((Launch(spec, ceil_divide(rows.count, shape.rows), given, detail=shape),))
