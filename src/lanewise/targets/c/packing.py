"""Elements and the words that hold them.

An 8- or 16-bit element is only a note of which bytes of which words it is. Moving such elements prints nothing, and a
word is put together, by the fewest byte permutations, when one is needed.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from ctypes import c_float
from typing import Any, TypeAlias

from lanewise.core.dtypes import BOOL, F32, DType
from lanewise.targets.c.code import literal, literal_value
from lanewise.targets.c.dialect import Byte, Dialect

Element: TypeAlias = Any  # a tuple of `Byte`s if its type is narrow, else a scalar's text
ZERO: Byte = (literal(0), 0)


def is_narrow(dtype: DType) -> bool:
    return dtype.bits < 32 and dtype is not BOOL


def bytes_of(word: str, count: int = 4) -> tuple[Byte, ...]:
    return tuple([(word, byte) for byte in range(count)])


class Packing:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._extended: set[tuple[str, int, bool]] = set()

    def constant(self, number: Any, dtype: DType) -> Element:
        if dtype is BOOL:
            return "true" if number else "false"
        if dtype.is_float:
            number = c_float(number).value if dtype is F32 else number
            if math.isfinite(number):
                return f"({number!r}{'f' * (dtype is F32)})"
            bits = self._integer(int.from_bytes(struct.pack("<f" if dtype is F32 else "<d", number), "little"), dtype)
            return self._dialect.call("from_bits", dtype, bits)
        bits = self._integer(number % (1 << dtype.bits), dtype)
        return bytes_of(bits, dtype.bytes) if is_narrow(dtype) else bits

    def to_bytes(self, elements: Sequence[Element], dtype: DType) -> list[Byte]:
        if is_narrow(dtype):
            return [byte for element in elements for byte in element]
        if dtype.is_float:
            elements = [self._dialect.call("to_bits", dtype, element, result=dtype.raw.name) for element in elements]
        if dtype.bits == 64:
            elements = [word for element in elements for word in self._split(element)]
        return [(word, byte) for word in elements for byte in range(4)]

    def from_bytes(self, data: Sequence[Byte], dtype: DType) -> list[Element]:
        if is_narrow(dtype):
            return [tuple(data[start : start + dtype.bytes]) for start in range(0, len(data), dtype.bytes)]
        elements = self.words(data)
        if dtype.bits == 64:
            elements = [self._dialect.join_words(low, high) for low, high in zip(elements[::2], elements[1::2])]
        if dtype.is_float:
            elements = [self._dialect.call("from_bits", dtype, element) for element in elements]
        return elements

    def to_words(self, elements: Sequence[Element], dtype: DType) -> list[str]:
        return self.words(self.to_bytes(elements, dtype))

    def from_words(self, words: Sequence[str], dtype: DType, width: int) -> list[Element]:
        return self.from_bytes([byte for word in words for byte in bytes_of(word)][: width * dtype.bytes], dtype)

    def words(self, data: Sequence[Byte]) -> list[str]:
        return [self.word(data[start : start + 4]) for start in range(0, len(data), 4)]

    def word(self, data: Sequence[Byte | None]) -> str:
        """A word that starts with up to four bytes. None, and the rest, are any value."""
        wanted = _with_one_literal(data)
        sources = list(dict.fromkeys(byte[0] for byte in wanted if byte))
        if len(sources) == 1 and all(byte is None or byte[1] == place for place, byte in enumerate(wanted)):
            return sources[0]
        if len(sources) == 4:
            return self.word([*self._pair(*wanted[:2]), *self._pair(*wanted[2:])])
        if len(sources) == 3:
            part = self.word([byte if byte and byte[0] != sources[2] else None for byte in wanted])
            return self.word([b if b is None or b[0] == sources[2] else (part, at) for at, b in enumerate(wanted)])
        choices = [None if byte is None else 4 * sources.index(byte[0]) + byte[1] for byte in wanted]
        return self._dialect.permute_bytes(sources[0], sources[-1], choices)

    def aligned(self, element: Sequence[Byte]) -> Byte:
        """A word in which a narrow element starts at a multiple of its size, and that byte."""
        word, start = element[0]
        if start % len(element) == 0 and element[-1] == (word, start + len(element) - 1):
            return word, start
        return self.word(element), 0

    def extend(self, element: tuple[Byte, ...], is_signed: bool) -> str:
        """A narrow integer as a word of the same value."""
        size = len(element)
        if element == bytes_of(element[0][0], size) and (element[0][0], size, is_signed) in self._extended:
            return element[0][0]
        if not is_signed:
            return self.word([*element, *[ZERO] * (4 - size)])
        word, start = self.aligned(element)
        number = literal_value(word)
        if number is None:
            return self._dialect.extend_sign(word, start, size)
        signed = int.from_bytes(number.to_bytes(4, "little")[start : start + size], "little", signed=True)
        return literal(signed % (1 << 32))

    def note_extended(self, word: str, size: int, is_signed: bool) -> None:
        """Record that a word's upper bytes only extend its first `size`."""
        self._extended.add((word, size, is_signed))

    def _pair(self, first: Any, second: Any) -> list[Byte]:
        """Two bytes in one word. Their neighbours fill it, so that a 4 x 4 transposition takes 8 steps and not 12."""
        word = self.word([(source, byte & 2 | odd) for odd in (0, 1) for source, byte in (first, second)])
        return [(word, first[1] % 2 * 2), (word, second[1] % 2 * 2 + 1)]

    def _integer(self, number: int, dtype: DType) -> str:
        return f"{number:#x}{self._dialect.long_suffix}" if dtype.bits == 64 else literal(number)

    def _split(self, long: str) -> list[str]:
        number = literal_value(long)
        if number is not None:
            return [literal(number & 0xFFFFFFFF), literal(number >> 32)]
        return self._dialect.split_words(long)


def _with_one_literal(data: Sequence[Byte | None]) -> list[Byte | None]:
    """The same bytes, with all that are constant taken from a single literal, in their own places."""
    known = {
        place: number >> 8 * byte[1] & 0xFF
        for place, byte in enumerate(data)
        if byte and (number := literal_value(byte[0])) is not None
    }
    if not known:
        return list(data)
    merged = literal(sum(number << 8 * place for place, number in known.items()))
    return [(merged, place) if place in known else byte for place, byte in enumerate(data)]
