"""The plans that the sort family's planner asks for when rows are too long for one group."""

from __future__ import annotations

from lanewise.core.traits import Traits
from lanewise.ir import Schedule
from lanewise.kernels.sort.large.filling import plan_filling
from lanewise.kernels.sort.large.job import Job
from lanewise.kernels.sort.large.radix import plan_radix
from lanewise.kernels.sort.large.topk import plan_long_topk
from lanewise.kernels.sort.problem import Sort

__all__ = ["plan_filling", "plan_large", "plan_long_topk"]


def plan_large(sort: Sort, traits: Traits) -> Schedule:
    return plan_radix(Job(sort), traits)
