"""The kernel that sorts rows which a group can hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from lanewise import ir
from lanewise.core.dtypes import U32
from lanewise.core.integers import round_up
from lanewise.core.traits import Traits
from lanewise.ir import Value
from lanewise.kernels.sort.keys import from_key, last_bits, pack_halves, to_key, to_stable_key, unpack_halves, word_for
from lanewise.kernels.sort.rows.hook import Hook
from lanewise.kernels.sort.rows.sources import Numbering, Piece, Source, Visit, Walk, WholeRows
from lanewise.kernels.sort.rows.stable import stable_order
from lanewise.kernels.sort.rows.tile import Tile
from lanewise.kernels.sort.slabs import Block, Shelf, Slabs
from lanewise.kernels.sort.teams import MASK_BITS


@dataclass(frozen=True)
class Sorting:
    """What a group does with its rows, wherever they lie."""

    block: Block
    threads: int
    descending: bool
    keys: Walk
    values: Walk | None = None
    indices: Walk | None = None
    payload: Walk | None = None
    sorted_payload: Walk | None = None
    cleans: bool = False  # the rows are bitonic already
    hook: Hook | None = None  # runs on the group's first row, once it is sorted

    @property
    def is_stable(self) -> bool:
        return self.indices is not None or self.payload is not None

    @property
    def walks(self) -> list[Walk]:
        return [walk for walk in (self.keys, self.values, self.indices, self.payload, self.sorted_payload) if walk]

    @property
    def shelf_sizes(self) -> list[int]:
        """The bytes of the shelf for keys or a payload, and in a stable sort of the one for places."""
        widest = max(self.keys.dtype, (self.payload or self.keys).dtype, key=lambda dtype: dtype.bits)
        words = [word_for(widest), U32] if self.is_stable else [word_for(widest)]
        return [round_up(self.block.shelf_bytes(self.threads, word), 64) for word in words]

    def key(self, bits: Value) -> Value:
        """What the elements are sorted by."""
        return (to_stable_key if self.is_stable else to_key)(bits, self.keys.dtype, self.descending)

    def run(self, tiles: Sequence[Tile], memories: Sequence[Value]) -> None:
        """A paired block has two tiles, and others one."""
        shelf = Shelf(self.block, memories[0], word_for(self.keys.dtype))
        if self.is_stable:
            self._sort_stably(tiles[0], shelf, Shelf(self.block, memories[1], U32))
        else:
            self._sort_plainly(tiles, shelf)

    def _sort_plainly(self, tiles: Sequence[Tile], shelf: Shelf) -> None:
        assert self.values
        dtype, slabs, shifts = self.keys.dtype, Slabs(self.block, [shelf]), range(0, 16 * len(tiles), 16)
        dealt = [tile.deal(shelf, "keys", self.keys, last_bits(dtype, self.descending), self.cleans) for tile in tiles]
        keys = [(pack_halves([to_key(bits, dtype, self.descending) for bits in pair]),) for pair in zip(*dealt)]
        ordered = slabs.clean(keys) if self.cleans else slabs.sort(keys, tiles[0].fewer_threads)
        halves = [unpack_halves(key) if self.block.is_paired else [key] for (key,) in ordered]
        words = [pack_halves([from_key(key, dtype, self.descending) for key in pair]) for pair in halves]
        shelf.put(self.block.own_place(), 0, words)
        tiles[0].synchronise(self.values)
        for tile, shift in zip(tiles, shifts):
            tile.write("values", self.values, shelf, partial(_shifted, shift))
        self._run_hook(tiles[0], shelf, words, lambda bits: bits)

    def _sort_stably(self, tile: Tile, elements: Shelf, places: Shelf) -> None:
        tile.stock(elements, "keys", self.keys, last_bits(self.keys.dtype, self.descending))
        tile.synchronise(self.keys)
        order = stable_order(tile, elements, places, self.keys.dtype, self.descending)
        places.put(self.block.own_place(), 0, order)
        tile.synchronise(*self.walks)
        if self.indices:
            tile.write("indices", self.indices, places, partial(_index, tile))
        if self.values:
            tile.write("values", self.values, places, partial(_look_up, tile, elements))
        self._run_hook(tile, places, order, partial(elements.look_up, ir.constant(0, U32)))
        if self.payload and self.sorted_payload:
            payload = Shelf(self.block, elements.memory, word_for(self.payload.dtype))
            # Words of another size put a row where other rows' keys were.
            ir.barrier()
            tile.stock(payload, "payload", self.payload)
            tile.synchronise(*self.walks)
            tile.write("sorted_payload", self.sorted_payload, places, partial(_look_up, tile, payload))

    def _run_hook(self, tile: Tile, shelf: Shelf, words: Sequence[Value], bits_of: Callable[[Value], Value]) -> None:
        """The shelf has every thread's sorted `words`, each of which leads to an element."""
        if not self.hook:
            return
        ir.barrier()
        self.hook.run(
            tile.source.stretch(self.keys.dtype),
            self.threads,
            (self.key(bits_of(word)) for word in words),
            lambda position: self.key(bits_of(shelf.look_up(ir.constant(0, U32), self.block.place_of(position)))),
            shelf.memory,
        )


def _shifted(shift: int, word: Value, visit: Visit) -> Value:
    return word >> shift


def _look_up(tile: Tile, shelf: Shelf, place: Value, visit: Visit) -> Value:
    return shelf.look_up(tile.row_place(visit.row), place, visit.later * tile.block.row_pitch)


def _index(tile: Tile, place: Value, visit: Visit) -> Value:
    position, first = tile.block.position_at(place), tile.source.first_index()
    return position if first is None else position.to(first.dtype) + first


@dataclass(frozen=True)
class RowSort:
    """Sorts whole rows, or each piece of longer ones. Lengths, counts and strides are launch arguments."""

    sorting: Sorting
    numbering: Numbering
    takes_pieces: bool = False
    resident_blocks: int = 0

    @property
    def holds_stretches(self) -> bool:
        """Whether it can run the hook. A piece's earlier key may be on the move in another group."""
        block = self.sorting.block
        return not (self.takes_pieces or block.is_paired) and block.height <= MASK_BITS

    def build(self, traits: Traits) -> ir.Kernel:
        sorting, block = self.sorting, self.sorting.block
        name = "block_clean" if sorting.cleans else "block_sort" if self.takes_pieces else "row_sort"
        with ir.building(name, traits, sorting.threads, self.resident_blocks) as builder:
            rows, parts = sorting.threads // block.row_threads, 1 + block.is_paired
            if self.takes_pieces:
                sources: list[Source] = [Piece(self.numbering, block.capacity)]
            else:
                sources = [WholeRows(self.numbering, ir.block_index() * parts + part, rows) for part in range(parts)]
            tiles = [Tile(block, sorting.threads, source) for source in sources]
            sorting.run(tiles, [ir.shared_memory(size) for size in sorting.shelf_sizes])
        return builder.finish()
