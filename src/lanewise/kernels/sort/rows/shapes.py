"""Which group sorts rows of a given length: the tuned numbers of the row kernels."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.core.dtypes import U32, DType
from lanewise.core.integers import ceil_divide, ceil_power_of_two, floor_power_of_two
from lanewise.core.traits import Traits
from lanewise.kernels.sort.rows.launches import Shape
from lanewise.kernels.sort.slabs import Block

GROUP_THREADS = 128
SHORT_HEIGHTS = (2, 4, 8, 12, 16, 20)
NARROW_HEIGHTS = (24, 32, 40)
WIDE_HEIGHTS = (16, 24)
LATENCY_HEIGHTS = (8,)


def fit(length: int, heights: Sequence[int], shelves: Sequence[DType], traits: Traits, rows: int = 1) -> Shape | None:
    """The group with the least padding among these heights that the device has room for. It holds `rows` if it can."""
    blocks = [_block(height, ceil_power_of_two(ceil_divide(length, height)), traits) for height in heights]
    blocks += [_block(height, 1, traits) for height in SHORT_HEIGHTS if length <= height]
    for block in sorted(blocks, key=lambda block: (block.capacity, block.row_threads)):
        threads = max(GROUP_THREADS, block.row_threads * rows)
        while threads >= max(block.row_threads, traits.lanes):
            if _has_room(block, threads, shelves, traits):
                return Shape(block, threads)
            threads //= 2
    return None


def longest(height: int, limit: int, shelves: Sequence[DType], traits: Traits) -> Shape:
    """The group of one row that holds the most keys, up to `limit`."""
    threads = min(limit // height, floor_power_of_two(traits.group_threads))
    while not _has_room(_block(height, threads, traits), threads, shelves, traits):
        threads //= 2
    return Shape(_block(height, threads, traits), threads)


def _block(height: int, row_threads: int, traits: Traits) -> Block:
    shuffled = 32
    needs_windows = row_threads > (min(shuffled, traits.lanes) if traits.has_shuffles else 1)
    return Block(height, row_threads, 1 if needs_windows else min(4, height & -height), shuffled)


def _has_room(block: Block, threads: int, shelves: Sequence[DType], traits: Traits) -> bool:
    # A stable sort holds each key's word and its earlier place.
    registers = block.height * (2 if len(shelves) > 1 else shelves[0].bytes // U32.bytes) + 24
    local_bytes = sum(block.shelf_bytes(threads, word) + threads * word.bytes + 64 for word in shelves)
    return threads <= traits.group_threads and local_bytes <= traits.local_bytes and registers * threads <= 1 << 16
