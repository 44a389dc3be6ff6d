"""A plain sort of long rows of 8- or 16-bit keys: count each bit pattern, and write it out that often.

A row is cut into *parts*. If there are several, one launch counts each part's keys and a second writes each part of the
result; a row of one part is done in one go. Stable sorts do not come here: placing each index where its count says
measured 5 to 7 ns a key, and the networks take 3 to 5.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64, U32, DType
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Value
from lanewise.kernels.sort.cpu.loops import number, visit_once
from lanewise.kernels.sort.cpu.operands import Line, Operands, digits_of, my_share, shared_out, sort_arguments
from lanewise.kernels.sort.cpu.words import Words
from lanewise.kernels.sort.keys import from_key
from lanewise.kernels.sort.problem import Sort
from lanewise.kernels.sort.scratch import Scratch

COUNTED_LENGTH = {8: 1024, 16: 1 << 18}  # by the keys' bits: from four keys a pattern on, counting beats the networks
LEAST_PART = {8: 1 << 15, 16: 1 << 18}  # each part clears and reads all the counters
MOST_TALLIED = 1 << 31  # keys between two clearings of the 32-bit tallies
_WIDTH = 8

Phase = Literal["count", "write", "count and write"]


@dataclass(frozen=True)
class CountingSort:
    element: DType
    is_output_dense: bool
    phase: Phase

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("counting_sort", traits) as builder:
            element, (length, parts, size) = self.element, (ir.parameter(n, S64) for n in ("length", "parts", "part"))
            with ir.count(*my_share(ir.parameter("rows", S64) * parts)) as item:
                row, part = item // parts, item % parts
                digits, start, stop = digits_of(row), part * size, ir.minimum((part + 1) * size, length)
                keys = Line.parameter("keys", element, digits)
                values = Line.parameter("values", element, digits, self.is_output_dense)
                if self.phase == "count":
                    _count(element, keys, start, stop, self._table(item))
                elif self.phase == "write":
                    _write(element, values, start, stop, self._table(row * parts), parts)
                else:
                    count_and_write(element, keys, values, start, stop)
        return builder.finish()

    def _table(self, item: Value) -> Value:
        return ir.advance(ir.parameter("counts", POINTER), item << self.element.bits, S64)


def count_and_write(element: DType, keys: Line, values: Line, start: Value, stop: Value) -> None:
    """Sort a stretch of a row on one thread."""
    counts = ir.local_memory(8 << element.bits)
    _count(element, keys, start, stop, counts)
    _write(element, values.at(start), number(0), stop - start, counts, number(1))


def _count(element: DType, keys: Line, start: Value, stop: Value, counts: Value) -> None:
    # Neighbours count in different copies, so that a run of equal keys is not one chain of loads and stores.
    copies, patterns = 4 if element.bits == 8 else 2, 1 << element.bits
    tallies = ir.local_memory(4 * copies * patterns)

    def tally(position: Value, width: int) -> None:
        for lane, bits in enumerate([keys.at(position).load(number(lane)).to(U32) for lane in range(width)]):
            mine = ir.advance(tallies, lane % copies * patterns, U32)
            ir.store(mine, bits, ir.load(mine, bits, U32) + 1)

    with ir.count(start, stop, MOST_TALLIED) as first:
        with ir.count(0, copies * patterns, _WIDTH) as place:
            ir.store(tallies, place, ir.constant(0, U32, _WIDTH))
        visit_once(first, ir.minimum(first + MOST_TALLIED, stop), _WIDTH, tally)
        with ir.count(0, patterns, _WIDTH) as place:
            one, *others = (ir.load(tallies, place + copy * patterns, U32, _WIDTH) for copy in range(copies))
            earlier = ir.load(counts, place, S64, _WIDTH, mask=first > start)
            ir.store(counts, place, earlier + sum(others, one).to(S64))


def _write(element: DType, values: Line, start: Value, stop: Value, table: Value, parts: Value) -> None:
    """The results from `start` to `stop`. A run's last vector spills into the next runs, which mend that."""
    patterns = 1 << element.bits
    reversal = ir.parameter("descending", U32) * (patterns - 1)
    width, before = 32 // element.bytes if values.is_dense else 1, ir.Variable(number(0))
    with ir.count(0, patterns) as rank:
        bits, low = from_key(rank ^ reversal, element), ir.maximum(before.get(), start)
        with ir.count(0, parts) as part:
            before.set(before.get() + ir.load(table, part * patterns + bits.to(S64), S64))
        high = ir.minimum(before.get(), stop)
        with ir.count(low, ir.minimum(high, stop - width + 1), width) as position:
            values.store(position, ir.fit(bits.to(values.dtype), values.dtype, width))
        with ir.count(ir.maximum(low, stop - width + 1), high) as position:
            values.store(position, bits.to(values.dtype))
        ir.leave_if(high.equal(stop))


def counted_length(words: Words) -> int | None:
    """The length from which counting sorts these, if it ever does."""
    return None if words.is_stable else COUNTED_LENGTH.get(words.element.bits)


def launch_counting(problem: Sort, scratch: Scratch, traits: Traits) -> list[Launch]:
    operands, rows, length = Operands.of(problem, traits), problem.rows.count, problem.rows.length
    patterns = 1 << problem.keys.dtype.bits
    parts = max(min(ceil_divide(2 * traits.processors, rows), length // LEAST_PART[problem.keys.dtype.bits]), 1)
    groups, share = shared_out(rows * parts, length // parts, traits)
    arguments = {
        **sort_arguments(problem, operands.words),
        **share,
        "counts": [scratch.take(8 * patterns * rows * parts if parts > 1 else 0)],
        "parts": [parts],
        "part": [ceil_divide(length, parts)],
    }
    phases: list[Phase] = ["count and write"] if parts == 1 else ["count", "write"]
    specs = [CountingSort(problem.keys.dtype, operands.are_outputs_dense, phase) for phase in phases]
    return [Launch(spec, groups, arguments, work=8 * rows * length, detail=spec.phase) for spec in specs]
