"""Turning a square of one element a lane, in registers."""

from __future__ import annotations

from lanewise.core.dtypes import U32
from lanewise.ir.operations import select
from lanewise.ir.threads import lane_index, shuffle_xor
from lanewise.ir.value import Value


def transposed(rows: list[Value]) -> list[Value]:
    """Swap each bit of the row's number with the same bit of the lane's. A pair of rows takes one shuffle a bit."""
    dtype = rows[0].dtype
    rows = [row.to(U32) if dtype.bits < 32 else row for row in rows]
    for bit in (1 << level for level in range(len(rows).bit_length() - 1)):
        is_upper = (lane_index() & bit).differs(0)
        for row in range(len(rows)):
            if not row & bit:
                low, high = rows[row], rows[row | bit]
                received = shuffle_xor(select(is_upper, low, high), bit)
                rows[row], rows[row | bit] = select(is_upper, received, low), select(is_upper, high, received)
    return [row.to(dtype) for row in rows]
