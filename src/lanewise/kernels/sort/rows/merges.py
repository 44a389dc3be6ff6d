"""HotSort whole: a block sort, then rounds of a flip merge, half merges and a block clean. In place, with no scratch.

Each round merges spans twice as long as the last one's. Its stages between keys a block or more apart run in registers,
several a pass: a thread takes keys that lie a stride apart, so neighbouring threads touch neighbouring keys. The block
clean does the remaining stages. Keys beyond the row's end load as the greatest and are never stored, which is right
because no comparator ever moves the greatest key down.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lanewise import ir
from lanewise.core.dtypes import DType
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Schedule
from lanewise.kernels.sort import networks
from lanewise.kernels.sort.keys import from_key, last_bits, to_key, word_for
from lanewise.kernels.sort.problem import Sort
from lanewise.kernels.sort.rows.launches import Shape, arguments, sort_pieces
from lanewise.kernels.sort.rows.sources import Numbering, Piece, Walk, element_at
from lanewise.kernels.sort.slabs import Block, Slabs

MOST_MEMBERS = 16
MERGE_THREADS = 128


@dataclass(frozen=True)
class Merge:
    """The first stages of merging each span of `members` strides: a flip merge, or a half merge."""

    dtype: DType
    descending: bool
    members: int
    flips: bool
    threads: int
    is_dense: bool
    numbering: Numbering

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("flip_merge" if self.flips else "half_merge", traits, self.threads) as builder:
            dtype, half = self.dtype, self.members // 2
            spots, fill = self._spots(), last_bits(dtype, self.descending)
            elements = [
                ir.select(is_inside, ir.load(pointer, 0, dtype.raw, mask=is_inside).to(word_for(dtype)), fill)
                for pointer, is_inside in spots
            ]
            network = networks.flip_merger(half, half) if self.flips else networks.bitonic_merger(self.members)
            merged = Slabs(Block(self.members)).apply(
                network, [(to_key(bits, dtype, self.descending),) for bits in elements]
            )
            for (pointer, is_inside), (key,) in zip(spots, merged):
                ir.store(pointer, 0, from_key(key, dtype, self.descending).to(dtype.raw), mask=is_inside)
        return builder.finish()

    def _spots(self) -> list[tuple[ir.Value, ir.Value]]:
        """The address of each of this thread's keys, and whether it exists."""
        index_type, walk = self.numbering.dtype, Walk(self.dtype, is_dense=self.is_dense)
        piece, stride = Piece(self.numbering, self.threads), ir.parameter("stride", index_type)
        number = piece.start + ir.thread_index().to(index_type)
        within = number & stride - 1
        span = (number - within) * self.members
        positions = [
            span + stride * member + (stride - 1 - within if self.flips and 2 * member >= self.members else within)
            for member in range(self.members)
        ]
        origin, length = self.numbering.origin("values", self.dtype, piece.row), ir.parameter("length", index_type)
        return [(element_at("values", walk, origin, position), position < length) for position in positions]


class Pass(NamedTuple):
    """Stages over the first `covered` keys of a row, among `members` keys that lie `stride` apart."""

    kind: Literal["flip", "half", "clean"]
    covered: int
    members: int
    stride: int


def merge_passes(length: int, block: int, most_members: int) -> Iterator[Pass]:
    """All that follows the sort of a row's blocks."""
    span = 2 * block
    while span // 2 < length:
        # A last span with no right half is sorted already.
        covered = length if length % span > span // 2 else length - length % span
        reach = span
        while reach > block:
            # The flip takes the odd stages, so that all half merges are one kernel.
            stride = block
            while stride * most_members < reach:
                stride *= most_members
            yield Pass("flip" if reach == span else "half", covered, reach // stride, stride)
            reach = stride
        yield Pass("clean", covered, block, 1)
        span *= 2


def plan_merges(sort: Sort, shape: Shape) -> Schedule:
    """A plain sort of rows of any length. The shape has one row, whose capacity is a power of two."""
    assert sort.values and not sort.is_stable
    in_place = sort._replace(keys=sort.values)
    launches = [
        sort_pieces(in_place, shape, each.covered, cleans=True) if each.kind == "clean" else _merge(in_place, each)
        for each in merge_passes(sort.rows.length, shape.block.capacity, MOST_MEMBERS)
    ]
    return Schedule((sort_pieces(sort, shape, sort.rows.length), *launches))


def _merge(sort: Sort, work: Pass) -> Launch:
    kind, covered, members, stride = work
    threads, strip, flips = min(MERGE_THREADS, stride), sort.keys, kind == "flip"
    spec = Merge(strip.dtype, sort.descending, members, flips, threads, strip.step == 1, Numbering.of(sort.rows))
    pieces = ceil_divide(covered, members * stride) * stride // threads
    given = {**arguments({"values": strip}, sort.rows), **Piece.arguments(pieces), "stride": (stride,)}
    return Launch(spec, pieces * sort.rows.count, given, detail=f"{members} keys a thread, {stride} apart")
