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
from lanewise.kernels.sort.large.digits import FAR_SPARE, OUTPUT, Radix
from lanewise.kernels.sort.large.scatter import Scatter
from lanewise.kernels.sort.large.spans import TABLE_FIELDS, ListSpans
from lanewise.kernels.sort.problem import Segments, Sort, Strip

# Rows are sorted this many at a time, which keeps their counters within 10 MB.
BATCH_ROWS = 1024
NARROW_LENGTH = 1 << 30  # below this, a count and the two bits that tag it fit 32 bits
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
    position, dtype = U32 if length < NARROW_LENGTH else U64, sort.keys.dtype
    radix = Radix(
        dtype,
        sort.descending,
        8,
        position,
        count_modes(sort.rows),
        any(strip.step != 1 for strip in strips if strip),
        sort.segments is not None,
        part.lengths.dtype if part.lengths else None,
        traits.forward_progress and sort.segments is None,
    )
    payload = sort.payload.dtype if sort.payload else None
    if sort.indices:
        payload = U32 if length <= 1 << 32 else U64
    first = Scatter(radix, payload, sort.indices.dtype if sort.indices else None, 256, 16)
    first = replace(first, **TUNE)
    # The look-back keeps a word a digit for every tile. Narrow keys by the billion cannot spare that.
    keys = min(sort.rows.count, BATCH_ROWS) * length
    if keys // first.tile * radix.bins * position.bytes > keys * dtype.bytes // 20 + (6 << 20) and not payload:
        first = replace(first, radix=replace(radix, looks_back=False))
    if not traits.has_shuffles:
        first = replace(first, match="local")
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
        self.is_in_place = sort.keys == sort.values or (
            sort.payload is not None and sort.payload == sort.sorted_payload
        )
        # A key of one digit needs no more unless it is sorted in place.
        self.passes = self.radix.places if self.is_in_place else self.radix.dtype.bits // self.radix.digit_bits
        self.batch = min(sort.rows.count, BATCH_ROWS)
        if self.passes > 2 and not sort.is_stable and not self._can_be_spare(sort.values):
            self.batch = min(self.batch, sort.rows.count // 2)  # two spares of half the rows are one copy

    def plan(self) -> Schedule:
        launches = self._sort_segments(self.sort.segments) if self.sort.segments else self._sort_rows()
        return Schedule(tuple(launches), self.scratch.size)

    def _sort_rows(self) -> list[Launch]:
        rows, radix, launches = self.sort.rows, self.radix, []
        # Without a look-back each span adds up the counts of all its row, so spans must be few.
        span_length = self.scatter.tile if radix.looks_back else self._share(self.batch, 2, self.scatter.tile)
        spans, counter_bytes = ceil_divide(rows.length, span_length), radix.bins * radix.position.bytes
        arguments: Arguments = {
            "varying": [self.scratch.take(4)],
            "totals": [self.scratch.take(radix.looks_back * self.batch * radix.places * counter_bytes)],
            "tiles": [self.scratch.take(self.batch * spans * counter_bytes)],
            "span_length": [span_length],
        }
        clear = self._clear()
        arguments |= self._operands()
        for first_row in range(0, rows.count, self.batch):
            count = min(self.batch, rows.count - first_row)
            batch = {**arguments, "first_row": [first_row], **divisor_arguments("row_count", [count])}
            launches += [clear, self._count_rows(batch, count)] if radix.looks_back else []
            launches += self._passes(batch, count * spans)
        return launches

    def _sort_segments(self, segments: Segments) -> list[Launch]:
        rows, position, threads = self.sort.rows, self.radix.position, self.counter.threads
        capacity = rows.length // self.part.longer_than
        groups = min(capacity, 2 * self.traits.processors)
        arguments: Arguments = {
            "tally": [self.scratch.take(4)],
            "spans": [self.scratch.take(capacity * TABLE_FIELDS * position.bytes)],
            "span_capacity": [capacity],
            "groups": [groups],
            "most_spans": [max(groups, rows.length >> 30)],
            "tile": [self.scatter.tile],
            "segment_count": [segments.count],
            "longer_than": [self.part.longer_than],
            **strip_arguments("offsets", rows, segments.offsets),
        }
        clear = self._clear()
        arguments |= {"tiles": [self.scratch.take(capacity * self.radix.bins * position.bytes)], **self._operands()}
        listing = Launch(
            ListSpans(segments.offsets.dtype, position, threads), ceil_divide(segments.count, threads), arguments
        )
        return [clear, listing, *self._passes(arguments, groups)]

    def _clear(self) -> Launch:
        """Zero all the scratch that has been handed out so far."""
        chunks, threads = self.scratch.size // CHUNK_BYTES, self.counter.threads
        return Launch(
            Clear(threads), ceil_divide(chunks, threads), {"counters": [Address(SCRATCH)], "chunks": [chunks]}
        )

    def _count_rows(self, arguments: Arguments, rows: int) -> Launch:
        counter = self.counter
        length = self._share(rows, 2048 // counter.threads, counter.threads * counter.depth)
        groups = rows * ceil_divide(self.sort.rows.length, length)
        return Launch(counter, groups, {**arguments, "span_length": [length]}, detail="count all digits")

    def _passes(self, arguments: Arguments, groups: int) -> Iterator[Launch]:
        for place in range(self.passes):
            own = {**arguments, "place": [place], "place_again": [place], "padding": [self.radix.padding(place)]}
            if not self.radix.looks_back:
                yield Launch(self.counter, groups, own, detail=f"count digit {place}")
            yield Launch(self.scatter, groups, own, detail=f"radix pass on digit {place}, tiles of {self.scatter.tile}")

    def _share(self, rows: int, per_processor: int, multiple: int) -> int:
        """The length of spans that fill the device, and whose counts fit 32 bits."""
        spans = max(self.traits.processors * per_processor // rows, 1)
        return round_up(min(ceil_divide(self.sort.rows.length, spans), 1 << 30), multiple)

    def _operands(self) -> Arguments:
        sort, rows = self.sort, self.sort.rows
        arguments: Arguments = {"length": [rows.length], "is_in_place": [self.is_in_place], **row_arguments(rows)}
        arguments["minus_one"] = [-1]
        arguments |= self._buffers("keys", sort.keys.dtype, sort.keys, sort.values)
        if self.scatter.payload:
            arguments |= self._buffers(
                "payload", self.scatter.payload, sort.payload, sort.sorted_payload or sort.indices
            )
        if self.part.lengths:
            arguments |= strip_arguments("lengths", rows, self.part.lengths)
        return arguments

    def _can_be_spare(self, output: Strip | None) -> bool:
        """Whether keys may pass through an output on their way. Columns are too slow for that."""
        rows = self.sort.rows
        return output is not None and self.part.head == rows.length and (output.step == 1 or rows.count == 1)

    def _buffers(self, name: str, dtype: DType, source: Strip | None, output: Strip | None) -> Arguments:
        rows = self.sort.rows

        def spare(is_used: bool) -> Strip:
            return Strip(dtype, self.scratch.take(dtype.byte_count(is_used * self.batch * rows.length)))

        is_shared = output is not None and output.dtype.bits == dtype.bits and self._can_be_spare(output)
        near, far = spare(self.passes > 1), spare(self.passes > 2 and not is_shared)
        return {
            **strip_arguments(name, rows, source or near, near, far, output or near),
            f"{name}_far": [OUTPUT if is_shared else FAR_SPARE],
            f"{name}_head": [self.part.head if output else 0],
        }
