"""Loads and stores of a thread's run of neighbours, which may be misaligned or cut short by an edge."""

from __future__ import annotations

from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import S32, U8, U32, DType
from lanewise.ir import CHUNK_BYTES, Value
from lanewise.kernels.map.gpu.packing import realign


class Run(NamedTuple):
    pointer: Value
    length: int
    alignment: int
    exists: Value
    remaining: Value | None  # as s32, how many of its elements are inside the edge; None if all are or none is


def load(run: Run, dtype: DType) -> Value:
    """Elements beyond the edge are any value."""
    is_gpu, size = ir.traits().kind == "gpu", run.length * dtype.bytes
    if is_gpu and size >= CHUNK_BYTES and (run.remaining is not None or run.alignment < CHUNK_BYTES):
        return _load_covering(run, dtype)
    if run.remaining is None:
        return ir.load(run.pointer, 0, dtype, run.length, alignment=min(run.alignment, size), mask=run.exists)
    if is_gpu:
        return ir.load(run.pointer, 0, dtype, run.length, mask=_inside(run))
    # A CPU has no masks for narrow elements, so the rare short run goes through a buffer.
    is_whole = run.remaining >= run.length
    elements = ir.Variable(ir.load(run.pointer, 0, dtype, run.length, mask=run.exists & is_whole))
    with ir.when(run.exists & ~is_whole):
        buffer = ir.local_memory(size)
        ir.store(buffer, 0, elements.get())
        _copy(buffer, run.pointer, run.remaining, dtype)
        elements.set(ir.load(buffer, 0, dtype, run.length))
    return elements.get()


def _load_covering(run: Run, dtype: DType) -> Value:
    """The aligned chunks that hold any of the run, shifted into place."""
    is_aligned = run.alignment >= CHUNK_BYTES
    skipped = ir.constant(0, S32) if is_aligned else (ir.address_bits(run.pointer) & CHUNK_BYTES - 1).to(S32)
    start = ir.advance(run.pointer, -skipped, U8)
    end = skipped + (run.length if run.remaining is None else run.remaining) * dtype.bytes
    chunks = [
        ir.load(start, byte // 4, U32, 4, alignment=CHUNK_BYTES, mask=run.exists & (end > byte), covering=True)
        for byte in range(0, run.length * dtype.bytes + (not is_aligned), CHUNK_BYTES)
    ]
    if not is_aligned:
        chunks = [realign(low, high, skipped, 8) for low, high in zip(chunks, chunks[1:])]  # noqa: RUF007
    return ir.join(chunks).bits_as(dtype)


def store(run: Run, elements: Value, bits: int) -> None:
    """4-bit elements come `packed`."""
    if bits == 4:
        run = run._replace(length=run.length // 2, remaining=None if run.remaining is None else run.remaining >> 1)
    is_whole = run.exists if run.remaining is None else run.exists & (run.remaining >= run.length)
    ir.store(run.pointer, 0, elements, alignment=min(run.alignment, run.length * elements.dtype.bytes), mask=is_whole)
    if run.remaining is None:
        return
    with ir.when(run.exists & ~is_whole):
        if ir.traits().kind == "gpu":
            ir.store(run.pointer, 0, elements, mask=_inside(run))
        else:
            buffer = ir.local_memory(run.length * elements.dtype.bytes)
            ir.store(buffer, 0, elements)
            _copy(run.pointer, buffer, run.remaining, elements.dtype)


def store_realigned(pointer: Value, data: Value, lanes: int, count: Value, buffer: Value) -> None:
    """Store the first `count` (s32) of the bytes that `lanes` neighbouring lanes hold, from a misaligned `pointer` on.

    They pass through the lanes' own part of a local buffer, and leave as aligned chunks, with single bytes at the ends.
    """
    thread, unit = ir.thread_index().to(S32), min(data.width, CHUNK_BYTES)
    lane, shared = thread & lanes - 1, ir.advance(buffer, (thread & -lanes) * data.width, U8)
    ir.lane_barrier()
    ir.store(shared, lane * data.width, data, alignment=unit)
    ir.lane_barrier()
    head = ir.minimum(-ir.address_bits(pointer).to(S32) & unit - 1, count)
    for first in range(0, lanes * data.width, lanes * unit):
        start = lane * unit + first
        is_whole = start + head + unit <= count
        low, high = (
            ir.load(ir.advance(shared, start, U8), part * unit // 4, U32, unit // 4, alignment=unit, mask=mask)
            for part, mask in enumerate((is_whole, is_whole & (head > 0)))
        )
        ir.store(ir.advance(pointer, start + head, U8), 0, realign(low, high, head, 8), alignment=unit, mask=is_whole)
    tail = count - (count - head & unit - 1)
    for first in range(0, 2 * unit, lanes):
        is_head = lane + first < unit
        byte = lane + first + ir.select(is_head, 0, tail - unit)
        exists = byte < ir.select(is_head, head, count)
        ir.store(pointer, byte, ir.load(shared, byte, U8, mask=exists), mask=exists)


def packed(elements: Value, bits: int) -> Value:
    """4-bit elements two to a byte, and others as they are."""
    if bits > 4:
        return elements
    word = U32 if elements.width >= 8 else U8
    return (elements[::2].bits_as(word) | elements[1::2].bits_as(word) << 4).bits_as(U8)


def _inside(run: Run) -> Value:
    assert run.remaining is not None
    return run.exists & (ir.vector(range(run.length), S32) < run.remaining)


def _copy(destination: Value, source: Value, count: Value, dtype: DType) -> None:
    with ir.count(0, count) as index:
        ir.store(destination, index, ir.load(source, index, dtype))
