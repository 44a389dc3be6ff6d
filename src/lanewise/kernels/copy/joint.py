"""The normal form of a concat or split whose pieces are alike: one computation, and nothing read but each piece."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

from lanewise.core.integers import ceil_divide
from lanewise.core.space import Mode, normalise
from lanewise.core.view import View
from lanewise.kernels.copy.problem import Problem


class Joint(NamedTuple):
    """Column 0 is the whole array, and column 1 + p is piece p's own.

    In the whole, a *row* is contiguous: the inner mode times the axis, or one block of it. Index a along the axis,
    counted from the start of a column's own array, is at `a % block * axis_stride + a // block * block_stride`.

    A row may be lengthened by outer modes, and is then several *laps* through the pieces, in all of the blocks.
    """

    views: tuple[View, ...]
    bases: tuple[int, ...]
    inner: Mode  # of extent 1 if the axis is innermost
    outer: tuple[Mode, ...]  # at least one, by ascending stride in the whole
    ends: tuple[int, ...]  # where each piece ends along the axis
    block: int  # the whole's block along the axis, or 0 if it has none
    own_block: int  # likewise for all the pieces
    axis_strides: tuple[int, ...]
    block_strides: tuple[int, ...]
    laps: tuple[Mode, ...] = ()

    @property
    def is_blocked(self) -> bool:
        """Whether the whole or the pieces have the axis in blocks."""
        return bool(self.block or self.own_block)

    @property
    def blocks(self) -> int:
        return ceil_divide(self.ends[-1], self.block) if self.block else 1

    @property
    def row_length(self) -> int:
        lap = self.inner.extent * (self.block or self.ends[-1])
        return lap * prod([mode.extent for mode in self.laps]) * self.blocks if self.laps else lap

    def with_laps(self) -> Iterator[Joint]:
        """The same join with ever longer rows, as far as the whole is contiguous."""
        length = self.row_length
        for count, mode in enumerate(self.outer[:-1], 1):
            if mode.strides[0] != length:
                break
            length *= mode.extent
            if not self.block or self.block_strides[0] == length:
                yield self._replace(laps=self.outer[:count], outer=self.outer[count:])


def find_joint(pieces: Sequence[Problem], whole: View, axis: int, is_split: bool) -> Joint | None:
    """None if the pieces are not alike, hold 4-bit elements, or do not lie in such rows."""
    computation = pieces[0].computation
    if any(len(piece.inputs) != 1 or piece.computation != computation for piece in pieces):
        return None
    views = (whole, *[piece.outputs[0] if is_split else piece.inputs[0] for piece in pieces])
    digits = [view.digits[axis] for view in views]
    blocks = [axis_digits[0][0] if len(axis_digits) == 2 else 0 for axis_digits in digits]
    if (
        any(len(axis_digits) > 2 for axis_digits in digits)
        or len(set(blocks[1:])) > 1
        or any(view.dtype.bits == 4 or view.starts[axis] or view.misalignment % view.dtype.bytes for view in views)
        or (is_split and any(view.padded != view.shape for view in views[1:]))
    ):
        return None
    across = whole.slice(axis, 0, 1)
    space = normalise([across._replace(padded=across.shape) if is_split else across, *views[1:]])
    if space.bounds or space.folds:
        return None
    axis_strides = tuple([axis_digits[0][1] for axis_digits in digits])
    modes = [mode for mode in space.modes if mode.extent > 1]
    single = Mode(1, (0,) * len(views))
    inner = modes.pop(0) if modes and modes[0].strides[0] == 1 else single
    if axis_strides[0] != inner.extent:
        return None
    ends = tuple(accumulate(view.shape[axis] for view in views[1:]))
    block_strides = tuple([axis_digits[-1][1] if block else 0 for axis_digits, block in zip(digits, blocks)])
    outer = tuple(modes) or (single,)
    return Joint(views, space.bases, inner, outer, ends, blocks[0], blocks[1], axis_strides, block_strides)
