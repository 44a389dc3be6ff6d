"""Top-k of a row that stays in cache: only the keys that pass a threshold become words.

The row is folded into some columns for each wanted key, and each column keeps its best. A threshold that k of those
pass is passed by the k best of the row, and by few others unless the row was made for it.
"""

from __future__ import annotations

from lanewise import ir
from lanewise.blocks.accumulation import folded
from lanewise.blocks.rows import Arguments
from lanewise.core.dtypes import S64, SIGNED, U32, DType
from lanewise.core.traits import CPU_LINE_BYTES
from lanewise.ir import Value
from lanewise.kernels.sort.cpu.loops import number, sweep
from lanewise.kernels.sort.cpu.operands import RowOperands
from lanewise.kernels.sort.cpu.partition import MOST_LANES, permutations
from lanewise.kernels.sort.cpu.words import Buffer
from lanewise.kernels.sort.keys import Key, to_stable_key
from lanewise.kernels.sort.problem import CACHED_LENGTH

LEAST_RATIO = 3  # of the length to k. Here partitions are as fast; at 10 they take nearly twice as long
COLUMNS_PER_WANTED = 4
MOST_BISECTIONS = 16  # floats of both signs need about ten, and ties may never let the count come close
PREFETCH_BYTES = 2048
_STRETCH = 32  # keys that share a mask


def read_filtered(row: RowOperands, length: Value, wanted: Value, work: Buffer) -> Value:
    """Gather the words of at least the best `wanted` elements. Gives their number."""
    dtype, keys = SIGNED[row.words.element.bits], _narrow_keys(row, length)
    count, positions = _passing(keys, length, wanted, _threshold(keys, dtype, length, wanted, work.planes[0]))

    def read(place: Value, width: int) -> Key:
        bits = row.keys.gather([ir.load(positions, place + lane, U32).to(S64) for lane in range(width)])
        return row.words.with_index(row.words.rank(bits), ir.load(positions, place, U32, width).to(row.words.word))

    sweep(count, row.words.lanes, read, work.store)
    return count


def suits_filter(length: int, wanted: int) -> bool:
    return LEAST_RATIO * wanted <= length <= CACHED_LENGTH


def filter_arguments() -> Arguments:
    return {"set_bits": permutations(MOST_LANES, 1)}


def _narrow_keys(row: RowOperands, length: Value) -> Value:
    """In the task's own memory: signed, and as narrow as the elements, so that a vector holds as many as it can."""
    element = row.words.element
    keys = ir.shared_memory((CACHED_LENGTH + _STRETCH) * element.bytes)
    flips = (-ir.parameter("descending", U32).to(S64) ^ 1 << element.bits - 1).to(element.raw)

    def read(position: Value, width: int) -> Value:
        if row.keys.is_dense and width > 1:
            ir.prefetch(row.keys.at(position + PREFETCH_BYTES // element.bytes).pointer)
        return to_stable_key(row.keys.load(position, width), element) ^ flips

    sweep(length, CPU_LINE_BYTES // element.bytes, read, lambda position, key: ir.store(keys, position, key))
    ir.store(keys, length, ir.constant(SIGNED[element.bits].limits[1], element.raw, _STRETCH))
    return keys


def _threshold(keys: Value, dtype: DType, length: Value, wanted: Value, bests: Value) -> Value:
    lanes = min(CPU_LINE_BYTES // dtype.bytes, _STRETCH)
    whole = length & -lanes
    columns = ir.minimum(COLUMNS_PER_WANTED * wanted + lanes - 1 & -lanes, whole)
    least, greatest = (ir.Variable(ir.constant(limit, dtype, lanes)) for limit in reversed(dtype.limits))
    with ir.count(0, columns, lanes) as column:
        best = ir.Variable(ir.load(keys, column, dtype, lanes))
        with ir.count(column + columns, whole, columns) as position:
            best.set(ir.minimum(best.get(), ir.load(keys, position, dtype, lanes)))
        ir.store(bests, column, best.get())
        least.set(ir.minimum(least.get(), best.get()))
        greatest.set(ir.maximum(greatest.get(), best.get()))
    low, high = ir.Variable(folded(ir.minimum, least.get())), ir.Variable(folded(ir.maximum, greatest.get()))
    with ir.count(0, MOST_BISECTIONS):
        ir.leave_if(low.get() >= high.get())
        middle, failing = (low.get() & high.get()) + ((low.get() ^ high.get()) >> 1), ir.Variable(number(0))
        with ir.count(0, columns, lanes) as column:
            fails = ir.mask_bits(ir.load(bests, column, dtype, lanes) > middle)
            failing.set(failing.get() + ir.popcount(fails).to(S64))
        excess = columns - failing.get() - wanted
        low.set(ir.select(excess < 0, middle + 1, low.get()))
        high.set(ir.select(excess < 0, high.get(), middle))
        ir.leave_if((excess >= 0) & (excess <= (wanted >> 3) + 2))
    return ir.select(columns < wanted, dtype.limits[1], high.get())


def _passing(keys: Value, length: Value, wanted: Value, threshold: Value) -> tuple[Value, Value]:
    """How many keys pass, and their positions. No branch depends on a single key, as none could be foreseen."""
    stretches, listed = ir.shared_memory(8 * (CACHED_LENGTH // _STRETCH + 1)), ir.Variable(number(0))
    start, count = ir.Variable(number(0)), ir.Variable(number(0))
    for takes_ties in (True, False):  # once there are enough, a tie with the threshold loses to all of them
        with ir.count(start.get(), length, _STRETCH) as position:
            key = ir.load(keys, position, threshold.dtype, _STRETCH)
            mask = ~ir.mask_bits(key > threshold) if takes_ties else ir.mask_bits(key < threshold)
            ir.store(stretches, 2 * listed.get(), position.to(U32))
            ir.store(stretches, 2 * listed.get() + 1, mask)
            listed.set(listed.get() + mask.differs(0).to(S64))
            if takes_ties:
                start.set(position + _STRETCH)
                count.set(count.get() + ir.popcount(mask).to(S64))
                ir.leave_if(count.get() >= wanted)
    positions, count = ir.shared_memory(4 * (CACHED_LENGTH + _STRETCH)), ir.Variable(number(0))
    with ir.count(0, listed.get()) as entry:
        first, mask = (ir.load(stretches, 2 * entry + field, U32) for field in range(2))
        mask &= 0xFFFFFFFF >> ir.maximum(first.to(S64) + _STRETCH - length, 0).to(U32)
        for lane in range(0, _STRETCH, MOST_LANES):
            bits = mask >> lane & (1 << MOST_LANES) - 1
            nibbles = ir.parameter("set_bits", U32, 1 << MOST_LANES, bits) >> ir.vector(range(0, 32, 4), U32)
            ir.store(positions, count.get(), (nibbles & 15) + (ir.fit(first, U32, MOST_LANES) + lane))
            count.set(count.get() + ir.popcount(bits).to(S64))
    return count.get(), positions
