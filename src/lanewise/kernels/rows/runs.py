"""Loads and stores of a thread's run of neighbours, which may be misaligned or cut short by an edge."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import S32, U8, U32, DType
from lanewise.ir import VECTOR_BYTES, Value


class Run(NamedTuple):
    base: Value
    distance: int  # in bytes from the base. Runs that share a base share the work on their addresses.
    length: int
    alignment: int
    exists: Value
    remaining: Value | None  # as s32, how many of its elements are inside the edge; None if all are or none is
    is_streamed: bool

    @property
    def pointer(self) -> Value:
        return ir.advance(self.base, self.distance, U8)


def load(run: Run, dtype: DType, piece: int) -> Value:
    """Elements beyond the edge are any value. A GPU reads at least `piece` bytes at a time."""
    is_gpu, size = ir.traits().kind == "gpu", run.length * dtype.bytes
    if is_gpu and size >= VECTOR_BYTES and (run.remaining is not None or run.alignment < piece):
        return _load_covering(run, dtype, max(piece, run.alignment))
    if run.remaining is None:
        alignment = min(run.alignment, size)
        return ir.load(
            run.pointer, 0, dtype, run.length, alignment=alignment, mask=run.exists, streaming=run.is_streamed
        )
    if is_gpu:
        return ir.load(run.pointer, 0, dtype, run.length, mask=_inside(run))
    # A CPU has no masks for narrow elements, so the rare short run goes through a buffer.
    is_whole = run.remaining >= run.length
    elements = ir.Variable(ir.load(run.pointer, 0, dtype, run.length, mask=run.exists & is_whole))
    with ir.when(run.exists & ~is_whole):
        buffer = ir.shared_memory(size)
        ir.store(buffer, 0, elements.get())
        _copy(buffer, run.pointer, run.remaining, dtype)
        elements.set(ir.load(buffer, 0, dtype, run.length))
    return elements.get()


def _load_covering(run: Run, dtype: DType, unit: int) -> Value:
    """The aligned pieces of `unit` bytes that hold any of the run, shifted into place."""
    assert run.distance % unit == 0
    size, is_aligned = run.length * dtype.bytes, run.alignment == unit
    skipped = ir.constant(0, S32) if is_aligned else (ir.address_bits(run.base) & unit - 1).to(S32)
    start = ir.advance(ir.advance(run.base, -skipped, U8), run.distance, U8)
    end = ir.select(run.exists, skipped + (size if run.remaining is None else run.remaining * dtype.bytes), 0)
    certain = size if run.remaining is None else 1  # the bytes that every run has
    masks = {byte: run.exists if byte < certain else end > byte for byte in range(0, size + (not is_aligned), unit)}
    load_piece = partial(ir.load, alignment=unit, covering=True, streaming=run.is_streamed)
    words = ir.join([load_piece(start, byte // 4, U32, unit // 4, mask=mask) for byte, mask in masks.items()])
    return (words if is_aligned else _shifted(words, skipped, unit, run.alignment)).bits_as(dtype)


def _shifted(words: Value, skipped: Value, unit: int, alignment: int) -> Value:
    """A unit fewer, without the first bytes. Their number is less than the unit and a multiple of the alignment."""
    for step in (8, 4):
        if step < unit:
            lower, upper = words[: -step // 4], words[step // 4 :]
            words = ir.select((skipped & step).differs(0), upper, lower) if step >= alignment else lower
    return ir.funnel_shift(words[:-1], words[1:], (skipped.to(U32) & 3) * 8) if alignment < 4 else words[:-1]


def store(run: Run, elements: Value, bits: int) -> None:
    """4-bit elements come packed."""
    if bits == 4:
        run = run._replace(length=run.length // 2, remaining=None if run.remaining is None else run.remaining >> 1)
    is_whole = run.exists if run.remaining is None else run.exists & (run.remaining >= run.length)
    alignment = min(run.alignment, run.length * elements.dtype.bytes)
    ir.store(run.pointer, 0, elements, alignment=alignment, mask=is_whole, streaming=run.is_streamed)
    if run.remaining is None:
        return
    with ir.when(run.exists & ~is_whole):
        if ir.traits().kind == "gpu":
            ir.store(run.pointer, 0, elements, mask=_inside(run))
        else:
            buffer = ir.shared_memory(run.length * elements.dtype.bytes)
            ir.store(buffer, 0, elements)
            _copy(run.pointer, buffer, run.remaining, elements.dtype)


def _inside(run: Run) -> Value:
    assert run.remaining is not None
    return run.exists & (ir.vector(range(run.length), S32) < run.remaining)


def _copy(destination: Value, source: Value, count: Value, dtype: DType) -> None:
    with ir.count(0, count) as index:
        ir.store(destination, index, ir.load(source, index, dtype))
