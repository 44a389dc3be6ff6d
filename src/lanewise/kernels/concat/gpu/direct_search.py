"""How a thread of the direct kernel finds the piece that an element of a long row belongs to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lanewise import ir
from lanewise.blocks.tables import Table, find_piece, search_arguments
from lanewise.core.dtypes import U32
from lanewise.ir import Entry, Value
from lanewise.kernels.concat.space import ConcatSpace

LIMIT = 1 << 30  # rows, and the elements in a long row, are counted in 32 bits


class Place(NamedTuple):
    table: Table  # of its piece
    own_index: Value  # along the axis, from the piece's start
    whole_index: Value
    inner: Value
    fused: list[Value]
    row: Value  # within the long row


def is_countable(space: ConcatSpace) -> bool:
    """A long row has up to a sector's worth of rows."""
    return max(space.row_length * 32, space.outer[0].extent) < LIMIT


def axis_arguments(space: ConcatSpace) -> dict[str, Sequence[Entry]]:
    """What `Axis` reads."""
    inner, fused, own_block = space.inner.extent, [mode.extent for mode in space.fused], space.own_block or LIMIT
    blocks = [space.blocks] if fused and space.is_blocked else []
    return {
        "axis": (space.block, space.ends[-1], inner, own_block, *fused),
        "row": ir.pack_radices([inner, space.block or space.ends[-1], *fused, *blocks]),
        "own_block": ir.pack_radices([own_block]),
        **search_arguments((0, *space.ends[:-1])),
    }


class Axis:
    """The axis of the concat. `block` is the thread block's layout block, if any; a fused row has all of them."""

    def __init__(self, capacity: int, fused: int, block: Value | None) -> None:
        self._capacity, self._block = capacity, block
        # The unused word aligns the later arguments. Without it, an aligned concat has 168 instructions, not 144.
        self._block_size, self._extent, self._inner, _, *self._fused_extents = ir.parameters("axis", U32, 4 + fused)

    def place(self, column: Value) -> Place:
        has_blocks = bool(self._fused_extents) and self._block is not None
        inner, index, *fused, row = ir.digits(column, "row", 3 + len(self._fused_extents) + has_blocks)
        if self._block is not None:
            index = index + (fused.pop() if has_blocks else self._block) * self._block_size
        return Place(*find_piece(index, self._capacity), index, inner, fused, row)

    def holds(self, place: Place) -> Value:
        return place.whole_index < self._extent

    def boundary_after(self, place: Place, width: int) -> tuple[Value, Place]:
        """For a vector that starts at the place: how many of its elements are that piece's, and what follows them."""
        is_last = ir.parameter("pieces", U32).equal(place.table.piece + 1)
        following = Table(self._capacity, ir.select(is_last, 0, place.table.piece + 1))
        rest = ir.select(is_last, self._extent, following.get("piece_starts", U32)) - place.whole_index
        distance, zero = ir.minimum(rest * self._inner - place.inner, width), ir.constant(0, U32)
        carry, fused = is_last & (distance < width), []
        for digit, extent in zip(place.fused, self._fused_extents):
            digit += carry.to(U32)
            carry = digit.equal(extent)
            fused.append(ir.select(carry, 0, digit))
        return distance, Place(following, zero, zero, zero, fused, place.row + carry.to(U32))
