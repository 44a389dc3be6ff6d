"""Writing a tile to a view, through local memory where that turns short or misaligned stores into whole chunks."""

from __future__ import annotations

from lanewise import ir
from lanewise.core.dtypes import S32, U8
from lanewise.ir import CHUNK_BYTES, Value
from lanewise.ir.program import current_builder
from lanewise.kernels.map.groups import runs
from lanewise.kernels.map.groups.spec import Access
from lanewise.kernels.map.groups.tile import Cells, Tile, pointer

_STAGING_LIMIT = 48 << 10  # of a group's local memory in all; more would leave too few groups on a processor
# On the H100, storing a thread's 16 bytes one by one took 5.8 times a copy's time, and in two halves 1.01 times.
_GOOD_ALIGNMENT = 8


def write(tile: Tile, access: Access, cells: Cells) -> None:
    shape, bits = tile.spec.shape, access.dtype.bits
    cells = {cell: ir.fit(value, value.dtype, shape.width) for cell, value in cells.items()}
    if access.pattern == "rows":
        _write_transposed(tile, access, cells)
    elif access.pattern == "columns":
        lines = _Lines(tile, access, shape.width, shape.threads_across)
        for (row, chunk), value in cells.items():
            lines.store(tile.rows[row], tile.columns[chunk], runs.packed(value, bits))
    else:
        for cell, value in cells.items():
            index = tile.index(access.view, tile.rows[cell[0]], tile.each_column(cell[1]))
            inside = tile.has_row(cell) & tile.has_columns(cell, each=True)
            ir.store(pointer(tile.spec, access.view), index, value, mask=inside)


def _has_room(size: int) -> bool:
    """Whether staging through this much more local memory is possible, and worth its barriers."""
    traits = ir.traits()
    return traits.has_shuffles and current_builder().local_bytes + size <= min(traits.local_bytes, _STAGING_LIMIT)


class _Lines:
    """Stores runs of `length` elements, of which those of `threads` neighbouring threads are neighbours too."""

    def __init__(self, tile: Tile, access: Access, length: int, threads: int) -> None:
        self._tile, self._access, self._length = tile, access, length
        self._lanes, size = min(threads, ir.traits().lanes), length * access.dtype.bits // 8
        total = tile.spec.shape.threads * size
        is_realigned = access.alignment < _GOOD_ALIGNMENT <= min(size, self._lanes) and _has_room(total)
        self._buffer = ir.local_memory(total) if is_realigned else None

    def store(self, row: Value, column: Value, data: Value) -> None:
        tile, bits, mode = self._tile, self._access.dtype.bits, int(self._access.pattern == "columns")
        place = [row, column]
        if self._buffer is not None:
            place[mode] = place[mode] & -self._lanes * self._length
        exists = (place[0] < tile.extents[0]) & (place[1] < tile.extents[1])
        run = tile.run(self._access, place[0], place[1], exists, self._length)
        if self._buffer is None:
            runs.store(run, data, bits)
        else:
            count = ir.minimum(tile.extents[mode] - place[mode], self._lanes * self._length).to(S32) * bits >> 3
            runs.store_realigned(run.pointer, data.bits_as(U8), self._lanes, ir.select(exists, count, 0), self._buffer)


def _write_transposed(tile: Tile, access: Access, cells: Cells) -> None:
    """A thread's part of a column is short, so local memory joins the parts of all threads into lines."""
    shape, bits = tile.spec.shape, access.dtype.bits
    parts = [ir.join([cells[row, 0][place] for row in range(shape.rows)]) for place in range(shape.width)]
    parts = [runs.packed(part, bits) for part in parts]
    size = shape.rows * bits // 8
    line, total = size * shape.threads_down, size * shape.width * shape.threads
    if size > CHUNK_BYTES or min(line, size * shape.width) < CHUNK_BYTES or not _has_room(total):
        for run, part in zip(tile.column_runs(access, 0), parts):
            runs.store(run, part, bits)
        return

    def local_byte(column: Value, byte: Value) -> Value:
        """Chunks trade places within a line, so that neighbouring threads meet different banks."""
        return column * line + (byte ^ column // shape.width * CHUNK_BYTES % line)

    buffer, thread = ir.local_memory(total), ir.thread_index()
    first = local_byte(thread % shape.threads_across * shape.width, thread // shape.threads_across * size)
    for place, part in enumerate(parts):
        ir.store(ir.advance(buffer, first, U8), place * line, part.bits_as(U8), alignment=size)
    ir.barrier()
    lines = _Lines(tile, access, CHUNK_BYTES * 8 // bits, line // CHUNK_BYTES)
    for start in range(0, total, shape.threads * CHUNK_BYTES):
        column, byte = (thread * CHUNK_BYTES + start) // line, thread * CHUNK_BYTES % line
        chunk = ir.load(buffer, local_byte(column, byte), U8, CHUNK_BYTES, alignment=CHUNK_BYTES)
        down, across = (step.to(tile.spec.index_type) for step in (byte * 8 // bits, column))
        lines.store(tile.origin[0] + down, tile.origin[1] + across, chunk.bits_as(access.dtype.raw))
    if tile.spec.loop:
        ir.barrier()
