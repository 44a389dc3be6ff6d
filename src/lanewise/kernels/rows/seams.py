"""Bytes of a 4-bit result whose halves come from different lines of tiles, as where rows have an odd length.

Each line leaves an entry in scratch. If it starts in the upper half of a byte, that holds the byte's offset and the
element, which a small launch then puts in place. Other entries are negative.
"""

from __future__ import annotations

from dataclasses import dataclass

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64, U8
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import Traits
from lanewise.core.view import View
from lanewise.ir import Value

_THREADS = 128


def record(view: int, tile: Value, lines: int, line: Value, index: Value, code: Value, is_seam: Value) -> None:
    """`index` is that of the line's first element in the view, and `code` is the element."""
    entry = ir.select(is_seam, index.to(S64) >> 1 << 4 | code.to(S64), -1)
    ir.store(ir.parameter(f"seams_{view}", POINTER), tile.to(S64) * lines + line.to(S64), entry)


@dataclass(frozen=True)
class CloseSeams:
    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("seams", traits, _THREADS) as builder:
            number = ir.block_index().to(S64) * _THREADS + ir.thread_index().to(S64)
            with ir.when(number < ir.parameter("count", S64)):
                entry, result = ir.load(ir.parameter("entries", POINTER), number, S64), ir.parameter("result", POINTER)
                with ir.when(entry >= 0):
                    ir.store(result, entry >> 4, ir.load(result, entry >> 4, U8) | entry.to(U8) << 4)
        return builder.finish()


def closing(entries: View, result: View) -> ir.Launch:
    return ir.Launch(
        CloseSeams(),
        ceil_divide(entries.size, _THREADS),
        {"count": [entries.size], "entries": [ir.Address.of(entries)], "result": [ir.Address.of(result)]},
        detail="the bytes that two tiles share",
    )
