"""Random numbers by Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), a function of a counter and a key."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise import ir
from lanewise.core.dtypes import F32, U32, U64
from lanewise.ir import Value

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10


def philox(counter: Sequence[Value], key: Sequence[Value]) -> Sequence[Value]:
    """Four u32 words from a counter of four and a key of two."""
    for _ in range(_ROUNDS):
        first, second = (word.to(U64) * multiplier for word, multiplier in zip(counter[::2], _MULTIPLIERS))
        counter = (
            (second >> 32).to(U32) ^ counter[1] ^ key[0],
            second.to(U32),
            (first >> 32).to(U32) ^ counter[3] ^ key[1],
            first.to(U32),
        )
        key = [word + step for word, step in zip(key, _KEY_STEPS)]
    return counter


def _halves(number: Value) -> tuple[Value, Value]:
    return number.to(U32), (number.to(U64) >> 32).to(U32)


def uniform(seed: Value, position: Value, stream: Value) -> Value:
    """An f32 strictly between 0 and 1, from word `position % 4` of block `position // 4`. All three are integers."""
    position = position if position.dtype.bits >= 32 else position.to(U32)
    words = philox((*_halves(position >> 2), stream.to(U32), ir.constant(0, U32)), _halves(seed))
    is_odd, is_upper = ((position & bit).differs(0) for bit in (1, 2))
    word = ir.select(is_upper, ir.select(is_odd, words[3], words[2]), ir.select(is_odd, words[1], words[0]))
    # The top 23 bits, as the mantissa of a number from 1 to 2. The subtraction is exact.
    return (word >> 9 | 0x3F800000).bits_as(F32) - (1 - 2.0**-24)
