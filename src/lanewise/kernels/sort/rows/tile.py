"""Moving a group's rows between global memory, registers and a shelf.

Threads *walk* over an operand so that neighbouring threads touch neighbouring elements, whoever sorts them later.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from lanewise import ir
from lanewise.core.dtypes import U32
from lanewise.core.integers import ceil_power_of_two
from lanewise.core.traits import GPU_LINE_BYTES
from lanewise.ir import Value
from lanewise.kernels.sort.keys import word_for
from lanewise.kernels.sort.rows.sources import Source, Visit, Walk
from lanewise.kernels.sort.slabs import Block, Shelf
from lanewise.kernels.sort.teams import synchronise

LEAST_TEAM = 8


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
        line = min(GPU_LINE_BYTES // (walk.width * walk.dtype.bytes), ir.traits().warp_size)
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
            yield from (Visit(row, 0, member, further) for further in range(0, block.capacity, block.row_threads))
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
        place = self.row_place(visit.row) + block.place_of(visit.position + within)
        return place, visit.later * block.row_pitch + threads * block.pitch
