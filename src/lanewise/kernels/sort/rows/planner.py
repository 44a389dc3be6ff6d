"""Which sorts the row kernels take, and how."""

from __future__ import annotations

from lanewise.core.dtypes import U32, U64, DType
from lanewise.core.traits import Traits
from lanewise.ir import Schedule
from lanewise.kernels.sort.large.planner import plan_long_segments
from lanewise.kernels.sort.problem import Sort, TopK
from lanewise.kernels.sort.rows import shapes
from lanewise.kernels.sort.rows.launches import Shape, operands, runs_across, sort_rows
from lanewise.kernels.sort.rows.merges import plan_merges
from lanewise.kernels.sort.rows.ranks import plan_ranked
from lanewise.kernels.sort.rows.segments import plan_short_segments
from lanewise.kernels.sort.rows.tile import word_for
from lanewise.kernels.sort.rows.topk import plan_row_topk, selects

FEW_KEYS = 1 << 18
SECTOR_BYTES = 32


def plan_rows(sort: Sort, traits: Traits) -> Schedule | None:
    """None where a radix sort is faster."""
    length, shelves = sort.rows.length, _shelves(sort)
    is_few = length * sort.rows.count <= FEW_KEYS
    if is_few and length > 4096:
        if sort.keys == sort.values and not sort.is_stable:
            return plan_merges(sort, shapes.longest(16, 4096, shelves, traits))
        return plan_ranked(sort, shapes.longest(16, 4096, shelves, traits))
    heights = shapes.WIDE_HEIGHTS if shelves == [U64] else shapes.NARROW_HEIGHTS
    rows = SECTOR_BYTES // sort.keys.dtype.bytes if any(map(runs_across, operands(sort).values())) else 1
    shape = shapes.fit(length, heights, shelves, traits, rows)
    return Schedule((sort_rows(sort, shape),)) if shape else None


def plan_segments(sort: Sort, traits: Traits) -> Schedule:
    shelves = _shelves(sort)
    height = 16 if shelves == [U64] else 32
    short = shapes.fit(128, (8,), shelves, traits)
    assert short
    tiers = [short, shapes.longest(height, 8192, shelves, traits)]
    schedule, longest = plan_short_segments(sort, tiers), tiers[-1].block.capacity
    return schedule.then(plan_long_segments(sort, longest, traits)) if sort.rows.length > longest else schedule


def plan_short_topk(problem: TopK, traits: Traits) -> Schedule | None:
    """None where filtering the row is faster."""
    length, shelves = problem.rows.length, [word_for(problem.keys.dtype), U32]
    shape: Shape | None = shapes.fit(length, (24, 32), shelves, traits)
    if not shape or not (selects(problem.k, shape.block, traits) or length <= max(2048, 8 * problem.k)):
        return None
    return plan_row_topk(problem, shape, traits)


def _shelves(sort: Sort) -> list[DType]:
    """The word of each shelf that the sort needs."""
    word = word_for(sort.keys.dtype)
    if not sort.is_stable:
        return [word]
    return [U64 if sort.payload and sort.payload.dtype.bits == 64 else word, U32]
