"""A heavy formula of one narrow input, looked up: each thread first applies it to every value that the input can have.

The results are the formula's own, bit for bit. On a Zen 3, GELU of bf16 then takes 0.4 times as long.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import S32, S64, U32, U64, DType
from lanewise.core.traits import Traits
from lanewise.ir import Operand, Value
from lanewise.ir.maths.arithmetic import anywhere
from lanewise.kernels.map.cpu.elements import line_elements
from lanewise.kernels.map.cpu.tables import local_bytes
from lanewise.kernels.map.problem import Computation, Problem

_LEAST_COST = 14  # that of an exponential
_LEAST_USES = 3  # of each entry by each thread, on average
_LEAST_SIZE = 1 << 16  # below this, the time saved is not worth a second kernel
_LOOKUP_COST = 4
_GATHER_COST = 12  # a step then has four vectors in flight, which took 0.93 times as long as two on a Xeon
_MISSING, _PAGE = -1, 128  # real data fills few pages, and on 16 cores the whole table would take a sixth of the time


class LookedUp(NamedTuple):
    """A `Computation`, once `prepare` has run."""

    formula: Computation
    source: DType  # both raw
    result: DType
    is_gathered: bool  # the entries are then words, and are filled a page at a time when first needed

    @property
    def number_types(self) -> tuple[DType, ...]:
        return self.formula.number_types

    @property
    def cost(self) -> int:
        return _GATHER_COST if self.is_gathered else _LOOKUP_COST

    @property
    def _entry(self) -> DType:
        return U32 if self.is_gathered else self.result

    @property
    def table_bytes(self) -> int:
        return self._entry.bytes << self.source.bits

    def prepare(self, numbers: Sequence[Value]) -> None:
        if not self.is_gathered:
            self._fill(0, 1 << self.source.bits, numbers)
            return
        with ir.count(0, 1 << self.source.bits, line_elements(S32)) as first:
            ir.store(_table(), first, ir.constant(_MISSING, S32, line_elements(S32)))

    def _fill(self, start: Operand, stop: Operand, numbers: Sequence[Value]) -> None:
        width = ir.traits().vector_bytes // 2
        with ir.count(start, stop, width) as first:
            (results,) = self.formula.apply([(ir.vector(range(width), U32) + first).to(self.source)], numbers)
            ir.store(_table(), first, ir.fit(results, self.result, width).to(self._entry))

    def apply(self, inputs: Sequence[Value], numbers: Sequence[Value]) -> list[Value]:
        (codes,), bits = inputs, self.source.bits
        if self.is_gathered:
            return [self._gather(codes, numbers)]
        if codes.width * bits % 64:
            indices = [code.to(U64) for code in codes.elements()]
        else:
            # Loads are the limit, so the codes are cut from whole words: that took 0.7 times as long.
            words = codes.bits_as(U64).elements()
            indices = [word >> shift & (1 << bits) - 1 for word in words for shift in range(0, 64, bits)]
        return [ir.join([ir.load(_table(), index, self.result) for index in indices])]

    def _gather(self, codes: Value, numbers: Sequence[Value]) -> Value:
        entries = self._entries(codes)
        results = ir.Variable(self._results(entries))
        with ir.when(anywhere(reduce(Value.__or__, entries) < 0)):
            # The codes wait in memory. Kept in registers beside the formula's, they would spill in every step.
            kept = ir.local_memory(codes.width * self.source.bytes)
            ir.store(kept, 0, codes)
            with ir.count(0, codes.width) as place:
                page = ir.load(kept, place, self.source).to(U32) // _PAGE * _PAGE
                with ir.when(ir.load(_table(), page, S32).equal(_MISSING)):
                    self._fill(page, page + _PAGE, numbers)
            results.set(self._results(self._entries(ir.load(kept, 0, self.source, codes.width))))
        return results.get()

    def _entries(self, codes: Value) -> list[Value]:
        """Taking the even and the odd codes apart needs no shuffle, and took 0.9 times as long."""
        if self.source.bits == self.result.bits == 16 and codes.width > 1:
            parts = [codes.bits_as(U32) & 0xFFFF, codes.bits_as(U32) >> 16]
        else:
            parts = [codes.to(U32)]
        return [ir.load(_table(), part.bits_as(S32), S32) for part in parts]

    def _results(self, entries: Sequence[Value]) -> Value:
        even, *odd = (each.bits_as(U32) for each in entries)
        return (even | odd[0] << 16).bits_as(self.result) if odd else even.to(self.result)


def _table() -> Value:
    return local_bytes(ir.parameter("lookup_table", S64))


def looked_up_if_quicker(problem: Problem, traits: Traits) -> Problem:
    if problem.computation.cost < _LEAST_COST or not len(problem.inputs) == len(problem.outputs) == 1:
        return problem
    (source,), (result,) = problem.inputs, problem.outputs
    if source.dtype.bits not in (8, 16) or result.size < max(
        _LEAST_USES * traits.processors << source.dtype.bits, _LEAST_SIZE
    ):
        return problem
    is_gathered = traits.has_fast_gathers and result.dtype.bits <= 16
    return problem._replace(computation=LookedUp(problem.computation, source.dtype.raw, result.dtype.raw, is_gathered))
