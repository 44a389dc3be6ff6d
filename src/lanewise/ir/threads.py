"""A thread's place, and what it does together with others.

Threads `k * warp_size` up to `(k + 1) * warp_size` of a thread block are one warp. All its lanes must reach a shuffle,
a ballot or a warp barrier together, and the whole block must where the device lacks `has_shuffles`.
"""

from __future__ import annotations

from lanewise.core.dtypes import BOOL, U32
from lanewise.ir.operations import select
from lanewise.ir.program import traits
from lanewise.ir.value import Operand, Value, constant, effect, emit, fit

MAX_BLOCKS = (1 << 31) - 1


def block_index() -> Value:
    return emit("block_index", U32, 1)


def thread_index() -> Value:
    """The thread's place in its block."""
    return emit("thread_index", U32, 1)


def lane_index() -> Value:
    return thread_index() & traits().warp_size - 1


def shuffle(value: Value, lane: Operand) -> Value:
    """The value (32- or 64-bit elements) that the lane numbered `lane`, a u32 less than `warp_size`, holds."""
    assert value.dtype.bits >= 32
    return effect("shuffle", value.dtype, value.width, (value, fit(lane, U32)))


def shuffle_xor(value: Value, distance: int) -> Value:
    """The value that lane `lane_index() ^ distance` holds. The distance is the attribute."""
    assert value.dtype.bits >= 32 and 0 < distance < traits().warp_size
    return effect("shuffle_xor", value.dtype, value.width, (value,), distance)


def ballot(condition: Value) -> Value:
    """A u32 whose bit i is lane i's condition."""
    return effect("ballot", U32, 1, (fit(condition, BOOL),))


def match(value: Value, bits: int) -> Value:
    """A u32 whose bit i says that lane i's u32 has the same low `bits` bits (the attribute) as this lane's."""
    if traits().fast_match:
        return effect("match", U32, 1, (fit(value, U32),), bits)
    alike = constant((1 << traits().warp_size) - 1, U32)
    for bit in range(bits):
        is_set = (value & 1 << bit).differs(0)
        votes = ballot(is_set)
        alike = alike & select(is_set, votes, ~votes)
    return alike


def warp_barrier() -> None:
    """A barrier among the lanes of one warp."""
    effect("warp_barrier")


def barrier() -> None:
    """Wait for the whole block, whose earlier shared and global accesses then count as done."""
    effect("barrier")
