"""The plans that the sort family's planner asks for when rows are too long for one group."""

from __future__ import annotations

from lanewise.core.traits import Traits
from lanewise.ir import Schedule
from lanewise.kernels.sort.large.grouping import plan_grouping
from lanewise.kernels.sort.large.radix import Part, plan_radix
from lanewise.kernels.sort.large.topk import plan_long_topk
from lanewise.kernels.sort.problem import Sort

__all__ = ["plan_grouping", "plan_large", "plan_long_segments", "plan_long_topk"]


def plan_large(sort: Sort, traits: Traits) -> Schedule:
    return plan_radix(sort, Part(sort.rows.length), traits)


def plan_long_segments(sort: Sort, longer_than: int, traits: Traits) -> Schedule:
    """Sort the segments of more than `longer_than` keys, which is less than the array's length. Touch no others."""
    return plan_radix(sort, Part(sort.rows.length, longer_than=longer_than), traits)
