"""A sample sort in two or three launches, for rows of up to a few dozen blocks.

The blocks are sorted into *runs*, and samples of those give the splitters that end the *buckets*. Then a group gathers
each bucket's parts from the runs and sorts them.

Equal keys count in the order of their positions, so a bucket has less than `spacing` keys a run more than its samples
stand for, however the keys cluster or tie. It always fits a group, and a stable sort stays stable.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lanewise import ir
from lanewise.core.dtypes import S32, U32, U64, DType
from lanewise.core.integers import ceil_divide, ceil_power_of_two
from lanewise.core.traits import Traits
from lanewise.ir import Entry, Launch, Operand, Schedule, Value
from lanewise.kernels.sort.keys import word_for
from lanewise.kernels.sort.problem import Sort
from lanewise.kernels.sort.rows.hook import Stretch
from lanewise.kernels.sort.rows.kernel import Sorting
from lanewise.kernels.sort.rows.launches import Shape, arguments, operands, scalar_sorting, sort_pieces
from lanewise.kernels.sort.rows.sources import Numbering, Piece, Source, Visit, Walk, element_at
from lanewise.kernels.sort.rows.splitters import COUNT_BITS, FindSplitters, Sampling
from lanewise.kernels.sort.rows.tile import Tile
from lanewise.kernels.sort.scratch import Scratch
from lanewise.kernels.sort.teams import running_sum

LEAST_RUNS = 4  # fewer share the kernels of this many
WIDEST_SPACING = 256
MOST_SAMPLES = 2048  # of a row, unless its buckets would then be less than half full
PROBES = 16  # of one round of a search in global memory, whose time is that of a single load
FINDER_DEPTH = 4  # 2^16 keys take 10.7 us on an H100, and 11.1 with 8


class _Bucket(Source):
    """A group's bucket. Its inputs are parts of the runs laid end to end, and its outputs follow earlier buckets'."""

    def __init__(self, spec: BucketSort, earlier_groups: Operand) -> None:
        self._spec, self._piece = spec, Piece(spec.numbering, 1, "buckets", earlier_groups)
        runs, word = spec.sampling.runs, spec.sampling.word
        cuts, self._splitters = ir.shared_memory(2 * runs * U32.bytes), ir.shared_memory(2 * word.bytes)
        self._find_cuts(cuts)
        ir.barrier()
        run = ir.thread_index() & runs - 1
        low, high = ir.load(cuts, run, U32), ir.load(cuts, run + runs, U32)
        before, self._length = running_sum(high - low, runs)
        _, self._start = running_sum(low - self._run_start(run), runs)
        self._parts = ir.shared_memory(2 * runs * U32.bytes)  # where each part starts, then how far on it is in the row
        with ir.when(ir.thread_index() < runs):
            ir.store(self._parts, run, before)
            ir.store(self._parts, run + runs, low - before)
        ir.barrier()

    def _find_cuts(self, cuts: Value) -> None:
        """A few threads for each end of each part search the keys between two samples."""
        sampling, thread = self._spec.sampling, ir.thread_index()
        team = min(self._spec.sorting.threads // (2 * sampling.runs), PROBES, ir.traits().warp_size)
        end, member = thread // team & 2 * sampling.runs - 1, thread & team - 1
        run, side = end & sampling.runs - 1, end // sampling.runs
        start, stop, bucket = self._run_start(run), self._run_start(run + 1), self._piece.start.to(U32) + side
        has_splitter = bucket.differs(0) & (bucket < ir.parameter("bucket_count", U64).to(U32))
        entry = self._await_entry(sampling.entries_of(self._piece.row, bucket - 1), run, has_splitter)
        after, cut = (entry >> COUNT_BITS) * sampling.spacing, start + entry % (1 << COUNT_BITS) * sampling.spacing
        splitter, reach = self._key_before(after, has_splitter), sampling.spacing
        while reach > 1:
            step, count = max(reach // PROBES, 1), ir.constant(0, U32)
            for first in range(0, reach // step, team):
                probe = cut + (first + member + 1) * step
                exists = has_splitter & (probe <= stop) & (first + member + 1 < reach // step)
                key = self._key_before(probe, exists)
                count += (exists & ((key < splitter) | (key.equal(splitter) & (probe <= after)))).to(U32)
            cut, reach = cut + running_sum(count, team)[1] * step, step
        with ir.when(member.equal(0) & (thread < 2 * sampling.runs * team)):
            ir.store(cuts, end, ir.select(has_splitter, cut, ir.select(side.equal(0), start, stop)))
            ir.store(self._splitters, side, splitter, mask=run.equal(0))

    def _await_entry(self, entries: Value, run: Value, exists: Value) -> Value:
        if not self._spec.finder:
            return ir.load(entries, run, U32, mask=exists)
        entry = ir.Variable(ir.constant(0, U32))
        with ir.when(exists), ir.repeat():
            entry.set(ir.load(entries, run, U32, coherent=True))
            ir.leave_if(entry.get().differs(0))
        return entry.get()

    def _run_start(self, run: Value) -> Value:
        return ir.minimum(
            run * self._spec.sampling.run_length, ir.parameter("length", self._spec.numbering.dtype).to(U32)
        )

    def _key_before(self, position: Value, exists: Value) -> Value:
        sorting = self._spec.sorting
        dtype = sorting.keys.dtype
        bits = ir.load(
            self._spec.numbering.origin("keys", dtype, self._piece.row), position - 1, dtype.raw, mask=exists
        )
        return sorting.key(bits.to(word_for(dtype)))

    def origin(self, name: str, walk: Walk, row: Value, later: int) -> Value:
        return self._spec.numbering.origin(name, walk.dtype, self._piece.row)

    def length(self, row: Value, later: int) -> Value:
        return self._length

    def stretch(self, dtype: DType) -> Stretch:
        earlier = ir.load(self._splitters, 0, word_for(dtype))
        return Stretch(self._piece.start.to(U32), self._start.to(U64), self._length, earlier)

    def element(self, name: str, walk: Walk, visit: Visit) -> tuple[Value, int]:
        if name not in ("keys", "payload"):
            return super().element(name, walk, visit._replace(position=visit.position + self._start))
        position, part, runs = visit.position + visit.further, self._parts, self._spec.sampling.runs
        for step in (runs >> level for level in range(1, runs.bit_length())):
            part = ir.select(ir.load(part, step, U32) <= position, ir.advance(part, step, U32), part)
        origin = self.origin(name, walk, visit.row, 0)
        return element_at(name, walk, origin, position + ir.load(part, runs, U32)), 0


@dataclass(frozen=True)
class BucketSort:
    """With a `finder`, the launch's first groups find the splitters while the others wait for them."""

    sorting: Sorting
    sampling: Sampling
    numbering: Numbering
    resident_blocks: int
    finder: FindSplitters | None
    holds_stretches = True

    def build(self, traits: Traits) -> ir.Kernel:
        sorting = self.sorting
        with ir.building("bucket_sort", traits, sorting.threads, self.resident_blocks) as builder:
            finders = ir.parameter("finder_groups", U32) if self.finder else 0
            if self.finder:
                with ir.when(ir.block_index() < finders):
                    self.finder.run()
            with ir.when(ir.block_index() >= finders if self.finder else None):
                tile = Tile(sorting.block, sorting.threads, _Bucket(self, finders))
                sorting.run([tile], [ir.shared_memory(size) for size in sorting.shelf_sizes])
        return builder.finish()


def plan_buckets(sort: Sort, run: Shape, bucket: Shape, waits: bool = False) -> Schedule:
    """Any sort of rows of 2 to `lanes` runs. If groups may wait for earlier ones, `waits` saves a launch.

    Both shapes have one row, whose capacity is a power of two, and a bucket's has two threads for each run.
    """
    rows, capacity, numbering = sort.rows, bucket.block.capacity, Numbering.of(sort.rows)
    run_count = ceil_divide(rows.length, run.block.capacity)
    sampling = _sampling(word_for(sort.keys.dtype), run_count, run.block.capacity, capacity)
    spacing, finder = sampling.spacing, FindSplitters(sampling, bucket.threads, FINDER_DEPTH)
    quota, samples = (capacity - run_count * (spacing - 1)) // spacing, rows.length // spacing
    buckets, finders = samples // quota + 1, ceil_divide(samples, finder.share)
    scratch = Scratch()
    first, last = _through_scratch(sort, scratch)
    shared: dict[str, Sequence[Entry]] = {
        "samples": (scratch.take(rows.count * sampling.runs * sampling.per_run * sampling.word.bytes),),
        "table": (scratch.take(rows.count * buckets * sampling.runs * U32.bytes),),
        "clearing": (ceil_divide(buckets * sampling.runs, run_count), buckets * sampling.runs),
        "sample_counts": (samples, quota),
        "quota_reciprocal": (ceil_divide(1 << 32, quota),),
        "bucket_count": (buckets,),
        "finder_groups": (finders * rows.count,),
        **Piece.arguments(finders, "finders"),
        **Piece.arguments(buckets, "buckets"),
    }
    into_runs, given = (
        sort_pieces(first, run, rows.length, hook=sampling),
        {**arguments(operands(last), rows), **shared},
    )
    spec = BucketSort(
        scalar_sorting(last, bucket), sampling, numbering, bucket.resident_blocks, finder if waits else None
    )
    launches = (
        into_runs._replace(arguments={**into_runs.arguments, **shared}),
        *([] if waits else [Launch(finder, finders * rows.count, given, detail=f"{samples} samples a row")]),
        Launch(spec, (buckets + finders * waits) * rows.count, given, detail=f"{buckets} buckets a row"),
    )
    return Schedule(launches, scratch.size)


def _sampling(word: DType, run_count: int, run_length: int, capacity: int) -> Sampling:
    """A quarter or a half of a bucket's room is kept for the keys between samples."""
    runs = max(ceil_power_of_two(run_count), LEAST_RUNS)
    spacing = min(max(capacity // (4 * runs), runs * run_length // MOST_SAMPLES), capacity // (2 * runs))
    return Sampling(word, runs, run_length, min(spacing, WIDEST_SPACING))


def _through_scratch(sort: Sort, scratch: Scratch) -> tuple[Sort, Sort]:
    """The sort into runs, and the sort out of them, for which indices are a payload."""
    runs = scratch.dense(sort.keys.dtype, sort.rows)
    first, last = sort._replace(values=runs), sort._replace(keys=runs)
    if sort.is_stable:
        carried = scratch.dense(sort.payload.dtype if sort.payload else S32, sort.rows)
        first = first._replace(sorted_payload=carried) if sort.payload else first._replace(indices=carried)
        last = last._replace(payload=carried, sorted_payload=sort.indices or sort.sorted_payload, indices=None)
    return first, last
