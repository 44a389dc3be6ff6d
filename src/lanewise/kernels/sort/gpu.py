"""Which of the GPU's sorts takes a problem. Each planner gives None where a later one is faster."""

from __future__ import annotations

from lanewise.core.traits import Traits
from lanewise.ir import Schedule
from lanewise.kernels.sort import grouping
from lanewise.kernels.sort.large.filling import plan_filling
from lanewise.kernels.sort.large.job import Job
from lanewise.kernels.sort.large.radix import plan_radix
from lanewise.kernels.sort.large.topk import plan_long_topk
from lanewise.kernels.sort.problem import Grouping, Sort, TopK
from lanewise.kernels.sort.rows import planner as rows
from lanewise.kernels.sort.rows.lanes import plan_in_lanes
from lanewise.kernels.sort.segments.planner import plan_segments


def plan_sort(problem: Sort, traits: Traits) -> Schedule:
    if problem.segments:
        return plan_segments(problem, traits)
    return (
        plan_filling(problem, traits)
        or plan_in_lanes(problem, traits)
        or rows.plan_rows(problem, traits)
        or plan_radix(Job(problem), traits)
    )


def plan_topk(problem: TopK, traits: Traits) -> Schedule:
    return rows.plan_short_topk(problem, traits) or plan_long_topk(problem, traits)


def plan_grouping(problem: Grouping, traits: Traits) -> Schedule:
    return grouping.plan_grouping(problem, plan_sort(problem.sort, traits), traits)
