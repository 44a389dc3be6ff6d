"""The running totals of a block that goes down many rows: one for each of its columns."""

from __future__ import annotations

import math
from typing import TypeAlias

from lanewise import ir
from lanewise.core.dtypes import DType
from lanewise.ir import VECTOR_BYTES, Value
from lanewise.kernels.rows.reduction import OPERATORS
from lanewise.kernels.rows.spec import Reduction

CARRY_PERIOD = 4  # terms, each of which may cost half an ulp


class InMemory:
    """A variable in shared memory. Its 16-byte pieces lie `pitch` elements apart."""

    def __init__(self, pointer: Value, index: Value, dtype: DType, width: int, pitch: int | None = None) -> None:
        self._start, self._dtype, self._width = ir.advance(pointer, index, dtype), dtype, width
        self._piece = min(width, VECTOR_BYTES // dtype.bytes) if pitch else width
        self._places = [piece * (pitch or 0) for piece in range(width // self._piece)]
        self._alignment = min(self._piece * dtype.bytes, VECTOR_BYTES)

    @classmethod
    def of_thread(cls, dtype: DType, width: int, threads: int) -> InMemory:
        """Neighbouring threads' pieces lie side by side, which avoids bank conflicts."""
        piece, pointer = min(width, VECTOR_BYTES // dtype.bytes), ir.shared_memory(threads * width * dtype.bytes)
        return cls(pointer, ir.thread_index() * piece, dtype, width, threads * piece)

    def get(self) -> Value:
        start, dtype, piece = self._start, self._dtype, self._piece
        return ir.join([ir.load(start, place, dtype, piece, alignment=self._alignment) for place in self._places])

    def set(self, value: Value) -> None:
        for first, place in zip(range(0, self._width, self._piece), self._places):
            ir.store(self._start, place, value[first : first + self._piece], alignment=self._alignment)


Storage: TypeAlias = ir.Variable | InMemory


class RunningTotal:
    """Terms go into `recent`. A float sum is carried into `earlier` every few terms, as in Kahan's summation: what
    that addition rounds away stays behind in `recent`. So the error does not grow with the number of rows, most terms
    cost one addition, and `earlier` is touched so seldom that it need not take up registers.
    """

    def __init__(self, reduction: Reduction, recent: Storage, earlier: Storage | None = None) -> None:
        self._operator, self._recent, self._earlier = OPERATORS[reduction.kind], recent, earlier

    def clear(self, identity: Value) -> None:
        self._recent.set(identity)
        if self._earlier:
            self._earlier.set(identity)

    def add(self, term: Value) -> None:
        self._recent.set(self._operator.combine(self._recent.get(), term))

    def carry(self) -> None:
        if self._earlier:
            recent, before = self._recent.get(), self._earlier.get()
            after = before + recent
            self._earlier.set(after)
            # An infinite sum must not turn into NaN.
            self._recent.set(ir.select(abs(after) < math.inf, recent - (after - before), 0.0))

    def result(self) -> Value:
        return self._earlier.get() + self._recent.get() if self._earlier else self._recent.get()
