"""Lays out a plan's scratch memory."""

from __future__ import annotations

from itertools import accumulate
from operator import mul

from lanewise.core.dtypes import DType
from lanewise.core.integers import round_up
from lanewise.core.view import SCRATCH
from lanewise.ir import Address
from lanewise.kernels.sort.problem import Rows, Strip

SPACING = 256  # bytes, so that no two parts share a cache line


class Scratch:
    """Hands out parts from byte 0 on. `size` is what has been taken."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> Address:
        start, self.size = self.size, self.size + round_up(size, SPACING)
        return Address(SCRATCH, start)

    def dense(self, dtype: DType, rows: Rows) -> Strip:
        """Rows that lie end to end."""
        *strides, size = accumulate(rows.extents, mul, initial=rows.length)
        return Strip(dtype, self.take(size * dtype.bytes), 1, tuple(strides))
