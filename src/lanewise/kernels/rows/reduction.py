"""Reducing a tile's groups: within a vector, among a thread's vectors, by shuffles, and through local memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from lanewise import ir
from lanewise.core.dtypes import BF16, F16, F32, SIGNED, DType
from lanewise.core.integers import ceil_power_of_two
from lanewise.ir import Value
from lanewise.ir.conversion import to_float
from lanewise.kernels.rows.problem import Kind
from lanewise.kernels.rows.spec import Cell, Reduction, Shape
from lanewise.kernels.rows.tile import Cells, Tile

NEUTRAL = {"sum": 0.0, "max": -math.inf, "amax": 0.0}
_LEAST_DEALT = 4  # results in a thread. Dealing took both ways of NVFP4 from 47 instructions an element to 33.
# From a group's result and the row and column at which the group starts, to what its threads need of it.
Finish: TypeAlias = Callable[[Value, Value, Value], Sequence[Value]]


def combine(kind: Kind, a: Value, b: Value) -> Value:
    if kind == "sum":
        return a + b
    if kind == "amax" and a.dtype.is_float and not ir.traits().fast_functions:
        # Magnitudes are in the order of their bits, NaN last. Only NVIDIA's float maximum passes NaN on for free.
        return ir.maximum(*[value.bits_as(SIGNED[a.dtype.bits]) for value in (a, b)]).bits_as(a.dtype)
    return ir.maximum(a, b)


class Accumulator:
    """A reduction that a loop adds to.

    Within a tile, terms are added pairwise. In a loop the rounding errors would grow with the number of trips, so a
    float sum is compensated: a second register collects what each addition has rounded away. That register is kept out
    of the running sum, which Kahan's is not, so that an infinite sum does not turn into NaN.
    """

    def __init__(self, kind: Kind, dtype: DType, width: int = 1) -> None:
        self._kind, self._total = kind, ir.Variable(ir.constant(NEUTRAL[kind], dtype, width))
        self._lost = ir.Variable(ir.constant(0.0, dtype, width)) if kind == "sum" and dtype.is_float else None

    def add(self, term: Value) -> None:
        before = self._total.get()
        after = combine(self._kind, before, term)
        self._total.set(after)
        if self._lost:
            self._lost.set(self._lost.get() + (term - (after - before)))

    def result(self) -> Value:
        if not self._lost:
            return self._total.get()
        total, lost = self._total.get(), self._lost.get()
        return ir.select(abs(lost) < math.inf, total + lost, total)


def is_compared_as_bits(kind: Kind, dtype: DType) -> bool:
    """Whether an array's elements are best reduced as they are stored, in half the registers."""
    return kind == "amax" and dtype in (BF16, F16) and (ir.traits().kind == "cpu" or ir.traits().has_paired_minimum)


def _combine_all(kind: Kind, values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(kind, _combine_all(kind, values[:half]), _combine_all(kind, values[half:]))


def _within_vectors(kind: Kind, value: Value, count: int = 1) -> Value:
    """The result of each of `count` vectors that lie end to end."""
    while value.width > count:
        half = value.width // count // 2
        lower = [place for place in range(value.width) if not place & half]
        value = combine(kind, ir.permute([value], lower), ir.permute([value], [place + half for place in lower]))
    return value


def _by_shuffles(kind: Kind, value: Value, sharing: int) -> Value:
    for distance in _bits(sharing):
        value = combine(kind, value, ir.shuffle_xor(value, distance))
    return value


def _bits(mask: int) -> list[int]:
    return [1 << place for place in range(mask.bit_length()) if mask >> place & 1]


class Exchange:
    """Reduces among the threads whose numbers differ only in the bits of `sharing`. Each gets the result.

    A row of threads, or all of them, may be no power of two. They are then named by the bits of the next one.
    """

    def __init__(self, shape: Shape) -> None:
        self._threads, self._lanes = shape.threads, min(ir.traits().warp_size, shape.threads)
        self._counts = {ceil_power_of_two(count) - 1: count for count in (shape.threads, shape.threads_across)}
        self._buffers: dict[int, list[Value]] = {}

    def _buffer(self, size: int) -> Value:
        """Two buffers of a size take turns: when one comes round again, the other's barrier has been passed."""
        in_scope = [buffer for buffer in self._buffers.get(size, []) if buffer.block.is_open]
        self._buffers[size] = in_scope[::-1] if len(in_scope) == 2 else [*in_scope, ir.shared_memory(size)]
        return self._buffers[size][-1]

    def reduce(self, kind: Kind, value: Value, sharing: int) -> Value:
        count, has_gaps = self._counts.get(sharing, sharing + 1), sharing & sharing + 1
        lanes = math.gcd(count, self._lanes)
        if sharing < self._lanes and (has_gaps or lanes == count):
            return _by_shuffles(kind, value, sharing)
        if has_gaps or count > lanes * lanes:
            return self.deal(kind, value, sharing, lambda total, *_: [total])[0]
        # Whole sets of lanes agree. Each lane fetches one set's value, and shuffles finish the work.
        thread, size, value = ir.thread_index(), value.width * value.dtype.bytes, _by_shuffles(kind, value, lanes - 1)
        shared, alignment = self._buffer(self._threads // lanes * size), math.gcd(size, ir.VECTOR_BYTES)
        ir.store(shared, thread // lanes * value.width, value, alignment=alignment, mask=(thread % lanes).equal(0))
        ir.barrier()
        sets, own = count // lanes, thread & sharing // lanes
        slot = own + thread // count * sets if count < self._threads else own
        exists = own < sets if count <= sharing else None
        fetched = ir.load(shared, slot * value.width, value.dtype, value.width, alignment=alignment, mask=exists)
        fetched = fetched if exists is None else ir.select(exists, fetched, NEUTRAL[kind])
        return _by_shuffles(kind, fetched, sharing // lanes)

    def deal(self, kind: Kind, value: Value, sharing: int, finish: Finish) -> list[Value]:
        """Each element is reduced and finished by one thread, which is told the first sharer's number and the place.

        When every thread read all the others' values, column-wise groups were bound by local memory, at twice the time.
        """
        assert self._threads.bit_count() == 1
        threads, thread, (dtype, width) = self._threads, ir.thread_index(), (value.dtype, value.width)
        shared, alignment = self._buffer(threads * width * dtype.bytes), math.gcd(width * dtype.bytes, ir.VECTOR_BYTES)
        ir.store(shared, thread * width, value, alignment=alignment)
        ir.barrier()
        sharers = [other * width for other in range(threads) if other & ~sharing == 0]
        count = threads // len(sharers) * width
        for first in range(0, count, threads):
            with ir.when(thread < count if count < threads else None):
                group, element = (thread + first) // width, (thread + first) % width
                owner = _spread_bits(group, threads - 1 & ~sharing)
                own = ir.advance(shared, owner * width + element, dtype)
                results = finish(_combine_all(kind, [ir.load(own, other, dtype) for other in sharers]), owner, element)
                for other, result in zip(sharers, results):
                    ir.store(own, other, result)
        ir.barrier()
        start = ir.advance(shared, (thread & ~sharing) * width, dtype)
        return [ir.load(start, other, dtype, width, alignment=alignment) for other in sharers[: len(results)]]


def _spread_bits(number: Value, mask: int) -> Value:
    """The number's bits in the places of the mask's."""
    runs: dict[int, int] = {}
    for place, bit in enumerate(_bits(mask)):
        runs[bit >> place] = runs.get(bit >> place, 0) | 1 << place
    return sum(((number & bits) * factor for factor, bits in runs.items()), ir.constant(0, number.dtype))


class Reducer:
    """One reduction in two steps, between which a loop may combine the thread's own results of many tiles."""

    def __init__(self, reduction: Reduction, shape: Shape, exchange: Exchange) -> None:
        self._kind, self._shape, self._exchange = reduction.kind, shape, exchange
        self._is_across, self._is_cut = reduction.spans[1] != 1, reduction.is_cut
        rows, columns = (min(span or extent, extent) for span, extent in zip(reduction.spans, shape.extents))
        self._rows, self._chunks = min(rows, shape.rows), max(1, columns // shape.chunk_columns)
        across = min(max(1, columns // shape.width), shape.threads_across)
        down = max(1, rows // shape.rows)
        self._sharing = ceil_power_of_two(across) - 1 | (down - 1) * ceil_power_of_two(shape.threads_across)
        # A CPU's vectors are cheap to combine and dear to take apart; a GPU's are only registers side by side.
        self._is_narrowed = self._is_across and (ir.traits().kind == "gpu" or reduction.source == "tile")
        self._leaders = list(dict.fromkeys(map(self._leader, shape.cells)))
        self.width = len(self._leaders) * (1 if self._is_narrowed else shape.width)  # of a thread's results
        # Whether many threads would each turn the same many results into scales.
        self.is_worth_dealing = bool(self._sharing) and shape.chunks == 1 and self.width >= _LEAST_DEALT

    def _leader(self, cell: Cell) -> Cell:
        """The first of the thread's cells in the same group."""
        return cell[0] - cell[0] % self._rows, cell[1] - cell[1] % self._chunks

    def within_thread(self, tile: Tile, cells: Cells, stored: DType | None) -> Value:
        """The leaders' results, end to end. The cells are floats, or the bits of the type `stored`."""
        if self._kind == "amax":
            cells = {cell: value & 0x7FFF if stored else abs(value) for cell, value in cells.items()}
        cells = {cell: ir.fit(value, value.dtype, self._shape.width) for cell, value in cells.items()}
        if ir.traits().kind == "gpu" and self._is_narrowed:
            # A chunk at a time: with all at once, RMSNorm on odd rows needed 92 registers, not 69.
            narrowed: dict[Cell, Value] = {}
            for chunk in range(self._shape.chunks):
                rows = {cell: value for cell, value in cells.items() if cell[1] == chunk}
                narrowed.update(zip(rows, self._within_edge(tile, rows, self._narrow).elements()))
            own = self._fold(tile, narrowed)
        else:
            own = self._within_edge(tile, cells, partial(self._fold, tile))
        return to_float(own, stored, tile.spec.computation.register) if stored else own

    def _within_edge(self, tile: Tile, cells: Cells, reduce: Callable[[Cells], Value]) -> Value:
        """Few vectors are cut by the edge, so the others are spared a choice for each element."""
        if not (self._is_cut[1] and tile.spec.is_ragged[1]):
            return reduce(cells)
        result = ir.Variable(reduce(cells))
        with ir.when(tile.has_cut_vector(cells)):
            inside = {cell: self._where(tile.has_columns(cell, each=True), value) for cell, value in cells.items()}
            result.set(reduce(inside))
        return result.get()

    def _where(self, inside: Value | None, value: Value) -> Value:
        return value if inside is None else ir.select(inside, value, NEUTRAL[self._kind] if value.dtype.is_float else 0)

    def _narrow(self, cells: Cells) -> Value:
        return ir.join([_within_vectors(self._kind, value) for value in cells.values()])

    def _fold(self, tile: Tile, cells: Cells) -> Value:
        groups: dict[Cell, list[Value]] = {leader: [] for leader in self._leaders}
        for cell, value in cells.items():
            inside = [edge(cell) for edge, is_cut in zip((tile.has_row, tile.has_columns), self._is_cut) if is_cut]
            groups[self._leader(cell)].append(self._where(ir.all_of(inside), value))
        joined = ir.join([_combine_all(self._kind, values) for values in groups.values()])
        return _within_vectors(self._kind, joined, len(groups)) if self._is_narrowed else joined

    def within_tile(self, own: Value) -> Cells:
        """For each of the thread's cells, its group's result."""
        own = _within_vectors(self._kind, own, len(self._leaders)) if self._is_across else own
        return self._by_cell(self._exchange.reduce(self._kind, own, self._sharing))

    def dealt(self, tile: Tile, own: Value, finish: Finish) -> list[Cells]:
        """What `finish` makes of each group's result as f32: at most two f32."""

        def finish_at(total: Value, owner: Value, element: Value) -> Sequence[Value]:
            row, column = tile.corner_of(owner)
            width = self.width // len(self._leaders)
            down, across = (part.to(row.dtype) for part in (element // width, element % width))
            return finish(total, row + down * self._rows, column + across)

        return [self._by_cell(each) for each in self._exchange.deal(self._kind, own.to(F32), self._sharing, finish_at)]

    def for_each_group(self, tile: Tile, own: Value, action: Callable[[Value, Value, Value], None]) -> None:
        """One thread acts on each result as f32, and on the row and column of its group's start in the tile."""

        def finish(result: Value, row: Value, column: Value) -> Sequence[Value]:
            action(result, row, column)
            return ()

        if self.is_worth_dealing:
            self.dealt(tile, own, finish)
            return
        results = self.within_tile(own)
        with ir.when((ir.thread_index() & self._sharing).equal(0)):
            for row, chunk in self._leaders:
                for place, result in enumerate(results[row, chunk].to(F32).elements()):
                    action(result, tile.rows[row], tile.columns[chunk] + place)

    def _by_cell(self, joined: Value) -> Cells:
        width = joined.width // len(self._leaders)
        parts = {leader: joined[place * width : (place + 1) * width] for place, leader in enumerate(self._leaders)}
        return {cell: parts[self._leader(cell)] for cell in self._shape.cells}
