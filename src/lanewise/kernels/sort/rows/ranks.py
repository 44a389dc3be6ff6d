"""A sort in two launches, for rows of several blocks: sort the blocks, then merge them all at once by ranking.

A key's final place is its place in its own run plus the number of keys before it in every other run, which binary
searches find. That is more work than merging in rounds. But so few keys leave most of a GPU idle, and their time goes
to launches. Neighbouring threads search for neighbouring keys, so they share cache lines.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from operator import mul

from lanewise import ir
from lanewise.core.dtypes import U32, DType
from lanewise.core.integers import ceil_divide, round_up
from lanewise.core.traits import Traits
from lanewise.core.view import ALIGNMENT, SCRATCH
from lanewise.ir import Address, Launch, Schedule, Value
from lanewise.kernels.sort.keys import to_key, to_stable_key
from lanewise.kernels.sort.problem import Rows, Sort, Strip
from lanewise.kernels.sort.rows.launches import Shape, arguments, sort_pieces
from lanewise.kernels.sort.rows.tile import Numbering, Piece, Walk, element_at, word_for

RANK_THREADS = 128
MOST_SEARCHES = 8


@dataclass(frozen=True)
class RankMerge:
    """Moves each key of sorted runs, and its companion (an index or a payload), to its place in the row."""

    dtype: DType
    descending: bool
    has_values: bool
    companion: DType | None
    searches: int  # runs that a thread searches at once, so that their loads overlap
    threads: int
    numbering: Numbering

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("rank_merge", traits, self.threads) as builder:
            numbering, piece = self.numbering, Piece(self.numbering, self.threads)
            position, length = piece.start.to(U32) + ir.thread_index(), ir.parameter("length", numbering.dtype).to(U32)
            with ir.when(position < length):
                runs = numbering.origin("runs", self.dtype, piece.row)
                moved = {"values": ir.load(runs, position, self.dtype.raw)}
                if self.companion:
                    companions = numbering.origin("run_companions", self.companion, piece.row)
                    moved["companions"] = ir.load(companions, position, self.companion.raw)
                rank = self._rank(runs, length, position, self._key(moved["values"]))
                for name, bits in moved.items():
                    if name != "values" or self.has_values:
                        origin = numbering.origin(name, bits.dtype, piece.row)
                        ir.store(element_at(name, Walk(bits.dtype, is_dense=False), origin, rank), 0, bits)
        return builder.finish()

    def _key(self, bits: Value) -> Value:
        convert = to_stable_key if self.companion else to_key
        return convert(bits.to(word_for(self.dtype)), self.dtype, self.descending)

    def _rank(self, runs: Value, length: Value, position: Value, key: Value) -> Value:
        shift = ir.parameter("run_shift", U32)
        own, others = position >> shift, length - 1 >> shift
        rank = ir.Variable(position - (own << shift))
        with ir.count(0, others, self.searches) as first:
            numbers = [ir.minimum(first + turn, others - 1) for turn in range(self.searches)]
            # Equal keys count in earlier runs alone, which makes the merge stable.
            earlier = [number < own for number in numbers]
            starts = [ir.select(before, number, number + 1) << shift for number, before in zip(numbers, earlier)]
            bounds = [ir.select(before, key, key - 1) for before in earlier]
            ends = self._search(runs, starts, [ir.minimum(start + (1 << shift), length) for start in starts], bounds)
            for turn, (start, end, before) in enumerate(zip(starts, ends, earlier)):
                counts = (first + turn < others) & (before | key.differs(0))
                rank.set(rank.get() + ir.select(counts, end - start, 0))
        return rank.get()

    def _search(self, runs: Value, starts: list[Value], stops: list[Value], bounds: list[Value]) -> list[Value]:
        """In each run, where the keys that are no greater than its bound end."""
        ends, step = [ir.Variable(start) for start in starts], ir.Variable(1 << ir.parameter("run_shift", U32))
        before = ir.advance(runs, -1, self.dtype)
        # Each turn ends with the next one's loads. Within a turn, the compiler would wait for each before the next.
        found = [ir.Variable(ir.load(before, stop, self.dtype.raw)) for stop in stops]
        probes = [ir.Variable(stop) for stop in stops]
        with ir.repeat():
            for end, probe, bits, bound in zip(ends, probes, found, bounds):
                end.set(ir.select(self._key(bits.get()) <= bound, probe.get(), end.get()))
            step.set(step.get() >> 1)
            ir.leave_if(step.get().equal(0))
            for end, probe, bits, stop in zip(ends, probes, found, stops):
                probe.set(ir.minimum(end.get() + step.get(), stop))
                bits.set(ir.load(before, probe.get(), self.dtype.raw))
        return [end.get() for end in ends]


def plan_ranked(sort: Sort, shape: Shape) -> Schedule:
    """Any sort of rows that are longer than the shape's one row, whose capacity is a power of two."""
    rows, companions = sort.rows, sort.indices or sort.sorted_payload
    runs, scratch = _dense(sort.keys.dtype, rows, 0)
    strips, first = {"runs": runs, "values": sort.values or runs}, sort._replace(values=runs)
    if companions:
        carried, scratch = _dense(companions.dtype, rows, scratch)
        strips.update(run_companions=carried, companions=companions)
        first = first._replace(indices=carried) if sort.indices else first._replace(sorted_payload=carried)
    run_count, pieces = ceil_divide(rows.length, shape.block.capacity), ceil_divide(rows.length, RANK_THREADS)
    searches = 1 if run_count <= 3 else MOST_SEARCHES
    companion = companions.dtype.raw if companions else None
    spec = RankMerge(
        runs.dtype, sort.descending, sort.values is not None, companion, searches, RANK_THREADS, Numbering.of(rows)
    )
    given = {
        **arguments(strips, rows),
        **Piece.arguments(pieces),
        "run_shift": (shape.block.capacity.bit_length() - 1,),
    }
    merge = Launch(spec, pieces * rows.count, given, detail=f"{run_count} runs at once")
    return Schedule((sort_pieces(first, shape, rows.length), merge), scratch)


def _dense(dtype: DType, rows: Rows, start: int) -> tuple[Strip, int]:
    """Rows in scratch from byte `start`, and where they end."""
    *strides, size = accumulate(rows.extents, mul, initial=rows.length)
    return Strip(dtype, Address(SCRATCH, start), 1, tuple(strides)), round_up(start + size * dtype.bytes, ALIGNMENT)
