"""The one loop that applies a formula: along a run in which every operand is contiguous or constant."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import S8, S64, SIGNED, U8, DType
from lanewise.ir import Value
from lanewise.kernels.map.cpu.elements import LINE_BYTES, at, copy_bytes, elements_to_line, line_elements, packed
from lanewise.kernels.map.problem import Computation


class Run(NamedTuple):
    """The address of an operand's element 0. In an array, `ahead` elements further lies what is to be prefetched.

    Without `ahead` it is in a buffer, which may be overrun by a vector, and has a byte for each 4-bit element.
    """

    pointer: Value
    dtype: DType
    ahead: Value | None = None


class Stream(NamedTuple):
    computation: Computation
    width: int  # elements a step
    inputs: Sequence[Run | Value]  # a value is the same along the whole run
    outputs: Sequence[Run]
    keep: Value | None = None  # a byte for each element: all ones, or 0 where the outputs are padding


def vector_width(computation: Computation, inputs: Sequence[DType], outputs: Sequence[DType], vector_bytes: int) -> int:
    """A cache line of output if the registers allow: a formula works on 32 bits or more."""
    register = max(4, *(dtype.bytes for dtype in (*inputs, *outputs)))
    most = LINE_BYTES if computation.cost == 0 else (4 if computation.cost < 20 else 2) * vector_bytes // register
    return min(most, line_elements(outputs[0]))


def apply_along(stream: Stream, start: Value, stop: Value) -> None:
    """Compute elements `start` up to `stop`.

    The parameter `line_mask` is 0, or a line's elements less one. Then whole lines bypass the cache, which saves
    reading them first; the ends of the run, which share their lines with others, do not.
    """
    leader, line_mask = stream.outputs[0], ir.parameter("line_mask", S64)
    numbers = [ir.parameter(f"number{place}", dtype) for place, dtype in enumerate(stream.computation.number_types)]
    first = start
    if leader.ahead is not None:
        first = ir.minimum(start + (elements_to_line(_address(leader, start), leader.dtype) & line_mask), stop)
    last = first + (stop - first & ~(line_mask | stream.width - 1))
    _whole_vectors(stream, numbers, first, last, line_mask.differs(0))

    position = ir.Variable(start)
    with ir.repeat():
        here = ir.select(position.get().equal(first), last, position.get())
        ir.leave_if(here >= stop)
        end = ir.minimum(here + stream.width, ir.select(here < first, first, stop))
        _part_of_vector(stream, numbers, here, end - here)
        position.set(end)


def _address(run: Run, position: Value) -> Value:
    return at(run.pointer, position, run.dtype.raw if run.ahead is None else run.dtype)


def _results(stream: Stream, inputs: Sequence[Value], numbers: Sequence[Value], position: Value) -> list[Value]:
    results = [ir.fit(result, result.dtype, stream.width) for result in stream.computation.apply(inputs, numbers)]
    if stream.keep is not None:
        keep = ir.load(stream.keep, position, S8, stream.width)
        results = [result & keep.to(SIGNED[result.dtype.bits]).bits_as(result.dtype) for result in results]
    return [result if run.ahead is None else packed(result, run.dtype) for run, result in zip(stream.outputs, results)]


def _prefetch(run: Run, position: Value, width: int) -> None:
    if run.ahead is not None:
        for line in range(0, width, line_elements(run.dtype)):
            ir.prefetch(at(at(run.pointer, run.ahead + line, run.dtype), position, run.dtype))


def _whole_vectors(stream: Stream, numbers: Sequence[Value], first: Value, last: Value, is_streaming: Value) -> None:
    width = stream.width
    sizes = [min(LINE_BYTES, run.dtype.byte_count(width)) for run in stream.outputs]
    bypasses = [
        None if run.ahead is None else is_streaming & (ir.address_bits(_address(run, first)) & size - 1).equal(0)
        for run, size in zip(stream.outputs, sizes)
    ]
    with ir.count(first, last, width) as position:
        inputs = []
        for run in stream.inputs:
            if isinstance(run, Run):
                _prefetch(run, position, width)
            inputs.append(ir.load(run.pointer, position, run.dtype.raw, width) if isinstance(run, Run) else run)
        for run, result, size, bypass in zip(
            stream.outputs, _results(stream, inputs, numbers, position), sizes, bypasses
        ):
            address = _address(run, position)
            if bypass is not None:
                with ir.when(bypass):
                    ir.store(address, 0, result, alignment=size, streaming=True)
            with ir.when(None if bypass is None else ~bypass):
                _prefetch(run, position, width)
                ir.store(address, 0, result)


def _part_of_vector(stream: Stream, numbers: Sequence[Value], position: Value, count: Value) -> None:
    """Arrays are read and written through a buffer, so that no byte beyond the `count` elements is touched."""
    inputs = []
    for run in stream.inputs:
        if isinstance(run, Value):
            inputs.append(run)
            continue
        source = _address(run, position)
        if run.ahead is not None:
            array, source = source, ir.local_memory(stream.width * run.dtype.bytes)
            # Junk might be subnormal, which is slow to compute with.
            ir.store(source, 0, ir.constant(0, U8, stream.width * run.dtype.bytes))
            copy_bytes(source, array, count * run.dtype.bytes)
        inputs.append(ir.load(source, 0, run.dtype.raw, stream.width))
    for run, result in zip(stream.outputs, _results(stream, inputs, numbers, position)):
        if run.ahead is None:
            ir.store(_address(run, position), 0, result)
        else:
            buffer = ir.local_memory(stream.width * run.dtype.bytes)
            ir.store(buffer, 0, result)
            copy_bytes(_address(run, position), buffer, count * run.dtype.bits >> 3)
