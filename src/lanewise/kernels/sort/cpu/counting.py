"""A plain sort of long rows of 8- or 16-bit keys: count each bit pattern, and write it out that often.

A row is cut into *parts*. If there are several, one launch counts each part's keys and a second writes each part of the
result; a row of one part is done in one go. Stable sorts do not come here: placing each index where its count says
measured 5 to 7 ns a key, and the networks take 3 to 5.
"""

from __future__ import annotations

from dataclasses import dataclass

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64, U32, DType
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Value
from lanewise.kernels.sort.cpu.operands import Line, Operands, digits_of, my_share, shared_out, sort_arguments
from lanewise.kernels.sort.cpu.words import number
from lanewise.kernels.sort.keys import from_key
from lanewise.kernels.sort.problem import Sort
from lanewise.kernels.sort.scratch import Scratch

COUNTED_LENGTH = {8: 1024, 16: 1 << 18}  # by the keys' bits: from four keys a pattern on, counting beats the networks
LEAST_PART = 1 << 17  # each part clears and reads all the counters
MOST_PART = 1 << 31  # so that a part's counts fit 32 bits
_WIDTH = 8
_COUNT, _WRITE = 1, 2  # the bits of the launch argument `phases`


@dataclass(frozen=True)
class CountingSort:
    element: DType
    is_output_dense: bool

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("counting_sort", traits) as builder:
            length, parts, size, phases = (ir.parameter(name, S64) for name in ("length", "parts", "part", "phases"))
            with ir.count(*my_share(ir.parameter("rows", S64) * parts)) as item:
                row, part = item // parts, item % parts
                digits, start, stop = digits_of(row), part * size, ir.minimum((part + 1) * size, length)
                owner = ir.select(parts.equal(1), ir.group_index().to(S64), row)
                table = ir.advance(ir.parameter("counts", POINTER), owner * parts * self._patterns, U32)
                with ir.when((phases & _COUNT).differs(0)):
                    keys = Line.parameter("keys", self.element, digits)
                    self._count(keys, start, stop, ir.advance(table, part * self._patterns, U32))
                with ir.when((phases & _WRITE).differs(0)):
                    values = Line.parameter("values", self.element, digits, self.is_output_dense)
                    self._write(values, start, stop, table, parts)
        return builder.finish()

    @property
    def _patterns(self) -> int:
        return 1 << self.element.bits

    def _count(self, keys: Line, start: Value, stop: Value, counts: Value) -> None:
        # Neighbours count in different copies, so that a run of equal keys is not one chain of loads and stores.
        copies = 4 if self.element.bits == 8 else 2
        tallies = ir.local_memory(4 * copies * self._patterns)
        with ir.count(0, copies * self._patterns, _WIDTH) as place:
            ir.store(tallies, place, ir.constant(0, U32, _WIDTH))
        whole = start + (stop - start & -_WIDTH)
        for first, end, width in ((start, whole, _WIDTH), (whole, stop, 1)):
            with ir.count(first, end, width) as position:
                for lane, bits in enumerate([keys.at(position).load(number(lane)).to(U32) for lane in range(width)]):
                    mine = ir.advance(tallies, lane % copies * self._patterns, U32)
                    ir.store(mine, bits, ir.load(mine, bits, U32) + 1)
        with ir.count(0, self._patterns, _WIDTH) as place:
            one, *others = (ir.load(tallies, place + copy * self._patterns, U32, _WIDTH) for copy in range(copies))
            ir.store(counts, place, sum(others, one))

    def _write(self, values: Line, start: Value, stop: Value, table: Value, parts: Value) -> None:
        """The results from `start` to `stop`. A run's last vector spills into the next runs, which mend that."""
        width, before = 32 // self.element.bytes if values.is_dense else 1, ir.Variable(number(0))
        with ir.count(0, self._patterns) as rank:
            bits, low = from_key(rank ^ ir.parameter("reversal", U32), self.element), ir.maximum(before.get(), start)
            with ir.count(0, parts) as part:
                before.set(before.get() + ir.load(table, part * self._patterns + bits.to(S64), U32).to(S64))
            high = ir.minimum(before.get(), stop)
            with ir.count(low, ir.minimum(high, stop - width + 1), width) as position:
                values.store(position, ir.fit(bits.to(values.dtype), values.dtype, width))
            with ir.count(ir.maximum(low, stop - width + 1), high) as position:
                values.store(position, bits.to(values.dtype))
            ir.leave_if(high.equal(stop))


def suits_counting(problem: Sort) -> bool:
    bits = problem.keys.dtype.bits
    return not problem.is_stable and bits in COUNTED_LENGTH and problem.rows.length >= COUNTED_LENGTH[bits]


def launch_counting(problem: Sort, scratch: Scratch, traits: Traits) -> list[Launch]:
    operands, rows, length = Operands.of(problem), problem.rows.count, problem.rows.length
    patterns = 1 << problem.keys.dtype.bits
    parts = min(ceil_divide(2 * traits.processors, rows), length // LEAST_PART)
    parts = max(parts, ceil_divide(length, MOST_PART))
    groups, share = shared_out(rows * parts, length // parts, traits)
    arguments = {
        **sort_arguments(problem, operands.words),
        **share,
        "counts": [scratch.take(4 * patterns * (groups if parts == 1 else rows * parts))],
        "parts": [parts],
        "part": [ceil_divide(length, parts)],
        "reversal": [patterns - 1 if problem.descending else 0],
    }
    spec, work = CountingSort(problem.keys.dtype, operands.are_outputs_dense), 8 * rows * length
    phases = {_COUNT | _WRITE: "count and write"} if parts == 1 else {_COUNT: "count", _WRITE: "write"}
    return [
        Launch(spec, groups, {**arguments, "phases": [key]}, work=work, detail=text) for key, text in phases.items()
    ]
