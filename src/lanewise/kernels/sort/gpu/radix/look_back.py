"""How many keys of a digit lie in the earlier tiles of a row. A thread asks about one digit.

Where blocks may wait for each other this is Merrill and Garland's decoupled look-back, as in Adinets and Merrill's
Onesweep. A tile publishes its own count, adds up those of the tiles before it until it meets one that has published a
running total, and then publishes its own running total. The top two bits of a word tell which it is. Their meaning
rotates from pass to pass, so the totals that one pass leaves read as "not yet" in the next, and nothing is cleared.
"""

from __future__ import annotations

from lanewise import ir
from lanewise.core.dtypes import POINTER, U32
from lanewise.ir import Value
from lanewise.kernels.sort.gpu.radix.spans import Span

NOT_YET, OWN_COUNT, RUNNING_TOTAL = range(3)
WINDOW = 4  # tiles whose words are fetched at once: 2^24 keys take 396 us with 1, 373 with 4 and 379 with 8 on an H100
SPANS_AT_ONCE = 16


def publish_count(span: Span, turn: Value, digit: Value, count: Value) -> None:
    _publish(span, turn, digit, count, ir.select(span.order.equal(0), RUNNING_TOTAL, OWN_COUNT, U32))


def look_back(span: Span, turn: Value, digit: Value, count: Value) -> Value:
    """The count before this tile."""
    position, bins, tiles = span.radix.position, span.radix.bins, ir.parameter("tiles", POINTER)
    count_bits, not_yet = position.bits - 2, _tag(span, turn, ir.constant(NOT_YET, U32))

    def fetch(tile: Value) -> Value:
        return ir.load(tiles, tile * bins + digit, position, coherent=True) - not_yet

    before, last_seen = ir.Variable(ir.constant(0, position)), ir.Variable(span.number)
    with ir.when(span.order.differs(0)), ir.repeat():
        # The row's first tile ends the search, so nothing before it is fetched.
        earlier = [
            last_seen.get() - ir.minimum(last_seen.get() - (span.number - span.order), back + 1)
            for back in range(WINDOW)
        ]
        for tile, word in zip(earlier, [ir.Variable(fetch(tile)) for tile in earlier]):
            with ir.repeat():
                ir.leave_if(word.get() >= OWN_COUNT << count_bits)
                word.set(fetch(tile))
            before.set(before.get() + word.get())
            ir.leave_if(word.get() >= RUNNING_TOTAL << count_bits)
        last_seen.set(earlier[-1])
    total = before.get() & (1 << count_bits) - 1
    _publish(span, turn, digit, total + count, ir.constant(RUNNING_TOTAL, U32))
    return total


def add_up_spans(span: Span, digit: Value) -> tuple[Value, Value]:
    """The count in the spans before this one and in the whole row, from what an earlier launch stored."""
    position, tiles = span.radix.position, ir.parameter("tiles", POINTER)
    spans = ((span.length - 1) // span.room + 1).to(U32)
    row_start = (span.number - span.order) * span.radix.bins + digit
    before, total = (ir.Variable(ir.constant(0, position)) for _ in range(2))
    with ir.count(0, spans, SPANS_AT_ONCE) as first:
        orders = [first + turn for turn in range(SPANS_AT_ONCE)]
        counts = [ir.load(tiles, row_start + order * span.radix.bins, position, mask=order < spans) for order in orders]
        for order, count in zip(orders, counts):
            before.set(before.get() + ir.select(order < span.order, count, 0))
            total.set(total.get() + count)
    return before.get(), total.get()


def _tag(span: Span, turn: Value, state: Value) -> Value:
    return (turn * RUNNING_TOTAL + state).to(span.radix.position) << span.radix.position.bits - 2


def _publish(span: Span, turn: Value, digit: Value, count: Value, state: Value) -> None:
    word = _tag(span, turn, state) + count
    ir.store(ir.parameter("tiles", POINTER), span.number * span.radix.bins + digit, word, coherent=True)
