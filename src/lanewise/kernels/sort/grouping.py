"""Sorts a row of integers on a GPU, and finds where its high bits change.

The kernel that finishes the sort runs the hook, if its groups hold stretches of the sorted row. A radix pass's do not:
a tile's keys go to 256 places, each after a key of some other tile, so a mark made there needs a second look. On an
H100, making those marks alone adds 14 us to a sort of 2^24 keys with 256 runs, and 160 if every key is a run. Reading
the sorted keys once more for the hook and listing the runs adds 35 and 90 us in all, and a search for 257 bounds 11.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from lanewise import ir
from lanewise.core.dtypes import POINTER, U16, U32, U64
from lanewise.core.integers import ceil_divide, floor_power_of_two
from lanewise.core.traits import Traits
from lanewise.ir import Entry, Launch, Schedule, Value
from lanewise.kernels.sort.keys import to_key, word_for
from lanewise.kernels.sort.large.together import prefix_sums
from lanewise.kernels.sort.problem import Grouping
from lanewise.kernels.sort.rows.buckets import BucketSort
from lanewise.kernels.sort.rows.hook import KeyChanges, Stretch, close_runs, keys_before, list_runs
from lanewise.kernels.sort.rows.kernel import RowSort
from lanewise.kernels.sort.rows.launches import Shape, arguments, walk_for
from lanewise.kernels.sort.rows.sources import Numbering, Piece, Walk, element_at
from lanewise.kernels.sort.rows.tile import Tile
from lanewise.kernels.sort.scratch import Scratch
from lanewise.kernels.sort.slabs import Block, Shelf

THREADS = 128
LISTING_GROUPS, SEARCHING_THREADS = 16, 1024  # a processor
# All bounds may fall to one group, whose threads then search this many each.
MOST_BOUNDS_A_THREAD = 16


def plan_grouping(problem: Grouping, sorted_by: Schedule, traits: Traits) -> Schedule:
    """Extend the schedule of the problem's sort."""
    bounds, last = (problem.group_count or 0) + 1, sorted_by.launches[-1]
    spec = last.spec
    if not (
        isinstance(spec, RowSort | BucketSort)
        and spec.holds_stretches
        and bounds <= MOST_BOUNDS_A_THREAD * spec.sorting.threads
    ):
        return sorted_by.then(_plan_afterwards(problem, bounds, traits))
    hook = KeyChanges(is_indexed=problem.group_count is not None, is_alone=isinstance(spec, RowSort))
    hooked = last._replace(
        spec=replace(spec, sorting=replace(spec.sorting, hook=hook)),
        arguments={**last.arguments, **_arguments(problem, bounds)},
        detail=f"{last.detail}, with the key-change hook",
    )
    if hook.is_indexed or hook.is_alone:
        return Schedule((*sorted_by.launches[:-1], hooked), sorted_by.scratch_bytes)
    scratch, (stretches,) = Scratch(), last.arguments["bucket_count"]
    assert isinstance(stretches, int)
    scratch.take(sorted_by.scratch_bytes)
    return Schedule(sorted_by.launches[:-1]).then(_listed(hooked, spec.sorting.block, stretches, scratch, traits))


def _plan_afterwards(problem: Grouping, bounds: int, traits: Traits) -> Schedule:
    rows, values = problem.sort.rows, problem.sort.values
    assert values
    threads, word = min(THREADS, floor_power_of_two(traits.block_threads)), word_for(values.dtype)
    given = {**arguments({"values": values}, rows), **_arguments(problem, bounds)}
    if problem.group_count is not None:
        has_room = traits.has_shuffles and bounds * traits.warp_size <= SEARCHING_THREADS * traits.processors
        search = SearchBounds(
            Walk(values.dtype, is_dense=values.step == 1), threads, traits.warp_size if has_room else 1
        )
        return Schedule((Launch(search, ceil_divide(bounds * search.team, threads), given, detail="a search a bound"),))
    block = Block(128 // word.bytes, threads, ir.VECTOR_BYTES // word.bytes)
    spec = MarkRuns(block, walk_for(values, rows.length, Shape(block, threads)), Numbering.of(rows))
    stretches = ceil_divide(rows.length, block.capacity)
    marking = Launch(spec, stretches, {**given, **Piece.arguments(stretches)}, detail="mark the runs")
    return _listed(marking, block, stretches, Scratch(), traits)


def _listed(marking: Launch, block: Block, stretches: int, scratch: Scratch, traits: Traits) -> Schedule:
    """A launch that marks runs, and the one that lists them."""
    share = ceil_divide(stretches, LISTING_GROUPS * traits.processors)
    given = {
        **marking.arguments,
        "marks": (scratch.take(stretches * block.row_threads * U32.bytes),),
        "run_counts": (scratch.take(stretches * U32.bytes),),
        "stretch_starts": (scratch.take(stretches * U64.bytes),),
        "stretches": (stretches, share),
    }
    listing = Launch(ListRuns(block.row_threads, block.height), ceil_divide(stretches, share), given)
    return Schedule((marking._replace(arguments=given), listing), scratch.size)


def _arguments(problem: Grouping, bounds: int) -> dict[str, Sequence[Entry]]:
    return {
        "key_count": (problem.sort.rows.length,),
        "shift": (problem.shift,),
        "bounds": (bounds,),
        "zero_high_bits": (-problem.sort.keys.dtype.limits[0] >> problem.shift,),
        "offsets": (problem.offsets.address,),
        "run_count": (problem.run_count.address,) if problem.run_count else (),
    }


def _sorted_key(values: Walk, position: Value) -> Value:
    bits = ir.load(element_at("values", values, ir.parameter("values", POINTER), position), 0, values.dtype.raw)
    return to_key(bits.to(word_for(values.dtype)), values.dtype)


@dataclass(frozen=True)
class SearchBounds:
    values: Walk
    threads: int
    team: int  # the threads of one search

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("search_bounds", traits, self.threads) as builder:
            bound = (ir.block_index().to(U64) * self.threads + ir.thread_index().to(U64)) // self.team
            with ir.when(bound < ir.parameter("bounds", U64)):
                key_at = partial(_sorted_key, self.values)
                position = keys_before(bound, ir.parameter("key_count", U64), key_at, self.team)
                ir.store(
                    ir.parameter("offsets", POINTER), bound, position, mask=(ir.thread_index() % self.team).equal(0)
                )
        return builder.finish()


@dataclass(frozen=True)
class MarkRuns:
    """The hook alone, on keys that are sorted already."""

    block: Block
    values: Walk
    numbering: Numbering

    def build(self, traits: Traits) -> ir.Kernel:
        block, threads, dtype = self.block, self.block.row_threads, self.values.dtype
        with ir.building("mark_runs", traits, threads) as builder:
            piece, word, zero = Piece(self.numbering, block.capacity), word_for(dtype), ir.constant(0, U32)
            shelf = Shelf(block, ir.shared_memory(block.shelf_bytes(threads, word)), word)
            earlier = _sorted_key(self.values, ir.maximum(piece.start, 1) - 1)
            elements = Tile(block, threads, piece).deal(shelf, "values", self.values, 0, in_order=True)
            KeyChanges(is_indexed=False, is_alone=False).run(
                Stretch(ir.block_index(), piece.start.to(U64), piece.length(zero, 0), earlier),
                threads,
                [to_key(bits, dtype) for bits in elements],
                lambda position: to_key(shelf.look_up(zero, block.place_of(position)), dtype),
                shelf.memory,
            )
        return builder.finish()


@dataclass(frozen=True)
class ListRuns:
    """Each group lists the marks of some neighbouring stretches."""

    threads: int
    height: int

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("list_runs", traits, self.threads) as builder:
            (stretches, share), counts = ir.parameters("stretches", U32, 2), ir.parameter("run_counts", POINTER)
            first, thread = ir.block_index() * share, ir.thread_index()
            run, stop = ir.Variable(ir.constant(0, U64)), ir.minimum(first + share, stretches)
            with ir.count(thread, first, self.threads) as number:
                run.set(run.get() + ir.load(counts, number, U32).to(U64))
            run.set(prefix_sums(run.get(), self.threads)[1])
            memory = ir.shared_memory(self.threads * self.height * U16.bytes)
            with ir.count(first, stop) as number, ir.when(ir.load(counts, number, U32).differs(0)):
                marks = ir.load(ir.parameter("marks", POINTER), number.to(U64) * self.threads + thread.to(U64), U32)
                start = ir.load(ir.parameter("stretch_starts", POINTER), number, U64)
                run.set(list_runs(marks, self.threads, self.height, start, run.get(), memory))
            with ir.when(stop.equal(stretches)):
                close_runs(run.get())
        return builder.finish()
