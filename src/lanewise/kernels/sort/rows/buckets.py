"""A sample sort in two or three launches, for rows of up to a few dozen blocks.

The blocks are sorted into *runs*. Every `spacing`-th key of each run is a sample, and finds out by binary searches
where it would cut every run, and so how many samples come before it. Every `quota`-th sample in that order ends a
*bucket*. Then a group gathers each bucket's parts from the runs and sorts them.

Equal keys count in the order of their positions, so a bucket has less than `spacing` keys a run more than its samples
stand for, however the keys cluster or tie. It always fits a group, and a stable sort stays stable.
"""

from __future__ import annotations

from dataclasses import dataclass

from lanewise import ir
from lanewise.core.dtypes import POINTER, S32, S64, U32, U64, DType
from lanewise.core.integers import ceil_divide, ceil_power_of_two
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Operand, Schedule, Value
from lanewise.kernels.sort.keys import to_key, to_stable_key, word_for
from lanewise.kernels.sort.problem import Sort
from lanewise.kernels.sort.rows.hook import Stretch
from lanewise.kernels.sort.rows.kernel import Sorting
from lanewise.kernels.sort.rows.launches import Shape, arguments, operands, scalar_sorting, sort_pieces
from lanewise.kernels.sort.rows.sources import Numbering, Piece, Source, Visit, Walk, element_at
from lanewise.kernels.sort.rows.tile import Tile
from lanewise.kernels.sort.scratch import Scratch
from lanewise.kernels.sort.teams import running_sum

LEAST_TEAM = 4  # fewer runs share the kernels of this many
WIDEST_SPACING = 256


@dataclass(frozen=True)
class CutRuns:
    """A team of threads for each sample, one thread a run. Row `b` of the table gets the cuts before bucket `b`."""

    dtype: DType
    descending: bool
    is_stable: bool
    team: int
    threads: int
    numbering: Numbering

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("cut_runs", traits, self.threads) as builder:
            self.run()
        return builder.finish()

    def run(self) -> None:
        piece, run = Piece(self.numbering, self.threads // self.team), ir.thread_index() & self.team - 1
        spacing, quota, samples = ir.parameters("sampling", U32, 3)
        runs, sample = self.numbering.origin("keys", self.dtype, piece.row), piece.start.to(U32)
        sample += ir.thread_index() // self.team
        after = ir.minimum(sample + 1, samples) * spacing
        start, stop = _run_bounds(run, self.numbering)
        key, ties_count = self._key(runs, after), start < after
        stop = ir.select(ties_count, ir.minimum(stop, after), stop)
        cut, step = ir.Variable(start), ir.Variable(ir.parameter("run_length", U32))

        def search(finest: Value | int) -> None:
            with ir.repeat():
                ir.leave_if(step.get() < finest)
                probe = ir.minimum(cut.get() + step.get(), stop)
                other = self._key(runs, probe)
                cut.set(ir.select((other < key) | (other.equal(key) & ties_count), probe, cut.get()))
                step.set(step.get() >> 1)

        search(spacing)
        _, number = running_sum((cut.get() - start) // spacing, self.team)
        with ir.when((sample < samples) & (number % quota).equal(0)):
            search(1)
            bucket = piece.row.to(S64) * ir.parameter("buckets", U32, 3).to(S64) + (number // quota).to(S64)
            ir.store(ir.advance(ir.parameter("cuts", POINTER), bucket * self.team, U32), run, cut.get())

    def _key(self, runs: Value, after: Value) -> Value:
        """The key just before a position."""
        bits = ir.load(runs, after - 1, self.dtype.raw).to(word_for(self.dtype))
        return (to_stable_key if self.is_stable else to_key)(bits, self.dtype, self.descending)


def _run_bounds(run: Value, numbering: Numbering) -> tuple[Value, Value]:
    size, length = ir.parameter("run_length", U32), ir.parameter("length", numbering.dtype).to(U32)
    return ir.minimum(run * size, length), ir.minimum((run + 1) * size, length)


class _Bucket(Source):
    """A group's bucket. Its inputs are parts of the runs laid end to end, and its outputs follow earlier buckets'."""

    def __init__(self, numbering: Numbering, team: int, earlier_groups: Operand) -> None:
        self._numbering, self._team, self._piece = numbering, team, Piece(numbering, 1, "buckets", earlier_groups)
        run, bucket = ir.thread_index() & team - 1, self._piece.start.to(U32)
        cuts = ir.advance(ir.parameter("cuts", POINTER), (ir.group_index() - earlier_groups).to(S64) * team, U32)
        start, stop = _run_bounds(run, numbering)
        has_earlier, has_later = bucket.differs(0), bucket + 1 < ir.parameter("buckets", U32, 3)
        low = ir.select(has_earlier, ir.load(cuts, run, U32, mask=has_earlier), start)
        high = ir.select(has_later, ir.load(cuts, run + team, U32, mask=has_later), stop)
        self._cut, self._follows_keys = low, low > start
        before, self._length = running_sum(high - low, team)
        _, self._start = running_sum(low - start, team)
        self._parts = ir.local_memory(2 * team * U32.bytes)  # where each part starts, then how far on it is in the row
        with ir.when(ir.thread_index() < team):
            ir.store(self._parts, run, before)
            ir.store(self._parts, run + team, low - before)
        ir.barrier()

    def origin(self, name: str, walk: Walk, row: Value, later: int) -> Value:
        return self._numbering.origin(name, walk.dtype, self._piece.row)

    def length(self, row: Value, later: int) -> Value:
        return self._length

    def stretch(self, dtype: DType) -> Stretch:
        """The key before the bucket is the greatest of those before its parts."""
        runs = self._numbering.origin("keys", dtype, self._piece.row)
        bits = ir.load(runs, self._cut - 1, dtype.raw, mask=self._follows_keys).to(word_for(dtype))
        earlier = ir.select(self._follows_keys, to_key(bits, dtype), 0)
        for level in range(self._team.bit_length() - 1):
            earlier = ir.maximum(earlier, ir.shuffle_xor(earlier, 1 << level))
        return Stretch(self._piece.start.to(U32), self._start.to(U64), self._length, earlier)

    def element(self, name: str, walk: Walk, visit: Visit) -> tuple[Value, int]:
        if name not in ("keys", "payload"):
            return super().element(name, walk, visit._replace(position=visit.position + self._start))
        position, part = visit.position + visit.further, self._parts
        for step in (self._team >> level for level in range(1, self._team.bit_length())):
            part = ir.select(ir.load(part, step, U32) <= position, ir.advance(part, step, U32), part)
        origin = self.origin(name, walk, visit.row, 0)
        return element_at(name, walk, origin, position + ir.load(part, self._team, U32)), 0


@dataclass(frozen=True)
class BucketSort:
    """With `cutting`, the launch's first groups cut the runs while the others wait for them."""

    sorting: Sorting
    team: int
    numbering: Numbering
    resident_groups: int
    cutting: CutRuns | None
    holds_stretches = True

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("bucket_sort", traits, self.sorting.threads, self.resident_groups) as builder:
            if self.cutting:
                self._cut_or_sort(self.cutting)
            else:
                self._sort(0)
        return builder.finish()

    def _cut_or_sort(self, cutting: CutRuns) -> None:
        cutters, finished = ir.parameter("cutters", U32), ir.parameter("counter", POINTER)
        with ir.when(ir.group_index() < cutters):
            cutting.run()
            ir.fence()
            ir.barrier()
            with ir.when(ir.thread_index().equal(0)):
                ir.fence()
                ir.atomic("add", finished, 0, ir.constant(1, U32))
        with ir.when(ir.group_index() >= cutters):
            with ir.when(ir.thread_index().equal(0)):
                with ir.repeat():
                    ir.leave_if(ir.load(finished, 0, U32, coherent=True).equal(cutters))
                ir.fence()
            ir.barrier()
            self._sort(cutters)

    def _sort(self, earlier_groups: Operand) -> None:
        sorting = self.sorting
        tile = Tile(sorting.block, sorting.threads, _Bucket(self.numbering, self.team, earlier_groups))
        sorting.run([tile], [ir.local_memory(size) for size in sorting.shelf_sizes])


def plan_buckets(sort: Sort, shape: Shape, slack: int = 4, waits: bool = False) -> Schedule:
    """Any sort of rows of 2 to `lanes` blocks. The shape has one row, whose capacity is a power of two.

    One part in `slack` of a bucket's room is kept for the keys between samples. If groups may wait for earlier ones,
    `waits` saves a launch.
    """
    rows, size, numbering = sort.rows, shape.block.capacity, Numbering.of(sort.rows)
    run_count = ceil_divide(rows.length, size)
    team = max(ceil_power_of_two(run_count), LEAST_TEAM)
    spacing = max(min(size // (slack * team), WIDEST_SPACING), 1)
    quota, samples = (size - run_count * (spacing - 1)) // spacing, rows.length // spacing
    buckets, pieces = samples // quota + 1, ceil_divide(samples * team, shape.threads)
    scratch = Scratch()
    first, last = _through_scratch(sort, scratch)
    cuts, counter = scratch.take(rows.count * buckets * team * U32.bytes), scratch.take(U32.bytes)
    given = {
        **arguments(operands(last), rows),
        **Piece.arguments(pieces),
        **Piece.arguments(buckets, "buckets"),
        "cuts": (cuts,),
        "sampling": (spacing, quota, samples),
        "run_length": (size,),
        "cutters": (pieces * rows.count,),
        "counter": (counter,),
    }
    cutting = CutRuns(sort.keys.dtype, sort.descending, sort.is_stable, team, shape.threads, numbering)
    finishing = BucketSort(
        scalar_sorting(last, shape), team, numbering, shape.resident_groups, cutting if waits else None
    )
    launches = (
        sort_pieces(first, shape, rows.length, counter=counter if waits else None),
        *([] if waits else [Launch(cutting, pieces * rows.count, given, detail=f"{samples} samples a row")]),
        Launch(finishing, (buckets + pieces * waits) * rows.count, given, detail=f"{buckets} buckets a row"),
    )
    return Schedule(launches, scratch.size)


def _through_scratch(sort: Sort, scratch: Scratch) -> tuple[Sort, Sort]:
    """The sort into runs, and the sort out of them, for which indices are a payload."""
    runs = scratch.dense(sort.keys.dtype, sort.rows)
    first, last = sort._replace(values=runs), sort._replace(keys=runs)
    if sort.is_stable:
        carried = scratch.dense(sort.payload.dtype if sort.payload else S32, sort.rows)
        first = first._replace(sorted_payload=carried) if sort.payload else first._replace(indices=carried)
        last = last._replace(payload=carried, sorted_payload=sort.indices or sort.sorted_payload, indices=None)
    return first, last
