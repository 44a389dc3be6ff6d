"""Words that use all 64 bits, as doubles while they are in a slab. That halves its time where only doubles have minima.

Centred on zero, the words of a piece become the normal numbers of either sign, unless they span nearly all there are.
Subnormals are left out because a thread may have been told to flush them.
"""

from __future__ import annotations

from lanewise import ir
from lanewise.core.dtypes import S32, S64
from lanewise.ir import Value
from lanewise.kernels.sort.cpu.loops import folded, number, sweep
from lanewise.kernels.sort.cpu.words import Buffer, Words
from lanewise.kernels.sort.keys import Key

_LEAST_NORMAL = 1 << 52
_WIDEST_SPAN = (1 << 32) - (1 << 22) - 4  # of the upper halves: all but two exponents of each sign


def gains_by_doubles(words: Words) -> bool:
    return words.planes == 1 and words.lacks_minimum


class Doubles:
    """The mapping for one piece, which is looked at only if `is_needed`."""

    def __init__(self, piece: Buffer, size: Value, is_needed: Value) -> None:
        lanes, centre, span = piece.words.lanes, ir.Variable(number(0)), ir.Variable(number(0))
        with ir.when(is_needed):
            least, greatest = (ir.Variable(ir.constant(limit, S32, 2 * lanes)) for limit in reversed(S32.limits))

            def include(_: Value, key: Key) -> None:
                halves = ir.fit(key[0], S64, lanes).bits_as(S32)
                least.set(ir.minimum(least.get(), halves))
                greatest.set(ir.maximum(greatest.get(), halves))

            sweep(size, lanes, piece.load, include)
            low, high = folded(ir.minimum, least.get()[1::2]).to(S64), folded(ir.maximum, greatest.get()[1::2]).to(S64)
            centre.set(low + high << 31)
            span.set(high - low)
        self._centre, self.exists = centre.get(), span.get() <= _WIDEST_SPAN
        self.words = piece.words._replace(are_doubles=True)

    def encode(self, key: Key) -> Key:
        return (_mirrored(key[0] - self._centre) + _LEAST_NORMAL,)

    def decode(self, key: Key) -> Key:
        return (_mirrored(key[0] - _LEAST_NORMAL) + self._centre,)


def _mirrored(word: Value) -> Value:
    """From two's complement to sign and magnitude, or back."""
    return word ^ word >> 63 & S64.limits[1]
