"""Loads and stores of elements by their bits alone, 4-bit ones too. Values are `DType.raw`."""

from __future__ import annotations

from lanewise import ir
from lanewise.core.dtypes import S32, U8, U32, UNSIGNED
from lanewise.ir import Value


def unpack(words: Value, bits: int) -> Value:
    """The elements that these bytes hold."""
    if bits >= 8:
        return words.bits_as(UNSIGNED[bits])
    pairs = words.bits_as(U8)
    order = [pair + half * pairs.width for pair in range(pairs.width) for half in (0, 1)]
    return ir.permute([pairs & 15, pairs >> 4], order)


def load_elements(pointer: Value, index: Value, bits: int, mask: Value | None = None) -> Value:
    """The element at each entry of `index`."""
    if bits >= 8:
        return ir.load(pointer, index, UNSIGNED[bits], mask=mask)
    pair = ir.load(pointer, index >> 1, U8, mask=mask).to(U32)
    return (pair >> (index.to(U32) & 1) * 4 & 15).to(U8)


def load_chunk(pointer: Value, index: Value, bits: int, width: int, mask: Value | None, covering: bool) -> Value:
    """The bytes of `width` elements from `index` on, which is a multiple of `width`."""
    size = width * bits // 8
    start = ir.advance(pointer, index >> 1, U8) if bits == 4 else ir.advance(pointer, index, UNSIGNED[bits])
    word = UNSIGNED[min(size * 8, 32)]
    return ir.load(start, 0, word, size // word.bytes, alignment=size, mask=mask, covering=covering)


def load_shifted(
    pointer: Value, bits: int, width: int, first: Value | int, stop: Value | int, mask: Value | None
) -> Value:
    """As words, `width` elements at any address, of which only those from `first` up to `stop` need exist."""
    dtype = UNSIGNED[bits]
    skipped = (ir.address_bits(pointer) & width * dtype.bytes - 1) // dtype.bytes
    aligned = ir.advance(pointer, -skipped.to(S32), dtype)
    low, high = (
        load_chunk(aligned, ir.constant(index, U32), bits, width, ir.all_of([mask, is_needed]), covering=True)
        for index, is_needed in ((0, skipped + first < width), (width, skipped + stop > width))
    )
    return realign(low, high, skipped, bits)


def realign(low: Value, high: Value, skipped: Value, bits: int) -> Value:
    """The chunk that starts `skipped` elements into the first of two neighbouring ones, all as u32."""
    words, distance = ir.join([low, high]), skipped.to(U32) * bits
    step = low.width // 2
    while step * 32 >= max(bits, 32):
        words = ir.select((distance & step * 32).differs(0), words[step:], words[:-step])
        step //= 2
    if bits >= 32:
        return words[: low.width]
    return ir.funnel_shift(words[: low.width], words[1 : low.width + 1], distance & 31)


def store_chunk(pointer: Value, index: Value, bits: int, elements: Value) -> None:
    """Store neighbours from `index` on, which is a multiple of their number."""
    if bits == 4:
        elements, index = elements[::2] | elements[1::2] << 4, index >> 1
    ir.store(pointer, index, elements, alignment=elements.width * elements.dtype.bytes)
