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
        # The unused words align the later arguments. With one fewer, an aligned concat has 168 instructions, not 144.
        self._block_size, self._extent, _, _, *self._fused_extents = ir.parameters("axis", U32, 4 + fused)

    def place(self, column: Value) -> Place:
        has_blocks = bool(self._fused_extents) and self._block is not None
        inner, index, *fused, row = ir.digits(column, "row", 3 + len(self._fused_extents) + has_blocks)
        if self._block is not None:
            index = index + (fused.pop() if has_blocks else self._block) * self._block_size
        return Place(*find_piece(index, self._capacity), index, inner, fused, row)

    def holds(self, place: Place) -> Value:
        return place.whole_index < self._extent
