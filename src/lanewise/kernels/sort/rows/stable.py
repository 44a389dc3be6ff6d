"""The stable order of rows that a group holds.

A stable sort does not widen its keys to carry positions, since a comparator of 64 bits costs three of 32. It is a radix
sort of few, huge digits, least significant first. Each pass sorts 32-bit words that have a digit on top and the key's
present place below, so that ties keep their order. Two passes serve 32-bit keys and one serves 16. Integers
are often small, so their passes end once the digits that are left agree.
"""

from __future__ import annotations

from collections.abc import Sequence

from lanewise import ir
from lanewise.core.dtypes import U32, DType
from lanewise.ir import Value
from lanewise.kernels.sort.keys import pack_halves, to_stable_key, unpack_halves
from lanewise.kernels.sort.rows.tile import Tile
from lanewise.kernels.sort.slabs import Shelf, Slabs
from lanewise.kernels.sort.teams import running_sum, synchronise


def stable_order(tile: Tile, elements: Shelf, places: Shelf, dtype: DType, descending: bool) -> list[Value]:
    """For each of this thread's ranks, the element's place in its row of `elements`. `places` is working memory."""
    block, own = tile.block, tile.block.own_place()
    place_bits = (block.row_threads * block.pitch - 1).bit_length()
    digit_bits = 32 - place_bits
    row = tile.row_place(tile.own_row())
    first = tile.member() * block.pitch

    def sort_by_digit(bits: Sequence[Value], shift: int | Value, first: Value) -> list[Value]:
        digits = [(to_stable_key(element, dtype, descending) >> shift).to(U32) for element in bits]
        words = [((digit << place_bits) + first + rank,) for rank, digit in enumerate(digits)]
        return [word & (1 << place_bits) - 1 for (word,) in Slabs(block, [places]).sort(words, tile.fewer_threads)]

    bits = elements.get(own, 0, block.height)
    if dtype.bits <= digit_bits:
        return sort_by_digit(bits, 0, first)
    shift, cells = ir.Variable(ir.constant(0, U32)), [ir.Variable(element) for element in bits]
    order = [ir.Variable(first) for _ in bits]
    earlier = [ir.Variable(first) for _ in bits[::2]]  # the last pass's order, two places a register
    varying_bits = _varying_bits(tile, elements.look_up(row, ir.constant(0, U32)), bits) if dtype.is_integer else None
    with ir.repeat():
        # Adds 0, but keeps the compiler from giving every key's place a register of its own outside the loop.
        hidden = first + ir.multiply_high(shift.get(), first)
        _assign(order, sort_by_digit([cell.get() for cell in cells], shift.get().to(elements.word), hidden))
        with ir.when(shift.get().differs(0)):
            places.put(own, 0, [place for cell in earlier for place in unpack_halves(cell.get())][: block.height])
            tile.synchronise()
            _assign(order, [places.look_up(row, cell.get()) for cell in order])
            tile.synchronise()
        shift.set(shift.get() + digit_bits)
        ir.leave_if(shift.get() >= dtype.bits)
        if varying_bits is not None:
            ir.leave_if(~_in_any(tile, varying_bits > shift.get()))
        found = [cell.get() for cell in order]
        _assign(earlier, [pack_halves(found[at : at + 2]) for at in range(0, len(found), 2)])
        _assign(cells, [elements.look_up(row, place) for place in found])
    return [cell.get() for cell in order]


def _varying_bits(tile: Tile, first: Value, elements: Sequence[Value]) -> Value:
    """Above so many low bits, this thread's elements agree with the row's first. Padding is last whatever is sorted."""
    differences, start = ir.constant(0, first.dtype), tile.member() * len(elements)
    present = ir.maximum(tile.source.length(tile.own_row(), 0), start) - start
    for place, element in enumerate(elements):
        differences = ir.select(present > place, differences | element ^ first, differences)
    return first.dtype.bits - ir.leading_zeros(differences).to(U32)


def _in_any(tile: Tile, condition: Value) -> Value:
    """Whether it holds in any of the threads that must take the same passes."""
    traits, threads = ir.traits(), tile.block.row_threads
    if threads > 1:
        threads = traits.warp_size if traits.has_shuffles and threads <= traits.warp_size else tile.threads
    synchronise(threads)  # the last pass's sum may still be being read
    return running_sum(condition.to(U32), threads)[1].differs(0)


def _assign(cells: Sequence[ir.Variable], values: Sequence[Value]) -> None:
    for cell, value in zip(cells, values):
        cell.set(value)
