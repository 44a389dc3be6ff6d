"""Plans of least-significant-digit radix sorts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from lanewise.core.dtypes import U32, U64, DType
from lanewise.core.integers import ceil_divide, floor_power_of_two, round_up
from lanewise.core.traits import Traits
from lanewise.core.view import SCRATCH
from lanewise.ir import CHUNK_BYTES, Address, Launch, Schedule
from lanewise.kernels.sort.large.addressing import (
    Arguments,
    Scratch,
    count_modes,
    divisor_arguments,
    row_arguments,
    strip_arguments,
)
from lanewise.kernels.sort.large.counting import Clear, CountDigits
from lanewise.kernels.sort.large.digits import Radix
from lanewise.kernels.sort.large.scatter import Scatter
from lanewise.kernels.sort.large.spans import TABLE_FIELDS, ListSpans
from lanewise.kernels.sort.problem import Sort, Strip

# Rows are sorted this many at a time, which keeps their counters within 10 MB.
BATCH_ROWS = 1024
TUNE: dict = {}
COUNT_TUNE: dict = {}


class Part(NamedTuple):
    """Which keys of a sort are read, and how many of the sorted ones are written."""

    head: int
    lengths: Strip | None = None
    longer_than: int = 0  # of a ragged sort, only the segments longer than this


def plan_radix(sort: Sort, part: Part, traits: Traits) -> Schedule:
    return _Planner(sort, part, traits).plan()


def _choose_scatter(sort: Sort, part: Part, traits: Traits) -> Scatter:
    """The first shape of tile that the device has room for."""
    length, strips = sort.rows.length, (sort.keys, sort.values, sort.indices, sort.payload, sort.sorted_payload)
    radix = Radix(
        sort.keys.dtype,
        sort.descending,
        8,
        U32 if length < 1 << 30 else U64,
        count_modes(sort.rows),
        any(strip.step != 1 for strip in strips if strip),
        sort.segments is not None,
        part.lengths.dtype if part.lengths else None,
        traits.forward_progress,
    )
    payload = sort.payload.dtype if sort.payload else None
    if sort.indices:
        payload = U32 if length <= 1 << 32 else U64
    first = Scatter(radix, payload, sort.indices.dtype if sort.indices else None, 256, 16)
    if not traits.has_shuffles:
        first = replace(first, match="local")
    first = replace(first, **TUNE)
    return next(
        shape
        for shape in _smaller_shapes(first, traits)
        if shape.radix.bins <= shape.threads <= traits.group_threads and shape.local_bytes(traits) <= traits.local_bytes
    )


def _smaller_shapes(shape: Scatter, traits: Traits) -> Iterator[Scatter]:
    yield shape
    for depth in (16, 8, 4):
        yield replace(shape, threads=256, depth=depth, resident_groups=0)
    for threads in (128, 64, 32):
        yield replace(shape, radix=replace(shape.radix, digit_bits=4), threads=threads, depth=8, resident_groups=0)


def _choose_counter(scatter: Scatter, traits: Traits) -> CountDigits:
    radix = scatter.radix
    counter = CountDigits(radix, min(512, traits.group_threads), 16 if radix.dtype.bits < 64 else 8, 1)
    room = min(traits.local_bytes // 2, 1 << 15) // (4 * counter.places * radix.bins)
    return replace(replace(counter, copies=min(floor_power_of_two(room), traits.lanes)), **COUNT_TUNE)


class _Planner:
    def __init__(self, sort: Sort, part: Part, traits: Traits) -> None:
        self.sort, self.part, self.traits, self.scratch = sort, part, traits, Scratch()
        self.scatter = _choose_scatter(sort, part, traits)
        self.counter, self.radix = _choose_counter(self.scatter, traits), self.scatter.radix
        self.is_in_place = sort.keys == sort.values or (sort.payload and sort.payload == sort.sorted_payload)
        # A key of one digit needs no more unless it is sorted in place.
        self.passes = self.radix.places if self.is_in_place else self.radix.dtype.bits // self.radix.digit_bits
        self.batch = min(sort.rows.count, BATCH_ROWS)
        if self.passes > 2 and not sort.is_stable and not self._can_be_spare(sort.values):
            self.batch = min(self.batch, sort.rows.count // 2)  # two spares of half the rows are one copy

    def plan(self) -> Schedule:
        sort, rows, radix = self.sort, self.sort.rows, self.radix
        span_length = self._span_length()
        row_capacity, spans = self.batch, self.batch * ceil_divide(rows.length, span_length)
        if sort.segments:
            row_capacity = min(sort.segments.count, rows.length // (self.part.longer_than + 1))
            spans = rows.length // span_length + row_capacity
        word = radix.position.bytes
        arguments: Arguments = {
            "counters": [Address(SCRATCH)],
            "varying": [self.scratch.take(4)],
            "tickets": [self.scratch.take(4 * radix.places)],
            "tallies": [self.scratch.take(16)],
            "spans": [self.scratch.take(radix.is_ragged * spans * TABLE_FIELDS * word)],
            "totals": [self.scratch.take(radix.looks_back * row_capacity * radix.places * radix.bins * word)],
            "tiles": [self.scratch.take(spans * radix.bins * word)],
            "chunks": [self.scratch.size // CHUNK_BYTES],
            "row_capacity": [row_capacity],
            "span_capacity": [spans],
            "span_length": [span_length],
            "length": [rows.length],
            "is_in_place": [int(bool(self.is_in_place))],
            **row_arguments(rows),
        }
        threads = self.counter.threads
        clear = Launch(Clear(threads), ceil_divide(self.scratch.size, CHUNK_BYTES * threads), arguments)
        arguments |= self._buffers("keys", radix.dtype, sort.keys, sort.values)
        if self.scatter.payload:
            arguments |= self._buffers(
                "payload", self.scatter.payload, sort.payload, sort.sorted_payload or sort.indices
            )
        if self.part.lengths:
            arguments |= strip_arguments("lengths", rows, self.part.lengths)
        launches = []
        for first_row in range(0, rows.count, self.batch):
            count = min(self.batch, rows.count - first_row)
            launches += [clear] if radix.looks_back or radix.is_ragged else []
            launches += self._list_spans(arguments)
            batch = {**arguments, "first_row": [first_row], **divisor_arguments("row_count", [count])}
            launches += self._passes(batch, count, spans if radix.is_ragged else spans // self.batch * count)
        return Schedule(tuple(launches), self.scratch.size)

    def _span_length(self) -> int:
        """A tile where passes look back. Elsewhere each span adds up all of its row, so they must be few."""
        if self.radix.looks_back:
            return self.scatter.tile
        return self._share(self.batch, 4, self.scatter.tile)

    def _share(self, rows: int, per_processor: int, multiple: int) -> int:
        """The length of spans that fill the device, and whose counts fit 32 bits."""
        spans = max(self.traits.processors * per_processor // rows, 1)
        return round_up(min(ceil_divide(self.sort.rows.length, spans), 1 << 30), multiple)

    def _list_spans(self, arguments: Arguments) -> list[Launch]:
        segments, threads = self.sort.segments, self.counter.threads
        if segments is None:
            return []
        own = {"segment_count": [segments.count], "longer_than": [self.part.longer_than]}
        spec = ListSpans(segments.offsets.dtype, self.radix.position, threads)
        offsets = strip_arguments("offsets", self.sort.rows, segments.offsets)
        return [Launch(spec, ceil_divide(segments.count, threads), {**arguments, **own, **offsets})]

    def _passes(self, arguments: Arguments, rows: int, spans: int) -> Iterator[Launch]:
        radix, counter = self.radix, self.counter
        if radix.looks_back and radix.is_ragged:
            yield Launch(counter, spans, arguments, detail="count the digits of long segments")
        elif radix.looks_back:
            length = self._share(rows, 2048 // counter.threads, counter.threads * counter.depth)
            groups = rows * ceil_divide(self.sort.rows.length, length)
            yield Launch(counter, groups, {**arguments, "span_length": [length]}, detail="count the digits of rows")
        for place in range(self.passes):
            own = {**arguments, "place": [place], "padding": [radix.padding(place)]}
            if not radix.looks_back:
                yield Launch(counter, spans, own, detail=f"count digit {place}")
            yield Launch(self.scatter, spans, own, detail=f"radix pass on digit {place}, tiles of {self.scatter.tile}")

    def _can_be_spare(self, output: Strip | None) -> bool:
        """Whether keys may pass through an output on their way. Columns are too slow for that."""
        rows = self.sort.rows
        return output is not None and self.part.head == rows.length and (output.step == 1 or rows.count == 1)

    def _buffers(self, name: str, dtype: DType, source: Strip | None, output: Strip | None) -> Arguments:
        rows = self.sort.rows

        def spare(is_used: bool) -> Strip:
            return Strip(dtype, self.scratch.take(dtype.byte_count(is_used * self.batch * rows.length)))

        near, is_shared = spare(self.passes > 1), self._can_be_spare(output)
        if output and is_shared and output.dtype.bits == dtype.bits:
            far = output
        else:
            far = spare(self.passes > 2)
        return {
            **strip_arguments(name, rows, source or near, near, far, output or near),
            f"{name}_pitches": [0, rows.length, 0 if far is output else rows.length, 0],
            f"{name}_limits": [0, rows.length, rows.length, self.part.head if output else 0],
        }
