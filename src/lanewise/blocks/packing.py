"""4-bit elements, which lie two to a byte with the earlier one in the low half.

In registers each has the low half of a u8 of its own:

    bytes in memory    0x21        0x43
    elements           0x01  0x02  0x03  0x04

A CPU shifts 16-bit pairs, since its shuffles of bytes are dear. A GPU picks bytes, and shifts four of them at a time.
"""

from __future__ import annotations

from lanewise import ir
from lanewise.core.dtypes import U8, U16, U32, UNSIGNED
from lanewise.ir import Value


def pack(elements: Value, bits: int) -> Value:
    """Elements as memory holds them. Only 4-bit ones change, and their number must be even."""
    if bits > 4:
        return elements
    if ir.traits().kind == "cpu":
        pairs = elements.bits_as(U16)
        return (pairs | pairs >> 4).to(U8)
    word = U32 if elements.width >= 8 else U8
    return (elements[::2].bits_as(word) | elements[1::2].bits_as(word) << 4).bits_as(U8)


def unpack(words: Value, bits: int) -> Value:
    """The raw bits of each element that these bytes or words hold."""
    if bits > 4:
        return words.bits_as(UNSIGNED[bits])
    pairs = words.bits_as(U8)
    if ir.traits().kind == "cpu":
        wide = pairs.to(U16)
        return ((wide | wide << 4) & 0x0F0F).bits_as(U8)
    order = [pair + half * pairs.width for pair in range(pairs.width) for half in (0, 1)]
    return ir.permute([pairs & 15, pairs >> 4], order)


def half_of(pairs: Value, index: Value) -> Value:
    """The 4-bit element at each entry of `index`, given the byte that holds it."""
    return (pairs.to(U32) >> (index.to(U32) & 1) * 4 & 15).to(U8)
