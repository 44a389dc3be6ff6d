"""Rows and segments that all threads share: a sample sort, which passes over memory twice whatever the length.

1. Splitters are drawn from a sample of the row.
2. Each *chunk* of the row becomes words, and is partitioned by all the splitters while it is in cache.
3. Each *bucket* collects its piece of every chunk, and is sorted by one thread.

`splitting` has the first two steps.
"""

from __future__ import annotations

from dataclasses import dataclass

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64
from lanewise.core.integers import ceil_divide, ceil_power_of_two, floor_power_of_two
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Operand, Value
from lanewise.kernels.sort.cpu.grouping import RunMarks
from lanewise.kernels.sort.cpu.lookahead import prefetch_bytes
from lanewise.kernels.sort.cpu.loops import first_where, number
from lanewise.kernels.sort.cpu.operands import GROUPS_PER_PROCESSOR, Arguments, Operands, Row, sort_arguments
from lanewise.kernels.sort.cpu.quicksort import heapsort, quicksort, quicksort_arguments
from lanewise.kernels.sort.cpu.segments import segment_arguments
from lanewise.kernels.sort.cpu.splitting import SAMPLES_PER_BUCKET, DrawSplitters, Span, SplitChunks
from lanewise.kernels.sort.cpu.words import Buffer, copy
from lanewise.kernels.sort.cpu.workspace import global_work, result_planes, scratch_budget, take_planes, work_arguments
from lanewise.kernels.sort.keys import Key
from lanewise.kernels.sort.problem import CACHED_LENGTH, Sort
from lanewise.kernels.sort.scratch import Scratch

# From here on threads share a row, unless each has several to itself. With 4-byte words that just breaks even.
SHARED_LENGTH = CACHED_LENGTH + 1
ROWS_PER_PROCESSOR = 4
CACHED_BYTES = 1 << 18  # of words, in a chunk or a bucket
MOST_BUCKETS = 256  # with more, a chunk's pieces would be a few cache lines each
LEAST_BUCKET_KEYS = 4096
# A thread's scratch holds this many average buckets. By chance, one bucket in 10^12 is larger.
BUCKET_ROOM = 4
PREFETCHED_PIECE_BYTES = 1024  # by then the hardware has noticed the stream


class _Bucket:
    """Its words where they lie, as one array."""

    def __init__(self, span: Span, bucket: Value) -> None:
        self._span, self._bucket = span, bucket
        self._starts = ir.dynamic_shared_memory()  # of each chunk's piece, in the bucket
        before, size = ir.Variable(span.start), ir.Variable(number(0))
        with ir.count(0, span.chunks) as chunk:
            ir.store(self._starts, chunk, size.get())
            before.set(before.get() + ir.load(span.bounds(chunk), bucket, S64))
            size.set(size.get() + span.piece(chunk, bucket)[1])
        self.rank, self.size = before.get(), size.get()

    def collect(self, work: Buffer) -> None:
        with ir.count(0, self._span.chunks) as chunk:
            later, later_size = self._span.piece(ir.minimum(chunk + 2, self._span.chunks - 1), self._bucket)
            for plane in later.planes:
                prefetch_bytes(plane, ir.minimum(later_size * work.words.word.bytes, PREFETCHED_PIECE_BYTES))
            piece, size = self._span.piece(chunk, self._bucket)
            copy(piece, work.at(self._start(chunk)), size)

    def load(self, position: Operand) -> Key:
        return self._at(position).load(0)

    def store(self, position: Operand, key: Key) -> None:
        self._at(position).store(0, key)

    def _at(self, position: Operand) -> Buffer:
        chunk = first_where(1, self._span.chunks, lambda chunk: self._start(chunk) > position) - 1
        return self._span.piece(chunk, self._bucket)[0].at(position - self._start(chunk))

    def _start(self, chunk: Value) -> Value:
        return ir.load(self._starts, chunk, S64)


@dataclass(frozen=True)
class SortBuckets:
    """Groups claim one bucket after another, so that scratch is needed for each thread and not for each bucket."""

    operands: Operands
    marks_runs: bool

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("sort_buckets", traits) as builder, ir.repeat():
            part = ir.atomic("add", ir.parameter("claimed_parts", POINTER), 0, number(1))
            ir.leave_if(part >= ir.parameter("parts", S64))
            span, bucket = Span.with_part(self.operands.words, part)
            with ir.when(bucket < span.buckets):
                self._sort(span, bucket)
        return builder.finish()

    def _sort(self, span: Span, place: Value) -> None:
        words, row, bucket = self.operands.words, Row(self.operands, span.digits), _Bucket(span, place)
        rank, wanted = bucket.rank, ir.minimum(bucket.size, ir.parameter("wanted", S64) - bucket.rank)
        marks = RunMarks(words.element, place, rank) if self.marks_runs else None
        fits = bucket.size <= ir.parameter("capacity", S64)
        with ir.when((wanted > 0) & fits):
            work, results = global_work(words, span.digits, rank), [line.at(rank) for line in row.results]
            bucket.collect(work)
            quicksort(
                work,
                bucket.size,
                wanted,
                lambda at, key: row.write(rank + at, key),
                results,
                marks.add if marks else None,
            )
        with ir.when((wanted > 0) & ~fits):
            heapsort(bucket, bucket.size)
            with ir.count(0, wanted) as position:
                row.write(rank + position, bucket.load(position))
        if marks:
            marks.finish(bucket.size)


def suits_long_rows(problem: Sort, traits: Traits) -> bool:
    """Threads would else be idle, and the words fit the scratch. Of a plain sort of narrow keys they may not."""
    rows, words = problem.rows, Operands.of(problem, traits).words
    is_affordable = rows.count * rows.length * words.bytes * 26 // 25 <= scratch_budget(problem)
    return rows.length >= SHARED_LENGTH and rows.count < ROWS_PER_PROCESSOR * traits.processors and is_affordable


def long_segment_length(problem: Sort, traits: Traits) -> int:
    return max(SHARED_LENGTH, problem.rows.length // (ROWS_PER_PROCESSOR * traits.processors))


class LongRows:
    """The plan. With segments it is for the long ones alone, each of which holds a multiple of their least length."""

    def __init__(self, problem: Sort, wanted: int, scratch: Scratch, traits: Traits) -> None:
        self._operands, self._segments = Operands.of(problem, traits), problem.segments
        words, (rows, length) = self._operands.words, (problem.rows.count, problem.rows.length)
        chunks = max(ceil_divide(length * words.bytes, CACHED_BYTES), GROUPS_PER_PROCESSOR * traits.processors // rows)
        self._chunk_keys = ceil_divide(length, max(min(chunks, length // LEAST_BUCKET_KEYS), 2))
        self._chunks = ceil_divide(length, self._chunk_keys)
        self.buckets = min(floor_power_of_two(self._chunks), MOST_BUCKETS)
        least = max(long_segment_length(problem, traits), self._chunk_keys + 1)
        self._slots = ceil_divide(length, least) if problem.segments else rows
        self._parts = self._slots + self._chunks if problem.segments else rows * self._chunks
        self._work = 8 * rows * length * words.bytes
        self.arguments = {
            **sort_arguments(problem, words),
            **quicksort_arguments(words),
            **(segment_arguments(problem.segments, least) if problem.segments else {}),
            **self._tables(rows * length, scratch),
            "slot_keys": [0 if problem.segments else length],
            "wanted": [wanted],
            "last_cut": [ceil_power_of_two(self.buckets * wanted * 5 // (4 * length) + 2)],
        }
        results = result_planes(problem, words, wanted)
        self._threads, capacity = traits.processors, length
        if spilled := (words.planes - len(results)) * words.word.bytes:
            # A segment's buckets are a power of two, which may be half its chunks.
            average = max(ceil_divide(length, self.buckets), 2 * self._chunk_keys if problem.segments else 0)
            capacity = min(BUCKET_ROOM * average, length)
            affordable = (scratch_budget(problem) - scratch.size) // (capacity * spilled)
            self._threads = max(min(self._threads, rows * self.buckets, affordable), 1)
        self.arguments |= work_arguments(words, results, capacity, self._threads, scratch)

    def _tables(self, keys: int, scratch: Scratch) -> Arguments:
        words, parts = self._operands.words, self._parts
        return {
            "chunked": take_planes(scratch, words, keys),
            "samples": take_planes(scratch, words, parts * SAMPLES_PER_BUCKET),
            "spans": [scratch.take(16 * self._slots)],
            "ties": [scratch.take(8 * parts)],
            "bounds": [scratch.take(8 * parts * (self.buckets + 1))],
            "claimed_parts": [scratch.take(8)],
            "slots": [self._slots],
            "slot_parts": [1 if self._segments else self._chunks],
            "parts": [parts],
            "chunk_keys": [self._chunk_keys],
            "most_buckets": [self.buckets],
        }

    def launches(self, marking: Arguments | None = None) -> list[Launch]:
        """With what `RunMarks` reads, each bucket is a part that marks its runs."""
        words, arguments, work = self._operands.words, self.arguments | (marking or {}), self._work
        draw = DrawSplitters(words, self._segments and self._segments.offsets.dtype)
        split, sort = SplitChunks(words, self._operands.is_input_dense), SortBuckets(self._operands, bool(marking))
        return [
            Launch(draw, self._slots, arguments, work=work // 256, detail=f"{self.buckets - 1} splitters"),
            Launch(split, self._parts, arguments, work=work, detail=f"chunks of {self._chunk_keys} keys"),
            Launch(sort, self._threads, arguments, 8 * self._chunks, work, "a thread a bucket"),
        ]
