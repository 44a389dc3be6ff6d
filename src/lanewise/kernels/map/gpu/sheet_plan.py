"""From a concat or a split of dense pieces to the launch of a sheet kernel."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from lanewise import ir
from lanewise.core.integers import ceil_divide, round_up
from lanewise.core.traits import Traits
from lanewise.ir import CHUNK_BYTES, Address, Entry, Launch
from lanewise.ir.division import SMALL
from lanewise.kernels.map.gpu.access import chunk_elements
from lanewise.kernels.map.gpu.banks import NO_SWIZZLE
from lanewise.kernels.map.gpu.join_shape import lengths_of, start_of, unit_of
from lanewise.kernels.map.gpu.shape import SECTOR_BITS
from lanewise.kernels.map.gpu.sheet import WIDEST, SheetSpec, pack_length
from lanewise.kernels.map.gpu.stage import BANK_BYTES
from lanewise.kernels.map.gpu.table import number_arguments, search_arguments, table_capacity
from lanewise.kernels.map.gpu.tuning import Tuning
from lanewise.kernels.map.gpu.walk import grid_entries
from lanewise.kernels.map.joint import Joint
from lanewise.kernels.map.problem import Problem

_PIECE_BYTES = 20  # of the arguments: an address, a start, a cut, and a length with its reciprocal


class _Sheets(NamedTuple):
    cuts: list[int]  # the columns at which they start, and the row's end
    columns: int  # in the widest
    height: int  # 0 if not even the least fits local memory
    is_one_line: bool
    pitch: int  # bytes from row to row in local memory


def plan_sheets(
    pieces: Sequence[Problem], joint: Joint, is_split: bool, traits: Traits, tuning: Tuning
) -> Launch | None:
    """For dense pieces. None if they are too many for a table, or too wide for a sheet."""
    lengths, (whole, piece) = lengths_of(joint), (view.dtype for view in joint.views[:2])
    capacity = table_capacity(len(pieces), _PIECE_BYTES + 8 * len(pieces[0].numbers), traits)
    is_shifted = any(start_of(joint, column) % chunk_elements(piece.bits) for column in range(1, len(joint.views)))
    if len(pieces) > capacity or max(lengths) > WIDEST:
        return None
    starts = list(accumulate(lengths, initial=0))
    sheets = _choose_sheets(joint, starts, is_split, traits, tuning)
    if not sheets.height:
        return None
    unit = unit_of(joint)
    swizzle = _swizzle_shift(sheets.pitch, max(chunk_elements(piece.bits) * len(pieces) // joint.row_length, 1))
    spec = SheetSpec(
        pieces[0].computation,
        is_split,
        whole.bits,
        piece.bits,
        capacity,
        threads=min(tuning.threads, traits.group_threads),
        unit=unit,
        unroll=1 if is_split else tuning.sheet_unroll,
        is_shifted=is_shifted,
        is_swizzled=swizzle != NO_SWIZZLE,
        is_rotated=unit * piece.bytes == 1 and sheets.pitch <= tuning.rotated_row_bytes,
    )
    arguments = (
        _locate(joint, sheets, is_shifted and is_split) | search_arguments(starts[:-1]) | number_arguments(pieces)
    )
    arguments |= {"lengths": [pack_length(length) for length in lengths], "swizzle": (swizzle,)}
    return Launch(
        spec,
        (len(sheets.cuts) - 1) * ceil_divide(joint.outer[0].extent, sheets.height),
        arguments,
        round_up(sheets.height * sheets.pitch + CHUNK_BYTES, BANK_BYTES),
        joint.views[0].size * (whole.bytes + piece.bytes),
        f"{len(pieces)} pieces in rows of {joint.row_length}, in sheets of {sheets.height}x{sheets.columns}",
    )


def _choose_sheets(joint: Joint, starts: Sequence[int], is_split: bool, traits: Traits, tuning: Tuning) -> _Sheets:
    """Narrow pieces want high sheets, and rows are cut only where those would be much too large."""
    (whole, piece), length = (view.dtype for view in joint.views[:2]), joint.row_length
    granule = SECTOR_BITS // min(whole.bits, piece.bits)
    room = min(tuning.most_local_bytes, traits.local_bytes) - BANK_BYTES
    load = joint.views[0].size * whole.bytes // (traits.processors * tuning.sheets_per_processor)
    wanted = round_up(ceil_divide(tuning.share_bytes * len(joint.ends), length * piece.bytes), granule)
    line_bytes = tuning.read_line_bytes if is_split else tuning.written_line_bytes
    line_bytes = max(line_bytes, min(tuning.cut_sheet_bytes, load) // wanted)
    is_cut = length * whole.bytes > min(2 * line_bytes, room // granule - 2 * CHUNK_BYTES)
    cuts = _cuts(starts, line_bytes // whole.bytes) if is_cut else [0, length]
    columns = max(stop - start for start, stop in pairwise(cuts))
    pitch, row_bytes = columns * whole.bytes, joint.outer[0].strides[0] * whole.bytes
    is_one_line = len(cuts) == 2 and pitch == row_bytes
    if not is_one_line:  # no two lines may share a chunk
        pitch += CHUNK_BYTES + (row_bytes - pitch) % CHUNK_BYTES
    most = min(room // pitch, SMALL // max(stop - start for start, stop in pairwise(starts)))
    height = min(max(wanted, tuning.sheet_bytes // pitch), max(load // pitch, granule), most)
    return _Sheets(cuts, columns, height - height % granule, is_one_line, pitch)


def _cuts(starts: Sequence[int], most: int) -> list[int]:
    """Seams that are about evenly spaced, and `most` columns apart at most unless a piece is wider."""
    even, cuts = ceil_divide(starts[-1], ceil_divide(starts[-1], most)), [0]
    for start, stop in pairwise(starts[1:]):
        if start - cuts[-1] >= even or stop - cuts[-1] > most:
            cuts.append(start)
    return [*cuts, starts[-1]]


def _swizzle_shift(pitch: int, rows_apart: int) -> int:
    """For lanes that are about so many rows apart. Most odd pitches spread the rows over the banks by themselves."""
    is_near_all_banks = pitch > 4 and (pitch + 4) % BANK_BYTES <= 8
    if pitch % 4 and pitch * rows_apart % 32 and not is_near_all_banks:
        return NO_SWIZZLE
    return max(pitch * rows_apart, BANK_BYTES).bit_length() - 5


def _locate(joint: Joint, sheets: _Sheets, starts_early: bool) -> dict[str, Sequence[Entry]]:
    """Where the arrays and the sheets lie, and how many chunks a sheet has on either side."""
    (whole, piece), rows = (view.dtype for view in joint.views[:2]), joint.outer[0]
    lines = 1 if sheets.is_one_line else sheets.height
    is_aligned = sheets.is_one_line and start_of(joint, 0) % chunk_elements(whole.bits) == 0
    chunks = ceil_divide(sheets.height // lines * sheets.columns * whole.bytes, CHUNK_BYTES) + (not is_aligned)
    addresses = [Address(view.slot, base * view.dtype.bytes) for view, base in zip(joint.views, joint.bases)]
    return {
        "whole": addresses[:1],
        "pointers": addresses[1:],
        "row_bytes": (rows.strides[0] * whole.bytes,),
        "sizes": (rows.extent, sheets.height, sheets.pitch),
        "groups": ir.pack_radices([len(sheets.cuts) - 1]),
        "cuts": sheets.cuts,
        "lines": grid_entries(lines, chunks),
        "shares": grid_entries(sheets.columns, sheets.height // chunk_elements(piece.bits) + starts_early),
    }
