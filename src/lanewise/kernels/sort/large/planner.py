"""The plans that the sort family's planner asks for when rows are too long for one group."""

from __future__ import annotations

from lanewise.core.traits import Traits
from lanewise.ir import Schedule
from lanewise.kernels.sort.large.radix import Part, plan_radix
from lanewise.kernels.sort.large.topk import plan_topk
from lanewise.kernels.sort.problem import Sort, TopK


def plan_large(sort: Sort, traits: Traits) -> Schedule:
    return plan_radix(sort, Part(sort.rows.length), traits)


def plan_long_segments(sort: Sort, longer_than: int, traits: Traits) -> Schedule:
    """Sort the segments of more than `longer_than` keys, and touch no others."""
    if sort.rows.length <= longer_than:
        return Schedule()
    return plan_radix(sort, Part(sort.rows.length, longer_than=longer_than), traits)


def plan_long_topk(problem: TopK, traits: Traits) -> Schedule:
    return plan_topk(problem, traits)
