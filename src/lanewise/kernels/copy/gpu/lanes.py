"""Maps that a set of lanes does in registers alone, on devices with block accesses. Both are oneDNN's ideas.

A group is one set of lanes, and takes a few *rows* of one element a lane. A transposition reads a square by columns
and turns it with shuffles. A concat whose seam lies inside a channel block reads the two aligned stretches that hold
a row, and shifts their lanes together. Whatever is ragged or misaligned is left to the tile and join kernels.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import gcd, prod
from typing import Literal, NamedTuple

from lanewise import ir
from lanewise.blocks.addresses import Walk, walk_arguments
from lanewise.blocks.tables import Table, number_arguments
from lanewise.core.dtypes import POINTER, S64, U32, UNSIGNED
from lanewise.core.space import Mode, normalise
from lanewise.core.traits import Traits
from lanewise.core.view import ALIGNMENT, View
from lanewise.ir import Address, Entry, Kernel, Launch, Value
from lanewise.ir.transposition import transposed
from lanewise.kernels.copy.problem import Computation, Problem

Pattern = Literal["rows", "columns", "scattered"]  # which way a view is contiguous and aligned, if any
_SEAM_ROWS = 4


class _Rows(NamedTuple):
    """One view's part of the group's work."""

    start: Value  # this lane's element of the first row
    step: Value
    bits: int

    @staticmethod
    def of(column: int, walk: Walk, bits: Sequence[int]) -> _Rows:
        lane_step, row_step = (ir.parameter(name, S64, len(bits), column) for name in ("lane_steps", "row_steps"))
        offset = walk.offset(ir.lane_index().to(S64) * lane_step, ir.block_index(), column)
        pointer = ir.parameter("views", POINTER, len(bits), column)
        return _Rows(ir.advance(pointer, offset, UNSIGNED[bits[column]]), row_step, bits[column])

    def read(self, count: int, is_block: bool = True) -> list[Value]:
        return [ir.load(self.start, self.step * row, UNSIGNED[self.bits], subgroup=is_block) for row in range(count)]

    def write(self, rows: Value, count: int) -> None:
        for row, value in enumerate(ir.fit(rows, rows.dtype, count).elements()):
            ir.store(self.start, self.step * row, value, subgroup=True)


class TurnSpec(NamedTuple):
    computation: Computation
    bits: tuple[int, ...]  # of the outputs, and then the inputs
    patterns: tuple[Pattern, ...]  # of the inputs
    outer_modes: int

    def build(self, traits: Traits) -> Kernel:
        with ir.building("turn", traits, traits.warp_size) as builder:
            walk = Walk("outer", self.outer_modes, len(self.bits), S64, is_small=False)
            views, inputs = [_Rows.of(column, walk, self.bits) for column in range(len(self.bits))], []
            for view, pattern in zip(views[-len(self.patterns) :], self.patterns):
                rows = view.read(traits.warp_size, is_block=pattern != "scattered")
                inputs.append(ir.join(transposed(rows) if pattern == "columns" else rows))
            for view, value in zip(
                views, self.computation.apply(inputs, Table().numbers(self.computation.number_types))
            ):
                view.write(value, traits.warp_size)
        return builder.finish()


class SeamSpec(NamedTuple):
    """The axis is cut into *stretches* of `width` channels, which neither a block nor a set of lanes splits."""

    computation: Computation
    bits: tuple[int, ...]  # of the whole and its two pieces
    block: int
    width: int
    rows: int
    outer_modes: int

    def build(self, traits: Traits) -> Kernel:
        with ir.building("seam", traits, traits.warp_size) as builder:
            walk, width = Walk("outer", self.outer_modes, 4, S64, is_small=False), self.width
            seam, end = ir.parameters("ends", U32, 2)
            first = walk.offset(ir.constant(0, S64), ir.block_index(), 3).to(U32)
            channel = first + ir.lane_index() % width
            # In the second piece, the stretches that hold this one's first and last channel, or else any that exists.
            low, high = (ir.minimum(ir.maximum(first + ahead, seam), end - 1) - seam for ahead in (0, width - 1))
            before, early = self._stretch(walk, 1, first), self._stretch(walk, 2, low)
            is_before = first < seam
            early = early._replace(
                start=ir.select(is_before, before.start, early.start),
                step=ir.select(is_before, before.step, early.step),
            )
            earlier, later = (ir.join(view.read(self.rows)) for view in (early, self._stretch(walk, 2, high)))
            # Each lane offers the one that its receiver wants: the later stretch's head, or the earlier one's tail.
            offered = ir.select(ir.lane_index() % width + seam % width < width, later, earlier)
            wide = offered.to(U32) if offered.dtype.bits < 32 else offered
            shifted = ir.shuffle(wide, ir.lane_index() & -width | channel - seam & width - 1).to(offered.dtype)
            pieces = [Table(2, piece).numbers(self.computation.number_types) for piece in range(2)]
            numbers = [ir.select(channel < seam, *pair) for pair in zip(*pieces)]
            (result,) = self.computation.apply([ir.select(channel < seam, earlier, shifted)], numbers)
            self._stretch(walk, 0, first).write(ir.select(channel < end, result, 0), self.rows)
        return builder.finish()

    def _stretch(self, walk: Walk, column: int, channel: Value) -> _Rows:
        """The rows of the stretch that holds a channel of a view."""
        view, block_step = _Rows.of(column, walk, self.bits), ir.parameter("block_steps", S64, 3, column)
        offset = (channel // self.block).to(S64) * block_step + (channel % self.block & -self.width).to(S64)
        return view._replace(start=ir.advance(view.start, offset, UNSIGNED[view.bits]))


def plan_in_lanes(problem: Problem, traits: Traits) -> Launch | None:
    """A transposition in whole, aligned squares. None for any other map."""
    views, lanes, outputs = (*problem.outputs, *problem.inputs), traits.warp_size, len(problem.outputs)
    if not traits.has_subgroup_accesses or any(view.dtype.bits < 8 for view in views):
        return None
    space = normalise(views)
    across, *others = space.modes
    down = next((mode for mode in others if 1 in mode.strides[outputs:]), None)
    if space.bounds or space.folds or down is None or across.extent % lanes or down.extent % lanes:
        return None
    outer = [_tiled(mode, lanes) if mode is across or mode is down else mode for mode in space.modes]

    def pattern(column: int) -> Pattern:
        along, between = across.strides[column], down.strides[column]
        starts = [space.bases[column], *(mode.strides[column] for mode in outer)]
        if along == 1 and _are_aligned(views[column], [between, *starts]):
            return "rows"
        return "columns" if between == 1 and _are_aligned(views[column], [along, *starts]) else "scattered"

    patterns = [pattern(column) for column in range(len(views))]
    if "columns" not in patterns or set(patterns[:outputs]) != {"rows"} or space.size > ir.MAX_BLOCKS * lanes:
        return None
    steps = [pair[::-1] if each == "columns" else pair for each, *pair in zip(patterns, across.strides, down.strides)]
    bits = tuple([view.dtype.bits for view in views])
    spec = TurnSpec(problem.computation, bits, tuple(patterns[outputs:]), len(outer))
    arguments = dict(zip(("lane_steps", "row_steps"), zip(*steps)))
    return _launch(spec, [problem], views, space.bases, outer, arguments, f"axes {space}\nsquares turned in registers")


def plan_seam(pieces: Sequence[Problem], whole: View, axis: int, traits: Traits) -> Launch | None:
    """A concat of two pieces that are blocked as the whole is, with the seam inside a block. None for any other."""
    if not traits.has_subgroup_accesses or len(pieces) != 2 or pieces[0].computation != pieces[1].computation:
        return None
    views, lanes = (whole, *pieces[0].inputs, *pieces[1].inputs), traits.warp_size
    block = whole.digits[axis][0][0]
    if len(views) != 3 or views[1].dtype is not views[2].dtype or not all(_is_blocked(v, axis, block) for v in views):
        return None
    width, seam = gcd(block, lanes), views[1].shape[axis]
    space = normalise([_first_channels(view, axis, width) for view in views])
    across, *others = space.modes
    outer = [mode for mode in (_tiled(across, lanes), *others) if mode.extent > 1] or [Mode(1, (0, 0, 0))]
    block_steps = [view.digits[axis][1][1] for view in views]
    steps = zip(space.bases, block_steps, [width * (width < block)] * 3, *(mode.strides for mode in outer))
    if space.bounds or space.folds or across.extent % lanes or across.strides != (1, 1, 1) or seam % block == 0:
        return None
    if not all(map(_are_aligned, views, steps)) or prod(whole.padded) > ir.MAX_BLOCKS:
        return None
    rows = gcd(outer[0].extent, _SEAM_ROWS)
    arguments = {"lane_steps": (1, 1, 1), "row_steps": outer[0].strides, "block_steps": block_steps}
    arguments["ends"] = (seam, whole.shape[axis])
    outer = [Mode(extent, (*strides, 0)) for extent, strides in (_tiled(outer[0], rows), *outer[1:])]
    outer.append(Mode(whole.padded[axis] // width, (0, 0, 0, width)))
    spec = SeamSpec(pieces[0].computation, tuple([view.dtype.bits for view in views]), block, width, rows, len(outer))
    return _launch(spec, pieces, views, space.bases, outer, arguments, f"a seam at {seam}, joined by lane shifts")


def _is_blocked(view: View, axis: int, block: int) -> bool:
    """Whether the axis has whole blocks of this size innermost, so that the last one's padding may be read."""
    digits = view.digits[axis]
    is_whole = view.starts[axis] == 0 and view.padded[axis] % block == 0
    return len(digits) == 2 and digits[0] == (block, 1) and is_whole and view.dtype.bits >= 8


def _first_channels(view: View, axis: int, count: int) -> View:
    return view._replace(shape=(*view.shape[:axis], count + 1, *view.shape[axis + 1 :])).slice(axis, 0, count)


def _tiled(mode: Mode, extent: int) -> Mode:
    return Mode(mode.extent // extent, tuple([stride * extent for stride in mode.strides]))


def _are_aligned(view: View, offsets: Sequence[int]) -> bool:
    return not view.misalignment and gcd(*offsets) * view.dtype.bytes % ALIGNMENT == 0


def _launch(
    spec: ir.Spec,
    problems: Sequence[Problem],
    views: Sequence[View],
    bases: Sequence[int],
    outer: Sequence[Mode],
    own_arguments: Mapping[str, Sequence[Entry]],
    detail: str,
) -> Launch:
    extents, strides = zip(*outer)
    arguments = walk_arguments("outer", extents, strides, is_small=False) | number_arguments(
        [piece.numbers for piece in problems]
    )
    arguments |= own_arguments
    arguments["views"] = list(map(Address.of, views, bases))
    return Launch(spec, prod(extents), arguments, detail=detail)
