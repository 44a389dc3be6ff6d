"""A stretch of a dense row as whole aligned chunks, and the few loose elements on both sides of them."""

from __future__ import annotations

from lanewise import ir
from lanewise.core.dtypes import U32, DType
from lanewise.ir import VECTOR_BYTES, Value
from lanewise.kernels.sort.large.addressing import Row
from lanewise.kernels.sort.large.together import PITCH, Batch


class Chunks:
    """`count` chunks of `width` elements lie from position `start` to `stop`. The stretch has under 2^32 elements."""

    def __init__(self, row: Row, start: Value, stop: Value) -> None:
        assert row.step is None
        self.width, length = VECTOR_BYTES // row.dtype.bytes, (stop - start).to(U32)
        self._before = ir.minimum(-ir.address_bits(row.skip(start).pointer) % VECTOR_BYTES // row.dtype.bytes, length)
        self.count = (length - self._before) // self.width
        self._loose = length - self.count * self.width
        self.start = start + self._before.to(start.dtype)
        self.stop = self.position(self.count)
        self._pointer = row.skip(self.start).pointer

    def position(self, chunk: Value) -> Value:
        return self.start + (chunk * self.width).to(self.start.dtype)

    def own_loose(self) -> tuple[Value, Value]:
        """The position of this thread's loose element, and whether it has one."""
        thread = ir.thread_index()
        position = ir.select(thread < self._before, self.start, self.stop) + thread.to(self.start.dtype)
        return position - self._before.to(position.dtype), thread < self._loose

    def load(self, batch: Batch, word: DType) -> list[Value]:
        """A vector of words for each turn of a sweep over the chunks. A turn past the end repeats the first."""
        words = VECTOR_BYTES // word.bytes
        own = ir.advance(self._pointer, batch.first * words, word)
        offsets = [
            turn * PITCH * words if exists is None else ir.select(exists, turn * PITCH * words, 0, U32)
            for turn, exists in enumerate(batch.masks)
        ]
        return [ir.load(own, offset, word, words, alignment=VECTOR_BYTES) for offset in offsets]

    def store(self, chunk: Value, words: Value) -> None:
        ir.store(self._pointer, chunk * words.width, words, alignment=VECTOR_BYTES)
