"""From a concat or a split to the launches of join or sheet kernels."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from math import prod
from typing import NamedTuple

from lanewise import ir
from lanewise.blocks.addresses import grid_entries
from lanewise.blocks.tables import number_arguments, table_capacity
from lanewise.core.dtypes import S32, S64, DType
from lanewise.core.integers import ceil_divide, round_up
from lanewise.core.traits import SECTOR_BITS, Traits
from lanewise.core.view import View
from lanewise.ir import Address, Entry, Launch
from lanewise.kernels.copy.gpu.join import JoinSpec
from lanewise.kernels.copy.gpu.join_places import axis_arguments, is_countable
from lanewise.kernels.copy.gpu.join_shape import (
    choose_join_shape,
    lengths_of,
    rows_together,
    wants_sheets,
    with_best_rows,
)
from lanewise.kernels.copy.gpu.lanes import plan_seam
from lanewise.kernels.copy.gpu.merging import merge_launches
from lanewise.kernels.copy.gpu.plan import plan_launches
from lanewise.kernels.copy.gpu.sheet import WIDEST
from lanewise.kernels.copy.gpu.sheet_plan import plan_sheets
from lanewise.kernels.copy.gpu.tuning import TUNING, Tuning
from lanewise.kernels.copy.joint import Joint, find_joint
from lanewise.kernels.copy.problem import Problem

NARROW_SPAN = 1 << 31


class _Table(NamedTuple):
    """What each piece has in the arguments, and how many pieces fit."""

    stride_type: DType
    outer_modes: int
    is_blocked: bool
    laps: int
    capacity: int


def plan_join(
    pieces: Sequence[Problem], whole: View, axis: int, traits: Traits, tuning: Tuning = TUNING, is_split: bool = False
) -> list[Launch] | None:
    """None means that each piece is better planned as a map of its own."""
    if not is_split and (seam := plan_seam(pieces, whole, axis, traits)):
        return [seam]
    computation = pieces[0].computation
    is_alike = all(piece.computation == computation for piece in pieces)
    alike = pieces if is_alike else [piece._replace(computation=computation) for piece in pieces]  # sheets take any
    joint = find_joint(alike, whole, axis, is_split)
    if joint is None or not is_countable(joint):
        return None
    if wants_sheets(joint, is_alike, traits, tuning):
        if sheets := plan_sheets(pieces, joint, is_split, traits, tuning):
            return [sheets]
        if is_split and max(lengths_of(joint)) > WIDEST:
            return _split_in_runs(pieces, joint, axis, traits, tuning)
    if not is_alike:
        return None
    lapped = with_best_rows(joint, traits, tuning)
    table = _table_of(lapped, pieces, traits)
    if len(pieces) <= table.capacity:
        joint = lapped
    else:  # a batch is a slice of the whole and can have no laps, but idle threads cost less than a map for each piece
        table, tuning = _table_of(joint, pieces, traits), tuning._replace(least_join_turns=0)
    shape = choose_join_shape(joint, is_split, bool(pieces[0].numbers), traits, tuning)
    if shape is None:
        return None
    if len(pieces) > table.capacity:
        return None if joint.block else _in_batches(pieces, joint, axis, traits, tuning, is_split, table.capacity)
    whole_bits, piece_bits = whole.dtype.bits, joint.views[1].dtype.bits
    spec = JoinSpec(computation, is_split, whole_bits, piece_bits, **table._asdict(), **shape._asdict())
    groups, arguments = _share_out(spec, joint, traits, tuning)
    arguments |= _locate(spec, joint) | number_arguments([piece.numbers for piece in pieces])
    detail = f"{len(pieces)} pieces in rows of {joint.row_length}, {spec.reading}, chunks of {spec.width}"
    return [Launch(spec, groups, arguments, 0, whole.size * (whole_bits + piece_bits) // 8, detail)]


def plan_part(pieces: Sequence[Problem], whole: View, axis: int, traits: Traits) -> list[Launch] | None:
    return plan_join(pieces, whole, axis, traits, is_split=True)


def _table_of(joint: Joint, pieces: Sequence[Problem], traits: Traits) -> _Table:
    # A long row's step is up to a sector's worth of rows.
    reach = max(
        32 * max(map(abs, joint.outer[0].strides)), *(stop - start for start, stop in map(View.span, joint.views))
    )
    stride_type = S32 if reach < NARROW_SPAN else S64
    outer_modes, laps = round_up(len(joint.outer) - 1, 2), len(joint.laps)
    piece_bytes = 16 + (4 + outer_modes + laps) * stride_type.bytes + 8 * len(pieces[0].numbers)
    capacity = table_capacity(len(pieces), piece_bytes, traits)
    return _Table(stride_type, outer_modes, joint.is_blocked, laps, capacity)


def _part(joint: Joint, axis: int, first: int, stop: int) -> View:
    """The slice of the whole that these pieces make."""
    return joint.views[0].slice(axis, joint.ends[first - 1] if first else 0, joint.ends[stop - 1])


def _in_batches(
    pieces: Sequence[Problem], joint: Joint, axis: int, traits: Traits, tuning: Tuning, is_split: bool, capacity: int
) -> list[Launch] | None:
    launches = []
    for first in range(0, len(pieces), capacity):
        batch = pieces[first : first + capacity]
        planned = plan_join(batch, _part(joint, axis, first, first + len(batch)), axis, traits, tuning, is_split)
        if planned is None:
            return None
        launches += planned
    return launches


def _split_in_runs(pieces: Sequence[Problem], joint: Joint, axis: int, traits: Traits, tuning: Tuning) -> list[Launch]:
    """Pieces too wide for a sheet are maps. So are the narrow ones between them, unless they are worth a launch."""
    joined, alone, first = [], [], 0
    for is_wide, run in groupby(lengths_of(joint), WIDEST.__lt__):
        stop = first + len(list(run))
        batch, planned = pieces[first:stop], None
        if not is_wide and (len(batch) - 1) * joint.views[0].size // joint.row_length >= tuning.launch_seams:
            planned = plan_join(batch, _part(joint, axis, first, stop), axis, traits, tuning, is_split=True)
        joined += planned or []
        alone += [] if planned else [piece._replace(among=joint.views[0].size) for piece in batch]
        first = stop
    return [*joined, *merge_launches([launch for piece in alone for launch in plan_launches(piece, traits)], traits)]


def _share_out(spec: JoinSpec, joint: Joint, traits: Traits, tuning: Tuning) -> tuple[int, dict[str, Sequence[Entry]]]:
    """The number of groups, and which rows and chunks each thread takes."""
    rows, *others = joint.outer
    row_length = joint.row_length
    # Rows that are neighbours go together until they end on a sector, so that no two sets of lanes share one.
    is_dense = rows.strides[0] == row_length and rows.extent >= 64
    aligned = SECTOR_BITS // spec.whole_bits if is_dense and spec.unit * spec.whole_bits < 128 else spec.width
    together = rows_together(joint, aligned)
    chunks = ceil_divide(row_length * min(together, rows.extent), spec.width)
    long_rows = ceil_divide(rows.extent, together)
    column_tiles = ceil_divide(chunks, spec.threads)
    per_row = chunks if column_tiles == 1 else round_up(ceil_divide(chunks, column_tiles), traits.warp_size)
    row_step = spec.threads // per_row
    blocks = 1 if joint.laps else joint.blocks
    other_groups = blocks * column_tiles * prod(mode.extent for mode in others)
    # Many rows a thread pay for its search, as long as there are groups enough.
    per_pass = row_step * spec.unroll
    spare = other_groups * long_rows // (per_pass * traits.processors * tuning.join_groups_per_processor)
    passes = min(max(spare, 1), tuning.narrow_join_passes if spec.unit * spec.whole_bits < 128 else 1)
    row_tiles = ceil_divide(long_rows, per_pass * passes)
    rows_per_group = round_up(ceil_divide(long_rows, row_tiles), row_step)
    row_tiles = ceil_divide(long_rows, rows_per_group)
    extents = [mode.extent for mode in others] + [1] * (spec.outer_modes - len(others))
    arguments: dict[str, Sequence[Entry]] = {
        "sizes": (rows.extent, together.bit_length() - 1, chunks, rows_per_group),
        "row_step": (row_step,),
        "threads": grid_entries(row_step, per_row),
        "groups": ir.pack_radices([blocks] * spec.is_blocked + [column_tiles, row_tiles, *extents]),
    }
    return other_groups * row_tiles, arguments


def _locate(spec: JoinSpec, joint: Joint) -> dict[str, Sequence[Entry]]:
    """Where the whole and each piece lie."""
    rows, *others = joint.outer
    idle = [(0,) * len(joint.views)] * (spec.outer_modes - len(others))
    outer = [mode.strides for mode in others] + idle
    own = [joint.inner.strides, joint.axis_strides, *(mode.strides for mode in joint.laps)]
    fields = list(zip(rows.strides, joint.block_strides, *outer, *own))
    addresses = list(map(Address.of, joint.views, joint.bases))
    return {
        "whole": addresses[:1],
        "whole_strides": fields[0][: -len(own)],
        "pointers": addresses[1:],
        "piece_strides": [stride for piece in fields[1:] for stride in piece],
        **axis_arguments(joint),
    }
