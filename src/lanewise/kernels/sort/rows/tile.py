"""Moving a group's rows between global memory, registers and a shelf.

Threads *walk* over an operand so that neighbouring threads touch neighbouring elements, whoever sorts them later.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64, U32, U64, DType
from lanewise.core.integers import ceil_power_of_two
from lanewise.ir import Entry, Operand, Value
from lanewise.kernels.sort.problem import Rows, Strip
from lanewise.kernels.sort.slabs import Block, Shelf, synchronise

LINE_BYTES = 128
LEAST_TEAM = 8


@dataclass(frozen=True)
class Walk:
    """What a kernel knows of an operand."""

    dtype: DType
    width: int = 1  # elements in one aligned access; it divides the rows' length
    is_dense: bool = True  # a row's elements are neighbours
    is_across: bool = False  # neighbouring threads take neighbouring rows


def word_for(dtype: DType) -> DType:
    """The type in which registers and shelves hold an element."""
    return U64 if dtype.bits == 64 else U32


class Visit(NamedTuple):
    """One access: in row `row + later`, at `position + further`. Constant parts stay apart and cost nothing."""

    row: Value
    later: int
    position: Value
    further: int


class Source(ABC):
    """Which rows a group has. They are numbered from 0 within the group."""

    @abstractmethod
    def origin(self, name: str, walk: Walk, row: Value, later: int) -> Value:
        """The address of the first element of row `row + later` in an operand."""

    @abstractmethod
    def length(self, row: Value, later: int) -> Value:
        """The length of that row as u32, or 0 if there is no such row."""

    def element(self, name: str, walk: Walk, visit: Visit) -> tuple[Value, int]:
        """A pointer, and the index from it."""
        pointer = element_at(name, walk, self.origin(name, walk, visit.row, visit.later), visit.position)
        if walk.is_dense or not visit.further:
            return pointer, visit.further
        return element_at(name, walk, pointer, ir.constant(visit.further, U32)), 0

    def first_index(self) -> Value | None:
        """What indices count from in this thread's row, unless it is 0."""
        return None


def element_at(name: str, walk: Walk, origin: Value, position: Value) -> Value:
    step = position if walk.is_dense else position.to(S64) * ir.parameter(f"{name}_step", S64)
    return ir.advance(origin, step, walk.dtype)


def strip_arguments(name: str, strip: Strip) -> dict[str, Sequence[Entry]]:
    return {name: (strip.address,), f"{name}_step": (strip.step,), f"{name}_strides": strip.strides}


@dataclass(frozen=True)
class Numbering:
    """How a row's number leads to its address."""

    modes: int = 1
    dtype: DType = U32  # holds every row's number and length, with its top bit clear

    @staticmethod
    def of(rows: Rows) -> Numbering:
        return Numbering(max(len(rows.extents), 1), U32 if max(rows.count, rows.length) < 1 << 30 else U64)

    def arguments(self, rows: Rows) -> dict[str, Sequence[Entry]]:
        reciprocals = [part for extent in rows.extents[:-1] for part in ir.reciprocal(extent, self.dtype.bits)]
        return {
            "rows": (rows.count,),
            "extents": rows.extents[:-1],
            "reciprocals": reciprocals,
            "length": (rows.length,),
        }

    def origin(self, name: str, dtype: DType, row: Value, later: int = 0) -> Value:
        pointer, strides = ir.parameter(name, POINTER), ir.parameters(f"{name}_strides", S64, self.modes)
        if self.modes == 1:
            pointer = ir.advance(pointer, row.to(S64) * strides[0], dtype)
            return ir.advance(pointer, strides[0] * later, dtype) if later else pointer
        extents = ir.parameters("extents", self.dtype, self.modes - 1)
        reciprocals = ir.parameters("reciprocals", self.dtype, 2 * len(extents))
        row = row + later
        for mode, extent in enumerate(extents):
            higher = ir.divide(row, *reciprocals[2 * mode : 2 * mode + 2])
            pointer, row = ir.advance(pointer, (row - higher * extent).to(S64) * strides[mode], dtype), higher
        return ir.advance(pointer, row.to(S64) * strides[-1], dtype)


class WholeRows(Source):
    """The `count` rows of the tile with this number."""

    def __init__(self, numbering: Numbering, number: Value, count: int, length: Value | None = None) -> None:
        self._numbering, rows = numbering, ir.parameter("rows", numbering.dtype)
        self._first = ir.minimum(number.to(numbering.dtype) * count, rows)
        self._present = ir.minimum(rows - self._first, count).to(U32)
        self._length = ir.parameter("length", numbering.dtype).to(U32) if length is None else length

    def origin(self, name: str, walk: Walk, row: Value, later: int) -> Value:
        return self._numbering.origin(name, walk.dtype, self._first + row.to(self._first.dtype), later)

    def length(self, row: Value, later: int) -> Value:
        return ir.select(row + later < self._present, self._length, 0)


class Piece(Source):
    """Each group takes the next `size` elements of a longer row, or what is left of it."""

    def __init__(self, numbering: Numbering, size: int, name: str = "pieces", earlier_groups: Operand = 0) -> None:
        self.numbering, dtype, group = numbering, numbering.dtype, ir.group_index() - earlier_groups
        pieces, multiplier, shift = ir.parameters(name, U32, 3)
        row = ir.divide(group, multiplier, shift)
        self.row, self.start = row.to(dtype), (group - row * pieces).to(dtype) * size
        self._length = ir.minimum(ir.parameter("length", dtype) - self.start, size).to(U32)

    @staticmethod
    def arguments(pieces: int, name: str = "pieces") -> dict[str, Sequence[Entry]]:
        return {name: (pieces, *ir.reciprocal(pieces))}

    def origin(self, name: str, walk: Walk, row: Value, later: int) -> Value:
        return element_at(name, walk, self.numbering.origin(name, walk.dtype, self.row), self.start)

    def length(self, row: Value, later: int) -> Value:
        return self._length

    def first_index(self) -> Value:
        return self.start


class Tile:
    """The rows of one group. They may have `fewer_threads` than the block's, and then each walks in its own row."""

    def __init__(self, block: Block, threads: int, source: Source, fewer_threads: Value | None = None) -> None:
        self.block, self.threads, self.source, self.fewer_threads = block, threads, source, fewer_threads
        self.row_threads = block.row_threads if fewer_threads is None else fewer_threads

    def row_place(self, row: Value) -> Value:
        return row * (self.row_threads * self.block.pitch + self.block.skew)

    def own_row(self) -> Value:
        return self._split(self.row_threads)[0]

    def member(self) -> Value:
        """This thread's number among those of its row."""
        return self._split(self.row_threads)[1]

    def synchronise(self, *walks: Walk) -> None:
        """A barrier among the threads that share rows with this one, in sorting and in these walks."""
        if isinstance(self.row_threads, Value):
            synchronise(self.block.row_threads)
        else:
            synchronise(max([self.row_threads, *[self._team(walk) for walk in walks]]))

    def fetch(self, name: str, walk: Walk, fill: int) -> list[tuple[Visit, list[Value]]]:
        """Read an operand as words, with the bits `fill` beyond the end of each row."""
        fetched, raw, word = [], walk.dtype.raw, word_for(walk.dtype)
        for visit in self._visits(walk):
            (pointer, index), is_inside = self.source.element(name, walk, visit), self._is_inside(visit)
            bits = ir.load(pointer, index, raw, walk.width, alignment=walk.width * raw.bytes, mask=is_inside)
            fetched.append((visit, [ir.select(is_inside, element.to(word), fill) for element in bits.elements()]))
        return fetched

    def stock(self, shelf: Shelf, name: str, walk: Walk, fill: int = 0) -> None:
        """Copy an operand to a shelf, in order. The caller synchronises."""
        for visit, words in self.fetch(name, walk, fill):
            overhangs = self._overhangs(walk, visit)
            with ir.when(visit.position + visit.further < self.block.capacity if overhangs else None):
                shelf.put(*self._place(visit), words)

    def deal(self, shelf: Shelf, name: str, walk: Walk, fill: int, in_order: bool) -> list[Value]:
        """Give each thread its share of its row."""
        walks_own_row = isinstance(self.row_threads, Value) or self._team(walk) == self.row_threads
        if walks_own_row and not (in_order or walk.is_across):
            return [word for _, words in self.fetch(name, walk, fill) for word in words]
        self.stock(shelf, name, walk, fill)
        self.synchronise(walk)
        words = shelf.get(self.block.own_place(), 0, self.block.height)
        if self.block.is_paired:
            self.synchronise(walk)  # the other tile is next on this shelf
        return words

    def write(self, name: str, walk: Walk, shelf: Shelf, finish: Callable[[Value, Visit], Value] | None = None) -> None:
        """Copy a shelf to an operand, each word as `finish` makes it."""
        for visit in self._visits(walk):
            (pointer, index), is_inside = self.source.element(name, walk, visit), self._is_inside(visit)
            with ir.when(is_inside if self._overhangs(walk, visit) else None):
                words = shelf.get(*self._place(visit), walk.width)
                bits = ir.join([(finish(word, visit) if finish else word).to(walk.dtype.raw) for word in words])
                ir.store(pointer, index, bits, alignment=walk.width * walk.dtype.bytes, mask=is_inside)

    def _team(self, walk: Walk) -> int:
        """How many threads walk the same rows: those of a row, or enough for a cache line."""
        block = self.block
        if walk.is_across:
            return self.threads
        line = min(LINE_BYTES // (walk.width * walk.dtype.bytes), ir.traits().lanes)
        if walk.width == 1:
            # Single elements are bound by instructions, so lanes that would overhang the row cost more than a line.
            line = min(line, max(block.capacity & -block.capacity, LEAST_TEAM))
        return max(block.row_threads, min(line, ceil_power_of_two(block.capacity // walk.width)))

    def _split(self, team: int | Value) -> tuple[Value, Value]:
        thread = ir.thread_index()
        if isinstance(team, Value):
            return thread >> ir.popcount(team - 1), thread & team - 1
        return (ir.constant(0, U32), thread) if team == self.threads else (thread // team, thread & team - 1)

    def _visits(self, walk: Walk) -> Iterator[Visit]:
        block = self.block
        if isinstance(self.row_threads, Value):
            row, member = self._split(self.row_threads)
            yield from (Visit(row, 0, member + self.row_threads * turn, 0) for turn in range(block.height))
        elif walk.is_across:
            member, row = self._split(self.threads // block.row_threads)
            yield from (Visit(row, 0, member * block.height, further) for further in range(block.height))
        else:
            team = self._team(walk)
            (number, member), rows = self._split(team), team // block.row_threads
            for later in range(rows):
                for further in range(0, block.capacity, team * walk.width):
                    yield Visit(number * rows, later, member * walk.width, further)

    def _overhangs(self, walk: Walk, visit: Visit) -> bool:
        """Whether some threads of this visit are beyond the row's places on a shelf."""
        if walk.is_across or isinstance(self.row_threads, Value):
            return False
        return visit.further + self._team(walk) * walk.width > self.block.capacity

    def _is_inside(self, visit: Visit) -> Value:
        return visit.position + visit.further < self.source.length(visit.row, visit.later)

    def _place(self, visit: Visit) -> tuple[Value, int]:
        """A visit's place on a shelf, and its constant part."""
        block = self.block
        threads, within = divmod(visit.further, block.height)
        position, gap = visit.position + within, block.pitch - block.height
        if gap and block.row_threads > 1:
            position += position // block.height * gap
        return self.row_place(visit.row) + position, visit.later * block.row_pitch + threads * block.pitch
