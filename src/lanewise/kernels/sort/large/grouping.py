"""Sorts a row of integers and finds where its groups start.

A row that one group of threads can hold takes a single launch, with HotSort's hook: the changes of key are found while
the sorted keys are still in registers. In a longer row a key's predecessor may end up with any other group, so the same
steps run over the sorted keys afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64, U32, U64, DType
from lanewise.core.integers import ceil_divide, ceil_power_of_two, floor_power_of_two
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Schedule, Value
from lanewise.kernels.sort.keys import from_key, to_key
from lanewise.kernels.sort.large.addressing import Arguments, Row, open_row, strip_arguments
from lanewise.kernels.sort.large.compaction import HEIGHT, Compactor, Marked, cut_into_spans, existing
from lanewise.kernels.sort.problem import Grouping, Sort
from lanewise.kernels.sort.rows.tile import word_for
from lanewise.kernels.sort.scratch import Scratch
from lanewise.kernels.sort.slabs import Block, Shelf, Slabs

THREADS = 256


def plan_grouping(problem: Grouping, traits: Traits, plan_sort: Callable[[Sort, Traits], Schedule]) -> Schedule:
    sort, is_indexed = problem.sort, problem.group_count is not None
    dtype, length, bounds = sort.keys.dtype, sort.rows.length, (problem.group_count or 0) + 1
    arguments: Arguments = {
        "length": [length],
        "shift": [problem.shift],
        "bounds": [bounds],
        "first_group": [-dtype.limits[0] >> problem.shift],
        "offsets": [problem.offsets.address],
        "run_count": [problem.run_count.address] if problem.run_count else [],
    }
    for name, strip in (("keys", sort.keys), ("values", sort.values), ("indices", sort.indices)):
        arguments |= strip_arguments(name, sort.rows, strip) if strip else {}
    threads = min(THREADS, floor_power_of_two(traits.group_threads))
    fused = SortAndGroup(dtype, sort.indices.dtype if sort.indices else None, is_indexed, threads)
    if max(length, bounds) <= fused.block.capacity and fused.local_bytes <= traits.local_bytes:
        arguments["row_threads"] = [ceil_power_of_two(ceil_divide(length, HEIGHT))]
        return Schedule((Launch(fused, 1, arguments, detail="sort and group in registers"),))
    if is_indexed:
        search = Launch(SearchGroups(dtype, threads), ceil_divide(bounds, threads), arguments)
        return plan_sort(sort, traits).then(Schedule((search,)))
    scratch = Scratch()
    groups, spans = cut_into_spans(sort.rows, threads, scratch, traits)
    launches = tuple(Launch(FindRuns(dtype, threads, writes), groups, arguments | spans) for writes in (False, True))
    return plan_sort(sort, traits).then(Schedule(launches, scratch.size))


def _mark_runs(previous: Value, keys: Sequence[Value], first: Value, stop: Value) -> Marked:
    """Which of a thread's neighbouring keys, at positions from `first`, start a run."""
    shift = ir.parameter("shift", U32).to(previous.dtype)
    changes = [((before ^ key) >> shift).differs(0) for before, key in zip([previous, *keys], keys)]
    changes[0] |= first.equal(0)
    marks = [change & exists for change, exists in zip(changes, existing(first, stop))]

    def write(neighbour: int, run: Value) -> None:
        ir.store(ir.parameter("offsets", POINTER), run, (first + neighbour).to(S64), mask=marks[neighbour])

    return Marked(marks, write)


def _close_runs(runs: Value) -> None:
    with ir.when(ir.thread_index().equal(0)):
        ir.store(ir.parameter("offsets", POINTER), runs, ir.parameter("length", U64))
        ir.store(ir.parameter("run_count", POINTER), 0, runs)


def _search_group(key_at: Callable[[Value], Value], group: Value) -> None:
    """Store how many keys lie before a group. A search spends nothing on keys, and little on empty groups."""
    low, high = ir.Variable(ir.constant(0, U64)), ir.Variable(ir.parameter("length", U64))
    with ir.repeat():
        ir.leave_if(low.get().equal(high.get()))
        middle = (low.get() + high.get()) >> 1
        own_group = key_at(middle).to(U64) >> ir.parameter("shift", U32).to(U64)
        is_before = own_group < group + ir.parameter("first_group", U64)
        low.set(ir.select(is_before, middle + 1, low.get()))
        high.set(ir.select(is_before, high.get(), middle))
    ir.store(ir.parameter("offsets", POINTER), group, low.get())


@dataclass(frozen=True)
class SortAndGroup:
    dtype: DType
    indices: DType | None
    is_indexed: bool  # the offsets, by group
    threads: int

    @property
    def block(self) -> Block:
        return Block(HEIGHT, self.threads)

    @property
    def words(self) -> list[DType]:
        return [word_for(self.dtype), U32] if self.indices else [word_for(self.dtype)]

    @property
    def local_bytes(self) -> int:
        return sum(self.block.shelf_bytes(self.threads, word) for word in self.words) + 1024

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("sort_and_group", traits, self.threads) as builder:
            block, length = self.block, ir.parameter("length", U64).to(U32)
            shelves = [
                Shelf(block, ir.local_memory(block.shelf_bytes(self.threads, word)), word) for word in self.words
            ]
            positions = [ir.thread_index() * HEIGHT + turn for turn in range(HEIGHT)]
            source, word = open_row("keys", self.dtype.raw, []), self.words[0]
            loaded = [source.load(position, position < length).to(word) for position in positions]
            items = [
                (ir.select(position < length, to_key(bits, self.dtype), -1), position)[: len(shelves)]
                for bits, position in zip(loaded, positions)
            ]
            items = Slabs(block, shelves).sort(items, ir.parameter("row_threads", U32))
            for position, item in zip(positions, items):
                open_row("values", self.dtype.raw, []).store(position, from_key(item[0], self.dtype), position < length)
                if self.indices:
                    open_row("indices", self.indices, []).store(position, item[1], position < length)
            self._hook([item[0] for item in items], positions, Row(shelves[0].memory, word))
        return builder.finish()

    def _hook(self, keys: list[Value], positions: list[Value], shared: Row) -> None:
        ir.barrier()
        for position, key in zip(positions, keys):
            shared.store(position, key)
        ir.barrier()
        if self.is_indexed:
            with ir.count(ir.thread_index().to(U64), ir.parameter("bounds", U64), self.threads) as group:
                _search_group(lambda position: shared.load(position.to(U32)), group)
            return
        first = positions[0]
        runs = _mark_runs(shared.load(ir.maximum(first, 1) - 1), keys, first, ir.parameter("length", U64).to(U32))
        _close_runs(runs.write_from(ir.constant(0, U64), self.threads))


@dataclass(frozen=True)
class SearchGroups:
    dtype: DType
    threads: int

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("search_groups", traits, self.threads) as builder:
            group = ir.group_index().to(U64) * self.threads + ir.thread_index().to(U64)
            values = open_row("values", self.dtype.raw, [])
            with ir.when(group < ir.parameter("bounds", U64)):
                _search_group(lambda position: to_key(values.load(position).to(U64), self.dtype), group)
        return builder.finish()


@dataclass(frozen=True)
class FindRuns:
    """Counts the runs that start in each span of sorted keys, or writes their starts."""

    dtype: DType
    threads: int
    writes: bool

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("write_runs" if self.writes else "count_runs", traits, self.threads) as builder:
            span, length = Compactor(self.threads), ir.parameter("length", U64)
            if self.writes:
                before, total = span.add_up_counts()
                span.write(length, self._mark, before)
                with ir.when(span.order.equal(0)):
                    _close_runs(total)
            else:
                span.count(length, self._mark)
        return builder.finish()

    def _mark(self, first: Value, stop: Value) -> Marked:
        values, word = open_row("values", self.dtype.raw, []).skip(first), word_for(self.dtype)
        previous = values.load(-1, first.differs(0) & (first < stop)).to(word)
        keys = [values.load(neighbour, exists).to(word) for neighbour, exists in enumerate(existing(first, stop))]
        return _mark_runs(previous, keys, first, stop)
