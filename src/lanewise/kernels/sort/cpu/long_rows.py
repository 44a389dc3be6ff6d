"""Rows that all threads share: a sample sort, which passes over memory twice whatever the length.

1. Splitters are drawn from a sample of the row.
2. Each *chunk* of the row becomes words, and is partitioned by all the splitters while it is in cache.
3. Each *bucket* collects its piece of every chunk, and is sorted by one thread.
"""

from __future__ import annotations

from dataclasses import dataclass

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64, U64
from lanewise.core.integers import ceil_divide, ceil_power_of_two, floor_power_of_two
from lanewise.core.traits import Traits
from lanewise.ir import Address, Launch, Value
from lanewise.kernels.sort.cpu.lookahead import prefetch_bytes
from lanewise.kernels.sort.cpu.operands import GROUPS_PER_PROCESSOR, Line, Operands, Row, digits_of, sort_arguments
from lanewise.kernels.sort.cpu.partition import partition
from lanewise.kernels.sort.cpu.quicksort import heapsort, quicksort, quicksort_arguments
from lanewise.kernels.sort.cpu.segments import first_where
from lanewise.kernels.sort.cpu.words import Buffer, Words, copy, number, sweep
from lanewise.kernels.sort.cpu.workspace import work_arguments, work_buffer
from lanewise.kernels.sort.keys import is_less
from lanewise.kernels.sort.problem import Sort
from lanewise.kernels.sort.scratch import Scratch

SAMPLES_PER_BUCKET = 16  # buckets then vary by a quarter, which many buckets a thread even out
CACHED_BYTES = 1 << 18  # of words, in a chunk or a bucket
MOST_BUCKETS = 256  # with more, a chunk's pieces would be a few cache lines each
LEAST_BUCKET_KEYS = 4096
PREFETCHED_PIECE_BYTES = 1024  # by then the hardware has noticed the stream


class _Tables:
    """One row's share of the scratch."""

    def __init__(self, words: Words, row: Value) -> None:
        self.length, self.chunks, self.buckets = (ir.parameter(name, S64) for name in ("length", "chunks", "buckets"))
        self.sample_count = self.buckets * SAMPLES_PER_BUCKET
        self.samples = Buffer.parameter("samples", words).at(row * self.sample_count)
        # For each splitter, how many chunks put the words that equal it before it. That spreads a heap of equal keys.
        self.ties = ir.advance(ir.parameter("ties", POINTER), row * self.buckets, S64)
        self._bounds = ir.advance(ir.parameter("bounds", POINTER), row * self.chunks * (self.buckets + 1), S64)
        self._words = Buffer.parameter("chunked", words).at(row * self.length)

    def bounds(self, chunk: Value) -> Value:
        """Where each bucket's piece starts in a chunk, and then the chunk's size."""
        return ir.advance(self._bounds, chunk * (self.buckets + 1), S64)

    def chunk(self, chunk: Value) -> Buffer:
        return self._words.at(chunk * ir.parameter("chunk_keys", S64))

    def piece(self, chunk: Value, bucket: Value) -> tuple[Buffer, Value]:
        start, stop = ir.load(self.bounds(chunk), bucket, S64, 2).elements()
        return self.chunk(chunk).at(start), stop - start


@dataclass(frozen=True)
class DrawSplitters:
    words: Words

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("draw_splitters", traits) as builder:
            row = ir.group_index().to(S64)
            tables, keys = _Tables(self.words, row), Line.parameter("keys", self.words.element, digits_of(row))
            samples, stride = tables.samples, tables.length // tables.sample_count
            with ir.count(0, tables.sample_count) as place:
                jitter = ir.multiply_high(place.bits_as(U64) * 0x9E3779B97F4A7C15, stride.bits_as(U64))
                position = place * stride + jitter.bits_as(S64)
                samples.store(place, self.words.encode(keys.load(position), position))
            heapsort(samples, tables.sample_count)
            with ir.count(0, tables.buckets) as bucket:
                place = bucket * SAMPLES_PER_BUCKET
                splitter = samples.load(place)
                first = first_where(0, place, lambda other: ~is_less(samples.load(other), splitter))
                end = first_where(place, tables.sample_count, lambda other: is_less(splitter, samples.load(other)))
                ir.store(tables.ties, bucket, tables.chunks * (place - first) // (end - first))
        return builder.finish()


@dataclass(frozen=True)
class SplitChunks:
    words: Words
    is_dense: bool

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("split_chunks", traits) as builder:
            group, chunks = ir.group_index().to(S64), ir.parameter("chunks", S64)
            row, chunk = group // chunks, group % chunks
            tables, words = _Tables(self.words, row), self.words
            keys = Line.parameter("keys", words.element, digits_of(row), self.is_dense)
            start = chunk * ir.parameter("chunk_keys", S64)
            size = ir.minimum(ir.parameter("chunk_keys", S64), tables.length - start)
            store = tables.chunk(chunk).store
            sweep(size, words.reading_width, lambda at, n: words.encode(keys.load(start + at, n), start + at), store)
            ir.store(tables.bounds(chunk), 0, number(0))
            ir.store(tables.bounds(chunk), tables.buckets, size)
            # Depth first: the ranges of buckets that start here, from the longest down.
            with ir.count(0, tables.buckets, 2) as first:
                span = ir.Variable((first | tables.buckets) & -(first | tables.buckets))
                with ir.repeat():
                    _halve(tables, chunk, first, span.get())
                    span.set(span.get() >> 1)
                    ir.leave_if(span.get().equal(1))
        return builder.finish()


def _halve(tables: _Tables, chunk: Value, first: Value, span: Value) -> None:
    bounds, middle = tables.bounds(chunk), first + (span >> 1)
    start, stop = ir.load(bounds, first, S64), ir.load(bounds, first + span, S64)
    *high, low = tables.samples.load(middle * SAMPLES_PER_BUCKET)
    takes_ties = (chunk < ir.load(tables.ties, middle, S64)) & (low < low.dtype.limits[1])
    # Where only the least keys are wanted, the buckets that lie well past them stay as one.
    lesser = ir.Variable(stop - start)
    with ir.when(middle <= ir.parameter("last_cut", S64)):
        lesser.set(partition(tables.chunk(chunk).at(start), stop - start, (*high, low + takes_ties.to(low.dtype))))
    ir.store(bounds, middle, start + lesser.get())


@dataclass(frozen=True)
class SortBuckets:
    operands: Operands

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("sort_buckets", traits) as builder:
            group, buckets = ir.group_index().to(S64), ir.parameter("buckets", S64)
            words, bucket, digits = self.operands.words, group % buckets, digits_of(group // buckets)
            tables, row = _Tables(words, group // buckets), Row(self.operands, digits)
            before, size = ir.Variable(number(0)), ir.Variable(number(0))
            with ir.count(0, tables.chunks) as chunk:
                before.set(before.get() + ir.load(tables.bounds(chunk), bucket, S64))
            start = before.get()
            work, wanted = work_buffer(words, digits, group // buckets).at(start), ir.parameter("wanted", S64) - start
            with ir.when(wanted > 0):
                with ir.count(0, tables.chunks) as chunk:
                    later, later_size = tables.piece(ir.minimum(chunk + 2, tables.chunks - 1), bucket)
                    for plane in later.planes:
                        prefetch_bytes(plane, ir.minimum(later_size * words.word.bytes, PREFETCHED_PIECE_BYTES))
                    piece, piece_size = tables.piece(chunk, bucket)
                    copy(piece, work.at(size.get()), piece_size)
                    size.set(size.get() + piece_size)
                count, results = size.get(), [line.at(start) for line in row.results]
                quicksort(
                    work, count, ir.minimum(count, wanted), lambda rank, key: row.write(start + rank, key), results
                )
        return builder.finish()


def _planes(scratch: Scratch, words: Words, count: int) -> list[Address]:
    return [scratch.take(count * words.word.bytes) for _ in range(words.planes)]


def launch_long_rows(problem: Sort, wanted: int, scratch: Scratch, traits: Traits) -> list[Launch]:
    operands, rows, length = Operands.of(problem), problem.rows.count, problem.rows.length
    words = operands.words
    parts = max(ceil_divide(length * words.bytes, CACHED_BYTES), GROUPS_PER_PROCESSOR * traits.processors // rows)
    parts = max(min(parts, length // LEAST_BUCKET_KEYS), 2)
    buckets = min(floor_power_of_two(parts), MOST_BUCKETS)
    chunk_keys = ceil_divide(length, parts)
    chunks = ceil_divide(length, chunk_keys)
    arguments = {
        **sort_arguments(problem, words),
        **quicksort_arguments(words, traits),
        **work_arguments(problem, words, wanted, length, rows, scratch),
        "chunked": _planes(scratch, words, rows * length),
        "samples": _planes(scratch, words, rows * buckets * SAMPLES_PER_BUCKET),
        "ties": [scratch.take(8 * rows * buckets)],
        "bounds": [scratch.take(8 * rows * chunks * (buckets + 1))],
        "chunk_keys": [chunk_keys],
        "chunks": [chunks],
        "buckets": [buckets],
        "wanted": [wanted],
        "last_cut": [ceil_power_of_two(buckets * wanted * 5 // (4 * length) + 2)],
    }
    work = 8 * rows * length * words.bytes
    split = SplitChunks(words, operands.is_input_dense)
    return [
        Launch(DrawSplitters(words), rows, arguments, detail=f"{buckets - 1} splitters"),
        Launch(split, rows * chunks, arguments, work=work, detail=f"chunks of {chunk_keys} keys"),
        Launch(SortBuckets(operands), rows * buckets, arguments, work=work, detail="a thread a bucket"),
    ]
