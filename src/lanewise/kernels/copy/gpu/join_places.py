"""How a thread of the join kernel finds the piece that an element of a long row belongs to, and the seam after it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lanewise import ir
from lanewise.blocks.tables import Table, find_piece, search_arguments
from lanewise.core.dtypes import U32
from lanewise.ir import Entry, Value
from lanewise.kernels.copy.joint import Joint

LIMIT = 1 << 30  # rows, and the elements in a long row, are counted in 32 bits


class Place(NamedTuple):
    table: Table  # of its piece
    own_index: Value  # along the axis, from the piece's start
    whole_index: Value
    inner: Value
    laps: list[Value]
    row: Value  # within the long row


class Seam(NamedTuple):
    distance: Value  # in elements, and at most a chunk's
    later: Place  # of the element after it
    stop: Value | None  # the distance to the whole's padding, likewise


def is_countable(joint: Joint) -> bool:
    """A long row has up to a sector's worth of rows."""
    return max(joint.row_length * 32, joint.outer[0].extent) < LIMIT


def axis_arguments(joint: Joint) -> dict[str, Sequence[Entry]]:
    """What `Axis` reads."""
    inner, laps, own_block = joint.inner.extent, [mode.extent for mode in joint.laps], joint.own_block or LIMIT
    blocks = [joint.blocks] if laps and joint.is_blocked else []
    return {
        "axis": (joint.block, joint.ends[-1], inner, own_block, *laps),
        "row": ir.pack_radices([inner, joint.block or joint.ends[-1], *laps, *blocks]),
        "own_block": ir.pack_radices([own_block]),
        **search_arguments((0, *joint.ends[:-1])),
    }


class Axis:
    """The axis of the join. If an array has it in blocks, `block` is the group's; but laps go through all blocks."""

    def __init__(self, capacity: int, laps: int, block: Value | None) -> None:
        self._capacity, self._block = capacity, block
        self._block_size, self._extent, self._inner, self._own_block, *self._laps = ir.parameters("axis", U32, 4 + laps)

    def place(self, column: Value) -> Place:
        has_blocks = bool(self._laps) and self._block is not None
        inner, index, *laps, row = ir.digits(column, "row", 3 + len(self._laps) + has_blocks)
        if self._block is not None:
            index = index + (laps.pop() if has_blocks else self._block) * self._block_size
        return Place(*find_piece(index, self._capacity), index, inner, laps, row)

    def holds(self, place: Place) -> Value:
        return place.whole_index < self._extent

    def seam_after(self, place: Place, width: int) -> Seam:
        """In a chunk that starts at the place."""
        is_last = ir.parameter("pieces", U32).equal(place.table.piece + 1)
        following = Table(self._capacity, ir.select(is_last, 0, place.table.piece + 1))
        rest = ir.select(is_last, self._extent, following.get("piece_starts", U32)) - place.whole_index
        if self._block is not None:
            return self._seam_in_block(place, width, following, rest)
        distance, zero = ir.minimum(rest * self._inner - place.inner, width), ir.constant(0, U32)
        carry, laps = is_last & (distance < width), []
        for digit, extent in zip(place.laps, self._laps):
            lap = digit + carry.to(U32)
            carry = lap.equal(extent)
            laps.append(ir.select(carry, 0, lap))
        return Seam(distance, Place(following, zero, zero, zero, laps, place.row + carry.to(U32)), None)

    def _seam_in_block(self, place: Place, width: int, following: Table, rest: Value) -> Seam:
        """The chunk stays in its row, but the piece's own block may end before the piece does."""
        stop = ir.minimum(self._extent - ir.minimum(place.whole_index, self._extent), width)
        in_own_block, _ = ir.digits(place.own_index, "own_block")
        distance = ir.minimum(ir.minimum(rest, self._own_block - in_own_block), stop)
        goes_on = distance < rest
        table = following._replace(piece=ir.select(goes_on, place.table.piece, following.piece))
        own_index = ir.select(goes_on, place.own_index + distance, 0)
        return Seam(distance, place._replace(table=table, own_index=own_index), stop)
