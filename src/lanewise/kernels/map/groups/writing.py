"""Writing a tile to a view, through local memory where that turns short or misaligned stores into whole chunks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import gcd
from typing import TypeVar

from lanewise import ir
from lanewise.core.dtypes import S32, U8, U32
from lanewise.core.integers import round_up
from lanewise.ir import CHUNK_BYTES, Value
from lanewise.ir.program import current_builder
from lanewise.kernels.map.groups import runs
from lanewise.kernels.map.groups.spec import Access, Cell
from lanewise.kernels.map.groups.tile import Cells, Tile, pointer

_STAGING_BYTES = 256  # of local memory in all, for each thread; more would leave too few groups on a processor
# On the H100, storing a thread's 16 bytes one by one took 5.8 times a copy's time, and in two halves 1.01 times.
_GOOD_ALIGNMENT = 8
_LONG_LINE = 512  # bytes. A shorter misaligned line leaves in halves of chunks, so that its ends have fewer bytes.
_SECTOR, _CACHE_LINE = 32, 128

Count = TypeVar("Count", int, Value)


def writer(tile: Tile, access: Access) -> Callable[[Cell, Value], None]:
    """What takes the bits of each of the thread's cells in turn."""
    shape, bits = tile.spec.shape, access.dtype.bits
    candidate = _Stage(tile, access)
    stage = candidate if candidate.reserve() else None
    held: dict[Cell, Value] = {}

    def store(cell: Cell, value: Value) -> None:
        value = held[cell] = ir.fit(value, value.dtype, shape.width)
        is_last = len(held) == len(tile.cells)
        if access.pattern == "rows":
            if is_last:
                _write_transposed(tile, access, held, stage)
        elif stage:
            stage.put(cell[0], cell[1] * shape.threads_across * shape.width, runs.packed(value, bits))
        elif access.pattern == "columns":
            runs.store(tile.row_run(access, cell), runs.packed(value, bits), bits)
        else:
            index = tile.index(access.view, tile.rows[cell[0]], tile.each_column(cell[1]))
            inside = tile.has_row(cell) & tile.has_columns(cell, each=True)
            ir.store(pointer(tile.spec, access.view), index, value, mask=inside)
        if stage and is_last:
            stage.write_out()

    return store


def prefetch_shared_sectors(tile: Tile, access: Access) -> None:
    """Fetch each sector that the tile shares with the one before it: writing part of an uncached one is dear.

    On an H100 this took both ways of 1x128 on odd rows from 1.84 times a copy's time to 1.38.
    """
    mode, shape = int(access.pattern == "columns"), tile.spec.shape
    is_short = access.dtype.byte_count(shape.extents[mode]) <= _CACHE_LINE
    if access.pattern not in ("columns", "rows") or access.alignment >= CHUNK_BYTES or not is_short:
        return
    line, place = ir.thread_index().to(tile.spec.index_type), list(tile.origin)
    place[1 - mode] += line
    start = tile.address(access, *place)
    is_inside = (line < shape.extents[1 - mode]) & (place[0] < tile.extents[0]) & (place[1] < tile.extents[1])
    with ir.when(is_inside & (tile.origin[mode] > 0) & (ir.address_bits(start) & _SECTOR - 1).differs(0)):
        ir.prefetch_chunk(start)


def _write_transposed(tile: Tile, access: Access, cells: Cells, stage: _Stage | None) -> None:
    shape, bits = tile.spec.shape, access.dtype.bits
    for place, run in enumerate(tile.column_runs(access, 0)):
        part = runs.packed(ir.join([cells[row, 0][place] for row in range(shape.rows)]), bits)
        if stage:
            stage.put(place, 0, part)
        else:
            runs.store(run, part, bits)


class _Stage:
    """The tile in local memory, as the lines along which the view's elements are neighbours."""

    def __init__(self, tile: Tile, access: Access) -> None:
        self._tile, self._access, shape = tile, access, tile.spec.shape
        self._mode = int(access.pattern == "columns")  # along a line
        self._lines, self._line_bytes = shape.extents[1 - self._mode], self._bytes(shape.extents[self._mode])
        self._run_bytes = self._bytes(shape.width if self._mode else shape.rows)
        is_short = access.alignment < CHUNK_BYTES and self._line_bytes < _LONG_LINE
        self._unit = _GOOD_ALIGNMENT if is_short else CHUNK_BYTES
        self._size = self._lines * self._line_bytes + (1 if self._mode else shape.threads_across) * CHUNK_BYTES

    def reserve(self) -> bool:
        """Take the local memory, if staging is of use and there is room."""
        access, traits, threads = self._access, ir.traits(), self._tile.spec.shape.threads
        is_splintered = access.alignment < min(_GOOD_ALIGNMENT, self._run_bytes // 2)
        is_useful = access.pattern == "rows" or (access.pattern == "columns" and is_splintered)
        room = min(traits.local_bytes, max(threads, 256) * _STAGING_BYTES) - current_builder().local_bytes
        is_possible = traits.kind == "gpu" and traits.has_shuffles and self._line_bytes >= CHUNK_BYTES
        if not (is_useful and is_possible and round_up(self._size, 64) <= room):
            return False
        self._buffer = ir.local_memory(self._size)
        return True

    def _bytes(self, elements: Count) -> Count:
        bits = self._access.dtype.bits
        return elements >> 1 if bits == 4 else elements * (bits // 8)

    def _offset(self, line: Count) -> Count:
        """Transposed, each thread's lines start a chunk further on, so that neighbours meet different banks."""
        return line * self._line_bytes + (0 if self._mode else line // self._tile.spec.shape.width * CHUNK_BYTES)

    def put(self, line: int, element: int, data: Value) -> None:
        """At a place that is counted from the thread's first element."""
        corner = self._tile.spec.shape.corner_of(ir.thread_index())
        start = ir.advance(self._buffer, self._offset(corner[1 - self._mode]) + self._bytes(corner[self._mode]), U8)
        alignment = min(self._run_bytes, CHUNK_BYTES)
        ir.store(start, self._offset(line) + self._bytes(element), data.bits_as(U8), alignment=alignment)

    def write_out(self) -> None:
        """Each line leaves as aligned units, with single bytes at its ends."""
        tile, unit, is_aligned = self._tile, self._unit, self._access.alignment >= self._unit
        along = ir.minimum(tile.extents[self._mode] - tile.origin[self._mode], tile.spec.shape.extents[self._mode])
        count = self._bytes(along.to(S32))
        ir.barrier()
        for local, start, head, slot, exists in self._slots(self._line_bytes // unit):
            byte = slot * unit + head
            if is_aligned:
                words = ir.load(ir.advance(local, byte, U8), 0, U32, unit // 4, alignment=unit)
            else:
                words = runs.shifted(ir.load(ir.advance(local, byte & -4, U8), 0, U32, unit // 4 + 1), head)
            ir.store(ir.advance(start, byte, U8), 0, words, alignment=unit, mask=exists & (byte <= count - unit))
        if not is_aligned or tile.spec.is_ragged[self._mode]:
            with ir.when((count & unit - 1).differs(0) if is_aligned else None):
                self._write_ends(count)
        if tile.spec.loop:
            ir.barrier()

    def _write_ends(self, count: Value) -> None:
        unit = self._unit
        for local, start, head, slot, exists in self._slots(2 * unit):
            tail = head + (ir.maximum(count - head, 0) & -unit)
            byte = slot + ir.select(slot < unit, 0, tail - unit)
            is_wanted = exists & (byte < ir.minimum(ir.select(slot < unit, head, count), count))
            ir.store(start, byte, ir.load(local, byte, U8, mask=is_wanted), mask=is_wanted)

    def _slots(self, count: int) -> Iterator[tuple[Value, Value, Value, Value, Value]]:
        """Deals `count` slots of each line to the threads.

        Gives the line in local and in global memory, its bytes before the first aligned unit, the slot, and whether
        the line exists.
        """
        tile, mode, threads, thread = self._tile, self._mode, self._tile.spec.shape.threads, ir.thread_index()
        across = gcd(count, threads)
        own, is_used = thread // across % self._lines, thread < across * self._lines
        place = list(tile.origin)
        place[1 - mode] += own.to(tile.spec.index_type)

        def start_of(line: int) -> Value:
            return tile.address(self._access, place[0] + line * mode, place[1] + line * (1 - mode))

        for line in range(0, self._lines, threads // across):
            # Lines that are a unit apart are misaligned alike, so that most of the work is done once for all.
            head = -ir.address_bits(start_of(line % self._unit)).to(S32) & self._unit - 1
            head = ir.constant(0, S32) if self._access.alignment >= self._unit else head
            local = ir.advance(ir.advance(self._buffer, self._offset(own), U8), self._offset(line), U8)
            exists = place[1 - mode] + line < tile.extents[1 - mode]
            exists = exists & is_used if across * self._lines < threads else exists
            for first in range(0, count, across):
                yield local, start_of(line), head, (thread % across + first).to(S32), exists
