"""Blocks: the few ways in which elements get from an array into a tile's buffer, where they lie in the output's order.

A tile is covered by blocks of one kind. None touches a byte outside itself, on either side.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from lanewise import ir
from lanewise.core.dtypes import UNSIGNED, DType
from lanewise.core.integers import ceil_divide, floor_power_of_two
from lanewise.core.traits import Traits
from lanewise.ir import Operand, Value
from lanewise.kernels.map.cpu.elements import LANE_BYTES, LINE_BYTES, at, read
from lanewise.kernels.map.cpu.tables import Level

_STEPS = (-1, 0, 1, 2, 3, 4)  # strides that a load and a shuffle serve
MOST_INTERLEAVED = 4
_MOST_GATHERED = 8
# On a Zen 3, scattering 1 or 2 bytes took 0.73 and 0.88 times as long in blocks of 16 as of 8, and 4 bytes 1.2 times.
_MOST_SCATTERED = {1: 16, 2: 16}
_SHORT_ROW_BYTES = 256  # shorter rows are read along with the axis that continues them: 1.3 x copy, not 1.8, at rank 6
# On a Zen 3, a large f16 transposition took 1.15 x copy in chunks of 256 rows and 1.6 x in chunks of 64, while with
# only 64 columns (NCHW to NHWC) square chunks took 0.8 x and long ones 1.05 x.
_MOST_CHUNK_ROWS, _FEW_COLUMNS = 256, 64


class Block(NamedTuple):
    """`columns` neighbours of the buffer by `rows` neighbours of the array, or with one row, a piece of both.

    Where the "buffer" is dense its rows follow each other, and where the "array" is its columns do: three channels are
    then moved by whole vectors.
    """

    columns: int = 1
    rows: int = 1
    step: int | None = 1  # the array's stride between its neighbours; None if it comes at launch
    dense: Literal["", "buffer", "array"] = ""

    @property
    def sources(self) -> int:
        """In how many places of the array the block lies."""
        return self.columns if self.step is None or (self.rows > 1 and self.dense != "array") else 1

    def __str__(self) -> str:
        if self.rows > 1:
            return f"{'interleaved' if self.dense else 'transposed'} in blocks of {self.columns}x{self.rows}"
        return "gathered" if self.columns == 1 or self.step is None else f"copied in pieces of {self.columns}"


class Cover(NamedTuple):
    block: Block
    levels: Sequence[Level]  # whose first two strides are the array's and the buffer's
    column_stride: int = 0  # in the array
    row_stride: int = 0  # in the buffer


def choose_cover(levels: Sequence[Level], dtype: DType, is_even: bool, traits: Traits) -> Cover:
    """The cheapest blocks for a tile. `is_even` says that a 4-bit array's neighbours fill whole bytes."""
    if not levels or levels[0].strides[1] != 1:
        return Cover(Block(), levels)
    steps = _STEPS if dtype.bits > 4 else (0, 1) if is_even else (0,)
    across, (stride, *_) = levels[0].extent, levels[0].strides
    best = in_pieces(levels, dtype, steps)
    columns = best.block.columns
    moves = columns / 2 if best.block.step is None else max(stride, 1) ** 2 * columns * dtype.bytes / LINE_BYTES
    least = ceil_divide(across, columns) * (1 + moves) / across
    for place, level in enumerate(levels[1:], 1):
        if level.strides[0] and level.strides[0] in steps:
            block, cost = _transposition(levels[0], level, dtype, traits)
            if cost < least:
                cut = _in_block_order(levels[0], level, [*levels[1:place], *levels[place + 1 :]], block, dtype)
                best, least = Cover(block, cut, stride, level.strides[1]), cost
    return best


def in_pieces(levels: Sequence[Level], dtype: DType, steps: Collection[int], is_output: bool = False) -> Cover:
    """Blocks along the first level: vectors if the array's stride is one of `steps`, else a few single elements."""
    first, stride = levels[0], levels[0].strides[0]
    singles = _MOST_SCATTERED.get(dtype.bytes, _MOST_GATHERED) if is_output else _MOST_GATHERED
    most, step = (LINE_BYTES // dtype.bytes, stride) if stride in steps else (singles, None)
    columns = floor_power_of_two(min(first.extent, most))
    return Cover(Block(columns, 1, step), [first._replace(block=columns), *levels[1:]], stride)


def _in_block_order(across: Level, along: Level, others: list[Level], block: Block, dtype: DType) -> list[Level]:
    """Lines of the buffer are finished while they are in the first cache. Beyond that, the array's order leads."""
    if along.extent * dtype.bytes < _SHORT_ROW_BYTES:
        first, rest = [along._replace(block=block.rows)], across._replace(block=block.columns)
    else:
        most_rows = _FEW_COLUMNS if across.extent <= _FEW_COLUMNS else _MOST_CHUNK_ROWS
        rows, row_chunks = _in_chunks(along, block.rows, most_rows)
        columns, rest = _in_chunks(across, block.columns, LINE_BYTES // dtype.bytes)
        first = [rows, columns, row_chunks]
    return first + sorted([rest, *others], key=lambda level: abs(level.strides[0]))


def _in_chunks(level: Level, block: int, most: int) -> tuple[Level, Level]:
    """The blocks of a chunk, and the chunks."""
    blocks = ceil_divide(level.extent, block)
    chunk = min(ceil_divide(blocks, ceil_divide(blocks * block, max(most, block))) * block, level.extent)
    return Level(chunk, block, level.strides), level._replace(block=chunk)


def _transposition(across: Level, along: Level, dtype: DType, traits: Traits) -> tuple[Block, float]:
    """A block, and about how many scalar moves an element then costs."""
    vector, lane, step = traits.vector_bytes // dtype.bytes, LANE_BYTES // dtype.bytes, along.strides[0]
    columns, rows = floor_power_of_two(min(across.extent, lane)), floor_power_of_two(min(along.extent, vector))
    if across.extent == along.strides[1] <= MOST_INTERLEAVED:
        block, moves = Block(across.extent, rows, step, "buffer"), 2 * across.extent
    elif along.extent == across.strides[0] <= MOST_INTERLEAVED and step == 1:
        block, moves = Block(floor_power_of_two(min(across.extent, vector)), along.extent, 1, "array"), 2 * along.extent
    else:
        # Eight bytes take the blocks of four, which keeps the kernels for all extents of one axis down to six.
        columns = 4 if (columns, dtype.bytes) == (8, 1) else columns
        block, moves = Block(columns, rows, step), columns + rows
    count = ceil_divide(across.extent, block.columns) * ceil_divide(along.extent, block.rows)
    return block, count * (1 + moves / 2) / (across.extent * along.extent)


def move_block(
    block: Block, dtype: DType, sources: Sequence[tuple[Value, Operand]], ahead: Value, buffer: Value, row_stride: Value
) -> None:
    """Each source is a pointer and an offset. What lies `ahead` elements beyond each is prefetched."""
    (columns, rows, step, dense), (array, offset) = block, sources[0]
    if step is None:
        for place, (array, offset) in enumerate(sources):
            if place % 2 == 0:
                ir.prefetch(at(array, offset + ahead, dtype))
            ir.store(buffer, place, read(array, offset, dtype))
        return
    if dense == "array":
        for line in range(0, columns * rows, LINE_BYTES // dtype.bytes):
            ir.prefetch(at(array, offset + ahead + line, dtype))
        whole = read(array, offset, dtype, columns * rows)
        for row in range(rows):
            ir.store(buffer, row_stride * row, whole[row::rows])
        return
    if rows == 1:
        for line in range(0, (columns - 1) * max(step, 1), LINE_BYTES // dtype.bytes):
            ir.prefetch(at(array, offset + ahead + line, dtype))
        ir.store(buffer, 0, read(array, offset, dtype, columns, step))
        return
    vectors = []
    for array, offset in sources:
        ir.prefetch(at(array, offset + ahead, dtype))
        vectors.append(read(array, offset, dtype, rows, step))
    if dense == "buffer":
        order = [column * rows + row for row in range(rows) for column in range(columns)]
        ir.store(buffer, 0, ir.permute([ir.join(vectors)], order))
        return
    for piece in _transposed(vectors):
        ir.store(buffer, 0, piece)
        buffer = ir.advance(buffer, row_stride, dtype.raw)


def _transposed(columns: Sequence[Value]) -> list[Value]:
    """The rows of a power of two of columns, which are at most a lane wide. Every shuffle stays within its lanes."""
    dtype, count = columns[0].dtype, len(columns)
    lane = LANE_BYTES // dtype.bytes
    # Each vector with the row that each of its elements belongs to.
    vectors = [(column, list(range(column.width))) for column in columns]
    for stage in range(count.bit_length() - 1):
        unit, distance, zipped = 1 << stage, len(vectors) // (count >> stage), []
        for first in range(0, len(vectors), 2 * distance):
            for (a, rows), (b, _) in zip(vectors[first : first + distance], vectors[first + distance :]):
                for order in _zip_orders(a.width, unit, lane):
                    zipped.append((ir.permute([a, b], order), [rows[index % a.width] for index in order]))
        vectors = zipped
    pieces = {
        rows[start]: _piece(vector, start, count) for vector, rows in vectors for start in range(0, len(rows), count)
    }
    return [pieces[row] for row in sorted(pieces)]


def _zip_orders(width: int, unit: int, lane: int) -> list[list[int]]:
    """Units from two vectors in turn: of the lower and of the upper half of each lane, or of all of two short ones."""
    if width < lane:
        groups = [list(range(0, width, unit))]
    else:
        halves = (range(0, lane // 2, unit), range(lane // 2, lane, unit))
        groups = [[base + start for base in range(0, width, lane) for start in half] for half in halves]
    return [
        [side + start + index for start in starts for side in (0, width) for index in range(unit)] for starts in groups
    ]


def _piece(vector: Value, start: int, count: int) -> Value:
    """A slice to be stored. One that fits an integer is taken as such, which is a single instruction."""
    bits = count * vector.dtype.bits
    return vector.bits_as(UNSIGNED[bits])[start // count] if bits in UNSIGNED else vector[start : start + count]
