"""The tile kernel: stage the inputs that lie in another order, then sweep."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise import ir
from lanewise.blocks.addresses import Grid, Period, Walk
from lanewise.blocks.vectors import vector_elements
from lanewise.core.dtypes import U8, U32
from lanewise.core.traits import Traits
from lanewise.ir import Kernel, Value
from lanewise.kernels.copy.gpu.access import Chunk, Tile, local_units
from lanewise.kernels.copy.gpu.spec import Stage, TileSpec

_EARLY_ELEMENTS = 8  # scattered ones take a register each while they are in flight


def build_tile(spec: TileSpec, traits: Traits) -> Kernel:
    with ir.building("map", traits, spec.threads) as builder:
        tile = Tile(spec)
        stages = [access.stage for access in spec.sweeps[0].reads if access.stage]
        for stage in stages:
            _fill(tile, stage)
        if stages:
            ir.await_copies()
            ir.barrier()
        for number in range(len(spec.sweeps)):
            if number == 1:
                ir.barrier()
            _Sweeper(tile, number).run()
    return builder.finish()


def _fill(tile: Tile, stage: Stage) -> None:
    """Copy the aligned chunks that cover each of the stage's lines."""
    spec, first = tile.spec, tile.spec.sweeps[0]
    bits = spec.bits[stage.view]
    per_chunk, units = vector_elements(bits), local_units(bits)
    grid, lines = Grid(f"fill{stage.view}", table=tile.table), tile.walk(f"lines{stage.view}", stage.line_modes)
    limited = [first.run_column, *first.row_columns, *(coordinate for coordinate, _ in spec.bounds)]
    lowest, length = tile.line(stage)
    with ir.count(ir.thread_index(), grid.count, spec.threads) as item:
        line, place = grid.split(item)

        def at(column: int) -> Value:
            return lines.offset(tile.origin(column), line, column)

        start = at(stage.view) + lowest + tile.folds(stage.view, at) & -per_chunk
        slips = tile.slips(stage, (at(first.run_column) - tile.origin(first.run_column)).to(U32))
        local = at(stage.column) + lowest * units + slips & -per_chunk * units
        is_wanted = ir.all_of(at(column) < tile.limit(column) for column in limited)
        first_step, stride = (count.to(spec.index_type) * per_chunk for count in (place, grid.per_row))
        with ir.when(is_wanted), ir.count(first_step, length, stride) as step:
            index = start + step
            with ir.when(tile.holds_chunk(stage.view, index)):
                source = tile.address(stage.view, index)
                byte = tile.local_byte(stage, local + step * units)
                ir.copy_async(ir.advance(ir.dynamic_shared_memory(), byte, U8), source)


class _Sweeper:
    def __init__(self, tile: Tile, number: int) -> None:
        self._tile, self._number = tile, number
        self._sweep = sweep = tile.spec.sweeps[number]
        self._rows = tile.walk(f"rows{number}", sweep.row_modes)
        self._run: Walk | Period = tile.walk(f"run{number}", sweep.run_modes)
        if not sweep.run_modes:
            self._run = Period(f"period{number}", sweep.width, tile.spec.index_type, tile.table)
        self._start = tile.origin(sweep.run_column)
        # The last two are a count less 1: of the elements that a row's chunks are aligned to, and its end rounded to.
        self._length, self._alignment, self._overhang = (tile.table.get(f"ends{number}", U32, 3, at) for at in range(3))
        reach = self._length + self._overhang + 1 if sweep.has_edges else self._length
        remaining = tile.limit(sweep.run_column) - self._start
        self._remaining = ir.minimum(remaining, reach.to(remaining.dtype)).to(U32)

    def run(self) -> None:
        sweep, threads, table = self._sweep, self._tile.spec.threads, self._tile.table
        grid = Grid(f"chunks{self._number}", sweep.row_modes > 0, table)
        with ir.count(ir.thread_index(), grid.count, threads * sweep.unroll) as item:
            self._move([self._whole_chunk(grid, item + turn * threads) for turn in range(sweep.unroll)])
        if sweep.has_edges:
            has_head = self._start.equal(0) | self._overhang.equal(0)
            has_tail = (self._remaining <= self._length + self._overhang) | self._overhang.equal(0)
            ends = has_head.to(U32) + has_tail.to(U32) * 2
            grid = Grid(f"edges{self._number}", sweep.row_modes > 0, table, is_small=False, among=(4, ends))
            with ir.count(ir.thread_index(), grid.count, threads) as item:
                self._move([self._edge_element(grid, item, has_head)])

    def _whole_chunk(self, grid: Grid, item: Value) -> Chunk:
        sweep = self._sweep
        if sweep.is_banded:
            # See `banks`. An item's bits are: 3 of its place, `shift` of its row in the band, and the rest.
            shift, spacing, rows = (self._tile.table.get(f"bands{self._number}", U32, 3, field) for field in range(3))
            band, place = grid.split(item >> 3 >> shift << 3 | item & 7)
            row = (band >> spacing << shift | item >> 3 & (1 << shift) - 1) << spacing | band & (1 << spacing) - 1
            is_item = row < rows
        else:
            row, place = grid.split(item)
            is_item = item < grid.count
        position = place * sweep.width + self._head(row) if sweep.has_edges else place * sweep.width
        return self._chunk(row, position, sweep.width, is_item if sweep.row_modes else None)

    def _edge_element(self, grid: Grid, item: Value, has_head: Value) -> Chunk:
        """One element (or the two that share a byte) from before or after a row's whole chunks."""
        row, place = grid.split(item)
        width = 2 if self._tile.spec.bits[self._sweep.writes[0].view] == 4 else 1
        head = ir.minimum(self._head(row), self._end(row))
        body = (self._end(row) - head) & -self._sweep.width
        # A run of 4-bit elements may start or end in the middle of a byte, which is skipped: see `half_bytes`.
        position = place * width + ir.select(has_head, self._head(row) & 1 if width == 2 else 0, head)
        return self._chunk(row, ir.select(position < head, position, position + body), width, None)

    def _head(self, row: Value) -> Value:
        """How many elements of a row come before its first aligned chunk."""
        leader = self._sweep.writes[0].view
        return (-self._rows.offset(self._tile.origin(leader), row, leader)).to(U32) & self._alignment

    def _end(self, row: Value) -> Value:
        """Where this tile's share of a row ends: at the next tile's first chunk, if it overhangs."""
        if not self._sweep.has_edges:
            return self._remaining
        return ir.minimum(self._remaining, self._length + (self._head(row) - self._length & self._overhang))

    def _chunk(self, row: Value, position: Value, width: int, is_item: Value | None) -> Chunk:
        tile = self._tile
        is_row = [self._rows.offset(tile.origin(c), row, c) < tile.limit(c) for c in self._sweep.row_columns]
        exists = ir.all_of([position + width <= self._end(row), is_item, *is_row])
        assert exists is not None
        return Chunk(tile, self._rows, self._run, row, position, width, exists)

    def _move(self, chunks: Sequence[Chunk]) -> None:
        """All the chunks' loads from global memory start before the first is used, to keep enough bytes in flight."""
        reads = self._sweep.reads
        live = min(self._sweep.live, chunks[0].width)
        if chunks[0].width != self._sweep.width:
            reads = tuple(
                access._replace(pattern="scattered") if access.pattern == "shifted" else access for access in reads
            )
        is_few = chunks[0].width * len(chunks) <= _EARLY_ELEMENTS
        early = [
            read for read in reads if len(chunks) > 1 and not read.stage and (read.pattern != "scattered" or is_few)
        ]
        loaded = [{access: chunk.front(live).read(access, chunk.exists) for access in early} for chunk in chunks]
        for chunk, values in zip(chunks, loaded):
            with ir.when(chunk.exists):
                front = chunk.front(live)
                inputs = [values[access] if access in values else front.read(access, None) for access in reads]
                for access, value in zip(self._sweep.writes, self._compute(front, inputs)):
                    zeros = [ir.constant(0, value.dtype, chunk.width - live)] if live < chunk.width else []
                    chunk.write(access, ir.join([value, *zeros]))

    def _compute(self, chunk: Chunk, inputs: list[Value]) -> list[Value]:
        if self._number:
            return inputs
        computation = self._tile.spec.computation
        numbers = self._tile.table.numbers(computation.number_types)
        # A scale that is the same for a part of the chunk is given once, so that the part shares its reciprocal.
        part = min((access.repeat for access in self._sweep.reads if access.repeat > 1), default=chunk.width)
        parts = [
            computation.apply([_part_of(value, chunk.width, first, part) for value in inputs], numbers)
            for first in range(0, chunk.width, part)
        ]
        outputs = [ir.join([ir.fit(value, value.dtype, part) for value in values]) for values in zip(*parts)]
        is_data = chunk.is_data()
        return outputs if is_data is None else [ir.select(is_data, output, 0) for output in outputs]


def _part_of(value: Value, width: int, first: int, count: int) -> Value:
    """Elements `first` on of a chunk, of which the value may hold only one in every few."""
    repeat = width // value.width
    return value[first // repeat : (first + count - 1) // repeat + 1]
