"""From a concat or a split to the launch of a join kernel."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import gcd, prod

from lanewise import ir
from lanewise.core.dtypes import S32, S64
from lanewise.core.integers import ceil_divide, round_up
from lanewise.core.traits import Traits
from lanewise.core.view import View
from lanewise.ir import Address, Entry, Launch, Number
from lanewise.kernels.map.gpu.join import JoinSpec
from lanewise.kernels.map.gpu.join_shape import choose_join_shape
from lanewise.kernels.map.gpu.lanes import plan_seam
from lanewise.kernels.map.gpu.shape import SECTOR_BITS
from lanewise.kernels.map.gpu.table import search_arguments, table_capacity
from lanewise.kernels.map.gpu.tuning import TUNING, Tuning
from lanewise.kernels.map.gpu.walk import grid_entries
from lanewise.kernels.map.joint import Joint, find_joint
from lanewise.kernels.map.problem import Problem

NARROW_SPAN = 1 << 31
_LIMIT = 1 << 30  # rows, and the elements in a row, are counted in 32 bits


def plan_join(
    pieces: Sequence[Problem], whole: View, axis: int, traits: Traits, tuning: Tuning = TUNING, is_split: bool = False
) -> list[Launch] | None:
    """None means that each piece is better planned as a map of its own."""
    if not is_split and (seam := plan_seam(pieces, whole, axis, traits)):
        return [seam]
    joint = find_joint(pieces, whole, axis, is_split)
    if joint is None:
        return None
    shape = choose_join_shape(joint, is_split, bool(pieces[0].numbers), traits, tuning)
    if shape is None or max(joint.row_length * 32, joint.outer[0].extent) >= _LIMIT:
        return None
    # A long row's step is up to a sector's worth of rows.
    reach = max(
        32 * max(map(abs, joint.outer[0].strides)), *(stop - start for start, stop in map(View.span, joint.views))
    )
    stride_type = S32 if reach < NARROW_SPAN else S64
    outer_modes = round_up(len(joint.outer) - 1, 2)
    piece_bytes = 16 + (4 + outer_modes) * stride_type.bytes + 8 * len(pieces[0].numbers)
    capacity = table_capacity(len(pieces), piece_bytes, traits)
    if len(pieces) > capacity:
        return None if joint.block else _in_batches(pieces, whole, axis, traits, tuning, is_split, joint, capacity)
    bits, is_blocked = (whole.dtype.bits, joint.views[1].dtype.bits), bool(joint.block or joint.own_block)
    computation = pieces[0].computation
    spec = JoinSpec(computation, is_split, *bits, stride_type, capacity, outer_modes, is_blocked, **shape._asdict())
    groups, local_bytes, arguments = _share_out(spec, joint, traits, tuning)
    arguments |= _locate(spec, joint)
    for index in range(len(pieces[0].numbers)):
        arguments[f"number{index}"] = [Number(piece.numbers[index]) for piece in pieces]
    detail = f"{len(pieces)} pieces in rows of {joint.row_length}, {spec.reading}, chunks of {spec.width}"
    return [Launch(spec, groups, arguments, local_bytes, whole.size * sum(bits) // 8, detail)]


def plan_part(pieces: Sequence[Problem], whole: View, axis: int, traits: Traits) -> list[Launch] | None:
    return plan_join(pieces, whole, axis, traits, is_split=True)


def _in_batches(
    pieces: Sequence[Problem],
    whole: View,
    axis: int,
    traits: Traits,
    tuning: Tuning,
    is_split: bool,
    joint: Joint,
    capacity: int,
) -> list[Launch] | None:
    launches = []
    for first in range(0, len(pieces), capacity):
        batch = pieces[first : first + capacity]
        part = whole.slice(axis, joint.ends[first - 1] if first else 0, joint.ends[first + len(batch) - 1])
        planned = plan_join(batch, part, axis, traits, tuning, is_split)
        if planned is None:
            return None
        launches += planned
    return launches


def _share_out(
    spec: JoinSpec, joint: Joint, traits: Traits, tuning: Tuning
) -> tuple[int, int, dict[str, Sequence[Entry]]]:
    """The number of groups, their local bytes, and which rows and chunks each thread takes."""
    rows, *others = joint.outer
    row_length, is_staged = joint.row_length, spec.reading == "staged"
    # Rows that are neighbours go together until they end on a sector, so that no two sets of lanes share one.
    is_dense = rows.strides[0] == row_length and rows.extent >= 64 and not is_staged
    aligned = SECTOR_BITS // spec.whole_bits if is_dense and spec.unit * spec.whole_bits < 128 else spec.width
    together = aligned // gcd(aligned, row_length)
    chunks = ceil_divide(row_length * min(together, rows.extent), spec.width)
    long_rows = ceil_divide(rows.extent, together)
    column_tiles = ceil_divide(chunks, spec.threads)
    per_row = chunks if column_tiles == 1 else round_up(ceil_divide(chunks, column_tiles), traits.lanes)
    row_step = spec.threads // per_row
    blocks = ceil_divide(joint.ends[-1], joint.block) if joint.block else 1
    other_groups = blocks * column_tiles * prod(mode.extent for mode in others)
    # Many rows a thread pay for its search, as long as there are groups enough.
    per_pass = row_step * spec.unroll
    spare = other_groups * long_rows // (per_pass * traits.processors * tuning.join_groups_per_processor)
    passes = min(max(spare, 1), tuning.narrow_join_passes if spec.unit * spec.whole_bits < 128 else 1)
    if is_staged:
        filling = other_groups * long_rows // (per_pass * traits.processors * tuning.staged_join_groups_per_processor)
        fitting = tuning.staged_join_bytes * 8 // (per_pass * together * row_length * spec.piece_bits)
        passes = max(min(filling, fitting), 1)
    row_tiles = ceil_divide(long_rows, per_pass * passes)
    rows_per_group = round_up(ceil_divide(long_rows, row_tiles), row_step)
    row_tiles = ceil_divide(long_rows, rows_per_group)
    extents = [mode.extent for mode in others] + [1] * (spec.outer_modes - len(others))
    arguments: dict[str, Sequence[Entry]] = {
        "sizes": (rows.extent, together.bit_length() - 1, chunks, rows_per_group),
        "row_step": (row_step,),
        "threads": grid_entries(row_step, per_row),
        "groups": ir.pack_radices([blocks] * spec.is_blocked + [column_tiles, row_tiles, *extents]),
        "row_length": ir.pack_radices([row_length]),
    }
    if not is_staged:
        return other_groups * row_tiles, 0, arguments
    sizes = [rows_per_group * together * stride * spec.piece_bits // 8 for stride in rows.strides[1:]]
    *starts, local_bytes = accumulate((round_up(size, ir.CHUNK_BYTES) + ir.CHUNK_BYTES for size in sizes), initial=0)
    return other_groups * row_tiles, local_bytes, {**arguments, "local_starts": starts}


def _locate(spec: JoinSpec, joint: Joint) -> dict[str, Sequence[Entry]]:
    """Where the whole and each piece lie."""
    rows, *others = joint.outer
    idle = [(0,) * len(joint.views)] * (spec.outer_modes - len(others))
    outer = [mode.strides for mode in others] + idle
    fields = list(zip(rows.strides, joint.inner.strides, joint.axis_strides, joint.block_strides, *outer))
    addresses = [Address(view.slot, base * view.dtype.bytes) for view, base in zip(joint.views, joint.bases)]
    return {
        "whole": addresses[:1],
        "whole_strides": (rows.strides[0], *fields[0][3:]),
        "pointers": addresses[1:],
        "piece_strides": [stride for piece in fields[1:] for stride in piece],
        "axis": (joint.block, joint.ends[-1]),
        **search_arguments((0, *joint.ends[:-1])),
        "inner": ir.pack_radices([joint.inner.extent]),
        "own_block": ir.pack_radices([joint.own_block or _LIMIT]),
    }
