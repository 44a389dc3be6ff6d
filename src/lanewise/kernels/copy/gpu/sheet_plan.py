"""From a concat or a split of dense pieces to the launch of a sheet kernel."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import gcd, prod
from typing import NamedTuple

from lanewise import ir
from lanewise.blocks.addresses import grid_entries
from lanewise.blocks.swizzle import BANK_BYTES, NO_SWIZZLE, swizzle_shift
from lanewise.blocks.tables import number_arguments, search_arguments, table_capacity
from lanewise.blocks.vectors import vector_elements
from lanewise.core.integers import ceil_divide, round_up
from lanewise.core.space import Mode
from lanewise.core.traits import SECTOR_BITS, Traits
from lanewise.ir import VECTOR_BYTES, Address, Entry, Launch
from lanewise.ir.division import SMALL
from lanewise.kernels.copy.gpu.join_shape import lengths_of, start_of, unit_of
from lanewise.kernels.copy.gpu.sheet import WIDEST, Kind, SheetSpec, pack_length
from lanewise.kernels.copy.gpu.tuning import Tuning
from lanewise.kernels.copy.joint import Joint
from lanewise.kernels.copy.problem import Problem

_PIECE_BYTES = 24  # of the arguments: an address, a start, a cut, a kind, and a length with its reciprocal
_MOST_KINDS = 4  # each searches all of a sheet's columns


class _Sheets(NamedTuple):
    cuts: list[int]  # the columns at which they start, and the row's end
    columns: int  # in the widest
    height: int  # 0 if not even the least fits local memory
    is_one_line: bool
    pitch: int  # bytes from row to row in local memory


def plan_sheets(
    pieces: Sequence[Problem], joint: Joint, is_split: bool, traits: Traits, tuning: Tuning
) -> Launch | None:
    """For dense pieces. None if they are too many for a table, of too many kinds, or too wide for a sheet."""
    lengths, (whole, *views), outer_modes = lengths_of(joint), joint.views, round_up(len(joint.outer) - 1, 2)
    own_kinds = [Kind(piece.computation, view.dtype.bits) for piece, view in zip(pieces, views)]
    kinds = tuple(dict.fromkeys(own_kinds))
    numbers = sum(len(kind.computation.number_types) for kind in kinds)
    capacity = table_capacity(len(pieces), _PIECE_BYTES + 8 * (numbers + outer_modes), traits)
    if len(pieces) > capacity or len(kinds) > _MOST_KINDS or max(lengths) > WIDEST:
        return None
    starts, narrowest = list(accumulate(lengths, initial=0)), min(kind.bits for kind in kinds)
    sheets = _choose_sheets(joint, starts, narrowest, is_split, traits, tuning)
    if not sheets.height:
        return None
    unit = unit_of(joint)
    swizzle = _choose_swizzle(sheets.pitch, max(vector_elements(narrowest) * len(pieces) // joint.row_length, 1))
    spec = SheetSpec(
        kinds,
        is_split,
        whole.dtype.bits,
        capacity,
        outer_modes,
        threads=min(tuning.threads, traits.block_threads),
        unit=unit,
        unroll=1 if is_split else tuning.sheet_unroll,
        is_shifted=not all(_is_aligned(joint, column) for column in range(1, len(joint.views))),
        is_swizzled=swizzle != NO_SWIZZLE,
        is_rotated=all(unit * kind.bits == 8 for kind in kinds) and sheets.pitch <= tuning.rotated_row_bytes,
    )
    groups, arguments = _locate(spec, joint, sheets)
    arguments |= search_arguments(starts[:-1]) | _kind_arguments(spec, sheets, pieces, own_kinds)
    arguments |= {"lengths": [pack_length(length) for length in lengths], "swizzle": (swizzle,)}
    shared_bytes = round_up(sheets.height * sheets.pitch + VECTOR_BYTES, BANK_BYTES)
    detail = f"{len(pieces)} pieces in rows of {joint.row_length}, in sheets of {sheets.height}x{sheets.columns}"
    return Launch(spec, groups, arguments, shared_bytes, whole.size * (whole.dtype.bits + narrowest) // 8, detail)


def _is_aligned(joint: Joint, column: int) -> bool:
    """Whether a view's first row starts a chunk, at every outer index."""
    starts = gcd(start_of(joint, column), *(mode.strides[column] for mode in joint.outer[1:]))
    return starts % vector_elements(joint.views[column].dtype.bits) == 0


def _choose_sheets(
    joint: Joint, starts: Sequence[int], piece_bits: int, is_split: bool, traits: Traits, tuning: Tuning
) -> _Sheets:
    """Narrow pieces want high sheets, and rows are cut only where those would be much too large."""
    whole, length, rows = joint.views[0].dtype, joint.row_length, joint.outer[0]
    granule = SECTOR_BITS // min(whole.bits, piece_bits)
    room = min(tuning.most_shared_bytes, traits.shared_bytes) - BANK_BYTES
    load = joint.views[0].size * whole.bytes // (traits.processors * tuning.sheets_per_processor)
    wanted = round_up(ceil_divide(tuning.share_bytes * 8 * len(joint.ends), length * piece_bits), granule)
    line_bytes = tuning.read_line_bytes if is_split else tuning.written_line_bytes
    line_bytes = max(line_bytes, min(tuning.cut_sheet_bytes, load) // wanted)
    is_cut = length * whole.bytes > min(2 * line_bytes, room // granule - 2 * VECTOR_BYTES)
    cuts = _cuts(starts, line_bytes // whole.bytes) if is_cut else [0, length]
    columns = max(stop - start for start, stop in pairwise(cuts))
    pitch, row_bytes = columns * whole.bytes, rows.strides[0] * whole.bytes
    is_one_line = len(cuts) == 2 and pitch == row_bytes
    if not is_one_line:  # no two lines may share a chunk
        pitch += VECTOR_BYTES + (row_bytes - pitch) % VECTOR_BYTES
    most = min(
        room // pitch, round_up(rows.extent, granule), SMALL // max(stop - start for start, stop in pairwise(starts))
    )
    height = min(max(wanted, tuning.sheet_bytes // pitch), max(load // pitch, granule), most)
    return _Sheets(cuts, columns, height - height % granule, is_one_line, pitch)


def _cuts(starts: Sequence[int], most: int) -> list[int]:
    """Seams that are about evenly spaced, and `most` columns apart at most unless a piece is wider."""
    even, cuts = ceil_divide(starts[-1], ceil_divide(starts[-1], most)), [0]
    for start, stop in pairwise(starts[1:]):
        if start - cuts[-1] >= even or stop - cuts[-1] > most:
            cuts.append(start)
    return [*cuts, starts[-1]]


def _choose_swizzle(pitch: int, rows_apart: int) -> int:
    """For lanes that are about so many rows apart. Most odd pitches spread the rows over the banks by themselves."""
    is_near_all_banks = pitch > 4 and (pitch + 4) % BANK_BYTES <= 8
    if pitch % 4 and pitch * rows_apart % 32 and not is_near_all_banks:
        return NO_SWIZZLE
    return swizzle_shift(pitch * rows_apart)


def _locate(spec: SheetSpec, joint: Joint, sheets: _Sheets) -> tuple[int, dict[str, Sequence[Entry]]]:
    """The number of sheets; and where they, their lines and the arrays lie."""
    size, (rows, *others) = joint.views[0].dtype.bytes, joint.outer
    others += [Mode(1, (0,) * len(joint.views))] * (spec.outer_modes - len(others))
    counts = [len(sheets.cuts) - 1, ceil_divide(rows.extent, sheets.height), *(mode.extent for mode in others)]
    lines = 1 if sheets.is_one_line else sheets.height
    chunks = ceil_divide(sheets.height // lines * sheets.columns * size, VECTOR_BYTES)
    addresses = list(map(Address.of, joint.views, joint.bases))
    return prod(counts), {
        "whole": addresses[:1],
        "whole_strides": [mode.strides[0] for mode in others],
        "pointers": addresses[1:],
        "pointers_strides": [mode.strides[column] for column in range(1, len(addresses)) for mode in others],
        "row_bytes": (rows.strides[0] * size,),
        "sizes": (rows.extent, sheets.height, sheets.pitch),
        "groups": ir.pack_radices(counts[:-1]),
        "cuts": sheets.cuts,
        "lines": grid_entries(lines, chunks + (not (sheets.is_one_line and _is_aligned(joint, 0)))),
    }


def _kind_arguments(
    spec: SheetSpec, sheets: _Sheets, pieces: Sequence[Problem], own_kinds: Sequence[Kind]
) -> dict[str, Sequence[Entry]]:
    """Each piece's kind, and each kind's chunks and numbers."""
    owners = [spec.kinds.index(kind) for kind in own_kinds]
    arguments: dict[str, Sequence[Entry]] = {"kinds": owners}
    for number, kind in enumerate(spec.kinds):
        chunks = sheets.height // vector_elements(kind.bits) + (spec.is_shifted and spec.is_split)
        arguments[f"shares{number}"] = grid_entries(sheets.columns, chunks)
        example = pieces[owners.index(number)]  # stands in for the other kinds' pieces, whose entries are not used
        alike = [piece if owner == number else example for piece, owner in zip(pieces, owners)]
        arguments |= number_arguments([piece.numbers for piece in alike], f"number{number}_")
    return arguments
