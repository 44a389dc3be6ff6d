"""Whether the join kernel suits a concat or a split, and its launch if so."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import gcd, prod

from lanewise import ir
from lanewise.core.dtypes import S32, S64
from lanewise.core.integers import ceil_divide, round_up
from lanewise.core.traits import Traits
from lanewise.core.view import View
from lanewise.ir import Address, Entry, Launch, Number
from lanewise.kernels.map.gpu.access import chunk_elements
from lanewise.kernels.map.gpu.join import JoinSpec, divisor_arguments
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
    is_small = whole.size < tuning.small_join_elements * traits.processors
    unit = 1 if is_small else _unit(joint)
    row_length = (joint.block or joint.ends[-1]) * joint.inner.extent
    if max(row_length * 32, joint.outer[0].extent) >= _LIMIT or not (is_small or _suits(joint, unit, tuning)):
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
    threads = min(tuning.threads, traits.group_threads)
    is_staged = not (is_small or is_split) and _can_stage(joint, unit, row_length, threads, tuning)
    if is_staged and row_length <= tuning.staged_join_threads // 4:
        threads = min(threads, tuning.staged_join_threads)
    width = 1 if is_small else _width(joint, unit, row_length, tuning)
    bits = (whole.dtype.bits, joint.views[1].dtype.bits)
    unroll = tuning.unroll if is_small or is_staged else tuning.join_unroll
    shape = (threads, capacity, width, unit, unroll, outer_modes)
    spec = JoinSpec(
        pieces[0].computation, is_split, *bits, stride_type, *shape, bool(joint.block or joint.own_block), is_staged
    )
    groups, local_bytes, arguments = _share_out(spec, joint, row_length, traits, tuning)
    arguments |= _locate(spec, joint)
    for index in range(len(pieces[0].numbers)):
        arguments[f"number{index}"] = [Number(piece.numbers[index]) for piece in pieces]
    detail = f"{len(pieces)} pieces in rows of {row_length}, chunks of {width} in units of {unit}"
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


def _start(joint: Joint, column: int) -> int:
    """Elements from an aligned address to a column's first."""
    view = joint.views[column]
    return joint.bases[column] + view.misalignment // view.dtype.bytes


def _is_contiguous(joint: Joint, column: int) -> bool:
    """Whether a piece's part of a row is contiguous in the piece as well."""
    extent = joint.ends[column - 1] - (joint.ends[column - 2] if column > 1 else 0)
    inner = joint.inner
    return (inner.extent == 1 or inner.strides[column] == 1) and (
        extent == 1 or joint.axis_strides[column] == inner.extent
    )


def _unit(joint: Joint) -> int:
    """A whole chunk, a word or an element, whichever no seam or stride misaligns: three sizes keep kernels few."""
    inner, bits = joint.inner, max(view.dtype.bits for view in joint.views[:2])
    common = gcd(gcd(*joint.ends, joint.block, joint.own_block) * inner.extent, *joint.block_strides)
    for column in range(len(joint.views)):
        common = gcd(common, _start(joint, column), *(mode.strides[column] for mode in joint.outer))
        if column and not _is_contiguous(joint, column):
            common = gcd(common, inner.extent, joint.axis_strides[column]) if inner.strides[column] == 1 else 1
    return next(unit for unit in (chunk_elements(bits), max(32 // bits, 1), 1) if common % unit == 0)


def _suits(joint: Joint, unit: int, tuning: Tuning) -> bool:
    """Narrow pieces need this kernel, since each alone would write parts of sectors. Wide ones must gain by it."""
    bits = max(view.dtype.bits for view in joint.views[:2])
    piece_bytes = (joint.block or joint.ends[-1] // len(joint.ends)) * joint.inner.extent * bits // 8
    is_contiguous = all(_is_contiguous(joint, column) for column in range(1, len(joint.views)))
    if unit == chunk_elements(bits):
        return joint.outer[0].extent >= tuning.unroll or piece_bytes < tuning.wide_piece_bytes
    return piece_bytes < (tuning.wide_piece_bytes if is_contiguous else 32)


def _can_stage(joint: Joint, unit: int, row_length: int, threads: int, tuning: Tuning) -> bool:
    """Whether the units are narrow, the pieces few and dense, and a group takes many whole rows."""
    lengths = [(end - start) * joint.inner.extent for start, end in pairwise((0, *joint.ends))]
    rows, bits = joint.outer[0], joint.views[1].dtype.bits
    return (
        unit * bits < 32
        and len(lengths) <= tuning.staged_join_pieces
        and not (joint.block or joint.own_block)
        and row_length <= threads
        and rows.extent * row_length >= 16 * threads
        and list(rows.strides[1:]) == lengths
        and all(_is_contiguous(joint, column) for column in range(1, len(joint.views)))
    )


def _width(joint: Joint, unit: int, row_length: int, tuning: Tuning) -> int:
    rows, *others = joint.outer
    starts = [_start(joint, 0), joint.block_strides[0], *(mode.strides[0] for mode in others)]
    if rows.strides[0] != row_length:  # then rows cannot be put together
        starts += [row_length, rows.strides[0]]
    whole, piece = (view.dtype for view in joint.views[:2])
    wanted = max(tuning.narrow_join_bytes // whole.bytes, 2 * unit if piece.bytes >= 4 else 1)
    wanted = min(wanted, chunk_elements(max(whole.bits, piece.bits)))
    return max(gcd(wanted, *starts), unit)


def _share_out(
    spec: JoinSpec, joint: Joint, row_length: int, traits: Traits, tuning: Tuning
) -> tuple[int, int, dict[str, Sequence[Entry]]]:
    """The number of groups, their local bytes, and which rows and chunks each thread takes."""
    rows, *others = joint.outer
    # Rows that are neighbours go together until they end on a sector, so that no two sets of lanes share one.
    is_dense = rows.strides[0] == row_length and rows.extent >= 64 and not spec.is_staged
    aligned = SECTOR_BITS // spec.whole_bits if is_dense and spec.unit * spec.whole_bits < 128 else spec.width
    together = aligned // gcd(aligned, row_length)
    chunks, long_rows = row_length * together // spec.width, ceil_divide(rows.extent, together)
    column_tiles = ceil_divide(chunks, spec.threads)
    per_row = chunks if column_tiles == 1 else round_up(ceil_divide(chunks, column_tiles), traits.lanes)
    row_step = spec.threads // per_row
    blocks = ceil_divide(joint.ends[-1], joint.block) if joint.block else 1
    other_groups = blocks * column_tiles * prod(mode.extent for mode in others)
    # Many rows a thread pay for its search, as long as there are groups enough.
    per_pass = row_step * spec.unroll
    spare = other_groups * long_rows // (per_pass * traits.processors * tuning.join_groups_per_processor)
    passes = min(max(spare, 1), tuning.narrow_join_passes if spec.unit * spec.whole_bits < 128 else 1)
    if spec.is_staged:
        passes = max(tuning.staged_join_bytes * 8 // (per_pass * together * row_length * spec.piece_bits), 1)
    row_tiles = ceil_divide(long_rows, per_pass * passes)
    rows_per_group = round_up(ceil_divide(long_rows, row_tiles), row_step)
    row_tiles = ceil_divide(long_rows, rows_per_group)
    extents = [mode.extent for mode in others] + [1] * (spec.outer_modes - len(others))
    arguments: dict[str, Sequence[Entry]] = {
        "sizes": (rows.extent, together.bit_length() - 1, chunks, rows_per_group),
        "row_step": (row_step,),
        "threads": grid_entries(row_step, per_row),
        **divisor_arguments(blocks=blocks, column_tiles=column_tiles, row_tiles=row_tiles, row_length=row_length),
        **divisor_arguments(**{f"outer{mode}": extent for mode, extent in enumerate(extents)}),
    }
    if not spec.is_staged:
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
        **divisor_arguments(inner=joint.inner.extent, own_block=joint.own_block or _LIMIT),
    }
