"""One stable radix pass.

A group takes a tile, of which each set of lanes holds a stretch. It counts each set's digits, which tells where the
set's keys of each digit start in the sorted tile. Then it ranks the keys one register at a time and puts them in that
order in local memory, from where each digit's run goes out in whole cache lines.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lanewise import ir
from lanewise.core.dtypes import POINTER, U32, DType
from lanewise.core.traits import Traits
from lanewise.ir import Value
from lanewise.kernels.sort.large.digits import BUFFERS, INPUT, OUTPUT, Radix, Route, find_route, word_type
from lanewise.kernels.sort.large.offsets import add_up_spans, look_back, publish_count
from lanewise.kernels.sort.large.spans import Span, locate_span, own_spans
from lanewise.kernels.sort.large.together import clear_local, increment, prefix_sums

MASK_BITS = 32


def set_size(traits: Traits) -> int:
    """Threads that rank their keys together. Without shuffles all barriers are the group's, so any 32 will do."""
    return traits.lanes if traits.has_shuffles else MASK_BITS


@dataclass(frozen=True)
class Scatter:
    radix: Radix
    payload: DType | None
    indices: DType | None  # if given, the payload starts as each key's position and ends in this type
    threads: int
    depth: int  # keys a thread
    resident_groups: int = 0
    window: int = 4
    match: str = "ballots"
    streaming: bool = False
    recompute: bool = False
    ahead: int = 0

    @property
    def tile(self) -> int:
        return self.threads * self.depth

    def local_bytes(self, traits: Traits) -> int:
        counters = self.threads // set_size(traits) * self.radix.bins * (4 if traits.has_shuffles else 8)
        element = self.radix.dtype.bytes + (self.payload.bytes if self.payload else 0)
        return self.tile * element + counters + self.radix.bins * self.radix.position.bytes + 1024

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("scatter", traits, self.threads, self.resident_groups) as builder:
            counters = ir.local_memory(4 * self.threads // set_size(traits) * self.radix.bins)
            if self.radix.looks_back:
                self._move_one_tile(counters)
            else:
                self._move_span(counters)
        return builder.finish()

    def _move_one_tile(self, counters: Value) -> None:
        radix, thread, span = self.radix, ir.thread_index(), locate_span(self.radix, ir.group_index())
        clear_local(counters, self.threads // set_size(ir.traits()) * radix.bins, self.threads)
        route = find_route(radix)
        ir.barrier()
        with ir.when(route.is_needed & (span.start < span.length)):
            index = (span.row * radix.places + route.place) * radix.bins + thread
            total = ir.load(ir.parameter("totals", POINTER), index, radix.position, mask=_owns_digit(self))
            _Tile(self, route, span, span.start, counters).move(
                total,
                lambda count: publish_count(span, route.turn, thread, count),
                lambda count: look_back(span, route.turn, thread, count, self.window),
            )

    def _move_span(self, counters: Value) -> None:
        radix, route = self.radix, find_route(self.radix)
        with own_spans(radix) as span:
            first, total = add_up_spans(span, ir.thread_index() & radix.bins - 1)
            running = ir.Variable(first)

            def count_before(count: Value) -> Value:
                before = running.get()
                running.set(before + count)
                return before

            with ir.count(span.start, span.stop, self.tile) as start:
                clear_local(counters, self.threads // set_size(ir.traits()) * radix.bins, self.threads)
                ir.barrier()
                _Tile(self, route, span, start, counters).move(total, lambda _: None, count_before)


def _owns_digit(spec: Scatter) -> Value | None:
    return ir.thread_index() < spec.radix.bins if spec.threads > spec.radix.bins else None


class _Tile:
    def __init__(self, spec: Scatter, route: Route, span: Span, start: Value, counters: Value) -> None:
        self.spec, self.radix, self.route, self.span, self.counters = spec, spec.radix, route, span, counters
        self.lanes, self.thread = set_size(ir.traits()), ir.thread_index()
        self.lane, self.own_set = self.thread & self.lanes - 1, self.thread // self.lanes
        self.own_counters = ir.advance(counters, self.own_set * spec.radix.bins, U32)
        within = self.own_set * (self.lanes * spec.depth) + self.lane
        self.start = start
        self.first = start + within.to(start.dtype)
        # How far the row goes on from this thread's first key.
        self.reach = ir.maximum(ir.minimum(span.length - start, spec.tile).to(U32), within) - within
        self.sorted_keys = ir.local_memory(spec.tile * spec.radix.dtype.bytes)
        self.sorted_payload = ir.local_memory(spec.tile * spec.payload.bytes) if spec.payload else None
        self.shifts = ir.local_memory(spec.radix.bins * spec.radix.position.bytes)

    def move(self, total: Value, announce: Callable[[Value], None], count_before: Callable[[Value], Value]) -> None:
        """The thread that owns a digit gives the row's `total` of it, and has the callbacks run on the tile's count."""
        spec, radix = self.spec, self.radix
        padding = ir.parameter("padding", word_type(radix.dtype))
        loaded = self._load("keys", radix.dtype.raw)
        if spec.ahead:
            self._prefetch()
        # Padding ranks after every key, so its position is past the row's end.
        elements = [ir.select(self._exists(turn), bits.to(padding.dtype), padding) for turn, bits in enumerate(loaded)]
        digits = [self._digit(bits) for bits in elements]
        self.masks = None
        if spec.match not in ("ballots", "asm_", "asmm", "hardware", "atomic"):
            self.masks = ir.local_memory(4 * spec.threads // self.lanes * radix.bins)
            clear_local(self.masks, spec.threads // self.lanes * radix.bins, spec.threads)
        for digit in digits:
            increment(self.own_counters, digit)
        if spec.recompute:
            digits = [radix.digit(radix.key(bits), ir.parameter("place_again", U32)) for bits in elements]
        payload = self._load_payload()
        ir.barrier()
        count, shift = self._place_sets(total, announce)
        ir.barrier()
        for turn, (bits, digit) in enumerate(zip(elements, digits)):
            rank = self._rank(digit, turn)
            ir.store(self.sorted_keys, rank, bits.to(radix.dtype.raw))
            if self.sorted_payload is not None:
                ir.store(self.sorted_payload, rank, payload[turn])
        with ir.when(_owns_digit(spec)):
            ir.store(self.shifts, self.thread, shift + count_before(count))
        ir.barrier()
        self._write_out()

    def _prefetch(self) -> None:
        spec, radix = self.spec, self.radix
        if radix.looks_back:
            number = self.span.number + spec.ahead
            span = locate_span(radix, number)
            start = span.start
        else:
            span, start = self.span, self.start + spec.tile
        for name, dtype in (("keys", radix.dtype.raw), ("payload", spec.payload)):
            if dtype:
                row, per_line = span.open(name, dtype, self.route.source), 128 // dtype.bytes
                for first in range(0, spec.tile, per_line * spec.threads):
                    within = self.thread * per_line + first
                    at = start + within.to(radix.position)
                    is_read = self.route.source.differs(INPUT) if name == "payload" and spec.indices else None
                    with ir.when(ir.all_of([within < spec.tile, at < span.length, is_read])):
                        ir.prefetch(row.skip(at).pointer)

    def _exists(self, turn: int) -> Value:
        return self.reach > turn * self.lanes

    def _digit(self, bits: Value) -> Value:
        return self.radix.digit(self.radix.key(bits), self.route.place)

    def _load(self, name: str, dtype: DType, wanted: Value | None = None) -> list[Value]:
        row = self.span.open(name, dtype, self.route.source).skip(self.first)
        turns = range(self.spec.depth)
        return [row.load(turn * self.lanes, ir.all_of([self._exists(turn), wanted]), self.spec.streaming) for turn in turns]

    def _load_payload(self) -> list[Value]:
        dtype = self.spec.payload
        if dtype is None:
            return []
        if self.spec.indices is None:
            return self._load("payload", dtype)
        is_carried, first = self.route.source.differs(INPUT), (self.span.origin + self.first).to(dtype)
        carried = self._load("payload", dtype, is_carried)
        return [
            ir.select(self._exists(turn) & is_carried, index, first + turn * self.lanes)
            for turn, index in enumerate(carried)
        ]

    def _place_sets(self, total: Value, announce: Callable[[Value], None]) -> tuple[Value, Value]:
        """Turn each set's counts into ranks in the tile. Gives the digit's count, and its start in the row less that
        in the tile."""
        radix, owns = self.radix, _owns_digit(self.spec)
        indices = [self.thread + each * radix.bins for each in range(self.spec.threads // self.lanes)]
        counts = [ir.load(self.counters, index, U32, mask=owns) for index in indices]
        count = sum(counts[1:], counts[0]).to(radix.position)
        with ir.when(owns):
            announce(count)
        in_tile, in_row = prefix_sums(ir.join([count, total]), radix.bins)[0].elements()
        rank = in_tile.to(U32)
        for index, of_set in zip(indices, counts):
            ir.store(self.counters, index, rank, mask=owns)
            rank += of_set
        return count, in_row - in_tile

    def _rank(self, digit: Value, turn: int) -> Value:
        """Take the next ranks of each digit for one key a lane, the lowest lane first."""
        match = self.spec.match
        if match == "atomic":
            return increment(self.own_counters, digit)
        wait = ir.lane_barrier if ir.traits().has_shuffles else ir.barrier
        is_local = match == "local" or (match.startswith("mix") and turn % int(match[3]) == 0)
        if is_local:
            masks = ir.advance(self.masks, self.own_set * self.radix.bins, U32)
            ir.atomic("or", masks, digit, 1 << self.lane)
            wait()
            peers = ir.load(masks, digit, U32)
        elif match != "ballots":
            from lanewise.ir.value import effect

            peers = effect(
                "match",
                U32,
                1,
                (digit, ir.parameter("minus_one", U32)),
                (8, "ballotsm" if match.endswith("m") else match),
            )
        else:
            peers = ir.constant((1 << self.lanes) - 1, U32)
            for bit in range(self.radix.digit_bits):
                is_set = (digit & 1 << bit).differs(0)
                votes = ir.ballot(is_set)
                minus_one = ir.parameter("minus_one", U32)
                peers &= ir.select(is_set, votes, votes * minus_one + minus_one if match.endswith("m") else ~votes)
        rank = ir.load(self.own_counters, digit, U32) + ir.popcount(peers & (1 << self.lane) - 1)
        is_last = (peers & -2 << self.lane).equal(0)
        wait()
        ir.store(self.own_counters, digit, rank + 1, mask=is_last)
        if is_local:
            ir.store(masks, digit, ir.constant(0, U32), mask=is_last)
        wait()
        return rank

    def _write_out(self) -> None:
        spec, radix, destination = self.spec, self.radix, self.route.destination
        ranks = [self.thread + turn * spec.threads for turn in range(spec.depth)]
        row, limit = self.span.open("keys", radix.dtype.raw, destination), self._limit("keys")
        positions = []
        elements = [ir.load(self.sorted_keys, rank, radix.dtype.raw) for rank in ranks]
        for rank, bits in zip(ranks, elements):
            positions.append(ir.load(self.shifts, self._digit(bits), radix.position) + rank.to(radix.position))
        for position, bits in zip(positions, elements):
            row.store(position, bits, position < limit)
        if spec.payload is None or self.sorted_payload is None:
            return
        final = spec.indices.raw if spec.indices else spec.payload
        cases = (
            {spec.payload: None}
            if final is spec.payload
            else {spec.payload: destination.differs(OUTPUT), final: destination.equal(OUTPUT)}
        )
        for dtype, applies in cases.items():
            with ir.when(applies):
                row, limit = self.span.open("payload", dtype, destination), self._limit("payload")
                carried = [ir.load(self.sorted_payload, rank, spec.payload) for rank in ranks]
                for position, item in zip(positions, carried):
                    row.store(position, item, position < limit)

    def _limit(self, name: str) -> Value:
        """How much of the row the destination takes: top-k wants its head, and argsort none of its keys."""
        head = ir.minimum(ir.parameter(f"{name}_head", self.radix.position), self.span.length)
        return ir.select(self.route.destination.equal(OUTPUT), head, self.span.length)
