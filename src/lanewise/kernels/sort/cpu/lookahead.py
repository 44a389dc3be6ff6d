"""Prefetches that are spread over a slab's passes, so that memory works while the comparators do.

Left to the hardware, a row is fetched only as it is read and written, and those phases then take as long as the sort.
"""

from __future__ import annotations

from collections.abc import Sequence

from lanewise import ir
from lanewise.blocks.rows import Row
from lanewise.core.dtypes import U8, U32
from lanewise.core.traits import CPU_LINE_BYTES
from lanewise.ir import Value
from lanewise.kernels.sort.cpu.loops import number

VECTORS_PER_TICK = 4  # at 8, the few passes over rows of 32 fetch only half their lines


class Lookahead:
    """Fetches the first `count` elements of each dense row, during work on about so many vectors."""

    def __init__(self, arrays: Sequence[Row], count: Value, vectors: Value) -> None:
        self._arrays = [array for array in arrays if array.is_dense]
        widest = max((array.dtype.bytes for array in self._arrays), default=1)
        share = count.to(U32) * VECTORS_PER_TICK // (vectors.to(U32) | 1) + 1
        self._step, self._last = ir.minimum(share.to(count.dtype), CPU_LINE_BYTES // widest), count - 1
        self._position = ir.Variable(number(0))

    def tick(self, vectors: int) -> None:
        """Call for each piece of work on so many vectors."""
        position = self._position.get()
        for _ in range(vectors // VECTORS_PER_TICK):
            for array in self._arrays:
                ir.prefetch(ir.advance(array.pointer, position, array.dtype))
            position += self._step
        self._position.set(ir.minimum(position, self._last))


def prefetch_bytes(pointer: Value, count: Value) -> None:
    with ir.count(0, count + CPU_LINE_BYTES - 1, CPU_LINE_BYTES) as offset:
        ir.prefetch(ir.advance(pointer, offset, U8))
