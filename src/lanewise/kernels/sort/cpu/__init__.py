"""The sort family on a CPU."""

from lanewise.kernels.sort.cpu.planner import plan_grouping, plan_sort, plan_topk

__all__ = ["plan_grouping", "plan_sort", "plan_topk"]
