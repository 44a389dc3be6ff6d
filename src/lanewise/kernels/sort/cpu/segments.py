"""Ragged segments. A group takes those that start in its share of the keys, so that groups get about equal work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lanewise import ir
from lanewise.core.dtypes import S64, DType
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Operand, Value
from lanewise.kernels.sort.cpu.operands import (
    Line,
    Operands,
    Row,
    my_share,
    shared_out,
    sort_arguments,
    strip_arguments,
)
from lanewise.kernels.sort.cpu.quicksort import quicksort, quicksort_arguments
from lanewise.kernels.sort.cpu.words import sweep
from lanewise.kernels.sort.cpu.workspace import work_arguments, work_buffer
from lanewise.kernels.sort.problem import Segments, Sort
from lanewise.kernels.sort.scratch import Scratch


@dataclass(frozen=True)
class RaggedSegments:
    """Piece p ends at offset p, so the first and the last piece are the keys outside every segment."""

    operands: Operands
    offsets_type: DType

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("sort_segments", traits) as builder:
            length, last = ir.parameter("length", S64), ir.parameter("segments", S64) + 1
            row, work = Row(self.operands, ()), work_buffer(self.operands.words, (), 0)
            first, end = map(self._first_piece_from, my_share(length))
            with ir.count(first, end) as piece:
                start = self._start(piece)
                count, mine = ir.maximum(self._start(piece + 1) - start, 0), work.at(start)
                sweep(count, row.words.reading_width, lambda at, width: row.read(start + at, width), mine.store)
                is_outside = piece.equal(0) | piece.equal(last)
                quicksort(mine, count, count, lambda rank, key: row.write(start + rank, key), (), is_outside)
        return builder.finish()

    def _first_piece_from(self, position: Value) -> Value:
        return first_where(0, ir.parameter("segments", S64) + 2, lambda piece: self._start(piece) >= position)

    def _start(self, piece: Value) -> Value:
        length, segments = ir.parameter("length", S64), ir.parameter("segments", S64)
        offsets = Line.parameter("offsets", self.offsets_type, ())
        offset = offsets.load(_clamp(piece - 1, segments)).bits_as(self.offsets_type).to(S64)
        return ir.select(piece.equal(0), 0, ir.select(piece > segments + 1, length, _clamp(offset, length)))


def _clamp(value: Value, greatest: Value) -> Value:
    return ir.minimum(ir.maximum(value, 0), greatest)


def first_where(start: Operand, stop: Value, holds: Callable[[Value], Value]) -> Value:
    """The first position from which a condition holds, or `stop`, by bisection."""
    low, high = ir.Variable(ir.fit(start, S64)), ir.Variable(stop)
    with ir.repeat():
        ir.leave_if(low.get() >= high.get())
        middle = low.get() + high.get() >> 1
        is_past = holds(middle)
        low.set(ir.select(is_past, low.get(), middle + 1))
        high.set(ir.select(is_past, middle, high.get()))
    return low.get()


def launch_segments(problem: Sort, segments: Segments, scratch: Scratch, traits: Traits) -> Launch:
    operands, length = Operands.of(problem), problem.rows.length
    words = operands.words
    groups, share = shared_out(length, 1, traits)
    arguments = {
        **sort_arguments(problem, words),
        **share,
        **quicksort_arguments(words, traits),
        **work_arguments(problem, words, length, length, 1, scratch),
        **strip_arguments("offsets", segments.offsets),
        "segments": [segments.count],
    }
    spec = RaggedSegments(operands, segments.offsets.dtype)
    return Launch(spec, groups, arguments, work=8 * length * words.bytes, detail="a thread a segment")
