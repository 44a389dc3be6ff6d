"""How a thread of the join kernel finds the piece that an element of a long row belongs to, and the seam after it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import U32
from lanewise.ir import Entry, Value
from lanewise.kernels.map.gpu.table import Table, find_piece, search_arguments
from lanewise.kernels.map.joint import Joint

LIMIT = 1 << 30  # rows, and the elements in a long row, are counted in 32 bits


class Place(NamedTuple):
    table: Table  # of its piece
    own_index: Value  # along the axis, from the piece's start
    whole_index: Value
    inner: Value
    lap: Value | None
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
    inner, laps, own_block = joint.inner.extent, joint.laps.extent, joint.own_block or LIMIT
    return {
        "axis": (joint.block, joint.ends[-1], inner, laps, own_block),
        "row": ir.pack_radices([inner, joint.block or joint.ends[-1]] + [laps] * (laps > 1)),
        "own_block": ir.pack_radices([own_block]),
        **search_arguments((0, *joint.ends[:-1])),
    }


class Axis:
    """The axis of the join, or the given block of it."""

    def __init__(self, capacity: int, has_laps: bool, block: Value | None) -> None:
        self._capacity, self._has_laps = capacity, has_laps
        block_size, self._extent, self._inner, self._laps, self._own_block = ir.parameters("axis", U32, 5)
        self._first = None if block is None else block * block_size

    def place(self, column: Value) -> Place:
        inner, index, *laps, row = ir.digits(column, "row", 3 + self._has_laps)
        if self._first is not None:
            index = index + self._first
        return Place(*find_piece(index, self._capacity), index, inner, laps[0] if laps else None, row)

    def holds(self, place: Place) -> Value:
        return place.whole_index < self._extent

    def seam_after(self, place: Place, width: int) -> Seam:
        """In a chunk that starts at the place."""
        is_last = ir.parameter("pieces", U32).equal(place.table.piece + 1)
        following = Table(self._capacity, ir.select(is_last, 0, place.table.piece + 1))
        rest = ir.select(is_last, self._extent, following.get("piece_starts", U32)) - place.whole_index
        if self._first is not None:
            return self._seam_in_block(place, width, following, rest)
        distance, zero, lap = ir.minimum(rest * self._inner - place.inner, width), ir.constant(0, U32), place.lap
        wraps = is_last & (distance < width)
        if lap is not None:
            lap = lap + wraps.to(U32)
            wraps = lap.equal(self._laps)
            lap = ir.select(wraps, 0, lap)
        return Seam(distance, Place(following, zero, zero, zero, lap, place.row + wraps.to(U32)), None)

    def _seam_in_block(self, place: Place, width: int, following: Table, rest: Value) -> Seam:
        """The chunk stays in its row, but the piece's own block may end before the piece does."""
        stop = ir.minimum(self._extent - ir.minimum(place.whole_index, self._extent), width)
        in_own_block, _ = ir.digits(place.own_index, "own_block")
        distance = ir.minimum(ir.minimum(rest, self._own_block - in_own_block), stop)
        goes_on = distance < rest
        table = following._replace(piece=ir.select(goes_on, place.table.piece, following.piece))
        own_index = ir.select(goes_on, place.own_index + distance, 0)
        return Seam(distance, place._replace(table=table, own_index=own_index), stop)
