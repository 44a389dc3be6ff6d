"""The launches of least-significant-digit radix sorts."""

from __future__ import annotations

from collections.abc import Iterator

from lanewise import ir
from lanewise.blocks.rows import Arguments
from lanewise.blocks.scratch import Scratch
from lanewise.core.integers import ceil_divide, round_up
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Schedule, Spec
from lanewise.kernels.sort.gpu.radix import shortcut
from lanewise.kernels.sort.gpu.radix.counting import clear_scratch
from lanewise.kernels.sort.gpu.radix.problem import RadixProblem, choose_counter, choose_scatter

# On an H100, 2^19 keys take 54 us by the shortcut and 82 without. Fewer do not repay the host its ten more launches.
SHORTCUT_KEYS = 1 << 19


def plan_radix(problem: RadixProblem, traits: Traits, scratch: Scratch | None = None) -> Schedule:
    planner = _Planner(problem, traits, scratch or Scratch())
    planner.count_passes()
    return planner.scratch.schedule(planner.sort_rows())


class _Planner:
    def __init__(self, problem: RadixProblem, traits: Traits, scratch: Scratch) -> None:
        self.problem, self.rows, self.traits, self.scratch = problem, problem.sort.rows, traits, scratch
        self.scatter = choose_scatter(problem, traits)
        self.radix, self.counter = self.scatter.radix, choose_counter(problem, self.scatter.radix, traits)

    def count_passes(self) -> None:
        """As if no digit could be skipped. Of filtered keys there are about as many as the head has."""
        problem, passes = self.problem, self.problem.passes(self.radix)
        count = self.rows.count * (problem.head if problem.positions and problem.head else self.rows.length)
        moved = count * sum(word.bytes for word in self.scatter.words) * (passes - 1)
        counted = count * self.radix.dtype.bytes * (1 if self.radix.looks_back else passes)
        self.scratch.count_pass(moved + counted, moved)

    def sort_rows(self) -> Iterator[Launch]:
        radix, batch, tile, processors = self.radix, self.problem.batch, self.scatter.tile, self.traits.processors
        # Without a look-back each span adds up the counts of all its row, so spans must be few.
        resident = processors * (self.scatter.resident_blocks or 4)
        span = tile if radix.looks_back else self._share(resident // batch, tile)
        start, counter_bytes = self.scratch.size, radix.bins * radix.position.bytes
        arguments: Arguments = {
            "passes": [self.scratch.take(4 * batch)],
            "redo": [self.scratch.take(4 * batch)],
            "totals": [self.scratch.take(batch * radix.places * counter_bytes if radix.looks_back else 0)],
            "tiles": [self.scratch.take(batch * ceil_divide(self.rows.length, span) * counter_bytes)],
            "ahead": [processors],  # tiles, for the prefetch: a third or twice as many are 2 to 4 % slower
        }
        clear = clear_scratch(start, self.scratch.size, self.counter.threads)
        arguments |= self.problem.operands(self.scatter, self.scratch)
        for first_row in range(0, self.rows.count, batch):
            rows, own = min(batch, self.rows.count - first_row), {**arguments, "first_row": [first_row]}
            if radix.looks_back:
                share = self._share(processors // rows, self.counter.threads * self.counter.depth)
                yield from (clear, self._over_spans(self.counter, rows, share, own, "count all digits"))
            passes = self._over_spans(self.scatter, rows, span, own)
            yield from self._take_shortcut(passes, rows) if self._has_shortcut() else self._passes(passes, rows)

    def _share(self, spans: int, multiple: int) -> int:
        """The length that cuts a row into at most so many spans, unless their counts would not fit 32 bits."""
        return round_up(min(ceil_divide(self.rows.length, max(spans, 1)), 1 << 30), multiple)

    def _over_spans(self, spec: Spec, rows: int, span: int, arguments: Arguments, detail: str = "") -> Launch:
        spans = ceil_divide(self.rows.length, span)
        own = {"span_length": [span], "blocks": [rows * spans], "span_count": ir.pack_radices([spans])}
        return Launch(spec, rows * spans, {**arguments, **own}, detail=detail)

    def _passes(self, scatter: Launch, rows: int) -> Iterator[Launch]:
        for place in range(self.problem.passes(self.radix)):
            # A pass starts with the rows that the last one left in the cache: 3 % less time for 64 rows of 128256.
            own = {**scatter.arguments, "place": [place], "mirrored_rows": [0 if place % 2 else rows]}
            if not self.radix.looks_back:
                yield Launch(self.counter, scatter.blocks, own, detail=f"count digit {place}")
            yield scatter._replace(arguments=own, detail=f"digit {place}, tiles of {self.scatter.tile}")

    def _has_shortcut(self) -> bool:
        """A row is sorted again from its input, which a stable sort must therefore have left as it was."""
        problem, sort = self.problem, self.problem.sort
        is_whole = problem.head is None and problem.lengths is None and not (problem.is_in_place and sort.is_stable)
        is_wide = self.radix.dtype.bits == 64 and self.radix.digit_bits == 8 and self.radix.looks_back
        return is_whole and is_wide and problem.batch * self.rows.length >= SHORTCUT_KEYS and shortcut.fits(self.traits)

    def _take_shortcut(self, scatter: Launch, rows: int) -> Iterator[Launch]:
        radix, arguments, length = self.radix, dict(scatter.arguments), self.rows.length
        yield self._over_spans(
            shortcut.ChooseDigits(radix), rows, length, arguments | shortcut.sampling(length), "choose the high digits"
        )
        yield from self._passes(scatter, rows)
        finish = shortcut.FinishRuns(radix, self.scatter.payload, self.scatter.indices or self.scatter.payload)
        yield self._over_spans(finish, rows, shortcut.FINISH_TILE, arguments, "order the keys whose high digits agree")
        redo = arguments | {"passes": arguments["redo"], "least_passes": [0]}
        yield from self._passes(scatter._replace(arguments=redo), rows)
