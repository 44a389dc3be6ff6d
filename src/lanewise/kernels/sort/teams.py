"""What an aligned run of threads does together: it waits, adds up, and fills a list."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from lanewise import ir
from lanewise.core.dtypes import U32
from lanewise.ir import Operand, Value

MASK_BITS = 32  # the most keys of a thread that a mask can stand for


def synchronise(threads: int) -> None:
    """A barrier among every aligned run of this many threads."""
    if threads > ir.traits().warp_size:
        ir.barrier()
    elif threads > 1:
        ir.warp_barrier()


def running_sum(value: Value, threads: int) -> tuple[Value, Value]:
    """The sum of a u32 over the earlier threads of each aligned run of threads, and over all of it.

    If runs are longer than a set of lanes, the group must pass a barrier before it comes to the same call again.
    """
    traits, thread = ir.traits(), ir.thread_index()
    before, total = ir.constant(0, U32), value
    for level in range(min(threads, traits.warp_size).bit_length() - 1):
        theirs = ir.shuffle_xor(total, 1 << level)
        before, total = before + ir.select((thread & 1 << level).differs(0), theirs, 0), total + theirs
    if threads <= traits.warp_size:
        return before, total
    totals, sets = ir.shared_memory(traits.block_threads // traits.warp_size * U32.bytes), threads // traits.warp_size
    own_set = thread // traits.warp_size
    ir.store(totals, own_set, total, mask=ir.lane_index().equal(0))
    ir.barrier()
    total = ir.constant(0, U32)
    for number in range(sets):
        before += ir.select((own_set & sets - 1).equal(number), total, 0)
        total += ir.load(totals, thread // threads * sets + number, U32)
    return before, total


@contextmanager
def each_bit(mask: Value, first_slot: Value, room: Operand) -> Iterator[tuple[Value, Value]]:
    """A loop that gives each set bit's number, lowest first, and the next slot, while there is room."""
    left = ir.Variable(mask)
    with ir.count(first_slot, ir.minimum(first_slot + ir.popcount(mask), room)) as slot:
        bits = left.get()
        left.set(bits & bits - 1)
        yield 31 - ir.leading_zeros(bits ^ bits - 1), slot
