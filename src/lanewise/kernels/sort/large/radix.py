"""The launches of least-significant-digit radix sorts."""

from __future__ import annotations

from collections.abc import Iterator

from lanewise import ir
from lanewise.core.integers import ceil_divide, round_up
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Schedule, Spec
from lanewise.kernels.sort.large import shortcut
from lanewise.kernels.sort.large.addressing import Arguments, strip_arguments
from lanewise.kernels.sort.large.counting import clear_scratch
from lanewise.kernels.sort.large.job import Job, choose_counter, choose_scatter
from lanewise.kernels.sort.large.spans import TABLE_FIELDS, ListSpans
from lanewise.kernels.sort.problem import Segments
from lanewise.kernels.sort.scratch import Scratch

SHORTCUT_KEYS = 1 << 22  # fewer take less time than the shortcut's ten more launches
SEGMENT_SPANS = 8192  # about the most that a whole ragged array is cut into, which bounds their counters


def plan_radix(job: Job, traits: Traits, scratch: Scratch | None = None) -> Schedule:
    planner = _Planner(job, traits, scratch or Scratch())
    return Schedule(tuple(planner.sort_rows()), planner.scratch.size)


def plan_radix_segments(job: Job, segments: Segments, longer_than: int, traits: Traits) -> Schedule:
    planner = _Planner(job, traits, Scratch())
    return Schedule(tuple(planner.sort_segments(segments, longer_than)), planner.scratch.size)


class _Planner:
    def __init__(self, job: Job, traits: Traits, scratch: Scratch) -> None:
        self.job, self.rows, self.traits = job, job.sort.rows, traits
        self.scratch, self.scratch_start = scratch, scratch.size
        self.scatter = choose_scatter(job, traits)
        self.radix, self.counter = self.scatter.radix, choose_counter(self.scatter.radix, traits)
        self.counter_bytes = self.radix.bins * self.radix.position.bytes
        self.resident = traits.processors * (self.scatter.resident_groups or 4)

    def sort_rows(self) -> Iterator[Launch]:
        radix, batch, tile = self.radix, self.job.batch, self.scatter.tile
        # Without a look-back each span adds up the counts of all its row, so spans must be few.
        span = tile if radix.looks_back else self._share(self.resident // batch, tile)
        arguments: Arguments = {
            "passes": [self.scratch.take(4 * batch)],
            "redo": [self.scratch.take(4 * batch)],
            "totals": [self.scratch.take(batch * radix.places * self.counter_bytes if radix.looks_back else 0)],
            "tiles": [self.scratch.take(batch * ceil_divide(self.rows.length, span) * self.counter_bytes)],
            "ahead": [self.traits.processors],  # tiles; twice as many measure the same
        }
        clear = self._clear()
        arguments |= self.job.operands(self.scatter, self.scratch)
        for first_row in range(0, self.rows.count, batch):
            rows, own = min(batch, self.rows.count - first_row), {**arguments, "first_row": [first_row]}
            if radix.looks_back:
                share = self._share(self.traits.processors // rows, self.counter.threads * self.counter.depth)
                yield from (clear, self._over_spans(self.counter, rows, share, own, "count all digits"))
            passes = self._over_spans(self.scatter, rows, span, own)
            yield from self._take_shortcut(passes, rows) if self._has_shortcut() else self._passes(passes)

    def sort_segments(self, segments: Segments, longer_than: int) -> Iterator[Launch]:
        length, position, threads = self.rows.length, self.radix.position, self.counter.threads
        shortest = self._share(SEGMENT_SPANS, self.scatter.tile)
        capacity = length // shortest + min(length // longer_than, segments.count)
        groups = min(capacity, self.resident)
        arguments: Arguments = {
            "tally": [self.scratch.take(4)],
            "spans": [self.scratch.take(capacity * TABLE_FIELDS * position.bytes)],
            "span_capacity": [capacity],
            "groups": [groups],
            "most_spans": [max(groups, length >> 30)],
            "span_length": [shortest],
            "segment_count": [segments.count],
            "longer_than": [longer_than],
            **strip_arguments("offsets", self.rows, segments.offsets),
        }
        yield self._clear()
        arguments["tiles"] = [self.scratch.take(capacity * self.counter_bytes)]
        arguments |= self.job.operands(self.scatter, self.scratch)
        yield Launch(
            ListSpans(segments.offsets.dtype, position, threads), ceil_divide(segments.count, threads), arguments
        )
        yield from self._passes(Launch(self.scatter, groups, arguments))

    def _share(self, spans: int, multiple: int) -> int:
        """The length that cuts a row into at most so many spans, unless their counts would not fit 32 bits."""
        return round_up(min(ceil_divide(self.rows.length, max(spans, 1)), 1 << 30), multiple)

    def _clear(self) -> Launch:
        """Zero all the scratch that this plan has taken so far."""
        return clear_scratch(self.scratch_start, self.scratch.size, self.counter.threads)

    def _over_spans(self, spec: Spec, rows: int, span: int, arguments: Arguments, detail: str = "") -> Launch:
        spans = ceil_divide(self.rows.length, span)
        own: Arguments = {"span_length": [span], "groups": [rows * spans], "span_count": ir.pack_radices([spans])}
        return Launch(spec, rows * spans, {**arguments, **own}, detail=detail)

    def _passes(self, scatter: Launch) -> Iterator[Launch]:
        for place in range(self.job.passes(self.radix)):
            own = {**scatter.arguments, "place": [place]}
            if not self.radix.looks_back:
                yield Launch(self.counter, scatter.groups, own, detail=f"count digit {place}")
            yield scatter._replace(arguments=own, detail=f"digit {place}, tiles of {self.scatter.tile}")

    def _has_shortcut(self) -> bool:
        """A row is sorted again from its input, which a stable sort must therefore have left as it was."""
        job, sort = self.job, self.job.sort
        is_whole = job.head is None and job.lengths is None and not (job.is_in_place and sort.is_stable)
        is_wide = self.radix.dtype.bits == 64 and self.radix.digit_bits == 8 and self.radix.looks_back
        return is_whole and is_wide and job.batch * self.rows.length >= SHORTCUT_KEYS and shortcut.fits(self.traits)

    def _take_shortcut(self, scatter: Launch, rows: int) -> Iterator[Launch]:
        radix, arguments, length = self.radix, dict(scatter.arguments), self.rows.length
        yield self._over_spans(shortcut.ChooseDigits(radix), rows, length, arguments | shortcut.sampling(length))
        yield from self._passes(scatter)
        finish = shortcut.FinishRuns(radix, self.scatter.payload, self.scatter.indices or self.scatter.payload)
        yield self._over_spans(finish, rows, shortcut.FINISH_TILE, arguments)
        yield from self._passes(
            scatter._replace(arguments=arguments | {"passes": arguments["redo"], "least_passes": [0]})
        )
