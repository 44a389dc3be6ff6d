"""Finds the cutoff that keeps a wanted number of tokens: by radix selection on a GPU, and by bisection on a CPU.

Both work on keys that order as the logits do, the best first, and then on positions among the tokens that tie.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf

from lanewise import ir
from lanewise.blocks.control import Variables
from lanewise.blocks.rows import RowReader
from lanewise.core.dtypes import U32, DType
from lanewise.ir import Value
from lanewise.kernels.sort.gpu.topk.bounds import BoundFinder
from lanewise.kernels.sort.gpu.topk.items import Found, Item, Order
from lanewise.kernels.sort.keys import GREATEST_NUMBER, from_stable_key, to_stable_key
from lanewise.kernels.sort.sampling.logits import Cutoff, without_nan


@dataclass(frozen=True)
class Contenders:
    """Tokens, or cells that stand for their best. `visit` gives vectors of logits and positions, and if they exist."""

    start: Value
    stop: Value
    visit: Callable[[], Iterator[tuple[Value, Value, Value | None]]]

    def batches(self, threads: int, depth: int) -> Iterator[Found]:
        for values, positions, exists in self.visit():
            keys = to_stable_key(without_nan(values).bits_as(values.dtype.raw), values.dtype, descending=True)
            yield [(Item(key, position), exists) for key, position in zip(keys.elements(), positions.elements())]


class CutoffFinder:
    def __init__(self, register: DType, threads: int) -> None:
        self._register, self._order = register, Order(register, True, U32, RowReader(), True, None)
        self._radix = BoundFinder(self._order, threads) if threads > 1 else None

    def find(self, contenders: Contenders, wanted: Value, most: Value) -> Cutoff:
        """One that keeps from `wanted` to `most` of them, or all that can be drawn if those are fewer."""
        find = self._radix.find if self._radix else self._bisect
        return self._just_after(find(contenders, wanted, most))

    def _just_after(self, item: Item) -> Cutoff:
        register = self._register
        key = ir.maximum(item.key, ~(2 * GREATEST_NUMBER[register]))  # lesser keys than infinity's stand for nothing
        value = from_stable_key(key, register, descending=True).bits_as(register)
        return Cutoff(value, ir.select(value > -inf, ir.minimum(item.position, 1 << 31) + 1, 0))

    def _bisect(self, contenders: Contenders, wanted: Value, most: Value) -> Item:
        """From the top, clear each bit of the last item that leaves enough within it."""
        position_bits, kept = ir.parameter("position_bits", U32), ir.Variable(contenders.stop)
        last = Variables((self._order.greatest().key, (1 << position_bits) - 1))
        for word, bits in enumerate((ir.constant(self._register.bits, U32), position_bits)):
            with ir.count(0, bits) as turn:
                ir.leave_if(kept.get() <= most)
                trial = list(last.get())
                trial[word] ^= 1 << (bits - 1 - turn).to(trial[word].dtype)
                count = _count_kept(contenders, self._just_after(Item(*trial)))
                with ir.when(count >= wanted):
                    last.set(trial)
                    kept.set(count)
        return Item(*last.get())


def _count_kept(contenders: Contenders, cutoff: Cutoff) -> Value:
    count = ir.Variable(ir.constant(0, U32))
    for values, positions, _ in contenders.visit():
        count.set(count.get() + ir.popcount(ir.mask_bits(cutoff.keeps(values, positions))))
    return count.get()
