"""Reducing a tile's groups: within a vector, among a thread's vectors, by shuffles, and through local memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lanewise import ir
from lanewise.core.dtypes import SIGNED
from lanewise.ir import Value
from lanewise.kernels.map.groups.problem import Kind
from lanewise.kernels.map.groups.spec import Reduction, Shape
from lanewise.kernels.map.groups.tile import Cell, Cells, Tile

NEUTRAL = {"sum": 0.0, "max": -math.inf, "amax": 0.0}


def combine(kind: Kind, a: Value, b: Value) -> Value:
    if kind == "sum":
        return a + b
    if kind == "amax" and not ir.traits().fast_functions:
        # Magnitudes are in the order of their bits, NaN last. Only NVIDIA's float maximum passes NaN on for free.
        return ir.maximum(*[value.bits_as(SIGNED[a.dtype.bits]) for value in (a, b)]).bits_as(a.dtype)
    return ir.maximum(a, b)


def _combine_all(kind: Kind, values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(kind, _combine_all(kind, values[:half]), _combine_all(kind, values[half:]))


def _within_vector(kind: Kind, value: Value) -> Value:
    while value.width > 1:
        value = combine(kind, value[: value.width // 2], value[value.width // 2 :])
    return value


def across_threads(kind: Kind, value: Value, sharing: int, threads: int) -> Value:
    """Reduce among the threads whose numbers differ only in the bits of `sharing`. Each gets the result."""
    lanes = min(ir.traits().lanes, threads)
    for distance in _bits(sharing & lanes - 1):
        value = combine(kind, value, ir.shuffle_xor(value, distance))
    if sharing < lanes:
        return value
    if sharing & lanes - 1 == lanes - 1 and sharing & sharing + 1 == 0 and sharing < lanes * lanes:
        return _across_sets(kind, value, sharing, threads, lanes)
    return _through_local_memory(kind, value, sharing, threads, lanes)


def _across_sets(kind: Kind, value: Value, sharing: int, threads: int, lanes: int) -> Value:
    """Whole sets of lanes agree. Each lane fetches one set's value, and shuffles finish the work."""
    thread, size = ir.thread_index(), value.width * value.dtype.bytes
    shared, alignment = ir.local_memory(threads // lanes * size), min(size, ir.CHUNK_BYTES)
    ir.store(shared, thread // lanes * value.width, value, alignment=alignment, mask=(thread % lanes).equal(0))
    ir.barrier()
    slot = (thread & ~sharing) // lanes + (thread & sharing // lanes)
    fetched = ir.load(shared, slot * value.width, value.dtype, value.width, alignment=alignment)
    return across_threads(kind, fetched, sharing // lanes, threads)


def _through_local_memory(kind: Kind, value: Value, sharing: int, threads: int, lanes: int) -> Value:
    """Each element of the results is found by one thread, and then read by all that share it.

    When every thread read all the others' values, column-wise groups were bound by local memory, at twice the time.
    """
    thread, size = ir.thread_index(), value.width * value.dtype.bytes
    shared, alignment = ir.local_memory(threads * size), min(size, ir.CHUNK_BYTES)
    ir.store(shared, thread * value.width, value, alignment=alignment, mask=(thread & sharing & lanes - 1).equal(0))
    ir.barrier()
    kept = _bits(threads - 1 & ~sharing)  # the bits of a thread's number that tell its group
    others = [other for other in range(0, threads, lanes) if other & ~sharing == 0]
    count = value.width << len(kept)
    for first in range(0, count, threads):
        with ir.when(thread + first < count):
            group, element = (thread + first) // value.width, (thread + first) % value.width
            index = sum(((group >> place & 1) * (bit * value.width) for place, bit in enumerate(kept)), element)
            own = ir.advance(shared, index, value.dtype)
            ir.store(own, 0, _combine_all(kind, [ir.load(own, other * value.width, value.dtype) for other in others]))
    ir.barrier()
    return ir.load(shared, (thread & ~sharing) * value.width, value.dtype, value.width, alignment=alignment)


def _bits(mask: int) -> list[int]:
    return [1 << place for place in range(mask.bit_length()) if mask >> place & 1]


class Reducer:
    """One reduction in two steps, between which a loop may combine the thread's own results of many tiles."""

    def __init__(self, reduction: Reduction, shape: Shape) -> None:
        self._kind, self._shape = reduction.kind, shape
        self._is_across, self._is_cut = reduction.spans[1] != 1, reduction.is_cut
        rows, columns = (min(span or extent, extent) for span, extent in zip(reduction.spans, shape.extents))
        self._rows, self._chunks = min(rows, shape.rows), max(1, columns // (shape.width * shape.threads_across))
        across = min(max(1, columns // shape.width), shape.threads_across)
        self._sharing = across - 1 | (max(1, rows // shape.rows) - 1) * shape.threads_across
        # A CPU's vectors are cheap to combine and dear to take apart; a GPU's are only registers side by side.
        self._is_narrowed_first = self._is_across and ir.traits().kind == "gpu"
        self.width = 1 if self._is_narrowed_first else shape.width

    def leader(self, cell: Cell) -> Cell:
        """The first of the thread's cells in the same group."""
        return cell[0] - cell[0] % self._rows, cell[1] - cell[1] % self._chunks

    def within_thread(self, tile: Tile, cells: Cells) -> Cells:
        groups: dict[Cell, list[Value]] = {}
        for cell, value in cells.items():
            value = ir.fit(abs(value) if self._kind == "amax" else value, value.dtype, self._shape.width)
            rows = tile.has_row(cell) if self._is_cut[0] else None
            inside = ir.all_of([rows, tile.has_columns(cell, each=True) if self._is_cut[1] else None])
            if inside is not None and inside.width > 1:
                value, inside = ir.select(inside, value, NEUTRAL[self._kind]), None
            value = _within_vector(self._kind, value) if self._is_narrowed_first else value
            value = value if inside is None else ir.select(inside, value, NEUTRAL[self._kind])
            groups.setdefault(self.leader(cell), []).append(value)
        return {leader: _combine_all(self._kind, values) for leader, values in groups.items()}

    def within_tile(self, own: Cells) -> Cells:
        """For each of the thread's cells, its group's result."""
        parts = [_within_vector(self._kind, value) if self._is_across else value for value in own.values()]
        if self._sharing:
            width, joined = (
                parts[0].width,
                across_threads(self._kind, ir.join(parts), self._sharing, self._shape.threads),
            )
            parts = [joined[start : start + width] for start in range(0, joined.width, width)]
        results = dict(zip(own, parts))
        cells = [(row, chunk) for row in range(self._shape.rows) for chunk in range(self._shape.chunks)]
        return {cell: results[self.leader(cell)] for cell in cells}
