"""HotSort for devices with block accesses: every step is one set of lanes, with no local memory and no barrier.

A step reads a few *lines* of one key a lane, orders them, and writes them back in rank order. The first sorts slabs.
Then each round doubles the sorted spans: a flip and half merges order keys a slab or more apart, and a clean the rest.
Keys beyond the row's end load as the greatest and are never stored.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lanewise import ir
from lanewise.core.dtypes import U32, DType
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import Traits
from lanewise.core.view import ALIGNMENT
from lanewise.ir import Launch, Schedule, Value
from lanewise.ir.transposition import transposed
from lanewise.kernels.sort import networks
from lanewise.kernels.sort.keys import Key, choose, from_key, is_less, last_bits, to_key, word_for
from lanewise.kernels.sort.problem import Sort
from lanewise.kernels.sort.rows.launches import arguments
from lanewise.kernels.sort.rows.merges import merge_passes
from lanewise.kernels.sort.rows.sources import Numbering, Piece
from lanewise.kernels.sort.slabs import Block, Slabs

Kind = Literal["sort", "flip", "half", "clean"]
# On Intel's CPU runtime 2^20 u64 keys take 43 ms so, and 121 by radix passes.
HEIGHT, MEMBERS = 16, 8
# Up to here, a row of several slabs is better kept in one group's local memory: 2^11 keys take 110 us there, 206 here.
LONGEST_BLOCK = 2048
LONGEST_ROW = 1 << 21  # the work grows as n log² n, and HotSort's authors found a radix sort ahead from about here


@dataclass(frozen=True)
class Step:
    kind: Kind
    lines: int
    dtype: DType
    descending: bool
    numbering: Numbering

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building(f"slab_{self.kind}", traits, traits.warp_size) as builder:
            piece, stride = Piece(self.numbering, traits.warp_size), ir.parameter("stride", U32)
            within = piece.start & stride - 1
            span, mirrored = (piece.start - within) * self.lines, stride - traits.warp_size - within
            starts = [
                span + stride * line + (mirrored if self._is_mirrored(line) else within) for line in range(self.lines)
            ]
            is_whole = starts[-1] + traits.warp_size <= ir.parameter("aligned_length", U32)
            source, target = (self.numbering.origin(name, self.dtype, piece.row) for name in ("keys", "values"))
            keys: list[Key] = [
                (to_key(bits, self.dtype, self.descending),) for bits in self._read(source, starts, is_whole)
            ]
            words = [from_key(key, self.dtype, self.descending) for (key,) in self._order(keys, traits.warp_size)]
            self._write(target, starts, is_whole, [word.to(self.dtype.raw) for word in words])
        return builder.finish()

    def _is_mirrored(self, line: int) -> bool:
        return self.kind == "flip" and 2 * line >= self.lines

    def _order(self, keys: list[Key], lanes: int) -> list[Key]:
        slabs, half = Slabs(Block(self.lines, lanes, shuffled=lanes)), self.lines // 2
        if self.kind == "sort":
            words = [word for (word,) in slabs.sort(keys)]
            squares = [transposed(words[first : first + lanes]) for first in range(0, self.lines, lanes)]
            return [(word,) for lines in zip(*squares) for word in lines]
        if self.kind == "flip":
            keys = slabs.apply(networks.flip_merger(half, half), keys[:half] + _across(keys[half:], lanes - 1))
            return keys[:half] + _across(keys[half:], lanes - 1)
        keys = slabs.apply(networks.bitonic_merger(self.lines), keys)
        for level in range(1, lanes.bit_length()) if self.kind == "clean" else ():
            is_lower = (ir.lane_index() & lanes >> level).equal(0)
            pairs = zip(keys, _across(keys, lanes >> level))
            keys = [choose(is_less(mine, theirs) ^ is_lower, theirs, mine) for mine, theirs in pairs]
        return keys

    def _read(self, row: Value, starts: Sequence[Value], is_whole: Value) -> list[Value]:
        raw, fill = self.dtype.raw, last_bits(self.dtype, self.descending)
        cells = [ir.Variable(ir.constant(0, raw)) for _ in starts]
        with ir.when(is_whole):
            for cell, start in zip(cells, starts):
                cell.set(ir.load(ir.advance(row, start, raw), ir.lane_index(), raw, subgroup=True))
        with ir.when(~is_whole):
            for cell, start in zip(cells, starts):
                position, is_inside = _position(start)
                cell.set(ir.select(is_inside, ir.load(row, position, raw, mask=is_inside), fill))
        return [cell.get().to(word_for(self.dtype)) for cell in cells]

    def _write(self, row: Value, starts: Sequence[Value], is_whole: Value, elements: Sequence[Value]) -> None:
        with ir.when(is_whole):
            for element, start in zip(elements, starts):
                ir.store(ir.advance(row, start, element.dtype), ir.lane_index(), element, subgroup=True)
        with ir.when(~is_whole):
            for element, start in zip(elements, starts):
                position, is_inside = _position(start)
                ir.store(row, position, element, mask=is_inside)


def _position(start: Value) -> tuple[Value, Value]:
    position = start + ir.lane_index()
    return position, position < ir.parameter("length", U32)


def _across(keys: Sequence[Key], distance: int) -> list[Key]:
    return [(ir.shuffle_xor(word, distance),) for (word,) in keys]


def plan_in_lanes(sort: Sort, traits: Traits) -> Schedule | None:
    """A plain sort of dense rows that fill most of a slab, or are too long for a group. None for any other."""
    length, slab = sort.rows.length, HEIGHT * traits.warp_size
    if not traits.has_subgroup_accesses or sort.is_stable or not sort.values or sort.keys.dtype.bits < 32:
        return None
    if not (slab // 2 < length <= slab or LONGEST_BLOCK < length <= LONGEST_ROW):
        return None
    if (sort.keys.step, sort.values.step) != (1, 1) or Numbering.of(sort.rows).dtype is not U32:
        return None
    if length * sort.rows.count > ir.MAX_BLOCKS * traits.warp_size:
        return None
    launches, in_place = (
        [_step(sort, "sort", HEIGHT, traits.warp_size, length, traits)],
        sort._replace(keys=sort.values),
    )
    for kind, covered, members, stride in merge_passes(length, slab, MEMBERS):
        lines, stride = (HEIGHT, traits.warp_size) if kind == "clean" else (members, stride)
        launches.append(_step(in_place, kind, lines, stride, covered, traits))
    return Schedule(tuple(launches))


def _step(sort: Sort, kind: Kind, lines: int, stride: int, covered: int, traits: Traits) -> Launch:
    assert sort.values
    spec = Step(kind, lines, sort.keys.dtype, sort.descending, Numbering.of(sort.rows))
    pieces = ceil_divide(covered, lines * stride) * stride // traits.warp_size
    is_aligned = min(sort.keys.row_alignment, sort.values.row_alignment) == ALIGNMENT
    given = {**arguments({"keys": sort.keys, "values": sort.values}, sort.rows), **Piece.arguments(pieces)}
    given |= {"stride": (stride,), "aligned_length": (sort.rows.length * is_aligned,)}
    return Launch(spec, pieces * sort.rows.count, given, detail=f"{kind}: {lines} keys a lane, {stride} apart")
