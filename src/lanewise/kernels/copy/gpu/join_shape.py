"""Whether the join kernel suits some pieces, and how its threads should read them."""

from __future__ import annotations

from itertools import pairwise
from math import gcd, prod
from typing import NamedTuple

from lanewise.blocks.vectors import vector_elements
from lanewise.core.traits import Traits
from lanewise.kernels.copy.gpu.join import Reading
from lanewise.kernels.copy.gpu.join_places import LIMIT, is_countable
from lanewise.kernels.copy.gpu.tuning import Tuning
from lanewise.kernels.copy.joint import Joint


class JoinShape(NamedTuple):
    reading: Reading
    threads: int
    width: int
    unit: int
    unroll: int


def choose_join_shape(
    joint: Joint, is_split: bool, has_numbers: bool, traits: Traits, tuning: Tuning
) -> JoinShape | None:
    """Narrow pieces need this kernel, since each alone would write parts of sectors. Wide ones must gain by it."""
    rows, threads = joint.outer[0].extent, min(tuning.threads, traits.block_threads)
    load, bits = joint.views[0].size // traits.processors, _widest_bits(joint)
    if load < tuning.tiny_join_elements:
        return JoinShape("direct", threads, 1, 1, tuning.unroll)
    if len(joint.outer) > 1 and _turns(joint, tuning) < tuning.least_join_turns:
        return None
    unit, chunk, is_small = unit_of(joint), vector_elements(bits), load * bits <= tuning.small_join_bytes * 8
    if unit == chunk:
        is_dear = not is_small and (len(joint.ends) > tuning.many_pieces or joint.is_blocked)
        unroll = tuning.join_unroll if is_dear and rows >= tuning.join_unroll else tuning.aligned_join_unroll
        return JoinShape("direct", threads, chunk, chunk, min(unroll, rows))
    piece_bytes = (joint.block or joint.ends[-1] // len(joint.ends)) * joint.inner.extent * bits // 8
    width, is_contiguous = _width(joint, unit, tuning.narrow_join_bytes), _are_contiguous(joint)
    long_rows = rows // rows_together(joint, width)  # a thread's search serves only one row in each
    has_few_rows = long_rows * bits < tuning.few_join_bits
    is_narrow = piece_bytes < (tuning.wide_piece_bytes if is_contiguous else 32)
    has_small_pieces = joint.views[0].size * bits < len(joint.ends) * tuning.large_piece_bytes * 8
    wants_splice = has_few_rows and has_small_pieces if is_small else is_narrow and unit * bits < 32
    wants_splice = wants_splice and (not joint.block or bits <= tuning.blocked_splice_bits)
    if wants_splice and not (is_split or has_numbers) and _can_splice(joint):
        return JoinShape("spliced", threads, chunk, 1, 1)
    if is_narrow or (is_small and is_contiguous and not has_few_rows):
        unroll = tuning.unroll if is_small else tuning.join_unroll
        return JoinShape("direct", threads, width, unit, unroll)
    return None


def with_best_rows(joint: Joint, traits: Traits, tuning: Tuning) -> Joint:
    """A group keeps to one outer index, so rows become laps if an index has few of them, or starts off a chunk."""
    chunk, slices = vector_elements(_widest_bits(joint)), prod([mode.extent for mode in joint.outer[1:]]) * joint.blocks
    is_tiny = joint.views[0].size // traits.processors < tuning.tiny_join_elements
    if is_tiny and slices <= traits.processors * tuning.groups_per_processor:
        return joint

    def worth(each: Joint) -> float:
        return min(_turns(each, tuning), tuning.ample_join_turns) * gcd(_whole_starts(each), chunk)

    return max([joint, *filter(is_countable, joint.with_laps())], key=worth)


def _turns(joint: Joint, tuning: Tuning) -> float:
    """How many chunks of one outer index there are for each thread that has a place in the row."""
    chunk = vector_elements(_widest_bits(joint))
    together = rows_together(joint, chunk)
    return joint.outer[0].extent / together * min(together * joint.row_length / (tuning.threads * chunk), 1)


def wants_sheets(joint: Joint, is_alike: bool, traits: Traits, tuning: Tuning) -> bool:
    """Whether the pieces' rows are dense, and the join kernel would be slowed by their seams, number or kinds."""
    rows, load, bits = joint.outer[0], joint.views[0].size // traits.processors, _widest_bits(joint)
    if joint.is_blocked or load < tuning.tiny_join_elements or rows.extent < tuning.few_sheet_rows:
        return False
    if is_alike and len(joint.outer) > 1 and rows.extent * joint.row_length * bits < tuning.least_sheet_bytes * 8:
        return False
    is_dear = len(joint.ends) > tuning.many_pieces and load * bits > tuning.small_join_bytes * 8
    is_dense = list(rows.strides[1:]) == lengths_of(joint) and _are_contiguous(joint)
    return is_dense and (is_dear or not is_alike or unit_of(joint) < vector_elements(bits))


def rows_together(joint: Joint, multiple: int) -> int:
    """The fewest rows that make a long row of a multiple of so many elements."""
    return multiple // gcd(multiple, joint.row_length)


def _widest_bits(joint: Joint) -> int:
    return max([view.dtype.bits for view in joint.views])


def lengths_of(joint: Joint) -> list[int]:
    """Of each piece's part of a row, if the axis has no blocks."""
    return [(end - start) * joint.inner.extent for start, end in pairwise((0, *joint.ends))]


def start_of(joint: Joint, column: int) -> int:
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


def _are_contiguous(joint: Joint) -> bool:
    return all(_is_contiguous(joint, column) for column in range(1, len(joint.views)))


def unit_of(joint: Joint) -> int:
    """A whole chunk, a word or an element, whichever no seam or stride misaligns: three sizes keep kernels few."""
    inner, bits = joint.inner, _widest_bits(joint)
    common = gcd(gcd(*joint.ends, joint.block, joint.own_block) * inner.extent, *joint.block_strides)
    for column in range(len(joint.views)):
        common = gcd(common, start_of(joint, column), *(mode.strides[column] for mode in (*joint.laps, *joint.outer)))
        if column and not _is_contiguous(joint, column):
            common = gcd(common, inner.extent, joint.axis_strides[column]) if inner.strides[column] == 1 else 1
    return next(unit for unit in (vector_elements(bits), max(32 // bits, 1), 1) if common % unit == 0)


def _can_splice(joint: Joint) -> bool:
    """Whether the whole lies in aligned chunks, none of which holds two seams."""
    width = vector_elements(_widest_bits(joint))
    if width * joint.views[1].dtype.bits < 32 or _whole_starts(joint) % width or not _are_contiguous(joint):
        return False
    if not joint.block:
        return not joint.own_block and min(lengths_of(joint)) >= width
    # The ends of a piece's own blocks are seams too. The end of the last piece is not, since only padding follows.
    own_block = joint.own_block or LIMIT
    last_starts = [(end - 1 - (end - 1 - start) % own_block, end) for start, end in pairwise((0, *joint.ends[:-1]))]
    return (
        joint.inner.extent == 1
        and joint.block % width == 0
        and own_block >= width
        and width * joint.views[0].dtype.bits >= 32
        and all(start % width == 0 or start // width < end // width for start, end in last_starts)
    )


def _width(joint: Joint, unit: int, size: int) -> int:
    """The elements in a chunk of about `size` bytes of the whole, or of fewer if those would not be aligned."""
    whole, piece = (view.dtype for view in joint.views[:2])
    wanted = max(size // whole.bytes, 2 * unit if piece.bytes >= 4 else 1)
    return max(gcd(min(wanted, vector_elements(_widest_bits(joint))), _whole_starts(joint)), unit)


def _whole_starts(joint: Joint) -> int:
    """What divides the start of every long row in the whole."""
    rows, *others = joint.outer
    starts = [start_of(joint, 0), joint.block_strides[0], *(mode.strides[0] for mode in others)]
    if rows.extent > 1 and rows.strides[0] != joint.row_length:  # then rows cannot be put together
        starts += [joint.row_length, rows.strides[0]]
    return gcd(*starts)
