"""Top-k of a row that stays in cache: only the keys that pass a bar become words.

The row is folded into some columns for each wanted key, and each column keeps its best. A bar that k of those pass is
passed by the k best of the row, and by few others unless the row was made for it.
"""

from __future__ import annotations

from lanewise import ir
from lanewise.core.dtypes import S64, SIGNED, U32, DType
from lanewise.ir import Value
from lanewise.kernels.sort.cpu.lookahead import LINE_BYTES
from lanewise.kernels.sort.cpu.loops import folded, number, visit_once
from lanewise.kernels.sort.cpu.operands import Row
from lanewise.kernels.sort.cpu.partition import append_chosen
from lanewise.kernels.sort.cpu.words import Buffer
from lanewise.kernels.sort.keys import to_stable_key

COLUMNS_PER_WANTED = 4
MOST_BISECTIONS = 16  # floats of both signs need about ten, and ties may never let the count come close


def line_lanes(element: DType) -> int:
    """Elements that are read at once."""
    return min(LINE_BYTES // element.bytes, 32)


def read_sieved(row: Row, length: Value, wanted: Value, work: Buffer) -> Value:
    """Gather the words of at least the best `wanted` elements. Gives their number."""
    bar, count, upcoming = _bar(row, length, wanted, work.planes[0]), ir.Variable(number(0)), row.upcoming(1)[0]

    def keep_passing(position: Value, width: int) -> None:
        if upcoming.is_dense:
            ir.prefetch(upcoming.at(position).pointer)
        key = _key(row, position, width)
        # Once there are enough, a tie with the bar loses to all of them.
        passes = ir.select(count.get() < wanted, ir.mask_bits(key <= bar), ir.mask_bits(key < bar))
        with ir.when(passes.differs(0)):
            append_chosen(work, count, row.read(position, width), passes)

    visit_once(number(0), length, line_lanes(row.words.element), keep_passing)
    return count.get()


def _key(row: Row, position: Value, width: int) -> Value:
    """As narrow as the element, so that a vector holds as many as it can, and signed."""
    element = row.words.element
    flips = (-ir.parameter("descending", U32).to(S64) ^ 1 << element.bits - 1).to(element.raw)
    return (to_stable_key(row.keys.load(position, width), element) ^ flips).bits_as(SIGNED[element.bits])


def _bar(row: Row, length: Value, wanted: Value, bests: Value) -> Value:
    lanes, dtype = line_lanes(row.words.element), SIGNED[row.words.element.bits]
    whole = length & -lanes
    columns = ir.minimum(COLUMNS_PER_WANTED * wanted + lanes - 1 & -lanes, whole)
    least, greatest = (ir.Variable(ir.constant(limit, dtype, lanes)) for limit in reversed(dtype.limits))
    with ir.count(0, columns, lanes) as column:
        best = ir.Variable(_key(row, column, lanes))
        with ir.count(column + columns, whole, columns) as position:
            best.set(ir.minimum(best.get(), _key(row, position, lanes)))
        ir.store(bests, column, best.get())
        least.set(ir.minimum(least.get(), best.get()))
        greatest.set(ir.maximum(greatest.get(), best.get()))
    low, high = ir.Variable(folded(ir.minimum, least.get())), ir.Variable(folded(ir.maximum, greatest.get()))
    with ir.count(0, MOST_BISECTIONS):
        ir.leave_if(low.get() >= high.get())
        middle, passing = (low.get() & high.get()) + ((low.get() ^ high.get()) >> 1), ir.Variable(number(0))
        with ir.count(0, columns, lanes) as column:
            passes = ir.mask_bits(ir.load(bests, column, dtype, lanes) <= middle)
            passing.set(passing.get() + ir.popcount(passes).to(S64))
        excess = passing.get() - wanted
        low.set(ir.select(excess < 0, middle + 1, low.get()))
        high.set(ir.select(excess < 0, high.get(), middle))
        ir.leave_if((excess >= 0) & (excess <= (wanted >> 3) + 2))
    return ir.select(columns < wanted, dtype.limits[1], high.get())
